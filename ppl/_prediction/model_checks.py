"""The results of a body's `check` statements at the draws of a fit."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from ppl._fit.replaying import Arrays, draw_key, sites_of, some_draws
from ppl._graph import host
from ppl._graph.tracing import trace_afresh
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Flags, Replay
from ppl._model import Model
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError, warn

_CHECKED_DRAWS = 21  # odd, so that there is a majority; a share of failures is then known to about a tenth


def failed_checks(model: Model, layout: Layout, values: Arrays, count: int, unseen: Flags | None = None) -> list[Site]:
    """The checks that fail in most of a few evenly spread draws. They run in NumPy, so nothing is compiled."""
    checks = layout.of_kind("check")
    if not checks or not count:
        return []

    def holds(values: Mapping[str, Tensor], number: Array | int) -> dict[str, Tensor]:
        sites = sites_of(model, layout, Replay(layout, values, draw_key(0, number), unseen))
        return {name: sites[name].value for name in checks}

    points = some_draws(values, count, _CHECKED_DRAWS)
    if layout.is_traceable:
        graph = trace_afresh(holds, points[0], 0)
        graph = graph.only(graph.outputs)
        results = [host.evaluate(graph, point, number) for number, point in enumerate(points)]
    else:
        results = [holds(point, number) for number, point in enumerate(points)]
    return [site for name, site in checks.items() if np.mean([result[name] for result in results]) < 0.5]


def report_checks(where: str, failed: list[Site], is_fitted: bool) -> None:
    """Report failed checks: raise for a strict one, and warn for any other.

    On the fitted data a strict check only warns, since the fit has reported it and may still be looked at.
    """
    for site in failed:
        if site.is_strict and not is_fitted:
            raise ModelError(f"{where}: {site.message}")
        warn(f"{where}: {site.message}")
