"""The data that a model was called with: find it, take some of its rows, and give it the types that were fitted."""

import contextlib
import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from ppl._arrays import Shape, digest
from ppl._decorator import Model
from ppl._errors import ModelError, quoted, some
from ppl._labels import as_labels, column_names, in_zone, positions, time_zone

Change = Callable[[str, Any], Any]  # of a variable's name and its value
_MAX_DEPTH = 4  # of containers within containers
_SAMPLED = 2**15  # how many elements of an array its fingerprint covers


def shape_of(value: Any) -> Shape:
    if isinstance(value, list | tuple | range):
        return (len(value), *shape_of(value[0])) if len(value) else (0,)
    if isinstance(value, type):
        return ()
    if hasattr(value, "data_vars"):
        return tuple(value.sizes.values())
    shape = getattr(value, "shape", ())
    return shape if isinstance(shape, tuple) else ()


def _is_record(value: Any) -> bool:
    """Whether it is a plain object that holds arrays."""
    is_plain = type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
    if not is_plain or callable(value) or shape_of(value) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or any(map(shape_of, vars(value).values()))


def _changed(name: str, value: Any, change: Change, order: Sequence[str] = ()) -> Any:
    """A variable, or each of those that it holds, after a change. A dict that has the names of `order` takes that."""
    if name.count("[") > _MAX_DEPTH:
        return value
    if type(value) is dict:
        keys = {f"{name}[{key!r}]": key for key in value}
        listed = [each for each in order if each in keys] + [each for each in keys if each not in order]
        return {keys[each]: _changed(each, value[keys[each]], change, order) for each in listed}
    if _is_record(value):
        record = type(value)() if isinstance(value, types.SimpleNamespace) else object.__new__(type(value))
        vars(record).update(_changed(name, vars(value), change, order))
        return record
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return type(value)(**_changed(name, value._asdict(), change, order))
    if type(value) in (tuple, list) and value and all(getattr(item, "shape", ()) for item in value):
        return type(value)(_changed(f"{name}[{place}]", item, change) for place, item in enumerate(value))
    return change(name, value)


def _arguments(model: Model, change: Change, order: Sequence[str]) -> inspect.BoundArguments:
    call = inspect.signature(model._body.func).bind(*model._body.args, **model._body.keywords)
    call.apply_defaults()
    call.arguments.update({name: _changed(name, value, change, order) for name, value in call.arguments.items()})
    return call


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


