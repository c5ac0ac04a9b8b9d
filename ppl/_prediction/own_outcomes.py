"""A model whose distributions read its own outcomes, as a lag of the outcome does, cannot be simulated from them.

The body has only the observed values to read, so each simulated row would follow those and not the simulated ones.
The test of leaks (`_leaks/`) finds such a body.
"""

from collections.abc import Collection
from functools import cache, partial

import numpy as np

from ppl._language.frozen import Frozen
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._leaks.gaps import outcome_with_read_gaps
from ppl._leaks.search import first_leak
from ppl._leaks.shuffling import table_rows
from ppl._leaks.splits import ByEvents
from ppl._matching import arguments
from ppl._matching.matching import Matched
from ppl._matching.probing import covers
from ppl._model import Model
from ppl._utils.errors import ModelError

_REMEDY = "write the series with AR or StateSpace, or with its innovations as parameters"


def check_simulated(model: Model, layout: Layout, names: Collection[str], remedy: str = _REMEDY) -> None:
    """Refuse to simulate any of these outcomes or deterministic sites if it reads other rows of an outcome."""
    outcomes = {name: site for name, site in layout.of_kind("observe").items() if site.has_data}
    with_rows = {name: site for name, site in layout.of_kind("observe", "deterministic").items() if site.batch_ndim}
    simulated = {name: site for name, site in (outcomes | with_rows).items() if name in names}
    if not outcomes or not simulated:
        return
    model = _with_frozen_constants(model, layout)
    split = ByEvents(list((outcomes | simulated).values()), cache(partial(table_rows, model)), simulated, remedy)
    if leak := first_leak(model, split):
        raise ModelError(leak)


def check_replicated(matched: Matched, names: Collection[str]) -> None:
    """`check_simulated` under a fit, for just the sites that the fit's test of rows has not cleared."""
    remedy = f"for each row's prediction from the observed ones before it use ppl.predict, or {_REMEDY}"
    lone_events = [name for name, site in matched.layout.of_kind("observe").items() if not site.batch_ndim]
    suspects = _linked_sites(matched).union(lone_events)
    check_simulated(matched.model, matched.layout, suspects.intersection(names), remedy)


def check_predicted(matched: Matched) -> None:
    """Refuse other inputs, or more than one step ahead, for a model that reads its own outcomes."""
    model = matched.model
    layout = matched.layout
    comparison = matched.comparison
    assert comparison is not None
    linked_sites = _linked_sites(matched)
    outcomes = layout.of_kind("observe")
    linked = [name for name in outcomes if name in linked_sites]
    fitted = {} if comparison.alone else comparison.observed
    new_gaps = {name: _new_gaps(site, fitted.get(name)) for name, site in outcomes.items()}
    new_gaps = {name: flags for name, flags in new_gaps.items() if flags.any()}
    if linked and new_gaps and (missing := outcome_with_read_gaps(model, layout, linked, new_gaps)):
        raise ModelError(
            f"a new row's distribution is worked out from an outcome that is missing, of {outcomes[missing].where}, as "
            f"a lag is after the first step; predict one step at a time, or {_REMEDY}"
        )
    for name in linked:
        is_next_step_of_another_series = comparison.alone and name in new_gaps
        if not comparison.begins_as_fitted(name) and not is_next_step_of_another_series:
            remedy = "keep the fitted inputs, or for the next row of another series pass NaN and alone=True"
            check_simulated(model, layout, [name], f"{remedy}, or {_REMEDY}")


def _linked_sites(matched: Matched) -> set[str]:
    """The sites whose rows depend on each other, and the outcomes whose entries may do so within a row.

    The test of rows cannot cut a later axis that a lag has made shorter than any argument's.
    """
    assert matched.comparison is not None
    linked = {key for extent in matched.comparison.verdict.extents for key in extent.causes}
    shapes = arguments.shapes(matched.model).values()
    for name, site in matched.layout.of_kind("observe").items():
        if site.batch_ndim > 1 and any(covers(shape, site.shape) and shape[1:] != site.shape[1:] for shape in shapes):
            linked.add(name)
    return linked


def _new_gaps(site: Site, fitted: np.ndarray | None) -> np.ndarray:
    """The entries of an outcome that are missing, but for those that were missing in the fit too."""
    gaps = site.absent.copy()
    if fitted is not None and fitted.ndim == len(site.shape):
        shared = tuple(map(slice, np.minimum(fitted.shape, site.shape)))
        gaps[shared] &= ~np.isnan(fitted[shared])
    return gaps


def _with_frozen_constants(model: Model, layout: Layout) -> Model:
    """The model with the layout's labels and constants, unless it already runs under those of a fit."""
    constants = {name: site.value for name, site in layout.of_kind("constant").items()}
    frozen = model._context.frozen or Frozen(layout.dimensions.labels, constants, {}, {})
    return model._under(frozen=frozen)
