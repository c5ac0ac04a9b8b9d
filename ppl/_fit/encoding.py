"""Write what netCDF cannot hold in a form that it can, with a note beside it from which `load` restores it.

| Note | On | Says |
|---|---|---|
| `ppl_json_attrs` | anything | which attributes are JSON text |
| `ppl_attrs` | anything | the attributes whose names netCDF or xarray would act on, such as `units` |
| `ppl_index` | a variable | how its plain values stand for categories, periods, intervals, far dates or text |
| `ppl_levels` | a group | by dimension, the coordinates that are the levels of its `MultiIndex` |
| `ppl_names` | a group | the real names of variables and dimensions that HDF5 refuses |

Format 3 lacks the key `objects` of `ppl_index`. Format 2 also lacks `ppl_levels`.
Format 1 has `ppl_json_attrs`, without the tags `ppl_dict` and `ppl_tuple`, and the categories, periods and zones of
`ppl_index`.
"""

import json
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ppl._fit.record import Json
from ppl._utils.errors import ModelError
from ppl._utils.labels import Labels, of_coordinate

if TYPE_CHECKING:
    from xarray import Dataset, Variable

Attributes: TypeAlias = Mapping[Any, Any]  # xarray takes any names and any values
IndexNote: TypeAlias = dict[str, Json]  # what `ppl_index` holds

_ACTED_ON = {
    *("units", "calendar", "dtype", "coordinates", "bounds", "missing_value", "scale_factor", "add_offset"),
    *("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST"),
}


# Groups


def encoded(group: "Dataset") -> "Dataset":
    """A group in a form that netCDF holds."""
    levels = {dim: list(index.names) for dim, index in group.indexes.items() if dim in group.dims and index.nlevels > 1}
    if levels:
        group = group.reset_index(list(levels)).assign_attrs(ppl_levels=levels)
    names = dict.fromkeys([*group.variables, *group.dims])
    safe_names = {name: f"ppl_name_{place}" for place, name in enumerate(names) if not _is_plain_name(name)}
    plain = _converted(group, _plain_variable, plain_attrs).rename(safe_names)
    if safe_names:
        plain.attrs["ppl_names"] = json.dumps({safe: name for name, safe in safe_names.items()})
    return plain


def decoded(group: "Dataset") -> "Dataset":
    """The reverse of `encoded`."""
    restored = _converted(group, _restored_variable, restored_attrs)
    real_names = json.loads(restored.attrs.pop("ppl_names", "{}"))
    levels = restored.attrs.pop("ppl_levels", None)
    restored = restored.rename(real_names)
    return restored.set_index(levels) if levels else restored


def _converted(
    group: "Dataset",
    convert_variable: Callable[["Variable"], "Variable"],
    convert_attrs: Callable[[Attributes], Attributes],
) -> "Dataset":
    """A group with a function applied to each variable and coordinate, and another to its own attributes."""
    import xarray

    variables = {name: convert_variable(variable) for name, variable in group.variables.items()}
    coords = {name: variables.pop(name) for name in group.coords}
    return xarray.Dataset(variables, coords, convert_attrs(group.attrs))


def _is_plain_text(text: str) -> bool:
    """Whether HDF5 holds a text: it has no NUL, and is valid Unicode."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def _is_plain_name(name: Hashable) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name and _is_plain_text(name)


# Attributes


def plain_attrs(attrs: Attributes) -> dict[str, object]:
    """Attributes in a form that netCDF holds, and does not act on."""
    plain = {name: value for name, value in attrs.items() if _is_inert(name)}
    if hidden := {name: value for name, value in attrs.items() if name not in plain}:
        plain["ppl_attrs"] = hidden
    as_text = [name for name, value in plain.items() if not _is_native(value)]
    for name in as_text:
        try:
            plain[name] = _to_json(plain[name])
        except (TypeError, AttributeError) as error:
            raise ModelError(
                f"save: the attribute {name!r} is not text, numbers, or lists and dicts of them; convert it"
            ) from error
    if as_text:
        plain["ppl_json_attrs"] = json.dumps(as_text)
    return plain


def restored_attrs(attrs: Attributes) -> dict[str, Any]:
    """The reverse of `plain_attrs`."""
    restored = {name: value.item() if isinstance(value, np.generic) else value for name, value in attrs.items()}
    for name in json.loads(restored.pop("ppl_json_attrs", "[]")):
        restored[name] = _from_json(restored[name])
    hidden = restored.pop("ppl_attrs", {})
    return restored | hidden


def _is_inert(name: str) -> bool:
    """Whether netCDF and xarray just keep an attribute of this name."""
    return _is_plain_name(name) and name not in _ACTED_ON and not name.startswith("_")


def _is_native(value: object) -> bool:
    """Whether netCDF gives an attribute back as it was. A vector of one number would come back as the number."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.size > 1 and value.dtype.kind in "iuf"
    if isinstance(value, str):
        return _is_plain_text(value)
    if isinstance(value, np.number):
        return value.dtype.kind != "m"  # NumPy counts a duration among its numbers
    return isinstance(value, float) or (type(value) is int and -(2**63) <= value < 2**63)


def _to_json(value: object) -> str:
    return json.dumps(_tagged(value), default=_as_list)


def _as_list(array: Any) -> object:
    """An array or a NumPy scalar in Python's own types. Times would come back as bare counts, so they are refused."""
    if np.asarray(array).dtype.kind in "mM":
        raise TypeError("JSON has no times")
    return array.tolist()


