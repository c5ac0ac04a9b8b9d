"""Partial centring of a location-scale prior, each element by itself. `partial.py` has the notation."""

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
    fits_coupling = True  # whether κ is fitted, or held at 1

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
        """The new pseudo-observation; and the gradient in ε, which does not depend on a site's own centring."""
        scale = draws.prior.scale
        _, factor = PseudoObservation.of(old).standardising(draws.prior.loc, scale)
        by_noise = gradient / factor
        likelihood = by_noise - draws.score
        is_used = is_beyond_rounding(likelihood, draws)
        return regressed(draws, likelihood / scale, scale, is_used, self.fits_coupling), by_noise

    def move(self, centring: Mapping[str, Parameters], draws: Mapping[str, PyTree]) -> np.ndarray | None:
        if not self.is_tuned:
            return None
        return np.asarray(self.from_noise(draws[self.name].prior, draws[self.name].noise, centring[self.name]))


def with_least_scale(prior: Any, dtype: DTypeLike) -> tuple[Scaled, Array]:
    """The prior with a floor on its scale, and whether it is valid.

    A scale may underflow, as a spectrum's does, and w is still defined. The floor's square does not underflow.
    """
    with library_code():
        is_valid = prior.noise._is_valid() & jnp.all((prior.scale >= 0) & (prior.scale < jnp.inf))
        return prior._replace(scale=jnp.maximum(prior.scale, jnp.finfo(dtype).tiny ** 0.4)), is_valid
