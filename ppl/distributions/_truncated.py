"""Distributions cut off at bounds, by dropping what lies beyond them or by piling it on them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Shape, namespace
from ppl._utils.errors import ModelError
from ppl.distributions._base import Distribution
from ppl.distributions._derived import Derived
from ppl.distributions._family import EXTENDED
from ppl.distributions._generators import bisect, by_rejection, least_count
from ppl.distributions._supports import Integers, Interval, Support, Value, ends
from ppl.special._elementary import log_diff_exp
from ppl.special._incomplete import LogCdfSf, orient

# The tails at a point beyond every value, on either side.
_BOTTOM: Any = (-np.inf, 0.0)
_TOP: Any = (0.0, -np.inf)


def log_mass(start: LogCdfSf, stop: LogCdfSf) -> Array:
    """The log probability between two points, from whichever tails are the smaller."""
    upper = start[1] < stop[0]
    return log_diff_exp(jnp.where(upper, start[1], stop[0]), jnp.where(upper, stop[1], start[0]))


def _log_cdf_sf_before(d: Distribution, x: Array) -> LogCdfSf:
    """log P(X < x) and log P(X ≥ x)."""
    return d._masked_log_cdf_sf(jnp.ceil(x) - 1 if d.support.is_discrete else x)


def draw_between(d: Distribution, key: Array, batch: Shape, low: Any, high: Any) -> Array:
    """Draws of d within bounds: by rejection, then by inverting the nearer tail for those still missing."""
    reject_key, invert_key = random.split(key)

    def propose(key: Array) -> Array:
        draws = d._draws(key, batch)
        return jnp.where((draws >= low) & (draws <= high), draws, jnp.nan)

    if not d._has_cdf:
        return by_rejection(reject_key, propose, batch, rounds=10_000)

    def invert(state: tuple[bool, Array]) -> tuple[bool, Array]:
        start, stop = _log_cdf_sf_before(d, jnp.asarray(low, float)), d._masked_log_cdf_sf(jnp.asarray(high, float))
        upper = start[1] < stop[0]
        share = log_mass(start, stop) - random.exponential(invert_key, batch)
        goal = jnp.logaddexp(jnp.where(upper, stop[1], start[0]), share)

        def reached(x: Array) -> Array:
            cdf, sf = d._masked_log_cdf_sf(x)
            return jnp.where(upper, sf <= goal, cdf >= goal)

        if d.support.is_discrete:
            is_wanted = jnp.isnan(state[1]) & (share > -jnp.inf)
            x = least_count(reached, jnp.asarray(low, float), jnp.asarray(high, float), is_wanted)
        else:
            x = bisect(reached, batch)
        x = jnp.where(share > -jnp.inf, jnp.clip(x, low, high), jnp.nan)
        return True, jnp.where(jnp.isnan(state[1]), x, state[1])

    # Each round draws every element again, so rejection goes on only for about as long as inverting would take.
    # A loop of at most one turn: unlike `lax.cond`, it is still skipped under `vmap`.
    state = False, by_rejection(reject_key, propose, batch, rounds=2 if d.support.is_discrete else 50)
    return lax.while_loop(lambda state: ~state[0] & jnp.isnan(state[1]).any(), invert, state)[1]


class _Bounded(Derived):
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
        def tighter(own: Any, outer: Any, choose: str, rounding: str) -> Any:
            if own is None:
                return outer
            xp = namespace(own, outer)
            own = getattr(xp, rounding)(own) if base.is_discrete else own
            return own if outer is None else getattr(xp, choose)(own, outer)

        base = self.base.support
        kind = Integers if base.is_discrete else Interval
        return kind(tighter(self.low, base.low, "maximum", "ceil"), tighter(self.high, base.high, "minimum", "floor"))

    def _has_room(self) -> Any:
        low, high = ends(self.support)
        return low <= high if self.support.is_discrete else low < high

    def _is_valid(self) -> Any:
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

    def _window(self) -> tuple[LogCdfSf, LogCdfSf]:
        start = _BOTTOM if self.low is None else _log_cdf_sf_before(self.base, self.low)
        return start, _TOP if self.high is None else self.base._masked_log_cdf_sf(self.high)

    def _log_window(self) -> Array:
        if self.low is None or self.high is None:
            start, stop = self._window()
            return start[1] + stop[0]
        # One call for both ends halves the code to compile.
        low, high = jnp.broadcast_arrays(self.low, self.high, jnp.empty(self.batch_shape))[:2]
        cdf, sf = self.base._masked_log_cdf_sf(
            jnp.stack([jnp.ceil(low) - 1 if self.support.is_discrete else low, high])
        )
        return log_mass((cdf[0], sf[0]), (cdf[1], sf[1]))

    def _logpdf(self, value: Value) -> Array:
        log_window = self._log_window()
        return jnp.where(log_window == -jnp.inf, -jnp.inf, self.base._logpdf_at(value) - log_window)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        (start, stop), here = self._window(), self.base._masked_log_cdf_sf(x)
        below, above = log_mass(start, here), log_mass(here, stop)
        return orient(below < above, jnp.where(below < above, below, above) - log_mass(start, stop))

    def _draw(self, key: Array, batch: Shape) -> Array:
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

    def __init__(self, d: Distribution, low: Numbers | None = None, high: Numbers | None = None) -> None:
        super().__init__(d, low, high)
        for bound in (self.low, self.high):
            if d.support.is_discrete and bound is not None:
                self._require(bound == namespace(bound).floor(bound), "the bounds of a count must be whole numbers")

    @property
    def _has_atoms(self) -> bool:
        return True

    @property
    def _atoms(self) -> tuple[Any, ...]:
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    @property
    def support(self) -> Support:  # type: ignore[override]
        # All of d may lie beyond a bound, as when a threshold parameter passes an early censoring time.
        (low, high), cut = self._atoms, super().support
        xp = namespace(low, high, cut.low, cut.high)
        return (Integers if cut.is_discrete else Interval)(
            cut.low if cut.low is None or self.high is None else xp.minimum(cut.low, high),
            cut.high if cut.high is None or self.low is None else xp.maximum(cut.high, low),
        )

    def _has_room(self) -> Any:
        low, high = self._atoms
        return low <= high if self.support.is_discrete else low < high

    def _is_on(self, x: Array, bound: Any) -> Any:
        """A value that was stored as float32, or computed another way, misses its bound by rounding."""
        if self.support.is_discrete:
            return False
        bound = lax.stop_gradient(jnp.asarray(bound, x.dtype))
        return (x == lax.reduce_precision(bound, 8, 23)) | (jnp.abs(x - bound) < 1e-15 * jnp.abs(bound))

    def _logpdf(self, value: Value) -> Array:
        x, (low, high) = value.x, self._atoms
        at_low, at_high = (x <= low) | self._is_on(x, low), (x >= high) | self._is_on(x, high)
        point = jnp.where(at_low, low, jnp.where(at_high, high - self.support.is_discrete, x))
        cdf, sf = self.base._masked_log_cdf_sf(point)
        ends_value = jnp.where(at_low, jnp.where(at_high, 0, cdf), sf)
        return jnp.where(at_low | at_high, ends_value, self.base._logpdf_at(value))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return self.base._masked_log_cdf_sf(x)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.clip(self.base._draws(key, batch), self.low, self.high)


class _Intervals(Support):
    event_ndim, has_infinities = 1, True

    def __init__(self, base: Support) -> None:
        self.base = base
        self.description = f"a pair (low, high) in order, with room between them for {base.description}"

    def contains(self, x: Any) -> Any:
        (low, high), bounds = (x[..., 0], x[..., 1]), ends(self.base)
        is_exact = (low == high) & (abs(low) < np.inf) & self.base.contains(low)
        return is_exact | ((low < high) & (high >= bounds[0]) & (low <= bounds[1]))

    def interior(self, event_shape: Shape) -> Any:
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
    _has_atoms = True

    def __init__(self, d: Distribution) -> None:
        super().__init__(d)
        self._require(d._has_cdf, f"it needs a logcdf, and {d!r} has none")

    @property
    def support(self) -> Support:  # type: ignore[override]
        return _Intervals(self.base.support)

    @property
    def _classes(self) -> None:
        return None

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        self._require(
            missing_mask[..., 0] == missing_mask[..., 1], "one bound is missing; write an open end as -np.inf or np.inf"
        )

    def _logpdf(self, value: Value) -> Array:
        low, high = value.x[..., 0], value.x[..., 1]
        exact = self.base.logpdf(jnp.where(low == high, low, self.base.support.interior(())))
        return jnp.where(
            low == high, exact, log_mass(_log_cdf_sf_before(self.base, low), self.base._masked_log_cdf_sf(high))
        )

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.repeat(self.base._draws(key, batch)[..., None], 2, -1)
