"""The maximum of a regression's likelihood, and its normal approximation there.

A point is a vector of *features*: the coefficients of the linear predictor η, and then the *shared values*, such as a
dispersion or cutpoints, which every row reads. A *pass* reads all the rows once. An *expansion* is the log likelihood
to second order, from finite differences.

Its *information* is its negative Hessian. *Scaled* features and information are in the `units` of a `Peak`.
"""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Quadratic, newton_iterates, whitening
from ppl.inference._surrogate.kernels import BLOCK
from ppl.inference._surrogate.passes import Passes, Taylor

WIDTH = 16  # the points of a pass, where nothing says how many are best: enough to share its reading of the rows
# A concave likelihood is climbed first on a sample of its rows: two blocks, or enough that they are not separable.
_SAMPLE = 2 * BLOCK
_SAMPLE_PER_FEATURE = 20
# Newton's method needs about ten steps from afar, so these allow for much damping; more on a sample, which is cheap.
_ITERATIONS = 25
_ITERATIONS_ON_SAMPLE = 60
_GAIN = 0.25  # of log likelihood, below which the search ends: it is then within 0.7 sds of the mode
_FLAT = 1e-10  # the least information of a direction, in units of its columns' own. Less is lost in the differences
_UNIDENTIFIED = 1e-4  # a move with less scaled information is unidentified: so little is the differences' own error
# Two typical draws may differ by a squared distance, in sds, of 4 for each feature. A point is outside the bulk if it
# exceeds that by this much, the square of ten sds, which is far beyond chance.
_APART = 100
_FIRST_STEP = 1e-3  # of a finite difference, where no scale is known: small beside 1, and far above rounding
_ROW_STEP = 0.01  # of a finite difference in η, as a share of the standard error that one row alone would give
_LEAST_INFORMATION = 1e-3  # for each row, that a shared value is taken to have, so that a flat one has finite units


class Peak(NamedTuple):
    """A point at or near the likelihood's mode, with the expansion there."""

    point: np.ndarray
    expansion: Taylor
    units: np.ndarray  # by feature, a scale on which the information is of order 1

    @property
    def _scaled_information(self) -> np.ndarray:
        return self.expansion.information * np.outer(self.units, self.units)

    def quadratic(self, ridge: np.ndarray) -> Quadratic:
        """The expansion as a quadratic with a root of its covariance. `ridge` is added to the scaled information."""
        value, slope, *_ = self.expansion
        root, curvatures = whitening(self._scaled_information + ridge, _FLAT)
        return Quadratic(Point(self.point, slope, value), self.units[:, None] * root, curvatures)

    def holds(self, point: np.ndarray) -> bool:
        """Whether a point lies in the bulk of its normal approximation."""
        gap = point - self.point
        return bool(abs(gap @ self.expansion.information @ gap) < _APART + 4 * len(gap))

    def approximation(self, coefficient_count: int) -> tuple[np.ndarray, np.ndarray]:
        """A root of the normal approximation's covariance, and a projection that takes out unidentified moves.

        The coefficients may undo a move of the shared values, as an intercept does a shift of all the cutpoints. The
        posterior then roams that way far beyond where the expansion is accurate. So the root gives such a move of the
        shared values unit information, and the projection maps a point to one of the same likelihood with no such move.
        """
        moves, with_undoing = self._unidentified_moves(coefficient_count)
        to_amounts = moves.T / self.units  # maps a point to how much of each move it has
        projection = np.eye(len(self.point)) - (self.units[:, None] * with_undoing) @ to_amounts
        return self.quadratic(moves @ moves.T).root, projection

    def _unidentified_moves(self, coefficient_count: int) -> tuple[np.ndarray, np.ndarray]:
        """The moves of the shared values that the coefficients can undo, as the columns of two matrices.

        The first has each move alone. The second has it together with the change of the coefficients that undoes it.
        Both are in scaled features.
        """
        information = self._scaled_information
        coefficients = slice(coefficient_count)
        shared = slice(coefficient_count, None)
        alone = np.eye(len(self.point))[:, shared]
        covariance = np.linalg.pinv(information[coefficients, coefficients], _FLAT, hermitian=True)
        with_undoing = alone.copy()
        with_undoing[coefficients] = -covariance @ information[coefficients, shared]
        schur_complement = with_undoing.T @ information @ with_undoing  # what the undoing leaves of their information
        information_left, directions = np.linalg.eigh(schur_complement)
        unidentified = directions[:, abs(information_left) < _UNIDENTIFIED]
        return alone @ unidentified, with_undoing @ unidentified


