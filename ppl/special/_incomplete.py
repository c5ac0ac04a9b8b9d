"""Both tails of the gamma, beta and skew-normal laws in log space, differentiable in every argument.

Each law is log-concave on some scale (log x, logit x, x). The tail that points away from the mode is then
the density at its start times the integral of a function that falls from 1, which one fixed quadrature
rule handles for any shape. Unlike a series or a continued fraction it takes the same time everywhere, and
its derivatives are those of a plain sum. The other tail is the complement.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.special._elementary import LOG_2PI, exp, log1mexp, log_diff_exp, log_share, log_sigmoid, sigmoid
from ppl.special._normal import log_ndtr
from ppl.special._rules import floats
from ppl.special._saddle import binomial_term, poisson_term

LogCdfSf = tuple[Array, Array]  # log P(X ≤ x), log P(X > x)

# The trapezoid rule after s = exp(τ − e^(−τ)), for integrands that decay at least exponentially
# (Takahasi and Mori 1974).
_TAU, _STEP = np.linspace(-3.5, 4.4, 64, retstep=True)
_NODES = np.exp(_TAU - np.exp(-_TAU))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_TAU))


def _integral(log_ratio: Callable[[Array], Array], rate: Array) -> Array:
    """∫ exp(log_ratio(s)) ds over s > 0, where `rate` is roughly how fast the integrand starts to fall."""
    width = lax.stop_gradient(1 / rate)
    along_first = (-1,) + (1,) * width.ndim
    nodes = _NODES.reshape(along_first).astype(width.dtype)
    weights = _WEIGHTS.reshape(along_first).astype(width.dtype)
    return width * jnp.sum(weights * jnp.exp(log_ratio(width * nodes)), axis=0)


def orient(is_lower: Array, log_tail: Array) -> LogCdfSf:
    """The logs of both tails, given that of one: `log_tail` is the lower tail where `is_lower`, and else the upper."""
    other = log1mexp(jnp.minimum(log_tail, 0))
    return jnp.where(is_lower, log_tail, other), jnp.where(is_lower, other, log_tail)


def exponential_log_cdf_sf(log_x: Array) -> LogCdfSf:
    """Both tails of the standard exponential distribution, also where x itself would underflow."""
    is_tiny = log_x < -40  # 1 − exp(−x) is then x, to within 1e-17 of itself
    log_cdf = jnp.where(is_tiny, log_x, log1mexp(-exp(jnp.where(is_tiny, 0, log_x))))
    return log_cdf, -exp(log_x)


def gamma_log_cdf_sf(a: Array, x: Array, log_x: Array) -> LogCdfSf:
    """The logs of the regularised incomplete gamma functions P(a, x) and Q(a, x)."""
    a, x, log_x = floats(a, x, log_x)
    is_lower = x < a + 1
    is_edge = jnp.isinf(log_x) | jnp.isinf(x)
    x = jnp.where(is_edge, 1, x)
    log_x = jnp.where(is_edge, 0, log_x)
    # The lower tail uses P(a, x) = xᵃe⁻ˣ/a! + P(a + 1, x), as the integrand falls faster with the larger shape.
    shape = jnp.where(is_lower, a + 1, a)
    direction = jnp.where(is_lower, -1, 1)
    rate = jnp.abs(shape - x) + jnp.sqrt(x)
    integral = _integral(lambda s: shape * direction * s - x * jnp.expm1(direction * s), rate)
    log_tail = poisson_term(a, x, log_x) + jnp.log(jnp.where(is_lower, 1 + x * integral, a * integral))
    return orient(is_lower, jnp.where(is_edge, -jnp.inf, log_tail))


def beta_log_cdf_sf(a: Array, b: Array, x: Array, y: Array, log_x: Array, log_y: Array) -> LogCdfSf:
    """The logs of the regularised incomplete beta function Iₓ(a, b) and its complement, with y = 1 − x."""
    a, b, x, y, log_x, log_y = floats(a, b, x, y, log_x, log_y)
    is_lower = x * (b + 1) < y * (a + 1)
    is_edge = jnp.isinf(log_x) | jnp.isinf(log_y)
    # The term is symmetric; taking it before the swap below lets constant parts be computed once.
    term = binomial_term(a, b, x, y, log_x, log_y)

    def swapped_if_upper(one: Array, other: Array) -> tuple[Array, Array]:
        return jnp.where(is_lower, one, other), jnp.where(is_lower, other, one)

    a, b = swapped_if_upper(a, b)
    x, y = swapped_if_upper(x, y)
    # As for the gamma, Iₓ(a, b) = xᵃyᵇ / (a B(a, b)) + Iₓ(a + 1, b). The integrand has two equal forms;
    # the one in the smaller of x and y is free of cancellation.
    total = a + b + 1
    smaller = jnp.where(x < y, x, y)
    direction = jnp.where(x < y, -1, 1)
    slope = jnp.where(x < y, -a - 1, b)
    rate = jnp.abs((a + 1) * y - b * x) + jnp.sqrt(total * x * y)
    integral = _integral(lambda s: slope * s - total * jnp.log1p(smaller * jnp.expm1(direction * s)), rate)
    log_tail = term + log_share(b, a) + jnp.log1p((a + b) * x * integral)
    return orient(is_lower, jnp.where(is_edge, -jnp.inf, log_tail))


def folded_student_log_cdf_sf(df: Array, z: Array) -> LogCdfSf:
    """Both tails of |T| for a standard Student t: P(|T| > z) = Iₓ(df/2, ½) with x = df / (df + z²)."""
    logit = jnp.log(df) - 2 * jnp.log(z)
    point = sigmoid(logit), sigmoid(-logit), log_sigmoid(logit), log_sigmoid(-logit)  # x, 1 − x and their logs
    sf, cdf = beta_log_cdf_sf(df / 2, jnp.asarray(0.5), *point)
    return cdf, sf


def student_log_cdf_sf(df: Array, z: Array) -> LogCdfSf:
    """Both tails of the standard Student t distribution."""
    # The beta form is singular at z = 0. Adding `tiny`, which is far below rounding error, keeps the slope there.
    tiny = jnp.finfo(z.dtype).eps ** 2
    distance = jnp.where(z < 0, -z, z)
    is_lower = z < 0
    _, log_both_tails = folded_student_log_cdf_sf(df, distance + tiny)
    return orient(is_lower, log_both_tails - math.log(2))


def skew_normal_log_cdf_sf(skew: Array, z: Array) -> LogCdfSf:
    """Both tails of the distribution with density 2 φ(z) Φ(skew z)."""
    # By reflection, only the tail below −|z| is needed. Call it the thin tail when the skew is |skew|.
    # With a negative skew, it is 2 Φ(−|z|) less the thin tail.
    is_lower = z < 0
    start = jnp.where(is_lower, z, -z)
    skew = jnp.where(is_lower, skew, -skew)
    abs_skew = jnp.where(skew < 0, -skew, skew)
    log_ndtr_at_start = log_ndtr(abs_skew * start)
    integral = _integral(
        lambda s: s * (start - s / 2) + log_ndtr(abs_skew * (start - s)) - log_ndtr_at_start,
        jnp.hypot(1, abs_skew) - start * (1 + abs_skew * abs_skew),
    )
    thin = math.log(2) - 0.5 * (start * start + LOG_2PI) + log_ndtr_at_start + jnp.log(integral)
    return orient(is_lower, jnp.where(skew < 0, log_diff_exp(math.log(2) + log_ndtr(start), thin), thin))
