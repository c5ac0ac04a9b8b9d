"""The maximum of a regression's likelihood, and its normal approximation there."""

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
_TRADED = 1e-4  # the share of a shared value's information, at most, that the coefficients leave it if they trade
_APART = 100  # a squared distance in sds, beyond the 4 for each feature by which two typical draws may differ


class Peak(NamedTuple):
    """A point at or near the likelihood's mode, with the expansion there."""

    point: np.ndarray
    expansion: Taylor
    units: np.ndarray  # by feature, a scale on which the information is of order 1

    def quadratic(self, extra: np.ndarray) -> Quadratic:
        """The expansion, with a matrix added to the information in its units."""
        value, slope, information, *_ = self.expansion
        root, curvatures = whitening(information * np.outer(self.units, self.units) + extra, _FLAT)
        return Quadratic(Point(self.point, slope, value), self.units[:, None] * root, curvatures)

    def holds(self, point: np.ndarray) -> bool:
        """Whether a point lies in the bulk of its normal approximation."""
        gap = point - self.point
        return bool(abs(gap @ self.expansion.information @ gap) < _APART + 4 * len(gap))

    def approximation(self, coefficients: int) -> tuple[np.ndarray, np.ndarray]:
        """A root of the normal approximation's covariance, and a projection of the features that changes no row.

        Shared values may trade with the coefficients, as cutpoints do with a level. The posterior then roams much
        further along that trade than differences can follow. So both results hold such values still.
        """
        information = self.expansion.information * np.outer(self.units, self.units)
        identity = np.eye(len(self.point))
        own = slice(coefficients)
        shared = identity[:, coefficients:]
        trades = shared.copy()  # a move of each shared value, with the move of the coefficients that best undoes it
        trades[own] = -np.linalg.pinv(information[own, own], _FLAT, hermitian=True) @ information[own, coefficients:]
        values, vectors = np.linalg.eigh(trades.T @ information @ trades)
        free = vectors[:, abs(values) < _TRADED]
        held = shared @ free
        projection = identity - (self.units[:, None] * (trades @ free)) @ (held.T / self.units)
        return self.quadratic(held @ held.T).root, projection


def concave_mode(passes: Passes, start: np.ndarray) -> Peak | None:
    """The maximum of a likelihood that has only one, or None if the search fails."""
    count = max(_SAMPLE, _SAMPLE_PER_FEATURE * len(start))
    rows = np.random.default_rng(0).choice(np.flatnonzero(passes.regression.weights), count)
    sample = Passes(passes.regression.subset(np.sort(rows)), passes.kernels)
    reach = sample.norms(start[:, None]).max()
    rough = _climbed(sample, start / max(1, reach), _ITERATIONS_ON_SAMPLE)  # from η within ±1 of the offset
    return rough and _climbed(passes, rough.point, _ITERATIONS, rough)


def common_mode(passes: Passes, starts: np.ndarray) -> Peak | None:
    """The maximum that every start leads to. None if they lead to several, or if the search fails."""
    peak = _climbed(passes, starts[0], _ITERATIONS)
    if peak is None:
        return None
    ends = (_climbed(passes, start, _ITERATIONS, peak) for start in starts[1:] if not peak.holds(start))
    return peak if all(end and peak.holds(end.point) and end.holds(peak.point) for end in ends) else None


def expanded_at(passes: Passes, point: np.ndarray, last: Peak | None = None) -> Peak | None:
    """The expansion at a point, if finite. Its steps are a hundredth of what a row can tell, by the `last` one."""
    count = passes.regression.size
    row_step = 0.01 / np.sqrt(last.expansion.row_information) if last else 1e-3
    expansion = passes.expansion(point, row_step, 1e-3 * (1 + abs(point[count:])))
    if not (expansion.is_finite and expansion.row_information):
        return None
    of_coefficients = np.where(passes.squares > 0, passes.squares, 1) * expansion.row_information
    curvatures = expansion.information.diagonal()[count:]
    of_shared = np.maximum(abs(curvatures), 1e-3 * passes.regression.rows)
    return Peak(point, expansion, np.concatenate([of_coefficients, of_shared]) ** -0.5)


def _climbed(passes: Passes, start: np.ndarray, iterations: int, last: Peak | None = None) -> Peak | None:
    """The end of Newton's method, or None if it meets something infinite or does not end."""
    # A level with a few rows and no events would run away, so each effect's step is damped by one more row.
    regression = passes.regression
    damping = np.zeros(len(start))
    counts = [np.bincount(each.codes, minlength=each.count) for each in regression.factors for _ in each.columns]
    damping[regression.first_effect : regression.size] = 1 / np.maximum(np.concatenate([[], *counts]), 1)

    def measure(point: np.ndarray, _root: np.ndarray) -> Quadratic | None:
        nonlocal last
        last = expanded_at(passes, point, last)
        return last and last.quadratic(np.diag(damping))

    iterates = newton_iterates(measure, lambda point: passes.totals(point[None], WIDTH)[0], start, np.eye(len(start)))
    for _, (here, gain) in zip(range(iterations), iterates, strict=False):
        if min(here.rise, gain) < _GAIN:
            return last
    return None
