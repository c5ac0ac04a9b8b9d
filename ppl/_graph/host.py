"""Evaluate a graph with NumPy, which needs no compiling and shares no code with the programs that it checks.

An equation is compiled by itself if it is a long loop, or if none of `numpy_rules` covers its primitive, its
parameters, its types and the values of its operands.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from ppl._graph import numpy_rules
from ppl._graph.graph import WRAPPERS, Equation, Graph, is_reference, scan_counts
from ppl._graph.recent import traced
from ppl._utils.arrays import PyTree

# A way to compute an equation. It is given the equation and then its operands.
Apply: TypeAlias = Callable[..., PyTree]

_LONGEST_LOOP = 30_000  # steps × equations. Each takes a few microseconds, so a longer loop is quicker compiled
_SMALL_ARRAY = 100  # elements; up to about so many, filling an array is quicker than making a broadcast view


def _scan(equation: Equation, operands: list[np.ndarray]) -> list[np.ndarray] | None:
    """The results of a `scan`, by a loop in Python.

    It gives None if the loop is empty or too long, or if the body's inputs and outputs do not match the equation's.
    """
    body = Graph.of(equation.params["jaxpr"])
    length = equation.params["length"]
    is_plain = len(body.inputs) == len(operands) and len(body.outputs) == len(equation.eqn.outvars)
    if not is_plain or not 0 < length * len(body.equations) <= _LONGEST_LOOP:
        return None
    fixed, carried = scan_counts(equation, body)
    constants = operands[:fixed]
    carry = operands[fixed : fixed + carried]
    scanned = operands[fixed + carried :]
    functions = {inner.outputs: _function_of(inner) for inner in body.equations}  # made once, for all the steps
    varying = body.depending_on(body.inputs[fixed:])
    invariant = {inner.outputs for inner in body.equations if not inner.effects and varying.isdisjoint(inner.inputs)}
    latest = {}

    def apply_inner(inner: Equation, *values: np.ndarray) -> PyTree:
        """An equation's result. One that is the same at every step is computed once."""
        if inner.outputs not in invariant or inner.outputs not in latest:
            latest[inner.outputs] = functions[inner.outputs](*values)
        return latest[inner.outputs]

    direction = -1 if equation.params["reverse"] else 1
    rows = []
    for time in range(length)[::direction]:
        results = body.run(apply_inner, [*constants, *carry, *(x[time] for x in scanned)])
        carry = results[:carried]
        rows.append(results[carried:])
    columns = zip(*rows[::direction], strict=True)
    return [*carry, *map(np.stack, columns)]


def _compiled(equation: Equation, *operands: PyTree) -> PyTree:
    """The equation's result from a program of its own."""
    operand_types = tuple(var.aval for var in equation.eqn.invars)
    key = equation.key, operand_types, jax.config.jax_enable_x64
    with jax.core.eval_context():
        program = traced.get(key, lambda: jax.jit(equation.bind))
        return program(*operands)


def _eagerly(equation: Equation, *operands: PyTree) -> PyTree:
    """The equation's result from JAX with no `jit`, which could not return a mutable reference."""
    with jax.core.eval_context():
        arrays = [jax.numpy.asarray(each) if isinstance(each, np.ndarray) else each for each in operands]
        return equation.bind(*arrays)


def _without_a_rule(equation: Equation, operands: list[np.ndarray]) -> PyTree:
    """Evaluate the sub-program of a wrapper, a `cond` or a short `scan` in NumPy, and compile any other equation."""
    if equation.name in WRAPPERS:
        return Graph.of(equation.params[WRAPPERS[equation.name]]).run(apply, operands)
    if equation.name == "cond":
        branch, *arguments = operands
        return Graph.of(equation.params["branches"][branch]).run(apply, arguments)
    results = _scan(equation, operands) if equation.name == "scan" else None
    return results or _compiled(equation, *operands)


