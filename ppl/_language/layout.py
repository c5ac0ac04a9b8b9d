"""What is the same in every run of a model's body: its sites, its dimensions and its graph."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ppl._graph import host
from ppl._graph.dependence import Dependence
from ppl._graph.epochs import fresh_traces, in_epoch
from ppl._graph.graph import Graph
from ppl._language.dimensions import Dimensions
from ppl._language.elimination import EliminationPlan, Reading
from ppl._language.indexing import check_indices
from ppl._language.interpreter import Handler, ModelTrace, Site
from ppl._target import Coordinates, fixed_numbers
from ppl._trees import by_leaf
from ppl._utils.arrays import is_traced
from ppl._utils.errors import ModelError, some

Interpret = Callable[..., ModelTrace]


class SiteVariables(NamedTuple):
    """Where a site stands in the graph of its model. What it lacks is None."""

    value: Any = None
    terms: Any = None  # its log density, event by event, before any weights
    input: Any = None  # an input: a parameter's unconstrained coordinates, or what stands in for any other unknown
    log_jacobian: Any = None
    arguments: Any = None  # the arrays that decide its distribution
    scale: Any = None  # of a prior that warm-up could un-centre
    loc: Any = None  # of such a prior, if it is one of location and scale
    bounds: Any = None  # of a discrete parameter
    bulk: Any = None  # the ends of a range for starts, in unconstrained coordinates, if the prior reads nothing


@dataclass(frozen=True)
class Layout:
    """A site's distribution is text here, and its value is its data, None, or `...` if it depends on parameters."""

    sites: dict[str, Site]
    dimensions: Dimensions
    coordinates: Coordinates
    graph: Graph  # of the model as written, to `SiteVariables` by site; just their values at one point if not traceable
    prior_types: dict[str, type]  # of the parameters that may be un-centred, as their priors are standardised
    tunable: list[str]  # those of them whose centring warm-up chooses
    discrete: frozenset[str]  # the sites whose values are whole numbers
    unconstrained: frozenset[str]  # the parameters whose values are their coordinates
    bounded: frozenset[str]  # those whose coordinates are logarithms or logits
    is_traceable: bool = True
    has_derived_outcomes: bool = False  # worked out from the data as it then was

    @cached_property
    def dependence(self) -> Dependence:
        """What reads which parameters and outcomes."""
        return Dependence(self.graph, (self.graph.outputs[name].value for name in self.of_kind("param", "observe")))

    @cached_property
    def summed(self) -> list[str]:
        """The discrete parameters."""
        return [name for name in self.of_kind("param") if name in self.discrete]

    @cached_property
    def reading(self) -> Reading:
        if not self.is_traceable:
            raise ModelError(
                f"{self.sites[self.summed[0]].where} is discrete, and can be summed out only if the body is traced; "
                "branch with jnp.where in place of `if`, and use a compiled gradient backend"
            )
        reading = Reading(self.graph, self.sites, self.summed)
        for name in self.reading_any(self.summed, self.coordinates):
            raise ModelError(
                f"{self.sites[name].where}: its support depends on a discrete parameter; give it one that covers every "
                "case, and rule values out with ppl.factor"
            )
        for end in range(2):
            values = {
                self.graph.outputs[n].value: np.broadcast_to(b[end], self.sites[n].shape)
                for n, b in reading.bounds.items()
            }
            fixed = self.graph.cut([*self.graph.inputs, *values])
            check_indices(
                replace(fixed, inputs=[s for s in fixed.inputs if s not in values], constants=fixed.constants | values)
            )
        return reading

    @cached_property
    def plan(self) -> EliminationPlan:
        return self.reading.plan(self.summed)

    @cached_property
    def coupled(self) -> Collection[str]:
        """The sites whose terms read a discrete parameter."""
        return self.plan.scopes.keys() if self.summed else ()

    @property
    def largest_table(self) -> int:
        """The cells that summing out holds at once, or 0 if it cannot be done; simulating does not need it."""
        with contextlib.suppress(ModelError):
            return self.plan.largest if self.summed else 0
        return 0

    @cached_property
    def derived(self) -> list[str]:
        """What a fit stores that is made after sampling: discrete parameters, draws, and what follows from those."""
        made, sites = [*self.summed, *self.of_kind("draw")], self.of_kind("param", "draw", "deterministic")
        later = list(itertools.dropwhile(lambda name: name not in made, sites))
        following = self.reading_any(made, later) if self.is_traceable else later
        return [name for name in later if name in made or (name in following and sites[name].kind == "deterministic")]

    def reading_any(self, sources: Iterable[str], names: Iterable[str], part: str = "value") -> list[str]:
        """The named sites whose value, or other part, depends on any of the sources."""
        variables = self.graph.outputs
        equations = [equation for equation in self.graph.equations if equation.references or not equation.effects]
        live = replace(self.graph, equations=equations).depending_on(variables[name].value for name in sources)
        return [name for name in names if getattr(variables[name], part) in live]

    @property
    def likelihoods(self) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.is_likelihood}

    def require_fittable(self) -> None:
        if self.is_traceable:
            for name, site in self.of_kind("check").items():
                if site.is_strict and self.dependence.known(self.graph.outputs[name].value) == np.False_:
                    raise ModelError(site.message)
        scored, drawn = self.of_kind("param", "observe", "fixed", "factor"), self.of_kind("draw")
        if drawn and self.is_traceable:
            for name in self.reading_any(drawn, scored, "terms"):
                source = next(site for site in drawn.values() if self.reading_any([site.name], [name], "terms"))
                raise ModelError(
                    f"{scored[name].where} reads {source.where}, which is made only after the fit, so it cannot be "
                    "part of "
                    "the density; make it a ppl.param"
                )
        imputed = [site for site in self.of_kind("param").values() if site.imputes and site.name not in self.discrete]
        weighted = [site for site in self.likelihoods.values() if site.has_copies]
        if self.is_traceable:
            for unknown, reader in itertools.product(imputed, weighted):
                variables = self.graph.outputs[reader.name].terms, self.graph.outputs[unknown.name].value
                is_copied = ~np.isin(np.asarray(reader.weights), (0, 1))
                is_by_row = reader.shape[:1] == self.sites[str(unknown.imputes)].shape[:1]
                if is_by_row and (self.dependence.reading(*variables, np.ones(unknown.shape, bool)) & is_copied).any():
                    raise ModelError(
                        f"{reader.where}: a weighted row reads an imputed value of {unknown.where}, and each copy of "
                        "the row would need one of its own; repeat such rows in place of their weights, or drop them"
                    )

    @property
    def angles(self) -> list[str]:
        """The parameters that have a spare coordinate for each element: a radius, which is not stored."""
        return [n for n, shape in self.coordinates.shapes.items() if math.prod(shape) > math.prod(self.sites[n].shape)]

    def prior_factors(self) -> list[Site]:
        """The factors that read a parameter, and are not marked as likelihood."""
        factors = [name for name, site in self.of_kind("factor").items() if not site.is_likelihood]
        return [
            self.sites[n] for n in (self.reading_any(self.of_kind("param"), factors) if self.is_traceable else factors)
        ]

    def terms_somewhere(self) -> dict[str, np.ndarray]:
        """Each site's log density at an arbitrary point, which is the same for the same sites."""
        generator = np.random.default_rng(0)
        point = [generator.uniform(-1, 1, self.graph.types[variable].shape) for variable in self.graph.inputs]
        terms = {name: variables.terms for name, variables in self.graph.outputs.items() if variables.terms is not None}
        return host.evaluate(self.graph.only(terms), point)

    def current_traces(self) -> AbstractContextManager[None]:
        """A context for running the body eagerly: JAX may reuse its traces of the user's functions only while they are
        true.
        """
        if not self.is_traceable:  # its graph does not show what it calls
            return fresh_traces()
        if not self.graph.calls_user_code or is_traced(list(self.graph.constants.values())):
            return in_epoch(0)
        return in_epoch(hash((fixed_numbers(self.graph), tuple(equation.name for equation in self.graph.equations))))

    def of_kind(self, *kinds: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    def require_outcomes(self) -> None:
        for site in self.of_kind("observe").values():
            if site.value is None:
                raise ModelError(
                    f"{site.where}: the value is None, so there is nothing to fit or score; check the column's "
                    "name. Only prior_predictive, posterior_predictive and predict accept None"
                )

    def check_names(self, values: Any, what: str, *, complete: bool = False) -> dict[str, Any]:
        """The entries of a user's dict that are parameters. Derived quantities may come along."""
        if not isinstance(values, Mapping):
            raise ModelError(f"{what} must be a dict of values by parameter name, not {type(values).__name__}")
        stored = self.of_kind("param", "deterministic", "draw")
        values = by_leaf(values, stored)
        if unknown := [name for name in values if name not in stored]:
            raise ModelError(
                f"{what}: no parameter is named {some(map(repr, unknown))}; there are {some(self.coordinates)}"
            )
        if complete and (absent := [name for name in self.coordinates if name not in values]):
            raise ModelError(f"{what}: there is no value for {some(map(repr, absent))}; give one for every parameter")
        given = [site for name, site in self.of_kind("param").items() if name in values]
        return {
            site.name: self.dimensions.align(values[site.name], site.dims, site.where, is_parameter=True).value
            for site in given
        }

    def check_same(self, site: Site) -> None:
        known = self.sites.get(site.name)
        if known is None or (known.kind, known.shape) != (site.kind, site.shape):
            raise _changed(site.where)

    def check_same_run(self, run: ModelTrace) -> None:
        for site in run.sites.values():
            self.check_same(site)
        for name in self.sites.keys() - run.sites.keys():
            raise _changed(self.sites[name].where)


def _changed(where: str) -> ModelError:
    return ModelError(
        f"{where} comes and goes, or changes shape, between runs of the model; the set of sites must stay the "
        "same, so make every statement on every path and branch only on what is passed to it"
    )


class WithLayout(Handler):
    """An effect handler for a body that has been discovered."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def known(self, name: str, value: Any) -> Any:
        site = self.layout.sites.get(name)
        return site.value if is_traced(value) and site and isinstance(site.value, np.ndarray) else value
