"""Keep compiled programs, in memory and on disk, under keys made from what they compute."""

import gc
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, TypeVar

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from ppl._compiler.tracing import lift

Item = TypeVar("Item")

_DISK_SETTINGS = {
    "jax_compilation_cache_max_size": (-1, 2**29),
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.05),
}


class Recent(Generic[Item]):
    """The most recently used items, each built once however many threads ask for it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.RLock()
        self._items: OrderedDict[Hashable, Item] = OrderedDict()

    def get(self, key: Hashable, build: Callable[[], Item]) -> Item:
        with self._lock:
            item = self._items.pop(key) if key in self._items else build()
            self._items[key] = item
            if len(self._items) > self._size:
                self._items.popitem(last=False)
            return item

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


_functions: Recent[Callable[..., Any]] = Recent(32)


def staged(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Like `jax.jit`, but traced now and afresh, and compiled only if that trace is a new one."""
    graph, data = lift(function, *examples)
    program = _functions.get(graph.key, lambda: jax.jit(lambda *arguments: graph(*arguments)))
    data = jax.device_put(data)
    return lambda *arguments: program(data, *arguments)


@contextmanager
def precision(*, double: bool) -> Iterator[None]:
    """Trace in float64 or in float32.

    While any trace holds on to a NumPy array, JAX reuses what it first converted that array to, in either mode.
    A float32 copy would then stand in for float64 data, or for data that has changed since, so around a run that
    involves float32 all traces are dropped.
    """

    def drop_traces() -> None:
        if not (double and jax.config.jax_enable_x64):
            _functions.clear()
            jax.clear_caches()
            gc.collect()

    drop_traces()
    try:
        with jax.enable_x64(double):
            yield
    finally:
        drop_traces()


@cache
def use_disk_cache() -> None:
    """Point JAX's persistent cache at a per-user folder, unless the user has set it up or turned it off."""
    settings = jax.config.values
    if os.environ.get("PPL_CACHE") == "0" or settings["jax_compilation_cache_dir"] is not None:
        return
    if not settings["jax_enable_compilation_cache"]:
        return
    jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("ppl-hmc"))
    for name, (default, ours) in _DISK_SETTINGS.items():
        if settings[name] == default and name.upper() not in os.environ:
            jax.config.update(name, ours)
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache
