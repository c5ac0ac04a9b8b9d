"""Where chains start: within ±2 in unconstrained coordinates, as far as each prior allows.

The *bulk* of a prior is where it has most of its mass. For an *un-centred* parameter, the sampler moves in the
standardised noise of its prior.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._language.layout import Layout
from ppl._target import START_RADIUS
from ppl._utils.arrays import Numeric, is_traced
from ppl._utils.errors import ModelError
from ppl.distributions import Distribution
from ppl.distributions._base import Scaled
from ppl.distributions._supports import Interval
from ppl.distributions._vector_supports import real_vector

_UNCENTRED_RADIUS = 1.0  # of the starts of an un-centred site, whose coordinates count in its prior's own scale
_WIDEST_LOG = 2.0  # a step of this size in a logarithm changes a value sevenfold, which is bold enough
_SKEWED = 0.5  # a spread of the logarithm above which a prior reaches far towards its bound; a half-normal's is 0.76
_LEAST_WIDTH = 2.5  # of the starts of such a prior: a twelvefold range, so that the chains do start apart


class PriorBulk(NamedTuple):
    """Where a prior has most of its mass, in unconstrained coordinates."""

    centre: Numeric
    spread: Numeric
    is_one_sided: bool = False  # whether its support lacks a bound on some side


def prior_bulk(dist: Distribution) -> PriorBulk | None:
    """The bulk of a prior, or None if it reads parameters or has no moments in closed form."""
    if is_traced(jax.tree.leaves(dist)):
        return None
    support = dist.support
    standardised = dist._standardised()
    if isinstance(standardised, Scaled) and not support.event_ndim:
        return PriorBulk(standardised.loc, standardised.scale)
    if support is not real_vector and not isinstance(support, Interval):
        return None
    try:
        spread = jnp.sqrt(dist.variance)  # first, as a mean by quadrature would be traced in vain
        mean = dist.mean
    except ModelError:
        return None
    if support is real_vector:
        return PriorBulk(mean, spread)
    # The delta method: a logarithm's or a logit's slope is the sum of 1 / distance over the bounds.
    bounds = [bound for bound in (support.low, support.high) if bound is not None]
    slope = sum(1 / abs(mean - bound) for bound in bounds) if bounds else 1
    return PriorBulk(support.unconstrain(mean), spread * slope, is_one_sided=len(bounds) < 2)


def greatest_widths(layout: Layout) -> np.ndarray:
    """By coordinate, the greatest width of the posterior to assume while climbing from a start.

    Only logarithms and logits have a limit, since their tails may have no curvature to go by.
    """
    widths = np.full(layout.coordinates.dim, np.inf)
    for name in layout.bounded.intersection(layout.coordinates):
        widths[layout.coordinates[name]] = _WIDEST_LOG
    return widths


def start_box(layout: Layout, uncentred: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest start of each coordinate.

    That is ±1 for an un-centred parameter, a range chosen from the prior's bulk where that is known, and otherwise ±2.
    """
    low = np.full(layout.coordinates.dim, -START_RADIUS)
    high = np.full(layout.coordinates.dim, START_RADIUS)
    for name, part in layout.coordinates.items():
        variables = layout.graph.outputs[name].bulk
        if name in uncentred:
            low[part] = -_UNCENTRED_RADIUS
            high[part] = _UNCENTRED_RADIUS
        elif variables is not None:
            values = [np.asarray(layout.dependence.known(variable), float) for variable in variables]
            shape = layout.coordinates.shapes[name]
            with np.errstate(all="ignore"):
                ends = _within_bulk(*(np.broadcast_to(value, shape).ravel() for value in values))
            is_finite = np.isfinite(ends).all(0)
            low[part], high[part] = np.where(is_finite, ends, [low[part], high[part]])
    return low, high


def _within_bulk(centre: np.ndarray, spread: np.ndarray, is_one_sided: np.ndarray) -> np.ndarray:
    """The least and the greatest start under a prior, whose bulk is `centre ± reach`.

    That is the range of width 4 within the bulk that is nearest to 0, or the whole bulk if it is narrower. A wide
    prior that lacks a bound on some side is taken to be skewed instead: its starts end at `centre + spread`, or at 2 if
    that is less, and begin at −2 or lower.
    """
    reach = spread * np.clip(2 * spread, 1, 2)  # one spread to each side if that is small, and up to two
    radius = np.minimum(reach, START_RADIUS)
    middle = np.clip(0, centre - reach + radius, centre + reach - radius)
    symmetric = [middle - radius, middle + radius]

    # The logarithm of a skewed prior has a long tail below its centre, and a steep wall above.
    top = np.minimum(centre + spread, START_RADIUS)
    skewed = [np.minimum(top - _LEAST_WIDTH, -START_RADIUS), top]
    return np.where((is_one_sided > 0) & (spread > _SKEWED), skewed, symmetric)
