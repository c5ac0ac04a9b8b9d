"""Inputs that once gave a wrong number, a crash or a wait. Each now gets the right answer, or a refusal with its remedy."""

import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

import ppl
from ppl import _memory
from ppl import distributions as dist
from ppl._modeling.target import Form
from ppl._results import diagnostics
from ppl._results.fit import as_fit, dataset
from ppl._sampling.source import Source
from ppl.distributions import _generators
from ppl.inference._adaptation.starts import find_starts
from ppl.inference._placement import Placement, place
from tests.helpers import UNIT, assert_follows, assert_mean, conjugate, made_up_fit, run_python, sample

CODES = np.array([1, 2, 3])
OUT_OF_RANGE = {
    "a shifted scan": lambda a: lax.scan(lambda _, i: (0, a[i + 1]), 0, CODES - 1)[1].sum(),
    "a carried index": lambda a: lax.fori_loop(0, 3, lambda i, total: total + a[jnp.asarray(CODES)[i]], 0.0),
    "a missing label": lambda a: lax.scan(lambda _, i: (0, a[i]), 0, CODES - 2)[1].sum(),
    "nested loops": lambda a: lax.fori_loop(0, 3, lambda i, t: lax.fori_loop(0, 2, lambda j, s: s + a[i + j], t), 0.0),
    "a while loop": lambda a: lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + a[s[0]]), (0, 0.0))[1],
    "a branch": lambda a: lax.cond(a[0] > 9, lambda: a[CODES].sum(), lambda: 0.0),
    "a discrete index": lambda a: a[ppl.param("drop", dist.DiscreteUniform(1, 3))],
    "an update": lambda a: ppl.param("drop", UNIT) + a.at[CODES].add(1.0).sum(),
}
IN_RANGE = {
    "a guarded branch": lambda a: lax.fori_loop(0, 5, lambda i, t: t + lax.cond(i < 3, lambda: a[i], lambda: 0.0), 0.0),
    "a masked step": lambda a: lax.fori_loop(0, 5, lambda i, t: t + jnp.where(i < 3, a[i], 0), 0.0),
    "the last entry": lambda a: lax.fori_loop(0, 3, lambda i, t: t + a[i - 1], 0.0),
    "a repeat": lambda a: jnp.repeat(a, np.array([1, 3, 0])).sum(),
}


@ppl.model
def indexed(lookup):
    ppl.factor("sum", lookup(ppl.param("a", dist.Flat(), shape=3)))


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_refused_wherever_it_is_used(name):
    with pytest.raises(ppl.ModelError, match=r"indexed by (3|-1)"):
        indexed(OUT_OF_RANGE[name]).logp({"a": [0.0, 1, 2], **({"drop": 0} if name == "an update" else {})})


@pytest.mark.parametrize("name", IN_RANGE)
def test_one_that_is_guarded_is_not(name):
    assert indexed(IN_RANGE[name]).logp({"a": [0.0, 1, 2]}) == 3


@pytest.mark.parametrize("held", [pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).to_numpy()])
def test_dates_and_numbers_in_one_table_each_keep_their_units(held):
    table = held({"day": np.array(["2020-01-01", "2020-01-03"], "M8[ms]"), "km": np.array([0.0, 1.0])})
    assert_allclose(ppl.gp.ExpQuad(1, 1)(table)[0, 1], np.exp(-2.5))


@ppl.model
def walk(times):
    ppl.dim("time", times)
    ppl.observe("y", dist.RandomWalk(UNIT, len(times)), np.zeros(len(times)), dims="time")


@pytest.mark.parametrize("unit", ["s", "h", "D", "W", "MS", 1, 0.25])
def test_a_series_that_skips_times_is_refused(unit):
    is_dated = isinstance(unit, str)
    times = pd.date_range("2024-03-25", periods=12, freq=unit, tz="Europe/Paris") if is_dated else unit * np.arange(12)
    walk(times)._layout()
    with pytest.raises(ppl.ModelError, match="skip some times"):
        walk(times[np.arange(12) != 2])._layout()


def test_business_days_and_coded_months_skip_nothing():
    for times in (pd.bdate_range("2024-03-25", periods=12).delete([4, 5]), [202011, 202012, 202101]):
        assert np.isfinite(walk(times).logp({}))


@ppl.model
def process(x, length, basis=40):
    ppl.observe("y", dist.Normal(ppl.gp.latent("f", ppl.gp.ExpQuad(1, length), x, basis=basis), 0.3), np.sin(x))


