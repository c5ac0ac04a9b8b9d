"""Make the last row an outlier, which moves any mean, extreme or quantile that a model works out from the rows.

A *probe* is the model run at fixed parameters, and its *keys* name its results. A *trial* is a probe on changed data,
compared with the *base* on the data as it is. An *extent* is the arguments, or *members*, that share the rows.
"""

import contextlib
import datetime
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from ppl._fit.record import ROWS, Extent, Verdict
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.blocks import row_counts
from ppl._matching.probing import Axis, Probe, leading, site_of
from ppl._matching.trials import Trial, trial
from ppl._utils.tables import categories

_FAR = 10  # in ranges of the column: beyond a clip at some standard deviations, and still in reach of a solver


def outlying_trials(base: Probe, verdict: Verdict, extent: Extent, last: int, is_above: bool) -> Iterator[Trial]:
    """Trials with the rows from `last` on far above the others, or far below. Each compares the rows that stayed.

    Columns of numbers or times that move in the same rows are changed together, in one trial.
    """
    columns_by_moving_rows = defaultdict(list)
    for name, column in arguments.columns_and_indexes_of(base.model).items():
        is_member = arguments.belongs_to(name.removesuffix(".index"), extent.members)
        if is_member and _is_measured(column, extent.size):
            is_moved = _moving_rows(base, arguments.as_array(column), last)
            columns_by_moving_rows[tuple(is_moved)].append(name)
    for flags, names in columns_by_moving_rows.items():
        if any(flags):
            yield from _trials(base, verdict, names, np.array(flags), is_above)


def _is_measured(column: Value, size: int) -> bool:
    """Whether a column has a number or a time for each row."""
    import pandas as pd

    values = arguments.as_array(column)
    is_ordered = values.dtype.kind in "iufmM" or pd.api.types.infer_dtype(values) in ("date", "datetime")
    return is_ordered and values.shape[:1] == (size,) and categories(column) is None and not pd.isna(values).all()


def _moving_rows(base: Probe, values: np.ndarray, last: int) -> np.ndarray:
    """Flags for the rows in which a column is put far out: those from `last` on.

    A column that is constant within groups moves in every row of the last row's group. If it may be the groups' own
    labels, it moves in none.
    """
    is_moved = np.arange(len(values)) >= last
    for codes in (codes for each in base.layout.dimensions.values() for codes in each.codes):
        _, first_rows, groups = np.unique(codes, return_index=True, return_inverse=True)
        is_by_group = len(codes) == len(values) and np.array_equal(values, values[first_rows][groups])
        if not is_by_group:
            continue
        may_be_labels = values.dtype.kind in "iu" and len(np.unique(values)) == len(first_rows)
        if may_be_labels:
            return np.zeros(len(values), bool)
        is_moved |= codes == codes[-1]
    return is_moved


def _trials(base: Probe, verdict: Verdict, names: list[str], is_moved: np.ndarray, is_above: bool) -> Iterator[Trial]:
    """The trial with these columns far out in the flagged rows. If the model fails, the trials of each half of them.

    Only keys that have an axis of rows are reported as differing.
    """
    model = arguments.with_columns(base.model, dict.fromkeys(names, partial(_far_out, is_moved, is_above)))
    size = len(is_moved)
    axes = [Axis(ROWS, size, np.where(is_moved, -1, np.arange(size)))]
    for count in set(row_counts(base.layout)) - {size}:  # of an outcome of another length, skip as many last rows
        axes.append(leading(count - is_moved.sum(), count)._replace(size=count))
    if found := trial(base, verdict, model, axes=axes):
        lengths = {axis.size for axis in axes}
        by_row = {key for key in found.differing if lengths.intersection(base.layout.sites[site_of(key)].shape)}
        yield Trial(found.probe, by_row)
    elif len(names) > 1:
        yield from _trials(base, verdict, names[::2], is_moved, is_above)
        yield from _trials(base, verdict, names[1::2], is_moved, is_above)


def _far_out(is_moved: np.ndarray, is_above: bool, column: Value) -> Value:
    """A column with the flagged rows far above the others, or far below.

    Floats go out by `_FAR` times their range. Whole numbers may be the sizes of arrays, so they go out by one range,
    and times by a day. A positive column goes down only to its least value over `_FAR`, so that it does not turn
    negative.
    """
    values = arguments.as_array(column)
    kind = values.dtype.kind
    is_number = kind in "iuf"
    widest = float if kind == "f" else int
    values = values.astype(widest if is_number else values.dtype)
    present = values[~arguments.gaps(values)]
    low = present.min()
    high = present.max()
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError):  # as for the last day of the year 9999
        if is_number:
            distance = (high - low + 1) * (_FAR if kind == "f" else 1)
        else:
            distance = datetime.timedelta(1) if kind == "O" else np.timedelta64(1, "D")
        below = low / _FAR if is_number and low > 0 else low - distance
        values[is_moved] = high + distance if is_above else below
    return arguments.like(column, values)
