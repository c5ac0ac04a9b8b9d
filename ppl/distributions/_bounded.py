"""Continuous distributions on an interval or the circle.

`_log_cdf_sf` returns log P(X ≤ x) and log P(X > x). `_size_biased` is the distribution with density ∝ x f(x).
"""

import math

import jax.numpy as jnp
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl._utils.errors import ModelError
from ppl.distributions._family import NON_NEGATIVE, POSITIVE, REAL, Family, ParameterRange, log1m_of, log_of
from ppl.distributions._generators import beta_logit, von_mises
from ppl.distributions._supports import Interval, Mask, Support, Value, circle, unit
from ppl.special._elementary import LOG_2PI, sigmoid
from ppl.special._incomplete import LogCdfSf, beta_log_cdf_sf, orient
from ppl.special._rules import polynomial, with_partials
from ppl.special._saddle import beta_density

PROPORTION = ParameterRange("above 0 and below 1", lambda x: (x > 0) & (x < 1))


class Uniform(Family):
    """Constant density from `low` to `high`.

    Args:
        low, high: finite bounds, which may be parameters.

    Example:
        >>> print(round(float(dist.Uniform(0, 2).logpdf(1)), 3))
        -0.693
    """

    def __init__(self, low: Numbers, high: Numbers) -> None:
        self.low = self._bind("low", low, REAL)
        self.high = self._bind("high", high, REAL)
        self._require(self.low < self.high, "low must be below high")

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Interval(self.low, self.high)

    def _is_valid(self) -> Mask:
        return self.low < self.high

    def _logpdf(self, value: Value) -> Array:
        return jnp.zeros_like(value.x) - jnp.log(self.high - self.low)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        below = x - self.low
        above = self.high - x
        is_lower = below < above
        smaller_tail = jnp.where(is_lower, below, above) / (self.high - self.low)
        return orient(is_lower, jnp.log(smaller_tail))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.low + (self.high - self.low) * random.uniform(key, batch)

    def _mean(self) -> Numeric:
        return (self.low + self.high) / 2

    def _variance(self) -> Numeric:
        return (self.high - self.low) ** 2 / 12


class Beta(Family):
    """Density ∝ x^(a − 1) (1 − x)^(b − 1).

    Args:
        a, b: both positive.
        mean, precision: in place of those two, a / (a + b) and a + b.

    Example:
        >>> print(dist.Beta(2, 3).logpdf(0.5).round(3), dist.Beta(mean=0.4, precision=5).logpdf(0.5).round(3))
        0.405 0.405
    """

    support = unit

    def __init__(
        self,
        a: Numbers | None = None,
        b: Numbers | None = None,
        *,
        mean: Numbers | None = None,
        precision: Numbers | None = None,
    ) -> None:
        self._is_by_mean = mean is not None or precision is not None
        if not self._is_by_mean:
            self.a = self._bind("a", a, POSITIVE)
            self.b = self._bind("b", b, POSITIVE)
        elif a is None and b is None:
            self.mean_ = self._bind("mean_", mean, PROPORTION)
            self.precision = self._bind("precision", precision, POSITIVE)
        else:
            raise ModelError("Beta: give either a and b, or mean= and precision=")

    @property
    def _shapes(self) -> tuple[Array, Array]:
        """The parameters a and b."""
        if self._is_by_mean:
            return self.mean_ * self.precision, (1 - self.mean_) * self.precision
        return self.a, self.b

    def _logpdf(self, value: Value) -> Array:
        one_minus_x = 1 - value.x if value.log_1mx is None else jnp.exp(value.log_1mx)
        a, b = self._shapes
        total = self.precision if self._is_by_mean else a + b
        return beta_density(a, b, total, value.x, one_minus_x, log_of(value), log1m_of(value))

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return beta_log_cdf_sf(*self._shapes, x, 1 - x, jnp.log(x), jnp.log1p(-x))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return sigmoid(beta_logit(key, *self._shapes, batch))

    def _size_biased(self) -> Family:
        a, b = self._shapes
        return Beta(a + 1, b)

    def _mean(self) -> Numeric:
        return self.mean_ if self._is_by_mean else self.a / (self.a + self.b)

    def _variance(self) -> Numeric:
        a, b = self._shapes
        return self._mean() * b / (a + b) / (a + b + 1)


def _circular_variance(kappa: Array) -> Array:
    """1 − I₁(κ)/I₀(κ), by its asymptotic series where the ratio is too near 1.

    At κ = 1,000 both forms have a relative error of about 1e-12.
    """
    inverse = 1 / jnp.maximum(kappa, 1e3)
    series = inverse * polynomial(inverse, [1 / 2, 1 / 8, 1 / 8, 25 / 128])
    return jnp.where(kappa > 1e3, series, 1 - lax.bessel_i1e(kappa) / lax.bessel_i0e(kappa))


@with_partials(lambda kappa: -_circular_variance(kappa))
def _log_i0e(kappa: Array) -> Array:
    """log I₀(κ) − κ."""
    return jnp.log(lax.bessel_i0e(kappa))


class VonMises(Family):
    """An angle with density ∝ exp(kappa cos(x − loc)). `mean` and `variance` are the circular ones.

    Args:
        loc: the mean direction, in radians.
        kappa: the concentration, at least 0.

    Example:
        >>> print(dist.VonMises(0, 2).logpdf(1).round(3))
        -1.581
    """

    support = circle

    def __init__(self, loc: Numbers, kappa: Numbers) -> None:
        self.loc = self._bind("loc", loc, REAL)
        self.kappa = self._bind("kappa", kappa, NON_NEGATIVE)

    def _logpdf(self, value: Value) -> Array:
        return -2 * self.kappa * jnp.sin((value.x - self.loc) / 2) ** 2 - _log_i0e(self.kappa) - LOG_2PI

    def _draw(self, key: Array, batch: Shape) -> Array:
        return _wrap(self.loc + von_mises(key, jnp.broadcast_to(self.kappa, batch)))

    def _mean(self) -> Numeric:
        return _wrap(self.loc)

    def _variance(self) -> Numeric:
        return _circular_variance(jnp.asarray(self.kappa))


def _wrap(angle: Array) -> Array:
    """The same angle, from −π to π."""
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))
