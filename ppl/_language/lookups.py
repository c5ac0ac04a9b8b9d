"""Which equations of a graph pick entries by an index, and where that index stood before JAX wrapped and stacked it."""

from typing import Any

from jax.lax import GatherScatterMode

from ppl._graph.graph import Equation, Graph, programs_of

LOOPS = ("scan", "while", "cond")
_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")


def lookups(graph: Graph, equation: Equation) -> list[tuple[int, int]]:
    """The index's variable and the size, for each axis along which an equation picks entries that must exist."""
    parameters = equation.params
    if equation.name == "gather":
        axes, variables = parameters["dimension_numbers"].start_index_map, equation.inputs[1:2]
    elif equation.name.startswith("scatter"):
        axes, variables = parameters["dimension_numbers"].scatter_dims_to_operand_dims, equation.inputs[1:2]
    elif equation.name in ("dynamic_slice", "dynamic_update_slice"):
        variables = equation.inputs[1 + (equation.name == "dynamic_update_slice") :]
        axes = range(len(variables))
    else:
        return []
    found, shape = (
        [each for variable in variables for each in _indices(graph, variable)],
        graph.types[equation.inputs[0]].shape,
    )
    pairs = zip(found, axes, strict=True) if len(axes) == len(found) and not _says_what_to_do(graph, equation) else ()
    return [(variable, shape[axis]) for variable, axis in pairs if _takes_one(graph, equation, axis)]


def has_lookups(equation: Equation) -> bool:
    """Whether any equation within this one is a lookup."""
    graphs = (Graph.of(program) for program in programs_of(equation.eqn))
    return any(lookups(graph, inner) or has_lookups(inner) for graph in graphs for inner in graph.equations)


def out_of_range(index: Any, size: int, is_row: bool = False) -> Any:
    """A −1 among codes stands for a missing label, but one by itself for the last entry."""
    return (index >= size) | (index < -size) | ((index == -1) & (is_row or index.ndim > 0))


def _indices(graph: Graph, variable: int) -> list[int]:
    equation = graph.producers.get(variable)
    if equation is not None and equation.name in _RESHAPES:
        return _indices(graph, equation.inputs[0])
    if equation is not None and _is_wrap(equation, graph.producers):
        return _indices(graph, equation.inputs[1])
    if (
        equation is not None
        and equation.name == "concatenate"
        and all(graph.types[s].shape[-1] == 1 for s in equation.inputs)
    ):
        return [index for part in equation.inputs for index in _indices(graph, part)]
    return [variable]


def _is_wrap(equation: Equation, producers: dict[int, Equation]) -> bool:
    """Whether this is JAX's `where(i < 0, i + size, i)`."""
    shifted = producers.get(equation.inputs[-1]) if equation.name == "select_n" else None
    return shifted is not None and shifted.name == "add" and equation.inputs[1] in shifted.inputs


def _takes_one(graph: Graph, equation: Equation, axis: int) -> bool:
    """Whether an index picks single entries along this axis, and is not the start of a slice."""
    parameters = equation.params
    if equation.name == "dynamic_update_slice":
        return graph.types[equation.inputs[1]].shape[axis] == 1
    if "slice_sizes" in parameters:
        return parameters["slice_sizes"][axis] == 1
    return axis in parameters["dimension_numbers"].inserted_window_dims


def _says_what_to_do(graph: Graph, equation: Equation) -> bool:
    """Out of range: by `mode="clip"`, or by a value to fill in. `mode="drop"` leaves the same trace as no mode."""
    parameters = equation.params
    if equation.name.startswith("scatter"):
        is_counting = graph.types[equation.inputs[0]].dtype.kind in "iub"  # as within jnp.repeat and jnp.unique
        return is_counting or parameters["mode"] == GatherScatterMode.CLIP
    if parameters.get("mode") == GatherScatterMode.CLIP:  # `vmap` makes a clipped slice of a[i], which keeps its axis
        return bool(parameters["dimension_numbers"].collapsed_slice_dims)
    fill = parameters.get("fill_value")
    return fill is not None and abs(fill) < 2**31 - 1  # the defaults are NaN and the extreme integers
