"""The expected outcome of a model's rows when one column has other values.

A *match* pairs a model with the draws of a fit. The rows stay the matched ones, so each keeps its own parameters,
imputed values and weight. Whatever is drawn afresh gets the same random numbers at every value of the column.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl._conditional.given import Conditioning
from ppl._fit.record import ROWS
from ppl._fit.replaying import draw_key, in_batches, sites_of
from ppl._graph.tracing import trace_afresh
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Simulate
from ppl._matching.column_types import with_fitted_types
from ppl._matching.matching import Matched
from ppl._model import Model
from ppl._prediction.as_new import without_draws_of
from ppl._prediction.effects.averaging import RowAverage
from ppl._prediction.effects.column import ModelInput
from ppl._prediction.expected import expected_value, require_finite
from ppl._prediction.streams import Stream
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError
from ppl._utils.labels import are_same

WITHOUT_A_MEAN = "store what is to be averaged, such as its location, with ppl.deterministic, and pass that as var_name"
_PILOT_DRAWS = 16  # several, since a coefficient may be 0 at one, as under a spike and slab
_SMOOTH_FAMILIES = ("Normal", "LogNormal", "MultivariateNormal")  # a draw is a smooth function of fixed noise


class ChangedModel(NamedTuple):
    """A matched model with other values in one column."""

    model: Model
    layout: Layout


def changed_model(matched: Matched, column: ModelInput, values: np.ndarray) -> ChangedModel:
    """The model with these values in the column.

    It is refused if the body fails, if a site gets other rows or levels, or if a row gets a level that no fitted row
    had.
    """
    assert matched.comparison is not None
    record = matched.comparison.record
    model = with_fitted_types(column.in_model(matched.model, values), record)
    try:
        layout = model._layout()
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the body fails, with {error!r}") from error
    for name, site in layout.of_kind("param", "observe", "deterministic", "draw").items():
        before = matched.layout.sites.get(name)
        if site.kind == "draw" and before is None:
            raise _reads_a_draw(site)
        if before is None or not _has_same_entries(site, layout, matched.layout):
            raise ModelError(f"{site.where} gets other rows or levels")
    for dim, unused in record.unused.items():
        if dim in layout.dimensions:
            is_newly_used = layout.dimensions[dim].is_used & ~matched.layout.dimensions[dim].is_used
            if is_newly_used[unused].any():
                raise ModelError(f'no fitted row had that level of "{dim}"')
    return ChangedModel(model, layout)


def _has_same_entries(site: Site, layout: Layout, other: Layout) -> bool:
    """Whether a site has the shape and the labels that it has in another layout."""
    if site.shape != other.sites[site.name].shape:
        return False
    labels = layout.dimensions.labels
    return all(are_same(labels[dim], other.dimensions.labels[dim]) for dim in site.dims or () if dim in labels)


def _reads_a_draw(site: Site) -> ModelError:
    """The error for a `draw` site whose values would differ from one value of the column to the next."""
    return ModelError(
        f"{site.where} is drawn anew for these inputs, as an exact ppl.gp.latent is between the fitted ones, and the "
        "draws for several values would not be joint; fit that process with basis=, or keep to its fitted inputs"
    )


class WhatIf:
    """One site of a matched model, at each draw of the fit, under changes of one column.

    `examples` are models in which the column has one value in every row. Comparing them with the matched model shows
    two side effects of setting the column. A parameter whose prior depends on the column cannot keep its fitted draws.
    An outcome whose data is the column keeps the value that is set, and is not drawn.
    """

    def __init__(
        self, matched: Matched, site: Site, column: ModelInput, examples: Sequence[ChangedModel], count: int, seed: int
    ) -> None:
        self.site = site
        self.column = column
        self._count = count
        self._seed = seed
        self._moved = _parameters_with_moved_priors(matched, examples)
        self.matched = _without_stale_draws(matched, self._moved, column)
        self.unchanged = ChangedModel(matched.model, matched.layout)
        conditioning = Conditioning(self.matched, count)
        # The fit's draws, and the unknowns inferred from imputed predictors. No outcome is taken as evidence.
        self._known = conditioning.known(conditioning.named(()), [seed, Stream.INFERRED])
        self._held = {**self._known.held, **_outcomes_that_are_set(matched.layout, examples)}
        for read in self.sites_read:
            if read.kind == "draw" and matched.layout.is_traceable:
                raise _reads_a_draw(read)

    def changed(self, values: np.ndarray) -> ChangedModel:
        """The model with these values in the column."""
        return changed_model(self.matched, self.column, values)

    def averages(self, changed: ChangedModel, average: RowAverage, repeats: int = 1, number: int = 0) -> np.ndarray:
        """The site's average over the rows, by draw of the fit.

        What is random is drawn `repeats` times for each draw of the fit, and averaged over too. Calls that have the
        same `number` use the same random numbers. An average that is not finite is refused.
        """
        totals = None
        start = 0
        for batch in self._batches(changed, repeats, number):
            averages = average(batch)
            require_finite(self.site, averages, WITHOUT_A_MEAN)
            if totals is None:
                totals = np.zeros((self._count, *averages.shape[1:]))
            np.add.at(totals, np.arange(start, start + len(batch)) // repeats, averages)
            start += len(batch)
        assert totals is not None
        return totals / repeats

    def pilot(self, changed: ChangedModel) -> np.ndarray:
        """The site's value in each row, at the first few draws."""
        return next(self._batches(changed, repeats=1, number=0))[:_PILOT_DRAWS].astype(float)

    @cached_property
    def sites_read(self) -> list[Site]:
        """The other random sites that the site's value depends on. For a body that is not traced, that may be any."""
        layout = self.matched.layout
        others = [each for each in layout.of_kind("param", "observe", "draw").values() if each.name != self.site.name]
        if not layout.is_traceable:
            return others

        def values_of_sites(values: Mapping[str, np.ndarray]) -> tuple[Array, dict[str, Array]]:
            sites = self._run(self.unchanged, values, draw_key(0, 0))
            return self._value_of(sites), {each.name: sites[each.name].value for each in others}

        graph = trace_afresh(values_of_sites, {name: draws[0] for name, draws in self._known.values.items()})
        own, variables = graph.outputs
        return [each for each in others if own in graph.depending_on([variables[each.name]])]

    @cached_property
    def drawn(self) -> list[Site]:
        """Those of `sites_read` that are drawn afresh, in whole or in part."""
        unseen = [name for name, flags in self._known.unseen.items() if flags.any()]
        outcomes = self.matched.layout.of_kind("observe").values()
        simulated = [each.name for each in outcomes if each.completed is None and each.name not in self._held]
        return [each for each in self.sites_read if each.name in unseen or each.name in simulated]

    @property
    def has_smooth_draws(self) -> bool:
        """Whether the fresh draws move smoothly with the column, so that differences see its effect through them."""
        may_move = [each for each in self.drawn if each.kind == "observe" or self._moved]
        return all(each.family in _SMOOTH_FAMILIES for each in may_move)

    def _batches(self, changed: ChangedModel, repeats: int, number: int) -> Iterator[np.ndarray]:
        """The site's value in each row, in batches of draws. Each draw of the fit comes `repeats` times in a row."""

        def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
            return {"value": self._value_of(self._run(changed, values, key))}

        seed = [self._seed, Stream.AVERAGED, number]
        for batch in in_batches(at_one_draw, self._known.values, self._count, changed.layout, seed, repeats=repeats):
            yield batch["value"]

    def _run(self, changed: ChangedModel, values: Mapping[str, Tensor], key: Array) -> dict[str, Site]:
        """The sites of a changed model at one draw."""
        layout = self.matched.layout
        unseen = self._known.unseen
        handler = partial(Simulate, key=key, typical=self.matched.typical, held=self._held)
        # Gaps in an imputed predictor are filled by the unchanged model, since other predictors must keep their values.
        if gaps := [name for name in unseen if layout.sites[name].imputes]:
            as_they_are = sites_of(self.matched.model, layout, handler(layout, values, unseen=unseen))
            values = {**values, **{name: as_they_are[name].value for name in gaps}}
            unseen = {name: flags for name, flags in unseen.items() if name not in gaps}
        # A site's random numbers depend on its position in the layout, so sites that the changed model lacks stay in.
        with_every_site = replace(changed.layout, sites=layout.sites | changed.layout.sites)
        return sites_of(changed.model, changed.layout, handler(with_every_site, values, unseen=unseen))

    def _value_of(self, sites: Mapping[str, Site]) -> Array:
        """What is averaged: an outcome's expected value, or a deterministic site's own value."""
        site = sites[self.site.name]
        return expected_value(site, WITHOUT_A_MEAN) if site.kind == "observe" else site.value


