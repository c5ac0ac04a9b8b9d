"""LOO against exact leave-one-out, which conjugate models have in closed form."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ppl
from benchmarks.outliers import student_scores, unknown_noise
from ppl import distributions as dist
from ppl._scoring import table
from ppl._scoring.smoothing import Smoothed, good_k, smoothed
from tests.helpers import ARVIZ_1, UNIT, made_up_fit, sample
from tests.scoring.exact import DRAWS, QUIET, assert_scores, drawn_on, exact_fit, exact_loo, penalty, pointwise

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]
TOO_FEW_TO_MATCH = 380  # draws, with which a row goes straight to a refit
GRID = np.linspace(-10, 10, 20_001)


@ppl.model
def level(y, weights=None):
    ppl.observe("y", dist.Normal(ppl.param("mu", UNIT), 1), y, weights=weights)


def level_fit(y, weights=None, draws=DRAWS):
    counts = np.ones(len(y)) if weights is None else weights
    precision = 1 + counts.sum()
    mu = np.random.default_rng(0).normal(counts @ y / precision, precision**-0.5, draws)
    return made_up_fit(level(y, weights), draws, mu=mu)


def test_tame_rows_get_arvizs_own_result_on_the_log_scale():
    y = np.random.default_rng(1).normal(size=12)
    fit = level_fit(y)
    theirs = az.loo(ppl.log_likelihood(level(y), fit), pointwise=True)
    with az.rc_context({"stats.ic_scale": "deviance"}):
        ours = ppl.loo(level(y), fit)
    assert type(ours) is type(theirs)
    assert ours.scale == "log"
    assert_allclose([ours.se, penalty(ours)], [theirs.se, penalty(theirs)], atol=2e-3)
    assert_allclose(ours.pareto_k, theirs.pareto_k, atol=0.05)
    assert_scores(ours, exact_loo(y, 1 + np.eye(12)))
    assert "elpd_loo" in str(ours)
    assert len(az.compare({"ours": ours, "theirs": theirs})) == 2
    with pytest.raises(ppl.ModelError, match="the data that was fitted"):
        ppl.loo(level(y[:5]), fit)


def test_a_large_table_is_read_in_pieces(monkeypatch):
    y = np.append(np.random.default_rng(1).normal(size=1200), [40, -35, 30])
    fit = level_fit(y, draws=3989)  # a prime, which fills no block evenly
    monkeypatch.setattr(table, "_MAX_PIECE", 2 * 8 * DRAWS)
    result = ppl.loo(level(y), fit)
    assert_scores(result, stats.norm.logpdf(y, (y.sum() - y) / len(y), (1 + 1 / len(y)) ** 0.5))
    assert np.flatnonzero(result.pareto_k).tolist() == [1200, 1201, 1202]
    densities = stats.norm.logpdf(y[:, None], fit.posterior["mu"].values.ravel())
    fitted_logs = special.logsumexp(densities, axis=1) - np.log(3989)
    assert_allclose(penalty(result), np.sum(fitted_logs - pointwise(result).values), atol=0.01)


def test_weights_of_infinite_mean_are_seldom_passed():
    """ArviZ's k alone passes one such row in ten, whose score is then too high by 2."""
    pareto_k = smoothed(np.random.default_rng(0).normal(size=(200, DRAWS)) ** 2 / 2, 1).pareto_k
    assert (pareto_k <= good_k(DRAWS)).mean() < 0.02


@pytest.mark.parametrize("kind", ["constant", "floor"])
def test_a_row_whose_likelihood_is_flat_is_scored(kind):
    rng = np.random.default_rng(0)
    if kind == "constant":
        x = np.append(0, rng.normal(size=30))
        y = rng.logistic(size=31) < x
        model = ppl.model(lambda: ppl.observe("y", dist.Bernoulli(logit=ppl.param("b", UNIT) * x), y))()
        terms = stats.bernoulli.logpmf(y[:, None], special.expit(x[:, None] * GRID))
    else:
        y = np.append(9.5, rng.normal(size=30))

        @ppl.model
        def contaminated():
            parts = [dist.Normal(ppl.param("b", UNIT), 1), dist.Uniform(-50, 50)]
            ppl.observe("y", dist.Mixture([0.95, 0.05], parts), y)

        model = contaminated()
        terms = np.log(0.95 * stats.norm.pdf(y[:, None], GRID) + 0.05 / 100)
    terms = terms.clip(-1e3)
    joint = stats.norm.logpdf(GRID) + terms.sum(0)
    result = ppl.loo(model, exact_fit(model, b=drawn_on(GRID, joint)), refits=0)
    assert_scores(result, special.logsumexp(joint) - special.logsumexp(joint - terms, axis=1))


