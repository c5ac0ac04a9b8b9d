"""Folds and forecasts against exact refits, which a normal model with known variances has in closed form."""

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._scoring.timeline import timeline_of
from tests.helpers import ARVIZ_1, UNIT, sample
from tests.scoring.exact import QUIET, assert_scores, exact_folds, exact_loo, given_rows, penalty, pointwise
from tests.scoring.test_loo import EFFECTS, ERRORS, level, studies

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]
Y = np.array([0.3, 1.0, 0.4, 1.9, 2.5, 1.8, 2.9, 3.1])
COV = 1 + np.eye(8)
DAYS = pd.date_range("2024-01-01", periods=8)
MIXED = [5, 0, 7, 2, 4, 1, 6, 3]


def test_held_out_effects_are_integrated_out():
    folds = np.arange(8) % 2
    result = ppl.cross_validate(studies(EFFECTS), folds=folds, **QUIET)
    expected = exact_folds(EFFECTS, 1 + np.diag(1 + ERRORS**2), folds)
    assert_scores(result, expected)
    # Against the full fit, in which each study's own effect has seen it.
    shrunk = np.linalg.inv(np.linalg.inv(COV) + np.diag(ERRORS**-2))
    fitted_logs = stats.norm.logpdf(EFFECTS, shrunk @ (EFFECTS / ERRORS**2), np.sqrt(np.diag(shrunk) + ERRORS**2))
    error = pointwise(result).attrs["monte_carlo_error"]
    assert_allclose(penalty(result), sum(fitted_logs - expected), atol=0.1 + 4.5 * error)
    assert_allclose(result.se, 8**0.5 * pointwise(result).values.std())  # as in ArviZ's K-fold
    assert not ARVIZ_1 or (result.kind, result.n_folds) == ("loo_kfold", 2)


@ppl.model
def by_label(df):
    ppl.dim("study", sorted(df.index))
    ppl.observe("y", dist.Normal(ppl.param("mu", UNIT), 1), df["y"], dims="study")


@ppl.model
def sorted_within(df):
    ppl.observe("y", dist.Normal(ppl.param("mu", UNIT), 1), np.asarray(df["y"])[np.argsort(np.asarray(df["t"]))])


@pytest.mark.slow
def test_folds_follow_their_rows():
    table = pd.DataFrame({"t": range(8), "y": Y, "lab": list("AAABBBBB")}, list("abcdefgh"))
    expected = exact_folds(Y, COV, table["lab"].to_numpy())
    mixed = table.iloc[MIXED]
    polars = pl.DataFrame(mixed.to_dict("list"))
    for model, folds in [
        (by_label(mixed), mixed["lab"]),
        (by_label(mixed), mixed["lab"].to_numpy()),
        (by_label(table), mixed["lab"]),
        (sorted_within(polars), polars["lab"]),
    ]:
        assert_scores(ppl.cross_validate(model, folds=folds, **QUIET), expected)
    with pytest.raises(ppl.ModelError, match="folds could be in either"):
        ppl.cross_validate(by_label(mixed), folds=np.arange(8) % 2)
    with pytest.raises(ppl.ModelError, match="no label for the row 'h'"):
        ppl.cross_validate(by_label(table), folds=table["lab"].rename({"h": "z"}))


@pytest.mark.slow
def test_the_copies_of_a_row_are_dealt_apart_or_held_out_by_its_label():
    weights = np.array([2, 1, 0, 3, 0, 0, 0, 0])
    repeated = Y.repeat(weights)
    assert_scores(ppl.cross_validate(level(Y, weights), folds=6, **QUIET), exact_loo(repeated, COV[:6, :6]))
    folds = np.arange(8) < 2
    expected = exact_folds(repeated, COV[:6, :6], folds.repeat(weights))
    assert_scores(ppl.cross_validate(level(Y, weights), folds=folds, **QUIET), expected)


@pytest.mark.parametrize("folds", [np.arange(2000), 2000])
def test_row_numbers_are_no_folds_of_a_matrix(folds):
    matrix = ppl.model(lambda y: ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 1)), 1), y))
    with pytest.raises(ppl.ModelError, match="2,000 folds for the 2,000 rows"):
        ppl.cross_validate(matrix(np.zeros((2000, 3))), folds=folds)


