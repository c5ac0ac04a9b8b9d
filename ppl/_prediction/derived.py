"""What a fit gets after sampling: its discrete parameters, its `draw` sites, and the results of its checks."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jax import Array, random

from ppl._fit.replaying import Arrays, draw_key, for_each_draw, sites_of, some_draws
from ppl._graph import host
from ppl._graph.tracing import trace_afresh
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Flags, Replay
from ppl._model import Model
from ppl._rewrites.composition import marginalisation
from ppl._utils.errors import ModelError, warn

_DERIVED = 2  # the seed's stream; 0 is for the starts and 1 for the transitions
_CHECKED_DRAWS = 21


def derived(
    model: Model, layout: Layout, stored: Arrays, shape: tuple[int, int], names: Collection[str], seed: int
) -> Arrays:
    """The derived sites, from the continuous parameters, by chain and draw.

    A longer run begins with the same values.
    """

    def one(values: Mapping[str, Array], key: Array) -> dict[str, Any]:
        marginal_key, key = random.split(key)
        if marginal := marginalisation(layout):

            def given(removed: dict[str, Array]) -> tuple[tuple[()], dict[str, Array]]:
                sites = sites_of(model, layout, Replay(layout, {**values, **removed}))
                return (), {name: sites[name].terms() for name in marginal.readers}

            values = {**values, **marginal.draw(given, marginal_key)}
        sites = sites_of(model, layout, Replay(layout, values, key))
        return {name: sites[name].value for name in names}

    count = shape[0] * shape[1]
    if not count:
        return {name: np.zeros(shape + layout.sites[name].shape) for name in names}
    values = {
        name: stored[name].swapaxes(0, 1).reshape(count, *layout.sites[name].shape) for name in layout.coordinates
    }
    found = for_each_draw(one, values, count, layout, names, [seed, _DERIVED])
    return {name: array.reshape(*shape[::-1], *array.shape[1:]).swapaxes(0, 1) for name, array in found.items()}


def failed_checks(model: Model, layout: Layout, values: Arrays, count: int, unseen: Flags | None = None) -> list[Site]:
    """The checks that fail in most draws, of which a few are tried, on the host."""
    if not (checks := layout.of_kind("check")) or not count:
        return []

    def flags(values: Mapping[str, Any], number: Any) -> dict[str, Any]:
        sites = sites_of(model, layout, Replay(layout, values, draw_key(0, number), unseen))
        return {name: sites[name].value for name in checks}

    points = some_draws(values, count, _CHECKED_DRAWS)
    if layout.is_traceable:
        graph = trace_afresh(flags, points[0], 0)
        found = [host.evaluate(graph.only(graph.outputs), point, number) for number, point in enumerate(points)]
    else:
        found = [flags(point, number) for number, point in enumerate(points)]
    return [site for name, site in checks.items() if np.mean([each[name] for each in found]) < 0.5]


def report_checks(where: str, failed: list[Site], is_fitted: bool) -> None:
    """Refuse or warn. On the fitted data, the fit has said so already, and may still be looked at."""
    for site in failed:
        if site.is_strict and not is_fitted:
            raise ModelError(f"{where}: {site.message}")
        warn(f"{where}: {site.message}")
