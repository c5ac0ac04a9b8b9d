"""Sums of numbers held as logarithms."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._utils.arrays import Numbers, is_traced
from ppl._utils.errors import ModelError, at, first, whole_number
from ppl.special._elementary import times
from ppl.special._rules import MANY, floats

_SHORT = 4  # an axis this short is unrolled, so that XLA fuses its sum with the neighbouring steps


def fold(operation: Any, terms: Array) -> Array:
    """The terms combined along their first axis by a binary ufunc, such as `jnp.add`."""
    return reduce(operation, list(terms)) if len(terms) <= _SHORT else operation.reduce(terms, axis=0)


@dataclass(frozen=True)
class _Axes:
    """A grouping of terms for a sum over `axis`: those that agree on the other axes form a group.

    As in `_Segments`, `largest` and `total` give a value for each group, and `spread` hands each term the value of its
    group. Here broadcasting does that, and the index that each method takes is unused.
    """

    axis: int | tuple[int, ...] | None

    def largest(self, terms: Array, _: Array | None) -> Array:
        if self.axis == 0 and len(terms):
            return fold(jnp.maximum, terms)[None]
        return jnp.max(terms, self.axis, initial=-jnp.inf, keepdims=True)

    def total(self, terms: Array, _: Array | None) -> Array:
        if self.axis == 0 and len(terms):
            return fold(jnp.add, terms)[None]
        return jnp.sum(terms, self.axis, keepdims=True)

    def spread(self, groups: Array, _: Array | None) -> Array:
        return groups


@dataclass(frozen=True)
class _Segments:
    """A grouping of terms into `count` groups, by an index that gives the group of each term."""

    count: int

    def largest(self, terms: Array, index: Array | None) -> Array:
        return jax.ops.segment_max(terms, jnp.asarray(index), self.count)

    def total(self, terms: Array, index: Array | None) -> Array:
        return jax.ops.segment_sum(terms, jnp.asarray(index), self.count)

    def spread(self, groups: Array, index: Array | None) -> Array:
        return groups[index]


def _sum_and_shares(groups: _Axes | _Segments, x: Array, index: Array | None) -> tuple[Array, Array]:
    """log Σ eˣ for each group, and each term's share of its group's sum."""
    peak = groups.largest(x, index)
    is_peak = x == groups.spread(peak, index)
    gap = jnp.where(is_peak & jnp.isinf(x), 0, x - groups.spread(peak, index))
    # Each term over its group's peak, less 1 at a peak. There `gap` is 0, but has the slope that a tie's Hessian needs.
    lesser = jnp.where(is_peak, gap, jnp.exp(gap))
    # The peak's own 1 is kept out of the sum, or it would round the small terms away.
    rest = groups.total(lesser, index) + (groups.total(is_peak.astype(x.dtype), index) - 1)
    value = peak + jnp.log1p(rest)
    share = (lesser + is_peak) / groups.spread(1 + rest, index)
    return value, jnp.where(groups.spread(value > -jnp.inf, index), share, 0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _grouped(groups: _Axes | _Segments, x: Array, index: Array | None) -> Array:
    """log Σ eˣ for each group. Its slope in each term is that term's share of the sum."""
    return _sum_and_shares(groups, x, index)[0]