def captured(function: Any) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that a function names."""
    if not isinstance(function, types.FunctionType):
        return {}
    names = (name for code in _codes(function.__code__) for name in code.co_names)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    return found


def with_variables(model: Model, change: Change, order: Sequence[str] = ()) -> Model:
    """The model on changed arguments. The data of a body that is passed no array is what it captures."""
    shapes: list[Shape] = []

    def noting(name: str, value: Any) -> Any:
        shapes.append(shape_of(value))
        return change(name, value)

    call, function = _arguments(model, noting, order), model._body.func
    if not any(shapes) and isinstance(function, types.FunctionType):
        values = {name: _changed(name, value, change) for name, value in captured(function).items()}
        cells = tuple(types.CellType(values.pop(name, None)) for name in function.__code__.co_freevars)
        function = types.FunctionType(function.__code__, function.__globals__ | values, None, None, cells)
    return Model(model._name, functools.partial(function, *call.args, **call.kwargs), model._context)


def variables(model: Model) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with_variables(model, found.setdefault)
    return found


def identity(model: Model) -> tuple[str, str]:
    """Digests of the body with what it captures, and of the arguments that are neither arrays nor counts."""
    passed = variables(model)

    def described(value: Any, depth: int) -> str:
        if isinstance(value, types.FunctionType) and depth:
            function = inspect.unwrap(value)
            codes = [(c.co_code, [described(k, 0) for k in c.co_consts], c.co_names) for c in _codes(function.__code__)]
            others = {name: each for name, each in captured(function).items() if name not in passed}
            return repr([codes, {name: described(each, depth - 1) for name, each in others.items()}])
        if shape_of(value) and depth:
            return fingerprint(value)
        return repr(value) if isinstance(value, int | float | str) else ""

    settings = {name: value for name, value in passed.items() if type(value) is not int and not shape_of(value)}
    texts = {name: text for name, value in settings.items() if (text := described(value, 1))}
    return digest([described(model._body.func, 2)])[:12], digest([repr(texts)])[:12]


def _is_table(value: Any) -> bool:
    return hasattr(value, "columns") and column_names(value) is not None


def columns_of(model: Model) -> dict[str, Any]:
    """Each array, or column of a table, by a name such as df['x']."""
    found: dict[str, Any] = {}
    for name, value in variables(model).items():
        if shape_of(value) and (hasattr(value, "data_vars") or _is_table(value)):
            found |= {f"{name}[{column!r}]": value[column] for column in getattr(value, "columns", value)}
        elif shape_of(value):
            found[name] = value
    return found


def with_columns(model: Model, changes: Mapping[str, Callable[[Any], Any]]) -> Model:
    """The model with these of `columns_of` changed."""

    def changed(name: str, value: Any) -> Any:
        if name in changes:
            return changes[name](value)
        if _is_table(value):
            for column in value.columns:
                if (change := changes.get(f"{name}[{column!r}]")) and hasattr(value, "with_columns"):
                    value = value.with_columns(**{column: change(value[column])})
                elif change:
                    value = value.copy(deep=False)
                    value[column] = change(value[column])
        return value

    return with_variables(model, changed) if changes else model


def with_last_row_raised(model: Model, rows: int, kinds: str) -> Model:
    """The model with a far larger last number in each of its columns of these kinds."""

    def raised(column: Any) -> Any:
        array = np.asarray(column)
        increase = np.zeros_like(array)
        increase[-1] = (1 + np.nan_to_num(abs(array)).max()) * (100 if array.dtype.kind == "f" else 1)
        return (array if isinstance(column, list | tuple) else column) + increase

    columns = {name: column for name, column in columns_of(model).items() if shape_of(column)[0] == rows}
    return with_columns(model, {name: raised for name, each in columns.items() if np.asarray(each).dtype.kind in kinds})


def taken(value: Any, axes: Sequence[int], places: np.ndarray) -> Any:
    """The entries at these places along some axes. Row numbers start again from 0, as those of new data do."""
    import pandas as pd

    if isinstance(value, list | tuple | range):
        items = [value[place] for place in places] if 0 in axes else value
        inner = [axis - 1 for axis in axes if axis]
        return [taken(item, inner, places) for item in items] if inner else list(items)
    for axis in axes:
        if hasattr(value, "isel"):
            value = value.isel({list(value.sizes)[axis]: places})
        else:
            value = getattr(value, "iloc", value)[(*[slice(None)] * axis, places.tolist()) if axis else places]
    index = value if isinstance(value, pd.Index) else getattr(value, "index", None)
    if 0 in axes and isinstance(index, pd.Index) and index.name is None and index.dtype.kind in "iu":
        return pd.RangeIndex(len(value)) if value is index else value.reset_index(drop=True)
    return value


def fingerprint(value: Any) -> str:
    """The same for the same numbers, whatever their type."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):  # an argument can be anything
        return ""
    sampled = array.flat[:: 1 + array.size // _SAMPLED]
    with np.errstate(over="ignore", invalid="ignore"):
        # The differences tell apart large numbers, such as times, that single precision does not.
        values = sampled.astype(float) if array.dtype.kind in "biuf" else np.array([repr(i) for i in sampled.tolist()])
        parts = [values] if values.dtype.kind == "U" else [values.astype("f"), np.round(np.diff(values)).astype("f")]
    return digest([array.shape, *(part + 0 if part.dtype.kind == "f" else part for part in parts)])[:10]


def columns_and_labels(model: Model) -> dict[str, Any]:
    """`columns_of`, and the index of each that has labels in place of row numbers."""
    import pandas as pd

    columns = columns_of(model)
    indexes = {f"{name}.index": each.index for name, each in columns.items() if isinstance(each, pd.Series)}
    return columns | {name: each for name, each in indexes.items() if each.name or each.dtype.kind not in "iu"}


def leading_fingerprints(model: Model, sizes: Mapping[str, int]) -> dict[str, str]:
    """The fingerprints of so many first rows of each of these columns, unless some are missing, as outcomes to predict
    are.
    """
    import pandas as pd

    found = {}
    for name, column in columns_and_labels(model).items():
        if name not in sizes or len(shape_of(column)) != 1:
            continue
        sampled = np.arange(0, min(sizes[name], shape_of(column)[0]), 1 + sizes[name] // _SAMPLED)
        first = pd.Series(np.asarray(taken(column, [0], sampled))).infer_objects()
        if not first.isna().any():
            found[name] = fingerprint(first.dt.as_unit("us") if first.dtype.kind in "mM" else first)
    return found


def is_hashed_whole(value: Any) -> bool:
    return math.prod(shape_of(value)) < _SAMPLED


def without_categories(column: Any) -> Any:
    if hasattr(column, "cast"):
        return nw.from_native(column, series_only=True).cast(nw.String).to_native()
    return column.astype(object)


def with_categories(name: str, listed: Sequence[Any], is_ordered: bool, column: Any) -> Any:
    """A column with the categories that were fitted, which the body's codes or dummies are made from."""
    import pandas as pd

    fitted, values = as_labels(listed, name), np.asarray(column, object)
    is_present = ~pd.isna(values)
    labels = as_labels(values[is_present], name)
    if ((found := positions(labels, fitted)) < 0).any():
        raise ModelError(
            f"the body reads the categories of {name}, and {quoted(labels[found < 0])[0]} is not one of those that "
            f"were fitted, {some(listed)}; correct it, or use ppl.index for groups that may be new"
        )
    if hasattr(column, "cast"):
        return nw.from_native(column, series_only=True).cast(nw.String).cast(nw.Enum(listed)).to_native()
    codes = np.full(len(values), -1)
    codes[is_present] = found
    made = pd.Categorical.from_codes(codes, listed, is_ordered)
    return pd.Series(made, column.index, name=column.name) if isinstance(column, pd.Series) else made


def zone_of(column: Any) -> str | None:
    """The name of the zone of a column of times, "" if they have none, or None if it holds something else."""
    if (zone := time_zone(column)) is not None:
        return str(zone)
    return "" if str(getattr(column, "dtype", "")).lower().startswith("datetime") else None


def with_zone(name: str, zone: str, column: Any) -> Any:
    """A column of times in the zone that was fitted. Times that have none are read in it."""
    import pandas as pd

    if zone_of(column) in (None, zone):
        return column
    if not zone:
        raise ModelError(f"{name} has times with a zone, but those that were fitted had none; remove the zone")
    if hasattr(column, "cast"):
        return column.dt.convert_time_zone(zone) if time_zone(column) else column.dt.replace_time_zone(zone)
    times = in_zone(pd.DatetimeIndex(column), zone)
    return pd.Series(times, column.index, name=column.name) if isinstance(column, pd.Series) else times
