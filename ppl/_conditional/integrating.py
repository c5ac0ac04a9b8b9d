"""Each row's *score*: its log likelihood with the unknowns integrated out, given the evidence of the other outcomes.

An *entry* is one unknown number, and a *term* the log density of one event. A *unit* is a set of entries that is
independent of the others. A *group* is a set of its discrete entries that are summed out together, and a *state* one of
their joint values.

The *nodes* of the integral are a randomly shifted lattice, mapped through a proposal and doubled until its two halves
agree. In one or two dimensions that is quadrature, and in more it is importance sampling. Rows first share the nodes of
their unit. A row whose likelihood is too narrow for those gets nodes of its own, in a *round*: a set of rows that share
no unit, and so can be integrated at once. The *pilot* is a few draws of the fit on which the method is tried first.
"""

from __future__ import annotations  # SciPy loads its parts on first use

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from ppl._conditional.batches import over_all_draws, pilot
from ppl._conditional.joint import Programs, UnitDensity, log_sum
from ppl._conditional.proposal import Proposal, Survey, survey
from ppl._conditional.units import Units, linked
from ppl._conditional.unknowns import Unknowns, sparse_flags, too_large
from ppl._language.replay import is_partial

_KOROBOV = 17797  # generates a lattice that is good at every power of 2 (Hickernell, Hong, L'Ecuyer and Lemieux 2000)
_MIN_NODES = 8  # with fewer, two halves could agree by chance
_MAX_NODES = 2048  # each is a run of the body at every draw, so with more a refit is cheaper
_CHUNK = 4  # nodes that are held at once before they are summed, which bounds the memory
_WIDTH = 0.4  # the share by which the proposal is widened, so that the integrand fades at the ends
_ROUND_COST = 100  # in nodes, and roughly: a round finds its own modes, and takes two integrals
_MAX_ROUNDS = 1000  # each compiles programs of its own, so this many take a good part of an hour
_MAX_WORK = 2e11  # evaluations of a term, which also take a good part of an hour
_HOPELESS = 0.5  # the error in the log of an integral above which it is refused; a judgement
_UNKNOWN_ERROR = 1e3  # stands for an error that is infinite or NaN, so that it can be averaged


class Integrals(NamedTuple):
    """The scores of some rows at some draws of the fit."""

    places: np.ndarray  # among the site's terms, flattened
    draws: slice
    logs: np.ndarray  # by draw and place
    errors: np.ndarray  # by place: the root mean square over these draws


class _Estimate(NamedTuple):
    """The log integrals of the units, or of some rows, from so many nodes."""

    nodes: int
    logs: np.ndarray  # by draw and by unit or row
    errors: np.ndarray  # the root mean square over the draws


class _SimpleRows(NamedTuple):
    """Terms that each read one unit, and at most one of its groups."""

    places: np.ndarray
    groups: np.ndarray  # of each; one that reads no discrete entry has its unit's group of one state


def _node(number: int, shift: np.ndarray) -> np.ndarray:
    """A node of the shifted lattice, as standard normal numbers. The first 2, 4, 8 and so on are each a lattice."""
    modulus = 2**16
    reversed_bits = int(f"{number:016b}"[::-1], 2)
    steps = np.array([reversed_bits * pow(_KOROBOV, axis, modulus) % modulus for axis in range(shift.shape[-1])])
    uniform = (steps / modulus + shift) % 1
    return scipy.special.ndtri(uniform.clip(1e-12, 1 - 1e-12))


def _at_node(density: UnitDensity, proposal: Proposal, normal: np.ndarray, rows: _SimpleRows | None) -> np.ndarray:
    """The logs of an integrand and of its normaliser at one node, stacked. An estimate is the ratio of their sums.

    A unit's normaliser is the normal density, which makes the rule exact for a normal conditional. A row's is its
    unit's density without it.
    """
    z = proposal.noise(normal)
    by_part = []
    for part, log_share in zip(proposal.parts, proposal.log_shares, strict=True):
        position = proposal.point(part, z)
        log_weight = log_share - proposal.log_density(position, z)
        if rows is None:
            log_normal = -((z**2 + math.log(2 * math.pi)) * density.units.is_real).sum(-1) / 2
            log_normaliser = log_share + log_normal - proposal.log_noise_density(z)
            by_part.append(np.broadcast_arrays(log_weight + density(position), log_normaliser))
        else:
            by_part.append(_of_rows(density, position, log_weight, rows))
    return log_sum(np.array(by_part))


def _of_rows(
    density: UnitDensity, position: np.ndarray, log_weight: np.ndarray, rows: _SimpleRows
) -> tuple[np.ndarray, np.ndarray]:
    """By draw and row, the log importance weight of the row's unit at a position: with the row's term, and without."""
    table, terms = density.tables(position)
    by_group = log_sum(table)
    without = (log_weight + density.by_unit(by_group))[:, density.units.unit_of_group[rows.groups]]
    own = np.stack([np.asarray(each).reshape(len(each), -1)[: density.size, rows.places] for each in terms])
    if len(table) > 1:  # the term is averaged over the states of its group
        log_shares = (table - by_group)[..., rows.groups]
        is_possible = table[..., rows.groups] > -np.inf
        own = np.where(is_possible, own + log_shares, -np.inf)
    return np.fmax(without + log_sum(own), -np.inf), without


