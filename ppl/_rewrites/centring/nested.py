"""Centre a batch of effects on those that it is nested in (Gelfand, Sahu and Carlin 1995).

In `a[school] + b[class_]` the data sees only the sum, so a school's effect can move only as all its classes' make up
for it. Each class is therefore centred on the sum, as if its prior had been written around its school's effect.

A batch is a vector of effects, one for each group. The schools' batch is a parent of the classes'.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._rewrites.centring.elementwise import Elementwise, with_least_scale
from ppl._rewrites.interfaces import MappedSite, Parameters, RunState
from ppl._utils.arrays import Shape
from ppl.distributions import Distribution


class Nested(Elementwise):
    """A batch that is centred on the sum of its own effects and its parents'.

    `parents` has, by site, that site's element for each of this one's. The parameter "nested" multiplies their effects.
    """

    fits_coupling = False

    def __init__(self, name: str, shape: Shape, parents: Mapping[str, np.ndarray]) -> None:
        super().__init__(name, shape)
        self.parents = parents
        self.reads = parents

    def _inherited(self, state: RunState) -> Array:
        """For each element, the sum of its parents' effects. A parent not yet reached in this run is left out."""
        made = {name: state.transformed[name].unconstrained for name in self.parents if name in state.transformed}
        return state.centring[self.name]["nested"] * sum(effects[self.parents[name]] for name, effects in made.items())

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        """The batch's own effects at u, which is a partial centring of the sums of those effects and the parents'."""
        if not self.parents:
            return super().forward(prior, u, state)
        scaled, is_valid = with_least_scale(prior._standardised(), u.dtype)
        sums = self.transformed(scaled._replace(loc=scaled.loc + self._inherited(state)), is_valid, u, state)
        return sums._replace(unconstrained=scaled.loc + scaled.scale * sums.draw.noise)

    def inverse(self, prior: Distribution, unconstrained: Array, state: RunState) -> Array:
        if not self.parents:
            return super().inverse(prior, unconstrained, state)
        scaled = prior._standardised()
        assert scaled is not None
        inherited = self._inherited(state)
        around_parents = scaled._replace(loc=jnp.add(scaled.loc, inherited))
        return self.to_sampler(around_parents, unconstrained + inherited, state.centring[self.name])

    def initial(self) -> Parameters:
        return super().initial() | self.filled({"nested": 1} if self.parents else {})

    def trial(self) -> Parameters:
        """Parameters at which the compiled model is checked: those of `Elementwise`, and "nested" as it starts."""
        return self.initial() | super().trial()