@pytest.mark.usefixtures("unoptimised")
def test_a_basis_is_used_only_where_it_has_its_kernels_variance():
    x = np.linspace(0, 10, 12)
    fit = made_up_fit(process(x, 1))
    ppl.predict(process(np.array([13.0]), 1), fit)
    for call in (
        lambda: ppl.predict(process(np.array([14.8]), 1), fit),
        lambda: ppl.log_likelihood(process(np.array([14.8]), 1), fit),
        lambda: ppl.prior_predictive(process(x, 0.05)),
        lambda: ppl.sample(process(x, 7)),
    ):
        with pytest.raises(ppl.ModelError, match="of its kernel's variance"):
            call()


def test_a_spline_does_not_drop_knots():
    with pytest.raises(ppl.ModelError, match="two of its 10 knots"):
        ppl.model(lambda: ppl.spline("f", np.append(np.arange(30.0), 1e6), 1))()._layout()


def test_tiny_prior_scales_are_sampled():
    @ppl.model
    def model():
        ppl.param("x", dist.Normal(0, np.array([1, 1e-30, 1e-90])))
        ppl.param("s", dist.HalfNormal(1e-90))

    fit = sample(model())
    assert_follows(fit.posterior["x"][..., 2] * 1e90, stats.norm())
    assert_follows(fit.posterior["s"] * 1e90, stats.halfnorm())


def test_starts_lie_in_the_bulk_of_informative_priors():
    priors = {"far": dist.Normal(-50, 0.5), "small": dist.HalfNormal(0.01), "narrow": dist.Gamma(400, 4)}
    source = Source(
        ppl.model(lambda: [ppl.param(*each) for each in [*priors.items(), ("vague", dist.Normal(9, 99))]])(), ""
    )
    with source.opened(None, place("cpu", None, 1, False)):
        far, small, narrow, vague = find_starts(source.compiled(source.target(Form())), 50, None, 1).position.T
    assert abs(far + 50).max() < 1
    assert np.exp(small).max() < 0.03
    assert abs(np.exp(narrow) - 100).max() < 10
    assert np.ptp(vague) > 3


def fit_of(draws, lp=None):
    statistics = {"diverging": np.zeros(draws.shape[:2], bool)} | ({} if lp is None else {"lp": lp})
    return as_fit({"posterior": dataset({"x": draws}, None), "sample_stats": dataset(statistics, None)})


@pytest.mark.parametrize(("gap", "is_switching"), [(0, True), (40, False)])
def test_only_modes_of_equal_density_are_called_label_switching(gap, is_switching):
    rng, sides = np.random.default_rng(0), np.array([1, 1, -1, -1])[:, None]
    fit = fit_of(rng.normal(sides[..., None] * [9, -9], 1, (4, 200, 2)), rng.normal(gap * (sides < 0), 1, (4, 200)))
    assert ("label switching" in str(ppl.diagnose(fit))) == is_switching


def spoilt(kind, rng, size):
    """Draws that are near some limit, on either side of it."""
    x = rng.normal(size=(4, 1000))
    if kind == "slow":
        return signal.lfilter([1], [1, -0.75 - 0.1 * size], x)
    if kind == "shifted":
        return x + 0.5 * size * (np.arange(4) == 0)[:, None]
    if kind == "wide":
        return x * (1 + 0.7 * size * (np.arange(4) == 0)[:, None])
    if kind == "rare":
        return 1.0 * (signal.lfilter([1], [1, -0.9 - 0.09 * size], x) > 5 + 8 * size)
    for chain, half in np.ndindex(4, 2):  # each half of each chain sticks once in a tail
        x[chain, 500 * half + 200 :][: int(30 * size)] = 3 + 0.01 * x[chain, : int(30 * size)]
    return x


@pytest.mark.parametrize("kind", ["slow", "shifted", "wide", "rare", "sticky"])
def test_the_screen_of_sample_misses_nothing_that_diagnose_reports(kind):
    rng, verdicts = np.random.default_rng(0), []
    others = signal.lfilter([1], [1, -0.4], rng.standard_t(3, (4, 1000, 40)), axis=1)
    for size in np.linspace(0.2, 1, 12):
        bad = np.exp(spoilt(kind, rng, size))[..., None]
        verdicts.append(bool(ppl.diagnose(fit_of(bad)).problems))
        assert bool(list(diagnostics.suspected_problems(fit_of(np.concatenate([others, bad], -1))))) == verdicts[-1]
    assert any(verdicts)


