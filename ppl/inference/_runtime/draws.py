"""The draws and statistics that a run stores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl._utils.memory import require_memory

STATISTICS: dict[str, type] = {
    "lp": float,
    "energy": float,
    "acceptance_rate": float,
    "step_size": float,
    "n_steps": int,
    "tree_depth": int,
    "diverging": bool,
    "reached_max_treedepth": bool,
}
FEWER_DRAWS = "store fewer variables with keep=, fewer draws with thin=, or drop large deterministic sites"
Tables = dict[str, dict[str, np.ndarray]]  # "values" and "statistics", each by name, indexed by chain and row


class Draws:
    """Rows for the stored transitions of warm-up, if any, and then for those of sampling."""

    def __init__(
        self,
        shapes: Mapping[str, Any],
        statistics: Mapping[str, type],
        chains: int,
        warmup: int,
        thin: int,
        save_warmup: bool,
    ) -> None:
        self._chains, self._thin, self._save_warmup = chains, thin, save_warmup
        self.set_warmup(warmup)
        require_memory(64 * chains, f"{chains} chains", "use fewer")
        self.tables: Tables = {
            "values": {name: np.empty((chains, 0, *shape.shape), shape.dtype) for name, shape in shapes.items()},
            "statistics": {name: np.empty((chains, 0), kind) for name, kind in statistics.items()},
        }

    def set_warmup(self, warmup: int) -> None:
        """Set the length of warm-up, which may change for as long as it is under way."""
        self._warmup, self.warmup_rows = warmup, warmup // self._thin if self._save_warmup else 0

    def rows(self, transitions: Any) -> Any:
        """How many rows are stored after so many transitions."""
        if isinstance(transitions, int):  # of any size
            return min(transitions // self._thin, self.warmup_rows) + max(transitions - self._warmup, 0) // self._thin
        during = np.minimum(transitions // self._thin, self.warmup_rows)
        return during + np.maximum(transitions - self._warmup, 0) // self._thin

    def stored_among(self, first: int, length: int) -> slice | None:
        """Which transitions of a block are stored, if any. A block lies within warm-up or after it."""
        stored = np.flatnonzero(np.diff(self.rows(first + np.arange(length + 1))))
        return slice(stored[0], stored[-1] + 1, self._thin) if len(stored) else None

    def size(self, transitions: int) -> int:
        """The bytes that the rows of so many transitions take."""
        arrays = [array for table in self.tables.values() for array in table.values()]
        return int(self.rows(transitions)) * self._chains * sum(a.itemsize * math.prod(a.shape[2:]) for a in arrays)

    def reserve(self, transitions: int) -> None:
        rows = int(self.rows(transitions))
        if rows <= self.tables["statistics"]["lp"].shape[1]:
            return
        require_memory(self.size(transitions), "the draws", FEWER_DRAWS)
        for table in self.tables.values():
            for name, old in table.items():
                grown = np.empty((self._chains, rows, *old.shape[2:]), old.dtype)
                grown[:, : old.shape[1]] = old
                table[name] = grown

    def write(self, start: int, tables: Tables, chains: slice = slice(None)) -> None:
        for kind, table in self.tables.items():
            for name, array in table.items():
                new = tables[kind][name]
                array[chains, start : start + new.shape[1]] = new

    def read(self, start: int, stop: int) -> Tables:
        return {kind: {name: a[:, start:stop] for name, a in table.items()} for kind, table in self.tables.items()}
