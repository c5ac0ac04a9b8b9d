"""Test whether the outcomes of some rows reach the distribution of others, through the body's own arithmetic."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from ppl._decorator import Model
from ppl._errors import ModelError
from ppl._matching import arguments
from ppl._matching.probing import VALUE, Axis, Probe, agree
from ppl._matching.trials import brief_layout
from ppl._model.interpreter import Site
from ppl._model.layout import Layout


def check_no_leak(model: Model, layout: Layout, site: Site) -> None:
    """Shuffle the outcome among half of the rows. The distribution of the other half must stay as it was.

    A shuffle leaves the mean and the spread of all the outcomes alone, so priors may be scaled by those.
    """
    size, generator = site.shape[0], np.random.default_rng(0)
    outcomes = outcome_columns(model, [site])
    shuffled = generator.permutation(size)[: size // 2]
    places = np.arange(size)
    places[shuffled] = np.roll(shuffled, 1)
    changed = arguments.with_columns(model, dict.fromkeys(outcomes, partial(_rearranged, places)))
    try:
        changed_layout = brief_layout(changed, layout.is_traceable)
    except ModelError:  # an outcome's support may differ from row to row
        return
    values = {name: generator.uniform(1, 2, each.shape) for name, each in layout.of_kind("param").items()}
    values = {name: value for name, value in values.items() if name not in layout.discrete}
    before = Probe(model, layout, values)([site.name])[site.name]
    after = Probe(changed, changed_layout, values)([site.name])[site.name]
    others = Axis(VALUE, size, np.where(places == np.arange(size), places, -1))
    if not agree(after, before, [others]):
        raise ModelError(
            f"cross_validate: the distribution of a row of {site.where} is worked out from the outcomes of other rows, "
            "as with a lag or a group's mean, so those of a fold would not be left out; model that quantity with a "
            "parameter, or for a series pass future="
        )


def reads_future(probe: Probe, probe_of: Callable[[Model], Probe], site: Site, fitted: int) -> bool:
    """Whether the distribution changes when the missing outcomes after so many fitted rows are filled in."""
    missing_mask = site.absent.copy()
    missing_mask[:fitted] = False
    if not missing_mask.any() or site.absent.all():
        return False

    def filled(column: Any) -> Any:
        values = np.where(missing_mask, np.nanmax(np.asarray(column)), column)
        return type(column)(values, index=column.index) if hasattr(column, "set_axis") else values

    others = (each for each in probe.layout.of_kind("observe").values() if each.name != site.name)
    outcomes = set(outcome_columns(probe.model, [site])).difference(outcome_columns(probe.model, others))
    other = probe_of(arguments.with_columns(probe.model, dict.fromkeys(outcomes, filled)))
    return not agree(other([site.name])[site.name], probe([site.name])[site.name], [])


def outcome_columns(model: Model, sites: Iterable[Site]) -> list[str]:
    """The names of the columns that hold any of these outcomes."""
    columns = arguments.columns_of(model).items()
    return [name for site in sites for name, column in columns if _holds(column, site)]


def _holds(column: Any, site: Site) -> bool:
    """Whether a column is the outcome, or rises with it as the argument of a log does."""
    if not isinstance(site.value, np.ndarray) or arguments.shape_of(column) != site.shape:
        return False
    array = np.asarray(column)
    if array.dtype.kind not in "biuf":
        return False
    ranks, outcome_ranks = (np.unique(each, return_inverse=True)[1] for each in (array, site.value))
    return np.array_equal(ranks, outcome_ranks)


def _rearranged(places: np.ndarray, column: Any) -> Any:
    """The values move, and the labels of the rows stay."""
    moved = arguments.taken(column, [0], places)
    return moved.set_axis(column.index) if hasattr(column, "set_axis") else moved
