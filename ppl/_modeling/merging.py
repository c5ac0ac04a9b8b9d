"""Rewrite each large likelihood so that it pays for its distinct rows, or else runs through them in blocks.

In order of preference: the reduction that its family declares, the merging of equal rows, and blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import PyTree
from ppl._compiler import affine
from ppl._compiler.affine import Formula, Product, Values
from ppl._compiler.blocks import Hardware, RowSum, count_parts, row_sum
from ppl._compiler.cells import Cells, find_cells
from ppl._compiler.graph import PLAIN_CALLS, Graph, trace
from ppl._compiler.least_squares import least_squares, sum_of_squares
from ppl._compiler.lookups import folded, with_formulas
from ppl._compiler.rows import RowFunction, Rows
from ppl._errors import warn
from ppl._memory import release_copies
from ppl._modeling.interpreter import Site
from ppl._target import Notes, Rewritten
from ppl.distributions._base import Reduction, Squares, Sufficient
from ppl.special._elementary import times

MIN_ROWS = 2000  # with fewer, the rewriting takes longer than it saves
_WIDE = 2**16
_GAIN = 2  # the least by which merging must divide the work
_CACHED_NUMBERS = 2**15  # so few need no blocks
_MATRIX_COLUMNS, _CACHED_MATRIX = 16, 2**21  # a wide matrix is quicker read twice from the outer cache than copied


class Likelihood(NamedTuple):
    """A large site, as it is traced; in a graph, its slots."""

    total: Any
    terms: Any  # before any weights
    arguments: list[tuple[Any, ...]]  # of each part of its reduction


class Outcome(NamedTuple):
    """What is known of it."""

    shape: tuple[int, ...]  # of its terms
    weights: np.ndarray  # which broadcast to that, with 0 for a missing one
    reduction: list[Reduction]


def is_large(site: Site, largest: int) -> bool:
    """`largest` is the size of the model's largest array of data. Fewer rows count as many if they may be that wide."""
    return max(site.batch_shape, default=0) >= (MIN_ROWS // 4 if largest >= _WIDE else MIN_ROWS)


def declared(site: Site) -> tuple[Likelihood, Outcome]:
    terms, total = site.terms_and_total()
    is_plain = not (site.completed is not None and site.absent.any())
    weights = np.ones(()) if site.weights is None else site.weights
    weights = weights * ~site.missing if site.missing is not None and is_plain else weights
    reduction = []
    if site.is_inside and is_plain and terms.shape[0] == max(terms.shape):
        y = site.value if site.missing is None else np.nan_to_num(site.value, nan=1)
        reduction = site.distribution._reduction(y.astype(float, copy=False))
    arguments = [tuple(map(jnp.asarray, part.arguments)) for part in reduction]
    return Likelihood(total, terms, arguments), Outcome(terms.shape, weights, reduction)


class Plan(NamedTuple):
    method: str
    sums: list[RowSum]
    rest: Formula | None = None
    cells: int = 0


class _Grouped(NamedTuple):
    part: Sufficient
    unknowns: list[Formula]
    exposure: Any
    function: RowFunction
    cells: Cells | None


@dataclass
class _Planner:
    rows: Rows
    slots: Likelihood
    outcome: Outcome
    hardware: Hardware

    def plan(self, merges: bool) -> Plan | None:
        return (merges and (self._reduced() or self._merged())) or self._in_blocks()

    def _reduced(self) -> Plan | None:
        parts = list(zip(self.outcome.reduction, self.slots.arguments, strict=True))
        if parts and isinstance(parts[0][0], Squares):
            return self._by_qr(parts[0][0], *parts[0][1])
        return self._by_cell([self._grouped(part, slots) for part, slots in parts if isinstance(part, Sufficient)])

    def _by_qr(self, squares: Squares, loc: int, scale: int) -> Plan | None:
        rows, weights = self.rows, self.outcome.weights
        y, constant = squares.response()
        # Where each cell has few rows and many columns, it is less work to take the mean whole.
        for mean in affine.affine(rows, loc), [Product(None, Formula.at(loc))]:
            if found := least_squares(rows, mean, scale, y, weights, _GAIN):
                rest, by_cell = Formula.made(jnp.add, found[0], self._constant(constant)), found[1]
                if by_cell is None:
                    return Plan("QR", [], rest, 1)
                summed = row_sum(rows, *by_cell, self.hardware)
                return summed and Plan("QR", [summed], rest, len(by_cell.chosen))
        return None

    def _merged(self) -> Plan | None:
        rows, axis, weights = self.rows, self.rows.axis(self.slots.terms) or 0, self.outcome.weights
        if (function := rows.function(self.slots.terms)) is None:
            return None
        if (cells := find_cells(list(map(rows.by_row, function.data)), rows.size, rows.size / _GAIN)) is None:
            return None
        counts = cells.total(np.moveaxis(np.broadcast_to(weights, self.outcome.shape), axis, 0))
        summed = row_sum(rows, function, self._weighted, [counts], cells.examples, self.hardware)
        return summed and Plan("equal rows", [summed], cells=cells.count)

    def _weighted(self, terms: Array, *weights: Array) -> Array:
        return times(jnp.moveaxis(weights[0], 0, self.rows.axis(self.slots.terms) or 0), terms) if weights else terms

    def _in_blocks(self) -> Plan | None:
        rows, weights = self.rows, self.outcome.weights
        if (function := rows.function(self.slots.terms)) is None:
            return None
        numbers = sum(rows.graph.types[slot].size for slot in function.data)
        cached = _CACHED_MATRIX if numbers >= _MATRIX_COLUMNS * rows.size else _CACHED_NUMBERS
        if self.hardware.devices == 1 and (numbers <= cached or not self.hardware.on_cpu):
            return None
        if self.outcome.reduction and isinstance(squares := self.outcome.reduction[0], Squares):
            (y, constant), (loc, scale) = squares.response(), self.slots.arguments[0]
            if found := sum_of_squares(rows, loc, scale, y, weights, self.hardware):
                return Plan("blocks", [found[1]], Formula.made(jnp.add, found[0], self._constant(constant)), rows.size)
        own = [np.moveaxis(weights, rows.axis(self.slots.terms) or 0, 0)] if weights.ndim else []
        summed = row_sum(rows, function, self._weighted, own, None, self.hardware)
        return summed and Plan("blocks", [summed], cells=rows.size)

    def _grouped(self, part: Sufficient, arguments: tuple[int, ...]) -> _Grouped | None:
        rows, unknowns, exposure = self.rows, list(map(Formula.at, arguments)), 1.0
        if part.exposure:
            exposure, unknowns[0] = affine.peeled(rows, arguments[0], is_log=part.exposure == "log")
        if (function := rows.function({slot: slot for each in unknowns for slot in each.slots})) is None:
            return None
        cells = find_cells(list(map(rows.by_row, function.data)), rows.size, rows.size / _GAIN / part.cost)
        return _Grouped(part, unknowns, exposure, function, cells)

    def _by_cell(self, found: list[_Grouped | None]) -> Plan | None:
        parts = [part for part in found if part]
        if len(parts) < len(found) or not any(part.cells for part in parts):
            return None
        sums, constants = zip(*map(self._summed, parts), strict=True)
        cells = max(part.cells.count if part.cells else self.rows.size for part in parts)
        return Plan("sufficient statistics", list(sums), self._constant(sum(constants)), cells) if all(sums) else None

    def _summed(self, grouped: _Grouped) -> tuple[RowSum | None, Any]:
        part, unknowns, exposure, function, cells = grouped
        constant, *statistics = part.statistics(exposure)
        ndim, weights = len(self.outcome.shape), np.broadcast_to(self.outcome.weights, self.outcome.shape)
        by_row = (weights.reshape(weights.shape + (1,) * (np.ndim(each) - ndim)) * each for each in statistics)
        totals = [cells.total(each) if cells else each for each in by_row]

        def terms(values: Values, *own: Array) -> Array:
            return part.log_density(*(unknown.of(values) for unknown in unknowns), *own)

        return row_sum(self.rows, function, terms, totals, cells.examples if cells else None, self.hardware), constant

    def _constant(self, by_row: Any) -> Formula:
        """Held as an array, which is data, where a number would be part of the program."""
        weights = self.outcome.weights
        total = np.array([np.sum(np.broadcast_to(np.where(weights == 0, 0, weights * by_row), self.outcome.shape))])
        return Formula((), lambda _: jnp.sum(total))


def rewrite_rows(
    graph: Graph,
    data: tuple[Any, ...],
    arguments: PyTree,
    outcomes: Mapping[str, Outcome],
    hardware: Hardware,
    merges: bool,
) -> Rewritten | None:
    """From a graph of `(data, *arguments)` to the log density of the small sites, and `Likelihood`s by site."""

    def closed(graph: Graph) -> Graph:
        known = {slot: np.asarray(a, graph.types[slot].dtype) for slot, a in zip(graph.inputs, data, strict=False)}
        return replace(graph, inputs=graph.inputs[len(data) :], constants=graph.constants | known)

    graph = trace(graph, data, *arguments, inline=PLAIN_CALLS)
    sizes = {max(outcome.shape) for outcome in outcomes.values()} if merges else ()
    if quicker := {slot: each for size in sizes for slot, each in folded(Rows(closed(graph), size)).items()}:
        graph = trace(with_formulas(graph, quicker), data, *arguments, inline=PLAIN_CALLS)
        graph = graph.only(graph.outputs, effects=True)
    small, slots = graph.outputs
    with np.errstate(all="ignore"):
        plans = {
            name: _Planner(Rows(closed(graph), max(outcome.shape)), slots[name], outcome, hardware).plan(merges)
            for name, outcome in outcomes.items()
        }
    for name in plans if hardware.devices > 1 else ():
        if not plans[name]:
            warn(
                f'shard="rows": the rows of "{name}" read each other or have unknowns of their own, so each '
                "device holds all of them"
            )
    if not (made := {name: plan for name, plan in plans.items() if plan}):
        return None
    formulas = [Formula.at(small), *(made[n].rest if n in made else Formula.at(slots[n].total) for n in plans)]
    notes: Notes = {
        name: {"method": p.method, "rows": max(outcomes[name].shape), "cells": p.cells} for name, p in made.items()
    }
    sums = [each for plan in made.values() for each in plan.sums]
    release_copies(sum(array.nbytes for array in data))
    return _assembled(graph, data, arguments, [each for each in formulas if each], sums, hardware, notes)


def _assembled(
    graph: Graph,
    data: PyTree,
    arguments: PyTree,
    formulas: list[Formula],
    sums: list[RowSum],
    hardware: Hardware,
    notes: Notes,
) -> Rewritten:
    is_sharded = hardware.devices > 1
    count = hardware.devices if is_sharded else count_parts(sums) if hardware.on_cpu else 1
    split = [each for each in sums if count > 1 and each.blocks >= count]
    formulas = formulas + [Formula(each.slots, each.whole()) for each in sums if count == 1 or each.blocks < count]
    slots = [slot for each in formulas for slot in each.slots] + [slot for each in split for slot in each.slots]
    shared = graph.only({slot: slot for slot in slots}, effects=True)
    tables, structure = jax.tree.flatten([each.data(count) for each in split])
    parts = [tuple(t.swapaxes(0, 1) for t in tables)] if is_sharded else list(zip(*tables, strict=True)) or [()]

    def log_density(data: PyTree, part: list[Array], *arguments: Any) -> Array:
        values, add = shared(data, arguments), RowSum.sharded if is_sharded else RowSum.part
        common = sum((formula.of(values) for formula in formulas[1:]), formulas[0].of(values))
        own = zip(split, jax.tree.unflatten(structure, part), strict=True)
        return sum((add(each, values, blocks) for each, blocks in own), common / len(parts))

    return Rewritten(*trace(log_density, data, parts[0], *arguments, inline=()).lifted(), parts, notes)
