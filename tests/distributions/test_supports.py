import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

import ppl
from ppl import distributions as dist
from ppl.distributions import _vector_supports as vectors
from ppl.distributions import supports
from tests.families import NegatedExp


def lower(offset):
    return lambda x: x[np.tril_indices(len(x), offset)]


def ordered_within(low, high):
    return vectors.Increasing(supports.interval(low, high))


# A support, the shape of a value, and the free entries of a value that its density is taken over.
CASES = {
    "real": (supports.real, (2,), jnp.ravel),
    "positive": (supports.positive, (2,), jnp.ravel),
    "above": (supports.interval(3, None), (2,), jnp.ravel),
    "below": (supports.interval(-np.inf, 1), (2,), jnp.ravel),
    "interval": (supports.interval(-1, 3), (2,), jnp.ravel),
    "mixed bounds": (supports.interval([0, -np.inf, 0, -np.inf], [2, 1, np.inf, np.inf]), (4,), jnp.ravel),
    "ordered": (supports.ordered, (4,), jnp.ravel),
    "ordered above": (ordered_within(1, None), (3,), jnp.ravel),
    "ordered below": (ordered_within(None, 1), (3,), jnp.ravel),
    "ordered between": (ordered_within(-2, 1), (3,), jnp.ravel),
    "simplex": (supports.simplex, (4,), lambda x: x[:-1]),
    "zero sum": (vectors.zero_sum, (4,), jnp.ravel),
    "correlation factor": (vectors.correlation_factor, (4, 4), lower(-1)),
    "correlation": (vectors.correlation, (4, 4), lower(-1)),
    "covariance": (vectors.covariance, (3, 3), lower(0)),
    "transformed": (dist.Transformed(dist.Gamma(2, 1), NegatedExp()).support, (2,), jnp.ravel),
    "walk": (dist.RandomWalk(dist.Uniform(0, 2), 3).support, (3,), jnp.ravel),
}


@pytest.mark.parametrize("name", CASES)
def test_jacobians_match_autodiff(name):
    support, shape, free = CASES[name]

    @jax.jit
    def check(u):
        value, log_jacobian = support.constrain(u)
        matrix = jax.jacfwd(lambda u: free(support.constrain(u)[0].x))(u)
        return value.x, log_jacobian.sum(), matrix, support.unconstrain(value.x), support.contains(value.x)

    u = np.random.default_rng(0).normal(size=support.unconstrained_shape(shape))
    x, claimed, matrix, back, inside = check(u)
    assert x.shape == shape
    assert inside.all()
    assert_allclose(claimed, np.linalg.slogdet(matrix.T @ np.asarray(matrix))[1] / 2, atol=1e-10)
    assert_allclose(back, u, atol=1e-10)


def test_an_angle_keeps_its_density_normalised_on_the_plane():
    density = ppl.model(lambda: ppl.param("angle", dist.VonMises(3.0, 2.0)))().log_density()
    axis = np.linspace(-3, 3, 300)
    values = np.exp(jax.jit(jax.vmap(density))(np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)))
    assert_allclose(integrate.trapezoid(integrate.trapezoid(values.reshape(300, 300), axis), axis), 1, atol=1e-6)
