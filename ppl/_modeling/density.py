"""A model as a density on a flat unconstrained vector: the mode that computes it, and `Model.log_density()`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import Numbers, PyTree, is_traced
from ppl._compiler.tracing import library_code
from ppl._errors import ModelError
from ppl._modeling import checks
from ppl._modeling.interpreter import ModelTrace, Site
from ppl._modeling.layout import Interpret, Layout, WithLayout
from ppl._modeling.summing import Sum, tabulate
from ppl._modeling.uncentring import NON_CENTRED, Standardisation, Weights, from_sampler, to_sampler
from ppl._target import LogDensity, Record
from ppl.distributions._family import constrained
from ppl.distributions._supports import Value


class Density(WithLayout):
    """Parameters come from x, except those in `given`, which are written into it.

    With `tuning=None` x holds the model's own coordinates; otherwise the sampler's, which may be uncentred. With
    `is_own` it holds the model's own all the same, and `position` gives the sampler's.
    """

    def __init__(
        self, layout: Layout, x: Array, tuning: Any = None, given: Mapping[str, Any] | None = None, is_own: bool = False
    ) -> None:
        super().__init__(layout)
        self.x, self.tuning, self.given, self.is_own = x, tuning, given or {}, is_own
        self.parts: dict[str, Array] = {}
        self.own: dict[str, Array] = {}  # the same parts in the model's own coordinates
        self.points: dict[str, Value] = {}
        self.log_jacobians: dict[str, Array] = {}
        self.standardised: dict[str, Standardisation] = {}
        self.log_priors: dict[str, Array] = {}  # of an uncentred site, with its Jacobian
        self.log_centring_jacobians: dict[str, Array] = {}
        self.discrete: Mapping[str, Array] = {}
        self._final: dict[str, Array] = {}  # from an earlier run; made again, each would be differentiated twice

    def run(self, interpret: Interpret, eager: bool) -> ModelTrace:
        self._final = {}
        for final in self.layout.nesting.runs[: 1 if self.tuning is None else None]:
            run = interpret(self, eager=eager)
            self._final = {name: run.sites[name].value for name in final}
        return run

    def evaluate(
        self,
        interpret: Interpret,
        eager: bool,
        compute: Callable[[ModelTrace], PyTree],
        scored: Collection[str] | None = None,
    ) -> tuple[PyTree, Any]:
        """What is computed from a run, which reads no discrete parameter; and the log of the sum over those."""

        def given(discrete: dict[str, Array]) -> tuple[PyTree, dict[str, Array]]:
            self.discrete = discrete
            run = self.run(interpret, eager)
            sites = [run.sites[name] for name in self.layout.coupled if scored is None or name in scored]
            terms = {
                s.name: s.terms(self.points[s.name]) if s.name in self.points else s.terms_and_total()[0] for s in sites
            }
            return compute(run), terms

        if not self.layout.summed:
            return given({})[0], None
        computed, tables = tabulate(self.layout.plan, self.layout.sites, given)
        return computed, Sum(self.layout.plan, self.layout.sites, tables).total()

    def log_joint(self, interpret: Interpret, eager: bool) -> Array:
        rest, summed = self.evaluate(interpret, eager, self.total)
        return rest if summed is None else rest + summed

    def _weights(self, site: Site) -> Weights | None:
        if self.tuning is None or site.name in self.layout.coupled:
            return None
        return self.tuning[site.name] if site.name in self.layout.tunable else None if site.centered else NON_CENTRED

    def _sheared(self, name: str, u: Array, sign: int) -> Array:
        """An intercept with, or without, the means of its batches."""
        for batch in (batch for batch in self.layout.nesting.swept_into(name) if batch in self.standardised):
            mean = jnp.sum(self.tuning[batch].share * self.standardised[batch].z)
            u = u + sign * jnp.where(self.layout.nesting.intercepts[batch].elements, mean, 0)
        return u

    def param(self, site: Site) -> Any:
        self.layout.check_same(site)
        if site.name in self._final:
            return self._final[site.name]
        if site.name in self.layout.discrete:
            anywhere = np.broadcast_to(self.layout.plan.variables[site.name].low, site.shape)
            return jnp.asarray(self.discrete.get(site.name, anywhere))
        dist, support, weights = site.distribution, site.distribution.support, self._weights(site)
        if site.name in self.given:
            value = jnp.asarray(checks.shaped(self.given[site.name], site.shape, site.where))
            u = jnp.where(support.contains(value).all(), support.unconstrain(value), jnp.nan)
        else:
            u = self.layout.coordinates.take(self.x, site.name)
            u = u if self.is_own else self._sheared(site.name, u, -1)
        if weights is None:
            self.parts[site.name] = self.own[site.name] = u
            self.points[site.name], self.log_jacobians[site.name] = constrained(support, u)
            self.log_priors[site.name] = site.log_total(self.points[site.name])
            return self.points[site.name].x
        standardised = dist._standardised()
        loc, parents = standardised.loc, self.layout.nesting.parents.get(site.name, {})
        inherited = weights.nested * sum(
            self.own[name].ravel()[index] for name, index in parents.items() if name in self.own
        )
        standardised = standardised._replace(loc=loc + inherited) if parents else standardised
        is_swept = site.name in self.layout.nesting.intercepts
        if self.is_own or site.name in self.given:
            u = to_sampler(standardised, u + inherited if parents else u, weights, is_swept)
        self.parts[site.name] = u
        is_valid = True if standardised.kind == "elements" else dist._is_valid()
        with library_code():
            if standardised.kind == "elements":  # a scale may underflow, as a spectrum's does, and w is still defined
                scale, least = standardised.scale, jnp.finfo(u.dtype).tiny ** 0.4
                is_valid = standardised.noise._is_valid() & jnp.all((scale >= 0) & (scale < jnp.inf))
                standardised = standardised._replace(scale=jnp.maximum(scale, least))
            uncentred = from_sampler(standardised, u, weights, is_swept)
            self.log_priors[site.name] = jnp.where(jnp.all(is_valid), uncentred.log_density, -jnp.inf)
        self.log_centring_jacobians[site.name] = uncentred.log_jacobian
        self.own[site.name] = (
            loc + standardised.scale * uncentred.standardised.noise if parents else uncentred.coordinates
        )
        if site.name in self.layout.tunable:
            self.standardised[site.name] = uncentred.standardised
        return constrained(support, self.own[site.name])[0].x

    def terms(self, run: ModelTrace) -> dict[str, Array]:
        """The log density of each site that reads no discrete parameter, event by event."""
        sites = [s for s in run.of_kind("param", "observe", "fixed", "factor") if s.name not in self.layout.coupled]
        return {site.name: site.weighted(site.terms(self.points.get(site.name))) for site in sites}

    def total(
        self, run: ModelTrace, scored: Collection[str] | None = None, stretched: Collection[str] | None = None
    ) -> Array:
        """The log density of these sites, with the Jacobians of those. By default, of all that are not coupled."""
        self.layout.check_same_run(run)
        others = [site for site in run.of_kind("observe", "fixed", "factor") if scored is None or site.name in scored]
        jacobians = [term for name, term in self.log_jacobians.items() if stretched is None or name in stretched]
        priors = [term for name, term in self.log_priors.items() if name not in self.layout.coupled]
        return total(
            [*priors, *jacobians, *(site.log_total() for site in others if site.name not in self.layout.coupled)]
        )

    def record(self, run: ModelTrace) -> Record:
        sites = [site for site in run.of_kind("param", "deterministic") if site.name not in self.layout.derived]
        values = {site.name: jnp.asarray(site.value) for site in sites}
        intercepts = {name: self.own[name] for name, _ in self.layout.nesting.intercepts.values()}
        return Record(values, total(list(self.log_centring_jacobians.values())), self.standardised | intercepts)

    def position(self) -> Array:
        return jnp.concatenate([self._sheared(name, self.parts[name], 1).ravel() for name in self.layout.coordinates])


def total(terms: list[Array]) -> Array:
    with library_code():
        sums = [jnp.sum(term) for term in terms] or [jnp.zeros(())]
        return sum(sums[1:], start=sums[0])


class ModelDensity(LogDensity):
    """`Model.log_density()`: the model as written, in its own unconstrained coordinates."""

    def __init__(self, interpret: Interpret, discover: Callable[[], Layout]) -> None:
        def log_density(x: Array) -> Array:
            layout = self._layout
            with layout.current_traces():
                return Density(layout, x).log_joint(interpret, eager=True)

        self._interpret, self._discover, self._first = interpret, discover, discover()
        super().__init__(log_density, dimension(self._first))
        self._coordinates = self._first.coordinates

    @property
    def _layout(self) -> Layout:
        """The first one, unless that could hide a change of data or of a global."""
        may_age = (
            self._first.has_derived_outcomes
            or self._first.of_kind("constant")
            or self._first.summed
            or self._first.graph.calls_user_code
        )
        return self._discover() if may_age else self._first

    def constrain(self, x: Numbers) -> dict[str, Array]:
        layout = self._layout
        with layout.current_traces():
            run = self._interpret(Density(layout, self._vector(x)), eager=True)
        return {site.name: site.value for site in run.of_kind("param") if site.name in layout.coordinates}

    def unconstrain(self, values: Mapping[str, Numbers]) -> Array:
        layout = self._layout
        given = layout.check_names(values, "unconstrain", complete=True)
        with layout.current_traces():
            self._interpret(mode := Density(layout, jnp.zeros(self.dim), given=given), eager=True)
        x = mode.position()
        if not is_traced(x) and (bad := ~np.isfinite(np.asarray(x))).any():
            raise ModelError(
                f"unconstrain: {self._coordinates.name(bad)} is on the boundary of its support or "
                "outside it; give a value strictly inside"
            )
        return x


def dimension(layout: Layout) -> int:
    if not layout.coordinates.dim:
        raise ModelError(
            "the model has no free parameters that are continuous; add one with ppl.param, or evaluate it with logp({})"
        )
    return layout.coordinates.dim
