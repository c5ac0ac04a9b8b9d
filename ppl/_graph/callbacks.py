"""Call NumPy code from a compiled program, and report what such a call raises."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import PyTree
from ppl._utils.errors import SamplingError

_FRAMES = re.compile(r'.*Traceback \(most recent call last\):\n(  File ".*\n)*')


@contextmanager
def running_model() -> Iterator[None]:
    """A context that turns an error within a compiled program into a `SamplingError`, without JAX's list of frames."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # after a program's first call, JAX raises the second
        message, is_from_callback = _FRAMES.subn("", str(error).strip(), count=1)
        if is_from_callback:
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
