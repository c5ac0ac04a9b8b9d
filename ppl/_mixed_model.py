"""What the Gibbs sampler sees of a linear mixed model.

    response ~ Normal(Σ over factors of columns · effects[level], scale / √precision),    effects = L(θ) ε

θ holds the hyperparameters, which may have any prior. ε holds the noise of every other parameter, whose elements are
independent. Both are parts of one vector x, laid out as the model's coordinates are.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ppl._utils.errors import ModelError


class NotMixed(ModelError):
    """The model is not a linear mixed model that Gibbs sampling suits. The message names the site."""


class Loading(NamedTuple):
    """One summand of an entry of L: a number times a product of elements of the pool."""

    column: int
    noise: int
    number: float
    places: np.ndarray  # in the pool, by multiplicand and level; or for one level, if all are alike


class Factor(NamedTuple):
    """Effects that go by the same levels of the rows. The fixed effects are a factor of one level."""

    codes: np.ndarray  # the level of each row
    levels: int
    columns: list[np.ndarray]  # each has a number for each row
    noise: np.ndarray  # places in x, by element and level. −1 stands for the constant 1
    loadings: list[Loading]
    reads: np.ndarray  # whether L depends on each hyperparameter
    site: str  # for messages


class Hyper(NamedTuple):
    """All that follows from θ."""

    log_prior: Any  # with every other term that reads no ε
    scale: Any
    pool: Any  # the values that loadings are products of


class MixedModel(NamedTuple):
    response: np.ndarray  # less its offset
    precision: np.ndarray  # known, and with the weights
    totals: np.ndarray  # the rows' weight, and the constant in their log density
    factors: list[Factor]
    degrees: np.ndarray  # of freedom, by place in x: infinite for a normal ε, 0 for a flat one, and NaN for θ
    scale_reads: np.ndarray  # whether the scale depends on each hyperparameter
    hyper: Callable[[Array], Hyper]  # of θ
    unconstrained: Callable[[Array], tuple[Array, Array]]  # from x, the model's own coordinates and their log prior
    hyper_cost: float  # in operations
    hyper_names: frozenset[str]  # the parameters that make up θ
    # From rows of the model's own coordinates, x with θ and the noise of each Student-t. The rest of ε is 0.
    heavy_tailed_noise: Callable[[np.ndarray], np.ndarray]

    def can_start_from(self, given: Iterable[set[str]]) -> bool:
        """Whether starts that name these parameters count in full.

        Normal effects are integrated out as θ is drawn, so they cannot steer it to a mode as they would under NUTS.
        """
        return all(names <= self.hyper_names or names >= self.hyper_names for names in given)
