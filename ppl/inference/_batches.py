"""Compiled programs that run a target's gradient or its record at many positions in each call.

A *row* here is one position, and a *chunk* is the rows that are vectorised together. The *record* of a position holds
the values that a fit stores for it. The *centring* holds the tuned parameters of the reparameterisations.
A *target* is a model as a log density of one flat vector, and a *graph* is a traced program. Large data may be cut into
*parts*, whose results add up. The *header* is the count of rows and the centring, packed into one vector.
"""

import math
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.callbacks import running_model
from ppl._graph.graph import Graph
from ppl._graph.vectorising import safe_to_vectorise
from ppl._target import Centring, Record
from ppl._utils.arrays import PyTree, row, with_row
from ppl._utils.threads import side_by_side
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement
from ppl.inference._programs import compile_once

_WORKING_NUMBERS = 2**24  # what the largest array may hold, over the rows that are taken at once: 128 MB
_TABLE_NUMBERS = 2**24  # the most numbers in the records that one call of a `TableRecorder` returns


def for_each_row(function: Callable[[Array], PyTree], rows: Array, count: Array, chunk: int) -> PyTree:
    """A function at the first `count` rows, `chunk` at a time. The other rows of the results may hold anything.

    With chunks of 1, a row's rounding does not depend on its place. `chunk` must divide the number of rows.
    """
    if chunk == len(rows) > 1:
        return jax.vmap(function)(rows)
    chunks = rows if chunk == 1 else rows.reshape(-1, chunk, rows.shape[1])
    of_chunk = jax.jit(function if chunk == 1 else jax.vmap(function), inline=True)  # so that it is traced once

    def write_chunk(index: Array, tables: PyTree) -> PyTree:
        results = of_chunk(row(chunks, index))
        return jax.tree.map(lambda table, result: with_row(table, index, result), tables, results)

    result_types = of_chunk.eval_shape(chunks[0])
    empty = jax.tree.map(lambda each: lax.empty((len(chunks), *each.shape), each.dtype), result_types)
    if chunk == 1:
        return lax.fori_loop(0, count, write_chunk, empty)
    tables = lax.fori_loop(0, (count + chunk - 1) // chunk, write_chunk, empty)
    return jax.tree.map(lambda table: table.reshape(len(rows), *table.shape[2:]), tables)


def chunk_for(graph: Graph, rows: int) -> int:
    """How many of so many rows to take at once: the most that divide them, and whose working arrays fit."""
    most = max(1, _WORKING_NUMBERS // max(1, graph.largest()))
    return next(chunk for chunk in range(min(most, rows), 0, -1) if rows % chunk == 0)


def summed(parts: list[PyTree]) -> PyTree:
    """The sum of pytrees, leaf by leaf."""
    return jax.tree.map(lambda first, *others: sum(others, first), *parts)


def concatenated(batches: list[PyTree], positions: np.ndarray) -> PyTree:
    """The results of some batches of rows, with the leading axes of the positions that they came from."""

    def whole(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts).reshape(positions.shape[:-1] + parts[0].shape[1:])

    return jax.tree.map(whole, *batches)


@dataclass(frozen=True)
class PlacedGraph:
    """A graph of (data, x, centring), and its data on the device."""

    name: str
    graph: Graph
    parts: list[PyTree]  # the data, or that of each part of the rows, whose results add up
    unpack: Callable[[PyTree], PyTree]  # from a part to the data that the graph takes
    header: Packing  # of a count of rows, and the centring
    placement: Placement
    is_cached: bool

    def compile(
        self, key: Hashable, program: Callable[..., PyTree], examples: tuple[PyTree, ...]
    ) -> Future[Callable[..., PyTree]]:
        """Start to compile `program(data, *examples)`. `key` is what else it depends on than the graph."""
        key = (self.graph.key, self.header.key, key) if self.is_cached else object()
        return compile_once(self.name, key, program, self.parts[0], examples, self.placement)

    def at_rows(self, data: PyTree, header: Array, rows: Array, chunk: int, then: Callable[..., PyTree]) -> PyTree:
        """Within a program, run the graph at each row that the header counts, and pass each result through `then`."""
        function = self.graph if chunk == 1 else safe_to_vectorise(self.graph)

        def at(x: Array) -> PyTree:
            _, centring = self.header.unpack(header)
            return then(function(self.unpack(data), x, centring))

        return for_each_row(at, rows.astype(self.placement.dtype), header[0].astype(np.int32), chunk)


class BatchedGraph:
    """A graph at positions that are on the host, `size` in each call.

    Each argument and each result of a call costs a transfer. So all that changes goes in one vector, and the results
    of each type come in one table.
    """

    def __init__(self, placed: PlacedGraph, dim: int, size: int, chunk: int) -> None:
        self._placed = placed
        self._dim = dim
        self._size = size
        self._chunk = chunk
        kinds, self._structure = jax.tree.flatten(placed.graph.shapes(placed.graph.outputs))
        self._tables = _packings_by_type(kinds)
        examples = placed.placement.shared_types((np.zeros(placed.header.size + size * dim),))
        self.compiling = placed.compile(chunk, self._program, examples)

    def __call__(
        self, positions: np.ndarray, centring: Centring, part: Callable[[PyTree], PyTree] = lambda whole: whole
    ) -> PyTree:
        """The results at positions with any leading axes. `part` picks what to keep of each batch's results."""
        rows = positions.reshape(-1, self._dim)
        starts = range(0, len(rows), self._size)
        with running_model():
            batches = [self._batch(rows[start : start + self._size], centring, part) for start in starts]
        return concatenated(batches, positions)

    def _program(self, data: PyTree, given: Array) -> list[Array]:
        """What is compiled. `given` is the header and then the rows, and the result is a table for each type."""

        def packed(results: PyTree) -> list[Array]:
            leaves = jax.tree.leaves(results)
            return [packing.pack_traced([leaves[place] for place in places]) for packing, places in self._tables]

        rows = given[self._placed.header.size :].reshape(self._size, self._dim)
        return self._placed.at_rows(data, given, rows, self._chunk, packed)

    def _batch(self, rows: np.ndarray, centring: Centring, part: Callable[[PyTree], PyTree]) -> PyTree:
        """The results at up to `size` rows, added up over the parts of the data."""
        header = self._placed.header
        given = np.zeros(header.size + self._size * self._dim)
        given[: header.size] = header.pack((len(rows), centring))
        given[header.size : header.size + rows.size] = rows.ravel()
        call = partial(self._call, given, len(rows))
        if len(self._placed.parts) == 1:
            return part(call(self._placed.parts[0]))
        with np.errstate(all="ignore"):
            return part(summed(list(side_by_side.map(call, self._placed.parts))))

    def _call(self, given: np.ndarray, count: int, data: PyTree) -> PyTree:
        """Run the program on one part of the data, and unpack the results of the first `count` rows."""
        with jax.enable_x64(True):
            tables = self.compiling.result()(data, given)
        leaves: dict[int, np.ndarray] = {}
        for table, (packing, places) in zip(tables, self._tables, strict=True):
            leaves.update(zip(places, packing.unpack(np.asarray(table)[:count], typed=False), strict=True))
        return jax.tree.unflatten(self._structure, [leaves[place] for place in sorted(leaves)])


def _packings_by_type(kinds: list[jax.ShapeDtypeStruct]) -> list[tuple[Packing, list[int]]]:
    """For each dtype, a packing of the results that have it, and their indices in `kinds`.

    The scalars come first in each packing, since XLA can then join them in one kernel.
    """
    places: dict[np.dtype, list[int]] = {}
    for place in sorted(range(len(kinds)), key=lambda place: kinds[place].size != 1):
        places.setdefault(kinds[place].dtype, []).append(place)
    return [(Packing([kinds[place] for place in own], dtype), own) for dtype, own in places.items()]


class TableRecorder:
    """Turns a sampler's table of positions into records on its device, so that only stored values go to the host.

    The graph gives a `Record`. Tables are by chain, transition and coordinate, and have the type of the example.
    """

    def __init__(self, placed: PlacedGraph, example: Array, thin: int) -> None:
        self._placed = placed
        self._thin = thin
        chains, capacity, _ = example.shape
        numbers_in_a_draw = sum(kind.size for kind in jax.tree.leaves(placed.graph.shapes(placed.graph.outputs)))
        affordable = max(1, _TABLE_NUMBERS // (chains * numbers_in_a_draw))
        self._draws = min(math.ceil(capacity / thin), affordable)  # of each chain, in one call
        table = jax.ShapeDtypeStruct(example.shape, example.dtype, sharding=example.sharding)
        header = placed.placement.shared_types(np.zeros(placed.header.size + 1))
        self._compiling = placed.compile(thin, self._program, (header, table))

    def __call__(self, table: Array, kept: slice, centring: Centring) -> Record:
        """The records of the kept transitions, by chain and draw."""
        transitions = range(kept.start, kept.stop, kept.step)
        starts = range(0, len(transitions), self._draws)
        with running_model():
            batches = [self._batch(table, transitions[start : start + self._draws], centring) for start in starts]
        return jax.tree.map(lambda *parts: np.concatenate(parts).swapaxes(0, 1), *batches)

    def _program(self, data: PyTree, header: Array, table: Array) -> Record:
        """What is compiled: the records of every `thin`th transition, in rows by draw and then chain.

        The header has one more number at its end, which is the first transition to record.
        """
        transitions = header[-1].astype(np.int32) + self._thin * np.arange(self._draws, dtype=np.int32)
        rows = jnp.take(table, transitions, axis=1, mode="clip").swapaxes(0, 1).reshape(-1, table.shape[-1])
        return self._placed.at_rows(data, header, rows, chunk_for(self._placed.graph, len(rows)), lambda whole: whole)

    def _batch(self, table: Array, transitions: range, centring: Centring) -> Record:
        """The records of some transitions, from one call, by draw and then chain."""
        chains = len(table)
        count = chains * len(transitions)
        header = np.append(self._placed.header.pack((count, centring)), transitions.start)
        with jax.enable_x64(True):
            record = self._compiling.result()(self._placed.parts[0], header, table)
        by_draw = len(transitions), chains
        return jax.tree.map(lambda rows: np.asarray(rows)[:count].reshape(by_draw + rows.shape[1:]), record)
