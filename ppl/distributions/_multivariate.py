"""Distributions of vectors."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.nn import softmax

from ppl._arrays import Numbers, Shape
from ppl._errors import ModelError, whole_number
from ppl.distributions._base import Standardised
from ppl.distributions._family import POSITIVE, REAL, Domain, Family, log_of
from ppl.distributions._real import Normal, student_variance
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


def solve_lower(factor: Array, x: Array) -> Array:
    """L⁻¹ x for vectors on the last axis. A single L is not copied for each of them."""
    if factor.ndim == 2:
        rows = x.reshape(-1, x.shape[-1])
        return lax.linalg.triangular_solve(factor, rows, lower=True, transpose_a=True).reshape(x.shape)
    return jnp.vectorize(solve_lower, signature="(n,n),(n)->(n)")(factor, x)


def times_vector(matrix: Array, x: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrix, x)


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
    def _ties(self) -> tuple[Any, ...]:
        return (getattr(self, self._given),)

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
        return jnp.sum(solve_lower(factor, x - self.loc) ** 2, -1), log_det

    def _normal_draw(self, key: Array, batch: Shape) -> Array:
        return times_vector(self._chol, random.normal(key, batch + self.event_shape))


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

    def _logpdf(self, value: Value) -> Array:
        distance, log_det = self._whitened(value.x)
        return -0.5 * (distance + self.event_shape[0] * LOG_2PI) - log_det

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.loc + self._normal_draw(key, batch)

    def _standardised(self) -> Standardised:
        return Standardised(self.loc, self._chol, Normal(0, 1), is_matrix=True)

    @property
    def mean(self) -> Array:
        return self._filled(self.loc)

    @property
    def variance(self) -> Array:
        return self._filled(jnp.sum(self._chol**2, -1))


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

    def _logpdf(self, value: Value) -> Array:
        distance, log_det = self._whitened(value.x)
        half = self.event_shape[0] / 2
        constant = math.lgamma(half) - log_beta(self.df / 2, half) - half * jnp.log(self.df * math.pi)
        return constant - log_det - (self.df / 2 + half) * jnp.log1p(distance / self.df)

    def _standardised(self) -> Standardised:
        noise = MultivariateStudentT(self.df, 0, chol=np.eye(self.event_shape[0]))
        return Standardised(self.loc, self._chol, noise, is_matrix=True)

    def _draw(self, key: Array, batch: Shape) -> Array:
        normal_key, scale_key = random.split(key)
        stretch = jnp.sqrt(self.df / 2 / random.gamma(scale_key, self.df / 2, batch))
        return self.loc + stretch[..., None] * self._normal_draw(normal_key, batch)

    @property
    def mean(self) -> Array:
        return self._filled(jnp.where(self.df[..., None] > 1, self.loc, jnp.nan))

    @property
    def variance(self) -> Array:
        return self._filled(jnp.sum(self._chol**2, -1) * student_variance(self.df)[..., None])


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

    @property
    def mean(self) -> Array:
        return self._filled(self.alpha / self.alpha.sum(-1, keepdims=True))

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean) / (self.alpha.sum(-1, keepdims=True) + 1)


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
        free = self.event_shape[0] - 1
        return -0.5 * jnp.sum(value.x**2, -1) / self.scale**2 - free * (jnp.log(self.scale) + 0.5 * LOG_2PI)

    def _draw(self, key: Array, batch: Shape) -> Array:
        noise = random.normal(key, batch + self.event_shape)
        return self.scale[..., None] * (noise - noise.mean(-1, keepdims=True))

    def _standardised(self) -> Standardised:
        return Standardised(np.zeros(()), self.scale[..., None], Normal(0, 1))

    @property
    def mean(self) -> Array:
        return self._filled(0.0)

    @property
    def variance(self) -> Array:
        return self._filled(self.scale[..., None] ** 2 * (1 - 1 / self.event_shape[0]))
