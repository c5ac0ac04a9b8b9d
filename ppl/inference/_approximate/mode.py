"""Find the mode, and find out if there is none.

A *climb* is a run of the optimisers uphill, and its *top* is where it ends. A top is tested by a *nudge*: a small
random move, followed by another climb. At a true mode that climb comes back. On a flat ridge it stays away, and from a
saddle it rises higher.

A *width* is a coordinate's local scale, about a conditional standard deviation. A *kink* is a top at which the gradient
jumps, as that of a Laplace prior does at 0.
"""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, newton_path
from ppl.inference._lbfgs import SUFFICIENT_GAIN, initial_scale, local_scale, path_from

# Budgets that bound the time spent on a density with no mode. A climb to a mode ends sooner, by its tolerance.
_ITERATIONS = 700
_RESTARTS = 8
_NUDGES = 3
_MAX_NEWTON = 300  # dimensions; up to here Newton's method finishes what L-BFGS does slowly
_MAX_DENSE = 1000  # dimensions; up to here a full inverse Hessian, of 8 MB, is cheap to update
_SLOPED = 1e-4  # a gradient in units of the widths, far above what is left at a smooth top
_ON_A_KINK = 4  # times the usual tolerance on where a climb ends, which is still less than the smallest nudge
_ACROSS_A_KINK = 0.1  # in widths: as long as the least nudge
_CAME_BACK = 1e-6  # in widths; a climb that ends so near has come back, as a nudge seldom moves less along a ridge


class Mode(NamedTuple):
    """The top of the best climb. It is a true mode if no coordinate is loose."""

    point: Point
    scale: np.ndarray  # the width of each coordinate there
    loose: np.ndarray  # flags for the coordinates that have no mode
    is_rising: bool  # whether along them the density goes on rising, and is not just flat


def find_mode(evaluate: Evaluate, starts: Point, dtype: np.dtype, generator: np.random.Generator) -> Mode:
    """The highest top that these rows of starts lead to, tested by nudging it and climbing again.

    If a nudge leads to a higher top, that top is tested in turn. A coordinate is loose if the density still slopes
    along it, or if it ends somewhere else at the same height. If every nudge leads higher, the density is taken to go
    on rising.
    """
    climbs = [_climb(evaluate, start, dtype) for start in starts.each()]
    top, below = max(climbs, key=lambda climb: climb[0].log_density)
    limits = np.finfo(dtype)
    overflowing = float(limits.max) ** 0.4  # a climb that got this far was stopped by its squares overflowing
    for _ in range(_NUDGES):
        scale = _widths(evaluate, top, dtype)
        # Far out on a slope that levels off the curvature vanishes, so it is also measured on the way there.
        unit = np.minimum(scale, 10 * _widths(evaluate, below, dtype))
        nudge = unit * generator.choice([-1, 1], len(unit)) * generator.uniform(0.1, 0.5, len(unit))
        again = _climb_after_nudge(evaluate, top, nudge, dtype)
        # `noise` is the rounding of a log density that sums many terms. A top is quadratic, so its place is known to
        # the square root of that, in units. A further fiftieth of a unit is too small to matter.
        noise = 1e3 * float(limits.eps) * (1 + abs(top.log_density)) + 1e-7
        precision = 0.02 + noise**0.5

        slopes_turn = again is not top and _slopes_turn(evaluate, top, precision * unit)
        drift = again.position - top.position
        distance = np.abs(drift / unit).max()
        if _CAME_BACK < distance <= precision and not slopes_turn and again.log_density <= top.log_density + noise:
            # The nudge may have been almost at right angles to a ridge. The drift then points along it, so go that way.
            again = _climb_after_nudge(evaluate, top, 0.5 * drift / distance, dtype)
        has_moved = np.abs(again.position - top.position) > precision * unit * (_ON_A_KINK if slopes_turn else 1)
        is_kink = slopes_turn and not has_moved.any()
        is_sloped = _rises_alone(evaluate, top, precision)
        if not is_kink:  # only at a kink may a mode have a gradient
            is_sloped |= (np.abs(top.gradient * unit) > precision) | (np.abs(top.position) > overflowing)

        is_same_kink = is_kink and again.log_density < top.log_density + precision
        if again.log_density <= top.log_density + noise or is_same_kink:
            is_level = again.log_density > top.log_density - noise  # or else that is another, lower mode
            return Mode(top, scale, is_sloped | (has_moved & is_level), bool(is_sloped.any()))
        top = again
    return Mode(top, scale, is_sloped | has_moved, is_rising=True)


