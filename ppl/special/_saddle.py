"""The gamma- and beta-type log densities in saddle-point form (Loader 2000).

Textbook formulas subtract terms of size k log k to get a result of size log k. The formulas here cancel those terms on
paper, so they hold for counts and concentrations up to 1e18 and more. Factorials come from `_gamma.py`, which shifts
their argument up by `SHIFT`, or 7, to where Stirling's series is exact to rounding.

Most functions take a quantity together with its logarithm, which stays finite where the quantity has underflowed.
`with_partials` lists the slope in each argument, and None passes no gradient. A probability has None because its whole
gradient flows through its logarithm.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ppl.special._elementary import LOG_2PI, times
from ppl.special._gamma import (
    SHIFT,
    digamma_difference,
    digamma_rest,
    log_choose_rest,
    log_choose_slope,
    log_growth,
    recurrence_factor,
    stirling_series,
)
from ppl.special._rules import polynomial, with_partials

# The series of (log(1 + t) − t) / t². It is used where |t| < 0.01, and the next term is then under 1e-14 of the first.
_LOG_SERIES = [(-1) ** (n + 1) / n for n in range(2, 9)]


def _deviance(k: Array, mean: Array, log_ratio: Array) -> Array:
    """k log_ratio − (mean − K), where K = k + 7 and log_ratio = log(mean / K).

    When the mean is near K the two terms nearly cancel, so a series in t = mean / K − 1 is used.
    """
    excess = mean - (k + SHIFT)
    t = excess * (1 / (k + SHIFT))
    near = t * (k * t * polynomial(t, _LOG_SERIES) - SHIFT)
    far = jnp.where(k == 0, 0, k * log_ratio) - excess
    return jnp.where(jnp.abs(t) < 0.01, near, far)


def _finite(slope: Array) -> Array:
    """The slope, with 0 in place of an infinity. The slope of a log x in a is −inf at x = 0, where the term jumps."""
    return jnp.where(jnp.isinf(slope), 0, slope)


def _log_poisson(k: Array, mean: Array, log_mean: Array) -> Array:
    """log(meanᵏ e^(−mean) / k!)."""
    log_shifted = jnp.log(k + SHIFT)
    constant = jnp.log(recurrence_factor(k)) - stirling_series(k) - (log_shifted + LOG_2PI) / 2
    return jnp.where(mean == jnp.inf, -jnp.inf, _deviance(k, mean, log_mean - log_shifted) + constant)


def _poisson_slope(k: Array, log_mean: Array) -> Array:
    """The slope of `_log_poisson` in k."""
    return _finite(log_mean - jnp.log(k + SHIFT)) + digamma_rest(k)


@with_partials(
    lambda k, mean, log_mean: _poisson_slope(k, log_mean),
    lambda k, mean, log_mean: -1.0,
    lambda k, mean, log_mean: k,
    is_long=True,
)
def poisson_term(k: Array, mean: Array, log_mean: Array) -> Array:
    """log(meanᵏ e^(−mean) / k!) for real k ≥ 0."""
    return jnp.where(k == 0, -mean, _log_poisson(k, mean, log_mean))


@with_partials(
    lambda a, x, log_x: _poisson_slope(a, log_x) + 1 / a,
    lambda a, x, log_x: -1.0,
    lambda a, x, log_x: a - 1,
    is_long=True,
)
def gamma_density(a: Array, x: Array, log_x: Array) -> Array:
    """log(x^(a − 1) e^(−x) / Γ(a))."""
    inside = _log_poisson(a, x, log_x) + (jnp.log(a) - log_x)
    return jnp.where(log_x == -jnp.inf, times(a - 1, log_x), inside)


def _log_binomial(
    a: Array, b: Array, total: Array, p: Array, q: Array, log_p: Array, log_q: Array, factor: Array | float
) -> Array:
    """log(factor × total! / (a! b!) pᵃ qᵇ), where total = a + b."""
    successes = _deviance(a, (total + SHIFT) * p, log_p + log_growth(a, b))
    failures = _deviance(b, (total + SHIFT) * q, log_q + log_growth(b, a))
    return successes + failures + log_choose_rest(a, b, total, factor)


@with_partials(
    lambda a, b, p, q, log_p, log_q: log_choose_slope(a, b, a + b) + _finite(log_p),
    lambda a, b, p, q, log_p, log_q: log_choose_slope(b, a, a + b) + _finite(log_q),
    None,
    None,
    lambda a, b, p, q, log_p, log_q: a,
    lambda a, b, p, q, log_p, log_q: b,
    is_long=True,
)
def binomial_term(a: Array, b: Array, p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
    """log((a + b)! / (a! b!) pᵃ qᵇ) for real a, b ≥ 0 and q = 1 − p."""
    inside = _log_binomial(a, b, a + b, p, q, log_p, log_q, 1.0)
    return jnp.where(a == 0, times(b, log_q), jnp.where(b == 0, a * log_p, inside))


@with_partials(
    lambda r, k, p, q, log_p, log_q: digamma_difference(r, k) + log_p,
    None,
    None,
    None,
    lambda r, k, p, q, log_p, log_q: r,
    lambda r, k, p, q, log_p, log_q: k,
    is_long=True,
)
def negative_binomial_term(r: Array, k: Array, p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
    """log(Γ(r + k) / (Γ(r) k!) pʳ qᵏ)."""
    return jnp.where(k == 0, r * log_p, _log_binomial(r, k, r + k, p, q, log_p, log_q, r / (r + k)))


@with_partials(
    lambda a, b, total, x, y, log_x, log_y: log_choose_slope(a, b, total) + b / total / a + _finite(log_x),
    lambda a, b, total, x, y, log_x, log_y: log_choose_slope(b, a, total) + a / total / b + _finite(log_y),
    None,
    None,
    None,
    lambda a, b, total, x, y, log_x, log_y: a - 1,
    lambda a, b, total, x, y, log_x, log_y: b - 1,
    is_long=True,
)
def beta_density(a: Array, b: Array, total: Array, x: Array, y: Array, log_x: Array, log_y: Array) -> Array:
    """log(x^(a − 1) y^(b − 1) / B(a, b)), with y = 1 − x. The total a + b is given, as many rows may share it."""
    factor = jnp.minimum(a, b) * (jnp.maximum(a, b) / total)
    # At x = 0 the density is 0 or infinite, unless a is 1. Then x⁰ is 1, just as it is at any other x.
    is_flat_x = (log_x == -jnp.inf) & (a == 1)
    is_flat_y = (log_y == -jnp.inf) & (b == 1)
    safe_log_x = jnp.where(is_flat_x, 0, log_x)
    safe_log_y = jnp.where(is_flat_y, 0, log_y)
    inside = _log_binomial(a, b, total, x, y, safe_log_x, safe_log_y, factor) - (safe_log_x + safe_log_y)
    inside = jnp.where(safe_log_y == -jnp.inf, (b - 1) * log_y, inside)
    return jnp.where(safe_log_x == -jnp.inf, (a - 1) * log_x, inside)


def _beta_binomial_slope(a: Array, k: Array, b: Array, rest: Array) -> Array:
    """The slope of `beta_binomial_term` in a. With the pairs swapped, it is that in b."""
    return digamma_difference(a, k) - digamma_difference(a + b, k + rest)


@with_partials(
    lambda a, b, k, rest: _beta_binomial_slope(a, k, b, rest),
    lambda a, b, k, rest: _beta_binomial_slope(b, rest, a, k),
    None,
    None,
    is_long=True,
)
def beta_binomial_term(a: Array, b: Array, k: Array, rest: Array) -> Array:
    """The beta-binomial log probability of k successes and `rest` failures.

    By Bayes' rule it is likelihood × prior / posterior at any p. Taking p at the posterior mean keeps the three
    logs small.
    """
    total = a + b + k + rest
    p = (a + k) / total
    q = (b + rest) / total
    log_p = jnp.log(p)
    log_q = jnp.log(q)
    likelihood = binomial_term(k, rest, p, q, log_p, log_q)
    prior = binomial_term(a, b, p, q, log_p, log_q)
    posterior = binomial_term(a + k, b + rest, p, q, log_p, log_q)
    return likelihood + prior - posterior + jnp.log(a / (a + k) * (b / (b + rest)) * (total / (a + b)))


@jax.custom_jvp
def dirichlet_density(alpha: Array, x: Array, log_x: Array) -> Array:
    """log(Γ(Σα) Π x^(α − 1) / Γ(α)) over the last axis, as a product of gamma densities."""
    total = alpha.sum(-1)
    log_total = jnp.log(total)
    parts = gamma_density(alpha, total[..., None] * x, log_total[..., None] + log_x)
    value = parts.sum(-1) - gamma_density(total, total, log_total) + (x.shape[-1] - 1) * log_total
    return jnp.where((parts == -jnp.inf).any(-1), -jnp.inf, value)


@dirichlet_density.defjvp
def _dirichlet_rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    alpha, _, log_x = primals
    alpha_tangent, _, log_x_tangent = tangents
    # For each α, `others` is the sum of the rest. Subtracting a dominant α from the total would lose their digits.
    is_largest = jnp.arange(alpha.shape[-1]) == alpha.argmax(-1, keepdims=True)
    lesser = jnp.where(is_largest, 0, alpha).sum(-1, keepdims=True)
    others = jnp.where(is_largest, lesser, alpha.sum(-1, keepdims=True) - alpha)
    slope = digamma_difference(alpha, others) + _finite(log_x)
    return dirichlet_density(*primals), (slope * alpha_tangent + (alpha - 1) * log_x_tangent).sum(-1)
