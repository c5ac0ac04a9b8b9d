"""What `ppl` raises and warns, and the pieces its messages share."""

import contextlib
import datetime
import os
import re
import secrets
import sys
import warnings
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ppl._utils.warnings import drop_stray_filters, filters_lock

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_REPR = 100  # characters of a value in a message: about one line

# The characters that a terminal acts on or that XML forbids, and those that turn the direction of text.
_CONTROL_CHARACTERS = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069\\ud800-\\udfff\\ufffe\\uffff]")


def printable(text: str) -> str:
    """One line of a user's text, with each control character spelt out as in Python."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """`printable`, for text that keeps its line breaks."""
    return "\n".join(map(printable, text.split("\n")))


class ModelError(ValueError):
    """The model, its data or an argument is wrong.

    Example:
        >>> try:
        ...     dist.Normal(0, -1)
        ... except ppl.ModelError as error:
        ...     print(error)
        Normal: scale must be positive and finite, but it is -1.0
    """

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class InvalidArgumentError(ModelError):
    """A distribution was given a value outside its domain."""


class SamplingError(RuntimeError):
    """A run could not start or could not go on.

    Example:
        >>> issubclass(ppl.SamplingError, RuntimeError)
        True
    """

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class SamplingWarning(UserWarning):
    """A doubt about a run or the data it was given.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=ppl.SamplingWarning):
        ...     fit = ppl.sample(coin([1, 0, 1]), draws=2, progress=False)
    """


def warn(message: str) -> None:
    """Issue a `SamplingWarning` that points at the nearest line outside this package."""
    # The frames of contextlib are skipped too, since a context manager decorates each public call.
    own_files = f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(own_files):
        frame = frame.f_back
        level += 1
    with filters_lock:
        drop_stray_filters()  # which a library may have left on in another thread, and which could hide this warning
        warnings.warn(printable_lines(message), SamplingWarning, stacklevel=level)


def whole_number(name: str, value: object, minimum: int) -> int:
    """The setting `name` as an int. Anything but an integer of at least `minimum` is refused."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ModelError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def resolve_seed(seed: object) -> int:
    """The user's seed, or a new one to be recorded."""
    return secrets.randbits(32) if seed is None else whole_number("seed", seed, 0)


def first(mask: ArrayLike) -> tuple[int, ...]:
    """The index of the first true entry, of which there must be one."""
    index = np.unravel_index(np.argmax(mask), np.shape(mask))
    return tuple(map(int, index))


def at(index: Sequence[int]) -> str:
    """A phrase such as " at row 3", to append to a message. It is empty for a scalar."""
    if not index:
        return ""
    return f" at row {index[0]}" if len(index) == 1 else f" at index {tuple(index)}"


def element(name: str, index: Collection[object]) -> str:
    """The name of one element of a variable, such as "theta[2, north]"."""
    return f"{name}[{', '.join(map(label_text, index))}]" if len(index) else name


def label_text(label: object) -> str:
    """A label as text. A time at midnight, with no zone, is just its date."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    if isinstance(label, datetime.datetime):
        return str(label).removesuffix(" 00:00:00")
    return str(label)


def quoted(labels: "pd.Index | np.ndarray") -> list[str]:
    """Each label as a user would type it: numbers and tuples bare, and the rest in quotes."""
    return [repr(label if isinstance(label, int | float | tuple) else label_text(label)) for label in labels.tolist()]


def brief(value: object) -> str:
    """A value for a message: its `repr`, or just its type if that is long, as a table's or a fit's is."""
    text = repr(value)
    is_short = len(text) <= _LONGEST_REPR and "\n" not in text
    return text if is_short else f"a {type(value).__name__}"


def some(items: Iterable[object], limit: int = 6) -> str:
    """The first few items with commas between, and a count of the rest."""
    texts = list(map(label_text, items))
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
