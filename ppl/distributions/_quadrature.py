"""Means that have no closed form, by adaptive quadrature of a density or by a sum over counts.

Each result checks itself: the probabilities must add up to what the cdf says, and the estimate of the error must be
small. One that fails, as when the mean does not exist, is NaN. The nodes are chosen without derivatives, so the
derivatives of a result are those of a plain weighted sum. A window is an interval of values, with both its ends. A
panel is a piece of the range of integration, which gets one Gauss-Legendre rule.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl.distributions._supports import Interval, Support, Value, ends
from ppl.distributions._tails import Univariate, log_window, quantile_in_window

Function = Callable[[Array], Array]

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
# These rows give the two highest Legendre coefficients of the integrand on a panel. The panel's error is about the size
# of those coefficients at a kink or a jump, and about their square where the integrand is smooth.
_NULL_RULES = 15 * _WEIGHTS * np.polynomial.legendre.legvander(_NODES, 15).T[-2:]
_FIRST_PANELS = 16
_MOST_PANELS = 64  # a smooth integrand takes about half of them, and a kink or a jump one for each halving
_COUNTS = 4096  # terms of a sum, which cover a Poisson count with a mean of 50,000

# Relative errors, as powers of a float's epsilon. Refining stops at `_AIM`, which is 1e-11 in float64. A result is
# accepted up to `_LIMIT`, 1e-7, which leaves room for rounding in a density that is narrow and far from 0.
_AIM = 0.7
_LIMIT = 0.45


def expectation(dist: Univariate, function: Function) -> Array:
    """E f(X) for a continuous distribution of single numbers that has a cdf. f may widen the batch."""
    shape = jax.eval_shape(function, jax.ShapeDtypeStruct(tuple(dist.batch_shape), jnp.result_type(float))).shape
    return _integral(dist, dist.support, function, jnp.zeros(shape))


def partial_mean(dist: Univariate, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
    """E[X; low ≤ X ≤ high] / exp(log_divisor), for any distribution of single numbers that has a cdf."""
    log_mass = log_window(dist, low, high)
    log_mass = jnp.broadcast_to(log_mass, np.broadcast_shapes(log_mass.shape, dist.batch_shape))
    has_mass = log_mass > -jnp.inf
    # An empty window would put NaN in the derivatives, so the whole support stands in for it.
    least, greatest = ends(dist.support)
    low = jnp.where(has_mass, jnp.maximum(low, least), least)
    high = jnp.where(has_mass, jnp.minimum(high, greatest), greatest)
    safe_log_mass = jnp.where(has_mass, log_mass, 0)
    if dist.support.is_discrete:
        mean = _sum_of_counts(dist, low, high, safe_log_mass)
    else:
        mean = _integral(dist, Interval(low, high), lambda x: x, safe_log_mass)
    return jnp.where(has_mass, mean, 0) * jnp.exp(log_mass - log_divisor)


def _along_first(table: Numbers, shape: Shape) -> Array:
    """A vector, shaped to be the first axis of an array whose other axes have this shape."""
    return jnp.reshape(jnp.asarray(table, float), (-1, *[1] * len(shape)))


def _sum_of_counts(dist: Univariate, low: Array, high: Array, log_mass: Array) -> Array:
    """The mean count given that it lies from `low` to `high`, a window whose log probability is `log_mass`.

    It sums `_COUNTS` terms, and is NaN if those miss some of the window's probability.
    """
    shape = log_mass.shape
    eps = float(jnp.finfo(log_mass.dtype).eps)
    # The sum starts well below the lower of two points that have nearly all the mass between them.
    log_shares = _along_first([math.log(eps), -1000 * eps], shape) + jnp.zeros(shape)
    lower_point = quantile_in_window(dist, low, high, log_shares).min(0)
    first = lax.stop_gradient(jnp.maximum(lower_point - _COUNTS // 8, jnp.ceil(low)))

    def add_chunk(totals: Array, offsets: Array) -> tuple[Array, None]:
        x = first + _along_first(offsets, shape)
        mass = jnp.exp(jnp.where(x <= high, dist.logpdf(x) - log_mass, -jnp.inf))
        return totals + jnp.stack([mass.sum(0), (mass * x).sum(0)]), None

    # The terms are taken 32 at a time, so that a large batch never holds them all.
    mass, moment = lax.scan(add_chunk, jnp.zeros((2, *shape)), jnp.arange(_COUNTS).reshape(-1, 32))[0]
    is_complete = abs(mass - 1) < eps**_AIM * (1 - log_mass)
    return jnp.where(is_complete, moment / mass, jnp.nan)


def _integral(dist: Univariate, window: Support, function: Function, log_mass: Array) -> Array:
    """The mean of f(X) given that X lies in the window, or NaN if the integral fails its checks.

    `log_mass` is the log probability of the window, and has the shape of the result.

    The variable of integration is t, and the window's unconstrained coordinate is centre + width × sinh(sinh t). So a
    few panels of t cover both the bulk and tails that fall only as a power.
    """
    shape = log_mass.shape
    limits = jnp.finfo(log_mass.dtype)
    # Nodes with a lower log weight than this cut-off are left out, so that not even a Cauchy tail overflows.
    log_least = 0.4 * math.log(limits.tiny)
    # The centre is the median. The width is half the distance between the other two quantiles, a normal's sd.
    log_shares = _along_first(np.log([0.16, 0.5, 0.84]), shape) + jnp.zeros(shape)
    quantiles = lax.stop_gradient(window.unconstrain(quantile_in_window(dist, *ends(window), log_shares)))
    # A quantile that has rounded to a bound has no coordinate.
    centre = jnp.nan_to_num(quantiles[1], posinf=0, neginf=0)
    width = jnp.nan_to_num(abs(quantiles[2] - quantiles[0]) / 2, nan=1, posinf=1)

    def point_and_log_weight(t: Array) -> tuple[Array, Array]:
        """The x that t stands for, and the log density of t given that X lies in the window."""
        value, log_jacobian = window.constrain(centre + width * jnp.sinh(jnp.sinh(t)))
        log_stretch = jnp.log(width * jnp.cosh(jnp.sinh(t)) * jnp.cosh(t))
        log_density = dist._logpdf_at(value if window is dist.support else Value(value.x))
        return value.x, log_density + log_jacobian + log_stretch - log_mass

    def integrands(start: Array, stop: Array) -> tuple[Array, Array]:
        """The two integrands at a panel's nodes, and flags for the nodes that are near or past the cut-off.

        The integrands are the density and f times the density, each scaled to the panel's width.
        """
        half = (stop - start) / 2
        t = start + half * (1 + _along_first(_NODES, shape))
        log_weight = lax.stop_gradient(point_and_log_weight(t)[1])
        is_kept = (log_weight > log_least) & (log_weight < jnp.inf)
        x, log_weight = point_and_log_weight(jnp.where(is_kept, t, 0))
        weight = jnp.where(is_kept, half * jnp.exp(log_weight), 0)
        return jnp.stack([weight, weight * function(x)]), log_weight < 0.8 * log_least

    def errors_and_sizes(start: Array, stop: Array) -> Array:
        """For both integrands, the estimate of a panel's error and the integral of the absolute value."""
        values, is_outermost = lax.stop_gradient(integrands(start, stop))
        sizes = _along_first(_WEIGHTS, shape) * abs(values)
        errors = abs(jnp.einsum("rn,in...->ri...", _NULL_RULES, values)).sum(0)
        # Whatever the nodes near the cut-off add counts as error, as it is a sign of a tail too heavy for a mean.
        return jnp.stack([errors + (is_outermost * sizes).sum(1), sizes.sum(1)])

    starts, stops, is_accurate = _panels(errors_and_sizes, math.asinh(-1.1 * log_least), shape)

    def add_panel(totals: Array, panel: tuple[Array, Array]) -> tuple[Array, None]:
        return totals + (_along_first(_WEIGHTS, shape) * integrands(*panel)[0]).sum(1), None

    mass, moment = lax.scan(add_panel, jnp.zeros((2, *shape)), (starts, stops))[0]
    is_complete = abs(mass - 1) < limits.eps**_LIMIT
    return jnp.where(is_accurate & is_complete, moment / mass, jnp.nan)


