"""What the partial centrings of whole vectors share: they are refitted by differentiating their own maps."""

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
    """A partial centring in which an element of z reads several of ε. `partial.py` has the notation."""

    def noise_of(self, prior: Any, z: Array) -> Array:
        """ε at z."""
        raise NotImplementedError

    def marginal_scale(self, prior: Any) -> np.ndarray:
        """The scale against which each element's degree of centring is reported."""
        raise NotImplementedError

    def refit(
        self, centring: Mapping[str, Parameters], gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> Parameters:
        draw = draws[self.name]
        likelihood = self._for_each_draw(self._likelihood_gradient, centring[self.name], draw, gradients[self.name])
        return regressed(draw, likelihood, self.marginal_scale(draw.prior))._asdict()

    def move(self, centring: Mapping[str, Parameters], draws: Mapping[str, PyTree]) -> np.ndarray | None:
        return self._for_each_draw(self._coordinates, centring[self.name], draws[self.name]) if self.is_tuned else None

    def _coordinates(self, parameters: Parameters, draw: Draw) -> Tensor:
        return self.to_sampler(draw.prior, draw.z, parameters)

    def _likelihood_gradient(self, parameters: Parameters, draw: Draw, gradient: Array) -> Tensor:
        """The whole gradient in z, less that of the site's own prior."""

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
