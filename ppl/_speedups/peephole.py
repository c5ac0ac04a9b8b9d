"""Replace the equations of a gradient that XLA runs slowly by others with the same result."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ppl._graph.graph import Equation, Graph

_ROWS_PER_PLACE = 4  # any fewer, and summing the copies of a table costs more than they save
_TINY = 4
_ROWS_PER_COLUMN = 4  # of a tall matrix


def rewritten(graph: Graph, on_cpu: bool, is_shuffled: bool = False) -> Callable[..., Any] | None:
    """The graph as a quicker function, or None if there is nothing to replace."""
    copies = {
        equation.outputs: min(count, 4 if on_cpu else 1024)
        for equation in graph.equations
        if (count := _copies(graph, equation)) > 1
    }
    if on_cpu and is_shuffled:  # then additions seldom meet, unless the table is tiny
        copies = {outputs: count for outputs, count in copies.items() if graph.types[outputs[0]].size < _TINY}
    tall = {equation.outputs for equation in graph.equations if on_cpu and _is_tall_product(graph, equation)}
    precise = {equation.outputs for equation in graph.equations if on_cpu and _asks_for_precision(equation)}

    def run(*arguments: Any) -> Any:
        transposes: dict[int, Array] = {}  # by variable, so that the data is stored once

        def apply(equation: Equation, *operands: Array) -> Any:
            if equation.outputs in copies:
                return _dealt_out(equation, copies[equation.outputs], *operands)
            if equation.outputs in tall:
                matrix = int(operands[1].ndim == 2)
                return _by_columns(
                    transposes.setdefault(equation.inputs[matrix], operands[matrix].T), operands[1 - matrix]
                )
            if equation.outputs in precise:  # a CPU is so anyway, and far slower if it is asked
                return lax.dot_general_p.bind(*operands, **equation.params | {"precision": None})
            return equation.bind(*operands)

        return graph.run(apply, arguments)

    return run if copies or tall or precise else None


def _copies(graph: Graph, equation: Equation) -> int:
    """How many copies of its table an equation that adds rows into one could keep busy."""
    if equation.name != "scatter-add" or equation.params["dimension_numbers"].operand_batching_dims:
        return 0
    table, index, updates = (graph.types[variable] for variable in equation.inputs)
    is_plain = (index.ndim, updates.ndim) == (2, 1) and index.dtype.itemsize >= 4  # a narrower one cannot number them
    return updates.size // (_ROWS_PER_PLACE * max(1, table.size)) if is_plain else 0


def _dealt_out(equation: Equation, copies: int, table: Array, index: Array, updates: Array) -> Array:
    """The gradient of `a[group]`, which adds many rows into few places.

    Additions into one place wait for each other: on a CPU when the rows are sorted by group, on a GPU whenever
    the groups are few. Dealing the rows out over several copies of the table, summed at the end, frees them.
    """
    numbers, mode = (equation.params[name] for name in ("dimension_numbers", "mode"))
    copy = (jnp.arange(len(index)) % copies).astype(index.dtype)[:, None]
    places = (0, *(axis + 1 for axis in numbers.scatter_dims_to_operand_dims))
    wider = lax.ScatterDimensionNumbers((), tuple(range(table.ndim + 1)), places)
    empty = jnp.zeros((copies, *table.shape), table.dtype)
    return table + lax.scatter_add(empty, jnp.concatenate([copy, index], axis=1), updates, wider, mode=mode).sum(
        0, table.dtype
    )


def _asks_for_precision(equation: Equation) -> bool:
    return equation.name == "dot_general" and equation.params["precision"] == (lax.Precision.HIGHEST,) * 2


def _is_tall_product(graph: Graph, equation: Equation) -> bool:
    if equation.name != "dot_general" or not equation.params["dimension_numbers"][0][0]:
        return False
    vector, matrix = sorted((graph.types[variable] for variable in equation.inputs), key=lambda kind: kind.ndim)
    is_plain = (vector.ndim, matrix.ndim) == (1, 2) and vector.dtype == matrix.dtype == graph.types[
        equation.outputs[0]
    ].dtype
    return is_plain and matrix.shape[0] > _ROWS_PER_COLUMN * matrix.shape[1]


def _by_columns(transposed: Array, vector: Array) -> Array:
    """A vector times a tall matrix, along either axis. Stored by columns, it is vectorised along its long one."""
    factors = (vector, transposed) if len(vector) == len(transposed) else (transposed, vector)
    return jnp.matmul(*factors, precision=lax.Precision.DEFAULT)
