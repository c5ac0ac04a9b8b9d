"""Distributions cut off at bounds, by dropping what lies beyond them or by piling it on them.

`base` is the distribution that is cut. A window is an interval that includes both its ends, and an atom is a single
point that has a positive probability. A `LogCdfSf` is the pair log P(X ≤ x) and log P(X > x).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, namespace
from ppl._utils.errors import ModelError
from ppl.distributions._base import Distribution
from ppl.distributions._derived import Derived
from ppl.distributions._family import EXTENDED, compiled
from ppl.distributions._generators import by_rejection
from ppl.distributions._supports import Integers, Interval, Mask, Support, Value, counts, ends, equals
from ppl.distributions._tails import log_cdf_sf_at, log_cdf_sf_before, log_mass, log_window, quantile_in_window
from ppl.special import log1mexp
from ppl.special._incomplete import LogCdfSf, orient


def draw_between(d: Distribution, key: Array, batch: Shape, low: Numeric, high: Numeric) -> Array:
    """Draws of d from `low` to `high`: by rejection, and then by inverting the cdf for those that are still missing.

    If d has no cdf there is only rejection, and a draw that is never accepted is NaN.
    """
    reject_key, invert_key = random.split(key)

    def propose(key: Array) -> Array:
        draws = d._draws(key, batch)
        return jnp.where((draws >= low) & (draws <= high), draws, jnp.nan)

    if not d._has_cdf:
        return by_rejection(reject_key, propose, batch)

    def needs_inverting(state: tuple[Array, Array]) -> Array:
        is_done, draws = state
        return ~is_done & jnp.isnan(draws).any()

    def invert(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, draws = state
        is_missing = jnp.isnan(draws)
        log_uniform = -random.exponential(invert_key, batch)
        inverted = quantile_in_window(d, low, high, log_uniform, is_missing)
        return jnp.array(True), jnp.where(is_missing, inverted, draws)

    # Each round draws every element again, so rejection goes on only for about as long as inverting would take.
    accepted = by_rejection(reject_key, propose, batch, rounds=2 if d.support.is_discrete else 50)
    # A loop of at most one turn: unlike `lax.cond`, it is still skipped under `vmap`.
    return lax.while_loop(needs_inverting, invert, (jnp.array(False), accepted))[1]


def draw_nonzero(d: Distribution, key: Array, batch: Shape) -> Array:
    """Draws of a count, given that it is at least 1."""
    draws = d._draw_nonzero(key, batch)
    return draw_between(d, key, batch, 1.0, np.inf) if draws is None else draws


class _Bounded(Derived):
    """A family that cuts `base` at `low` and `high`, either of which may be None."""

    def __init__(self, d: Distribution, low: Numbers | None = None, high: Numbers | None = None) -> None:
        super().__init__(d)
        name = type(self).__name__
        if not d._has_cdf:
            raise ModelError(
                f"{name} needs a logcdf, and {d!r} has none; choose another family, or subclass Distribution"
            )
        self.low = None if low is None else self._bind("low", low, EXTENDED)
        self.high = None if high is None else self._bind("high", high, EXTENDED)
        self._require(self._has_room(), f"low must be below high, with some of the support of {d!r} between them")

    @property
    def support(self) -> Support:  # type: ignore[override]
        low, high = self._bounds
        least, greatest = ends(self.base.support)
        if self.base.support.is_discrete:
            low = namespace(low).ceil(low)
            high = namespace(high).floor(high)
        # On a side that is not cut, the base's own end is passed on untouched, so that a constant stays a constant.
        low = least if self.low is None else namespace(low, least).maximum(low, least)
        high = greatest if self.high is None else namespace(high, greatest).minimum(high, greatest)
        return self._between(low, high)

    def _between(self, low: Numeric | None, high: Numeric | None) -> Support:
        return Integers(low, high) if self.base.support.is_discrete else Interval(low, high)

    @property
    def _bounds(self) -> tuple[Numeric, Numeric]:
        """`low` and `high`, with infinities in place of None."""
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def _has_room(self) -> Mask:
        """Whether the bounds leave any value possible."""
        low, high = ends(self.support)
        return low <= high if self.support.is_discrete else low < high

    def _is_valid(self) -> Mask:
        return super()._is_valid() & self._has_room()


class Truncated(_Bounded):
    """`d`, given that it lies from `low` to `high`, both included.

    Args:
        d: a distribution of single numbers that has a `logcdf`.
        low, high: the bounds. Either may be None, infinite, an array or a parameter.

    Example:
        >>> print(dist.Truncated(dist.Normal(0, 1), low=0).logpdf(1).round(3))
        -0.726
    """

    def __init__(self, d: Distribution, low: Numbers | None = None, high: Numbers | None = None) -> None:
        super().__init__(d, low, high)
        # A zero-truncated count needs no cdf, which for most counts takes a quadrature.
        self._drops_only_zero = d.support is counts and equals(self.low, 1) and self.high is None

    @property
    def _log_kept(self) -> Array:
        """The log probability that d lies within the bounds."""
        return log1mexp(self.base._log_p_zero()) if self._drops_only_zero else log_window(self.base, *self._bounds)

    def _logpdf(self, value: Value) -> Array:
        log_kept = self._log_kept
        return jnp.where(log_kept == -jnp.inf, -jnp.inf, self.base._logpdf_at(value) - log_kept)

    @compiled
    def _mean(self) -> Numeric:
        return self.base._partial_mean(*self._bounds, self._log_kept)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        low, high = self._bounds
        start = log_cdf_sf_before(self.base, low)
        here = self.base._masked_log_cdf_sf(x)
        stop = log_cdf_sf_at(self.base, high)
        below = log_mass(start, here)
        above = log_mass(here, stop)
        is_lower = below < above
        log_smaller_tail = jnp.where(is_lower, below, above) - log_mass(start, stop)
        return orient(is_lower, log_smaller_tail)

    def _draw(self, key: Array, batch: Shape) -> Array:
        if self._drops_only_zero:
            return draw_nonzero(self.base, key, batch)
        return draw_between(self.base, key, batch, *ends(self.support))


class Censored(_Bounded):
    """`d` clipped to `low` and `high`: a value on a bound stands for everything at or beyond it.

    For right-censored times, pass `high=np.where(censored, time, np.inf)`.

    Args:
        d: a distribution of single numbers that has a `logcdf`.
        low, high: the bounds. Either may be None, infinite, an array or a parameter.

    Example:
        >>> print(round(float(dist.Censored(dist.Normal(0, 1), low=0).logpdf(0)), 3))
        -0.693
    """

    _has_atoms = True

    def __init__(self, d: Distribution, low: Numbers | None = None, high: Numbers | None = None) -> None:
        super().__init__(d, low, high)
        for bound in (self.low, self.high):
            if d.support.is_discrete and bound is not None:
                self._require(bound == namespace(bound).floor(bound), "the bounds of a count must be whole numbers")

    @property
    def _atoms(self) -> tuple[Numeric, ...]:
        return self._bounds

    @property
    def support(self) -> Support:  # type: ignore[override]
        # All of d may lie beyond a bound, as when a threshold parameter passes an early censoring time. The support
        # then shrinks to that bound.
        cut = super().support
        xp = namespace(self.low, self.high, cut.low, cut.high)
        low = cut.low if cut.low is None or self.high is None else xp.minimum(cut.low, self.high)
        high = cut.high if cut.high is None or self.low is None else xp.maximum(cut.high, self.low)
        return self._between(low, high)

    def _has_room(self) -> Mask:
        low, high = self._bounds
        return low <= high if self.support.is_discrete else low < high

    def _is_on(self, x: Array, bound: Numeric) -> Mask:
        """Whether x is the bound but for rounding, as when it was stored as float32 or computed another way.

        It is always false for a count, which has no rounding to allow for.
        """
        if self.support.is_discrete:
            return False
        exact = lax.stop_gradient(jnp.asarray(bound, x.dtype))
        as_float32 = lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=23)
        return (x == as_float32) | (jnp.abs(x - exact) < 1e-15 * jnp.abs(exact))  # a few units in the last place

    def _logpdf(self, value: Value) -> Array:
        x = value.x
        low, high = self._bounds
        is_low = (x <= low) | self._is_on(x, low)
        is_high = (x >= high) | self._is_on(x, high)
        below_high = high - self.support.is_discrete  # for a count, P(X ≥ high) is P(X > high − 1)
        bound = jnp.where(is_low, low, jnp.where(is_high, below_high, x))
        cdf, sf = self.base._masked_log_cdf_sf(bound)
        # These tests are made in Python, so that the tail on a side with no bound is never computed.
        terms = self.base._logpdf_at(value)
        if self.high is not None:
            terms = jnp.where(is_high, sf, terms)
        if self.low is not None:
            terms = jnp.where(is_low, jnp.where(is_high, 0, cdf), terms)
        return terms

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return self.base._masked_log_cdf_sf(x)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.clip(self.base._draws(key, batch), self.low, self.high)

    @compiled
    def _mean(self) -> Numeric:
        low, high = self._bounds
        piled_low = jnp.where(jnp.isinf(low), 0, low) * jnp.exp(log_cdf_sf_before(self.base, low)[0])
        piled_high = jnp.where(jnp.isinf(high), 0, high) * jnp.exp(log_cdf_sf_at(self.base, high)[1])
        return piled_low + self.base._partial_mean(low, high, 0.0) + piled_high


class _Intervals(Support):
    """Pairs of bounds on a value of another support."""

    event_ndim = 1
    has_infinities = True

    def __init__(self, base: Support) -> None:
        self.base = base
        self.description = f"a pair (low, high) in order, with room between them for {base.description}"

    def contains(self, x: Tensor) -> Tensor:
        low = x[..., 0]
        high = x[..., 1]
        least, greatest = ends(self.base)
        is_exact = (low == high) & namespace(low).isfinite(low) & self.base.contains(low)
        return is_exact | ((low < high) & (high >= least) & (low <= greatest))

    def interior(self, event_shape: Shape) -> Numeric:
        return np.array([-np.inf, np.inf])


class IntervalCensored(Derived):
    """A value of `d` that is known to lie from low to high, both included, which stand on the outcome's last axis.

    A bound may be infinite. Equal bounds are an exact value, which is also what it draws.

    Args:
        d: a distribution of single numbers that has a `logcdf`.

    Example:
        >>> print(dist.IntervalCensored(dist.Exponential(1)).logpdf([[2, np.inf], [3, 3]]))
        [-2. -3.]
    """

    event_shape = (2,)
    _classes = None
    _has_atoms = True

    def __init__(self, d: Distribution) -> None:
        super().__init__(d)
        self._require(d._has_cdf, f"it needs a logcdf, and {d!r} has none")

    @property
    def support(self) -> Support:  # type: ignore[override]
        return _Intervals(self.base.support)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Raise if one bound of a pair is missing and the other is not."""
        is_alike = missing_mask[..., 0] == missing_mask[..., 1]
        self._require(is_alike, "one bound is missing; write an open end as -np.inf or np.inf")

    def _logpdf(self, value: Value) -> Array:
        low, high = jnp.unstack(value.x, axis=-1)
        is_exact = low == high
        at_point = self.base.logpdf(jnp.where(is_exact, low, self.base.support.interior(())))
        in_window = log_mass(log_cdf_sf_before(self.base, low), log_cdf_sf_at(self.base, high))
        return jnp.where(is_exact, at_point, in_window)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.repeat(self.base._draws(key, batch)[..., None], 2, -1)

    def _mean(self) -> Numeric:
        return self.base.mean[..., None]
