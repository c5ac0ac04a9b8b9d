"""The gamma- and beta-type log densities in saddle-point form (Loader 2000).

Textbook formulas subtract terms of size k log k to get a result of size log k. These cancel them on
paper, so they hold for counts and concentrations up to 1e18 and more. Each takes a quantity together
with its logarithm, which stays finite where the quantity has underflowed; gradients flow through both.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ppl.special._elementary import times
from ppl.special._gamma import digamma_difference, digamma_gap, factorial_gap
from ppl.special._rules import polynomial, with_partials


def _deviance(k: Array, mean: Array, log_mean: Array) -> Array:
    """k log(mean / k) + k − mean, which is k (log(1 + t) − t) with t = mean / k − 1."""
    excess = mean - k
    t = excess * (1 / k)
    near = excess * t * polynomial(t, [(-1) ** (n + 1) / n for n in range(2, 9)])
    far = jnp.where(k == 0, 0, k * (log_mean - jnp.log(k))) - excess
    return jnp.where(jnp.abs(t) < 0.01, near, jnp.where(mean == jnp.inf, -jnp.inf, far))


def _finite(x: Array) -> Array:
    """A slope in an exponent: at 0⁰ the density jumps, and the slope counts as 0."""
    return jnp.where(jnp.isinf(x), 0, x)


@with_partials(
    lambda k, mean, log_mean: _finite(log_mean - jnp.log1p(k)) - digamma_gap(k + 1),
    lambda k, mean, log_mean: -1.0,
    lambda k, mean, log_mean: k,
)
def poisson_term(k: Array, mean: Array, log_mean: Array) -> Array:
    """log(meanᵏ e^(−mean) / k!) for real k ≥ 0."""
    return _deviance(k, mean, log_mean) - factorial_gap(k)


@with_partials(
    lambda a, b, p, q, log_p, log_q: digamma_difference(a + 1, b) + _finite(log_p),
    lambda a, b, p, q, log_p, log_q: digamma_difference(b + 1, a) + _finite(log_q),
    None,
    None,
    lambda a, b, p, q, log_p, log_q: a,
    lambda a, b, p, q, log_p, log_q: b,
)
def binomial_term(a: Array, b: Array, p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
    """log((a + b)! / (a! b!) pᵃ qᵇ) for real a, b ≥ 0 and q = 1 − p."""
    n = a + b
    log_n = jnp.log(n)
    value = _deviance(a, n * p, log_n + log_p) + _deviance(b, n * q, log_n + log_q)
    value += factorial_gap(n) - (factorial_gap(a) + factorial_gap(b))
    return jnp.where(a == 0, times(b, log_q), jnp.where(b == 0, a * log_p, value))


@with_partials(
    lambda r, k, p, q, log_p, log_q: digamma_difference(r, k) + log_p,
    None,
    None,
    None,
    lambda r, k, p, q, log_p, log_q: r,
    lambda r, k, p, q, log_p, log_q: k,
)
def negative_binomial_term(r: Array, k: Array, p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
    """log(Γ(r + k) / (Γ(r) k!) pʳ qᵏ)."""
    share = jnp.where(k == 0, 0, jnp.log(r) - jnp.log(r + k))
    return binomial_term(r, k, p, q, log_p, log_q) + share


@with_partials(
    lambda a, x, log_x: _finite(log_x - jnp.log(a)) - digamma_gap(a),
    lambda a, x, log_x: -1.0,
    lambda a, x, log_x: a - 1,
)
def gamma_density(a: Array, x: Array, log_x: Array) -> Array:
    """log(x^(a − 1) e^(−x) / Γ(a))."""
    inside = _deviance(a, x, log_x) - log_x + (jnp.log(a) - factorial_gap(a))
    return jnp.where(log_x == -jnp.inf, times(a - 1, log_x), inside)


@with_partials(
    lambda a, b, x, y, log_x, log_y: digamma_difference(a, b) + _finite(log_x),
    lambda a, b, x, y, log_x, log_y: digamma_difference(b, a) + _finite(log_y),
    None,
    None,
    lambda a, b, x, y, log_x, log_y: a - 1,
    lambda a, b, x, y, log_x, log_y: b - 1,
)
def beta_density(a: Array, b: Array, x: Array, y: Array, log_x: Array, log_y: Array) -> Array:
    """log(x^(a − 1) y^(b − 1) / B(a, b)) with y = 1 − x."""
    log_a, log_b = jnp.log(a), jnp.log(b)
    inside = binomial_term(a, b, x, y, log_x, log_y) - log_x - log_y + (log_a + log_b - jnp.log(a + b))
    inside = jnp.where(log_y == -jnp.inf, times(b - 1, log_y) + log_a, inside)
    return jnp.where(log_x == -jnp.inf, times(a - 1, log_x) + log_b, inside)


def _gain(a: Array, k: Array, b: Array, rest: Array) -> Array:
    return digamma_difference(a, k) - digamma_difference(a + b, k + rest)


@with_partials(lambda a, b, k, rest: _gain(a, k, b, rest), lambda a, b, k, rest: _gain(b, rest, a, k), None, None)
def beta_binomial_term(a: Array, b: Array, k: Array, rest: Array) -> Array:
    """The beta-binomial log probability of k successes and `rest` failures.

    By Bayes' rule it is likelihood × prior / posterior at any p; the posterior mean keeps all three small.
    """
    a, b, k, rest = jnp.broadcast_arrays(a, b, k, rest)
    total = a + b + k + rest
    p, q = (a + k) / total, (b + rest) / total
    # One call for all three, as each would take as long to compile.
    likelihood, prior, posterior = binomial_term(
        jnp.stack([k, a, a + k]), jnp.stack([rest, b, b + rest]), p, q, jnp.log(p), jnp.log(q)
    )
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
    # Subtracting a dominant α from the total would lose the others.
    is_largest = jnp.arange(alpha.shape[-1]) == alpha.argmax(-1, keepdims=True)
    lesser = jnp.where(is_largest, 0, alpha).sum(-1, keepdims=True)
    others = jnp.where(is_largest, lesser, alpha.sum(-1, keepdims=True) - alpha)
    slope = digamma_difference(alpha, others) + _finite(log_x)
    return dirichlet_density(*primals), (slope * tangents[0] + (alpha - 1) * tangents[2]).sum(-1)
