"""Save a fit as netCDF that plain ArviZ opens, and load it whole.

The root attribute `ppl_format` holds the format. Each format only adds to the one before: notes, which `encoding`
lists, and fields of the model's record, which `record` lists. From format 4 the file ends in a *seal*, a digest of its
content.
"""

import os
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path

from ppl._fit.encoding import decoded, encoded, plain_attrs, restored_attrs
from ppl._fit.fit import Fit, as_fit, groups_of
from ppl._fit.migration import with_untilted_correlations
from ppl._fit.sealing import has_broken_seal, seal
from ppl._utils.errors import ModelError
from ppl._utils.warnings import leaving_filters_as_found
from ppl.inference._runtime.checkpoint_file import is_checkpoint

FORMAT = 4


@leaving_filters_as_found()
def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write a fit to a netCDF file. Whatever happens, the file is the old one or the whole new one.

    Args:
        fit: any fit.
        path: of the file, which is replaced if it exists, and keeps its permissions.

    Example:
        >>> ppl.save(ppl.prior_predictive(coin([1]), seed=1), "prior.nc")
    """
    import xarray

    groups = {name: encoded(group) for name, group in groups_of(fit, "save").items()}
    root = xarray.Dataset(attrs=plain_attrs(fit.attrs) | {"ppl_format": FORMAT})
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise ModelError(f"save: the folder {str(target.parent)!r} does not exist; create it first")
    if is_checkpoint(target):
        raise ModelError(f"save: {str(target)!r} is the checkpoint of a run, which would be lost; pass another path")
    # HDF5 can end the process when a disk fills under it, so it writes to memory and Python writes the file.
    content = xarray.DataTree.from_dict({"/": root, **groups}).to_netcdf(engine="h5netcdf")
    _replace_file(target, content)


def _replace_file(target: Path, content: bytes | memoryview) -> None:
    """Write sealed content beside a file, and put it in the file's place only once all of it is on the disk."""
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        with temporary.open("wb") as file:
            if target.exists():
                _copy_permissions(target, temporary)
            file.write(content)
            file.write(seal(content))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give a new file the owner, group and mode of an old one, as far as this user may.

    Only root can keep another user's ownership. If the group cannot be kept, the new file's group gets no rights.
    """
    status = old.stat()
    if hasattr(os, "chown"):
        for owner in (-1, status.st_uid):  # −1 sets the group alone, in case the owner cannot be set
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)
    if new.stat().st_gid != status.st_gid:
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


@leaving_filters_as_found()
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
    with source.open("rb") as file:  # a file that is missing or cannot be read is reported as just that
        if has_broken_seal(file):
            raise ModelError(
                f"load: {str(source)!r} is damaged, as it does not match its digest; restore it from a copy"
            )
        if is_checkpoint(source):
            raise ModelError(f"load: {str(source)!r} is a checkpoint; open it with ppl.sample(…, checkpoint=path)")
    try:
        with xarray.open_datatree(source, engine="h5netcdf") as tree:
            tree.load()
    except (AttributeError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"load: {str(source)!r} is damaged, or is not a whole netCDF file") from error
    attrs = dict(tree.attrs)
    found = attrs.pop("ppl_format", FORMAT)
    if found > FORMAT:
        raise ModelError(f"load: {str(source)!r} has format {found}, from a newer ppl; upgrade ppl to open it")
    groups = {name: decoded(group) for name, group in groups_of(tree, "load").items()}
    if found <= 3:
        groups = with_untilted_correlations(groups)
    return as_fit(groups, restored_attrs(attrs))
