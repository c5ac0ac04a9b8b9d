"""Evaluate a graph with NumPy, which needs no compiling and shares no code with the programs that it checks.

An equation is compiled by itself if it is a long loop, or if no rule here covers its primitive, its parameters, its
types and the values of its operands.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers
from scipy import special

from ppl._graph.graph import WRAPPERS, Equation, Graph, is_reference, scan_counts
from ppl._graph.recent import traced
from ppl._utils.arrays import PyTree, Shape

# A way to compute an equation. It is given the equation and then its operands.
Apply: TypeAlias = Callable[..., PyTree]
# A primitive in NumPy. It is given the operands, and the parameters as keywords. Its result is afterwards cast and
# broadcast to the type that the equation declares.
Rule: TypeAlias = Callable[..., PyTree]
Axes: TypeAlias = Sequence[int]
ProductNumbers: TypeAlias = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]  # of each factor: the summed, then the batched

_LONGEST_LOOP = 30_000  # equations in all. They take a few microseconds each, so a longer loop is quicker compiled
_SMALL_ARRAY = 100  # elements; up to about so many, filling an array is quicker than making a broadcast view
_SAME_NAME = "abs add cos exp exp2 expm1 floor ceil log log1p sin sqrt square tan tanh"
_OPERATORS = "eq ge gt le lt ne neg mul sub xor"


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """JAX rounds a quotient of integers towards 0, where NumPy rounds down."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


ELEMENTWISE: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **dict.fromkeys(["convert_element_type", "copy", "name", "stop_gradient"], lambda x: x),
    "add_any": np.add,
    "and": operator.and_,
    "atan2": np.arctan2,
    "digamma": special.digamma,
    "div": _divide,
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
    "select_n": _select,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def positions(size: int, axis: int, ndim: int) -> np.ndarray:
    """0, 1, … along one axis of an array whose other axes have length 1."""
    return np.arange(size).reshape([size if each == axis else 1 for each in range(ndim)])


def _broadcast(x: np.ndarray, shape: Shape, broadcast_dimensions: Axes, **_: object) -> np.ndarray:
    """The operand with its axes in their new places, and length 1 along the others."""
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])


def _reshape(x: np.ndarray, new_sizes: Shape, dimensions: Axes | None, **_: object) -> np.ndarray:
    permuted = x.transpose(dimensions) if dimensions else x
    return permuted.reshape(new_sizes)


def _slice(x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> np.ndarray:
    steps = strides or (1,) * x.ndim
    return x[tuple(map(slice, start_indices, limit_indices, steps))]


def _dynamic_slice(x: np.ndarray, *starts: np.ndarray, slice_sizes: Shape) -> np.ndarray:
    """A slice that would pass an end is moved back inside."""
    window = []
    for start, length, size in zip(starts, x.shape, slice_sizes, strict=True):
        first = np.clip(start, 0, length - size)
        window.append(slice(first, first + size))
    return x[tuple(window)]


def _pad(x: np.ndarray, fill: np.ndarray, padding_config: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """Each axis gets so many fills before, after and between its elements. A negative count cuts elements off."""
    for axis, (before, after, between) in enumerate(padding_config):
        stride = between + 1
        spread_length = max(0, (x.shape[axis] - 1) * stride + 1)
        length = before + spread_length + after
        places = before + stride * np.arange(x.shape[axis])
        is_kept = (places >= 0) & (places < length)
        padded = np.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), fill)
        padded.swapaxes(0, axis)[places[is_kept]] = x.swapaxes(0, axis)[is_kept]
        x = padded
    return x


