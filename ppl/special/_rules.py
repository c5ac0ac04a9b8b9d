"""Give an elementwise function explicit partial derivatives, which then serve every AD mode."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ppl._utils.arrays import Numbers, Numeric

Function = Callable[..., Array]

MANY = 1024  # numbers in an array that is worth storing. A judgement: for fewer, the extra kernel costs too much


def floats(*values: Numbers) -> list[Array]:
    """The values as arrays of one float type. Integers are cast first, so no arithmetic can overflow."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *(array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)))
    return [array.astype(dtype) for array in arrays]


def with_partials(*partials: Callable[..., Numeric] | None, is_long: bool = False) -> Callable[[Function], Function]:
    """A decorator that gives a function these partial derivatives, casts its arguments to floats, and compiles it.

    There is one partial for each argument, and each takes all the arguments. None passes no gradient to its argument.
    Only the partials that are needed get computed. Where the value is infinite they count as zero, so that an
    impossible term which a mixture or a mask then drops leaves no NaN behind.

    `is_long` marks a function of many steps. A large array of its values is then stored. Otherwise XLA would compute
    the values again in every gradient, only to test whether they are infinite.
    """

    def decorate(function: Function) -> Function:
        differentiable = jax.custom_jvp(function)
        jitted = jax.jit(differentiable, inline=True)  # so that it is traced once for each shape

        def rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            value = jitted(*primals)
            if is_long and value.size > MANY:
                value = jax.lax.optimization_barrier(value)
            terms = [
                jnp.where(jnp.isinf(value), 0, partial(*primals)) * tangent
                for partial, tangent in zip(partials, tangents, strict=True)
                if partial is not None and not isinstance(tangent, SymbolicZero)
            ]
            return value, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(value)

        differentiable.defjvp(rule, symbolic_zeros=True)

        @functools.wraps(function)
        def call(*arguments: Numbers, **keywords: Numbers) -> Array:
            arrays = floats(*arguments, *keywords.values())
            by_name = dict(zip(keywords, arrays[len(arguments) :], strict=True))
            return jitted(*arrays[: len(arguments)], **by_name)

        return call

    return decorate


def polynomial(x: Array, coefficients: Sequence[Array | float]) -> Array:
    """c₀ + c₁x + c₂x² + …, by Estrin's scheme, whose steps need not wait for each other as Horner's do.

    There must be at least two coefficients.
    """
    pairs = [low + high * x for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    unpaired = coefficients[2 * len(pairs) :]
    return pairs[0] if len(coefficients) == 2 else polynomial(x * x, [*pairs, *unpaired])
