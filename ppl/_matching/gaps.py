"""Refuse a missing value in new data that the body takes for an ordinary one."""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np

from ppl._fit.record import FitRecord
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.probing import VALUE, BodyError, Probe
from ppl._model import Model
from ppl._utils.errors import ModelError, at, first
from ppl._utils.labels import categories

_FAR = 1e30  # beyond any threshold, and within single precision


def check_gaps(probe: Probe, record: FitRecord, probe_of: Callable[[Model], Probe]) -> None:
    """A column that the density reads, and that had no gap in the fit, may have one only if it is an outcome.

    The body may also fill a missing number itself. It then tells it from one far above, and from one far below.
    """
    import pandas as pd

    for name, column in arguments.columns_of(probe.model).items():
        gaps = arguments.gaps(column)
        if name in record.unread or not gaps.any():
            continue
        values = arguments.as_array(column)
        is_number = pd.api.types.infer_dtype(values) in ("floating", "integer", "mixed-integer-float")
        is_number = is_number and categories(column) is None
        any_label = [*values[~gaps][:1], *(() if categories(column) is None else categories(column)), 1][:1]
        filled = []
        for fill in (-_FAR, _FAR) if is_number else any_label:
            with contextlib.suppress(BodyError):  # the body knows that it cannot take such a value
                filled.append(probe_of(arguments.with_columns(probe.model, {name: partial(_filled, fill)})))
        if any(_missing_outcomes(other) < _missing_outcomes(probe) for other in filled):
            continue
        rows = gaps.reshape(len(gaps), -1).any(1)
        is_new = name not in record.gaps
        is_label = not is_number and (record.excerpt is not None or name in record.categories)
        for site in probe.layout.likelihoods.values():
            keys = {site.name, site.name + VALUE}.intersection(probe.keys())
            is_same = [all(other.agrees(probe, key) for key in keys) for other in filled]
            is_nan = any(
                np.isnan(each[rows]).any() for each in probe([site.name])[site.name] if each.shape[:1] == rows.shape
            )
            if is_nan or (is_new and (is_label or (any(is_same) and not all(is_same)))):
                raise ModelError(
                    f"{site.where}{at(first(rows))} reads a missing value, as of {name}; drop such rows, fill them in "
                    "before the call, or model the predictor with impute=True"
                )


def _missing_outcomes(probe: Probe) -> int:
    return sum(site.absent.sum() for site in probe.layout.of_kind("observe").values())


def _filled(fill: Value, column: Value) -> Value:
    if categories(column) is not None and len(categories(column)):
        return column.fill_null(fill) if hasattr(column, "fill_null") else column.fillna(fill)
    values = arguments.as_array(column).copy()
    values[arguments.gaps(column)] = fill
    return arguments.like(column, values)
