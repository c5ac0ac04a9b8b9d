"""Random generators that JAX lacks, or that lose accuracy there at large parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._graph.callbacks import call_numpy, has_cpu
from ppl._utils.arrays import Shape
from ppl.special._rules import floats

_NORMAL_FROM, _POISSON_BELOW = 1e8, 1e-8  # past these NumPy's rounding is larger than the error of the limit
_SINGLE_UP_TO = 1e4


def by_rejection(key: Array, propose: Callable[[Array], Array], shape: Shape, rounds: int = 200) -> Array:
    """Each element's first proposal that is not NaN, or NaN if there was none in so many rounds."""

    def attempt(state: tuple[int, Array]) -> tuple[int, Array]:
        count, draws = state
        return count + 1, jnp.where(jnp.isnan(draws), propose(random.fold_in(key, count)), draws)

    start = 0, jnp.full(shape, jnp.nan, dtype=float)
    return lax.while_loop(lambda state: (state[0] < rounds) & jnp.isnan(state[1]).any(), attempt, start)[1]


def poisson(key: Array, rate: Array) -> Array:
    return _by_numpy(_poisson, key, rate) if has_cpu() else _poisson_by_jax(key, *floats(rate))


def binomial(key: Array, n: Array, p: Array, q: Array) -> Array:
    """Draw the rarer of successes and failures; q = 1 − p."""
    rarer = jnp.minimum(p, q)
    count = _by_numpy(_binomial, key, n, rarer) if has_cpu() else _binomial_by_jax(key, *floats(n, rarer))
    return jnp.where(p <= q, count, n - count)


def _poisson_by_jax(key: Array, rate: Array) -> Array:
    """JAX draws these in single precision, which holds only for small rates."""
    is_small = (rate >= 0) & (rate <= _SINGLE_UP_TO)
    small = random.poisson(random.fold_in(key, 0), jnp.where(is_small, rate, 0))
    return jnp.where(is_small, small, _skewed(random.normal(random.fold_in(key, 1), rate.shape), rate, rate, 1))


def _binomial_by_jax(key: Array, n: Array, p: Array) -> Array:
    n, p = jnp.broadcast_arrays(n, p)
    is_small, keys = (n >= 0) & (p >= _POISSON_BELOW) & (n * p <= _SINGLE_UP_TO), random.split(key, 3)
    small = random.binomial(keys[0], jnp.where(is_small, n, 0), jnp.where(is_small, p, 0.5), dtype=p.dtype)
    wide = _skewed(random.normal(keys[1], p.shape), n * p, n * p * (1 - p), 1 - 2 * p)
    return jnp.where(
        is_small, small, jnp.where(p < _POISSON_BELOW, jnp.minimum(_poisson_by_jax(keys[2], n * p), n), wide)
    )


def _by_numpy(draw: Callable[..., np.ndarray], key: Array, *parameters: Array) -> Array:
    """Rejection in JAX repeats every element until the last is accepted, and takes a hundred times as long."""
    arrays = [lax.stop_gradient(array) for array in jnp.broadcast_arrays(*floats(*parameters))]
    result, seed = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype), random.bits(key, (4,), jnp.uint32)
    return call_numpy(partial(_for_each_seed, draw), result, seed, *arrays, vmap_method="broadcast_all")


def _for_each_seed(draw: Callable[..., np.ndarray], *given: Any) -> np.ndarray:
    seeds, *parameters = map(np.asarray, given)
    draws = np.empty_like(parameters[0])
    with np.errstate(all="ignore"):
        for index in np.ndindex(seeds.shape[:-1]):
            draws[index] = draw(
                np.random.default_rng(seeds[index]), *(each[index].astype(float) for each in parameters)
            )
    return draws


def _poisson(generator: np.random.Generator, rate: np.ndarray) -> np.ndarray:
    is_usual = (rate >= 0) & (rate <= _NORMAL_FROM)
    draws = generator.poisson(np.where(is_usual, rate, 0))
    return (
        draws
        if is_usual.all()
        else np.where(is_usual, draws, _skewed(generator.standard_normal(rate.shape), rate, rate, 1))
    )


def _binomial(generator: np.random.Generator, n: np.ndarray, p: np.ndarray) -> np.ndarray:
    is_usual = (n >= 0) & (p >= _POISSON_BELOW) & (n * p <= _NORMAL_FROM)
    draws = generator.binomial(np.where(is_usual, n, 0).astype(np.int64), np.where(is_usual, p, 0))
    if is_usual.all():
        return draws
    wide = _skewed(generator.standard_normal(p.shape), n * p, n * p * (1 - p), 1 - 2 * p)
    return np.where(is_usual, draws, np.where(p < _POISSON_BELOW, np.minimum(_poisson(generator, n * p), n), wide))


def _skewed(z: Any, mean: Any, variance: Any, skew: Any) -> Any:
    """A count from a normal number, with Cornish and Fisher's term for the skew. Its error is 1 / variance."""
    xp = np if isinstance(z, np.ndarray) else jnp
    return xp.where(mean == np.inf, mean, xp.round(mean + xp.sqrt(variance) * z + skew * (z**2 - 1) / 6))


def beta_logit(key: Array, a: Array, b: Array, shape: Shape) -> Array:
    """The logit of a beta draw, which survives when the draw itself would round to 0 or 1."""
    left, right = random.loggamma(key, jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)]))
    return left - right


def von_mises(key: Array, kappa: Array) -> Array:
    """Rejection from a normal distribution, which bounds the density since sin(x/2) ≥ x/π, or from a uniform one."""

    def propose(key: Array) -> Array:
        normal_key, uniform_key = random.split(key)
        normal, (flat, log_density) = (
            random.normal(normal_key, kappa.shape),
            random.uniform(uniform_key, (2, *kappa.shape)),
        )
        angle = math.pi * jnp.where(kappa > 0.5, normal / (2 * jnp.sqrt(kappa)), 2 * flat - 1)
        log_ratio = -2 * kappa * jnp.sin(angle / 2) ** 2 + jnp.where(kappa > 0.5, normal**2 / 2, 0)
        return jnp.where((jnp.abs(angle) <= math.pi) & (jnp.log(log_density) <= log_ratio), angle, jnp.nan)

    return by_rejection(key, propose, kappa.shape)
