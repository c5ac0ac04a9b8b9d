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
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl._utils.errors import ModelError
from ppl._utils.labels import of_coordinate

if TYPE_CHECKING:
    from xarray import Dataset, Variable

_ACTED_ON = {
    *("units", "calendar", "dtype", "coordinates", "bounds", "missing_value", "scale_factor", "add_offset"),
    *("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST"),
}


def encoded(group: "Dataset") -> "Dataset":
    levels = {dim: list(index.names) for dim, index in group.indexes.items() if dim in group.dims and index.nlevels > 1}
    group = group.reset_index(list(levels)).assign_attrs(ppl_levels=levels) if levels else group
    names = dict.fromkeys([*group.variables, *group.dims])
    safe = {name: f"ppl_name_{place}" for place, name in enumerate(names) if not _is_plain_name(name)}
    plain = _converted(group, _plain_variable, plain_attrs).rename(safe)
    return plain.assign_attrs(ppl_names=json.dumps({new: old for old, new in safe.items()})) if safe else plain


def decoded(group: "Dataset") -> "Dataset":
    restored = _converted(group, _restored_variable, restored_attrs)
    restored = restored.rename(json.loads(restored.attrs.pop("ppl_names", "{}")))
    return restored.set_index(levels) if (levels := restored.attrs.pop("ppl_levels", None)) else restored


def _converted(group: "Dataset", convert_variable: Any, convert_attrs: Any) -> "Dataset":
    import xarray

    variables = {name: convert_variable(variable) for name, variable in group.variables.items()}
    coords = {name: variables.pop(name) for name in group.coords}
    return xarray.Dataset(variables, coords, convert_attrs(group.attrs))


def _is_plain_text(text: str) -> bool:
    return "\0" not in text and text.encode(errors="replace").decode() == text


def _is_plain_name(name: Hashable) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name and _is_plain_text(name)


def _is_native(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.size > 1 and value.dtype.kind in "iuf"
    if isinstance(value, str):
        return _is_plain_text(value)
    return isinstance(value, float | np.number) or (type(value) is int and -(2**63) <= value < 2**63)


def _tagged(value: Any) -> Any:
    """JSON has no tuples, and only text for keys."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("ppl_") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"ppl_dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_tagged(item) for item in value]
        return {"ppl_tuple": items} if isinstance(value, tuple) else items
    return value


def _untagged(value: dict[str, Any]) -> Any:
    return (
        dict(value["ppl_dict"]) if "ppl_dict" in value else tuple(value["ppl_tuple"]) if "ppl_tuple" in value else value
    )


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    def as_json(name: str) -> str:
        try:
            return json.dumps(_tagged(plain[name]), default=lambda item: item.tolist())
        except (TypeError, AttributeError) as error:
            raise ModelError(
                f"save: the attribute {name!r} is not text, numbers, or lists and dicts of them; convert it"
            ) from error

    hidden = {k: v for k, v in attrs.items() if not _is_plain_name(k) or k in _ACTED_ON or k.startswith("_")}
    plain = {name: value for name, value in attrs.items() if name not in hidden} | (
        {"ppl_attrs": hidden} if hidden else {}
    )
    texts = {name: as_json(name) for name, value in plain.items() if not _is_native(value)}
    return plain | texts | ({"ppl_json_attrs": json.dumps(list(texts))} if texts else {})


def restored_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in attrs.items()}
    texts = json.loads(plain.pop("ppl_json_attrs", "[]"))
    plain |= {name: json.loads(plain[name], object_hook=_untagged) for name in texts}
    hidden = plain.pop("ppl_attrs", {})
    return plain | hidden


def _plain_variable(variable: "Variable") -> "Variable":
    import pandas as pd
    import xarray

    is_extension = variable.ndim == 1 and not isinstance(variable.dtype, np.dtype)
    values, note = _plain_index(variable.to_index(), variable.dims[0]) if is_extension else (variable.values, {})
    if variable.ndim == 1 and variable.dtype == object:
        labels = of_coordinate(pd.Index(values, object, tupleize_cols=False))
        if not isinstance(labels.dtype, np.dtype):
            values, note = _plain_index(labels, variable.dims[0])
            note["objects"] = True
    values, more = _plain_values(values)
    notes = {"ppl_index": json.dumps(note | more)} if note or more else {}
    return xarray.Variable(variable.dims, values, plain_attrs(variable.attrs) | notes)


def _plain_index(index: Any, dim: Hashable) -> tuple[np.ndarray, dict[str, Any]]:
    """A storable index for pandas' own kinds of label."""
    import pandas as pd

    if isinstance(index, pd.CategoricalIndex):
        if isinstance(index.categories, pd.IntervalIndex):
            note = _plain_index(index.categories, dim)[1] | {"codes": index.codes.tolist()}
            return np.array([str(item) for item in index]), note | {"ordered": bool(index.ordered)}
        if index.categories.dtype.kind not in "biuf":
            index = index.rename_categories(index.categories.astype(str))
        return np.array(index.tolist()), {"categories": index.categories.tolist(), "ordered": bool(index.ordered)}
    if isinstance(index, pd.IntervalIndex):
        ends = [(end if end.dtype.kind in "iuf" else end.astype(str)).tolist() for end in (index.left, index.right)]
        note = {"ends": ends, "closed": index.closed, "kind": str(index.dtype.subtype)}
        return np.array([str(item) for item in index]), note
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


def _plain_values(values: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    if values.dtype.kind in "mM":  # xarray reads them in nanoseconds, which reach from 1678 to 2262
        tick = np.ones((), values.dtype.str.replace("M8", "m8"))
        ticks = np.abs(values[values == values].astype(np.int64).astype(float)).max(initial=0)
        is_near = ticks * (tick / np.timedelta64(1, "ns")) < 2**63
        far = values.astype(str) if values.dtype.kind == "M" else values.astype(np.int64)
        return values if is_near else far, {"dtype": values.dtype.str}
    if values.dtype.kind in "OU":
        items = values.ravel().tolist()
        if not all(isinstance(item, str) and _is_plain_text(item) for item in items):
            try:
                texts = [json.dumps(_tagged(item), default=lambda item: item.tolist()) for item in items]
            except (TypeError, AttributeError):
                return values, {}  # xarray knows more kinds of object than JSON does
            return np.reshape(texts, values.shape), {"json": True, "dtype": values.dtype.str}
    return values, {}


def _restored_variable(variable: "Variable") -> "Variable":
    import pandas as pd
    import xarray

    attrs = restored_attrs(variable.attrs)
    values: Any = variable.values
    note = json.loads(attrs.pop("ppl_index", "{}"))
    if "json" in note:
        items = (json.loads(text, object_hook=_untagged) for text in values.ravel())
        values = np.fromiter(items, object).reshape(values.shape)
    if "dtype" in note:
        values = values.astype(note["dtype"])
    if "ends" in note:
        ends = (pd.Index(end).astype(note["kind"]) for end in note["ends"])
        values = pd.IntervalIndex.from_arrays(*ends, note["closed"])
        if "codes" in note:
            values = pd.CategoricalIndex(pd.Categorical.from_codes(note["codes"], values, note["ordered"]))
    elif "categories" in note:
        values = pd.CategoricalIndex(values, note["categories"], note["ordered"])
    elif "period" in note:
        values = pd.DatetimeIndex(values).to_period(note["period"])
    elif "zone" in note:
        values = pd.DatetimeIndex(values, tz="UTC").tz_convert(note["zone"])
    return xarray.Variable(variable.dims, values.astype(object) if "objects" in note else values, attrs)
