"""What follows from the two tails of a distribution of single numbers: the mass of a window, and quantiles.

A window is an interval that includes both its ends. A `LogCdfSf` is the pair log P(X ≤ x) and log P(X > x). An atom is
a single point that has a positive probability.
"""

from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import Numeric, Shape
from ppl.distributions._supports import Support, Value, ends, equals
from ppl.special._elementary import log_diff_exp
from ppl.special._incomplete import LogCdfSf

# The share of a float's digits that a cdf is trusted to have, as those by quadrature lose a few. In float64 that is a
# relative error of 1e-11.
_SURE_DIGITS = 0.7


class Univariate(Protocol):
    """What this module and `_quadrature.py` read of a `Distribution`. They cannot import it, as it imports them."""

    batch_shape: Shape

    @property
    def support(self) -> Support: ...

    @property
    def _has_atoms(self) -> bool: ...

    def logpdf(self, x: Array) -> Array: ...

    def _logpdf_at(self, value: Value) -> Array: ...

    def _masked_log_cdf_sf(self, x: Array) -> LogCdfSf: ...


def log_cdf_sf_before(dist: Univariate, x: Numeric) -> LogCdfSf:
    """log P(X < x) and log P(X ≥ x)."""
    if equals(x, -np.inf):
        return jnp.array(-np.inf), jnp.array(0.0)
    return dist._masked_log_cdf_sf(jnp.ceil(x) - 1 if dist.support.is_discrete else jnp.asarray(x))


def log_cdf_sf_at(dist: Univariate, x: Numeric) -> LogCdfSf:
    """log P(X ≤ x) and log P(X > x)."""
    if equals(x, np.inf):
        return jnp.array(0.0), jnp.array(-np.inf)
    return dist._masked_log_cdf_sf(jnp.asarray(x))


def log_mass(start: LogCdfSf, stop: LogCdfSf) -> Array:
    """The log probability between two points, from the tails at each. It subtracts the smaller pair of tails."""
    start_cdf, start_sf = start
    stop_cdf, stop_sf = stop
    is_upper = start_sf < stop_cdf
    return log_diff_exp(jnp.where(is_upper, start_sf, stop_cdf), jnp.where(is_upper, stop_sf, start_cdf))


def log_window(dist: Univariate, low: Numeric, high: Numeric) -> Array:
    """log P(low ≤ X ≤ high)."""
    if equals(low, -np.inf):
        return log_cdf_sf_at(dist, high)[0]
    if equals(high, np.inf):
        return log_cdf_sf_before(dist, low)[1]
    before = jnp.ceil(low) - 1 if dist.support.is_discrete else low
    shape = np.broadcast_shapes(np.shape(low), np.shape(high), dist.batch_shape)
    # One call for both ends halves the code to compile.
    cdf, sf = dist._masked_log_cdf_sf(jnp.stack([jnp.broadcast_to(before, shape), jnp.broadcast_to(high, shape)]))
    return log_mass((cdf[0], sf[0]), (cdf[1], sf[1]))


def quantile_in_window(
    dist: Univariate, low: Numeric, high: Numeric, log_share: Array, is_wanted: Numeric = True
) -> Array:
    """The point with the share exp(log_share) of the window's mass beyond it, towards the window's outer end.

    The outer end is the one in the smaller tail, where the cdf has the most digits. `log_share` has the shape of the
    result, which is NaN if the window has no mass. For counts, only the elements with `is_wanted` are sure to be right.
    """
    start = log_cdf_sf_before(dist, low)
    stop = log_cdf_sf_at(dist, high)
    start_cdf, start_sf = start
    stop_cdf, stop_sf = stop
    is_upper = start_sf < stop_cdf
    log_cut = log_mass(start, stop) + log_share
    has_mass = log_cut > -jnp.inf
    goal = jnp.logaddexp(jnp.where(is_upper, stop_sf, start_cdf), log_cut)

    def is_reached(x: Array) -> Array:
        cdf, sf = dist._masked_log_cdf_sf(x)
        return jnp.where(is_upper, sf <= goal, cdf >= goal)

    if dist.support.is_discrete:
        x = _least_count(is_reached, jnp.asarray(low, float), jnp.asarray(high, float), has_mass & is_wanted)
    else:
        x = _least_float(is_reached, goal.shape)
    return jnp.where(has_mass, jnp.clip(x, low, high), jnp.nan)


