"""Save a fit as netCDF that plain ArviZ opens, and load it whole.

The root attribute `ppl_format` holds the format. Each format only adds to the one before: notes, which `encoding`
lists, and fields of the model's record, which `provenance` does.
"""

import os
import uuid
from pathlib import Path

from ppl._errors import ModelError
from ppl._fit.encoding import decoded, encoded, plain_attrs, restored_attrs
from ppl._fit.fit import Fit, as_fit, groups_of

FORMAT = 3
# A block of zeros passes Fletcher's checksum, but not zlib's header. Level 0 stores the numbers as they are.
_CHECKED = {"fletcher32": True, "compression": "gzip", "compression_opts": 0}


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write a fit to a netCDF file. Whatever happens, the file is the old one or the whole new one.

    Args:
        fit: any fit.
        path: of the file, which is replaced if it exists.

    Example:
        >>> ppl.save(ppl.prior_predictive(coin([1]), seed=1), "prior.nc")
    """
    import xarray

    groups = {name: encoded(group) for name, group in groups_of(fit, "save").items()}
    root = xarray.Dataset(attrs=plain_attrs(fit.attrs) | {"ppl_format": FORMAT})
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise ModelError(f"save: the folder {str(target.parent)!r} does not exist; create it first")
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    checked = {
        f"/{name}": {
            key: _CHECKED
            for key, each in group.variables.items()
            if each.ndim and each.size and each.dtype.kind not in "OU"
        }
        for name, group in groups.items()
    }
    # HDF5 can end the process when a disk fills under it, so it writes to memory and Python writes the file.
    content = xarray.DataTree.from_dict({"/": root, **groups}).to_netcdf(engine="h5netcdf", encoding=checked)
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit into memory, in the container of the installed ArviZ.

    Args:
        path: of a file that `save` wrote, in this release or an earlier one.

    Returns:
        The fit.

    Example:
        >>> ppl.save(ppl.prior_predictive(coin([1]), seed=1), "prior.nc")
        >>> ppl.load("prior.nc").prior["p"].shape
        (1, 1000)
    """
    import xarray

    source = Path(path).expanduser()
    source.stat()  # a missing file is reported as just that
    try:
        with xarray.open_datatree(source, engine="h5netcdf") as tree:
            tree.load()
    except (AttributeError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"load: {str(source)!r} is damaged, or is not a whole netCDF file; "
            "a checkpoint is opened with ppl.sample(…, checkpoint=path)"
        ) from error
    attrs = dict(tree.attrs)
    if (found := attrs.pop("ppl_format", FORMAT)) > FORMAT:
        raise ModelError(f"load: {str(source)!r} has format {found}, from a newer ppl; upgrade ppl to open it")
    return as_fit({name: decoded(group) for name, group in groups_of(tree, "load").items()}, restored_attrs(attrs))
