"""Padded runs give the model's own density and gradient, also where products of exponentials would overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT, assert_as_written

N = 2400
rng = np.random.default_rng(0)
A, B, X, HOURS = rng.integers(300, size=N), rng.integers(38, size=N), rng.normal(size=N), rng.gamma(2, size=N)
COUNT, GAPS = rng.poisson(2, N), np.where(rng.random(N) < 0.2, np.nan, 0)
CASES = {
    "Bernoulli": lambda eta, u, s: (dist.Bernoulli(logit=eta), (COUNT > 1) + GAPS, None),
    "with slopes": lambda eta, u, s: (dist.Bernoulli(logit=eta - s * X + u[B] * X + u[A % 7] * HOURS), COUNT > 1, None),
    "with weights": lambda eta, u, s: (dist.Bernoulli(logit=eta + X), COUNT > 1, HOURS),
    "Binomial": lambda eta, u, s: (dist.Binomial(COUNT + B % 3, logit=eta), COUNT, None),
    "Poisson": lambda eta, u, s: (dist.Poisson(HOURS * s * jnp.exp(eta)), COUNT + GAPS, 1 + B % 2),
    "negative binomial": lambda eta, u, s: (
        dist.NegativeBinomial(mean=HOURS * jnp.exp(eta), dispersion=s),
        COUNT,
        None,
    ),
    "a link by hand": lambda eta, u, s: (dist.Bernoulli(jax.nn.sigmoid(eta / 20)), COUNT > 1, None),
}


@ppl.model
def crossed(case):
    a, b, s = ppl.param("a", UNIT, shape=300), ppl.param("b", UNIT, shape=(40, 2)), ppl.param("s", dist.LogNormal(0, 1))
    family, y, weights = CASES[case](ppl.param("level", UNIT) + s * a[A] + b[B, 0], b[:, 1], s)
    ppl.observe("y", family, y, weights=weights)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [1, 100], ids=["usual", "extreme"])
def test_the_density_and_its_gradient_are_as_written(case, size):
    x = size * np.random.default_rng(1).uniform(-1, 1, 382)
    x[-2] = 0.3
    assert assert_as_written(crossed(case), x)["y"]["method"] == "padded runs"


def test_a_sum_of_chances_is_not_taken_for_one_link():
    @ppl.model
    def two_routes():
        eta = ppl.param("a", UNIT, shape=300)[A] + ppl.param("b", UNIT, shape=38)[B]
        chance = jax.nn.sigmoid(eta[:, None] - np.array([4, 5])).sum(1)
        ppl.observe("y", dist.Bernoulli(chance), COUNT > 4)

    assert_as_written(two_routes(), np.random.default_rng(1).uniform(-1, 1, 338))


def test_a_negative_binomial_needs_no_intercept():
    @ppl.model
    def counts():
        eta = ppl.param("a", UNIT, shape=300)[A] + ppl.param("b", UNIT, shape=38)[B]
        dispersion = ppl.param("r", dist.LogNormal(0, 1))
        ppl.observe("y", dist.NegativeBinomial(mean=jnp.exp(eta), dispersion=dispersion), COUNT)

    assert assert_as_written(counts())["y"]["method"] == "padded runs"
