"""The columns of a table, the kinds that they come in, and the checks on the values of a formula's expressions.

A *flag* is a boolean. "Under a fit" means that the model runs with the levels and constants that a fit has kept, as it
does on new rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from ppl._language import checks
from ppl._language.kept import uses_earlier_fit
from ppl._utils.arrays import is_traced, numbers, to_numpy
from ppl._utils.errors import ModelError, brief, some, whole_number
from ppl._utils.tables import categories

Native: TypeAlias = Any  # a table or a column as the user holds it: of pandas, polars, NumPy or plain Python
Scalar: TypeAlias = bool | int | float | str | None
_LARGEST = 1e140  # whose square leaves a float room for a sum over any count of rows
_ROUNDING = 2e-15  # of a value. A judgement: nine times a float's epsilon, which a short sum may be off by


class ColumnKind(Enum):
    NUMBERS = "numbers"
    FLAGS = "flags"  # a factor, and 0 and 1 in arithmetic
    LABELS = "text or categories"  # a factor
    TIMES = "dates or durations"  # the input of a smooth, or the labels of groups
    UNKNOWNS = "values that depend on a parameter"  # as an imputed predictor does
    OTHER = "neither numbers, flags nor text alone"


_KINDS_BY_PANDAS_NAME = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "empty"), ColumnKind.NUMBERS),
    "boolean": ColumnKind.FLAGS,
    **dict.fromkeys(("string", "bytes"), ColumnKind.LABELS),
    **dict.fromkeys(("date", "datetime", "datetime64", "period", "timedelta", "timedelta64"), ColumnKind.TIMES),
}
_WAYS_TO_NUMBERS = {
    ColumnKind.LABELS: 'compare it, as in I(f == "a"), or convert it to numbers first',
    ColumnKind.TIMES: 'divide by a unit first, as in (dates - start) / np.timedelta64(1, "D"), or write factor(x) to '
    "take them as levels",
    ColumnKind.UNKNOWNS: "an imputed predictor can stand only by itself or in an interaction, so transform the column "
    "before it is imputed",
    ColumnKind.OTHER: "convert it to one of those first, with .astype(float) or .astype(str)",
}


@dataclass(frozen=True, eq=False)
class Column:
    """A value for each row: a column of the table, or what an expression has made of some."""

    values: Native
    kind: ColumnKind
    name: str | None = None  # in the table
    reference: Scalar = None  # the level to put first
    has_sum_contrasts: bool = False

    @property
    def where(self) -> str:
        """The column as a message names it."""
        return "its value" if self.name is None else f"the column {self.name!r}"

    def refusal(self) -> ModelError:
        """The error for a column of this kind that stands where numbers are needed."""
        return ModelError(f"{self.where} holds {self.kind.value}; {_WAYS_TO_NUMBERS[self.kind]}")


Value: TypeAlias = Column | Scalar | tuple[Scalar, ...]  # of an expression


def as_value(array: np.ndarray) -> Value:
    """The result of a calculation, as a number or as a column with no name."""
    if not np.ndim(array):
        return np.asarray(array).item()
    return Column(array, ColumnKind.FLAGS if array.dtype == bool else ColumnKind.NUMBERS)


def as_column(value: Value) -> Column:
    """The value, which is refused unless it is a column."""
    if not isinstance(value, Column):
        raise ModelError(f"{brief(value)} stands where a column is needed; name one, without quotes")
    return value


def as_floats(value: Value) -> np.ndarray:
    """A number or a column as floats, so that a power of whole numbers cannot overflow.

    A column of the table is refused if it has a missing or infinite value. A calculated one may hold NaN, as the branch
    of an `ifelse` that is not taken does.
    """
    if isinstance(value, int | float):
        return np.array(float(value))
    if not isinstance(value, Column):
        raise ModelError(f"{brief(value)} stands where a number or a column of numbers is needed")
    if value.kind not in (ColumnKind.NUMBERS, ColumnKind.FLAGS):
        raise value.refusal()
    array = numbers(value.values, value.where).astype(float, copy=False)
    if array.ndim > 1:
        raise ModelError("poly(), ns() and bs() make several columns, so nothing can be calculated from them")
    return array if value.name is None else checks.complete(array, value.where)


def finite_floats(value: Value) -> np.ndarray:
    """A column as floats. It is refused unless every one is finite, and it passes `moderate`."""
    column = as_column(value)
    floats = checks.complete(as_floats(column), column.where)
    return moderate(floats, column.where)


def moderate(array: np.ndarray, where: str) -> np.ndarray:
    """The array, which is refused if it is so large or so small that a float could not hold the sum of its squares.

    Under a fit it may be as small as it likes, since nothing is divided by the size of new rows.
    """
    largest = max(array.max(initial=0), -array.min(initial=0))
    least = 0 if uses_earlier_fit() else 1 / _LARGEST
    if largest and not least < largest < _LARGEST:
        raise ModelError(f"{where} is as far from 0 as {largest:.3g}, whose square is beyond a float; use other units")
    return array


def is_constant(array: np.ndarray) -> np.ndarray:
    """For each column, whether it is the same in every row but for rounding."""
    low = array.min(0, initial=np.inf)
    high = array.max(0, initial=-np.inf)
    return high - low <= _ROUNDING * abs(high)


def in_precision_of(value: Value, floats: np.ndarray) -> np.ndarray:
    """`floats`, rounded to the precision of the column `value`, so that 0.1 equals the 0.1 of a float32 column."""
    if not isinstance(value, Column) or value.kind is not ColumnKind.NUMBERS:
        return floats
    dtype = numbers(value.values, value.where).dtype
    return floats.astype(dtype) if dtype.kind == "f" else floats


def listed_floats(value: Value, what: str) -> np.ndarray:
    """The numbers of an argument that is one number or a list made by `c(…)`."""
    items = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(item, int | float) and not np.isnan(item) for item in items):
        raise ModelError(f"{what} must be numbers, as in c(10, 20)")
    return np.array(items, float)


def as_count(value: Value, what: str, least: int, most: int) -> int:
    """An argument that must be a whole number from `least` to `most`."""
    count = whole_number(what, "a column" if isinstance(value, Column) else value, least)
    if count > most:
        raise ModelError(f"{what} must be at most {most}, not {count:,}")
    return count


def as_switch(value: Value, what: str) -> bool:
    """An argument that must be TRUE or FALSE."""
    if not isinstance(value, bool):
        raise ModelError(f"{what} must be TRUE or FALSE")
    return value


class TableColumns:
    """The user's table, whose columns are looked up by their exact names and checked when first read."""

    def __init__(self, table: Native) -> None:
        if isinstance(table, Mapping):
            self._keys = list(table)
            self.rows = next((len(column) for column in table.values() if _is_sequence(column)), 0)
        elif hasattr(table, "shape") and hasattr(table, "columns"):
            self._keys = list(table.columns)
            self.rows = len(table)
        else:
            raise ModelError(f"the data must be a pandas or polars DataFrame, or a dict of columns, not {brief(table)}")
        self._table = table
        self._names = [str(key) for key in self._keys]
        self._read: dict[str, Column] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Column:
        if name not in self._read:
            values = self._values_of(name)
            self._read[name] = Column(values, _kind_of(values, f"the column {name!r}"), name)
        return self._read[name]

    def _values_of(self, name: str) -> Native:
        """A column as the user holds it.

        It is refused unless it is the only one of its name, has one value for each row, and has its pandas index in the
        same order as the columns that were read before.
        """
        if self._names.count(name) != 1:
            problem = "has several columns named" if name in self else "has no column"
            raise ModelError(f"the data {problem} {name!r}; its columns are {some(map(repr, self._keys), 20)}")
        key = self._keys[self._names.index(name)]  # which may be a number
        values = self._table[key]
        if not _is_sequence(values) or getattr(values, "ndim", 1) != 1:
            raise ModelError(f"the column {name!r} must have one value for each row, but it is {brief(values)}")
        if len(values) != self.rows:
            raise ModelError(f"the column {name!r} has {len(values)} values, but the data has {self.rows} rows")
        for other in self._read.values():
            if _are_in_other_orders(values, other.values):
                raise ModelError(
                    f"the columns {other.name!r} and {name!r} have the same index in different orders; put them in "
                    "one DataFrame, or pass .to_numpy() to pair them by position"
                )
        return values


