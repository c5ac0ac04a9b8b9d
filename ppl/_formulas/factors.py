"""Columns of labels in a formula: making them, comparing them, and numbering their levels.

"Under a fit" means that the model runs with the levels and constants that a fit has kept, as it does on new rows. A fit
keeps a factor's levels, or a column's order, as the labels of a dimension.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl._formulas.columns import Column, ColumnKind, Scalar, Value, as_column, as_switch, finite_floats
from ppl._formulas.names import as_name
from ppl._language import checks
from ppl._language.kept import fitted_labels, uses_earlier_fit
from ppl._language.statements import dim
from ppl._utils.errors import ModelError, at, first, quoted, some
from ppl._utils.labels import Labels, as_labels, checked_positions, factorized, in_order, kind_of, positions
from ppl._utils.tables import categories, is_ordered


class Levels(NamedTuple):
    """A factor. Its first label is the reference, unless it has sum contrasts."""

    codes: np.ndarray
    labels: Labels
    has_sum_contrasts: bool = False


def as_factor(x: Value) -> Column:
    """A column whose values are to be taken as labels."""
    column = as_column(x)
    if column.kind is ColumnKind.UNKNOWNS or (column.kind is ColumnKind.OTHER and not _are_hashable(column)):
        raise column.refusal()
    if column.kind is ColumnKind.NUMBERS and column.name is None:
        finite_floats(column)
    return replace(column, kind=ColumnKind.LABELS)


def _are_hashable(column: Column) -> bool:
    """Whether a column's items can be labels, as tuples, intervals and identifiers can, and lists cannot."""
    return all(isinstance(item, Hashable) for item in column.values)


def contrasted(x: Value, reference: Value = None, *, contrasts: Value = "treatment") -> Column:
    """`C(x)`: a factor with a chosen reference, or with sum contrasts."""
    if contrasts not in ("treatment", "sum"):
        raise ModelError('contrasts must be "treatment" or "sum"; for polynomial ones write poly(as.numeric(f), 2)')
    if reference is not None and contrasts == "sum":
        raise ModelError("sum contrasts have no reference; leave one of the two out")
    column = as_factor(x) if reference is None else _with_reference(x, reference)
    return replace(column, has_sum_contrasts=contrasts == "sum")


def relevel(x: Value, ref: Value) -> Column:
    """`relevel(x, ref)`: a factor with this level first."""
    if type(ref) in (int, float):
        raise ModelError(f'to R, ref={ref} is a place among the levels; name the level in quotes, as in ref="{ref}"')
    return _with_reference(x, ref)


def _with_reference(x: Value, ref: Value) -> Column:
    """A column as a factor, marked with the level that `levels_of` is to put first."""
    if isinstance(ref, Column | tuple):
        raise ModelError('the reference must be one level, as in reference="placebo"')
    return replace(as_factor(x), reference=ref)


def factor(x: Value, levels: Value = None, *, ordered: Value = False) -> Column:
    """`factor(x)`: a column as labels, with its levels in the order given."""
    import pandas as pd

    column = as_factor(x)
    has_order = as_switch(ordered, "ordered")
    if levels is None and not has_order:
        return column
    if not isinstance(levels, tuple) or len(set(levels)) < len(levels):
        raise ModelError('levels must list each level once, in order, as in levels=c("low", "high")')
    labels = as_labels(levels, "levels")
    codes = codes_among(column, labels, "is not among its levels; list them all")
    return Column(pd.Categorical.from_codes(codes, labels, ordered=has_order), ColumnKind.LABELS)


def ordered(x: Value, levels: Value) -> Column:
    """`ordered(x, levels)`: a factor whose levels can be compared."""
    return factor(x, levels, ordered=True)


def codes_among(column: Column, labels: Labels, complaint: str, where: str | None = None) -> np.ndarray:
    """Each row's index among some labels. A row that has none of them is refused, and `complaint` ends the message."""
    where = where or column.where
    rows, distinct = factorized(column.values, where)
    codes = checked_positions(distinct, labels, where)[rows]
    is_absent = codes < 0
    if is_absent.any():
        level = quoted(distinct[rows[is_absent]])[0]
        raise ModelError(f"{where} has the level {level}{at(first(is_absent))}, which {complaint}")
    return codes


