"""Split the unknowns into independent units, and the discrete ones of a unit into groups that are summed apart.

An *entry* is one unknown number, and a *term* the log density of one event. A term *reads* the entries that it depends
on, and is *evidence* if it is conditioned on. Two entries are in one *unit* if a chain of terms connects them.
"""

from typing import NamedTuple

import numpy as np

from ppl._conditional.unknowns import Unknowns, too_large
from ppl._language.interpreter import along_first
from ppl._language.reads import connected, ranks
from ppl._utils.arrays import is_traced
from ppl._utils.errors import ModelError

# Each limit keeps the work at one draw of the fit to some thousands of runs of the body. A curvature takes two
# gradients for each coordinate, and every density or gradient takes one run for each state.
MAX_DIMENSION = 200  # the continuous coordinates of a unit
_MAX_STATES = 2**14  # of a group, where there are no continuous coordinates
_MAX_MIXED_STATES = 2**8  # and where there are


class Components(NamedTuple):
    """Sets of entries that terms connect, numbered from 0. A term or an entry that is in none has −1."""

    of_term: np.ndarray
    of_entry: np.ndarray
    total: int


def components(unknowns: Unknowns, terms: np.ndarray, entries: np.ndarray) -> Components:
    """The sets of the flagged entries that the flagged terms connect."""
    links = (unknowns.priors + unknowns.parents)[terms][:, entries].tocoo()
    term_count, entry_count = links.shape
    labels = connected(links.row, term_count + links.col, term_count + entry_count)  # terms are the first nodes
    with_entries = np.unique(labels[term_count:])
    numbers = np.full(len(labels), -1)
    numbers[with_entries] = np.arange(len(with_entries))
    by_node = numbers[labels]
    of_term = np.full(len(terms), -1)
    of_term[terms] = by_node[:term_count]
    of_entry = np.full(len(entries), -1)
    of_entry[entries] = by_node[term_count:]
    return Components(of_term, of_entry, len(with_entries))


def linked(unknowns: Unknowns, evidence: np.ndarray, needed: np.ndarray) -> Components:
    """The sets of the needed entries that their own priors and the evidence connect."""
    return components(unknowns, evidence | (unknowns.priors @ needed), needed)


