"""Run a model's function, its *body*, again on changed data, and compare the results with those on the data as it is.

A *probe* is a run at fixed parameters, and its *keys* name its results. The *base* is the probe on the data as it is,
and a *trial* is a probe on changed data. An *extent* is a set of arguments, its *members*, that run along one axis of
the outcomes. A *cut* keeps some of its entries. The *verdict* collects what the trials find.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl._fit.record import FIRST, ROWS, Extent, Members, Verdict
from ppl._language.frozen import Order
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.blocks import row_counts
from ppl._matching.probing import (
    Axis,
    BodyError,
    Probe,
    axes_of_parameter,
    brief_layout,
    labelled_axes,
    leading,
    lined_up,
    site_of,
)
from ppl._model import Model
from ppl._utils.tables import column_names

MAX_ROWS = 200  # of a trial: enough to show a statistic, and as quick to trace as one row


class Cut(NamedTuple):
    """Some of the entries of an extent."""

    extent: Extent
    places: np.ndarray

    def axis(self, length: int) -> Axis:
        """The cut as an `Axis` of this length, which is a multiple of the extent's size.

        With two consecutive entries for each of the extent's, the places [0, 2] become [0, 1, 4, 5].
        """
        width = length // self.extent.size
        places = width * self.places[:, None] + np.arange(width)
        return Axis(ROWS if self.extent.is_rows else "", length, places.ravel())

    def counts(self, name: str, value: Value) -> bool:
        """Whether an argument is a number that counts the extent's entries, and so must change with them."""
        extent = self.extent
        is_the_size = extent.has_companions and type(value) is int and value == extent.size
        return is_the_size and (extent.counts is None or name in extent.counts)


def with_cuts(model: Model, cuts: Sequence[Cut]) -> Model:
    """The model with each cut's members reduced to its places, and each integer that counts them set to match."""

    def changed(name: str, value: Value) -> Value:
        for cut in cuts:
            if axes := cut.extent.members.get(name):
                length = arguments.shape_of(value)[axes[0]]
                value = arguments.taken(value, axes, cut.axis(length).places)
            elif cut.counts(name, value):
                return len(cut.places)
        return value

    return arguments.with_variables(model, changed)


def with_orders(model: Model, orders: dict[str, Order]) -> Model:
    """A model under a fit, which gets the levels of each dimension in these orders."""
    return model._under(frozen=replace(model._frozen, orders=orders))


def runs(model: Model) -> bool:
    """Whether the body takes its arguments without failing."""
    try:
        brief_layout(model)
    except BodyError:
        return False
    return True


def members_of(model: Model, size: int, is_rows: bool = True) -> Members:
    """By argument that has an axis of this length, that axis; or all such axes, for a table of pairs.

    With `is_rows`, the columns of a table do not count as such an axis.
    """
    found = {}
    for name, value in arguments.variables(model).items():
        axes = [axis for axis, length in enumerate(arguments.shape_of(value)) if length == size]
        if len(axes) > 1 and not _is_of_pairs(value):
            axes = axes[:1]
        are_columns = hasattr(value, "columns") and 0 not in axes
        if axes and not (is_rows and are_columns):
            found[name] = axes
    return found


def _is_of_pairs(value: Value) -> bool:
    """Whether two axes run over the same things, as in a symmetric array or a table of distances."""
    if hasattr(value, "columns"):
        return column_names(value) == list(map(str, getattr(value, "index", ())))
    return isinstance(value, np.ndarray) and np.array_equal(value, value.T)


def lengths_of(model: Model, extent: Extent) -> dict[str, int]:
    """The length along an extent of each of its members that a model has."""
    shapes = arguments.shapes(model)
    first_axes = {name: axes[0] for name, axes in extent.members.items()}
    return {name: shapes[name][axis] for name, axis in first_axes.items() if axis < len(shapes.get(name, ()))}


class Trial(NamedTuple):
    """A run on changed data, at the same point."""

    probe: Probe
    differing: set[str]  # the keys that came out otherwise


def trial(base: Probe, verdict: Verdict, model: Model, *cuts: Cut, axes: Sequence[Axis] = ()) -> Trial | None:
    """Run `model` with these cuts at the base's parameters, and find the keys that come out differently from the base.

    Entries are paired by their labels, by the cuts, or by any further `axes`. A derived value that sums over the rows
    or the levels may differ without being reported. The result is None if the body fails, or a parameter changes its
    rank.

    The verdict is updated with what each parameter's axes follow, and with the parameters that this run does without.
    """
    of_cuts = [cut.axis(length) for cut in cuts for length in set(lengths_of(model, cut.extent).values())]
    model = with_cuts(model, cuts)
    try:
        layout = brief_layout(model, base.layout.is_traceable)
    except BodyError:
        return None
    along = [*labelled_axes(layout, base.layout.dimensions.labels, verdict.numbered), *axes, *of_cuts]
    sites = {name: site for name, site in layout.sites.items() if name in base.layout.sites}
    if cuts and np.array_equal(cuts[0].places, np.arange(len(cuts[0].places))):
        # The cut keeps the first rows, so a site that got shorter keeps its first entries, even after a lag or filter.
        for name in sites.keys() - base.values.keys():
            sizes = zip(base.layout.sites[name].shape, sites[name].shape, strict=False)
            along += [leading(old, new) for old, new in sizes if new < old]

    # Carry the base's parameters over to this run's shapes.
    verdict.optional = sorted({*verdict.optional, *(base.values.keys() - sites.keys())})
    values = {}
    for name, value in base.values.items():
        if name not in sites:
            continue
        if value.ndim != len(sites[name].shape):
            return None
        own_axes = axes_of_parameter(sites[name], value.shape, along, verdict)
        values[name] = lined_up(value, own_axes)
        if cuts and sites[name].shape != value.shape:
            along += own_axes
            _note_followed(verdict, name, own_axes)

    priors = [name for name in values if sites[name].dims or sites[name].shape != base.values[name].shape]
    try:
        probe = Probe(model, layout, values)
        keys = [key for key in probe.keys(priors) if site_of(key) in sites]
        probe(keys)
        base(keys)
    except BodyError:
        return None
    summed = _summed_lengths(base, verdict, cuts)
    differing = {key for key in keys if not probe.agrees(base, key, along) and not base.is_summary(key, summed)}
    return Trial(probe, differing)


def _note_followed(verdict: Verdict, name: str, axes: list[Axis]) -> None:
    """Note in the verdict which dimension each of a parameter's axes follows.

    An earlier finding stands, but `FIRST`, which marks an axis that the body sizes by its own codes, replaces any.
    """
    known = verdict.follows.get(name, [None] * len(axes))
    pairs = zip(axes, known, strict=True)
    verdict.follows[name] = [FIRST if axis.name == FIRST else (old or axis.name or None) for axis, old in pairs]


def _summed_lengths(base: Probe, verdict: Verdict, cuts: Sequence[Cut]) -> set[int]:
    """The counts of rows and of levels. A derived value that sums over such an axis may change with it."""
    rows = [cut.extent.size for cut in cuts if cut.extent.is_rows]
    levels = [each.size for dim, each in base.layout.dimensions.items() if verdict.orders.get(dim) == "fitted"]
    return {*row_counts(base.layout), *rows, *levels}
