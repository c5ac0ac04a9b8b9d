"""Bodies whose links between rows, or whose reading of a gap, a single plain trial would miss."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT, made_up_fit

pytestmark = [pytest.mark.usefixtures("unoptimised"), pytest.mark.slow]
X = np.random.default_rng(0).normal(size=30)


@ppl.model
def lagged(y, transform=lambda y: y):
    y = transform(y)
    ppl.observe("y", dist.Normal(ppl.param("a", UNIT) * y[..., :-1], 1), y[..., 1:])


@pytest.mark.parametrize(
    "model",
    [lagged(1e-10 * X), lagged(1e7 + X), lagged(X, np.negative), lagged(X.reshape(5, 6))],
    ids=["tiny", "offset", "negated", "panel"],
)
def test_a_lag_of_the_outcome_is_found_in_any_units_and_along_any_axis(model):
    with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
        ppl.prior_predictive(model, draws=2)
    with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
        ppl.posterior_predictive(model, made_up_fit(model))


@ppl.model
def within_groups(df, column):
    rows = df.assign(last=df.groupby("g")[column].shift()).dropna()
    ppl.observe("y", dist.Normal(ppl.param("a", UNIT) * rows["last"].to_numpy(), 1), rows["y"])


@ppl.model
def crossed_changes(y, z):
    changes = {"y": np.diff(y), "z": np.diff(z)}
    for name, other in ["yz", "zy"]:
        ppl.observe(name, dist.Normal(ppl.param(f"{name}.a", UNIT) * changes[other][:-1], 1), changes[name][1:])


PANEL = pd.DataFrame({"g": np.arange(30) // 6, "x": np.sin(np.arange(30)), "y": X})
TOTALS = pd.DataFrame({"new": np.round(10 * X), "total": np.round(10 * X).cumsum()})


@pytest.mark.parametrize(
    "model",
    [
        lagged(X, np.diff),
        lagged(X, lambda y: 1.0 * (y > 0)),
        within_groups(PANEL, "y"),
        lagged(TOTALS, lambda df: np.diff(df["total"])),
        crossed_changes(X, PANEL["x"]),
    ],
    ids=["differences", "signs", "dropped rows", "an unread copy", "two outcomes"],
)
def test_a_lag_is_found_however_the_body_makes_its_outcome(model):
    with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
        ppl.prior_predictive(model, draws=2)
    with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
        ppl.posterior_predictive(model, made_up_fit(model))


def test_an_outcome_that_the_body_makes_is_simulated_if_it_has_no_lag():
    @ppl.model
    def changes(df):
        change = np.diff(df["y"])
        slope = ppl.param("a", dist.Normal(0, change.std()))
        ppl.observe("y", dist.Normal(slope * np.diff(df["x"]), ppl.constant("spread", change.std())), change)

    assert ppl.prior_predictive(changes(PANEL), draws=2).prior_predictive["y"].shape == (1, 2, 29)
    assert ppl.prior_predictive(within_groups(PANEL, "x"), draws=2).prior_predictive["y"].shape == (1, 2, 25)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_baseline_column_and_the_spread_of_the_outcomes_are_no_lag(dtype):
    @ppl.model
    def visits(y):
        later = y[:, 1:]
        ppl.observe("y", dist.Normal(later.mean() + ppl.param("a", UNIT) * y[:, :1], later.std()), later)

    y = np.random.default_rng(0).normal(100, 7, (500, 4)).astype(dtype)
    assert ppl.prior_predictive(visits(y), draws=2).prior_predictive["y"].shape == (1, 2, 500, 3)


def test_a_single_censored_outcome_has_an_effect():
    @ppl.model
    def total(x, y):
        ppl.observe("y", dist.Censored(dist.Normal(ppl.param("b", UNIT) * x[0], 1), low=0), y)

    model = total(np.ones(1), 1.0)
    result = ppl.effect(model, made_up_fit(model), "x", at=[0, 1])
    assert_allclose(result["expected"].sel(x=0), 1 / np.sqrt(2 * np.pi))


@pytest.mark.parametrize("arms", [[1, np.nan], [np.nan]])
def test_a_gap_is_not_taken_for_a_number_that_fails_a_test_of_equality(arms):
    @ppl.model
    def trial(df):
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * (df["arm"] == 1).to_numpy(float), 1), df.get("y"))

    fit = made_up_fit(trial(pd.DataFrame({"arm": np.arange(30) % 3, "y": X})))
    with pytest.raises(ppl.ModelError, match="reads a missing value"):
        ppl.predict(trial(pd.DataFrame({"arm": arms})), fit)


@pytest.mark.parametrize("off", [0, 1])
def test_a_statistic_is_found_in_a_term_that_the_last_draw_switches_off(off):
    @ppl.model
    def selection(x, y=None):
        is_in = ppl.param("switch", dist.Bernoulli(0.5)) != off
        ppl.observe("y", dist.Normal(is_in * ppl.param("b", UNIT) * (x - x.mean()), 1), y)

    fit = made_up_fit(selection(X, X), switch=[off, 1 - off, 1 - off, off])
    with pytest.raises(ppl.ModelError, match="comes out otherwise for a row"):
        ppl.predict(selection(np.array([100.0, 102.0])), fit)


@pytest.mark.parametrize("groups", ["abc" * 4, "aaacccbbbddd", "aaabbccbcddd", "abbaccddeeff"])
def test_rows_that_the_body_sorts_are_not_averaged_by_the_unsorted_column(groups):
    @ppl.model
    def sorting(df):
        df = df.sort_values("g", kind="stable")
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * df["x"].to_numpy(), 1), df["y"].to_numpy())

    model = sorting(pd.DataFrame({"g": list(groups), "x": X[:12], "y": X[12:24]}))
    with pytest.raises(ppl.ModelError, match="may not be in the order of by"):
        ppl.effect(model, made_up_fit(model), "x", at=[0, 1], by="g")


@pytest.mark.slow
def test_a_sort_is_not_cleared_by_trials_on_which_the_body_fails():
    @ppl.model
    def sorting(df):
        if df["g"].nunique() < 4:
            raise ValueError("a group is lacking")
        df = df.sort_values("g", kind="stable")
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * df["x"].to_numpy(), 1), df["y"].to_numpy())

    model = sorting(pd.DataFrame({"g": list("aaccccbbbddd"), "x": X[:12], "y": X[12:24]}))
    with pytest.raises(ppl.ModelError, match="may not be in the order of by"):
        ppl.effect(model, made_up_fit(model), "x", at=[0, 1], by="g")


def test_a_statistic_is_found_in_a_column_whose_name_has_brackets():
    @ppl.model
    def stock(df):
        rain = df["rain [mm]"].to_numpy()
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * np.cumsum(rain / rain.max()), 1), df.get("y"))

    df = pd.DataFrame({"rain [mm]": np.append(9, abs(X[1:])), "y": X}, pd.Index(range(30), name="day"))
    with pytest.raises(ppl.ModelError, match="comes out otherwise for a row"):
        ppl.predict(stock(2 * df[["rain [mm]"]]), made_up_fit(stock(df)))


@pytest.mark.parametrize("is_centred", [True, False])
def test_as_new_sees_a_prior_that_is_centred_on_its_effects_in_a_body_that_branches(is_centred):
    @ppl.model
    def farms(regions, y):
        region = ppl.index("region", regions)
        ppl.dim("farm", list("pqrs"))
        level = ppl.param("level", UNIT, dims="region")[region]
        own = ppl.param("own", dist.Normal(level if is_centred else 0, 1), dims="farm")
        scale = 1 if ppl.param("s", UNIT) > 0 else 2
        ppl.observe("y", dist.Normal(own if is_centred else level + own, scale), y, dims="farm")

    model = farms(list("aabb"), X[:4])
    fit = made_up_fit(model, own=3.0)
    if is_centred:
        with pytest.raises(ppl.ModelError, match=r'the prior of param\("own"\) reads it'):
            ppl.predict(model, fit, as_new={"region": "typical"})
    else:
        assert_allclose(ppl.predict(model, fit, as_new={"region": "typical"}, expected=True).predictions["y"], 3)


def test_an_argument_that_is_infinite_has_an_effect():
    @ppl.model
    def capped(y, cap=np.inf):
        ppl.observe("y", dist.Normal(jnp.minimum(ppl.param("b", dist.Uniform(1, 2)), cap), 1), y)

    result = ppl.effect(capped(X), made_up_fit(capped(X), b=1.5), "cap", at=[0, 5])
    assert_allclose(result["contrast"].sel(cap=5), 1.5)


def test_a_long_list_of_outcomes_does_not_make_a_fit_run_the_body_for_each():
    def runs_for(count):
        runs = []

        @ppl.model
        def looped(groups):
            runs.append(None)
            level = ppl.param("level", UNIT)
            for number, y in enumerate(groups):
                ppl.observe(f"y{number}", dist.Normal(level, 1), y)

        made_up_fit(looped([X[:3] + number for number in range(count)]))
        return len(runs)

    assert runs_for(20) <= runs_for(5)


def test_a_loop_over_groups_is_cleared_in_a_few_runs_of_the_body():
    runs = []

    @ppl.model
    def looped(groups):
        runs.append(len(groups))
        for number, y in enumerate(groups):
            ppl.observe(f"y{number}", dist.Normal(ppl.param(f"a{number}", UNIT), 1), y)

    simulated = ppl.prior_predictive(looped(list(X.reshape(5, 6))), draws=2, seed=1).prior_predictive
    assert simulated["y4"].shape == (1, 2, 6)
    assert len(runs) < 10


def test_a_lag_is_found_after_many_outcomes_that_read_their_own_rows():
    @ppl.model
    def lifetimes(groups, last):
        rate = ppl.param("rate", dist.Exponential(1))
        for number, time in enumerate(groups):
            ppl.observe(f"t{number}", dist.Censored(dist.Exponential(rate), high=time), time)
        ppl.observe("last", dist.Normal(rate * np.diff(last)[:-1], 1), np.diff(last)[1:])

    with pytest.raises(ppl.ModelError, match=r'observe\("last"\): its distribution .*other rows'):
        ppl.prior_predictive(lifetimes(list(np.exp(X[:27]).reshape(9, 3)), X[-5:]), draws=2)


@pytest.mark.parametrize("dropped", [1, 3])
def test_a_lag_of_an_outcome_of_another_length_is_found(dropped):
    @ppl.model
    def led(y, z):
        ppl.observe("y", UNIT, y[2:])
        ppl.observe("z", dist.Normal(ppl.param("a", UNIT) * y[dropped - 1 : -1], 1), z[dropped:])

    with pytest.raises(ppl.ModelError, match=r'observe\("z"\): its distribution .*other rows'):
        ppl.prior_predictive(led(X, X**2), draws=2)


def test_rows_may_look_up_an_outcome_of_their_group():
    @ppl.model
    def two_levels(group, u, y):
        ppl.observe("u", UNIT, u)
        ppl.observe("y", dist.Normal(u[group], 1e-6), y)

    group = np.arange(30) // 6
    simulated = ppl.prior_predictive(two_levels(group, X[:5], X), draws=2, seed=1).prior_predictive
    assert_allclose(simulated["y"][0, 0], X[group], atol=1e-4)


@ppl.model
def step_by_step(y):
    slope = ppl.param("a", UNIT)
    for time in range(1, len(y)):
        ppl.observe(f"y{time}", dist.Normal(slope * y[time - 1], 1), y[time])


@ppl.model
def leading_indicator(y, z):
    ppl.observe("z", UNIT, z[:-1])
    ppl.observe("y", dist.Normal(ppl.param("a", UNIT) * z[:-1], 1), y[1:])


@pytest.mark.parametrize(
    "model", [lagged(X[:3]), step_by_step(X[:6]), leading_indicator(X, X**2)], ids=["two rows", "scalars", "leading"]
)
def test_a_lag_is_found_however_the_rows_are_shared_among_sites(model):
    with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
        ppl.prior_predictive(model, draws=2)
    with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
        ppl.posterior_predictive(model, made_up_fit(model))


@pytest.mark.parametrize(
    "some_rows",
    [pd.DataFrame.dropna, lambda df: df[df["x"] > 0], lambda df: df[:20], lambda df: df.sort_values("x")],
    ids=["complete", "chosen", "first", "sorted"],
)
def test_an_outcome_of_some_rows_may_read_another_of_its_own_row(some_rows):
    @ppl.model
    def mediated(df):
        ppl.observe("z", UNIT, df["z"].to_numpy())
        part = some_rows(df)
        ppl.observe("y", dist.Normal(part["z"].to_numpy(), 1e-6), part["y"].to_numpy())

    df = PANEL.assign(z=X**2, note=np.where(PANEL["x"] > 0.8, np.nan, 0))
    simulated = ppl.prior_predictive(mediated(df), draws=2, seed=1).prior_predictive
    assert_allclose(simulated["y"][0, 0], some_rows(df)["z"], atol=1e-4)