def slipped(rows, columns, outlier, draws=DRAWS):
    """A regression with one slipped decimal point, and exact draws of its posterior."""
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    y = np.append(outlier, rng.normal(size=rows - 1))
    slopes, squares = np.linalg.lstsq(x, y)[:2]
    sigma = np.sqrt(squares / rng.chisquare(rows - columns, draws))
    noise = rng.multivariate_normal(np.zeros(columns), np.linalg.inv(x.T @ x), draws)
    model = unknown_noise(x, y)
    fit = made_up_fit(model, draws, b=slopes + sigma[:, None] * noise, log_sigma=np.log(sigma))
    return model, fit, student_scores(x, y)


@pytest.mark.parametrize("case", [(40, 12, 50), (100, 8, 40)])
def test_moment_matching_repairs_a_far_outlier(case):
    model, fit, expected = slipped(*case)
    result = ppl.loo(model, fit, refits=0, seed=1)
    assert_scores(result, expected)
    assert not ARVIZ_1 or result.influence_pareto_k[0] > 1


def test_a_cloud_that_stops_short_is_reported_as_not_repaired(monkeypatch):
    monkeypatch.setattr("ppl._scoring.moment_matching._MAX_STEPS", 8)
    # Its Pareto k can be good by chance, as it is made here.
    monkeypatch.setattr("ppl._scoring.moment_matching.smoothed", lambda logs, _: Smoothed(logs, np.zeros(1)))
    model, fit, _ = slipped(100, 8, 40)
    with pytest.warns(ppl.SamplingWarning, match="1 rows.*were not repaired.*far off: 0; raise refits="):
        result = ppl.loo(model, fit, refits=0, seed=1)
    assert result.warning
    assert result.pareto_k[0] > 0.7


@pytest.mark.slow
def test_a_refitted_outlier_gets_the_ratio_of_normalising_constants():
    model, fit, expected = slipped(100, 8, 40, TOO_FEW_TO_MATCH)
    result = ppl.loo(model, fit, **QUIET)
    assert_scores(result, expected)
    assert result.pareto_k[0] == 0


def test_a_refit_leaves_out_one_copy():
    y = np.array([0.0, 9])
    weights = np.array([1, 2])
    result = ppl.loo(level(y, weights), level_fit(y, weights, TOO_FEW_TO_MATCH), **QUIET)
    assert_scores(result, exact_loo(y.repeat(weights), 1 + np.eye(3)))
    assert result.pareto_k.values.tolist() == [0, 0, 0]


def test_a_whole_weight_is_so_many_rows():
    y = np.array([0.3, -1, 2, 0.5])
    weights = np.array([14, 0, 4, 1])
    result = ppl.loo(level(y, weights), level_fit(y, weights))
    repeated = ppl.loo(level(y.repeat(weights)), level_fit(y.repeat(weights)))
    assert_scores(result, exact_loo(y.repeat(weights), 1 + np.eye(19)))
    assert_allclose([result.se, result.n_data_points], [repeated.se, 19])
    assert pointwise(result)["y_dim_0"].values.tolist() == [0] * 14 + [2] * 4 + [3]
    with pytest.raises(ppl.ModelError, match=r"loo: a score for each of the .* Binomial"):
        ppl.loo(level(y, 1e13 * weights), level_fit(y, 1e13 * weights))


def test_a_row_of_any_other_weight_is_one_term():
    y = np.array([0.3, -1, 1, 0.5])
    weights = np.array([1.5, 0.5, 1, 1])
    terms = weights[:, None] * stats.norm.logpdf(y[:, None], GRID)
    joint = stats.norm.logpdf(GRID) + terms.sum(0)
    expected = special.logsumexp(joint) - special.logsumexp(joint - terms, axis=1)
    assert_scores(ppl.loo(level(y, weights), level_fit(y, weights)), expected)


