"""The effect handler that makes a model a density on a flat vector of unconstrained coordinates.

An *effect handler* supplies the value of each random site while a model's body runs. The *layout* lists the model's
sites, and its `coupled` ones are those whose log density reads a discrete parameter.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.epochs import library_code
from ppl._language import checks
from ppl._language.interpreter import ModelTrace, Site
from ppl._language.layout import SCORED, Interpret, Layout, WithLayout
from ppl._utils.arrays import Numbers, Tensor
from ppl.distributions._family import constrained
from ppl.distributions._supports import Value


class Density(WithLayout):
    """Takes each continuous parameter from a flat vector x, or from the constrained values that are `given`.

    After a run it holds, by parameter, the coordinates, the value, the log Jacobian and the log prior.
    """

    def __init__(self, layout: Layout, x: Array, given: Mapping[str, Numbers] | None = None) -> None:
        super().__init__(layout)
        self.x = x
        self.given = given or {}
        self.removed: Mapping[str, Array] = {}  # values for the sites that a marginalisation takes out
        self.unconstrained: dict[str, Array] = {}
        self.points: dict[str, Value] = {}
        self.log_jacobians: dict[str, Array] = {}
        self.log_priors: dict[str, Array] = {}

    def run(self, interpret: Interpret, eager: bool) -> ModelTrace:
        """Run the body under this handler."""
        return interpret(self, eager=eager)

    def param(self, site: Site) -> Tensor:
        self.layout.check_same(site)
        if site.name in self.layout.discrete:
            # Any value will do if none is passed, since `total` leaves out the terms that read it.
            least = np.broadcast_to(self.layout.plan.variables[site.name].low, site.shape)
            return jnp.asarray(self.removed.get(site.name, least))
        return self.scored(site, self.coordinates_of(site))

    def coordinates_of(self, site: Site) -> Array:
        """A site's coordinates: its part of x, or those of its `given` value, which are NaN outside the support."""
        if site.name not in self.given:
            return self.layout.coordinates.take(self.x, site.name)
        support = site.distribution.support
        value = jnp.asarray(checks.shaped(self.given[site.name], site))
        return jnp.where(support.contains(value).all(), support.unconstrain(value), jnp.nan)

    def scored(self, site: Site, unconstrained: Array) -> Array:
        """A parameter's value at these coordinates. Its prior and its Jacobian are noted."""
        point, log_jacobian = constrained(site.distribution.support, unconstrained)
        self.unconstrained[site.name] = unconstrained
        self.points[site.name] = point
        self.log_jacobians[site.name] = log_jacobian
        self.log_priors[site.name] = site.log_total(point)
        return point.x

    def terms(self, run: ModelTrace) -> dict[str, Array]:
        """The weighted log density of each site that reads no discrete parameter, event by event."""
        sites = [site for site in run.of_kind(*SCORED) if site.name not in self.layout.coupled]
        return {site.name: site.weighted(site.terms(self.points.get(site.name))) for site in sites}

    def total(
        self, run: ModelTrace, scored: Collection[str] | None = None, with_jacobian: Collection[str] | None = None
    ) -> Array:
        """The log joint, less the terms that read a discrete parameter.

        If `scored` is given, only those sites count besides the priors. If `with_jacobian` is given, only those
        parameters add their log Jacobian. A run whose sites differ from the layout's is refused.
        """
        self.layout.check_same_run(run)
        coupled = self.layout.coupled
        parts = [term for name, term in self.log_priors.items() if name not in coupled]
        for name, term in self.log_jacobians.items():
            if with_jacobian is None or name in with_jacobian:
                parts.append(term)
        for site in run.of_kind("observe", "fixed", "factor"):
            if site.name not in coupled and (scored is None or site.name in scored):
                parts.append(site.log_total())
        return total(parts)

    def position(self) -> Array:
        """The flat vector of the coordinates that the run used."""
        return jnp.concatenate([self.unconstrained[name].ravel() for name in self.layout.coordinates])


def total(terms: list[Array]) -> Array:
    """The sum of every element of some arrays."""
    with library_code():
        sums = [jnp.sum(term) for term in terms] or [jnp.zeros(())]
        return sum(sums[1:], start=sums[0])
