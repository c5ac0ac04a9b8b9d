"""Random generators that JAX lacks, or that lose accuracy there at large parameters."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax, random

from ppl._arrays import Shape
from ppl.special._saddle import binomial_term, poisson_term

_REJECTION_FROM = 10  # Hörmann's methods hold from this mean up; JAX's own are exact below it


def by_rejection(key: Array, propose: Callable[[Array], Array], shape: Shape, rounds: int = 200) -> Array:
    """Each element's first proposal that is not NaN, or NaN if there was none in so many rounds."""

    def attempt(state: tuple[int, Array]) -> tuple[int, Array]:
        count, draws = state
        return count + 1, jnp.where(jnp.isnan(draws), propose(random.fold_in(key, count)), draws)

    start = 0, jnp.full(shape, jnp.nan, dtype=float)
    return lax.while_loop(lambda state: (state[0] < rounds) & jnp.isnan(state[1]).any(), attempt, start)[1]


def _transformed_rejection(
    key: Array, log_probability: Callable[[Array], Array], a: Array, b: Array, centre: Array, log_height: Array
) -> Array:
    def propose(key: Array) -> Array:
        u, v = random.uniform(key, (2, *centre.shape))
        edge = jnp.minimum(u, 1 - u)
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + centre)
        return jnp.where((k >= 0) & (jnp.log(v / (a / edge**2 + b)) + log_height <= log_probability(k)), k, jnp.nan)

    return by_rejection(key, propose, centre.shape)


def poisson(key: Array, rate: Array) -> Array:
    """Hörmann's PTRS (1993), with an acceptance test that holds at any rate."""
    small_key, large_key = random.split(key)
    is_small = rate < _REJECTION_FROM
    mean = jnp.where(is_small | ~jnp.isfinite(rate), _REJECTION_FROM, rate)
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    large = _transformed_rejection(
        large_key,
        lambda k: poisson_term(k, mean, jnp.log(mean)),
        a=-0.059 + 0.02483 * b,
        b=b,
        centre=mean + 0.43,
        log_height=jnp.log(1.1239 + 1.1328 / (b - 3.4)),
    )
    small = random.poisson(small_key, jnp.where(is_small, jnp.maximum(rate, 0), 0))
    return jnp.where(is_small, small, jnp.where(jnp.isfinite(rate), large, rate))


def binomial(key: Array, n: Array, p: Array, q: Array) -> Array:
    """Hörmann's BTRS (1993), likewise. It draws the rarer of successes and failures; q = 1 − p."""
    small_key, large_key = random.split(key)
    rare = jnp.minimum(p, q)
    is_small = ~(n * rare >= _REJECTION_FROM)
    size, chance = jnp.where(is_small, 2 * _REJECTION_FROM, n), jnp.where(is_small, 0.5, rare)

    def log_probability(k: Array) -> Array:
        term = binomial_term(k, size - k, chance, 1 - chance, jnp.log(chance), jnp.log1p(-chance))
        return jnp.where(k <= size, term, -jnp.inf)

    spread = jnp.sqrt(size * chance * (1 - chance))
    b = 1.15 + 2.53 * spread
    large = _transformed_rejection(
        large_key,
        log_probability,
        a=-0.0873 + 0.0248 * b + 0.01 * chance,
        b=b,
        centre=size * chance + 0.5,
        log_height=jnp.log((2.83 + 5.1 / b) * spread) + log_probability(jnp.floor((size + 1) * chance)),
    )
    small = random.binomial(small_key, jnp.where(is_small, n, 0), rare, dtype=float)
    count = jnp.where(is_small, small, large)
    return jnp.where(p <= q, count, n - count)


def beta_logit(key: Array, a: Array, b: Array, shape: Shape) -> Array:
    """The logit of a beta draw, which survives when the draw itself would round to 0 or 1."""
    left, right = random.loggamma(key, jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)]))
    return left - right


def von_mises(key: Array, kappa: Array) -> Array:
    """Rejection from a normal distribution, which bounds the density since sin(x/2) ≥ x/π, or from a uniform one."""

    def propose(key: Array) -> Array:
        normal_key, uniform_key = random.split(key)
        normal, (flat, height) = (
            random.normal(normal_key, kappa.shape),
            random.uniform(uniform_key, (2, *kappa.shape)),
        )
        angle = math.pi * jnp.where(kappa > 0.5, normal / (2 * jnp.sqrt(kappa)), 2 * flat - 1)
        log_ratio = -2 * kappa * jnp.sin(angle / 2) ** 2 + jnp.where(kappa > 0.5, normal**2 / 2, 0)
        return jnp.where((jnp.abs(angle) <= math.pi) & (jnp.log(height) <= log_ratio), angle, jnp.nan)

    return by_rejection(key, propose, kappa.shape)


def bisect(reached: Callable[[Array], Array], shape: Shape) -> Array:
    """The smallest float at which a monotone test holds: first its sign, then its exponent, then its digits.

    Halving the range of bit patterns would be shorter, but a TPU cannot cast a float64 to its bits.
    """
    limits = jnp.finfo(jnp.result_type(float))

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        near, far = jnp.minimum(abs(low), abs(high)), jnp.maximum(abs(low), abs(high))
        by_exponent = jnp.sign(low / 2 + high / 2) * jnp.sqrt(jnp.maximum(near, limits.tiny)) * jnp.sqrt(far)
        middle = jnp.where(far / 4 > near, by_exponent, low + (high - low) / 2)
        middle = jnp.where((low < 0) & (high > 0), 0, middle)
        there = reached(middle)
        return jnp.where(there, low, middle), jnp.where(there, middle, high)

    top = jnp.full(shape, limits.max)
    found = lax.fori_loop(0, limits.bits + 4, halve, (-top, top))[1]
    return jnp.where(found == top, jnp.inf, found)