def _climb(evaluate: Evaluate, point: Point, dtype: np.dtype) -> tuple[Point, Point]:
    """The top of a climb, and the last point on the way that was clearly lower.

    L-BFGS is restarted with fresh widths until a run gains nothing. If there are few enough dimensions, Newton's method
    then finishes the climb, and full BFGS follows if a slope remains, as it does at a kink.
    """
    dim = len(point.position)
    rounding = 10 * float(np.finfo(dtype).eps)
    scale = initial_scale(point.gradient)
    below = point
    for _ in range(_RESTARTS):
        start = point
        scale = local_scale(evaluate, start, dtype, scale)
        for higher in path_from(evaluate, start, scale, _ITERATIONS, rounding):
            if point.log_density < higher.log_density - 0.01:  # a seventh of a width from a normal's top
                below = point
            point = higher
        if point.log_density - start.log_density <= 10 * rounding * (1 + abs(point.log_density)):
            break
    if dim <= _MAX_NEWTON:
        path, _ = newton_path(evaluate, point.position, scale, dtype, tolerance=rounding)
        if path:
            point = path[-1].point
    if dim <= _MAX_DENSE:
        widths = _widths(evaluate, point, dtype, scale)
        if abs(point.gradient * widths).max() > _SLOPED:
            point = _along_kinks(evaluate, point, widths, rounding)
    return point, below


def _climb_after_nudge(evaluate: Evaluate, top: Point, nudge: np.ndarray, dtype: np.dtype) -> Point:
    """The top of a climb from `top` plus the nudge.

    If the density is not finite there, the opposite nudge and then shorter ones are tried. If all fail, it returns
    `top` itself.
    """
    for share in 1, -1, 0.1, -0.1:
        start = evaluate(top.position + share * nudge)
        if start.is_finite:
            return _climb(evaluate, start, dtype)[0]
    return top


def _widths(evaluate: Evaluate, point: Point, dtype: np.dtype, guess: np.ndarray | None = None) -> np.ndarray:
    """Each coordinate's width: the larger of the estimates from short and from long finite differences.

    At a kink, short differences alone would give a width as small as their own length.
    """
    scale = local_scale(evaluate, point, dtype, guess)
    across = local_scale(evaluate, point, dtype, scale, spacing=_ACROSS_A_KINK)
    return np.maximum(scale, across)


def _along_kinks(evaluate: Evaluate, point: Point, scale: np.ndarray, rounding: float) -> Point:
    """The top by full BFGS, which learns the ridges of a Laplace prior (Lewis and Overton 2013)."""
    inverse = np.diag(scale**2)  # of the Hessian
    log_densities = [point.log_density]
    patience = 2 * len(scale) + 10  # it may take a step or two to learn each kink, and gain nothing meanwhile
    for _ in range(_ITERATIONS + 100 * len(scale)):
        new = _weak_wolfe(evaluate, point, inverse @ point.gradient)
        if new is None:
            break
        s = new.position - point.position
        y = point.gradient - new.gradient
        curvature = s @ y
        mapped = inverse @ y
        # The BFGS update of the inverse (Nocedal and Wright 2006, section 6.1).
        inverse += np.outer(s, (1 + y @ mapped / curvature) * s - mapped) / curvature - np.outer(mapped, s) / curvature
        point = new
        log_densities.append(point.log_density)
        least_gain = 1e3 * rounding * (1 + abs(point.log_density))  # loose, since it converges only linearly
        if len(log_densities) > patience and point.log_density - log_densities[-patience] < least_gain:
            break
    return point


def _weak_wolfe(evaluate: Evaluate, point: Point, direction: np.ndarray) -> Point | None:
    """A point along a direction that is higher and has less slope, by doubling and bisection; or None."""
    slope = point.gradient @ direction
    if not 0 < slope < np.inf:
        return None
    too_short = 0.0
    too_long = np.inf
    length = 1.0
    for _ in range(50):  # as many halvings as float64 has digits for
        new = evaluate(point.position + length * direction)
        if not new.is_finite or new.log_density < point.log_density + SUFFICIENT_GAIN * length * slope:
            too_long = length
        elif new.gradient @ direction > 0.9 * slope:  # the usual share for a quasi-Newton method
            too_short = length
        else:
            return new
        length = (too_short + too_long) / 2 if too_long < np.inf else 2 * too_short
    return None


def _slopes_turn(evaluate: Evaluate, top: Point, steps: np.ndarray) -> bool:
    """Whether the top looks like a kink: some coordinates have a slope, and each reverses within its step uphill."""
    sloped = np.flatnonzero(abs(top.gradient * steps) > _SLOPED)[:_MAX_DENSE]
    if not len(sloped):
        return False
    is_moved = sloped[:, None] == np.arange(len(steps))  # a row for each sloped coordinate
    moves = np.where(is_moved, steps * np.sign(top.gradient), 0)
    slopes = np.sum(evaluate(top.position + moves).gradient * moves, 1)
    return bool((slopes < 0).all())


def _rises_alone(evaluate: Evaluate, top: Point, gain: float) -> np.ndarray:
    """A flag for each coordinate, set only for the steepest, and only if moving it alone gains more than `gain`.

    Deep in a funnel, rounding stops every other move, so a climb can end there while the density still rises.
    """
    is_steepest = np.arange(len(top.gradient)) == np.abs(top.gradient).argmax()
    moves = np.geomspace(1, 1e-3, 4)[:, None] * np.sign(top.gradient) * is_steepest
    return is_steepest & (evaluate(top.position + moves).log_density > top.log_density + gain).any()
