"""Linear algebra with any leading axes. Small matrices are unrolled, which XLA fuses with what is around them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import namespace
from ppl.distributions._vector_supports import diagonal, is_symmetric

_UNROLLED = 12  # many matrices up to this size are factored quicker a column at a time than by LAPACK


def times_vector(matrix: Array, x: Array) -> Array:
    is_shared = matrix.ndim == 2 and x.shape[-1] > _UNROLLED
    return x @ matrix.T if is_shared else jnp.sum(matrix * x[..., None, :], -1)


def is_unrolled(matrix: Array) -> bool:
    return matrix.shape[-1] <= (_UNROLLED if matrix.ndim > 2 else 3)


def solve_lower(lower: Array, x: Array) -> Array:
    """L⁻¹ x for vectors on the last axis."""
    if not is_unrolled(lower):
        return solve_by_lapack(lower, x)
    solved = []
    for k in range(x.shape[-1]):
        solved.append(x[..., k] / lower[..., k, k])
        x = x - lower[..., k] * solved[-1][..., None]
    return jnp.stack(solved, -1)


def solve_by_lapack(lower: Array, x: Array) -> Array:
    """A single L is not copied for each vector."""
    if lower.ndim == 2:
        rows = x.reshape(-1, x.shape[-1])
        return lax.linalg.triangular_solve(lower, rows, lower=True, transpose_a=True).reshape(x.shape)
    return jnp.vectorize(solve_by_lapack, signature="(n,n),(n)->(n)")(lower, x)


def cholesky(matrix: Array) -> Array:
    if not is_unrolled(matrix):
        return lax.linalg.cholesky(matrix, symmetrize_input=True)
    columns = []
    for k in range(matrix.shape[-1]):
        columns.append(matrix[..., k] * lax.rsqrt(matrix[..., k, k, None]))
        matrix = matrix - columns[-1][..., None] * columns[-1][..., None, :]
    return jnp.tril(jnp.stack(columns, -1))


def _as_correlation(matrix: Any) -> tuple[Any, Any]:
    xp = namespace(matrix)
    scale = xp.sqrt(xp.where(diagonal(matrix) > 0, diagonal(matrix), 1))
    return matrix / (scale[..., None] * scale[..., None, :]), scale


def is_semidefinite(matrix: Any) -> Any:
    has_variances = ((diagonal(matrix) >= 0) & (diagonal(matrix) < np.inf)).all(-1)
    if matrix.shape[-1] == 1:
        return has_variances
    if namespace(matrix) is np:
        correlation = np.nan_to_num(_as_correlation(matrix)[0], nan=9, posinf=9, neginf=9)
        return has_variances & is_symmetric(correlation) & (np.linalg.eigvalsh(correlation).min(-1) > -1e-6)
    correlation = _as_correlation(lax.stop_gradient(matrix))[0] + 1e-6 * np.eye(matrix.shape[-1])
    return has_variances & is_symmetric(correlation) & (diagonal(cholesky(correlation)) > 0).all(-1)


def semidefinite_root(matrix: Array) -> Array:
    """Some R with R Rᵀ equal to the matrix, which may be singular."""
    correlation, scale = _as_correlation(jnp.asarray(matrix))
    values, vectors = jnp.linalg.eigh(correlation)
    is_rounding = values < 10 * matrix.shape[-1] * jnp.finfo(values.dtype).eps
    return scale[..., None] * vectors * jnp.sqrt(jnp.where(is_rounding, 0, values))[..., None, :]
