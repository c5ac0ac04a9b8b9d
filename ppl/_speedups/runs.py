"""Sum rows by level, such as by school, without a scatter-add for each row.

The rows are sorted by level and cut into *runs* of one short length, with each level's last run padded. With runs of
length 2, rows of levels [0, 0, 0, 1] give the runs (0, 1), (2, padding) and (3, padding). The runs are summed by adding
a few long vectors, which is quick, and only their sums are scattered.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._utils.arrays import Tensor

_LENGTHS = 1, 2, 4, 8  # that a run may have. Its places are unrolled, so longer ones would take long to compile
_COST_OF_A_RUN = 3  # what each run adds to the cost of its rows, counted in rows


class Runs(NamedTuple):
    """The rows of a table, laid out by place in a run and by run."""

    rows: np.ndarray  # their indices. The padding repeats a row of the same level
    is_real: np.ndarray  # false in the padding
    codes: np.ndarray  # the level of each run
    levels: int

    @classmethod
    def of(cls, codes: np.ndarray, levels: int) -> "Runs":
        """The runs of the cheapest length, for rows that have these levels."""
        counts = np.bincount(codes, minlength=levels)
        length = min(_LENGTHS, key=lambda length: _divided_up(counts, length).sum() * (length + _COST_OF_A_RUN))
        runs = _divided_up(counts, length)
        level_of_run = np.repeat(np.arange(levels, dtype=np.int32), runs)
        first_run = np.cumsum(runs) - runs
        first_row = np.cumsum(counts) - counts
        run_in_level = np.arange(len(level_of_run)) - first_run[level_of_run]
        row_in_level = run_in_level * length + np.arange(length)[:, None]
        places = first_row[level_of_run] + np.minimum(row_in_level, counts[level_of_run] - 1)
        return cls(np.argsort(codes, kind="stable")[places], row_in_level < counts[level_of_run], level_of_run, levels)

    def totals(self, values: Array) -> Array:
        """By level, the sum of values that are laid out as `rows` is. They must be 0 in the padding."""
        sums = by_run(values)
        return jax.ops.segment_sum(sums, self.codes, self.levels, indices_are_sorted=True, mode="promise_in_bounds")


def _divided_up(counts: np.ndarray, length: int) -> np.ndarray:
    """The quotients, rounded up."""
    return (counts + length - 1) // length


def by_run(values: Array) -> Array:
    """The sum of each run, which lies along the first axis.

    It is written as additions of vectors, since XLA fuses those with the code that makes them, but not a reduction.
    """
    first, *others = jnp.unstack(values)
    return sum(others, first)


def taken(table: Tensor, codes: Tensor) -> Array:
    """Elements of the last axis, by codes that are known to be in range."""
    if table.ndim > 1:  # XLA gathers quickly from vectors alone
        return jnp.stack([taken(part, codes) for part in table])
    return jnp.asarray(table).at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)
