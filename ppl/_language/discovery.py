"""Find a model's sites by tracing its body once, into a graph whose outputs they are.

That is *discovery*, and its result is the model's *layout*. A *site* is what one statement makes. An *unknown* is a
parameter, a draw or an outcome without data, for which discovery makes up a value.

To *un-centre* a prior is to have the sampler move in its standardised noise, as in the non-centred parameterisation.
"""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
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
from ppl._utils.arrays import Numbers, Shape, Tensor, is_traced, namespace
from ppl._utils.errors import ModelError, some
from ppl._utils.memory import require_memory
from ppl.distributions import Distribution, Independent
from ppl.distributions._base import Scaled, ScaledInnovations, ScaledVectors, Standardised
from ppl.distributions._family import Family, constrained
from ppl.distributions._supports import Interval, Value, real

_RANDOM = ("param", "observe", "draw")
_ANYWHERE = 0.1  # the unconstrained value of each unknown; not 0, at which many functions have a kink or a pole
_TINY_SCALE = 1e-12  # a known scale below this is lost in the rounding of a first step of size 1
# The operations that un-centring may add to a gradient: some milliseconds. One large vector may take more, since its
# one factorisation runs at the full speed of the linear algebra library.
_MAX_WORK = 3e6
_MAX_WORK_OF_ONE_VECTOR = 2e8


@dataclass(frozen=True)
class Variation:
    """Changes to one discovery, most of them made to see how the sites respond. Each mapping is by site."""

    outcomes: Mapping[str, np.ndarray] = field(default_factory=dict)  # known values of outcomes such as jnp.log(y)
    fills: Mapping[str, float] = field(default_factory=dict)  # what `observe` hands back for missing values
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the unknowns, for a body that is not traced
    returned: Mapping[str, np.ndarray] = field(default_factory=dict)  # what `data` or `observe` hands back
    is_brief: bool = False  # only the values of sites and the arguments of their distributions are wanted
    reached: set[str] = field(default_factory=set)  # an output: the sites that were given values, even if a run fails


def discover(interpret: Interpret, variation: Variation | None = None, *, traceable: bool | None = None) -> Layout:
    """The layout of a model.

    With `traceable=None` the body is traced, or run eagerly if it branches on a parameter. True and False insist.
    """
    discovery = _Discovery(interpret, variation or Variation())
    if traceable is False:  # the caller runs it eagerly all the time, and so keeps JAX's traces fresh itself
        return discovery.eagerly()
    try:
        graph = trace_afresh(discovery.visit, _ANYWHERE, inline=WRAPPERS)
    except BranchError:
        if traceable:
            raise
        graph = None
    if graph is None:
        with fresh_traces():
            return discovery.eagerly()
    return discovery.from_graph(graph)


def require_steady(interpret: Interpret, layout: Layout) -> None:
    """Run the body again, and refuse it if a site is then given other numbers."""
    first = layout.graph
    second = discover(interpret, traceable=layout.is_traceable).graph
    if fixed_numbers(first) == fixed_numbers(second):
        return

    def numbers(graph: Graph, name: str) -> str:
        return fixed_numbers(graph.only(graph.outputs.get(name)))

    changed = [site.where for name, site in layout.sites.items() if numbers(first, name) != numbers(second, name)]
    raise ModelError(
        f"{some(changed)} got other numbers when the body was run again, so it is random or keeps state; draw random "
        "data outside the model, and pass it in"
    )


