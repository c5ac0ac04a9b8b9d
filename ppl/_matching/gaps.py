"""Refuse a missing value in new data that the body takes for an ordinary one."""

import contextlib
import itertools
from functools import partial

import numpy as np

from ppl._fit.record import FitRecord
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.excerpt import ProbeOf
from ppl._matching.probing import VALUE, BodyError, Probe
from ppl._utils.errors import ModelError, at, first
from ppl._utils.labels import categories

_FAR = 1e30  # beyond any threshold, and within single precision


def check_gaps(probe: Probe, record: FitRecord, probe_of: ProbeOf) -> None:
    """A column that the density reads, and that had no gap in the fit, may have one only if it is an outcome.

    The body may also fill a missing number itself. It then tells it from one far above, and from one far below.
    """
    for name, column in arguments.columns_of(probe.model).items():
        if name not in record.unread and arguments.gaps(column).any():
            _check_column(name, column, probe, record, probe_of)


def _check_column(name: str, column: Value, probe: Probe, record: FitRecord, probe_of: ProbeOf) -> None:
    is_number = _holds_numbers(column)
    filled = []
    for filling in [-_FAR, _FAR] if is_number else [_any_label(column)]:
        with contextlib.suppress(BodyError):  # the body knows that it cannot take such a value
            filled.append(probe_of(arguments.with_columns(probe.model, {name: partial(_filled, filling)})))
    is_outcome = any(_missing_outcomes(other) < _missing_outcomes(probe) for other in filled)
    if is_outcome:
        return

    gaps = arguments.gaps(column)
    has_gap = gaps.reshape(len(gaps), -1).any(1)
    # A fit before format 4 does not say which columns are read, so of its labels only the categories are known to be.
    is_label_that_is_read = not is_number and (record.excerpt is not None or name in record.categories)
    for site in probe.layout.likelihoods.values():
        keys = {site.name, site.name + VALUE}.intersection(probe.keys())
        is_same = [all(other.agrees(probe, key) for key in keys) for other in filled]
        is_taken_for_one_end = any(is_same) and not all(is_same)  # as in a comparison, for which NaN is just false
        is_misread = name not in record.gaps and (is_label_that_is_read or is_taken_for_one_end)
        by_row = [array for array in probe.arrays(site.name) if array.shape[:1] == has_gap.shape]
        if is_misread or any(np.isnan(array[has_gap]).any() for array in by_row):
            raise ModelError(
                f"{site.where}{at(first(has_gap))} reads a missing value, as of {name}; drop such rows, fill them in "
                "before the call, or model the predictor with impute=True"
            )


def _holds_numbers(column: Value) -> bool:
    import pandas as pd

    kind = pd.api.types.infer_dtype(arguments.as_array(column))
    return kind in ("floating", "integer", "mixed-integer-float") and categories(column) is None


def _any_label(column: Value) -> Value:
    """A value that a column has, or else one of its categories, or else 1."""
    present = arguments.as_array(column)[~arguments.gaps(column)]
    listed = categories(column)
    return next(itertools.chain(present, () if listed is None else listed), 1)


def _missing_outcomes(probe: Probe) -> int:
    return sum(site.absent.sum() for site in probe.layout.of_kind("observe").values())


def _filled(filling: Value, column: Value) -> Value:
    """A column with this value in its gaps."""
    listed = categories(column)
    if listed is not None and len(listed):
        return column.fill_null(filling) if hasattr(column, "fill_null") else column.fillna(filling)
    values = arguments.as_array(column).copy()
    values[arguments.gaps(column)] = filling
    return arguments.like(column, values)
