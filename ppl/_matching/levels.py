"""What a model's function, its *body*, does with the levels of the dimensions that its rows look up.

A *table of groups* is an argument that has an entry for each level. Under a fit a dimension has the order "fitted",
with every fitted level and then the new ones, or "given", with just the levels of the data.

A `Probe` is the model at fixed parameters, and its *keys* name the arrays that a run gives, such as a site's. An
`Extent` is some arguments, its *members*, that share an axis, and a `Cut` is the entries to keep along that axis. A
`trial` runs the probe again on cuts, and finds the keys that change.
"""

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

_MAX_RUNS = 41  # enough halvings to single out one level that is read among a million that are not


def level_orders(probe: Probe, extents: Sequence[Extent]) -> dict[str, Order]:
    """The order of each dimension that rows look up.

    It is "fitted", unless the body sizes arrays by the levels of its rows, and so cannot run with more.
    """
    indexed = {dim: each for dim, each in probe.layout.dimensions.items() if each.is_indexed}
    given: dict[str, Order] = dict.fromkeys(indexed, "given")
    orders: dict[str, Order] = {}
    for dim, dimension in indexed.items():
        rows, groups = _without_a_level(probe, dimension, extents)
        part = with_cuts(probe.model, [*rows, groups] if dimension.is_declared else rows)
        takes_fitted_levels = runs(with_orders(part, given | {dim: "fitted"}))
        needs_own_levels = not takes_fitted_levels and runs(with_orders(part, given))
        orders[dim] = "given" if needs_own_levels else "fitted"
    return orders


def examine_levels(probe: Probe, verdict: Verdict) -> dict[str, Extent]:
    """Run the body without each dimension's first level, to find what depends on which levels are there.

    Only a dimension that has a table of groups, or the order "given", is tried. Its result is an extent whose members
    are those tables. Each key that changed has the cause "levels" there, and so has every key if the body failed.
    """
    found = {}
    for dim, order in verdict.orders.items():
        rows, groups = _without_a_level(probe, probe.layout.dimensions[dim], verdict.extents)
        extent = groups.extent
        if extent.size > 1 and (extent.members or order == "given"):
            part = trial(probe, verdict, probe.model, *rows, groups)
            changed = sorted(part.differing) if part else probe.keys()
            extent.causes = dict.fromkeys(changed, "levels")
            found[dim] = extent
    return found


def _without_a_level(probe: Probe, dimension: Dimension, extents: Sequence[Extent]) -> tuple[list[Cut], Cut]:
    """The cuts that drop a dimension's first level: those of the rows, and the one of the tables of groups.

    If a table has labels, the tables are also reversed, to show up a body that reads them by position.
    """
    rows = []
    for extent in extents:
        has_later_level = [codes > 0 for codes in dimension.codes if len(codes) == extent.size]
        if not has_later_level:
            continue
        places = np.flatnonzero(np.all(has_later_level, 0))[: min(extent.size - 1, MAX_ROWS)]
        if len(places):
            rows.append(Cut(extent, places))
    row_arguments = {name for cut in rows for name in cut.extent.members}
    same_length = members_of(probe.model, dimension.size)  # by argument, its axes that have an entry for each level
    tables = {name: axes for name, axes in same_length.items() if axes[0] == 0 and name not in row_arguments}
    levels = _levels_of(probe, list(tables), dimension)
    kept = np.arange(1, dimension.size) if levels is None else np.flatnonzero(levels > 0)[::-1]
    extent = Extent(tables if len(kept) else {}, dimension.size, is_rows=False)
    return rows, Cut(extent, kept)


def _levels_of(probe: Probe, members: list[str], dimension: Dimension) -> np.ndarray | None:
    """The level that each entry of these variables stands for, if some column or index of theirs has the labels."""
    import pandas as pd

    variables = arguments.variables(probe.model)
    for value in (variables[name] for name in members):
        columns = [value[name] for name in value.columns] if arguments.is_table(value) else [value]
        if isinstance(value, pd.Series | pd.DataFrame):
            columns.append(value.index)
        for column in columns:
            try:
                places = positions(as_labels(column, ""), dimension.labels)
            except (ModelError, TypeError):  # it holds no labels
                continue
            if np.array_equal(np.sort(places), np.arange(dimension.size)):
                return places
    return None


def unused_categories(probe: Probe) -> dict[str, list[int]]:
    """By dimension, the levels that no row has and the likelihood does not read, of which the fit learns nothing.

    They come from a column that lists more categories than it uses.
    """
    found = {}
    for dim, dimension in probe.layout.dimensions.items():
        if dimension.is_declared or dimension.is_used.all():
            continue
        # The likelihood may read an unused level, as a reference or in a mean. Any set that it reads is halved.
        unread: list[int] = []
        undecided = [np.flatnonzero(~dimension.is_used)]
        for _ in range(_MAX_RUNS):
            levels = undecided.pop(0)
            if not _is_read(probe, dim, np.isin(np.arange(dimension.size), levels)):
                unread += levels.tolist()
            elif len(levels) > 1:
                undecided += np.array_split(levels, 2)
            if not undecided:
                break
        if unread:
            found[dim] = sorted(unread)
    return found


def _is_read(probe: Probe, dim: str, is_moved: np.ndarray) -> bool:
    """Whether the likelihood changes when 1 is added to the parameters of these levels."""
    values = dict(probe.values)
    for name, value in probe.values.items():
        dims = probe.layout.sites[name].dims or ()
        if dim in dims:
            other_axes = [axis for axis, each in enumerate(dims) if each != dim]
            values[name] = value + np.expand_dims(is_moved, other_axes)
    moved = Probe(probe.model, probe.layout, values)
    return not all(moved.agrees(probe, name) for name in probe.layout.likelihoods)


def changed_by_new_levels(probe: Probe, verdict: Verdict, dim: str, are_last: bool) -> list[str]:
    """The keys that change when a dimension gets spare levels, which no row has; or every key if the body fails.

    A spare level after the new ones shows up a reduction over the levels, such as `effect.mean()`. One before the new
    ones shows up `cumsum(effect)`. That one is left out if the new levels `are_last`, since a running sum is then
    right.
    """
    spare = spare_labels(probe.layout.dimensions.labels[dim], 2)
    before = spare[:0] if are_last else spare[:1]
    after = spare[1:]
    frozen = probe.model._frozen
    frozen = replace(frozen, orders={**frozen.orders, dim: "fitted"}, spare={dim: (before, after)})
    found = trial(probe, verdict, probe.model._under(frozen=frozen))
    return sorted(found.differing) if found else probe.keys()
