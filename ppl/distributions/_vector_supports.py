"""Supports of vectors and matrices, each with its map from unconstrained coordinates.

An event is one vector or matrix. `contains` gives a flag for each event, and `interior` a harmless stand-in for one.
`constrain(u)` gives the `Value` at the coordinates u, and terms that sum to the log determinant of the Jacobian. An
array is known if it does not depend on a model's parameters.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._utils.arrays import Numeric, Shape, Tensor, namespace
from ppl.distributions._supports import Support, Value, equals, real
from ppl.special import logsumexp
from ppl.special._elementary import log_sigmoid


def is_close(x: Tensor, target: Numeric, scale: Numeric = 1) -> Tensor:
    """Whether x equals the target within 1e-6 × scale, the rounding of data once float32 or typed to seven digits.

    If x is not float64, a sum of many such numbers rounds further, so 1e-4 × scale is allowed.
    """
    tolerance = 1e-6 if x.dtype == np.float64 else 1e-4
    gap = x - target
    return namespace(gap).abs(gap) <= tolerance * scale


def pad(x: Array, before: int, after: int) -> Array:
    """Zeros at the ends of the last axis."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


def diagonal(x: Tensor) -> Any:
    """The diagonal of each matrix on the last two axes."""
    return x.diagonal(0, -2, -1)


def is_symmetric(x: Tensor) -> Tensor:
    """One flag for each matrix. Entries (i, j) and (j, i) may differ by rounding, relative to √|xᵢᵢ xⱼⱼ|."""
    spread = abs(diagonal(x)) ** 0.5
    return is_close(x, x.mT, spread[..., None] * spread[..., None, :]).all((-2, -1))


def is_positive_definite(x: Tensor) -> Tensor:
    """One flag for each matrix. A known one also fails if only rounding keeps it from being singular."""
    if namespace(x) is jnp:
        return is_symmetric(x) & (diagonal(jnp.linalg.cholesky(x)) > 0).all(-1)
    return is_symmetric(x) & np.vectorize(_has_sure_factor, signature="(n,n)->()", otypes=[bool])(x)


def _has_sure_factor(matrix: np.ndarray) -> bool:
    """Whether a matrix has a Cholesky factor and, scaled to a unit diagonal, a condition number below 1 / epsilon."""
    from scipy.linalg.lapack import dpocon, dpotrf

    upper, failure = dpotrf(matrix)
    if failure or not np.isfinite(upper).all():
        return False
    scales = np.sqrt(np.diag(matrix))
    norm = np.max(abs(matrix) @ (1 / scales) / scales, initial=0)
    reciprocal_condition, _ = dpocon(upper / scales, norm)
    return bool(reciprocal_condition > np.finfo(float).eps)


def is_cholesky_factor(x: Tensor) -> Tensor:
    return (x == namespace(x).tril(x)).all((-2, -1)) & (diagonal(x) > 0).all(-1)


class Repeated(Support):
    """Events of another support along one more axis. Its bounds must broadcast against the whole value."""

    def __init__(self, base: Support) -> None:
        self.base = base
        self.event_ndim = base.event_ndim + 1
        self.is_discrete = base.is_discrete
        self.has_infinities = base.has_infinities
        self.description = f"a sequence in which each item is {base.description}"

    def contains(self, x: Tensor) -> Tensor:
        return self.base.contains(x).all(-1)

    def interior(self, event_shape: Shape) -> Numeric:
        return self.base.interior(event_shape[1:])

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return self.base.unconstrained_shape(shape)

    def dimension(self, shape: Shape) -> int:
        return self.base.dimension(shape)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        return self.base.constrain(u)

    def unconstrain(self, x: Array) -> Array:
        return self.base.unconstrain(x)


class ZeroSum(Support):
    """Vectors that sum to zero, in an orthonormal basis of that plane (one Householder reflection)."""

    event_ndim = 1
    description = "a vector that sums to 0"

    def contains(self, x: Tensor) -> Tensor:
        return is_close(x.sum(-1), 0, namespace(x).abs(x).sum(-1))

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        size = u.shape[-1] + 1
        total = u.sum(-1, keepdims=True)
        x = jnp.concatenate([u - total / (size + math.sqrt(size)), -total / math.sqrt(size)], axis=-1)
        return Value(x), jnp.zeros(())

    def unconstrain(self, x: Array) -> Array:
        return x[..., :-1] - x[..., -1:] / (1 + math.sqrt(x.shape[-1]))


