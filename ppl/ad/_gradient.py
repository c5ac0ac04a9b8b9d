"""Gradients of functions of pytrees, in the tangent space of their arguments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ppl._graph.cache import staged
from ppl._graph.explaining import explained_errors
from ppl._log_density import LogDensity
from ppl._utils.arrays import Numeric, PyTree, broadcasts_to, snapshot
from ppl._utils.errors import ModelError
from ppl.ad._backends import Backend, is_compiled
from ppl.ad._selection import resolve


def _is_inexact(leaf: Numeric) -> bool:
    """Whether a leaf is real or complex. Integers and flags have no derivative."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def project(primal: PyTree, cotangent: PyTree) -> PyTree:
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
    try:
        jax.tree.map(lambda *_: None, primal, cotangent)
    except ValueError as error:
        raise ModelError(f"project: the cotangent does not have the structure of the primal: {error}") from error
    return jax.tree.map_with_path(_project_leaf, primal, cotangent)


def _project_leaf(path: jax.tree_util.KeyPath, primal: Numeric, cotangent: Numeric | None) -> Array | None:
    """`project` for one leaf, whose path names it in a refusal."""
    if not _is_inexact(primal):
        return None
    shape = jnp.shape(primal)
    dtype = jnp.result_type(primal)
    if cotangent is None or getattr(cotangent, "dtype", None) == jax.dtypes.float0:  # JAX's two ways to say 0
        return jnp.zeros(shape, dtype)
    tangent = jnp.asarray(cotangent)
    # Axes of length 1 may come and go, as between a column and a vector.
    was_broadcast = [size for size in tangent.shape if size != 1] != [size for size in shape if size != 1]
    if was_broadcast:
        if not broadcasts_to(shape, tangent.shape):
            raise ModelError(
                f"project: the primal{jax.tree_util.keystr(path)} has shape {shape}, which does not "
                f"broadcast to its cotangent's {tangent.shape}"
            )
        padded = (1,) * (tangent.ndim - len(shape)) + shape
        tangent = tangent.sum([axis for axis, size in enumerate(padded) if size == 1])
    elif tangent.ndim == len(shape) and tangent.shape != shape:  # a row is no column
        raise ModelError(f"project: the primal has shape {shape}, but its cotangent has {tangent.shape}")
    if not jnp.iscomplexobj(primal):
        tangent = tangent.real
    return tangent.reshape(shape).astype(dtype)


def gradient(f: Callable[[PyTree], Numeric], x: PyTree, backend: Backend | str | None = None) -> tuple[Array, PyTree]:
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
    inexact = {place: leaf for place, leaf in enumerate(leaves) if _is_inexact(leaf)}

    def evaluate(inexact: dict[int, Array]) -> tuple[Array, PyTree]:
        # A backend sees one real vector, so each leaf is taken as its real part and any imaginary part.
        vector, unravel = ravel_pytree({place: _real_parts(leaf) for place, leaf in inexact.items()})

        def scalar(vector: Array) -> Array:
            # Integer arrays go in as copies, so that f cannot change the caller's.
            parts = unravel(vector)
            given = [_joined(*parts[place]) if place in parts else snapshot(leaf) for place, leaf in enumerate(leaves)]
            value = jnp.asarray(f(jax.tree.unflatten(structure, given)))
            if value.shape or jnp.iscomplexobj(value):
                raise ModelError(f"gradient: f must return one real number, not {value.dtype} of shape {value.shape}")
            return value if _is_inexact(value) else value.astype(vector.dtype if inexact else float)

        value, flat_slopes = chosen.value_and_grad(scalar)(vector)
        parts = unravel(jnp.asarray(flat_slopes, vector.dtype))
        slopes: list[Array | None] = [None] * len(leaves)
        for place, leaf in inexact.items():
            slope = _joined(*parts[place]).conj()  # JAX's convention for a complex leaf is ∂/∂re − i ∂/∂im
            slopes[place] = _project_leaf((), leaf, slope)
        return value, jax.tree.unflatten(structure, slopes)

    with explained_errors():
        run = staged(evaluate, inexact) if is_compiled(chosen) else evaluate
        return run(inexact)


def _real_parts(leaf: Array) -> tuple[Array, ...]:
    return (leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,)


def _joined(real: Array, imaginary: Array | None = None) -> Array:
    """The leaf that `_real_parts` took apart."""
    return real if imaginary is None else jax.lax.complex(real, imaginary)
