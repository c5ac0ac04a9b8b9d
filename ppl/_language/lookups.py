"""Find the *lookups* of a graph: the equations that pick entries by an index.

JAX adds the size to a negative index, and stacks the indices of several axes. This finds each as the user wrote it.
A *variable* is the number by which a graph refers to one of its arrays.
"""

from jax.lax import GatherScatterMode

from ppl._graph.graph import Equation, Graph, programs_of
from ppl._utils.arrays import Numeric, Tensor, namespace

LOOPS = ("scan", "while", "cond")
_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")


def lookups(graph: Graph, equation: Equation) -> list[tuple[int, int]]:
    """A pair for each axis along which an equation picks single entries: the index's variable, and the axis' size.

    The list is empty if the equation is no lookup, or if it says itself what to do with an index out of range.
    """
    if equation.name == "gather":
        operands = equation.inputs[1:2]
        axes = equation.params["dimension_numbers"].start_index_map
    elif equation.name.startswith("scatter"):
        operands = equation.inputs[1:2]
        axes = equation.params["dimension_numbers"].scatter_dims_to_operand_dims
    elif equation.name in ("dynamic_slice", "dynamic_update_slice"):
        operands = equation.inputs[1:] if equation.name == "dynamic_slice" else equation.inputs[2:]
        axes = range(len(operands))
    else:
        return []
    indices = [index for operand in operands for index in _as_written(graph, operand)]
    if len(indices) != len(axes) or _allows_out_of_range(graph, equation):
        return []
    shape = graph.types[equation.inputs[0]].shape
    pairs = zip(indices, axes, strict=True)
    return [(index, shape[axis]) for index, axis in pairs if _takes_single_entries(graph, equation, axis)]


def has_lookups(equation: Equation) -> bool:
    """Whether there is a lookup, at any depth, in the programs that an equation holds, such as a loop's body."""
    graphs = (Graph.of(program) for program in programs_of(equation.eqn))
    return any(lookups(graph, inner) or has_lookups(inner) for graph in graphs for inner in graph.equations)


def out_of_range(index: Tensor, size: int, is_row: bool = False) -> Tensor:
    """Flags for the indices that point outside an array.

    A single −1 means the last entry, and is allowed. In an array of indices it is flagged, as pandas' code for a
    missing label. `is_row` says that a single index is one row of such an array, as within a `scan`.
    """
    is_among_codes = is_row or index.ndim > 0
    return (index >= size) | (index < -size) | ((index == -1) & is_among_codes)


def shifted(fetched: Tensor, shift: Numeric) -> Tensor:
    """What a lookup fetched, made different wherever `shift` is not 0: a flag is negated, and NaN becomes a number."""
    library = namespace(fetched, shift)
    other = ~fetched if fetched.dtype == bool else library.nan_to_num(fetched) + shift
    return library.where(shift != 0, other, fetched).astype(fetched.dtype)


def _as_written(graph: Graph, variable: int) -> list[int]:
    """The indices that the user wrote, one for each axis, from the operand that JAX made of them."""
    equation = graph.producers.get(variable)
    if equation is None:
        return [variable]
    if equation.name in _RESHAPES:
        return _as_written(graph, equation.inputs[0])
    if _is_wrap(graph, equation):
        return _as_written(graph, equation.inputs[1])
    if equation.name == "concatenate" and all(graph.types[part].shape[-1] == 1 for part in equation.inputs):
        return [index for part in equation.inputs for index in _as_written(graph, part)]
    return [variable]


def _is_wrap(graph: Graph, equation: Equation) -> bool:
    """Whether this is JAX's `where(i < 0, i + size, i)`."""
    if_negative = graph.producers.get(equation.inputs[-1]) if equation.name == "select_n" else None
    return if_negative is not None and if_negative.name == "add" and equation.inputs[1] in if_negative.inputs


def _takes_single_entries(graph: Graph, equation: Equation, axis: int) -> bool:
    """Whether an index picks single entries along this axis, and is not the start of a slice."""
    if equation.name == "dynamic_update_slice":
        return graph.types[equation.inputs[1]].shape[axis] == 1
    if "slice_sizes" in equation.params:
        return equation.params["slice_sizes"][axis] == 1
    return axis in equation.params["dimension_numbers"].inserted_window_dims


def _allows_out_of_range(graph: Graph, equation: Equation) -> bool:
    """Whether a lookup says what to do out of range, by `mode="clip"` or a value to fill in.

    `mode="drop"` leaves the same trace as no mode, so it cannot count. A scatter into integers or flags is always
    allowed, since JAX's own functions rely on its updates being dropped out of range.
    """
    is_clipped = equation.params.get("mode") == GatherScatterMode.CLIP
    if equation.name.startswith("scatter"):
        is_counting = graph.types[equation.inputs[0]].dtype.kind in "iub"  # as within jnp.repeat and jnp.unique
        return is_counting or is_clipped
    if is_clipped:  # `vmap` makes a clipped slice of a plain a[i], but that keeps its axis
        return bool(equation.params["dimension_numbers"].collapsed_slice_dims)
    fill = equation.params.get("fill_value")
    return fill is not None and abs(fill) < 2**31 - 1  # the defaults are NaN and the extreme integers