def quantile(dist: Univariate, p: Array) -> Array:
    """The least x at which the cdf reaches p. At 0 and 1 it is an end of the support, and beyond them NaN.

    Bisection finds x, and for a continuous distribution a Newton step then gives it derivatives. Above the median the
    search compares upper tails, which keep their digits.
    """
    p = jnp.broadcast_to(p, np.broadcast_shapes(p.shape, dist.batch_shape))
    is_upper = p > 0.5
    is_inside = (p > 0) & (p < 1)
    safe_p = jnp.where(is_inside, p, 0.5)
    goal = jnp.where(is_upper, jnp.log1p(-safe_p), jnp.log(safe_p))
    eps = jnp.finfo(p.dtype).eps

    def log_tail(x: Array) -> Array:
        log_cdf, log_sf = dist._masked_log_cdf_sf(x)
        return jnp.where(is_upper, log_sf, log_cdf)

    def excess(x: Array) -> Array:
        """This rises with x, and passes 0 at the quantile."""
        return jnp.where(is_upper, -1, 1) * (log_tail(x) - goal)

    # A cdf that has steps counts as reaching p if only rounding keeps it below. `tolerance` is that much, in logs.
    last_digit_of_p = jnp.log1p(eps / 2 / (1 - safe_p))
    tolerance = eps**_SURE_DIGITS * (1 - goal) + last_digit_of_p if dist._has_atoms else 0

    def is_reached(x: Array) -> Array:
        found = excess(x)
        return jnp.where(jnp.isnan(found), x > 0, found >= -tolerance)

    x = _least_float(is_reached, p.shape)
    if not dist.support.is_discrete:
        is_zero = abs(excess(jnp.zeros_like(x))) <= eps  # or a median of 0 would be rounding error
        x = jnp.where(is_zero, 0, x)
        # A Newton step of length 0 gives the derivatives of the root, by the implicit function theorem.
        slope = lax.stop_gradient(jnp.exp(dist.logpdf(x) - log_tail(x)))
        residual = excess(x)
        is_smooth = jnp.isfinite(residual) & (slope > 0) & (slope < np.inf)
        slope = jnp.where(is_smooth, slope, 1)
        step = residual - lax.stop_gradient(residual)
        if dist._has_atoms:
            # The tolerance stops the search a little short. Away from the atoms, a true Newton step makes that up.
            just_below = x - 4 * eps * abs(x) - jnp.finfo(p.dtype).tiny
            is_at_a_jump = ~(excess(just_below) > -2 * tolerance)
            step = jnp.where(is_at_a_jump | (residual > 0), step, residual)
        x -= jnp.where(is_smooth, step, 0) / slope
    low, high = ends(dist.support)
    return jnp.select([is_inside, p == 0, p == 1], [x, low, high], np.nan)


def _least_float(is_reached: Callable[[Array], Array], shape: Shape) -> Array:
    """The smallest float at which a monotone test holds. Bisection finds its sign, its exponent and then its digits.

    Halving the range of bit patterns would be shorter, but a TPU cannot cast a float64 to its bits.
    """
    limits = jnp.finfo(jnp.result_type(float))

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        near = jnp.minimum(abs(low), abs(high))
        far = jnp.maximum(abs(low), abs(high))
        geometric = jnp.sign(low / 2 + high / 2) * jnp.sqrt(jnp.maximum(near, limits.tiny)) * jnp.sqrt(far)
        middle = jnp.where(far / 4 > near, geometric, low + (high - low) / 2)
        middle = jnp.where((low < 0) & (high > 0), 0, middle)
        is_there = is_reached(middle)
        return jnp.where(is_there, low, middle), jnp.where(is_there, middle, high)

    top = jnp.full(shape, limits.max)
    halvings = limits.bits + 4  # one for each bit, and a few for the change from exponents to digits
    found = lax.fori_loop(0, halvings, halve, (-top, top))[1]
    return jnp.where(found == top, jnp.inf, found)


def _least_count(is_reached: Callable[[Array], Array], low: Array, high: Array, is_wanted: Array) -> Array:
    """The smallest whole number from `low` to `high` at which a monotone test holds, for the elements that are wanted.

    The test fails at `below`, and the answer is at most `above`. Steps up from `low` double until they pass the answer,
    and bisection follows. If `low` is −inf, the steps first go down. A small count thus takes a few tests, where
    `_least_float` takes 68 in float64.
    """

    def next_candidate(below: Array, above: Array, step: Array) -> Array:
        upwards = jnp.minimum(below + step, jnp.floor(below / 2 + above / 2))
        return jnp.where(below > -jnp.inf, upwards, jnp.minimum(above, 0) - step)

    def needs_more(state: tuple[Array, Array, Array]) -> Array:
        below, above, step = state
        candidate = next_candidate(below, above, step)
        has_room = (below < candidate) & (candidate < above)
        # Past 2⁵³ a short step is lost to rounding, so the search must go on until the steps have grown.
        is_step_lost = (below + step == below) & (below + 1 < above) & (step < jnp.inf)
        return (is_wanted & (has_room | is_step_lost)).any()

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        below, above, step = state
        candidate = next_candidate(below, above, step)
        is_there = is_reached(candidate)
        new_below = jnp.where(is_there, below, candidate)
        new_above = jnp.where(is_there & (candidate > below), candidate, above)
        return new_below, new_above, 2 * step

    below = jnp.broadcast_to(jnp.ceil(low) - 1, is_wanted.shape)
    above = jnp.broadcast_to(jnp.floor(high), is_wanted.shape)
    return lax.while_loop(needs_more, narrow, (below, above, jnp.ones(())))[1]
