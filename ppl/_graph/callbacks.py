"""Call NumPy code from a compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax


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