def _panels(
    errors_and_sizes: Callable[[Array, Array], Array], reach: float, shape: Shape
) -> tuple[Array, Array, Array]:
    """The starts and stops of panels from −reach to reach, and whether their total error is small enough.

    Each element of the batch halves its worst panel again and again. The panels that are not needed have no width.
    """
    eps = jnp.finfo(jnp.result_type(float)).eps
    edges = np.linspace(-reach, reach, _FIRST_PANELS + 1)
    spare = (0, _MOST_PANELS - _FIRST_PANELS)
    starts = _along_first(np.pad(edges[:-1], spare), shape) + jnp.zeros(shape)
    stops = _along_first(np.pad(edges[1:], spare), shape) + jnp.zeros(shape)
    slots = _along_first(np.arange(_MOST_PANELS), shape)

    def measure(starts: Array, stops: Array) -> Array:
        """An array by panel, then error or size, then integrand, and then the batch."""
        return lax.map(lambda panel: errors_and_sizes(*panel), (starts, stops))

    def relative_errors(measures: Array) -> Array:
        """By panel, its error as a share of the size of the whole integral, added over both integrands."""
        sizes = measures[:, 1].sum(0)
        return (measures[:, 0] / jnp.where(sizes > 0, sizes, 1)).sum(1)

    def needs_more(state: tuple[Array, Array, Array, Array]) -> Array:
        count, _, _, measures = state
        return (count < _MOST_PANELS) & (relative_errors(measures).sum(0) > eps**_AIM).any()

    def halve_worst(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, starts, stops, measures = state
        is_worst = slots == relative_errors(measures).argmax(0)
        is_new = slots == count
        start = (is_worst * starts).sum(0)
        stop = (is_worst * stops).sum(0)
        middle = (start + stop) / 2
        left, right = measure(jnp.stack([start, middle]), jnp.stack([middle, stop]))
        starts = jnp.where(is_new, middle, starts)
        stops = jnp.where(is_new, stop, jnp.where(is_worst, middle, stops))
        measures = jnp.where(is_new[:, None, None], right, jnp.where(is_worst[:, None, None], left, measures))
        return count + 1, starts, stops, measures

    first = measure(starts[:_FIRST_PANELS], stops[:_FIRST_PANELS])
    measures = jnp.zeros((_MOST_PANELS, *first.shape[1:])).at[:_FIRST_PANELS].set(first)
    _, starts, stops, measures = lax.while_loop(
        needs_more, halve_worst, (jnp.array(_FIRST_PANELS), starts, stops, measures)
    )
    return starts, stops, relative_errors(measures).sum(0) < eps**_LIMIT
