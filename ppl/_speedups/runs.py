"""Padded runs: sums by level with no scatter for each row.

The rows are sorted by level, and each level is padded to whole runs of a few rows. A level's sum is then that of a few
vectors, which vectorises, and one short scatter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LONGEST = 8


class Runs(NamedTuple):
    rows: np.ndarray  # by place in a run, and run. The padding repeats a row of the same level
    is_real: np.ndarray
    codes: np.ndarray  # the level of each run
    levels: int

    @classmethod
    def of(cls, codes: np.ndarray, levels: int) -> "Runs":
        counts = np.bincount(codes, minlength=levels)
        lengths = 2 ** np.arange(_LONGEST.bit_length())
        # A run costs about as much as three more rows.
        length = int(min(lengths, key=lambda length: np.sum(-(-counts // length)) * (length + 3)))
        runs = -(-counts // length)
        of_run = np.repeat(np.arange(levels, dtype=np.int32), runs)
        within = (np.arange(len(of_run)) - (np.cumsum(runs) - runs)[of_run]) * length + np.arange(length)[:, None]
        places = (np.cumsum(counts) - counts)[of_run] + np.minimum(within, counts[of_run] - 1)
        return cls(np.argsort(codes, kind="stable")[places], within < counts[of_run], of_run, levels)

    def totals(self, values: Array) -> Array:
        """By level, the sum of values that are laid out as `rows` is."""
        sums = by_run(values)
        return jax.ops.segment_sum(sums, self.codes, self.levels, indices_are_sorted=True, mode="promise_in_bounds")


def by_run(values: Array) -> Array:
    """The sum of each run, as additions of vectors: XLA fuses those with what makes them, and not a reduction."""
    return sum(jnp.unstack(values)[1:], values[0])


def taken(table: Array, codes: np.ndarray | Array) -> Array:
    """Elements of the last axis, by codes that are known to be in range."""
    if table.ndim > 1:  # XLA gathers quickly from vectors alone
        return jnp.stack([taken(part, codes) for part in table])
    return jnp.asarray(table).at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)
