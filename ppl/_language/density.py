"""The effect handler that makes a model a density on a flat vector of unconstrained coordinates."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.epochs import library_code
from ppl._language import checks
from ppl._language.interpreter import ModelTrace, Site
from ppl._language.layout import Interpret, Layout, WithLayout
from ppl.distributions._family import constrained
from ppl.distributions._supports import Value


class Density(WithLayout):
    """Parameters come from x, except those in `given`, whose coordinates `position` then has."""

    def __init__(self, layout: Layout, x: Array, given: Mapping[str, Any] | None = None) -> None:
        super().__init__(layout)
        self.x, self.given = x, given or {}
        self.removed: Mapping[str, Array] = {}  # values for the sites that a marginalisation takes out
        self.unconstrained: dict[str, Array] = {}
        self.points: dict[str, Value] = {}
        self.log_jacobians: dict[str, Array] = {}
        self.log_priors: dict[str, Array] = {}

    def run(self, interpret: Interpret, eager: bool) -> ModelTrace:
        return interpret(self, eager=eager)

    def param(self, site: Site) -> Any:
        self.layout.check_same(site)
        if site.name in self.layout.discrete:
            anywhere = np.broadcast_to(self.layout.plan.variables[site.name].low, site.shape)
            return jnp.asarray(self.removed.get(site.name, anywhere))
        return self.scored(site, self.coordinates_of(site))

    def coordinates_of(self, site: Site) -> Array:
        """A site's part of x; or its given value unconstrained, which is NaN outside the support."""
        if site.name not in self.given:
            return self.layout.coordinates.take(self.x, site.name)
        support = site.distribution.support
        value = jnp.asarray(checks.shaped(self.given[site.name], site.shape, site.where))
        return jnp.where(support.contains(value).all(), support.unconstrain(value), jnp.nan)

    def scored(self, site: Site, unconstrained: Array) -> Array:
        """A parameter's value at these coordinates. Its prior and its Jacobian are noted."""
        point, self.log_jacobians[site.name] = constrained(site.distribution.support, unconstrained)
        self.unconstrained[site.name], self.points[site.name] = unconstrained, point
        self.log_priors[site.name] = site.log_total(point)
        return point.x

    def terms(self, run: ModelTrace) -> dict[str, Array]:
        """The log density of each site that reads no discrete parameter, event by event."""
        sites = [s for s in run.of_kind("param", "observe", "fixed", "factor") if s.name not in self.layout.coupled]
        return {site.name: site.weighted(site.terms(self.points.get(site.name))) for site in sites}

    def total(
        self, run: ModelTrace, scored: Collection[str] | None = None, with_jacobian: Collection[str] | None = None
    ) -> Array:
        """The log density of these sites, with the Jacobians of those. By default, of all that are not coupled."""
        self.layout.check_same_run(run)
        others = [site for site in run.of_kind("observe", "fixed", "factor") if scored is None or site.name in scored]
        jacobians = [
            term for name, term in self.log_jacobians.items() if with_jacobian is None or name in with_jacobian
        ]
        priors = [term for name, term in self.log_priors.items() if name not in self.layout.coupled]
        return total(
            [*priors, *jacobians, *(site.log_total() for site in others if site.name not in self.layout.coupled)]
        )

    def position(self) -> Array:
        return jnp.concatenate([self.unconstrained[name].ravel() for name in self.layout.coordinates])


def total(terms: list[Array]) -> Array:
    with library_code():
        sums = [jnp.sum(term) for term in terms] or [jnp.zeros(())]
        return sum(sums[1:], start=sums[0])
