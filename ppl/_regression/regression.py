"""A regression as arrays: the design X in the linear predictor η = offset + X β, and each row's likelihood given η.

X has three kinds of column. A *constant* one is the same in every row, a *dense* one is an ordinary predictor, and
those of a *factor* are sparse: a factor groups the rows into levels, and has effects for each level.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import Array
from scipy.sparse import csr_array, issparse

from ppl._regression.normal_prior import NormalPrior
from ppl._speedups.cells import Cells


@dataclass(frozen=True, eq=False)
class Factor(Cells):
    """A grouping of the rows into levels. It adds `column × effects[codes]` to η for each of its columns."""

    columns: Sequence[np.ndarray]  # each has a number for each row, and is all ones for an intercept


class RowLikelihood(NamedTuple):
    """How the log density of a row follows from its η."""

    # Each row's log density, from η, the values that all rows share (such as a scale), and `Regression.data`.
    terms: Callable[[Array, Array, Sequence[Array]], Array]
    has_statistics: bool  # whether rows with one η can be merged, whatever their data
    is_binary: bool = False  # whether the terms are y η − log(1 + exp η), where y is the first array of the data
    is_concave: bool = False


@dataclass(frozen=True, eq=False)
class Regression:
    """The coefficients β are those of the constants, then of the dense columns, then of each factor.

    A factor's go by column, and within that by level. Where a method takes a vector, it also takes a matrix of them.
    """

    offset: np.ndarray  # by row
    constants: np.ndarray  # the value of each column of X that is the same in every row
    dense: np.ndarray  # by row and column
    factors: Sequence[Factor]
    weights: np.ndarray  # by row, of its log density
    data: Sequence[np.ndarray] = ()  # the outcome and whatever else the likelihood reads, with the rows first
    likelihood: RowLikelihood | None = None
    prior: NormalPrior | None = None

    @property
    def rows(self) -> int:
        return len(self.weights)

    @property
    def first_effect(self) -> int:
        """The place in β at which the factors' effects begin."""
        return len(self.constants) + self.dense.shape[1]

    @property
    def size(self) -> int:
        """The length of β."""
        return self.first_effect + sum(factor.count * len(factor.columns) for factor in self.factors)

    @cached_property
    def sparse(self) -> csr_array:
        """The factors' columns of X."""
        width = sum(len(factor.columns) for factor in self.factors)
        places = np.empty((self.rows, width), np.int32)
        values = np.empty((self.rows, width))
        start = 0
        pairs = [(factor, column) for factor in self.factors for column in factor.columns]
        for number, (factor, column) in enumerate(pairs):
            places[:, number] = start + factor.codes
            values[:, number] = column
            start += factor.count
        return csr_array((values.ravel(), places.ravel(), width * np.arange(self.rows + 1)), (self.rows, start))

    def subset(self, rows: slice | np.ndarray) -> "Regression":
        """The regression of some of the rows, with the same coefficients."""
        return replace(
            self,
            offset=self.offset[rows],
            dense=self.dense[rows],
            factors=[Factor(each.codes[rows], each.count, [c[rows] for c in each.columns]) for each in self.factors],
            weights=self.weights[rows],
            data=[array[rows] for array in self.data],
        )

    def level(self, beta: np.ndarray) -> np.ndarray:
        """The part of X β that is the same in every row."""
        return self.constants.astype(beta.dtype) @ beta[: len(self.constants)]

    def varying(self, beta: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The part of X β that varies by row, in the dtype of β. Entries of β beyond `size` are ignored."""
        dense = self.dense.astype(beta.dtype, copy=False)
        slopes = beta[len(self.constants) : self.first_effect]
        product = np.matmul(dense, slopes, out=out)
        if self.factors:
            product += self.sparse @ beta[self.first_effect : self.size]
        return product

    def times(self, beta: np.ndarray) -> np.ndarray:
        """X β."""
        return self.varying(beta) + self.level(beta)

    def predictor(self, beta: np.ndarray) -> np.ndarray:
        """η, for one vector β."""
        return self.offset + self.times(beta)

    def transposed(self, by_row: np.ndarray | csr_array) -> np.ndarray:
        """Xᵀ times a vector, or times a matrix that may be sparse."""
        of_constants = np.multiply.outer(self.constants, by_row.sum(0))
        parts = of_constants, self.dense.T @ by_row, self.sparse.T @ by_row
        return np.concatenate([part.toarray() if issparse(part) else part for part in parts])

    def gram(self, weights: np.ndarray, other: "Regression | None" = None) -> np.ndarray:
        """Xᵀ diag(weights) X. With another regression of the same rows, the second X is that one's."""
        other = other or self
        weights = weights[:, None]
        weighted = [weights * other.constants, weights * other.dense]
        if other.factors:
            weighted.append(other.sparse.multiply(weights).tocsr())
        return np.hstack([self.transposed(columns) for columns in weighted])
