"""What a body does with the levels of the dimensions that its rows look up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppl._fit.record import Extent, Verdict
from ppl._language.dimensions import Dimension
from ppl._language.frozen import Order
from ppl._matching import arguments
from ppl._matching.probing import Probe
from ppl._matching.trials import MAX_ROWS, Cut, members_of, runs, trial, with_cuts, with_orders
from ppl._utils.errors import ModelError
from ppl._utils.labels import as_labels, positions, spare_labels


def presentation(probe: Probe, extents: Sequence[Extent]) -> dict[str, Order]:
    """A body gets every fitted level, unless it sizes arrays by the levels of its rows, and so cannot run with more."""
    indexed = {dim: each for dim, each in probe.layout.dimensions.items() if each.is_indexed}
    given: dict[str, Order] = dict.fromkeys(indexed, "given")
    orders: dict[str, Order] = {}
    for dim, dimension in indexed.items():
        rows, groups = _without_a_level(probe, dimension, extents)
        part = with_cuts(probe.model, [*rows, groups] if dimension.is_declared else rows)
        takes_more = runs(with_orders(part, given | {dim: "fitted"})) or not runs(with_orders(part, given))
        orders[dim] = "fitted" if takes_more else "given"
    return orders


def examine_levels(probe: Probe, verdict: Verdict) -> dict[str, Extent]:
    """By dimension, what changes without one of its levels, in the rows and in the arguments that go by level."""
    found = {}
    for dim, order in verdict.orders.items():
        rows, groups = _without_a_level(probe, probe.layout.dimensions[dim], verdict.extents)
        if groups.extent.size > 1 and (groups.extent.members or order == "given"):
            part = trial(probe, verdict, probe.model, *rows, groups)
            groups.extent.causes = dict.fromkeys(sorted(part.differing) if part else probe.keys(), "levels")
            found[dim] = groups.extent
    return found


def _without_a_level(probe: Probe, dimension: Dimension, extents: Sequence[Extent]) -> tuple[list[Cut], Cut]:
    """The cuts that take the first level out of the rows, and out of the tables of groups.

    A table that has labels is also reversed, since the body must go by those.
    """
    rows = []
    for extent in extents:
        if looked_up := [codes > 0 for codes in dimension.codes if len(codes) == extent.size]:
            places = np.flatnonzero(np.all(looked_up, 0))[: min(extent.size - 1, MAX_ROWS)]
            rows += [Cut(extent, places)] if len(places) else []
    by_row = {name for cut in rows for name in cut.extent.members}
    members = members_of(probe.model, dimension.size)
    members = {name: axes for name, axes in members.items() if axes[0] == 0 and name not in by_row}
    levels = _levels_of(probe, list(members), dimension)
    kept = np.arange(1, dimension.size) if levels is None else np.flatnonzero(levels > 0)[::-1]
    return rows, Cut(Extent(members if len(kept) else {}, dimension.size, is_rows=False), kept)


def _levels_of(probe: Probe, members: list[str], dimension: Dimension) -> np.ndarray | None:
    """The level that each entry of these variables stands for, if some column or index of theirs has the labels."""
    import pandas as pd

    variables = arguments.variables(probe.model)
    for value in (variables[name] for name in members):
        columns = [value[name] for name in value.columns] if arguments.is_table(value) else [value]
        for column in [*columns, *([value.index] if isinstance(value, pd.Series | pd.DataFrame) else [])]:
            try:
                places = positions(as_labels(column, ""), dimension.labels)
            except (ModelError, TypeError):  # it holds no labels
                continue
            if np.array_equal(np.sort(places), np.arange(dimension.size)):
                return places
    return None


def unused_categories(probe: Probe) -> dict[str, list[int]]:
    """The levels that only a column's categories list, and of which the fit has so learnt nothing."""
    found = {}
    for dim, dimension in probe.layout.dimensions.items():
        if not dimension.is_indexed or dimension.is_declared:
            continue
        is_unused = ~dimension.is_used
        if not is_unused.any():
            continue
        values = dict(probe.values)
        for name, value in probe.values.items():
            dims = probe.layout.sites[name].dims or ()
            if dim in dims:
                values[name] = value + np.expand_dims(
                    is_unused, [axis for axis, each in enumerate(dims) if each != dim]
                )
        changed = Probe(probe.model, probe.layout, values)
        if all(changed.agrees(probe, name) for name in probe.layout.likelihoods):  # unlike a reference level
            found[dim] = np.flatnonzero(is_unused).tolist()
    return found


def changed_by_new_levels(probe: Probe, verdict: Verdict, dim: str, are_last: bool) -> list[str]:
    """What changes with spare levels: one after the new ones shows a.mean(), and one before them cumsum(a)."""
    frozen = probe.model._frozen
    labels = probe.layout.dimensions.labels[dim]
    spare = spare_labels(labels, 2)
    around = spare[: 0 if are_last else 1], spare[1:]
    frozen = replace(frozen, orders={**frozen.orders, dim: "fitted"}, spare={dim: around})
    found = trial(probe, verdict, probe.model._under(frozen=frozen))
    return sorted(found.differing) if found else probe.keys()
