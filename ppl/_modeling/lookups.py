"""Which steps of a graph pick entries by an index, and where that index stood before JAX wrapped and stacked it."""

from typing import Any

from jax.lax import GatherScatterMode

from ppl._compiler.graph import Graph, Step, programs_of

LOOPS = ("scan", "while", "cond")
_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")


def lookups(graph: Graph, step: Step) -> list[tuple[int, int]]:
    """For each axis along which a step picks single entries that must exist: the index's slot, and the axis's size."""
    parameters = step.equation.params
    if step.name == "gather":
        axes, slots = parameters["dimension_numbers"].start_index_map, step.inputs[1:2]
    elif step.name.startswith("scatter"):
        axes, slots = parameters["dimension_numbers"].scatter_dims_to_operand_dims, step.inputs[1:2]
    elif step.name in ("dynamic_slice", "dynamic_update_slice"):
        slots = step.inputs[1 + (step.name == "dynamic_update_slice") :]
        axes = range(len(slots))
    else:
        return []
    found, shape = [each for slot in slots for each in _indices(graph, slot)], graph.types[step.inputs[0]].shape
    pairs = zip(found, axes, strict=True) if len(axes) == len(found) and not _says_what_to_do(graph, step) else ()
    return [(slot, shape[axis]) for slot, axis in pairs if _takes_one(graph, step, axis)]


def has_lookups(step: Step) -> bool:
    """Whether any step within this one is a lookup."""
    graphs = (Graph.of(program) for program in programs_of(step.equation))
    return any(lookups(graph, inner) or has_lookups(inner) for graph in graphs for inner in graph.steps)


def out_of_range(index: Any, size: int, is_row: bool = False) -> Any:
    """A −1 among codes stands for a missing label, but one by itself for the last entry."""
    return (index >= size) | (index < -size) | ((index == -1) & (is_row or index.ndim > 0))


def _indices(graph: Graph, slot: int) -> list[int]:
    step = graph.makers.get(slot)
    if step is not None and step.name in _RESHAPES:
        return _indices(graph, step.inputs[0])
    if step is not None and _is_wrap(step, graph.makers):
        return _indices(graph, step.inputs[1])
    if step is not None and step.name == "concatenate" and all(graph.types[s].shape[-1] == 1 for s in step.inputs):
        return [index for part in step.inputs for index in _indices(graph, part)]
    return [slot]


def _is_wrap(step: Step, makers: dict[int, Step]) -> bool:
    """Whether this is JAX's `where(i < 0, i + size, i)`."""
    shifted = makers.get(step.inputs[-1]) if step.name == "select_n" else None
    return shifted is not None and shifted.name == "add" and step.inputs[1] in shifted.inputs


def _takes_one(graph: Graph, step: Step, axis: int) -> bool:
    """Whether an index picks single entries along this axis, and is not the start of a slice."""
    parameters = step.equation.params
    if step.name == "dynamic_update_slice":
        return graph.types[step.inputs[1]].shape[axis] == 1
    if "slice_sizes" in parameters:
        return parameters["slice_sizes"][axis] == 1
    return axis in parameters["dimension_numbers"].inserted_window_dims


def _says_what_to_do(graph: Graph, step: Step) -> bool:
    """Out of range: by `mode="clip"`, or by a value to fill in. `mode="drop"` leaves the same trace as no mode."""
    parameters = step.equation.params
    if step.name.startswith("scatter"):
        is_counting = graph.types[step.inputs[0]].dtype.kind in "iub"  # as within jnp.repeat and jnp.unique
        return is_counting or parameters["mode"] == GatherScatterMode.CLIP
    if parameters.get("mode") == GatherScatterMode.CLIP:  # `vmap` makes a clipped slice of a[i], which keeps its axis
        return bool(parameters["dimension_numbers"].collapsed_slice_dims)
    fill = parameters.get("fill_value")
    return fill is not None and abs(fill) < 2**31 - 1  # the defaults are NaN and the extreme integers
