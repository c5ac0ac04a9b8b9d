"""Find the mode, and find out if there is none.

A true mode is where the climb comes back to after a nudge. On a ridge it stays nudged; from a saddle it rises.
"""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, newton_path
from ppl.inference._lbfgs import is_finite, local_scale, path_from, rows_of

_ITERATIONS, _RESTARTS, _NUDGES = 700, 8, 3
_MAX_NEWTON = 300  # dimensions; up to here Newton's method finishes what L-BFGS does slowly
_MAX_DENSE = 1000
_SLOPED = 1e-4  # a gradient in units of the widths, far above what is left at a smooth top
_ON_A_KINK = 4  # how much less exactly a climb ends there, which still leaves it short of the least nudge
_ACROSS_A_KINK = 0.1  # in widths


class Mode(NamedTuple):
    point: Point
    scale: np.ndarray
    loose: np.ndarray  # flags for the coordinates that have no mode
    is_rising: bool = False  # whether along them the density goes on rising, and is not just flat


def _converge(evaluate: Evaluate, point: Point, dtype: np.dtype) -> tuple[Point, Point]:
    """The top of a climb, and the last point on the way that was clearly lower."""
    scale, rounding, below = None, 10 * float(np.finfo(dtype).eps), point
    for _ in range(_RESTARTS):
        scale, before = local_scale(evaluate, point, dtype, scale), point
        for higher in path_from(evaluate, before, scale, _ITERATIONS, rounding):
            below = point if point.log_density < higher.log_density - 0.01 else below
            point = higher
        if point.log_density - before.log_density <= 10 * rounding * (1 + abs(point.log_density)):
            break
    if len(point.position) <= _MAX_NEWTON and scale is not None:
        path = newton_path(evaluate, point.position, scale, dtype, tolerance=rounding)[0]
        point = path[-1].point if path else point
    if len(point.position) <= _MAX_DENSE:
        widths = _widths(evaluate, point, dtype, scale)
        if abs(point.gradient * widths).max() > _SLOPED:
            point = _along_kinks(evaluate, point, widths, rounding)
    return point, below


def _widths(evaluate: Evaluate, point: Point, dtype: np.dtype, guess: np.ndarray | None = None) -> np.ndarray:
    """The local scale. At a kink that is only as wide as its differences are long, so long ones are taken too."""
    scale = local_scale(evaluate, point, dtype, guess)
    across = local_scale(evaluate, point, dtype, scale, spacing=_ACROSS_A_KINK)
    return np.maximum(scale, across)


def _along_kinks(evaluate: Evaluate, point: Point, scale: np.ndarray, rounding: float) -> Point:
    """Full BFGS with a weak Wolfe search, which learns the ridges of a Laplace prior (Lewis and Overton 2013)."""
    inverse, log_densities = np.diag(scale**2), [point.log_density]
    for _ in range(_ITERATIONS + 100 * len(scale)):
        direction = inverse @ point.gradient
        if (new := _weak_wolfe(evaluate, point, direction)) is None:
            break
        move, change, point = new.position - point.position, point.gradient - new.gradient, new
        product, mapped = move @ change, inverse @ change
        inverse += (
            np.outer(move, (1 + change @ mapped / product) * move - mapped) / product - np.outer(mapped, move) / product
        )
        log_densities.append(point.log_density)
        if len(log_densities) > 2 * len(scale) + 10 and log_densities[-1] - log_densities[
            -2 * len(scale) - 10
        ] < 1e3 * rounding * (1 + abs(log_densities[-1])):
            break
    return point


def _weak_wolfe(evaluate: Evaluate, point: Point, direction: np.ndarray) -> Point | None:
    """A point that is higher, and where the slope is less; by doubling and bisection."""
    slope, low, high, length = point.gradient @ direction, 0.0, np.inf, 1.0
    if not 0 < slope < np.inf:
        return None
    for _ in range(50):
        new = evaluate(point.position + length * direction)
        if not is_finite(new) or new.log_density < point.log_density + 1e-4 * length * slope:
            high = length
        elif new.gradient @ direction > 0.9 * slope:
            low = length
        else:
            return new
        length = (low + high) / 2 if high < np.inf else 2 * low
    return None


def _is_peak(evaluate: Evaluate, top: Point, steps: np.ndarray) -> bool:
    """Whether each slope turns within a small step, as at a kink."""
    sloped = np.flatnonzero(abs(top.gradient * steps) > 1e-4)[:_MAX_DENSE]
    moves = np.zeros((len(sloped), len(steps)))
    moves[np.arange(len(sloped)), sloped] = (steps * np.sign(top.gradient))[sloped]
    return bool(len(sloped) and ((evaluate(top.position + moves).gradient * moves).sum(1) < 0).all())


def _rises_alone(evaluate: Evaluate, top: Point, gain: float) -> np.ndarray:
    """Flags the steepest coordinate if a move of it alone gains. Deep in a funnel, rounding stops every other move."""
    is_steepest = np.arange(len(top.gradient)) == np.abs(top.gradient).argmax()
    moves = np.geomspace(1, 1e-3, 4)[:, None] * np.sign(top.gradient) * is_steepest
    return is_steepest & (evaluate(top.position + moves).log_density > top.log_density + gain).any()


def find_mode(evaluate: Evaluate, starts: Point, dtype: np.dtype, generator: np.random.Generator) -> Mode:
    """The highest that is reached from these rows of starts."""
    each = (rows_of(starts, row) for row in range(len(starts.position)))
    top, below = max((_converge(evaluate, start, dtype) for start in each), key=lambda pair: pair[0].log_density)
    overflowing = float(np.finfo(dtype).max) ** 0.4  # a climb that got this far was stopped by the numbers alone
    for _ in range(_NUDGES):
        # Far out on a slope that levels off the curvature vanishes, so it is also measured on the way there.
        scale = _widths(evaluate, top, dtype)
        unit = np.minimum(scale, 10 * _widths(evaluate, below, dtype))
        noise = 1e3 * float(np.finfo(dtype).eps) * (1 + abs(top.log_density)) + 1e-7
        nudge = unit * generator.choice([-1, 1], len(unit)) * generator.uniform(0.1, 0.5, len(unit))
        tries = (evaluate(top.position + share * nudge) for share in (1, -1, 0.1, -0.1))
        other = next((_converge(evaluate, point, dtype)[0] for point in tries if is_finite(point)), top)
        precision = 0.02 + noise**0.5
        is_sloped = (np.abs(top.gradient * unit) > precision) | (np.abs(top.position) > overflowing)
        is_peak = other is not top and _is_peak(evaluate, top, precision * unit)
        has_moved = np.abs(other.position - top.position) > precision * unit * (_ON_A_KINK if is_peak else 1)
        is_kink = is_peak and not has_moved.any()
        is_sloped = (is_sloped & (not is_kink)) | _rises_alone(evaluate, top, precision)
        is_same_kink = is_kink and other.log_density < top.log_density + precision  # whose climbs end less exactly
        if other.log_density <= top.log_density + noise or is_same_kink:
            is_level = other.log_density > top.log_density - noise  # or else that is another, lower mode
            return Mode(top, scale, is_sloped | (has_moved & is_level), bool(is_sloped.any()))
        top = other
    return Mode(top, scale, is_sloped | has_moved, is_rising=True)
