"""A traced function as a flat list of steps, which can be pruned, split, compared and run again."""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# Calls that only wrap a sub-program, and the parameter that holds it. Opening the last two discards their
# derivative rules, so it is for graphs that will not be differentiated again.
_WRAPPERS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Step(NamedTuple):
    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def parameters(self) -> Any:
        """Those that decide the result. A wrapper's derivative rule, new at each trace, does not."""
        return self.equation.params[_WRAPPERS[self.name]] if self.name in _WRAPPERS else self.equation.params

    def bind(self, *operands: Any) -> Any:
        primitive = self.equation.primitive
        return primitive.bind(*operands, **primitive.get_bind_params(self.equation.params))


@dataclass
class Graph:
    """Every value has a numbered slot: an input, a constant array, a literal or the output of a step."""

    inputs: list[int] = field(default_factory=list)
    outputs: Any = None  # a pytree of slots
    steps: list[Step] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    literals: dict[int, Any] = field(default_factory=dict)
    types: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, jaxpr: Any, *, inline: bool = True) -> "Graph":
        graph = cls()
        graph.inputs = [graph._slot(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        graph.outputs = graph._add(jaxpr, graph.inputs, inline)
        return graph

    def _slot(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _add(self, closed: Any, arguments: Sequence[int], inline: bool) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[var] = self._slot(var.aval)
            self.constants[slots[var]] = value if isinstance(value, jax.Array) else np.asarray(value, var.aval.dtype)

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return slots[atom]
            slot = self._slot(atom.aval)
            (self.constants if self.types[slot].shape else self.literals)[slot] = atom.val
            return slot

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if inline and equation.primitive.name in _WRAPPERS:
                outputs = self._add(equation.params[_WRAPPERS[equation.primitive.name]], inputs, inline)
            else:
                outputs = [self._slot(var.aval) for var in equation.outvars]
                self.steps.append(Step(equation, inputs, tuple(outputs)))
            slots.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def __call__(self, *arguments: Any) -> Any:
        return self.run(Step.bind, arguments)

    def run(self, apply: Callable[..., Any], arguments: Any) -> Any:
        """The outputs, with each step computed by `apply(step, *operands)`."""
        values = self.constants | self.literals | dict(zip(self.inputs, jax.tree.leaves(arguments), strict=True))
        for step in self.steps:
            result = apply(step, *(values[slot] for slot in step.inputs))
            values.update(
                zip(step.outputs, result if step.equation.primitive.multiple_results else [result], strict=True)
            )
        return jax.tree.map(values.__getitem__, self.outputs)

    def shapes(self, slots: Any) -> Any:
        return jax.tree.map(lambda slot: jax.ShapeDtypeStruct(self.types[slot].shape, self.types[slot].dtype), slots)

    def only(self, outputs: Any, *, effects: bool = False) -> "Graph":
        """The part that computes these slots, and with `effects` also whatever prints or calls back."""
        needed, steps = set(jax.tree.leaves(outputs)), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs) or (effects and step.equation.effects):
                needed.update(step.inputs)
                steps.append(step)
        return replace(
            self,
            outputs=outputs,
            steps=steps[::-1],
            constants={slot: value for slot, value in self.constants.items() if slot in needed},
            literals={slot: value for slot, value in self.literals.items() if slot in needed},
        )

    def depending_on(self, slots: Iterable[int]) -> set[int]:
        """These slots and all that are computed from them, or that have effects and so must be run each time."""
        found = set(slots)
        for step in self.steps:
            if step.equation.effects or found.intersection(step.inputs):
                found.update(step.outputs)
        return found

    def lifted(self, literals: Sequence[int] = ()) -> tuple["Graph", tuple[Any, ...]]:
        """The graph with its constants, and these literals, as leading inputs; and their values."""
        values = self.constants | {slot: np.asarray(self.literals[slot], self.types[slot].dtype) for slot in literals}
        kept = {slot: value for slot, value in self.literals.items() if slot not in values}
        return replace(self, inputs=[*values, *self.inputs], constants={}, literals=kept), tuple(values.values())

    @property
    def key(self) -> Hashable:
        """Equal for two graphs only if they compute the same function."""
        steps = tuple((s.equation.primitive, _frozen(s.parameters), s.inputs, s.outputs) for s in self.steps)
        fixed = itertools.chain(self.constants.items(), self.literals.items())
        values = tuple((slot, self.types[slot], _frozen(np.asarray(value))) for slot, value in fixed)
        inputs = tuple((slot, self.types[slot].shape, self.types[slot].dtype) for slot in self.inputs)
        leaves, structure = jax.tree.flatten(self.outputs)
        return steps, values, inputs, tuple(leaves), structure

    def operations(self) -> float:
        """A rough count of the arithmetic in one run."""
        total = 0.0
        for step in self.steps:
            parameters = step.equation.params
            inner = sum(Graph.of(part).operations() for part in jax.tree.leaves(parameters) if is_program(part))
            largest = max((getattr(self.types[slot], "size", 0) for slot in step.inputs + step.outputs), default=0)
            total += largest + inner * parameters.get("length", 1)
        return total


def is_program(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def _frozen(value: Any) -> Hashable:
    if is_program(value):
        return Graph.of(value).key
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, dict):
        return tuple((name, _frozen(item)) for name, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def trace(function: Callable[..., Any], *arguments: Any, inline: bool = True) -> Graph:
    # The wrapper is a new function each time, so JAX cannot answer from an earlier trace.
    jaxpr, shapes = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)
    graph = Graph.of(jaxpr, inline=inline)
    graph.outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
    return graph
