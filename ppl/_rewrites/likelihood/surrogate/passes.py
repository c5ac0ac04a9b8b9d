"""Passes over a regression's rows, in blocks that the cores share. BLAS makes η, and a compiled kernel does the rest.

The blocks depend on the data alone, so the rounding does not depend on the number of cores.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.cache import lower
from ppl._graph.graph import WRAPPERS, Graph, trace
from ppl._graph.recent import traced
from ppl._graph.rows import is_resizable, resized, resized_inputs
from ppl._rewrites.likelihood.surrogate.regression import Regression
from ppl._speedups.blocks import aligned_empty
from ppl._speedups.cells import Cells, find_cells
from ppl._speedups.logarithms import log, with_quick_logs
from ppl._utils.threads import side_by_side

BLOCK = 2**13  # rows
TERM_COST = 12  # of a row's term, in columns
_BLOCK_NUMBERS = 2**18  # of η, for all the points of a pass
_ROWS_IN_A_LOG, _ROWS_IN_A_CELL = 16, 4
Result = TypeVar("Result")


class Table(NamedTuple):
    """Some rows of a regression. η = offset + ones × level + dense @ coefficients + Σ loadings × effects[codes]."""

    offset: np.ndarray
    ones: np.ndarray  # or zeros, if the model has no level
    dense: np.ndarray
    codes: np.ndarray  # by row and factor, into all the effects
    loadings: np.ndarray
    weights: np.ndarray
    data: list[np.ndarray]

    @classmethod
    def of(cls, regression: Regression, weights: np.ndarray) -> "Table":
        design, size = regression.design, len(weights)
        matrices = design.matrices or [np.zeros((size, 0))]
        codes, loadings = np.empty((size, len(design.tables)), np.int32), np.ones((size, len(design.tables)))
        for number, table in enumerate(design.tables):
            codes[:, number] = table.codes + sum(each.size for each in design.tables[:number])
            loadings[:, number] = 1 if table.column is None else table.column
        dense = np.asarray(matrices[0] if len(matrices) == 1 else np.hstack(matrices), float)
        offset, ones = np.broadcast_to(design.offset, size), np.broadcast_to(float(bool(design.level)), size)
        return cls(offset, ones, dense, codes, loadings, weights, regression.data)

    def rows(self, which: Any) -> "Table":
        return jax.tree.map(lambda array: array[which], self)

    def cells(self) -> Cells | None:
        """The groups of rows that have the same effects, if they are few enough to be worth taking once."""
        size = len(self.weights)
        return find_cells([self.codes, self.loadings], size, size / _ROWS_IN_A_CELL) if self.codes.size else None


class Kernels:
    """A regression's terms, differentiated, for any number of rows."""

    def __init__(self, regression: Regression, table: Table, shared: int) -> None:
        def total(predictor: Array, vector: Array, weights: Array, data: Sequence[Array]) -> tuple[Array, Array]:
            terms = jnp.where(weights == 0, 0, weights * regression.terms(predictor, vector, data))
            return terms.sum(), terms

        def derivatives(*arguments: Any) -> tuple[Array, Array, Array]:
            slopes, terms = jax.grad(total, (0, 1), has_aux=True)(*arguments)
            return terms, *slopes

        self._size, self._compiled = len(table.weights), cache(self._compile)
        self._whole = trace(derivatives, table.weights, np.zeros(shared), table.weights, table.data, inline=WRAPPERS)
        self.is_resizable = is_resizable(self._whole, self._size)
        self.is_binary = regression.is_binary and bool(np.isin(table.weights, (0, 1)).all())

    def for_rows(self, length: int) -> Graph:
        """From η, the shared values, the weights and the data: to the terms, and their slopes in the first two."""
        examples = resized_inputs(self._whole, self._size, length)
        return trace(resized(self._whole, self._size, length), *examples)

    def derivatives(self) -> Callable[..., Any]:
        """`for_rows`, compiled for a block."""
        return self._compiled(BLOCK, 0)

    def totals(self, length: int, points: int) -> Callable[..., Any]:
        """From η less the levels, the levels and the shared values, with the points last: to the sum at each point."""
        return self._compiled(length, points)

    def _compile(self, length: int, points: int) -> Callable[..., Any]:
        graph = self.for_rows(length)
        examples = graph.shapes(graph.inputs)
        if not points:
            return compiled(graph, examples)
        sums = _binary_sums if self.is_binary else partial(_sums, graph.only(graph.outputs[0]))

        def totals(predictors: Array, levels: Array, *others: Array) -> Array:
            return lax.optimization_barrier(sums(predictors + levels, *others)).sum(0)

        predictors, vectors = (jax.ShapeDtypeStruct((*kind.shape, points), kind.dtype) for kind in examples[:2])
        return compiled(totals, [predictors, jax.ShapeDtypeStruct((points,), predictors.dtype), vectors, *examples[2:]])


def _sums(terms: Graph, predictors: Array, vectors: Array, *data: Array) -> Array:
    return jax.vmap(lambda *unknowns: with_quick_logs(terms)(*unknowns, *data), 1, 1)(predictors, vectors)


