"""Speed up the gradient of `a[group]`, which adds many rows into few places.

Additions into one place wait for each other: on a CPU when the rows are sorted by group, on a GPU whenever
the groups are few. Dealing the rows out over several copies of the table, summed at the end, frees them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ppl._compiler.graph import Graph, Step

_ROWS_PER_PLACE = 4  # any fewer, and summing the copies costs more than they save


def with_spread_scatters(graph: Graph, max_copies: int) -> Callable[..., Any]:
    def apply(step: Step, *operands: Array) -> Any:
        if step.name == "scatter-add":
            table, index, updates = operands
            numbers, mode = (step.equation.params[name] for name in ("dimension_numbers", "mode"))
            copies = min(max_copies, len(index) // (_ROWS_PER_PLACE * max(1, table.size))) if index.ndim == 2 else 0
            if copies > 1 and updates.ndim == 1 and not numbers.operand_batching_dims:
                return table + _dealt_out(table, index, updates, numbers, mode, copies)
        return step.bind(*operands)

    return lambda *arguments: graph.run(apply, arguments)


def _dealt_out(table: Array, index: Array, updates: Array, numbers: Any, mode: Any, copies: int) -> Array:
    copy = (jnp.arange(len(index)) % copies).astype(index.dtype)[:, None]
    places = (0, *(axis + 1 for axis in numbers.scatter_dims_to_operand_dims))
    wider = lax.ScatterDimensionNumbers((), tuple(range(table.ndim + 1)), places)
    empty = jnp.zeros((copies, *table.shape), table.dtype)
    return lax.scatter_add(empty, jnp.concatenate([copy, index], axis=1), updates, wider, mode=mode).sum(0)
