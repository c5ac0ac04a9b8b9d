"""Gradients of functions of pytrees, in the tangent space of their arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ppl._graph.cache import staged
from ppl._graph.explaining import explained_errors
from ppl._log_density import LogDensity
from ppl._utils.arrays import broadcasts_to
from ppl._utils.errors import ModelError
from ppl.ad._backends import Backend, is_compiled
from ppl.ad._selection import resolve


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def project(primal: Any, cotangent: Any) -> Any:
    """The cotangent in the primal's own tangent space, leaf by leaf.

    Axes along which the primal was broadcast are summed, the float width is the primal's, a real primal
    keeps the real part, and a bool or integer gets None. Only types and shapes are consulted.

    Args:
        primal: a pytree of arrays.
        cotangent: one of the same structure.

    Returns:
        A pytree like the primal.

    Example:
        >>> print(ppl.ad.project(1.0, np.ones(3)))
        3.0
    """

    def project_leaf(path: Any, leaf: Any, tangent: Any) -> Array | None:
        if not _is_inexact(leaf):
            return None
        shape, dtype = jnp.shape(leaf), jnp.result_type(leaf)
        if tangent is None or getattr(tangent, "dtype", None) == jax.dtypes.float0:
            return jnp.zeros(shape, dtype)
        tangent = jnp.asarray(tangent)
        # Axes of length 1 may come and go, as between a column and a vector.
        if [n for n in tangent.shape if n != 1] != [n for n in shape if n != 1]:
            if not broadcasts_to(shape, tangent.shape):
                raise ModelError(
                    f"project: the primal{jax.tree_util.keystr(path)} has shape {shape}, which does not "
                    f"broadcast to its cotangent's {tangent.shape}"
                )
            padded = (1,) * (tangent.ndim - len(shape)) + shape
            tangent = tangent.sum([axis for axis, size in enumerate(padded) if size == 1])
        elif tangent.ndim == len(shape) and tangent.shape != shape:
            raise ModelError(f"project: the primal has shape {shape}, but its cotangent has {tangent.shape}")
        tangent = tangent if jnp.issubdtype(dtype, jnp.complexfloating) else tangent.real
        return tangent.reshape(shape).astype(dtype)

    try:
        jax.tree.map(lambda *_: None, primal, cotangent)
    except ValueError as error:
        raise ModelError(f"project: the cotangent does not have the structure of the primal: {error}") from error
    return jax.tree.map_with_path(project_leaf, primal, cotangent)


def gradient(f: Callable[[Any], Any], x: Any, backend: Backend | str | None = None) -> tuple[Array, Any]:
    """`(f(x), gradient)` for a `LogDensity` or any scalar function of a pytree; see `project` for its form.

    Args:
        f: the function.
        x: its argument.
        backend: None for the one in force, or a `Backend`, or "auto", "forward" or "reverse".

    Returns:
        The value, and a gradient with the structure of x.

    Example:
        >>> print(ppl.ad.gradient(lambda x: x**2, 3.0)[1])
        6.0
    """
    chosen = resolve(backend)
    if not callable(f):
        raise ModelError(
            f"gradient: f must be a function, not {type(f).__name__}; for a model pass model.log_density()"
        )
    leaves, structure = jax.tree.flatten(f._vector(x) if isinstance(f, LogDensity) else x)

    def rebuild(varied: list[Any], fill: Callable[[Any], Any]) -> Any:
        parts = iter(varied)
        return jax.tree.unflatten(structure, [next(parts) if _is_inexact(leaf) else fill(leaf) for leaf in leaves])

    def evaluate(varied: list[Any]) -> tuple[Array, Any]:
        # A backend sees one real vector. Complex leaves follow JAX's convention, ∂/∂re − i ∂/∂im.
        flat, unravel = ravel_pytree([(v.real, v.imag) if jnp.iscomplexobj(v) else (v,) for v in varied])

        def join(vector: Array, sign: int) -> list[Array]:
            return [p[0] if len(p) == 1 else jax.lax.complex(p[0], sign * p[1]) for p in unravel(vector)]

        def scalar(vector: Array) -> Array:
            # Integer arrays go in as copies, so that f cannot change the caller's.
            value = jnp.asarray(f(rebuild(join(vector, 1), lambda v: v.copy() if isinstance(v, np.ndarray) else v)))
            if value.shape or jnp.iscomplexobj(value):
                raise ModelError(f"gradient: f must return one real number, not {value.dtype} of shape {value.shape}")
            return value if _is_inexact(value) else value.astype(flat.dtype)

        value, flat_slopes = chosen.value_and_grad(scalar)(flat)
        gradients = join(jnp.asarray(flat_slopes, flat.dtype), -1)
        return value, project(rebuild(varied, lambda leaf: leaf), rebuild(gradients, lambda _: None))

    varied = [leaf for leaf in leaves if _is_inexact(leaf)]
    with explained_errors():
        return (staged(evaluate, varied) if is_compiled(chosen) else evaluate)(varied)
