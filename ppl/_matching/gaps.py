"""Refuse a *gap*, or missing value, in new data if the model takes it for an ordinary value.

A *probe* is the model run at one value of its parameters. The test fills the gaps in several ways and compares probes.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from functools import cache, partial

import numpy as np

from ppl._fit.record import FitRecord
from ppl._language.interpreter import Site
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.excerpt import ProbeOf, on_excerpt
from ppl._matching.probing import VALUE, BodyError, Probe
from ppl._utils.errors import ModelError, at, first
from ppl._utils.tables import categories

_FAR = 1e30  # beyond any threshold, and within single precision
_MAX_USUAL = 16  # of a column's own numbers that are tried in its gaps; a judgement of how many codes a factor has


def check_gaps(probe: Probe, record: FitRecord, probe_of: ProbeOf) -> None:
    """Refuse a gap in a column that the density reads and that had none in the fit, unless the column is an outcome.

    A missing number is allowed if the body fills it in. That shows in results that differ both from those of a number
    far above the others, and from those of one far below. A comparison, for which NaN is just false, gives the same as
    one of them at least.
    """
    for name, column in arguments.columns_of(probe.model).items():
        if name not in record.unread and arguments.gaps(column).any():
            _check_column(name, column, probe, record, probe_of)


def _check_column(name: str, column: Value, probe: Probe, record: FitRecord, probe_of: ProbeOf) -> None:
    """Refuse one column's gaps if the model misreads them, or if they give NaN in an outcome's distribution.

    A column is exempt if filling it leaves fewer outcomes missing, since it is then an outcome itself.
    """

    def filled_with(fillings: Iterable[Value]) -> Iterator[Probe]:
        for filling in fillings:
            with contextlib.suppress(BodyError):  # the model itself refuses this filling
                yield probe_of(arguments.with_columns(probe.model, {name: partial(_filled, filling)}))

    is_number = _holds_numbers(column)
    filled = list(filled_with([-_FAR, _FAR] if is_number else [_any_label(column)]))
    is_outcome = any(_missing_outcomes(other) < _missing_outcomes(probe) for other in filled)
    if is_outcome:
        return

    gaps = arguments.gaps(column)
    has_gap = gaps.reshape(len(gaps), -1).any(1)
    # A fit before format 4 has no excerpt and no list of unread columns, so only its categories are known to be read.
    is_label_that_is_read = not is_number and (record.excerpt is not None or name in record.categories)
    # Both far numbers fail a test such as x == 1 or 0 < x < 5, so only a usual number shows that the column is read.
    usual = cache(lambda: list(filled_with(_usual_numbers(name, column, probe, record) if is_number else ())))

    def is_same(other: Probe, site: Site) -> bool:
        keys = {site.name, site.name + VALUE}.intersection(probe.keys())
        return all(other.agrees(probe, key) for key in keys)

    def is_taken_for_an_end(site: Site) -> bool:
        """Whether a site reads the column, and treats a gap as it treats a number far above or far below the others."""
        is_as_an_end = any(is_same(other, site) for other in filled)
        return is_as_an_end and not all(is_same(other, site) for other in filled + usual())

    for site in probe.layout.likelihoods.values():
        is_misread = name not in record.gaps and (is_label_that_is_read or is_taken_for_an_end(site))
        by_row = [array for array in probe.arrays(site.name) if array.shape[:1] == has_gap.shape]
        if is_misread or any(np.isnan(array[has_gap]).any() for array in by_row):
            raise ModelError(
                f"{site.where}{at(first(has_gap))} reads a missing value, as of {name}; drop such rows, fill them in "
                "before the call, or model the predictor with impute=True"
            )


def _usual_numbers(name: str, column: Value, probe: Probe, record: FitRecord) -> np.ndarray:
    """Some distinct numbers that a column has, here or in the rows that the fit kept."""
    columns = [column]
    if record.excerpt:
        as_fitted = on_excerpt(probe.model, record, record.excerpt, with_own_columns=False)
        columns.append(arguments.columns_of(as_fitted).get(name, column))
    present = [arguments.as_array(each)[~arguments.gaps(each)] for each in columns if _holds_numbers(each)]
    distinct = np.unique(np.concatenate(present).astype(float))
    return distinct[:: 1 + len(distinct) // _MAX_USUAL]


def _holds_numbers(column: Value) -> bool:
    """Whether a column holds numbers that are not categories."""
    import pandas as pd

    kind = pd.api.types.infer_dtype(arguments.as_array(column))
    return kind in ("floating", "integer", "mixed-integer-float") and categories(column) is None


def _any_label(column: Value) -> Value:
    """A value that a column has, or else one of its categories, or else 1."""
    present = arguments.as_array(column)[~arguments.gaps(column)]
    listed = categories(column)
    return next(itertools.chain(present, () if listed is None else listed), 1)


def _missing_outcomes(probe: Probe) -> int:
    """How many entries of all the outcomes are missing."""
    return sum(site.absent.sum() for site in probe.layout.of_kind("observe").values())


def _filled(filling: Value, column: Value) -> Value:
    """A column with this value in its gaps."""
    listed = categories(column)
    if listed is not None and len(listed):
        return column.fill_null(filling) if hasattr(column, "fill_null") else column.fillna(filling)
    values = arguments.as_array(column).copy()
    values[arguments.gaps(column)] = filling
    return arguments.like(column, values)
