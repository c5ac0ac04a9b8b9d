"""Find which terms of a model read which elements of its discrete parameters, and from that plan their sum.

A *site* is what one statement of a model makes, and a *term* is one entry of a site's log density. The elements of a
site that some term reads together form a *unit*, whose joint values are its *states*. A *scope* says, by site, which
unit each term reads, or −1 if it reads none.

A site is *row-level* if each row of the likelihood has a unit of its own. A row of weight w stands for w *copies*, and
a site is *copied* if each copy has a value of its own, so that the weight multiplies the log of the sum over states.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ppl._graph import host
from ppl._graph.dependence import Dependence, Read
from ppl._graph.graph import Graph
from ppl._language.elimination import DiscreteVariable, EliminationPlan, Group, Scope, elimination_steps, joint_states
from ppl._language.interpreter import Site
from ppl._language.reads import connected, numbered, ranks, slabs
from ppl._utils.errors import ModelError, some

MAX_STATES = 2**16  # of elements that are coupled: 16 binary ones. Beyond that, a model wants another form, like an HMM
MAX_CELLS = 2**27  # states times terms in one table, which is 1 GB
_JOINT_CELLS = 2**23  # that `jointly` may take, or as many as sampling took if that is more: 64 MB

Bounds: TypeAlias = tuple[np.ndarray, np.ndarray]


class Reading:
    """Which elements of the discrete sites each term reads, and the plans that follow from it.

    Elements are numbered through all the sites. A *reader* is a site that has terms.

    Attributes:
        shapes: of each reader's terms.
        bounds: the least and the greatest value of the elements of each discrete site.
        has_fixed_bounds: whether no site's bounds depend on another's value.
    """

    def __init__(self, graph: Graph, sites: Mapping[str, Site], names: Sequence[str]) -> None:
        outputs = graph.outputs
        dependence = Dependence(graph, [outputs[name].value for name in names])
        self.sites = sites
        self.shapes = {name: graph.types[each.terms].shape for name, each in outputs.items() if each.terms is not None}
        self._elements, self._count = numbered({name: np.ones(sites[name].shape, bool) for name in names})
        self._reads: dict[str, dict[str, list[np.ndarray]]] = {}  # by reader and site: an element for each term, or −1
        self._links: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in names}
        self._looked_up: set[str] = set()  # the sites that rows find by a code, and not by their own position
        for reader, name in itertools.product(self.shapes, names):
            for read in dependence(outputs[reader].terms).get(outputs[name].value, ()):
                of_reader = self._reads.setdefault(reader, {})
                of_reader.setdefault(name, []).append(self._element(read, name, reader))
                is_coded = bool(read.axes) and isinstance(read.axes[0], np.ndarray) and sites[name].shape[0] > 1
                if is_coded and sites[reader].is_likelihood and not sites[name].imputes:
                    self._looked_up.add(name)
        self.has_fixed_bounds = True
        self.bounds: dict[str, Bounds] = {}
        for name in names:
            self.bounds[name] = self._bounds(dependence, name)

    def _element(self, read: Read, name: str, reader: str) -> np.ndarray:
        """The element of the site `name` that each term of a reader reads, or −1.

        If a term reads a whole axis, the first element stands for it, and the rest are linked to that one in `_links`.
        """
        elements = self._elements[name]
        start = elements.min() if elements.size else 0
        of_term, of_element = slabs(read, self.shapes[reader], elements.shape)
        if any(axis is None for axis in read.axes):
            is_read = np.isin(of_element, of_term)
            self._links[name].append((elements[is_read], start + of_element[is_read]))
        return np.where(of_term >= 0, start + of_term, -1)

    def _bounds(self, dependence: Dependence, name: str) -> Bounds:
        """The widest bounds of a site's elements.

        They may depend on single elements of earlier discrete sites, as a second change point does on the first.
        That clears `has_fixed_bounds`. Bounds that depend on any other unknown are refused.
        """
        graph = dependence.graph
        variables = graph.outputs[name].bounds
        earlier = {graph.outputs[other].value: other for other in self.bounds}
        part = graph.only(variables).cut([*earlier, *graph.inputs])
        by_source = [reads for variable in variables for reads in dependence(variable).values()]
        reads_several = any(len(reads) > 1 or any(axis is None for axis in reads[0].axes) for reads in by_source)
        if reads_several or not earlier.keys() >= set(part.inputs):
            raise ModelError(
                f"{self.sites[name].where}: the bounds of a discrete parameter must be known, so that its values "
                "can be listed; give it fixed bounds, and rule values out with ppl.factor"
            )
        self.has_fixed_bounds &= not part.inputs
        choices = [self._every_value(earlier[variable]) for variable in part.inputs]
        lows, highs = zip(*(host.evaluate(part, values) for values in itertools.product(*choices)), strict=True)
        return np.min(lows, 0).astype(int), np.max(highs, 0).astype(int)

    def _every_value(self, name: str) -> list[np.ndarray]:
        """Arrays in a site's shape: low, low + 1 and so on, with each element stopping at its upper bound."""
        low, high = self.bounds[name]
        steps = range(np.max(high - low) + 1)
        return [np.broadcast_to(np.minimum(low + step, high), self.sites[name].shape) for step in steps]

    def _variables(self, names: Collection[str]) -> dict[str, DiscreteVariable]:
        """Split these sites into units that they share. Elements that one term reads are in the same unit."""
        links = [(np.zeros(0, int), np.zeros(0, int))]
        for name in names:
            links += self._links[name]
        for reads in self._reads.values():
            elements = np.broadcast_arrays(*(each for name in names for each in reads.get(name, ())))
            if len(elements) > 1:
                last = np.max(elements, 0)
                links += [(each[each >= 0], last[each >= 0]) for each in elements]
        starts, ends = map(np.concatenate, zip(*links, strict=True))
        components = connected(starts, ends, self._count)
        used = np.unique(np.concatenate([components[self._elements[name]].ravel() for name in names]))
        variables = {}
        for name in names:
            own_components = components[self._elements[name]]
            places = np.searchsorted(used, own_components)
            unit = np.asarray(places)
            rank = ranks(unit.ravel()).reshape(unit.shape)
            variables[name] = DiscreteVariable(*self.bounds[name], unit, rank, len(used))
        return variables

    def _scopes(self, variables: Mapping[str, DiscreteVariable]) -> dict[str, Scope]:
        """The scope of each site that reads any of these variables."""
        scopes: dict[str, Scope] = {}
        for reader, reads in self._reads.items():
            for name in (name for name in reads if name in variables):
                element = _any_of(reads[name])
                place = np.maximum(element - self._elements[name].min(), 0)
                scopes.setdefault(reader, {})[name] = np.where(element < 0, -1, variables[name].unit.ravel()[place])
        return scopes

    def _units_by_term(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """By reader, the unit that each term reads of some sites that share their units, or −1."""
        scopes = self._scopes(self._variables(names))
        return {name: np.broadcast_to(_any_of(scope.values()), self.shapes[name]) for name, scope in scopes.items()}

    def _units_read(self, names: Collection[str]) -> Iterator[np.ndarray]:
        """For each likelihood, the units that its observed events read."""
        for reader, units in self._units_by_term(names).items():
            site = self.sites[reader]
            if site.is_likelihood:
                is_observed = True if site.missing is None else ~site.missing
                yield units[(units >= 0) & is_observed]

    def _are_apart(self, names: Collection[str]) -> bool:
        """Whether no unit of these sites is read by two observed terms of one likelihood."""
        return all(len(np.unique(units)) == len(units) for units in self._units_read(names))

    def _is_row_level(self, name: str) -> bool:
        """Whether a site has a value for each row, and not for each group of rows. A scalar never counts."""
        if self.sites[name].is_grouped or name in self._looked_up:
            return False
        least_rows = 1 if self.sites[name].shape else 2  # a scalar that two rows read fails `_are_apart`
        return self._are_apart([name]) and any(len(units) >= least_rows for units in self._units_read([name]))

    def _are_copied(self, names: Collection[str]) -> bool:
        """Whether these sites can be copied with the weighted rows that read them.

        Some reader must have weights, and no such reader nor any of the sites may be a scalar. In each likelihood, a
        unit must be read within one row only, and the terms of a row must have the same weight, or 0.
        """
        by_reader = self._units_by_term(names)
        weighted = [reader for reader in by_reader if self.sites[reader].weights is not None]
        has_scalars = not all(self.sites[name].shape for name in names) or not all(map(self.shapes.get, weighted))
        if not weighted or has_scalars:
            return False
        for reader, units in by_reader.items():
            site = self.sites[reader]
            if not site.is_likelihood or not units.ndim:
                continue
            read = units[units >= 0]
            rows = np.nonzero(units >= 0)[0]
            unit_row_pairs = np.unique(read * len(units) + rows)  # each pair as one number
            if len(unit_row_pairs) > len(np.unique(read)):  # some unit is read in two rows
                return False
            if site.weights is not None:
                by_row = site.weights.reshape(len(units), -1)
                if ((by_row > 0) & (by_row < by_row.max(1, keepdims=True))).any():
                    return False
        return True

    def _is_copied(self, name: str) -> bool:
        """Whether each copy of a weighted row has its own value of this site.

        Copies share the value of a group, even if the group has one row. A site that rows with copies look up by a code
        could be meant either way, and is refused.
        """
        if self.sites[name].is_grouped or not self._are_copied([name]):
            return False
        if name not in self._looked_up:
            return True
        if any(self.sites[reader].has_copies for reader, reads in self._reads.items() if name in reads):
            raise ModelError(
                f"{self.sites[name].where} is looked up by weighted rows, one for each of its values, so the copies of "
                "a row may share a value or each have their own; for a group's value give it dims= from ppl.index, and "
                "for a row's own give it one entry for each row, with no lookup"
            )
        return False

    def corners(self) -> Iterator[dict[str, np.ndarray]]:
        """Values that put each whole site at one of its bounds: all low, all high, and any two at opposite ends.

        The mixed ones are left out if some bounds depend on another site, since they may then be impossible.
        """
        places = np.arange(len(self.bounds))
        bits = (len(places) - 1).bit_length() if self.has_fixed_bounds else 0
        # Any two places differ in some binary digit, so one pattern for each digit is enough.
        patterns = [np.zeros_like(places), *(places >> bit & 1 for bit in range(bits))]
        for pattern in patterns:
            for ends in pattern, 1 - pattern:
                yield {name: self.bounds[name][end] for name, end in zip(self.bounds, ends, strict=True)}

    def together(self, names: Sequence[str]) -> EliminationPlan:
        """The plan for sites that are summed out as one, given the others."""
        group = tuple(names)
        variables = self._variables(group)
        return EliminationPlan(variables, self._scopes(variables), [group], row_level=group, copied=group, largest=0)

    def jointly(self, plan: EliminationPlan) -> EliminationPlan | None:
        """A plan that sums out all of another plan's sites as one, for scoring.

        If its table would be too large, the sites that have a single unit are left out, since that unit joins all the
        units that it meets. The result is None if the table is still too large, or if weighted rows have copied sites.
        """
        with_several_units = [name for name, variable in plan.variables.items() if variable.units > 1]
        for names in filter(None, (list(plan.variables), with_several_units)):
            joint = self.together(names)
            states = math.prod(variable.states for variable in joint.variables.values())
            cells = states * max(math.prod(self.shapes[reader]) for reader in joint.scopes)
            has_copies = plan.copied and any(self.sites[reader].weights is not None for reader in joint.scopes)
            if cells <= max(_JOINT_CELLS, plan.largest) and not has_copies:
                return joint._replace(copied=(), largest=cells)
        return None

    def plan(self, names: Sequence[str]) -> EliminationPlan:
        """The plan for summing out these sites: one by one where that can be done, and otherwise all as one.

        It also settles which sites are row-level and which are copied. A plan with too large a table is refused.
        """
        row_level = tuple(name for name in names if self._is_row_level(name))
        if len(row_level) > 1 and not self._are_apart(row_level):
            row_level = ()
        copied = tuple(name for name in names if name in row_level or self._is_copied(name))
        if copied != row_level and not self._are_copied(copied):
            copied = row_level

        def planned(groups: list[Group], first: Group) -> EliminationPlan | None:
            """The plan that sums out these groups in turn, or None if no order allows that."""
            variables = {name: each for group in groups for name, each in self._variables(group).items()}
            scopes = self._scopes(variables)
            steps = elimination_steps(groups, variables, scopes, first)
            if steps is None:
                return None
            tables = [(list(scope), math.prod(self.shapes[reader])) for reader, scope in scopes.items()]
            tables += [([*group, *met], variables[group[0]].units) for group, met in steps.items()]
            largest = max((self._checked_cells(variables, *table) for table in tables), default=1)
            return EliminationPlan(variables, scopes, list(steps), row_level, copied, largest)

        # A row's own values go first, since its weight applies to their sum.
        groups = [copied] if copied else []
        groups += [(name,) for name in names if name not in copied]
        plan = planned(groups, first=copied) or planned([tuple(names)], first=())
        assert plan is not None, "sites that share their units can always be summed out"
        return plan

    def _checked_cells(self, variables: Mapping[str, DiscreteVariable], names: list[str], count: int) -> int:
        """The size of a table of so many terms at every state of these sites. One that is too large is refused."""
        states = joint_states(variables, names)
        is_coupled = len(names) > 1 or variables[names[0]].rank.any()
        if (is_coupled and states > MAX_STATES) or states * count > MAX_CELLS:
            raise ModelError(
                f"{some(self.sites[name].where for name in names)}: summing out would take over "
                f"{MAX_STATES:,} joint values, or over {MAX_CELLS:,} terms in all, since terms read several of its "
                "elements together or it has many values. Write a chain as an HMM, and a choice among many "
                "predictors with a continuous prior such as the horseshoe; narrow a count with Truncated"
            )
        return states * count


def _any_of(numbers: Iterable[np.ndarray]) -> np.ndarray:
    """The greatest of several arrays at each term, which is −1 only where all of them are."""
    return np.max(np.broadcast_arrays(*numbers), 0)
