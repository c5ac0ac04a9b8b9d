"""Distributions with extra probability at zero."""

import copy
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Shape, namespace
from ppl.distributions._base import Distribution
from ppl.distributions._counts import Chance
from ppl.distributions._derived import Derived
from ppl.distributions._family import EXTENDED, PROBABILITY
from ppl.distributions._generators import by_rejection
from ppl.distributions._mixtures import AnyOf, mix
from ppl.distributions._supports import Integers, Interval, Support, Value, ends
from ppl.distributions._truncated import draw_between, log_mass
from ppl.special import log1mexp, logsumexp
from ppl.special._incomplete import LogCdfSf


class ZeroInflated(Derived):
    """0 with probability `p_zero`; otherwise a draw of `d`, which may be 0 too.

    Args:
        d: a distribution of single numbers, or of rows that are then 0 throughout.
        p_zero: a probability.
        logit: its log odds, in place of `p_zero`.

    Example:
        >>> print(dist.ZeroInflated(dist.Poisson(2), 0.3).logpdf(0).round(3))
        -0.93
    """

    def __init__(self, d: Distribution, p_zero: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        super().__init__(d, scalar=False)
        by_logit, self.event_shape = self._one_of(p_zero=p_zero, logit=logit) == "logit", tuple(d.event_shape)
        self.p_zero = None if by_logit else self._bind("p_zero", p_zero, PROBABILITY)
        self.logit: Any = self._bind("logit", logit, EXTENDED) if by_logit else None

    def _sized(self, shape: Shape) -> Distribution:
        sized = copy.copy(self)
        sized.base = self.base._sized(shape)
        sized.event_shape = tuple(sized.base.event_shape)
        return sized

    @property
    def _chance(self) -> Chance:
        return Chance.of_logit(self.logit) if self.p_zero is None else Chance.of(self.p_zero)

    def _is_zero(self, x: Array) -> Array:
        return (x == 0).all(self.base.support._axes)

    @property
    def support(self) -> Support:  # type: ignore[override]
        if self.base.support.event_ndim:
            return AnyOf(self.base.support)
        low, high = ends(self.base.support)
        kind = Integers if self.base.support.is_discrete else Interval
        return kind(namespace(low).minimum(low, 0), namespace(high).maximum(high, 0))

    @property
    def _has_atoms(self) -> bool:
        return True

    @property
    def _atoms(self) -> tuple[Any, ...]:
        return (0.0,)

    def _with_zero(self, is_zero: Array, log_other: Array) -> Array:
        if self.p_zero is None:
            parts = jnp.where(is_zero, self._chance.log_p, -jnp.inf), self._chance.log_q + log_other
            return logsumexp(jnp.stack(jnp.broadcast_arrays(*parts)), 0)
        logs = jnp.stack(jnp.broadcast_arrays(jnp.where(is_zero, 0.0, -jnp.inf), log_other))
        return mix(jnp.stack([self.p_zero, 1 - self.p_zero]), logs)

    def _other_logpdf(self, x: Array) -> Array:
        # A density at 0 is no probability, so only a discrete d adds to the zeros. Infinity is in no support.
        return self.base.logpdf(x if self.base.support.is_discrete else self._without_zero(x))

    def _without_zero(self, x: Array) -> Array:
        return jnp.where(self._spread(self._is_zero(x)), jnp.inf, x)

    def _other_log_cdf_sf(self, x: Array) -> LogCdfSf:
        return self.base._masked_log_cdf_sf(x)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        return self.base._draws(key, batch)

    def _logpdf(self, value: Value) -> Array:
        return self._with_zero(self._is_zero(value.x), self._other_logpdf(value.x))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        cdf, sf = self._other_log_cdf_sf(x)
        return self._with_zero(x >= 0, cdf), self._with_zero(x < 0, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        zero_key, value_key = random.split(key)
        is_zero = random.uniform(zero_key, batch) < self._chance.p
        return jnp.where(self._spread(is_zero), 0, self._other_draw(value_key, batch))

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """A row of counts may lack some, as when a site was visited fewer times."""
        (self.base._check_missing if self._takes_missing else super()._check_missing)(missing_mask)

    @property
    def _takes_missing(self) -> bool:
        return self.base.support.is_discrete and not isinstance(self, Hurdle)

    def _logpdf_present(self, x: Array, missing_mask: Any) -> Array:
        if not self._takes_missing:
            return super()._logpdf_present(x, missing_mask)
        return self._if_valid(
            self._with_zero(self._is_zero(x * ~missing_mask), self.base._logpdf_present(x, missing_mask))
        )

    def _draw_missing(self, key: Array, x: Array, missing_mask: Any) -> Array:
        if not self._takes_missing:
            return super()._draw_missing(key, x, missing_mask)
        (zero_key, value_key), log_share = random.split(key), self._chance.log_p - self._logpdf_present(x, missing_mask)
        is_zero = self._is_zero(x * ~missing_mask) & (random.uniform(zero_key, log_share.shape) < jnp.exp(log_share))
        return jnp.where(self._spread(is_zero), 0, self.base._draw_missing(value_key, x, missing_mask))

    @property
    def _weight(self) -> Array:
        """What the moments of d about 0 are multiplied by."""
        return self._spread(self._chance.q)

    @property
    def mean(self) -> Array:
        return self._weight * self.base.mean

    @property
    def variance(self) -> Array:
        return self._weight * (self.base.variance + (1 - self._weight) * self.base.mean**2)


class Hurdle(ZeroInflated):
    """0 with probability `p_zero`; otherwise a draw of the non-negative `d`, given that it is not 0.

    Args:
        d: a distribution of single numbers, or of rows that are then 0 throughout.
        p_zero: a probability.
        logit: its log odds, in place of `p_zero`.

    Example:
        >>> print(dist.Hurdle(dist.Poisson(2), 0.3).logpdf(0).round(3))
        -1.204
    """

    def __init__(self, d: Distribution, p_zero: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        super().__init__(d, p_zero, logit=logit)
        self._require(
            d.support.event_ndim > 0 or ends(d.support)[0] >= 0, f"{d!r} can be negative; use ZeroInflated for that"
        )

    def _log_nonzero(self) -> Any:
        return log1mexp(self.base.logpdf(np.zeros(self.event_shape))) if self.base.support.is_discrete else 0.0

    def _given_nonzero(self, log_probability: Array) -> Array:
        return jnp.where(log_probability == -jnp.inf, -jnp.inf, log_probability - self._log_nonzero())

    def _other_logpdf(self, x: Array) -> Array:
        return self._given_nonzero(self.base.logpdf(self._without_zero(x)))

    def _other_log_cdf_sf(self, x: Array) -> LogCdfSf:
        cdf, sf = self.base._masked_log_cdf_sf(x)
        if not self.base.support.is_discrete:
            return cdf, sf
        below = log_mass(self.base._masked_log_cdf_sf(jnp.zeros(())), (cdf, sf))
        return self._given_nonzero(jnp.where(x == 0, -jnp.inf, below)), self._given_nonzero(sf)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        def propose(key: Array) -> Array:
            draws = self.base._draws(key, batch)
            return jnp.where(self._spread(self._is_zero(draws)), jnp.nan, draws)

        if self.event_shape:
            return by_rejection(key, propose, batch + self.event_shape, rounds=10_000)
        if self.base.support.is_discrete:
            return draw_between(self.base, key, batch, 1.0, np.inf)
        return super()._other_draw(key, batch)

    @property
    def _weight(self) -> Array:
        return self._spread(self._chance.q * jnp.exp(-self._log_nonzero()))