class Units:
    """The independent sets of unknowns that the `wanted` terms read, under evidence of these `weights` by term.

    Within a unit, the discrete entries that terms connect form a *group*, whose joint values are its *states*. Each
    term belongs to one group. The last `count` groups, one for each unit, have a single state, and hold the terms that
    read no discrete entry.

    Attributes:
        count: of the units.
        needed: flags by entry, for those that are in some unit.
        weights: by term, for the evidence and the priors of the units, and 0 for any other.
        dimension: the most continuous coordinates that a unit has. A position is a table by unit and coordinate.
        is_real: flags in that table, for the coordinates that are not padding.
        places: by continuous site, the flat place in that table of each of its coordinates, or −1.
        states: by group, how many it has.
    """

    def __init__(self, unknowns: Unknowns, weights: np.ndarray, wanted: np.ndarray) -> None:
        self.unknowns = unknowns
        is_evidence = (weights > 0) & (unknowns.parents.sum(1) > 0)
        every = linked(unknowns, is_evidence, unknowns.ancestors(is_evidence | wanted))
        kept = np.unique(every.of_entry[unknowns.parents.T @ wanted])
        is_active = np.isin(every.of_term, kept)
        self.count = len(kept)
        self.needed = np.isin(every.of_entry, kept)
        self.unit_of_entry = np.where(self.needed, np.searchsorted(kept, every.of_entry), -1)
        self.weights = is_active * np.where(is_evidence, weights, 1)
        self.has_evidence = bool((is_evidence & is_active).any())

        self.is_discrete = unknowns.entries_of(unknowns.bounds) & self.needed
        groups = components(unknowns, is_active, self.is_discrete)
        last_group_of_term = groups.total + np.searchsorted(kept, every.of_term)
        self.group_of_term = np.where(is_active & (groups.of_term < 0), last_group_of_term, groups.of_term)
        self.group_of_entry = groups.of_entry
        self.unit_of_group = np.append(np.zeros(groups.total, int), np.arange(self.count))
        self.unit_of_group[groups.of_entry[self.is_discrete]] = self.unit_of_entry[self.is_discrete]
        self._place_coordinates()
        self._list_states()

    def _place_coordinates(self) -> None:
        """Lay the continuous coordinates out in a table by unit, and set `dimension`, `is_real` and `places`."""
        unknowns = self.unknowns
        by_site = {}  # the unit of each coordinate, or −1
        for site in unknowns.sites_of(self.needed & ~self.is_discrete):
            units = np.append(self.unit_of_entry, -1)[unknowns.entries[site.name]]
            shape = unknowns.matched.layout.coordinates.shapes.get(site.name, site.shape)
            if shape != site.shape:  # as for a simplex, whose coordinates belong to whole events
                by_event = np.asarray(units.max(site.event_axes))
                units = np.broadcast_to(along_first(by_event, len(shape)), shape)
            by_site[site.name] = units
        flat = np.concatenate([np.zeros(0, int), *(units.ravel() for units in by_site.values())])
        sizes = np.bincount(flat[flat >= 0], minlength=self.count)
        self.dimension = int(sizes.max(initial=0))
        self.is_real = np.arange(self.dimension) < sizes[:, None]
        places = np.where(flat < 0, -1, flat * self.dimension + ranks(flat))
        self.places = {}
        for name, units in by_site.items():
            self.places[name] = places[: units.size].reshape(units.shape)
            places = places[units.size :]

    def _list_states(self) -> None:
        """Set `states`, and the least value, base and stride by which `discrete_values` decodes a state.

        A group's state is a number whose digits are its entries' values. Entries of 2 and 3 values give 6 states, with
        the strides 1 and 2.
        """
        unknowns = self.unknowns
        ends = np.zeros((2, unknowns.count + 1))  # the least and the greatest value by entry, and a place for −1
        for site in unknowns.sites_of(self.is_discrete):
            known = unknowns.matched.layout.reading.bounds if site.kind == "param" else unknowns.bounds
            for row, bound in zip(ends, known[site.name], strict=True):
                # A bound that is not known makes the count of states NaN, which is within no limit.
                row[unknowns.entries[site.name]] = np.nan if bound is None or is_traced(bound) else bound
        self._low, high = ends[:, :-1][:, self.is_discrete]
        self._base = high - self._low + 1
        self._groups = self.group_of_entry[self.is_discrete]
        self._stride = np.ones(len(self._low))
        self.states = np.ones(len(self.unit_of_group))
        digits = ranks(self._groups)
        for digit in range(min(digits.max(initial=-1) + 1, 64)):  # with more digits it is far too large anyway
            chosen = digits == digit
            self._stride[chosen] = self.states[self._groups[chosen]]
            self.states[self._groups[chosen]] *= self._base[chosen]

    def discrete_values(self, states: np.ndarray) -> np.ndarray:
        """The values of the discrete entries, from an array whose last axis has each group's state."""
        return self._low + states[..., self._groups] // self._stride % self._base

    def size_problem(self) -> str | None:
        """Why the units are too large to be worked with, if they are."""
        if self.dimension > MAX_DIMENSION:
            return f"{self.dimension:,} of them depend on each other, and the limit is {MAX_DIMENSION}"
        limit = _MAX_MIXED_STATES if self.dimension else _MAX_STATES
        return None if (self.states <= limit).all() else f"some have more than {limit:,} joint values"

    def refusal(self, cause: str) -> ModelError:
        """The error that says why these unknowns cannot be inferred."""
        return too_large(self.unknowns.sites_of(self.needed), cause)