def test_tail_ess_is_that_of_the_five_percent_tails():
    x = spoilt("sticky", np.random.default_rng(0), 0.8)
    assert az.ess(x, method="tail", prob=(0.11, 0.89)) > 400
    assert [problem.kind for problem in ppl.diagnose(fit_of(x)).problems] == ["ess"]


@pytest.mark.filterwarnings("ignore:.*are missing")
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_missing_outcomes_are_left_out_of_every_group_that_arviz_pairs(shape):
    counts = np.array([3, np.nan, 1, 4, np.nan, 2]).reshape(shape)
    model = ppl.model(lambda y: ppl.observe("y", dist.Poisson(ppl.param("rate", dist.Gamma(2, 1))), y))(counts)
    fit = ppl.prior_predictive(
        model, fit=ppl.log_likelihood(model, ppl.posterior_predictive(model, made_up_fit(model)))
    )
    observed = fit.observed_data["y"]
    assert (observed.values.tolist(), observed.dtype) == ([3, 1, 4, 2], np.int64)
    for group in ("posterior_predictive", "prior_predictive", "log_likelihood"):
        assert_array_equal(fit[group]["y"][observed.dims[0]], observed[observed.dims[0]])
    assert_array_equal(ppl.log_likelihood(model, fit).observed_data_with_gaps["y"], counts)
    assert ppl.predict(model, fit).predictions["y"].shape[2:] == shape


def test_flags_are_stored_as_their_replicates_are():
    prior = ppl.prior_predictive(ppl.model(lambda: ppl.observe("y", dist.Bernoulli(0.5), [True, False]))(), draws=1)
    assert prior.observed_data["y"].dtype == prior.prior_predictive["y"].dtype


@pytest.mark.parametrize("damage", [b"\x01", bytes(4096), bytes(16100)], ids=len)
def test_a_damaged_fit_is_refused(damage, tmp_path):
    x, path = np.random.default_rng(0).normal(size=(1, 2000)), tmp_path / "fit.nc"
    ppl.save(fit_of(x), path)
    content = path.read_bytes()
    start = content.index(x.tobytes()[:64]) - 20 * (len(damage) > 16000)
    path.write_bytes(content[:start] + damage + content[start + len(damage) :])
    with pytest.raises(ppl.ModelError, match="is damaged"):
        ppl.load(path)


