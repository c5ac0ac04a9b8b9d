"""Carry small arrays as one vector. Each argument of a compiled call has a fixed cost, and so has each kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import PyTree

_FUSED_SCALARS = 32


class Packing:
    """The packing of trees like this example, whose leaves are carried in `dtype`.

    Leading axes that they share are kept.
    """

    def __init__(self, example: PyTree, dtype: Any = np.float64) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._types, self._dtype = tuple((leaf.shape, leaf.dtype) for leaf in leaves), dtype
        self._ends = np.cumsum([math.prod(shape) for shape, _ in self._types]).tolist()
        self.size, self.key = self._ends[-1], (self._structure, self._types)

    def pack(self, tree: PyTree, leading: tuple[int, ...] = (), xp: Any = np) -> Any:
        leaves = jax.tree.leaves(tree)
        if leading:
            return xp.concatenate([xp.asarray(leaf, self._dtype).reshape(*leading, -1) for leaf in leaves], axis=-1)
        return joined(leaves, self._dtype) if xp is jnp else np.concatenate(leaves, axis=None, dtype=self._dtype)

    def unpack(self, flat: Any, *, typed: bool = True) -> PyTree:
        """With `typed=False` every leaf stays in the type that it was carried in."""
        leaves = []
        for start, end, (shape, dtype) in zip([0, *self._ends], self._ends, self._types, strict=False):
            leaf = flat[..., start:end].reshape(flat.shape[:-1] + shape)
            leaves.append(leaf.astype(dtype) if typed else leaf)
        return jax.tree.unflatten(self._structure, leaves)


def joined(parts: Sequence[Any], dtype: Any) -> Array:
    """Arrays concatenated, in a form that XLA fuses: it does not if there are more than eight operands."""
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
