"""Refuse, before any work is done, a result that could not fit in memory."""

import psutil

from ppl._errors import ModelError


def fits_in_memory(size: int) -> bool:
    return size <= 0.8 * psutil.virtual_memory().available


def require_memory(size: int, what: str, remedy: str) -> None:
    if not fits_in_memory(size):
        raise ModelError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, and "
            f"{psutil.virtual_memory().available / 2**30:,.1f} GiB is free; {remedy}"
        )
