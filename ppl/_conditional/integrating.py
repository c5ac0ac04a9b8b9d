"""Each row's likelihood with the unknowns integrated out, given the evidence of the other outcomes.

The rule is a randomly shifted lattice, mapped through a proposal and doubled until its two halves agree. In one or two
dimensions that is quadrature, and in more it is importance sampling. Rows first share the nodes of their unit. One
whose likelihood is too narrow for those gets nodes of its own, in a round of rows that share no unit.
"""

from __future__ import annotations  # SciPy loads its parts on first use

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from ppl._conditional.batches import in_batches, pilot
from ppl._conditional.joint import Programs, UnitDensity, log_sum
from ppl._conditional.proposal import Proposal, Survey, survey
from ppl._conditional.units import Units, linked
from ppl._conditional.unknowns import Unknowns, too_large
from ppl._fit.replaying import Arrays
from ppl._language.replay import is_partial

_KOROBOV = 17797  # generates a lattice that is good at every power of 2 (Hickernell, Hong, L'Ecuyer and Lemieux 2000)
_MIN_NODES, _MAX_NODES, _CHUNK = 8, 2048, 4
_WIDTH = 0.4  # by which the proposal is widened, so that the integrand fades at the ends
_ROUND_COST = 100  # in nodes
_MAX_WORK, _MAX_ROUNDS = 2e11, 1000  # the first counts evaluations of a term
_HOPELESS = 0.5  # an error in the log of an integral

Work = Callable[[UnitDensity, np.random.Generator], tuple[np.ndarray, np.ndarray]]


class Integrals(NamedTuple):
    places: np.ndarray  # among the site's terms, flattened
    draws: slice
    logs: np.ndarray  # by draw and place
    errors: np.ndarray  # by place: the root mean square over these draws


class Rows(NamedTuple):
    """Terms that each read one unit, and at most one of its groups."""

    places: np.ndarray
    groups: np.ndarray


def _node(number: int, dimension: int, shift: np.ndarray) -> np.ndarray:
    """A quadrature node, in the order in which each power of 2 of them is a lattice, as standard normal numbers."""
    reversed_bits = int(f"{number:016b}"[::-1], 2)
    steps = np.array([reversed_bits * pow(_KOROBOV, axis, 2**16) % 2**16 for axis in range(dimension)]) / 2**16
    return scipy.special.ndtri(((steps + shift) % 1).clip(1e-12, 1 - 1e-12))


def _weighed(joint: UnitDensity, proposal: Proposal, normal: np.ndarray, rows: Rows | None) -> list[np.ndarray]:
    """At one node, the logs of an integrand and of its normaliser.

    For a unit that is the normal density, which makes the rule exact for a normal conditional. For rows it is the
    unit's density without them.
    """
    z, found = proposal.noise(normal), []
    log_noise = proposal.log_noise_density(z)
    for part, log_share in zip(proposal.parts, proposal.log_shares, strict=True):
        position = proposal.point(part, z)
        log_weight = log_share - proposal.log_density(position, z)
        if rows is None:
            log_normal = -((z**2 + math.log(2 * math.pi)) * joint.units.is_real).sum(-1) / 2
            found.append([log_weight + joint(position), log_share + log_normal - log_noise])
            continue
        table, terms = joint.tables(position)
        by_group = log_sum(table)
        log_weight = (log_weight + joint.by_unit(by_group))[:, joint.units.unit_of_group[rows.groups]]
        own = np.stack([np.asarray(each).reshape(len(each), -1)[: joint.size, rows.places] for each in terms])
        if len(table) > 1:
            own = np.where(table[..., rows.groups] > -np.inf, own + (table - by_group)[..., rows.groups], -np.inf)
        found.append([np.fmax(log_weight + log_sum(own), -np.inf), log_weight])
    return [log_sum(np.stack(each)) if len(each) > 1 else each[0] for each in zip(*found, strict=True)]


