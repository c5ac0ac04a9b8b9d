"""Distributions on the positive half line.

A density reads log x by `log_of(value)`, which stays right where a parameter's x = exp(u) has underflowed to 0.
`_log_cdf_sf` returns log P(X ≤ x) and log P(X > x). `_size_biased` is the distribution with density ∝ x f(x).
`_reduction` lists forms of the log density that are quicker to sum over many rows (see `_base.py`). In a `Sufficient`
one, each row gives a constant term and then its statistics, where `factor` is a known multiplier of the row's rate.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import erf, gammaln

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl.distributions import _generators as generators
from ppl.distributions._base import Reduction, Scaled, Squares, Sufficient
from ppl.distributions._family import POSITIVE, REAL, Family, log_of
from ppl.distributions._real import Flat, Normal, student_logpdf, student_variance
from ppl.distributions._supports import Interval, Support, Value, positive
from ppl.distributions._tails import log_window
from ppl.special import log1mexp, log_beta, log_ndtr
from ppl.special._elementary import LOG_2PI, exp, log1p_square
from ppl.special._incomplete import (
    LogCdfSf,
    exponential_log_cdf_sf,
    folded_student_log_cdf_sf,
    gamma_log_cdf_sf,
    orient,
)
from ppl.special._saddle import gamma_density


class _Folded(Family):
    """The absolute value of a symmetric variable that is centred on 0."""

    support = positive

    def __init__(self, scale: Numbers) -> None:
        self.scale = self._bind("scale", scale, POSITIVE)


class HalfNormal(_Folded):
    """The absolute value of `Normal(0, scale)`.

    Args:
        scale: positive.

    Example:
        >>> print(dist.HalfNormal(2).logpdf(1).round(3))
        -1.044
    """

    def _logpdf(self, value: Value) -> Array:
        return math.log(2) - 0.5 * LOG_2PI - 0.5 * (value.x / self.scale) ** 2 - jnp.log(self.scale)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        z = x / self.scale
        is_lower = z < 1  # near the median, so that the tail which is worked out is never close to 1
        return orient(is_lower, jnp.where(is_lower, jnp.log(erf(z / math.sqrt(2))), math.log(2) + log_ndtr(-z)))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.scale * jnp.abs(random.normal(key, batch))

    def _mean(self) -> Numeric:
        return self.scale * math.sqrt(2 / math.pi)

    def _variance(self) -> Numeric:
        return self.scale**2 * (1 - 2 / math.pi)


class HalfCauchy(_Folded):
    """The absolute value of `Cauchy(0, scale)`.

    Args:
        scale: positive; it is the median.

    Example:
        >>> print(dist.HalfCauchy(2).logpdf(1).round(3))
        -1.368
    """

    def _logpdf(self, value: Value) -> Array:
        return math.log(2 / math.pi) - log1p_square(value.x / self.scale) - jnp.log(self.scale)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        is_lower = x < self.scale
        ratio = jnp.where(is_lower, x, self.scale) / jnp.where(is_lower, self.scale, x)
        return orient(is_lower, jnp.log(jnp.arctan(ratio) * (2 / math.pi)))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.scale * jnp.abs(random.cauchy(key, batch))

    def _mean(self) -> Numeric:
        return np.inf

    def _variance(self) -> Numeric:
        return np.inf


class HalfStudentT(_Folded):
    """The absolute value of `StudentT(df, 0, scale)`.

    Args:
        df, scale: both positive.

    Example:
        >>> print(round(float(dist.HalfStudentT(4, 2).logpdf(1)), 3))
        -1.132
    """

    def __init__(self, df: Numbers, scale: Numbers) -> None:
        self.df = self._bind("df", df, POSITIVE)
        super().__init__(scale)

    def _logpdf(self, value: Value) -> Array:
        return math.log(2) + student_logpdf(self.df, value.x / self.scale) - jnp.log(self.scale)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return folded_student_log_cdf_sf(self.df, x / self.scale)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.scale * jnp.abs(generators.student(key, self.df, batch))

    def _mean(self) -> Numeric:
        standard = 2 * jnp.sqrt(self.df) * jnp.exp(-log_beta(self.df / 2, 0.5)) / (self.df - 1)
        return jnp.where(self.df > 1, self.scale * standard, jnp.inf)

    def _variance(self) -> Numeric:
        return jnp.where(self.df > 2, self.scale**2 * student_variance(self.df) - self._mean() ** 2, jnp.inf)


class HalfFlat(Flat):
    """The improper prior with constant density on the positive numbers.

    Example:
        >>> print(dist.HalfFlat().logpdf(-3).round(3))
        -inf
    """

    support = positive


class LogNormal(Family):
    """The exponential of `Normal(loc, scale)`.

    Args:
        loc, scale: the mean and the standard deviation of its logarithm.

    Example:
        >>> print(dist.LogNormal(0, 2).logpdf(1).round(3))
        -1.612
    """

    support = positive

    def __init__(self, loc: Numbers, scale: Numbers) -> None:
        self.loc = self._bind("loc", loc, REAL)
        self.scale = self._bind("scale", scale, POSITIVE)

    def _logpdf(self, value: Value) -> Array:
        is_zero = log_of(value) == -jnp.inf
        log_x = jnp.where(is_zero, 0, log_of(value))
        return jnp.where(is_zero, -jnp.inf, Normal(self.loc, self.scale)._logpdf(Value(log_x)) - log_x)

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        return [Squares((self.loc, self.scale), lambda: (np.log(y), -np.log(y)))] if y.all() else []

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return Normal(self.loc, self.scale)._log_cdf_sf(jnp.log(x))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.exp(self.loc + self.scale * random.normal(key, batch))

    def _standardised(self) -> Scaled:
        return Scaled(self.loc, self.scale, Normal(0, 1))

    def _size_biased(self) -> Family:
        return LogNormal(self.loc + self.scale**2, self.scale)

    def _mean(self) -> Numeric:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def _variance(self) -> Numeric:
        return self._mean() ** 2 * jnp.expm1(self.scale**2)


class Exponential(Family):
    """Density rate × exp(−rate x).

    Args:
        rate: 1 over the mean.

    Example:
        >>> print(dist.Exponential(2).logpdf(1).round(3))
        -1.307
    """

    support = positive

    def __init__(self, rate: Numbers) -> None:
        self.rate = self._bind("rate", rate, POSITIVE)

    def _logpdf(self, value: Value) -> Array:
        return jnp.log(self.rate) - self.rate * value.x

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        def log_density(rate: Array, count: Array, total: Array) -> Array:
            return Exponential(rate)._if_valid(count * jnp.log(rate) - rate * total)

        return [Sufficient((self.rate,), lambda factor: (np.log(factor), 1, factor * y), log_density, "rate")]

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return exponential_log_cdf_sf(jnp.log(self.rate) + jnp.log(x))[0], -self.rate * x

    def _draw(self, key: Array, batch: Shape) -> Array:
        return random.exponential(key, batch) / self.rate

    def _size_biased(self) -> Family:
        return Gamma(2, self.rate)

    def _mean(self) -> Numeric:
        return 1 / self.rate

    def _variance(self) -> Numeric:
        return self._mean() ** 2


class Gamma(Family):
    """Density ∝ x^(concentration − 1) exp(−rate x).

    Args:
        concentration, rate: both positive. The mean is their ratio.
        mean: positive, in place of `rate`.

    Example:
        >>> print(dist.Gamma(3, 2).logpdf(1).round(3), dist.Gamma(mean=1.5, concentration=3).logpdf(1).round(3))
        -0.614 -0.614
    """

    support = positive

    def __init__(
        self, concentration: Numbers | None = None, rate: Numbers | None = None, *, mean: Numbers | None = None
    ) -> None:
        self.concentration = self._bind("concentration", concentration, POSITIVE)
        self.rate, self.mean_ = self._bind_one_of(rate=(rate, POSITIVE), mean_=(mean, POSITIVE))

    @property
    def _rate(self) -> Array:
        return self.concentration / self.mean_ if self.rate is None else self.rate

    def _logpdf(self, value: Value) -> Array:
        log_rate = jnp.log(self._rate)
        return log_rate + gamma_density(self.concentration, self._rate * value.x, log_rate + log_of(value))

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        def log_density(rate: Array, concentration: Array, count: Array, total: Array, log_total: Array) -> Array:
            """The log density of `count` rows, from the sum of their values and the sum of their logs.

            It is that of as many rows at the average value, corrected by how far `log_total` falls short of theirs.
            """
            gamma = Gamma(concentration, rate)
            average = jnp.where(count > 0, total / count, 1)
            shortfall = log_total - count * jnp.log(average)
            return gamma._if_valid(count * gamma._logpdf(Value(average)) + (concentration - 1) * shortfall)

        def statistics(factor: Numeric) -> tuple[Numeric, ...]:
            return np.log(factor), 1, factor * y, np.log(factor * y)

        return [Sufficient((self._rate, self.concentration), statistics, log_density, "rate")] if y.all() else []

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return gamma_log_cdf_sf(self.concentration, self._rate * x, jnp.log(self._rate) + jnp.log(x))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return generators.gamma(key, self.concentration, batch) / self._rate

    def _size_biased(self) -> Family:
        return Gamma(self.concentration + 1, self._rate)

    def _mean(self) -> Numeric:
        return self.concentration / self.rate if self.mean_ is None else self.mean_

    def _variance(self) -> Numeric:
        return self._mean() / self._rate


class _ShapeScale(Family):
    """A positive family with a concentration, which sets its shape, and a scale."""

    support = positive

    def __init__(self, concentration: Numbers, scale: Numbers) -> None:
        self.concentration = self._bind("concentration", concentration, POSITIVE)
        self.scale = self._bind("scale", scale, POSITIVE)

    def _log_ratio(self, value: Value) -> Array:
        """log(x / scale)."""
        return log_of(value) - jnp.log(self.scale)


class InverseGamma(_ShapeScale):
    """Density ∝ x^(−concentration − 1) exp(−scale / x).

    Args:
        concentration, scale: both positive.

    Example:
        >>> print(dist.InverseGamma(3, 2).logpdf(1).round(3))
        -0.614
    """

    def _logpdf(self, value: Value) -> Array:
        is_zero = log_of(value) == -jnp.inf
        # y = scale / x has a gamma distribution.
        log_y = jnp.where(is_zero, 0, -self._log_ratio(value))
        y = self.scale / jnp.where(is_zero, 1, value.x) if value.log_x is None else exp(log_y)
        return jnp.where(is_zero, -jnp.inf, gamma_density(self.concentration, y, log_y) + log_y - log_of(value))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        sf, cdf = gamma_log_cdf_sf(self.concentration, self.scale / x, -self._log_ratio(Value(x)))
        return cdf, sf

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.scale / generators.gamma(key, self.concentration, batch)

    def _mean(self) -> Numeric:
        return self.scale / jnp.maximum(self.concentration - 1, 0)

    def _variance(self) -> Numeric:
        return self._mean() ** 2 / jnp.maximum(self.concentration - 2, 0)


class Weibull(_ShapeScale):
    """P(X > x) = exp(−(x / scale)^concentration).

    Args:
        concentration, scale: both positive.

    Example:
        >>> print(dist.Weibull(3, 2).logpdf(1).round(3))
        -1.106
    """

    def _logpdf(self, value: Value) -> Array:
        k = self.concentration
        is_zero = log_of(value) == -jnp.inf
        log_z = jnp.where(is_zero, 0, self._log_ratio(value))
        # With k = 1 the term −x / scale is 0 here, but it keeps the density's slope in x.
        at_zero = jnp.where(k == 1, -value.x / self.scale, jnp.where(k > 1, -jnp.inf, jnp.inf))
        return jnp.log(k) - jnp.log(self.scale) + jnp.where(is_zero, at_zero, (k - 1) * log_z - exp(k * log_z))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return exponential_log_cdf_sf(self.concentration * self._log_ratio(Value(x)))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.scale * random.exponential(key, batch) ** (1 / self.concentration)

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        def hazard(x: Numeric) -> Array:
            """(x / scale)^concentration. Under the density ∝ x f(x), it is Gamma(1 + 1 / concentration, 1)."""
            is_inside = (x > 0) & (x < np.inf)
            return jnp.where(is_inside, (jnp.where(is_inside, x, 1) / self.scale) ** self.concentration, x)

        log_biased = log_window(Gamma(1 + 1 / self.concentration, 1), hazard(low), hazard(high))
        return jnp.exp(log_biased - log_divisor) * self._mean()

    def _mean(self) -> Numeric:
        return self.scale * jnp.exp(gammaln(1 + 1 / self.concentration))

    def _variance(self) -> Numeric:
        step = 1 / self.concentration
        return self._mean() ** 2 * jnp.expm1(gammaln(1 + 2 * step) - 2 * gammaln(1 + step))


class Pareto(_ShapeScale):
    """P(X > x) = (scale / x)^concentration for x ≥ scale.

    Args:
        concentration, scale: the power of the tail, and the least value.

    Example:
        >>> print(dist.Pareto(3, 2).logpdf(4).round(3))
        -2.367
    """

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Interval(self.scale, None)

    def _logpdf(self, value: Value) -> Array:
        return jnp.log(self.concentration) - jnp.log(value.x) + self._log_cdf_sf(value.x)[1]

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        log_sf = -self.concentration * jnp.log1p((x - self.scale) / self.scale)
        return log1mexp(log_sf), log_sf

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.scale * jnp.exp(random.exponential(key, batch) / self.concentration)

    def _mean(self) -> Numeric:
        return self.scale * self.concentration / jnp.maximum(self.concentration - 1, 0)

    def _variance(self) -> Numeric:
        return self._mean() ** 2 / (self.concentration * jnp.maximum(self.concentration - 2, 0))
