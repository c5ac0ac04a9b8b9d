"""Which time each entry of each outcome belongs to. Times are numbered from 0, in the order of their labels."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl._graph import numpy_rules
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.times import as_times
from ppl._leaks.shuffling import Shuffler
from ppl._matching.arguments import columns_of
from ppl._model import Model
from ppl._utils.errors import ModelError, some
from ppl._utils.labels import Labels, as_labels


class Timeline(NamedTuple):
    """The times of a forecast's outcomes."""

    axis: int  # of the scored outcome, along which time runs
    labels: Sequence[object]  # by time
    positions: np.ndarray  # by time, its position along that axis
    times: dict[str, np.ndarray]  # by outcome, in its shape; the scored one comes first


def timeline_of(model: Model, site: Site, layout: Layout, dim: str | None) -> Timeline:
    """The times of this outcome, and of every other that has them too. `dim` is the user's `time=`.

    The times follow the labels of the time axis if those are dates or numbers, and otherwise the order given.
    """
    axis = _time_axis(site, layout, dim)
    length = site.shape[axis]
    labels = _labels_of(site, axis, layout)
    moments = as_times(labels)
    if moments is None and axis == 0:
        _check_oldest_first(model, site)
    order = np.arange(length) if moments is None else np.argsort(moments, kind="stable")
    time_of_position = np.argsort(order)
    times = {site.name: _along(time_of_position, axis, site)}
    dates = moments[order] if moments is not None and moments.dtype.kind == "M" else None
    for other in layout.likelihoods.values():
        if other.name != site.name and other.completed is None:
            found = _times_of_other(other, _dim_of(site, axis), time_of_position, dates, layout)
            if found is not None:
                times[other.name] = found
    return Timeline(axis, range(length) if labels is None else list(labels[order]), order, times)


def _check_oldest_first(model: Model, site: Site) -> None:
    """Refuse an outcome whose rows seem not to run from the oldest to the newest.

    The rows have no labels of time, so the evidence is any columns of dates among the model's arguments. It is enough
    that one of those never decreases along the rows.
    """
    columns = _date_columns(model, site.shape[0])
    if not columns:
        return
    origins = Shuffler(model, [site.name]).origins_of_rows()  # the data's row for each row, or −1 if unknown
    rows = origins[origins >= 0]
    is_in_order = {}
    for where, dates in columns.items():
        steps = np.diff(dates[rows]).astype(float)
        if steps.any():  # a single date says nothing of the order
            is_in_order[where] = (steps >= 0).all()
    if is_in_order and not any(is_in_order.values()):
        raise ModelError(
            f"cross_validate: the rows of {site.where} have no labels of time, and the dates in "
            f"{next(iter(is_in_order))} are not in order, so the last rows are not the newest; sort the rows with the "
            "oldest first, or label them with their times by ppl.dim and dims="
        )


def _date_columns(model: Model, length: int) -> dict[str, np.ndarray]:
    """By name, the columns and the indices among a model's arguments that hold exactly `length` dates."""
    candidates = {}
    for name, column in columns_of(model).items():
        candidates[name] = column
        if hasattr(column, "iloc"):
            candidates[f"the index of {name}"] = column.index
    found = {}
    for where, values in candidates.items():
        with contextlib.suppress(ModelError, TypeError):  # what cannot be labels is no time
            labels = as_labels(values, where) if len(values) == length else None
            if _are_dates(labels):
                found[where] = np.asarray(as_times(labels))
    return found


def _along(values: np.ndarray, axis: int, site: Site) -> np.ndarray:
    """A value for each position along one axis of a site, broadcast to its shape."""
    index = numpy_rules.positions(len(values), axis, len(site.shape))
    return np.broadcast_to(values[index], site.shape)


def _dim_of(site: Site, axis: int) -> str | None:
    """The dimension of one of a site's axes, if it was declared or inferred."""
    dims = site.dims or site.aligned
    return dims[axis] if len(dims) == len(site.shape) else None


