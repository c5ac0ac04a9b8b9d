"""The log of a density's mean over a fit's draws, with its Monte Carlo error."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_BLOCKS = 20  # of consecutive draws, which are long enough to be taken as independent


def block_of_draw(count: int) -> np.ndarray:
    return np.arange(count) * min(_BLOCKS, count) // count


def deviations_of(shares: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """From each block's share of a sum over the draws, by block and row, and the share that its draws should have.

    A sum that rests on one block gets an error of about 1, as does one that is 0.
    """
    blocks = len(shares)
    deviations = (shares - expected[:, None]) * math.sqrt(blocks / max(blocks - 1, 1))
    return np.nan_to_num(deviations, nan=blocks**-0.5)


def log_sum_errors(weights: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of the log of each row's sum, from weights by row and draw."""
    sizes = np.bincount(block_of_draw(weights.shape[1]))
    sums = np.add.reduceat(weights, np.cumsum(sizes) - sizes, axis=1).T
    return np.linalg.norm(deviations_of(sums / sums.sum(0), sizes / sizes.sum()), axis=0)


class Averages(NamedTuple):
    logs: np.ndarray  # by row
    deviations: np.ndarray  # by block and row; the sum of their squares is the row's variance

    @property
    def errors(self) -> np.ndarray:
        return np.linalg.norm(self.deviations, axis=0)


class RunningMeans:
    """Means of densities over `count` draws, by row and by block. The draws may have weights, which sum to 1."""

    def __init__(self, rows: int, count: int, log_weights: np.ndarray | None = None) -> None:
        self._block_of_draw = block_of_draw(count)
        self._log_weights = np.full(count, -math.log(count)) if log_weights is None else log_weights
        self._sums = np.full((self._block_of_draw[-1] + 1, rows), -np.inf)

    def add(self, draws: slice, rows: np.ndarray | slice, logs: np.ndarray) -> None:
        """Take in the log densities of these rows, by draw and row."""
        from scipy.special import logsumexp

        blocks = self._block_of_draw[draws]
        logs = logs + self._log_weights[draws, None]
        for block in np.unique(blocks):
            self._sums[block, rows] = np.logaddexp(self._sums[block, rows], logsumexp(logs[blocks == block], 0))

    def averages(self) -> Averages:
        logs = np.logaddexp.reduce(self._sums)
        with np.errstate(invalid="ignore"):
            shares = np.exp(self._sums - logs)
        expected = np.bincount(self._block_of_draw, np.exp(self._log_weights))
        return Averages(logs, deviations_of(shares, expected))


def averaged(batches: Iterable[np.ndarray], rows: int, count: int, log_weights: np.ndarray | None = None) -> Averages:
    """From log densities by draw and row, a few draws at a time."""
    means = RunningMeans(rows, count, log_weights)
    start = 0
    for batch in batches:
        means.add(slice(start, start + len(batch)), slice(None), batch)
        start += len(batch)
    return means.averages()
