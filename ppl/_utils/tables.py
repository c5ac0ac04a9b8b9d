"""What a pandas, polars or xarray value says of itself: its categories, its axes and the names of its columns."""

import contextlib
import re
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np

from ppl._utils.errors import ModelError
from ppl._utils.labels import Labels, factorized

if TYPE_CHECKING:
    import pandas as pd


def is_ordered(column: Any) -> bool:
    """Whether the order of a column's categories is the user's own, as that of a polars enum always is."""
    is_enum = "enum" in str(column.dtype).lower()
    return bool(getattr(column.dtype, "ordered", is_enum))


def categories(value: Any) -> Any:
    """The categories of a pandas categorical or a polars enum, in order; or None for any other value.

    pandas keeps an order even for unordered categories. A polars `Categorical` has none of its own.
    """
    import pandas as pd

    column = nw.from_native(value, series_only=True, pass_through=True)
    if isinstance(column, nw.Series) and isinstance(column.dtype, nw.Enum):
        return list(column.dtype.categories)
    is_categorical = isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    return value.dtype.categories if is_categorical else None


def axes_of(value: object) -> list[tuple[Any, "Labels | None"]]:
    """The name and the labels of each axis of a pandas, polars or xarray value. Other values have none.

    The labels of an axis are None if they repeat or some are missing, or if they only count from 0 and have no name.
    """
    import pandas as pd

    if isinstance(value, pd.Series | pd.DataFrame):
        return [(index.name, _axis_labels(index, index.name)) for index in value.axes]
    if hasattr(value, "dims") and hasattr(value, "indexes"):
        axes = []
        for dim in value.dims:
            is_default_name = re.search(r"dim_\d+$", str(dim))
            name = None if is_default_name else dim
            axes.append((name, _axis_labels(value.indexes.get(dim), name)))
        return axes
    names = column_names(value)
    return [(None, None), (None, _axis_labels(pd.Index(names), None))] if names else []


def _axis_labels(index: "pd.Index | None", name: Hashable) -> "Labels | None":
    """The labels of an index, if they tell its entries apart and are more than row numbers."""
    if index is None:
        return None
    if index.dtype.kind in "iu":
        are_row_numbers = name is None and np.array_equal(index, np.arange(len(index)))
        return index if index.is_unique and not are_row_numbers else None
    with contextlib.suppress(ModelError, TypeError):  # some are missing, or cannot be hashed
        _, distinct = factorized(index, "")
        if len(distinct) == len(index):
            return distinct
    return None


def column_names(value: Any) -> list[str] | None:
    """The names of the columns of a table or of an xarray matrix, if each has its own."""
    import pandas as pd

    is_matrix = hasattr(value, "indexes") and getattr(value, "ndim", 0) == 2
    columns = value.indexes.get(value.dims[1]) if is_matrix else getattr(value, "columns", None)
    if not isinstance(columns, list | pd.Index) or isinstance(columns, pd.RangeIndex):
        return None
    names = [str(name) for name in columns]
    are_distinct = len(set(names)) == len(names)
    return names if names and are_distinct else None


def with_column_order(table: Any, order: Iterable[str]) -> Any:
    """The table with those of its columns that are listed put in that order, in the places that they held."""
    place_of = {name: place for place, name in enumerate(column_names(table) or ())}
    listed = [place_of[name] for name in order if name in place_of]
    if listed == sorted(listed):
        return table
    places = np.arange(len(place_of))
    places[sorted(listed)] = listed
    by_position = getattr(table, "iloc", table)
    return by_position[:, places.tolist()]
