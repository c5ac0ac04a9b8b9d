"""Partial centring of a correlated vector z = loc + L ε, where L is a Cholesky factor and ε is the `noise`.

A *pseudo-observation* is a normal stand-in, of precision λ, for the likelihood of each element (see `partial.py`).
Given those, ε has the precision I + Lᵀ diag(λ) L. The sampler moves in w, called `u` in the code, which is ε
standardised by that precision and by its mean. With no tuned `parameters`, w is ε.
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._rewrites.centring.partial import Mapped, PseudoObservation
from ppl._rewrites.centring.vector import VectorCentring
from ppl._rewrites.interfaces import Parameters
from ppl.distributions._base import ScaledVectors
from ppl.distributions._linear import cholesky, is_unrolled, solve_lower, times_vector
from ppl.distributions._vector_supports import diagonal


class Correlated(VectorCentring):
    prior_type = ScaledVectors
    event_ndims: ClassVar[dict[str, int]] = {"scale": 1}

    def from_sampler(self, prior: ScaledVectors, u: Array, parameters: Parameters) -> Mapped:
        noise = u
        log_factor = jnp.zeros(())
        if parameters:
            root, shift = _standardising(prior, PseudoObservation.of(parameters))
            noise = solve_lower(root, shift + u)
            log_factor = -jnp.log(diagonal(root))
        z = prior.loc + times_vector(prior.scale, noise)
        return Mapped(z, noise, log_factor, jnp.log(diagonal(prior.scale)))

    def to_sampler(self, prior: ScaledVectors, z: Array, parameters: Parameters) -> Array:
        noise = self.noise_of(prior, z)
        if not parameters:
            return noise
        root, shift = _standardising(prior, PseudoObservation.of(parameters))
        return times_vector(root, noise) - shift

    def noise_of(self, prior: ScaledVectors, z: Array) -> Array:
        return solve_lower(prior.scale, z - prior.loc)

    def marginal_scale(self, prior: ScaledVectors) -> np.ndarray:
        return np.linalg.norm(prior.scale, axis=-1)


def _standardising(prior: ScaledVectors, observation: PseudoObservation) -> tuple[Array, Array]:
    """R and c in ε = R⁻¹ (c + w), where RᵀR is the precision of ε.

    R is made lower triangular like L. With much data L R⁻¹ is then nearly constant, so z does not move when L does.
    """
    factor = prior.scale
    weighted = jnp.asarray(observation.precision)[..., None] * factor
    product = jnp.sum(factor[..., None] * weighted[..., None, :], -3) if is_unrolled(weighted) else factor.mT @ weighted
    precision = jnp.eye(factor.shape[-1]) + product
    flipped = cholesky(precision[..., ::-1, ::-1])  # with the elements reversed, so that the precision is RᵀR
    towards_data = times_vector(factor.mT, jnp.asarray(observation.pull(prior.loc)))
    return flipped[..., ::-1, ::-1].mT, solve_lower(flipped, towards_data[..., ::-1])[..., ::-1]
