"""The maximum of a regression's likelihood, by a damped Newton's method, and its normal approximation there."""

from typing import NamedTuple

import numpy as np

from ppl._rewrites.likelihood.surrogate.passes import BLOCK, Expansion, Passes

WIDTH = 16  # the points of a pass
_SAMPLE = 2 * BLOCK  # the rows on which a concave likelihood is climbed first
_ITERATIONS_ON_SAMPLE, _ITERATIONS = 60, 25
_GAIN = 0.25  # of log likelihood, below which the search ends
_FLAT = 1e-10  # the least information of a direction, in units of its columns' own
_TRADED = 1e-4  # the share of a shared value's information, at most, that the coefficients leave it
# Each step is tried at these lengths, and with these dampings.
_LENGTHS = np.array([1, 2, 4, 16, 0.5, 0.25, 0.05, 0.005, 1, 1, 1, 1, 1, 1, 1, 1])
_DAMPINGS = np.array([0, 0, 0, 0, 0, 0, 0, 0, 1e-4, 1e-2, 0.1, 1, 10, 100, 1e4, 1e6])
_APART = 100  # a squared distance in sds, beyond the 4 for each feature by which two typical draws may differ


class Mode(NamedTuple):
    point: np.ndarray
    expansion: Expansion
    units: np.ndarray  # by feature, a scale on which the information is of order 1

    def spectrum(self, extra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sizes of the eigenvalues of the information with a matrix added, and the vectors."""
        values, vectors = np.linalg.eigh((self.expansion.information + extra) * np.outer(self.units, self.units))
        return np.maximum(abs(values), _FLAT), self.units[:, None] * vectors

    def holds(self, point: np.ndarray) -> bool:
        """Whether a point lies in the bulk of its normal approximation."""
        gap = point - self.point
        return bool(abs(gap @ self.expansion.information @ gap) < _APART + 4 * len(gap))

    def approximation(self, coefficients: int) -> tuple[np.ndarray, np.ndarray]:
        """A root of the normal approximation's covariance, and a projection of the features that changes no row.

        Shared values may trade with the coefficients, as cutpoints do with a level. The posterior then roams much
        further along that trade than differences can follow. So both results hold such values still.
        """
        information, own = self.expansion.information * np.outer(self.units, self.units), slice(coefficients)
        shared = np.eye(len(self.point))[:, coefficients:]
        trades = shared.copy()
        trades[own] = -np.linalg.pinv(information[own, own], _FLAT, hermitian=True) @ information[own, coefficients:]
        values, vectors = np.linalg.eigh(trades.T @ information @ trades)
        moves, readings = (each @ vectors[:, abs(values) < _TRADED] for each in (trades, shared))
        projection = np.eye(len(self.point)) - (self.units[:, None] * moves) @ (readings.T / self.units)
        held = readings / self.units[:, None]
        values, vectors = self.spectrum(held @ held.T)
        return vectors / np.sqrt(values), projection


def concave_mode(passes: Passes, start: np.ndarray) -> Mode | None:
    """The maximum of a likelihood that has only one, or None if the search fails."""
    some = np.random.default_rng(0).choice(np.flatnonzero(passes.table.weights), _SAMPLE)
    sample = passes.of_rows(np.sort(some))
    rough = _climbed(sample, _tamed(sample, start), _ITERATIONS_ON_SAMPLE)
    return rough and _climbed(passes, rough.point, _ITERATIONS, rough)


def common_mode(passes: Passes, starts: np.ndarray) -> Mode | None:
    """The maximum that every start leads to. None if they lead to several, or if the search fails."""
    mode = _climbed(passes, starts[0], _ITERATIONS)
    if mode is None:
        return None
    ends = (_climbed(passes, start, _ITERATIONS, mode) for start in starts[1:] if not mode.holds(start))
    return mode if all(end and mode.holds(end.point) and end.holds(mode.point) for end in ends) else None


def expanded_at(passes: Passes, point: np.ndarray, last: Mode | None = None) -> Mode | None:
    """The steps of the differences are a hundredth of what one row can tell, by the `last` expansion."""
    count = passes.coefficients
    row_step, shared_steps = 1e-3, 1e-3 * (1 + abs(point[count:]))
    if last:
        row_step = 0.01 / np.sqrt(last.expansion.row_information)
    expansion = passes.expansion(point, row_step, shared_steps)
    if not (
        np.isfinite([expansion.value, *expansion.slope, expansion.information.sum()]).all()
        and expansion.row_information
    ):
        return None
    squares = np.where(passes.squares > 0, passes.squares, 1) * expansion.row_information
    shared = np.maximum(abs(np.diag(expansion.information)[count:]), 1e-3 * passes.size)
    return Mode(point, expansion, np.concatenate([squares, shared]) ** -0.5)


def _tamed(passes: Passes, start: np.ndarray) -> np.ndarray:
    """The start, with its coefficients shrunk until η is within ±1 of the offset."""
    count = passes.coefficients
    return np.concatenate([start[:count] / max(1, passes.norms(start[:, None]).max()), start[count:]])


def _climbed(passes: Passes, point: np.ndarray, iterations: int, last: Mode | None = None) -> Mode | None:
    # A level with a few rows and no events would run away, so each effect's step is damped by one more row.
    rows = np.bincount(passes.table.codes.ravel(), minlength=passes.coefficients - 1 - passes.table.dense.shape[1])
    shares = np.zeros(len(point))
    shares[passes.coefficients - len(rows) : passes.coefficients] = 1 / np.maximum(rows, 1)
    for _ in range(iterations):
        if (last := expanded_at(passes, point, last)) is None:
            return None
        values, vectors = last.spectrum(np.diag(shares / last.units**2))
        slope = last.expansion.slope @ vectors
        tries = point + (_LENGTHS[:, None] * slope / (values + _DAMPINGS[:, None])) @ vectors.T
        totals = passes.totals(tries, WIDTH)
        if totals.max() < last.expansion.value + _GAIN:
            return last
        point = tries[totals.argmax()]
    return None
