"""Distributions of vectors."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.nn import softmax
from jax.scipy.special import gammaln

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl._utils.errors import ModelError, whole_number
from ppl.distributions._base import Scaled, ScaledVectors
from ppl.distributions._family import POSITIVE, REAL, Domain, Family, log_of
from ppl.distributions._linear import cholesky, solve_by_lapack, solve_lower, times_vector
from ppl.distributions._real import Normal, student_logpdf, student_variance
from ppl.distributions._supports import Value
from ppl.distributions._vector_supports import (
    diagonal,
    is_cholesky_factor,
    is_positive_definite,
    is_symmetric,
    real_vector,
    simplex,
    zero_sum,
)
from ppl.special import log_beta
from ppl.special._elementary import LOG_2PI
from ppl.special._saddle import dirichlet_density

# A traced matrix that is not positive definite shows itself when it is factored.
COVARIANCE = Domain("symmetric and positive definite", is_positive_definite, 2, is_symmetric)
FACTOR = Domain("lower triangular with a positive diagonal", is_cholesky_factor, 2)
CONCENTRATIONS = POSITIVE.vector()


class _Present(NamedTuple):
    """The entries of x − loc that are present. The others are independent standard normals that stand at 0."""

    factor: Array  # of their matrix
    whitened: Array
    size: Array
    is_valid: Array

    @property
    def distance(self) -> Array:
        return jnp.sum(self.whitened**2, -1)

    def solved(self, whitened: Array) -> Array:
        return solve_lower(self.factor.mT[..., ::-1, ::-1], whitened[..., ::-1])[..., ::-1]


class _Elliptical(Family):
    """`loc + L z` for a spherical z, where L Lᵀ is the covariance or scale matrix."""

    support = real_vector

    def _bind_shape(self, loc: Any, **matrices: Any) -> None:
        self._given = self._one_of(**matrices)
        matrix = self._bind(self._given, matrices[self._given], FACTOR if self._given == "chol" else COVARIANCE)
        setattr(self, self._given, matrix)
        self.event_shape = matrix.shape[-1:]
        batch = self.batch_shape
        self.batch_shape = (*batch, 1)  # a scalar `loc` is allowed, so bind it element by element
        self.loc = self._bind("loc", loc, REAL)
        if self.batch_shape[-1] not in (1, matrix.shape[-1]):
            raise ModelError(
                f"{type(self).__name__}: loc has shape {self.loc.shape} but {self._given} has {matrix.shape}; "
                "their last axes must agree"
            )
        self.batch_shape = self.batch_shape[:-1]

    @property
    def _factor(self) -> Array:
        """L, or for a precision matrix L⁻¹. Either is lower triangular."""
        matrix = getattr(self, self._given)
        if self._given == "precision":
            return jnp.linalg.cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1].mT
        return jnp.linalg.cholesky(matrix) if self._given == "cov" else jnp.asarray(matrix)

    @property
    def _chol(self) -> Array:
        return jnp.tril(jnp.linalg.inv(self._factor)) if self._given == "precision" else self._factor

    def _is_valid(self) -> Any:
        return super()._is_valid() & (diagonal(self._factor) > 0).all(-1)

    def _whitened(self, x: Array) -> tuple[Array, Array]:
        """The squared length of L⁻¹(x − loc), and log det L."""
        factor = self._factor
        log_det = jnp.log(diagonal(factor)).sum(-1)
        if self._given == "precision":
            return jnp.sum(times_vector(factor, x - self.loc) ** 2, -1), -log_det
        return jnp.sum(solve_by_lapack(factor, x - self.loc) ** 2, -1), log_det

    def _radial(self, distance: Array, count: Any) -> Array:
        """The log density of so many entries of z, at this squared length."""
        raise NotImplementedError

    def _stretch(self, key: Array, batch: Shape, distance: Any = 0, count: Any = 0) -> Any:
        """What a normal draw is multiplied by, given so many entries at this squared length."""
        return 1.0

    def _entry_logpdf(self, z: Array, distance: Array, count: Array) -> tuple[Array, Any]:
        """The log density of a standardised entry given the others, and the factor in its scale."""
        raise NotImplementedError

    def _logpdf(self, value: Value) -> Array:
        distance, log_det = self._whitened(value.x)
        return self._radial(distance, self.event_shape[0]) - log_det

    def _normal_draw(self, key: Array, batch: Shape) -> Array:
        return times_vector(self._chol, random.normal(key, batch + self.event_shape))

    @property
    def _matrix(self) -> Array:
        return jnp.asarray(vars(self)["cov"]) if self._given == "cov" else self._chol @ self._chol.mT

    def _present(self, x: Array, missing_mask: Any) -> _Present:
        matrix, size, which = self._matrix, self.event_shape[0], None
        patterns = missing_mask
        if isinstance(missing_mask, np.ndarray) and matrix.ndim == 2:  # then each pattern of gaps is factored once
            patterns, which = np.unique(missing_mask.reshape(-1, size), axis=0, return_inverse=True)
        factor = cholesky(jnp.where(patterns[..., None] | patterns[..., None, :], np.eye(size), matrix))
        if which is not None:
            factor = factor[0] if len(patterns) == 1 else factor[which.reshape(missing_mask.shape[:-1])]
        is_valid = Family._is_valid(self) & (diagonal(factor) > 0).all(-1)
        return _Present(
            factor, solve_lower(factor, jnp.where(missing_mask, 0, x - self.loc)), (~missing_mask).sum(-1), is_valid
        )

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Accept any pattern of missing entries."""

    def _logpdf_present(self, x: Array, missing_mask: Any) -> Array:
        present = self._present(x, missing_mask)
        terms = self._radial(present.distance, jnp.maximum(present.size, 1)) - jnp.log(diagonal(present.factor)).sum(-1)
        return jnp.where(present.is_valid, jnp.where(present.size > 0, terms, 0), -jnp.inf)

    def _draw_missing(self, key: Array, x: Array, missing_mask: Any) -> Array:
        # A draw of the whole vector, less its own regression on the present entries, has the conditional spread.
        (normal_key, stretch_key), present = random.split(key), self._present(x, missing_mask)
        batch = np.broadcast_shapes(x.shape[:-1], self.batch_shape)
        noise = self._stretch(stretch_key, batch, present.distance, present.size) * self._normal_draw(normal_key, batch)
        excess = present.whitened - solve_lower(present.factor, jnp.where(missing_mask, 0, noise))
        return jnp.where(missing_mask, self.loc + noise + times_vector(self._matrix, present.solved(excess)), x)

    def _logpdf_by_entry(self, x: Array, missing_mask: Any) -> Array:
        present = self._present(x, missing_mask)
        root = jnp.sqrt(jnp.sum(jnp.linalg.inv(present.factor) ** 2, -2))  # of the diagonal of the precision
        z = present.solved(present.whitened) / root
        terms, stretch = self._entry_logpdf(z, present.distance[..., None] - z**2, present.size[..., None] - 1)
        return jnp.where(present.is_valid[..., None], terms + jnp.log(root / stretch), -jnp.inf)