def _function_of(equation: Equation) -> Callable[..., PyTree]:
    """The equation as a function of its operands, which may be NumPy's arrays or JAX's.

    The function uses the NumPy rule where that can be trusted, and otherwise JAX. An equation with no result is
    skipped.
    """
    operand_types: list[Any] = [var.aval for var in equation.eqn.invars]
    result_types: list[Any] = [var.aval for var in equation.eqn.outvars]
    if any(map(is_reference, operand_types + result_types)):
        return functools.partial(_eagerly, equation)
    if not result_types:  # a print, which has no result to check
        return lambda *_: []
    dtypes: list[Any] = [getattr(aval, "dtype", None) for aval in operand_types + result_types]
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes):  # random keys, and other types that NumPy lacks
        return functools.partial(_compiled, equation)
    rule = numpy_rules.rule_for(equation, dtypes)
    name = equation.name

    def function(*given: PyTree) -> PyTree:
        operands = list(map(np.asarray, given, dtypes))
        if rule and numpy_rules.is_defined(name, operands, result_types[0].dtype):
            result = rule(*operands)
        else:
            result = _without_a_rule(equation, operands)
        if equation.primitive.multiple_results:
            return list(map(_conformed, result, result_types))
        return _conformed(result, result_types[0])

    return function


def _conformed(value: np.ndarray, aval: jax.ShapeDtypeStruct) -> np.ndarray:
    """A result, cast and broadcast to the type that its equation declares."""
    array = np.asarray(value)
    if array.dtype != aval.dtype:
        array = array if aval.dtype.kind == "c" else array.real
        array = array.astype(aval.dtype)
    if array.shape == aval.shape:
        return array
    return np.full(aval.shape, array) if aval.size < _SMALL_ARRAY else np.broadcast_to(array, aval.shape)


def apply(equation: Equation, *operands: PyTree) -> PyTree:
    """The result of one equation, in NumPy."""
    return _function_of(equation)(*operands)


def evaluate(graph: Graph, *arguments: PyTree, apply: Apply = apply) -> PyTree:
    """The graph's outputs as NumPy arrays."""
    with np.errstate(all="ignore"):
        return jax.tree.map(np.asarray, graph.run(apply, arguments))


def roughly(seed: int) -> Apply:
    """An `apply` that adds random rounding errors. How far the outputs move shows how much of them is rounding."""
    generator = np.random.default_rng(seed)

    def perturbed(x: object) -> object:
        """Floats moved by up to two units of their last place. Whole numbers are exact, and stay."""
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
            return x
        error = np.finfo(x.dtype).eps * generator.uniform(-2, 2, x.shape)
        return np.where(x == np.floor(x), x, x * (1 + error)).astype(x.dtype)

    def apply_roughly(equation: Equation, *operands: PyTree) -> PyTree:
        if equation.name in WRAPPERS:
            return Graph.of(equation.params[WRAPPERS[equation.name]]).run(apply_roughly, operands)
        result = apply(equation, *operands)
        return result if equation.name in numpy_rules.EXACT else jax.tree.map(perturbed, result)

    return apply_roughly


class Known:
    """The values in a graph that depend on no input but those `given`. Each is worked out when it is first wanted."""

    def __init__(self, graph: Graph, given: Mapping[int, PyTree] | None = None) -> None:
        self._graph = graph
        self._values = graph.constants | graph.literals | dict(given or {})
        tracers = [variable for variable, value in self._values.items() if isinstance(value, jax.core.Tracer)]
        open_inputs = [variable for variable in graph.inputs if variable not in self._values]
        self._unknown = graph.depending_on(tracers + open_inputs)

    def __call__(self, variable: int) -> np.ndarray | None:
        """A variable's value, or None if it is not known."""
        if variable in self._unknown:
            return None
        if variable not in self._values:
            part = self._graph.only(variable).cut(self._values)
            self._values[variable] = evaluate(part, [self._values[each] for each in part.inputs])
        return np.asarray(self._values[variable])
