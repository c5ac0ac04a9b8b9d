"""Integrate out the effects of a tree, and draw them: a Cholesky factorisation that has no fill.

Small matrices have their levels on the last axis, and are multiplied entry by entry, which XLA fuses. Everything is in
terms of the noise ε, so a scale near 0 loses nothing.

A *tree* is a line of factors, each nested in the next, and Z is its design matrix. D is that of the *dense block*,
which has the effects that are in no tree. A *class* is a set of levels that share one factorisation (`design.py`).

A level's effects are L ε. The *loadings* L are products of elements of the *pool*, a vector that depends on the
hyperparameters θ. σ is the outcome's scale, and G is a level's part of ZᵀZ. `residuals` always means Zᵀr, where r is
the response less the effects that are taken as given.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._regression.normal_prior import FactorPrior, Hyper
from ppl._speedups.runs import taken
from ppl._utils.arrays import Tensor
from ppl.inference._gibbs.design import FactorTree


def times(a: Tensor, b: Tensor) -> Array:
    """The product of matrices whose levels are last. `b` may be a vector of each level, or a matrix."""
    if b.ndim == 3:
        a = a[:, :, None]
    first, *others = (a[:, k] * b[k] for k in range(len(b)))
    return jnp.asarray(sum(others, first))


def _inverse_root(matrix: Array) -> tuple[Array, Array]:
    """R⁻¹ for the Cholesky factor R of each level's matrix, and the log determinant of R."""
    inverse: Tensor = np.eye(len(matrix))[:, :, None]
    pivots = []
    rows = []
    for k in range(len(matrix)):
        pivots.append(matrix[k, k])
        reciprocal = 1 / jnp.sqrt(pivots[-1])
        column = matrix[:, k] * reciprocal
        rows.append(inverse[k] * reciprocal)
        matrix = matrix - column[:, None] * column
        inverse = inverse - column[:, None] * rows[-1]
    return jnp.stack(rows), 0.5 * jnp.log(jnp.prod(jnp.stack(pivots), 0))


def _loadings(factor: FactorPrior, pool: Array) -> Array:
    """L, by column, element of the noise and level."""
    elements = len(factor.noise)
    entries = [jnp.zeros(1)] * (factor.width * elements)
    for column, element, number, places in factor.loadings:
        entries[column * elements + element] += np.array([number]) * taken(pool, places).prod(0)
    return jnp.stack(jnp.broadcast_arrays(*entries)).reshape(factor.width, elements, -1)


def log_prior_of(tree: FactorTree, pool: Array, effects: Array) -> Array:
    """The log density of a tree's effects, up to a constant. They are by column and level of its finest factor."""
    total = jnp.zeros(())
    examples = np.arange(tree.factors[0].levels)  # for each level of a factor, one of the finest that lies in it
    for depth, factor in enumerate(tree.factors):
        loadings = _loadings(factor, pool)
        whitener, log_determinant = _inverse_root(times(loadings, loadings.swapaxes(0, 1)))
        squares = jnp.sum(times(whitener, taken(effects[: factor.width], examples)) ** 2, 0)
        total -= jnp.sum(squares / 2 + log_determinant)
        effects = effects[factor.width :]
        if depth < len(tree.parents):
            _, first_children = np.unique(tree.parents[depth], return_index=True)
            examples = examples[first_children]
    return total


def summarised(tree: FactorTree, residuals: Array) -> Array:
    """All that the marginal likelihood needs of Zᵀr. Levels of one class need only their sum of squares."""
    if tree.classes is None:
        return residuals
    return jnp.zeros(tree.gram.shape[-1]).at[tree.classes].add(residuals[0] ** 2, mode="promise_in_bounds")


class _Layer(NamedTuple):
    """One factor, with all the finer ones integrated out. Its noise has the precision I + LᵀGL / σ² = R Rᵀ."""

    loadings: Array  # L
    inverse: Array  # R⁻¹
    whitener: Array  # R⁻¹ Lᵀ / σ
    coupling: Array  # the whitener, times the Gram matrix of this factor's columns with the coarser factors'


