"""Find indices that point outside a parameter, which JAX would clamp, wrap or drop in silence.

The check reads the traced program: for every lookup it follows the index back to the user's own array.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl._compiler.graph import Graph, Step
from ppl._errors import ModelError, at, first

_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
Lookup = Callable[[int], np.ndarray | None]


def check_indices(graph: Graph) -> None:
    live = graph.depending_on(graph.inputs)

    def known(slot: int) -> np.ndarray | None:
        if slot in live:
            return None
        if slot in graph.literals:  # a Python loop over elements makes thousands of these
            return np.asarray(graph.literals[slot])
        part = replace(graph, inputs=[]).only(slot)
        if any(isinstance(value, jax.core.Tracer) for value in part.constants.values()):
            return None
        with jax.ensure_compile_time_eval():
            return np.asarray(part())

    _check(graph, known, {})


def _check(graph: Graph, known: Lookup, names: dict[int, str]) -> None:
    """`known` gives every value that a slot takes, if the data decides them. `names` says what slots came from."""
    makers = {slot: step for step in graph.steps for slot in step.outputs}

    def indices(slot: int) -> list[np.ndarray | None]:
        """The index for each axis, as it was before JAX wrapped negative ones and stacked them."""
        step = makers.get(slot)
        if step is not None and step.name in _RESHAPES:
            return indices(step.inputs[0])
        if step is not None and _is_wrap(step, makers):
            return indices(step.inputs[1])
        if step is not None and step.name == "concatenate" and all(graph.types[s].shape[-1] == 1 for s in step.inputs):
            return [index for part in step.inputs for index in indices(part)]
        return [known(slot)]

    for step in graph.steps:
        parameters = step.equation.params
        name = parameters["name"] if step.name == "name" else next((names[s] for s in step.inputs if s in names), None)
        if name is not None:
            names.update(dict.fromkeys(step.outputs, name))
        if step.name == "scan":
            _check_loop(step, graph, known, names)
            continue
        if step.name == "gather" and parameters["mode"] != jax.lax.GatherScatterMode.CLIP:
            axes, found = parameters["dimension_numbers"].start_index_map, indices(step.inputs[1])
        elif step.name.startswith("scatter") and parameters["mode"] != jax.lax.GatherScatterMode.CLIP:
            axes, found = parameters["dimension_numbers"].scatter_dims_to_operand_dims, indices(step.inputs[1])
        elif step.name == "dynamic_slice":
            axes, found = range(len(step.inputs) - 1), [indices(slot)[0] for slot in step.inputs[1:]]
        else:
            continue
        for axis, index in zip(axes, found, strict=True) if len(axes) == len(found) else ():
            if index is not None and _takes_one(parameters, axis):
                _check_range(index, graph.types[step.inputs[0]].shape[axis], names.get(step.inputs[0]))


def _takes_one(parameters: Any, axis: int) -> bool:
    """Whether an index picks single entries along this axis, and is not the start of a slice."""
    if "slice_sizes" in parameters:
        return parameters["slice_sizes"][axis] == 1
    return axis in parameters["dimension_numbers"].inserted_window_dims


def _is_wrap(step: Step, makers: dict[int, Step]) -> bool:
    """Whether this is JAX's `where(i < 0, i + size, i)`."""
    shifted = makers.get(step.inputs[-1]) if step.name == "select_n" else None
    return shifted is not None and shifted.name == "add"


def _check_loop(step: Step, graph: Graph, known: Lookup, names: dict[int, str]) -> None:
    body = Graph.of(step.equation.params["jaxpr"])
    outer = dict(zip(body.inputs, step.inputs, strict=True))

    def known_inside(slot: int) -> np.ndarray | None:
        return known(outer[slot]) if slot in outer else body.constants.get(slot)

    _check(body, known_inside, {inner: names[slot] for inner, slot in outer.items() if slot in names})


def _check_range(index: np.ndarray, size: int, name: str | None) -> None:
    what = "an array" if name is None else f'param("{name}"), or an array computed from it,'
    if (beyond := (index >= size) | (index < -size)).any():
        row = first(beyond)
        raise ModelError(
            f"{what} has {size} entries but is indexed by {index[row]}{at(row)}. The likely cause is codes that "
            "count from 1: subtract 1, or let ppl.index make them"
        )
    if index.ndim and (index == -1).any():
        raise ModelError(
            f"{what} is indexed by -1{at(first(index == -1))}. That is pandas' code for a missing label, and "
            f"would wrap to the last group: drop those rows or label them, or write {size - 1} if you mean the last"
        )
