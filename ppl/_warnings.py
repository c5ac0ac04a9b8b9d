"""Ignore or raise warnings for a while, in this thread alone.

`warnings.catch_warnings` puts back the filters that it found, so two threads that overlap in it leave one's filters
on for good. The filters here are never taken off: they match only in a context that has asked for them.
"""

import itertools
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal

_lock = threading.Lock()
_in_force: ContextVar[type | None] = ContextVar("the category in force", default=None)


class _Contextual(type):
    """Makes a filter's category, which covers every warning where it is in force and none elsewhere."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _in_force.get() is cls


class _Ignored(Warning, metaclass=_Contextual):
    pass


class _Raised(Warning, metaclass=_Contextual):
    pass


def warnings_ignored() -> AbstractContextManager[None]:
    return _filtered("ignore", _Ignored, "")


def warnings_raised(start_of_message: str) -> AbstractContextManager[None]:
    return _filtered("error", _Raised, re.escape(start_of_message))


@contextmanager
def _filtered(action: Literal["ignore", "error"], category: type[Warning], pattern: str) -> Iterator[None]:
    with _lock:
        categories = [entry[2] for entry in warnings.filters]
        ahead_of_all_others = itertools.takewhile(lambda each: isinstance(each, _Contextual), categories)
        if category not in ahead_of_all_others:
            warnings.filterwarnings(action, pattern, category)
    token = _in_force.set(category)
    try:
        yield
    finally:
        _in_force.reset(token)
