"""A traced function as a flat list of equations, which can be pruned, split, compared and run again."""

import functools
import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.ref import AbstractRef

from ppl._graph.internals import wraps_user_code

# Equations that only wrap a sub-program, and the parameter that holds it. Opening a custom rule discards it, so that is
# for graphs that will not be differentiated again; opening `jax.checkpoint` is for those that will not be compiled.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
CALLS = PLAIN_CALLS | {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
WRAPPERS = CALLS | {"remat2": "jaxpr"}


class Equation(NamedTuple):
    eqn: Any  # JAX's own
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    references: tuple[int, ...] = ()  # the positions of the operands that are references, which end its outputs again

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def primitive(self) -> Any:
        return self.eqn.primitive

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def effects(self) -> Any:
        return self.eqn.effects

    @property
    def key(self) -> Hashable:
        """What decides the result. A wrapper's derivative rule, new at each trace, does not."""
        parameters = self.params
        return self.primitive, _frozen(parameters[WRAPPERS[self.name]] if self.name in WRAPPERS else parameters)

    def bind(self, *operands: Any) -> Any:
        primitive = self.primitive
        return primitive.bind(*operands, **primitive.get_bind_params(self.params))


@dataclass
class Graph:
    """Every value has a numbered variable: an input, a constant array, a literal or the output of an equation."""

    inputs: list[int] = field(default_factory=list)
    outputs: Any = None  # a pytree of variables
    equations: list[Equation] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    literals: dict[int, Any] = field(default_factory=dict)
    types: list[Any] = field(default_factory=list)
    calls_user_code: bool = False  # through `jit`, `scan` or the like, whose traces JAX keeps
    _versions: dict[int, int] = field(default_factory=dict)  # by a reference's variable, that after its next use
    has_user_rules: bool = False  # for derivatives, which its key does not cover

    @classmethod
    def of(cls, jaxpr: Any, *, inline: Collection[str] = CALLS) -> "Graph":
        """The graph of a program. Those of sub-programs are shared, so change none in place."""
        if inline is CALLS and jaxpr in _graphs:
            return _graphs[jaxpr]
        graph = cls()
        graph.inputs = [graph._new_variable(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
        graph.outputs = graph._add(jaxpr, graph.inputs, inline)
        return _graphs.setdefault(jaxpr, graph) if inline is CALLS else graph

    def add_constant(self, value: np.ndarray) -> int:
        """A new variable that holds this array."""
        variable = self._new_variable(jax.typeof(value))
        self.constants[variable] = value
        return variable

    def _new_variable(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _add(self, closed: Any, arguments: Sequence[int], inline: Collection[str]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            variables[var] = self._new_variable(var.aval)
            if jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key) and not isinstance(value, jax.core.Tracer):
                # Data is held, hashed and sent as plain arrays, so a random key is held as its bits.
                wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
                bits = _as_bits(value)
                variables[var] = self._add(jax.make_jaxpr(wrap)(bits), [self.add_constant(bits)], inline)[0]
                continue
            self.constants[variables[var]] = (
                value if isinstance(value, jax.Array) else np.asarray(value, var.aval.dtype)
            )

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                variable = variables[atom]
                while variable in self._versions:
                    variable = self._versions[variable]
                return variable
            variable = self._new_variable(atom.aval)
            (self.constants if self.types[variable].shape else self.literals)[variable] = atom.val
            return variable

        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            if programs_of(eqn):
                self._note_user_code(eqn)
            if eqn.primitive.name in inline:
                outputs = self._add(eqn.params[WRAPPERS[eqn.primitive.name]], inputs, inline)
            else:
                outputs = [self._new_variable(var.aval) for var in eqn.outvars]
                # A reference gets a new variable at each use, so that what is read of it depends on what was written.
                references = tuple(place for place, variable in enumerate(inputs) if is_reference(self.types[variable]))
                versions = {inputs[place]: self._new_variable(self.types[inputs[place]]) for place in references}
                self._versions |= versions
                self.equations.append(
                    Equation(eqn, inputs, (*outputs, *(versions[inputs[p]] for p in references)), references)
                )
            variables.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _note_user_code(self, eqn: Any) -> None:
        name, programs = eqn.primitive.name, programs_of(eqn)
        is_users = wraps_user_code(eqn, programs)
        inner = [Graph.of(program) for program in programs]
        self.calls_user_code |= is_users or any(graph.calls_user_code for graph in inner)
        self.has_user_rules |= (is_users and name.startswith("custom")) or any(graph.has_user_rules for graph in inner)

    def __call__(self, *arguments: Any) -> Any:
        return self.run(Equation.bind, arguments)

    def run(self, apply: Callable[..., Any], arguments: Any) -> Any:
        """The outputs, with each equation computed by `apply(equation, *operands)`."""
        values = self.constants | self.literals | dict(zip(self.inputs, jax.tree.leaves(arguments), strict=True))
        for equation, spent in zip(self.equations, self._spent, strict=True):
            result = apply(equation, *(values[variable] for variable in equation.inputs))
            results = result if equation.primitive.multiple_results else [result]
            references = (values[equation.inputs[place]] for place in equation.references)
            values.update(zip(equation.outputs, (*results, *references), strict=True))
            for variable in spent:
                del values[variable]
        return jax.tree.map(values.__getitem__, self.outputs)

    @functools.cached_property
    def _spent(self) -> list[set[int]]:
        """For each equation, the variables that nothing reads after it."""
        needed, spent = set(jax.tree.leaves(self.outputs)), []
        for equation in reversed(self.equations):
            spent.append(set(equation.inputs) - needed)
            needed.update(equation.inputs)
        return spent[::-1]

    @functools.cached_property
    def producers(self) -> dict[int, Equation]:
        """By variable, the equation whose output it is."""
        return {variable: equation for equation in self.equations for variable in equation.outputs}

    def largest(self) -> int:
        """How many numbers the largest array that an equation makes holds."""
        inner = (Graph.of(part).largest() for equation in self.equations for part in programs_of(equation.eqn))
        outer = (
            getattr(self.types[variable], "size", 0) for equation in self.equations for variable in equation.outputs
        )
        return max(itertools.chain(inner, outer), default=1)

    def shapes(self, variables: Any) -> Any:
        return jax.tree.map(
            lambda variable: jax.ShapeDtypeStruct(self.types[variable].shape, self.types[variable].dtype), variables
        )

    def only(self, outputs: Any, *, effects: bool = False, given: Collection[int] = ()) -> "Graph":
        """The part that computes these variables from those given, and with `effects` whatever prints or calls back."""
        needed, equations = set(jax.tree.leaves(outputs)), []
        for equation in reversed(self.equations):
            is_needed = any(variable in needed and variable not in given for variable in equation.outputs)
            if is_needed or (effects and equation.effects):
                needed.update(equation.inputs)
                equations.append(equation)
        return replace(
            self,
            outputs=outputs,
            equations=equations[::-1],
            constants={variable: value for variable, value in self.constants.items() if variable in needed},
            literals={variable: value for variable, value in self.literals.items() if variable in needed},
        )

    def cut(self, variables: Iterable[int]) -> "Graph":
        """The part that computes the outputs from those of these variables that it reads, which become its inputs."""
        given = dict.fromkeys(variables)
        part = self.only(self.outputs, given=given)
        read = {variable for equation in part.equations for variable in equation.inputs}.union(
            jax.tree.leaves(self.outputs)
        )
        constants, literals = (
            {s: v for s, v in each.items() if s not in given} for each in (part.constants, part.literals)
        )
        return replace(
            part, inputs=[variable for variable in given if variable in read], constants=constants, literals=literals
        )

    def depending_on(self, variables: Iterable[int]) -> set[int]:
        """These variables and all that are computed from them, or that have effects and so must be run each time."""
        found = set(variables)
        for equation in self.equations:
            if equation.effects or found.intersection(equation.inputs):
                found.update(equation.outputs)
        return found

    def lifted(self, literals: Sequence[int] = ()) -> tuple["Graph", tuple[Any, ...]]:
        """The graph with its constants, and these literals, as leading inputs; and their values."""
        values = self.constants | {
            variable: np.asarray(self.literals[variable], self.types[variable].dtype) for variable in literals
        }
        kept = {variable: value for variable, value in self.literals.items() if variable not in values}
        return replace(self, inputs=[*values, *self.inputs], constants={}, literals=kept), tuple(values.values())

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two graphs only if they compute the same function."""
        equations = tuple((equation.key, equation.inputs, equation.outputs) for equation in self.equations)
        fixed = itertools.chain(self.constants.items(), self.literals.items())
        values = tuple((variable, self.types[variable], _frozen(np.asarray(value))) for variable, value in fixed)
        inputs = tuple((variable, self.types[variable].shape, self.types[variable].dtype) for variable in self.inputs)
        leaves, structure = jax.tree.flatten(self.outputs)
        return equations, values, inputs, tuple(leaves), structure

    def has_open_loops(self) -> bool:
        """Whether it has a `while_loop` that is not one of ours, which all have a bound."""
        return self.calls_user_code and any(
            equation.name == "while"
            or any(replace(Graph.of(part), calls_user_code=True).has_open_loops() for part in programs_of(equation.eqn))
            for equation in self.equations
        )

    def text(self) -> str:
        """The graph's equations in a form that is the same in another process, under the same JAX."""

        def shown(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({', '.join(map(shown, value))})"
            return Graph.of(value).text() if is_program(value) else "" if callable(value) else str(value)

        def line(equation: Equation) -> str:
            parameters = equation.params
            names = [WRAPPERS[equation.name]] if equation.name in WRAPPERS else sorted(parameters)
            return f"{equation.name}{equation.inputs}{[shown(parameters[name]) for name in names]}"

        return re.sub(r"0x[0-9a-f]+", "", ";".join(map(line, self.equations)))

    def operations(self) -> float:
        """A rough count of the arithmetic in one run."""
        total = 0.0
        for equation in self.equations:
            inner = sum(Graph.of(part).operations() for part in programs_of(equation.eqn))
            largest = max(
                (getattr(self.types[variable], "size", 0) for variable in equation.inputs + equation.outputs), default=0
            )
            total += largest + inner * equation.params.get("length", 1)
        return total


_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def is_reference(kind: Any) -> bool:
    return isinstance(kind, AbstractRef)


def scan_counts(equation: Equation, body: Graph) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried. The rest have one more axis."""
    whole = sum(
        var.aval.ndim == body.types[variable].ndim
        for var, variable in zip(equation.eqn.invars, body.inputs, strict=True)
    )
    results = zip(equation.eqn.outvars, body.outputs, strict=True)
    carried = sum(var.aval.ndim == body.types[variable].ndim for var, variable in results)
    return whole - carried, carried


def is_program(value: Any) -> bool:
    """Whether a parameter is a sub-program. One that has kept a value of a finished trace is only another's note."""
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return False
    return not any(isinstance(constant, jax.core.Tracer) for constant in getattr(value, "consts", ()))


def programs_of(eqn: Any) -> list[Any]:
    parts = (part for value in eqn.params.values() for part in (value if isinstance(value, tuple) else (value,)))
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
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value


def trace(function: Callable[..., Any], *arguments: Any, inline: Collection[str] = CALLS) -> Graph:
    # The wrapper is a new function each time, so JAX cannot answer from an earlier trace.
    jaxpr, shapes = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)
    graph = Graph.of(jaxpr, inline=tuple(inline))
    return replace(graph, outputs=jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs))
