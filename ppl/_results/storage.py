"""Save a fit as netCDF that plain ArviZ opens, and load it whole.

Format 1. The root attribute `ppl_format` holds the format. What netCDF cannot hold is written in a form it
can, with a note beside it for `load`: an attribute as JSON text, listed in `ppl_json_attrs`; a categorical,
period or zoned coordinate as its plain values, described in `ppl_index`.
"""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl._errors import ModelError
from ppl._results.fit import Fit, as_fit, groups_of

if TYPE_CHECKING:
    from xarray import Dataset, Variable

FORMAT = 1


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write a fit to a netCDF file. Whatever happens, the file is the old one or the whole new one."""
    import xarray

    groups = {name: _converted(group, _plain_variable, _plain_attrs) for name, group in groups_of(fit, "save").items()}
    root = xarray.Dataset(attrs=_plain_attrs(fit.attrs) | {"ppl_format": FORMAT})
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise ModelError(f"save: the folder {str(target.parent)!r} does not exist; create it first")
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    # HDF5 can end the process when a disk fills under it, so it writes to memory and Python writes the file.
    content = xarray.DataTree.from_dict({"/": root, **groups}).to_netcdf(engine="h5netcdf")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit into memory, in the container of the installed ArviZ."""
    import xarray

    source = Path(path).expanduser()
    source.stat()  # a missing file is reported as just that
    try:
        with xarray.open_datatree(source, engine="h5netcdf") as tree:
            tree.load()
    except (OSError, ValueError) as error:
        raise ModelError(
            f"load: {str(source)!r} is not a whole netCDF file; "
            "a checkpoint is opened with ppl.sample(…, checkpoint=path)"
        ) from error
    attrs = dict(tree.attrs)
    if (found := attrs.pop("ppl_format", FORMAT)) > FORMAT:
        raise ModelError(f"load: {str(source)!r} has format {found}, from a newer ppl; upgrade ppl to open it")
    groups = {
        name: _converted(group, _restored_variable, _restored_attrs) for name, group in groups_of(tree, "load").items()
    }
    return as_fit(groups, _restored_attrs(attrs))


def _converted(group: "Dataset", convert_variable: Any, convert_attrs: Any) -> "Dataset":
    import xarray

    variables = {name: convert_variable(variable) for name, variable in group.variables.items()}
    coords = {name: variables.pop(name) for name in group.coords}
    return xarray.Dataset(variables, coords, convert_attrs(group.attrs))


def _is_native(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.size > 1 and value.dtype.kind in "iuf"
    return isinstance(value, str | float | np.number) or (type(value) is int and -(2**63) <= value < 2**63)


def _plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    def as_json(name: str) -> str:
        try:
            return json.dumps(attrs[name], default=lambda item: item.tolist())
        except (TypeError, AttributeError) as error:
            raise ModelError(
                f"save: the attribute {name!r} is not text, numbers, or lists and dicts of them; convert it"
            ) from error

    encoded = [name for name, value in attrs.items() if not _is_native(value)]
    return {
        **attrs,
        **{name: as_json(name) for name in encoded},
        **({"ppl_json_attrs": json.dumps(encoded)} if encoded else {}),
    }


def _restored_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in attrs.items()}
    encoded = json.loads(plain.pop("ppl_json_attrs", "[]"))
    return plain | {name: json.loads(plain[name]) for name in encoded}


def _plain_variable(variable: "Variable") -> "Variable":
    import pandas as pd
    import xarray

    index = variable.to_index() if variable.ndim == 1 and not isinstance(variable.dtype, np.dtype) else None
    values, note = variable.values if index is None else index.to_numpy(), None
    if isinstance(index, pd.CategoricalIndex):
        if index.categories.dtype.kind not in "biuf":
            index = index.rename_categories(index.categories.astype(str))
        values = np.array(index.tolist())
        note = {"categories": index.categories.tolist(), "ordered": bool(index.ordered)}
    elif isinstance(index, pd.PeriodIndex):
        values, note = index.to_timestamp().to_numpy(), {"period": index.freqstr}
    elif isinstance(index, pd.DatetimeIndex):
        try:
            index.tz_convert(str(index.tz))
        except (KeyError, ValueError) as error:
            raise ModelError(
                f'save: the time zone of "{variable.dims[0]}" has no name to store; use tz_convert with one, '
                'such as "Europe/Paris"'
            ) from error
        values, note = index.tz_convert(None).to_numpy(), {"zone": str(index.tz)}
    return xarray.Variable(
        variable.dims, values, _plain_attrs(variable.attrs) | ({"ppl_index": json.dumps(note)} if note else {})
    )


def _restored_variable(variable: "Variable") -> "Variable":
    import pandas as pd
    import xarray

    attrs = _restored_attrs(variable.attrs)
    values: Any = variable.values
    note = json.loads(attrs.pop("ppl_index", "{}"))
    if "categories" in note:
        values = pd.CategoricalIndex(values, note["categories"], note["ordered"])
    elif "period" in note:
        values = pd.DatetimeIndex(values).to_period(note["period"])
    elif "zone" in note:
        values = pd.DatetimeIndex(values, tz="UTC").tz_convert(note["zone"])
    return xarray.Variable(variable.dims, values, attrs)
