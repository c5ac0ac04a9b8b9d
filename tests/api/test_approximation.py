"""Modes, approximations and evidence, against closed forms."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl._api import approximation
from tests.helpers import Y, compilations, conjugate, conjugate_posterior, made_up_fit, sample, schools

pytestmark = pytest.mark.filterwarnings("error::ppl.SamplingWarning")
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(30), 2000 + np.arange(30.0), 1e-3 * rng.normal(size=30)])
OUTCOME, PRIOR = X @ [-3.0, 0.002, 500] + rng.normal(size=30), np.array([100, 1, 1e3])
COVARIANCE = np.linalg.inv(X.T @ X + np.diag(PRIOR**-2))
MEAN = COVARIANCE @ X.T @ OUTCOME
COUNTS, SHARES = np.array([3, 1, 4, 6]), np.array([12, 5, 20])


@ppl.model
def linear():
    ppl.observe("y", dist.Normal(X @ ppl.param("b", dist.Normal(0, PRIOR)), 1), OUTCOME)


@ppl.model
def counts():
    ppl.observe("k", dist.Poisson(ppl.param("rate", dist.Gamma(3, 2))), COUNTS)
    ppl.observe("n", dist.Multinomial(37, ppl.param("p", dist.Dirichlet([2, 2, 2]))), SHARES)


POISSON_EVIDENCE = 3 * np.log(2) - 17 * np.log(6) + special.gammaln(17) - special.gammaln([3, *(COUNTS + 1)]).sum()
COUNTS_EVIDENCE = POISSON_EVIDENCE + stats.dirichlet_multinomial([2, 2, 2], 37).logpmf(SHARES)


def test_modes():
    assert_allclose((ppl.optimize(linear(), seed=1)["b"] - MEAN) / np.sqrt(np.diag(COVARIANCE)), 0, atol=1e-5)
    mode = ppl.optimize(counts(), seed=1)
    assert_allclose([mode["rate"], *mode["p"]], [16 / 6, *((SHARES + 1) / 40)], rtol=1e-6)
    assert_allclose(counts().condition(mode).logp({}), counts().logp(mode))
    mode = ppl.optimize(counts(), jacobian=True, init=mode)
    assert_allclose([mode["rate"], *mode["p"]], [17 / 6, *((SHARES + 2) / 43)], rtol=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"ad": "forward"}, {"ad": ppl.ad.Reverse(compiled=False)}, {"dtype": "float32"}])
def test_any_backend_finds_a_mode(options):
    mode = ppl.optimize(ppl.LogDensity(lambda x: 3 * x[0] - jnp.exp(x[0]), 1), init={"x": [0]}, **options)
    assert_allclose(mode["x"], np.log(3), atol=1e-3)


@pytest.mark.slow
def test_the_mode_of_an_angle_and_of_many_badly_scaled_coordinates():
    scales = np.geomspace(1e-4, 1e4, 2000)

    @ppl.model
    def model():
        ppl.param("angle", dist.VonMises(3, 2))
        ppl.param("x", dist.Logistic(scales, scales))

    mode = ppl.optimize(model(), seed=1)
    assert_allclose([mode["angle"] / 3, *(mode["x"] / scales)], 1, atol=1e-4)


def flat(name):
    return ppl.param(name, dist.Flat())


NO_MODE = {
    "no mode.*tau": schools(),
    "flat along a, b,": ppl.model(
        lambda: ppl.observe("y", dist.Normal(flat("a") + flat("b"), ppl.param("s", dist.HalfNormal(1))), Y)
    )(),
    "along b": ppl.model(lambda: ppl.factor("f", jnp.log1p(flat("b") ** 2) - flat("a") ** 2))(),
    "along slope": ppl.model(lambda: ppl.observe("y", dist.Bernoulli(logit=flat("slope") * (Y - 1)), Y > 1))(),
}


@pytest.mark.parametrize("message", NO_MODE)
@pytest.mark.slow
def test_what_has_no_mode_is_named(message):
    with pytest.warns(ppl.SamplingWarning, match=message):
        ppl.optimize(NO_MODE[message], seed=1)
    if "tau" not in message:
        with pytest.raises(ppl.SamplingError, match=message):
            ppl.approximate(NO_MODE[message], "laplace", seed=1)


def test_a_start_on_a_saddle_leaves_it():
    wells = ppl.LogDensity(lambda x: -((x[0] ** 2 - 1) ** 2) - x[1] ** 2, 2)
    assert_allclose(np.abs(ppl.optimize(wells, init={"x": [0, 0]}, seed=1)["x"]), [1, 0], atol=1e-6)


def assert_close(fit, draws, mean, variance):
    """Within Monte Carlo error: that of the weights, and that of the resampling."""
    error = 4.5 * np.sqrt(1 / fit.posterior.attrs["importance_ess"] + 1 / len(draws))
    assert_allclose((draws.mean(0) - mean) / np.sqrt(variance), 0, atol=error)
    assert_allclose(draws.var(0) / variance, 1, atol=error * np.sqrt(stats.kurtosis(draws) + 2).max())


@pytest.mark.parametrize("method", ["pathfinder", "laplace"])
def test_moments(method):
    fit = ppl.approximate(linear(), method, draws=4000, seed=1)
    assert fit.posterior.attrs["pareto_k"] == 0
    assert_close(fit, fit.posterior["b"].values[0], MEAN, np.diag(COVARIANCE))
    fit, shares = ppl.approximate(counts(), method, draws=4000, seed=1), stats.dirichlet(SHARES + 2)
    assert 0 != fit.posterior.attrs["pareto_k"] <= 0.7
    assert_close(fit, fit.posterior["rate"].values[0], 17 / 6, 17 / 36)
    assert_close(fit, fit.posterior["p"].values[0], shares.mean(), shares.var())


def test_an_approximate_fit_is_a_fit_and_shares_the_samplers_record_program(tmp_path):
    sample(conjugate())
    with compilations() as compiled:
        fit = ppl.approximate(conjugate(), seed=1)
    assert {each["fun_name"] for each in compiled} <= {"jit(ppl_gradient)"}
    assert_close(fit, fit.posterior["mu"].values[0], *conjugate_posterior()["mu"].stats())
    assert ppl.diagnose(fit).ok
    ppl.save(ppl.log_likelihood(conjugate(), fit), tmp_path / "fit.nc")
    assert list(az.summary(ppl.load(tmp_path / "fit.nc"), kind="stats").index) == ["mu", "rate", "double"]
    with pytest.raises(ppl.ModelError, match="not an approximate fit"):
        ppl.log_evidence(conjugate(), fit)


@pytest.mark.parametrize("method", ["pathfinder", "laplace"])
@pytest.mark.parametrize(
    "target",
    [
        ppl.LogDensity(lambda x: -(x[0] ** 2) / 18 - 0.5 * jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) - 4.5 * x[0], 10),
        ppl.LogDensity(lambda x: -jnp.sum(jnp.log1p(x**2)), 10),
        ppl.LogDensity(lambda x: -(x[0] ** 2) / 50 - 8 * (x[1] - x[0] ** 2) ** 2, 2),
    ],
    ids=["funnel", "heavy tails", "banana"],
)
def test_a_poor_approximation_warns(target, method):
    with pytest.warns(ppl.SamplingWarning, match="approximation is poor"):
        fit = ppl.approximate(target, method, seed=1)
    assert [problem.kind for problem in ppl.diagnose(fit).problems] == ["approximation"]


def test_laplace_refuses_what_will_not_fit(monkeypatch):
    monkeypatch.setattr(approximation, "_PROPOSALS", 1)
    with pytest.raises(ppl.ModelError, match=r"covariance in 1,000,000 dimensions.*pathfinder"):
        ppl.approximate(ppl.LogDensity(lambda x: -x @ x, 10**6), "laplace", draws=1)


def evidence_of(model, seed=1):
    return ppl.log_evidence(model, sample(model, seed=seed), seed=seed)


@pytest.mark.slow
def test_evidence_and_a_nested_bayes_factor():
    truth = stats.multivariate_normal(cov=np.eye(30) + (X * PRIOR**2) @ X.T).logpdf(OUTCOME)
    assert_allclose(evidence_of(linear()).estimate, truth, atol=1e-4)
    fixed = COUNTS_EVIDENCE - POISSON_EVIDENCE + stats.poisson(2).logpmf(COUNTS).sum()
    assert_allclose(evidence_of(counts().condition({"rate": 2.0})).estimate, fixed, atol=0.03)


@pytest.mark.long
def test_the_error_of_the_evidence_covers_as_often_as_it_claims():
    estimates, errors = np.transpose([evidence_of(counts(), seed) for seed in range(30)])
    assert_allclose(estimates, COUNTS_EVIDENCE, atol=0.03)
    assert 1e-4 < stats.chi2(30).cdf(np.sum(((estimates - COUNTS_EVIDENCE) / errors) ** 2)) < 1 - 1e-4


@pytest.mark.slow
def test_the_evidence_of_a_hierarchy_and_of_an_angle():
    y, sigma, tau = (
        np.array([28, 8, -3, 7, -1, 1, 18, 12]),
        np.array([15, 10, 16, 11, 9, 11, 10, 18]),
        stats.halfcauchy(0, 5),
    )
    marginals = [
        stats.multivariate_normal(cov=np.diag(sigma**2 + t**2) + 25).pdf(y) for t in tau.ppf(np.arange(0.5, 500) / 500)
    ]
    estimate, error = evidence_of(schools())
    assert abs(estimate - np.log(np.mean(marginals))) < 4 * error < 0.12
    estimate, error = evidence_of(ppl.model(lambda: ppl.param("angle", dist.VonMises(3, 4)))())
    assert abs(estimate) < 4 * error < 0.12


def test_evidence_that_would_mislead_is_refused():
    def prior(distribution, penalty=False):
        return ppl.model(lambda: (ppl.param("mu", distribution), penalty and ppl.factor("penalty", -1.0)))()

    fit = sample(prior(dist.Normal(0, 1)))
    improper = prior(dist.Mixture([0.5, 0.5], [dist.Flat(), dist.Normal(0, 1)]))
    with pytest.raises(ppl.ModelError, match=r'param\("mu"\) is improper'):
        ppl.log_evidence(improper, made_up_fit(improper, draws=1000))
    with pytest.raises(ppl.ModelError, match="another model"):
        ppl.log_evidence(prior(dist.Normal(0, 2)), fit)
    with pytest.raises(ppl.ModelError, match="of other data"):
        ppl.log_evidence(conjugate(Y + 1), sample(conjugate()))
    assert_allclose(ppl.log_evidence(prior(dist.Normal(0, 1), True), fit).estimate, -1, atol=1e-6)


@pytest.mark.parametrize("call", [ppl.optimize, lambda *given, init: ppl.approximate(*given, "laplace", init=init)])
def test_a_bare_array_is_refused_as_a_start(call):
    with pytest.raises(ppl.ModelError, match="dict of values"):
        call(linear(), init=np.zeros(3))
