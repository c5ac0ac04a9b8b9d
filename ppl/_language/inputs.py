"""The inputs of a smooth function, which may be dates."""

import zlib

import numpy as np

from ppl._language.statements import constant
from ppl._utils.arrays import Numbers, columns_apart, dates
from ppl._utils.errors import ModelError
from ppl._utils.labels import column_names


def require_fitted_kind(name: str, x: Numbers, where: str) -> None:
    is_dated = any(dates(column) is not None for column in columns_apart(x) or [x])
    if constant(f"{name}.dated", np.array(is_dated)) != is_dated:
        given, fitted = ("dates", "numbers") if is_dated else ("numbers", "dates")
        raise ModelError(f"{where}: x holds {given}, but {fitted} were fitted; pass those")


def require_fitted_columns(name: str, x: Numbers, count: int, where: str) -> None:
    """A constant holds numbers, so it is a checksum of each name that the fit keeps."""
    own = [zlib.crc32(column.encode(errors="replace")) >> 1 for column in column_names(x) or [""] * count]
    if (fitted := constant(f"{name}.columns", own).tolist()) != own and sorted(fitted) == sorted(own):
        raise ModelError(f"{where}: the columns of x are not in the order that was fitted; put them in that order")
