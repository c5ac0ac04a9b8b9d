"""What is the same in every run of a model's body: its sites, its dimensions and its graph.

A *site* is what one statement makes, and a *term* is one entry of its log density. *Discovery* is the traced run that
finds the layout. A *variable* is the number by which the graph refers to one of its arrays. To *un-centre* a prior is
to have the sampler move in its standardised noise.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from ppl._graph import host
from ppl._graph.dependence import Dependence
from ppl._graph.epochs import fresh_traces, in_epoch
from ppl._graph.graph import Graph
from ppl._language.dimensions import Dimensions
from ppl._language.elimination import EliminationPlan
from ppl._language.indexing import check_indices
from ppl._language.interpreter import Handler, ModelTrace, Site
from ppl._language.planning import Reading
from ppl._target import Coordinates, fixed_numbers
from ppl._trees import by_leaf
from ppl._utils.arrays import Numbers, PyTree, is_traced
from ppl._utils.errors import ModelError, some

Interpret: TypeAlias = Callable[..., ModelTrace]  # runs one model's body under a handler, as `Model._interpret` does
SCORED = ("param", "observe", "fixed", "factor")  # the kinds of site that add to the log joint
STORED = ("param", "deterministic", "draw")  # those that a fit holds draws of


class SiteVariables(NamedTuple):
    """Where a site stands in the graph of its model. Each field is a pytree of variables, or None if it has none."""

    value: PyTree = None
    terms: PyTree = None  # its log density, event by event, before any weights
    input: PyTree = None  # an input: a parameter's unconstrained coordinates, or what stands in for any other unknown
    log_jacobian: PyTree = None
    arguments: PyTree = None  # the arrays that decide its distribution
    scale: PyTree = None  # of a prior that warm-up could un-centre
    loc: PyTree = None  # of such a prior, if it is one of location and scale
    bounds: PyTree = None  # of a discrete parameter
    bulk: PyTree = None  # of a prior that reads no parameter, as `starting.prior_bulk` gives it


@dataclass(frozen=True)
class Layout:
    """What discovery found of a model. Its sites hold their data, and nothing that depends on parameters."""

    sites: dict[str, Site]
    dimensions: Dimensions
    coordinates: Coordinates  # of the continuous parameters, in the flat unconstrained vector
    # The traced body, whose outputs are `SiteVariables` by site. If it is not traceable, these are from one plain run.
    graph: Graph
    prior_types: dict[str, type]  # for each parameter that may be un-centred, the class of its standardised prior
    tunable: list[str]  # those of them whose centring warm-up chooses
    discrete: frozenset[str]  # the sites whose values are whole numbers
    unconstrained: frozenset[str]  # the parameters whose values are their coordinates
    bounded: frozenset[str]  # those whose coordinates are logarithms or logits
    is_traceable: bool = True  # a body that branches on a parameter is not
    has_derived_outcomes: bool = False  # whether an outcome is a traced function of the data, worked out in discovery

    def of_kind(self, *kinds: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    @property
    def likelihoods(self) -> dict[str, Site]:
        """The outcomes, and the factors that are marked as likelihood."""
        return {name: site for name, site in self.sites.items() if site.is_likelihood}

    @property
    def angles(self) -> list[str]:
        """The parameters on a circle. Each element has a spare coordinate: a radius, which is not stored."""
        shapes = self.coordinates.shapes
        return [name for name in shapes if math.prod(shapes[name]) > math.prod(self.sites[name].shape)]

    # What reads what

    @cached_property
    def dependence(self) -> Dependence:
        """Which elements of the parameters and outcomes each variable of the graph reads."""
        return Dependence(self.graph, (self.graph.outputs[name].value for name in self.of_kind("param", "observe")))

    def reading_any(self, sources: Iterable[str], names: Iterable[str], part: str = "value") -> list[str]:
        """The sites among `names` whose `part`, a field of `SiteVariables`, depends on the value of any source."""
        variables = self.graph.outputs
        # A print or a callback counts as depending on everything, which is not what is asked here.
        pure = [equation for equation in self.graph.equations if equation.references or not equation.effects]
        reached = replace(self.graph, equations=pure).depending_on(variables[name].value for name in sources)
        return [name for name in names if getattr(variables[name], part) in reached]

    @cached_property
    def derived(self) -> list[str]:
        """The stored sites that are made after sampling: discrete parameters, draws, and deterministics that read them.

        If the body is not traceable, every deterministic after the first of those is taken to read them.
        """
        made = [*self.summed, *self.of_kind("draw")]
        later = list(itertools.dropwhile(lambda name: name not in made, self.of_kind(*STORED)))
        following = [name for name in later if self.sites[name].kind == "deterministic"]
        if self.is_traceable:
            following = self.reading_any(made, following)
        return [name for name in later if name in made or name in following]

    def prior_factors(self) -> list[Site]:
        """The factors that may read a parameter, and are not marked as likelihood."""
        names = [name for name, site in self.of_kind("factor").items() if not site.is_likelihood]
        if self.is_traceable:
            names = self.reading_any(self.of_kind("param"), names)
        return [self.sites[name] for name in names]

    # Discrete parameters

    @cached_property
    def summed(self) -> list[str]:
        """The discrete parameters, which are summed out."""
        return [name for name in self.of_kind("param") if name in self.discrete]

    @cached_property
    def reading(self) -> Reading:
        """Which elements of the discrete parameters each term reads.

        This also refuses a model in which they cannot be summed out, or in which one of them, at a bound of its range,
        indexes outside an array.
        """
        if not self.is_traceable:
            raise ModelError(
                f"{self.sites[self.summed[0]].where} is discrete, and can be summed out only if the body is traced; "
                "branch with jnp.where in place of `if`, and use a compiled gradient backend"
            )
        for name, site in self.of_kind("param").items():
            if name in self.discrete and 0 in site.shape:
                raise ModelError(f"{site.where} is discrete and has no entries; check any filter on the data")
        reading = Reading(self.graph, self.sites, self.summed)
        for name in self.reading_any(self.summed, self.coordinates):
            raise ModelError(
                f"{self.sites[name].where}: its support depends on a discrete parameter; give it one that covers every "
                "case, and rule values out with ppl.factor"
            )
        for corner in reading.corners():
            values = {
                self.graph.outputs[name].value: np.broadcast_to(bound, self.sites[name].shape)
                for name, bound in corner.items()
            }
            check_indices(self.graph.cut([*self.graph.inputs, *values]), given=values)
        return reading

    @cached_property
    def plan(self) -> EliminationPlan:
        """How all the discrete parameters are summed out."""
        return self.reading.plan(self.summed)

    @cached_property
    def coupled(self) -> Collection[str]:
        """The sites whose terms read a discrete parameter."""
        return self.plan.scopes.keys() if self.summed else ()

    @property
    def largest_table(self) -> int:
        """How many numbers summing out holds at once, or 0 if there is nothing to sum.

        It is 0 too if the sum cannot be done, since such a model can still be simulated.
        """
        try:
            return self.plan.largest if self.summed else 0
        except ModelError:
            return 0

    # Running the body again

    def terms_somewhere(self) -> dict[str, np.ndarray]:
        """Each site's log density at an arbitrary point. Layouts with the same unknowns use the same point."""
        generator = np.random.default_rng(0)
        point = [generator.uniform(-1, 1, self.graph.types[variable].shape) for variable in self.graph.inputs]
        terms = {name: variables.terms for name, variables in self.graph.outputs.items() if variables.terms is not None}
        return host.evaluate(self.graph.only(terms), point)

    def current_traces(self) -> AbstractContextManager[None]:
        """A context for running the body eagerly, in which JAX reuses no stale trace of the user's functions.

        JAX reuses a trace only within one *epoch*. If the graph calls such functions, the epoch is a hash of its
        constants and operations, and so changes when they do. Otherwise the library's own epoch, 0, will serve.
        """
        graph = self.graph
        if not self.is_traceable:  # its graph does not show what it calls
            return fresh_traces()
        if not graph.calls_user_code or is_traced(list(graph.constants.values())):
            return in_epoch(0)
        operations = tuple(equation.name for equation in graph.equations)
        return in_epoch(hash((fixed_numbers(graph), operations)))

    def check_names(self, values: Mapping[str, Numbers], where: str, *, complete: bool = False) -> dict[str, Numbers]:
        """The parameters among a user's values, each in the order of its labels.

        A value for a deterministic site or a draw is passed over, and one of any other name is refused. With
        `complete`, every continuous parameter must have a value.
        """
        if not isinstance(values, Mapping):
            raise ModelError(f"{where} must be a dict of values by parameter name, not {type(values).__name__}")
        stored = self.of_kind(*STORED)
        values = by_leaf(values, stored)
        if unknown := [name for name in values if name not in stored]:
            raise ModelError(
                f"{where}: no parameter is named {some(map(repr, unknown))}; there are {some(self.coordinates)}"
            )
        absent = [name for name in self.coordinates if name not in values]
        if complete and absent:
            raise ModelError(f"{where}: there is no value for {some(map(repr, absent))}; give one for every parameter")
        return {
            name: self.dimensions.align(values[name], site.dims, site.where, is_parameter=True).value
            for name, site in self.of_kind("param").items()
            if name in values
        }

    def check_same(self, site: Site) -> None:
        """Refuse a site of a later run, unless discovery found it with the same kind and shape."""
        known = self.sites.get(site.name)
        if known is None or known.kind != site.kind or known.shape != site.shape:
            raise _comes_and_goes(site)

    def check_same_run(self, run: ModelTrace) -> None:
        """Refuse a later run that made other sites than discovery found."""
        for site in run.sites.values():
            self.check_same(site)
        for name in self.sites.keys() - run.sites.keys():
            raise _comes_and_goes(self.sites[name])


def _comes_and_goes(site: Site) -> ModelError:
    return ModelError(
        f"{site.where} comes and goes, or changes shape, between runs of the model; the set of sites must stay the "
        "same, so make every statement on every path and branch only on what is passed to it"
    )


class WithLayout(Handler):
    """An effect handler for a body that has been discovered."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def known(self, name: str, value: Numbers | None) -> Numbers | None:
        site = self.layout.sites.get(name)
        return site.value if is_traced(value) and site and site.has_data else value
