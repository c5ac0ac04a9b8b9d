"""Distributions with extra probability at zero."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._arrays import Numbers, Shape, namespace
from ppl.distributions._base import Distribution
from ppl.distributions._derived import Derived
from ppl.distributions._family import PROBABILITY
from ppl.distributions._mixtures import mix
from ppl.distributions._supports import Integers, Interval, Support, Value, ends
from ppl.distributions._truncated import draw_between, log_mass
from ppl.special import log1mexp
from ppl.special._incomplete import Tails


class ZeroInflated(Derived):
    """0 with probability `p_zero`; otherwise a draw of `d`, which may be 0 too.

    Args:
        d: a distribution of single numbers.
        p_zero: a probability.

    Example:
        >>> print(dist.ZeroInflated(dist.Poisson(2), 0.3).logpdf(0).round(3))
        -0.93
    """

    def __init__(self, d: Distribution, p_zero: Numbers) -> None:
        super().__init__(d)
        self.p_zero = self._bind("p_zero", p_zero, PROBABILITY)

    @property
    def support(self) -> Support:  # type: ignore[override]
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
        logs = jnp.stack(jnp.broadcast_arrays(jnp.where(is_zero, 0.0, -jnp.inf), log_other))
        return mix(jnp.stack([self.p_zero, 1 - self.p_zero]), logs)

    def _other_logpdf(self, x: Array) -> Array:
        # A density at 0 is no probability, so only a discrete d adds to the zeros. Infinity is in no support.
        return self.base.logpdf(x if self.base.support.is_discrete else jnp.where(x == 0, jnp.inf, x))

    def _other_tails(self, x: Array) -> Tails:
        return self.base._both_tails(x)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        return self.base._draws(key, batch)

    def _logpdf(self, value: Value) -> Array:
        return self._with_zero(value.x == 0, self._other_logpdf(value.x))

    def _tails(self, x: Array) -> Tails:
        cdf, sf = self._other_tails(x)
        return self._with_zero(x >= 0, cdf), self._with_zero(x < 0, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        zero_key, value_key = random.split(key)
        return jnp.where(random.uniform(zero_key, batch) < self.p_zero, 0, self._other_draw(value_key, batch))

    @property
    def _weight(self) -> Array:
        """What the moments of d about 0 are multiplied by."""
        return 1 - self.p_zero

    @property
    def mean(self) -> Array:
        return self._weight * self.base.mean

    @property
    def variance(self) -> Array:
        return self._weight * (self.base.variance + (1 - self._weight) * self.base.mean**2)


class Hurdle(ZeroInflated):
    """0 with probability `p_zero`; otherwise a draw of the non-negative `d`, given that it is not 0.

    Args:
        d: a distribution of single numbers.
        p_zero: a probability.

    Example:
        >>> print(dist.Hurdle(dist.Poisson(2), 0.3).logpdf(0).round(3))
        -1.204
    """

    def __init__(self, d: Distribution, p_zero: Numbers) -> None:
        super().__init__(d, p_zero)
        self._require(ends(d.support)[0] >= 0, f"{d!r} can be negative; use ZeroInflated for that")

    def _log_nonzero(self) -> Any:
        return log1mexp(self.base.logpdf(0.0)) if self.base.support.is_discrete else 0.0

    def _given_nonzero(self, log_probability: Array) -> Array:
        return jnp.where(log_probability == -jnp.inf, -jnp.inf, log_probability - self._log_nonzero())

    def _other_logpdf(self, x: Array) -> Array:
        return self._given_nonzero(self.base.logpdf(jnp.where(x == 0, jnp.inf, x)))

    def _other_tails(self, x: Array) -> Tails:
        cdf, sf = self.base._both_tails(x)
        if not self.base.support.is_discrete:
            return cdf, sf
        below = log_mass(self.base._both_tails(jnp.zeros(())), (cdf, sf))
        return self._given_nonzero(jnp.where(x == 0, -jnp.inf, below)), self._given_nonzero(sf)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        if self.base.support.is_discrete:
            return draw_between(self.base, key, batch, 1.0, np.inf)
        return super()._other_draw(key, batch)

    @property
    def _weight(self) -> Array:
        return (1 - self.p_zero) * jnp.exp(-self._log_nonzero())
