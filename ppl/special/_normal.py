"""The standard normal distribution function Φ, its logarithm, and the log probability of an interval.

All rest on the hazard φ(z) / Φ(−z) for z ≥ 0, which is smooth and about z. One polynomial gives it for every z, so
the far tails need no branch of their own, and a value shares nearly all its work with its slope.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import erfcx

from ppl.special._elementary import LOG_2PI
from ppl.special._rules import polynomial, with_partials

_ROOT_2PI = math.sqrt(2 * math.pi)

# (z + c) / hazard is a polynomial in (z − c) / (z + c). With this c, this degree reaches the rounding of float64.
_CENTRE = 5.0
_DEGREE = 23


def _scaled_mills_ratio(position: np.ndarray) -> np.ndarray:
    """(z + c) / hazard, at the z for which (z − c) / (z + c) is this position."""
    z = _CENTRE * (1 + position) / (1 - position)
    return (z + _CENTRE) * _ROOT_2PI / 2 * erfcx(z / math.sqrt(2))


_COEFFICIENTS = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.chebyshev.chebinterpolate(_scaled_mills_ratio, _DEGREE)
).tolist()


def _density(x: Array) -> Array:
    """φ(x)."""
    return jnp.exp(-0.5 * x * x - 0.5 * LOG_2PI)


def _outer_hazard(x: Array) -> Array:
    """φ(x) / Φ(−|x|). At the kink at 0 it has the slope of x < 0, so a caller must branch on x > 0, not on x ≥ 0."""
    shifted = jnp.where(x > 0, x, -x) + _CENTRE
    return shifted / polynomial(1 - 2 * _CENTRE / shifted, _COEFFICIENTS)


def _outer_tail(x: Array) -> Array:
    """Φ(−|x|)."""
    return _density(x) / _outer_hazard(x)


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
    tail = _outer_tail(x)
    return jnp.select([x > 0, x == 0], [1 - tail, 0.5], tail)


def _log_of_either(is_complement: Array, outside: Array, hazard: Array, x: Array) -> Array:
    """log(1 − outside) where `is_complement`, and elsewhere log(φ(x) / hazard). Both share a single logarithm."""
    logarithm = jnp.log1p(jnp.where(is_complement, -outside, _ROOT_2PI * hazard - 1))
    return jnp.where(is_complement, logarithm, -0.5 * x * x - logarithm)


@with_partials(lambda x: jnp.where(x > 0, _density(x) / (1 - _outer_tail(x)), _outer_hazard(x)))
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
    return _log_of_either(x > 0, _outer_tail(x), _outer_hazard(x), x)


def log_ndtr_between(low: Array, high: Array) -> Array:
    """log(Φ(high) − Φ(low)) for low ≤ high. Either may be infinite."""
    # The interval is mirrored so that its midpoint is at most 0. `near` is then its upper end, which is nearer to 0.
    # An infinite end is clipped to ±`largest`, whose square is still finite.
    largest = math.sqrt(jnp.finfo(jnp.result_type(low, high)).max) / 4
    is_mirrored = low > -high
    near = jnp.where(is_mirrored, -low, high)
    far = jnp.where(is_mirrored, -high, low)
    return _log_left_interval(jnp.clip(near, -largest, largest), jnp.maximum(far, -largest))


def _density_ratio(near: Array, far: Array) -> Array:
    """φ(far) / φ(near)."""
    return jnp.exp(0.5 * (near - far) * (near + far))


def _tails_over_density(near: Array, far: Array) -> Array:
    """The probability outside the interval (far, near) if near > 0, and otherwise inside it, divided by φ(near)."""
    beyond_far = _density_ratio(near, far) / _outer_hazard(far)
    return 1 / _outer_hazard(near) + jnp.where(near > 0, beyond_far, -beyond_far)


def _slope_at_near(near: Array, far: Array) -> Array:
    """The slope of `_log_left_interval` in `near`: φ(near) over the probability of the interval."""
    tails = _tails_over_density(near, far)
    return jnp.where(near > 0, _density(near), 1) / jnp.where(near > 0, 1 - _density(near) * tails, tails)


@with_partials(_slope_at_near, lambda near, far: -_density_ratio(near, far) * _slope_at_near(near, far), is_long=True)
def _log_left_interval(near: Array, far: Array) -> Array:
    """log(Φ(near) − Φ(far)) for far ≤ −|near|. Rounding cannot make the probability negative."""
    tails = jnp.maximum(_tails_over_density(near, far), 0)
    return _log_of_either(near > 0, jnp.minimum(_density(near) * tails, 1), 1 / tails, near)
