"""The test of leaks, on bodies that do and do not read what is held out."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import ppl
from ppl import distributions as dist
from ppl._leaks.search import check_no_leak
from ppl._leaks.splits import ByFolds, ByTimes
from tests.helpers import UNIT, made_up_fit

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"subject": np.arange(24) // 4, "t": range(24), "x": rng.normal(size=24), "y": rng.normal(size=24)}
)
TABLE = TABLE.assign(answer=rng.choice(["yes", "no"], 24), trials=rng.integers(1, 30, 24), log_y=TABLE["y"] / 3)
TABLE["wins"] = rng.binomial(TABLE["trials"], 0.7)


def line(x, y):
    ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * np.asarray(x, float), 1), y)


def chance(x, y, trials=1):
    ppl.observe("y", dist.Binomial(np.asarray(trials), logit=ppl.param("b", UNIT) * np.asarray(x, float)), y)


def mean_of(df, y):
    return y.groupby(df["subject"]).transform("mean")


def lag_of(df, y):
    return y.groupby(df["subject"]).shift().fillna(0)


def standard(y):
    return (y - y.mean()) / y.std()


def by_constant(df):
    subject = ppl.index("subject", df["subject"])
    line(ppl.constant("usual", df.groupby("subject")["y"].mean())[subject], df["y"])


def by_prior(df):
    effects = ppl.param("a", dist.Normal(df.groupby("subject")["y"].mean().to_numpy(), 1))
    ppl.observe("y", dist.Normal(effects[df["subject"].to_numpy()], 1), df["y"])


def scaled(df):
    mean = ppl.terms("mu", "x + (1 | subject)", df, scale=df["y"].std(), centre=df["y"].mean())
    ppl.observe("y", dist.Normal(mean, ppl.param("s", dist.HalfNormal(df["y"].diff().std()))), df["y"])


def censored(df):
    limit = np.where(df["answer"] == "yes", df["y"], np.inf)
    ppl.observe("y", dist.Censored(dist.Normal(ppl.param("b", UNIT), 1), high=limit), df["y"])


def sorting(body):
    """The body, on a table that it must first put in order."""
    return lambda df: body(df.sort_values("t").reset_index(drop=True)), TABLE.sample(frac=1, random_state=1)


def lagged(df):
    line(lag_of(df, df["y"]), df["y"])


def by_formula(formula, last=lag_of):
    def body(df):
        mean = ppl.terms("mu", formula, df.assign(last=last(df, df["y"])), scale=1, centre=df["y"].iloc[0])
        ppl.observe("y", dist.Normal(mean, 1), df["y"])

    return body


def by_constant_in_a_formula(df):
    usual = ppl.constant("usual", df.groupby("subject")["y"].mean().to_numpy())
    by_formula("last", lambda df, y: usual[df["subject"]])(df)


def running_baseline(df):
    usual = df.groupby("subject")["y"].cumsum().to_numpy()
    ppl.observe("y", dist.Normal(usual, ppl.param("s", dist.HalfNormal(1))), df["y"])


def own_total(df):
    totals = df.groupby("cell")["y"].sum()
    line(totals, totals)


def differenced(lag):
    """A regression of each subject's four changes on those so many steps before."""

    def body(levels):
        changes = np.diff(levels.reshape(6, 6))
        line(changes[:, 1 - lag : 5 - lag].ravel(), changes[:, 1:].ravel())

    return body, np.random.default_rng(1).normal(size=36)


