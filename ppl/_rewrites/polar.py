"""Polar coordinates for an angle, for the methods that approximate a posterior by a normal.

A sampler holds an angle as a point in the plane, whose density is a ring. No normal fits a ring, but one can fit the
same density in terms of the angle and the log of the radius.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._rewrites.interfaces import MappedSite, Reparameterisation, RunState
from ppl.distributions import Distribution, Normal
from ppl.distributions._tails import log_mass

_EDGE = 0.7  # the sd of the window's edges, in radians, which leaves under 1e-5 of the mass to the next turn


class Polar(Reparameterisation):
    """The turn t from a centre, along the whole line, and the log of the radius.

    The density is periodic in t, so it is multiplied by a window: the chance that a normal about t lies within ±π.
    Those chances add up to 1 over the values of t that mean one angle, so the angle's distribution is exact.
    """

    def __init__(self, name: str, centre: np.ndarray) -> None:
        super().__init__(name, (*centre.shape, 2))
        self._centre = centre

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        turn, log_radius = jnp.unstack(u, axis=-1)
        angle = self._centre + turn
        point = jnp.exp(log_radius)[..., None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], -1)
        blurred = Normal(turn, _EDGE)
        log_window = log_mass(*(blurred._log_cdf_sf(jnp.full_like(turn, end)) for end in (-math.pi, math.pi)))
        log_jacobian = 2 * log_radius  # dx dy = r² dt d(log r)
        return MappedSite(point, log_jacobian + log_window)

    def inverse(self, prior: Distribution, unconstrained: Array, state: RunState) -> Array:
        x, y = jnp.unstack(unconstrained, axis=-1)
        turn = (jnp.arctan2(y, x) - self._centre + math.pi) % (2 * math.pi) - math.pi
        return jnp.stack([turn, jnp.log(jnp.hypot(x, y))], -1)
