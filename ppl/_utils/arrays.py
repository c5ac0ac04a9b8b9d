"""The types of arrays, and how numbers become arrays however a user holds them."""

import datetime
import hashlib
import re
from collections.abc import Iterable
from contextvars import ContextVar
from decimal import Decimal
from numbers import Real
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ppl._utils.errors import ModelError, at, first

# The types of what the package passes around. Where a value is of one library, write `np.ndarray` or `jax.Array`.

# The length of each axis of an array.
Shape: TypeAlias = tuple[int, ...]

# A NumPy array if the value is known, or a JAX array if it is traced or on a device.
Tensor: TypeAlias = np.ndarray | jax.Array

# Such an array or a single number: whatever arithmetic and `jax.numpy` take as it is.
Numeric: TypeAlias = Tensor | np.number | np.bool_ | float

# Numbers as a user holds them, before they are converted: a number, a list, an array or a table's column.
Numbers: TypeAlias = ArrayLike | jax.Array

# Arrays in tuples, dicts and registered classes, nested in any way. JAX lets any class be such a container, so no
# narrower type is true. Use it only for what goes through `jax.tree`, and name the container where it is known.
PyTree: TypeAlias = Any

Value = TypeVar("Value")

# Set while a body runs on concrete parameter values, which are then JAX arrays and not tracers.
running_eagerly = ContextVar("running_eagerly", default=False)


def is_traced(value: object) -> bool:
    """Whether the value may depend on parameters, and so cannot be checked or read on the host."""
    if isinstance(value, list | tuple):
        return any(is_traced(item) for item in value)
    traced_type = jax.Array if running_eagerly.get() else jax.core.Tracer
    return isinstance(value, traced_type)


def namespace(*values: object) -> ModuleType:
    """`jax.numpy` if any of the values is traced, and otherwise NumPy, which needs no compiling."""
    return jnp if is_traced(values) else np


def as_float(value: object, where: str) -> Any:
    """A float array: NumPy's if the value is known, and JAX's if it is traced. `where` names it in a refusal."""
    if is_traced(value):
        return jnp.asarray(value, dtype=float)
    return numbers(value, where).astype(float, copy=False)


def snapshot(value: Value) -> Value:
    """A copy of a NumPy array, which the body may overwrite before its density is worked out. Other values pass."""
    return value.copy() if isinstance(value, np.ndarray) else value


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether an array of this shape can be broadcast to the target shape."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def compact(table: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one: it has length 1 along each axis where nothing varies."""
    if not table.size:
        return table
    for axis in range(table.ndim):
        front = table.take([0], axis)
        if (table == front).all():
            table = front
    return table


def digest(arrays: Iterable[object]) -> str:
    """The SHA-256 hash of the arrays' contents, end to end. Their shapes and types are not part of it."""
    hasher = hashlib.sha256()
    for array in map(np.asarray, arrays):
        if array.dtype == object:  # whose bytes are only addresses
            hasher.update(repr(array.tolist()).encode())
        else:
            hasher.update(array.tobytes())
    return hasher.hexdigest()


def numbers(value: object, where: str) -> np.ndarray:
    """A bool, integer or float array, in which whatever marked a missing value has become NaN.

    Text, dates, complex numbers and other objects are refused, in a message that starts with `where`.
    """
    array = to_numpy(value, where)
    if array.dtype.kind in "biuf":
        return array
    import pandas as pd  # only now, since `import ppl` converts plain numbers and must stay quick

    if array.dtype.kind == "c":
        raise ModelError(f"{where} holds complex numbers; pass the real and imaginary parts apart")
    first_item = next(array.flat, None)
    if array.dtype.kind in "mM" or isinstance(first_item, datetime.date | datetime.timedelta):
        raise ModelError(
            f"{where} holds dates or durations, which have no one numeric scale; divide by a unit, as in "
            '(dates - start) / np.timedelta64(1, "D"), or use them as labels with ppl.dim or ppl.index'
        )
    items = np.where(pd.isna(array), np.nan, array.astype(object))
    _require_numbers(items, value, where)
    inferred = np.array(items.tolist())
    if inferred.dtype.kind in "biuf":
        return inferred
    try:
        return items.astype(float)  # decimals, fractions, and integers of more than 64 bits
    except OverflowError:
        raise ModelError(f"{where} holds a number above 1e308, too large for a float; take its logarithm") from None


