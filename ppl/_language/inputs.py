"""Check that the inputs of a smooth function, such as a spline, are of the kind that was fitted.

Each check passes a fact about the inputs to `constant`, which returns it when fitting, and the fitted one afterwards.
"""

import zlib

import numpy as np

from ppl._language.statements import constant
from ppl._utils.arrays import Numbers, columns_apart, dates
from ppl._utils.errors import ModelError
from ppl._utils.tables import column_names


def require_fitted_kind(name: str, x: Numbers, where: str) -> None:
    """Refuse dates where numbers were fitted, and the reverse."""
    is_dated = any(dates(column) is not None for column in columns_apart(x) or [x])
    was_dated = constant(f"{name}.dated", np.array(is_dated))
    if is_dated != was_dated:
        given = "dates" if is_dated else "numbers"
        fitted = "dates" if was_dated else "numbers"
        raise ModelError(f"{where}: x holds {given}, but {fitted} were fitted; pass those")


def require_fitted_columns(name: str, x: Numbers, count: int, where: str) -> None:
    """Refuse a table that has the fitted columns in another order."""
    # A constant holds numbers, so the fit keeps a checksum of each name, short enough for a signed 32-bit integer.
    own = [zlib.crc32(column.encode(errors="replace")) >> 1 for column in column_names(x) or [""] * count]
    fitted = constant(f"{name}.columns", own).tolist()
    if fitted != own and sorted(fitted) == sorted(own):
        raise ModelError(f"{where}: the columns of x are not in the order that was fitted; put them in that order")