@pytest.mark.parametrize("folds", [np.arange(100_000), 100_000])
def test_row_numbers_are_no_folds(folds):
    with pytest.raises(ppl.ModelError, match=r"little more than row numbers.*ppl\.loo"):
        ppl.cross_validate(level(np.zeros(100_000)), folds=folds)


def test_a_held_out_outlier_is_bridged():
    y = np.append(Y[:-1], 40)
    assert_scores(ppl.cross_validate(level(y), future=1, **QUIET), given_rows(y, COV, 7, np.arange(7)))
    with pytest.warns(ppl.SamplingWarning) as caught:
        assert ppl.cross_validate(level(y), future=1, draws=90, **QUIET).warning
    assert "likely too low: 7;" in str(caught[-1].message)


def forecasts(y, cov, count):
    return np.array([given_rows(y, cov, time, np.arange(time)) for time in range(len(y) - count, len(y))])


@ppl.model
def dated(y, is_declared=True):
    if is_declared:
        ppl.dim("day", y.index)
    ppl.observe("y", dist.Normal(ppl.param("mu", UNIT), 1), y, dims="day" if is_declared else None)


def test_time_follows_its_labels():
    series = pd.Series(Y, DAYS)
    expected = pd.Series(forecasts(Y, COV, 3), DAYS[-3:])
    for y in (series[::-1], series.iloc[MIXED]):
        result = ppl.cross_validate(dated(y), future=3, **QUIET)
        assert_scores(result, expected[pointwise(result)["day"].values].to_numpy())
    assert_scores(ppl.cross_validate(dated(series[::-1], False), future=3, **QUIET), expected[::-1].to_numpy())


def test_a_fit_is_reused_until_its_weights_fail():
    y = np.array([0.1, -0.2, 0.3, 0, 0.2, 9, 1.2, 1.4])
    result = ppl.cross_validate(level(y), future=4, **QUIET)
    expected = forecasts(y, COV, 4)
    assert_scores(result, expected)
    assert_allclose(result.se, 2 * pointwise(result).values.std())  # as in ArviZ's LFO
    fitted_logs = stats.norm.logpdf(y[4:], y.sum() / 9, (1 + 1 / 9) ** 0.5)
    assert_allclose(penalty(result), sum(fitted_logs - expected), atol=1)  # the outlier's own term is that noisy
    assert np.flatnonzero(result.pareto_k).tolist() == [3]
    if ARVIZ_1:
        assert (result.kind, result.min_observations, result.refits.tolist()) == ("lfo_cv", 4, [5, 6])
        assert "4 forecast origins" in str(result)
    assert len(az.compare({"a": result, "b": result})) == 2


def test_every_outcome_that_has_the_times_is_cut():
    @ppl.model
    def several():
        ppl.dim("day", DAYS[::-1])
        ppl.dim("sensor", list("abcdefgh"))
        mean = dist.Normal(ppl.param("mu", UNIT), 1)
        ppl.observe("y", mean, np.zeros((8, 8)), dims=("day", "sensor"))
        ppl.observe("across", mean, np.zeros((2, 8)), dims=("gauge", "day"))
        ppl.observe("long", dist.Normal(ppl.index("day", DAYS[[7, 0, 7]]), 1), np.zeros(3))
        ppl.observe("unnamed", mean, np.zeros((8, 3)))
        ppl.observe("timeless", mean, np.zeros(8), dims="sensor")

    layout = several()._layout()
    times = timeline_of(several(), layout.sites["y"], layout, None).times
    assert list(times) == ["y", "across", "long", "unnamed"]
    for each in (times["y"][:, 0], times["across"][0], times["unnamed"][:, 0]):
        assert each.tolist() == list(range(8))[::-1]
    assert times["long"].tolist() == [7, 0, 7]
    assert "timeless" in timeline_of(several(), layout.sites["y"], layout, "sensor").times
    with pytest.raises(ppl.ModelError, match="time='week' is not among"):
        ppl.cross_validate(several(), future=1, time="week", var_name="y")


TIMES = np.arange(1, 9)
WALK = np.minimum.outer(TIMES, TIMES)