def _are_dates(labels: "Labels | None") -> bool:
    """Whether the labels are dates, periods or durations, and not plain numbers."""
    moments = as_times(labels)
    return moments is not None and moments.dtype.kind in "mM"


def _labels_of(site: Site, axis: int, layout: Layout) -> "Labels | None":
    """The labels of an axis: those of its dimension, or else any dates that its data came with."""
    declared = layout.dimensions.labels.get(_dim_of(site, axis) or "")
    own = site.axes[axis][1] if len(site.axes) == len(site.shape) else None
    return own if declared is None and _are_dates(own) else declared


def _time_axis(site: Site, layout: Layout, dim: str | None) -> int:
    """The axis along which time runs: that of `dim`, else of the series, else the only one of dates, else the last.

    A vector that is no series, such as a row of correlated outcomes, stays whole unless `dim` names its axis.
    """
    if not site.shape:
        raise ModelError(f"cross_validate: {site.where} is a single number, so it has no times to score")
    axes = range(site.batch_ndim or len(site.shape))
    dated = [axis for axis in axes if _are_dates(_labels_of(site, axis, layout))]
    if dim is not None:
        dims = list(site.dims or ())
        if dim not in dims:
            raise ModelError(
                f"cross_validate: time={dim!r} is not among the dims= of {site.where}, which has "
                f"{some(map(repr, dims)) or 'none'}"
            )
        axis = dims.index(dim)
    elif site.time_axis:
        axis = len(site.shape) + site.time_axis
    else:
        axis = dated[0] if len(dated) == 1 else axes[-1]
    if axis > site.batch_ndim:
        raise ModelError(
            f"cross_validate: the times of {site.where} are a later axis of one event, which cannot be scored time by "
            "time; make them the event's first axis"
        )
    return axis


def _times_by_date(other: Site, dates: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """For each axis of dates of another outcome, the times that it gives to that outcome's entries.

    `dates` has the date of each time. An entry gets the first time whose date is no earlier than its own.
    """
    options = []
    for axis in range(len(other.shape)):
        own = as_times(_labels_of(other, axis, layout))
        if own is not None and own.dtype.kind == "M":
            options.append(_along(np.searchsorted(dates, own), axis, other))
    return options


def _times_of_other(
    other: Site, dim: str | None, time_of_position: np.ndarray, dates: np.ndarray | None, layout: Layout
) -> np.ndarray | None:
    """The time of each entry of another outcome, or None if it has no times.

    `dim` is the dimension of time, and `dates` has each time's date, if there are dates. The times come from an axis
    along `dim`, or else from rows that look `dim` up by `ppl.index`. Failing those, and only if one of the two outcomes
    has no named dimensions, they come from an axis of dates, or else from an axis as long as the times. Candidates that
    disagree are refused.
    """
    axes = range(len(other.shape))
    lookups = []
    if dim is not None:
        for axis in axes:
            if _dim_of(other, axis) == dim:
                return _along(time_of_position, axis, other)
        lookups = [codes for codes in layout.dimensions[dim].codes if codes.shape == other.shape[:1]]
    if lookups:
        options = [_along(time_of_position[codes], 0, other) for codes in lookups]
    elif dim and other.dims:
        return None
    elif dates is not None and (by_date := _times_by_date(other, dates, layout)):
        options = by_date
    else:
        as_long = [axis for axis in axes if other.shape[axis] == len(time_of_position)]
        own_time_axis = len(other.shape) + other.time_axis if other.time_axis else None
        chosen = [axis for axis in as_long if axis == own_time_axis] or as_long
        options = [_along(time_of_position, axis, other) for axis in chosen]
    if any(not np.array_equal(each, options[0]) for each in options):
        raise ModelError(
            f"cross_validate: the times of {other.where} could be read in several ways, so its future cannot be left "
            "out; give both outcomes dims=, with one name for time"
        )
    return options[0] if options else None
