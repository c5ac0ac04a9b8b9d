"""A model as a density on a flat unconstrained vector: the modes that compute it, and its `Target`."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import Numbers, PyTree, is_traced
from ppl._compiler import host
from ppl._compiler.blocks import Hardware
from ppl._compiler.cache import staged
from ppl._compiler.graph import WRAPPERS, trace
from ppl._compiler.tracing import library_code, lift
from ppl._errors import ModelError, at, first, some, warn
from ppl._modeling import checks
from ppl._modeling.centring import Centring
from ppl._modeling.discovery import warn_if_unsteady
from ppl._modeling.indexing import check_indices
from ppl._modeling.interpreter import ModelTrace, Site
from ppl._modeling.layout import Interpret, Layout, WithLayout
from ppl._modeling.merging import Likelihood, Outcome, declared, is_large, rewrite_rows
from ppl._modeling.nesting import find_nesting
from ppl._modeling.summing import Sum, checked_sum, some_values, tabulate
from ppl._modeling.uncentring import NON_CENTRED, Standardisation, Weights, from_sampler, to_sampler
from ppl._target import LogDensity, Record, Reference, Target, Tuning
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
        standardised, is_valid = dist._standardised(), dist._is_valid()
        loc, parents = standardised.loc, self.layout.nesting.parents.get(site.name, {})
        inherited = weights.nested * sum(
            self.own[name].ravel()[index] for name, index in parents.items() if name in self.own
        )
        standardised = standardised._replace(loc=loc + inherited) if parents else standardised
        is_swept = site.name in self.layout.nesting.intercepts
        if self.is_own or site.name in self.given:
            u = to_sampler(standardised, u + inherited if parents else u, weights, is_swept)
        self.parts[site.name] = u
        if standardised.kind == "elements":  # a scale may underflow, as a spectrum's does, and w is still well defined
            least = jnp.finfo(u.dtype).tiny ** 0.4
            is_valid = standardised.noise._is_valid() & jnp.all(
                (standardised.scale >= 0) & (standardised.scale < jnp.inf)
            )
            standardised = standardised._replace(scale=jnp.maximum(standardised.scale, least))
        with library_code():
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


class _FromPrior(Density):
    """Draws each parameter whose prior can be simulated, and writes it into x."""

    def __init__(self, layout: Layout, x: Array, tuning: Tuning, seed: Array) -> None:
        super().__init__(layout, jnp.asarray(x), tuning)
        self._key = jax.random.key(seed)

    def param(self, site: Site) -> Any:
        self._key, key = jax.random.split(self._key)
        with contextlib.suppress(ModelError):
            if site.name in self.layout.coordinates:
                self.given = {site.name: site.distribution._draws(key, site.batch_shape)}
        return super().param(site)


def total(terms: list[Array]) -> Array:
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
        super().__init__(log_density, _dimension(self._first))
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
        if not is_traced(x) and not np.isfinite(x).all():
            raise ModelError(
                f"unconstrain: {self._coordinates.name(~np.isfinite(x))} is on the boundary of its support or "
                "outside it; give a value strictly inside"
            )
        return x


def _dimension(layout: Layout) -> int:
    if not layout.coordinates.dim:
        raise ModelError(
            "the model has no free parameters that are continuous; add one with ppl.param, or evaluate it with logp({})"
        )
    return layout.coordinates.dim


class Form(NamedTuple):
    """Which density of a model is meant."""

    centring: str | None = "auto"  # or "declared", for `centered=False` alone; or None, for its own coordinates
    sites: Collection[str] | None = None  # with "auto", the only ones that may be un-centred
    jacobian: bool = True
    fixed_priors: bool = True  # whether a parameter that `condition` fixed keeps its prior term
    rewrite: bool = True  # whether large likelihoods may be rewritten
    hardware: Hardware = Hardware()


def model_target(interpret: Interpret, layout: Layout, form: Form, plain: bool = False) -> Target:
    """With `plain`, it is the sum of each site's `logpdf`, and takes no quicker way to that."""
    dim, eager, is_double = _dimension(layout), not layout.is_traceable, jax.config.jax_enable_x64
    allowed = () if form.centring != "auto" else layout.tunable if form.sites is None else form.sites
    layout = replace(layout, tunable={name: kind for name, kind in layout.tunable.items() if name in allowed})
    layout = replace(layout, nesting=find_nesting(layout))
    tuner = Centring(layout.coordinates, layout.tunable, layout.nesting) if layout.tunable else None
    scored = list(layout.of_kind("param", "observe", "factor", *["fixed"] * form.fixed_priors))
    # What is called the Jacobian of an angle is the density of its spare radius, without which that has no mode.
    stretched = list(layout.coordinates) if form.jacobian else layout.angles

    is_rewritten = not (plain or eager) and (form.rewrite or form.hardware.devices > 1)
    outcomes: dict[str, Outcome] = {}
    largest = max(map(np.size, layout.graph.constants.values()), default=0)

    def both(x: Array, tuning: Tuning) -> tuple[Array, Record, dict[str, Array], PyTree]:
        """The last result is the log density in pieces, as `rewrite_rows` takes it."""

        def pieces(run: ModelTrace) -> tuple[Array, dict[str, Likelihood], Record, dict[str, Array]]:
            large = {}
            for site in run.of_kind("observe", "factor") if is_rewritten else ():
                if is_large(site, largest) and site.name not in layout.coupled:
                    large[site.name], outcomes[site.name] = declared(site)
            if plain:
                terms = [each for name, each in mode.terms(run).items() if name in scored]
                small = total(terms + [mode.log_jacobians[name] for name in stretched])
            else:
                small = mode.total(run, [name for name in scored if name not in large], stretched)
            return small, large, mode.record(run), mode.own

        mode = Density(layout, x, tuning if form.centring else None)
        (small, large, record, own), summed = mode.evaluate(interpret, eager, pieces, scored)
        small = small if summed is None else small + summed
        return sum((each.total for each in large.values()), small), record, own, (small, large)

    def from_own(own: np.ndarray, tuning: Tuning) -> np.ndarray:
        def convert(x: Array) -> Array:
            (mode := Density(layout, x, tuning, is_own=True)).run(interpret, eager)
            return mode.position()

        rows = own.reshape(-1, dim)
        if not form.centring or not (tuner or any(not site.centered for site in layout.sites.values())):
            return own
        every = partial(
            jax.lax.map, convert, batch_size=min(len(rows), max(1, 2**21 // max(1, layout.graph.largest())))
        )
        return np.array([convert(jnp.asarray(x)) for x in rows] if eager else staged(every, rows)(rows), float).reshape(
            own.shape
        )

    @cache
    def prior_program() -> Callable[..., Array]:
        def draw(x: Array, seed: Array) -> Array:
            (mode := _FromPrior(layout, x, target.tuning if form.centring else None, seed)).run(interpret, eager)
            return mode.position()

        return draw if eager else staged(draw, np.zeros(dim), np.uint32(0))

    def from_prior(x: np.ndarray, seed: int) -> np.ndarray:
        with jax.enable_x64(is_double):
            drawn = np.asarray(prior_program()(x, np.uint32(seed)))
        return np.where(np.isfinite(drawn), drawn, x)

    def placer(init: Mapping[str, Any]) -> Callable[[np.ndarray], np.ndarray]:
        def place(x: Array) -> Array:
            (mode := Density(layout, x, target.tuning if form.centring else None, given)).run(interpret, eager)
            return mode.position()

        given = layout.check_names(init, "init")
        program: Callable[..., Array] = place if eager else staged(place, np.zeros(dim))
        return lambda x: np.asarray(program(jnp.asarray(x) if eager else x))

    target = Target(
        log_density=lambda x, data, tuning: both(x, tuning)[0],
        record=lambda x, data, tuning: both(x, tuning)[1],
        coordinates=layout.coordinates,
        placer=placer,
        explain=lambda x, tuning: _explain(interpret, layout, jnp.asarray(x), tuning if form.centring else None),
        warn_if_unsteady=lambda: warn_if_unsteady(interpret, layout),
        tuner=tuner,
        from_own=from_own,
        from_prior=from_prior,
    )
    if not eager:
        graph, data = lift(both, *(arguments := (np.zeros(dim), target.tuning)))
        target = target.traced(graph, data, partial(as_written, layout, scored, stretched))
        pieces = graph.only(graph.outputs[3], effects=True)
        try:
            rewritten = outcomes and rewrite_rows(pieces, data, arguments, outcomes, form.hardware, form.rewrite)
        except (ArithmeticError, AssertionError, LookupError, NotImplementedError, TypeError, ValueError) as error:
            warn(f"the rows of {some(outcomes)} could not be rewritten ({error!r}), so they run as written")
            return target
        return target.with_rows(rewritten) if rewritten else target
    # The body cannot be traced, but its derivative at one point can, and that makes the same lookups.
    anywhere = jnp.full(dim, 0.1)
    check_indices(trace(jax.linearize(lambda x: both(x, ())[0], anywhere)[1], anywhere, inline=WRAPPERS))
    return target.eager()


def as_written(
    layout: Layout, scored: list[str], stretched: list[str], own: Mapping[str, np.ndarray], step: host.Apply
) -> Reference:
    """The model at its own unconstrained coordinates, from the graph that discovered it."""
    slots = layout.graph.outputs
    stored = {
        name: slots[name].value for name in layout.of_kind("param", "deterministic") if name not in layout.derived
    }
    terms = {name: slots[name].terms for name in scored}
    graph = layout.graph.only((terms, [slots[name].log_jacobian for name in stretched], stored))
    frees = {name: each.free for name, each in slots.items() if each.free is not None}

    def at(discrete: Mapping[str, Any]) -> list[Any]:
        given = {frees[name]: value.astype(float) for name, value in {**own, **discrete}.items()}
        return [given.get(slot, np.zeros(graph.types[slot].shape)) for slot in graph.inputs]

    discrete = some_values(layout.plan, layout.sites) if layout.summed else {}
    found, jacobians, values = host.evaluate(graph, at(discrete), step=step)
    plain = [np.nan if t is None else layout.sites[n].weighted(t) for n, t in found.items() if n not in layout.coupled]
    if layout.summed:
        coupled = graph.only({name: slot for name, slot in terms.items() if name in layout.coupled})
        plain.append(checked_sum(layout.plan, layout.sites, lambda discrete: ((), coupled(at(discrete))), found, step))
    return Reference(plain + jacobians, values)


def _explain(interpret: Interpret, layout: Layout, x: Array, tuning: Any) -> str:
    """The first site whose log density, or else whose slope, is not finite; and the parameters there."""

    def terms_at(x: Array) -> tuple[dict[str, Array], ModelTrace]:
        run = (mode := Density(layout, x, tuning)).run(interpret, eager=True)
        return mode.terms(run), run

    terms, run = terms_at(x)
    slopes = {}
    # Forward mode finds the term, but not every function supports it; the rest of the message stands alone.
    with contextlib.suppress(TypeError):
        slopes = jax.jvp(lambda x: terms_at(x)[0], (x,), (jnp.ones_like(x),))[1]
    with np.printoptions(threshold=8, precision=6):
        values = some(
            (
                f"{site.name} = {np.asarray(site.value)}"
                for site in run.of_kind("param")
                if site.name in layout.coordinates
            ),
            limit=12,
        )
        for what, found in (("log density", terms), ("slope of the log density", slopes)):
            for site in run.sites.values():
                if (bad := ~np.isfinite(found.get(site.name, 0.0))).any():
                    index = first(bad)
                    return f"the {what} of {site.where}{at(index)} is {found[site.name][index]}, with {values}"
    hint = f"; at some values of {some(layout.summed)} a term may have no finite slope, or none may be possible"
    summed = hint if layout.summed else ""
    return f"the parameters are {values}{summed}"
