"""NumPy code with a hand-written gradient, as a function that JAX can trace and differentiate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.callbacks import call_numpy
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError


def external(value_and_grad: Callable[[np.ndarray], tuple[Numbers, Numbers]]) -> Callable[[Numbers], Array]:
    """Make `x -> (value, gradient)`, written in NumPy for one array, into the scalar function `x -> value`.

    It is called from the chains' threads, so it must be pure, and it must not use JAX, which can deadlock.

    Args:
        value_and_grad: the NumPy function.

    Returns:
        A function that JAX can trace, and differentiate once in either mode.

    Example:
        >>> print(jax.grad(ppl.ad.external(lambda x: (np.sum(x**2), 2 * x)))(np.ones(2)))
        [2. 2.]
    """
    name = getattr(value_and_grad, "__name__", "the function")

    def on_host(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = value_and_grad(x.copy())  # JAX's array is read-only
        value, gradient = (np.asarray(result, x.dtype) for result in results)
        if value.shape or gradient.shape != x.shape:
            raise ModelError(
                f"external: {name} must return one number and a gradient of shape {x.shape}, "
                f"but returned shapes {value.shape} and {gradient.shape}"
            )
        return value, gradient

    def call(x: Array) -> tuple[Array, Array]:
        shapes = jax.ShapeDtypeStruct((), x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
        return call_numpy(on_host, shapes, x, vmap_method="sequential")

    @jax.custom_jvp
    def function(x: Array) -> Array:
        return call(x)[0]

    @function.defjvp
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = call(*primals)
        return value, jnp.sum(gradient * tangents[0])

    return lambda x: function(jnp.asarray(x, dtype=float))
