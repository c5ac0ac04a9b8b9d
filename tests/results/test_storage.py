"""Fits and checkpoints on disk. The files in `fixtures/` were written by the first release of their format."""

import datetime
import io
import os
import re
import shutil
import signal
import sqlite3
from contextlib import closing
from datetime import timedelta, timezone
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._fit.fit import as_fit, groups_of
from ppl._graph.recent import Recent
from ppl.inference import _programs
from ppl.inference._runtime import checkpoint, schema
from ppl.inference._runtime.runner import Runner
from tests.helpers import (
    ROOT,
    Y,
    assert_follows,
    assert_mean,
    assert_same_draws,
    compilations,
    conjugate,
    group_names,
    nested,
    run_python,
    sample,
    schools,
    series,
    start_python,
)

FIXTURES = ROOT / "tests" / "fixtures"


def awkward_fit():
    """Everything that netCDF rejects."""
    coords = {
        "size": pd.CategoricalIndex(["s", "l"], ["s", "m", "l"], ordered=True),
        "month": pd.period_range("2024-01", periods=2, freq="M"),
        "when": pd.date_range("2024-03-30", periods=2, tz="Europe/Oslo", unit="ns"),
        "città": ["Forlì", "a b"],
    }
    values = np.arange(96.0).reshape(2, 3, 2, 2, 2, 2)
    attrs = {"none": None, "flag": True, "nested": {"a": [1, "b"]}, "seed": 2**80, "time": 0.5}
    posterior = xr.Dataset({"a.b c": (("chain", "draw", *coords), values, {"unit": None})}, coords, attrs)
    statistics = xr.Dataset({"diverging": (("chain", "draw"), np.eye(2, 3, dtype=bool))})
    return as_fit({"posterior": posterior, "sample_stats": statistics}, {"note": False})


def stranger_fit():
    """What format 1 could not hold."""
    coords = {
        "id": np.array([9 * 10**19, -1]),
        "nul\0": ["a\0b", "\udc80"],
        "far": np.array([datetime.date(1500, 1, 1), datetime.date(9999, 12, 31)], "M8[s]"),
        "span": pd.interval_range(0, 2),
        "bin": pd.CategoricalIndex(pd.cut([1.5, 0.5], [0, 1, 2, 3])),
    }
    attrs = {"units": "days since 2020-01-01", "scale_factor": 2.0, "by": {1: (2, 3), None: {"ppl_tuple": 4}}, 7: "k"}
    posterior = xr.Dataset({".": (("chain", "draw", *coords), np.ones((1, 1, *[2] * 5)), attrs)}, coords, attrs)
    return as_fit({"posterior": posterior})


def assert_same_fit(one, other):
    assert dict(one.attrs) == dict(other.attrs)
    assert group_names(one) == group_names(other)
    for name, group in groups_of(one, "test").items():
        xr.testing.assert_identical(group, groups_of(other, "test")[name])


@pytest.mark.parametrize(
    "make", [awkward_fit, stranger_fit, lambda: sample(conjugate(), draws=20, save_warmup=True, seed=2**70)]
)
def test_a_fit_comes_back_whole_and_plain_arviz_opens_it(make, tmp_path):
    fit = make()
    ppl.save(fit, tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    assert_same_fit(loaded, fit)
    ppl.save(loaded, tmp_path / "fit.nc")
    names = ["ppl_name_0" if name == "." else name for name in fit.posterior.data_vars]
    assert list(az.from_netcdf(tmp_path / "fit.nc").posterior.data_vars) == names
    assert os.listdir(tmp_path) == ["fit.nc"]


@pytest.mark.parametrize("name", ["fit-1-arviz0.nc", "fit-1-arviz1.nc"])
def test_fits_of_format_1_still_open(name):
    assert_same_fit(ppl.load(FIXTURES / name), awkward_fit())


@pytest.mark.parametrize("name", ["fit-2.nc", "fit-4.nc"])
def test_fits_of_later_formats_still_open(name):
    assert_same_fit(ppl.load(FIXTURES / name), stranger_fit())


def test_checkpoints_of_format_1_still_open_and_go_on(tmp_path):
    path = shutil.copy(FIXTURES / "checkpoint-1.db", tmp_path)
    fit = sample(schools(), warmup=60, draws=30, chains=2, checkpoint=path)
    assert fit.posterior.sizes["draw"] == 30
    assert_allclose(fit.posterior["theta"][:, :10], np.load(FIXTURES / "checkpoint-1-theta.npy"), rtol=0)


def test_a_checkpoint_of_format_1_keeps_its_draws_and_goes_on_to_a_right_answer(tmp_path):
    path = shutil.copy(FIXTURES / "checkpoint-1-series.db", tmp_path)
    for draws in (100, 3000):  # the second call reads the current format
        fit = sample(series(), draws=draws, chains=2, checkpoint=path)
        assert_allclose(fit.posterior["walk"][:, :20], np.load(FIXTURES / "checkpoint-1-series-walk.npy"), rtol=0)
    assert_follows(np.log(fit.posterior["scale"]), stats.norm(0, 0.2))
    for name, last, sd in (("walk", 2, 3**0.5), ("ar", 1, 1.25**0.5), ("pair", 1, 1), ("contrasts", 0, (2 / 3) ** 0.5)):
        assert_follows(fit.posterior[name][..., last] / fit.posterior["scale"], stats.norm(0, sd))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["checkpoint-1-nested.db", "checkpoint-2-nested.db"])
