"""The data that a model was called with: find it, change it, and tell whether it is the same as before.

A *variable* is an argument, or an item of a dict, a tuple or a plain object among the arguments, with a name such as
data['x']. A *column* is a variable that is an array, or one column of a variable that is a table.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ppl._model import Model
from ppl._utils.arrays import Shape, digest, to_numpy
from ppl._utils.tables import column_names

Value: TypeAlias = Any  # whatever a user passed: an array, a column, a table, a setting
Change: TypeAlias = Callable[[str, Value], Value]  # of a variable's name and its value
_MAX_DEPTH = 4  # of containers within containers, which may hold themselves
_SAMPLED = 2**15  # how many elements of an array its fingerprint covers; a millisecond's work
_LIBRARIES = {"numpy", "pandas", "polars", "xarray"}  # whose arrays can be cut, as JAX's dense ones can


def shape_of(value: Value) -> Shape:
    """The shape of an array, a list or a table, and () for anything else."""
    if isinstance(value, list | tuple | range):
        return (len(value), *shape_of(value[0])) if len(value) else (0,)
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    is_array = isinstance(value, jax.Array) or not libraries.isdisjoint(_LIBRARIES)
    is_sparse = hasattr(value, "tocsr")
    if not is_array and not is_sparse:
        return ()
    shape = tuple(value.sizes.values()) if hasattr(value, "data_vars") else getattr(value, "shape", ())
    return shape if isinstance(shape, tuple) else ()


def _is_holder(value: Value) -> bool:
    """Whether it is a plain object that holds arrays."""
    is_plain = type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
    is_array = hasattr(value, "shape") or shape_of(value)
    if not is_plain or is_array or callable(value) or not hasattr(value, "__dict__"):
        return False
    return dataclasses.is_dataclass(value) or any(map(shape_of, vars(value).values()))


def _changed(name: str, value: Value, change: Change, order: Sequence[str] = ()) -> Value:
    """A copy of an argument with `change` applied to each variable in it.

    `order` lists variables by name, such as data['x']. A dict's entries that are listed come first, in that order.
    """
    if name.count("[") > _MAX_DEPTH:
        return value
    if type(value) is dict:
        keys = {f"{name}[{key!r}]": key for key in value}
        listed = [each for each in dict.fromkeys([*order, *keys]) if each in keys]
        return {keys[each]: _changed(each, value[keys[each]], change, order) for each in listed}
    if _is_holder(value):
        holder = type(value)() if isinstance(value, types.SimpleNamespace) else object.__new__(type(value))
        vars(holder).update(_changed(name, vars(value), change, order))
        return holder
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return type(value)(**_changed(name, value._asdict(), change, order))
    is_list_of_arrays = type(value) in (tuple, list) and any(getattr(item, "shape", ()) for item in value[:2])
    if is_list_of_arrays:
        return type(value)(_changed(f"{name}[{place}]", item, change) for place, item in enumerate(value))
    return change(name, value)


def with_arguments(model: Model, change: Change) -> Model:
    """The model on arguments that are changed as wholes, even if they hold several variables."""
    function = model._body.func
    call = inspect.signature(function).bind(*model._body.args, **model._body.keywords)
    call.arguments.update({name: change(name, value) for name, value in call.arguments.items()})
    return Model(model._name, functools.partial(function, *call.args, **call.kwargs), model._context)


def codes_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of each function which is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_within(constant)


def captured(function: types.FunctionType) -> dict[str, Value]:
    """The globals and the variables of enclosing functions that a function names."""
    names = (name for code in codes_within(function.__code__) for name in code.co_names)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    return found


def with_variables(model: Model, change: Change, order: Sequence[str] = ()) -> Model:
    """The model with `change` applied to each variable, and the entries of its dicts put in any given `order`.

    If no argument holds an array, the data must be in what the model's function captures, so that is changed too.
    """
    passed_shapes = []

    def of_argument(name: str, value: Value) -> Value:
        passed_shapes.append(shape_of(value))
        return change(name, value)

    function = model._body.func
    call = inspect.signature(function).bind(*model._body.args, **model._body.keywords)
    call.apply_defaults()
    call.arguments.update({name: _changed(name, value, of_argument, order) for name, value in call.arguments.items()})
    if not any(passed_shapes) and isinstance(function, types.FunctionType):
        function = _with_captured(function, change)
    return Model(model._name, functools.partial(function, *call.args, **call.kwargs), model._context)


def _with_captured(function: types.FunctionType, change: Change) -> types.FunctionType:
    """A copy of a function, with `change` applied to the arrays and the integers that it captures."""

    def of_data(name: str, value: Value) -> Value:
        return change(name, value) if shape_of(value) or type(value) is int else value

    values = {name: _changed(name, value, of_data) for name, value in captured(function).items()}
    cells = tuple(types.CellType(values.pop(name, None)) for name in function.__code__.co_freevars)
    return types.FunctionType(function.__code__, function.__globals__ | values, closure=cells)


def variables(model: Model) -> dict[str, Value]:
    """Each variable of a model, by name."""
    found: dict[str, Value] = {}
    with_variables(model, found.setdefault)  # a change that notes each value, and gives it back
    return found


def shapes(model: Model) -> dict[str, Shape]:
    """The shape of each variable that is an array or a table."""
    every = {name: shape_of(value) for name, value in variables(model).items()}
    return {name: shape for name, shape in every.items() if shape}


def is_table(value: Value) -> bool:
    """Whether a value is a table whose columns have distinct names."""
    return bool(shape_of(value)) and hasattr(value, "columns") and column_names(value) is not None


def _headings(value: Value) -> list[Value]:
    """The names of a table's columns, or of a data set's variables."""
    return list(value.columns if is_table(value) else getattr(value, "data_vars", ()))


def columns_of(model: Model) -> dict[str, Value]:
    """Each array, or column of a table, by a name such as df['x']."""
    found: dict[str, Value] = {}
    for name, value in variables(model).items():
        if headings := _headings(value):
            found |= {f"{name}[{column!r}]": value[column] for column in headings}
        elif shape_of(value):
            found[name] = value
    return found


def vectors_of(model: Model, size: int) -> list[np.ndarray]:
    """The columns that are vectors of this size, as NumPy arrays."""
    arrays = map(as_array, columns_of(model).values())
    return [array for array in arrays if array.shape == (size,)]


def belongs_to(column: str, among: Collection[str]) -> bool:
    """Whether one of `columns_of` is one of these variables, or a column of one."""
    owners = [column[:place] for place, letter in enumerate(column) if letter == "["]  # a heading may have one too
    return any(name in among for name in [column, *owners])


def with_columns(model: Model, changes: Mapping[str, Callable[[Value], Value]]) -> Model:
    """The model with some columns or indexes changed. `changes` goes by the names of `columns_of` and `indexes_of`."""

    def changed(name: str, value: Value) -> Value:
        if name in changes:
            value = changes[name](value)
        if change := changes.get(f"{name}.index"):
            value = value.set_axis(change(value.index))
        for column in _headings(value):
            if change := changes.get(f"{name}[{column!r}]"):
                value = with_column(value, column, change(value[column]))
        return value

    return with_variables(model, changed) if changes else model


def with_column(table: Value, name: Value, column: Value) -> Value:
    """A table of pandas or polars, or a data set, with one column replaced or added."""
    if hasattr(table, "with_columns"):
        return table.with_columns(**{name: column})
    table = table.copy(deep=False)
    table[name] = column
    return table


def is_polars(column: Value) -> bool:
    """Whether a column is of polars, told without importing it."""
    return hasattr(column, "cast")


def _is_xarray(value: Value) -> bool:
    return hasattr(value, "isel")


def like(column: Value, values: np.ndarray) -> Value:
    """These values in the kind of container that a column is, with its labels."""
    import pandas as pd

    if isinstance(column, pd.Series):
        return pd.Series(values, column.index, name=column.name)
    if isinstance(column, pd.DataFrame):
        return pd.DataFrame(values, column.index, column.columns)
    if isinstance(column, pd.Index):
        return pd.Index(values, name=column.name)
    if _is_xarray(column):
        return column.copy(data=values)
    if is_polars(column):
        made = type(column)(column.name, values.tolist() if values.dtype == object else values)
        return made.cast(column.dtype) if values.dtype.kind in "mM" else made
    return values.tolist() if isinstance(column, list | tuple) else values


def taken(value: Value, axes: Sequence[int], places: np.ndarray) -> Value:
    """The entries at these places along some axes. Row numbers start again from 0, as those of new data do."""
    import pandas as pd

    if isinstance(value, list | tuple | range):
        items = [value[place] for place in places] if 0 in axes else list(value)
        inner = [axis - 1 for axis in axes if axis]
        return [taken(item, inner, places) for item in items] if inner else items
    for axis in axes:
        value = _taken_along(value, axis, places)
    index = value if isinstance(value, pd.Index) else getattr(value, "index", None)
    if 0 in axes and isinstance(index, pd.Index) and not _has_labels(index):
        return pd.RangeIndex(len(value)) if value is index else value.reset_index(drop=True)
    return value


def _taken_along(value: Value, axis: int, places: np.ndarray) -> Value:
    earlier_axes = [slice(None)] * axis
    if _is_xarray(value):
        return value.isel({list(value.sizes)[axis]: places})
    if hasattr(value, "tocsr"):
        return value.tocsr()[(*earlier_axes, places)].asformat(value.format)
    key = (*earlier_axes, places.tolist()) if axis else places
    return value.iloc[key] if hasattr(value, "iloc") else value[key]


def _has_labels(index: Value) -> bool:
    """Whether a pandas index has labels in place of row numbers."""
    return index.name is not None or index.dtype.kind not in "iu"


def as_array(column: Value) -> np.ndarray:
    """A column or an array as NumPy has it, with NaN for what is masked. What is ragged has no entries."""
    try:
        return to_numpy(column, "")
    except (TypeError, ValueError):
        return np.zeros(0, object)


def gaps(column: Value) -> np.ndarray:
    """Which entries are missing, in a column of any type."""
    import pandas as pd

    return pd.isna(as_array(column))


def indexes_of(model: Model) -> dict[str, Value]:
    """The index of each pandas argument that has labels, by a name such as df.index."""
    import pandas as pd

    labelled = {name: each for name, each in variables(model).items() if isinstance(each, pd.Series | pd.DataFrame)}
    return {f"{name}.index": each.index for name, each in labelled.items() if _has_labels(each.index)}


def columns_and_indexes_of(model: Model) -> dict[str, Value]:
    return columns_of(model) | indexes_of(model)


def fingerprint(value: Value) -> str:
    """A short digest of an array, which is the same for the same numbers, whatever their type.

    Of a large array, it covers only an even sample of the entries.
    """
    if hasattr(value, "tocsr"):
        value = value @ np.cos(np.arange(value.shape[-1]))
    array = as_array(value)
    sampled = array.flat[:: 1 + array.size // _SAMPLED]
    if array.dtype.kind not in "biuf":
        return digest([array.shape, np.array([repr(item) for item in sampled.tolist()])])[:10]
    values = sampled.astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        # The steps tell apart large numbers, such as times, that single precision does not. Adding 0 turns −0 into 0.
        steps = np.round(np.diff(values))
        return digest([array.shape, values.astype("f") + 0, steps.astype("f") + 0])[:10]


def is_fingerprinted(model: Model) -> bool:
    """Whether fingerprints cover all of a model's data. A function, or an object of another kind, may hide some."""
    others = [each for each in variables(model).values() if not shape_of(each)]
    are_settings = all(each is None or np.isscalar(each) or getattr(each, "shape", None) == () for each in others)

    def is_covered(column: Value) -> bool:
        size = math.prod(shape_of(column))
        return size == 0 or (size < _SAMPLED and as_array(column).size > 0)

    return are_settings and all(map(is_covered, columns_of(model).values()))


def leading_fingerprint(column: Value, size: int) -> tuple[str, str]:
    """The form and the fingerprint of a column's first `size` rows.

    The form is a text such as "(3,) 2": the shape of a row and the count of gaps. It is "" for a vector with no gaps.
    Two fingerprints can be compared only if their forms are equal, since the same rows may come back with more gaps, as
    outcomes to predict do, or with more columns, as a longer panel does.
    """
    import pandas as pd

    shape = shape_of(column)
    stride = 1 + size * math.prod(shape[1:]) // _SAMPLED
    first = taken(column, [0], np.arange(0, min(size, shape[0]), stride))
    missing = gaps(first).sum()
    form = f"{shape[1:]} {missing}" if shape[1:] or missing else ""
    if as_array(first).ndim == 1:  # one type for each kind of value, however the column holds it
        first = pd.Series(as_array(first)).infer_objects()
        first = first.dt.as_unit("us") if first.dtype.kind in "mM" else first
    return form, fingerprint(first)