class Simplex(ZeroSum):
    """The softmax of a zero-sum vector, which treats all the elements alike (isometric log ratios)."""

    description = "a vector of non-negative numbers that sum to 1"

    def contains(self, x: Tensor) -> Tensor:
        return (x >= 0).all(-1) & is_close(x.sum(-1), 1)

    def interior(self, event_shape: Shape) -> Numeric:
        return 1 / event_shape[-1]

    def constrain(self, u: Array) -> tuple[Value, Array]:
        logits = super().constrain(u)[0].x
        log_x = logits - logsumexp(logits, -1)[..., None]
        return Value(jnp.exp(log_x), log_x), log_x.sum(-1) + 0.5 * math.log(log_x.shape[-1])

    def unconstrain(self, x: Array) -> Array:
        log_x = jnp.log(x)
        return super().unconstrain(log_x - log_x.mean(-1, keepdims=True))


class Increasing(Support):
    """Sorted vectors within a scalar support, built from their gaps."""

    event_ndim = 1

    def __init__(self, base: Support) -> None:
        self.base = base
        self.low = base.low
        self.high = base.high
        self.description = f"an increasing vector in which each item is {base.description}"

    def contains(self, x: Tensor) -> Tensor:
        return self.base.contains(x).all(-1) & (x[..., 1:] >= x[..., :-1]).all(-1)

    def interior(self, event_shape: Shape) -> Numeric:
        return self.base.interior(())

    def constrain(self, u: Array) -> tuple[Value, Array]:
        """With no bounds, u is the first value and then the log gaps. With one, u is the log gaps from that bound.

        With two, u is the coordinates of a simplex, whose shares of the width are the gaps.
        """
        if self.high is None and self.low is None:
            x = u[..., :1] + pad(jnp.cumsum(jnp.exp(u[..., 1:]), -1), 1, 0)
            return Value(x), u[..., 1:]
        if self.low is None:
            return Value(self.high - jnp.cumsum(jnp.exp(u), -1)[..., ::-1]), u
        if self.high is None:
            log_gaps = u
            log_jacobian = u.sum(-1)
        else:  # there is one gap more than there are values: the last runs up to `high`
            shares, log_jacobian = simplex.constrain(u)
            log_width = jnp.log(self.high - self.low)
            log_gaps = jnp.asarray(shares.log_x) + log_width
            log_jacobian += u.shape[-1] * (log_width[..., 0] if log_width.ndim else log_width)
        log_above_low = jnp.logaddexp.accumulate(log_gaps[..., : u.shape[-1]], axis=-1)
        log_x = log_above_low if equals(self.low, 0) else None
        log_1mx = None
        if equals(self.high, 1):
            log_1mx = jnp.logaddexp.accumulate(log_gaps[..., :0:-1], axis=-1)[..., ::-1]
        return Value(self.low + jnp.exp(log_above_low), log_x, log_1mx), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        if self.high is None and self.low is None:
            return jnp.concatenate([x[..., :1], jnp.log(jnp.diff(x))], axis=-1)
        gaps = jnp.diff(x, prepend=self.low, append=self.high)
        if self.low is None:
            return jnp.log(gaps[..., ::-1])
        return jnp.log(gaps) if self.high is None else simplex.unconstrain(gaps)


class Partition(Support):
    """Vectors of counts with a given total."""

    event_ndim = 1
    is_discrete = True
    description = "a vector of whole numbers of at least 0 that sum to n"

    def __init__(self, total: Tensor) -> None:
        self.total = total

    def contains(self, x: Tensor) -> Tensor:
        return ((x >= 0) & (x == namespace(x).floor(x))).all(-1) & (x.sum(-1) == self.total)

    def interior(self, event_shape: Shape) -> Numeric:
        return self.total[..., None] * (np.arange(event_shape[-1]) == 0)


