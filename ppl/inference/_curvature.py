"""Damped Newton's method, for one problem or for many side by side; and the weight of a mode, by its curvature.

A *root* is a matrix R such that R Rᵀ is a covariance. In its *units*, a position is x + R z, and z is standard normal.
A quadratic's *rise* is the gain in log density that it foretells for a Newton step. A mode's *mass* is the integral of
the density about it, and the *ELBO*, or evidence lower bound, is a lower bound on the log of that.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ppl._target import Point

Evaluate = Callable[[np.ndarray], Point]  # at positions with any leading axes
OfPosition = Callable[[np.ndarray], np.ndarray]

_NEWTON_STEPS = 25  # from afar it takes about ten, so this allows for much damping
_TRIALS = 30  # of a line search, which can then shrink a step by 10¹⁸
_NO_GAIN = 1e-3  # in log density, which moves a normal by a twentieth of its sd: no step is shortened below that
_GROWS = 1.2  # a step that gains so much more than its quadratic foretold is tried longer too
_FLATTEST = 1e-12  # the least curvature of a direction, which widens it a millionfold at most
_ELBO_DRAWS = 32  # enough for an error that is small beside the margins that the bound is used with
_NEAR_THE_TOP = 0.5  # in log density; a typical draw is half the dimension below it


def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A matrix times a vector, where both may have leading axes."""
    return np.einsum("...ij,...j->...i", matrix, vector)


class Quadratic(NamedTuple):
    """The log density near a point, with the curvature of a saddle turned downwards.

    It may have leading axes, for many problems side by side. `is_concave` and `holds` are for a single problem.
    """

    point: Point
    root: np.ndarray  # of the covariance
    curvatures: np.ndarray  # the eigenvalues that it was made of, in the units of an earlier root

    @property
    def is_concave(self) -> bool:
        return bool(self.curvatures.min() > 0)

    @property
    def _whitened_gradient(self) -> np.ndarray:
        return np.nan_to_num(times(self.root.swapaxes(-1, -2), self.point.gradient), posinf=0, neginf=0)

    @property
    def newton_step(self) -> np.ndarray:
        return times(self.root, self._whitened_gradient)

    @property
    def rise(self) -> np.ndarray:
        """How far its top lies above the point."""
        return np.sum(self._whitened_gradient**2, -1) / 2

    @property
    def log_volume(self) -> float:
        """The log integral of its normal's density, scaled to 1 at the top."""
        return np.linalg.slogdet(self.root)[1] + self.root.shape[-1] / 2 * np.log(2 * np.pi)

    @property
    def log_mass(self) -> float:
        """Laplace's estimate, as if the point were the mode."""
        return self.point.log_density + self.log_volume

    def holds(self, positions: np.ndarray) -> np.ndarray:
        """Flags for the positions that lie in the bulk of its normal distribution."""
        whitened = np.linalg.solve(self.root, (positions - self.point.position).T)
        # A judgement: in any dimension, fewer than 1 in 1,000 of the normal's own draws lie further out.
        return np.sum(whitened**2, 0) < 10 + 3 * len(self.root)


def curvature_along(gradients_at: OfPosition, position: np.ndarray, root: np.ndarray, spacing: float) -> np.ndarray:
    """The negative Hessian in a root's units, by central differences along its columns.

    `gradients_at` is given positions with one more leading axis.
    """
    steps = spacing * np.moveaxis(root, -1, 0)
    above, below = np.split(gradients_at(np.concatenate([position + steps, position - steps])), 2)
    curvature = np.moveaxis(below - above, 0, -2) @ root / (2 * spacing)
    return (curvature + curvature.swapaxes(-1, -2)) / 2


