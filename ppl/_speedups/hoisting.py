"""Split a graph into the arithmetic on data alone, which runs once, and the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl._graph import host
from ppl._graph.graph import Graph
from ppl._utils.arrays import PyTree, Tensor

# These cost nothing where they are fused into their consumer, but storing their results would.
_FREE = ("broadcast_in_dim", "iota", "name")


@dataclass(frozen=True)
class Hoisted:
    """A graph split into `once`, which reads only data, and `rest`.

    `rest(unpack(prepare(data)), *varying)` equals the graph.
    """

    once: Graph  # data -> (arrays, groups of scalars of one type)
    rest: Graph
    passed: list[int]  # the positions of the data arrays that `rest` reads as they are

    def prepare(self, data: Sequence[Tensor]) -> PyTree:
        """Run `once`, and return its results with the data arrays that `rest` reads directly.

        It runs in NumPy, which saves compiling a program that would run once.
        """
        arrays, groups = host.evaluate(self.once, data)
        types = self.once.shapes(self.once.outputs[1])
        # The scalars of each type are packed into one array, as each argument slows a call.
        packed = [np.array(group, kinds[0].dtype) for group, kinds in zip(groups, types, strict=True)]
        return [data[position] for position in self.passed], (arrays, packed)

    @staticmethod
    def unpack(prepared: PyTree) -> list[Tensor]:
        """The leading arguments of `rest`, from what `prepare` gave."""
        used, (arrays, groups) = prepared
        return [*used, *arrays, *(scalar for group in groups for scalar in jnp.unstack(group))]


def hoist(graph: Graph, varying: int, *, at_all: bool = True) -> Hoisted:
    """Split a graph whose last `varying` inputs change from call to call, and whose others are data.

    With `at_all=False`, every equation stays in `rest`.
    """
    data = graph.inputs[:-varying]
    arguments = graph.inputs[-varying:]
    graph = graph.only(graph.outputs, effects=True)
    live = graph.depending_on(arguments if at_all else [*arguments, *graph.producers])
    needed = set(jax.tree.leaves(graph.outputs))
    kept = []  # the equations of `rest`, last first
    for equation in reversed(graph.equations):
        is_free = equation.name in _FREE and needed.intersection(equation.outputs)
        if is_free or equation.effects or live.intersection(equation.outputs):
            needed.difference_update(equation.outputs)
            needed.update(equation.inputs)
            kept.append(equation)
    frontier = sorted(needed - live - set(graph.literals))  # what `rest` reads of the data and of `once`
    groups: dict[np.dtype, list[int]] = {}  # of the scalars
    for variable in frontier:
        if not graph.types[variable].shape:
            groups.setdefault(graph.types[variable].dtype, []).append(variable)
    passed = [position for position, variable in enumerate(data) if variable in needed and graph.types[variable].shape]
    arrays = [variable for variable in frontier if graph.types[variable].shape and variable not in data]
    once = replace(graph, inputs=data).only((arrays, list(groups.values())))
    inputs = [*(data[position] for position in passed), *jax.tree.leaves(once.outputs), *arguments]
    return Hoisted(once, replace(graph, inputs=inputs, equations=kept[::-1]), passed)
