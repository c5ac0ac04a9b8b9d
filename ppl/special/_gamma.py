"""Differences of log-gamma and digamma functions, with their large parts cancelled on paper.

Everything rests on Stirling's series, applied after the recurrence Γ(z + 1) = z Γ(z) has moved the
argument far enough up for the series to reach double precision.
"""

import math

import jax.numpy as jnp
from jax import Array

from ppl.special._elementary import LOG_2PI
from ppl.special._rules import polynomial, with_partials

_SHIFT = 8
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def stirling_error(z: Array) -> Array:
    """log Γ(z) − [(z − ½) log z − z + ½ log 2π]."""
    inverse = 1 / (z + _SHIFT)
    series = inverse * polynomial(inverse * inverse, [b / (n * (n - 1)) for n, b in _BERNOULLI.items()])
    steps = math.prod(((z + i) * inverse for i in range(1, _SHIFT)), start=z * inverse)
    return series + (z - 0.5) * jnp.log1p(_SHIFT / z) - _SHIFT - jnp.log(steps)


def factorial_gap(k: Array) -> Array:
    """log k! − (k log k − k), for real k ≥ 0."""
    return jnp.where(k == 0, 0, 0.5 * (jnp.log(k) + LOG_2PI) + stirling_error(k))


def _digamma_rest(z: Array) -> Array:
    """ψ(z) − log(z + shift)."""
    inverse = 1 / (z + _SHIFT)
    series = inverse * (0.5 + inverse * polynomial(inverse * inverse, [b / n for n, b in _BERNOULLI.items()]))
    return -sum((1 / (z + i) for i in range(_SHIFT)), start=series)


def digamma_gap(z: Array) -> Array:
    """ψ(z) − log z."""
    return jnp.log1p(_SHIFT / z) + _digamma_rest(z)


def digamma_difference(z: Array, k: Array) -> Array:
    """ψ(z + k) − ψ(z)."""
    return jnp.log1p(k / (z + _SHIFT)) + (_digamma_rest(z + k) - _digamma_rest(z))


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
    small, large = jnp.minimum(a, b), jnp.maximum(a, b)
    value = (
        (small - 0.5) * (jnp.log(small) - jnp.log(large))
        - (small + large - 0.5) * jnp.log1p(small / large)
        + 0.5 * (LOG_2PI - jnp.log(large))
        + (stirling_error(small) + stirling_error(large) - stirling_error(small + large))
    )
    value = jnp.where(jnp.isposinf(large), -jnp.inf, value)
    return jnp.where(small > 0, value, jnp.where(small == 0, jnp.inf, jnp.nan))
