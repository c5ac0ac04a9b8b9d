"""A traced function as a flat list of equations, which can be pruned, split, compared and run again."""

import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.ref import AbstractRef

from ppl._graph.internals import wraps_user_code
from ppl._utils.arrays import PyTree

Subprogram: TypeAlias = Jaxpr | ClosedJaxpr

# Equations that only wrap a sub-program, and the parameter that holds it. Opening a custom rule discards it, so that is
# for graphs that will not be differentiated again; opening `jax.checkpoint` is for those that will not be compiled.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
CALLS = PLAIN_CALLS | {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
WRAPPERS = CALLS | {"remat2": "jaxpr"}


class Equation(NamedTuple):
    """One of JAX's equations, with the numbers of the graph's variables that it reads and writes.

    `references` has the positions of the operands that are mutable references. Each of those is an output too, after
    the equation's own, so that what is later read of it depends on what was written.
    """

    eqn: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    references: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def primitive(self) -> Primitive:
        return self.eqn.primitive

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def effects(self) -> Collection[object]:
        return self.eqn.effects

    @property
    def deciding_params(self) -> dict[str, Any]:
        """The parameters that decide the result. A wrapper's derivative rule, which is new at each trace, does not."""
        names = [WRAPPERS[self.name]] if self.name in WRAPPERS else sorted(self.params)
        return {name: self.params[name] for name in names}

    @property
    def key(self) -> Hashable:
        """Equal for two equations only if they compute the same function of their operands."""
        return self.primitive, _frozen(self.deciding_params)

    def bind(self, *operands: PyTree) -> PyTree:
        """Apply the equation in JAX."""
        return self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))