def _gathered_places(
    shape: Shape, index: np.ndarray, numbers: GatherDimensionNumbers | ScatterDimensionNumbers, sizes: Sequence[int]
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """For each element that a gather takes from a table of this shape: its place, and whether it lay inside.

    The place is a NumPy index, clamped to the table. Each row of `index` starts a window of these sizes. A scatter
    writes to the same places, and its dimension numbers are a gather's under other names.
    """
    window_axes, collapsed_axes, indexed_axes, batch_axes, batch_axes_of_index = numbers
    ndim = len(window_axes) + index.ndim - 1
    row_axes = [axis for axis in range(ndim) if axis not in window_axes]
    sliced_axes = [axis for axis in range(len(shape)) if axis not in (*collapsed_axes, *batch_axes)]
    places = [np.zeros((1,) * ndim, int)] * len(shape)
    is_inside = np.ones((1,) * ndim, bool)
    for axis, along in zip(sliced_axes, window_axes, strict=True):
        places[axis] = positions(sizes[axis], along, ndim)
    for axis, along in zip(batch_axes, batch_axes_of_index, strict=True):
        places[axis] = positions(shape[axis], row_axes[along], ndim)
    for column, axis in enumerate(indexed_axes):
        start = np.expand_dims(index[..., column], tuple(window_axes)).astype(int, copy=False)
        clamped = np.clip(start, 0, shape[axis] - sizes[axis])
        places[axis] = places[axis] + clamped
        is_inside = is_inside & (clamped == start)
    return tuple(places), is_inside


def _gather(
    x: np.ndarray,
    index: np.ndarray,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: GatherScatterMode,
    fill_value: float,
    **_: object,
) -> np.ndarray:
    places, is_inside = _gathered_places(x.shape, index, dimension_numbers, slice_sizes)
    return np.where(is_inside, x[places], fill_value) if mode == GatherScatterMode.FILL_OR_DROP else x[places]


def _scatter(
    x: np.ndarray,
    index: np.ndarray,
    updates: np.ndarray,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
    update_jaxpr: object,
    **_: object,
) -> np.ndarray:
    """Set the updates in a copy of `x`; or add them, if there is an `update_jaxpr`, as `scatter-add` has."""
    window_axes, inserted_axes, _indexed_axes, batch_axes, _batch_axes_of_index = dimension_numbers
    window_sizes = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*inserted_axes, *batch_axes) else next(window_sizes) for axis in range(x.ndim)]
    places, is_inside = _gathered_places(x.shape, index, dimension_numbers, sizes)
    is_kept = np.broadcast_to(is_inside | (mode == GatherScatterMode.CLIP), updates.shape)
    places = tuple(np.broadcast_to(place, updates.shape)[is_kept] for place in places)
    result = x.copy()
    if update_jaxpr:
        np.add.at(result, places, updates[is_kept])
    else:
        result[places] = updates[is_kept]
    return result


def product_axes(ndims: tuple[int, ...], dimension_numbers: ProductNumbers) -> tuple[list[int], list[int], list[int]]:
    """The subscripts of a `dot_general`, as `einsum` takes them: of its two factors and of its result."""
    (left_summed, right_summed), (left_batched, right_batched) = dimension_numbers
    left = list(range(ndims[0]))
    right = list(range(ndims[0], sum(ndims)))
    for left_axis, right_axis in zip((*left_summed, *left_batched), (*right_summed, *right_batched), strict=True):
        right[right_axis] = left_axis
    unpaired = [axis for axis in left + right if (axis in left) != (axis in right)]
    return left, right, [*left_batched, *unpaired]


