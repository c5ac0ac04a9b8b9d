"""Divide a regression into trees and a dense block, and form the cross-products that spare a sweep the rows.

A *sweep* is one Gibbs update of every parameter. A *factor* groups the rows into *levels*, each with its own effects. A
*line* is factors that are each nested in the next, and a *tree* is a line with its cross-products; its design matrix is
Z. The *dense block* has the dense columns and all the other factors; its design matrix is D. A *class* is a set of a
tree's levels whose ZᵀZ are equal, so that they can share one factorisation.

Every product is weighted. The dear ones are formed only when they are first read, so that a sweep can be priced before
that. The vector x holds the hyperparameters and independent *noise*, and the *loadings* turn that noise into effects
(`_regression/normal_prior.py`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from ppl._regression.normal_prior import FactorPrior, NormalPrior, NotMixed
from ppl._regression.regression import Regression
from ppl._speedups.runs import Runs, taken
from ppl._utils.memory import fits_in_memory
from ppl.inference._gibbs.dense import DenseBlock

_SMALL = 150  # effects. A factor with no more costs less in the dense block than as a tree of its own
_UNROLLED_COLUMNS = 8  # of a factor in a tree, whose small matrices take long to compile. One with more is dense
_LEVELS_IN_A_CLASS = 4  # on average. With fewer, gathering by class costs about what it saves
_COST_OF_AN_ENTRY = 6  # of a sparse matrix, in entries of a full one
_COPIES = 32  # of the dense block's products that are held at once, about: on the host, the device, and in four chains
Product = Callable[[Array], Array]  # of some matrix and a vector


class _Line(NamedTuple):
    """Factors that are each nested in the next."""

    numbers: list[int]  # in the regression
    parents: list[np.ndarray]  # for each but the last, the next one's level for each of its own


class FactorTree:
    """A tree, with its cross-products.

    Its arrays have the columns of all its factors, the finest factor's first. Their last axis is that factor's levels.
    """

    def __init__(self, whole: Regression, prior: NormalPrior, line: _Line, dense: DenseBlock) -> None:
        finest = whole.factors[line.numbers[0]]
        columns = [column for number in line.numbers for column in whole.factors[number].columns]
        self.regression = replace(whole, dense=whole.dense[:, :0], factors=[replace(finest, columns=columns)])
        self.factors = [prior.of_factors[number] for number in line.numbers]
        self.parents = line.parents
        self.reads = np.any([factor.reads for factor in self.factors], 0)  # whether it depends on each hyperparameter
        self.shape = len(columns), finest.count  # of its effects
        self._dense = dense
        # ZᵀZ, by column, column and class. Each level is a class, unless those with equal matrices are taken together.
        self.gram = np.array([[finest.total(whole.weights * a * b) for b in columns] for a in columns])
        self.classes: np.ndarray | None = None  # the class of each level, if they are taken together
        has_one_scale = all(each.places.shape[1] == 1 for each in self.factors[0].loadings)
        if len(columns) == 1 and has_one_scale:
            distinct, classes = np.unique(self.gram.ravel(), return_inverse=True)
            if len(distinct) * _LEVELS_IN_A_CLASS <= finest.count:
                self.gram = distinct[None, None]
                self.classes = classes.astype(np.int32)

    @cached_property
    def response(self) -> np.ndarray:
        """Zᵀy."""
        return self.regression.transposed(self._dense.weighted_residuals).reshape(self.shape)

    @cached_property
    def _against_dense(self) -> np.ndarray:
        """ZᵀD, as a matrix."""
        return self.regression.gram(self.regression.weights, self._dense.regression)

    @cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal rows that span the classes' shares n / (n + σ² / τ²), to rounding, at any scales σ and τ.

        n is a class's ZᵀZ, σ is the outcome's scale and τ is that of the effects. The shares are so smooth in n that
        one or two dozen rows serve any number of classes.
        """
        counts = self.gram.ravel()
        ratios = np.geomspace(counts[counts > 0].min() / 1e4, counts.max() * 1e4, 400)
        totals = np.add.outer(ratios, counts)
        shares = counts / totals
        _, values, vectors = np.linalg.svd(shares / shares.max(1, keepdims=True), full_matrices=False)
        return vectors[values > 1e-15 * values[0]]

    @cached_property
    def with_dense(self) -> np.ndarray:
        """Without classes, ZᵀD, by column, dense column and level.

        With classes, the matrix DᵀZ diag(row / n) ZᵀD for each row of `basis`, where n is each class's ZᵀZ.
        """
        product = self._against_dense
        if self.classes is None:
            return product.reshape(*self.shape, -1).transpose(0, 2, 1)
        counts = self.gram.ravel()
        counts = np.where(counts > 0, counts, 1)
        weights = self.basis / counts
        return np.stack([(product.T * each[self.classes]) @ product for each in weights])

    @cached_property
    def from_dense(self) -> Product:
        """Multiplication by ZᵀD."""
        return _product(self._against_dense)

    @cached_property
    def to_dense(self) -> Product:
        """Multiplication by DᵀZ."""
        return _product(self._against_dense.T)


