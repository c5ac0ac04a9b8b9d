"""Carry small arrays as one vector. Each argument of a compiled call has a fixed cost, and so has each kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._arrays import PyTree

_FUSED_SCALARS = 32


class Packing:
    """For trees like this example. Leading axes that all the leaves share, such as chains, are kept."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._ends = np.cumsum([math.prod(shape) for shape, _ in self._types]).tolist()
        self.size, self.key = self._ends[-1], (self._structure, self._types)

    def pack(self, tree: Any, leading: tuple[int, ...] = (), xp: Any = np) -> Any:
        if xp is jnp and not leading:
            return joined(jax.tree.leaves(tree), np.float64)
        if xp is np and not leading:
            return np.concatenate(jax.tree.leaves(tree), axis=None, dtype=np.float64)
        parts = [xp.asarray(leaf, np.float64).reshape(*leading, -1) for leaf in jax.tree.leaves(tree)]
        return xp.concatenate(parts, axis=-1)

    def unpack(self, flat: Any, *, typed: bool = True) -> Any:
        """With `typed=False` every leaf stays float64."""
        leaves = []
        for start, end, (shape, dtype) in zip([0, *self._ends], self._ends, self._types, strict=False):
            leaf = flat[..., start:end].reshape(flat.shape[:-1] + shape)
            leaves.append(leaf.astype(dtype) if typed else leaf)
        return jax.tree.unflatten(self._structure, leaves)


class ByType:
    """For the results of a program, which may be of any type: a vector for each type."""

    def __init__(self, example: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(example)
        self._places: dict[np.dtype, list[int]] = {}
        for place in sorted(range(len(self._leaves)), key=lambda place: self._leaves[place].size != 1):
            self._places.setdefault(self._leaves[place].dtype, []).append(place)

    def pack(self, tree: PyTree) -> list[Array]:
        leaves = jax.tree.leaves(tree)
        return [joined([leaves[place] for place in places], dtype) for dtype, places in self._places.items()]

    def unpack(self, tables: Sequence[np.ndarray]) -> PyTree:
        """From tables with such a vector in each row."""
        leaves = list(self._leaves)
        for table, places in zip(tables, self._places.values(), strict=True):
            for place in places:
                like = self._leaves[place]
                leaves[place], table = table[:, : like.size].reshape(len(table), *like.shape), table[:, like.size :]
        return jax.tree.unflatten(self._structure, leaves)


def joined(parts: Sequence[Any], dtype: Any) -> Array:
    """Their concatenation, in a form that XLA fuses: it does not if there are more than eight operands."""
    vectors = []
    for is_scalar, run in itertools.groupby((jnp.asarray(part, dtype) for part in parts), lambda part: part.size == 1):
        own = [part.reshape(() if is_scalar else -1) for part in run]
        vectors += [_stacked(own)] if is_scalar else own
    return jnp.concatenate(vectors)


def _stacked(scalars: list[Array]) -> Array:
    if len(scalars) > _FUSED_SCALARS:
        return jnp.stack(scalars)
    places = lax.iota(np.int32, len(scalars))
    vector = lax.broadcast(scalars[0], places.shape)
    for place, scalar in enumerate(scalars[1:], 1):
        vector = lax.select(lax.eq(places, np.int32(place)), lax.broadcast(scalar, places.shape), vector)
    return vector
