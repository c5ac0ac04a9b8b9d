"""Recognise a linear mixed model, from the linear form of its mean with every normal prior non-centred."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.dependence import Dependence
from ppl._graph.graph import PLAIN_CALLS, Graph
from ppl._graph.linear import MOVE_RULES, PRODUCT_RULES, Form, Linear, Lookup, Term, value_of
from ppl._graph.tracing import trace_afresh
from ppl._language.density import Density, total
from ppl._language.interpreter import Site
from ppl._language.layout import Interpret, Layout
from ppl._mixed_model import Factor, Hyper, Loading, MixedModel, NotMixed
from ppl._rewrites.assembly import Declared, declared
from ppl._utils.arrays import digest, is_traced
from ppl.distributions import Cauchy, Flat, Normal, StudentT
from ppl.distributions._base import Scaled, ScaledVectors, Squares
from ppl.distributions._family import constrained, log_density_at
from ppl.distributions._supports import Value, real
from ppl.distributions._vector_supports import diagonal, real_vector, zero_sum

_MAX_HYPERPARAMETERS = 64


class _Outputs(NamedTuple):
    """What the non-centred model gives; in its graph, the variables."""

    loc: Any
    scale: Any
    hyper_values: dict[str, Any]
    hyper_terms: Any  # every term but those of the outcome and of the latent sites
    prior_scales: list[Any]  # of the latent sites
    log_prior: Any  # every term but the outcome's, in the model's own coordinates
    unconstrained: Any


class _NonCentred(Density):
    """The input of a latent site is its noise. A site is latent if its prior allows that, unless it is `demoted`."""

    def __init__(self, layout: Layout, inputs: dict[str, Array], demoted: Collection[str]) -> None:
        super().__init__(layout, jnp.zeros(0))
        self._inputs, self._demoted = inputs, demoted
        self.degrees: dict[str, Any] = {}
        self.prior_scales: list[Array] = []
        self.latent_terms: list[Array] = []

    def param(self, site: Site) -> Any:
        name, dist, noise = site.name, site.distribution, self._inputs[site.name]
        if name in self._demoted or (degrees := _degrees_of_freedom(dist)) is None:
            return self.scored(site, noise)
        self.degrees[name], self.unconstrained[name] = degrees, noise
        if (prior := dist._standardised()) is not None:
            is_matrix = isinstance(prior, ScaledVectors)
            deviation = jnp.sum(prior.scale * noise[..., None, :], -1) if is_matrix else prior.scale * noise
            widths = jnp.asarray(diagonal(prior.scale) if is_matrix else prior.scale)
            self.unconstrained[name] = prior.loc + deviation
            self.prior_scales.append(jnp.asarray(prior.scale))
            self.latent_terms.append(log_density_at(prior.noise, Value(noise))[1])
            self.latent_terms.append(-jnp.broadcast_to(jnp.log(widths), noise.shape))
            self.log_priors[name] = jnp.where(jnp.all(widths > 0), 0.0, -jnp.inf)
        return constrained(dist.support, self.unconstrained[name])[0].x


class _HeavyTailedNoise(Density):
    """Its `position` has the noise of each Student-t site, and 0 for the other latent ones.

    Given θ, only a heavy tail can give the effects several modes, so only there does their start matter.
    """

    def __init__(self, layout: Layout, x: Array, degrees: Mapping[str, Any]) -> None:
        super().__init__(layout, x)
        self._degrees = degrees

    def param(self, site: Site) -> Any:
        value = super().param(site)
        if (degrees := self._degrees.get(site.name)) is not None:
            prior = site.distribution._standardised()
            is_heavy = np.any((degrees > 0) & (degrees < np.inf))
            zeros = jnp.zeros_like(self.unconstrained[site.name])
            self.unconstrained[site.name] = (value - prior.loc) / prior.scale if is_heavy else zeros
        return value


def _degrees_of_freedom(dist: Any) -> Any:
    """The degrees of freedom of a prior that is normal, flat or Student-t in its noise; otherwise None."""
    if type(dist) is Flat:
        return 0.0
    prior = dist._standardised()
    is_linear = any(dist.support is support for support in (real, real_vector, zero_sum))
    if not (is_linear and isinstance(prior, Scaled | ScaledVectors)):
        return None
    if type(prior.noise) is StudentT and not is_traced(prior.noise.df) and np.all(prior.noise.df >= 1):
        return prior.noise.df
    return {Normal: np.inf, Cauchy: 1.0}.get(type(prior.noise))


class _Analysis:
    """The graph of the model with some sites latent, and the linear form of its outcome's mean."""

    def __init__(self, interpret: Interpret, layout: Layout, outcome: Site, demoted: Collection[str]) -> None:
        self._interpret = interpret
        self.layout = layout
        self.outcome = outcome
        self.declared: Declared

        def outputs(inputs: list[Array]) -> _Outputs:
            handler = _NonCentred(layout, dict(zip(layout.coordinates, inputs, strict=True)), demoted)
            run, self.degrees = handler.run(interpret, eager=False), handler.degrees
            traced, self.declared = declared(run.sites[outcome.name])
            if not (self.declared.reductions and isinstance(self.declared.reductions[0], Squares)):
                raise NotMixed(f"{outcome.where} is not Normal or LogNormal, with all its rows given")
            others = [name for name in layout.of_kind("observe", "fixed", "factor") if name != outcome.name]
            hyper_terms = handler.total(run, others)
            values = {name: point.x for name, point in handler.points.items()}
            log_prior = hyper_terms + total(handler.latent_terms)
            loc, scale = traced.arguments[0]
            return _Outputs(loc, scale, values, hyper_terms, handler.prior_scales, log_prior, handler.position())

        shapes = layout.coordinates.shapes
        self.graph: Graph = trace_afresh(outputs, [np.zeros(shape) for shape in shapes.values()], inline=PLAIN_CALLS)
        self.inputs = dict(zip(shapes, self.graph.inputs, strict=True))
        self.latent = {variable: name for name, variable in self.inputs.items() if name in self.degrees}
        self.dependence = Dependence(self.graph, self.graph.inputs)
        self.sources = [*self.latent, *self.graph.outputs.hyper_values.values()]
        self.mean = Linear(self.dependence, self.sources).checked(self.graph.outputs.loc)

    def heavy_tailed_noise(self, positions: np.ndarray) -> np.ndarray:
        def noise(x: Array) -> Array:
            handler = _HeavyTailedNoise(self.layout, x, self.degrees)
            handler.run(self._interpret, eager=False)
            return handler.position()

        graph = trace_afresh(noise, positions[0])
        return np.array([host.evaluate(graph.only(graph.outputs), x) for x in positions])

    def not_linear(self) -> set[str]:
        """The latent sites that the model reads other than linearly in its mean."""
        outputs = self.graph.outputs
        read, found = [outputs.scale, outputs.hyper_terms, outputs.prior_scales], set[int]()
        for term in self.mean:
            noises = [each.variable for each in term.lookups if each.variable in self.latent and not each.function]
            read += [each.variable for each in term.lookups if each.variable not in self.latent or each.function]
            found.update(sorted(noises, key=lambda variable: self.graph.types[variable].size)[:-1])
        return {self.latent[each] for each in found | self.dependence.sources_of(read) if each in self.latent}

    def reads(self, variable: int) -> np.ndarray:
        """Whether each element of a variable depends on each hyperparameter, with the hyperparameters first."""
        flags = [
            self.dependence.reading(variable, source, one.reshape(self.graph.types[source].shape)).ravel()
            for source in self.graph.inputs
            if source not in self.latent
            for one in np.eye(self.graph.types[source].size, dtype=bool)
        ]
        return np.array(flags, bool).reshape(len(flags), self.graph.types[variable].size)


