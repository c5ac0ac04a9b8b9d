"""The sites that a fit gets after sampling: its discrete parameters, its `draw` sites, and what follows from those."""

from collections.abc import Collection, Mapping

import numpy as np
from jax import Array, random

from ppl._fit.replaying import Arrays, for_each_draw, sites_of
from ppl._language.layout import Layout
from ppl._language.replay import Replay
from ppl._model import Model
from ppl._prediction.streams import Stream
from ppl._rewrites.composition import marginalisation


def derived(
    model: Model, layout: Layout, stored: Arrays, shape: tuple[int, int], names: Collection[str], seed: int
) -> Arrays:
    """The named sites, drawn given the stored continuous parameters. `shape` is the count of chains and of draws.

    The random keys are numbered draw by draw, and not chain by chain, so a longer run begins with the same values.
    """

    def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
        """Draw any parameters that the sampler summed or integrated out, and then run the body with them."""
        marginal_key, key = random.split(key)
        if marginal := marginalisation(layout):

            def terms_given(removed: dict[str, Array]) -> tuple[tuple[()], dict[str, Array]]:
                """The log densities that depend on the removed parameters, at these values of those parameters."""
                sites = sites_of(model, layout, Replay(layout, {**values, **removed}))
                return (), {name: sites[name].terms() for name in marginal.readers}

            values = {**values, **marginal.draw(terms_given, marginal_key)}
        sites = sites_of(model, layout, Replay(layout, values, key))
        return {name: sites[name].value for name in names}

    chains, draws = shape
    count = chains * draws
    if not count:
        return {name: np.zeros(shape + layout.sites[name].shape) for name in names}
    values = {}
    for name in layout.coordinates:
        by_draw = stored[name].swapaxes(0, 1)
        values[name] = by_draw.reshape(count, *layout.sites[name].shape)
    found = for_each_draw(at_one_draw, values, count, layout, names, [seed, Stream.DERIVED])
    return {name: array.reshape(draws, chains, *array.shape[1:]).swapaxes(0, 1) for name, array in found.items()}
