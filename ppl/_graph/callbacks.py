"""Call NumPy code from a compiled program, and report what such a call raises."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from ppl._utils.errors import SamplingError

_FRAMES = re.compile(r'.*Traceback \(most recent call last\):\n(  File ".*\n)*')


@contextmanager
def running_model() -> Iterator[None]:
    """Pass on all that an error within a compiled program says, without the list of JAX's frames before it."""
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


def call_numpy(function: Callable[..., Any], results: Any, *arguments: Array, vmap_method: str) -> Any:
    """`jax.pure_callback`, with doubles passed as their bits: its thread may be one in which JAX would round them."""

    def is_double(value: Any) -> bool:
        return value.dtype == np.float64

    def on_host(*given: Any) -> Any:
        arrays = (np.asarray(each) for each in given)
        pairs = zip(arrays, doubles, strict=True)
        found = function(*(np.ascontiguousarray(a).view(np.float64)[..., 0] if flag else a for a, flag in pairs))
        return jax.tree.map(lambda a: np.ascontiguousarray(a[..., None]).view(np.uint32) if is_double(a) else a, found)

    def as_bits(kind: Any) -> Any:
        return jax.ShapeDtypeStruct((*kind.shape, 2), np.uint32) if is_double(kind) else kind

    doubles = list(map(is_double, arguments))
    passed = (lax.bitcast_convert_type(each, np.uint32) if is_double(each) else each for each in arguments)
    found = jax.pure_callback(on_host, jax.tree.map(as_bits, results), *passed, vmap_method=vmap_method)
    return jax.tree.map(lambda a, kind: lax.bitcast_convert_type(a, kind.dtype), found, results)