class MultivariateNormal(_Elliptical):
    """The normal distribution of a vector, given its covariance, that matrix's Cholesky factor, or its inverse.

    Args:
        loc: the mean, a vector or one number.
        cov, chol, precision: exactly one of these matrices.

    Example:
        >>> print(dist.MultivariateNormal(0, cov=[[2, 1], [1, 2]]).logpdf([1, 0]).round(3))
        -2.721
    """

    def __init__(
        self, loc: Numbers, *, cov: Numbers | None = None, chol: Numbers | None = None, precision: Numbers | None = None
    ) -> None:
        self._bind_shape(loc, cov=cov, chol=chol, precision=precision)

    def _radial(self, distance: Array, count: Any) -> Array:
        return -0.5 * (distance + count * LOG_2PI)

    def _entry_logpdf(self, z: Array, distance: Array, count: Array) -> tuple[Array, Any]:
        return self._radial(z**2, 1), 1.0

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.loc + self._normal_draw(key, batch)

    def _standardised(self) -> ScaledVectors:
        return ScaledVectors(self.loc, self._chol, Normal(0, 1))

    def _mean(self) -> Numeric:
        return self.loc

    def _variance(self) -> Numeric:
        return jnp.sum(self._chol**2, -1)


class MultivariateStudentT(_Elliptical):
    """Student's t distribution of a vector. `cov` is its scale matrix: the covariance is cov × df / (df − 2).

    Args:
        df: the degrees of freedom, positive.
        loc: the centre, a vector or one number.
        cov, chol: the scale matrix, or its Cholesky factor.

    Example:
        >>> print(dist.MultivariateStudentT(4, 0, cov=np.eye(2)).logpdf([1, 0]).round(3))
        -2.507
    """

    def __init__(self, df: Numbers, loc: Numbers, *, cov: Numbers | None = None, chol: Numbers | None = None) -> None:
        self.df = self._bind("df", df, POSITIVE)
        self._bind_shape(loc, cov=cov, chol=chol)

    def _radial(self, distance: Array, count: Any) -> Array:
        half = count / 2
        constant = gammaln(half) - log_beta(self.df / 2, half) - half * jnp.log(self.df * math.pi)
        return constant - (self.df / 2 + half) * jnp.log1p(distance / self.df)

    def _stretch(self, key: Array, batch: Shape, distance: Any = 0, count: Any = 0) -> Any:
        return jnp.sqrt((self.df + distance) / 2 / random.gamma(key, (self.df + count) / 2, batch))[..., None]

    def _entry_logpdf(self, z: Array, distance: Array, count: Array) -> tuple[Array, Any]:
        df = self.df[..., None] + count
        stretch = jnp.sqrt((self.df[..., None] + distance) / df)
        return student_logpdf(df, z / stretch), stretch

    def _standardised(self) -> ScaledVectors:
        noise = MultivariateStudentT(self.df, 0, chol=np.eye(self.event_shape[0]))
        return ScaledVectors(self.loc, self._chol, noise)

    def _draw(self, key: Array, batch: Shape) -> Array:
        normal_key, scale_key = random.split(key)
        return self.loc + self._stretch(scale_key, batch) * self._normal_draw(normal_key, batch)

    def _mean(self) -> Numeric:
        return jnp.where(self.df[..., None] > 1, self.loc, jnp.nan)

    def _variance(self) -> Numeric:
        return jnp.sum(self._chol**2, -1) * student_variance(self.df)[..., None]


