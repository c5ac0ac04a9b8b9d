"""Carry small arrays as one vector. Each argument of a compiled call has a fixed cost, and so has each kernel."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ppl._utils.arrays import Numeric, PyTree, Shape, Tensor

_FUSED_SCALARS = 32  # a longer chain of selects compiles more slowly than a kernel of its own
# Up to so many columns, a matrix's multiply-and-sum fuses with its neighbours and beats a library call.
FUSED_COLUMNS = 32


class Packing:
    """Joins the leaves of a pytree like `example` into one vector of `dtype`, and splits such a vector again.

    Leading axes that the leaves share, such as one of chains, are kept.
    """

    def __init__(self, example: PyTree, dtype: DTypeLike = np.float64) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._dtype = np.dtype(dtype)
        self._bounds = [0, *itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)]
        self.size = self._bounds[-1]
        self.key = self._structure, self._types

    def pack(self, tree: PyTree, leading: Shape = ()) -> np.ndarray:
        """The leaves along one last axis, on the host."""
        leaves = jax.tree.leaves(tree)
        if not leading:
            return np.concatenate(leaves, axis=None, dtype=self._dtype)
        return np.concatenate([leaf.reshape(*leading, -1) for leaf in leaves], axis=-1, dtype=self._dtype)

    def pack_traced(self, tree: PyTree, leading: Shape = ()) -> Array:
        """`pack`, for use within a JAX program."""
        leaves = jax.tree.leaves(tree)
        if not leading:
            return joined(leaves, self._dtype)
        return jnp.concatenate([leaf.reshape(*leading, -1) for leaf in leaves], axis=-1, dtype=self._dtype)

    def unpack(self, flat: Tensor, *, typed: bool = True) -> PyTree:
        """The tree again. With `typed=False` every leaf stays in the type that it was carried in."""
        leaves = []
        for (start, end), (shape, dtype) in zip(itertools.pairwise(self._bounds), self._types, strict=True):
            leaf = flat[..., start:end].reshape(flat.shape[:-1] + shape)
            leaves.append(leaf.astype(dtype) if typed else leaf)
        return self.of_leaves(leaves)

    def of_leaves(self, leaves: Sequence[object]) -> PyTree:
        """A tree like the example, with these leaves."""
        return jax.tree.unflatten(self._structure, leaves)

    def unpacker(self, flat: Array) -> Callable[[], PyTree]:
        """A function to call within a loop, which unpacks `flat` there so that XLA fuses each slice with its reader.

        Wide matrices are sliced out now instead, since they would otherwise be copied at every turn of the loop.
        """
        outside = self.unpack(flat)

        def choose(outer: Array, inner: Array) -> Array:
            is_large = outer.ndim == 2 and outer.shape[1] > FUSED_COLUMNS
            return outer if is_large else inner

        return lambda: jax.tree.map(choose, outside, self.unpack(flat))


def joined(parts: Sequence[Numeric], dtype: DTypeLike) -> Array:
    """The arrays, flattened and concatenated into one vector.

    XLA does not fuse a concatenation of more than eight operands, so neighbouring scalars are first stacked into one.
    """
    arrays = [jnp.asarray(part, dtype) for part in parts]
    vectors = []
    for is_scalar, run in itertools.groupby(arrays, lambda array: array.size == 1):
        if is_scalar:
            vectors.append(_stacked([array.reshape(()) for array in run]))
        else:
            vectors.extend(array.reshape(-1) for array in run)
    return jnp.concatenate(vectors)


def _stacked(scalars: list[Array]) -> Array:
    """`jnp.stack`, as a chain of selects that fuses."""
    if len(scalars) > _FUSED_SCALARS:
        return jnp.stack(scalars)
    places = lax.iota(np.int32, len(scalars))
    vector = lax.broadcast(scalars[0], places.shape)
    for place, scalar in enumerate(scalars[1:], 1):
        vector = lax.select(lax.eq(places, np.int32(place)), lax.broadcast(scalar, places.shape), vector)
    return vector
