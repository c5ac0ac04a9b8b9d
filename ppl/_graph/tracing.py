"""Trace a user's code: afresh, in the precision that is asked for, and with its data turned into arguments.

JAX caches traces, and with them its float32 copies of NumPy arrays. Much of this module keeps those from being reused.
"""

import gc
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp

from ppl._graph.epochs import library_code, never_stale
from ppl._graph.explaining import explained_errors
from ppl._graph.graph import CALLS, Graph, trace
from ppl._graph.recent import traced
from ppl._utils.arrays import PyTree

# Set after a float32 run, whose caller may still have held some of its traces when it ended.
_float32_traces_remain = threading.Event()
# Set once JAX may keep a float32 trace of a `jit` or a loop that a model called.
_jax_keeps_user_traces = threading.Event()


def _drop_traces() -> None:
    """Forget every trace that may hold a float32 copy of the user's data.

    While any trace holds on to a NumPy array, JAX reuses what it first converted that array to, in either precision.
    The copy would then stand in for float64 data, or for data that has changed since. JAX's own caches can only be
    cleared whole, so they are left alone unless the model itself has put a trace there.
    """
    traced.clear()
    if _jax_keeps_user_traces.is_set():
        _jax_keeps_user_traces.clear()
        jax.clear_caches()
    gc.collect()


@contextmanager
def precision(*, double: bool) -> Iterator[None]:
    """A context that traces in float64 if `double` is set, and otherwise in float32.

    If float32 is in use inside or outside the context, cached traces are dropped on entry and on exit, so that neither
    side reuses the other's copies of the data.
    """
    involves_float32 = not (double and jax.config.jax_enable_x64)
    if involves_float32:
        _drop_traces()
    try:
        with jax.enable_x64(double), library_code():
            yield
    finally:
        if involves_float32:
            _drop_traces()
        if not double:
            _float32_traces_remain.set()


def trace_afresh(function: Callable[..., PyTree], *arguments: PyTree, inline: Collection[str] = CALLS) -> Graph:
    """The graph of a function that runs the user's code, as that code and its data are now.

    In float64, it first drops any traces that a float32 run left. In float32, a function that calls the user's code
    through `jit` or a loop is traced twice, with JAX's caches cleared in between. `inline` names the wrapper
    primitives, such as `jit`, whose equations are copied into the graph.
    """

    def trace_once() -> Graph:
        with library_code(), explained_errors():
            return trace(never_stale(function), *arguments, inline=inline)

    is_double = jax.config.jax_enable_x64
    if is_double and _float32_traces_remain.is_set():
        _float32_traces_remain.clear()
        _drop_traces()
    graph = trace_once()
    if is_double or not graph.calls_user_code:
        return graph
    # An earlier trace in JAX's caches may have lent this one a stale copy, so drop them all and trace again.
    del graph
    _jax_keeps_user_traces.set()
    _drop_traces()
    _jax_keeps_user_traces.set()  # dropping cleared it, and the next trace fills JAX's caches again
    return trace_once()


def lift(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Graph, tuple[PyTree, ...]]:
    """Trace a function, and turn the arrays and float scalars that it closes over, its data, into leading inputs.

    It returns the graph, which takes `(data, *arguments)`, and the data. Scalars inside a `jit`, such as the
    coefficients in a density, stay literal. So do exponents, since XLA turns a literal power into multiplications.
    """
    graph = trace_afresh(function, *arguments, inline=())
    graph = graph.only(graph.outputs, effects=True)
    exponents = {equation.inputs[1] for equation in graph.equations if equation.name == "pow"}
    floats = [variable for variable in graph.literals if jnp.issubdtype(graph.types[variable].dtype, jnp.floating)]
    return graph.lifted([variable for variable in floats if variable not in exponents])
