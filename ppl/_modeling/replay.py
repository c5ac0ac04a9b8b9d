"""Run a body on given parameter values, drawing whatever is not given."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._errors import ModelError
from ppl._modeling import checks
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout, WithLayout
from ppl.distributions._family import as_counts

Unseen = dict[int, np.ndarray]  # by axis of a parameter, flags for the labels that its fit has not met


class Replay(WithLayout):
    """Parameters take the given constrained values, and outcomes keep their data."""

    def __init__(self, layout: Layout, values: Mapping[str, Any]) -> None:
        super().__init__(layout)
        self.values = values

    def param(self, site: Site) -> Any:
        self.layout.check_same(site)
        return jnp.asarray(checks.shaped(self.values[site.name], site.shape, site.where))


class Simulate(Replay):
    """Outcomes are drawn afresh. So are parameters with no value, and their elements flagged in `unseen`."""

    def __init__(self, layout: Layout, values: Mapping[str, Any], key: Array, unseen: Mapping[str, Unseen]) -> None:
        super().__init__(layout, values)
        self.key, self.unseen = key, unseen

    def _draw(self, site: Site) -> Array:
        self.layout.check_same(site)
        key = random.fold_in(self.key, list(self.layout.sites).index(site.name))
        try:
            return site.distribution._draws(key, site.batch_shape)
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from error

    def param(self, site: Site) -> Any:
        if site.name not in self.values:
            return self._draw(site)
        if site.name not in self.unseen:
            return super().param(site)
        unseen = np.zeros(site.shape, bool)
        for axis, flags in self.unseen[site.name].items():
            if axis >= len(site.batch_shape):
                raise ModelError(
                    f"{site.where}: {site.distribution!r} ties its levels together, so a new one cannot be drawn "
                    "alone; declare every level with ppl.dim before fitting. To forecast, include the future "
                    "times there, with missing outcomes"
                )
            unseen[(slice(None),) * axis + (flags,)] = True
        return jnp.where(unseen, self._draw(site), super().param(site))

    def observe(self, site: Site) -> Any:
        # The site keeps floats, in which a failed or overflowing draw of a count still shows.
        site.value = self._draw(site)
        return as_counts(site.value) if site.name in self.layout.discrete else site.value