def _from_json(text: str) -> Json:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: object) -> object:
    """A value with a tag around each part that JSON lacks: a tuple, or a dict whose keys are not all text."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("ppl_") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"ppl_dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_tagged(item) for item in value]
        return {"ppl_tuple": items} if isinstance(value, tuple) else items
    return value


def _untagged(value: dict[str, Json]) -> object:
    """The reverse of `_tagged`, for one JSON object."""
    if "ppl_dict" in value:
        return dict(value["ppl_dict"])
    if "ppl_tuple" in value:
        return tuple(value["ppl_tuple"])
    return value


# Variables


def _plain_variable(variable: "Variable") -> "Variable":
    """A variable in a form that netCDF holds, with the note `ppl_index` if it needs one."""
    import pandas as pd
    import xarray

    note: IndexNote = {}
    if variable.ndim == 1 and not isinstance(variable.dtype, np.dtype):
        values, note = _plain_index(variable.to_index(), variable.dims[0])
    else:
        values = variable.values
    if variable.ndim == 1 and variable.dtype == object:
        labels = of_coordinate(pd.Index(values, object, tupleize_cols=False))
        if not isinstance(labels.dtype, np.dtype):  # pandas' own labels, which are held as objects for ArviZ's sake
            values, note = _plain_index(labels, variable.dims[0])
            note["objects"] = True
    values, note_on_values = _plain_values(values)
    note |= note_on_values
    attrs = plain_attrs(variable.attrs)
    if note:
        attrs["ppl_index"] = json.dumps(note)
    return xarray.Variable(variable.dims, values, attrs)


def _plain_index(index: Labels, dim: Hashable) -> tuple[np.ndarray, IndexNote]:
    """Labels of one of pandas' own types, as a NumPy array and a note."""
    import pandas as pd

    if isinstance(index, pd.CategoricalIndex):
        ordered = bool(index.ordered)
        if isinstance(index.categories, pd.IntervalIndex):
            _, note = _plain_index(index.categories, dim)
            return np.array(list(map(str, index))), note | {"codes": index.codes.tolist(), "ordered": ordered}
        if index.categories.dtype.kind not in "biuf":
            index = index.rename_categories(index.categories.astype(str))
        return np.array(index.tolist()), {"categories": index.categories.tolist(), "ordered": ordered}
    if isinstance(index, pd.IntervalIndex):
        ends = [end if end.dtype.kind in "iuf" else end.astype(str) for end in (index.left, index.right)]
        note = {"ends": [end.tolist() for end in ends], "closed": index.closed, "kind": str(index.dtype.subtype)}
        return np.array(list(map(str, index))), note
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp().to_numpy(), {"period": index.freqstr}
    if isinstance(index, pd.DatetimeIndex):
        try:
            index.tz_convert(str(index.tz))
        except (KeyError, ValueError) as error:
            raise ModelError(
                f'save: the time zone of "{dim}" has no name to store; use tz_convert with one, such as "Europe/Paris"'
            ) from error
        return index.tz_convert(None).to_numpy(), {"zone": str(index.tz)}
    return index.to_numpy(), {}


def _plain_values(values: np.ndarray) -> tuple[np.ndarray, IndexNote]:
    """A NumPy array in a type that netCDF gives back whole, and a note."""
    if values.dtype.kind in "mM":
        note = {"dtype": values.dtype.str}
        if _fit_in_nanoseconds(values):
            return values, note
        return values.astype(str if values.dtype.kind == "M" else np.int64), note
    if values.dtype.kind not in "OU":
        return values, {}
    items = values.ravel().tolist()
    if all(isinstance(item, str) and _is_plain_text(item) for item in items):
        return values, {}
    try:
        texts = list(map(_to_json, items))
    except (TypeError, AttributeError):
        return values, {}  # xarray knows more kinds of object than JSON does
    return np.reshape(texts, values.shape), {"json": True, "dtype": values.dtype.str}


def _fit_in_nanoseconds(times: np.ndarray) -> bool:
    """Whether xarray can read these dates or durations. It counts in nanoseconds, which reach from 1678 to 2262."""
    tick = np.ones((), times.dtype.str.replace("M8", "m8"))
    ticks = times[~np.isnat(times)].astype(np.int64).astype(float)
    return bool(np.abs(ticks).max(initial=0) * (tick / np.timedelta64(1, "ns")) < 2**63)


def _restored_variable(variable: "Variable") -> "Variable":
    """The reverse of `_plain_variable`."""
    import xarray

    attrs = restored_attrs(variable.attrs)
    note = json.loads(attrs.pop("ppl_index", "{}"))
    values = variable.values
    if "json" in note:
        values = np.fromiter(map(_from_json, values.ravel()), object).reshape(values.shape)
    if "dtype" in note:
        values = values.astype(note["dtype"])
    restored = _restored_index(values, note)
    return xarray.Variable(variable.dims, restored.astype(object) if "objects" in note else restored, attrs)


def _restored_index(values: np.ndarray, note: IndexNote) -> "np.ndarray | Labels":
    """The reverse of `_plain_index`."""
    import pandas as pd

    if "ends" in note:
        left, right = (pd.Index(end).astype(note["kind"]) for end in note["ends"])
        intervals = pd.IntervalIndex.from_arrays(left, right, note["closed"])
        if "codes" not in note:
            return intervals
        return pd.CategoricalIndex(pd.Categorical.from_codes(note["codes"], intervals, note["ordered"]))
    if "categories" in note:
        return pd.CategoricalIndex(values, note["categories"], note["ordered"])
    if "period" in note:
        return pd.DatetimeIndex(values).to_period(note["period"])
    if "zone" in note:
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(note["zone"])
    return values
