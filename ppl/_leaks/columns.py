"""An array or a column among a model's arguments, whose values can be moved about whatever their type."""

from functools import cached_property
from typing import Any

import numpy as np

from ppl._matching.probing import covers
from ppl._utils.arrays import Shape

_COMPARED = 300  # cells; so many agree in rank by chance only if one column all but decides the other


def is_movable(value: object) -> bool:
    """Whether it is a dense array or a list. A single number or a sparse matrix has no cells to move."""
    is_array = hasattr(value, "__array__") and getattr(value, "shape", None) != ()
    return is_array or isinstance(value, list | tuple | range)


def last_entries(shape: Shape) -> tuple[slice, ...]:
    """Where an outcome of this shape lies in its column: at the end of each axis, since a lag leaves out the first."""
    return tuple(slice(-size, None) for size in shape)


class MovableColumn:
    """One of a model's arguments or a column of one, with the moves that can be made of it.

    A cell is a position in the flattened array. A move gives, for each cell, the cell whose value it takes.
    Missing values stay where they are. In an array of several axes, values move along one `axis` alone, so each of
    its columns keeps its own values. That is the longest, unless it is set before the first move.
    """

    def __init__(self, original: Any) -> None:
        self.original = original
        is_plain = isinstance(original, list | tuple)
        array = np.array(original, object) if is_plain else np.asarray(original)
        self.shape = array.shape
        self.values = array.ravel()
        self.axis = int(np.argmax(self.shape))

    @cached_property
    def cells(self) -> np.ndarray:
        """The cells that are not missing."""
        import pandas as pd

        is_masked = np.ma.getmaskarray(self.original).ravel() if np.ma.isMaskedArray(self.original) else False
        return np.flatnonzero(~(pd.isna(self.values) | is_masked))

    @cached_property
    def _lanes(self) -> np.ndarray:
        """The lane of each cell: a number that the cells along `axis` share. Values stay in their lane."""
        firsts = np.arange(self.values.size).reshape(self.shape).take([0], self.axis)
        return np.broadcast_to(firsts, self.shape).ravel()

    def shuffle(self, cells: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """The move in which these cells pass their values round one random cycle in each lane."""
        cells = generator.permutation(cells)
        by_lane = self._lanes[cells].argsort(kind="stable")
        cells = cells[by_lane]
        lanes = self._lanes[cells]
        is_last = np.diff(lanes, append=-1) != 0
        first_of_lane = np.searchsorted(lanes, lanes)
        following = np.where(is_last, first_of_lane, np.arange(len(cells)) + 1)
        move = np.arange(self.values.size)
        move[cells] = cells[following]
        return move

    def pair(self, cells: np.ndarray, generator: np.random.Generator, first: int | None = None) -> np.ndarray:
        """Two of these cells whose values differ and can be swapped; or one, if it has no such partner."""
        first = generator.choice(cells) if first is None else first
        is_in_lane = self._lanes[cells] == self._lanes[first]
        differs = self.values[cells] != self.values[first]
        partners = cells[is_in_lane & differs]
        return np.append(first, generator.permutation(partners)[:1])

    def changed_by(self, move: np.ndarray) -> np.ndarray:
        """Flags for the cells that get another value."""
        flags = np.zeros(self.values.size, bool)
        sources = move[self.cells]
        flags[self.cells] = self.values[sources] != self.values[self.cells]
        return flags

    def moved(self, move: np.ndarray) -> object:
        """The column after a move, of its own type and with its labels in place."""
        column = self.original
        values = self.values[move].reshape(self.shape)
        if isinstance(column, list | tuple | range):
            return values.tolist()
        if hasattr(column, "dims"):  # xarray
            return column.copy(data=values)
        if hasattr(column, "iloc"):  # pandas
            if len(self.shape) == 1:
                return column.iloc[move].set_axis(column.index)
            return type(column)(values, column.index, column.columns)
        if hasattr(column, "gather"):  # polars
            return column.gather(move) if len(self.shape) == 1 else type(column)(values)
        return column.take(move) if len(self.shape) == 1 else column.ravel()[move].reshape(self.shape)

    def ranks_like(self, outcome: np.ndarray) -> bool:
        """Whether its end is the outcome, or rises with it as the argument of a log does, in some first cells."""
        import pandas as pd

        if not outcome.size or not covers(self.shape, outcome.shape):
            return False
        end = last_entries(outcome.shape)
        is_present = np.zeros(self.shape, bool)
        is_present.flat[self.cells] = True
        compared = np.flatnonzero(is_present[end])[:_COMPARED]
        numbers = pd.Series(self.values.reshape(self.shape)[end].flat[compared]).infer_objects().to_numpy()
        if numbers.dtype.kind not in "biuf":
            return False
        _, ranks = np.unique(numbers, return_inverse=True)
        _, outcome_ranks = np.unique(outcome.flat[compared], return_inverse=True)
        return bool(ranks.any()) and np.array_equal(ranks, outcome_ranks)

    @property
    def is_sorted(self) -> bool:
        """Whether its values, which must be numbers, never fall or never rise."""
        steps = np.diff(self.values[self.cells].astype(float))
        return bool((steps >= 0).all() or (steps <= 0).all())
