"""Evaluate a graph with NumPy, which needs no compiling and shares no code with the programs that it checks.

An equation is compiled by itself if it is a long loop, or if no rule here covers its primitive, its parameters, its
types and the values of its operands.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.lax import GatherScatterMode
from scipy import special

from ppl._graph.graph import WRAPPERS, Equation, Graph, is_reference, scan_counts
from ppl._graph.recent import traced

Apply = Callable[..., Any]  # a way to take an equation: of the equation, and then its operands

_LONGEST_LOOP = 30_000  # in equations, of a few microseconds each
_SAME_NAME = "abs add cos exp exp2 expm1 floor ceil log log1p sin sqrt square tan tanh"
_OPERATORS = "eq ge gt le lt ne neg mul sub xor"

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **dict.fromkeys(["copy", "name", "stop_gradient"], lambda x: x),
    "add_any": np.add,
    "and": operator.and_,
    "atan2": np.arctan2,
    "convert_element_type": lambda x: x,  # every result is cast to its type
    "digamma": special.digamma,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "erf": special.erf,
    "erfc": special.erfc,
    "is_finite": np.isfinite,
    "lgamma": lambda x: np.where(x == -np.inf, np.inf, special.gammaln(x)),
    "logistic": special.expit,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "or": operator.or_,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "select_n": lambda which, *cases: np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases),
}
_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or}


def _broadcast(x: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])  # every result is broadcast to its shape


def _pad(x: Any, fill: Any, padding_config: Any) -> Any:
    for axis, (low, high, between) in enumerate(padding_config):
        size = max(0, (x.shape[axis] - 1) * (between + 1) + 1) + low + high
        places = low + np.arange(x.shape[axis]) * (between + 1)
        kept, before = (places >= 0) & (places < size), (slice(None),) * axis
        padded = np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill)
        padded[(*before, places[kept])] = x[(*before, kept)]
        x = padded
    return x


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any) -> Any:
    firsts = [np.clip(start, 0, full - size) for start, full, size in zip(starts, x.shape, slice_sizes, strict=True)]
    return x[tuple(slice(first, first + size) for first, size in zip(firsts, slice_sizes, strict=True))]


def _places(shape: Any, index: Any, numbers: Any, sizes: Any) -> tuple[tuple[Any, ...], Any]:
    """For each element that a gather takes, its clamped place along each axis, and whether no clamping was needed.

    A scatter's dimension numbers are a gather's under other names.
    """
    window, collapsed, indexed, batched, index_batched = numbers
    ndim = len(window) + index.ndim - 1
    rows = [axis for axis in range(ndim) if axis not in window]
    sliced = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    places, inside = [np.zeros((1,) * ndim, int)] * len(shape), np.ones((1,) * ndim, bool)
    for axis, along in zip(sliced, window, strict=True):
        places[axis] = positions(sizes[axis], along, ndim)
    for axis, along in zip(batched, index_batched, strict=True):
        places[axis] = positions(shape[axis], rows[along], ndim)
    for column, axis in enumerate(indexed):
        start = np.expand_dims(index[..., column], window).astype(int, copy=False)
        clamped = np.clip(start, 0, shape[axis] - sizes[axis])
        places[axis], inside = places[axis] + clamped, inside & (clamped == start)
    return tuple(places), inside


def positions(size: int, axis: int, ndim: int) -> np.ndarray:
    """0, 1, … along one axis of an array whose other axes have length 1."""
    return np.arange(size).reshape([size if each == axis else 1 for each in range(ndim)])


def _gather(x: Any, index: Any, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any) -> Any:
    places, inside = _places(x.shape, index, dimension_numbers, slice_sizes)
    return np.where(inside, x[places], fill_value) if mode == GatherScatterMode.FILL_OR_DROP else x[places]


def _scatter(x: Any, index: Any, updates: Any, dimension_numbers: Any, mode: Any, update_jaxpr: Any, **_: Any) -> Any:
    window, inserted, _indexed, batched, _index_batched = dimension_numbers
    lengths = (updates.shape[axis] for axis in window)
    sizes = [1 if axis in (*inserted, *batched) else next(lengths) for axis in range(x.ndim)]
    places, inside = _places(x.shape, index, dimension_numbers, sizes)
    kept, result = np.broadcast_to(inside | (mode == GatherScatterMode.CLIP), updates.shape), x.copy()
    places = tuple(np.broadcast_to(place, updates.shape)[kept] for place in places)
    (np.add.at if update_jaxpr else operator.setitem)(result, places, updates[kept])
    return result


def product_axes(ndims: tuple[int, ...], dimension_numbers: Any) -> tuple[list[int], list[int], list[int]]:
    """The subscripts of a `dot_general`, as `einsum` takes them: of its two factors and of its result."""
    summed, batched = dimension_numbers
    left, right = list(range(ndims[0])), list(range(ndims[0], sum(ndims)))
    for a, b in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
        right[b] = a
    return left, right, [*batched[0], *(axis for axis in left + right if (axis in left) != (axis in right))]


def _product(a: Any, b: Any, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Any:
    a, b = (x.astype(preferred_element_type or x.dtype, copy=False) for x in (a, b))
    if not dimension_numbers[1][0]:
        return np.tensordot(a, b, dimension_numbers[0])
    left, right, result = product_axes((a.ndim, b.ndim), dimension_numbers)
    return np.einsum(a, left, b, right, result)


def _cholesky(x: Any) -> Any:
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        return np.stack([_cholesky(each) for each in x]) if x.ndim > 2 else np.tril(np.full_like(x, np.nan))


def _triangular_solve(a: Any, b: Any, left_side: bool, lower: bool, transpose_a: bool, **options: Any) -> Any:
    from scipy.linalg import solve_triangular

    def solve(a: Any, b: Any) -> Any:
        return solve_triangular(a, b, int(transpose_a == left_side), lower, options["unit_diagonal"], False, False)

    each = np.vectorize(solve, [b.dtype], signature="(n,n),(n,k)->(n,k)")
    return each(a, b) if left_side else each(a, b.mT).mT


def _cumulative(function: Any, x: Any, axis: int, reverse: bool) -> Any:
    return np.flip(function.accumulate(np.flip(x, axis), axis), axis) if reverse else function.accumulate(x, axis)


def _reduce(function: Any, x: Any, axes: Any, **_: Any) -> Any:
    if x.size or function.identity is not None:
        return function.reduce(x, tuple(axes))
    return function.reduce(x.astype(float), tuple(axes), initial=-np.inf if function is np.maximum else np.inf)


# These only move elements about, so `structure` learns where each goes by running them on its position.
MOVES: dict[str, Callable[..., Any]] = {
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [None] * x.ndim))
    ],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}
RULES: dict[str, Callable[..., Any]] = {
    **MOVES,
    "optimization_barrier": lambda *operands: operands,
    **{f"reduce_{name}": functools.partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_cumulative, _REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")},
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "dot_general": _product,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.broadcast_to(positions(shape[dimension], dimension, len(shape)), shape),
    "platform_index": lambda platforms: next(i for i, each in enumerate(platforms) if each is None or "cpu" in each),
    "scatter": _scatter,
    "scatter-add": _scatter,
    "triangular_solve": _triangular_solve,
}
# These round nothing, and a derivative rule may compare their result with an operand.
_EXACT = {*MOVES, "abs", "broadcast_in_dim", "copy", "max", "min", "name", "neg", "reduce_max", "reduce_min"}
_EXACT |= {"optimization_barrier", "select_n", "stop_gradient"}


# The parameters that the rules read, or that cannot change a result.
_PARAMETERS = """
axes axis broadcast_dimensions conjugate_a dimension dimension_numbers dimensions dtype fill_value index_dtype
indices_are_sorted left_side limit_indices lower mode name new_dtype new_sizes out_sharding padding_config
permutation platforms precision preferred_element_type reps reverse shape sharding sizes slice_sizes start_indices
strides transpose_a unique_indices unit_diagonal update_consts update_jaxpr weak_type y
"""
_COVERED = frozenset(_PARAMETERS.split())
_TYPES = frozenset(map(np.dtype, "?bhilqBHILQfd"))  # flags, integers, and floats of 32 and 64 bits


def _is_covered(equation: Equation) -> bool:
    """Whether an equation has a rule, whatever the values of its operands."""
    parameters, variables = equation.params, (*equation.eqn.invars, *equation.eqn.outvars)
    if equation.name not in ELEMENTWISE and equation.name not in RULES:
        return False
    if equation.name == "scatter" and parameters["update_jaxpr"]:  # as `x.at[i].apply(f)` makes
        return False
    is_known = all(name in _COVERED or value is None for name, value in parameters.items())
    return is_known and all(each.aval.dtype in _TYPES for each in variables)


def _is_defined(name: str, operands: list[np.ndarray], kind: Any) -> bool:
    """Whether NumPy means by these values what JAX does. Each has its own idea of what has no proper result."""
    if name == "convert_element_type" and operands[0].dtype.kind == "f" and kind.dtype.kind in "iu":
        limits = np.iinfo(kind.dtype)
        return bool(((operands[0] >= limits.min) & (operands[0] < limits.max)).all())
    if name in ("div", "rem") and kind.dtype.kind != "f":
        return bool((operands[1] > 0).all())
    if name == "select_n" and operands[0].dtype != bool:
        return bool(((operands[0] >= 0) & (operands[0] < len(operands) - 1)).all())
    if name == "digamma":
        return bool(((operands[0] > 0) | (operands[0] % 1 > 0)).all())
    if name == "cholesky":
        return bool(np.isfinite(operands[0]).all())
    if name == "triangular_solve":
        return bool(operands[0].diagonal(0, -2, -1).all() and all(np.isfinite(each).all() for each in operands))
    return True


def _scan(equation: Equation, operands: list[Any]) -> list[Any] | None:
    body, parameters = Graph.of(equation.params["jaxpr"]), equation.params
    shapes = [var.aval.shape for var in equation.eqn.outvars]
    counts_match = (len(body.inputs), len(body.outputs)) == (len(operands), len(shapes))
    if not counts_match or not 0 < parameters["length"] * len(body.equations) <= _LONGEST_LOOP:
        return None
    fixed, carried = scan_counts(equation, body)
    whole = fixed + carried
    carry, rows, order = operands[fixed:whole], [], -1 if parameters["reverse"] else 1
    rules = {equation.outputs: _rule(equation) for equation in body.equations}
    for time in range(parameters["length"])[::order]:
        results = body.run(
            lambda equation, *inner: rules[equation.outputs](*inner),
            [*operands[:fixed], *carry, *(x[time] for x in operands[whole:])],
        )
        carry = results[:carried]
        rows.append(results[carried:])
    return [*carry, *(np.stack(column) for column in zip(*rows[::order], strict=True))]


def _compiled(equation: Equation, operands: Sequence[Any]) -> Any:
    key = equation.key, tuple(var.aval for var in equation.eqn.invars), jax.config.jax_enable_x64
    with jax.core.eval_context():
        return traced.get(key, lambda: jax.jit(equation.bind))(*operands)


def _eagerly(equation: Equation, *operands: Any) -> Any:
    with jax.core.eval_context():
        return equation.bind(*(jax.numpy.asarray(each) if isinstance(each, np.ndarray) else each for each in operands))


def _rule(equation: Equation) -> Callable[..., Any]:
    """The equation as a function of arrays of any kind."""
    eqn, name = equation.eqn, equation.name
    types, kinds = ([var.aval for var in each] for each in (eqn.invars, eqn.outvars))
    if any(map(is_reference, types + kinds)):
        return functools.partial(_eagerly, equation)
    if not kinds:  # a print, which has no result to check
        return lambda *_: []
    if not all(isinstance(getattr(kind, "dtype", None), np.dtype) for kind in types + kinds):
        return lambda *operands: _compiled(equation, operands)  # random keys, and other types that NumPy lacks
    numpy_rule = _is_covered(equation) and (ELEMENTWISE.get(name) or functools.partial(RULES[name], **eqn.params))
    dtypes, is_several = [kind.dtype for kind in types], eqn.primitive.multiple_results

    def rule(*given: Any) -> Any:
        operands = list(map(np.asarray, given, dtypes))
        result = (
            numpy_rule(*operands)
            if numpy_rule and _is_defined(name, operands, kinds[0])
            else _nested(equation, operands)
        )
        return list(map(_typed, result, kinds)) if is_several else _typed(result, kinds[0])

    return rule


def _nested(equation: Equation, operands: list[Any]) -> Any:
    parameters = equation.params
    if equation.name in WRAPPERS:
        return Graph.of(parameters[WRAPPERS[equation.name]]).run(apply, operands)
    if equation.name == "cond":
        return Graph.of(parameters["branches"][operands[0]]).run(apply, operands[1:])
    return (equation.name == "scan" and _scan(equation, operands)) or _compiled(equation, operands)


def apply(equation: Equation, *operands: Any) -> Any:
    return _rule(equation)(*operands)


def _typed(value: Any, kind: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype != kind.dtype:
        array = (array if kind.dtype.kind == "c" else array.real).astype(kind.dtype)
    if array.shape == kind.shape:
        return array
    return np.full(kind.shape, array) if kind.size < 100 else np.broadcast_to(array, kind.shape)


def evaluate(graph: Graph, *arguments: Any, apply: Apply = apply) -> Any:
    """The graph's outputs as NumPy arrays."""
    with np.errstate(all="ignore"):
        return jax.tree.map(np.asarray, graph.run(apply, arguments))


