"""L-BFGS for several points at once, in memory that is linear in the dimension.

The points rise side by side, since a call of the compiled gradient costs far more than a small model's arithmetic.
SciPy's L-BFGS takes one problem at a time, and would make finding the starts a third of a small fit.
A *row* of a `Point` is one of those points. A *scale* gives each coordinate a unit of about its width.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, spacing_of
from ppl.inference._kernels.hamiltonian import leaves_trust_region

# A probe is a random vector that the Hessian is multiplied by. Six give the length of each of its rows to about 30%,
# which is near enough for a unit. Each round takes the square root of the error that is left.
_PROBES = 6
_ROUNDS = 3
_MEMORY = 10  # the curvature pairs that are kept, as in SciPy
_PATIENCE = 6  # the steps that progress is judged over, since one short step may be followed by long ones
SUFFICIENT_GAIN = 1e-4  # Armijo's share of the gain that the slope foretells (Nocedal and Wright 2006, section 3.1)

# Curvature pairs, oldest first, with a row for each point: a move s, the fall y of the gradient, and 1 / sᵀy.
Pairs = deque[tuple[np.ndarray, np.ndarray, np.ndarray]]


def initial_scale(gradient: np.ndarray) -> np.ndarray:
    """A guess at each coordinate's width from one gradient, 1 / √|g|. A small one says little, so it is at most 1."""
    return np.clip(np.abs(gradient), 1, 1e30) ** -0.5


def local_scale(
    evaluate: Evaluate,
    point: Point,
    dtype: np.dtype,
    scale: np.ndarray | None = None,
    greatest: np.ndarray | float = np.inf,
    spacing: float | None = None,
) -> np.ndarray:
    """Units in which each row of the Hessian has length about 1 (Ruiz 2001), from differences of the gradient.

    The point may have leading axes, and `scale` is a first guess. The differences are `spacing` units long. No unit is
    above `greatest`. Where that is finite, it is also the unit of a coordinate in which no curvature shows.
    """
    generator = np.random.default_rng(0)
    spacing = spacing or spacing_of(dtype)
    if scale is None:
        scale = initial_scale(point.gradient)
    scale = np.maximum(scale, spacing_of(dtype) ** 1.5 * np.abs(point.position))  # or rounding would hide the moves
    shape = _PROBES, *[1] * (scale.ndim - 1), scale.shape[-1]  # the points share their probes
    for _ in range(_ROUNDS):
        moves = spacing * scale * generator.normal(size=shape)
        products = (evaluate(point.position + moves).gradient - point.gradient) * scale / spacing
        length = np.sqrt(np.mean(products**2, 0))
        # One round is trusted only so far, and less to widen a unit, since a long move may leave the support.
        factor = np.clip(length**-0.5, 1e-4, 1e2)
        scale = scale * np.where(np.isfinite(length) & (length > 0), factor, 1)
        is_flat = (length == 0) & (greatest < np.inf)
        bounded = np.minimum(scale, greatest)
        scale = np.where(is_flat, greatest, bounded)
    return scale


def iterates(
    evaluate: Evaluate,
    point: Point,
    scale: np.ndarray,
    least_gain: float,
    is_active: np.ndarray,
    has_trust_region: bool = False,
) -> Iterator[Point]:
    """Climb by L-BFGS from each row of `point`, and yield all the rows after each try of a backtracking search.

    Only the active rows move, and one stops once a few steps have gained less than `least_gain` in all. Moves and
    gradients are in the units of `scale`. With `has_trust_region`, a very long move is shortened without being
    evaluated, since an adaptive solver in the model could crawl there.
    """
    pairs: Pairs = deque(maxlen=_MEMORY)
    gradient = scale * point.gradient
    # The inverse Hessian before any pair is applied, a multiple of the identity. The first move is one unit at most.
    initial = 1 / np.maximum(np.linalg.norm(gradient, axis=1, keepdims=True), 1)
    length = np.ones_like(initial)
    recent = np.full((len(initial), _PATIENCE), -np.inf)  # each row's latest log densities
    while is_active.any():
        # Try a step in each row, and keep those that gain.
        move = length * _direction(gradient, pairs, initial)
        position = point.position + scale * move
        expected = np.sum(move * gradient, 1)  # the gain if the slope held
        is_tried = is_active & np.isfinite(expected)
        if has_trust_region:
            is_tried &= ~leaves_trust_region(point.position, position)
        trial = point.with_rows(is_tried, evaluate(position[is_tried])) if is_tried.any() else point
        gain = trial.log_density - point.log_density
        has_risen = trial.finite_rows & (gain > SUFFICIENT_GAIN * expected)
        point = point.with_rows(has_risen, trial.rows(has_risen))

        # Learn from each step along which the slope fell by more than rounding could explain.
        change = gradient - scale * point.gradient
        gradient = scale * point.gradient
        curvature = np.sum(move * change, 1, keepdims=True)
        is_curved = curvature > 1e-6 * expected[:, None]
        if is_curved.any():
            pairs.append((np.where(is_curved, move, 0), change, np.where(is_curved, 1 / curvature, 0)))
        initial = np.where(is_curved, curvature / np.sum(change**2, 1, keepdims=True), initial)

        # Choose each row's next length: 1 if it learnt a pair, or four times as long if it rose without one. If it
        # failed, shorten to the top of a fitted parabola, but by a factor between 0.1 and 0.3.
        to_the_top = expected / (expected - gain) / 2
        not_too_short = np.fmax(to_the_top, 0.1)
        shortening = np.fmin(not_too_short, 0.3)
        factor = np.where(has_risen, 4, shortening)
        length = np.where(is_curved, 1, length * factor[:, None])

        # A row stops if it has slowed, or if its step has shrunk until it promises next to nothing.
        has_slowed = has_risen & (point.log_density - recent[:, 0] < least_gain)
        is_active = is_active & ~has_slowed & (expected > 1e-6 * least_gain)
        recent[has_risen] = np.column_stack([recent[:, 1:], point.log_density])[has_risen]
        yield point


def path_from(evaluate: Evaluate, point: Point, scale: np.ndarray, tries: int, tolerance: float) -> Iterator[Point]:
    """Yield one starting point, and then each higher point of a climb from it by L-BFGS.

    It ends after `tries` tries, or once a few steps gain less than `tolerance`, relative to the start's log density.
    """
    # The log density at a far start is no guide to that at the top, so its size is capped.
    least_gain = tolerance * (1 + min(abs(point.log_density), 1e3))
    yield point
    ascent = iterates(evaluate, point.rows(np.newaxis), scale, least_gain, np.ones(1, bool))
    for latest in islice(ascent, tries):
        if latest.log_density[0] > point.log_density:
            point = latest.rows(0)
            yield point


def _direction(gradient: np.ndarray, pairs: Pairs, initial: np.ndarray) -> np.ndarray:
    """The estimated inverse Hessian times each row of gradients, by the two-loop recursion (Nocedal 1980)."""
    weights = []
    for move, change, inverse in reversed(pairs):
        weights.append(inverse * np.vecdot(move, gradient)[:, None])
        gradient = gradient - weights[-1] * change
    direction = initial * gradient
    for move, change, inverse in pairs:
        direction += (weights.pop() - inverse * np.vecdot(change, direction)[:, None]) * move
    return direction
