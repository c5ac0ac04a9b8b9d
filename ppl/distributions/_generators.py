"""Random generators that JAX lacks, or that are slow there, or lose accuracy at large parameters."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._graph.callbacks import call_numpy, has_cpu
from ppl._utils.arrays import Numeric, Shape, Tensor
from ppl.special._rules import floats, with_partials

# Above this mean a count is drawn from its normal limit, and below this probability a binomial one from its Poisson
# limit. NumPy's rounding is there larger than the error of the limit.
_NORMAL_FROM = 1e8
_POISSON_BELOW = 1e-8
_SINGLE_UP_TO = 1e4  # JAX draws counts in float32, whose rounding shows in their distribution at larger means
_MANY = 100  # gamma draws. JAX takes about 1 µs for each, so for fewer the call to NumPy saves little


def by_rejection(key: Array, propose: Callable[[Array], Array], shape: Shape, rounds: int = 10_000) -> Array:
    """Each element's first proposal that is not NaN, or NaN if there was none in `rounds` rounds."""

    def needs_more(state: tuple[int, Array]) -> Array:
        count, draws = state
        return (count < rounds) & jnp.isnan(draws).any()

    def attempt(state: tuple[int, Array]) -> tuple[int, Array]:
        count, draws = state
        return count + 1, jnp.where(jnp.isnan(draws), propose(random.fold_in(key, count)), draws)

    return lax.while_loop(needs_more, attempt, (0, jnp.full(shape, jnp.nan, dtype=float)))[1]


def gamma(key: Array, concentration: Numeric, shape: Shape) -> Array:
    """Gamma draws of rate 1, which can be differentiated in their concentration. NumPy makes them if they are many."""
    if math.prod(shape) < _MANY or not has_cpu():
        return random.gamma(key, concentration, shape)
    concentrations = jnp.broadcast_to(concentration, shape)
    return _with_gamma_slope(concentrations, _by_numpy(_gamma, key, concentrations))


@with_partials(lax.random_gamma_grad, None)
def _with_gamma_slope(concentration: Array, draws: Array) -> Array:
    """The draws unchanged, but with the derivative of a gamma quantile in its concentration."""
    return draws


def _gamma(generator: np.random.Generator, concentration: np.ndarray) -> np.ndarray:
    return generator.standard_gamma(np.where(concentration > 0, concentration, np.nan))


def log_gamma(key: Array, concentration: Numeric, shape: Shape) -> Array:
    """The logs of gamma draws, which stay finite where a draw would underflow. Gamma(a) is Gamma(a + 1) × U^(1/a)."""
    gamma_key, boost_key = random.split(key)
    return jnp.log(gamma(gamma_key, concentration + 1, shape)) - random.exponential(boost_key, shape) / concentration


def beta_logit(key: Array, a: Numeric, b: Numeric, shape: Shape) -> Array:
    """The logit of a beta draw, which survives when the draw itself would round to 0 or 1."""
    left, right = log_gamma(key, jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)]), (2, *shape))
    return left - right


def student(key: Array, df: Array, shape: Shape) -> Array:
    """Draws of the standard Student t distribution."""
    normal_key, gamma_key = random.split(key)
    return random.normal(normal_key, shape) * jnp.sqrt(df / 2 / gamma(gamma_key, df / 2, shape))


def poisson(key: Array, rate: Array) -> Array:
    """Poisson draws, as floats in the shape of the rate."""
    return _by_numpy(_poisson, key, rate) if has_cpu() else _poisson_by_jax(key, *floats(rate))


def binomial(key: Array, n: Array, p: Array, q: Array) -> Array:
    """Binomial draws, as floats; q = 1 − p. The rarer outcome is drawn, as a probability near 1 has lost digits."""
    rarer = jnp.minimum(p, q)
    count = _by_numpy(_binomial, key, n, rarer) if has_cpu() else _binomial_by_jax(key, *floats(n, rarer))
    return jnp.where(p <= q, count, n - count)


def _poisson_by_jax(key: Array, rate: Array) -> Array:
    """Poisson draws where NumPy cannot be called: by JAX at small rates, and by the normal limit at large ones."""
    is_small = (rate >= 0) & (rate <= _SINGLE_UP_TO)
    small = random.poisson(random.fold_in(key, 0), jnp.where(is_small, rate, 0))
    large = _skewed(random.normal(random.fold_in(key, 1), rate.shape), rate, rate, 1)
    return jnp.where(is_small, small, large)


