"""Partial centring of a random walk's steps.

A step is z = loc + scale × ε, where ε is its `noise`. A *pseudo-observation* is a normal stand-in for the likelihood of
each element, which warm-up fits. w is ε standardised by its mean and variance given the pseudo-observations.
`partial.py` has the formulas.

The sampler's coordinates u are either w or its running sums, which suit a walk that the data pins down.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._rewrites.centring.elementwise import Elementwise
from ppl._rewrites.centring.partial import Mapped, moments
from ppl._rewrites.interfaces import MappedSite, Parameters, RunState
from ppl._utils.arrays import PyTree, Tensor, namespace
from ppl.distributions import Distribution
from ppl.distributions._base import ScaledSteps
from ppl.distributions._series import steps_of


class Walk(Elementwise):
    """The partial centring of a walk. The tuned parameter "sums" says whether u holds the running sums of w."""

    prior_type = ScaledSteps

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        walk = prior._standardised()
        assert isinstance(walk, ScaledSteps)
        steps = self.transformed(walk, prior._is_valid(), u, state)
        return steps._replace(unconstrained=walk.start + jnp.cumsum(steps.unconstrained, -1))

    def from_sampler(self, prior: ScaledSteps, u: Array, parameters: Parameters) -> Mapped:
        w = jnp.where(parameters["sums"], steps_of(u, 0.0), u) if parameters else u
        return super().from_sampler(prior, w, parameters)

    def to_sampler(self, prior: ScaledSteps, z: Array, parameters: Parameters) -> Array:
        """The u at which the walk has these values. Here `z` is the walk itself, and not its steps."""
        return super().to_sampler(prior, steps_of(z, prior.start), parameters)

    def from_noise(self, prior: ScaledSteps, noise: Tensor, parameters: Parameters) -> Tensor:
        w = super().from_noise(prior, noise, parameters)
        return namespace(w).where(parameters["sums"], w.cumsum(-1), w) if parameters else w

    def initial(self) -> Parameters:
        return super().initial() | {"sums": np.array(False)} if self.is_tuned else {}

    def trial(self) -> Parameters:
        """Arbitrary parameters at which the compiled model is checked, with the running sums turned on."""
        return super().trial() | {"sums": np.array(True)}

    def refit(
        self, centring: Mapping[str, Parameters], gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> Parameters:
        """New parameters: the steps' pseudo-observation, and whether sums are nearer than w to independent normals."""
        old = centring[self.name]
        gradient = gradients[self.name]
        draw = draws[self.name]
        if old["sums"]:  # a step moves every later sum
            gradient = np.cumsum(gradient[..., ::-1], -1)[..., ::-1]
        new, by_noise = self.fitted(old, gradient, draw)
        # Running sums need all the steps in the same units.
        typical_scale = np.exp(np.log(draw.prior.scale).mean((0, 1)))
        new = new._replace(unit=typical_scale * np.sqrt(1 - new.degree).clip(1e-8))
        w = super().from_noise(draw.prior, draw.noise, new._asdict())
        _, factor = new.standardising(draw.prior.loc, draw.prior.scale)
        by_step = by_noise * factor
        by_sum = -np.diff(by_step, append=0)
        prefers_sums = _misfit(np.cumsum(w, -1), by_sum) < _misfit(w, by_step)
        return new._asdict() | {"sums": np.array(prefers_sums)}


def _misfit(w: Tensor, gradient: Tensor) -> float:
    """How far draws of w are from independent normals, judged by the log density's gradient at them.

    It is 0 for independent normals, and ∞ in place of NaN. Up to a factor, it is the Fisher divergence from the best
    ones.
    """
    w_squares, gradient_squares, cross = moments(w, gradient)
    return np.nan_to_num(np.sum(np.sqrt(w_squares * gradient_squares) + cross), nan=np.inf)
