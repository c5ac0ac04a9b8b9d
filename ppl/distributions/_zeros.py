"""Distributions with extra probability at 0, or at 0 and 1.

The "other" part of such a distribution is what it draws from when it does not give an extra zero. `base` is the
distribution d that it wraps. A row is a vector that counts as one value, and as zero only if it is 0 throughout. An
atom is a single point that has a positive probability. `_spread` shapes a number for each row to broadcast along it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, namespace
from ppl.distributions._base import Distribution
from ppl.distributions._counts import Chance
from ppl.distributions._derived import Derived, not_circular
from ppl.distributions._family import EXTENDED, PROBABILITY, Family
from ppl.distributions._generators import by_rejection
from ppl.distributions._mixtures import AnyOf
from ppl.distributions._supports import Integers, Interval, Support, Value, counts, ends, unit
from ppl.distributions._tails import log_mass
from ppl.distributions._truncated import draw_nonzero
from ppl.special import log1mexp
from ppl.special._elementary import log, log1m, log_add_exp, times
from ppl.special._incomplete import LogCdfSf
from ppl.special._rules import with_partials


def _inflated_parts(p_zero: Array, log_other: Array, is_zero: Array) -> tuple[Array, Array, Array]:
    """What `_log_inflated` and its slope share: whether a value may be an extra zero, `other`, and the total.

    Where it may, `other` is exp(log_other) and the total is the whole probability. Elsewhere both are divided by
    exp(log_other), which might underflow, so that `other` is 1.
    """
    may_be_extra = (is_zero > 0) & (p_zero > 0)
    other = jnp.where(may_be_extra, jnp.exp(jnp.minimum(log_other, 0)), 1)
    return may_be_extra, other, jnp.where(may_be_extra, p_zero, 0) + (1 - p_zero) * other


def _slope_in_p_zero(p_zero: Array, log_other: Array, is_zero: Array) -> Array:
    other = jnp.exp(jnp.minimum(log_other, 0))
    total = jnp.maximum(p_zero + (1 - p_zero) * other, jnp.finfo(other.dtype).tiny)
    return jnp.where(is_zero > 0, 1 - other, -1) / jnp.where(is_zero > 0, total, 1 - p_zero)


def _slope_in_other(p_zero: Array, log_other: Array, is_zero: Array) -> Array:
    _, other, total = _inflated_parts(p_zero, log_other, is_zero)
    return (1 - p_zero) * other / total


@with_partials(_slope_in_p_zero, _slope_in_other, None)
def _log_inflated(p_zero: Array, log_other: Array, is_zero: Array) -> Array:
    """log(p_zero × is_zero + (1 − p_zero) × exp(log_other)), with the true slope at p_zero = 0.

    Where `is_zero` holds, `log_other` must be a log probability, and so at most 0.
    """
    may_be_extra, _, total = _inflated_parts(p_zero, log_other, is_zero)
    return jnp.log(total) + jnp.where(may_be_extra, 0, log_other)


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

    _has_atoms = True

    def __init__(self, d: Distribution, p_zero: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        super().__init__(d, scalar=False)
        self.event_shape = tuple(d.event_shape)
        self.p_zero, self.logit = self._bind_one_of(p_zero=(p_zero, PROBABILITY), logit=(logit, EXTENDED))

    @property
    def _atoms(self) -> tuple[Numeric, ...]:
        """The one atom, 0. For rows it has their axes, to tell an all-zero row from an atom at 0 in each entry."""
        return (np.zeros((1,) * self.base.support.event_ndim),)

    def _sized(self, shape: Shape) -> Distribution:
        base = self.base._sized(shape)
        return self._with(base=base, event_shape=tuple(base.event_shape))

    def _for_data(self, y: np.ndarray) -> Family:
        return self._with(base=self.base._for_data(y)) if isinstance(self.base, Family) else self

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

    def _with_zero(self, is_zero: Array, log_other: Array) -> Array:
        """log(p_zero × is_zero + (1 − p_zero) × exp(log_other))."""
        if self.p_zero is None:
            return log_add_exp(jnp.where(is_zero, self._chance.log_p, -jnp.inf), self._chance.log_q + log_other)
        return _log_inflated(self.p_zero, log_other, is_zero)

    def _base_logpdf(self, x: Array) -> Array:
        """The log density of d. A density at 0 is no probability, so there it is −inf unless d is discrete."""
        if self.base.support is counts:  # then x is known to lie in it
            return self.base._logpdf_at(Value(x))
        if self.base.support.is_discrete:
            return self.base.logpdf(x)
        return self.base.logpdf(jnp.where(self._spread(self._is_zero(x)), jnp.inf, x))  # infinity is in no support

    def _other_log_cdf_sf(self, x: Array) -> LogCdfSf:
        return self.base._masked_log_cdf_sf(x)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        return self.base._draws(key, batch)

    def _logpdf(self, value: Value) -> Array:
        return self._with_zero(self._is_zero(value.x), self._base_logpdf(value.x))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        cdf, sf = self._other_log_cdf_sf(x)
        return self._with_zero(x >= 0, cdf), self._with_zero(x < 0, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        zero_key, value_key = random.split(key)
        is_zero = random.uniform(zero_key, batch) < self._chance.p
        return jnp.where(self._spread(is_zero), 0, self._other_draw(value_key, batch))

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Raise if a row is missing in part, unless `_takes_missing` holds and d allows it too."""
        if self._takes_missing:
            self.base._check_missing(missing_mask)
        else:
            super()._check_missing(missing_mask)

    @property
    def _takes_missing(self) -> bool:
        """Whether a row may be missing in part, as the counts of a place that was visited fewer times are."""
        return self.base.support.is_discrete and not isinstance(self, Hurdle)

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        if not self._takes_missing:
            return super()._logpdf_present(x, missing_mask)
        may_be_zero = self._is_zero(x * ~missing_mask)
        return self._if_valid(self._with_zero(may_be_zero, self.base._logpdf_present(x, missing_mask)))

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        if not self._takes_missing:
            return super()._draw_missing(key, x, missing_mask)
        zero_key, value_key = random.split(key)
        # If the counts that are present are all 0, Bayes' rule gives the chance that the row is an extra zero.
        p_extra = jnp.exp(self._chance.log_p - self._logpdf_present(x, missing_mask))
        is_extra_zero = self._is_zero(x * ~missing_mask) & (random.uniform(zero_key, p_extra.shape) < p_extra)
        return jnp.where(self._spread(is_extra_zero), 0, self.base._draw_missing(value_key, x, missing_mask))

    @property
    def _weight(self) -> Array:
        """The factor that turns E X and E X² under d into those of this distribution."""
        return self._spread(self._chance.q)

    def _mean(self) -> Numeric:
        return times(self._weight, not_circular(self.base).mean)

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        return times(self._weight, self.base._partial_mean(low, high, log_divisor))

    def _variance(self) -> Numeric:
        return self._weight * (self.base.variance + (1 - self._weight) * not_circular(self.base).mean ** 2)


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
        if not d.support.event_ndim:
            self._require(ends(d.support)[0] >= 0, f"{d!r} can be negative; use ZeroInflated for that")

    def _log_nonzero(self) -> Numeric:
        """log P(X ≠ 0) under d."""
        return log1mexp(self.base._log_p_zero()) if self.base.support.is_discrete else 0.0

    def _given_nonzero(self, log_probability: Array) -> Array:
        """Turn a log probability under d, of values other than 0, into one given that the draw is not 0."""
        return jnp.where(log_probability == -jnp.inf, -jnp.inf, log_probability - self._log_nonzero())

    def _logpdf(self, value: Value) -> Array:
        nonzero = self._chance.log_q + self._given_nonzero(self._base_logpdf(value.x))
        return jnp.where(self._is_zero(value.x), self._chance.log_p, nonzero)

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
            return by_rejection(key, propose, batch + self.event_shape)
        if self.base.support.is_discrete:
            return draw_nonzero(self.base, key, batch)
        return super()._other_draw(key, batch)

    @property
    def _weight(self) -> Array:
        return self._spread(self._chance.q * jnp.exp(jnp.negative(self._log_nonzero())))