def test_a_multi_index_comes_back(tmp_path):
    cells = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "plot"])
    posterior = xr.Dataset({"x": (("chain", "draw", "cell"), np.arange(4.0)[None, None])})
    posterior = posterior.assign_coords(xr.Coordinates.from_pandas_multiindex(cells, "cell"))
    ppl.save(as_fit({"posterior": posterior}), tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").posterior["x"].sel(site="b", plot=1).item() == 2


def test_a_mode_at_a_kink_is_found_without_a_warning(recwarn):
    rng = np.random.default_rng(0)
    design, y = np.linalg.qr(rng.normal(size=(20, 8)))[0], 2 * rng.normal(size=20)
    model = ppl.model(lambda: ppl.observe("y", dist.Normal(design @ ppl.param("b", dist.Laplace(0, 1), shape=8), 1), y))
    plain = design.T @ y
    assert_allclose(ppl.optimize(model(), seed=1)["b"], np.sign(plain) * np.maximum(abs(plain) - 1, 0), atol=1e-4)
    assert not [each for each in recwarn if each.category is ppl.SamplingWarning]


@pytest.mark.slow
def test_evidence_from_draws_that_round_onto_a_boundary():
    model = ppl.model(lambda: ppl.observe("k", dist.Binomial(10, ppl.param("p", dist.Beta(0.05, 0.05))), 10))()
    estimate, error = ppl.log_evidence(model, sample(model), seed=1)
    assert abs(estimate - stats.betabinom(10, 0.05, 0.05).logpmf(10)) < 4.5 * error


def test_a_fit_leaves_the_process_as_it_found_it():
    traces, user = [], jax.jit(lambda x: traces.append(1) or x)
    user(1.0), sample(conjugate(), draws=10)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        ppl.optimize(ppl.model(lambda: ppl.param("x", dist.Gumbel(0, 1), shape=7))(), dtype="float32", seed=1)
        assert not [each for each in warnings.filters if "persistent" in str(each)]
    user(1.0)
    assert traces == [1]


@pytest.mark.slow
def test_fits_run_under_strict_settings_of_jax():
    code = """
        import numpy as np, ppl
        from ppl import distributions as dist
        penalty = ppl.ad.external(lambda x: (-np.sum((x - 1e-9) ** 2), -2 * (x - 1e-9)))

        @ppl.model
        def model(g, y):
            code, scale = ppl.index("g", g), ppl.param("scale", dist.HalfNormal(1))
            a = ppl.param("a", dist.MultivariateNormal(np.zeros(2), chol=scale * np.eye(2)), dims=("g", "k"))
            ppl.factor("penalty", penalty(scale))
            ppl.draw("count", dist.Poisson(scale))
            ppl.observe("y", dist.Normal(a[code, 0], 1), y)

        fitted = model(list("aabb"), np.arange(4.0))
        fit = ppl.log_likelihood(fitted, ppl.sample(fitted, draws=50, dtype="float64", progress=False))
        ppl.predict(model(list("zz"), np.array([1, np.nan])), fit, new_levels="sample")
        ppl.approximate(fitted)
        print(fit.posterior["scale"].dtype)
    """
    assert run_python(code, env={"JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_ENABLE_X64": "0"}).strip() == "float64"


@pytest.mark.usefixtures("unoptimised")
def test_counts_are_drawn_without_a_cpu(monkeypatch):
    monkeypatch.setattr(_generators, "has_cpu", lambda: False)
    monkeypatch.setattr(_generators, "call_numpy", None)
    key, ones = jax.random.key(0), np.ones((1, 4000, 1))
    rates, n, p = np.array([0.5, 300, 1e12]), np.array([9, 1e6, 1e12]), np.array([0.7, 0.4, 1e-11])
    pairs = (
        (_generators.poisson(key, ones * rates), stats.poisson(rates)),
        (_generators.binomial(key, ones * n, p, 1 - p), stats.binom(n, p)),
    )
    for draws, law in pairs:
        for z in np.moveaxis((np.asarray(draws) - law.mean()) / law.std(), -1, 0):
            assert_mean(z, 0)
            assert_mean(z**2, 1)


def test_every_call_chooses_its_device_by_the_size_of_the_model(monkeypatch):
    fit, asked = sample(conjugate()), []
    monkeypatch.setattr(Placement, "fallback", property(lambda self: self, lambda *_: None))
    monkeypatch.setattr(Placement, "for_gradients_of", lambda self, operations: asked.append(operations) or self)
    ppl.optimize(conjugate()), ppl.approximate(conjugate()), ppl.log_evidence(conjugate(), fit)
    assert len(asked) == 3


KERNEL, MANY = ppl.gp.ExpQuad(1, 1), np.arange(100_000.0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: KERNEL(MANY), "a matrix of 100,000 by 100,000"),
        (lambda: ppl.gp.latent("f", KERNEL, MANY, basis=20_000), "a basis of 100,000 by 20,000"),
        (lambda: ppl.gp.latent("f", KERNEL * ppl.gp.Periodic(1, 1, 1), MANY[:9], basis=200), "80,200 functions"),
        (lambda: ppl.factor("f", ((ppl.param("b", UNIT) * MANY[:, None] - MANY) ** 2).sum()), r"shape \(n, 1\)"),
    ],
)
def test_sizes_that_cannot_work_are_refused(body, message, monkeypatch):
    monkeypatch.setattr(_memory, "free_memory", lambda: 2**33)
    with pytest.raises(ppl.ModelError, match=message):
        ppl.sample(ppl.model(body)())


def test_a_cap_on_the_address_space_counts_as_memory():
    code = """
        import psutil, resource
        from ppl._memory import free_memory
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, -1))
        print(free_memory())
    """
    assert int(run_python(code)) <= 2**28


RATINGS = ["low", "high", "middle"]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (RATINGS, r"pd\.Categorical\(.*ordered=True\)"),
        (pd.Series(RATINGS, dtype="category"), "ordered=True"),
        (pl.Series(RATINGS, dtype=pl.Categorical), "ordered=True"),
        ([1, 2, 3], "subtract 1"),
    ],
)
def test_ratings_that_cannot_be_read_get_their_remedy(y, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.model(lambda: ppl.observe("y", dist.OrderedLogistic(0, [-1, 1]), y))().logp({})
