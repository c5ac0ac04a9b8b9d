"""The dense block: the effects that are drawn together by one Cholesky factorisation. Its design is D.

The terms are those of `_regression/normal_prior.py`. The vector x holds the hyperparameters θ and the noise ε, whose
elements are independent. The loadings R turn noise into effects. An entry of R is a sum of products of elements of the
pool, a vector that depends on θ alone. `degrees` are each element's degrees of freedom, and are infinite for a normal.
"""

from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._regression.normal_prior import FactorPrior
from ppl._regression.regression import Regression
from ppl._speedups.runs import taken
from ppl._utils.arrays import Tensor


class DenseBlock:
    """The dense block's loadings and cross-products. Its effects are R(θ) times the vector (ε, 1).

    The effects are measured from a first least-squares fit, so that no sum of squares loses its digits by cancelling.
    """

    def __init__(self, regression: Regression, priors: list[FactorPrior], degrees: np.ndarray) -> None:
        self.regression = regression
        self.size = regression.size
        self.reads = np.any([factor.reads for factor in priors], 0)  # whether R depends on each hyperparameter
        # The places of its noise in x, in the effects' order. Noise that is not normal is here even if no row reads it.
        noise = np.concatenate([*(factor.noise.ravel() for factor in priors), np.flatnonzero(degrees < np.inf)])
        _, first_seen = np.unique(noise, return_index=True)
        noise = noise[np.sort(first_seen)]
        self.noise = noise[noise >= 0]
        column_of = np.full(len(degrees) + 1, len(self.noise))  # the constant, at place −1, is the last column
        column_of[self.noise] = np.arange(len(self.noise))
        most_multiplicands = max((len(each.places) for factor in priors for each in factor.loadings), default=1)
        # For each summand of R: its row, its column, its number, and by multiplicand its places in the pool.
        summands = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros((most_multiplicands, 0), int))]
        start = 0
        for factor in priors:
            for column, element, number, multiplicands in factor.loadings:
                rows = start + column * factor.levels + np.arange(factor.levels)
                places = np.zeros((most_multiplicands, factor.levels), int)  # the pool's first element is 1
                places[: len(multiplicands)] = multiplicands
                noise_columns = column_of[factor.noise[element]]
                numbers = np.full(factor.levels, number)
                summands.append((rows, noise_columns, numbers, places))
            start += factor.size
        self.rows, self.columns, self.numbers, self.places = map(np.hstack, zip(*summands, strict=True))

    @cached_property
    def is_diagonal(self) -> bool:
        """Whether each effect is its own element of the noise times a scale, plus any constant."""
        in_order = np.arange(self.size)
        has_noise = self.columns < len(self.noise)
        is_in_order = all(np.array_equal(each[has_noise], in_order) for each in (self.rows, self.columns))
        return is_in_order and len(self.noise) == self.size

    @cached_property
    def gram(self) -> np.ndarray:
        """DᵀD."""
        return self.regression.gram(self.regression.weights)

    @cached_property
    def first_fit(self) -> np.ndarray:
        """Least squares on the dense columns alone. A second pass takes out the rounding of the first."""
        regression = self.regression
        own = slice(regression.first_effect)
        lengths = np.sqrt(np.diag(self.gram)[own])
        scales = np.outer(lengths, lengths)
        inverse = np.linalg.pinv(self.gram[own, own] / scales, 1e-13, hermitian=True) / scales
        fit = np.zeros(self.size)
        for _ in range(2):
            fit[own] += inverse @ regression.transposed(regression.weights * self._residuals(fit))[own]
        return fit

    def _residuals(self, effects: np.ndarray) -> np.ndarray:
        return self.regression.data[0] - self.regression.predictor(effects)

    @cached_property
    def weighted_residuals(self) -> np.ndarray:
        """The residuals of the first fit, times the weights. Those residuals are the y of every product."""
        return self.regression.weights * self._residuals(self.first_fit)

    @cached_property
    def response(self) -> np.ndarray:
        """Dᵀy."""
        return self.regression.transposed(self.weighted_residuals)

    @cached_property
    def squares(self) -> np.ndarray:
        """yᵀy, as an array of one element. An array is passed as data, but a plain number would be compiled in."""
        return np.array([self.weighted_residuals @ self._residuals(self.first_fit)])


class DenseLoadings:
    """R at one value of θ. As a rule it is diagonal, and is then held as a vector."""

    def __init__(self, dense: DenseBlock, pool: Array) -> None:
        summands = dense.numbers * taken(pool, dense.places).prod(0)
        rows = dense.rows
        is_constant = dense.columns == len(dense.noise)
        self._means = -jnp.asarray(dense.first_fit)
        if is_constant.any():
            self._means = self._means.at[rows[is_constant]].add(summands[is_constant])
            rows = rows[~is_constant]
            summands = summands[~is_constant]
        self._is_diagonal = dense.is_diagonal
        self._matrix = summands
        if not dense.is_diagonal:
            empty = jnp.zeros((dense.size, len(dense.noise)))
            self._matrix = empty.at[rows, dense.columns[~is_constant]].add(summands)

    def effects(self, noise: Array) -> Array:
        """The effects, less the first least-squares fit."""
        return self._means + (self._matrix * noise if self._is_diagonal else self._matrix @ noise)

    def transposed(self, vector: Tensor, power: int = 1) -> Array:
        """Rᵀ times a vector, with each entry of R raised to a power."""
        return self._matrix**power * vector if self._is_diagonal else vector @ self._matrix**power

    def around(self, gram: Tensor) -> Array:
        """Rᵀ G R, for a Gram matrix G."""
        if self._is_diagonal:
            return self._matrix[:, None] * gram * self._matrix
        return self._matrix.T @ (gram @ self._matrix)
