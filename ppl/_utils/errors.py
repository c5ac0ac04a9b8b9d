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
from typing import Any

import numpy as np

from ppl._utils.warnings import drop_stray_filters, filters_lock

# Those that a terminal acts on or that XML forbids, and those that turn the direction of text.
_CONTROL_CHARACTERS = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069\\ud800-\\udfff\\ufffe\\uffff]")


def printable(text: str) -> str:
    """One line of a user's text, with each control character spelt out as in Python."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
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
    package = f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    with filters_lock:
        drop_stray_filters()
        warnings.warn(printable_lines(message), SamplingWarning, stacklevel=level)


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ModelError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def resolve_seed(seed: Any) -> int:
    """The user's seed, or a new one to be recorded."""
    return secrets.randbits(32) if seed is None else whole_number("seed", seed, 0)


def first(mask: Any) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def at(index: Sequence[int]) -> str:
    """Where in an array, as a phrase to append; nothing for a scalar."""
    if not index:
        return ""
    return f" at row {index[0]}" if len(index) == 1 else f" at index {tuple(index)}"


def element(name: str, index: Collection[Any]) -> str:
    return f"{name}[{', '.join(map(label_text, index))}]" if len(index) else name


def label_text(label: Any) -> str:
    """A label as text. A time at midnight is just its date."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return str(label).removesuffix(" 00:00:00") if isinstance(label, datetime.datetime) else str(label)


def quoted(labels: Any) -> list[str]:
    """An array of labels, each as a user would type it."""
    return [repr(label if isinstance(label, int | float | tuple) else label_text(label)) for label in labels.tolist()]


def brief(value: Any) -> str:
    """A value that should not have been passed, or its type if it is as long as a table or a fit."""
    text = repr(value)
    return text if len(text) <= 100 and "\n" not in text else f"a {type(value).__name__}"


def some(items: Iterable[Any], limit: int = 6) -> str:
    """A comma-separated list that stays short."""
    texts = list(map(label_text, items))
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
