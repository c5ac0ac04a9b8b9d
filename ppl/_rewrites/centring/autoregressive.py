"""Partial centring of an autoregression.

The series is z, and its innovations are scale × ε, where ε is its `noise`. A *pseudo-observation* is a normal stand-in
for the likelihood of one element, which warm-up fits (see `partial.py`). The sampler moves in u: each ε standardised
given the past and the pseudo-observations from then on, which a backward information filter sums up.
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._rewrites.centring.partial import Mapped, PseudoObservation
from ppl._rewrites.centring.vector import VectorCentring
from ppl._rewrites.interfaces import Parameters
from ppl._utils.arrays import PyTree, Shape
from ppl.distributions._base import ScaledInnovations
from ppl.distributions._linear import times_vector
from ppl.distributions._series import innovations, lagged


class Autoregressive(VectorCentring):
    prior_type = ScaledInnovations
    event_ndims: ClassVar[dict[str, int]] = {"coefficients": 1}

    def from_sampler(self, prior: ScaledInnovations, u: Array, parameters: Parameters) -> Mapped:
        """The series at u, built forwards in time, with its ε and the log Jacobians of both steps."""
        variance, shift, gain = _backward_filter(prior, PseudoObservation.of(parameters), u.shape)
        shocks = shift + jnp.sqrt(variance) * jnp.moveaxis(u, -1, 0)

        def step(past: Array, now: tuple[Array, ...]) -> tuple[Array, PyTree]:
            shock, gain, scale, coefficients = now
            noise = shock - jnp.sum(gain * past, -1)
            z = jnp.sum(coefficients * past, -1) + scale * noise
            return jnp.concatenate([z[..., None], past[..., :-1]], -1), (z, noise)

        by_time: tuple[Array, ...] = shocks, gain, *_by_time(prior, u.shape)
        nothing_before: Array = jnp.zeros_like(gain[0])
        z, noise = lax.scan(step, nothing_before, by_time)[1]
        z, noise, variance = (jnp.moveaxis(each, 0, -1) for each in (z, noise, variance))
        return Mapped(prior.loc + z, noise, 0.5 * jnp.log(variance), jnp.log(prior.scale))

    def to_sampler(self, prior: ScaledInnovations, z: Array, parameters: Parameters) -> Array:
        """The u at which the series is z. The whole past is known here, so only the filter needs a loop."""
        variance, shift, gain = _backward_filter(prior, PseudoObservation.of(parameters), z.shape)
        past = jnp.moveaxis(lagged(z - prior.loc, prior.coefficients.shape[-1]), -1, 0)
        noise = jnp.moveaxis(self.noise_of(prior, z), -1, 0)
        return jnp.moveaxis((noise - shift + jnp.sum(gain * past, -1)) / jnp.sqrt(variance), 0, -1)

    def noise_of(self, prior: ScaledInnovations, z: Array) -> Array:
        return innovations(z - prior.loc, prior.coefficients) / prior.scale

    def marginal_scale(self, prior: ScaledInnovations) -> np.ndarray:
        return np.asarray(prior.scale)


def _by_time(prior: ScaledInnovations, shape: Shape) -> tuple[Array, Array]:
    """The scales and the coefficients of an autoregression, with time first."""
    coefficients = jnp.broadcast_to(prior.coefficients, (*shape, prior.coefficients.shape[-1]))
    return jnp.moveaxis(jnp.broadcast_to(prior.scale, shape), -1, 0), jnp.moveaxis(coefficients, -2, 0)


def _backward_filter(prior: ScaledInnovations, observation: PseudoObservation, shape: Shape) -> tuple[Array, ...]:
    """The variance, shift and gain of each ε given the past and the pseudo-observations, with time first.

    The mean of ε is shift − gain · past, where `past` has the latest deviations of z from loc, the newest first.
    """
    order = prior.coefficients.shape[-1]
    first = jnp.eye(order)[0]

    def step(later: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], PyTree]:
        precision, pull, scale, coefficients = now
        companion = first[:, None] * coefficients[..., None, :] + jnp.eye(order, k=-1)
        # The later observations say exp(h · s − ½ sᵀ J s) of the state s, which is the last `order` values.
        # J is `information` and h is `vector`. This time's own pseudo-observation is added to each.
        information = later[0] + precision[..., None, None] * first[:, None] * first
        vector = later[1] + pull[..., None] * first
        variance = 1 / (1 + scale**2 * information[..., 0, 0])
        # Integrate the newest innovation out, and then take the state one step back by the companion matrix.
        newest = information[..., 0]
        share = (scale**2 * variance)[..., None]
        information = information - (share * newest)[..., None] * newest[..., None, :]
        remaining = vector - share * newest * vector[..., :1]
        moved = jnp.sum(companion[..., :, :, None] * information[..., :, None, :], -3)
        earlier_information = jnp.sum(moved[..., None] * companion[..., None, :, :], -2)  # Cᵀ J C, for the companion C
        earlier = earlier_information, times_vector(companion.mT, remaining)
        gain = (scale * variance)[..., None] * times_vector(companion.mT, newest)
        return earlier, (variance, scale * variance * vector[..., 0], gain)

    parts = observation.precision, observation.pull(prior.loc)
    precision, pull = (jnp.moveaxis(jnp.broadcast_to(part, shape), -1, 0) for part in parts)
    nothing = jnp.zeros((*shape[:-1], order, order)), jnp.zeros((*shape[:-1], order))
    return lax.scan(step, nothing, (precision, pull, *_by_time(prior, shape)), reverse=True)[1]
