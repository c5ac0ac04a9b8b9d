"""L-BFGS for several points at once, in memory that is linear in the dimension.

The points rise side by side, since a call of the compiled gradient costs far more than a small model's arithmetic.
SciPy's L-BFGS takes one problem at a time, and would make finding the starts a third of a small fit.
"""

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, spacing_of
from ppl.inference._kernels.hamiltonian import leaves_trust_region

_PROBES, _ROUNDS = 6, 3
_MEMORY, _PATIENCE = 10, 6
Pairs = deque[tuple[np.ndarray, np.ndarray, np.ndarray]]  # moves, changes of gradient, and 1 / their products


def rows_of(point: Point, which: int | np.ndarray | tuple[np.ndarray, ...] | None) -> Point:
    return Point(*(np.asarray(part)[which] for part in point))


def with_rows(point: Point, which: np.ndarray, new: Point) -> Point:
    point = Point(*map(np.copy, point))
    for part, value in zip(point, new, strict=True):
        part[which] = value
    return point


def is_finite(point: Point) -> bool:
    return bool(np.isfinite(point.log_density) and np.isfinite(point.gradient).all())


def local_scale(
    evaluate: Evaluate,
    point: Point,
    dtype: np.dtype,
    scale: np.ndarray | None = None,
    greatest: np.ndarray | float = np.inf,
    spacing: float | None = None,
) -> np.ndarray:
    """Units in which each row of the Hessian has length about 1 (Ruiz 2001), from differences of the gradient.

    The point may have leading axes. No unit is above `greatest`, which is also that of a row of zeros if it is finite.
    """
    generator = np.random.default_rng(0)
    spacing = spacing or spacing_of(dtype)
    scale = np.clip(np.abs(point.gradient), 1, 1e30) ** -0.5 if scale is None else scale
    scale = np.maximum(scale, spacing_of(dtype) ** 1.5 * np.abs(point.position))  # or rounding would hide the moves
    for _ in range(_ROUNDS):
        moves = spacing * scale * generator.normal(size=(_PROBES, *[1] * (scale.ndim - 1), scale.shape[-1]))
        changes = (evaluate(point.position + moves).gradient - point.gradient) * scale / spacing
        length = np.sqrt(np.mean(changes**2, 0))
        scale = scale * np.where(np.isfinite(length) & (length > 0), np.clip(length**-0.5, 1e-4, 1e2), 1)
        scale = np.where((length == 0) & (greatest < np.inf), greatest, np.minimum(scale, greatest))
    return scale


def iterates(
    evaluate: Evaluate,
    point: Point,
    scale: np.ndarray,
    least_gain: float,
    is_active: np.ndarray,
    has_trust_region: bool = False,
) -> Iterator[Point]:
    """The rows after each try of a backtracking search, until each has gained under `least_gain` in a few steps."""
    pairs: Pairs = deque(maxlen=_MEMORY)
    gradient = scale * point.gradient
    unit = 1 / np.maximum(np.linalg.norm(gradient, axis=1, keepdims=True), 1)  # the inverse Hessian before any pair
    length, recent = np.ones_like(unit), np.full((len(unit), _PATIENCE), -np.inf)  # each row's latest log densities
    while is_active.any():
        move = length * _direction(gradient, pairs, unit)
        x, expected = point.position + scale * move, np.sum(move * gradient, 1)
        tried = is_active & np.isfinite(expected) & ~(has_trust_region & leaves_trust_region(point.position, x))
        new = with_rows(point, tried, evaluate(x[tried])) if tried.any() else point
        gain = new.log_density - point.log_density
        rose = (gain > 1e-4 * expected) & (gain < np.inf) & np.isfinite(new.gradient).all(1)
        point = with_rows(point, rose, rows_of(new, rose))
        change, gradient = gradient - scale * point.gradient, scale * point.gradient
        curvature = np.sum(move * change, 1, keepdims=True)
        is_curved = curvature > 1e-6 * expected[:, None]
        if is_curved.any():
            pairs.append((np.where(is_curved, move, 0), change, np.where(is_curved, 1 / curvature, 0)))
        unit = np.where(is_curved, curvature / np.sum(change**2, 1, keepdims=True), unit)
        back = np.fmin(np.fmax(expected / (expected - gain) / 2, 0.1), 0.3)  # to the top of a parabola
        length = np.where(is_curved, 1, length * np.where(rose, 4, back)[:, None])
        has_slowed = rose & (point.log_density - recent[:, 0] < least_gain)
        is_active = is_active & (expected > 1e-6 * least_gain) & ~has_slowed
        recent[rose] = np.column_stack([recent[:, 1:], point.log_density])[rose]
        yield point


def path_from(evaluate: Evaluate, start: Point, scale: np.ndarray, tries: int, tolerance: float) -> Iterator[Point]:
    """One point and each higher one after it, until they gain less than `tolerance` of the log density."""
    least_gain = tolerance * (1 + min(abs(start.log_density), 1e3))
    yield start
    for rows in itertools.islice(iterates(evaluate, rows_of(start, None), scale, least_gain, np.ones(1, bool)), tries):
        if rows.log_density[0] > start.log_density:
            yield (start := rows_of(rows, 0))


def _direction(gradient: np.ndarray, pairs: Pairs, unit: np.ndarray) -> np.ndarray:
    """The two-loop recursion (Nocedal 1980), for each row of gradients."""
    weights = []
    for move, change, inverse in reversed(pairs):
        weights.append(inverse * np.vecdot(move, gradient)[:, None])
        gradient = gradient - weights[-1] * change
    direction = unit * gradient
    for move, change, inverse in pairs:
        direction = direction + (weights.pop() - inverse * np.vecdot(change, direction)[:, None]) * move
    return direction
