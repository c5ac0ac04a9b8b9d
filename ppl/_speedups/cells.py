"""Group the rows whose data agree."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

_CHUNK = 2**20  # numbers
_PAIRS = 200  # of equal rows, that a sample is sized to hold if the rows can be halved


class Cells:
    """`codes` has each row's cell, counted from 0."""

    def __init__(self, codes: np.ndarray, count: int) -> None:
        self.codes, self.count = codes, count

    @cached_property
    def examples(self) -> np.ndarray:
        """A row of each cell."""
        rows = np.empty(self.count, int)
        rows[self.codes] = np.arange(len(self.codes))
        return rows

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums along the first axis."""
        columns = values.reshape(len(values), -1).T
        sums = [np.bincount(self.codes, column, self.count) for column in columns]
        return np.stack(sums, -1).reshape(self.count, *values.shape[1:])


def find_cells(data: Sequence[np.ndarray], rows: int, most: float) -> Cells | None:
    """The cells of arrays with their rows first, or None if there are more cells than `most`, which is at most half the
    rows.
    """
    import pandas as pd

    tables = [array.reshape(rows, -1) for array in data if array.size and array.strides[0]]
    sample = np.unique(np.random.default_rng(0).integers(rows, size=math.isqrt(2 * _PAIRS * rows)))
    counts = np.unique(_hashes([table[sample] for table in tables], len(sample)), return_counts=True)[1]
    if np.sum(counts * (counts - 1) / 2) < len(sample) ** 2 / (2 * rows) / 4:
        return None
    equation = max(1, _CHUNK // sum((table.shape[1] for table in tables), 1))
    chunks = [slice(start, min(start + equation, rows)) for start in range(0, rows, equation)]
    hashes = [_hashes([table[chunk] for table in tables], chunk.stop - chunk.start) for chunk in chunks]
    codes, distinct = pd.factorize(np.concatenate(hashes))
    if len(distinct) > most:
        return None
    cells = Cells(codes, len(distinct))
    agree = (np.array_equal(t[chunk], t[cells.examples[codes[chunk]]], True) for t in tables for chunk in chunks)
    return cells if all(agree) else None


def _hashes(tables: Sequence[np.ndarray], rows: int) -> np.ndarray:
    import pandas as pd

    generator, hashes = np.random.default_rng(0), np.zeros(rows, np.uint64)
    for table in tables:
        odd = generator.integers(2**63, size=table.shape[1], dtype=np.uint64) * 2 + 1
        hashes += pd.util.hash_array(table.ravel()).reshape(table.shape) @ odd
    return hashes
