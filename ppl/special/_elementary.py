"""Logarithms and exponentials whose obvious formulas fail at zero, at infinity or by cancellation.

`with_partials` gives a function its slope in each argument. It takes those slopes as 0 wherever the value is infinite.
"""

import math

import jax.numpy as jnp
from jax import Array

from ppl._utils.arrays import Numeric
from ppl.special._rules import polynomial, with_partials

LOG_2PI = math.log(2 * math.pi)


@with_partials(lambda x: 1 / x)
def log(x: Array) -> Array:
    """log x, whose slope at 0 is taken as 0 so that 0 × log 0 has a gradient."""
    return jnp.log(x)


@with_partials(lambda x: -1 / (1 - x))
def log1m(x: Array) -> Array:
    """log(1 − x), whose slope at 1 is taken as 0."""
    return jnp.log1p(-x)


@with_partials(jnp.exp)
def exp(x: Array) -> Array:
    """eˣ, whose slope is taken as 0 once it overflows, so that a term which is then dropped leaves no NaN."""
    return jnp.exp(x)


def times(x: Numeric, y: Numeric) -> Array:
    """x y, in which an exact zero x wins over an infinite y."""
    return jnp.where(jnp.isinf(y) & (x == 0), 0, y) * x


@with_partials(lambda x, y: 1 / jnp.where((x == 0) & (y == 0), 1, y), lambda x, y: -_quotient(_quotient(x, y), y))
def _quotient(x: Array, y: Array) -> Array:
    """x / y, in which an exact zero x wins over a zero y. Its slope in x is 1 / y even where x is 0."""
    return x / jnp.where(x == 0, 1, y)


@with_partials(lambda x, y: jnp.log(jnp.where((x == 0) & (y == 0), 1, y)), _quotient)
def xlogy(x: Array, y: Array) -> Array:
    """x log y. At x = y = 0 the value and both slopes are 0.

    Args:
        x, y: arrays that broadcast.

    Returns:
        An array of their broadcast shape.

    Example:
        >>> print(ppl.special.xlogy(0.0, 0.0).round(3))
        0.0
    """
    return times(x, jnp.log(y))


@with_partials(lambda x, y: jnp.log1p(jnp.where((x == 0) & (y == -1), 0, y)), lambda x, y: _quotient(x, 1 + y))
def xlog1py(x: Array, y: Array) -> Array:
    """x log(1 + y). At x = 0, y = −1 the value and both slopes are 0.

    Args:
        x, y: arrays that broadcast.

    Returns:
        An array of their broadcast shape.

    Example:
        >>> print(round(float(ppl.special.xlog1py(2.0, 1.0)), 3))
        1.386
    """
    return times(x, jnp.log1p(y))


@with_partials(lambda x: odds_of(x) * (1 + odds_of(x)))
def odds_of(x: Array) -> Array:
    """eˣ / (1 − eˣ) for x ≤ 0: the odds of a log probability."""
    return 1 / jnp.expm1(jnp.abs(x))


@with_partials(lambda x: -odds_of(x))
def log1mexp(x: Array) -> Array:
    """log(1 − eˣ) for x ≤ 0: the log of the complement of a log probability.

    Args:
        x: at most 0.

    Returns:
        An array of the same shape.

    Example:
        >>> print(ppl.special.log1mexp(-1e-20).round(3))
        -46.052
    """
    return jnp.where(x > 0, jnp.nan, -jnp.log1p(odds_of(x)))


# The next four are all written in exp(−|x|), so that a program which uses several computes that once.


@with_partials(lambda x: sigmoid(x) * sigmoid_of_negative(x))
def sigmoid(x: Array) -> Array:
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x > 0, 1, small) / (1 + small)


@with_partials(lambda x: -sigmoid(x) * sigmoid_of_negative(x))
def sigmoid_of_negative(x: Array) -> Array:
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x > 0, small, 1) / (1 + small)


@with_partials(sigmoid_of_negative)
def log_sigmoid(x: Array) -> Array:
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@with_partials(lambda x: -sigmoid(x))
def log_sigmoid_of_negative(x: Array) -> Array:
    return jnp.minimum(-x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@with_partials(lambda a, b: b / (a + b) / a, lambda a, b: -1 / (a + b))
def log_share(a: Array, b: Array) -> Array:
    """log(a / (a + b)), accurate whichever is the larger."""
    return -jnp.log1p(b / a)


def log1p_square(z: Array) -> Array:
    """log(1 + z²), without overflow."""
    # A huge z takes 2 log(1 + |z|). The 1 is then lost even beside |z|, and a square in float32 would soon overflow.
    is_huge = jnp.abs(z) > 1e17
    return jnp.where(is_huge, 2, 1) * jnp.log1p(z * jnp.where(is_huge, jnp.sign(z), z))


def log_diff_exp(a: Array, b: Array) -> Array:
    """log(eᵃ − eᵇ), or −inf where b ≥ a."""
    is_empty = b >= a
    return jnp.where(is_empty, -jnp.inf, a + log1mexp(jnp.where(is_empty, -1, b - a)))


def exprel(x: Array) -> Array:
    """(eˣ − 1) / x, which is 1 at 0."""
    is_small = jnp.abs(x) < 1e-3  # below this the series is exact to rounding, and the quotient's slope would cancel
    series = polynomial(x, [1, 1 / 2, 1 / 6, 1 / 24, 1 / 120])
    safe = jnp.where(is_small, 1, x)
    return jnp.where(is_small, series, jnp.expm1(safe) / safe)


def _gap(a: Array, b: Array) -> Array:
    """a − b, which is 0 for two equal infinities."""
    return jnp.where((a == b) & jnp.isinf(a), 0, a - b)


@with_partials(lambda a, b: sigmoid(_gap(a, b)), lambda a, b: sigmoid_of_negative(_gap(a, b)))
def log_add_exp(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ). Unlike JAX's, it shares its one exponential with its slopes."""
    return jnp.maximum(a, b) + jnp.log1p(jnp.exp(-jnp.abs(_gap(a, b))))


@with_partials(
    lambda low, high, odds: -sigmoid(low) - odds,
    lambda low, high, odds: sigmoid_of_negative(high) + odds,
    None,
    is_long=True,
)
def log_sigmoid_between(low: Array, high: Array, odds: Array) -> Array:
    """log(sigmoid(high) − sigmoid(low)). `odds` must be `odds_of(low − high)`, which many rows may share."""
    # The difference is sigmoid(high) × sigmoid(−low) / (1 + odds). The three denominators share one logarithm.
    small_low = jnp.exp(-jnp.abs(low))
    small_high = jnp.exp(-jnp.abs(high))
    excess = small_low + small_high + small_low * small_high  # (1 + small_low) (1 + small_high) − 1
    return jnp.minimum(high, 0) + jnp.minimum(-low, 0) - jnp.log1p(excess + odds * (1 + excess))