def whitening(curvature: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """A root of the inverse of one curvature matrix, and that matrix's eigenvalues.

    For the root, each eigenvalue is replaced by its absolute value, or by `least` if that is larger.
    """
    values, vectors = np.linalg.eigh(curvature)
    return vectors / np.sqrt(np.maximum(abs(values), least)), values


def newton_iterates(
    measure: Callable[[np.ndarray, np.ndarray], Quadratic | None],
    log_density: OfPosition,
    position: np.ndarray,
    root: np.ndarray,
    *,
    least_rise: float = _NO_GAIN,
    longest: float = np.inf,
) -> Iterator[tuple[Quadratic, np.ndarray]]:
    """The quadratic at each step on the way up, and what the step to it gained, which is inf for the first.

    The caller says when to stop. `measure` makes a quadratic at a position, given the last one's root, or ends the
    climb with None. A point whose quadratic rises by less than `least_rise` stays where it is. Any other's step is
    shortened until it gains, or doubled while it does and is shorter than `longest` Newton steps.
    """
    gain = np.array(np.inf)
    while here := measure(position, root):
        yield here, gain
        position, gain = _line_search(log_density, here, least_rise, longest)
        root = here.root


def _line_search(
    log_density: OfPosition, here: Quadratic, least_rise: float, longest: float
) -> tuple[np.ndarray, np.ndarray]:
    """The best position that is found along each Newton step, and the gain there.

    A step that gains nothing is quartered until it does, or until it promises too little. A full step that gains well
    over its rise is doubled for as long as that gains more. If no length gains, the position stays and the gain is 0.
    """
    position, _, first_log_density = here.point
    step = here.newton_step
    rise = here.rise
    length = np.ones(rise.shape)
    best_length = np.zeros(rise.shape)
    best_gain = np.zeros(rise.shape)
    is_active = np.isfinite(first_log_density) & (rise >= least_rise)
    least_promise = min(least_rise, _NO_GAIN)
    for _ in range(_TRIALS):
        with np.errstate(invalid="ignore"):
            gain = log_density(position + length[..., None] * step) - first_log_density
        is_better = is_active & (gain > best_gain)
        is_promising = (length > 1) | ((length == 1) & (gain > _GROWS * rise))
        grows = is_better & is_promising & (length < longest)
        has_gained = is_better | (best_length > 0)
        shrinks = is_active & ~has_gained & (length * rise > least_promise)
        best_length = np.where(is_better, length, best_length)
        best_gain = np.where(is_better, gain, best_gain)
        length = np.where(grows, 2 * length, length / 4)
        is_active = grows | shrinks
        if not is_active.any():
            break
    return position + best_length[..., None] * step, best_gain


def quadratic(evaluate: Evaluate, x: np.ndarray, root: np.ndarray, spacing: float) -> Quadratic | None:
    """The quadratic at x, by differences along an earlier root, or None if it is not finite."""
    point = evaluate(x)
    curvature = curvature_along(lambda near: evaluate(near).gradient, x, root, spacing)
    if not (np.isfinite(curvature).all() and np.isfinite(point.log_density)):
        return None
    change, curvatures = whitening(curvature, _FLATTEST)
    return Quadratic(point, root @ change, curvatures)


def spacing_of(dtype: np.dtype) -> float:
    """The spacing for differences of the gradient, in standard deviations."""
    return float(np.finfo(dtype).eps) ** 0.25


def newton_path(
    evaluate: Evaluate, x: np.ndarray, scale: np.ndarray, dtype: np.dtype, tolerance: float = _NEAR_THE_TOP
) -> tuple[list[Quadratic], bool]:
    """The quadratics on the way up from x, and whether they end at a mode.

    `scale` is a first guess at each coordinate's width. The climb ends once the rise is below `tolerance`, which is
    scaled up with the dimension. It gives up if a step gains nothing, or after `_NEWTON_STEPS` quadratics.

    No step is lengthened, since that could leap over the place of most mass.
    """
    near_the_top = tolerance * (1 + len(x) / 50)  # a judgement, since the rise is a sum over the coordinates
    iterates = newton_iterates(
        lambda x, root: quadratic(evaluate, x, root, spacing_of(dtype)),
        lambda x: evaluate(x).log_density,
        x,
        np.diag(scale),
        least_rise=near_the_top,
        longest=1,
    )
    path = []
    for here, gain in islice(iterates, _NEWTON_STEPS):
        path.append(here)
        if len(path) == 1:  # its axes were only a guess, so it is always measured again
            continue
        if here.rise < near_the_top:
            return path, here.is_concave
        if not gain and len(path) > 2:  # the first step may gain nothing, as it went by those guessed axes
            break
    return path, False


def least_mass(evaluate: Evaluate, path: list[Quadratic]) -> float:
    """A lower bound on the log mass: the best ELBO of a normal at either end of a climb, less 3 standard errors."""
    bounds = [-np.inf]
    ends = [path[0], path[-1]] if len(path) > 1 else path
    for each in ends:
        noise = np.random.default_rng(0).normal(size=(_ELBO_DRAWS, len(each.root)))
        for width in (1.0, 0.3):  # a narrower normal gives the better bound beside a steep wall
            draws = each.point.position + width * noise @ each.root.T
            log_ratios = evaluate(draws).log_density + 0.5 * np.sum(noise**2, 1)  # log p − log q, less `log_volume`
            log_volume = each.log_volume + len(each.root) * np.log(width)
            standard_error = log_ratios.std() / _ELBO_DRAWS**0.5
            bounds.append(log_ratios.mean() - 3 * standard_error + log_volume)
    return np.nanmax(bounds)
