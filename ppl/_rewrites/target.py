"""Turn a model into the `Target` that inference works on: traced, reparameterised, and with large sites rewritten.

A model's own coordinates are its parameters, unconstrained. The sampler's coordinates, or a position, are those after
any reparameterisation. The centring holds what warm-up tunes in the reparameterisations.

The *body* is the model's function. A *site* is one of its statements, and a site's *terms* are the log densities of its
events. A *handler* gives each parameter its value as the body runs. The *record* is what is kept of each draw.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.cache import staged
from ppl._graph.graph import WRAPPERS, trace
from ppl._graph.tracing import lift
from ppl._language.density import total
from ppl._language.discovery import require_steady
from ppl._language.indexing import check_indices
from ppl._language.interpreter import ModelTrace, Site
from ppl._language.layout import Interpret, Layout
from ppl._language.starting import greatest_widths, start_box
from ppl._rewrites.assembly import Declared, Pieces, SiteArrays, declared, is_large, rewrite_rows
from ppl._rewrites.composition import marginalisation, reparameterisations
from ppl._rewrites.joint import dimension, marginalised
from ppl._rewrites.likelihood.surrogate import SurrogateRequest
from ppl._rewrites.polar import Polar
from ppl._rewrites.reparameterising import Reparameterisations, Reparameterised
from ppl._speedups.blocks import Hardware
from ppl._target import Centring, Record, Reference, Target
from ppl._utils.arrays import PyTree, Tensor
from ppl._utils.errors import ModelError, at, first, some, warn


class Form(NamedTuple):
    """Which density of a model is meant."""

    centring: str | None = "auto"  # or "declared", for `centered=False` alone; or None, for its own coordinates
    sites: Collection[str] | None = None  # with "auto", the only ones that may be un-centred
    jacobian: bool = True
    fixed_priors: bool = True  # whether a parameter that `condition` fixed keeps its prior term
    rewrite: bool = True  # whether large likelihoods may be rewritten
    hardware: Hardware = Hardware()
    surrogate: SurrogateRequest | None = None  # only for a sampler that corrects one
    angles: Mapping[str, np.ndarray] | None = None  # by name, the centre of each angle to put in polar coordinates


def model_target(interpret: Interpret, layout: Layout, form: Form, plain: bool = False) -> Target:
    """The target of a model. With `plain` it is the sum of each site's `logpdf`, and takes no quicker way to that.

    A body that cannot be traced gives an eager target, once its indices are checked. Otherwise the body is traced and
    its large sites are rewritten. If the rewriting fails, it warns and leaves them as written.
    """
    joint = _JointDensity(interpret, layout, form, plain)
    maps = joint.maps
    zeros = np.zeros(dimension(layout))
    target = Target(
        log_density=lambda x, data, centring: joint.outputs(x, centring)[0],
        record=lambda x, data, centring: joint.outputs(x, centring)[1],
        coordinates=layout.coordinates,
        placer=joint.placer,
        explain=joint.explain,
        require_steady=lambda: require_steady(interpret, layout),
        reparameteriser=maps if maps.initial else None,
        from_unconstrained=joint.from_unconstrained,
        from_prior=joint.from_prior,
        from_values=joint.from_values,
        greatest_widths=greatest_widths(layout),
        start_box=start_box(layout, [name for name, each in maps.by_site.items() if each.is_standardised]),
    )
    if not layout.is_traceable:
        # The body cannot be traced, but its derivative at one point can, and that makes the same lookups.
        anywhere = jnp.asarray(zeros + 0.1)
        derivative = jax.linearize(lambda x: joint.outputs(x, ())[0], anywhere)[1]
        check_indices(trace(derivative, anywhere, inline=WRAPPERS))
        return target.eager()
    arguments = zeros, target.centring
    graph, data = lift(joint.outputs, *arguments)
    target = target.traced(graph, data, joint.as_written, plain)
    if not joint.large:
        return target
    pieces = graph.only(graph.outputs[-1], effects=True)
    try:
        rewritten = rewrite_rows(pieces, data, arguments, joint.large, form.hardware, form.rewrite, form.surrogate)
    except ModelError:  # a fault of the starting points, which fitting a surrogate looks at, and not of the rewrite
        raise
    except (ArithmeticError, AssertionError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        warn(f"the rows of {some(joint.large)} could not be rewritten ({error!r}), so they run as written")
        return target
    return target.with_rows(rewritten) if rewritten else target


class _JointDensity:
    """One form of a model's joint density, and the ways to and from its coordinates."""

    def __init__(self, interpret: Interpret, layout: Layout, form: Form, plain: bool) -> None:
        if form.centring != "auto":
            layout = replace(layout, tunable=[])
        elif form.sites is not None:
            layout = replace(layout, tunable=[name for name in layout.tunable if name in form.sites])
        self._interpret = interpret
        self._layout = layout
        self._is_plain = plain
        self._is_eager = not layout.is_traceable
        self._is_double = jax.config.jax_enable_x64
        self._is_rewritten = not (plain or self._is_eager) and (form.rewrite or form.hardware.devices > 1)
        polar = {name: Polar(name, centre) for name, centre in (form.angles or {}).items()}
        self.maps = Reparameterisations(layout, reparameterisations(layout) | polar if form.centring else {})
        self._scored = list(layout.of_kind("param", "observe", "factor", *(["fixed"] if form.fixed_priors else [])))
        # An angle is held as a point in the plane, and its "Jacobian" is the density of that point's radius. It is
        # always kept, since without it the radius would have no mode.
        self._with_jacobian = list(layout.coordinates) if form.jacobian else layout.angles
        self.large: dict[str, Declared] = {}  # filled in as it is traced

    def outputs(self, x: Array, centring: Centring) -> tuple[Array, Record, dict[str, Array], Pieces]:
        """The log density, the record, the model's own coordinates, and the pieces that `rewrite_rows` takes."""
        handler = Reparameterised(self.maps, centring, x)

        def pieces(run: ModelTrace) -> tuple[Array, dict[str, SiteArrays], Record, dict[str, Array]]:
            large = self._large_sites(run) if self._is_rewritten else {}
            if self._is_plain:
                terms = [each for name, each in handler.terms(run).items() if name in self._scored]
                small = total(terms + [handler.log_jacobians[name] for name in self._with_jacobian])
            else:
                small = handler.total(run, [name for name in self._scored if name not in large], self._with_jacobian)
            return small, large, handler.record(run), handler.unconstrained

        computed, log_marginal = marginalised(handler, self._interpret, self._is_eager, pieces, self._scored)
        small, large, record, unconstrained = computed
        if log_marginal is not None:
            small += log_marginal
        log_density = sum((each.total for each in large.values()), small)
        return log_density, record, unconstrained, Pieces(small, large, unconstrained)

    def _large_sites(self, run: ModelTrace) -> dict[str, SiteArrays]:
        """The arrays of each site whose rows may be rewritten. What else is known of it is noted in `large`."""
        largest = max(map(np.size, self._layout.graph.constants.values()), default=0)
        traced = {}
        for site in run.of_kind("observe", "factor"):
            if is_large(site, largest) and site.name not in self._layout.coupled:
                traced[site.name], self.large[site.name] = declared(site)
        return traced

    def _position(self, handler: Reparameterised) -> Array:
        """Run the body under a handler, and return the sampler's coordinates that it used."""
        handler.run(self._interpret, self._is_eager)
        return handler.position()

    def from_unconstrained(self, points: np.ndarray, centring: Centring) -> np.ndarray:
        """The sampler's positions at points in the model's own coordinates."""

        def convert(x: Array) -> Array:
            return self._position(Reparameterised(self.maps, centring, x, is_unconstrained=True))

        if not self.maps.by_site:
            return points
        rows = points.reshape(-1, points.shape[-1])
        if self._is_eager:
            return np.array([convert(jnp.asarray(x)) for x in rows], float).reshape(points.shape)
        converted = staged(partial(jax.lax.map, convert), rows)(rows)
        return np.array(converted, float).reshape(points.shape)

    @cached_property
    def _prior_program(self) -> Callable[..., Array]:
        def draw(x: Array, seed: Array) -> Array:
            return self._position(_FromPrior(self.maps, self.maps.initial, jnp.asarray(x), seed, {}))

        return draw if self._is_eager else staged(draw, np.zeros(self._layout.coordinates.dim), np.uint32(0))

    def from_prior(self, x: np.ndarray, seed: int) -> np.ndarray:
        """A position drawn from the prior. A coordinate with no draw, or no finite one, keeps its value in x."""
        with jax.enable_x64(self._is_double):
            drawn = np.asarray(self._prior_program(x, np.uint32(seed)))
        return np.where(np.isfinite(drawn), drawn, x)

    def from_values(self, values: Mapping[str, np.ndarray], centring: Centring, seed: int) -> np.ndarray:
        """The position of each row of values. What is absent or NaN is drawn from its prior, or else is 0."""
        count = len(next(iter(values.values())))
        seeds = np.random.SeedSequence(seed).generate_state(count)

        def convert(centring: Centring, row: tuple[Mapping[str, Array], Array]) -> Array:
            known, seed = row
            origin = jnp.zeros(self._layout.coordinates.dim)
            return self._position(_FromPrior(self.maps, centring, origin, seed, known))

        def convert_all(centring: Centring, rows: PyTree) -> Array:
            return jax.lax.map(partial(convert, centring), rows)

        rows = dict(values), seeds
        if self._is_eager:
            positions = [convert(centring, jax.tree.map(itemgetter(row), rows)) for row in range(count)]
        else:
            positions = staged(convert_all, centring, rows)(centring, rows)
        return np.nan_to_num(np.array(positions, float), posinf=0, neginf=0)

    def placer(self, init: Mapping[str, Any]) -> Callable[[np.ndarray], np.ndarray]:
        """A function that writes these starting values into a position."""
        given = self._layout.check_names(init, "init")

        def place(x: Array) -> Array:
            return self._position(Reparameterised(self.maps, self.maps.initial, jnp.asarray(x), given))

        program: Callable[..., Array] = place
        if not self._is_eager:
            program = staged(place, np.zeros(self._layout.coordinates.dim))
        return lambda x: np.asarray(program(x))

    def as_written(self, unconstrained: Mapping[str, np.ndarray], apply: host.Apply) -> Reference:
        """The terms of the log density and the stored values, for checking a compiled program against.

        They are computed in NumPy, by `apply`, at the model's own coordinates. It uses the layout's graph of the model
        as written, so no reparameterisation or likelihood rewrite takes part. Discrete parameters are summed out.
        """
        layout = self._layout
        marginal = marginalisation(layout)
        variables = layout.graph.outputs
        stored = [name for name in layout.of_kind("param", "deterministic") if name not in layout.derived]
        terms = {name: variables[name].terms for name in self._scored}
        jacobians = [variables[name].log_jacobian for name in self._with_jacobian]
        graph = layout.graph.only((terms, jacobians, {name: variables[name].value for name in stored}))

        def inputs(removed: Mapping[str, Tensor]) -> list[Tensor]:
            given = {variables[name].input: value.astype(float) for name, value in {**unconstrained, **removed}.items()}
            return [given.get(variable, np.zeros(graph.types[variable].shape)) for variable in graph.inputs]

        discrete = marginal.some_values() if marginal else {}
        found, log_jacobians, values = host.evaluate(graph, inputs(discrete), apply=apply)
        summands = list(log_jacobians)  # of the log density
        for name in (name for name in found if name not in layout.coupled):
            summands.append(np.nan if found[name] is None else layout.sites[name].weighted(found[name]))
        if marginal:
            coupled = graph.only({name: variable for name, variable in terms.items() if name in marginal.readers})
            summands.append(marginal.reference(lambda removed: ((), coupled(inputs(removed))), found, apply))
        return Reference(summands, values)

    def explain(self, x: np.ndarray, centring: Centring) -> str:
        """A message that says why the density is not finite at x, with the parameters' values there.

        It names the first site whose log density is not finite, or else the first whose slope is not. If there is
        neither, it gives the values alone, and a hint if the model has discrete parameters.
        """

        def terms_at(x: Array) -> tuple[dict[str, Array], ModelTrace]:
            handler = Reparameterised(self.maps, centring, x)
            run = handler.run(self._interpret, eager=True)
            return handler.terms(run), run

        point = jnp.asarray(x)
        terms, run = terms_at(point)
        gradients = {}
        # Forward mode finds the term, but not every function supports it; the rest of the message stands alone.
        with contextlib.suppress(TypeError):
            gradients = jax.jvp(lambda x: terms_at(x)[0], (point,), (jnp.ones_like(point),))[1]
        with np.printoptions(threshold=8, precision=6):
            settings = [f"{name} = {np.asarray(run.sites[name].value)}" for name in self._layout.coordinates]
        values = some(settings, limit=12)
        for what, found in (("log density", terms), ("slope of the log density", gradients)):
            for site in run.sites.values():
                is_bad = ~np.isfinite(np.asarray(found.get(site.name, 0.0)))
                if is_bad.any():
                    index = first(is_bad)
                    return f"the {what} of {site.where}{at(index)} is {found[site.name][index]}, with {values}"
        summed = self._layout.summed
        hint = f"; at some values of {some(summed)} a term may have no finite slope, or none may be possible"
        return f"the parameters are {values}{hint if summed else ''}"


class _FromPrior(Reparameterised):
    """Writes into x each parameter's known values, and for the rest a draw of its prior, if that can be simulated."""

    def __init__(
        self, maps: Reparameterisations, centring: Centring, x: Array, seed: Array, known: Mapping[str, Array]
    ) -> None:
        super().__init__(maps, centring, x)
        self._key = jax.random.key(seed)
        self._known = known

    def param(self, site: Site) -> Tensor:
        self._key, key = jax.random.split(self._key)
        if site.name not in self.layout.coordinates:
            return super().param(site)
        value = self._known.get(site.name)
        with contextlib.suppress(ModelError):
            drawn = site.distribution._draws(key, site.batch_shape)
            event_axes = tuple(range(len(site.batch_shape), drawn.ndim))
            value = drawn if value is None else jnp.where(jnp.isnan(value).any(event_axes, keepdims=True), drawn, value)
        if value is not None:
            self.given = {site.name: jnp.nan_to_num(value)}
        return super().param(site)