@dataclass
class Graph:
    """Equations in the order in which they run.

    Every value has a numbered variable: an input, a constant array, a literal scalar or the output of an equation.
    """

    inputs: list[int] = field(default_factory=list)
    outputs: PyTree = None  # of variables
    equations: list[Equation] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    literals: dict[int, Any] = field(default_factory=dict)
    types: list[Any] = field(default_factory=list)  # by variable, JAX's abstract value, with a shape and a dtype
    calls_user_code: bool = False  # through `jit`, `scan` or the like, whose traces JAX keeps
    has_user_rules: bool = False  # whether it has derivative rules of the user's, which `key` does not cover

    @staticmethod
    def of(jaxpr: Subprogram, *, inline: Collection[str] = CALLS) -> "Graph":
        """The graph of a program, with the wrappers named in `inline` opened.

        With the default `inline`, one graph is shared by all who ask, so change none in place.
        """
        if inline is not CALLS:
            return _Flattener(inline).graph_of(jaxpr)
        if jaxpr not in _shared_graphs:
            _shared_graphs.setdefault(jaxpr, _Flattener(inline).graph_of(jaxpr))
        return _shared_graphs[jaxpr]

    def add_variable(self, aval: object) -> int:
        """A new variable of this type."""
        self.types.append(aval)
        return len(self.types) - 1

    def add_constant(self, value: np.ndarray) -> int:
        """A new variable that holds this array."""
        variable = self.add_variable(jax.typeof(value))
        self.constants[variable] = value
        return variable

    def __call__(self, *arguments: PyTree) -> PyTree:
        """The outputs, computed by JAX. The leaves of the arguments are the inputs."""
        return self.run(Equation.bind, arguments)

    def run(self, apply: Callable[..., PyTree], arguments: PyTree) -> PyTree:
        """The outputs, with each equation computed by `apply(equation, *operands)`."""
        values = self.constants | self.literals
        values.update(zip(self.inputs, jax.tree.leaves(arguments), strict=True))
        for equation, spent in zip(self.equations, self._spent, strict=True):
            operands = [values[variable] for variable in equation.inputs]
            result = apply(equation, *operands)
            results = list(result) if equation.primitive.multiple_results else [result]
            results += [operands[place] for place in equation.references]
            values.update(zip(equation.outputs, results, strict=True))
            for variable in spent:
                del values[variable]
        return jax.tree.map(values.__getitem__, self.outputs)

    @functools.cached_property
    def _spent(self) -> list[set[int]]:
        """For each equation, the variables that nothing reads after it, whose memory can then be freed."""
        needed = set(jax.tree.leaves(self.outputs))
        spent = []
        for equation in reversed(self.equations):
            spent.append(set(equation.inputs) - needed)
            needed.update(equation.inputs)
        return spent[::-1]

    @functools.cached_property
    def producers(self) -> dict[int, Equation]:
        """By variable, the equation whose output it is."""
        return {variable: equation for equation in self.equations for variable in equation.outputs}

    @functools.cached_property
    def _producer_places(self) -> dict[int, int]:
        """By variable, where its equation stands. With it, taking a small part of a long graph reads only that part."""
        return {variable: place for place, equation in enumerate(self.equations) for variable in equation.outputs}

    def shapes(self, variables: PyTree) -> PyTree:
        """A `jax.ShapeDtypeStruct` in place of each of these variables."""

        def shape_of(variable: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self.types[variable].shape, self.types[variable].dtype)

        return jax.tree.map(shape_of, variables)

    def only(self, outputs: PyTree, *, effects: bool = False, given: Collection[int] = ()) -> "Graph":
        """The part that computes these outputs, going back no further than the `given` variables.

        Its list of inputs is unchanged, even if some are no longer read. With `effects` it also keeps the equations
        that print or call back.
        """
        waiting = jax.tree.leaves(outputs)
        kept = {place for place, equation in enumerate(self.equations) if equation.effects} if effects else set()
        for place in kept:
            waiting += self.equations[place].inputs
        needed = set()
        while waiting:
            variable = waiting.pop()
            needed.add(variable)
            producer = self._producer_places.get(variable)
            if producer is not None and producer not in kept and variable not in given:
                kept.add(producer)
                waiting += self.equations[producer].inputs
        equations = [self.equations[place] for place in sorted(kept)]
        return replace(self._keeping_values(needed), outputs=outputs, equations=equations)

    def cut(self, variables: Iterable[int]) -> "Graph":
        """The part that computes the outputs from these variables, in place of the graph's inputs.

        Its inputs are those of the variables that it reads, in the order given.
        """
        given = dict.fromkeys(variables)  # a set that keeps their order
        part = self.only(self.outputs, given=given)
        read = set(jax.tree.leaves(self.outputs))
        for equation in part.equations:
            read.update(equation.inputs)
        inputs = [variable for variable in given if variable in read]
        return replace(part._keeping_values(read.difference(inputs)), inputs=inputs)

    def _keeping_values(self, kept: Collection[int]) -> "Graph":
        """The graph with only those constants and literals whose variables are in `kept`."""
        constants = {variable: value for variable, value in self.constants.items() if variable in kept}
        literals = {variable: value for variable, value in self.literals.items() if variable in kept}
        return replace(self, constants=constants, literals=literals)

    def depending_on(self, variables: Iterable[int]) -> set[int]:
        """These variables and all that are computed from them.

        The results of an equation that has effects are always included, with all that follows, as it must run each
        time.
        """
        found = set(variables)
        for equation in self.equations:
            if equation.effects or found.intersection(equation.inputs):
                found.update(equation.outputs)
        return found

    def lifted(self, literals: Sequence[int] = ()) -> tuple["Graph", tuple[Any, ...]]:
        """The graph with its constants, and these literals, as leading inputs; and their values."""
        values = dict(self.constants)
        for variable in literals:
            values[variable] = np.asarray(self.literals[variable], self.types[variable].dtype)
        rest = self._keeping_values(self.literals.keys() - values.keys())
        return replace(rest, inputs=[*values, *self.inputs]), tuple(values.values())

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two graphs only if they compute the same function."""
        equations = tuple((equation.key, equation.inputs, equation.outputs) for equation in self.equations)
        fixed = self.constants | self.literals
        values = tuple((variable, self.types[variable], _frozen(np.asarray(fixed[variable]))) for variable in fixed)
        inputs = tuple((variable, self.types[variable].shape, self.types[variable].dtype) for variable in self.inputs)
        outputs, structure = jax.tree.flatten(self.outputs)
        return equations, values, inputs, tuple(outputs), structure

    def text(self) -> str:
        """The equations as text, without the values of constants or literals.

        The text is the same in every process that has the same JAX, so checkpoints can hash it.
        """
        lines = []
        for equation in self.equations:
            parameters = [_as_text(value) for value in equation.deciding_params.values()]
            lines.append(f"{equation.name}{equation.inputs}{parameters}")
        return re.sub(r"0x[0-9a-f]+", "", ";".join(lines))  # without addresses

    def has_open_loops(self) -> bool:
        """Whether it has a `while_loop` that may be the user's, and so may never end. Ours all have a bound."""
        return self.calls_user_code and self._has_while_loop()

    def _has_while_loop(self) -> bool:
        return any(
            equation.name == "while" or any(inner._has_while_loop() for inner in subgraphs(equation.eqn))
            for equation in self.equations
        )

    def largest(self) -> int:
        """The size of the largest array that any equation makes."""
        sizes = [1]
        for equation in self.equations:
            sizes.append(self._largest_of(equation.outputs))
            sizes += [inner.largest() for inner in subgraphs(equation.eqn)]
        return max(sizes)

    def operations(self) -> float:
        """A rough count of the arithmetic in one run: one for each element of each equation's largest array."""
        total = 0.0
        for equation in self.equations:
            inner = sum(each.operations() for each in subgraphs(equation.eqn))
            repeats = equation.params.get("length", 1)  # of a scan
            total += self._largest_of(equation.inputs + equation.outputs) + repeats * inner
        return total

    def _largest_of(self, variables: Iterable[int]) -> int:
        """The largest size among some variables. A token, which orders effects, has none."""
        return max((getattr(self.types[variable], "size", 0) for variable in variables), default=0)


