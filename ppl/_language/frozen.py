"""What a fit hands to a body that runs on other data: its levels, its constants and the order of its columns.

The *levels* of a dimension are its entries, each of which has a label. The *given* labels are those of the new data.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ppl._language.dimensions import Dimension, Dimensions, Kept
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, at, first, quoted, some
from ppl._utils.labels import Labels, are_same, checked_positions, joined, positions
from ppl._utils.tables import axes_of, column_names, with_column_order

# The levels of a dimension within the body: the fitted ones and then the new, or just those that the data gives.
Order: TypeAlias = Literal["fitted", "given"]


class RowLabels(NamedTuple):
    """The column that `index` was given. Row i has the label `distinct[codes[i]]`."""

    codes: np.ndarray
    distinct: Labels


def table_key(kind: str, name: str) -> str:
    """The key under which a fit keeps the columns of a site's table. It is part of the stored format."""
    return f'{kind}("{name}")'


def unseen_labels(dim: str, labels: Labels, by_row: "Labels | None") -> ModelError:
    """The refusal of labels that the fit lacks. `by_row` has each row's label, if the dimension has rows."""
    where = ""
    if by_row is not None:
        is_unseen = positions(by_row, labels) >= 0
        where = f", first{at(first(is_unseen))}" if is_unseen.any() else ""
    return ModelError(
        f'the fit has not seen {some(quoted(labels))} in "{dim}"{where}; correct the label, or draw new groups '
        f'from their population with new_levels={{"{dim}": "sample"}}'
    )


@dataclass(frozen=True)
class Frozen:
    """The parts of a fit that stay the same when its body runs on other data."""

    labels: Mapping[str, Labels]  # by dimension
    arrays: Mapping[str, np.ndarray]  # by constant, data site or fixed parameter
    dims: Mapping[str, Sequence[str | None]]  # of those
    columns: Mapping[str, Sequence[str]]  # of each table, by `table_key`
    orders: Mapping[str, Order] = field(default_factory=dict)  # by default "fitted" for `index`, and "given" for `dim`
    open: Collection[str] | None = None  # the dimensions in which `index` may meet new labels; None for all
    # Dummy labels to put before and after the new ones, to test whether levels that no row has change a result.
    spare: Mapping[str, tuple[Labels, Labels]] = field(default_factory=dict)

    def dimension(self, name: str, given: Labels, rows: RowLabels | None = None) -> Dimension:
        """The dimension that the body gets where its data lists the `given` labels.

        In the order "given" it has just those labels. In the order "fitted" it has the fitted ones and then any new.
        `rows` is the column of labels if `index` declares the dimension, and None if `dim` does. A new label in such a
        column is refused unless the dimension is `open`.
        """
        order = self.orders.get(name, "given" if rows is None else "fitted")
        if name not in self.labels or (rows is None and order == "given"):
            return Dimension(len(given), given)
        fitted = self.labels[name]
        if rows is not None:
            given = given[positions(given, rows.distinct) >= 0]  # a column may list categories that no row has
        new = given[checked_positions(given, fitted, f'the fit\'s dimension "{name}"') < 0]
        is_closed = self.open is not None and name not in self.open
        if len(new) and is_closed and rows is not None:
            raise unseen_labels(name, new, rows.distinct[rows.codes])
        if order == "given":
            return Dimension(len(given), given)
        before, after = self.spare.get(name, (fitted[:0], fitted[:0]))
        labels = joined(fitted, before, new, after) if len(new) else fitted
        return Dimension(len(labels), labels, given=None if are_same(given, labels) else given)

    def kept(self, name: str) -> Kept | None:
        """The fit's array of this name with its labels, if it has one."""
        if name not in self.arrays:
            return None
        dims = self.dims.get(name) or [None] * self.arrays[name].ndim
        return Kept(self.arrays[name], [self.labels.get(dim or "") for dim in dims])

    def constant(self, name: str, value: Numbers, dimensions: Dimensions) -> np.ndarray:
        """The fit's value of a constant, reordered to follow the labels that its dimensions now have.

        `value` is what the body has just worked out; only its labels are read. A constant that the fit lacks is
        refused, and so is a label for which it has no entry.
        """
        where = f'constant("{name}")'
        kept = self.kept(name)
        if kept is None:
            raise ModelError(
                f"the fit keeps no {where}, so that part of the model was not fitted, as with the spline or process "
                "of a new group; fit this model, and keep its constant_data"
            )
        array = kept.values
        own_labels = dict(enumerate(labels for _, labels in axes_of(value)))
        for axis, (dim, fitted) in enumerate(zip(self.dims.get(name, ()), kept.labels, strict=False)):
            if dim is None or fitted is None:
                continue
            wanted = dimensions.labels.get(dim)
            if wanted is None and self.orders.get(dim) != "fitted":  # the dimension is declared further down
                wanted = own_labels.get(axis)
            if wanted is None:
                continue
            places = positions(wanted, fitted)
            if (places < 0).any():
                raise ModelError(
                    f'{where} has an entry for each fitted "{dim}", and none for {some(quoted(wanted[places < 0]))}; '
                    f'pass such values through ppl.data, with dims="{dim}"'
                )
            array = array.take(places, axis)
        return array

    def in_column_order(self, table: Numbers, key: str, where: str) -> Numbers:
        """The table with its columns in the fitted order. One that has other columns than were fitted is refused."""
        own = column_names(table)
        fitted = self.columns.get(key)
        if own is None or fitted is None:
            return table
        if set(own) != set(fitted):
            raise ModelError(
                f"{where} has the columns {some(own)}, but {some(fitted)} were fitted; pass those. For dummies, make "
                "the column categorical before fitting, so that every level has its column"
            )
        return with_column_order(table, fitted)
