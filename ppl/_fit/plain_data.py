"""A model's arguments as JSON, and back in the containers that they came in. Reading them runs no code."""

import contextlib
import sys
from typing import Any

import jax
import numpy as np

from ppl._fit.record import Json
from ppl._utils.arrays import to_numpy
from ppl._utils.labels import Labels


def as_plain(value: Any) -> Json:
    """A setting, a list, an array, or a column or table of pandas, polars or xarray, as JSON. Else None."""
    import pandas as pd

    library = type(value).__module__.partition(".")[0]
    if isinstance(value, np.generic) and value.dtype.kind in "iufU":
        value = float(value) if isinstance(value, np.floating) else value.item()
    if value is None or isinstance(value, int | float | str):
        return {"setting": value}
    if isinstance(value, list | tuple | range):
        items = list(map(as_plain, value))
        return {"tuple" if isinstance(value, tuple) else "list": items} if all(items) else None
    if isinstance(value, pd.Series | pd.DataFrame):
        columns = [each for _, each in pd.DataFrame(value).items()]
        headings = value.columns if value.ndim == 2 else pd.Index([value.name], tupleize_cols=False)
        parts = [_plain_array(each) for each in (value.index, headings, *columns)]
        return {"pandas": parts, "ndim": value.ndim}
    if library == "polars" and hasattr(value, "shape"):
        columns = value.get_columns() if hasattr(value, "columns") else [value]
        return {"polars": list(map(_plain_array, columns)), "ndim": len(value.shape)}
    if library == "xarray" and hasattr(value, "get_index") and not hasattr(value, "data_vars"):
        coords = {dim: _plain_array(index) for dim, index in value.indexes.items()}
        return {"xarray": _plain_array(value), "dims": value.dims, "coords": coords}
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return {"index": _plain_array(value)}
    if isinstance(value, np.ndarray | jax.Array) and getattr(value.dtype, "kind", "V") in "biufmMOU":
        return {"array": _plain_array(value)}
    return None


def from_plain(plain: Json) -> Any:
    """The reverse of `as_plain`. A table of polars comes back in pandas if the program has not imported polars."""
    import pandas as pd
    import xarray

    match plain:
        case {"list": items}:
            return list(map(from_plain, items))
        case {"tuple": items}:
            return tuple(map(from_plain, items))
        case {"pandas": [index, headings, *columns], "ndim": ndim}:
            table = pd.DataFrame(dict(enumerate(map(_index, columns))), range(len(index["values"])))
            table = table.set_axis(_index(index)).set_axis(_index(headings), axis=1)
            return table if ndim == 2 else table.iloc[:, 0]
        case {"polars": columns, "ndim": ndim}:
            library = sys.modules.get("polars", pd)
            arrays = {column["name"]: _array_or_list(column) for column in columns}
            table = pd.DataFrame(arrays) if library is pd else library.DataFrame(arrays, nan_to_null=True)
            return table if ndim == 2 else table[columns[0]["name"]]
        case {"xarray": array, "dims": dims, "coords": coords}:
            return xarray.DataArray(_array(array), {dim: _index(each) for dim, each in coords.items()}, dims)
        case {"index": index}:
            return _index(index)
        case {"array": array}:
            return _array(array)
    return plain["setting"]


def _plain_array(column: Any) -> Json:
    """The values of an array, a column or an index, with its name, NumPy's type for it and its own."""
    values = array = to_numpy(column, "")
    if array.dtype.kind in "mM":
        values = array.astype(np.int64)
    elif array.dtype.kind == "f":
        values = array.astype(float)  # JSON has no long double
    elif array.dtype.kind not in "biuU":
        array = array.astype(object)
        values = np.frompyfunc(_plain_item, 1, 1)(array)
    name = _plain_item(getattr(column, "name", None))
    return {"values": np.asarray(values).tolist(), "numpy": array.dtype.str, "dtype": str(column.dtype), "name": name}


def _plain_item(item: object) -> Json:
    """An entry of an array of objects. Anything but a number, a flag or a gap is kept as its text."""
    import pandas as pd

    if pd.isna(item) is True:
        return None
    if isinstance(item, np.floating):
        return float(item)
    if isinstance(item, np.number | np.bool_):
        return item.item() if item.dtype.kind in "biu" else str(item)
    return item if isinstance(item, int | float) else str(item)


def _array(plain: Json) -> np.ndarray:
    return np.array(plain["values"], plain["numpy"])


def _array_or_list(plain: Json) -> np.ndarray | list[object]:
    """A `_plain_array` for polars. Objects go as a list, since polars cannot infer their type from an array."""
    return plain["values"] if plain["numpy"] == "|O" else _array(plain)


def _index(plain: Json) -> Labels:
    """A `_plain_array` as a pandas index, in its original type if pandas can convert to that, or else as stored."""
    import pandas as pd

    index = pd.Index(_array(plain), name=plain["name"])
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        return index.astype(plain["dtype"])
    return index