def _estimates(
    density: UnitDensity, modes: Survey, generator: np.random.Generator, rows: _SimpleRows | None = None
) -> Iterator[_Estimate]:
    """Estimates of the units' integrals, or else of these rows' scores, each from twice as many nodes as the last.

    The error of each is half the difference between the logs from its two halves.
    """
    proposal = Proposal(density, modes, _WIDTH)
    shift = generator.uniform(size=(density.size, *density.units.is_real.shape))

    def log_ratio(sums: np.ndarray) -> np.ndarray:
        return sums[0] - sums[1]

    def summed(start: int, stop: int) -> np.ndarray:
        """The sum of `_at_node` over these nodes, in logs."""
        held: list[np.ndarray] = []
        for number in range(start, stop):
            held.append(_at_node(density, proposal, _node(number, shift), rows))
            if len(held) > _CHUNK:
                held = [log_sum(np.array(held))]
        return log_sum(np.array(held))

    if not density.units.dimension:  # the sum over states is exact
        logs = log_ratio(summed(0, 1))
        yield _Estimate(1, logs, np.zeros(logs.shape[1]))
        return
    count = _MIN_NODES // 2
    old = summed(0, count)
    while count < _MAX_NODES:
        new = summed(count, 2 * count)
        # If both halves are 0, the difference is NaN. For a unit that is exact: it is impossible. For a row the error
        # is unknown, since a narrow likelihood may lie between the nodes.
        difference = np.nan_to_num(log_ratio(old) - log_ratio(new), nan=0 if rows is None else _UNKNOWN_ERROR)
        difference = difference.clip(-_UNKNOWN_ERROR, _UNKNOWN_ERROR)
        count *= 2
        old = log_sum(np.array([old, new]))
        yield _Estimate(count, log_ratio(old), np.sqrt((difference**2).mean(0)) / 2)


def _rounds(units_read: scipy.sparse.csr_array) -> Iterator[np.ndarray]:
    """Split rows into sets in which no two read the same unit, from flags by row and unit.

    Each set takes the remaining rows that come first in all of their units.
    """
    left = np.arange(units_read.shape[0])
    while len(left):
        links = units_read[left].tocoo()
        first_row = np.full(units_read.shape[1], len(left))
        np.minimum.at(first_row, links.col, links.row)
        must_wait = np.zeros(len(left), bool)
        must_wait[links.row[first_row[links.col] < links.row]] = True
        yield left[~must_wait]
        left = left[must_wait]


def _round_count(units_read: scipy.sparse.csr_array) -> int:
    """About how many rounds these rows take: the most that read one unit."""
    return int(units_read.sum(0).max())


