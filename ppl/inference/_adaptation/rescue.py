"""Separate modes in warm-up: restart a chain caught in one too light to matter, and find one that every chain left.

Height times the metric's widths only picks the suspects: it says nothing of a correlated mode, or under a unit metric.
The evidence is from the curvature. A suspect climbs to its mode, and its mass is taken as the largest Laplace estimate
on the way, against a lower bound on that of the best chain.
"""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, Quadratic, least_mass, newton_path

_HOPELESS, _HOPELESS_PER_COORDINATE = 20, 1.5  # in log mass; tails far heavier than a normal's hide this much
_MAX_DIM = 1000  # the curvature takes a gradient for each coordinate, and memory for their square
_MAX_MODES = 8
_VALLEY = 4.0  # how far the log density must dip between two points for them to be in separate modes
_MATTERS = np.log(0.01)
_MAX_CLIMBS = 2


class Move(NamedTuple):
    chain: int
    source: int
    is_negligible: bool  # whether the mode that it left was shown to be


def rescues(evaluate: Evaluate, point: Point, scale: np.ndarray, movable: np.ndarray, dtype: np.dtype) -> list[Move]:
    """Which chains to move. One whose mode may matter is left for R-hat; one with no mode to weigh moves unproved."""
    margin = _HOPELESS + _HOPELESS_PER_COORDINATE * scale.shape[1]
    rough = point.log_density + np.log(scale).sum(1)
    best = int(np.argmax(rough))
    suspects = np.flatnonzero(movable & (rough < rough[best] - margin)).tolist()
    if not suspects or scale.shape[1] > _MAX_DIM:
        return []
    moves: list[Move] = []
    modes: list[tuple[Quadratic, bool]] = []  # many chains share few of them
    best_path = newton_path(evaluate, point.position[best], scale[best], dtype)[0]
    hopeless = least_mass(evaluate, best_path) - margin
    for chain in suspects:
        if known := [is_light for top, is_light in modes if top.holds(point.position[chain])]:
            if all(known):
                moves.append(Move(chain, best, True))
        elif len(modes) < _MAX_MODES:
            path, has_mode = newton_path(evaluate, point.position[chain], scale[chain], dtype)
            is_light = max((each.log_mass for each in path), default=-np.inf) < hopeless
            if not is_light and _lags(path, best_path, hopeless):
                moves.append(Move(chain, best, True))
                continue
            modes += [(path[-1], is_light)] if has_mode else []
            if is_light:
                moves.append(Move(chain, best, has_mode))
    return moves


def _lags(path: list[Quadratic], best_path: list[Quadratic], hopeless: float) -> bool:
    """Whether a climb sets out from a place of no mass, and ends in the best chain's mode.

    Such a chain is only slow to come in, along a ridge. If it came late, it would spoil all that warm-up tunes last.
    """
    return bool(best_path and path[0].log_mass < hopeless and best_path[-1].holds(path[-1].point.position))


def abandoned_mode(
    evaluate: Evaluate, early: np.ndarray, late: np.ndarray, scale: np.ndarray, dtype: np.dtype
) -> tuple[int, float] | None:
    """A row of `early` in a mode that matters and that no row of `late` is in; and that mode's share of the two.

    A chain that falls from a wide mode into a narrow one takes small steps from then on, and does not come back.
    """
    nearest = late[np.argmin([np.sum(((late - x) / scale) ** 2, 1) for x in early], 1)]
    shares = np.array([0, 0.15, 0.3, 0.5, 0.7, 0.85, 0.97, 1])[:, None, None]
    lines = evaluate((early + shares * (nearest - early)).reshape(-1, len(scale))).log_density.reshape(len(shares), -1)
    is_apart = lines[1:-1].min(0) < np.minimum(lines[0], lines[-1]) - _VALLEY
    for row in [row for row in np.argsort(-lines[0]) if is_apart[row]][:_MAX_CLIMBS]:
        path, has_mode = newton_path(evaluate, early[row], scale, dtype)
        if has_mode and not _is_visited(evaluate, path[-1], late):
            own, own_has_mode = newton_path(evaluate, nearest[row], scale, dtype)
            if not own_has_mode or _is_part_of(path[-1], own[-1]):
                continue
            if (ratio := path[-1].log_mass + path[-1].rise - max(each.log_mass for each in own)) > _MATTERS:
                return int(row), float(1 / (1 + np.exp(-ratio)))
    return None


def _is_part_of(mode: Quadratic, visited: Quadratic) -> bool:
    """Whether a mode lies in the bulk of a visited one, and is no spike there. Climbs on a ridge end far apart."""
    is_higher = mode.point.log_density > visited.point.log_density + _VALLEY
    is_spike = is_higher and not mode.holds(visited.point.position)
    return bool(visited.holds(mode.point.position)) and not is_spike


def _is_visited(evaluate: Evaluate, mode: Quadratic, positions: np.ndarray) -> bool:
    """Whether any position is in the bulk of a mode, and not in a much narrower one that lies within it."""
    inside = positions[mode.holds(positions)]
    return bool(len(inside) and (evaluate(inside).log_density < mode.point.log_density + 1).any())
