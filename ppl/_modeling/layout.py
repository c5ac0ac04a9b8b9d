"""Discover a model's sites by running its body once, and check whatever needs the whole of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ppl._arrays import Shape, is_traced
from ppl._compiler.cache import staged
from ppl._compiler.tracing import BranchError, trace_afresh
from ppl._errors import ModelError, some, warn
from ppl._modeling.dimensions import Dimensions, lookalikes
from ppl._modeling.indexing import check_indices
from ppl._modeling.interpreter import Mode, Run, Site
from ppl._target import Coordinates

Interpret = Callable[..., Run]
Levels = Callable[[str, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Layout:
    """What is the same in every run of a body.

    A site's distribution is text here, and its value is its data, None, or `...` if it depends on parameters.
    """

    sites: dict[str, Site]
    dimensions: Dimensions
    coordinates: Coordinates
    tunable: dict[str, bool]  # the sites whose centring warm-up chooses, and whether each is a random walk
    discrete: frozenset[str]
    is_traceable: bool = True
    largest: int = 1  # the size of the largest array that the body makes

    def of_kind(self, *kinds: str) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    def require_outcomes(self) -> None:
        for site in self.of_kind("observe").values():
            if site.value is None:
                raise ModelError(
                    f"{site.where}: the value is None, so there is nothing to fit or score; check the column's "
                    "name. Only prior_predictive, posterior_predictive and predict accept None"
                )

    def check_names(self, values: Any, what: str, *, complete: bool = False) -> dict[str, Any]:
        """The entries of a user's dict that are parameters. Derived quantities may come along."""
        if not isinstance(values, Mapping):
            raise ModelError(f"{what} must be a dict of values by parameter name, not {type(values).__name__}")
        if unknown := [name for name in values if name not in self.of_kind("param", "deterministic")]:
            raise ModelError(
                f"{what}: no parameter is named {some(map(repr, unknown))}; there are {some(self.coordinates)}"
            )
        if complete and (absent := [name for name in self.coordinates if name not in values]):
            raise ModelError(f"{what}: there is no value for {some(map(repr, absent))}; give one for every parameter")
        return {name: value for name, value in values.items() if name in self.coordinates}

    def check_same(self, site: Site) -> None:
        known = self.sites.get(site.name)
        if known is None or (known.kind, known.shape) != (site.kind, site.shape):
            raise _changed(site.where)

    def check_same_run(self, run: Run) -> None:
        for site in run.sites.values():
            self.check_same(site)
        for name in self.sites.keys() - run.sites.keys():
            raise _changed(self.sites[name].where)

    def notify(self, *, missing: bool = True) -> None:
        """Tell the user what was decided about their data."""
        for site in self.sites.values():
            if missing and site.kind == "observe" and 0 in site.shape:
                warn(f"{site.where} has no rows, so it tells the fit nothing; check any filter on the data")
            if missing and site.missing is not None:
                warn(
                    f"{site.where}: {site.missing.sum()} of {site.missing.size} values are missing and are left "
                    "out of the likelihood; ppl.posterior_predictive fills them in"
                )
        for name, dimension in self.dimensions.items():
            if dimension.labels is not None and (groups := lookalikes(dimension.labels)):
                warn(
                    f'dimension "{name}": labels that differ only by case or outer spaces count as separate '
                    f"groups: {some(groups)}; if they are the same, clean them with .str.strip().str.lower()"
                )


def _changed(where: str) -> ModelError:
    return ModelError(
        f"{where} comes and goes, or changes shape, between runs of the model; the set of sites must stay the "
        "same, so make every statement on every path and branch only on what is passed to it"
    )


