"""Linear algebra with any leading axes.

Small matrices are unrolled: a Python loop takes them a column at a time, in steps that XLA fuses with their neighbours.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ppl._utils.arrays import Tensor, namespace
from ppl.distributions._vector_supports import diagonal, is_symmetric

_UNROLLED = 12  # many matrices up to this size are factored quicker a column at a time than by LAPACK
_ROUNDING = 1e-6  # the error in an eigenvalue of a correlation matrix that was float32, or typed to seven digits


def times_vector(matrix: Array, x: Array) -> Array:
    """The product of each matrix and each vector on the last axis of x."""
    is_one_large_matrix = matrix.ndim == 2 and x.shape[-1] > _UNROLLED
    return x @ matrix.T if is_one_large_matrix else jnp.sum(matrix * x[..., None, :], -1)


def is_unrolled(matrix: Array) -> bool:
    """Whether to unroll. A lone matrix costs only one call of LAPACK, so it is unrolled only up to 3 × 3."""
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


def solve_by_lapack(lower: Array, x: Array, transposed: bool = False) -> Array:
    """L⁻¹ x, or L⁻ᵀ x, for vectors on the last axis. A single L is not copied for each vector."""
    if lower.ndim == 2:
        rows = x.reshape(-1, x.shape[-1])
        return lax.linalg.triangular_solve(lower, rows, lower=True, transpose_a=not transposed).reshape(x.shape)
    return jnp.vectorize(partial(solve_by_lapack, transposed=transposed), signature="(n,n),(n)->(n)")(lower, x)


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of each matrix. It holds NaN if the matrix is not positive definite."""
    if not is_unrolled(matrix):
        return lax.linalg.cholesky(matrix, symmetrize_input=True)
    columns = []
    for k in range(matrix.shape[-1]):
        columns.append(matrix[..., k] * lax.rsqrt(matrix[..., k, k, None]))
        matrix = matrix - columns[-1][..., None] * columns[-1][..., None, :]
    return jnp.tril(jnp.stack(columns, -1))


@jax.custom_jvp
def distance_and_log_det(covariance: Array, residual: Array) -> tuple[Array, Array]:
    """rᵀ K⁻¹ r and ½ log det K. Their slopes in K are −ααᵀ and ½ K⁻¹, where α = K⁻¹ r.

    That is quicker than differentiating through the Cholesky factor (Rasmussen and Williams 2006, equation 5.9).
    """
    factor = jnp.linalg.cholesky(covariance)
    return jnp.sum(solve_by_lapack(factor, residual) ** 2, -1), jnp.log(diagonal(factor)).sum(-1)


@partial(distance_and_log_det.defjvp, symbolic_zeros=True)
def _distance_rule(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    covariance, residual = primals
    covariance_tangent, residual_tangent = tangents
    distance, log_det = distance_and_log_det(covariance, residual)
    factor = jnp.linalg.cholesky(covariance)  # XLA shares it with the value's
    alpha = solve_by_lapack(factor, solve_by_lapack(factor, residual), transposed=True)
    distance_tangent = jnp.zeros_like(distance)
    log_det_tangent = jnp.zeros_like(log_det)
    if not isinstance(residual_tangent, SymbolicZero):
        distance_tangent += 2 * jnp.sum(alpha * residual_tangent, -1)
    if not isinstance(covariance_tangent, SymbolicZero):
        inverse_factor = _inverse_of_lower(factor)
        distance_tangent -= jnp.sum(alpha * times_vector(covariance_tangent, alpha), -1)
        log_det_tangent += jnp.sum(inverse_factor.mT @ inverse_factor * covariance_tangent, (-2, -1)) / 2
    return (distance, log_det), (distance_tangent, log_det_tangent)


def _inverse_of_lower(lower: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _as_correlation(matrix: Tensor) -> tuple[Array, Array]:
    """The matrix scaled to a unit diagonal where that is positive, and the scales."""
    xp = namespace(matrix)
    scale = xp.sqrt(xp.where(diagonal(matrix) > 0, diagonal(matrix), 1))
    return matrix / (scale[..., None] * scale[..., None, :]), scale


def is_semidefinite(matrix: Tensor) -> Tensor:
    """For each matrix, whether it is finite, symmetric and positive semidefinite, up to rounding."""
    has_variances = ((diagonal(matrix) >= 0) & (diagonal(matrix) < np.inf)).all(-1)
    if matrix.shape[-1] == 1:
        return has_variances
    if namespace(matrix) is np:
        # LAPACK would raise at NaN or infinity. They become 9, an impossible correlation, so that the matrix fails.
        known = np.nan_to_num(_as_correlation(matrix)[0], nan=9, posinf=9, neginf=9)
        return has_variances & is_symmetric(known) & (np.linalg.eigvalsh(known).min(-1) > -_ROUNDING)
    # Under JAX, a semidefinite matrix is one that has a Cholesky factor once its diagonal is lifted a little.
    lifted = _as_correlation(lax.stop_gradient(matrix))[0] + _ROUNDING * np.eye(matrix.shape[-1])
    return has_variances & is_symmetric(lifted) & (diagonal(cholesky(lifted)) > 0).all(-1)


def semidefinite_root(matrix: Array) -> Array:
    """Some R with R Rᵀ equal to the matrix, which may be singular."""
    correlation, scale = _as_correlation(jnp.asarray(matrix))
    values, vectors = jnp.linalg.eigh(correlation)
    # An eigenvalue's error is about the size of the matrix times epsilon, and this allows ten times that.
    is_rounding = values < 10 * matrix.shape[-1] * jnp.finfo(values.dtype).eps
    return scale[..., None] * vectors * jnp.sqrt(jnp.where(is_rounding, 0, values))[..., None, :]