def concave_mode(passes: Passes, start: np.ndarray) -> Peak | None:
    """The maximum of a likelihood that has only one, or None if the search fails.

    The search climbs on a sample of the rows first, and then on all of them.
    """
    count = max(_SAMPLE, _SAMPLE_PER_FEATURE * len(start))
    rows = np.random.default_rng(0).choice(np.flatnonzero(passes.regression.weights), count)
    sample = Passes(passes.regression.subset(np.sort(rows)), passes.kernels)
    largest_predictor = sample.norms(start[:, None]).max()  # the greatest |η − offset| of a row
    shrunk = start / max(1, largest_predictor)  # so that every η starts within ±1 of its offset
    rough = _climbed(sample, shrunk, _ITERATIONS_ON_SAMPLE)
    return None if rough is None else _climbed(passes, rough.point, _ITERATIONS, rough)


def common_mode(passes: Passes, starts: np.ndarray) -> Peak | None:
    """The maximum that every start leads to. None if they lead to several, or if the search fails."""
    peak = _climbed(passes, starts[0], _ITERATIONS)
    if peak is None:
        return None
    ends = (_climbed(passes, start, _ITERATIONS, peak) for start in starts[1:] if not peak.holds(start))
    return peak if all(end and peak.holds(end.point) and end.holds(peak.point) for end in ends) else None


def expanded_at(passes: Passes, point: np.ndarray, last: Peak | None = None) -> Peak | None:
    """The expansion at a point with its units; or None if it is not finite, or has no curvature in η.

    `last` is an earlier expansion, whose curvature sets the step of the differences in η. An expansion's
    `row_information` is the mean size of a row's curvature in η.
    """
    coefficient_count = passes.regression.size
    row_step = _ROW_STEP / np.sqrt(last.expansion.row_information) if last else _FIRST_STEP
    shared_steps = _FIRST_STEP * (1 + abs(point[coefficient_count:]))
    expansion = passes.expansion(point, row_step, shared_steps)
    if not (expansion.is_finite and expansion.row_information):
        return None
    # A coefficient's information is about its column's sum of squares times a row's mean curvature in η.
    of_coefficients = np.where(passes.squares > 0, passes.squares, 1) * expansion.row_information
    curvatures = expansion.information.diagonal()[coefficient_count:]
    of_shared = np.maximum(abs(curvatures), _LEAST_INFORMATION * passes.regression.rows)
    return Peak(point, expansion, np.concatenate([of_coefficients, of_shared]) ** -0.5)


def _damping(passes: Passes, size: int) -> np.ndarray:
    """The scaled information to add to each feature: that of one more row for a group's effect, and else 0.

    Without it, the effect of a group that has no events would run away. An effect's scaled information is about 1, so
    one row adds 1/n to that of a group of n rows. Effects are the last coefficients: for each grouping factor and each
    of its columns, such as an intercept and a slope, there is one for every group.
    """
    regression = passes.regression
    counts = [np.bincount(each.codes, minlength=each.count) for each in regression.factors for _ in each.columns]
    damping = np.zeros(size)
    damping[regression.first_effect : regression.size] = 1 / np.maximum(np.concatenate([[], *counts]), 1)
    return damping


def _climbed(passes: Passes, start: np.ndarray, iterations: int, last: Peak | None = None) -> Peak | None:
    """The peak that Newton's method reaches, or None if an expansion fails or the iterations run out.

    A climb that stalls ends where it is. That can only cost time, since the sampler corrects a surrogate's error.
    """
    damping = _damping(passes, len(start))

    def measure(point: np.ndarray, _root: np.ndarray) -> Quadratic | None:
        nonlocal last  # each point that is measured is the next iterate, so this is always the current one
        last = expanded_at(passes, point, last)
        return last and last.quadratic(np.diag(damping))

    iterates = newton_iterates(measure, lambda point: passes.totals(point[None], WIDTH)[0], start, np.eye(len(start)))
    for _, (here, gain) in zip(range(iterations), iterates, strict=False):
        if min(here.rise, gain) < _GAIN:  # what the next step foretells, and what the last one gave
            return last
    return None
