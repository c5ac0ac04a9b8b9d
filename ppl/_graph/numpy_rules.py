"""JAX's primitives in NumPy, and the equations and values for which each can be trusted."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers
from scipy import special

from ppl._graph.graph import Equation
from ppl._utils.arrays import PyTree, Shape

# A primitive in NumPy. It is given the operands, and the parameters as keywords. Its result is afterwards cast and
# broadcast to the type that the equation declares.
Rule: TypeAlias = Callable[..., PyTree]
Axes: TypeAlias = Sequence[int]
ProductNumbers: TypeAlias = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]  # of each factor: the summed, then the batched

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
    """For each element that a gather takes from a table of this shape: its place, and whether it was in bounds.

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
        start = index[..., column].astype(int, copy=False)
        start = np.expand_dims(start, tuple(window_axes))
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
    gathered = x[places]
    return np.where(is_inside, gathered, fill_value) if mode == GatherScatterMode.FILL_OR_DROP else gathered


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
# These round nothing, and a derivative rule may compare their result with an operand, so `host.roughly` spares them.
EXACT = {*MOVES, "abs", "broadcast_in_dim", "copy", "max", "min", "name", "neg", "reduce_max", "reduce_min"}
EXACT |= {"optimization_barrier", "select_n", "stop_gradient"}


# The parameters that the rules read, or that cannot change a result.
_PARAMETERS = """
axes axis broadcast_dimensions conjugate_a dimension dimension_numbers dimensions dtype fill_value index_dtype
indices_are_sorted left_side limit_indices lower mode name new_dtype new_sizes out_sharding padding_config
permutation platforms precision preferred_element_type reps reverse shape sharding sizes slice_sizes start_indices
strides transpose_a unique_indices unit_diagonal update_consts update_jaxpr weak_type y
"""
_COVERED = frozenset(_PARAMETERS.split())
_TYPES = frozenset(map(np.dtype, "?bhilqBHILQfd"))  # flags, integers, and floats of 32 and 64 bits


def rule_for(equation: Equation, dtypes: Sequence[np.dtype]) -> Rule | None:
    """An equation's NumPy rule with its parameters bound, or None if no rule covers its parameters and these types."""
    name = equation.name
    parameters = equation.params
    are_covered = all(key in _COVERED or value is None for key, value in parameters.items())
    applies_a_function = name == "scatter" and parameters["update_jaxpr"]  # as `x.at[i].apply(f)` does
    if not are_covered or applies_a_function or not _TYPES.issuperset(dtypes):
        return None
    if name in RULES:
        return functools.partial(RULES[name], **parameters)
    return ELEMENTWISE.get(name)


def is_defined(name: str, operands: list[np.ndarray], result_type: np.dtype) -> bool:
    """Whether a primitive has a well-defined result at these operands, so that its NumPy rule can be trusted.

    Where it has none, as for an integer divided by 0, NumPy and JAX may give different answers.
    """
    if name == "convert_element_type" and operands[0].dtype.kind == "f" and result_type.kind in "iu":
        limits = np.iinfo(result_type)
        return bool(((operands[0] >= limits.min) & (operands[0] < limits.max)).all())
    if name in ("div", "rem") and result_type.kind != "f":
        return bool((operands[1] > 0).all())
    if name == "select_n" and operands[0].dtype != bool:
        which, *cases = operands
        return bool(((which >= 0) & (which < len(cases))).all())
    if name in ("reduce_max", "reduce_min") and result_type.kind != "f":
        return operands[0].size > 0  # `_reduce` would start from an infinity, which no integer holds
    if name == "digamma":
        return bool(((operands[0] > 0) | (operands[0] % 1 > 0)).all())
    if name == "triangular_solve" and not operands[0].diagonal(axis1=-2, axis2=-1).all():
        return False
    if name in ("cholesky", "triangular_solve"):
        return all(np.isfinite(each).all() for each in operands)
    return True