def _binary_sums(predictors: Array, _vectors: Array, weights: Array, successes: Array, _trials: Array) -> Array:
    """log(1 + exp η) = max(η, 0) + log(1 + exp −|η|). Many rows share one log, as their product cannot overflow."""
    linear: Any = 0.0
    product: Any = 1.0
    parts = (jnp.split(each, _ROWS_IN_A_LOG) for each in (predictors, weights[:, None], successes[:, None]))
    for eta, weight, y in zip(*parts, strict=True):  # XLA fuses these into one pass, as it would not a reduction
        linear += weight * (y * eta - jnp.maximum(eta, 0))
        product *= 1 + weight * jnp.exp(-abs(eta))
    return linear - log(product)


def compiled(function: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}  # the blocks have the cores already
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        graph = trace(function, *examples)
        return traced.get(("rows", graph.key), lambda: lower("rows", graph, examples)(options))


def on_cpu(arrays: Any) -> Any:
    with jax.enable_x64(True):
        return jax.device_put(arrays, jax.local_devices(backend="cpu")[0])


class _Scratch(threading.local):
    """Each thread writes a block's numbers into the same memory, since fresh pages would cost as much as the
    arithmetic.
    """

    @cached_property
    def _memory(self) -> np.ndarray:
        return aligned_empty((_BLOCK_NUMBERS,), float)

    def array(self, shape: tuple[int, int], dtype: Any) -> np.ndarray:
        return self._memory.view(dtype)[: shape[0] * shape[1]].reshape(shape)


scratch, _spare = _Scratch(), _Scratch()