class Elimination:
    """A tree's Cholesky factorisation at one value of θ, from its finest factor to its coarsest."""

    def __init__(self, tree: FactorTree, hyper: Hyper) -> None:
        self._tree = tree
        self._scale = hyper.scale
        self._layers: list[_Layer] = []
        self.log_determinant = jnp.zeros(())
        gram = jnp.asarray(tree.gram)
        for depth, factor in enumerate(tree.factors):
            width = factor.width
            loadings = _loadings(factor, hyper.pool)
            relative = loadings.swapaxes(0, 1) / hyper.scale
            precision = times(times(relative, gram[:width, :width]), relative.swapaxes(0, 1))
            inverse, log_determinant = _inverse_root(jnp.eye(len(precision))[:, :, None] + precision)
            whitener = times(inverse, relative)
            coupling = times(whitener, gram[:width, width:])
            if tree.classes is not None:
                self._shrinkage = jnp.sum(whitener**2, (0, 1))  # by class
                log_determinant *= np.bincount(tree.classes).astype(float)
                inverse = taken(inverse, tree.classes)
                whitener = taken(whitener, tree.classes)
            self._layers.append(_Layer(loadings, inverse, whitener, coupling))
            self.log_determinant += log_determinant.sum()
            if depth < len(tree.parents):
                gram = self._by_parent(depth, gram[width:, width:] - times(coupling.swapaxes(0, 1), coupling))

    def _by_parent(self, depth: int, values: Array) -> Array:
        """The sums of values by level of one factor, over each level of the next."""
        totals = jnp.zeros((*values.shape[:-1], self._tree.factors[depth + 1].levels))
        return totals.at[..., self._tree.parents[depth]].add(values, mode="promise_in_bounds")

    def whitened(self, products: Array) -> list[Array]:
        """For each factor, its whitener times its rows of `products`, less the part that finer factors explain.

        `products` is Zᵀ times a vector or a matrix.
        """
        found = []
        for depth, layer in enumerate(self._layers):
            width = len(layer.loadings)
            found.append(times(layer.whitener, products[:width]))
            if depth < len(self._tree.parents):
                products = self._by_parent(depth, products[width:] - times(layer.coupling.swapaxes(0, 1), found[-1]))
        return found

    def log_marginal(self, summary: Array) -> Array:
        """How much the log likelihood with the effects integrated out exceeds that with all the effects at 0.

        `summary` is from `summarised`.
        """
        if self._tree.classes is None:
            explained = sum(jnp.sum(each**2) for each in self.whitened(summary))
        else:
            explained = jnp.sum(self._shrinkage * summary)
        return explained / (2 * self._scale**2) - self.log_determinant

    def explained_gram(self) -> Array:
        """The part of DᵀD that the tree's effects account for."""
        if self._tree.classes is not None:
            weights = self._tree.basis @ (self._shrinkage * self._tree.gram.ravel())
            matrices = jnp.asarray(self._tree.with_dense)
            first, *others = (weight * matrix for weight, matrix in zip(weights, matrices, strict=True))
            return sum(others, first)  # XLA runs these additions twice as quickly as a product
        parts = [part for each in self.whitened(jnp.asarray(self._tree.with_dense)) for part in each]
        return sum((part @ part.T for part in parts[1:]), parts[0] @ parts[0].T)

    def draw(self, residuals: Array, normals: Sequence[Array | float]) -> tuple[Array, list[Array]]:
        """Draw the effects given the residuals. It returns them by column and finest level, and each factor's ε.

        `normals` has standard normal numbers for each factor. Zeros in their place give the conditional mean.
        """
        effects = jnp.zeros(0)
        noises: list[Array] = []
        for depth, whitened in reversed(list(enumerate(self.whitened(residuals)))):
            layer = self._layers[depth]
            inherited = []  # the effects of the coarser factors, which are drawn already
            if depth < len(self._tree.parents):
                inherited = [taken(effects, self._tree.parents[depth])]
                whitened -= times(layer.coupling, inherited[0])
            noises.insert(0, times(layer.inverse.swapaxes(0, 1), whitened / self._scale + normals[depth]))
            effects = jnp.concatenate([times(layer.loadings, noises[0]), *inherited])
        return effects, noises