@_grouped.defjvp
def _grouped_rule(
    groups: _Axes | _Segments, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    x, index = primals
    # The barrier stops XLA from fusing many exponentials with the code that made x, which often leaves them scalar.
    value, share = _sum_and_shares(groups, jax.lax.optimization_barrier(x) if x.size > MANY else x, index)
    return value, groups.total(jnp.where(share == 0, 0, share * tangents[0]), index)


def logsumexp(x: Numbers, axis: int | tuple[int, ...] | None = None) -> Array:
    """log Σ eˣ over `axis`. An empty sum is −inf, and a sum of −inf terms has gradient 0.

    Args:
        x: logarithms.
        axis: one axis, several, or None for all.

    Returns:
        The array without those axes.

    Example:
        >>> print(ppl.special.logsumexp(np.array([1000.0, 1000.0])).round(3))
        1000.693
    """
    (x,) = floats(x)
    if isinstance(axis, int) and x.shape[axis] <= _SHORT:
        x = jnp.moveaxis(x, axis, 0)  # which leaves the long axes to be vectorised
        axis = 0
    return _grouped(_Axes(axis), x, None).squeeze(axis)


def segment_logsumexp(
    values: Numbers, index: Numbers, num_segments: int | None = None, *, initial: Numbers | None = None, axis: int = 0
) -> Array:
    """log Σ exp(values) over the entries along `axis` that share an `index`, which need not be sorted.

    `initial` is one more term for each segment. `num_segments` defaults to the length of `initial`, else
    to the largest index plus one. A traced index out of range makes the whole result NaN.

    Args:
        values: logarithms.
        index: the segment of each, counted from 0.
        num_segments, initial, axis: as above.

    Returns:
        An array with an entry for each segment along `axis`.

    Example:
        >>> print(ppl.special.segment_logsumexp(np.zeros(3), [1, 0, 1]).round(3))
        [0.    0.693]
    """
    values, start = floats(values, -jnp.inf if initial is None else initial)
    values = jnp.moveaxis(values, axis, 0)
    index = jnp.asarray(index) if is_traced(index) else np.asarray(index)
    if index.shape != values.shape[:1] or (index.size and index.dtype.kind not in "iu"):
        raise ModelError(
            f"segment_logsumexp: index must hold {len(values)} integers, one for each value along axis "
            f"{axis}, but it is {index.dtype} with shape {index.shape}"
        )
    if start.ndim:
        start = jnp.moveaxis(start, axis, 0) if start.ndim == values.ndim else start
        num_segments = len(start) if num_segments is None else num_segments
    if num_segments is None:
        if is_traced(index):
            raise ModelError("segment_logsumexp: a traced index does not say how many; pass num_segments")
        num_segments = int(index.max()) + 1 if index.size else 0
    count = whole_number("segment_logsumexp: num_segments", num_segments, 0)
    shape = (count, *values.shape[1:])
    if start.shape not in ((), shape, shape[:1]):
        raise ModelError(
            f"segment_logsumexp: initial has shape {start.shape}, but num_segments is {count}; "
            "pass a scalar, one term a segment, or an array shaped like the result"
        )
    index = index.astype(int)
    outside = (index < 0) | (index >= count)
    if not is_traced(outside) and outside.any():
        where = first(outside)
        raise ModelError(
            f"segment_logsumexp: index is {index[where]}{at(where)}, outside 0 to {count - 1}; "
            "count from 0, or raise num_segments"
        )
    start = jnp.broadcast_to(start.reshape(start.shape + (1,) * (values.ndim - start.ndim)), shape)
    terms = jnp.concatenate([values, start])
    segment = jnp.concatenate([index, jnp.arange(count)])
    result = _grouped(_Segments(count), terms, segment)
    return jnp.moveaxis(jnp.where(outside.any(), jnp.nan, result), 0, axis)


def _weighted_parts(weights: Array, logs: Array) -> tuple[Array, Array]:
    """log Σ w eˡ over the first axis, for the weights w and the logs l, and its slope eˡ / Σ w eˡ in each weight."""
    peak = fold(jnp.maximum, jnp.where(weights > 0, logs, -jnp.inf))
    peak = jnp.where(jnp.isinf(peak), 0, peak)
    scaled = jnp.exp(logs - peak)
    total = fold(jnp.add, times(weights, scaled))
    # The cap keeps an overflowing slope at a zero weight from turning a zero tangent into NaN.
    slopes = jnp.where(total > 0, jnp.minimum(scaled / total, jnp.finfo(total.dtype).max), 0)
    return peak + jnp.log(total), slopes


@jax.custom_jvp
def log_weighted_sum(weights: Array, logs: Array) -> Array:
    """log Σ weights × exp(logs) over the first axis of two arrays of one rank, with the true slope at a zero weight."""
    return _weighted_parts(weights, logs)[0]


@log_weighted_sum.defjvp
def _weighted_rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    weights, logs = primals
    weights_tangent, logs_tangent = tangents
    value, slopes = _weighted_parts(weights, logs)
    return value, jnp.sum(slopes * (weights_tangent + weights * logs_tangent), axis=0)