def is_among(column: Column, wanted: tuple[Scalar, ...]) -> np.ndarray:
    """Whether each row has one of these labels."""
    rows, distinct = factorized(column.values, column.where)
    places = checked_positions(as_labels(wanted, "the labels").unique(), distinct, column.where)
    return np.isin(rows, places)


def are_equal(one: Column, other: Column) -> np.ndarray:
    """Whether each row has the same label in both."""
    rows, distinct = factorized(one.values, one.where)
    other_rows, other_distinct = factorized(other.values, other.where)
    return checked_positions(other_distinct, distinct, one.where)[other_rows] == rows


def order_of(column: Column, name: str) -> Labels:
    """The levels of an ordered category, lowest first. `name` is that of the formula.

    For a column of the table, the order is declared as a dimension and read back under a fit, since new rows may be
    plain text.
    """
    if column.name is None:
        return _listed_order(column)
    dimension = order_dimension(name, column.name)
    order = fitted_labels(dimension) if uses_earlier_fit() else _listed_order(column)
    if order is None:
        raise ModelError(f"{column.where} was not fitted as an ordered category; pass it as it was fitted")
    dim(dimension, order)
    return order


def order_dimension(formula_name: str, column_name: str) -> str:
    """The name of the dimension under which a fit keeps a column's order."""
    return as_name(f"{formula_name}.{column_name}.order")


def _listed_order(column: Column) -> Labels:
    """The levels of a column that is itself an ordered category. Any other column is refused."""
    listed = categories(column.values)
    if listed is None or not is_ordered(column.values):
        raise ModelError(
            f'{column.where} has no order; make it an ordered category, or write ordered(f, levels=c("low", "high")) '
            "in its place"
        )
    return as_labels(listed, column.where)


def ranks_in(order: Labels, value: Value) -> np.ndarray:
    """The place in an order of one label, or of each row's."""
    complaint = f"is not in the order {some(quoted(order))}"
    if isinstance(value, Column):
        return codes_among(as_factor(value), order, complaint)
    (place,) = positions(as_labels([value], "the level"), order)
    if place < 0:
        raise ModelError(f"{value!r} {complaint}; use one of those")
    return np.array(place)


def levels_of(column: Column, dimension: str, where: str) -> Levels:
    """A column as a factor, whose levels are declared as this dimension so that the fit keeps them.

    The levels are those that some fitted row has. Under a fit, any other level is refused.
    """
    labels = fitted_labels(dimension)
    if labels is None:
        if uses_earlier_fit():
            raise ModelError(f"{where} holds {column.kind.value}, but it was not fitted as a factor; pass numbers")
        labels = _levels_in_order(column, where)
    complaint = f"was not fitted; use one of {some(quoted(labels))}. Only a group term, (1 | g), can take new levels"
    codes = codes_among(column, labels, complaint, where)
    dim(dimension, labels)
    return Levels(codes, labels, column.has_sum_contrasts)


def _levels_in_order(column: Column, where: str) -> Labels:
    """The levels that occur: in the order of the column's categories or else sorted, with any reference first."""
    distinct = factorized(column.values, where)[1]
    checks.check_exact_labels(distinct, where)
    checks.check_distinct_labels(distinct, str(column.name))
    listed = categories(column.values)
    labels = in_order(distinct) if listed is None else as_labels(listed, where)
    labels = labels[positions(labels, distinct) >= 0]
    if column.reference is None:
        return labels
    reference = column.reference
    if kind_of(labels) == "numbers":  # R writes a numeric level as text, as in ref="2"
        by_text = {str(label).removesuffix(".0"): label for label in labels}
        reference = by_text.get(str(reference), reference)
    (place,) = positions(as_labels([reference], where), labels)
    if place < 0:
        raise ModelError(f"{where} has no level {column.reference!r}; its levels are {some(quoted(labels))}")
    others = np.delete(np.arange(len(labels)), place)
    return labels[[place, *others]]