@pytest.mark.slow
def test_a_second_outcome_loses_its_future_and_counts_in_the_weights():
    @ppl.model
    def gauges(y, z):
        walk = ppl.param("level", dist.RandomWalk(dist.Normal(0, 1), len(y)), dims="day")
        ppl.observe("y", dist.Normal(walk, 1), y, dims="day")
        ppl.observe("z", dist.Normal(walk[:, None], 1), z, dims=("day", "sensor"))

    readings = Y[:, None] + np.random.default_rng(0).normal(size=(8, 3))
    cov = np.kron(WALK, np.ones((3, 3))) + np.eye(24)
    expected = [given_rows(readings.ravel(), cov, 3 * time, np.arange(3 * time)) for time in (5, 6, 7)]
    assert_scores(
        ppl.cross_validate(gauges(readings[:, 0], readings[:, 1:]), future=3, var_name="y", **QUIET), expected
    )


FORMS = {
    "observed": lambda drift, y: ppl.observe("y", dist.RandomWalk(dist.Normal(drift, 1), len(y)), y),
    "latent": lambda drift, y: ppl.observe(
        "y", dist.Normal(ppl.param("level", dist.RandomWalk(dist.Normal(drift, 1), len(y))), 0.05), y
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_of_the_last_times_is_scored_given_those_before(form):
    model = ppl.model(lambda y: FORMS[form](ppl.param("drift", UNIT), y))(Y)
    cov = np.outer(TIMES, TIMES) + WALK + 0.0025 * (form == "latent") * np.eye(8)
    assert_scores(ppl.cross_validate(model, future=3, **QUIET), forecasts(Y, cov, 3), most=0.05)
    if form == "observed":
        assert_scores(ppl.loo(model, sample(model), **QUIET), exact_loo(Y, cov))
        with pytest.raises(ppl.ModelError, match="leaves none of the 8 times"):
            ppl.cross_validate(model, future=8)


@pytest.mark.slow
def test_whole_subjects_are_scored_with_their_own_lags():
    rng = np.random.default_rng(1)
    df = pd.DataFrame({"subject": np.repeat(np.arange(8), 6), "y": rng.normal(size=(8, 6)).cumsum(1).ravel()})

    def lag(df):
        return df.groupby("subject")["y"].shift().fillna(0).to_numpy()

    panel = ppl.model(lambda df: ppl.observe("y", dist.Normal(ppl.param("rho", UNIT) * lag(df), 1), df["y"]))
    folds = df["subject"] % 2
    expected = exact_folds(df["y"].to_numpy(), np.outer(lag(df), lag(df)) + np.eye(48), folds.to_numpy())
    assert_scores(ppl.cross_validate(panel(df), folds=folds, **QUIET), expected)


@pytest.mark.parametrize("in_index", [False, True])
def test_unlabelled_rows_are_refused_where_their_dates_are_out_of_order(in_index):
    @ppl.model
    def level(df, step):
        ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 1)), 1), df["y"].to_numpy()[::step])

    table = pd.DataFrame({"y": np.sin(np.arange(12)), "day": pd.date_range("2024-01-01", periods=6).repeat(2)[::-1]})
    table = table.set_index("day") if in_index else table
    for rows in (table, table.sample(frac=1, random_state=1)):
        with pytest.raises(ppl.ModelError, match="the last rows are not the newest"):
            ppl.cross_validate(level(rows, 1), future=2)
    for sound in (level(table, -1), level(table[::-1], 1)):
        layout = sound._layout()
        assert timeline_of(sound, layout.sites["y"], layout, None).positions.tolist() == list(range(12))


@pytest.mark.parametrize("days", [8, 10])
def test_an_outcome_with_dates_of_its_own_is_cut_by_those(days):
    @ppl.model
    def two(y, z):
        mean = dist.Normal(ppl.param("mu", UNIT), 1)
        ppl.observe("y", mean, y)
        ppl.observe("z", mean, z)

    model = two(pd.Series(Y, DAYS), pd.Series(0.0, pd.date_range(DAYS[4], periods=days)))
    layout = model._layout()
    times = timeline_of(model, layout.sites["y"], layout, None).times
    assert times["z"].tolist() == [4, 5, 6, 7] + [8] * (days - 4)
