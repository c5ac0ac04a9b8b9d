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
from ppl._utils.labels import as_labels, in_zone, kind_of, positions, time_zone
from ppl._utils.tables import categories, column_names, is_ordered, with_column_order


def argument_key(name: str) -> str:
    """The key under which a fit keeps the columns of a table among the arguments. It is part of the stored format."""
    return f"the argument {name}"


def note_types(record: FitRecord, columns: dict[str, Value]) -> None:
    """Note the zone, the unit of time and the categories of each column that has any."""
    for name, column in columns.items():
        zone = _zone_of(column)
        if zone is not None:
            record.zones[name] = zone
        if name in record.unread:
            continue
        if unit := _unit_of(column):
            record.units[name] = unit
        if categories(column) is not None:
            record.categories[name] = _plain_categories(column), is_ordered(column)


def with_fitted_types(model: Model, record: FitRecord) -> Model:
    """The model with its arguments in the types, and its tables and dicts in the orders, that the record notes."""

    def in_fitted_order(name: str, value: Value) -> Value:
        if not arguments.shape_of(value):
            return value
        return with_column_order(value, record.columns.get(argument_key(name), ()))

    model = arguments.with_variables(model, in_fitted_order, record.entries)
    zones = {name: partial(_with_zone, name, zone) for name, zone in record.zones.items()}
    units = {name: partial(_with_unit, name, unit) for name, unit in record.units.items()}
    listed = {name: partial(_with_categories, name, kept) for name, kept in record.categories.items()}
    for changes in (zones, units, listed):
        model = arguments.with_columns(model, changes)
    return model


def other_orders(model: Model, record: FitRecord) -> dict[str, Model]:
    """By variable whose list of names differs from the fitted one, the model with that list reversed.

    The lists are a column's categories, a table's columns, and an argument that lists columns by name. Running the
    reversed model shows whether the results depend on the list's order.
    """
    reversals: dict[str, Callable[[Value], Value]] = {}
    for name, column in arguments.columns_of(model).items():
        own = categories(column)
        if own is not None and name in record.categories and _plain_categories(column) != record.categories[name][0]:
            reversals[name] = partial(_categorical, list(own)[::-1], is_ordered(column))
    headings = {heading for names in record.columns.values() for heading in names}
    for name, value in arguments.variables(model).items():
        if not arguments.shape_of(value):
            continue
        names = column_names(value) or []
        has_new_columns = not set(names) <= set(record.columns.get(argument_key(name), names))
        is_list = isinstance(value, list | tuple)
        picks_columns = is_list and all(isinstance(item, str) and item in headings for item in value)
        if has_new_columns:
            reversals[name] = partial(with_column_order, order=names[::-1])
        elif picks_columns and record.inputs is not None and arguments.fingerprint(value) not in record.inputs:
            reversals[name] = lambda items: items[::-1]
    return {name: arguments.with_columns(model, {name: reverse}) for name, reverse in reversals.items()}


def _plain_categories(column: Value) -> list[Json]:
    """A column's categories as the record keeps them: numbers and flags as they are, and anything else as text."""
    listed = list(categories(column))
    are_numbers = all(isinstance(each, Real | np.bool_) for each in listed)
    return np.array(listed).tolist() if are_numbers else list(map(str, listed))


def _with_categories(name: str, kept: tuple[list[Json], bool], column: Value) -> Value:
    """A column with the fitted categories, and then any others that its rows have.

    A column that cannot take them, such as one of numbers where text was fitted, is returned as it is.
    """
    import pandas as pd

    listed, ordered = kept
    if len(arguments.shape_of(column)) != 1 or isinstance(column, list | tuple):
        return column
    if categories(column) is not None and (_plain_categories(column), is_ordered(column)) == tuple(kept):
        return column
    own = as_labels(pd.Series(arguments.as_array(column)).dropna().unique(), name)
    fitted = as_labels(listed, name)
    if len(own) and kind_of(own) != kind_of(fitted):
        return column
    if arguments.is_polars(column) and kind_of(fitted) != "text":  # it has categories only of text
        return column
    return _categorical([*listed, *own[positions(own, fitted) < 0]], ordered, column)


def _categorical(listed: Sequence[Value], ordered: bool, column: Value) -> Value:
    """A column of pandas or polars with these categories."""
    import pandas as pd

    if arguments.is_polars(column):
        return nw.from_native(column, series_only=True).cast(nw.String).cast(nw.Enum(map(str, listed))).to_native()
    values = np.asarray(column, object)
    is_present = ~pd.isna(values)
    codes = np.full(len(values), -1)
    codes[is_present] = positions(as_labels(values[is_present], ""), as_labels(list(listed), ""))
    return arguments.like(column, pd.Categorical.from_codes(codes, listed, ordered))


def _zone_of(column: Value) -> str | None:
    """The name of the zone of a column of times, "" if they have none, or None if it holds something else."""
    zone = time_zone(column)
    if zone is not None:
        return str(zone)
    return "" if str(getattr(column, "dtype", "")).lower().startswith("datetime") else None


def _with_zone(name: str, zone: str, column: Value) -> Value:
    """A column of times in the fitted zone. Times with no zone are read in it. If the fit had none, one is refused."""
    import pandas as pd

    if _zone_of(column) in (None, zone):
        return column
    if not zone:
        raise ModelError(f"{name} has times with a zone, but those that were fitted had none; remove the zone")
    if arguments.is_polars(column):
        return column.dt.convert_time_zone(zone) if time_zone(column) else column.dt.replace_time_zone(zone)
    return arguments.like(column, in_zone(pd.DatetimeIndex(column), zone))


def _unit_of(column: Value) -> str | None:
    """The unit that a column of times or durations counts in."""
    found = re.match(r"(?:datetime64\[|timedelta64\[|\w+\(time_unit=')(\w+)", str(getattr(column, "dtype", "")))
    return found[1] if found else None


def _with_unit(name: str, unit: str, column: Value) -> Value:
    """A column of times or durations in the fitted unit, or the nearest that its library has.

    It is refused if that would change any value.
    """
    if _unit_of(column) in (None, unit):
        return column
    if arguments.is_polars(column):
        converted = column.dt.cast_time_unit(unit if unit in ("ms", "us", "ns") else "ms")
    elif hasattr(column, "iloc") or hasattr(column, "as_unit"):
        times = column.dt if hasattr(column, "iloc") else column
        converted = times.as_unit(unit if unit in ("ms", "us", "ns") else "s")
    else:
        converted = column.astype(f"{column.dtype.kind}8[{unit}]")
    is_changed = np.asarray(converted) != np.asarray(column)
    if (is_changed & ~arguments.gaps(column)).any():
        raise ModelError(
            f'{name} has times that the fitted unit, "{unit}", cannot hold; round them to it, or fit with a finer one'
        )
    return converted
