"""The prior of a linear mixed model: given hyperparameters θ, the effects are L(θ) ε, with independent noise ε.

θ may have any prior. θ and ε are parts of one vector x, which is laid out as the model's coordinates are. The outcome
is Normal(η, scale(θ) / √weight).

The pool is a vector of functions of θ, such as standard deviations. Each entry of L is a sum of loadings, and each
loading is a number times a product of elements of the pool.

A *factor* groups the rows into *levels*, and has an effect for each level and each of its columns, such as an intercept
and a slope. The *dense* columns are ordinary predictors, whose coefficients all rows share. η is the linear predictor,
and the model's *own coordinates* are its parameters, unconstrained.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl._utils.errors import ModelError


class NotMixed(ModelError):
    """The model is not a linear mixed model that Gibbs sampling suits. The message names the site."""


class Loading(NamedTuple):
    """One summand of an entry of L: a number times a product of elements of the pool."""

    column: int  # of the factor, which is the row of L
    noise: int  # the element of ε, which is the column of L
    number: float
    places: np.ndarray  # in the pool, by multiplicand and level; or for one level, if all are alike


class FactorPrior(NamedTuple):
    """The prior of one factor's effects. Each level has its own L, with a row for each column of the factor."""

    width: int  # the factor's columns
    noise: np.ndarray  # places in x, by element of ε and level. −1 stands for the constant 1
    loadings: list[Loading]
    reads: np.ndarray  # whether L depends on each hyperparameter
    site: str  # for messages

    @property
    def levels(self) -> int:
        return self.noise.shape[1]

    @property
    def size(self) -> int:
        """The number of effects."""
        return self.levels * self.width


class Hyper(NamedTuple):
    """All that follows from one value of θ."""

    log_prior: Array  # with every other term of the model that reads no ε
    scale: Array  # of the outcome
    pool: Array  # the values that loadings are products of


class NormalPrior(NamedTuple):
    """The priors of a regression's coefficients, and the ways between x and the model's own coordinates."""

    of_dense: FactorPrior  # the dense columns count as a factor of one level
    of_factors: list[FactorPrior]
    degrees: np.ndarray  # of freedom, by place in x: infinite for a normal ε, 0 for a flat one, and NaN for θ
    hyper: Callable[[Array], Hyper]  # of θ
    hyper_cost: float  # in operations
    hyper_names: frozenset[str]  # the parameters that make up θ
    scale_reads: np.ndarray  # whether the outcome's scale depends on each hyperparameter
    totals: np.ndarray  # the multiple of −log(scale) in the log likelihood, and its constant
    unconstrained: Callable[[Array], tuple[Array, Array]]  # from x, the model's own coordinates and their log prior
    # From rows of the model's own coordinates, x with θ and the noise of each Student-t. The rest of ε is 0.
    heavy_tailed_noise: Callable[[np.ndarray], np.ndarray]

    def can_start_from(self, given: Iterable[set[str]]) -> bool:
        """Whether Gibbs can honour the user's starting values. `given` has the names that each start sets.

        Each start must set only hyperparameters, or else set all the hyperparameters. Normal effects are integrated out
        when θ is drawn, so their starting values cannot steer θ to a mode as they would under NUTS.
        """
        return all(names <= self.hyper_names or names >= self.hyper_names for names in given)
