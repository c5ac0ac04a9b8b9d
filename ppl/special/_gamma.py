"""Log-gamma and digamma functions, as a leading part that callers cancel on paper and a small rest.

The recurrence Γ(z + 1) = z Γ(z) moves the argument up to Z = z + 7, where Stirling's series reaches the precision of
float64. For any z ≥ 0:

    log z!   = (z + ½) log Z − Z + ½ log 2π + stirling_series(z) − log recurrence_factor(z)
    ψ(z + 1) = log Z − digamma_rest(z)

None of those three functions takes a logarithm. A density with several factorials can thus multiply their recurrence
factors, and take one logarithm of the product.
"""

import jax.numpy as jnp
from jax import Array
from scipy.special import bernoulli

from ppl.special._elementary import LOG_2PI
from ppl.special._rules import polynomial, with_partials

SHIFT = 7  # not to be tuned by itself: `_paired_steps` pairs off the six factors below it
_BERNOULLI = {order: float(bernoulli(order)[-1]) for order in range(2, 19, 2)}  # the next adds under 4e-16


def stirling_series(z: Array) -> Array:
    """log Γ(Z) less Stirling's approximation to it: 1 / (12 Z) − 1 / (360 Z³) + …"""
    inverse = 1 / (z + SHIFT)
    return inverse * polynomial(inverse * inverse, [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])


def _paired_steps(z: Array) -> list[Array]:
    """(z + k) (z + 7 − k) / Z² for k of 1, 2 and 3."""
    inverse = 1 / (z + SHIFT)
    return [z * inverse + k * (SHIFT - k) * (inverse * inverse) for k in (1, 2, 3)]


def recurrence_factor(z: Array) -> Array:
    """(z + 1) (z + 2) … (z + 6) / Z⁶, which lies from 0.006 to 1."""
    first, second, third = _paired_steps(z)
    return first * second * third


def digamma_rest(z: Array) -> Array:
    """log Z − ψ(z + 1)."""
    inverse = 1 / (z + SHIFT)
    series = 0.5 + inverse * polynomial(inverse * inverse, [b / n for n, b in _BERNOULLI.items()])
    # Each pair of steps has 1 / (z + k) + 1 / (z + 7 − k) = (2z + 7) / ((z + k) (z + 7 − k)). So Z times the sum of
    # 1 / (z + 1) to 1 / (z + 6) is this numerator over `recurrence_factor`.
    first, second, third = _paired_steps(z)
    numerator = (2 - SHIFT * inverse) * (first * second + third * (first + second))
    # This ends in a division because XLA stores a quotient. It would compute a product again for each use.
    return inverse * (series * recurrence_factor(z) + numerator) / recurrence_factor(z)


def log_growth(z: Array, k: Array) -> Array:
    """log((Z + k) / Z), the leading part of ψ(z + k + 1) − ψ(z + 1)."""
    return jnp.log1p(k * (1 / (z + SHIFT)))


def log_choose_slope(z: Array, k: Array, total: Array) -> Array:
    """ψ(total + 1) − ψ(z + 1), where total = z + k. It is the slope of log(total! / (z! k!)) in z."""
    return log_growth(z, k) + (digamma_rest(z) - digamma_rest(total))


def digamma_difference(z: Array, k: Array) -> Array:
    """ψ(z + k) − ψ(z)."""
    return log_choose_slope(z, k, z + k) + k / (z + k) / z


def log_choose_rest(a: Array, b: Array, total: Array, multiplier: Array | float) -> Array:
    """What is left of a log binomial coefficient without its large terms, which callers cancel on paper.

    It is log(multiplier × total! / (a! b!)) − a log_growth(a, b) − b log_growth(b, a) − 7, where total = a + b. A
    caller's `multiplier` shares the one logarithm that is taken here.
    """
    root = jnp.sqrt((total + SHIFT) * (1 / (a + SHIFT)) * (1 / (b + SHIFT)))  # from the three terms ½ log Z
    factors = root * recurrence_factor(a) * recurrence_factor(b) / recurrence_factor(total)
    series = stirling_series(total) - stirling_series(a) - stirling_series(b) - LOG_2PI / 2
    return jnp.log(multiplier * factors) + series


@with_partials(lambda a, b: -digamma_difference(a, b), lambda a, b: -digamma_difference(b, a))
def log_beta(a: Array, b: Array) -> Array:
    """log B(a, b) for a, b ≥ 0, accurate however large either is.

    Args:
        a, b: arrays that broadcast.

    Returns:
        An array of their broadcast shape.

    Example:
        >>> print(ppl.special.log_beta(2.0, 3.0).round(3))
        -2.485
    """
    small = jnp.minimum(a, b)
    large = jnp.maximum(a, b)
    # B(a, b) = a! b! / (a + b)! × (a + b) / (large × small). The ratio large / (a + b) lies from ½ to 1, so it can
    # share a logarithm. `small` could make that product underflow, and so gets its own.
    leading = a * log_growth(a, b) + b * log_growth(b, a) + SHIFT
    value = -leading - log_choose_rest(a, b, a + b, large / (a + b)) - jnp.log(small)
    return jnp.select([small == 0, (small > 0) & (large == jnp.inf)], [jnp.inf, -jnp.inf], value)