class ZeroOneInflated(Derived):
    """A proportion that is exactly 0 or 1 with probability `p_edge`, and otherwise a draw of `d`.

    With a `Beta` this is brms's `zero_one_inflated_beta`, whose `zoi` is `p_edge` and whose `coi` is `share_of_ones`.

    Args:
        d: a continuous distribution within 0 and 1.
        p_edge: the probability of 0 and that of 1, together.
        share_of_ones: the probability of 1, given one of the two. With 0 there are no ones, and with 1 no zeros.

    Example:
        >>> print(np.exp(dist.ZeroOneInflated(dist.Beta(2, 2), 0.2, 0.25).logpdf([0, 0.5, 1])).round(3))
        [0.15 1.2  0.05]
    """

    support = unit
    _has_atoms = True
    _atoms = (0.0, 1.0)

    def __init__(self, d: Distribution, p_edge: Numbers, share_of_ones: Numbers) -> None:
        super().__init__(d, continuous=True)
        low, high = ends(d.support)
        self._require((low >= 0) & (high <= 1), f"{d!r} is not within 0 and 1; use Beta, or Truncated(d, 0, 1)")
        self.p_edge = self._bind("p_edge", p_edge, PROBABILITY)
        self.share_of_ones = self._bind("share_of_ones", share_of_ones, PROBABILITY)

    def _logpdf(self, value: Value) -> Array:
        is_edge = (value.x == 0) | (value.x == 1)
        on_edge = log(self.p_edge) + jnp.where(value.x == 1, log(self.share_of_ones), log1m(self.share_of_ones))
        inside = log1m(self.p_edge) + self.base.logpdf(jnp.where(is_edge, self.base.support.interior(()), value.x))
        return jnp.where(is_edge, on_edge, inside)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        cdf, sf = self.base._masked_log_cdf_sf(x)
        log_inside = log1m(self.p_edge)
        log_zero = log(self.p_edge) + log1m(self.share_of_ones)
        log_one = log(self.p_edge) + log(self.share_of_ones)
        return log_add_exp(log_zero, log_inside + cdf), log_add_exp(log_one, log_inside + sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        edge_key, value_key = random.split(key)
        uniform = random.uniform(edge_key, batch)
        is_one = uniform < self.p_edge * self.share_of_ones
        return jnp.where(uniform < self.p_edge, is_one, self.base._draws(value_key, batch))

    def _mean(self) -> Numeric:
        return self.p_edge * self.share_of_ones + (1 - self.p_edge) * self.base.mean

    def _variance(self) -> Numeric:
        gap = self.share_of_ones - self.base.mean
        on_edge = self.share_of_ones * (1 - self.share_of_ones)
        return self.p_edge * on_edge + (1 - self.p_edge) * (self.base.variance + self.p_edge * gap**2)
