"""Distributions on the whole real line.

A `LogCdfSf` is the pair log P(X ≤ x) and log P(X > x). `orient` makes that pair from one tail, the lower where its flag
is true. The private methods that are overridden here are described in `_base.py` and `_family.py`.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl.distributions import _generators as generators
from ppl.distributions._base import Reduction, Scaled, Squares
from ppl.distributions._family import POSITIVE, REAL, Family
from ppl.distributions._supports import Value, real
from ppl.distributions._tails import log_window
from ppl.special import log_beta, log_ndtr
from ppl.special._elementary import LOG_2PI, exp, exprel, log1p_square, log_sigmoid
from ppl.special._incomplete import LogCdfSf, exponential_log_cdf_sf, orient, skew_normal_log_cdf_sf, student_log_cdf_sf


class LocationScale(Family):
    """`loc + scale × Z`. A subclass describes the standard variable Z, whose value is z = (x − loc) / scale."""

    support = real

    def __init__(self, loc: Numbers, scale: Numbers) -> None:
        self.loc = self._bind("loc", loc, REAL)
        self.scale = self._bind("scale", scale, POSITIVE)

    def _standard_logpdf(self, z: Array) -> Array:
        raise NotImplementedError

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        raise NotImplementedError

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        raise NotImplementedError

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        """The mean and the variance of Z."""
        raise NotImplementedError

    def _logpdf(self, value: Value) -> Array:
        return self._standard_logpdf((value.x - self.loc) * (1 / self.scale)) - jnp.log(self.scale)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        return self._standard_log_cdf_sf((x - self.loc) / self.scale)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.loc + self.scale * self._standard_draw(key, batch)

    def _standardised(self) -> Scaled:
        return Scaled(self.loc, self.scale, self._with(loc=np.zeros(()), scale=np.ones(())))

    def _mean(self) -> Numeric:
        return self.loc + self.scale * self._standard_moments()[0]

    def _variance(self) -> Numeric:
        return self.scale**2 * self._standard_moments()[1]


class _Symmetric(LocationScale):
    """A family whose Z has an even density f, and a closed form for ∫ z f(z) dz."""

    def _moment_between(self, near: Array, far: Array) -> Array:
        """∫ z f(z) dz / f(near), from |near| to |far|, where |near| ≤ |far|."""
        raise NotImplementedError

    def _moment_beyond(self, near: Array) -> Numeric:
        """∫ z f(z) dz / f(near), from |near| to infinity."""
        raise NotImplementedError

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        """E[X; low ≤ X ≤ high] / exp(log_divisor).

        `near` is the bound that is nearer to `loc`, and `far` is the other. The part of the interval that is symmetric
        about `loc` adds nothing to the mean of Z, which leaves the part from |near| to |far|.
        """
        leans_left = high - self.loc < self.loc - low
        near = jnp.where(leans_left, high, low)
        far = jnp.where(leans_left, low, high)
        # An infinite bound gets a finite stand-in, so that the formula which is not chosen stays finite.
        near_z = (jnp.where(jnp.isinf(near), self.loc, near) - self.loc) / self.scale
        far_z = (jnp.where(jnp.isinf(far), self.loc + self.scale * near_z, far) - self.loc) / self.scale
        moment = jnp.where(jnp.isinf(far), self._moment_beyond(near_z), self._moment_between(near_z, far_z))
        # On the whole line the two tails cancel. If they are infinite, the product with 0 is rightly NaN.
        sign = jnp.where(jnp.isinf(near), 0, jnp.where(leans_left, -1, 1))
        shift = sign * moment * jnp.exp(self._standard_logpdf(near_z) - log_divisor)
        return self.loc * jnp.exp(log_window(self, low, high) - log_divisor) + self.scale * shift


class Normal(_Symmetric):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    Args:
        loc, scale: the mean, and the standard deviation.

    Example:
        >>> print(dist.Normal(0, 2).logpdf(1).round(3))
        -1.737
    """

    def _standard_logpdf(self, z: Array) -> Array:
        return -0.5 * z**2 - 0.5 * LOG_2PI

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        return [Squares((self.loc, self.scale), lambda: (y, 0.0))]

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        return log_ndtr(z), log_ndtr(-z)

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        return random.normal(key, batch)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        return 0, 1

    def _moment_between(self, near: Array, far: Array) -> Array:
        return -jnp.expm1((near - far) * (near + far) / 2)

    def _moment_beyond(self, near: Array) -> Numeric:
        return 1.0


def student_logpdf(df: Array, z: Array) -> Array:
    """The log density of the standard Student t distribution."""
    return -log_beta(df / 2, 0.5) - 0.5 * jnp.log(df) - (df + 1) / 2 * log1p_square(z / jnp.sqrt(df))


def student_variance(df: Array) -> Array:
    """The variance of the standard Student t: infinite for df up to 2, and NaN where it has no mean."""
    return jnp.where(df > 2, df / jnp.where(df > 2, df - 2, 1), jnp.where(df > 1, jnp.inf, jnp.nan))