_shared_graphs: weakref.WeakKeyDictionary[Subprogram, Graph] = weakref.WeakKeyDictionary()


class _Flattener:
    """Builds the graph of one program, copying in the equations of the wrappers that are named in `inline`."""

    def __init__(self, inline: Collection[str]) -> None:
        self._graph = Graph()
        self._inline = inline
        self._successors: dict[int, int] = {}  # by a reference's variable, the one that it has after its next use

    def graph_of(self, program: Subprogram) -> Graph:
        graph = self._graph
        jaxpr = getattr(program, "jaxpr", program)
        graph.inputs = [graph.add_variable(var.aval) for var in jaxpr.invars]
        graph.outputs = self._add_program(program, graph.inputs)
        return graph

    def _add_program(self, program: Any, arguments: Sequence[int]) -> list[int]:
        """Add a program that reads these variables, and return those of its results."""
        jaxpr = getattr(program, "jaxpr", program)
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            variables[var] = self._add_constant(var.aval, value)
        for eqn in jaxpr.eqns:
            inputs = tuple(self._variable_of(atom, variables) for atom in eqn.invars)
            self._note_user_code(eqn)
            if eqn.primitive.name in self._inline:
                outputs = self._add_program(eqn.params[WRAPPERS[eqn.primitive.name]], inputs)
            else:
                outputs = self._add_equation(eqn, inputs)
            variables.update(zip(eqn.outvars, outputs, strict=True))
        return [self._variable_of(atom, variables) for atom in jaxpr.outvars]

    def _add_constant(self, aval: Any, value: jax.Array) -> int:
        """A new variable for one of a program's constants."""
        graph = self._graph
        variable = graph.add_variable(aval)
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key) and not isinstance(value, jax.core.Tracer):
            return self._add_random_key(value)
        graph.constants[variable] = value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
        return variable

    def _add_random_key(self, key: jax.Array) -> int:
        """Add a constant random key, as its bits and an equation that wraps them, and return the key's variable.

        Constants are hashed and sent to devices as plain arrays, which a key is not.
        """
        with jax.core.eval_context():
            bits = np.asarray(jax.random.key_data(key))
        wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(key))
        (variable,) = self._add_program(jax.make_jaxpr(wrap)(bits), [self._graph.add_constant(bits)])
        return variable

    def _add_equation(self, eqn: JaxprEqn, inputs: tuple[int, ...]) -> list[int]:
        """Add an equation, and return the variables of its own results."""
        graph = self._graph
        outputs = [graph.add_variable(var.aval) for var in eqn.outvars]
        references = tuple(place for place, variable in enumerate(inputs) if is_reference(graph.types[variable]))
        used = [inputs[place] for place in references]
        for variable in used:
            self._successors[variable] = graph.add_variable(graph.types[variable])
        successors = [self._successors[variable] for variable in used]
        graph.equations.append(Equation(eqn, inputs, (*outputs, *successors), references))
        return outputs

    def _variable_of(self, atom: Var | Literal, variables: dict[Var, int]) -> int:
        """The graph's variable for one of JAX's, or a new variable for a literal.

        A mutable reference gets a new variable at each use, and the latest is returned.
        """
        graph = self._graph
        if isinstance(atom, Literal):
            variable = graph.add_variable(atom.aval)
            values = graph.constants if graph.types[variable].shape else graph.literals
            values[variable] = atom.val
            return variable
        variable = variables[atom]
        while variable in self._successors:
            variable = self._successors[variable]
        return variable

    def _note_user_code(self, eqn: JaxprEqn) -> None:
        """Set the graph's `calls_user_code` and `has_user_rules`, if this equation or one within it calls for that."""
        graph = self._graph
        programs = programs_of(eqn)
        if programs and wraps_user_code(eqn, programs):
            graph.calls_user_code = True
            graph.has_user_rules |= eqn.primitive.name.startswith("custom")
        for inner in map(Graph.of, programs):
            graph.calls_user_code |= inner.calls_user_code
            graph.has_user_rules |= inner.has_user_rules


