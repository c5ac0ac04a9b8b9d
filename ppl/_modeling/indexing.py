"""Find indices that point outside a parameter, which JAX would clamp, wrap or drop in silence.

The check reads the traced program: for every lookup that the user wrote it follows the index back to their own array.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.lax import GatherScatterMode

from ppl._compiler import host
from ppl._compiler.graph import WRAPPERS, Graph, Step, is_library_file
from ppl._errors import ModelError, at, first

_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
_INDEXING = ("array_methods", "indexing", "scatter", "slicing")  # JAX's files for a[i], a.at[i], take and segment_sum
Lookup = Callable[[int], np.ndarray | None]


def check_indices(graph: Graph) -> None:
    _check(graph, host.Known(graph), {}, is_outermost=True)


def _check(graph: Graph, known: Lookup, names: dict[int, str], is_outermost: bool = False) -> None:
    """`known` gives every value that a slot takes, if the data decides them. `names` says what slots came from."""

    def indices(slot: int) -> list[np.ndarray | None]:
        """The index for each axis, as it was before JAX wrapped negative ones and stacked them."""
        step = graph.makers.get(slot)
        if step is not None and step.name in _RESHAPES:
            return indices(step.inputs[0])
        if step is not None and _is_wrap(step, graph.makers):
            return indices(step.inputs[1])
        if step is not None and step.name == "concatenate" and all(graph.types[s].shape[-1] == 1 for s in step.inputs):
            return [index for part in step.inputs for index in indices(part)]
        return [known(slot)]

    for step in graph.steps:
        parameters = step.equation.params
        name = parameters["name"] if step.name == "name" else next((names[s] for s in step.inputs if s in names), None)
        if name:
            names.update(dict.fromkeys(step.outputs, name))
        if step.name == "scan":
            _check_loop(step, known, names)
            continue
        if step.name == "gather":
            axes, slots = parameters["dimension_numbers"].start_index_map, step.inputs[1:2]
        elif step.name.startswith("scatter"):
            axes, slots = parameters["dimension_numbers"].scatter_dims_to_operand_dims, step.inputs[1:2]
        elif step.name == "dynamic_slice":
            axes, slots = range(len(step.inputs) - 1), step.inputs[1:]
        else:
            continue
        found = [index for slot in slots for index in indices(slot)]
        for axis, index in zip(axes, found, strict=True) if len(axes) == len(found) else ():
            size = graph.types[step.inputs[0]].shape[axis]
            if index is None or not _takes_one(parameters, axis) or not (wrong := _out_of_range(index, size)).any():
                continue
            if not _is_meant(step) and not (is_outermost and _is_masked(graph, step, wrong)):
                raise _refusal(index, size, names.get(step.inputs[0]))


def _takes_one(parameters: Any, axis: int) -> bool:
    """Whether an index picks single entries along this axis, and is not the start of a slice."""
    if "slice_sizes" in parameters:
        return parameters["slice_sizes"][axis] == 1
    return axis in parameters["dimension_numbers"].inserted_window_dims


def _is_wrap(step: Step, makers: dict[int, Step]) -> bool:
    """Whether this is JAX's `where(i < 0, i + size, i)`."""
    shifted = makers.get(step.inputs[-1]) if step.name == "select_n" else None
    return shifted is not None and shifted.name == "add"


def _out_of_range(index: np.ndarray, size: int) -> np.ndarray:
    return (index >= size) | (index < -size) | ((index == -1) & (index.ndim > 0))


def _is_meant(step: Step) -> bool:
    """Whether the lookup says what to do out of range, or is the inner working of a function such as `jnp.repeat`."""
    parameters, calls = step.equation.params, step.equation.source_info.traceback
    codes = calls.raw_frames()[0] if calls else []  # the innermost first, as far as the nearest `jit`
    within = next((depth for depth, code in enumerate(codes) if not is_library_file(code.co_filename)), len(codes))
    if within and Path(codes[within - 1].co_filename).stem not in _INDEXING:
        return True
    if parameters.get("mode") == GatherScatterMode.CLIP:  # unless that is what `vmap` made of a[i]
        return all(code.co_name != "dynamic_slice" for code in codes[:within])
    fill = parameters.get("fill_value")
    if fill is not None and abs(fill) < 2**31 - 1:  # the defaults are NaN and the extreme integers
        return True
    # The default mode of an update leaves the same trace as one that was asked for.
    words = codes[within].co_consts if within < len(codes) else ()
    return parameters.get("mode") == GatherScatterMode.FILL_OR_DROP and ("drop" in words or "fill" in words)


def _is_masked(graph: Graph, lookup: Step, wrong: np.ndarray) -> bool:
    """Whether what these indices fetch is thrown away, as in `jnp.where(code >= 0, a[code], 0)`."""
    if lookup.name != "gather" or any(isinstance(value, jax.core.Tracer) for value in graph.constants.values()):
        return False
    rows, generator = graph.types[lookup.inputs[1]].shape[:-1], np.random.default_rng(0)
    if wrong.size != np.prod(rows):
        return False
    flags = np.expand_dims(wrong.reshape(rows), lookup.equation.params["dimension_numbers"].offset_dims)
    point = [generator.uniform(-1, 1, graph.types[slot].shape) for slot in graph.inputs]

    def outputs(shift: Any) -> list[np.ndarray]:
        def apply(step: Step, *operands: Any) -> Any:
            return host.apply(step, *operands) + shift if step is lookup else host.apply(step, *operands)

        return jax.tree.leaves(host.evaluate(graph, point, step=apply))

    def matters(shift: Any) -> bool:
        return not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(plain, outputs(shift), strict=True))

    plain = outputs(0)
    return matters(~flags) and not matters(flags)


def _check_loop(step: Step, known: Lookup, names: dict[int, str]) -> None:
    body = Graph.of(step.equation.params["jaxpr"], inline=WRAPPERS)
    outer = dict(zip(body.inputs, step.inputs, strict=True))

    def known_inside(slot: int) -> np.ndarray | None:
        return known(outer[slot]) if slot in outer else body.constants.get(slot)

    _check(body, known_inside, {inner: names[slot] for inner, slot in outer.items() if slot in names})


def _refusal(index: np.ndarray, size: int, name: str | None) -> ModelError:
    what = "an array" if name is None else f'param("{name}"), or an array computed from it,'
    if (beyond := (index >= size) | (index < -size)).any():
        row = first(beyond)
        return ModelError(
            f"{what} has {size} entries but is indexed by {index[row]}{at(row)}. The likely cause is codes that "
            "count from 1: subtract 1, or let ppl.index make them"
        )
    return ModelError(
        f"{what} is indexed by -1{at(first(index == -1))}. That is pandas' code for a missing label, and "
        f"would wrap to the last group: drop those rows or label them, or write {size - 1} if you mean the last"
    )
