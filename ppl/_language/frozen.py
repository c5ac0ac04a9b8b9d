"""What a fit hands to a body that runs on other data: its levels, its constants and the order of its columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ppl._language.dimensions import Dimension, Dimensions, Kept
from ppl._utils.errors import ModelError, at, first, quoted, some
from ppl._utils.labels import (
    Labels,
    are_same,
    axes_of,
    checked_positions,
    column_names,
    joined,
    positions,
    with_column_order,
)

# The levels of a dimension within the body: the fitted ones and then the new, or just those that the data gives.
Order = Literal["fitted", "given"]


def unseen_labels(dim: str, labels: Labels, by_row: "Labels | None") -> ModelError:
    """`by_row` has each row's label, if the dimension has rows."""
    is_unseen = np.zeros(0, bool) if by_row is None else positions(by_row, labels) >= 0
    where = f", first{at(first(is_unseen))}" if is_unseen.any() else ""
    return ModelError(
        f'the fit has not seen {some(quoted(labels))} in "{dim}"{where}; correct the label, or draw new groups '
        f'from their population with new_levels={{"{dim}": "sample"}}'
    )


@dataclass(frozen=True)
class Frozen:
    labels: Mapping[str, Labels]  # by dimension
    arrays: Mapping[str, np.ndarray]  # by constant, data site or fixed parameter
    dims: Mapping[str, Sequence[str | None]]  # of those
    columns: Mapping[str, Sequence[str]]  # by the statement of a table
    orders: Mapping[str, Order] = field(default_factory=dict)  # by default "fitted" for `index`, and "given" for `dim`
    open: Collection[str] | None = None  # the only dimensions in which `index` may meet new labels
    spare: Mapping[str, tuple[Labels, Labels]] = field(default_factory=dict)  # to put before and after new levels

    def dimension(self, name: str, given: Labels, rows: "Labels | None" = None, codes: Any = None) -> Dimension:
        """A dimension for which the data lists these labels.

        `rows` has those that `index` met, as it met them, and `codes` each row's place among those.
        """
        if name not in self.labels:
            return Dimension(len(given), given)
        fitted = self.labels[name]
        order = self.orders.get(name, "given" if rows is None else "fitted")
        if rows is None and order != "fitted":
            return Dimension(len(given), given)
        if rows is not None:
            given = given[positions(given, rows) >= 0]  # a column may list categories that no row has
        is_new = checked_positions(given, fitted, f'the fit\'s dimension "{name}"') < 0
        if rows is not None and is_new.any() and self.open is not None and name not in self.open:
            raise unseen_labels(name, given[is_new], rows[codes])
        if order != "fitted":
            return Dimension(len(given), given)
        before, after = self.spare.get(name, (fitted[:0], fitted[:0]))
        labels = joined(fitted, before, given[is_new], after) if is_new.any() else fitted
        return Dimension(len(labels), labels, given=None if are_same(given, labels) else given)

    def kept(self, name: str) -> Kept | None:
        if name not in self.arrays:
            return None
        dims = self.dims.get(name) or [None] * self.arrays[name].ndim
        return Kept(self.arrays[name], [self.labels.get(dim or "") for dim in dims])

    def constant(self, name: str, value: Any, dimensions: Dimensions) -> np.ndarray:
        """The kept value, along the labels that its dimensions now have. `value` is the body's own."""
        where = f'constant("{name}")'
        if (kept := self.kept(name)) is None:
            raise ModelError(
                f"the fit keeps no {where}, so that part of the model was not fitted, as with the spline or process "
                "of a new group; fit this model, and keep its constant_data"
            )
        array, own = kept.values, dict(enumerate(labels for _, labels in axes_of(value)))
        for axis, (dim, fitted) in enumerate(zip(self.dims.get(name, ()), kept.labels, strict=False)):
            wanted = dimensions.labels.get(dim or "")
            if wanted is None and self.orders.get(dim or "") != "fitted":  # the dimension is declared further down
                wanted = own.get(axis)
            if wanted is None or fitted is None:
                continue
            if ((places := positions(wanted, fitted)) < 0).any():
                raise ModelError(
                    f'{where} has an entry for each fitted "{dim}", and none for {some(quoted(wanted[places < 0]))}; '
                    f'pass such values through ppl.data, with dims="{dim}"'
                )
            array = array.take(places, axis)
        return array

    def in_column_order(self, table: Any, where: str) -> Any:
        """A table whose columns no dimension labels, with them in the fitted order."""
        own, fitted = column_names(table), self.columns.get(where)
        if own is None or fitted is None:
            return table
        if set(own) != set(fitted):
            raise ModelError(
                f"{where} has the columns {some(own)}, but {some(fitted)} were fitted; pass those. For dummies, make "
                "the column categorical before fitting, so that every level has its column"
            )
        return with_column_order(table, fitted)
