"""Take each start a short way uphill, into the bulk of the posterior.

The chains climb side by side, since a call of the compiled gradient costs far more than a small model's arithmetic.
SciPy's L-BFGS takes one problem at a time, and so made this a third of a small fit.
"""

from collections import deque
from functools import partial

import numpy as np

from ppl._target import Point
from ppl.inference._compiled import CompiledTarget
from ppl.inference._curvature import Evaluate
from ppl.inference._kernels.hamiltonian import is_wild
from ppl.inference._lbfgs import local_scale

_ITERATIONS, _ROUNDS, _PATIENCE, _MEMORY = 50, 5, 6, 10
_TOGETHER = 2**16  # coordinates


def _of(point: Point, which: np.ndarray | tuple[np.ndarray, ...]) -> Point:
    return Point(*(part[which] for part in point))


def _stacked(points: list[Point]) -> Point:
    return Point(*map(np.stack, zip(*points, strict=True)))


def _replaced(point: Point, which: np.ndarray, new: Point) -> Point:
    point = Point(*map(np.copy, point))
    for part, value in zip(point, new, strict=True):
        part[which] = value
    return point


def into_the_bulk(
    compiled: CompiledTarget, starts: Point, scale: np.ndarray, which: np.ndarray
) -> tuple[Point, np.ndarray]:
    """The starts and their scales, with those that are flagged moved to a point on their climb."""
    flagged, size, scale = np.flatnonzero(which), max(1, _TOGETHER // compiled.dim), scale.copy()
    for group in (flagged[first : first + size] for first in range(0, len(flagged), size)):
        with np.errstate(all="ignore"):
            found, scale[group] = _typical(compiled, _of(starts, group))
        starts = _replaced(starts, group, found)
    return starts, scale


def _typical(compiled: CompiledTarget, starts: Point) -> tuple[Point, np.ndarray]:
    """The top of a climb is no typical point, and in a funnel it is deep in the neck.

    So points are judged by their height times their widths, and the first that is near the best by that is taken.
    """
    evaluate, dtype = partial(compiled.evaluate, tuning=compiled.target.tuning), compiled.placement.dtype
    slack, each = 5 + compiled.dim / 2, np.arange(len(starts.position))
    points, scales, is_climbing = [starts], [local_scale(evaluate, starts, dtype)], np.ones(len(each), bool)
    masses = [starts.log_density + np.log(scales[0]).sum(1)]
    for _ in range(_ROUNDS):
        path = _stacked(_climb(evaluate, points[-1], scales[-1], is_climbing, compiled.target.has_open_loops))
        near = (path.log_density >= path.log_density[-1] - slack).argmax(0)
        pair = _of(path, (np.stack([near, np.full_like(near, -1)]), each))
        widths = local_scale(evaluate, pair, dtype, np.stack([scales[-1]] * 2))
        points += [_of(pair, np.array(0)), _of(pair, np.array(1))]
        scales += list(widths)
        masses += list(np.where(is_climbing, pair.log_density + np.log(widths).sum(2), -np.inf))
        if not (is_climbing := is_climbing & (masses[-1] >= masses[-3] + slack)).any():
            break
    chosen = (np.array(masses) >= np.max(masses, 0) - 2 * slack).argmax(0), each
    return _of(_stacked(points), chosen), np.stack(scales)[chosen]


def _climb(evaluate: Evaluate, point: Point, scale: np.ndarray, is_climbing: np.ndarray, leash: bool) -> list[Point]:
    """L-BFGS with backtracking, until each chain has slowed. With `leash`, no wild move is evaluated."""
    pairs: deque[tuple[np.ndarray, ...]] = deque(maxlen=_MEMORY)  # moves, changes of slope, and 1 / their products
    path, slope = [point], scale * point.gradient
    unit = 1 / np.maximum(np.linalg.norm(slope, axis=1, keepdims=True), 1)  # the inverse Hessian before any pair
    share, heights = np.ones_like(unit), np.full((len(unit), _PATIENCE), -np.inf)  # at each one's latest steps
    while len(path) <= _ITERATIONS and is_climbing.any():
        move = share * _direction(slope, pairs, unit)
        x, expected = point.position + scale * move, np.sum(move * slope, 1)
        tried = is_climbing & np.isfinite(expected) & ~(leash & is_wild(point.position, x))
        new = _replaced(point, tried, evaluate(x[tried])) if tried.any() else point
        gain = new.log_density - point.log_density
        rose = (gain > 1e-4 * expected) & (gain < np.inf) & np.isfinite(new.gradient).all(1)
        point = _replaced(point, rose, _of(new, rose))
        change, slope = slope - scale * point.gradient, scale * point.gradient
        curvature = np.sum(move * change, 1, keepdims=True)
        is_curved = curvature > 1e-6 * expected[:, None]
        if is_curved.any():
            pairs.append((np.where(is_curved, move, 0), change, np.where(is_curved, 1 / curvature, 0)))
        unit = np.where(is_curved, curvature / np.sum(change**2, 1, keepdims=True), unit)
        back = np.fmin(np.fmax(expected / (expected - gain) / 2, 0.1), 0.3)  # to the top of a parabola
        share = np.where(is_curved, 1, share * np.where(rose, 4, back)[:, None])
        is_climbing = is_climbing & (expected > 1e-6) & ~(rose & (point.log_density - heights[:, 0] < 1))
        heights[rose] = np.column_stack([heights[:, 1:], point.log_density])[rose]
        path.append(point)
    return path


def _direction(slope: np.ndarray, pairs: deque[tuple[np.ndarray, ...]], unit: np.ndarray) -> np.ndarray:
    """The two-loop recursion (Nocedal 1980), for a row of slopes for each chain."""
    weights = []
    for move, change, inverse in reversed(pairs):
        weights.append(inverse * np.vecdot(move, slope)[:, None])
        slope = slope - weights[-1] * change
    slope = unit * slope
    for move, change, inverse in pairs:
        slope = slope + (weights.pop() - inverse * np.vecdot(change, slope)[:, None]) * move
    return slope