@dataclass
class Marginal:
    """The terms of one site with the unknowns integrated out, at each of a fit's `count` draws.

    A row is given by its place among the site's terms, flattened.
    """

    unknowns: Unknowns
    name: str
    weights: np.ndarray  # of the evidence, by term
    count: int
    seed: Sequence[int]

    def _reads(self, places: np.ndarray) -> scipy.sparse.csr_array:
        """Flags by row and entry."""
        return self.unknowns.parents[self.unknowns.terms[self.name].ravel()[places]]

    def reading(self, places: np.ndarray) -> np.ndarray:
        """Those of these rows that read any unknown."""
        return places[self._reads(places).sum(1) > 0]

    def labels_read(self, places: np.ndarray, label_of_entry: np.ndarray) -> scipy.sparse.csr_array:
        """Flags by row and label, such as a unit's number, for whether the row reads an entry that has the label."""
        reads = self._reads(places).tocoo()
        labels = label_of_entry[reads.col]
        shape = len(places), label_of_entry.max(initial=0) + 1
        return sparse_flags(reads.row[labels >= 0], labels[labels >= 0], shape)

    def units_read(self, places: np.ndarray) -> scipy.sparse.csr_array:
        """Flags by row and unit."""
        is_evidence = self.weights > 0
        needed = self.unknowns.ancestors(is_evidence | self.unknowns.terms_at(self.name, places))
        return self.labels_read(places, linked(self.unknowns, is_evidence, needed).of_entry)

    def integrals(self, places: np.ndarray, tolerance: float) -> Iterator[Integrals]:
        """The scores of rows that read some unknown, each to within `tolerance` where that can be had.

        Rows that would take too many rounds, or too much work, are refused.
        """
        if not len(places):
            return
        units_read = self.units_read(places)
        with np.errstate(all="ignore"):
            is_served, served = self._on_shared_nodes(places, units_read, tolerance)
        rounds = _round_count(units_read[~is_served])
        work = rounds * _ROUND_COST * self.count * self.unknowns.terms[self.name].size
        if rounds > _MAX_ROUNDS or work > _MAX_WORK:
            sites = self.unknowns.sites_of(self._reads(places).sum(0) > 0)
            raise too_large(sites, f"{rounds:,} rows of one unit would each need an integral over all the rows")
        yield from served
        for chosen in _rounds(units_read[~is_served]):
            yield from Round(self, places[~is_served][chosen], tolerance).integrals()

    def _on_shared_nodes(
        self, places: np.ndarray, units_read: scipy.sparse.csr_array, tolerance: float
    ) -> tuple[np.ndarray, Iterator[Integrals]]:
        """Flags for the rows that can be scored accurately on their units' shared nodes, and those rows' scores.

        The count of nodes is chosen on the pilot, for the least cost together with the rounds that the other rows then
        need.
        """
        units = Units(self.unknowns, self.weights, self.unknowns.terms_at(self.name, places))
        is_simple, groups = self._simple_rows(places, units)
        is_served = np.zeros(len(places), bool)
        takes_one_round = units.dimension and _round_count(units_read) == 1
        if units.size_problem() or not is_simple.any() or takes_one_round:
            return is_served, iter(())

        programs = Programs(units, self.count, self.seed, self.name)
        modes = survey(programs)
        rows = _SimpleRows(places[is_simple], groups[is_simple])
        nodes = 0
        least_cost = _ROUND_COST * _round_count(units_read)
        for estimate in _estimates(pilot(programs), modes, np.random.default_rng(self.seed), rows):
            is_accurate = is_simple.copy()
            is_accurate[is_simple] = estimate.errors <= tolerance
            cost = estimate.nodes + _ROUND_COST * _round_count(units_read[~is_accurate])
            if cost < least_cost:
                nodes = estimate.nodes
                least_cost = cost
                is_served = is_accurate
            if 2 * estimate.nodes >= least_cost:
                break
        rows = _SimpleRows(places[is_served], groups[is_served])

        def work(density: UnitDensity, generator: np.random.Generator) -> _Estimate:
            return next(each for each in _estimates(density, modes, generator, rows) if each.nodes == nodes)

        batches = over_all_draws(programs, work) if nodes else ()
        return is_served, (Integrals(rows.places, draws, found.logs, found.errors) for draws, found in batches)

    def _simple_rows(self, places: np.ndarray, units: Units) -> tuple[np.ndarray, np.ndarray]:
        """Flags for the rows that read one unit and at most one group; and for those, the group that each is in."""
        units_read = self.labels_read(places, units.unit_of_entry)
        groups_read = self.labels_read(places, units.group_of_entry)
        is_simple = (units_read.sum(1) == 1) & (groups_read.sum(1) <= 1)
        unit = units_read @ np.arange(units_read.shape[1])
        group = groups_read @ np.arange(groups_read.shape[1])
        last_group_of_unit = len(units.states) - units.count + unit
        return is_simple, np.where(groups_read.sum(1), group, last_group_of_unit)


class Round:
    """Rows that share no unit. The score of each is the ratio of its units' integral with it to that without."""

    def __init__(self, marginal: Marginal, places: np.ndarray, tolerance: float) -> None:
        self._marginal = marginal
        self._places = places
        self._tolerance = tolerance
        unknowns = marginal.unknowns
        wanted = unknowns.terms_at(marginal.name, places)
        self._with = Units(unknowns, marginal.weights + wanted, wanted)
        self._without = Units(unknowns, marginal.weights, wanted)

    def integrals(self) -> Iterator[Integrals]:
        """The scores of the rows, a batch of draws at a time."""
        marginal = self._marginal
        programs = Programs(self._with, marginal.count, marginal.seed)
        numerators = self._log_integrals(programs)
        if self._is_normalised_without():
            yield from numerators
            return
        others = Programs(self._without, marginal.count, marginal.seed)
        others.batch = programs.batch
        for above, below in zip(numerators, self._log_integrals(others), strict=True):
            yield above._replace(logs=above.logs - below.logs, errors=np.hypot(above.errors, below.errors))

    def _is_normalised_without(self) -> bool:
        """Whether the integral without the rows is just 1.

        It is if the units have no other evidence, and no event of theirs is partly known, as a continued series is.
        """
        unknowns = self._marginal.unknowns
        needed = unknowns.by_site(self._without.needed)
        continues_an_event = any(is_partial(flags, unknowns.sites[name]) for name, flags in needed.items())
        return not self._without.has_evidence and not continues_an_event

    def _log_integrals(self, programs: Programs) -> Iterator[Integrals]:
        """For each row, the log integral of the units that it reads. It refuses if the pilot's error is hopeless."""
        units_read = self._marginal.labels_read(self._places, programs.units.unit_of_entry)

        def work(density: UnitDensity, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            for estimate in _estimates(density, modes, generator):
                if estimate.errors.max() <= self._tolerance:
                    break
            return (units_read @ estimate.logs.T).T, np.sqrt(units_read @ estimate.errors**2)

        with np.errstate(all="ignore"):
            modes = survey(programs)
            _, errors = work(pilot(programs), np.random.default_rng(programs.seed))
        if errors.max() > _HOPELESS:
            raise programs.units.refusal("their conditional is far from normal")
        return (Integrals(self._places, draws, *found) for draws, found in over_all_draws(programs, work))
