"""Distributions of vectors.

An entry of an outcome is present unless `missing_mask` flags it. A distance is a squared Mahalanobis distance. The
private methods that are overridden here are described in `_base.py` and `_family.py`.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.nn import softmax
from jax.scipy.special import gammaln

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor
from ppl._utils.errors import ModelError, whole_number
from ppl.distributions import _generators as generators
from ppl.distributions._base import Scaled, ScaledVectors
from ppl.distributions._family import POSITIVE, REAL, Family, ParameterRange, log_of
from ppl.distributions._linear import cholesky, distance_and_log_det, solve_by_lapack, solve_lower, times_vector
from ppl.distributions._real import Normal, student_logpdf, student_variance
from ppl.distributions._supports import Mask, Value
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
COVARIANCE = ParameterRange("symmetric and positive definite", is_positive_definite, 2, is_symmetric)
FACTOR = ParameterRange("lower triangular with a positive diagonal", is_cholesky_factor, 2)
CONCENTRATIONS = POSITIVE.vector()


# Up to this size the derivative rule of `distance_and_log_det` saves only a microsecond or two, and a batch would pay
# more calls of LAPACK.
_SMALL = 12


class _Present(NamedTuple):
    """The entries of x − loc that are present, whitened.

    To keep the shapes fixed, each missing entry is 0 and has a row and a column of the identity in the matrix.
    """

    factor: Array  # the Cholesky factor L of that matrix
    whitened: Array  # L⁻¹ (x − loc)
    size: Tensor  # how many entries are present
    is_valid: Mask

    @property
    def distance(self) -> Array:
        return jnp.sum(self.whitened**2, -1)

    def solved(self, whitened: Array) -> Array:
        """L⁻ᵀ times a vector. With both its axes reversed, Lᵀ is lower triangular."""
        return solve_lower(self.factor.mT[..., ::-1, ::-1], whitened[..., ::-1])[..., ::-1]


class _Elliptical(Family):
    """`loc + L z` for a spherical z, where L Lᵀ is the covariance or scale matrix.

    `_given` names the one attribute that holds a matrix: "cov", "chol" or "precision".
    """

    support = real_vector

    def _bind_loc_and_matrix(self, loc: Numbers, **matrices: Numbers | None) -> None:
        """Bind `loc` and whichever of the matrices was given, and set the event shape."""
        options = {name: (value, FACTOR if name == "chol" else COVARIANCE) for name, value in matrices.items()}
        (matrix,) = (each for each in self._bind_one_of(**options) if each is not None)
        (self._given,) = (name for name, value in matrices.items() if value is not None)
        setattr(self, self._given, matrix)
        self.event_shape = matrix.shape[-1:]
        # `loc` may be one number, so it is bound as a batch of numbers. Meanwhile the batch has an axis for the event.
        self.batch_shape = (*self.batch_shape, 1)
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
        if self._given == "precision":  # reversing both axes gives the factor F with precision = Fᵀ F
            return jnp.linalg.cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1].mT
        return jnp.linalg.cholesky(matrix) if self._given == "cov" else jnp.asarray(matrix)

    @property
    def _chol(self) -> Array:
        """L, whichever matrix was given."""
        return jnp.tril(jnp.linalg.inv(self._factor)) if self._given == "precision" else self._factor

    def _is_valid(self) -> Mask:
        return super()._is_valid() & (diagonal(self._factor) > 0).all(-1)

    def _distance_and_log_det(self, x: Array) -> tuple[Array, Array]:
        """The squared length of L⁻¹(x − loc), and log det L."""
        if self._given == "cov" and self.event_shape[0] > _SMALL:
            return distance_and_log_det(self._matrix, x - self.loc)
        factor = self._factor
        log_det = jnp.log(diagonal(factor)).sum(-1)
        if self._given == "precision":
            return jnp.sum(times_vector(factor, x - self.loc) ** 2, -1), -log_det
        return jnp.sum(solve_by_lapack(factor, x - self.loc) ** 2, -1), log_det

    def _radial(self, distance: Array, count: Numeric) -> Array:
        """The joint log density of `count` entries of z, whose squares sum to `distance`."""
        raise NotImplementedError

    def _stretch(self, key: Array, batch: Shape, distance: Numeric = 0, count: Numeric = 0) -> Numeric:
        """The random factor that turns a normal draw into z, given `count` entries whose squares sum to `distance`."""
        return 1.0

    def _entry_logpdf(self, z: Array, distance: Array, count: Tensor) -> tuple[Array, Numeric]:
        """The log density of z / stretch given `count` other entries, and `stretch`, their effect on its scale.

        z is an entry less its conditional mean, over the conditional sd that a normal distribution would give it.
        `distance` is that of the other entries.
        """
        raise NotImplementedError

    def _logpdf(self, value: Value) -> Array:
        distance, log_det = self._distance_and_log_det(value.x)
        return self._radial(distance, self.event_shape[0]) - log_det

    def _normal_draw(self, key: Array, batch: Shape) -> Array:
        return times_vector(self._chol, random.normal(key, batch + self.event_shape))

    @property
    def _matrix(self) -> Array:
        """L Lᵀ, whichever matrix was given."""
        return jnp.asarray(vars(self)["cov"]) if self._given == "cov" else self._chol @ self._chol.mT

    def _present(self, x: Array, missing_mask: Tensor) -> _Present:
        """Factor the matrix of each vector's present entries, and whiten those entries."""
        size = self.event_shape[0]

        def factor_without(gaps: Tensor) -> Array:
            return cholesky(jnp.where(gaps[..., None] | gaps[..., None, :], np.eye(size), self._matrix))

        if isinstance(missing_mask, np.ndarray) and self._matrix.ndim == 2:  # then each pattern is factored once
            patterns, which = np.unique(missing_mask.reshape(-1, size), axis=0, return_inverse=True)
            factors = factor_without(patterns)
            factor = factors[0] if len(patterns) == 1 else factors[which.reshape(missing_mask.shape[:-1])]
        else:
            factor = factor_without(missing_mask)
        whitened = solve_lower(factor, jnp.where(missing_mask, 0, x - self.loc))
        is_valid = (diagonal(factor) > 0).all(-1) & Family._is_valid(self)
        return _Present(factor, whitened, (~missing_mask).sum(-1), is_valid)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Accept any pattern of missing entries."""

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        present = self._present(x, missing_mask)
        log_det = jnp.log(diagonal(present.factor)).sum(-1)
        terms = self._radial(present.distance, jnp.maximum(present.size, 1)) - log_det
        return jnp.where(present.is_valid, jnp.where(present.size > 0, terms, 0), -jnp.inf)

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        # A draw of the whole vector, less its own regression on the present entries, has the conditional spread.
        normal_key, stretch_key = random.split(key)
        present = self._present(x, missing_mask)
        batch = np.broadcast_shapes(x.shape[:-1], self.batch_shape)
        stretch = self._stretch(stretch_key, batch, present.distance, present.size)
        noise = self._normal_draw(normal_key, batch) * stretch
        excess = present.whitened - solve_lower(present.factor, jnp.where(missing_mask, 0, noise))
        return jnp.where(missing_mask, self.loc + noise + times_vector(self._matrix, present.solved(excess)), x)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        """The log density of each entry that is present, given the others that are."""
        present = self._present(x, missing_mask)
        root_precision = jnp.sqrt(jnp.sum(jnp.linalg.inv(present.factor) ** 2, -2))  # of each entry, given the others
        z = present.solved(present.whitened) / root_precision
        distance_of_others = present.distance[..., None] - z**2
        terms, stretch = self._entry_logpdf(z, distance_of_others, present.size[..., None] - 1)
        return jnp.where(jnp.expand_dims(present.is_valid, -1), terms + jnp.log(root_precision / stretch), -jnp.inf)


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
        self._bind_loc_and_matrix(loc, cov=cov, chol=chol, precision=precision)

    def _radial(self, distance: Array, count: Numeric) -> Array:
        return -0.5 * (distance + count * LOG_2PI)

    def _entry_logpdf(self, z: Array, distance: Array, count: Tensor) -> tuple[Array, Numeric]:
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
        self._bind_loc_and_matrix(loc, cov=cov, chol=chol)

    def _radial(self, distance: Array, count: Numeric) -> Array:
        half = count / 2
        constant = gammaln(half) - log_beta(self.df / 2, half) - half * jnp.log(self.df * math.pi)
        return constant - (self.df / 2 + half) * jnp.log1p(distance / self.df)

    def _stretch(self, key: Array, batch: Shape, distance: Numeric = 0, count: Numeric = 0) -> Numeric:
        return jnp.sqrt((self.df + distance) / 2 / generators.gamma(key, (self.df + count) / 2, batch))[..., None]

    def _entry_logpdf(self, z: Array, distance: Array, count: Tensor) -> tuple[Array, Numeric]:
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
        return softmax(generators.log_gamma(key, self.alpha, batch + self.event_shape))

    def _mean(self) -> Numeric:
        return self.alpha / self.alpha.sum(-1, keepdims=True)

    def _variance(self) -> Numeric:
        mean = self._mean()
        total = self.alpha.sum(-1, keepdims=True)
        return mean * (1 - mean) / (total + 1)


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
