"""Find a model's sites by tracing its body once, into a graph whose outputs they are."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ppl._graph import host
from ppl._graph.epochs import fresh_traces
from ppl._graph.explaining import TOO_LARGE, BranchError
from ppl._graph.graph import WRAPPERS, Graph, trace
from ppl._graph.tracing import trace_afresh
from ppl._language import alignment, checks
from ppl._language.indexing import check_computed_indices, check_indices
from ppl._language.interpreter import Handler, ModelTrace, Site
from ppl._language.layout import Interpret, Layout, SiteVariables
from ppl._language.starting import prior_bulk
from ppl._target import Coordinates, fixed_numbers
from ppl._utils.arrays import Shape, is_traced, namespace
from ppl._utils.errors import ModelError, some
from ppl._utils.memory import require_memory
from ppl.distributions import Distribution, Independent
from ppl.distributions._base import Scaled, ScaledInnovations, ScaledVectors, Standardised
from ppl.distributions._family import Family, constrained
from ppl.distributions._supports import Interval, Value, real

_TINY_SCALE = 1e-12


@dataclass(frozen=True)
class Variation:
    """How a discovery differs from the plain one."""

    outcomes: Mapping[str, np.ndarray] = field(default_factory=dict)  # in place of traced functions of the data alone
    fills: Mapping[str, float] = field(default_factory=dict)  # what `observe` hands back for missing values
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the unknowns, for a body that is not traced
    returned: Mapping[str, np.ndarray] = field(default_factory=dict)  # what `data` or `observe` hands back
    is_brief: bool = False  # only the values of sites and the arguments of their distributions are wanted


class _Discover(Handler):
    """Values are named as they are made, which gives each a variable of its own in the graph."""

    def __init__(self, anywhere: Any, variation: Variation, eager: bool) -> None:
        self.anywhere, self.variation, self.eager = anywhere, variation, eager
        self.unconstrained_shapes: dict[str, Shape] = {}
        self.variables: dict[str, SiteVariables] = {}
        self.prior_types: dict[str, type] = {}  # of the standardised priors that may be un-centred
        self.unconstrained: set[str] = set()
        self.bounded: set[str] = set()
        self.points: dict[str, Value] = {}

    def _unknown(self, shape: Shape) -> Any:
        if self.eager:  # these are the values that it runs on, so they should not all be alike
            return self.anywhere * np.cos(len(self.variables) + np.arange(math.prod(shape)).reshape(shape))
        return checkpoint_name(jnp.full(shape, self.anywhere, float), "")

    def param(self, site: Site) -> Any:
        support = site.distribution.support
        if support is real:
            self.unconstrained.add(site.name)
        elif isinstance(support, Interval) and not (support.low is None and support.high is None):
            self.bounded.add(site.name)
        if support.is_discrete or self.variation.is_brief:
            return self.draw(site)
        self.unconstrained_shapes[site.name] = support.unconstrained_shape(site.shape)
        unknown = self._unknown(self.unconstrained_shapes[site.name])
        point, log_jacobian = constrained(support, unknown)
        self.points[site.name] = point._replace(x=checkpoint_name(point.x, site.name))
        self.variables[site.name] = SiteVariables(input=unknown, log_jacobian=log_jacobian)
        return self.points[site.name].x

    def data(self, site: Site) -> np.ndarray:
        return self.variation.returned.get(site.name, site.value).copy()

    def observe(self, site: Site) -> Any:
        if site.name in self.variation.returned:
            return self.data(site)
        if site.name in self.variation.fills:
            return np.nan_to_num(site.value, nan=self.variation.fills[site.name])
        if site.value is not None:
            return super().observe(site)
        return self.draw(site)

    def draw(self, site: Site) -> Any:
        unknown = self._unknown(site.shape)
        if self.variation.is_brief and self.eager:
            anywhere = site.distribution.support.interior(site.shape[len(site.batch_shape) :])
            unknown = jnp.broadcast_to(jnp.asarray(self.variation.values.get(site.name, anywhere), float), site.shape)
        value = checkpoint_name(unknown.astype(int if site.distribution.support.is_discrete else float), "")
        self.variables[site.name] = SiteVariables(value=value, input=unknown)
        return value

    def known(self, name: str, value: Any) -> Any:
        return self.variation.outcomes.get(name, value)

    def outputs(self, site: Site) -> SiteVariables:
        variables, dist = self.variables.get(site.name, SiteVariables()), site.live_distribution
        variables = variables._replace(value=site.value) if variables.value is None else variables
        if dist is None:
            return variables._replace(terms=site.value if site.kind == "factor" else None)
        # A logpdf of the user's own may use NumPy on its data, so only ours are handed that traced.
        if isinstance(variables.value, np.ndarray) and type(dist).logpdf is Family.logpdf:
            variables = variables._replace(value=checkpoint_name(jnp.asarray(variables.value, float), ""))
        variables = variables._replace(arguments=_arguments(site))
        if site.kind == "draw" or self.variation.is_brief:
            return variables
        with contextlib.suppress(ModelError, TypeError):  # a distribution that is only simulated needs no density
            variables = variables._replace(terms=replace(site, value=variables.value).terms(self.points.get(site.name)))
        if site.kind == "param" and dist.support.is_discrete:
            variables = variables._replace(bounds=[jnp.asarray(bound) for bound in checks.discrete_bounds(site)])
        if site.kind != "param" or site.name not in self.unconstrained_shapes:
            return variables
        variables = variables._replace(bulk=prior_bulk(dist))
        prior = None if site.centered is True else dist._standardised()
        if prior is None or (site.centered and not _is_affordable(prior, site.shape)):
            return variables
        self.prior_types[site.name] = type(prior)
        variables = variables._replace(loc=prior.loc) if isinstance(prior, Scaled) else variables
        return variables._replace(
            scale=[prior.scale, prior.coefficients] if isinstance(prior, ScaledInnovations) else [prior.scale]
        )


def _arrays_of(dist: Distribution) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(dist) if isinstance(leaf, np.ndarray | np.generic | jax.Array)]


def _template(dist: Distribution) -> str:
    marks = {id(array): f"\0{place}\0" for place, array in enumerate(_arrays_of(dist))}
    return dist._text(lambda array: marks.get(id(array), "…"))


def _arguments(site: Site) -> list[Any]:
    """The arrays that decide a site's distribution. What a user's own object hides shows in its density somewhere."""
    dist = site.distribution
    leaves = jax.tree.leaves(dist)
    arrays = _arrays_of(dist)
    if len(arrays) < len(leaves):
        with contextlib.suppress(ModelError, TypeError):
            inside = dist.support.interior(site.shape[len(site.batch_shape) :])
            for offset in (0, 1 if dist.support.is_discrete else 0.25):
                arrays.append(dist.logpdf(namespace(inside).broadcast_to(inside + offset, site.shape)))
    return arrays


def _is_affordable(prior: Standardised, shape: Shape) -> bool:
    """Un-centring in part factors a matrix for each correlated vector, and carries one along an autoregression."""
    if isinstance(prior, ScaledVectors):
        return shape[-1] == 1 or math.prod(shape) * shape[-1] ** 2 <= (2e8 if len(shape) == 1 else 3e6)
    order = prior.coefficients.shape[-1] if isinstance(prior, ScaledInnovations) else 1
    return order == 1 or math.prod(shape) * order**3 <= 3e6


def discover(interpret: Interpret, variation: Variation | None = None, *, traceable: bool | None = None) -> Layout:
    """Trace the body, or run it eagerly if it branches on parameters and `traceable` does not forbid that."""
    variation, runs = variation or Variation(), []

    def visit(anywhere: Any, eager: bool = False) -> dict[str, SiteVariables]:
        handler = _Discover(anywhere, variation, eager)
        run = interpret(handler, eager=eager)
        for site in run.of_kind("param", "observe", "draw"):
            site.is_grouped = any(run.dimensions[dim].is_indexed for dim in site.dims or ())
            site.takes_missing = checks.takes_missing(site)
            site.is_normalised = site.distribution._is_normalised
            site.event_ndim = site.distribution.support.event_ndim
            site.is_tied = site.event_ndim > 0 and not isinstance(site.distribution, Independent)
            site.time_axis = site.distribution._time_axis
            if not variation.is_brief and site.kind != "draw":
                checks.check_times(site, run.dimensions)
        discrete = frozenset(
            s.name for s in run.of_kind("observe", "param", "draw") if s.distribution.support.is_discrete
        )
        runs.append((run, handler, discrete))
        return {
            site.name: handler.outputs(site) for site in run.sites.values() if site.kind not in ("data", "constant")
        }

    try:
        graph = None if traceable is False else trace_afresh(visit, 0.1, inline=WRAPPERS)
    except BranchError:
        if traceable:
            raise
        graph = None
    if graph is None:
        with fresh_traces() if traceable is None else contextlib.nullcontext():  # a run that asks for it has its own
            outputs = visit(jnp.asarray(0.1), eager=True)
        return _layout(*runs[-1], trace(lambda: outputs), is_traceable=False)
    run, known = runs[-1][0], host.Known(graph)
    require_memory(8 * graph.largest(), "an array that the model makes", TOO_LARGE)
    check_indices(graph)
    # An outcome such as jnp.log(y) is data all the same: work it out, so that it is checked and kept.
    traced = [site.name for site in run.of_kind("observe") if is_traced(site.value)]
    if found := {name: value for name in traced if (value := known(graph.outputs[name].value)) is not None}:
        layout = discover(interpret, replace(variation, outcomes={**variation.outcomes, **found}), traceable=True)
        return replace(layout, has_derived_outcomes=True)
    inputs = [graph.outputs[name].input for name in run.sites if name in graph.outputs]
    layout = _layout(*runs[-1], graph.cut(variable for variable in inputs if variable is not None), is_traceable=True)
    if not variation.is_brief:
        continuous = {name: layout.graph.outputs[name].input for name in layout.coordinates}
        check_computed_indices(layout.graph, continuous, layout.unconstrained)
    return layout


def _layout(run: ModelTrace, handler: _Discover, discrete: frozenset[str], graph: Graph, is_traceable: bool) -> Layout:
    def lasting(site: Site) -> Site:
        value = site.value if site.value is None or isinstance(site.value, np.ndarray) else ...
        return replace(
            site,
            value=value,
            completed=None if site.completed is None else ...,
            live_distribution=None,
            description=repr(site.distribution) if site.live_distribution else "",
            template=_template(site.distribution) if site.live_distribution else "",
        )

    if unknown := [name for name in run.fixed if name not in run.sites or run.sites[name].kind != "fixed"]:
        there = some(site.name for site in run.of_kind("param", "fixed"))
        raise ModelError(f"condition: no parameter is named {some(map(repr, unknown))}; there are {there}")
    alignment.check_order(run, graph)
    automatic = {f"{s.name}_dim_{axis}" for s in run.sites.values() if s.dims is None for axis in range(len(s.shape))}
    for site in run.sites.values():
        if (
            site.kind != "check"
            and (site.is_likelihood or site.kind != "factor")
            and (site.name in run.dimensions or site.name in automatic)
        ):
            raise ModelError(
                f"{site.where} has the name of a dimension, so it would vanish from the result; "
                f'rename one of them, for example the site to "{site.name}_value"'
            )
    live, known = graph.depending_on(graph.inputs), host.Known(graph)

    def has_uncertain_scale(name: str) -> bool:
        """Whether a prior's scale is unknown, or so small that the sampler's first guess at it would be hopeless."""
        variables = graph.outputs[name].scale
        if not live.isdisjoint(variables):
            return True
        scale = known(variables[0]) if handler.prior_types[name] is Scaled and is_traceable else None
        return scale is not None and bool((scale < _TINY_SCALE).any())

    by_class = graph.depending_on(graph.outputs[s.name].value for s in run.of_kind("param") if s.name in discrete)
    prior_types = {
        name: kind for name, kind in handler.prior_types.items() if graph.outputs[name].terms not in by_class
    }
    return Layout(
        sites={name: lasting(site) for name, site in run.sites.items()},
        dimensions=run.dimensions,
        coordinates=Coordinates(handler.unconstrained_shapes),
        graph=graph,
        prior_types=prior_types,
        tunable=[name for name in prior_types if run.sites[name].centered and has_uncertain_scale(name)],
        discrete=discrete,
        unconstrained=frozenset(handler.unconstrained),
        bounded=frozenset(handler.bounded),
        is_traceable=is_traceable,
    )


def require_steady(interpret: Interpret, layout: Layout) -> None:
    """Run the body again, and refuse it if a site is then given other numbers."""
    again = discover(interpret, traceable=layout.is_traceable)

    def numbers(each: Layout, name: str) -> str:
        return fixed_numbers(each.graph.only(each.graph.outputs.get(name)))

    if fixed_numbers(layout.graph) == fixed_numbers(again.graph):
        return
    changed = [site.where for name, site in layout.sites.items() if numbers(layout, name) != numbers(again, name)]
    raise ModelError(
        f"{some(changed)} got other numbers when the body was run again, so it is random or keeps state; draw random "
        "data outside the model, and pass it in"
    )