def _product(
    a: np.ndarray,
    b: np.ndarray,
    dimension_numbers: ProductNumbers,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> np.ndarray:
    a = a.astype(preferred_element_type or a.dtype, copy=False)
    b = b.astype(preferred_element_type or b.dtype, copy=False)
    summed, (batched, _right_batched) = dimension_numbers
    if not batched:
        return np.tensordot(a, b, summed)  # which calls BLAS
    left, right, result = product_axes((a.ndim, b.ndim), dimension_numbers)
    return np.einsum(a, left, b, right, result)


def _cholesky(x: np.ndarray) -> np.ndarray:
    """As in JAX, a matrix that is not positive definite gives NaN, and does not spoil the rest of its batch."""
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        if x.ndim > 2:
            return np.stack([_cholesky(each) for each in x])
        return np.tril(np.full_like(x, np.nan))


def _triangular_solve(
    a: np.ndarray, b: np.ndarray, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: object
) -> np.ndarray:
    """The x for which a x = b, or x a = b, which is solved as its transpose."""
    from scipy.linalg import solve_triangular

    trans = "T" if transpose_a == left_side else "N"
    solve = functools.partial(solve_triangular, trans=trans, lower=lower, unit_diagonal=unit_diagonal)
    solve_each = np.vectorize(solve, [b.dtype], signature="(n,n),(n,k)->(n,k)")
    return solve_each(a, b) if left_side else solve_each(a, b.mT).mT


def _cumulative(function: np.ufunc, x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    if reverse:
        return np.flip(function.accumulate(np.flip(x, axis), axis), axis)
    return function.accumulate(x, axis)


def _reduce(function: np.ufunc, x: np.ndarray, axes: Axes, **_: object) -> np.ndarray:
    """As in JAX, the greatest of no numbers is −∞, and the least is ∞."""
    if x.size or function.identity is not None:
        return function.reduce(x, tuple(axes))
    initial = -np.inf if function is np.maximum else np.inf
    return function.reduce(x.astype(float), tuple(axes), initial=initial)


def _cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """The branch of `lax.platform_dependent` that a CPU takes. None marks the default."""
    return next(branch for branch, names in enumerate(platforms) if names is None or "cpu" in names)


# These only move elements about, so an analysis learns where each goes by running them on its position.
MOVES: dict[str, Rule] = {
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}
RULES: dict[str, Rule] = {
    **MOVES,
    "optimization_barrier": lambda *operands: operands,
    **{f"reduce_{name}": functools.partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_cumulative, _REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")},
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "dot_general": _product,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: positions(shape[dimension], dimension, len(shape)),
    "platform_index": _cpu_branch,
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


def _numpy_rule(equation: Equation, dtypes: Sequence[np.dtype]) -> Rule | None:
    """The rule with the equation's parameters bound, if one covers those and the types of its variables."""
    name = equation.name
    parameters = equation.params
    are_covered = all(key in _COVERED or value is None for key, value in parameters.items())
    applies_a_function = name == "scatter" and parameters["update_jaxpr"]  # as `x.at[i].apply(f)` does
    if not are_covered or applies_a_function or not _TYPES.issuperset(dtypes):
        return None
    if name in RULES:
        return functools.partial(RULES[name], **parameters)
    return ELEMENTWISE.get(name)


def _is_defined(name: str, operands: list[np.ndarray], result_type: np.dtype) -> bool:
    """Whether a primitive has a proper result at these values. Where it has none, NumPy and JAX make up their own."""
    if name == "convert_element_type" and operands[0].dtype.kind == "f" and result_type.kind in "iu":
        limits = np.iinfo(result_type)
        return bool(((operands[0] >= limits.min) & (operands[0] < limits.max)).all())
    if name in ("div", "rem") and result_type.kind != "f":
        return bool((operands[1] > 0).all())
    if name == "select_n" and operands[0].dtype != bool:
        which, *cases = operands
        return bool(((which >= 0) & (which < len(cases))).all())
    if name == "digamma":
        return bool(((operands[0] > 0) | (operands[0] % 1 > 0)).all())
    if name == "triangular_solve" and not operands[0].diagonal(axis1=-2, axis2=-1).all():
        return False
    if name in ("cholesky", "triangular_solve"):
        return all(np.isfinite(each).all() for each in operands)
    return True


def _scan(equation: Equation, operands: list[np.ndarray]) -> list[np.ndarray] | None:
    """The results of a `scan`, by a loop in Python; or None if it is too long for that."""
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

    def apply_inner(inner: Equation, *values: np.ndarray) -> PyTree:
        return functions[inner.outputs](*values)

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
    """Step into an equation's sub-program if it has one, and otherwise compile it."""
    if equation.name in WRAPPERS:
        return Graph.of(equation.params[WRAPPERS[equation.name]]).run(apply, operands)
    if equation.name == "cond":
        branch, *arguments = operands
        return Graph.of(equation.params["branches"][branch]).run(apply, arguments)
    results = _scan(equation, operands) if equation.name == "scan" else None
    return results or _compiled(equation, *operands)


def _function_of(equation: Equation) -> Callable[..., PyTree]:
    """The equation as a function of its operands, which may be NumPy's arrays or JAX's."""
    operand_types: list[Any] = [var.aval for var in equation.eqn.invars]
    result_types: list[Any] = [var.aval for var in equation.eqn.outvars]
    if any(map(is_reference, operand_types + result_types)):
        return functools.partial(_eagerly, equation)
    if not result_types:  # a print, which has no result to check
        return lambda *_: []
    dtypes: list[Any] = [getattr(aval, "dtype", None) for aval in operand_types + result_types]
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes):  # random keys, and other types that NumPy lacks
        return functools.partial(_compiled, equation)
    rule = _numpy_rule(equation, dtypes)
    name = equation.name

    def function(*given: PyTree) -> PyTree:
        operands = list(map(np.asarray, given, dtypes))
        if rule and _is_defined(name, operands, result_types[0].dtype):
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
    """An `apply` that rounds at random. How far the outputs then move shows how much of them is rounding."""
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
        return result if equation.name in _EXACT else jax.tree.map(perturbed, result)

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