def _ladder(
    joint: UnitDensity, modes: Survey, generator: np.random.Generator, rows: Rows | None = None
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Ever more nodes; with the log integrals, of the units or the rows, and their errors."""
    proposal, shape = Proposal(joint, modes, _WIDTH), (joint.size, *joint.units.is_real.shape)
    shift = generator.uniform(size=shape)
    if not joint.units.dimension:
        logs = np.subtract(*_weighed(joint, proposal, shift, rows))
        yield 1, logs, np.zeros(logs.shape[1])
        return

    def summed(start: int, stop: int) -> np.ndarray:
        total: Any = -np.inf
        for first in range(start, stop, _CHUNK):
            nodes = (_node(number, shape[-1], shift) for number in range(first, first + _CHUNK))
            chunk = [_weighed(joint, proposal, node, rows) for node in nodes]
            total = log_sum(np.array(chunk if first == start else [total, *chunk]))
        return total

    count, old = _MIN_NODES // 2, summed(0, _MIN_NODES // 2)
    while count < _MAX_NODES:
        new = summed(count, 2 * count)
        missing_mask = np.nan_to_num(np.subtract(*old) - np.subtract(*new), nan=0 if rows is None else 1e3).clip(
            -1e3, 1e3
        )
        count, old = 2 * count, log_sum(np.array([old, new]))
        yield count, np.subtract(*old), np.sqrt((missing_mask**2).mean(0)) / 2


def _rounds(touched: scipy.sparse.csr_array) -> Iterator[np.ndarray]:
    """Sets of rows, of which no two touch the same unit."""
    left = np.arange(touched.shape[0])
    while len(left):
        links = touched[left].tocoo()
        first = np.full(touched.shape[1], len(left))
        np.minimum.at(first, links.col, links.row)
        waits = np.zeros(len(left), bool)
        waits[links.row[first[links.col] < links.row]] = True
        yield left[~waits]
        left = left[waits]


class Marginal:
    """The terms of one site, under evidence of these `weights` by term, at `count` draws."""

    def __init__(self, unknowns: Unknowns, name: str, weights: np.ndarray, count: int, seed: Any) -> None:
        self.unknowns, self._name, self.weights, self.count, self.seed = unknowns, name, weights, count, seed
        self._terms = unknowns.terms[name].ravel()

    def flags(self, places: np.ndarray) -> np.ndarray:
        flags = np.zeros(self.unknowns.term_count, bool)
        flags[self._terms[places]] = True
        return flags

    def touched(self, places: np.ndarray, label_of_entry: np.ndarray) -> scipy.sparse.csr_array:
        """Flags by row, which labels the entries that it reads have."""
        reads = self.unknowns.parents[self._terms[places]].tocoo()
        rows, labels = reads.row[label_of_entry[reads.col] >= 0], label_of_entry[reads.col]
        shape = len(places), label_of_entry.max(initial=0) + 1
        return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, labels[labels >= 0])), shape)

    def units_read(self, places: np.ndarray) -> scipy.sparse.csr_array:
        return self.touched(places, linked(self.unknowns, self.weights > 0, self.flags(places))[1])

    def reading(self, places: np.ndarray) -> np.ndarray:
        """The rows that read any unknown."""
        return places[self.unknowns.parents[self._terms[places]] @ np.ones(self.unknowns.count, bool)]

    def integrals(self, places: np.ndarray, tolerance: float) -> Iterator[Integrals]:
        """The integrals of rows that read some unknown, each to within this error in its log where that can be had."""
        if not len(places):
            return
        touched = self.units_read(places)
        with np.errstate(all="ignore"):
            is_shared, shared = self._on_shared_nodes(places, touched, tolerance)
        rounds = int(touched[~is_shared].sum(0).max())
        if rounds > _MAX_ROUNDS or rounds * _ROUND_COST * self.count * len(self._terms) > _MAX_WORK:
            sites = self.unknowns.sites_of(self.unknowns.parents.T @ self.flags(places))
            raise too_large(sites, f"{rounds:,} rows of one unit would each need an integral over all the rows")
        yield from shared
        for chosen in _rounds(touched[~is_shared]):
            yield from Round(self, places[~is_shared][chosen], tolerance).integrals()

    def _on_shared_nodes(
        self, places: np.ndarray, touched: scipy.sparse.csr_array, tolerance: float
    ) -> tuple[np.ndarray, Iterator[Integrals]]:
        """Which rows those serve, and their integrals. Nodes are added while they cost less than the rounds left."""
        units, is_served = Units(self.unknowns, self.weights, self.flags(places)), np.zeros(len(places), bool)
        own_units, own_groups = (self.touched(places, each) for each in (units.unit_of_entry, units.group_of_entry))
        is_simple = (own_units.sum(1) == 1) & (own_groups.sum(1) <= 1)
        if units.size_problem() or not is_simple.any() or (units.dimension and touched.sum(0).max() == 1):
            return is_served, iter(())
        last_groups = len(units.states) - units.count + own_units @ np.arange(own_units.shape[1])
        groups = np.where(own_groups.sum(1), own_groups @ np.arange(own_groups.shape[1]), last_groups)
        programs = Programs(units, self.count, self.seed, self._name)
        modes, rows = survey(programs, self.seed), Rows(places[is_simple], groups[is_simple])
        nodes, least = 0, _ROUND_COST * touched.sum(0).max()
        for count, _, errors in _ladder(pilot(programs), modes, np.random.default_rng(self.seed), rows):
            flags = is_simple.copy()
            flags[is_simple] = errors <= tolerance
            if (cost := count + _ROUND_COST * touched[~flags].sum(0).max()) < least:
                nodes, least, is_served = count, cost, flags
            if 2 * count >= least:
                break
        rows = Rows(places[is_served], groups[is_served])

        def work(joint: UnitDensity, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            return next(each[1:] for each in _ladder(joint, modes, generator, rows) if each[0] == nodes)

        batches = in_batches(programs, work, self.seed) if nodes else ()
        return is_served, (Integrals(rows.places, draws, *found) for draws, found in batches)


class Round:
    """Rows that share no unit. The score of each is the ratio of its units' integral with it to that without."""

    def __init__(self, marginal: Marginal, places: np.ndarray, tolerance: float) -> None:
        self._marginal, self.places, self._tolerance = marginal, places, tolerance
        unknowns, weights, wanted = marginal.unknowns, marginal.weights, marginal.flags(places)
        without = Units(unknowns, weights, wanted)
        is_continued = any(
            is_partial(flags, unknowns.sites[n]) for n, flags in unknowns.by_site(without.needed).items()
        )
        self._with = self._prepared(Units(unknowns, weights + wanted, wanted))
        batch = self._with[0].batch
        self._without = self._prepared(without, batch) if without.has_evidence or is_continued else None

    def _prepared(self, units: Units, batch: int | None = None) -> tuple[Programs, Work]:
        marginal = self._marginal
        programs = Programs(units, marginal.count, marginal.seed)
        programs.batch = batch or programs.batch
        touched = marginal.touched(self.places, units.unit_of_entry)

        def work(joint: UnitDensity, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            for _, logs, errors in _ladder(joint, modes, generator):  # noqa: B007
                if errors.max() <= self._tolerance:
                    break
            return (touched @ logs.T).T, np.sqrt(touched @ errors**2)

        with np.errstate(all="ignore"):
            modes = survey(programs, marginal.seed)
            if work(pilot(programs), np.random.default_rng(marginal.seed))[1].max() > _HOPELESS:
                raise too_large(marginal.unknowns.sites_of(units.needed), "their conditional is far from normal")
        return programs, work

    def integrals(self, values: Arrays | None = None) -> Iterator[Integrals]:
        """The integrals at the fit's draws, or at these in their place."""

        def batches(programs: Programs, work: Work) -> Iterator[tuple[slice, tuple[np.ndarray, np.ndarray]]]:
            programs.values = values or programs.matched.values
            return in_batches(programs, work, self._marginal.seed)

        below = batches(*self._without) if self._without else itertools.repeat((None, (0, 0)))
        for (draws, (logs, errors)), (_, (divisors, more)) in zip(batches(*self._with), below, strict=False):
            yield Integrals(self.places, draws, logs - divisors, np.hypot(errors, more))