class WithLayout(Mode):
    """A mode for a body that has been discovered."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def known(self, name: str, value: Any) -> Any:
        site = self.layout.sites.get(name)
        return site.value if is_traced(value) and site and isinstance(site.value, np.ndarray) else value

    def levels(self, name: str, labels: np.ndarray) -> np.ndarray:
        known = self.layout.dimensions.get(name)
        return labels if known is None or known.labels is None else known.labels


class _Discover(Mode):
    def __init__(self, anywhere: Any, worked_out: Mapping[str, np.ndarray], levels: Levels | None) -> None:
        self.anywhere, self.worked_out, self.choose_levels = anywhere, worked_out, levels
        self.free_shapes: dict[str, Shape] = {}

    def param(self, site: Site) -> Any:
        support = site.distribution.support
        self.free_shapes[site.name] = support.free_shape(site.shape)
        return checkpoint_name(support.constrain(jnp.full(self.free_shapes[site.name], self.anywhere))[0].x, site.name)

    def observe(self, site: Site) -> Any:
        if site.value is not None:
            return site.value
        return jnp.full(site.shape, self.anywhere).astype(int if site.distribution.support.is_discrete else float)

    def known(self, name: str, value: Any) -> Any:
        return self.worked_out.get(name, value)

    def levels(self, name: str, labels: np.ndarray) -> np.ndarray:
        return labels if self.choose_levels is None else self.choose_levels(name, labels)


def discover(
    interpret: Interpret,
    *,
    traceable: bool | None = None,
    levels: Levels | None = None,
    worked_out: Mapping[str, np.ndarray] | None = None,
) -> Layout:
    """Trace the body, or run it eagerly if it branches on parameters and `traceable` does not forbid that.

    `levels(name, labels)` may give a dimension that `index` declares other labels than those of its data.
    """
    layouts: list[Layout] = []

    def visit(anywhere: Any, eager: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        mode = _Discover(anywhere, worked_out or {}, levels)
        run = interpret(mode, eager=eager)
        laws = {s.name: s.distribution._standardised() for s in run.of_kind("param") if s.centered == "auto"}
        laws = {name: law for name, law in laws.items() if law and not law.is_matrix and is_traced(law.scale)}
        layouts.append(_layout(run, mode, {name: law.start is not None for name, law in laws.items()}))
        outcomes = {site.name: site.value for site in run.of_kind("observe") if is_traced(site.value)}
        return {name: law.scale for name, law in laws.items()}, outcomes

    try:
        graph = None if traceable is False else trace_afresh(visit, 0.1)
    except BranchError:
        if traceable:
            raise
        graph = None
    if graph is None:
        visit(jnp.asarray(0.1), eager=True)
        return replace(layouts[-1], tunable={}, is_traceable=False)
    check_indices(graph)
    live, (scales, outcomes) = graph.depending_on(graph.inputs), graph.outputs
    if constant := {name: slot for name, slot in outcomes.items() if slot not in live}:
        # An outcome such as jnp.log(y) is data all the same: work it out, so that it is checked and kept.
        values = staged(replace(graph, inputs=[]).only(constant))()
        if not is_traced(list(values.values())):
            return discover(interpret, traceable=True, levels=levels, worked_out=jax.device_get(values))
    tunable = {name: is_walk for name, is_walk in layouts[-1].tunable.items() if scales[name] in live}
    return replace(layouts[-1], tunable=tunable, largest=max(getattr(kind, "size", 0) for kind in graph.types))


def _layout(run: Run, mode: _Discover, tunable: dict[str, bool]) -> Layout:
    def lasting(site: Site) -> Site:
        value = site.value if site.value is None or isinstance(site.value, np.ndarray) else ...
        return replace(site, value=value, distribution=site.distribution and repr(site.distribution))

    if unknown := [name for name in run.fixed if name not in run.sites or run.sites[name].kind != "fixed"]:
        there = some(site.name for site in run.of_kind("param", "fixed"))
        raise ModelError(f"condition: no parameter is named {some(map(repr, unknown))}; there are {there}")
    automatic = {f"{s.name}_dim_{axis}" for s in run.sites.values() if s.dims is None for axis in range(len(s.shape))}
    for site in run.sites.values():
        if site.kind != "factor" and (site.name in run.dimensions or site.name in automatic):
            raise ModelError(
                f"{site.where} has the name of a dimension, so it would vanish from the result; "
                f'rename one of them, for example the site to "{site.name}_value"'
            )
    return Layout(
        sites={name: lasting(site) for name, site in run.sites.items()},
        dimensions=run.dimensions,
        coordinates=Coordinates(mode.free_shapes),
        tunable=tunable,
        discrete=frozenset(s.name for s in run.of_kind("observe") if s.distribution.support.is_discrete),
    )
