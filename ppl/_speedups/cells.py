"""Group the rows whose data agree. Each group is a cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_CHUNK = 2**20  # the numbers that are hashed at once, which bounds the memory for their copies
_PAIRS = 200  # the equal pairs that a sample should hold if each cell has two rows: enough that chance cannot hide them


@dataclass(frozen=True, eq=False)
class Cells:
    """A grouping of rows."""

    codes: np.ndarray  # each row's cell, counted from 0
    count: int

    @cached_property
    def examples(self) -> np.ndarray:
        """For each cell, the index of one of its rows."""
        rows = np.empty(self.count, int)
        rows[self.codes] = np.arange(len(self.codes))
        return rows

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum in each cell, of an array with its rows first."""
        columns = values.reshape(len(values), -1).T
        sums = [np.bincount(self.codes, column, self.count) for column in columns]
        return np.stack(sums, -1).reshape(self.count, *values.shape[1:])

    def parents(self, coarser: "Cells") -> np.ndarray | None:
        """For each cell, the coarser cell that holds all its rows. It is None unless these cells nest in those."""
        table = np.zeros(self.count, np.int32)
        table[self.codes] = coarser.codes
        return table if np.array_equal(table[self.codes], coarser.codes) else None


def joint_cells(codes: Sequence[np.ndarray], rows: int) -> Cells:
    """The combinations of some codes that occur in the rows, numbered in ascending order."""
    import pandas as pd

    cells = Cells(np.broadcast_to(np.int32(0), rows), 1)
    for each in codes:
        joint, distinct = pd.factorize(cells.codes * np.int64(each.max() + 1) + each, sort=True)
        cells = Cells(joint.astype(np.int32), len(distinct))
    return cells


def find_cells(data: Sequence[np.ndarray], rows: int, most: float) -> Cells | None:
    """The groups of equal rows, in arrays that have their rows first.

    It gives None if there are more groups than `most`. That must not exceed half the rows, because a quick test on a
    sample first rejects data with more groups than that. Rows are grouped by a hash and then compared, and the rare
    collision also gives None.
    """
    import pandas as pd

    tables = [array.reshape(rows, -1) for array in data if array.size and array.strides[0]]  # stride 0: all rows equal
    if not _may_repeat(tables, rows):
        return None
    length = max(1, _CHUNK // (1 + sum(table.shape[1] for table in tables)))
    chunks = [slice(start, min(start + length, rows)) for start in range(0, rows, length)]
    hashes = [_hashes([table[chunk] for table in tables], chunk.stop - chunk.start) for chunk in chunks]
    codes, distinct = pd.factorize(np.concatenate(hashes))
    if len(distinct) > most:
        return None
    cells = Cells(codes, len(distinct))
    for chunk in chunks:  # rows that differ may have the same hash
        examples = cells.examples[codes[chunk]]
        if not all(np.array_equal(table[chunk], table[examples], equal_nan=True) for table in tables):
            return None
    return cells


def _may_repeat(tables: Sequence[np.ndarray], rows: int) -> bool:
    """A quick test, on a sample, of whether there may be as few cells as half the rows.

    The sample must have a quarter of the equal pairs that it would be expected to have if each cell had two rows.
    """
    sample = np.unique(np.random.default_rng(0).integers(rows, size=math.isqrt(2 * _PAIRS * rows)))
    _, counts = np.unique(_hashes([table[sample] for table in tables], len(sample)), return_counts=True)
    pairs = np.sum(counts * (counts - 1) / 2)
    expected = len(sample) ** 2 / (2 * rows)
    return bool(pairs >= expected / 4)


def _hashes(tables: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """A hash of each row of the tables, taken side by side."""
    import pandas as pd

    generator = np.random.default_rng(0)
    hashes = np.zeros(rows, np.uint64)
    for table in tables:
        odd = generator.integers(2**63, size=table.shape[1], dtype=np.uint64) * 2 + 1
        hashes += pd.util.hash_array(table.ravel()).reshape(table.shape) @ odd
    return hashes
