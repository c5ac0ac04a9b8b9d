"""Turn numbers, however a user holds them, into NumPy arrays."""

import datetime
import hashlib
import re
from collections.abc import Iterable
from contextvars import ContextVar
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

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

# Set while a body runs on concrete parameter values, which are then JAX arrays and not tracers.
running_eagerly = ContextVar("running_eagerly", default=False)


def is_traced(value: Any) -> bool:
    """Whether the value may depend on parameters, and so cannot be checked or read on the host."""
    if isinstance(value, list | tuple):
        return any(is_traced(item) for item in value)
    return isinstance(value, jax.Array if running_eagerly.get() else jax.core.Tracer)


def namespace(*values: Any) -> Any:
    """NumPy for known values, where JAX would compile or trace; `jax.numpy` for the rest."""
    return jnp if is_traced(values) else np


def as_float(value: Any, where: str) -> Any:
    """A float array: NumPy if the value is known, JAX if it is traced."""
    if is_traced(value):
        return jnp.asarray(value, dtype=float)
    return numbers(value, where).astype(float, copy=False)


def snapshot(value: Any) -> Any:
    """The value as it is now. Densities are worked out after the body has run, and it may reuse an array."""
    return value.copy() if isinstance(value, np.ndarray) else value


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def compact(table: np.ndarray) -> np.ndarray:
    """With length 1 along each axis that it does not vary along."""
    if table.size:
        for axis in range(table.ndim):
            front = table.take([0], axis)
            table = front if (table == front).all() else table
    return table


def digest(arrays: Iterable[Any]) -> str:
    """A hash of the arrays' bytes."""
    hasher = hashlib.sha256()
    for array in arrays:
        array = np.asarray(array)
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return hasher.hexdigest()


def numbers(value: Any, where: str) -> np.ndarray:
    """A bool, integer or float array, in which whatever marked a missing value has become NaN."""
    array = to_numpy(value, where)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "c":
        raise ModelError(f"{where} holds complex numbers; pass the real and imaginary parts apart")
    if array.dtype.kind in "mM" or isinstance(next(array.flat, 0), datetime.date | datetime.timedelta):
        raise ModelError(
            f"{where} holds dates or durations, which have no one numeric scale; divide by a unit, as in "
            '(dates - start) / np.timedelta64(1, "D"), or use them as labels with ppl.dim or ppl.index'
        )
    array = np.where(_missing(array), np.nan, array.astype(object))
    is_number = np.vectorize(lambda item: isinstance(item, Real | Decimal | np.bool_), otypes=[bool])(array)
    if not is_number.all():
        index = first(~is_number)
        if re.match("categor|enum", str(getattr(value, "dtype", "")), re.IGNORECASE):
            raise ModelError(
                f"{where} holds categories, such as {array[index]!r}, not numbers; for an outcome pass their codes "
                "(.cat.codes in pandas, .to_physical() in polars), and for groups pass the column to ppl.index"
            )
        found = "the text" if isinstance(array[index], str | bytes) else "the object"
        raise ModelError(
            f"{where} holds {found} {array[index]!r}{at(index)}, not a number; convert the column first "
            '(read_csv takes decimal=",", thousands= and na_values=), or pass group labels to ppl.index'
        )
    plain = np.array(array.tolist())
    try:
        return plain if plain.dtype.kind in "biuf" else array.astype(float)
    except OverflowError:
        raise ModelError(f"{where} holds a number above 1e308, too large for a float; take its logarithm") from None


def dates(value: Any) -> np.ndarray | None:
    """Dates or times as zoneless NumPy ones, or None if the value holds something else."""
    import pandas as pd

    array = np.asarray(value)
    row = array[0] if array.ndim == 2 and array.size else array.flat[:1]
    if array.dtype.kind == "O" and array.size and all(isinstance(item, datetime.date | pd.Period) for item in row):
        item = row[0]
        times = pd.PeriodIndex(array.ravel()).to_timestamp() if isinstance(item, pd.Period) else array.ravel()
        return pd.to_datetime(times, utc=True).tz_localize(None).to_numpy().reshape(array.shape)
    return array if array.dtype.kind == "M" else None


def columns_apart(value: Any) -> list[Any]:
    """The columns of a table whose columns may have types of their own, or none for anything else."""
    if hasattr(value, "columns"):
        return [
            value.iloc[:, place] if hasattr(value, "iloc") else value[name] for place, name in enumerate(value.columns)
        ]
    array = to_numpy(value, "the inputs") if isinstance(value, list | tuple | np.ndarray) else np.zeros(0)
    return list(array.T) if array.dtype == object and array.ndim == 2 else []


def positions_in_space(value: Any, where: str) -> Any:
    """Finite floats, with dates and durations in days."""
    if is_traced(value):
        return jnp.asarray(value, float)
    if columns := columns_apart(value):
        return np.column_stack([positions_in_space(column, where) for column in columns])
    times = dates(value)
    times = np.asarray(value) if times is None else times - np.datetime64(0, "D")
    if times.dtype.kind == "O" and times.size and isinstance(times.flat[0], datetime.timedelta):
        times = times.astype("m8[us]")
    array = times / np.timedelta64(1, "D") if times.dtype.kind == "m" else as_float(value, where)
    if (wrong := ~np.isfinite(array)).any():
        raise ModelError(f"{where}: the input{at(first(wrong))} is missing or infinite; drop those rows")
    return array


def to_numpy(value: Any, where: str) -> np.ndarray:
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        kind = float if value.dtype.kind in "biuf" else object
        return np.ma.filled(value.astype(kind), np.nan)
    try:
        if _holds_masks(value):  # NumPy would drop them
            return np.array([to_numpy(row, where) for row in value])
        return np.asarray(value)
    except ValueError as error:
        raise ModelError(f"{where} is not a rectangular array: its rows differ in length") from error


def _holds_masks(value: Any) -> bool:
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else set()
    is_nested = bool(kinds & {list, tuple})
    return any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) or (is_nested and any(map(_holds_masks, value)))


def _missing(array: np.ndarray) -> np.ndarray:
    import pandas as pd

    return np.asarray(pd.isna(array))


def row(table: jax.Array, index: jax.Array | int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def with_row(table: jax.Array, index: jax.Array | int, value: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)
