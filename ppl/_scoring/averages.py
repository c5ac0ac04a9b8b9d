"""The log of a density's mean over a fit's draws, with its Monte Carlo error.

The error comes from batch means: the draws are cut into *blocks* of consecutive ones, whose sums are compared. A
block's *deviation* is its part in that error.
"""

import math
from typing import NamedTuple

import numpy as np

_BLOCKS = 20  # of consecutive draws, which are long enough to be taken as independent


def block_of_draw(count: int) -> np.ndarray:
    """For each of so many draws, the block that it falls in."""
    return np.arange(count) * min(_BLOCKS, count) // count


def deviations_of(shares: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """What each block adds to the relative error of a sum over the draws, by the method of batch means.

    `shares` has each block's share of the sum, by block and row, and `expected` the share that each should have. The
    squares of a row's deviations add up to the variance of the log of its sum.

    A sum that rests on one block gets an error of about 1, as does one that is 0.
    """
    blocks = len(shares)
    deviations = shares - expected[:, None]
    deviations = deviations * math.sqrt(blocks / max(blocks - 1, 1))
    return np.nan_to_num(deviations, nan=blocks**-0.5)


def log_sum_errors(weights: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of the log of each row's sum, from weights by row and draw."""
    sizes = np.bincount(block_of_draw(weights.shape[1]))
    starts = np.cumsum(sizes) - sizes
    sums = np.add.reduceat(weights, starts, axis=1).T
    deviations = deviations_of(sums / sums.sum(0), sizes / sizes.sum())
    return np.linalg.norm(deviations, axis=0)


class Averages(NamedTuple):
    """The log mean density of some rows."""

    logs: np.ndarray  # by row
    deviations: np.ndarray  # by block and row; the sum of their squares is the row's variance

    @property
    def errors(self) -> np.ndarray:
        return np.linalg.norm(self.deviations, axis=0)


class RunningMeans:
    """Gathers the mean density of some rows over `count` draws. The draws may have weights, which sum to 1."""

    def __init__(self, rows: int, count: int, log_weights: np.ndarray | None = None) -> None:
        self._block_of_draw = block_of_draw(count)
        self._log_weights = np.full(count, -math.log(count)) if log_weights is None else log_weights
        self._log_sums = np.full((self._block_of_draw[-1] + 1, rows), -np.inf)  # by block and row

    def add(self, draws: slice, rows: np.ndarray | slice, logs: np.ndarray) -> None:
        """Take in the log densities of these rows at this range of draws. `logs` is by draw and row."""
        from scipy.special import logsumexp

        blocks = self._block_of_draw[draws]
        log_weights = self._log_weights[draws, None]
        logs = logs + log_weights
        for block in np.unique(blocks):
            added = logsumexp(logs[blocks == block], 0)
            before = self._log_sums[block, rows]
            after = np.logaddexp(before, added)
            self._log_sums[block, rows] = after

    def averages(self) -> Averages:
        """The result, once every draw of every row has been added."""
        logs = np.logaddexp.reduce(self._log_sums)
        with np.errstate(invalid="ignore"):
            shares = np.exp(self._log_sums - logs)
        expected = np.bincount(self._block_of_draw, np.exp(self._log_weights))
        return Averages(logs, deviations_of(shares, expected))
