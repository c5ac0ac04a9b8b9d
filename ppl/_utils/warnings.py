"""Ignore or raise warnings in one thread alone, and keep threads from switching them off for good.

`warnings.catch_warnings` puts back the filters that it found, so two threads that overlap in it leave one's filters
on. So it is not used here. These filters match only within a context that has asked for them, and the last such context
to end takes them off. But ArviZ and pandas do use it, so the *stray* filters that they leave behind are cleared away.
"""

import itertools
import logging
import re
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Literal, cast

import jax

# What ArviZ and pandas ignore within their calls.
_STRAY = {("ignore", None, category, None, 0) for category in (Warning, RuntimeWarning, FutureWarning)}

filters_lock = threading.RLock()  # held by our own warnings, and by calls of ArviZ that ignore every warning
_calling_threads: list[int] = []  # one for each public call under way
_wanted: set[object] = set()  # the filters that there were when the first of those began
_has_overlapped = False  # whether two threads have had calls under way since then
_users: Counter[type] = Counter()  # by category, the contexts that have asked for it
_in_force: ContextVar[type | None] = ContextVar("the category in force", default=None)
_is_unlogged = ContextVar("whether the errors of callbacks go unlogged", default=False)


class _Contextual(type):
    """The metaclass of a warning category that matches every warning while it is `_in_force`, and otherwise none."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _in_force.get() is cls


class _Ignored(Warning, metaclass=_Contextual):
    pass


class _Raised(Warning, metaclass=_Contextual):
    pass


def warnings_ignored() -> AbstractContextManager[None]:
    """A context in which this thread shows no warning."""
    return _filtered("ignore", _Ignored, "")


def warnings_raised(start_of_message: str) -> AbstractContextManager[None]:
    """A context in which this thread raises the warnings that begin with this text."""
    return _filtered("error", _Raised, re.escape(start_of_message))


@contextmanager
def callback_errors_unlogged() -> Iterator[None]:
    """A context in which JAX raises a callback's error without also logging it, for where the error is expected."""
    logger = logging.getLogger(jax.pure_callback.__module__)  # JAX names each logger after its module
    logger.addFilter(_is_logged)
    token = _is_unlogged.set(True)
    try:
        yield
    finally:
        _is_unlogged.reset(token)


def _is_logged(record: logging.LogRecord) -> bool:
    """A filter for JAX's logger, which drops every record while `callback_errors_unlogged` is in force."""
    return not _is_unlogged.get()


@contextmanager
def _filtered(action: Literal["ignore", "error"], category: type[Warning], pattern: str) -> Iterator[None]:
    """A context in which a `_Contextual` category is in force, with its filter ahead of every ordinary one.

    The filter is removed when the last context that uses the category ends, in any thread.
    """
    with filters_lock:
        _users[category] += 1
        categories = [each for _, _, each, _, _ in warnings.filters]
        leading = itertools.takewhile(lambda each: isinstance(each, _Contextual), categories)
        if category not in leading:
            warnings.filterwarnings(action, pattern, category)
    token = _in_force.set(category)
    try:
        yield
    finally:
        _in_force.reset(token)
        with filters_lock:
            _users[category] -= 1
            if not _users[category]:
                _remove([entry for entry in warnings.filters if entry[2] is category])


@contextmanager
def leaving_filters_as_found() -> Iterator[None]:
    """Decorate a public call, so that it removes the filters that other libraries leave on when threads overlap."""
    global _wanted, _has_overlapped
    with filters_lock:
        if not _calling_threads:
            _wanted = set(warnings.filters)
            _has_overlapped = False
        _calling_threads.append(threading.get_ident())
        _has_overlapped |= len(set(_calling_threads)) > 1
    try:
        yield
    finally:
        with filters_lock:
            drop_stray_filters()
            _calling_threads.remove(threading.get_ident())


def drop_stray_filters() -> None:
    """Remove the stray filters, if calls in several threads have overlapped. The caller must hold `filters_lock`."""
    if _calling_threads and _has_overlapped:
        _remove(_STRAY - _wanted)


def _remove(entries: Iterable[object]) -> None:
    for entry in entries:
        with suppress(ValueError):  # it is not there
            cast(list[object], warnings.filters).remove(entry)
