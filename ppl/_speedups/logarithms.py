"""Logarithms in plain arithmetic, which vectorises. On a CPU, XLA takes each float64 `log` by a call of its own."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.graph import Equation, Graph

_ROOT_OF_HALF = np.float64(0.5**0.5).view(np.int64)
_MANTISSA_BITS = 52
_SERIES = 2 / np.arange(21.0, 0, -2)  # of log((1 + s) / (1 − s)) / s, in s²


def log(x: Array) -> Array:
    return _log(x, x - 1)


def log1p(x: Array) -> Array:
    return _log(1 + x, x)


def _log(x: Array, less_one: Array) -> Array:
    """x = m 2ᵉ with m within √2 of 1, and log m is a short series in (m − 1) / (m + 1).

    Near 1, the digits of x − 1 that x itself has lost are taken from `less_one`.
    """
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - _ROOT_OF_HALF) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), np.float64)
    ratio = jnp.where(exponent == 0, less_one, mantissa - 1) / (mantissa + 1)
    series = _SERIES[0]
    for coefficient in _SERIES[1:]:
        series = series * (ratio * ratio) + coefficient
    found = exponent.astype(np.int32) * np.log(2) + ratio * series
    return jnp.where(x > 0, jnp.where(x < np.inf, found, x), jnp.where(x == 0, -np.inf, np.nan))


def with_quick_logs(graph: Graph) -> Callable[..., Any]:
    def apply(equation: Equation, *operands: Array) -> Any:
        quick = {"log": log, "log1p": log1p}.get(equation.name)
        kind = graph.types[equation.outputs[0]]
        return quick(*operands) if quick and kind.dtype == np.float64 and kind.size > 1 else equation.bind(*operands)

    return lambda *arguments: graph.run(apply, arguments)