def test_checkpoints_of_nested_effects_go_on_in_their_own_coordinates(name, tmp_path):
    fit = sample(nested(), draws=2000, chains=2, checkpoint=shutil.copy(FIXTURES / name, tmp_path))
    assert_allclose(fit.posterior["sum"][:, :20], np.load(FIXTURES / name.replace(".db", "-sum.npy")), rtol=0)
    assert_follows(fit.posterior["level"], stats.norm())
    assert_follows(fit.posterior["inner"][..., 4] / fit.posterior["within"], stats.norm())


@ppl.model
def many_groups():
    rows, spread = np.arange(320), ppl.param("spread", dist.HalfNormal(1))
    mean = ppl.param("level", dist.Normal(0, 1)) + ppl.param("a", dist.Normal(0, spread), shape=160)[rows // 2]
    ppl.observe("y", dist.Normal(mean, 1), rows % 7 - 3 + (rows == 319) * 5)


@ppl.model
def many_rows():
    rows = np.arange(100_000)
    logit = ppl.param("level", dist.Normal(0, 1)) + ppl.param("slope", dist.Normal(0, 1)) * (rows / len(rows))
    ppl.observe("y", dist.Bernoulli(logit=logit), rows % 2)


@ppl.model
def many_effects():
    level = ppl.param("level", dist.Normal(0, 1))
    ppl.param("effect", dist.Normal(level, ppl.param("spread", dist.LogNormal(0, 0.2))), shape=20)


ENGINES = {
    "gibbs": (many_groups, ppl.Gibbs()),
    "surrogate": (many_rows, ppl.NUTS()),
    "rotation": (many_effects, ppl.NUTS(rotate=True)),
}


@pytest.mark.parametrize(
    "name",
    ["3-gibbs", "3-surrogate", "4-rotation"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("4-gibbs", "4-surrogate")],
)
def test_checkpoints_of_each_engine_keep_their_draws_and_go_on(name, tmp_path):
    model, sampler = ENGINES[name.partition("-")[2]]
    path = shutil.copy(FIXTURES / f"checkpoint-{name}.db", tmp_path)
    level = sample(model(), sampler, draws=500, chains=2, checkpoint=path).posterior["level"].values
    assert_allclose(level[:, :10], np.load(FIXTURES / f"checkpoint-{name}-level.npy"), rtol=0)
    assert_mean(level, 0)


def test_a_checkpoint_of_format_1_that_was_cut_in_warm_up_warms_up_again(tmp_path):
    path = shutil.copy(FIXTURES / "checkpoint-1-warmup.db", tmp_path)
    with pytest.raises(ppl.ModelError, match="another model"):
        sample(conjugate(prior_scale=2.1), checkpoint=path)
    assert_same_draws(sample(conjugate(), checkpoint=path), sample(conjugate()))


def test_a_checkpoint_holds_the_names_that_its_schema_lists(tmp_path):
    sample(schools(), draws=1, checkpoint=tmp_path / "run")
    with closing(sqlite3.connect(tmp_path / "run")) as database:
        (blob,) = database.execute("SELECT value FROM run WHERE name LIKE 'state%'").fetchone()
        assert database.execute("PRAGMA user_version").fetchone() == (4,)
    assert {name.split("/")[0] for name in np.load(io.BytesIO(blob))} <= set(re.findall(r"`(\w+)", schema.__doc__))


def test_what_would_not_come_back_is_not_saved(tmp_path):
    def fit_with(times):
        return as_fit({"posterior": xr.Dataset({"a": (("chain", "draw", "t"), np.ones((1, 1, 2)))}, {"t": times})})

    days = pd.date_range("2024-01-01", periods=2)
    ppl.save(fit_with(pd.CategoricalIndex(days)), tmp_path / "fit.nc")
    with pytest.raises(ppl.ModelError, match="takes a"):
        ppl.save(awkward_fit().posterior, tmp_path / "fit.nc")
    with pytest.raises(ppl.ModelError, match="time zone"):
        ppl.save(fit_with(days.tz_localize(timezone(timedelta(hours=1), "Home"))), tmp_path / "fit.nc")
    assert list(ppl.load(tmp_path / "fit.nc").posterior["t"].values) == ["2024-01-01", "2024-01-02"]


def test_other_files_are_refused(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(ppl.ModelError, match="not a whole netCDF"):
        ppl.load(tmp_path / "notes")
    with pytest.raises(ppl.ModelError, match="not a ppl checkpoint"):
        sample(conjugate(), checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "my notes"
    xr.Dataset(attrs={"ppl_format": 99}).to_netcdf(tmp_path / "future.nc", engine="h5netcdf")
    with pytest.raises(ppl.ModelError, match="newer ppl"):
        ppl.load(tmp_path / "future.nc")


def test_a_larger_draws_extends_a_run_and_a_smaller_one_reads_it(tmp_path):
    path = tmp_path / "run"
    seed = sample(schools(), draws=100, thin=3, seed=None, checkpoint=path).posterior.attrs["seed"]
    for draws in (400, 50):
        assert_same_draws(
            sample(schools(), draws=draws, thin=3, seed=None, checkpoint=path),
            sample(schools(), draws=draws, thin=3, seed=seed),
        )


@ppl.model
def rewritten():
    mu, rate = ppl.param("mu", dist.Logistic(0, 2.0)), ppl.param("rate", dist.Gamma(3, 2))
    ppl.deterministic("double", 2 * mu)
    ppl.observe("y", dist.Normal(mu, 1), Y)
    ppl.observe("k", dist.Poisson(rate), [3, 1, 4])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (conjugate(Y + 1e-9), {}, "differs in data"),
        (conjugate(prior_scale=2.1), {}, "differs in program"),
        (rewritten(), {}, "another model"),
        (schools(), {}, "parameters"),
        (conjugate(), {"seed": 2}, "seed"),
        (conjugate(), {"warmup": 100}, "warmup"),
        (conjugate(), {"sampler": ppl.NUTS(target_accept=0.9)}, "sampler"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_of_another_run_is_refused_and_left_intact(model, options, message, tmp_path):
    path = tmp_path / "run"
    sample(conjugate(), draws=10, checkpoint=path)
    before = path.read_bytes()
    _programs._compiled, kept = Recent(3), _programs._compiled
    try:
        with pytest.raises(ppl.ModelError, match=message), compilations() as compiled:
            sample(model, checkpoint=path, **options)
    finally:
        _programs._compiled = kept
    assert path.read_bytes() == before
    assert not compiled


def during_a_run(monkeypatch, act):
    """Call `act` once, between two saves, some way into sampling."""
    length, pending = Runner._length, [act]

    def acting(self, first, stop):
        if first > 600 and pending:
            pending.pop()()
        return length(self, first, stop)

    monkeypatch.setattr(Runner, "_length", acting)
    monkeypatch.setattr(checkpoint.Checkpoint, "_due", property(lambda _: 0, lambda *_: None), raising=False)
    return pending


@pytest.mark.parametrize("replacement", [None, "notes", "an earlier save", "another run"])
@pytest.mark.slow
def test_a_checkpoint_that_is_lost_in_mid_run_is_written_again_whole(replacement, tmp_path, monkeypatch):
    path, whole = tmp_path / "run", sample(conjugate())
    (tmp_path / "notes").write_text("my notes" * 200)
    sample(conjugate(), draws=10, checkpoint=tmp_path / "an earlier save")
    sample(conjugate(Y + 5), checkpoint=tmp_path / "another run")
    pending = during_a_run(
        monkeypatch, lambda: shutil.copy(tmp_path / replacement, path) if replacement else path.unlink()
    )
    sample(conjugate(), checkpoint=path)
    assert not pending
    monkeypatch.setattr(Runner, "_advance", None)  # it must all be read, and none of it drawn again
    assert_same_draws(sample(conjugate(), checkpoint=path), whole)


def test_a_checkpoint_has_one_writer_and_no_gaps(tmp_path, monkeypatch):
    def second():
        with pytest.raises(ppl.ModelError, match="in use by another run"):
            sample(conjugate(Y + 5), checkpoint=path)

    path, pending = tmp_path / "run", during_a_run(monkeypatch, second)
    sample(conjugate(), checkpoint=path)
    assert not pending
    assert os.listdir(tmp_path) == ["run"]
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
        with pytest.raises(ppl.ModelError, match="locked by another program"):
            sample(conjugate(), checkpoint=path)
        database.execute("DELETE FROM draws WHERE start = (SELECT max(start) FROM draws)")
        database.execute("COMMIT")
    with pytest.raises(ppl.ModelError, match="gap in its draws"):
        sample(conjugate(), checkpoint=path)


SLOW_RUN = """
import sys, time, ppl
from ppl.inference._runtime import checkpoint
from ppl.inference._runtime.runner import Runner
from tests.helpers import schools

def slowly(self, first, stop):
    print(first, flush=True)
    time.sleep(0.01)
    return min(7, stop - first)

Runner._length, checkpoint._SECONDS = slowly, 0
fit = ppl.sample(schools(), seed=1, draws=10**6, progress=False, checkpoint=sys.argv[1])
ppl.save(fit, sys.argv[1] + ".nc")
"""


def signalled(path, after, number):
    process = start_python(SLOW_RUN, path)
    first = int(process.stdout.readline())
    while int(process.stdout.readline()) < after:
        pass
    process.send_signal(number)
    return first, process.communicate(timeout=60)[1]


@pytest.mark.slow
def test_killed_and_interrupted_runs_go_on_to_the_very_same_draws(tmp_path):
    path = tmp_path / "run"
    assert signalled(path, 150, signal.SIGKILL)[0] == 0
    assert 0 < signalled(path, 600, signal.SIGKILL)[0] < 350
    resumed_at, errors = signalled(path, 800, signal.SIGINT)
    assert resumed_at > 350
    assert "interrupted" in errors
    partial, whole = ppl.load(f"{path}.nc"), sample(schools(), draws=5000)
    count = partial.posterior.sizes["draw"]
    assert partial.posterior.attrs["partial"]
    assert 400 < count < 5000
    assert_same_draws(partial, sample(schools(), draws=count))
    assert_same_draws(sample(schools(), draws=5000, checkpoint=path), whole)


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path):
    code = """
    import resource, sys, ppl
    from tests.helpers import conjugate, sample, warnings_of, assert_same_draws
    folder = sys.argv[1]
    ppl.save(sample(conjugate(), draws=10, checkpoint=folder + "/run"), folder + "/fit.nc")
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    fit, said = warnings_of(conjugate(), draws=5000, checkpoint=folder + "/run")
    assert "could not be written" in said
    assert_same_draws(fit, sample(conjugate(), draws=5000))
    try:
        ppl.save(fit, folder + "/fit.nc")
    except OSError:
        print("refused")
    """
    assert run_python(code, tmp_path).strip() == "refused"
    assert ppl.load(tmp_path / "fit.nc").posterior.sizes["draw"] == 10
    assert sorted(os.listdir(tmp_path)) == ["fit.nc", "run"]
    assert_same_draws(sample(conjugate(), draws=50, checkpoint=tmp_path / "run"), sample(conjugate(), draws=50))


@pytest.mark.parametrize("value", [np.datetime64("2020", "ns"), np.timedelta64(5, "s"), np.array([1, 2], "m8[ns]")])
def test_an_attribute_of_times_is_refused_and_not_saved_as_a_count(value, tmp_path):
    fit = as_fit({"posterior": xr.Dataset({"x": (("chain", "draw"), np.zeros((1, 2)))}, attrs={"when": value})})
    with pytest.raises(ppl.ModelError, match="the attribute 'when'"):
        ppl.save(fit, tmp_path / "fit.nc")
