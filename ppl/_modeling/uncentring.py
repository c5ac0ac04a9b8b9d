"""The sampler's coordinates for a parameter whose prior has an unknown scale (after Gorinova, Moore and Hoffman 2020).

For z = m + s ε, suppose that the likelihood of z is that of one normal observation, with gradient
g − λ (s ε + κ m − z̄). κ is 1 if the data sees z itself, and 0 if other parameters can make up for a change of m. Given
m and s, a standard normal ε then has

    variance v = 1 / (1 + λ s²)    and mean s v (g − λ (κ m − z̄)),

and the sampler moves in w, which is ε standardised by those. The degree of centring, 1 − v, thus follows the scale: w
is non-centred in the neck of a funnel, and centred where the data decides z. Any g, λ, κ and z̄ give the same posterior.

- For a random walk z is a step, and the sampler moves in either the w or their running sums, which suit a walk that the
  data pins down.
- For a correlated vector s is a Cholesky factor L, and ε has the precision I + Lᵀ diag(λ) L.
- For an autoregression, each innovation is standardised given the past and all the later observations, which a backward
  information filter sums up.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._arrays import PyTree, Tensor, namespace
from ppl.distributions._base import Standardised
from ppl.distributions._family import log_density_at
from ppl.distributions._multivariate import solve_lower
from ppl.distributions._series import lagged, steps_of
from ppl.distributions._supports import Value
from ppl.distributions._vector_supports import diagonal

_UNROLLED = 12  # many matrices up to this size are factored quicker a column at a time than by LAPACK


class Weights(NamedTuple):
    """The tuning of one site. The defaults make it non-centred."""

    precision: PyTree = 0.0  # λ
    slope: PyTree = 0.0  # g
    anchor: PyTree = 0.0  # z̄
    unit: PyTree = 1.0  # of w
    sums: PyTree = False
    coupling: PyTree = 1.0  # κ
    degree: PyTree = 0.0  # 1 − v at the typical scale, for the record
    nested: PyTree = 1.0  # 0 if m and z leave out the effects that the site is nested in, as in format 1

    def standardising(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The shift and the factor in ε = shift + factor × w."""
        variance = 1 / (1 + self.precision * scale * scale)
        shift = scale * variance * (self.slope - self.precision * (self.coupling * loc - self.anchor))
        return shift, namespace(variance).sqrt(variance) / self.unit


NON_CENTRED = Weights()


class Standardisation(NamedTuple):
    """What a draw is, whatever the weights."""

    noise: PyTree  # ε
    score: PyTree  # the gradient of its own log density
    prior: Standardised  # without its `noise`
    z: PyTree


class Uncentred(NamedTuple):
    coordinates: Array  # the site's own unconstrained coordinates
    log_density: Array  # of the sampler's coordinates, summed
    log_jacobian: Array  # of the map between the two, in terms
    standardised: Standardisation


def from_sampler(prior: Standardised, u: Array, weights: Weights) -> Uncentred:
    def log_density(noise: Array) -> Array:
        return log_density_at(prior.noise, Value(noise))[1]

    # ε comes straight from w: by way of z it would be lost to rounding deep in a funnel.
    if prior.is_matrix:
        noise, log_factor = u, jnp.zeros(())
        if weights is not NON_CENTRED:
            root, shift = _correlated(prior, weights)
            noise, log_factor = _solve(root, shift + u), -jnp.log(diagonal(root))
        z, log_scale = prior.loc + _times(prior.scale, noise), jnp.log(diagonal(prior.scale))
    elif prior.coefficients is not None:
        z, noise, log_factor = _autoregress(prior, weights, u)
        log_scale = jnp.log(prior.scale)
    else:
        w = u if prior.start is None else jnp.where(weights.sums, steps_of(u, 0.0), u)
        mean, factor = weights.standardising(prior.loc, prior.scale)
        noise, log_factor, log_scale = jnp.asarray(mean + factor * w), jnp.log(factor), jnp.log(prior.scale)
        z = prior.loc + prior.scale * noise
    log_factor = jnp.broadcast_to(log_factor, u.shape)
    # Each array gets the site's number of axes, so that it still broadcasts once axes of draws are put before them.
    loc, scale = jnp.array(prior.loc, ndmin=u.ndim), jnp.array(prior.scale, ndmin=u.ndim + bool(prior.is_matrix))
    coefficients = None if prior.coefficients is None else jnp.array(prior.coefficients, ndmin=u.ndim)
    stored = Standardised(loc, scale, None, None, None, coefficients)
    return Uncentred(
        coordinates=z if prior.start is None else prior.start + jnp.cumsum(z, -1),
        log_density=log_density(noise) + jnp.sum(log_factor),
        log_jacobian=log_factor + log_scale,
        standardised=Standardisation(noise, jax.grad(log_density)(noise), stored, z),
    )


def noise_of(prior: Standardised, z: Array) -> Array:
    if prior.is_matrix:
        return _solve(prior.scale, z - prior.loc)
    if prior.coefficients is None:
        return (z - prior.loc) / prior.scale
    return (z - jnp.sum(prior.coefficients[..., None] * lagged(z, prior.coefficients.shape[-1]), -2)) / prior.scale


