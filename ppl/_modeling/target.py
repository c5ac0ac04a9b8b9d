"""A model as the `Target` that inference works on: traced, centred, with its rows rewritten, and with its check."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import PyTree
from ppl._compiler import host
from ppl._compiler.blocks import Hardware
from ppl._compiler.cache import staged
from ppl._compiler.graph import WRAPPERS, trace
from ppl._compiler.tracing import lift
from ppl._errors import ModelError, at, first, some, warn
from ppl._modeling.centring import Centring
from ppl._modeling.density import Density, dimension, total
from ppl._modeling.discovery import require_steady
from ppl._modeling.indexing import check_indices
from ppl._modeling.interpreter import ModelTrace, Site
from ppl._modeling.layout import Interpret, Layout
from ppl._modeling.merging import Likelihood, Outcome, declared, is_large, rewrite_rows
from ppl._modeling.nesting import find_nesting
from ppl._modeling.starting import start_box
from ppl._modeling.summing import checked_sum, some_values
from ppl._target import Record, Reference, Target, Tuning


class Form(NamedTuple):
    """Which density of a model is meant."""

    centring: str | None = "auto"  # or "declared", for `centered=False` alone; or None, for its own coordinates
    sites: Collection[str] | None = None  # with "auto", the only ones that may be un-centred
    jacobian: bool = True
    fixed_priors: bool = True  # whether a parameter that `condition` fixed keeps its prior term
    rewrite: bool = True  # whether large likelihoods may be rewritten
    hardware: Hardware = Hardware()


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


def model_target(interpret: Interpret, layout: Layout, form: Form, plain: bool = False) -> Target:
    """With `plain`, it is the sum of each site's `logpdf`, and takes no quicker way to that."""
    dim, eager, is_double = dimension(layout), not layout.is_traceable, jax.config.jax_enable_x64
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

    uncentred = [name for name in layout.coordinates if name in layout.tunable or not layout.sites[name].centered]
    target = Target(
        log_density=lambda x, data, tuning: both(x, tuning)[0],
        record=lambda x, data, tuning: both(x, tuning)[1],
        coordinates=layout.coordinates,
        placer=placer,
        explain=lambda x, tuning: _explain(interpret, layout, jnp.asarray(x), tuning if form.centring else None),
        require_steady=lambda: require_steady(interpret, layout),
        tuner=tuner,
        from_own=from_own,
        from_prior=from_prior,
        start_box=start_box(layout, uncentred if form.centring else []),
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
                if (bad := ~np.isfinite(np.asarray(found.get(site.name, 0.0)))).any():
                    index = first(bad)
                    return f"the {what} of {site.where}{at(index)} is {found[site.name][index]}, with {values}"
    hint = f"; at some values of {some(layout.summed)} a term may have no finite slope, or none may be possible"
    summed = hint if layout.summed else ""
    return f"the parameters are {values}{summed}"
