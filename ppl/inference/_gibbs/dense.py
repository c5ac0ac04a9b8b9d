"""The matrix R that makes the dense block's effects of its noise, at one value of θ."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._speedups.runs import taken
from ppl.inference._gibbs.design import Dense


def is_diagonal(dense: Dense) -> bool:
    """Whether each effect is its own element of the noise times a scale, plus any constant."""
    rows, columns = dense.entries
    in_order = np.arange(len(dense.noise))
    has_noise = columns < len(in_order)
    is_square = len(dense.first_fit) == len(in_order)
    return is_square and np.array_equal(rows[has_noise], in_order) and np.array_equal(columns[has_noise], in_order)


class Loadings:
    """As a rule each effect is one element of the noise times a scale, and R needs no matrix product."""

    def __init__(self, dense: Dense, pool: Array) -> None:
        (rows, columns), size = dense.entries, len(dense.noise)
        summands = dense.numbers * taken(pool, dense.places).prod(0)
        is_constant, self._means = columns == size, -jnp.asarray(dense.first_fit)
        if is_constant.any():
            self._means = self._means.at[rows[is_constant]].add(summands[is_constant])
            rows, columns, summands = rows[~is_constant], columns[~is_constant], summands[~is_constant]
        self._is_diagonal = is_diagonal(dense)
        self._matrix = (
            summands if self._is_diagonal else jnp.zeros((len(self._means), size)).at[rows, columns].add(summands)
        )

    def effects(self, noise: Array) -> Array:
        """The effects, less the first least-squares fit."""
        return self._means + (self._matrix * noise if self._is_diagonal else self._matrix @ noise)

    def transposed(self, vector: Array | np.ndarray, power: int = 1) -> Array:
        """Rᵀ times a vector, with each entry of R raised to a power."""
        return self._matrix**power * vector if self._is_diagonal else vector @ self._matrix**power

    def around(self, gram: Array | np.ndarray) -> Array:
        """Rᵀ G R."""
        return (
            self._matrix[:, None] * gram * self._matrix if self._is_diagonal else self._matrix.T @ (gram @ self._matrix)
        )
