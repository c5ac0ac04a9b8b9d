"""Partial centring of vectors, series and nested effects."""

import json

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._rewrites.centring.autoregressive import Autoregressive
from ppl._rewrites.centring.correlated import Correlated
from ppl._rewrites.centring.partial import PseudoObservation
from ppl._rewrites.interfaces import RunState
from tests.helpers import assert_follows, sample, series, warnings_of


def covariance_of(prior, size):
    if not hasattr(prior, "coefficients"):
        return prior.scale @ prior.scale.T
    root = np.linalg.inv(np.eye(size) - sum(a * np.eye(size, k=-1 - k) for k, a in enumerate(prior.coefficients[0])))
    return root @ root.T * prior.scale**2


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    "prior",
    [
        dist.AR([0.9], 0.5, 6),
        dist.AR([0.5, -0.3, 0.2], 2, 6),
        *(dist.MultivariateNormal(0, cov=np.eye(n) + 0.7) for n in (3, 14)),
    ],
    ids=["AR(1)", "AR(3)", "unrolled", "LAPACK"],
)
def test_a_gaussian_vector_with_normal_data_is_standardised_exactly(prior):
    (size,), standardised, rng = prior.event_shape, prior._standardised(), np.random.default_rng(0)
    precision, y, w = rng.exponential(size=(2, size)) ** 3, rng.normal(size=(2, size)), rng.normal(size=(2, size))
    state = RunState({"z": PseudoObservation(precision, 0 * y, y)._asdict()}, {})
    centring = (Autoregressive if isinstance(prior, dist.AR) else Correlated)("z", w.shape)

    @jax.jit
    def parts(w):
        found = centring.forward(prior, w, state)
        jacobian = jax.jacfwd(lambda w: centring.forward(prior, w, state).unconstrained)(w)
        return found, jacobian, centring.inverse(prior, found.unconstrained, state)

    found, jacobian, back = parts(w)
    assert_allclose(back, w, atol=1e-9)
    assert_allclose(found.log_prior - found.log_jacobian.sum(), prior.logpdf(found.unconstrained).sum())
    assert_allclose(found.log_jacobian.sum(), np.linalg.slogdet(jacobian.reshape(w.size, -1))[1])
    for row in range(2):
        posterior = np.linalg.inv(np.linalg.inv(covariance_of(standardised, size)) + np.diag(precision[row]))
        root = jacobian[row, :, row]
        assert_allclose(root @ root.T, posterior, atol=1e-9)
        assert_allclose(found.unconstrained[row] - root @ w[row], posterior @ (precision * y)[row], atol=1e-9)


@pytest.mark.slow
def test_gaussian_vectors_keep_their_priors():
    fit = sample(series())
    assert set(json.loads(fit.posterior.attrs["centring"])) == {"walk", "ar", "pair", "contrasts"}
    assert_follows(np.log(fit.posterior["scale"]), stats.norm(0, 0.2))
    assert_follows(fit.posterior["ar"][..., 1] / fit.posterior["scale"], stats.norm(0, 1.25**0.5))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AR", "process"])
def test_a_latent_series_suits_strong_and_weak_data(kind):
    unit = covariance_of(dist.AR([0.9], 1, 40)._standardised(), 40)

    @ppl.model
    def model(y, noise):
        scale = ppl.param("scale", dist.HalfNormal(1))
        prior = dist.AR([0.9], scale, 40) if kind == "AR" else dist.MultivariateNormal(0, cov=scale**2 * unit)
        ppl.observe("y", dist.Normal(ppl.param("f", prior), noise), y)

    grid = np.linspace(0.001, 5, 1000)
    for noise in (0.05, 30.0):
        y = stats.multivariate_normal(cov=unit + noise**2 * np.eye(40)).rvs(random_state=0)
        logs = [stats.multivariate_normal(cov=s**2 * unit + noise**2 * np.eye(40)).logpdf(y) - s**2 / 2 for s in grid]
        weights, fit = np.exp(logs - np.max(logs)), sample(model(y, noise), ppl.NUTS(refine=False))
        assert fit.sample_stats["n_steps"].mean() < 16  # by the centring alone: refined steps would count too
        assert az.ess(fit.posterior["scale"].values) > 1000  # with no funnel at all it ranges from 1,400 to 3,400
        assert_follows(
            fit.posterior["scale"], stats.rv_histogram((weights, np.append(grid - 0.0025, 5.0025)), density=False)
        )


def test_scales_that_underflow_are_still_sampled():
    @ppl.model
    def spectrum():
        length = ppl.param("length", dist.LogNormal(0, 0.3))
        w = ppl.param("w", dist.Normal(0, jnp.exp(-((length * np.arange(0, 60, 3)) ** 2))))
        ppl.observe("y", dist.Normal(w.sum(), 1e3), 0.0)

    fit, said = warnings_of(spectrum())
    assert [line for line in said.splitlines() if "too heavy" not in line] == []  # as the later w's tails are
    assert_follows(np.log(fit.posterior["length"]), stats.norm(0, 0.3))


def test_effects_whose_mean_another_parameter_can_make_up_for():
    rng = np.random.default_rng(0)
    y = 0.1 * rng.normal(size=(5, 1)) + 0.4 * rng.normal(size=8) + 0.2 * rng.normal(size=(5, 8))

    @ppl.model
    def crossed():
        a, b = (
            ppl.param(
                name,
                dist.Normal(ppl.param(f"mu_{name}", dist.Normal(0, 10)), ppl.param(f"sd_{name}", dist.HalfNormal(5))),
                shape=size,
            )
            for name, size in (("a", 5), ("b", 8))
        )
        ppl.observe("y", dist.Normal(a[:, None] + b, 0.2), y)

    fit, said = warnings_of(crossed())
    assert fit.sample_stats["n_steps"].mean() < 16
    assert min(az.ess(fit.posterior[name].values) for name in ("sd_a", "sd_b", "mu_a", "mu_b")) > 400
    assert ("diverge" in said) == bool(fit.sample_stats["diverging"].any())


@pytest.mark.slow
def test_an_intercept_and_nested_effects_are_centred_on_their_sums():
    rng, school, group = np.random.default_rng(0), np.arange(400) % 8, np.arange(400)
    y = 3 + rng.normal(0, 0.3, 8)[school] + rng.normal(0, 0.5, 400)

    @ppl.model
    def classes():
        # The scales are parameters, so that the effects are centred, but all but known, so that the posterior is too.
        between, within = ppl.param("sd", dist.LogNormal(np.log([0.3, 0.5]), 1e-3))
        mean = ppl.param("level", dist.Normal(0, 5)) + ppl.param("school", dist.Normal(0, between), shape=8)[school]
        ppl.observe("y", dist.Normal(mean + ppl.param("class", dist.Normal(0, within), shape=400)[group], 0.01), y)

    fit = sample(classes(), ppl.NUTS(metric="diag"), keep="level")
    precision = 8 / (0.3**2 + (0.5**2 + 0.01**2) / 50)
    assert fit.posterior.attrs["gradient_evaluations"] < 150_000
    assert_follows(fit.posterior["level"], stats.norm(y.mean() / (1 + 0.04 / precision), (precision + 0.04) ** -0.5))
