"""Closed forms for normal models, and fits of exact draws."""

import numpy as np
from scipy import stats

from tests.helpers import ARVIZ_1, made_up_fit

QUIET = {"seed": 1, "progress": False}
DRAWS = 4000


def pointwise(result):
    return result.elpd_i if ARVIZ_1 else result.loo_i


def penalty(result):
    return result.p if ARVIZ_1 else result.p_loo


def given_rows(y, cov, row, seen):
    """The log density of one entry of a normal vector of mean 0, given some others."""
    gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen, row])
    return stats.norm.logpdf(y[row], gain @ y[seen], (cov[row, row] - gain @ cov[seen, row]) ** 0.5)


def exact_loo(y, cov):
    return np.array([given_rows(y, cov, row, np.delete(np.arange(len(y)), row)) for row in range(len(y))])


def exact_folds(y, cov, folds):
    return np.array([given_rows(y, cov, row, np.flatnonzero(folds != folds[row])) for row in range(len(y))])


def exact_fit(model, **draws):
    return made_up_fit(model, DRAWS, **draws)


def drawn_on(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    return np.random.default_rng(0).choice(grid, DRAWS, p=weights / weights.sum())


def assert_scores(result, expected, most=0.1):
    """Each score is right within its stated error, which is itself estimated from 20 blocks; and that is small."""
    found = pointwise(result)
    errors = found["mcse"].values
    assert errors.max() < most
    np.testing.assert_array_less(abs(found.values - expected), 5 * errors + 1e-3)
