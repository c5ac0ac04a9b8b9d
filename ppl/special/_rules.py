"""Give an elementwise function explicit partial derivatives, which then serve every AD mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

Function = Callable[..., Array]


def floats(*values: Any) -> list[Array]:
    """The values as arrays of one float type. Integers are cast first, so no arithmetic can overflow."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *(a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)))
    return [array.astype(dtype) for array in arrays]


def with_partials(*partials: Callable[..., Any] | None) -> Callable[[Function], Function]:
    """Differentiate by these functions of the same arguments, one for each; None passes no gradient.

    Only the partials that are needed get computed. Where the value is infinite they count as zero, so
    an impossible term that a mixture or a mask then drops leaves no NaN behind.
    """

    def decorate(function: Function) -> Function:
        differentiable = jax.custom_jvp(function)
        once = jax.jit(differentiable, inline=True)  # so that it is traced once for each shape

        def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            value = once(*primals)
            terms = [
                jnp.where(jnp.isinf(value), 0, partial(*primals)) * tangent
                for partial, tangent in zip(partials, tangents, strict=True)
                if partial is not None and not isinstance(tangent, SymbolicZero)
            ]
            return value, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(value)

        differentiable.defjvp(rule, symbolic_zeros=True)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Array:
            cast = floats(*args, *kwargs.values())
            return once(*cast[: len(args)], **dict(zip(kwargs, cast[len(args) :], strict=True)))

        return call

    return decorate


def polynomial(x: Array, coefficients: list[float]) -> Array:
    """c₀ + c₁x + c₂x² + …, unrolled so that XLA fuses it."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
