"""Carry a pytree of small arrays as one float64 vector. Each argument of a compiled call has a fixed cost."""

import math
from typing import Any

import jax
import numpy as np


class Packing:
    """For trees like this example. Leading axes that all the leaves share, such as chains, are kept."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._ends = np.cumsum([math.prod(shape) for shape, _ in self._types]).tolist()
        self.size, self.key = self._ends[-1], (self._structure, self._types)

    def pack(self, tree: Any, leading: tuple[int, ...] = (), xp: Any = np) -> Any:
        parts = [xp.asarray(leaf, np.float64).reshape(*leading, -1) for leaf in jax.tree.leaves(tree)]
        return xp.concatenate(parts, axis=-1)

    def unpack(self, flat: Any, *, typed: bool = True) -> Any:
        """With `typed=False` every leaf stays float64."""
        leaves = []
        for start, end, (shape, dtype) in zip([0, *self._ends], self._ends, self._types, strict=False):
            leaf = flat[..., start:end].reshape(flat.shape[:-1] + shape)
            leaves.append(leaf.astype(dtype) if typed else leaf)
        return jax.tree.unflatten(self._structure, leaves)
