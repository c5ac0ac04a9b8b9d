"""The draws and statistics that a run stores.

Transitions are counted from the start of warm-up. A row holds one stored transition of every chain: each `thin`th one,
and those of warm-up only with `save_warmup`. A block is some consecutive transitions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import DTypeLike

from ppl._utils.arrays import Shape
from ppl._utils.memory import require_memory

FEWER_DRAWS = "store fewer variables with keep=, fewer draws with thin=, or drop large deterministic sites"
Tables = dict[str, dict[str, np.ndarray]]  # "values" and "statistics", each by name, indexed by chain and row


@dataclass(frozen=True)
class DeviceTable:
    """Vectors by chain and transition that are still on their device. They come to the host only if they are read."""

    table: jax.Array  # with room for more transitions
    length: int

    @property
    def shape(self) -> Shape:
        return self.table.shape[0], self.length, *self.table.shape[2:]

    def last(self) -> np.ndarray:
        """The vectors of the last transition, by chain."""
        return np.asarray(jax.lax.dynamic_index_in_dim(self.table, np.int32(self.length - 1), 1, keepdims=False))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.table)[:, : self.length].astype(dtype or float)


class StoredDraws:
    """Rows for the stored transitions of warm-up, if any, and then for those of sampling."""

    def __init__(
        self,
        shapes: Mapping[str, jax.ShapeDtypeStruct],
        statistics: Mapping[str, type],
        chains: int,
        thin: int,
        save_warmup: bool,
    ) -> None:
        self._chains = chains
        self.thin = thin
        self._save_warmup = save_warmup
        self.warmup = 0  # its length, which may change for as long as it is under way
        require_memory(64 * chains, f"{chains} chains", "use fewer")
        self.tables: Tables = {
            "values": {name: np.empty((chains, 0, *shape.shape), shape.dtype) for name, shape in shapes.items()},
            "statistics": {name: np.empty((chains, 0), kind) for name, kind in statistics.items()},
        }

    @property
    def warmup_rows(self) -> int:
        return self.warmup // self.thin if self._save_warmup else 0

    def rows(self, transitions: int) -> int:
        """How many rows are stored after so many transitions."""
        during_warmup = min(transitions // self.thin, self.warmup_rows)
        return during_warmup + max(transitions - self.warmup, 0) // self.thin

    def stored_among(self, first: int, length: int) -> slice | None:
        """The slice of a block's transitions that are stored, or None if none is.

        The block has `length` transitions after `first` earlier ones, and must not cross the end of warm-up. With
        `thin=3`, a block that starts the sampling stores its transitions 2, 5, 8 and so on.
        """
        if self.rows(first + length) == self.rows(first):
            return None
        earlier = first if first < self.warmup else first - self.warmup  # thinning counts afresh after warm-up
        return slice((-earlier - 1) % self.thin, length, self.thin)

    def size(self, transitions: int) -> int:
        """The bytes that the rows of so many transitions take."""
        arrays = [array for table in self.tables.values() for array in table.values()]
        of_a_draw = sum(array.itemsize * math.prod(array.shape[2:]) for array in arrays)
        return self.rows(transitions) * self._chains * of_a_draw

    def reserve(self, transitions: int) -> None:
        """Make room for the rows of so many transitions, or raise if memory would not hold them."""
        rows = self.rows(transitions)
        if rows <= self.tables["statistics"]["lp"].shape[1]:
            return
        require_memory(self.size(transitions), "the draws", FEWER_DRAWS)
        for table in self.tables.values():
            for name, old in table.items():
                grown = np.empty((self._chains, rows, *old.shape[2:]), old.dtype)
                grown[:, : old.shape[1]] = old
                table[name] = grown

    def write(self, start: int, tables: Tables) -> None:
        """Copy the rows of `tables` in, from row `start` on. They must have been reserved."""
        for kind, table in self.tables.items():
            for name, array in table.items():
                new = tables[kind][name]
                array[:, start : start + new.shape[1]] = new

    def read(self, start: int, stop: int) -> Tables:
        return {
            kind: {name: array[:, start:stop] for name, array in table.items()} for kind, table in self.tables.items()
        }
