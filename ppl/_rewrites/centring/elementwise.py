"""Partial centring of a location-scale prior, each element by itself.

z = loc + scale × ε is the parameter, ε is its `noise`, and the sampler moves in w, which the code calls `u`. A
*pseudo-observation* is a normal stand-in for the likelihood of each element, which warm-up fits. w is ε standardised by
its mean and variance given the pseudo-observations. `partial.py` has the formulas.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from ppl._graph.epochs import library_code
from ppl._rewrites.centring.partial import (
    Draw,
    Mapped,
    PartialCentring,
    PseudoObservation,
    is_beyond_rounding,
    regressed,
)
from ppl._rewrites.interfaces import MappedSite, Parameters, RunState
from ppl._utils.arrays import PyTree, Tensor
from ppl.distributions import Distribution
from ppl.distributions._base import Scaled


class Elementwise(PartialCentring):
    """The partial centring of z = loc + scale × ε, whose elements are independent."""

    prior_type: ClassVar[type] = Scaled
    fits_coupling = True  # whether to fit how much of a change in loc the likelihood sees, or take it to see all

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        return self.transformed(*with_least_scale(prior._standardised(), u.dtype), u, state)

    def from_sampler(self, prior: Any, u: Array, parameters: Parameters) -> Mapped:
        scale = jnp.broadcast_to(prior.scale, u.shape)  # once, so that its gradient takes one sum
        shift, factor = PseudoObservation.of(parameters).standardising(prior.loc, scale if parameters else prior.scale)
        noise = jnp.asarray(shift + factor * u)
        return Mapped(prior.loc + scale * noise, noise, jnp.log(factor), jnp.log(prior.scale))

    def to_sampler(self, prior: Any, z: Array, parameters: Parameters) -> Array:
        return jnp.asarray(self.from_noise(prior, (z - prior.loc) / prior.scale, parameters))

    def from_noise(self, prior: Any, noise: Tensor, parameters: Parameters) -> Tensor:
        """The sampler's coordinates at ε, on the host or traced."""
        shift, factor = PseudoObservation.of(parameters).standardising(prior.loc, prior.scale)
        return (noise - shift) / factor

    def refit(
        self, centring: Mapping[str, Parameters], gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> Parameters:
        old = centring[self.name]
        new, _ = self.fitted(old, gradients[self.name], draws[self.name])
        return old | new._asdict()

    def fitted(self, old: Parameters, gradient: np.ndarray, draws: Draw) -> tuple[PseudoObservation, Tensor]:
        """A new pseudo-observation, and the log density's gradient in ε.

        `gradient` is that in w under the `old` parameters. Draws at which the likelihood's share of it is only rounding
        are left out of the fit.
        """
        scale = draws.prior.scale
        _, factor = PseudoObservation.of(old).standardising(draws.prior.loc, scale)
        by_noise = gradient / factor
        likelihood = by_noise - draws.score
        is_used = is_beyond_rounding(likelihood, draws)
        return regressed(draws, likelihood / scale, scale, is_used, self.fits_coupling), by_noise

    def move(self, centring: Mapping[str, Parameters], draws: Mapping[str, PyTree]) -> np.ndarray | None:
        """The w of the same draws under a new centring, or None if the site is not tuned."""
        if not self.is_tuned:
            return None
        return np.asarray(self.from_noise(draws[self.name].prior, draws[self.name].noise, centring[self.name]))


def with_least_scale(prior: Any, dtype: DTypeLike) -> tuple[Scaled, Array]:
    """The prior with a floor on its scale, and whether the prior was valid.

    A scale may underflow to 0, as a Gaussian process's spectral density does, and w is still defined there, so 0 counts
    as valid. The floor is the smallest normal float to the power 0.4, so that its square does not underflow.
    """
    with library_code():
        is_valid = prior.noise._is_valid() & jnp.all((prior.scale >= 0) & (prior.scale < jnp.inf))
        return prior._replace(scale=jnp.maximum(prior.scale, jnp.finfo(dtype).tiny ** 0.4)), is_valid