def test_one_copy_is_left_out_of_rows_that_share_a_class():
    @ppl.model
    def sites(site, y, weights):
        code = ppl.index("site", site)
        wet = ppl.param("wet", dist.Bernoulli(0.4), dims="site")
        ppl.observe("y", dist.Bernoulli(0.7 * wet[code]), y, weights=weights)

    model = sites(list("aabc"), np.array([1, 0, 0, 1]), np.array([1, 2, 3, 2]))
    missed = [0.6 + 0.4 * 0.3**visits for visits in (2, 3)]
    expected = [0.4 * 0.3**2 * 0.7 / missed[0], 0.3, 0.3, *[missed[1] / missed[0]] * 3, 0.7, 0.7]
    assert_allclose(pointwise(ppl.loo(model, exact_fit(model, wet=1))), np.log(expected))


@pytest.mark.slow
def test_the_row_that_bounds_a_parameter_is_refitted():
    """Its weights look harmless, and miss all the mass below it."""
    y = np.append(np.linspace(0.1, 1, 9), 3)
    model = ppl.model(lambda y: ppl.observe("y", dist.Uniform(0, ppl.param("top", dist.Uniform(0, 50))), y))(y)
    fit = exact_fit(model, top=stats.truncpareto(9, 50 / 3, scale=3).rvs(DRAWS, random_state=0))
    with pytest.warns(ppl.SamplingWarning, match="not repaired.*far off: 9;"):
        ppl.loo(model, fit, refits=0)


EFFECTS = np.array([-1.5, 0.2, 0.9, 2.4, -0.3, 1.1, 0.4, 0.0])
ERRORS = np.linspace(0.01, 0.3, 8)


@ppl.model
def studies(y):
    ppl.observe("y", dist.Normal(ppl.param("theta", dist.Normal(ppl.param("mu", UNIT), 1), shape=8), ERRORS), y)


def test_loo_of_a_meta_analysis_needs_no_refit():
    fit = sample(studies(EFFECTS))
    result = ppl.loo(studies(EFFECTS), fit, refits=0, seed=1)
    assert_scores(result, exact_loo(EFFECTS, 1 + np.diag(1 + ERRORS**2)))
    assert not result.warning


def bounded_by_a_factor(top, y):
    ppl.factor("y", jnp.where(y < top, -jnp.log(top), -jnp.inf), likelihood=True)


def bounded_with_unknowns_of_its_own(top, y):
    ppl.observe("y", dist.Uniform(-ppl.param("below", dist.Uniform(0, 1e-3), shape=len(y)), top), y)


@pytest.mark.parametrize(
    "outcome", [bounded_by_a_factor, pytest.param(bounded_with_unknowns_of_its_own, marks=pytest.mark.slow)]
)
def test_the_row_that_bounds_a_shared_parameter_is_found_however_it_is_written(outcome):
    """The weights alone score the last row at −1.2, where the truth is −10."""
    y = np.append(np.linspace(0.1, 1, 9), 3)
    model = ppl.model(lambda y: outcome(ppl.param("top", dist.Uniform(0, 50)), y))(y)
    top = stats.truncpareto(9, 50 / 3, scale=3).rvs(DRAWS, random_state=0)
    fit = exact_fit(model, top=top, below=np.random.default_rng(0).uniform(0, 1e-3, (DRAWS, 10)))
    with pytest.warns(ppl.SamplingWarning, match="not repaired.*far off: 9;"):
        ppl.loo(model, fit, refits=0, seed=1)


@pytest.mark.slow
def test_a_row_that_bounds_only_its_own_unknown_needs_no_refit():
    @ppl.model
    def rounded(y):
        theta = ppl.param("theta", UNIT, shape=len(y))
        ppl.observe("y", dist.Uniform(theta - 1, theta + 1), y)

    theta = stats.truncnorm(EFFECTS - 1, EFFECTS + 1).rvs((DRAWS, 8), random_state=0)
    result = ppl.loo(rounded(EFFECTS), exact_fit(rounded(EFFECTS), theta=theta), refits=0, seed=1)
    assert not result.warning
    expected = np.log((stats.norm.cdf(EFFECTS + 1) - stats.norm.cdf(EFFECTS - 1)) / 2)
    assert_allclose(pointwise(result), expected, atol=0.02)
