"""Refuse, before any work is done, a result that could not fit in memory; and give back what large data took."""

import contextlib
import gc
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import psutil

from ppl._utils.errors import ModelError

_SMALL = 2**24  # bytes, not worth asking the system about
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for versions 2 and 1: the limit, the use, and the line of memory.stat for what can be reclaimed.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _room_in_cgroups() -> Iterator[int]:
    """What each control group above this process still allows. A container sees its host's memory otherwise."""
    if _MEMBERSHIP.exists():
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            if controller in _FILES:
                for group in (own, *own.parents):
                    folder, (limit, used, cached) = _CGROUPS / controller / group, _FILES[controller]
                    with contextlib.suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                        room = int((folder / limit).read_text()) - int((folder / used).read_text())
                        with contextlib.suppress(OSError):
                            room += int(
                                dict(map(str.split, (folder / "memory.stat").read_text().splitlines())).get(cached, 0)
                            )
                        yield max(room, 0)


def _room_in_limits() -> Iterator[int]:
    """What `ulimit` still allows this process."""
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        for name, kind in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
            if (limit := process.rlimit(getattr(psutil, name))[0]) != psutil.RLIM_INFINITY:
                yield max(limit - getattr(process.memory_info(), kind), 0)


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups(), *_room_in_limits()])


def fits_in_memory(size: int) -> bool:
    return size <= _SMALL or size <= 0.8 * free_memory()


def release_copies(size: int) -> None:
    """Copies of data of so many bytes. Traces hold them in cycles, and Python's collector counts objects, not bytes."""
    if size > _SMALL:
        gc.collect()


def require_memory(size: int, what: str, remedy: str) -> None:
    if not fits_in_memory(size):
        amount = format(Decimal(int(size)) / 2**30, ",.1f" if size < 2**60 else ".1e")
        raise ModelError(
            f"{what} would take {amount} GiB of memory, and {free_memory() / 2**30:,.1f} GiB is free; {remedy}"
        )
