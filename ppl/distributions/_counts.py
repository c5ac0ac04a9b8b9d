"""Distributions of counts.

By default a density takes a saddle-point form (`special/_saddle.py`), which keeps its digits at large counts. With
`_is_textbook` it takes the plain formula in log factorials, which `_for_data` chooses if the counts are small enough.

`_reduction` lists forms of the log density that are quicker to sum over many rows (see `_base.py`). In a `Sufficient`
one, each row gives a constant term and then its statistics, and `log_density` takes the sums of those statistics.
`_size_biased` is the distribution of Y − 1, where P(Y = k) ∝ k P(X = k). `_draw_nonzero` draws X given that X > 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import gammaln
from scipy import special

from ppl._utils.arrays import Numbers, Numeric, Shape, namespace
from ppl._utils.errors import ModelError
from ppl.distributions import _generators as generators
from ppl.distributions._base import Canonical, Reduction, Sufficient
from ppl.distributions._family import COUNT, EXTENDED, NON_NEGATIVE, POSITIVE, PROBABILITY, Family, ParameterRange
from ppl.distributions._supports import Integers, Mask, Support, Value, counts
from ppl.distributions._tails import log_window
from ppl.special import log1mexp, log_beta, xlog1py
from ppl.special._elementary import (
    exp,
    log,
    log1m,
    log_share,
    log_sigmoid,
    log_sigmoid_of_negative,
    sigmoid,
    sigmoid_of_negative,
    times,
)
from ppl.special._incomplete import LogCdfSf, beta_log_cdf_sf, gamma_log_cdf_sf
from ppl.special._rules import with_partials
from ppl.special._saddle import beta_binomial_term, binomial_term, negative_binomial_term, poisson_term

SUCCESS = ParameterRange("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
WHOLE = ParameterRange("a whole number", lambda x: (x == namespace(x).floor(x)) & namespace(x).isfinite(x))
LOG_RATE = ParameterRange("a number below infinity", lambda x: x < jnp.inf, allows_traced=lambda x: True)


class Chance(NamedTuple):
    """A probability p and q = 1 − p, each with its logarithm, all to full precision."""

    p: Array
    q: Array
    log_p: Array
    log_q: Array

    @classmethod
    def of(cls, p: Array) -> "Chance":
        return cls(p, 1 - p, log(p), log1m(p))

    @classmethod
    def of_logit(cls, logit: Array) -> "Chance":
        return cls(sigmoid(logit), sigmoid_of_negative(logit), log_sigmoid(logit), log_sigmoid_of_negative(logit))


def _are_moderate(count: Numeric) -> bool:
    """Whether the quicker textbook formula is safe: the counts are data, they are small, and floats have 64 bits.

    Its terms are of size k log k, so below 1e5 they cancel to an error of about 1e-10 in float64.
    """
    return isinstance(count, np.ndarray) and jnp.result_type(float) == np.float64 and count.max(initial=0) < 1e5


@with_partials(None, None, lambda a, b, p: a / jnp.where(a == 0, 1, p) - b / jnp.where(b == 0, 1, 1 - p))
def _powers(a: Array, b: Array, p: Array) -> Array:
    """log(pᵃ (1 − p)ᵇ)."""
    return a * jnp.log(jnp.where(a == 0, 1, p)) + b * jnp.log1p(jnp.where(b == 0, 0, -p))


@with_partials(None, None, lambda a, b, logit: a - (a + b) * sigmoid(logit))
def _logit_powers(a: Array, b: Array, logit: Array) -> Array:
    """log(pᵃ (1 − p)ᵇ), by the logit of p."""
    return times(jnp.where(logit > 0, b, a), -jnp.abs(logit)) - (a + b) * jnp.log1p(jnp.exp(-jnp.abs(logit)))


def _first_hazard(key: Array, count: Family, batch: Shape) -> Array:
    """Draw the cumulative hazard at the first event, with the count seen as the events in a period that has some.

    That hazard is a standard exponential, cut off at the whole period's hazard −log P(X = 0). A caller then draws the
    events in the rest of the period, and adds 1. The result is NaN if the count is certain to be 0.
    """
    log_p_zero = count._log_p_zero()
    hazard = -jnp.log1p(random.uniform(key, batch) * jnp.expm1(log_p_zero))
    return jnp.where(log_p_zero < 0, hazard, jnp.nan)


class Binomial(Family):
    """The number of successes in `n` trials, each with probability `p`, or log odds `logit`.

    Args:
        n: a whole number.
        p: a probability.
        logit: its log odds, in place of `p`.

    Example:
        >>> print(dist.Binomial(5, 0.2).logpdf(1).round(3))
        -0.893
    """

    _is_textbook = False

    def __init__(self, n: Numbers, p: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        self.n = self._bind("n", n, COUNT)
        self._bind_chance(p, logit)

    def _bind_chance(self, p: Numbers | None, logit: Numbers | None) -> None:
        self.p, self.logit = self._bind_one_of(p=(p, PROBABILITY), logit=(logit, EXTENDED))

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Integers(0, self.n)

    @property
    def _chance(self) -> Chance:
        return Chance.of_logit(self.logit) if self.p is None else Chance.of(self.p)

    def _for_data(self, y: np.ndarray) -> Family:
        return self._with(_is_textbook=_are_moderate(self.n))

    def _logpdf(self, value: Value) -> Array:
        k = value.x
        rest = self.n - k
        if not self._is_textbook:
            return binomial_term(k, rest, *self._chance)
        powers = _logit_powers(k, rest, self.logit) if self.p is None else _powers(k, rest, self.p)
        return powers + (gammaln(self.n + 1) - gammaln(k + 1) - gammaln(rest + 1))

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        is_bernoulli = isinstance(self, Bernoulli)
        if not (is_bernoulli or _are_moderate(self.n)):
            return []

        def log_density(chance: Array, k: Array, rest: Array) -> Array:
            if self.p is None:
                return _logit_powers(k, rest, chance)
            return Bernoulli(chance)._if_valid(_powers(k, rest, chance))

        def log_choose() -> Numeric:
            return 0.0 if is_bernoulli else -np.log1p(self.n) - special.betaln(y + 1, self.n - y + 1)

        arguments = (self.logit if self.p is None else self.p,)
        link = None if self.p is None else "logit"
        return [
            Sufficient(arguments, lambda _: (log_choose(), y, self.n - y), log_density),
            Canonical(arguments, link, is_logistic=True, successes=y, trials=self.n, constant=log_choose),
        ]

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        chance = self._chance
        sf, cdf = beta_log_cdf_sf(x + 1, jnp.maximum(self.n - x, 1), *chance)
        # The closed forms at the two ends have the slopes at p = 0 and p = 1 that the general one lacks.
        return jnp.where(x == 0, self._log_p_zero(), cdf), jnp.where(x == self.n - 1, self.n * chance.log_p, sf)

    def _log_p_zero(self) -> Array:
        return times(self.n, self._chance.log_q)

    def _draw_nonzero(self, key: Array, batch: Shape) -> Array:
        first_key, rest_key = random.split(key)
        first_success = jnp.floor(_first_hazard(first_key, self, batch) / -self._chance.log_q) + 1
        later_trials = jnp.maximum(self.n - first_success, 0)
        chance = self._chance
        return 1 + generators.binomial(rest_key, later_trials, chance.p, chance.q)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return generators.binomial(key, jnp.broadcast_to(self.n, batch), self._chance.p, self._chance.q)

    def _size_biased(self) -> Family:
        return Binomial(jnp.maximum(self.n - 1, 0), self.p, logit=self.logit)

    def _mean(self) -> Numeric:
        return self.n * self._chance.p

    def _variance(self) -> Numeric:
        return self._mean() * self._chance.q


class Bernoulli(Binomial):
    """1 with probability `p`, or log odds `logit`; otherwise 0.

    Args:
        p: a probability.
        logit: its log odds, in place of `p`.

    Example:
        >>> print(dist.Bernoulli(0.2).logpdf(1).round(3))
        -1.609
    """

    n = 1.0

    def __init__(self, p: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        self._bind_chance(p, logit)

    def _logpdf(self, value: Value) -> Array:
        if self.p is None:
            return log_sigmoid((2 * value.x - 1) * self.logit)
        # The logs come before the choice, so that outcomes which share a probability share its logs too.
        return jnp.where(value.x == 1, log(self.p), log1m(self.p))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        # Only x = 0 lies between the ends. Adding 0 × x gives the shape of x, and carries a NaN through.
        return self._chance.log_q + 0 * x, self._chance.log_p + 0 * x

    def _draw(self, key: Array, batch: Shape) -> Array:
        p = self._chance.p
        return jnp.where(jnp.isnan(p), jnp.nan, random.uniform(key, batch) < p)


class Poisson(Family):
    """A count with mean `rate`, or exp(`log_rate`).

    Args:
        rate: the mean, at least 0.
        log_rate: its log, in place of `rate`.

    Example:
        >>> print(dist.Poisson(2).logpdf(1).round(3))
        -1.307
    """

    support = counts
    _is_textbook = False

    def __init__(self, rate: Numbers | None = None, *, log_rate: Numbers | None = None) -> None:
        self.rate, self.log_rate = self._bind_one_of(rate=(rate, NON_NEGATIVE), log_rate=(log_rate, LOG_RATE))

    @property
    def _rate(self) -> Array:
        return exp(self.log_rate) if self.rate is None else self.rate

    @property
    def _log_rate(self) -> Array:
        return self.log_rate if self.rate is None else log(self.rate)

    def _for_data(self, y: np.ndarray) -> Family:
        return self._with(_is_textbook=_are_moderate(y))

    def _logpdf(self, value: Value) -> Array:
        if self._is_textbook:
            return times(value.x, self._log_rate) - self._rate - gammaln(value.x + 1)
        return poisson_term(value.x, self._rate, self._log_rate)

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        if not _are_moderate(y):
            return []
        is_by_log = self.rate is None

        def log_density(argument: Array, total: Array, exposure: Array) -> Array:
            poisson = Poisson(log_rate=argument) if is_by_log else Poisson(argument)
            return poisson._if_valid(times(total, poisson._log_rate) - exposure * poisson._rate)

        def statistics(exposure: Numeric) -> tuple[Numeric, ...]:
            constant = y * np.log(exposure) - special.gammaln(y + 1)
            return constant, y, exposure

        arguments = (self.log_rate if is_by_log else self.rate,)
        link = None if is_by_log else "log"
        return [
            Sufficient(arguments, statistics, log_density, exposure="log" if is_by_log else "rate"),
            Canonical(arguments, link, is_logistic=False, successes=y, trials=1, constant=lambda: statistics(1)[0]),
        ]

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        sf, cdf = gamma_log_cdf_sf(x + 1, self._rate, self._log_rate)
        return jnp.where(x == 0, -self._rate, cdf), sf  # the closed form keeps its slope at a rate of 0

    def _log_p_zero(self) -> Array:
        return -self._rate

    def _draw(self, key: Array, batch: Shape) -> Array:
        return generators.poisson(key, jnp.broadcast_to(self._rate, batch))

    def _draw_nonzero(self, key: Array, batch: Shape) -> Array:
        first_key, rest_key = random.split(key)
        return 1 + generators.poisson(rest_key, jnp.maximum(self._rate - _first_hazard(first_key, self, batch), 0))

    def _size_biased(self) -> Family:
        return self

    def _mean(self) -> Numeric:
        return self._rate

    _variance = _mean


class NegativeBinomial(Family):
    """The failures before the `r`-th success of probability `p`.

    With `mean=` and `dispersion=` instead, the variance is mean + mean² / dispersion.

    Args:
        r, p: a positive number, and a probability above 0.
        mean, dispersion: in place of those two.

    Example:
        >>> print(round(float(dist.NegativeBinomial(mean=3, dispersion=2).logpdf(1)), 3))
        -1.65
    """

    support = counts

    def __init__(
        self,
        r: Numbers | None = None,
        p: Numbers | None = None,
        *,
        mean: Numbers | None = None,
        dispersion: Numbers | None = None,
    ) -> None:
        if mean is None and dispersion is None and r is not None and p is not None:
            self.r = self._bind("r", r, POSITIVE)
            self.p = self._bind("p", p, SUCCESS)
        elif r is None and p is None and mean is not None and dispersion is not None:
            self.p = None
            self.mean_ = self._bind("mean_", mean, NON_NEGATIVE)
            self.dispersion = self._bind("dispersion", dispersion, POSITIVE)
        else:
            raise ModelError("NegativeBinomial: give either r and p, or mean= and dispersion=")

    @property
    def _r(self) -> Array:
        return self.dispersion if self.p is None else self.r

    @property
    def _rate_scale(self) -> Array:
        """The count is Poisson, with a rate that is this times a gamma variable of concentration r."""
        return self.mean_ / self._r if self.p is None else (1 - self.p) / self.p

    @property
    def _chance(self) -> Chance:
        if self.p is not None:
            return Chance.of(self.p)
        total = self._r + self.mean_
        return Chance(
            self._r / total, self.mean_ / total, log_share(self._r, self.mean_), log_share(self.mean_, self._r)
        )

    def _logpdf(self, value: Value) -> Array:
        return negative_binomial_term(self._r, value.x, *self._chance)

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        if not _are_moderate(y):
            return []

        def log_coefficient(r: Array, k: Array, count: Array) -> Array:
            """log(Γ(r + k) / (Γ(r) k!)), summed over `count` rows that all have the outcome k."""
            return -count * (log_beta(r, k + 1) + jnp.log(r + k))

        def powers_by_p(r: Array, p: Array, count: Array, total: Array) -> Array:
            """log(pʳ (1 − p)ᵏ), summed over `count` rows whose outcomes add up to `total`."""
            return NegativeBinomial(r, p)._if_valid(count * r * log(p) + times(total, log1m(p)))

        def powers_by_mean(r: Array, mean: Array, count: Array, total: Array) -> Array:
            """The same sum, with p = r / (r + mean)."""
            terms = (count * r + total) * log_share(r, mean) + times(total, log(mean) - jnp.log(r))
            return NegativeBinomial(mean=mean, dispersion=r)._if_valid(terms)

        by_outcome = Sufficient((self._r, y), lambda _: (0.0, 1), log_coefficient)
        if self.p is not None:
            return [by_outcome, Sufficient((self._r, self.p), lambda _: (0.0, 1, y), powers_by_p)]
        arguments = (self.mean_, self._r)
        return [
            by_outcome,
            Sufficient((self._r, self.mean_), lambda _: (0.0, 1, y), powers_by_mean),
            Canonical(arguments, "log", is_logistic=True, successes=y, trials=y, constant=lambda: 0.0, others=1),
        ]

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        cdf, sf = beta_log_cdf_sf(self._r, x + 1, *self._chance)
        return jnp.where(x == 0, self._log_p_zero(), cdf), sf  # the closed form keeps its slope at p = 1

    def _log_p_zero(self) -> Array:
        return self._r * self._chance.log_p

    def _draw(self, key: Array, batch: Shape) -> Array:
        rate_key, count_key = random.split(key)
        return generators.poisson(count_key, generators.gamma(rate_key, self._r, batch) * self._rate_scale)

    def _draw_nonzero(self, key: Array, batch: Shape) -> Array:
        first_key, rest_key = random.split(key)
        # Up to a share t of the period the hazard is r log(1 + t × scale). The first event adds 1 to the concentration.
        elapsed = jnp.expm1(_first_hazard(first_key, self, batch) / self._r)  # t × scale at the first event
        later_scale = jnp.maximum(self._rate_scale - elapsed, 0) / (1 + elapsed)
        return 1 + NegativeBinomial(mean=(self._r + 1) * later_scale, dispersion=self._r + 1)._draw(rest_key, batch)

    def _size_biased(self) -> Family:
        return NegativeBinomial(mean=(self._r + 1) * self._rate_scale, dispersion=self._r + 1)

    def _mean(self) -> Numeric:
        return self.mean_ if self.p is None else self._r * self._rate_scale

    def _variance(self) -> Numeric:
        return self._mean() * (1 + self._rate_scale)


class BetaBinomial(Family):
    """`Binomial(n, p)` with p drawn from `Beta(a, b)`.

    Args:
        n: the number of trials.
        a, b: both positive.

    Example:
        >>> print(dist.BetaBinomial(5, 2, 3).logpdf(1).round(3))
        -1.435
    """

    def __init__(self, n: Numbers, a: Numbers, b: Numbers) -> None:
        self.n = self._bind("n", n, COUNT)
        self.a = self._bind("a", a, POSITIVE)
        self.b = self._bind("b", b, POSITIVE)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Integers(0, self.n)

    def _logpdf(self, value: Value) -> Array:
        return beta_binomial_term(self.a, self.b, value.x, self.n - value.x)

    def _draw(self, key: Array, batch: Shape) -> Array:
        chance_key, count_key = random.split(key)
        logit = generators.beta_logit(chance_key, self.a, self.b, batch)
        return generators.binomial(count_key, jnp.broadcast_to(self.n, batch), sigmoid(logit), sigmoid(-logit))

    def _mean(self) -> Numeric:
        return self.n * self.a / (self.a + self.b)

    def _variance(self) -> Numeric:
        total = self.a + self.b
        return self._mean() * self.b / total * (total + self.n) / (total + 1)


class Geometric(Family):
    """The failures before the first success of probability `p`.

    Args:
        p: a probability above 0.

    Example:
        >>> print(dist.Geometric(0.2).logpdf(1).round(3))
        -1.833
    """

    support = counts

    def __init__(self, p: Numbers) -> None:
        self.p = self._bind("p", p, SUCCESS)

    def _logpdf(self, value: Value) -> Array:
        return jnp.log(self.p) + xlog1py(value.x, -self.p)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        # At p = 1 the slope of log P(X ≤ 0) = log p would be lost on the way through log(1 − p).
        log_sf = xlog1py(x + 1, -self.p)
        return jnp.where(x == 0, jnp.log(self.p), log1mexp(log_sf)), log_sf

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.floor(random.exponential(key, batch) / -jnp.log1p(-self.p))

    def _size_biased(self) -> Family:
        return NegativeBinomial(2, self.p)

    def _mean(self) -> Numeric:
        return (1 - self.p) / self.p

    def _variance(self) -> Numeric:
        return self._mean() / self.p


class DiscreteUniform(Family):
    """Each whole number from `low` to `high`, both included, with the same probability.

    Args:
        low, high: whole numbers.

    Example:
        >>> print(dist.DiscreteUniform(1, 6).logpdf(6).round(3))
        -1.792
    """

    def __init__(self, low: Numbers, high: Numbers) -> None:
        self.low = self._bind("low", low, WHOLE)
        self.high = self._bind("high", high, WHOLE)
        self._require(self.low <= self.high, "low must be at most high")

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Integers(self.low, self.high)

    @property
    def _count(self) -> Array:
        return self.high - self.low + 1

    def _is_valid(self) -> Mask:
        return super()._is_valid() & (self.low <= self.high)

    def _logpdf(self, value: Value) -> Array:
        return jnp.zeros_like(value.x) - jnp.log(self._count)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return log_share(x - self.low + 1, self.high - x), log_share(self.high - x, x - self.low + 1)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.minimum(self.low + jnp.floor(random.uniform(key, batch) * self._count), self.high)

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        middle = (jnp.clip(jnp.ceil(low), self.low, self.high) + jnp.clip(jnp.floor(high), self.low, self.high)) / 2
        return middle * jnp.exp(log_window(self, low, high) - log_divisor)

    def _mean(self) -> Numeric:
        return (self.low + self.high) / 2

    def _variance(self) -> Numeric:
        return (self._count**2 - 1) / 12
