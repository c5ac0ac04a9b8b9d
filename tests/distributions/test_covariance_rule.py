"""The derivative rule of a large multivariate normal, against JAX's own way through the Cholesky factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from ppl._graph.graph import trace

pytestmark = pytest.mark.usefixtures("unoptimised")
TIMES = np.linspace(0, 3, 15)
ROWS = np.random.default_rng(0).normal(size=(2, len(TIMES)))
POINT = np.array([0.3, 0.8, 0.5])


def mean_and_covariance(parameters):
    slope, length, noise = parameters[..., 0, None], parameters[..., 1, None, None], parameters[..., 2, None, None]
    return slope * TIMES, jnp.exp(-abs(TIMES - TIMES[:, None]) / length) + noise * np.eye(len(TIMES))


def ours(parameters):
    mean, covariance = mean_and_covariance(parameters)
    return dist.MultivariateNormal(mean, cov=covariance).logpdf(ROWS).sum()


def theirs(parameters):
    return multivariate_normal.logpdf(ROWS, *mean_and_covariance(parameters)).sum()


@pytest.mark.parametrize(
    ("transform", "point"),
    [
        (jax.grad, POINT),
        pytest.param(jax.jacfwd, POINT, marks=pytest.mark.slow),
        pytest.param(jax.hessian, POINT, marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jacrev(jax.grad(f)), POINT, marks=pytest.mark.slow),
        pytest.param(lambda f: jax.vmap(jax.grad(f)), np.stack([POINT, 2 * POINT]), marks=pytest.mark.slow),
        pytest.param(jax.grad, np.stack([POINT, 2 * POINT]), marks=pytest.mark.slow),
    ],
    ids=["reverse", "forward", "hessian", "reverse twice", "vmap", "batch"],
)
def test_derivatives_agree(transform, point):
    assert_allclose(jax.jit(transform(ours))(point), jax.jit(transform(theirs))(point), rtol=1e-10)


@pytest.mark.slow
def test_the_gradient_is_right_in_float32():
    truth = jax.grad(theirs)(POINT)
    with jax.enable_x64(False):
        gradient = jax.grad(ours)(POINT)
    assert gradient.dtype == np.float32
    assert_allclose(gradient, truth, rtol=1e-4)


def test_a_program_with_the_rule_can_be_cached():
    assert not trace(ours, POINT).has_user_rules


@pytest.mark.parametrize("size", [2, 3, 10, 50])
def test_a_singular_matrix_is_refused_however_it_rounds(size):
    for root in np.random.default_rng(0).normal(size=(20, size, size - 1)):
        with pytest.raises(ppl.ModelError, match="positive definite"):
            dist.MultivariateNormal(0, cov=root @ root.T)


def test_a_little_jitter_makes_a_matrix_definite_in_any_units():
    units = np.logspace(-20, 20, len(TIMES))
    dist.MultivariateNormal(0, cov=(1 + 1e-12 * np.eye(len(TIMES))) * np.outer(units, units))
