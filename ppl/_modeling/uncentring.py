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
- For a batch that is added to an intercept, the likelihood sees only z − p · z, where p holds the shares of the
  precisions λ in their sum with the intercept's own. So ε has the precision I + S (diag(λ) − λ pᵀ) S, with S = diag(s).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._arrays import PyTree, Tensor, namespace
from ppl.distributions._base import Standardised
from ppl.distributions._family import log_density_at
from ppl.distributions._linear import cholesky, is_unrolled, solve_lower, times_vector
from ppl.distributions._series import innovations, lagged, steps_of
from ppl.distributions._supports import Value
from ppl.distributions._vector_supports import diagonal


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
    share: PyTree = 0.0  # p

    def standardising(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The shift and the factor in ε = shift + factor × w."""
        variance = 1 / (1 + self.precision * scale * scale)
        shift = scale * variance * (self.slope - self.precision * (self.coupling * loc - self.anchor))
        return shift, namespace(variance).sqrt(variance) / self.unit


NON_CENTRED = Weights()


class Sweep:
    """ε = √v R (R b + w), where R = I + c a aᵀ and R² = I + a aᵀ / ρ. Arrays may start with axes of draws."""

    def __init__(self, weights: Weights, loc: Tensor, scale: Tensor) -> None:
        precision, share, self._unit = weights.precision, weights.share, weights.unit
        variance = 1 / (1 + precision * scale * scale)
        xp = namespace(variance)
        self._root, whole, unseen = xp.sqrt(variance), share.sum(), _dot(share, variance)
        self._rho = xp.maximum(1 - whole, 0) + unseen  # 1 − a · a, without its cancellation
        self._c = 1 / (xp.sqrt(self._rho) + self._rho)
        self._determinant = 1 + self._c * (whole - unseen)
        contrasts = loc * (1 - whole) if xp.shape(loc)[-1:] < share.shape else loc - _dot(share, loc)
        self._a = scale * self._root * xp.sqrt(precision * share)
        self._b = scale * self._root * (weights.slope - precision * (contrasts - weights.anchor))

    def _shrunk(self, x: Tensor) -> Tensor:
        return x - self._c / self._determinant * _dot(self._a, x) * self._a

    def noise(self, w: Tensor) -> Tensor:
        w = w / self._unit
        return self._root * (self._b + w + self._a * _dot(self._a, self._b * (1 / self._rho) + self._c * w))

    def coordinate(self, noise: Tensor) -> Tensor:
        return self._unit * self._shrunk(noise / self._root - self._b - self._a * _dot(self._a, self._b) / self._rho)

    def gradient_in_noise(self, gradient: Tensor) -> Tensor:
        return self._shrunk(self._unit * gradient) / self._root

    def log_factors(self) -> Array:
        """Terms that sum to the log determinant of dε/dw."""
        return jnp.log(self._root / self._unit) + jnp.log(self._determinant) / len(self._root)


def _dot(a: PyTree, b: PyTree) -> Tensor:
    return (a * b).sum(-1, keepdims=True)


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


def from_sampler(prior: Standardised, u: Array, weights: Weights, is_swept: bool = False) -> Uncentred:
    def log_density(noise: Array) -> Array:
        return log_density_at(prior.noise, Value(noise))[1]

    # ε comes straight from w: by way of z it would be lost to rounding deep in a funnel.
    if prior.is_matrix:
        noise, log_factor = u, jnp.zeros(())
        if weights is not NON_CENTRED:
            root, shift = _correlated(prior, weights)
            noise, log_factor = solve_lower(root, shift + u), -jnp.log(diagonal(root))
        z, log_scale = prior.loc + times_vector(prior.scale, noise), jnp.log(diagonal(prior.scale))
    elif prior.coefficients is not None:
        z, noise, log_factor = _autoregress(prior, weights, u)
        log_scale = jnp.log(prior.scale)
    else:
        each = jnp.broadcast_to(prior.scale, u.shape)  # once, so that its slope takes one sum and not one for each use
        if is_swept:
            sweep = Sweep(weights, prior.loc, each)
            noise, log_factor = jnp.asarray(sweep.noise(u)), sweep.log_factors()
        else:
            w = u if prior.start is None else jnp.where(weights.sums, steps_of(u, 0.0), u)
            mean, factor = weights.standardising(prior.loc, prior.scale if weights is NON_CENTRED else each)
            noise, log_factor = jnp.asarray(mean + factor * w), jnp.log(factor)
        z, log_scale = prior.loc + each * noise, jnp.log(prior.scale)
    log_factor = jnp.broadcast_to(log_factor, u.shape)
    # Each array gets the site's number of axes, so that it still broadcasts once axes of draws are put before them.
    loc, scale = jnp.array(prior.loc, ndmin=u.ndim), jnp.array(prior.scale, ndmin=u.ndim + bool(prior.is_matrix))
    coefficients = None if prior.coefficients is None else jnp.array(prior.coefficients, ndmin=u.ndim + 1)
    stored = Standardised(loc, scale, None, None, None, coefficients)
    return Uncentred(
        coordinates=z if prior.start is None else prior.start + jnp.cumsum(z, -1),
        log_density=log_density(noise) + jnp.sum(log_factor),
        log_jacobian=log_factor + log_scale,
        standardised=Standardisation(noise, jax.grad(log_density)(noise), stored, z),
    )


def noise_of(prior: Standardised, z: Array) -> Array:
    if prior.is_matrix:
        return solve_lower(prior.scale, z - prior.loc)
    if prior.coefficients is None:
        return (z - prior.loc) / prior.scale
    return innovations(z - prior.loc, prior.coefficients) / prior.scale


def to_sampler(prior: Standardised, coordinates: Array, weights: Weights, is_swept: bool = False) -> Array:
    z = coordinates if prior.start is None else steps_of(coordinates, prior.start)
    noise = noise_of(prior, z)
    if is_swept:
        return jnp.asarray(Sweep(weights, prior.loc, prior.scale).coordinate(noise))
    if prior.is_matrix:
        if weights is NON_CENTRED:
            return noise
        root, shift = _correlated(prior, weights)
        return times_vector(root, noise) - shift
    if prior.coefficients is not None:
        variance, shift, gain = _backward_filter(prior, weights, z.shape)
        past = jnp.moveaxis(lagged(z - prior.loc, prior.coefficients.shape[-1]), -1, 0)
        return jnp.moveaxis((jnp.moveaxis(noise, -1, 0) - shift + jnp.sum(gain * past, -1)) / jnp.sqrt(variance), 0, -1)
    mean, factor = weights.standardising(prior.loc, prior.scale)
    w = (noise - mean) / factor
    return w if prior.start is None else jnp.where(weights.sums, jnp.cumsum(w, -1), w)


def _correlated(prior: Standardised, weights: Weights) -> tuple[Array, Array]:
    """R and c in ε = R⁻¹ (c + w). R is lower triangular like L, so that with much data z does not move with L."""
    factor, size = prior.scale, prior.scale.shape[-1]
    weighted = weights.precision[..., None] * factor
    product = jnp.sum(factor[..., None] * weighted[..., None, :], -3) if is_unrolled(weighted) else factor.mT @ weighted
    flipped = cholesky((jnp.eye(size) + product)[..., ::-1, ::-1])
    towards_data = times_vector(
        factor.mT, weights.slope - weights.precision * (weights.coupling * prior.loc - weights.anchor)
    )
    return flipped[..., ::-1, ::-1].mT, solve_lower(flipped, towards_data[..., ::-1])[..., ::-1]


def _by_time(prior: Standardised, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The scales and the coefficients of an autoregression, with time first."""
    coefficients = jnp.broadcast_to(prior.coefficients, (*shape, prior.coefficients.shape[-1]))
    return jnp.moveaxis(jnp.broadcast_to(prior.scale, shape), -1, 0), jnp.moveaxis(coefficients, -2, 0)


def _backward_filter(prior: Standardised, weights: Weights, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """With time first: the variance of each innovation, and its mean as shift − gain · (the deviations before it)."""
    order = prior.coefficients.shape[-1]
    first = jnp.eye(order)[0]

    def step(later: tuple[Array, Array], observed: tuple[Array, ...]) -> tuple[tuple[Array, Array], PyTree]:
        scale, companion = observed[2], first[:, None] * observed[3][..., None, :] + jnp.eye(order, k=-1)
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
        earlier = jnp.sum(moved[..., None] * companion[..., None, :, :], -2), times_vector(companion.mT, remaining)
        gain = (scale * variance)[..., None] * times_vector(companion.mT, own)
        return earlier, (variance, scale * variance * vector[..., 0], gain)

    parts = weights.precision, weights.slope + weights.precision * (weights.anchor - weights.coupling * prior.loc)
    precision, linear = (jnp.moveaxis(jnp.broadcast_to(part, shape), -1, 0) for part in parts)
    nothing = jnp.zeros((*shape[:-1], order, order)), jnp.zeros((*shape[:-1], order))
    return lax.scan(step, nothing, (precision, linear, *_by_time(prior, shape)), reverse=True)[1]


def _autoregress(prior: Standardised, weights: Weights, w: Array) -> tuple[Array, Array, Array]:
    """z, ε and the log of dε/dw."""
    variance, shift, gain = _backward_filter(prior, weights, w.shape)
    free = shift + jnp.sqrt(variance) * jnp.moveaxis(w, -1, 0)

    def step(past: Array, now: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        free, gain, scale, coefficients = now
        noise = free - jnp.sum(gain * past, -1)
        z = jnp.sum(coefficients * past, -1) + scale * noise
        return jnp.concatenate([z[..., None], past[..., :-1]], -1), (z, noise)

    z, noise = lax.scan(step, jnp.zeros_like(gain[0]), (free, gain, *_by_time(prior, w.shape)))[1]
    return prior.loc + jnp.moveaxis(z, 0, -1), jnp.moveaxis(noise, 0, -1), 0.5 * jnp.log(jnp.moveaxis(variance, 0, -1))
