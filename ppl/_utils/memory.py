"""Refuse, before any work is done, a result that could not fit in memory; and give back what large data took."""

import contextlib
import gc
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import psutil

from ppl._utils.errors import ModelError

_SMALL = 2**24  # bytes; so little is not worth asking the system about, nor collecting
_USABLE_SHARE = 0.8  # of the free memory, which leaves room for the work that goes with a result
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By the controller's name, which is empty in cgroups version 2: the file of the limit, the file of the memory in use,
# and the line of memory.stat for what can be reclaimed.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _room_in_cgroups() -> Iterator[int]:
    """The bytes that each control group above this process still allows.

    Within a container, psutil alone would report the free memory of the whole host.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                yield _room_in_cgroup(_CGROUPS / controller / group, *_FILES[controller])


def _room_in_cgroup(folder: Path, limit_file: str, use_file: str, reclaimable_key: str) -> int:
    """The bytes that one control group still allows, counting cached files that could be dropped as free."""
    room = int((folder / limit_file).read_text()) - int((folder / use_file).read_text())
    with contextlib.suppress(OSError):
        lines = (folder / "memory.stat").read_text().splitlines()
        statistics = dict(map(str.split, lines))
        room += int(statistics.get(reclaimable_key, 0))
    return max(room, 0)


def _room_in_limits() -> Iterator[int]:
    """The bytes that each `ulimit` still allows this process."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):
        return
    for resource, measure in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            used = getattr(process.memory_info(), measure)
            yield max(soft_limit - used, 0)


def free_memory() -> int:
    """The bytes that this process may still take, under every limit that it has."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(), *_room_in_limits()])


def fits_in_memory(size: int) -> bool:
    """Whether there is room for so many bytes."""
    return size <= _SMALL or size <= _USABLE_SHARE * free_memory()


def release_copies(size: int) -> None:
    """Collect garbage if the data's `size` in bytes is large, to free the copies of it that are no longer used.

    JAX's traces hold them in cycles, and Python's collector would wait, since it counts objects and not bytes.
    """
    if size > _SMALL:
        gc.collect()


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse `what`, and give the remedy, if there is no room for its `size` in bytes."""
    if fits_in_memory(size):
        return
    gibibytes = Decimal(int(size)) / 2**30  # the size may be beyond a float
    amount = format(gibibytes, ",.1f" if size < 2**60 else ".1e")
    free = free_memory() / 2**30
    raise ModelError(f"{what} would take {amount} GiB of memory, and {free:,.1f} GiB is free; {remedy}")