def _binomial_by_jax(key: Array, n: Array, p: Array) -> Array:
    """Binomial draws where NumPy cannot be called: by JAX at small means, or by the Poisson or the normal limit."""
    n, p = jnp.broadcast_arrays(n, p)
    small_key, large_key, rare_key = random.split(key, 3)
    is_small = (n >= 0) & (p >= _POISSON_BELOW) & (n * p <= _SINGLE_UP_TO)
    small = random.binomial(small_key, jnp.where(is_small, n, 0), jnp.where(is_small, p, 0.5), dtype=p.dtype)
    large = _skewed(random.normal(large_key, p.shape), n * p, n * p * (1 - p), 1 - 2 * p)
    rare = jnp.minimum(_poisson_by_jax(rare_key, n * p), n)
    return jnp.select([is_small, p < _POISSON_BELOW], [small, rare], large)


def _by_numpy(draw: Callable[..., np.ndarray], key: Array, *parameters: Array) -> Array:
    """Draws by a NumPy generator that is seeded from the key.

    Rejection in JAX repeats every element until the last is accepted, and takes many times as long.
    """
    arrays = [lax.stop_gradient(array) for array in jnp.broadcast_arrays(*floats(*parameters))]
    result = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    seed = random.bits(key, (4,), jnp.uint32)
    return call_numpy(partial(_for_each_seed, draw), result, seed, *arrays, vmap_method="broadcast_all")


def _for_each_seed(draw: Callable[..., np.ndarray], seeds: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    """Call `draw` once for each seed, on its own slice of the parameters. There are several seeds only under `vmap`."""
    draws = np.empty_like(parameters[0])
    with np.errstate(all="ignore"):
        for index in np.ndindex(seeds.shape[:-1]):
            generator = np.random.default_rng(seeds[index])
            draws[index] = draw(generator, *(each[index].astype(float) for each in parameters))
    return draws


def _poisson(generator: np.random.Generator, rate: np.ndarray) -> np.ndarray:
    is_usual = (rate >= 0) & (rate <= _NORMAL_FROM)
    draws = generator.poisson(np.where(is_usual, rate, 0))
    if is_usual.all():
        return draws
    return np.where(is_usual, draws, _skewed(generator.standard_normal(rate.shape), rate, rate, 1))


def _binomial(generator: np.random.Generator, n: np.ndarray, p: np.ndarray) -> np.ndarray:
    is_usual = (n >= 0) & (p >= _POISSON_BELOW) & (n * p <= _NORMAL_FROM)
    draws = generator.binomial(np.where(is_usual, n, 0).astype(np.int64), np.where(is_usual, p, 0))
    if is_usual.all():
        return draws
    wide = _skewed(generator.standard_normal(p.shape), n * p, n * p * (1 - p), 1 - 2 * p)
    rare = np.minimum(_poisson(generator, n * p), n)
    unusual = np.where(p < _POISSON_BELOW, rare, wide)
    return np.where(is_usual, draws, unusual)


def _skewed(z: Tensor, mean: Numeric, variance: Numeric, skew: Numeric) -> Any:
    """A count with these moments, from a standard normal draw z and Cornish and Fisher's correction for the skew.

    `skew` is the third cumulant over the variance, which is 1 for a Poisson count. The error is of order 1 / variance.
    """
    xp: ModuleType = np if isinstance(z, np.ndarray) else jnp
    return xp.where(mean == np.inf, mean, xp.round(mean + xp.sqrt(variance) * z + skew * (z**2 - 1) / 6))


def von_mises(key: Array, kappa: Array) -> Array:
    """Von Mises draws about 0, by rejection from a uniform or a normal distribution.

    A normal curve with the sd π / (2 √κ) bounds the density, since sin(x/2) ≥ x/π for x from 0 to π.
    """
    is_peaked = kappa > 0.5  # about where the normal proposal comes to be accepted more often than the uniform one

    def propose(key: Array) -> Array:
        normal_key, uniform_key = random.split(key)
        normal = random.normal(normal_key, kappa.shape)
        flat, threshold = random.uniform(uniform_key, (2, *kappa.shape))
        angle = math.pi * jnp.where(is_peaked, normal / (2 * jnp.sqrt(kappa)), 2 * flat - 1)
        log_ratio = -2 * kappa * jnp.sin(angle / 2) ** 2 + jnp.where(is_peaked, normal**2 / 2, 0)
        is_accepted = (jnp.abs(angle) <= math.pi) & (jnp.log(threshold) <= log_ratio)
        return jnp.where(is_accepted, angle, jnp.nan)

    return by_rejection(key, propose, kappa.shape, rounds=200)  # a round accepts over a third of its proposals
