"""What the partial centrings of whole vectors share: they are refitted by differentiating their own maps.

z is the parameter, ε is its prior's standardised `noise`, and the sampler moves in w. A *pseudo-observation* is a
normal stand-in for the likelihood of each element, which warm-up fits. w is ε standardised by its mean and variance
given the pseudo-observations. `partial.py` has the formulas.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.graph import trace
from ppl._graph.recent import traced
from ppl._rewrites.centring.partial import Draw, PartialCentring, regressed
from ppl._rewrites.interfaces import Parameters
from ppl._utils.arrays import PyTree, Tensor


class VectorCentring(PartialCentring):
    """A partial centring in which an element of z reads several of ε."""

    def noise_of(self, prior: Any, z: Array) -> Array:
        """ε at z."""
        raise NotImplementedError

    def marginal_scale(self, prior: Any) -> np.ndarray:
        """The scale against which each element's degree of centring is reported."""
        raise NotImplementedError

    def refit(
        self, centring: Mapping[str, Parameters], gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> Parameters:
        """A new pseudo-observation, from a regression of the likelihood's gradient in z on z over warm-up's draws."""
        draw = draws[self.name]
        likelihood = self._for_each_draw(self._likelihood_gradient, centring[self.name], draw, gradients[self.name])
        return regressed(draw, likelihood, self.marginal_scale(draw.prior))._asdict()

    def move(self, centring: Mapping[str, Parameters], draws: Mapping[str, PyTree]) -> np.ndarray | None:
        """The w of the same draws under a new centring, or None if the site is not tuned."""
        return self._for_each_draw(self._coordinates, centring[self.name], draws[self.name]) if self.is_tuned else None

    def _coordinates(self, parameters: Parameters, draw: Draw) -> Tensor:
        return self.to_sampler(draw.prior, draw.z, parameters)

    def _likelihood_gradient(self, parameters: Parameters, draw: Draw, gradient: Array) -> Tensor:
        """The likelihood's gradient in z at one draw, from `gradient`, which is the whole log density's in w.

        The chain rule takes that gradient back to z, and subtracts the prior's, which `draw.score` gives in ε.
        """

        def coordinates_and_noise(z: Array) -> tuple[Array, Array]:
            return self.to_sampler(draw.prior, z, parameters), self.noise_of(draw.prior, z)

        _, pull_back = jax.vjp(coordinates_and_noise, draw.z)
        return pull_back((gradient, -draw.score))[0]

    def _for_each_draw(self, method: Callable[..., Tensor], parameters: Parameters, *draws: PyTree) -> np.ndarray:
        """A method's result for each chain and draw. It runs on the host, which spares a compilation."""
        arguments = jax.tree.map(lambda a: np.asarray(a, float), (parameters, *draws))
        axes = (None, *[0] * len(draws))
        each = jax.vmap(jax.vmap(method, axes), axes)
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(arguments))
        key = type(self), method.__name__, jax.tree.structure(arguments), shapes
        with jax.enable_x64(True):
            return host.evaluate(traced.get(cast(Hashable, key), lambda: trace(each, *arguments)), arguments)
