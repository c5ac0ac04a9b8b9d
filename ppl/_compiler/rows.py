"""Find the part of a graph that treats each row alike and apart, and run it on another number of rows.

The rows are the one axis of their length. A step is row-wise if, by the structure analysis, each row of its result
reads only the same row of each operand. Where an axis has that length by accident, less is row-wise, never more.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._arrays import Shape
from ppl._compiler.graph import WRAPPERS, Graph, Step, is_program, programs_of
from ppl._compiler.structure import Structure

_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")  # the parameters of steps that can hold a length


class RowFunction(NamedTuple):
    graph: Graph  # of (*shared, *data)
    shared: list[int]  # the slots without rows that it reads
    data: list[int]  # those with rows, which are all known


class Rows:
    """A graph whose inputs are its parameters, seen along the axis of this length."""

    def __init__(self, graph: Graph, size: int) -> None:
        self.graph, self.size, self.structure = graph, size, Structure(graph, graph.inputs)
        self.live = graph.depending_on(graph.inputs)

    def axis(self, slot: int) -> int | None:
        shape = getattr(self.graph.types[slot], "shape", ())
        return shape.index(self.size) if self.size in shape else None

    def known(self, slot: int) -> np.ndarray:
        value = self.structure.known(slot)
        assert value is not None
        return value

    def by_row(self, slot: int) -> np.ndarray:
        """Known data, with its rows first."""
        return np.moveaxis(self.known(slot), self.axis(slot) or 0, 0)

    def function(self, outputs: Any) -> RowFunction | None:
        """What makes these slots of shared values and each row's data. None if rows have unknowns of their own."""
        shared, data, seen, pending = [], [], set(), jax.tree.leaves(outputs)
        while pending:
            if (slot := pending.pop()) in seen or slot in self.graph.literals:
                continue
            seen.add(slot)
            step = self.graph.makers.get(slot)
            if self.axis(slot) is None:
                shared.append(slot)
            elif step and (slot in self.live or step.name == "broadcast_in_dim") and self.is_row_wise(step):
                pending += step.inputs
            elif slot in self.live or self.graph.types[slot].shape.count(self.size) > 1:
                return None
            else:
                data.append(slot)
        part = replace(self.graph, outputs=outputs).cut(shared + data)
        return RowFunction(replace(part, inputs=shared + data), shared, data)

    def is_row_wise(self, step: Step) -> bool:
        shapes = [self.graph.types[slot].shape for slot in step.inputs + step.outputs if self.axis(slot) is not None]
        if step.equation.effects or any(sum(n >= self.size for n in shape) > 1 for shape in shapes):
            return False
        if programs := programs_of(step.equation):
            is_over_rows = step.name == "while" or step.equation.params.get("length") == self.size
            return not is_over_rows and all(Rows(Graph.of(each), self.size)._is_all_row_wise() for each in programs)
        return not shapes or all(self._keeps_rows(step, output) for output in step.outputs)

    def _is_all_row_wise(self) -> bool:
        return all(self.axis(slot) is None for slot in self.graph.constants) and all(
            map(self.is_row_wise, self.graph.steps)
        )

    def _keeps_rows(self, step: Step, output: int) -> bool:
        own = self.axis(output)
        if own is None or step.name.startswith("scatter"):
            return False
        axes = {position: axis for position, slot in enumerate(step.inputs) if (axis := self.axis(slot)) is not None}
        if not axes:
            return step.name == "broadcast_in_dim" or (step.name == "iota" and step.equation.params["dimension"] != own)
        places = (self.structure.rule(step, position, output).axes[axis] for position, axis in axes.items())
        return all(isinstance(place, int) and place == own for place in places)


def with_length(shape: Iterable[int], old: int, new: int) -> Shape:
    return tuple(new if length == old else length for length in shape)


def resized_inputs(graph: Graph, old: int, new: int) -> list[jax.ShapeDtypeStruct]:
    kinds = (graph.types[slot] for slot in graph.inputs)
    return [jax.ShapeDtypeStruct(with_length(k.shape, old, new), k.dtype, weak_type=k.weak_type) for k in kinds]


def is_resizable(graph: Graph, size: int) -> bool:
    """A derivative rule of the user's own may hold data, or flatten the rows together with another axis."""
    flattens = any(
        step.name == "reshape" and size in graph.types[step.inputs[0]].shape and size not in graph.types[slot].shape
        for slot, step in graph.makers.items()
    )
    return not flattens and not any(size in np.shape(value) for value in graph.constants.values())


def resized(graph: Graph, old: int, new: int) -> Callable[..., Any]:
    """The graph for `new` rows. It must have been differentiated already, since a custom rule cannot be resized."""

    def changed(name: str, value: Any) -> Any:
        if is_program(value):
            inner = Graph.of(value, inline=WRAPPERS)
            return jax.make_jaxpr(resized(inner, old, new))(*resized_inputs(inner, old, new))
        if name == "branches":
            return tuple(changed("", branch) for branch in value)
        return with_length(value, old, new) if name in _SIZES and value is not None else value

    def apply(step: Step, *operands: Any) -> Any:
        primitive, parameters = step.equation.primitive, step.equation.params
        return primitive.bind(*operands, **primitive.get_bind_params({n: changed(n, v) for n, v in parameters.items()}))

    return lambda *arguments: graph.run(apply, arguments)
