"""Where chains start, and when warm-up has settled."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._api.source import Source
from ppl._rewrites.target import Form
from ppl.inference._adaptation.windows import is_drifting
from ppl.inference._placement import place
from tests.helpers import assert_follows, assert_same_draws, conjugate, sample


@pytest.mark.slow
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
        far, small, narrow, vague = source.started(Form(), 50, None, 1)[1].position.T
    assert abs(far + 50).max() < 1
    assert np.exp(small).max() < 0.03
    assert abs(np.exp(narrow) - 100).max() < 10
    assert np.ptp(vague) > 3


STILL = ppl.NUTS(step_size=1e-12)


def test_a_start_is_found_near_a_prior_that_is_far_from_zero():
    model = ppl.model(lambda: ppl.observe("y", dist.Poisson(ppl.param("x", dist.Normal(1e5, 1e4)) - 7e4), 30_000))()
    assert_follows(sample(model).posterior["x"], stats.gamma(30_001, 7e4))


def test_starts_reach_the_bulk_of_their_own_modes_and_a_given_one_is_obeyed():
    modes = ppl.LogDensity(lambda x: -0.5 * jnp.sum(((jnp.abs(x) - 300) / 0.01) ** 2), 2)
    init = [{}] * 7 + [{"x": [5.0, 5.0]}]
    first = sample(modes, STILL, warmup=1, draws=1, chains=8, init=init).posterior["x"].values[:, 0]
    assert_allclose(np.abs(first[:7]), 300, atol=0.1)
    assert len(np.unique(np.sign(first[:7]), axis=0)) > 1
    assert_allclose(first[7], 5)


def funnel(x):
    return -(x[0] ** 2) / 18 - 0.5 * jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) - (len(x) - 1) / 2 * x[0]


def test_starts_do_not_dive_into_a_funnel():
    first = sample(ppl.LogDensity(funnel, 10), STILL, warmup=1, draws=1, chains=8).posterior["x"][..., 0]
    assert first.min() > -9  # its mode is at −40


@pytest.mark.slow
def test_a_large_correlation_matrix_starts_away_from_singular_ones():
    y = np.random.default_rng(0).normal(size=(200, 20))
    model = ppl.model(lambda: ppl.observe("y", dist.MultivariateNormal(0, cov=ppl.param("R", dist.LKJ(20, 1))), y))()
    first = sample(model, ppl.HMC(num_steps=1, step_size=1e-12), warmup=0, draws=1).posterior["R"]
    assert np.linalg.eigvalsh(first).min() > 1e-5


def test_drift_is_told_from_slow_mixing():
    x, ones = np.random.default_rng(0).normal(size=(4, 40, 100)), np.ones((4, 100))
    trend = np.linspace(0, 10, 40)[:, None] * (np.arange(100) == 3)
    assert not is_drifting(x, x[..., 0], ones, ones)
    assert not is_drifting(x + trend * np.array([1, -1, 1, -1])[:, None, None], x[..., 0], ones, ones)
    assert is_drifting(x + trend, x[..., 0], ones, ones)
    assert is_drifting(x, x[..., 0] + 3 * trend[:, 3], ones, ones)
    assert is_drifting(x, x[..., 0], ones, 5 * ones)


def test_warm_up_goes_on_within_its_bound_and_an_explicit_one_is_exact(monkeypatch, tmp_path):
    assert sample(conjugate()).posterior.attrs["tuning_steps"] <= 350
    monkeypatch.setattr("ppl.inference._adaptation.adaptor.is_drifting", lambda *_: True)
    fit = sample(conjugate(), save_warmup=True, draws=20, checkpoint=tmp_path / "run")
    assert 900 < fit.posterior.attrs["tuning_steps"] == fit.warmup_posterior.sizes["draw"] <= 1000
    assert not fit.posterior.attrs["warmup_settled"]
    assert_same_draws(sample(conjugate(), save_warmup=True, checkpoint=tmp_path / "run"), sample(conjugate()))
    assert sample(conjugate(), warmup=350).posterior.attrs["tuning_steps"] == 350
