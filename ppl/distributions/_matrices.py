"""Distributions of correlation and covariance matrices.

A `Value` that was made from unconstrained coordinates holds more than its matrix `x`. Its `log_x` is the log diagonal
of the Cholesky factor, and for a covariance matrix its `source` is that factor. For other values both are None.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl._utils.errors import whole_number
from ppl.distributions import _generators as generators
from ppl.distributions._family import POSITIVE, Family
from ppl.distributions._linear import solve_lower
from ppl.distributions._multivariate import COVARIANCE
from ppl.distributions._supports import Mask, Value
from ppl.distributions._vector_supports import correlation, correlation_factor, covariance, diagonal
from ppl.special import log_beta
from ppl.special._elementary import LOG_2PI
from ppl.special._saddle import gamma_density


class LKJCholesky(Family):
    """The Cholesky factor of an `LKJ(dim, eta)` matrix. The density is over its entries below the diagonal.

    Args:
        dim, eta: as for `LKJ`.

    Example:
        >>> print(round(float(dist.LKJCholesky(2, 1).logpdf(np.eye(2))), 3))
        -0.693
    """

    support = correlation_factor

    def __init__(self, dim: int, eta: Numbers) -> None:
        self.event_shape = (whole_number(f"{type(self).__name__}: dim", dim, 2),) * 2
        self.eta = self._bind("eta", eta, POSITIVE)

    def _concentration(self, column: np.ndarray) -> Array:
        """The partial correlations in a column are 2 Beta(c, c) − 1 with this c (Lewandowski et al. 2009)."""
        return self.eta[..., None] + (self.event_shape[0] - 2 - column) / 2

    def _matrix_logpdf(self, log_diagonal: Array) -> Array:
        """The LKJ log density of a correlation matrix, from the log diagonal of its Cholesky factor."""
        columns = np.arange(self.event_shape[0] - 1)
        constant = jnp.sum((columns[::-1] + 1) * log_beta(self._concentration(columns), 0.5), -1)
        return 2 * (self.eta - 1) * log_diagonal.sum(-1) - constant

    def _logpdf(self, value: Value) -> Array:
        log_diagonal = jnp.log(diagonal(value.x)) if value.log_x is None else value.log_x
        log_jacobian = log_diagonal @ np.arange(self.event_shape[0])[::-1]  # from the factor to its matrix
        return self._matrix_logpdf(log_diagonal) + log_jacobian

    def _draw(self, key: Array, batch: Shape) -> Array:
        columns = np.tril_indices(self.event_shape[0], -1)[1]
        concentration = self._concentration(columns)
        # A partial correlation is 2 Beta − 1, which is the tanh of half the logit of that beta draw.
        logits = generators.beta_logit(key, concentration, concentration, (*batch, len(columns)))
        value, _ = self.support.constrain(logits / 2)
        return value.x

    def _second_moments(self) -> Array:
        """The mean square of each entry of the factor.

        The squares in a row are Dirichlet, with a concentration of ½ for each entry before the diagonal.
        """
        size = self.event_shape[0]
        total = self.eta[..., None, None] + (size - 1) / 2
        return (np.tri(size, k=-1) / 2 + np.eye(size) * (total - np.arange(size) / 2)) / total

    def _mean(self) -> Numeric:
        size = self.event_shape[0]
        # The first diagonal entry is 1, and the square of each later one is Beta(a, b). Off the diagonal the mean is 0.
        b = np.arange(1, size) / 2
        a = self.eta[..., None] + (size - 1) / 2 - b
        later = jnp.exp(log_beta(a + 0.5, b) - log_beta(a, b))
        means = jnp.concatenate([jnp.ones_like(later[..., :1]), later], -1)
        return means[..., None] * np.eye(size)

    def _variance(self) -> Numeric:
        return self._second_moments() - self._mean() ** 2


class LKJ(LKJCholesky):
    """A `dim` × `dim` correlation matrix with density ∝ det(x)^(eta − 1).

    Args:
        dim: at least 2.
        eta: 1 is uniform over the matrices; more favours the identity.

    Example:
        >>> print(round(float(dist.LKJ(2, 1).logpdf(np.eye(2))), 3))
        -0.693
    """

    support = correlation

    def _logpdf(self, value: Value) -> Array:
        if value.log_x is not None:
            return self._matrix_logpdf(value.log_x)
        return self._matrix_logpdf(jnp.log(diagonal(jnp.linalg.cholesky(value.x))))

    def _mean(self) -> Numeric:
        return np.eye(self.event_shape[0])

    def _variance(self) -> Numeric:
        return (1 - self._mean()) / (2 * self.eta[..., None, None] + self.event_shape[0] - 1)


class Wishart(Family):
    """The sum of `df` outer products of `MultivariateNormal(0, cov=scale)` vectors, for real df > dim − 1.

    Args:
        df: the degrees of freedom.
        scale: a covariance matrix.

    Example:
        >>> print(dist.Wishart(3, np.eye(2)).logpdf(np.eye(2)).round(3))
        -3.531
    """

    support = covariance

    def __init__(self, df: Numbers, scale: Numbers) -> None:
        self.df = self._bind("df", df, POSITIVE)
        self.scale = self._bind("scale", scale, COVARIANCE)
        self.event_shape = self.scale.shape[-2:]
        self._require(self.df > self.event_shape[0] - 1, f"df must be above {self.event_shape[0] - 1}")

    def _is_valid(self) -> Mask:
        factored = (diagonal(jnp.linalg.cholesky(self.scale)) > 0).all(-1)
        return super()._is_valid() & factored & (self.df > self.event_shape[0] - 1)

    @property
    def _shapes(self) -> Array:
        """The concentrations of the gamma variables on the diagonal of Bartlett's decomposition."""
        return (self.df[..., None] - np.arange(self.event_shape[0])) / 2

    def _logpdf(self, value: Value) -> Array:
        # Bartlett's decomposition: let A = root⁻¹ factor, for the Cholesky factors of `scale` and of x. Then each
        # A²ᵢᵢ / 2 has a gamma distribution, and the entries below the diagonal are standard normal.
        size = self.event_shape[0]
        root = jnp.linalg.cholesky(self.scale)
        factor = jnp.linalg.cholesky(value.x) if value.source is None else jnp.asarray(value.source)
        log_root = jnp.log(diagonal(root))
        log_a = (jnp.log(diagonal(factor)) if value.log_x is None else value.log_x) - log_root
        a = solve_lower(root if root.ndim == 2 else root[..., None, :, :], factor.mT).mT
        on_diagonal = gamma_density(self._shapes, diagonal(a) ** 2 / 2, 2 * log_a - math.log(2)) - math.log(2)
        below = -0.5 * jnp.sum(jnp.tril(a, -1) ** 2, (-2, -1)) - size * (size - 1) / 4 * LOG_2PI
        log_jacobian = np.arange(size)[::-1] * log_a + (size + 1) * log_root  # from A to the matrix
        return below + jnp.sum(on_diagonal - log_jacobian, -1)

    def _draw(self, key: Array, batch: Shape) -> Array:
        gamma_key, normal_key = random.split(key)
        size = self.event_shape[0]
        on_diagonal = jnp.sqrt(2 * generators.gamma(gamma_key, self._shapes, (*batch, size)))
        a = jnp.tril(random.normal(normal_key, batch + self.event_shape), -1) + np.eye(size) * on_diagonal[..., None]
        factor = jnp.linalg.cholesky(self.scale) @ a
        return factor @ factor.mT

    def _mean(self) -> Numeric:
        return self.df[..., None, None] * self.scale

    def _variance(self) -> Numeric:
        spread = diagonal(self.scale)
        return self.df[..., None, None] * (self.scale**2 + spread[..., None] * spread[..., None, :])
