"""A traced function as a flat list of steps, which can be pruned, split, compared and run again."""

import functools
import hashlib
import itertools
import os
import re
import sysconfig
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.ref import AbstractRef

# Steps that only wrap a sub-program, and the parameter that holds it. Opening a custom rule discards it, so that is
# for graphs that will not be differentiated again; opening `jax.checkpoint` is for those that will not be compiled.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
CALLS = PLAIN_CALLS | {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
WRAPPERS = CALLS | {"remat2": "jaxpr"}
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(jax.__file__).parent, Path(__file__).parents[1]))


def is_library_file(filename: str, *, installed: bool = False) -> bool:
    """Whether it is JAX's or ours, or with `installed` that of any package or of Python itself."""
    if filename.startswith(_LIBRARIES):
        return True
    in_package = not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)
    return installed and (in_package or filename.startswith(sysconfig.get_path("stdlib") + os.sep))


class Step(NamedTuple):
    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    references: tuple[int, ...] = ()  # the positions of the operands that are references, which end its outputs again

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def key(self) -> Hashable:
        """What decides the result. A wrapper's derivative rule, new at each trace, does not."""
        parameters = self.equation.params
        return self.equation.primitive, _frozen(
            parameters[WRAPPERS[self.name]] if self.name in WRAPPERS else parameters
        )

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
    calls_user_code: bool = False  # through `jit`, `scan` or the like, whose traces JAX keeps
    _versions: dict[int, int] = field(default_factory=dict)  # by a reference's slot, that after its next use
    has_user_rules: bool = False  # for derivatives, which its key does not cover

    @classmethod
    def of(cls, jaxpr: Any, *, inline: Collection[str] = CALLS) -> "Graph":
        """The graph of a program. Those of sub-programs are shared, so change none in place."""
        if inline is CALLS and jaxpr in _graphs:
            return _graphs[jaxpr]
        graph = cls()
        graph.inputs = [graph._slot(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        graph.outputs = graph._add(jaxpr, graph.inputs, inline)
        return _graphs.setdefault(jaxpr, graph) if inline is CALLS else graph

    def _slot(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _add(self, closed: Any, arguments: Sequence[int], inline: Collection[str]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[var] = self._slot(var.aval)
            if jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key) and not isinstance(value, jax.core.Tracer):
                # Data is held, hashed and sent as plain arrays, so a random key is held as its bits.
                wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
                bits = _as_bits(value)
                source = self._slot(jax.typeof(bits))
                self.constants[source] = bits
                slots[var] = self._add(jax.make_jaxpr(wrap)(bits), [source], inline)[0]
                continue
            self.constants[slots[var]] = value if isinstance(value, jax.Array) else np.asarray(value, var.aval.dtype)

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                slot = slots[atom]
                while slot in self._versions:
                    slot = self._versions[slot]
                return slot
            slot = self._slot(atom.aval)
            (self.constants if self.types[slot].shape else self.literals)[slot] = atom.val
            return slot

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if programs_of(equation):
                self._note_user_code(equation)
            if equation.primitive.name in inline:
                outputs = self._add(equation.params[WRAPPERS[equation.primitive.name]], inputs, inline)
            else:
                outputs = [self._slot(var.aval) for var in equation.outvars]
                # A reference gets a new slot at each use, so that what is read of it depends on what was written.
                references = tuple(place for place, slot in enumerate(inputs) if is_reference(self.types[slot]))
                versions = {inputs[place]: self._slot(self.types[inputs[place]]) for place in references}
                self._versions |= versions
                self.steps.append(
                    Step(equation, inputs, (*outputs, *(versions[inputs[p]] for p in references)), references)
                )
            slots.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _note_user_code(self, equation: Any) -> None:
        name, programs = equation.primitive.name, programs_of(equation)
        files = [getattr(program, "jaxpr", program).debug_info.func_filename or _LIBRARIES[0] for program in programs]
        # A loop or a rule of JAX's own, as in `fori_loop` or `odeint`, may wrap a function of the user's.
        is_open = name in ("scan", "while") or name.startswith("custom")
        callers = equation.source_info.traceback.raw_frames()[0] if is_open and equation.source_info.traceback else ()
        caller = next((code.co_filename for code in callers if not code.co_filename.startswith(_LIBRARIES[0])), None)
        is_users = not all(map(is_library_file, files)) or not is_library_file(caller or _LIBRARIES[0])
        is_users |= name == "custom_vjp_call"
        inner = [Graph.of(program) for program in programs]
        self.calls_user_code |= is_users or any(graph.calls_user_code for graph in inner)
        self.has_user_rules |= (is_users and name.startswith("custom")) or any(graph.has_user_rules for graph in inner)

    def __call__(self, *arguments: Any) -> Any:
        return self.run(Step.bind, arguments)

    def run(self, apply: Callable[..., Any], arguments: Any) -> Any:
        """The outputs, with each step computed by `apply(step, *operands)`."""
        values = self.constants | self.literals | dict(zip(self.inputs, jax.tree.leaves(arguments), strict=True))
        for step, spent in zip(self.steps, self._spent, strict=True):
            result = apply(step, *(values[slot] for slot in step.inputs))
            results = result if step.equation.primitive.multiple_results else [result]
            references = (values[step.inputs[place]] for place in step.references)
            values.update(zip(step.outputs, (*results, *references), strict=True))
            for slot in spent:
                del values[slot]
        return jax.tree.map(values.__getitem__, self.outputs)

    @functools.cached_property
    def _spent(self) -> list[set[int]]:
        """For each step, the slots that nothing reads after it."""
        needed, spent = set(jax.tree.leaves(self.outputs)), []
        for step in reversed(self.steps):
            spent.append(set(step.inputs) - needed)
            needed.update(step.inputs)
        return spent[::-1]

    @functools.cached_property
    def makers(self) -> dict[int, Step]:
        """By slot, the step whose output it is."""
        return {slot: step for step in self.steps for slot in step.outputs}

    def largest(self) -> int:
        """How many numbers the largest array that a step makes holds."""
        inner = (Graph.of(part).largest() for step in self.steps for part in programs_of(step.equation))
        own = (getattr(self.types[slot], "size", 0) for step in self.steps for slot in step.outputs)
        return max(itertools.chain(inner, own), default=1)

    def shapes(self, slots: Any) -> Any:
        return jax.tree.map(lambda slot: jax.ShapeDtypeStruct(self.types[slot].shape, self.types[slot].dtype), slots)

    def only(self, outputs: Any, *, effects: bool = False, given: Collection[int] = ()) -> "Graph":
        """The part that computes these slots from those given, and with `effects` whatever prints or calls back."""
        needed, steps = set(jax.tree.leaves(outputs)), []
        for step in reversed(self.steps):
            is_needed = any(slot in needed and slot not in given for slot in step.outputs)
            if is_needed or (effects and step.equation.effects):
                needed.update(step.inputs)
                steps.append(step)
        return replace(
            self,
            outputs=outputs,
            steps=steps[::-1],
            constants={slot: value for slot, value in self.constants.items() if slot in needed},
            literals={slot: value for slot, value in self.literals.items() if slot in needed},
        )

    def cut(self, slots: Iterable[int]) -> "Graph":
        """The part that computes the outputs from those of these slots that it reads, which become its inputs."""
        given = dict.fromkeys(slots)
        part = self.only(self.outputs, given=given)
        read = {slot for step in part.steps for slot in step.inputs}.union(jax.tree.leaves(self.outputs))
        constants, literals = (
            {s: v for s, v in each.items() if s not in given} for each in (part.constants, part.literals)
        )
        return replace(part, inputs=[slot for slot in given if slot in read], constants=constants, literals=literals)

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

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two graphs only if they compute the same function."""
        steps = tuple((step.key, step.inputs, step.outputs) for step in self.steps)
        fixed = itertools.chain(self.constants.items(), self.literals.items())
        values = tuple((slot, self.types[slot], _frozen(np.asarray(value))) for slot, value in fixed)
        inputs = tuple((slot, self.types[slot].shape, self.types[slot].dtype) for slot in self.inputs)
        leaves, structure = jax.tree.flatten(self.outputs)
        return steps, values, inputs, tuple(leaves), structure

    def has_open_loops(self) -> bool:
        """Whether it has a `while_loop` that is not one of ours, which all have a bound."""
        return self.calls_user_code and any(
            step.name == "while"
            or any(
                replace(Graph.of(part), calls_user_code=True).has_open_loops() for part in programs_of(step.equation)
            )
            for step in self.steps
        )

    def text(self) -> str:
        """Its steps in a form that is the same in another process, under the same JAX."""

        def shown(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({', '.join(map(shown, value))})"
            return Graph.of(value).text() if is_program(value) else "" if callable(value) else str(value)

        def line(step: Step) -> str:
            parameters = step.equation.params
            names = [WRAPPERS[step.name]] if step.name in WRAPPERS else sorted(parameters)
            return f"{step.name}{step.inputs}{[shown(parameters[name]) for name in names]}"

        return re.sub(r"0x[0-9a-f]+", "", ";".join(map(line, self.steps)))

    def operations(self) -> float:
        """A rough count of the arithmetic in one run."""
        total = 0.0
        for step in self.steps:
            inner = sum(Graph.of(part).operations() for part in programs_of(step.equation))
            largest = max((getattr(self.types[slot], "size", 0) for slot in step.inputs + step.outputs), default=0)
            total += largest + inner * step.equation.params.get("length", 1)
        return total


_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def is_reference(kind: Any) -> bool:
    return isinstance(kind, AbstractRef)


def scan_counts(step: Step, body: Graph) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried. The rest have one more axis."""
    whole = sum(
        var.aval.ndim == body.types[slot].ndim for var, slot in zip(step.equation.invars, body.inputs, strict=True)
    )
    results = zip(step.equation.outvars, body.outputs, strict=True)
    carried = sum(var.aval.ndim == body.types[slot].ndim for var, slot in results)
    return whole - carried, carried


def is_program(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def programs_of(equation: Any) -> list[Any]:
    parts = (part for value in equation.params.values() for part in (value if isinstance(value, tuple) else (value,)))
    return [part for part in parts if is_program(part)]


def _as_bits(value: Any) -> np.ndarray:
    with jax.core.eval_context():
        return np.asarray(jax.random.key_data(value))


def _frozen(value: Any) -> Hashable:
    if is_program(value):
        return Graph.of(value).key
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, dict):
        return tuple((name, _frozen(item)) for name, item in value.items())
    if isinstance(value, float | np.floating):
        return repr(value)  # NaN differs from itself, and −0.0 equals 0.0
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def trace(function: Callable[..., Any], *arguments: Any, inline: Collection[str] = CALLS) -> Graph:
    # The wrapper is a new function each time, so JAX cannot answer from an earlier trace.
    jaxpr, shapes = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)
    graph = Graph.of(jaxpr, inline=tuple(inline))
    return replace(graph, outputs=jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs))