def _require_numbers(items: np.ndarray, column: object, where: str) -> None:
    """Refuse the first of a column's items that is no number."""
    is_number = np.vectorize(lambda item: isinstance(item, Real | Decimal | np.bool_), otypes=[bool])(items)
    if is_number.all():
        return
    index = first(~is_number)
    item = items[index]
    type_name = str(getattr(column, "dtype", ""))
    if re.match("categor|enum", type_name, re.IGNORECASE):
        raise ModelError(
            f"{where} holds categories, such as {item!r}, not numbers; for an outcome pass their codes "
            "(.cat.codes in pandas, .to_physical() in polars), and for groups pass the column to ppl.index"
        )
    found = "the text" if isinstance(item, str | bytes) else "the object"
    raise ModelError(
        f"{where} holds {found} {item!r}{at(index)}, not a number; convert the column first "
        '(read_csv takes decimal=",", thousands= and na_values=), or pass group labels to ppl.index'
    )


def dates(value: object) -> np.ndarray | None:
    """Dates, times or periods as NumPy's times, which are in UTC; or None if the value holds something else."""
    import pandas as pd

    array = _with_missing_times(value)
    if array.dtype.kind == "M":
        return array
    if array.dtype != object or not array.size:
        return None
    first_row = array[0] if array.ndim == 2 else array.flat[:1]
    if not all(isinstance(item, datetime.date | pd.Period) for item in first_row):
        return None
    times = array.ravel()
    if isinstance(first_row[0], pd.Period):
        times = pd.PeriodIndex(times).to_timestamp()
    in_utc = pd.to_datetime(times, utc=True).tz_localize(None)
    return in_utc.to_numpy().reshape(array.shape)


def _with_missing_times(value: object) -> np.ndarray:
    """`np.asarray`, except that masked dates and durations become NaT."""
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "mM":
        return np.ma.filled(value, np.array(["NaT"], value.dtype)[0])
    return np.asarray(value)


def columns_apart(value: Any) -> list[Numbers]:
    """The columns of a table, or of a matrix of objects, each in its own type. Any other value gives []."""
    if hasattr(value, "columns"):
        if hasattr(value, "iloc"):  # the names of pandas columns may repeat
            return [value.iloc[:, place] for place in range(len(value.columns))]
        return [value[name] for name in value.columns]
    if not isinstance(value, list | tuple | np.ndarray):
        return []
    array = to_numpy(value, "the inputs")
    return list(array.T) if array.dtype == object and array.ndim == 2 else []


def positions_in_space(value: object, where: str) -> Any:
    """The inputs of a smooth function, such as a spline, as floats. Missing and infinite ones are refused.

    Dates count in days since 1970, and durations in days.
    """
    if is_traced(value):
        return jnp.asarray(value, float)
    if columns := columns_apart(value):
        return np.column_stack([positions_in_space(column, where) for column in columns])
    durations = _durations(value)
    positions = as_float(value, where) if durations is None else durations / np.timedelta64(1, "D")
    is_wrong = ~np.isfinite(positions)
    if is_wrong.any():
        raise ModelError(f"{where}: the input{at(first(is_wrong))} is missing or infinite; drop those rows")
    return positions


def _durations(value: object) -> np.ndarray | None:
    """Durations, or the times since 1970 of dates, in NumPy's type; or None if the value holds something else."""
    times = dates(value)
    if times is not None:
        return times - np.datetime64(0, "D")
    array = _with_missing_times(value)
    if array.dtype.kind == "m":
        return array
    return array.astype("m8[us]") if isinstance(next(array.flat, None), datetime.timedelta) else None


def to_numpy(value: object, where: str) -> np.ndarray:
    """`np.asarray`, except that masked entries become NaN and ragged rows are refused."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        dtype = float if value.dtype.kind in "biuf" else object
        return np.ma.filled(value.astype(dtype), np.nan)
    try:
        if isinstance(value, list | tuple) and _holds_masks(value):
            return np.array([to_numpy(row, where) for row in value])
        return np.asarray(value)
    except ValueError as error:
        raise ModelError(f"{where} is not a rectangular array: its rows differ in length") from error


def _holds_masks(value: object) -> bool:
    """Whether nested lists hold a masked array, whose mask `np.asarray` would drop."""
    if not isinstance(value, list | tuple):
        return False
    types = set(map(type, value))  # so that a long list of numbers takes one quick pass
    if any(issubclass(each, np.ma.MaskedArray) for each in types):
        return True
    is_nested = list in types or tuple in types
    return is_nested and any(map(_holds_masks, value))


def row(table: jax.Array, index: jax.Array | int) -> jax.Array:
    """`table[index]`, for an index that is not negative, which spares the compiled code a test."""
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def with_row(table: jax.Array, index: jax.Array | int, value: jax.Array) -> jax.Array:
    """`table.at[index].set(value)`, for an index that is not negative."""
    return jax.lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)