def roughly(seed: int) -> Callable[..., Any]:
    """An `apply` that rounds at random. How far the outputs then move shows how much of them is rounding."""
    generator = np.random.default_rng(seed)

    def perturbed(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
            return x
        error = np.finfo(x.dtype).eps * generator.uniform(-2, 2, x.shape)
        return np.where(x == np.floor(x), x, x * (1 + error)).astype(x.dtype)

    def rounded(equation: Equation, *operands: Any) -> Any:
        if equation.name in WRAPPERS:
            return Graph.of(equation.params[WRAPPERS[equation.name]]).run(rounded, operands)
        return (
            apply(equation, *operands)
            if equation.name in _EXACT
            else jax.tree.map(perturbed, apply(equation, *operands))
        )

    return rounded


class Known:
    """The values in a graph that depend on none of its inputs, each worked out once, when it is asked for."""

    def __init__(self, graph: Graph, given: dict[int, Any] | None = None) -> None:
        self._graph, self._values = graph, graph.constants | graph.literals | (given or {})
        traced = [variable for variable, value in self._values.items() if isinstance(value, jax.core.Tracer)]
        self._unknown = graph.depending_on(
            [*traced, *(variable for variable in graph.inputs if variable not in self._values)]
        )

    def __call__(self, variable: int) -> np.ndarray | None:
        if variable in self._unknown:
            return None
        if variable not in self._values:
            part = self._graph.only(variable).cut(self._values)
            self._values[variable] = evaluate(part, [self._values[each] for each in part.inputs])
        return np.asarray(self._values[variable])