class Dirichlet(Family):
    """A point of the simplex with density ∝ Π x^(alpha − 1).

    Args:
        alpha: a vector of positive concentrations.

    Example:
        >>> print(dist.Dirichlet([2, 3]).logpdf([0.5, 0.5]).round(3))
        0.405
    """

    support = simplex

    def __init__(self, alpha: Numbers) -> None:
        self.alpha = self._bind("alpha", alpha, CONCENTRATIONS)
        self.event_shape = self.alpha.shape[-1:]

    def _logpdf(self, value: Value) -> Array:
        return dirichlet_density(self.alpha, value.x, log_of(value))

    def _draw(self, key: Array, batch: Shape) -> Array:
        return softmax(random.loggamma(key, self.alpha, batch + self.event_shape))

    def _mean(self) -> Numeric:
        return self.alpha / self.alpha.sum(-1, keepdims=True)

    def _variance(self) -> Numeric:
        return self._mean() * (1 - self._mean()) / (self.alpha.sum(-1, keepdims=True) + 1)


class ZeroSumNormal(Family):
    """`size` draws of `Normal(0, scale)` less their mean. The density is on the plane where they sum to 0.

    Args:
        scale: positive.
        size: the length of the vector.

    Example:
        >>> print(dist.ZeroSumNormal(1, 3).logpdf([1, 0, -1]).round(3))
        -2.838
    """

    support = zero_sum

    def __init__(self, scale: Numbers, size: int) -> None:
        self.scale = self._bind("scale", scale, POSITIVE)
        self.event_shape = (whole_number("ZeroSumNormal: size", size, 1),)

    def _logpdf(self, value: Value) -> Array:
        rank = self.event_shape[0] - 1
        return -0.5 * jnp.sum(value.x**2, -1) / self.scale**2 - rank * (jnp.log(self.scale) + 0.5 * LOG_2PI)

    def _draw(self, key: Array, batch: Shape) -> Array:
        noise = random.normal(key, batch + self.event_shape)
        return self.scale[..., None] * (noise - noise.mean(-1, keepdims=True))

    def _standardised(self) -> Scaled:
        return Scaled(np.zeros(()), self.scale[..., None], Normal(0, 1))

    def _mean(self) -> Numeric:
        return 0.0

    def _variance(self) -> Numeric:
        return self.scale[..., None] ** 2 * (1 - 1 / self.event_shape[0])