def _strictly_lower(u: Array, size: int) -> Array:
    """The matrix that has u below its diagonal, row by row."""
    position = np.zeros((size, size), dtype=int)
    position[np.tril_indices(size, -1)] = np.arange(1, u.shape[-1] + 1)
    return pad(u, 1, 0)[..., position]


def _below_diagonal(x: Array) -> Array:
    """The inverse of `_strictly_lower`."""
    return x[(..., *np.tril_indices(x.shape[-1], -1))]


class _Matrices(Support):
    event_ndim = 2

    def interior(self, event_shape: Shape) -> Numeric:
        return np.eye(event_shape[-1])


class CorrelationFactor(_Matrices):
    """Cholesky factors of correlation matrices, from partial correlations tanh u (Lewandowski et al. 2009)."""

    description = "a lower triangular matrix with a positive diagonal and rows of length 1"

    def contains(self, x: Tensor) -> Tensor:
        return is_cholesky_factor(x) & is_close((x * x).sum(-1), 1).all(-1)

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        size = (1 + math.isqrt(1 + 8 * u.shape[-1])) // 2  # u has size × (size − 1) / 2 entries
        # Each entry takes its share tanh u of the row's remaining length, and leaves sech u of it.
        log_sech = _strictly_lower(math.log(2) + u + log_sigmoid(-2 * u), size)
        log_remaining = pad(jnp.cumsum(log_sech, -1)[..., :-1], 1, 0)
        factor = (_strictly_lower(jnp.tanh(u), size) + np.eye(size)) * jnp.exp(log_remaining)
        return Value(factor, diagonal(log_remaining)), jnp.tril(log_remaining + 2 * log_sech, -1)

    def unconstrain(self, x: Array) -> Array:
        # sinh u is an entry over the length of the rest of its row.
        squares_beyond = jnp.cumsum((x * x)[..., :0:-1], -1)[..., ::-1]
        return jnp.arcsinh(_below_diagonal(x) / jnp.sqrt(_below_diagonal(pad(squares_beyond, 0, 1))))


class CorrelationMatrices(CorrelationFactor):
    """Correlation matrices, by the coordinates of their Cholesky factors."""

    description = "a symmetric, positive definite matrix with ones on its diagonal"

    def contains(self, x: Tensor) -> Tensor:
        return is_positive_definite(x) & is_close(diagonal(x), 1).all(-1)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        factor, log_jacobian = super().constrain(u)
        size = factor.x.shape[-1]
        x = jnp.where(np.eye(size, dtype=bool), 1, factor.x @ factor.x.mT)
        return Value(x, factor.log_x), log_jacobian.sum(-1) + jnp.asarray(factor.log_x) * np.arange(size)[::-1]

    def unconstrain(self, x: Array) -> Array:
        return super().unconstrain(jnp.linalg.cholesky(x))


class CovarianceMatrices(_Matrices):
    """L Lᵀ, from the log diagonal of L and then its lower entries, each in units of its row's diagonal."""

    description = "a symmetric, positive definite matrix"

    def contains(self, x: Tensor) -> Tensor:
        return is_positive_definite(x)

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        size = math.isqrt(2 * u.shape[-1])  # u has size × (size + 1) / 2 entries
        log_diagonal = u[..., :size]
        factor = jnp.exp(log_diagonal)[..., None] * (_strictly_lower(u[..., size:], size) + np.eye(size))
        return Value(factor @ factor.mT, log_diagonal, source=factor), math.log(2) + (size + 1) * log_diagonal

    def unconstrain(self, x: Array) -> Array:
        factor = jnp.linalg.cholesky(x)
        scale = diagonal(factor)
        return jnp.concatenate([jnp.log(scale), _below_diagonal(factor / scale[..., None])], axis=-1)


real_vector = Repeated(real)
zero_sum = ZeroSum()
simplex: Support = Simplex()
ordered: Support = Increasing(real)
correlation_factor = CorrelationFactor()
correlation = CorrelationMatrices()
covariance = CovarianceMatrices()


def entry_support(support: Support) -> Support | None:
    """The scalar support of each entry of an event, or None if a constraint ties the entries, as in a simplex."""
    while type(support) is Repeated:
        support = support.base
    return None if support.event_ndim else support
