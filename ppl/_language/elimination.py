"""EliminationPlan the sum over discrete parameters, from which terms read which of their elements.

The elements of a site that some term reads together form a *unit*, whose joint values are its *states*. All the units
of a site step through their states at once, so the cost is the states times the terms that read them. Sites are then
summed out one after another, each when none of its units meets more than one unit of any other (variable elimination).
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl._graph import host
from ppl._graph.dependence import Dependence, Read
from ppl._graph.graph import Graph
from ppl._language.interpreter import Site
from ppl._utils.errors import ModelError, some

MAX_STATES = 2**16  # of elements that are coupled
MAX_CELLS = 2**27  # states times terms
_JOINT_CELLS = 2**23  # that scoring may take, if sampling took fewer
Scope = dict[str, np.ndarray]  # by site, the unit that each term reads, or −1
Bounds = tuple[np.ndarray, np.ndarray]


class Variable(NamedTuple):
    low: np.ndarray  # these four broadcast to the site's shape
    high: np.ndarray
    unit: np.ndarray
    rank: np.ndarray  # within its unit
    units: int

    @property
    def base(self) -> int:
        return int(np.max(self.high - self.low, initial=0)) + 1

    @property
    def states(self) -> int:
        return self.base ** min(int(self.rank.max(initial=0)) + 1, 64)

    def value(self, state: Any) -> Any:
        """The value of each element. One state for all the units gives as small an array as will do."""
        digit = state // self.base**self.rank % self.base if self.rank.any() else state
        return (self.low + digit).clip(max=self.high) if np.ptp(self.high - self.low) else self.low + digit

    def allowed(self) -> np.ndarray | None:
        """Flags by state and unit, whether there is such a state; None if there always is."""
        counts = np.ones((self.units, int(self.rank.max()) + 1), int)
        counts[self.unit, self.rank] = self.high - self.low + 1
        if (counts == self.base).all():
            return None
        return (
            np.arange(self.states)[:, None, None] // self.base ** np.arange(counts.shape[1]) % self.base < counts
        ).all(-1)


class EliminationPlan(NamedTuple):
    variables: dict[str, Variable]
    scopes: dict[str, Scope]  # of the sites that read any, in arrays that broadcast to their terms
    order: list[tuple[str, ...]]  # the sites of a group number their units alike, and are summed out together
    row_level: tuple[str, ...]  # those that have a value for each row of the likelihood
    copied: tuple[str, ...]  # those of which each copy of a weighted row has a value of its own
    largest: int  # the cells of a table


class Reading:
    """Which elements of the discrete sites each term reads. Elements are numbered through all the sites."""

    def __init__(self, graph: Graph, sites: Mapping[str, Site], names: Sequence[str]) -> None:
        self.sites, self._outputs = sites, graph.outputs
        dependence = Dependence(graph, [self._outputs[name].value for name in names])
        starts = np.cumsum([0, *(math.prod(sites[name].shape) for name in names)])
        self.elements = {n: np.arange(*starts[i : i + 2]).reshape(sites[n].shape) for i, n in enumerate(names)}
        self.count = int(starts[-1])
        self.shapes = {
            n: graph.types[output.terms].shape for n, output in self._outputs.items() if output.terms is not None
        }
        self.reads: dict[str, dict[str, list[np.ndarray]]] = {}  # an element for each term, or −1
        self.links: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in names}
        self._looked_up: set[str] = set()  # the sites that rows find by a code, and not by their own position
        for reader, name in itertools.product(self.shapes, names):
            for read in dependence(self._outputs[reader].terms).get(self._outputs[name].value, ()):
                self.reads.setdefault(reader, {}).setdefault(name, []).append(self._element(read, name, reader))
                is_coded = (
                    any(isinstance(place, np.ndarray) for place in read.axes[:1]) and len(self.elements[name]) > 1
                )
                if is_coded and sites[reader].is_likelihood and not sites[name].imputes:
                    self._looked_up.add(name)
        self.bounds: dict[str, Bounds] = {}
        for name in names:
            self.bounds[name] = self._bounds(dependence, name)

    def _element(self, read: Read, name: str, reader: str) -> np.ndarray:
        """A term that reads a whole axis stands for it by its first element, to which the rest are linked."""
        table, places = self.elements[name], read.places(self.shapes[reader])
        found = np.where(read.where, table[tuple(0 if place is None else place for place in places)], -1)
        firsts = np.broadcast_to(table[tuple(slice(1 if place is None else None) for place in places)], table.shape)
        if any(place is None for place in places):
            is_read = np.isin(firsts, found)
            self.links[name].append((table[is_read], firsts[is_read]))
        return found.reshape((1,) * (len(self.shapes[reader]) - found.ndim) + found.shape)

    def _bounds(self, dependence: Dependence, name: str) -> Bounds:
        """A site's bounds, which may depend on single elements of earlier discrete sites, as a second change point does
        on the first.
        """
        variables, sources = self._outputs[name].bounds, {self._outputs[other].value: other for other in self.bounds}
        part = dependence.graph.only(variables).cut([*sources, *dependence.graph.inputs])
        reads = [each for variable in variables for each in dependence(variable).values()]
        if not sources.keys() >= set(part.inputs) or any(
            len(r) > 1 or any(a is None for a in r[0].axes) for r in reads
        ):
            raise ModelError(
                f"{self.sites[name].where}: the bounds of a discrete parameter must be known, so that its values "
                "can be listed; give it fixed bounds, and rule values out with ppl.factor"
            )
        ranges = [(self.bounds[sources[variable]], self.sites[sources[variable]].shape) for variable in part.inputs]
        values = [
            [np.broadcast_to(np.minimum(low + step, high), shape) for step in range(np.max(high - low) + 1)]
            for (low, high), shape in ranges
        ]
        lows, highs = zip(*(host.evaluate(part, each) for each in itertools.product(*values)), strict=True)
        return np.min(lows, 0).astype(int), np.max(highs, 0).astype(int)

    def variables(self, names: Collection[str]) -> dict[str, Variable]:
        """The variables for sites that are to share their units."""
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components

        links = [link for name in names for link in self.links[name]]
        for reads in self.reads.values():
            found = np.broadcast_arrays(*(each for name in names for each in reads.get(name, ())))
            links += [(each[each >= 0], np.max(found, 0)[each >= 0]) for each in found if len(found) > 1]
        ends = tuple(np.concatenate([np.zeros(0, int), *(link[end] for link in links)]) for end in (0, 1))
        labels = connected_components(sparse.coo_array((np.ones(len(ends[0])), ends), (self.count,) * 2), False)[1]
        used = np.unique(np.concatenate([labels[self.elements[name]].ravel() for name in names]))

        def variable(name: str) -> Variable:
            unit = np.searchsorted(used, labels[self.elements[name]])
            order, rank = np.argsort(unit, None, "stable"), np.empty(unit.size, int)
            rank[order] = np.arange(unit.size) - np.searchsorted(unit.ravel()[order], unit.ravel()[order])
            return Variable(*self.bounds[name], np.asarray(unit), rank.reshape(unit.shape), len(used))

        return {name: variable(name) for name in names}

    def scopes(self, variables: Mapping[str, Variable]) -> dict[str, Scope]:
        def units(name: str, reads: list[np.ndarray]) -> np.ndarray:
            element = np.max(np.broadcast_arrays(*reads), 0)
            return np.where(
                element < 0, -1, variables[name].unit.ravel()[np.maximum(element - self.elements[name].min(), 0)]
            )

        scopes = {
            r: {n: units(n, each) for n, each in reads.items() if n in variables} for r, reads in self.reads.items()
        }
        return {reader: scope for reader, scope in scopes.items() if scope}

    def _units_read(self, names: Collection[str]) -> Iterator[np.ndarray]:
        """The units read by the events of each likelihood."""
        for reader, scope in self.scopes(self.variables(names)).items():
            if (site := self.sites[reader]).is_likelihood:
                units = np.broadcast_to(np.max(np.broadcast_arrays(*scope.values()), 0), self.shapes[reader])
                yield units[(units >= 0) & (True if site.missing is None else ~site.missing)]

    def are_apart(self, names: Collection[str]) -> bool:
        """Whether no unit of theirs is read by two events of one likelihood."""
        return all(len(np.unique(units)) == len(units) for units in self._units_read(names))

    def _is_row_level(self, name: str) -> bool:
        if self.sites[name].is_grouped or name in self._looked_up:
            return False
        least = 1 if self.sites[name].shape else 2
        return self.are_apart([name]) and any(len(units) >= least for units in self._units_read([name]))

    def _are_copied(self, names: Collection[str]) -> bool:
        """Whether each unit is read within one row of a weighted table, whose events then share their weight."""
        scopes = self.scopes(self.variables(names))
        if not (weighted := [reader for reader in scopes if self.sites[reader].weights is not None]):
            return False
        for reader in (reader for reader in scopes if self.sites[reader].is_likelihood and self.shapes[reader]):
            units = np.broadcast_to(np.max(np.broadcast_arrays(*scopes[reader].values()), 0), self.shapes[reader])
            rows, weights = np.nonzero(units >= 0)[0], self.sites[reader].weights
            is_apart = len(np.unique(units[units >= 0] * len(units) + rows)) == len(np.unique(units[units >= 0]))
            table = np.zeros((1, 1)) if weights is None else weights.reshape(len(units), -1)
            if not is_apart or ((table != table.max(1, keepdims=True)) & (table > 0)).any():
                return False
        return all(self.sites[name].shape for name in names) and all(self.shapes[reader] for reader in weighted)

    def _is_copied(self, name: str) -> bool:
        """A value belongs to its group, however many rows read it."""
        if self.sites[name].is_grouped or not self._are_copied([name]):
            return False
        readers = [self.sites[reader] for reader, reads in self.reads.items() if name in reads]
        if name in self._looked_up and any(site.has_copies for site in readers):
            raise ModelError(
                f"{self.sites[name].where} is looked up by weighted rows, one for each of its values, so the copies of "
                "a row may share a value or each have their own; for a group's value give it dims= from ppl.index, and "
                "for a row's own give it one entry for each row, with no lookup"
            )
        return name not in self._looked_up

    def together(self, names: Sequence[str]) -> EliminationPlan:
        """The plan for sites that are summed out as one, given the others."""
        variables = self.variables(names)
        return EliminationPlan(variables, self.scopes(variables), [tuple(names)], tuple(names), tuple(names), 0)

    def jointly(self, plan: EliminationPlan) -> EliminationPlan | None:
        """A plan for all of a plan's sites as one; or if that is too large, given those whose one unit ties the rest
        together.

        None if that is too large as well, or if the copies of a weighted row have values of their own.
        """
        local = [name for name, each in plan.variables.items() if each.units > 1]
        for names in filter(None, (list(plan.variables), local)):
            joint = self.together(names)._replace(copied=())
            states = math.prod(each.states for each in joint.variables.values())
            cells = states * max(math.prod(self.shapes[reader]) for reader in joint.scopes)
            has_copies = plan.copied and any(self.sites[reader].weights is not None for reader in joint.scopes)
            if cells <= max(_JOINT_CELLS, plan.largest) and not has_copies:
                return joint._replace(largest=cells)
        return None

    def plan(self, names: Sequence[str]) -> EliminationPlan:
        row_level = tuple(name for name in names if self._is_row_level(name))
        row_level = row_level if len(row_level) < 2 or self.are_apart(row_level) else ()
        copied = tuple(name for name in names if name in row_level or self._is_copied(name))
        copied = copied if copied == row_level or self._are_copied(copied) else row_level
        singly = [*([copied] if copied else []), *((name,) for name in names if name not in copied)]
        for groups in singly, [tuple(names)]:
            variables = {name: each for group in groups for name, each in self.variables(group).items()}
            scopes = self.scopes(variables)
            if found := self._ordered(groups, variables, scopes, first=copied if groups is singly else ()):
                return EliminationPlan(variables, scopes, found[0], row_level, copied, found[1])
        raise AssertionError("sites that share their units can always be summed out")

    def _ordered(
        self,
        groups: list[tuple[str, ...]],
        variables: Mapping[str, Variable],
        by_site: Mapping[str, Scope],
        first: tuple[str, ...],
    ) -> tuple[list[tuple[str, ...]], int] | None:
        def cells(names: Iterable[str], count: int) -> int:
            return math.prod(variables[name].states for name in names) * count

        tables = [(list(scope), math.prod(self.shapes[reader])) for reader, scope in by_site.items()]
        scopes = [part for scope in by_site.values() for _, part in by_pattern(flat(scope))]
        order, left = list[tuple[str, ...]](), list(groups)
        while left:
            options = {group: neighbours(group, scopes, variables[group[0]].units) for group in left}
            able = {g: met for g, met in options.items() if met is not None and (order or not first or g == first)}
            if not able:
                return None
            group = min(able, key=lambda group: cells([*group, *able[group]], variables[group[0]].units))
            tables.append(([*group, *able[group]], variables[group[0]].units))
            scopes = [s for s in scopes if s.keys().isdisjoint(group)] + [part for _, part in by_pattern(able[group])]
            order.append(group)
            left.remove(group)
        for names, count in tables:
            is_coupled = len(names) > 1 or variables[names[0]].rank.any()
            if (is_coupled and cells(names, 1) > MAX_STATES) or cells(names, count) > MAX_CELLS:
                raise ModelError(
                    f"{some(self.sites[name].where for name in names)}: summing out would take over "
                    f"{MAX_STATES:,} joint values, or over {MAX_CELLS:,} terms in all, since terms read several of its "
                    "elements together or it has many values. Write a chain as an HMM, and a choice among many "
                    "predictors with a continuous prior such as the horseshoe; narrow a count with Truncated"
                )
        return order, max(itertools.starmap(cells, tables), default=1)


def flat(scope: Scope) -> Scope:
    return dict(zip(scope, (each.ravel() for each in np.broadcast_arrays(*scope.values())), strict=True))


def by_pattern(scope: Scope) -> list[tuple[Any, Scope]]:
    """The terms, grouped by which of the sites they read at all."""
    if all((units >= 0).all() for units in scope.values()):
        return [(slice(None), scope)]
    patterns = sum((units >= 0).astype(int) << place for place, units in enumerate(scope.values()))
    groups = (np.flatnonzero(patterns == pattern) for pattern in np.unique(patterns))
    return [(terms, {name: units[terms] for name, units in scope.items() if units[terms[0]] >= 0}) for terms in groups]


def units_of(group: Collection[str], scope: Scope) -> Any:
    """None if the scope has none of the group."""
    return next((scope[name] for name in group if name in scope), None)


def neighbours(group: Collection[str], scopes: Sequence[Scope], count: int) -> Scope | None:
    """The unit of each other site that each of the group's meets, or None if one meets several."""
    pairs = [(units, s) for s in scopes if (units := units_of(group, s)) is not None]
    met: Scope = {}
    for units, scope in pairs:
        for name in (name for name in scope if name not in group):
            met.setdefault(name, np.full(count, -1))[units] = scope[name]
    is_single = all((met[name][units] == scope[name]).all() for units, scope in pairs for name in scope if name in met)
    return met if is_single else None