def to_sampler(prior: Standardised, coordinates: Array, weights: Weights) -> Array:
    z = coordinates if prior.start is None else steps_of(coordinates, prior.start)
    noise = noise_of(prior, z)
    if prior.is_matrix:
        if weights is NON_CENTRED:
            return noise
        root, shift = _correlated(prior, weights)
        return _times(root, noise) - shift
    if prior.coefficients is not None:
        variance, shift, gain = _backward_filter(prior, weights, z.shape)
        past = jnp.moveaxis(lagged(z, prior.coefficients.shape[-1]), -1, 0)
        return jnp.moveaxis((jnp.moveaxis(noise, -1, 0) - shift + jnp.sum(gain * past, -1)) / jnp.sqrt(variance), 0, -1)
    mean, factor = weights.standardising(prior.loc, prior.scale)
    w = (noise - mean) / factor
    return w if prior.start is None else jnp.where(weights.sums, jnp.cumsum(w, -1), w)


def _times(matrix: Array, x: Array) -> Array:
    is_shared = matrix.ndim == 2 and x.shape[-1] > _UNROLLED
    return x @ matrix.T if is_shared else jnp.sum(matrix * x[..., None, :], -1)


def _is_unrolled(matrix: Array) -> bool:
    return matrix.shape[-1] <= (_UNROLLED if matrix.ndim > 2 else 3)


def _solve(lower: Array, x: Array) -> Array:
    if not _is_unrolled(lower):
        return solve_lower(lower, x)
    solved = []
    for k in range(x.shape[-1]):
        solved.append(x[..., k] / lower[..., k, k])
        x = x - lower[..., k] * solved[-1][..., None]
    return jnp.stack(solved, -1)


def _cholesky(matrix: Array) -> Array:
    if not _is_unrolled(matrix):
        return lax.linalg.cholesky(matrix, symmetrize_input=True)
    columns = []
    for k in range(matrix.shape[-1]):
        columns.append(matrix[..., k] * lax.rsqrt(matrix[..., k, k, None]))
        matrix = matrix - columns[-1][..., None] * columns[-1][..., None, :]
    return jnp.tril(jnp.stack(columns, -1))


def _correlated(prior: Standardised, weights: Weights) -> tuple[Array, Array]:
    """R and c in ε = R⁻¹ (c + w). R is lower triangular like L, so that with much data z does not move with L."""
    factor, size = prior.scale, prior.scale.shape[-1]
    weighted = weights.precision[..., None] * factor
    product = (
        jnp.sum(factor[..., None] * weighted[..., None, :], -3) if _is_unrolled(weighted) else factor.mT @ weighted
    )
    flipped = _cholesky((jnp.eye(size) + product)[..., ::-1, ::-1])
    towards_data = _times(
        factor.mT, weights.slope - weights.precision * (weights.coupling * prior.loc - weights.anchor)
    )
    return flipped[..., ::-1, ::-1].mT, _solve(flipped, towards_data[..., ::-1])[..., ::-1]


def _backward_filter(prior: Standardised, weights: Weights, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """With time first: the variance of each innovation, and its mean as shift − gain · (the values before it)."""
    order, scale = prior.coefficients.shape[-1], jnp.broadcast_to(prior.scale[..., 0], shape[:-1])
    first = jnp.eye(order)[0]
    companion = first[:, None] * prior.coefficients[..., None, :] + jnp.eye(order, k=-1)

    def step(later: tuple[Array, Array], observed: tuple[Array, Array]) -> tuple[tuple[Array, Array], PyTree]:
        # The later observations say exp(h · s − ½ sᵀ J s) of the state s, which is the last `order` values.
        information = later[0] + observed[0][..., None, None] * first[:, None] * first
        vector = later[1] + observed[1][..., None] * first
        variance = 1 / (1 + scale**2 * information[..., 0, 0])
        own, share = information[..., 0], (scale**2 * variance)[..., None]
        information, remaining = (
            information - (share * own)[..., None] * own[..., None, :],
            vector - share * own * vector[..., :1],
        )
        moved = jnp.sum(companion[..., :, :, None] * information[..., :, None, :], -3)
        earlier = jnp.sum(moved[..., None] * companion[..., None, :, :], -2), _times(companion.mT, remaining)
        gain = (scale * variance)[..., None] * _times(companion.mT, own)
        return earlier, (variance, scale * variance * vector[..., 0], gain)

    parts = weights.precision, weights.slope + weights.precision * weights.anchor
    precision, linear = (jnp.moveaxis(jnp.broadcast_to(part, shape), -1, 0) for part in parts)
    nothing = jnp.zeros((*shape[:-1], order, order)), jnp.zeros((*shape[:-1], order))
    return lax.scan(step, nothing, (precision, linear), reverse=True)[1]


def _autoregress(prior: Standardised, weights: Weights, w: Array) -> tuple[Array, Array, Array]:
    """z, ε and the log of dε/dw."""
    variance, shift, gain = _backward_filter(prior, weights, w.shape)
    free, scale = shift + jnp.sqrt(variance) * jnp.moveaxis(w, -1, 0), prior.scale[..., 0]

    def step(past: Array, now: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        noise = now[0] - jnp.sum(now[1] * past, -1)
        z = jnp.sum(prior.coefficients * past, -1) + scale * noise
        return jnp.concatenate([z[..., None], past[..., :-1]], -1), (z, noise)

    z, noise = lax.scan(step, jnp.zeros_like(gain[0]), (free, gain))[1]
    return jnp.moveaxis(z, 0, -1), jnp.moveaxis(noise, 0, -1), 0.5 * jnp.log(jnp.moveaxis(variance, 0, -1))