class StudentT(_Symmetric):
    """Student's t distribution with `df` degrees of freedom: density ∝ (1 + z²/df)^(−(df + 1)/2).

    Args:
        df: the degrees of freedom, positive.
        loc, scale: its location, and its scale, which is positive.

    Example:
        >>> print(dist.StudentT(4, 0, 2).logpdf(1).round(3))
        -1.826
    """

    def __init__(self, df: Numbers, loc: Numbers, scale: Numbers) -> None:
        self.df = self._bind("df", df, POSITIVE)
        super().__init__(loc, scale)

    def _standard_logpdf(self, z: Array) -> Array:
        return student_logpdf(self.df, z)

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        return student_log_cdf_sf(self.df, z)

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        return generators.student(key, self.df, batch)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        return jnp.where(self.df > 1, 0, jnp.nan), student_variance(self.df)

    def _moment_between(self, near: Array, far: Array) -> Array:
        spread = self.df + near**2
        log_growth = jnp.log1p((far - near) * (far + near) / spread)
        return spread / 2 * log_growth * exprel((1 - self.df) / 2 * log_growth)

    def _moment_beyond(self, near: Array) -> Numeric:
        has_mean = self.df > 1
        return jnp.where(has_mean, (self.df + near**2) / jnp.where(has_mean, self.df - 1, 1), jnp.inf)


class Cauchy(LocationScale):
    """The Cauchy distribution: density ∝ 1 / (1 + z²).

    Args:
        loc, scale: its location, and its scale, which is positive.

    Example:
        >>> print(dist.Cauchy(0, 2).logpdf(1).round(3))
        -2.061
    """

    def _standard_logpdf(self, z: Array) -> Array:
        return -math.log(math.pi) - log1p_square(z)

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        is_lower = z < 0
        smaller_tail = jnp.arctan2(1.0, jnp.where(is_lower, -z, z)) / math.pi
        return orient(is_lower, jnp.log(smaller_tail))

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        return random.cauchy(key, batch)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        raise self._lacks("mean or variance, as its tails are too heavy; use its median, which is loc, or its draws")

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        return StudentT(1, self.loc, self.scale)._partial_mean(low, high, log_divisor)


class Laplace(LocationScale):
    """The double exponential distribution: density ∝ exp(−|z|).

    Args:
        loc, scale: its location, and its scale, which is positive.

    Example:
        >>> print(round(float(dist.Laplace(0, 2).logpdf(1)), 3))
        -1.886
    """

    def _standard_logpdf(self, z: Array) -> Array:
        return -z * jnp.sign(z) - math.log(2)  # unlike abs, this has a slope of 0 at the kink

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        return orient(z < 0, jnp.where(z < 0, z, -z) - math.log(2))

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        return random.laplace(key, batch)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        return 0, 2


class Logistic(LocationScale):
    """The logistic distribution: P(Z ≤ z) = 1 / (1 + exp(−z)).

    Args:
        loc, scale: its location, and its scale, which is positive.

    Example:
        >>> print(dist.Logistic(0, 2).logpdf(1).round(3))
        -2.141
    """

    def _standard_logpdf(self, z: Array) -> Array:
        return log_sigmoid(z) + log_sigmoid(-z)

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        return log_sigmoid(z), log_sigmoid(-z)

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        return random.logistic(key, batch)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        return 0, math.pi**2 / 3


class Gumbel(LocationScale):
    """The distribution of maxima: P(Z ≤ z) = exp(−exp(−z)).

    Args:
        loc, scale: its location, and its scale, which is positive.

    Example:
        >>> print(dist.Gumbel(0, 2).logpdf(1).round(3))
        -1.8
    """

    def _standard_logpdf(self, z: Array) -> Array:
        return -z - exp(-z)

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        sf, cdf = exponential_log_cdf_sf(-z)  # exp(−Z) is exponential, and falls as Z rises
        return cdf, sf

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        return random.gumbel(key, batch)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        return np.euler_gamma, math.pi**2 / 6


class SkewNormal(LocationScale):
    """Azzalini's skew-normal distribution: density 2 φ(z) Φ(skew z).

    Args:
        loc, scale: its location, and its scale, which is positive.
        skew: 0 for a normal distribution, positive for a longer right tail.

    Example:
        >>> print(dist.SkewNormal(0, 2, 3).logpdf(1).round(3))
        -1.113
    """

    def __init__(self, loc: Numbers, scale: Numbers, skew: Numbers) -> None:
        super().__init__(loc, scale)
        self.skew = self._bind("skew", skew, REAL)

    def _standard_logpdf(self, z: Array) -> Array:
        return math.log(2) - 0.5 * (z**2 + LOG_2PI) + log_ndtr(self.skew * z)

    def _standard_log_cdf_sf(self, z: Array) -> LogCdfSf:
        return skew_normal_log_cdf_sf(self.skew, z)

    def _standard_draw(self, key: Array, batch: Shape) -> Array:
        folded, plain = random.normal(key, (2, *batch))
        return (self.skew * jnp.abs(folded) + plain) / jnp.hypot(1, self.skew)

    def _standard_moments(self) -> tuple[Numeric, Numeric]:
        mean = math.sqrt(2 / math.pi) * self.skew / jnp.hypot(1, self.skew)
        return mean, 1 - mean**2


class Flat(Family):
    """The improper prior with constant density on the real line.

    Example:
        >>> print(dist.Flat().logpdf(-3).round(3))
        0.0
    """

    support = real

    @property
    def _is_normalised(self) -> bool:
        return False

    def _logpdf(self, value: Value) -> Array:
        return jnp.zeros_like(value.x)