def mixed_model(interpret: Interpret, layout: Layout) -> MixedModel:
    """The model as a linear mixed one. `NotMixed` names the site that stands in the way."""
    outcomes = layout.of_kind("observe").values()
    if not outcomes or not layout.is_traceable:
        raise NotMixed("it has no outcome, or its body branches on a parameter")
    for name in layout.summed:
        raise NotMixed(f"{layout.sites[name].where} is discrete")
    outcome, demoted = max(outcomes, key=lambda site: math.prod(site.shape)), set[str]()
    while True:
        analysis = _Analysis(interpret, layout, outcome, demoted)
        demoted |= (more := analysis.not_linear())
        shapes = layout.coordinates.shapes
        sizes = {name: math.prod(shapes[name]) for name in shapes if name in demoted or name not in analysis.degrees}
        if sum(sizes.values()) > _MAX_HYPERPARAMETERS or len(sizes) == len(shapes):
            site = layout.sites[max(sizes, key=sizes.__getitem__)]
            raise NotMixed(
                f"{site.where} has no normal prior, or is read other than linearly in {outcome.where}'s mean"
            )
        if not more:
            return _assembled(analysis)


def _assembled(analysis: _Analysis) -> MixedModel:
    graph, coordinates, where = analysis.graph, analysis.layout.coordinates, analysis.outcome.where
    outputs, squares = graph.outputs, analysis.declared.reductions[0]
    assert isinstance(squares, Squares)
    y, constant = squares.response()
    weights = np.broadcast_to(analysis.declared.weights, y.shape)
    if not (kept := weights > 0).any():
        raise NotMixed(f"{where} has no rows")

    def by_row(array: Any) -> np.ndarray:
        whole = np.broadcast_to(array, y.shape)
        return whole.reshape(-1) if kept.all() else whole[kept]

    scale = Linear(analysis.dependence, analysis.sources, MOVE_RULES | PRODUCT_RULES).checked(outputs.scale)
    if len(scale) != 1 or any(np.ptp(lookup.codes) for lookup in scale[0].lookups):
        raise NotMixed(f"the scale of {where} differs by row in more than a known factor")
    known = by_row(scale[0].coefficient[..., 0])
    if not (known > 0).all():
        raise NotMixed(f"the scale of {where} has a known factor that is not positive")
    pool = _Pool(analysis)
    scale_places = np.array([pool.places(each).flat[0] for each in scale[0].lookups], int)
    factors = list(_factors(analysis, pool, by_row))
    degrees = np.full(coordinates.dim, np.nan)
    for name, each in analysis.degrees.items():
        degrees[coordinates[name]] = np.broadcast_to(each, coordinates.shapes[name]).ravel()
    of_theta = graph.only((outputs.hyper_terms, {variable: variable for variable, _ in pool.starts}))
    of_x = graph.only((outputs.unconstrained, outputs.log_prior))

    def hyper(theta: Array) -> Hyper:
        names = [name for name in coordinates if name not in analysis.degrees]
        parts = jnp.split(theta, np.cumsum([math.prod(coordinates.shapes[name]) for name in names], dtype=int))
        inputs = [part.reshape(coordinates.shapes[name]) for name, part in zip(names, parts, strict=False)]
        log_prior, values = replace(of_theta, inputs=[analysis.inputs[name] for name in names])(inputs)
        pooled = pool.values(values)
        return Hyper(log_prior, math.prod((pooled[place] for place in scale_places), start=jnp.ones(())), pooled)

    weights = by_row(weights)
    log_constant = by_row(constant) - np.log(known) - math.log(2 * math.pi) / 2
    return MixedModel(
        response=by_row(y - value_of((term for term in analysis.mean if not term.lookups), {})),
        precision=weights / known**2,
        totals=np.array([weights.sum(), weights @ log_constant]),
        factors=factors,
        degrees=degrees,
        scale_reads=pool.reads[:, scale_places].any(1),
        hyper=hyper,
        unconstrained=lambda x: of_x([coordinates.take(x, name) for name in coordinates]),
        hyper_cost=of_theta.operations(),
        hyper_names=frozenset(coordinates).difference(analysis.degrees),
        heavy_tailed_noise=analysis.heavy_tailed_noise,
    )


