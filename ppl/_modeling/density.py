"""A model as a density on a flat unconstrained vector: the modes that compute it, and its `Target`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import is_traced
from ppl._compiler.cache import staged
from ppl._compiler.graph import trace
from ppl._errors import ModelError, at, first, some
from ppl._modeling import checks
from ppl._modeling.centring import Centring, Notes, Weights, from_sampler, to_sampler
from ppl._modeling.indexing import check_indices
from ppl._modeling.interpreter import Run, Site
from ppl._modeling.layout import Interpret, Layout, WithLayout
from ppl._target import LogDensity, Record, Target
from ppl.distributions._supports import Value


class Density(WithLayout):
    """Parameters come from x, except those in `given`, which are written into it.

    With `tuning=None` x holds the model's own coordinates; otherwise the sampler's, which may be uncentred.
    """

    def __init__(self, layout: Layout, x: Array, tuning: Any = None, given: Mapping[str, Any] | None = None) -> None:
        super().__init__(layout)
        self.x, self.tuning, self.given = x, tuning, given or {}
        self.parts: dict[str, Array] = {}
        self.points: dict[str, Value] = {}
        self.notes: dict[str, Notes] = {}
        self.log_priors: list[Array] = []  # with their Jacobians
        self.log_stretches: list[Array] = []

    def _weights(self, site: Site) -> Weights | None:
        if self.tuning is None:
            return None
        return self.tuning[site.name] if site.name in self.layout.tunable else None if site.centered else Weights()

    def param(self, site: Site) -> Any:
        self.layout.check_same(site)
        law, support, weights = site.distribution, site.distribution.support, self._weights(site)
        if site.name in self.given:
            value = jnp.asarray(checks.shaped(self.given[site.name], site.shape, site.where))
            u = jnp.where(support.contains(value).all(), support.unconstrain(value), jnp.nan)
            u = u if weights is None else to_sampler(law._standardised(), u, weights)
        else:
            u = self.layout.coordinates.take(self.x, site.name)
        self.parts[site.name] = u
        if weights is None:
            self.points[site.name], log_jacobian = support.constrain(u)
            self.log_priors += [site.log_total(self.points[site.name]), log_jacobian]
            return self.points[site.name].x
        uncentred = from_sampler(law._standardised(), u, weights)
        self.log_priors.append(jnp.where(jnp.all(law._is_valid()), uncentred.log_density, -jnp.inf))
        self.log_stretches.append(uncentred.log_stretch)
        if site.name in self.layout.tunable:
            self.notes[site.name] = uncentred.notes
        return support.constrain(uncentred.coordinates)[0].x

    def terms(self, run: Run) -> dict[str, Array]:
        """The log density of each site, event by event."""
        sites = run.of_kind("param", "observe", "fixed", "factor")
        return {site.name: site.log_density(self.points.get(site.name)) for site in sites}

    def total(self, run: Run) -> Array:
        self.layout.check_same_run(run)
        return total(self.log_priors + [site.log_total() for site in run.of_kind("observe", "fixed", "factor")])

    def record(self, run: Run) -> Record:
        values = {site.name: jnp.asarray(site.value) for site in run.of_kind("param", "deterministic")}
        return Record(values, total(self.log_stretches), self.notes)

    def position(self) -> Array:
        return jnp.concatenate([self.parts[name].ravel() for name in self.layout.coordinates])


def total(terms: list[Array]) -> Array:
    sums = [jnp.sum(term) for term in terms] or [jnp.zeros(())]
    return sum(sums[1:], start=sums[0])


class ModelDensity(LogDensity):
    """`Model.log_density()`: the model as written, in its own unconstrained coordinates."""

    def __init__(self, interpret: Interpret, layout: Layout) -> None:
        def log_density(x: Array) -> Array:
            mode = Density(layout, x)
            return mode.total(interpret(mode, eager=True))

        super().__init__(log_density, _dimension(layout))
        self._interpret, self._layout, self._coordinates = interpret, layout, layout.coordinates

    def constrain(self, x: Any) -> dict[str, Array]:
        run = self._interpret(Density(self._layout, self._vector(x)), eager=True)
        return {site.name: site.value for site in run.of_kind("param")}

    def unconstrain(self, values: Mapping[str, Any]) -> Array:
        given = self._layout.check_names(values, "unconstrain", complete=True)
        self._interpret(mode := Density(self._layout, jnp.zeros(self.dim), given=given), eager=True)
        x = mode.position()
        if not is_traced(x) and not np.isfinite(x).all():
            raise ModelError(
                f"unconstrain: {self._coordinates.name(~np.isfinite(x))} is on the boundary of its support or "
                "outside it; give a value strictly inside"
            )
        return x


def _dimension(layout: Layout) -> int:
    layout.require_outcomes()
    if not layout.coordinates.dim:
        raise ModelError("the model has no free parameters; add one with ppl.param, or evaluate it with logp({})")
    return layout.coordinates.dim


def model_target(interpret: Interpret, layout: Layout) -> Target:
    dim, eager = _dimension(layout), not layout.is_traceable
    tuner = Centring(layout.coordinates, layout.tunable) if layout.tunable else None

    def both(x: Array, tuning: Any) -> tuple[Array, Record]:
        run = interpret(mode := Density(layout, x, tuning), eager=eager)
        return mode.total(run), mode.record(run)

    def placer(init: Mapping[str, Any]) -> Callable[[np.ndarray], np.ndarray]:
        def place(x: Array) -> Array:
            interpret(mode := Density(layout, x, target.tuning, given), eager=eager)
            return mode.position()

        given = layout.check_names(init, "init")
        program: Callable[..., Array] = place if eager else staged(place, np.zeros(dim))
        return lambda x: np.asarray(program(jnp.asarray(x) if eager else x))

    target = Target(
        log_density=lambda x, data, tuning: both(x, tuning)[0],
        record=lambda x, data, tuning: both(x, tuning)[1],
        coordinates=layout.coordinates,
        placer=placer,
        explain=lambda x, tuning: _explain(interpret, layout, jnp.asarray(x), tuning),
        tuner=tuner,
    )
    if not eager:
        return target.traced(both)
    # The body cannot be traced, but its derivative at one point can, and that makes the same lookups.
    anywhere = jnp.full(dim, 0.1)
    check_indices(trace(jax.linearize(lambda x: both(x, ())[0], anywhere)[1], anywhere))
    return target.eager()


def _explain(interpret: Interpret, layout: Layout, x: Array, tuning: Any) -> str:
    """The first site whose log density, or else whose slope, is not finite; and the parameters there."""

    def terms_at(x: Array) -> tuple[dict[str, Array], Run]:
        run = interpret(mode := Density(layout, x, tuning), eager=True)
        return mode.terms(run), run

    terms, run = terms_at(x)
    slopes = {}
    # Forward mode finds the term, but not every function supports it; the rest of the message stands alone.
    with contextlib.suppress(TypeError):
        slopes = jax.jvp(lambda x: terms_at(x)[0], (x,), (jnp.ones_like(x),))[1]
    with np.printoptions(threshold=8, precision=6):
        values = some((f"{site.name} = {np.asarray(site.value)}" for site in run.of_kind("param")), limit=12)
        for what, found in (("log density", terms), ("slope of the log density", slopes)):
            for site in run.sites.values():
                if (bad := ~np.isfinite(found.get(site.name, 0.0))).any():
                    index = first(bad)
                    return f"the {what} of {site.where}{at(index)} is {found[site.name][index]}, with {values}"
    return f"the parameters are {values}"
