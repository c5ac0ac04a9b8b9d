"""The standard normal distribution function and its logarithm."""

import math

import jax.numpy as jnp
from jax import Array, lax

from ppl.special._elementary import LOG_2PI
from ppl.special._rules import polynomial, with_partials

# Φ(x) = φ(x)/|x| · (1 − 1/x² + 3/x⁴ − 15/x⁶ + …) as x → −∞ (Abramowitz and Stegun 26.2.12).
_ASYMPTOTIC = [(-1.0) ** n * math.prod(range(1, 2 * n, 2)) for n in range(10)]


def _density(x: Array) -> Array:
    return jnp.exp(-0.5 * x * x - 0.5 * LOG_2PI)


def _tail(x: Array) -> Array:
    """Φ(−|x|)."""
    return 0.5 * lax.erfc(jnp.abs(x) * math.sqrt(0.5))


def _split(x: Array) -> tuple[Array, Array, Array]:
    """Where the asymptotic series applies, x held short of there, and φ/Φ by that series."""
    edge = -20.0 if x.dtype == jnp.float64 else -10.0
    far = x < edge
    beyond = jnp.where(far, x, edge)
    return far, jnp.where(far, edge, x), -beyond / polynomial(1 / (beyond * beyond), _ASYMPTOTIC)


def _hazard(x: Array) -> Array:
    far, near, ratio = _split(x)
    return jnp.where(far, ratio, _density(near) / ndtr(near))


@with_partials(_density)
def ndtr(x: Array) -> Array:
    """Φ(x), the standard normal distribution function.

    Args:
        x: any real numbers.

    Returns:
        The probabilities.

    Example:
        >>> print(ppl.special.ndtr(1.96).round(3))
        0.975
    """
    tail = _tail(x)
    return jnp.where(x > 0, 1 - tail, tail)


@with_partials(_hazard)
def log_ndtr(x: Array) -> Array:
    """log Φ(x), to full relative precision in both tails.

    Args:
        x: any real numbers.

    Returns:
        The log probabilities.

    Example:
        >>> print(round(float(ppl.special.log_ndtr(-40.0)), 3))
        -804.608
    """
    far, near, ratio = _split(x)
    tail = _tail(near)
    left = jnp.log(jnp.where(far, 1 / ratio, tail)) - jnp.where(far, 0.5 * x * x + 0.5 * LOG_2PI, 0)
    return jnp.where(x > 0, jnp.log1p(-tail), left)