class _Discovery:
    """Runs of a body under `_Discover`, and the layout that the latest gives."""

    def __init__(self, interpret: Interpret, variation: Variation) -> None:
        self._interpret = interpret
        self._variation = variation

    def visit(self, anywhere: Array, eager: bool = False) -> dict[str, SiteVariables]:
        """Run the body with its unknowns made from the number `anywhere`, and return the arrays of each site.

        This also checks the time labels of each series, and keeps the run for `_layout`.
        """
        self._handler = _Discover(anywhere, self._variation, eager)
        self._run = self._interpret(self._handler, eager=eager)
        for site in self._run.of_kind(*_RANDOM):
            _note_facts(site, self._run)
            if not self._variation.is_brief and site.kind != "draw":
                checks.check_times(site, self._run.dimensions)
        # A support may be worked out from traced bounds, so it must be read before the trace ends.
        self._supports = {site.name: site.distribution.support for site in self._run.of_kind(*_RANDOM)}
        sites = [site for site in self._run.sites.values() if site.kind not in ("data", "constant")]
        return {site.name: self._handler.outputs(site) for site in sites}

    def eagerly(self) -> Layout:
        """The layout of a body that runs in Python. Its graph only holds the values of one run."""
        outputs = self.visit(jnp.asarray(_ANYWHERE), eager=True)
        return self._layout(trace(lambda: outputs), is_traceable=False)

    def from_graph(self, graph: Graph) -> Layout:
        """The layout of a body whose `visit` was traced into this graph, once its memory and indices are checked.

        If some outcomes turn out to be functions of the data alone, discovery starts again with their values as data.
        """
        require_memory(8 * graph.largest(), "an array that the model makes", TOO_LARGE)
        check_indices(graph)
        if outcomes := self._derived_outcomes(graph):
            variation = replace(self._variation, outcomes={**self._variation.outcomes, **outcomes})
            return replace(discover(self._interpret, variation, traceable=True), has_derived_outcomes=True)
        inputs = [graph.outputs[name].input for name in self._handler.variables]
        layout = self._layout(graph.cut(inputs), is_traceable=True)
        if not self._variation.is_brief:
            continuous = {name: graph.outputs[name].input for name in layout.coordinates}
            check_computed_indices(layout.graph, continuous, layout.unconstrained)
        return layout

    def _derived_outcomes(self, graph: Graph) -> dict[str, np.ndarray]:
        """The value of each outcome that is traced but depends on the data alone, such as jnp.log(y)."""
        known = host.Known(graph)
        traced = [site.name for site in self._run.of_kind("observe") if is_traced(site.value)]
        values = {name: known(graph.outputs[name].value) for name in traced}
        return {name: value for name, value in values.items() if value is not None}

    def _layout(self, graph: Graph, is_traceable: bool) -> Layout:
        """The layout of the latest run, once the checks that need all of its sites have passed."""
        run = self._run
        _check_fixed_names(run)
        alignment.check_order(run, graph)
        _check_names_against_dimensions(run)
        discrete = frozenset(name for name, support in self._supports.items() if support.is_discrete)
        supports = {site.name: self._supports[site.name] for site in run.of_kind("param")}
        intervals = {name: each for name, each in supports.items() if isinstance(each, Interval)}

        # A prior that reads a discrete parameter has a scale for each of its values, so it cannot be un-centred.
        reading_discrete = graph.depending_on(graph.outputs[name].value for name in supports if name in discrete)
        standardised = self._handler.prior_types.items()
        prior_types = {name: kind for name, kind in standardised if graph.outputs[name].terms not in reading_discrete}
        unknown = graph.depending_on(graph.inputs)
        known = host.Known(graph)

        def has_uncertain_scale(name: str) -> bool:
            """Whether a prior's scale is unknown, or so small that the sampler's first guess would be hopeless."""
            variables = graph.outputs[name].scale
            if not unknown.isdisjoint(variables):
                return True
            scale = known(variables[0]) if prior_types[name] is Scaled and is_traceable else None
            return scale is not None and bool((scale < _TINY_SCALE).any())

        return Layout(
            sites={name: _without_traced_arrays(site) for name, site in run.sites.items()},
            dimensions=run.dimensions,
            coordinates=Coordinates(self._handler.unconstrained_shapes),
            graph=graph,
            prior_types=prior_types,
            tunable=[name for name in prior_types if run.sites[name].centered and has_uncertain_scale(name)],
            discrete=discrete,
            unconstrained=frozenset(name for name, each in supports.items() if each is real),
            bounded=frozenset(name for name, each in intervals.items() if not (each.low is each.high is None)),
            is_traceable=is_traceable,
        )