class Design:
    """A linear mixed model, as a sweep sees it. It raises `NotMixed` if the cross-products would not fit in memory."""

    def __init__(self, regression: Regression, prior: NormalPrior) -> None:
        lines, others = _divided(regression, prior)
        self.regression = regression
        self.prior = prior
        block = replace(regression, factors=[regression.factors[number] for number in others])
        priors = [prior.of_dense, *(prior.of_factors[number] for number in others)]
        self.dense = DenseBlock(block, priors, prior.degrees)
        if not fits_in_memory(8 * _COPIES * block.size * regression.size):
            site = max(priors, key=lambda factor: factor.size).site
            raise NotMixed(f"{site} has too many effects for their cross-products to fit in memory")
        self.trees = [FactorTree(regression, prior, line, self.dense) for line in lines]
        used = [self.dense.noise, *(factor.noise.ravel() for tree in self.trees for factor in tree.factors)]
        # The places in x of the noise that no row reads.
        self.idle = np.setdiff1d(np.flatnonzero(~np.isnan(prior.degrees)), np.concatenate(used))

    @cached_property
    def crossed(self) -> dict[tuple[int, int], Product]:
        """Multiplication by ZₖᵀZₗ, for each pair of trees."""
        matrices = [tree.regression.sparse for tree in self.trees]
        weighted = [matrix.multiply(self.regression.weights[:, None]) for matrix in matrices]
        pairs = permutations(range(len(matrices)), 2)
        return {(one, other): _product(matrices[one].T @ weighted[other]) for one, other in pairs}


def design_of(regression: Regression) -> Design:
    """The design of a regression that has a normal prior."""
    assert regression.prior is not None
    return Design(regression, regression.prior)


def _divided(regression: Regression, prior: NormalPrior) -> tuple[list[_Line], list[int]]:
    """The line of each tree, and the numbers of the factors that go to the dense block.

    The factors are taken in order, from the one with most levels. One that does not suit a tree goes to the dense
    block. Any other extends the first line whose coarsest factor is nested in it, or else begins a new line.

    A small factor may extend a line only if there is just one, and may begin only the first line. Otherwise it goes to
    the dense block, where it is drawn with each tree integrated out.
    """
    factors = regression.factors
    places = np.concatenate([each.noise.ravel() for each in (prior.of_dense, *prior.of_factors)])
    uses = np.bincount(places[places >= 0], minlength=len(prior.degrees))
    has_own_normal = (uses == 1) & (prior.degrees == np.inf)
    lines: list[_Line] = []
    others: list[int] = []
    for number in sorted(range(len(factors)), key=lambda number: -factors[number].count):
        own = prior.of_factors[number]
        if not _suits_a_tree(own, has_own_normal):
            others.append(number)
            continue
        is_small = own.size <= _SMALL
        open_lines = lines if len(lines) == 1 or not is_small else []
        for line in open_lines:
            parents = factors[line.numbers[-1]].parents(factors[number])
            if parents is not None:
                line.numbers.append(number)
                line.parents.append(parents)
                break
        else:
            if is_small and lines:
                others.append(number)
            else:
                lines.append(_Line([number], []))
    return lines, others


def _suits_a_tree(factor: FactorPrior, has_own_normal: np.ndarray) -> bool:
    """Whether the factor has few columns and noises for each level, and each noise is normal and used only once.

    `has_own_normal` flags the places in x whose noise is normal and used only once.
    """
    is_separable = (factor.noise >= 0).all() and has_own_normal[factor.noise].all()
    return bool(is_separable) and max(len(factor.noise), factor.width) <= _UNROLLED_COLUMNS


def _product(matrix: np.ndarray | sparse.sparray) -> Product:
    """Multiplication by a matrix, which is stored as padded runs if it is sparse."""
    entries = sparse.coo_array(matrix)
    if _COST_OF_AN_ENTRY * entries.nnz >= np.prod(matrix.shape) or not entries.nnz:
        table = entries.toarray()
        return lambda vector: jnp.asarray(table) @ vector
    runs = Runs.of(entries.row, matrix.shape[0])
    columns = entries.col[runs.rows].astype(np.int32)
    values = entries.data[runs.rows] * runs.is_real
    return lambda vector: runs.totals(values * taken(lax.optimization_barrier(vector), columns))