def trace(function: Callable[..., PyTree], *arguments: PyTree, inline: Collection[str] = CALLS) -> Graph:
    """The graph of a function at arguments of these types. Its outputs have the structure of the function's."""
    # The lambda is a new function each time, so JAX cannot answer from an earlier trace.
    jaxpr, shapes = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)
    graph = _Flattener(inline).graph_of(jaxpr)
    return replace(graph, outputs=jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs))


def is_reference(aval: object) -> bool:
    """Whether a type is that of a mutable array, as `jax.new_ref` makes."""
    return isinstance(aval, AbstractRef)


def is_program(value: object) -> bool:
    """Whether an equation's parameter is a sub-program that the equation runs.

    Some libraries keep a finished trace as a parameter. Its constants are missing or are tracers, and it does not
    count.
    """
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return False
    constants = getattr(value, "consts", ())
    has_all = len(constants) == len(value.constvars)
    return has_all and not any(isinstance(constant, jax.core.Tracer) for constant in constants)


def programs_of(eqn: JaxprEqn) -> list[Subprogram]:
    """The sub-programs among an equation's parameters, such as a loop's body or the branches of a `cond`."""
    parts: list[Subprogram] = []
    for value in eqn.params.values():
        parts += value if isinstance(value, tuple) else [value]
    return list(filter(is_program, parts))


def subgraphs(eqn: JaxprEqn) -> list[Graph]:
    """The graphs of an equation's sub-programs."""
    return [Graph.of(program) for program in programs_of(eqn)]


def scan_counts(equation: Equation, body: Graph) -> tuple[int, int]:
    """How many leading operands of a scan are constants, and how many after those are carried.

    The rest are scanned, and show it by having one more axis than the body sees.
    """

    def count_unscanned(outer: Sequence[Any], inner: Sequence[int]) -> int:
        return sum(var.aval.ndim == body.types[variable].ndim for var, variable in zip(outer, inner, strict=True))

    carried = count_unscanned(equation.eqn.outvars, body.outputs)
    return count_unscanned(equation.eqn.invars, body.inputs) - carried, carried


def _frozen(value: Any) -> Hashable:
    """A parameter or an array in a form that can be hashed and compared."""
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


def _as_text(value: Any) -> str:
    """A parameter as `Graph.text` shows it. A function is left out."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_text, value))})"
    if is_program(value):
        return Graph.of(value).text()
    return "" if callable(value) else str(value)
