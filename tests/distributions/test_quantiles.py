"""`icdf` against SciPy, and against the cdf itself."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist

P = np.array([1e-12, 0.01, 0.25, 0.5, 0.8, 1 - 1e-9])
BY_SCIPY = [
    (dist.Normal(3, 1e-5), stats.norm(3, 1e-5)),
    (dist.StudentT(2.5, 1, 2), stats.t(2.5, 1, 2)),
    (dist.Gamma(0.1, 3), stats.gamma(0.1, scale=1 / 3)),
    (dist.Beta(0.5, 20), stats.beta(0.5, 20)),
    (dist.Truncated(dist.Normal(0, 1), 30, 31), stats.truncnorm(30, 31)),
    (dist.Poisson(1e4), stats.poisson(1e4)),
    (dist.Binomial(2, 0.5), stats.binom(2, 0.5)),
    (dist.DiscreteUniform(-2, 1), stats.randint(-2, 2)),
]


@pytest.mark.parametrize(("ours", "theirs"), BY_SCIPY, ids=[repr(pair[0]) for pair in BY_SCIPY])
@pytest.mark.sweep
def test_quantiles_are_those_of_scipy(ours, theirs):
    assert_allclose(ours.icdf(P), np.where(P > 0.9, theirs.isf(1 - P), theirs.ppf(P)), 1e-8)
    assert_allclose(ours.icdf([0, 1]), theirs.support())


def test_quantiles_broadcast_and_have_gradients():
    assert dist.Normal([0, 1], 1).icdf([[0.1], [0.2], [0.3]]).shape == (3, 2)
    slopes = jax.grad(lambda k, scale, p: dist.Weibull(k, scale).icdf(p), (0, 1, 2))(1.5, 2.0, 0.7)
    by_formula = jax.grad(lambda k, scale, p: scale * (-jax.numpy.log1p(-p)) ** (1 / k), (0, 1, 2))(1.5, 2.0, 0.7)
    assert_allclose(slopes, by_formula, 1e-10)


def test_a_quantile_may_be_an_atom():
    assert_allclose(dist.Censored(dist.Exponential(1), high=1).icdf([0.5, 0.7]), [np.log(2), 1])
    assert dist.Hurdle(dist.Exponential(1), 0.3).icdf(0.2) == 0


def test_what_has_no_quantile_is_refused():
    with pytest.raises(ppl.ModelError, match=r"from 0 to 1, but it is 95\.0"):
        dist.Normal(0, 1).icdf(95)
    with pytest.raises(ppl.ModelError, match="no icdf"):
        dist.Dirichlet([1, 1]).icdf(0.5)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(dist.Geometric(0.9), stats.geom(0.9, loc=-1)), (dist.Poisson(3.3), stats.poisson(3.3))]
)
def test_a_quantile_on_a_step_is_that_step_however_near_to_1(ours, theirs):
    steps = np.arange(14)
    assert (ours.icdf(theirs.cdf(steps)) == steps).all()
    assert (ours.icdf(theirs.cdf(steps) + theirs.pmf(steps + 1) / 2) == steps + 1).all()
