"""Keep JAX from reusing a stale trace of a user's function, in bounded memory.

JAX reuses the trace of a function that it has met before, under `jit` or as the body of a `scan`, even if a global
that the function reads has changed since. An epoch is a number that JAX takes into the key of each trace. It reuses
none from another epoch, so the plain way is a new epoch for each trace.

But JAX then traces its own functions again too, and keeps those traces for good: 0.1 MB for each epoch. So after its
first few epochs, a process uses one *shared* epoch for all its traces. A profiling hook *watches* each of them. If the
user's code runs inside a trace that JAX could keep, such as the body of a `scan`, a new shared epoch begins.

A model that does so on every run still takes a new epoch each time. The traces of JAX's functions and ours are
therefore also cleared from time to time.
"""

import gc
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from types import FrameType

import jax
from jax.extend.core import get_opaque_trace_state

from ppl._utils.arrays import PyTree

_SHORT_LIFE = 32  # epochs before sharing, or about ten calls. Watching doubles a trace's time, so scripts skip it
_EPOCHS_BETWEEN_CLEARINGS = 256  # the traces of so many epochs take about 25 MB
_LIBRARIES = {"jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "ppl", *sys.stdlib_module_names}

_epoch = jax.make_user_context(0)
_numbers = itertools.count(1)
_shared: int | None = None  # the epoch in which JAX has traced nothing of the user's
_own_traces: ContextVar[list[object] | None] = ContextVar("traces that JAX does not keep", default=None)


@contextmanager
def in_epoch(epoch: Hashable) -> Iterator[None]:
    """A context in which JAX reuses only the traces of this epoch, with the settings that every trace needs."""
    # Left to itself, a GPU rounds the factors of a float32 product to 10 bits, and a TPU to 7. A CPU never does, and
    # asking it for the highest precision can make a product ten times as slow.
    is_exact = jax.config.jax_enable_x64 and jax.default_backend() == "cpu"
    precision = jax.config.jax_default_matmul_precision or (None if is_exact else "highest")
    with _epoch(epoch), jax.default_matmul_precision(precision), jax.numpy_rank_promotion("allow"):
        yield


def fresh_traces() -> AbstractContextManager[None]:
    """A context in which JAX reuses no earlier trace."""
    return in_epoch(_new_epoch())


def library_code() -> AbstractContextManager[None]:
    """A context for our own pure functions, whose traces may be reused."""
    return in_epoch(0)


def never_stale(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wrap a function so that tracing it reuses no earlier trace of the user's code.

    It runs in the shared epoch, under `_watch`, if that is possible, and otherwise in a new epoch.
    """

    def run(*arguments: PyTree) -> PyTree:
        global _shared
        epoch = _shared
        if epoch is None or sys.getprofile():  # sharing has not begun, or a profiler occupies the hook
            with fresh_traces():
                return function(*arguments)
        token = _own_traces.set([get_opaque_trace_state()])
        sys.setprofile(_watch)
        try:
            with in_epoch(epoch):
                return function(*arguments)
        finally:
            if sys.getprofile() is not _watch:  # the hook was removed, so JAX may now keep the user's code
                _shared = _new_epoch()
            sys.setprofile(None)
            _own_traces.reset(token)

    return run


def note_own_trace() -> None:
    """Tell `_watch` that JAX will not keep the current trace, such as our `vmap` of a model, so user code may run."""
    if (traces := _own_traces.get()) is not None:
        traces.append(get_opaque_trace_state())


def _watch(frame: FrameType, event: str, _result: object) -> None:
    """A profiling hook, which takes itself off at the first call of a user's function in a trace that JAX may keep."""
    if event != "call" or _is_library(frame.f_globals.get("__name__")):
        return
    with suppress(AssertionError):  # a finaliser may run while JAX is between two traces
        if get_opaque_trace_state() in (_own_traces.get() or ()):
            return
    sys.setprofile(None)


def _is_library(module: str | None) -> bool:
    """Whether a module holds no code of the user's. The constructor of a named tuple has a module of its own."""
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package.startswith("namedtuple_")


def _new_epoch() -> int:
    """An unused epoch. At set counts of epochs, this also starts the shared epoch or clears the libraries' traces."""
    global _shared
    number = next(_numbers)
    if number == _SHORT_LIFE:
        _shared = next(_numbers)
    if number % _EPOCHS_BETWEEN_CLEARINGS == 0:
        _drop_library_traces()
    return number


def _drop_library_traces() -> None:
    """Clear the caches of JAX's functions and ours. `jax.clear_caches` would clear the user's too."""
    jitted: type = type(jax.jit(abs))
    for function in gc.get_referrers(jitted):
        is_jitted = type(function) is jitted
        if is_jitted and str(function.__module__).startswith(("jax.", "ppl.")):
            function.clear_cache()