class _Pool:
    """Every function of θ that a term looks up, side by side in one vector. Its first element is 1."""

    def __init__(self, analysis: _Analysis) -> None:
        self._analysis = analysis
        self.starts: dict[tuple[int, str | None], int] = {}
        self.reads = np.zeros((len(analysis.reads(analysis.graph.outputs.hyper_terms)), 1), bool)

    def places(self, lookup: Lookup) -> np.ndarray:
        if (key := (lookup.variable, lookup.function)) not in self.starts:
            self.starts[key] = self.reads.shape[1]
            self.reads = np.hstack([self.reads, self._analysis.reads(lookup.variable)])
        return self.starts[key] + lookup.codes[..., 0]

    def values(self, values: dict[int, Array]) -> Array:
        parts = [getattr(jnp, function or "asarray")(jnp.ravel(values[variable])) for variable, function in self.starts]
        return jnp.concatenate([jnp.ones(1), *parts])


class _Entry(NamedTuple):
    """A term of width 1: a column of data, times a number, elements of the pool, and an element of ε."""

    column: np.ndarray
    number: float
    places: list[np.ndarray]  # these and the next are by row, or one for all
    noise: np.ndarray
    site: str


def _entries(analysis: _Analysis, form: Form, pool: _Pool, by_row: Any) -> Iterator[_Entry]:
    def short(array: np.ndarray) -> np.ndarray:
        return by_row(array) if np.ptp(array) else array.ravel()[:1]

    for term in (column for each in form if each.lookups for column in each.columns()):
        known = [each[..., 0] for each in term.known]
        column = by_row(Term(tuple(each for each in known if each.size > 1)).coefficient)
        number = math.prod(float(each.ravel()[0]) for each in known if each.size == 1)
        noise, site, places = -np.ones(1, int), analysis.outcome.where, []
        for lookup in term.lookups:
            if name := analysis.latent.get(lookup.variable):
                noise = short(analysis.layout.coordinates[name].start + lookup.codes[..., 0])
                site = analysis.layout.sites[name].where
                continue
            has_rows = analysis.graph.types[lookup.variable].size >= len(column) > 1
            if has_rows and lookup.variable not in analysis.sources:
                raise NotMixed(f"the mean of {analysis.outcome.where} is not linear in its parameters")
            places.append(short(pool.places(lookup)))
        if number and column.any():
            yield _Entry(column, number, places or [np.zeros(1, int)], noise, site)


