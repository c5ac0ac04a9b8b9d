"""Replace the equations of a gradient that a kind of device runs far too slowly, by others with the same result."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from ppl._graph.graph import Equation, Graph, trace
from ppl._utils.arrays import PyTree

_ROWS_PER_PLACE = 4  # in each copy of a table. With fewer, summing the copies costs more than they save
_MAX_COPIES = 1024  # the threads of one block of a GPU
_LEAST_SHORT = 5  # terms of a sum; fewer cost less to repeat than a kernel does to launch
_MOST_SHORT = 32  # a warp; XLA gives a longer sum a kernel of its own


def suited_to_device(graph: Graph, on_cpu: bool, *examples: PyTree) -> Graph:
    """The graph with its slow equations replaced, traced at these arguments; or the same graph if it has none.

    On a CPU, products no longer ask for the highest precision. On any other device, short sums are kept from being
    fused, and scatter-adds into small tables are spread over copies of the table.
    """

    def replacement(equation: Equation) -> Callable[..., PyTree] | None:
        """What to run in place of an equation, or None to run it as it is."""
        if on_cpu:
            return partial(_at_default_precision, equation) if _asks_for_precision(equation) else None
        if _is_short_sum(graph, equation):
            return lambda *operands: lax.optimization_barrier(equation.bind(*operands))
        copies = _copies(graph, equation)
        return partial(_dealt_out, equation, copies) if copies > 1 else None

    def apply(equation: Equation, *operands: Array) -> PyTree:
        return (replacement(equation) or equation.bind)(*operands)

    if not any(map(replacement, graph.equations)):
        return graph
    return trace(lambda *arguments: graph.run(apply, arguments), *examples)


def _asks_for_precision(equation: Equation) -> bool:
    """Whether it is a product at the highest precision. A CPU gives that unasked, and is far slower if it is asked."""
    return equation.name == "dot_general" and equation.params["precision"] == (lax.Precision.HIGHEST,) * 2


def _at_default_precision(equation: Equation, *operands: Array) -> Array:
    return lax.dot_general_p.bind(*operands, **equation.params | {"precision": None})


def _is_short_sum(graph: Graph, equation: Equation) -> bool:
    """Whether an equation adds up only a few numbers, as over the levels of a small factor.

    For a GPU, XLA repeats such a sum within each kernel that reads it, so the code for sums of sums multiplies. One
    kernel of the gradient for the InstEval data took 25 s to compile, because of sums over its 14 departments.
    `suited_to_device` puts a barrier after the sum, which keeps it in a kernel of its own.
    """
    return equation.name == "reduce_sum" and _LEAST_SHORT <= graph.types[equation.inputs[0]].size <= _MOST_SHORT


def _copies(graph: Graph, equation: Equation) -> int:
    """For a scatter-add of rows into a table, how many copies of the table `_dealt_out` should use. Else it is 0."""
    if equation.name != "scatter-add" or equation.params["dimension_numbers"].operand_batching_dims:
        return 0
    table, index, updates = (graph.types[variable] for variable in equation.inputs)
    if (index.ndim, updates.ndim) != (2, 1) or index.dtype.itemsize < 4:  # a narrower index cannot number the copies
        return 0
    return min(updates.size // (_ROWS_PER_PLACE * max(1, table.size)), _MAX_COPIES)


def _dealt_out(equation: Equation, copies: int, table: Array, index: Array, updates: Array) -> Array:
    """A scatter-add of many rows into few places, such as the gradient of `a[group]`, by way of copies of the table.

    On a GPU, additions into one place wait for each other. Dealing the rows out over copies of the table frees them.
    """
    copy_of_row = (jnp.arange(len(index)) % copies).astype(index.dtype)
    axes = equation.params["dimension_numbers"].scatter_dims_to_operand_dims
    numbers = lax.ScatterDimensionNumbers((), tuple(range(table.ndim + 1)), (0, *(axis + 1 for axis in axes)))
    empty = jnp.zeros((copies, *table.shape), table.dtype)
    places = jnp.column_stack([copy_of_row, index])
    tables = lax.scatter_add(empty, places, updates, numbers, mode=equation.params["mode"])
    return table + tables.sum(0, table.dtype)
