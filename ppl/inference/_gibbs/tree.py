"""Integrate out the effects of a tree, and draw them: a Cholesky factorisation that has no fill.

Small matrices have their levels on the last axis, and are multiplied entry by entry, which XLA fuses. Everything is in
terms of the noise ε, so a scale near 0 loses nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._mixed_model import Factor, Hyper
from ppl._speedups.runs import taken
from ppl.inference._gibbs.design import Tree


def times(a: Any, b: Any) -> Array:
    """The product of matrices whose levels are last. `b` may be a vector of each level, or a matrix."""
    a = a if b.ndim == 2 else a[:, :, None]
    return sum((a[:, k] * b[k] for k in range(1, len(b))), a[:, 0] * b[0])


def inverse_root(matrix: Array) -> tuple[Array, Array]:
    """R⁻¹ for the Cholesky factor R of each level's matrix, and the log determinant of R."""
    size, pivots, rows = len(matrix), [], []
    inverse: Any = np.eye(size)[:, :, None]
    for k in range(size):
        pivots.append(matrix[k, k])
        reciprocal = 1 / jnp.sqrt(pivots[-1])
        column = matrix[:, k] * reciprocal
        rows.append(inverse[k] * reciprocal)
        matrix, inverse = matrix - column[:, None] * column, inverse - column[:, None] * rows[-1]
    return jnp.stack(rows), 0.5 * jnp.log(jnp.prod(jnp.stack(pivots), 0))


def loadings_of(factor: Factor, pool: Array) -> Array:
    """L, by column, element of the noise and level."""
    entries: list[list[Any]] = [[jnp.zeros(1)] * len(factor.noise) for _ in factor.columns]
    for column, noise, number, places in factor.loadings:
        entry = entries[column][noise]
        entries[column][noise] = entry + np.array([number]) * taken(pool, places).prod(0)
    flat = jnp.broadcast_arrays(*(entry for row in entries for entry in row))
    return jnp.stack(flat).reshape(len(factor.columns), len(factor.noise), -1)


def log_prior_of(tree: Tree, pool: Array, effects: Array) -> Array:
    """The log density of a tree's effects, up to a constant. They are by column and level of its finest factor."""
    total, examples = jnp.zeros(()), np.arange(tree.factors[0].levels)
    for depth, factor in enumerate(tree.factors):
        loadings, width = loadings_of(factor, pool), len(factor.columns)
        whitener, log_determinant = inverse_root(times(loadings, loadings.swapaxes(0, 1)))
        squares = jnp.sum(times(whitener, taken(effects[:width], examples)) ** 2, 0)
        total, effects = total - jnp.sum(squares / 2 + log_determinant), effects[width:]
        if depth < len(tree.parents):
            examples = examples[np.unique(tree.parents[depth], return_index=True)[1]]
    return total


def summarised(tree: Tree, residuals: Array) -> Array:
    """All that the marginal likelihood needs of Zᵀr. Levels of one class need only their sum of squares."""
    if tree.classes is None:
        return residuals
    return jnp.zeros(tree.gram.shape[-1]).at[tree.classes].add(residuals[0] ** 2, mode="promise_in_bounds")


class _Layer(NamedTuple):
    """One factor, given all the finer ones integrated out. With A = I + LᵀGL / σ² = R Rᵀ:"""

    loadings: Array  # L
    inverse: Array  # R⁻¹
    whitener: Array  # R⁻¹ Lᵀ / σ
    coupling: Array  # that, times the Gram matrix of its columns with the coarser factors'


class Elimination:
    """A tree at one value of θ."""

    def __init__(self, tree: Tree, hyper: Hyper) -> None:
        self._tree, self._scale = tree, hyper.scale
        self._layers: list[_Layer] = []
        self.log_determinant = jnp.zeros(())
        gram = jnp.asarray(tree.gram)
        for depth, factor in enumerate(tree.factors):
            loadings, width = loadings_of(factor, hyper.pool), len(factor.columns)
            relative = loadings.swapaxes(0, 1) / hyper.scale
            precision = times(times(relative, gram[:width, :width]), relative.swapaxes(0, 1))
            inverse, log_determinant = inverse_root(jnp.eye(len(precision))[:, :, None] + precision)
            whitener = self._by_class = times(inverse, relative)
            coupling = times(whitener, gram[:width, width:])
            if tree.classes is not None:
                log_determinant *= np.bincount(tree.classes).astype(float)
                inverse, whitener = taken(inverse, tree.classes), taken(whitener, tree.classes)
            self._layers.append(_Layer(loadings, inverse, whitener, coupling))
            self.log_determinant += log_determinant.sum()
            if depth < len(tree.parents):
                gram = self._by_parent(depth, gram[width:, width:] - times(coupling.swapaxes(0, 1), coupling))

    def _by_parent(self, depth: int, values: Array) -> Array:
        totals = jnp.zeros((*values.shape[:-1], self._tree.factors[depth + 1].levels))
        return totals.at[..., self._tree.parents[depth]].add(values, mode="promise_in_bounds")

    def whitened(self, products: Array) -> list[Array]:
        """For each factor, the whitened part of Zᵀ times some columns that the finer factors leave."""
        found = []
        for depth, layer in enumerate(self._layers):
            width = len(layer.loadings)
            found.append(times(layer.whitener, products[:width]))
            if depth < len(self._tree.parents):
                products = self._by_parent(depth, products[width:] - times(layer.coupling.swapaxes(0, 1), found[-1]))
        return found

    def log_marginal(self, summary: Array) -> Array:
        """What integrating the effects out adds to the log likelihood at effects of 0, from `summarised` residuals."""
        if self._tree.classes is None:
            explained = sum(jnp.sum(each**2) for each in self.whitened(summary))
        else:
            explained = jnp.sum(self._by_class**2 * summary)
        return explained / (2 * self._scale**2) - self.log_determinant

    def explained_gram(self) -> Array:
        """The part of DᵀD that the tree's effects account for."""
        if self._tree.classes is not None:
            return jnp.asarray(self._tree.with_dense) @ jnp.sum(self._by_class**2, (0, 1))
        parts = [part for each in self.whitened(jnp.asarray(self._tree.with_dense)) for part in each]
        return sum((part @ part.T for part in parts[1:]), parts[0] @ parts[0].T)

    def draw(self, residuals: Array, normals: Sequence[Any]) -> tuple[Array, list[Array]]:
        """The effects, by column and finest level, and each factor's ε. Normals of 0 give the conditional mean."""
        effects, noises = jnp.zeros(0), list[Array]()
        for depth, whitened in reversed(list(enumerate(self.whitened(residuals)))):
            layer, inherited = self._layers[depth], []
            if depth < len(self._tree.parents):
                inherited = [taken(effects, self._tree.parents[depth])]
                whitened -= times(layer.coupling, inherited[0])
            noises.insert(0, times(layer.inverse.swapaxes(0, 1), whitened / self._scale + normals[depth]))
            effects = jnp.concatenate([times(layer.loadings, noises[0]), *inherited])
        return effects, noises