def _factors(analysis: _Analysis, pool: _Pool, by_row: Any) -> Iterator[Factor]:
    """The entries, grouped by how they part the rows into levels."""
    import pandas as pd

    is_normal = {analysis.layout.sites[name].where: np.all(each == np.inf) for name, each in analysis.degrees.items()}
    groups: dict[Any, tuple[np.ndarray, list[_Entry]]] = {}
    for entry in _entries(analysis, analysis.mean, pool, by_row):
        codes = np.zeros(1, int)  # numbered as they first appear, so equal partitions have equal codes
        for each in (each for each in (entry.noise, *entry.places) if len(each) > 1):
            codes = pd.factorize(codes * (int(each.max()) + 1) + each)[0]
        key = digest([codes]), len(codes) > 1 and bool(is_normal.get(entry.site))
        groups.setdefault(key, (codes, []))[1].append(entry)
    for codes, entries in groups.values():
        examples = np.empty(codes.max() + 1, int)
        examples[codes] = np.arange(len(codes))
        columns: dict[str, tuple[int, np.ndarray]] = {}
        noises: dict[bytes, tuple[int, np.ndarray]] = {}
        loadings = []
        for column, number, places, noise, _ in entries:
            noise, *places = (each[examples] if len(each) > 1 else each for each in (noise, *places))
            noise = np.broadcast_to(noise, examples.shape)
            where_in_l = (
                columns.setdefault(digest([column]), (len(columns), column))[0],
                noises.setdefault(noise.tobytes(), (len(noises), noise))[0],
            )
            loadings.append(Loading(*where_in_l, number, np.stack(np.broadcast_arrays(*places))))
        yield Factor(
            codes=np.broadcast_to(codes, entries[0].column.shape),
            levels=len(examples),
            columns=[column for _, column in columns.values()],
            noise=np.stack([noise for _, noise in noises.values()]),
            loadings=loadings,
            reads=pool.reads[:, np.concatenate([each.places.ravel() for each in loadings])].any(1),
            site=entries[0].site,
        )
