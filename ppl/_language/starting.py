"""Where chains start: within ±2 in unconstrained coordinates, as far as each prior allows."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._language.layout import Layout
from ppl._target import START_RADIUS
from ppl._utils.arrays import is_traced
from ppl._utils.errors import ModelError
from ppl.distributions import Distribution
from ppl.distributions._base import Scaled
from ppl.distributions._supports import Interval
from ppl.distributions._vector_supports import real_vector

_UNCENTRED = 1.0  # the radius of their starts, in the prior's own scale
_WIDEST_LOG = 2.0
_SKEWED = 0.5  # a spread of the logarithm above which a prior reaches far towards its bound


def prior_bulk(dist: Distribution) -> tuple[Any, Any, Any] | None:
    """A prior's centre and spread in unconstrained coordinates, and if it is one-sided. None if it reads parameters."""
    if is_traced(jax.tree.leaves(dist)):
        return None
    support, standard = dist.support, dist._standardised()
    if isinstance(standard, Scaled) and not support.event_ndim:
        return standard.loc, standard.scale, False
    with contextlib.suppress(ModelError):  # it has no moments in closed form
        if support is real_vector:
            spread = jnp.sqrt(dist.variance)  # first, as a mean by quadrature would be traced in vain
            return dist.mean, spread, False
        if isinstance(support, Interval):
            spread = jnp.sqrt(dist.variance)
            mean = dist.mean
            room = (abs(mean - bound) for bound in (support.low, support.high) if bound is not None)
            slope = sum(1 / each for each in room) if support.low is not None or support.high is not None else 1
            return support.unconstrain(mean), spread * slope, support.low is None or support.high is None
    return None


def greatest_widths(layout: Layout) -> np.ndarray:
    """By coordinate, the width to assume where there is no curvature to go by, as in the tail of a logarithm."""
    widths = np.full(layout.coordinates.dim, np.inf)
    for name in layout.bounded.intersection(layout.coordinates):
        widths[layout.coordinates[name]] = _WIDEST_LOG
    return widths


def start_box(layout: Layout, uncentred: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest start of each coordinate.

    That is the range of width 4 nearest to 0 within the prior's bulk, or a narrower one for a prior that is narrower.
    A site that is un-centred has its prior in its coordinates already.
    """
    low, high = np.full((2, layout.coordinates.dim), START_RADIUS) * [[-1], [1]]
    for name, part in layout.coordinates.items():
        if name in uncentred:
            low[part], high[part] = -_UNCENTRED, _UNCENTRED
        elif (variables := layout.graph.outputs[name].bulk) is not None:
            known, shape = layout.dependence.known, layout.coordinates.shapes[name]
            centre, spread, is_one_sided = (
                np.broadcast_to(np.asarray(known(variable), float), shape).ravel() for variable in variables
            )
            with np.errstate(all="ignore"):
                reach = spread * np.clip(2 * spread, 1, 2)
                radius = np.minimum(reach, START_RADIUS)
                middle = np.clip(0, centre - reach + radius, centre + reach - radius)
                top = np.minimum(centre + spread, START_RADIUS)
                is_skewed = (is_one_sided > 0) & (spread > _SKEWED)
                ends = np.where(
                    is_skewed, [np.minimum(top - 2.5, -START_RADIUS), top], [middle - radius, middle + radius]
                )
            low[part], high[part] = np.where(np.isfinite(ends).all(0), ends, [low[part], high[part]])
    return low, high