# Each body, and the ways of holding rows out under which it leaks.
EVERY = "rows subjects future"
BODIES = {
    "scaled priors": (scaled, ""),
    "standardised": (lambda df: line(df["x"], standard(df["y"])), ""),
    "in single precision": (lambda df: line(df["x"], standard(df["y"])), TABLE.astype({"y": "f"}), ""),
    "a change from a predictor": (lambda df: line(df["x"], df["y"] - df["x"]), ""),
    "trials by row": (lambda df: chance(df["x"], df["wins"], df["trials"]), ""),
    "trials from the outcome": (lambda df: chance(df["x"], df["wins"], df["wins"] + df["t"]), ""),
    "censored": (censored, ""),
    "sorted": (*sorting(lambda df: line(df["x"], df["y"])), ""),
    "packed": (lambda a: line(a[:, 0], a[:, 1]), TABLE[["x", "y"]].to_numpy(), ""),
    "a trend": (lambda df: line(df["t"], df["y"]), TABLE.assign(y=np.arange(24) ** 2.0), ""),
    "a lag": (lagged, "rows"),
    "a sorted lag": (*sorting(lagged), "rows"),
    "a standardised lag": (lambda df: line(lag_of(df, standard(df["y"])), standard(df["y"])), "rows"),
    "a lag of text": (lambda df: chance(lag_of(df, 1.0 * (df["answer"] == "yes")), df["answer"] == "yes"), "rows"),
    "a lag across subjects": (lambda df: line(df["y"].shift().fillna(0), df["y"]), "rows subjects"),
    "a lead": (lambda df: line(df.groupby("subject")["y"].shift(-1).fillna(0), df["y"]), "rows future"),
    "a baseline": (lambda df: line(df["x"] * df["y"][:4].mean(), df["y"]), "rows subjects"),
    "the last value": (lambda df: line(df["x"] * df["y"].iloc[-1], df["y"]), EVERY),
    "itself": (lambda df: line(np.sign(df["y"]), df["y"]), EVERY),
    "a mean": (lambda df: line(mean_of(df, df["y"]), df["y"]), EVERY),
    "a sorted mean": (*sorting(lambda df: line(mean_of(df, df["y"]), df["y"])), EVERY),
    "a mean of the others": (lambda df: line(4 * mean_of(df, df["y"]) - df["y"], df["y"]), EVERY),
    "a mean of text": (lambda df: chance(mean_of(df, df["answer"] == "yes"), df["answer"] == "yes"), EVERY),
    "a mean of wins": (lambda df: chance(mean_of(df, df["wins"]), df["wins"], df["trials"]), EVERY),
    "a mean of a change": (lambda df: line(mean_of(df, df["y"] - df["x"]), df["y"] - df["x"]), EVERY),
    "a mean of a copy": (lambda df: line(mean_of(df, df["y"]), df["log_y"]), EVERY),
    "a constant": (by_constant, EVERY),
    "a prior": (by_prior, EVERY),
    "a lag in a formula": (by_formula("scale(last)"), "rows"),
    "a mean in a formula": (by_formula("x + last", mean_of), EVERY),
    "a constant in a formula": (by_constant_in_a_formula, EVERY),
    "a known error": (lambda df: ppl.observe("y", dist.Normal(ppl.param("b", UNIT), df["y"] ** 2), df["y"]), ""),
    "itself with no coefficient": (running_baseline, EVERY),
    "a lagged difference": (*differenced(1), "rows"),
    "its own total": (own_total, pd.DataFrame({"cell": np.arange(96) // 4, "y": rng.integers(0, 2, 96)}), EVERY),
    "its own difference": (*differenced(0), EVERY),
}


def splits(model):
    site = model._layout().sites["y"]
    rows = np.arange(24)
    return {"rows": ByFolds(site, rows), "subjects": ByFolds(site, rows // 4), "future": ByTimes(site, {"y": rows}, 18)}


def leaks(model, split):
    try:
        check_no_leak(model, split, "loo")
    except ppl.ModelError as error:
        return "is worked out from" in str(error)
    return False


# These take many trials, and each has a near relative among the others.
COSTLY = {"a sorted mean", "a mean in a formula", "a constant in a formula", "its own total", "a lagged difference"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in COSTLY else name for name in BODIES]
)
@pytest.mark.sweep
def test_each_body_leaks_just_where_it_should(name):
    body, *data, expected = BODIES[name]
    model = ppl.model(body)(*data or [TABLE])
    assert [way for way, split in splits(model).items() if leaks(model, split)] == expected.split()


HOLDERS = {
    "list": lambda y: (list(y), lambda held: held),
    "dict": lambda y: ({"y": y}, lambda held: held["y"]),
    "polars": lambda y: (pl.DataFrame({"y": y}), lambda held: held["y"].to_numpy()),
    "xarray": lambda y: (xr.DataArray(y), lambda held: held.values),
    "dataset": lambda y: (xr.Dataset({"y": ("row", y)}), lambda held: held["y"].values),
    "numbered columns": lambda y: (pd.DataFrame(y), lambda held: held[0]),
    "categories": lambda y: (pd.Categorical(y), lambda held: held),
    "nullable": lambda y: (pd.Series(y, dtype="Float64"), lambda held: held),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_outcome_is_found_however_it_is_held(holder):
    held, values = HOLDERS[holder](TABLE["y"].to_numpy())

    @ppl.model
    def body(held):
        y = pd.Series(np.asarray(values(held), float))
        line(y.groupby(np.arange(24) // 4).transform("mean"), y)

    assert leaks(body(held), splits(body(held))["rows"])


def test_each_call_refuses_in_its_own_name():
    model = ppl.model(by_constant)(TABLE)
    with pytest.raises(ppl.ModelError, match=r'^loo: the distribution of a row of observe\("y"\)'):
        ppl.loo(model, made_up_fit(model))
    for options in ({"folds": 3}, {"folds": TABLE["subject"]}, {"future": 5}):
        with pytest.raises(ppl.ModelError, match=r"^cross_validate: the distribution of a row"):
            ppl.cross_validate(model, **options)


def test_a_forecast_may_not_read_another_outcome_of_its_own_time():
    @ppl.model
    def chain(df, lag):
        ppl.observe("x", UNIT, df["x"])
        line(df["x"].shift(lag).fillna(0), df["y"])

    times = dict.fromkeys("yx", np.arange(24))
    found = [leaks(chain(TABLE, lag), ByTimes(chain(TABLE, 0)._layout().sites["y"], times, 18)) for lag in (0, 1)]
    assert found == [True, False]


def test_a_test_that_cannot_run_has_not_passed():
    @ppl.model
    def strict(y):
        assert (np.diff(y) > 0).all()
        line(1, y)

    with pytest.raises(ppl.ModelError, match="the body fails when the values of y change places"):
        ppl.cross_validate(strict(np.arange(24.0)))


# At a point of ordinary size, each of these hides what it is given: by saturating, overflowing or being switched off.
MASKS = {
    "a saturated link": lambda x: jax.nn.sigmoid(ppl.param("b", UNIT) * (2000 + x)),
    "an overflow": lambda x: jnp.exp(ppl.param("b", UNIT) * (1e6 + x)),
    "a far hinge": lambda x: jnp.maximum(ppl.param("knot", dist.Normal(3000, 50)) - (2998 + x), 0),
    "a negative part": lambda x: jnp.minimum(ppl.param("b", UNIT), 0) * x,
    "switches": lambda x: ppl.param("on", dist.Bernoulli(0.5), shape=6).prod() * x,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_leak_is_seen_though_it_does_not_show_at_every_point(mask):
    @ppl.model
    def masked(df):
        ppl.observe("y", dist.Normal(MASKS[mask](mean_of(df, df["y"]).to_numpy()), 1), df["y"])

    assert leaks(masked(TABLE), splits(masked(TABLE))["subjects"])


@pytest.mark.parametrize("shape", [(6, 8), (8, 6)])
def test_a_matrix_is_shuffled_across_what_is_held_out_whichever_axis_is_longer(shape):
    y = np.random.default_rng(0).normal(size=shape)
    averaged = ppl.model(lambda y, axis: line(y.mean(axis, keepdims=True), y))
    with pytest.raises(ppl.ModelError, match="is worked out from"):
        ppl.cross_validate(averaged(y, 1), folds=2)
    with pytest.raises(ppl.ModelError, match="is worked out from"):
        ppl.cross_validate(averaged(y, 0), future=2)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 8), (8, 6)])
def test_the_rows_of_a_matrix_may_read_their_own_past(shape):
    y = np.random.default_rng(0).normal(size=shape)
    model = ppl.model(lambda y: line(np.pad(y[:, :-1], [(0, 0), (1, 0)]), y))(y)
    site = model._layout().sites["y"]
    subjects, times = np.indices(shape)
    check_no_leak(model, ByFolds(site, subjects), "cross_validate")
    check_no_leak(model, ByTimes(site, {"y": times}, 4), "cross_validate")


def test_a_single_number_in_a_data_set_is_not_shuffled():
    model = ppl.model(lambda data: line(data["x"], np.sin(3 * data["y"].values)))
    model = model(xr.Dataset({"x": 2.0, "y": ("row", TABLE["y"].to_numpy())}))
    check_no_leak(model, splits(model)["rows"], "loo")
