"""Split a graph into the arithmetic on data alone, which runs once, and the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._arrays import PyTree, Tensor
from ppl._compiler import host
from ppl._compiler.graph import Graph

# These cost nothing where they are fused into their consumer, but storing their results would.
_FREE = ("broadcast_in_dim", "iota", "name")


@dataclass(frozen=True)
class Hoisted:
    """`rest(unpack(prepare(data)), *varying)` equals the graph."""

    once: Graph  # data -> (arrays, groups of scalars of one type)
    rest: Graph
    passed: list[int]  # the positions of the data arrays that `rest` reads as they are

    def prepare(self, data: Sequence[Tensor]) -> PyTree:
        """On the host, which saves compiling a program that would run once."""
        # Scalars travel packed, as each argument slows a call.
        arrays, groups = host.evaluate(self.once, data)
        types = self.once.shapes(self.once.outputs[1])
        packed = [np.array(group, kinds[0].dtype) for group, kinds in zip(groups, types, strict=True)]
        return [data[position] for position in self.passed], (arrays, packed)

    @staticmethod
    def unpack(prepared: Any) -> list[Any]:
        used, (arrays, groups) = prepared
        return [*used, *arrays, *(scalar for group in groups for scalar in jnp.unstack(group))]


def hoist(graph: Graph, varying: int, *, at_all: bool = True) -> Hoisted:
    """All but the last `varying` inputs of the graph are data. Unless `at_all`, every step stays where it is."""
    data, arguments = graph.inputs[:-varying], graph.inputs[-varying:]
    graph = graph.only(graph.outputs, effects=True)
    live = graph.depending_on(arguments if at_all else (slot for step in graph.steps for slot in step.outputs)) | {
        *arguments
    }
    needed, kept = set(jax.tree.leaves(graph.outputs)), []
    for step in reversed(graph.steps):
        is_free = step.name in _FREE and needed.intersection(step.outputs)
        if is_free or step.equation.effects or live.intersection(step.outputs):
            needed.difference_update(step.outputs)
            needed.update(step.inputs)
            kept.append(step)
    frontier = sorted(needed - live - set(graph.literals))
    groups: dict[Any, list[int]] = {}
    for slot in frontier:
        if not graph.types[slot].shape:
            groups.setdefault(graph.types[slot].dtype, []).append(slot)
    passed = [position for position, slot in enumerate(data) if slot in needed and graph.types[slot].shape]
    arrays = [slot for slot in frontier if graph.types[slot].shape and slot not in data]
    once = replace(graph, inputs=data).only((arrays, list(groups.values())))
    inputs = [*(data[position] for position in passed), *jax.tree.leaves(once.outputs), *arguments]
    return Hoisted(once, replace(graph, inputs=inputs, steps=kept[::-1]), passed)
