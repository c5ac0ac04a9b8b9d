"""Trace a user's code: afresh, in full precision, and with its data lifted to arguments."""

import gc
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from ppl._graph.epochs import library_code, never_stale
from ppl._graph.explaining import explained_errors
from ppl._graph.graph import CALLS, Graph, trace
from ppl._graph.recent import traced

_single_traces = threading.Event()  # whether some may live on, which their caller still held when its float32 run ended
_user_traces = threading.Event()  # whether JAX may keep a float32 trace of a `jit` or a loop that a model called


def _drop_traces() -> None:
    """While any trace holds on to a NumPy array, JAX reuses what it first converted that array to, in either mode.

    A float32 copy would then stand in for float64 data, or for data that has changed since. JAX's own caches can only
    be cleared whole, so they are left alone unless the model itself has put a trace there.
    """
    traced.clear()
    if _user_traces.is_set():
        _user_traces.clear()
        jax.clear_caches()
    gc.collect()


@contextmanager
def precision(*, double: bool) -> Iterator[None]:
    """Trace in float64 or in float32, and let no float32 copy of an array pass in or out."""
    drop = _drop_traces if not (double and jax.config.jax_enable_x64) else lambda: None
    drop()
    try:
        with jax.enable_x64(double), library_code():
            yield
    finally:
        drop()
        if not double:
            _single_traces.set()


def trace_afresh(function: Callable[..., Any], *arguments: Any, inline: Collection[str] = CALLS) -> Graph:
    def once() -> Graph:
        with library_code(), explained_errors():
            return trace(never_stale(function), *arguments, inline=inline)

    if jax.config.jax_enable_x64 and _single_traces.is_set():
        _single_traces.clear()
        _drop_traces()
    graph = once()
    if jax.config.jax_enable_x64 or not graph.calls_user_code:
        return graph
    del graph  # it too holds on to the copies
    _user_traces.set()
    _drop_traces()
    _user_traces.set()
    return once()


def lift(function: Callable[..., Any], *arguments: Any) -> tuple[Graph, tuple[Any, ...]]:
    """A graph of `(data, *arguments)` and its data: the arrays and float scalars that the function used.

    Scalars inside a compiled call, such as the coefficients in a density, stay literal. So do exponents,
    which XLA turns into multiplications.
    """
    graph = trace_afresh(function, *arguments, inline=())
    graph = graph.only(graph.outputs, effects=True)
    exponents = {equation.inputs[1] for equation in graph.equations if equation.name == "pow"}
    floats = [variable for variable in graph.literals if jnp.issubdtype(graph.types[variable].dtype, jnp.floating)]
    return graph.lifted([variable for variable in floats if variable not in exponents])