class _Discover(Handler):
    """The effect handler of discovery. It names each value that it makes, so that each has a variable in the graph."""

    def __init__(self, anywhere: Array, variation: Variation, eager: bool) -> None:
        self._anywhere = anywhere
        self._variation = variation
        self._eager = eager
        self._points: dict[str, Value] = {}  # of the continuous parameters
        self.variables: dict[str, SiteVariables] = {}  # of the unknowns
        self.unconstrained_shapes: dict[str, Shape] = {}
        self.prior_types: dict[str, type] = {}  # of the standardised priors that may be un-centred

    def _unknown(self, shape: Shape) -> Array:
        """A new array of unknowns, which becomes an input of the graph."""
        if self._eager:  # these are the values that it runs on, so they should not all be alike
            return self._anywhere * np.cos(len(self.variables) + np.arange(math.prod(shape)).reshape(shape))
        # `checkpoint_name` changes no value. It gives the array an equation, and so a variable, of its own.
        return checkpoint_name(jnp.full(shape, self._anywhere, float), "")

    def param(self, site: Site) -> Tensor:
        self._variation.reached.add(site.name)
        support = site.distribution.support
        if support.is_discrete or self._variation.is_brief:
            return self.draw(site)
        shape = support.unconstrained_shape(site.shape)
        unknown = self._unknown(shape)
        point, log_jacobian = constrained(support, unknown)
        value = checkpoint_name(point.x, site.name)
        self._points[site.name] = point._replace(x=value)
        self.unconstrained_shapes[site.name] = shape
        self.variables[site.name] = SiteVariables(input=unknown, log_jacobian=log_jacobian)
        return value

    def data(self, site: Site) -> np.ndarray:
        self._variation.reached.add(site.name)
        return self._variation.returned.get(site.name, site.value).copy()

    def observe(self, site: Site) -> Tensor:
        self._variation.reached.add(site.name)
        if site.name in self._variation.returned:
            return self.data(site)
        if site.name in self._variation.fills:
            return np.nan_to_num(site.value, nan=self._variation.fills[site.name])
        return self.draw(site) if site.value is None else super().observe(site)

    def draw(self, site: Site) -> Tensor:
        """A new unknown, used with no transform. Discrete parameters and outcomes without data get one too."""
        self._variation.reached.add(site.name)
        unknown = self._unknown(site.shape)
        if self._variation.is_brief and self._eager:
            given = self._variation.values.get(site.name, site.interior)
            unknown = jnp.broadcast_to(jnp.asarray(given, float), site.shape)
        value = checkpoint_name(unknown.astype(int if site.distribution.support.is_discrete else float), "")
        self.variables[site.name] = SiteVariables(value=value, input=unknown)
        return value

    def known(self, name: str, value: Numbers | None) -> Numbers | None:
        return self._variation.outcomes.get(name, value)

    def outputs(self, site: Site) -> SiteVariables:
        """The arrays of a site that become outputs of the graph."""
        dist = site.live_distribution
        if dist is None:
            return SiteVariables(site.value, terms=site.value if site.kind == "factor" else None)
        variables = self.variables.get(site.name, SiteVariables())
        value = site.value if variables.value is None else variables.value
        # A logpdf of the user's own may use NumPy on its data, so the data is traced only for our own families.
        if isinstance(value, np.ndarray) and type(dist).logpdf is Family.logpdf:
            value = checkpoint_name(jnp.asarray(value, float), "")
        variables = variables._replace(value=value, arguments=_arguments(site))
        if site.kind == "draw" or self._variation.is_brief:
            return variables
        with contextlib.suppress(ModelError, TypeError):  # a distribution that is only simulated needs no density
            terms = replace(site, value=value).terms(self._points.get(site.name))
            variables = variables._replace(terms=terms)
        if site.kind != "param":
            return variables
        if dist.support.is_discrete:
            return variables._replace(bounds=[jnp.asarray(bound) for bound in checks.discrete_bounds(site)])
        return self._with_scale(site, variables._replace(bulk=prior_bulk(dist)))

    def _with_scale(self, site: Site, variables: SiteVariables) -> SiteVariables:
        """A continuous parameter's arrays, with the location and scale of its prior if that may be un-centred."""
        prior = None if site.centered is True else site.distribution._standardised()
        if prior is None or (site.centered and not _is_affordable(prior, site.shape)):
            return variables
        self.prior_types[site.name] = type(prior)
        scale = [prior.scale, prior.coefficients] if isinstance(prior, ScaledInnovations) else [prior.scale]
        return variables._replace(scale=scale, loc=prior.loc if isinstance(prior, Scaled) else None)


def _is_affordable(prior: Standardised, shape: Shape) -> bool:
    """Whether un-centring in part is cheap. It factors a matrix for each correlated vector, or step of a series."""
    size = math.prod(shape)
    if isinstance(prior, ScaledVectors):
        limit = _MAX_WORK_OF_ONE_VECTOR if len(shape) == 1 else _MAX_WORK
        return shape[-1] == 1 or size * shape[-1] ** 2 <= limit
    order = prior.coefficients.shape[-1] if isinstance(prior, ScaledInnovations) else 1
    return order == 1 or size * order**3 <= _MAX_WORK


def _arrays_of(dist: Distribution) -> list[Tensor | np.generic]:
    """The arrays among a distribution's leaves, without its Python numbers and other objects."""
    return [leaf for leaf in jax.tree.leaves(dist) if isinstance(leaf, np.ndarray | np.generic | jax.Array)]


def _arguments(site: Site) -> list[Tensor | np.generic]:
    """The arrays that decide a site's distribution.

    A distribution that holds an object of the user's own may hide some arrays in it. They show in its log density, so
    the log density at two arbitrary values is then added to the list.
    """
    dist = site.distribution
    arrays = _arrays_of(dist)
    if len(arrays) < len(jax.tree.leaves(dist)):
        with contextlib.suppress(ModelError, TypeError):  # it may have no density
            inside = site.interior
            for offset in (0, 1 if dist.support.is_discrete else 0.25):
                arrays.append(dist.logpdf(namespace(inside).broadcast_to(inside + offset, site.shape)))
    return arrays


def _note_facts(site: Site, run: ModelTrace) -> None:
    """Note on a random site what its layout must know of its distribution."""
    dist = site.distribution
    site.event_ndim = dist.support.event_ndim
    site.is_normalised = dist._is_normalised
    site.is_tied = site.event_ndim > 0 and not isinstance(dist, Independent)
    site.takes_missing = checks.takes_missing(site)
    site.time_axis = dist._time_axis
    site.is_grouped = any(run.dimensions[dim].is_indexed for dim in site.dims or ())


def _without_traced_arrays(site: Site) -> Site:
    """The copy of a site that a layout keeps: `...` stands for each traced value, and text for the distribution.

    In the text `template`, each array is its place in `_arrays_of` between NULs, for `picture.py` to fill in.
    """
    kept = replace(site, live_distribution=None)
    if site.value is not None and not site.has_data:
        kept.value = ...
    if site.completed is not None:
        kept.completed = ...
    if dist := site.live_distribution:
        marks = {id(array): f"\0{place}\0" for place, array in enumerate(_arrays_of(dist))}
        kept.description = repr(dist)
        kept.template = dist._text(lambda array: marks.get(id(array), "…"))
    return kept


def _check_fixed_names(run: ModelTrace) -> None:
    """Refuse a name given to `condition` that no parameter took."""
    taken = {site.name for site in run.of_kind("fixed")}
    if unknown := [name for name in run.fixed if name not in taken]:
        there = some(site.name for site in run.of_kind("param", "fixed"))
        raise ModelError(f"condition: no parameter is named {some(map(repr, unknown))}; there are {there}")


def _check_names_against_dimensions(run: ModelTrace) -> None:
    """Refuse a stored site that has the name of a dimension: one of the user's, or a default such as "b_dim_0"."""
    unnamed = [site for site in run.sites.values() if site.dims is None]
    dimensions = {f"{site.name}_dim_{axis}" for site in unnamed for axis in range(len(site.shape))}
    dimensions.update(run.dimensions)
    for site in run.sites.values():
        is_held = site.is_likelihood or site.kind not in ("check", "factor")
        if is_held and site.name in dimensions:
            raise ModelError(
                f"{site.where} has the name of a dimension, so it would vanish from the result; "
                f'rename one of them, for example the site to "{site.name}_value"'
            )