class Block:
    def __init__(self, table: Table, start: int, length: int, effects: int) -> None:
        self.rows = slice(start, min(start + length, len(table.weights)))
        self.table, self._length, self._effects = table.rows(self.rows), length, effects
        self.count = len(self.table.weights)
        self._has_offset = self.table.offset.any()

    def padded(self, array: np.ndarray) -> np.ndarray:
        """The padding repeats the last row, on which nothing new can go wrong."""
        spare = self._length - self.count
        return np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1), "edge") if spare else array

    @cached_property
    def data(self) -> list[Array]:
        weights = np.pad(self.table.weights, (0, self._length - self.count))
        return on_cpu([weights, *map(self.padded, self.table.data)])

    @cached_property
    def sparse(self) -> Any:
        from scipy.sparse import csr_array

        starts = np.arange(self.count + 1, dtype=np.int32) * self.table.codes.shape[1]
        return csr_array((self.table.loadings.ravel(), self.table.codes.ravel(), starts), (self.count, self._effects))

    @cached_property
    def _cells(self) -> tuple[Any, np.ndarray] | None:
        """If many rows have the same effects: the distinct rows of `sparse`, and which of them each row has."""
        cells = self.table.cells()
        return (self.sparse[cells.examples], cells.codes) if cells else None

    def without_level(self, matrix: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """With `out`, for a pass that is made again and again."""
        columns = self.table.dense.shape[1]
        product = np.matmul(self.table.dense.astype(matrix.dtype, copy=False), matrix[1 : 1 + columns], out=out)
        effects = matrix[1 + columns : 1 + columns + self._effects]
        if out is not None and self._cells:
            distinct, codes = self._cells
            by_cell = (distinct @ effects).astype(out.dtype, copy=False)
            product += np.take(by_cell, codes, 0, _spare.array(out.shape, out.dtype), "clip")
        elif self._effects:
            product += self.sparse @ effects
        return product

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """The design times the leading rows of a matrix."""
        return self.without_level(matrix) + self.table.ones[0] * matrix[0]

    def predictors(self, points: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """η less the level, by row and point."""
        product = self.without_level(points, out)
        return np.add(product, self.table.offset[:, None], out=product) if self._has_offset else product

    def predictor(self, point: np.ndarray) -> np.ndarray:
        return self.times(point[:, None])[:, 0] + self.table.offset

    def transposed(self, by_row: np.ndarray) -> np.ndarray:
        """The transposed design times a matrix."""
        return np.vstack([self.table.ones[0] * by_row.sum(0), self.table.dense.T @ by_row, self.sparse.T @ by_row])

    def gram(self, weights: np.ndarray) -> np.ndarray:
        left = self.transposed(np.column_stack([weights * self.table.ones, weights[:, None] * self.table.dense]))
        corner = (
            (self.sparse.T @ self.sparse.multiply(weights[:, None])).toarray() if self._effects else np.zeros((0, 0))
        )
        return np.hstack([left, np.vstack([left[left.shape[1] :].T, corner])])


class Expansion(NamedTuple):
    """A log likelihood about a point, from its slopes at a step either side, as at Gauss and Hermite's three nodes."""

    value: float
    slope: np.ndarray  # averaged over the nodes
    information: np.ndarray  # the negative Hessian
    row_information: float  # the mean size of a row's curvature in η
    misfits: np.ndarray  # by row, how far its term is from a quadratic over the nodes


class Passes:
    """Points are vectors of features: the coefficients of the design, and then the shared values."""

    def __init__(self, table: Table, kernels: Kernels, effects: int) -> None:
        self.table, self._kernels, self._effects = table, kernels, effects
        self.is_binary = kernels.is_binary
        self.coefficients, self.size = 1 + table.dense.shape[1] + effects, len(table.weights)
        self._blocks = cache(lambda length: [Block(table, n, length, effects) for n in range(0, self.size, length)])

    def of_rows(self, which: np.ndarray) -> "Passes":
        return Passes(self.table.rows(which), self._kernels, self._effects)

    def without(self, rows: np.ndarray) -> "Passes":
        weights = np.array(self.table.weights)
        weights[rows] = 0
        return Passes(self.table._replace(weights=weights), self._kernels, self._effects)

    def map(self, function: Callable[[Block], Result], length: int = BLOCK) -> list[Result]:
        def run(block: Block) -> Result:
            with jax.enable_x64(True), np.errstate(all="ignore"):
                return function(block)

        return list(side_by_side.map(run, self._blocks(length)))

    def totals(self, points: np.ndarray, width: int) -> np.ndarray:
        """The log likelihood at each point. A pass takes `width` of them, and rounds alike whatever the others are."""
        length = min(_BLOCK_NUMBERS // width, 2 ** self.size.bit_length() // 2)
        kernel = self._kernels.totals(length, width)

        def one_pass(some: np.ndarray) -> np.ndarray:
            columns = np.ascontiguousarray(np.resize(some, (width, some.shape[1])).T)
            others = on_cpu((self.table.ones[0] * columns[0], columns[self.coefficients :]))

            def total(block: Block) -> np.ndarray:
                out = scratch.array((block.count, width), float)
                return np.asarray(kernel(block.padded(block.predictors(columns, out)), *others, *block.data))

            return np.nan_to_num(np.sum(self.map(total, length), 0), nan=-np.inf, neginf=-np.inf)

        found = [one_pass(points[start : start + width]) for start in range(0, len(points), width)]
        return np.concatenate(found)[: len(points)]

    def norms(self, matrix: np.ndarray) -> np.ndarray:
        """By row, the length of the design times a matrix: the sd of η, if that is a root of a covariance."""
        return np.concatenate(self.map(lambda block: np.linalg.norm(block.times(matrix), axis=1)))

    def design_rows(self, which: np.ndarray) -> np.ndarray:
        return Block(self.table.rows(which), 0, len(which), self._effects).times(np.eye(self.coefficients))

    @cached_property
    def squares(self) -> np.ndarray:
        """Each column's sum of squares."""
        dense, codes, loadings = self.table.dense, self.table.codes, self.table.loadings
        by_effect = np.bincount(codes.ravel(), loadings.ravel() ** 2, self._effects)
        return np.concatenate([[self.size], np.einsum("ij,ij->j", dense, dense), by_effect])

    def expansion(self, point: np.ndarray, row_steps: Any, shared_steps: np.ndarray) -> Expansion:
        kernel, shared = self._kernels.derivatives(), point[self.coefficients :]
        row_steps = np.broadcast_to(np.where(self.table.weights == 0, 1e-300, row_steps), self.size)

        def expand(block: Block) -> tuple[Any, ...]:
            predictor, step = block.predictor(point), row_steps[block.rows]

            def at(by_row: Any, by_shared: Any) -> list[np.ndarray]:
                found = kernel(block.padded(predictor + by_row), shared + by_shared, *block.data)
                return [np.asarray(found[0])[: block.count], np.asarray(found[1])[: block.count], np.asarray(found[2])]

            terms, slopes, shared_slope = at(0, 0)
            moves = [(step, 0), *((0, move) for move in np.diag(shared_steps))]
            pairs = [(at(*move), at(-move[0], -move[1])) for move in moves]
            bends = [up[1] + down[1] - 2 * slopes for up, down in pairs]
            shared_bend = sum(up[2] + down[2] - 2 * shared_slope for up, down in pairs)
            falls = [
                (down[1] - up[1]) / (2 * size) for (up, down), size in zip(pairs, [step, *shared_steps], strict=True)
            ]
            corner = np.array([down[2] - up[2] for up, down in pairs])[1:] / (2 * shared_steps[:, None])
            products = block.transposed(np.column_stack([slopes + sum(bends) / 6, *falls[1:]]))
            information = np.block(
                [[block.gram(falls[0]), products[:, 1:]], [products[:, 1:].T, (corner + corner.T) / 2]]
            )
            quartic = pairs[0][0][0] + pairs[0][1][0] - 2 * terms + falls[0] * step**2
            slope = np.concatenate([products[:, 0], shared_slope + shared_bend / 6])
            return terms.sum(), slope, information, abs(falls[0]).sum(), abs(bends[0]) * step + abs(quartic)

        *parts, misfits = zip(*self.map(expand), strict=True)
        value, slope, information, curvature = (np.sum(each, 0) for each in parts)
        return Expansion(value, slope, information, curvature / self.size, np.concatenate(misfits))
