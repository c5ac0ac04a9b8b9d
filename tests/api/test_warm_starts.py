"""`sample(init=fit)`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.helpers import assert_conjugate, assert_follows, assert_same_posterior, conjugate, sample

WHOLE_WARMUP, SHORT_WARMUP = 215, 70


def rooms_table(names, rows=8):
    room = np.repeat(names, rows)
    return pd.DataFrame({"room": room, "y": [10.0 * ord(name) for name in room] + np.sin(np.arange(len(room)))})


@ppl.model
def rooms(df):
    code = ppl.index("room", df["room"])
    level = ppl.param("level", dist.Normal(1000, 50), dims="room")
    ppl.observe("y", dist.Normal(level[code], 1), df["y"])


def level_of(df, room):
    y = df["y"][df["room"] == room]
    precision = len(y) + 50.0**-2
    return stats.norm((y.sum() + 1000 * 50.0**-2) / precision, precision**-0.5)


@pytest.fixture(scope="module")
def earlier():
    return sample(rooms(rooms_table(list("bdf"))), draws=200)


@pytest.mark.sweep
def test_chains_start_apart_from_the_last_draws_by_label_and_new_levels_from_their_prior(earlier):
    options = {"init": earlier, "warmup": 0, "draws": 1, "chains": 8}
    level = sample(rooms(rooms_table(list("abf"))), ppl.NUTS(step_size=1e-9, max_depth=1), **options).posterior["level"]
    last = earlier.posterior["level"].isel(draw=-1)
    np.testing.assert_allclose(level.sel(room=["b", "f"])[:4, 0], last.sel(room=["b", "f"]), atol=1e-6)
    assert len(np.unique(level.sel(room="b").round(4))) == 8
    assert 15 < level.sel(room="a").std() < 100


def test_chains_that_share_an_earlier_chain_start_at_different_draws_of_it(earlier):
    one_chain = earlier.isel(chain=[0])
    standing_still = ppl.NUTS(step_size=1e-9, max_depth=1)
    fit = sample(rooms(rooms_table(list("bdf"))), standing_still, init=one_chain, warmup=0, draws=1)
    starts = one_chain.posterior["level"][0, [199, 149, 99, 49]]
    np.testing.assert_allclose(fit.posterior["level"][:, 0], starts, atol=1e-6)


@pytest.mark.parametrize("part", [{"draw": slice(9)}, {"chain": [0], "draw": slice(99)}])
def test_a_fit_with_too_few_draws_is_refused(earlier, part):
    with pytest.raises(ppl.ModelError, match="init: the fit has too few draws"):
        sample(rooms(rooms_table(list("bdf"))), init=earlier.isel(**part))


@pytest.mark.slow
def test_fewer_chains_keep_both_modes_unless_the_new_data_rules_one_out():
    @ppl.model
    def root(noise):
        x = ppl.param("x", dist.Normal(0, 3))
        ppl.observe("square", dist.Normal(x**2, 0.3), 9.0)
        ppl.observe("itself", dist.Normal(x, ppl.data("noise", noise)), 3.0)

    in_both = sample(root(100.0), init=[{"x": 3}] * 3 + [{"x": -3}], draws=100)
    two_chains = sample(root(100.0), init=in_both, chains=2, draws=100).posterior["x"]
    np.testing.assert_allclose(two_chains.mean("draw"), [3, -3], atol=0.1)
    assert sample(root(0.7), init=in_both, draws=100).posterior["x"].min() > 0


@pytest.mark.slow
def test_warm_up_is_longer_if_the_fit_lacks_a_parameter(earlier):
    @ppl.model
    def with_another(df):
        code = ppl.index("room", df["room"])
        level = ppl.param("level", dist.Normal(1000, 50), dims="room")
        ppl.observe("y", dist.Normal(level[code], 1), df["y"])
        ppl.param("unrelated", dist.Normal(0, 1))

    fit = sample(with_another(rooms_table(list("bdf"))), init=earlier, draws=10)
    assert fit.posterior.attrs["tuning_steps"] > SHORT_WARMUP


def test_a_refit_from_a_loaded_fit_has_a_short_warm_up_and_the_same_posterior(earlier, tmp_path):
    ppl.save(earlier, tmp_path / "fit.nc")
    df = rooms_table(list("bdf"), rows=9)
    fit = sample(rooms(df), init=ppl.load(tmp_path / "fit.nc"))
    assert fit.posterior.attrs["tuning_steps"] == SHORT_WARMUP
    assert_follows(fit.posterior["level"].sel(room="d"), level_of(df, "d"))


def test_warm_up_is_whole_if_the_earlier_fit_was_no_guide():
    near = sample(ppl.LogDensity(lambda x: -0.5 * x @ x, 2), draws=200)
    narrow = ppl.LogDensity(lambda x: -50 * ((x - 30) ** 2).sum() ** 0.5, 2)
    fit = sample(narrow, init=near)
    assert fit.posterior.attrs["tuning_steps"] > WHOLE_WARMUP
    radius = np.hypot(*np.moveaxis(fit.posterior["x"].values - 30, -1, 0))
    assert_follows(radius, stats.gamma(2, scale=1 / 50))


@pytest.mark.slow
def test_draws_that_the_new_data_rules_out_give_an_ordinary_start():
    @ppl.model
    def bounded(y):
        ppl.observe("y", dist.Uniform(0, ppl.param("top", dist.LogNormal(0, 1))), y)

    first = sample(bounded(np.linspace(0.1, 1, 20)), draws=100)
    assert sample(bounded(np.linspace(0.1, 2, 20)), init=first, draws=100).posterior["top"].min() > 2


@pytest.mark.slow
def test_a_formula_starts_from_the_names_that_its_fit_shows():
    @ppl.model
    def trend(df):
        ppl.observe("y", dist.Normal(ppl.terms("mu", "x + (1 | g)", df, scale=3), 1), df["y"])

    rng = np.random.default_rng(0)
    df = pd.DataFrame({"x": rng.normal(2000, 1, 420), "g": np.arange(420) // 10})
    df["y"] = rng.normal(df["x"] - 2000 + rng.normal(size=42)[df["g"]])
    cold, warm = (sample(trend(df), init=init) for init in (None, sample(trend(df[:400]))))
    assert warm.posterior.attrs["tuning_steps"] == SHORT_WARMUP
    assert_same_posterior(warm, cold)
    assert sample(trend(df), ppl.Gibbs(), init=warm, draws=10).posterior.attrs["sampler"] == "Gibbs"


@pytest.mark.slow
def test_any_fit_with_some_of_the_parameters_will_do_and_no_other(earlier):
    assert_conjugate(sample(conjugate(), init=sample(conjugate(), keep="mu", draws=100)))
    with pytest.raises(ppl.ModelError, match="init: the fit has none of this model's parameters"):
        sample(conjugate(), init=earlier)


@pytest.mark.slow
def test_times_with_a_zone_are_matched_as_labels():
    days = pd.date_range("2020-01-01", periods=3, tz="Europe/Paris")

    @ppl.model
    def daily(days):
        ppl.dim("day", days)
        ppl.param("level", dist.Normal(0, 1), dims="day")

    fit = sample(daily(days), draws=50)
    options = {"init": fit, "warmup": 0, "draws": 1}
    level = sample(daily(days[1:]), ppl.NUTS(step_size=1e-9, max_depth=1), **options).posterior["level"]
    np.testing.assert_allclose(level[:, 0], fit.posterior["level"][:, -1, 1:], atol=1e-6)
