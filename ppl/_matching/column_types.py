"""Give new data the types that were fitted: categories, time zones, units of time, and the order of columns."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real

import narwhals as nw
import numpy as np

from ppl._fit.record import FitRecord, Json
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._model import Model
from ppl._utils.errors import ModelError
from ppl._utils.labels import (
    as_labels,
    categories,
    column_names,
    in_zone,
    is_ordered,
    kind_of,
    positions,
    time_zone,
    with_column_order,
)


def note_types(record: FitRecord, columns: dict[str, Value]) -> None:
    for name, column in columns.items():
        if (zone := _zone_of(column)) is not None:
            record.zones[name] = zone
        if name in record.unread:
            continue
        if unit := _unit_of(column):
            record.units[name] = unit
        if categories(column) is not None:
            record.categories[name] = _plain_categories(column), is_ordered(column)


def with_fitted_types(model: Model, record: FitRecord) -> Model:
    def in_fitted_order(name: str, value: Value) -> Value:
        return (
            with_column_order(value, record.columns.get(f"the argument {name}", ()))
            if arguments.shape_of(value)
            else value
        )

    model = arguments.with_variables(model, in_fitted_order, record.entries)
    model = arguments.with_columns(
        model, {name: partial(_with_zone, name, each) for name, each in record.zones.items()}
    )
    model = arguments.with_columns(
        model, {name: partial(_with_unit, name, each) for name, each in record.units.items()}
    )
    listed = {name: partial(_with_categories, name, each) for name, each in record.categories.items()}
    return arguments.with_columns(model, listed)


def other_orders(model: Model, record: FitRecord) -> dict[str, Model]:
    """For each list of names that is not as it was fitted, the model with that list reversed.

    Those are a column's categories, a table's columns, and a list that picks some of them.
    """
    changes: dict[str, Callable[[Value], Value]] = {}
    for name, column in arguments.columns_of(model).items():
        own = categories(column)
        if own is not None and name in record.categories and _plain_categories(column) != record.categories[name][0]:
            changes[name] = partial(_categorical, list(own)[::-1], is_ordered(column))
    headings = {column for names in record.columns.values() for column in names}
    variables = arguments.variables(model)
    for name in arguments.shapes(model):
        value = variables[name]
        names = column_names(value) or []
        picks_columns = isinstance(value, list | tuple) and all(
            isinstance(item, str) and item in headings for item in value
        )
        if not set(names) <= set(record.columns.get(f"the argument {name}", names)):
            changes[name] = partial(with_column_order, order=names[::-1])
        elif picks_columns and record.inputs is not None and arguments.fingerprint(value) not in record.inputs:
            changes[name] = lambda items: items[::-1]
    return {name: arguments.with_columns(model, {name: change}) for name, change in changes.items()}


def _plain_categories(column: Value) -> list[Json]:
    listed = list(categories(column))
    return (
        np.array(listed).tolist()
        if all(isinstance(each, Real | np.bool_) for each in listed)
        else list(map(str, listed))
    )


def _with_categories(name: str, kept: tuple[list[Json], bool], column: Value) -> Value:
    """A column with the fitted categories, and then any others that its rows have."""
    import pandas as pd

    listed, ordered = kept
    if len(arguments.shape_of(column)) != 1 or isinstance(column, list | tuple):
        return column
    if categories(column) is not None and (_plain_categories(column), is_ordered(column)) == tuple(kept):
        return column
    own = as_labels(pd.Series(arguments.as_array(column)).dropna().unique(), name)
    fitted = as_labels(listed, name)
    if (len(own) and kind_of(own) != kind_of(fitted)) or (hasattr(column, "cast") and kind_of(fitted) != "text"):
        return column
    return _categorical([*listed, *own[positions(own, fitted) < 0]], ordered, column)


def _categorical(listed: Sequence[Value], ordered: bool, column: Value) -> Value:
    import pandas as pd

    if hasattr(column, "cast"):
        return nw.from_native(column, series_only=True).cast(nw.String).cast(nw.Enum(map(str, listed))).to_native()
    values = np.asarray(column, object)
    is_present = ~pd.isna(values)
    codes = np.full(len(values), -1)
    codes[is_present] = positions(as_labels(values[is_present], ""), as_labels(list(listed), ""))
    return arguments.like(column, pd.Categorical.from_codes(codes, listed, ordered))


def _zone_of(column: Value) -> str | None:
    """The name of the zone of a column of times, "" if they have none, or None if it holds something else."""
    if (zone := time_zone(column)) is not None:
        return str(zone)
    return "" if str(getattr(column, "dtype", "")).lower().startswith("datetime") else None


def _with_zone(name: str, zone: str, column: Value) -> Value:
    """A column of times in the zone that was fitted. Times that have none are read in it."""
    import pandas as pd

    if _zone_of(column) in (None, zone):
        return column
    if not zone:
        raise ModelError(f"{name} has times with a zone, but those that were fitted had none; remove the zone")
    if hasattr(column, "cast"):
        return column.dt.convert_time_zone(zone) if time_zone(column) else column.dt.replace_time_zone(zone)
    return arguments.like(column, in_zone(pd.DatetimeIndex(column), zone))


def _unit_of(column: Value) -> str | None:
    """The unit that a column of times or durations counts in."""
    found = re.match(r"(?:datetime64\[|timedelta64\[|\w+\(time_unit=')(\w+)", str(getattr(column, "dtype", "")))
    return found[1] if found else None


def _with_unit(name: str, unit: str, column: Value) -> Value:
    if _unit_of(column) in (None, unit):
        return column
    if hasattr(column, "cast"):
        converted = column.dt.cast_time_unit(unit if unit in ("ms", "us", "ns") else "ms")
    elif hasattr(column, "iloc") or hasattr(column, "as_unit"):
        times = column.dt if hasattr(column, "iloc") else column
        converted = times.as_unit(unit if unit in ("ms", "us", "ns") else "s")
    else:
        converted = column.astype(f"{column.dtype.kind}8[{unit}]")
    if ((np.asarray(converted) != np.asarray(column)) & ~arguments.gaps(column)).any():
        raise ModelError(
            f'{name} has times that the fitted unit, "{unit}", cannot hold; round them to it, or fit with a finer one'
        )
    return converted