def _parameters_with_moved_priors(matched: Matched, examples: Sequence[ChangedModel]) -> list[str]:
    """The parameters whose priors change with the column, as those of groups do with a predictor of the groups.

    Each example's priors are compared with the matched model's. A *probe* is a run at fixed values of the parameters.
    """
    comparison = matched.comparison
    assert comparison is not None
    moved = set()
    for example in examples:
        probe = comparison.probe_of(example.model)
        for name, site in example.layout.of_kind("param").items():
            if not site.imputes and not probe.agrees(comparison.probe, name):
                moved.add(name)
    return sorted(moved)


def _without_stale_draws(matched: Matched, moved: Collection[str], column: ModelInput) -> Matched:
    """The match without the fitted draws of the `moved` parameters, whose priors change with the column.

    A parameter that has an entry for each unlabelled row is drawn afresh. Any other is refused, unless it is already
    taken as wholly new.
    """
    assert matched.comparison is not None
    by_row = []
    for name in moved:
        is_new = matched.unseen.get(name, np.False_) | matched.typical.get(name, np.False_)
        if is_new.all():
            continue
        site = matched.layout.sites[name]
        if ROWS not in matched.comparison.verdict.follows.get(name, ()):
            dim = site.dims[0] if site.dims else "…"
            raise ModelError(
                f"the prior of {site.where} changes with {column.name!r}, but its fitted draws cannot. For effects of "
                f'groups pass as_new={{"{dim}": "sample"}} or "typical"; for a prior that is scaled by the data, keep '
                "that scale with ppl.constant, and fit again"
            )
        by_row.append(name)
    return without_draws_of(matched, by_row) if by_row else matched


def _outcomes_that_are_set(layout: Layout, examples: Sequence[ChangedModel]) -> dict[str, np.ndarray]:
    """Flags for every entry of each outcome that takes the column's value, as a mediator does when it is the column."""
    held = {}
    for example in examples:
        for name, site in example.layout.of_kind("observe").items():
            if not isinstance(site.value, np.ndarray) or site.completed is not None:
                continue
            has_changed = not np.array_equal(site.value, layout.sites[name].value, equal_nan=True)
            if has_changed and len(np.unique(site.value)) == 1:
                held[name] = np.ones(site.shape, bool)
    return held
