"""The strategies for computing a gradient. JAX does the differentiating."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._utils.errors import ModelError, whole_number

ScalarFunction = Callable[[Array], Array]
ValueAndGradient = Callable[[Array], tuple[Array, Array]]

_default_chunk_size = 40  # directions; memory grows with them, and most models that need forward mode have fewer


@runtime_checkable
class Backend(Protocol):
    """Anything with this method. It is traced and compiled unless it has an attribute `compiled = False`.

    Example:
        >>> class Plain:
        ...     def value_and_grad(self, f):
        ...         return jax.value_and_grad(f)
        >>> print(ppl.ad.gradient(lambda x: x**2, 3.0, Plain())[1])
        6.0
    """

    def value_and_grad(self, f: ScalarFunction) -> ValueAndGradient:
        """The function `x -> (f(x), gradient)`, for a vector x.

        Args:
            f: from a vector to one number.

        Returns:
            That function.

        Example:
            >>> print(ppl.ad.Reverse().value_and_grad(jnp.sum)(jnp.ones(2))[1])
            [1. 1.]
        """


def is_compiled(backend: Backend) -> bool:
    """Whether the backend's function may be traced, or must run in Python at each call."""
    return getattr(backend, "compiled", True)


def set_chunk_size(n: int) -> None:
    """Set the chunk size of every `Forward` that does not have its own.

    Args:
        n: the directions in one pass; it starts as 40.

    Example:
        >>> ppl.ad.set_chunk_size(40)
    """
    global _default_chunk_size
    _default_chunk_size = whole_number("the chunk size", n, 1)


@dataclass(frozen=True)
class Forward:
    """Forward mode: ⌈dim / chunk⌉ passes in a compiled loop, each along `min(chunk_size, dim)` directions.

    Args:
        chunk_size: the directions in one pass; None follows `set_chunk_size`.

    Example:
        >>> print(ppl.ad.gradient(lambda x: x**2, 3.0, ppl.ad.Forward(8))[1])
        6.0
    """

    chunk_size: int | None = None

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            whole_number("Forward: chunk_size", self.chunk_size, 1)

    def value_and_grad(self, f: ScalarFunction) -> ValueAndGradient:
        @jax.jit
        def evaluate(x: Array) -> tuple[Array, Array]:
            chunk = max(1, min(self.chunk_size or _default_chunk_size, x.size))
            value, slope_along = jax.linearize(f, x)

            def one_pass(start: Array) -> Array:
                """The slopes along the next `chunk` coordinates. Any beyond the last coordinate are 0."""
                directions = jax.nn.one_hot(start + jnp.arange(chunk), x.size, dtype=x.dtype)
                return jax.vmap(slope_along)(directions.reshape(chunk, *x.shape))

            gradients = lax.map(one_pass, jnp.arange(0, x.size, chunk))
            return value, gradients.ravel()[: x.size].reshape(x.shape).astype(x.dtype)

        def explained(x: Array) -> tuple[Array, Array]:
            try:
                return evaluate(x)
            except (TypeError, NotImplementedError) as error:
                if "custom_vjp" not in str(error) and "custom_lin" not in str(error):
                    raise
                raise ModelError(
                    "the model calls a function that has only a reverse-mode rule (jax.custom_vjp, as in ODE "
                    'solvers); use ad="reverse", or the solver\'s forward-mode option'
                ) from error

        return explained


class _LoopError(ModelError):
    """Reverse mode met a loop of unknown length."""


@dataclass(frozen=True)
class Reverse:
    """Reverse mode. With `compiled=False` the tape is recorded at each call, so Python may branch on values.

    Args:
        compiled: False to run the function in Python at each call.

    Example:
        >>> print(ppl.ad.gradient(lambda x: x**2, 3.0, ppl.ad.Reverse())[1])
        6.0
    """

    compiled: bool = True

    def value_and_grad(self, f: ScalarFunction) -> ValueAndGradient:
        evaluate = jax.jit(jax.value_and_grad(f)) if self.compiled else jax.value_and_grad(f)

        def explained(x: Array) -> tuple[Array, Array]:
            try:
                return evaluate(x)
            except ValueError as error:
                if "Reverse-mode differentiation does not work for lax.while_loop" not in str(error):
                    raise
                raise _LoopError(
                    'reverse mode cannot differentiate a lax.while_loop; use ad="forward" or "auto", or lax.scan'
                ) from error

        return explained


@dataclass(frozen=True)
class Auto:
    """Reverse mode, unless the function has a loop that only forward mode can differentiate."""

    def value_and_grad(self, f: ScalarFunction) -> ValueAndGradient:
        chosen = Reverse().value_and_grad(f)

        def evaluate(x: Array) -> tuple[Array, Array]:
            nonlocal chosen
            try:
                return chosen(x)
            except _LoopError:
                chosen = Forward().value_and_grad(f)
                return chosen(x)

        return evaluate


def backend_key(backend: Backend) -> Hashable:
    """A cache key that is equal only for backends that trace the same gradient; None for a user's own backend."""
    is_ours = type(backend) in (Auto, Forward, Reverse)
    return (repr(backend), _default_chunk_size) if is_ours else None