def _is_sequence(values: Native) -> bool:
    """Whether something could be a column: it has a length and can be indexed, and is no text or dict."""
    has_axis = getattr(values, "ndim", 1) > 0
    is_indexable = hasattr(values, "__len__") and hasattr(values, "__getitem__")
    return has_axis and is_indexable and not isinstance(values, str | bytes | Mapping)


def _are_in_other_orders(one: Native, other: Native) -> bool:
    """Whether two pandas columns have the same index in different orders, so that their rows would be mispaired."""
    import pandas as pd

    if not (isinstance(one, pd.Series) and isinstance(other, pd.Series)) or one.index.equals(other.index):
        return False
    return bool(one.index.isin(other.index).all())


def _kind_of(values: Native, where: str) -> ColumnKind:
    """What a column holds, by its values and not by how they are stored."""
    import pandas as pd

    if is_traced(values):
        return ColumnKind.UNKNOWNS
    if categories(values) is not None:
        return ColumnKind.LABELS
    # NumPy would make text of a list that mixes numbers and text.
    array = np.fromiter(values, object) if isinstance(values, list | tuple) else to_numpy(values, where)
    inferred = pd.api.types.infer_dtype(array) if array.ndim == 1 else "mixed"
    return _KINDS_BY_PANDAS_NAME.get(inferred, ColumnKind.OTHER)
