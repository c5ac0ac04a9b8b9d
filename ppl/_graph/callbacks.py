"""Call NumPy code from a compiled program, and report what such a call raises."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import PyTree
from ppl._utils.errors import SamplingError

# The "Traceback" line and the list of files that JAX quotes in its message when a callback raises.
_CALLBACK_TRACEBACK = re.compile(r'.*Traceback \(most recent call last\):\n(  File ".*\n)*')


@contextmanager
def running_model() -> Iterator[None]:
    """A context that turns a failure inside a running compiled program into a `SamplingError`.

    If a Python callback failed, JAX puts its traceback in the message. That traceback is cut out, and advice on solvers
    is added. Any other `JaxRuntimeError` keeps its message. A `ValueError` with no such traceback passes unchanged.
    """
    try:
        yield
    # A failed callback is a JaxRuntimeError on a program's first call, and a ValueError on later calls.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        message, tracebacks_removed = _CALLBACK_TRACEBACK.subn("", str(error).strip(), count=1)
        if tracebacks_removed:
            raise SamplingError(
                f"the model failed while it ran: {message}\nIf a solver fails only at extreme parameters, give it more "
                "steps, or tighter priors; or pass it throw=False, and return NaN where its result is not a success"
            ) from error
        if isinstance(error, ValueError):
            raise
        raise SamplingError(f"the model failed while it ran: {message}") from error


def has_cpu() -> bool:
    """Whether callbacks can run, which they cannot if `JAX_PLATFORMS` leaves the CPU out."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def call_numpy(function: Callable[..., PyTree], result_types: PyTree, *arguments: Array, vmap_method: str) -> PyTree:
    """`jax.pure_callback`, with each float64 passed as a pair of 32-bit words along a new last axis.

    A callback may run in a thread in which 64-bit types are off, and JAX would round the numbers there.
    """
    are_doubles = [argument.dtype == np.float64 for argument in arguments]

    def from_words(given: Array, is_double: bool) -> np.ndarray:
        array = np.asarray(given)
        return np.ascontiguousarray(array).view(np.float64)[..., 0] if is_double else array

    def to_words(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array[..., None]).view(np.uint32) if array.dtype == np.float64 else array

    def on_host(*given: Array) -> PyTree:
        return jax.tree.map(to_words, function(*map(from_words, given, are_doubles)))

    def type_in_words(own: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*own.shape, 2), np.uint32) if own.dtype == np.float64 else own

    passed = [lax.bitcast_convert_type(each, np.uint32) if each.dtype == np.float64 else each for each in arguments]
    returned = jax.pure_callback(on_host, jax.tree.map(type_in_words, result_types), *passed, vmap_method=vmap_method)
    return jax.tree.map(lambda words, own: lax.bitcast_convert_type(words, own.dtype), returned, result_types)
