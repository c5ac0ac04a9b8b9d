"""The quantiles of any distribution that has a cdf, by bisection over all the floats."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions._supports import ends

_DIGITS = 0.7  # the share of them in which a cdf is sure: 1e-11 in float64. One so near to p counts as equal


def quantile(dist: Any, p: Array) -> Array:
    """The least x at which the cdf reaches p. Above the median it goes by the upper tail, which keeps its digits."""
    p = jnp.broadcast_to(p, np.broadcast_shapes(p.shape, dist.batch_shape))
    is_upper, is_inside = p > 0.5, (p > 0) & (p < 1)
    inner = jnp.where(is_inside, p, 0.5)
    wanted = jnp.where(is_upper, jnp.log1p(-inner), jnp.log(inner))

    def log_tail(x: Array) -> Array:
        log_cdf, log_sf = dist._masked_log_cdf_sf(x)
        return jnp.where(is_upper, log_sf, log_cdf)

    def excess(x: Array) -> Array:
        return jnp.where(is_upper, -1, 1) * (log_tail(x) - wanted)

    eps = jnp.finfo(p.dtype).eps
    last_digit = jnp.log1p(eps / 2 / (1 - inner))  # of p, which near 1 is a large share of the upper tail
    slack = eps**_DIGITS * (1 - wanted) + last_digit if dist._has_atoms else 0
    x = _least_float(lambda x: jnp.where(jnp.isnan(found := excess(x)), x > 0, found >= -slack), p)
    if not dist.support.is_discrete:
        is_zero = abs(excess(jnp.zeros_like(x))) <= eps  # or a median of 0 would be rounding error
        x = jnp.where(is_zero, 0, x)
        # A Newton step of length 0 gives the derivatives of the root, by the implicit function theorem.
        slope, found = lax.stop_gradient(jnp.exp(dist.logpdf(x) - log_tail(x))), excess(x)
        is_smooth = jnp.isfinite(found) & (slope > 0) & (slope < np.inf)
        x -= jnp.where(is_smooth, found - lax.stop_gradient(found), 0) / jnp.where(is_smooth, slope, 1)
    for atom in dist._atoms:
        x = jnp.where(x == atom, atom, x)
    low, high = ends(dist.support)
    x = jnp.where(is_inside, x, jnp.where(p == 0, low, jnp.where(p == 1, high, np.nan)))
    return jnp.where(dist._is_valid(), x, np.nan)


def _least_float(is_reached: Any, like: Array) -> Array:
    """Floats are in the order of their bits, but for the sign."""
    limits, whole = jnp.finfo(like.dtype), np.dtype(f"int{8 * like.dtype.itemsize}")

    def as_float(rank: Array) -> Array:
        size = lax.bitcast_convert_type(abs(rank), like.dtype)
        return jnp.where(size < limits.tiny, 0, jnp.where(rank < 0, -size, size))

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_high = is_reached(as_float(middle))
        return jnp.where(is_high, low, middle), jnp.where(is_high, middle, high)

    infinity = jnp.full(like.shape, np.array(np.inf, like.dtype).view(whole))
    return as_float(lax.fori_loop(0, limits.bits, halve, (-infinity, infinity))[1])
