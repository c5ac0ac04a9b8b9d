"""Split the unknowns into independent units, and the discrete ones of a unit into groups that are summed apart."""

from __future__ import annotations  # SciPy loads its parts on first use

import numpy as np
import scipy

from ppl._conditional.unknowns import Unknowns, too_large
from ppl._language.interpreter import along_first
from ppl._utils.arrays import is_traced

MAX_DIMENSION = 200  # the continuous coordinates of a unit
_MAX_STATES, _MAX_MIXED_STATES = 2**14, 2**8  # of a group, in a unit without continuous coordinates and with them


def components(
    reads: scipy.sparse.csr_array, terms: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Number the sets of these entries that these terms connect: by term, by entry, and in all. The rest have −1."""
    links = reads[terms][:, entries].tocoo()
    rows, size = links.shape[0], sum(links.shape)
    labels = scipy.sparse.csgraph.connected_components(
        scipy.sparse.coo_array((links.data, (links.row, rows + links.col)), (size, size)), False
    )[1]
    used = np.unique(labels[rows:])
    numbers = np.full(size, -1)
    numbers[used] = np.arange(len(used))
    by_term, by_entry = np.full(len(terms), -1), np.full(len(entries), -1)
    by_term[terms], by_entry[entries] = numbers[labels[:rows]], numbers[labels[rows:]]
    return by_term, by_entry, len(used)


def ranks(labels: np.ndarray) -> np.ndarray:
    """How many equal labels come before each."""
    order, found = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    found[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return found


def linked(unknowns: Unknowns, evidence: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The `components` of the evidence and the priors, over what the evidence and the wanted terms depend on."""
    needed = unknowns.ancestors(evidence | wanted)
    return components(unknowns.priors + unknowns.parents, evidence | (unknowns.priors @ needed), needed)


class Units:
    """The units that the `wanted` terms read, under evidence of these `weights` by term.

    Each term belongs to one group. A unit has a last group, of one state, for the terms that read nothing discrete.
    """

    def __init__(self, unknowns: Unknowns, weights: np.ndarray, wanted: np.ndarray) -> None:
        self.unknowns, reads = unknowns, unknowns.priors + unknowns.parents
        evidence = (weights > 0) & (unknowns.parents @ np.ones(unknowns.count, bool))
        by_term, by_entry, _ = linked(unknowns, evidence, wanted)
        kept = np.unique(by_entry[unknowns.parents.T @ wanted])
        self.needed, is_active = np.isin(by_entry, kept), np.isin(by_term, kept)
        self.unit_of_entry = np.where(self.needed, np.searchsorted(kept, by_entry), -1)
        self.count = len(kept)
        self.weights = is_active * np.where(evidence, weights, 1)
        self.has_evidence = bool((evidence & is_active).any())

        discrete = {name: flags for name, flags in unknowns.flags.items() if name in unknowns.bounds}
        self.is_discrete = unknowns.by_entry(discrete) & self.needed
        groups, self.group_of_entry, summed = components(reads, is_active, self.is_discrete)
        self.group_of_term = np.where(is_active & (groups < 0), summed + np.searchsorted(kept, by_term), groups)
        self.unit_of_group = np.append(np.zeros(summed, int), np.arange(self.count))
        self.unit_of_group[self.group_of_entry[self.is_discrete]] = self.unit_of_entry[self.is_discrete]
        self._place_coordinates()
        self._list_states()

    def _place_coordinates(self) -> None:
        """`places` has, for each continuous coordinate of a site, its place in a table by unit and rank, or −1."""
        unknowns, units = self.unknowns, {}
        for site in unknowns.sites_of(self.needed & ~self.is_discrete):
            own = np.append(self.unit_of_entry, -1)[unknowns.entries[site.name]]
            shape = unknowns.matched.layout.coordinates.shapes.get(site.name, site.shape)
            if shape != site.shape:
                by_event = own.reshape(*site.batch_shape, -1).max(-1)
                own = np.broadcast_to(along_first(np.asarray(by_event), len(shape)), shape)
            units[site.name] = own
        flat = np.concatenate([np.zeros(0, int), *(each.ravel() for each in units.values())])
        sizes = np.bincount(flat[flat >= 0], minlength=self.count)
        self.dimension = int(sizes.max(initial=0))
        self.is_real = np.arange(self.dimension) < sizes[:, None]
        places = np.where(flat < 0, -1, flat * self.dimension + ranks(flat))
        parts = np.split(places, np.cumsum([each.size for each in units.values()]))
        self.places = {name: part.reshape(units[name].shape) for name, part in zip(units, parts, strict=False)}

    def _list_states(self) -> None:
        """A group's state is a number whose digits are the values of its entries."""
        unknowns, bounds = self.unknowns, np.zeros((2, self.unknowns.count + 1))
        layout = unknowns.matched.layout
        for site in unknowns.sites_of(self.is_discrete):
            own = layout.reading.bounds[site.name] if site.kind == "param" else unknowns.bounds[site.name]
            for row, bound in zip(bounds, own, strict=True):
                row[unknowns.entries[site.name]] = np.nan if bound is None or is_traced(bound) else bound
        self.low, high = bounds[:, :-1][:, self.is_discrete]
        self.base, self.groups = high - self.low + 1, self.group_of_entry[self.is_discrete]
        self.stride, self.states = np.ones(len(self.low)), np.ones(len(self.unit_of_group))
        rank = ranks(self.groups)
        for digit in range(min(rank.max(initial=-1) + 1, 64)):
            chosen = rank == digit
            self.stride[chosen] = self.states[self.groups[chosen]]
            self.states[self.groups[chosen]] *= self.base[chosen]

    def discrete_values(self, states: np.ndarray) -> np.ndarray:
        """The values of the discrete entries, where the last axis has each group's state."""
        return self.low + states[..., self.groups] // self.stride % self.base

    def size_problem(self) -> str | None:
        if self.dimension > MAX_DIMENSION:
            return f"{self.dimension:,} of them depend on each other, and the limit is {MAX_DIMENSION}"
        limit = _MAX_MIXED_STATES if self.dimension else _MAX_STATES
        return None if (self.states <= limit).all() else f"some have more than {limit:,} joint values"

    def require_small(self) -> None:
        if problem := self.size_problem():
            raise too_large(self.unknowns.sites_of(self.needed), problem)
