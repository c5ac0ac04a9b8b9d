"""Separate modes in warm-up: restart a chain caught in one too light to matter, and find one that every chain left.

A point's *height* is its log density. A *climb* is a run of Newton's method uphill, and its *path* has a quadratic for
each step. A mode is *light* if its mass is negligible beside that of the best chain's mode.

Chains are first ranked by a rough mass: the density times the product of the chain's scales. That only picks the
suspects, since it is wrong for a correlated mode and under a unit metric. Each suspect then climbs to its mode. Its
mass is taken as the largest Laplace estimate on the way, and is compared with a lower bound on the best chain's mass.
"""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, Quadratic, least_mass, newton_path

# A mode is negligible if its log mass is below the best mode's by this margin, which grows with the dimension. Tails
# far heavier than a normal's can hide that much from Laplace's estimate.
_HOPELESS = 20
_HOPELESS_PER_COORDINATE = 1.5
_MAX_DIM = 1000  # the curvature takes a gradient for each coordinate, and memory for their square
# Each climb takes many Hessians, so the climbs are limited.
_MAX_MODES = 8  # that `rescues` weighs
_MAX_CLIMBS = 2  # the early positions that `abandoned_mode` climbs from
_VALLEY = 4.0  # how far the log density must dip between separate modes: the density falls fiftyfold
_MATTERS = np.log(0.01)  # the ratio of masses below which a lost mode leaves the usual intervals much as they are
# Where the line between two points is looked at. More lie near its end, whose mode may be much the narrower.
_ALONG_THE_LINE = np.array([0, 0.15, 0.3, 0.5, 0.7, 0.85, 0.97, 1])


class Move(NamedTuple):
    """The restart of a chain as a copy of another."""

    chain: int
    source: int
    is_negligible: bool  # whether the place that it left was shown to have next to no mass


def rescues(evaluate: Evaluate, point: Point, scale: np.ndarray, movable: np.ndarray, dtype: np.dtype) -> list[Move]:
    """A move for each `movable` chain that should restart as a copy of the best chain.

    A suspect is moved if its mode is light, or if it only lags on its way to the best chain's mode. It is moved too if
    its climb meets little mass and ends at no mode, but that move is not marked as negligible. A chain whose mode may
    matter stays, for R-hat to show.
    """
    dim = scale.shape[1]
    margin = _HOPELESS + _HOPELESS_PER_COORDINATE * dim
    rough_mass = point.log_density + np.log(scale).sum(1)
    best = int(np.argmax(rough_mass))
    suspects = np.flatnonzero(movable & (rough_mass < rough_mass[best] - margin)).tolist()
    if not suspects or dim > _MAX_DIM:
        return []
    best_path, _ = newton_path(evaluate, point.position[best], scale[best], dtype)
    hopeless = least_mass(evaluate, best_path) - margin  # the log mass below which a mode is negligible
    moves = []
    weighed: list[tuple[Quadratic, bool]] = []  # each mode and whether it is light; many chains share few of them
    for chain in suspects:
        position = point.position[chain]
        verdicts = [is_light for mode, is_light in weighed if mode.holds(position)]
        if verdicts:
            if all(verdicts):
                moves.append(Move(chain, best, is_negligible=True))
        elif len(weighed) < _MAX_MODES:
            path, has_mode = newton_path(evaluate, position, scale[chain], dtype)
            is_light = max((each.log_mass for each in path), default=-np.inf) < hopeless
            if is_light:
                moves.append(Move(chain, best, is_negligible=has_mode))
            elif _lags(path, best_path, hopeless):
                moves.append(Move(chain, best, is_negligible=True))
                continue
            if has_mode:
                weighed.append((path[-1], is_light))
    return moves


def _lags(path: list[Quadratic], best_path: list[Quadratic], hopeless: float) -> bool:
    """Whether a climb sets out from a place of no mass, and ends in the best chain's mode.

    Such a chain is only slow to come in, along a ridge. If it came late, it would spoil all that warm-up tunes last.
    """
    if not (path and best_path):  # a climb is empty where the curvature is not finite
        return False
    return bool(path[0].log_mass < hopeless and best_path[-1].holds(path[-1].point.position))


def abandoned_mode(
    evaluate: Evaluate, early: np.ndarray, late: np.ndarray, scale: np.ndarray, dtype: np.dtype
) -> tuple[int, float] | None:
    """Find a position of `early` whose mode has a mass that matters, and holds no position of `late`.

    It returns that position's row, and the mode's share of the mass of two modes: itself, and that of the nearest late
    position. It returns None if there is no such mode.

    A chain that falls from a wide mode into a narrow one takes small steps from then on, and does not come back.
    """
    distances = [np.sum(((late - position) / scale) ** 2, 1) for position in early]
    nearest = late[np.argmin(distances, 1)]
    for row in _across_a_valley(evaluate, early, nearest)[:_MAX_CLIMBS]:
        path, has_mode = newton_path(evaluate, early[row], scale, dtype)
        if not has_mode or _is_visited(evaluate, path[-1], late):
            continue
        mode = path[-1]
        late_path, has_mode = newton_path(evaluate, nearest[row], scale, dtype)
        if not has_mode or _is_part_of(mode, late_path[-1]):
            continue
        log_ratio = mode.log_mass + mode.rise - max(each.log_mass for each in late_path)
        if log_ratio > _MATTERS:
            return int(row), float(1 / (1 + np.exp(-log_ratio)))
    return None


def _across_a_valley(evaluate: Evaluate, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The rows whose straight line from start to end dips well below both, with the highest start first."""
    heights = evaluate(starts + _ALONG_THE_LINE[:, None, None] * (ends - starts)).log_density
    dips = heights[1:-1].min(0) < np.minimum(heights[0], heights[-1]) - _VALLEY
    rows = np.argsort(-heights[0])
    return rows[dips[rows]]


def _is_part_of(mode: Quadratic, visited: Quadratic) -> bool:
    """Whether `mode` lies in the bulk of `visited`, and is not a much higher, narrow spike within it.

    Two climbs on one ridge can end far apart, though they have found the same mode.
    """
    is_higher = mode.point.log_density > visited.point.log_density + _VALLEY
    is_spike = is_higher and not mode.holds(visited.point.position)
    return bool(visited.holds(mode.point.position)) and not is_spike


def _is_visited(evaluate: Evaluate, mode: Quadratic, positions: np.ndarray) -> bool:
    """Whether any position is in the bulk of a mode, and not in a much narrower one that lies within it."""
    inside = positions[mode.holds(positions)]
    # A position that is well above the mode's top belongs to another.
    return bool(len(inside) and (evaluate(inside).log_density < mode.point.log_density + 1).any())
