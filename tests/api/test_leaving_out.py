"""LOO and cross-validation against exact refits, which a normal model with known variances has in closed form."""

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._scoring import refits
from tests.helpers import ARVIZ_1, UNIT, sample

pytestmark = pytest.mark.filterwarnings("error::ppl.SamplingWarning")
QUIET = {"seed": 1, "progress": False}


def pointwise(result):
    return result.elpd_i if ARVIZ_1 else result.loo_i


def exact(y, cov, row, seen):
    gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen, row])
    return stats.norm.logpdf(y[row], gain @ y[seen], (cov[row, row] - gain @ cov[seen, row]) ** 0.5)


def exact_loo(y, cov):
    return [exact(y, cov, row, np.delete(np.arange(len(y)), row)) for row in range(len(y))]


EFFECTS, ERRORS = np.array([-1.5, 0.2, 0.9, 2.4, -0.3, 1.1, 0.4, 0.0]), np.linspace(0.01, 0.3, 8)


@ppl.model
def studies(y):
    ppl.observe("y", dist.Normal(ppl.param("theta", dist.Normal(ppl.param("mu", UNIT), 1), shape=8), ERRORS), y)


def test_loo_of_a_meta_analysis_needs_no_refit():
    result = ppl.loo(studies(EFFECTS), sample(studies(EFFECTS)), refits=0, seed=1)
    # Weights whose spread is under 1, on over 2,000 effective draws, leave an error under 0.022.
    assert_allclose(pointwise(result), exact_loo(EFFECTS, 1 + np.diag(1 + ERRORS**2)), atol=0.1)
    assert not result.warning
    assert list(az.compare({"a": result, "b": result}).index) == ["a", "b"]


def test_held_out_effects_are_integrated_out_on_streams_of_their_own(monkeypatch):
    seeds, fitted = [], refits.fitted
    monkeypatch.setattr(refits, "fitted", lambda *arguments: seeds.append(arguments[-1]) or fitted(*arguments))
    folds, cov = np.arange(8) % 2, 1 + np.diag(1 + ERRORS**2)
    results = [ppl.cross_validate(studies(EFFECTS), folds=folds, seed=seed, progress=False) for seed in (1, 2)]
    expected = [exact(EFFECTS, cov, row, np.flatnonzero(folds != folds[row])) for row in range(8)]
    error = pointwise(results[0]).attrs["monte_carlo_error"]
    assert_allclose(pointwise(results[0]), expected, atol=4.5 * error)
    assert error < 0.15
    assert len(set(seeds)) == 6
    # Against the full fit, in which each study's own effect has seen it.
    shrunk = np.linalg.inv(np.linalg.inv(1 + np.eye(8)) + np.diag(ERRORS**-2))
    fitted_logs = stats.norm.logpdf(EFFECTS, shrunk @ (EFFECTS / ERRORS**2), np.sqrt(np.diag(shrunk) + ERRORS**2))
    assert_allclose(results[0].p if ARVIZ_1 else results[0].p_loo, sum(fitted_logs - expected), atol=0.1 + 4.5 * error)


X, OUTLYING = np.append(np.linspace(-1, 1, 9), 6), np.append(np.linspace(-1, 1, 9), -9)


@ppl.model
def line(x, y):
    ppl.observe("y", dist.Normal(ppl.param("a", UNIT) + ppl.param("b", UNIT) * x, 1), y)


def test_loo_mends_a_far_outlier(monkeypatch):
    model, expected = line(X, OUTLYING), exact_loo(OUTLYING, 1 + np.outer(X, X) + np.eye(10))
    fit = sample(model)
    if ARVIZ_1:
        assert_allclose(pointwise(ppl.loo(model, fit, refits=0, seed=1)), expected, atol=0.3)
        monkeypatch.setattr("ppl._scoring.loo.is_version_1", lambda: False)
    with pytest.warns(ppl.SamplingWarning, match="1 rows.*still have a Pareto k above"):
        assert pointwise(ppl.loo(model, fit, refits=0))[-1] > expected[-1] + 1
    with pytest.raises(ppl.ModelError, match="the data that was fitted"):
        ppl.loo(line(X[:5], OUTLYING[:5]), fit)


def test_a_refit_scores_a_row_that_importance_sampling_cannot(monkeypatch):
    monkeypatch.setattr("ppl._scoring.loo.is_version_1", lambda: False)
    y, x = np.append(OUTLYING[:-1], 10), np.append(X[:-1], 30)
    result = ppl.loo(line(x, y), sample(line(x, y)), **QUIET)
    assert_allclose(pointwise(result), exact_loo(y, 1 + np.outer(x, x) + np.eye(10)), atol=0.25)
    assert result.pareto_k[-1] == 0


SERIES = np.array([0.3, 1.0, 0.4, 1.9, 2.5, 1.8, 3.9, 3.1])
TIMES = np.arange(1, 9)
FORMS = {
    "observed": lambda drift, y: ppl.observe("y", dist.RandomWalk(dist.Normal(drift, 1), len(y)), y),
    "latent": lambda drift, y: ppl.observe(
        "y", dist.Normal(ppl.param("level", dist.RandomWalk(dist.Normal(drift, 1), len(y))), 0.05), y
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_of_the_last_times_is_scored_given_those_before(form):
    model = ppl.model(lambda y: FORMS[form](ppl.param("drift", UNIT), y))(SERIES)
    cov = np.outer(TIMES, TIMES) + np.minimum.outer(TIMES, TIMES) + 0.0025 * (form == "latent") * np.eye(8)
    result = pointwise(ppl.cross_validate(model, future=3, **QUIET))
    error = result.attrs["monte_carlo_error"]
    assert_allclose(result, [exact(SERIES, cov, time, np.arange(time)) for time in (5, 6, 7)], atol=4.5 * error)
    assert error < 0.05
    if form == "observed":
        assert_allclose(pointwise(ppl.loo(model, sample(model), **QUIET)), exact_loo(SERIES, cov), atol=0.1)
        with pytest.raises(ppl.ModelError, match="leaves none of the 8 times"):
            ppl.cross_validate(model, future=8)
