"""The three kinds of rewrite. Each leaves the posterior exact, and `composition` lists those that are tried.

A site is one statement of a model, and its terms are the log densities of its events. A `centring` holds, by site, the
parameters of the reparameterisations that warm-up tunes. The *body* is the model's Python function, and *on the host*
means in NumPy, outside any compiled program.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.expression import ZERO, Expression
from ppl._language.layout import Layout
from ppl._rewrites.large_site import LargeSite
from ppl._speedups.blocks import RowSum
from ppl._utils.arrays import PyTree, Shape
from ppl.distributions import Distribution

Parameters = dict[str, Any]  # the arrays that warm-up tunes in one reparameterisation, by their names in a checkpoint


class MappedSite(NamedTuple):
    """What a reparameterisation makes of the sampler's coordinates for a site."""

    unconstrained: Array  # the site's own unconstrained coordinates
    log_jacobian: Array | float  # of the map, in terms that are summed
    draw: PyTree = None  # the arrays that `refit` and `move` need
    log_prior: Array | None = None  # of the sampler's coordinates, if that is steadier than the site's prior would be


class RunState(NamedTuple):
    """What a reparameterisation may read while the body runs, by site."""

    centring: Mapping[str, Parameters]
    transformed: Mapping[str, MappedSite]  # of the sites that the body has reached


class Reparameterisation:
    """A change of coordinates for one parameter: the sampler moves in u, and `forward` gives the site's own.

    `refit` and `move` are for one with parameters to tune. They run on the host, on arrays indexed by chain and draw.
    """

    reads: Collection[str] = ()  # the other sites whose `MappedSite` it needs
    is_standardised = False  # whether u is about standard normal under the prior, so that chains may start there

    def __init__(self, name: str, shape: Shape) -> None:
        self.name = name
        self.shape = shape

    @classmethod
    def find(cls, layout: Layout) -> Sequence["Reparameterisation"]:
        """An instance for each site of the model that this kind of reparameterisation suits."""
        raise NotImplementedError

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        """The site's own coordinates at u."""
        raise NotImplementedError

    def inverse(self, prior: Distribution, unconstrained: Array, state: RunState) -> Array:
        """The u at which the site has these coordinates of its own."""
        raise NotImplementedError

    def initial(self) -> Parameters:
        """The parameters that warm-up starts from. It has none if there is nothing to tune."""
        return {}

    def trial(self) -> Parameters:
        """Arbitrary parameters at which the compiled model is checked.

        They should exercise every part of the map, which the zeros and ones of `initial` may not.
        """
        return self.initial()

    def refit(
        self, centring: Mapping[str, Parameters], gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> Parameters:
        """Better parameters, from the gradients in u and the `draw` of each site."""
        return centring[self.name]

    def move(self, centring: Mapping[str, Parameters], draws: Mapping[str, PyTree]) -> np.ndarray | None:
        """The u of the same draws under these parameters, or None if it stays as it is."""
        return None


class Total(NamedTuple):
    """A site's log density, as sums over blocks of rows and an expression that reads no rows."""

    sums: Sequence[RowSum] = ()
    rest: Expression = ZERO
    cells: int = 1  # how many rows are left once equal ones are merged


class LikelihoodRewrite:
    """A quicker way to the total log density of a site of many rows."""

    name: ClassVar[str]  # as the fit reports it
    merges: ClassVar[bool] = True  # False if it only splits the rows, which devices need even under `rewrite=False`

    def total(self, site: LargeSite) -> Total | None:
        """The site's total, or None if this rewrite does not suit the site or would not pay."""
        raise NotImplementedError


# Runs the body at values of the removed sites. It returns a result that reads none of them, and by site the terms of
# each site that does read them.
Given = Callable[[dict[str, Array]], tuple[PyTree, dict[str, Array]]]


class Marginalisation:
    """Takes some sites out of the sampler's way: it adds their log marginal, and draws them after the run."""

    readers: Collection[str]  # the sites whose terms it takes over

    @classmethod
    def find(cls, layout: Layout, given: Collection[str]) -> "Marginalisation | None":
        """The marginalisation of a model in which these sites have values, or None if it has nothing to remove."""
        raise NotImplementedError

    def log_marginal(self, given: Given) -> tuple[PyTree, Array]:
        """The first result of `given`, and the log of the readers' density with the sites removed."""
        raise NotImplementedError

    def draw(self, given: Given, key: Array) -> dict[str, Array]:
        """The removed sites, from their conditional distribution."""
        raise NotImplementedError

    def some_values(self) -> dict[str, np.ndarray]:
        """Values of the removed sites, at which `reference` is given the model's own terms."""
        raise NotImplementedError

    def reference(self, given: Given, terms: Mapping[str, np.ndarray], apply: host.Apply) -> np.ndarray:
        """The log marginal, computed on the host to check the compiled one.

        `terms` are the model's own at `some_values`. It raises if the marginal is made of other terms than those.
        """
        raise NotImplementedError
