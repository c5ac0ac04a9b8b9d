"""Distributions cut off at bounds, by dropping what lies beyond them or by piling it on them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape, namespace
from ppl._utils.errors import ModelError
from ppl.distributions._base import Distribution
from ppl.distributions._derived import Derived
from ppl.distributions._family import EXTENDED, compiled
from ppl.distributions._generators import by_rejection
from ppl.distributions._supports import Integers, Interval, Support, Value, ends
from ppl.distributions._tails import log_cdf_sf_at, log_cdf_sf_before, log_mass, log_window, quantile_in_window
from ppl.special._incomplete import LogCdfSf, orient


def draw_between(d: Distribution, key: Array, batch: Shape, low: Any, high: Any) -> Array:
    """Draws of d within bounds: by rejection, then by inverting the nearer tail for those still missing."""
    reject_key, invert_key = random.split(key)

    def propose(key: Array) -> Array:
        draws = d._draws(key, batch)
        return jnp.where((draws >= low) & (draws <= high), draws, jnp.nan)

    if not d._has_cdf:
        return by_rejection(reject_key, propose, batch, rounds=10_000)

    def invert(state: tuple[bool, Array]) -> tuple[bool, Array]:
        is_missing = jnp.isnan(state[1])
        inverted = quantile_in_window(d, low, high, -random.exponential(invert_key, batch), is_missing)
        return True, jnp.where(is_missing, inverted, state[1])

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

    @property
    def _bounds(self) -> tuple[Numeric, Numeric]:
        """`low` and `high`, with infinities in place of None."""
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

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

    def _logpdf(self, value: Value) -> Array:
        log_kept = log_window(self.base, *self._bounds)
        return jnp.where(log_kept == -jnp.inf, -jnp.inf, self.base._logpdf_at(value) - log_kept)

    @compiled
    def _mean(self) -> Numeric:
        return self.base._partial_mean(*self._bounds, log_window(self.base, *self._bounds))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        low, high = self._bounds
        start = log_cdf_sf_before(self.base, low)
        here = self.base._masked_log_cdf_sf(x)
        stop = log_cdf_sf_at(self.base, high)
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
        return self._bounds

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

    @compiled
    def _mean(self) -> Numeric:
        low, high = self._bounds
        piled_low = jnp.where(jnp.isinf(low), 0, low) * jnp.exp(log_cdf_sf_before(self.base, low)[0])
        piled_high = jnp.where(jnp.isinf(high), 0, high) * jnp.exp(log_cdf_sf_at(self.base, high)[1])
        return piled_low + self.base._partial_mean(low, high, 0.0) + piled_high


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
            low == high, exact, log_mass(log_cdf_sf_before(self.base, low), self.base._masked_log_cdf_sf(high))
        )

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.repeat(self.base._draws(key, batch)[..., None], 2, -1)

    def _mean(self) -> Numeric:
        return self.base.mean[..., None]
