"""A model whose distributions read its own outcomes, as a lag of the outcome does, cannot be simulated from them.

The body has only the observed values to read, so each simulated row would follow those and not the simulated ones.
"""

from collections.abc import Collection
from functools import partial

import numpy as np

from ppl._graph import host
from ppl._language.frozen import Frozen
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.matching import Matched
from ppl._matching.probing import VALUE, BodyError, Probe, brief_layout
from ppl._model import Model
from ppl._utils.errors import ModelError

_REMEDY = "write the series with AR or StateSpace, or with its innovations as parameters"


def check_simulated(model: Model, layout: Layout, names: Collection[str], remedy: str = _REMEDY) -> None:
    """Refuse to simulate any of these outcomes if its distribution reads other rows of an outcome."""
    for site in layout.of_kind("observe").values():
        if site.name in names and _reads_other_rows(model, layout, site):
            raise ModelError(
                f"{site.where}: its distribution is worked out from the outcomes of other rows, as with a lag, so a "
                f"simulation would follow the observed values and not its own; {remedy}"
            )


def check_predicted(matched: Matched, names: Collection[str], is_replicate: bool) -> None:
    """Such a model predicts each row from the observed ones before it, so it takes no what-if, and one step."""
    comparison = matched.comparison
    assert comparison is not None
    linked = {key for extent in comparison.verdict.extents for key in extent.causes}
    outcomes = [site for name, site in matched.layout.of_kind("observe").items() if name in linked]
    if is_replicate:
        remedy = f"for each row's prediction from the observed ones before it use ppl.predict, or {_REMEDY}"
        check_simulated(matched.model, matched.layout, linked.intersection(names), remedy)
        return
    for site in outcomes:
        fitted = comparison.observed.get(site.name, np.zeros(0))
        is_new_gap = site.absent.copy()
        if not comparison.alone and fitted.ndim == len(site.shape):
            start = tuple(map(slice, np.minimum(fitted.shape, site.shape)))
            is_new_gap[start] &= ~np.isnan(fitted[start])
        if is_new_gap.any() and _reads_gaps(matched.model, matched.layout, site, is_new_gap):
            raise ModelError(
                f"{site.where}: a new row's distribution is worked out from an outcome that is missing, as a lag is "
                f"after the first step; predict one step at a time, or {_REMEDY}"
            )
        if not comparison.begins_as_fitted(site.name) and not (comparison.alone and is_new_gap.any()):
            remedy = (
                f"keep the fitted inputs, or for the next row of another series pass NaN and alone=True, or {_REMEDY}"
            )
            check_simulated(matched.model, matched.layout, [site.name], remedy)


def _reads_other_rows(model: Model, layout: Layout, site: Site) -> bool:
    """Move the outcomes about among half of the events, and then among the rest. The other events must not notice.

    That keeps the mean and the spread of the outcomes, so a body may scale by those.
    """
    if not site.batch_ndim:
        return False
    sources = [each for each in layout.of_kind("observe").values() if each.shape[1:] == site.shape[1:] and each.shape]
    for name, column in _outcome_columns(model, layout, sources).items():
        values = arguments.as_array(column)
        event_axes = tuple(range(site.batch_ndim, len(site.shape)))
        events = values.reshape(-1, *site.shape[site.batch_ndim :])
        for half in np.array_split(np.random.default_rng(0).permutation(len(events)), 2):
            places = np.arange(len(events))
            places[half] = np.roll(half, 1)
            moved = events[places].reshape(values.shape)
            has_stayed = (moved == values)[-site.shape[0] :].all(event_axes)  # a lag leaves out the first rows
            if has_stayed.shape == site.batch_shape and _changes(model, layout, site, name, moved, has_stayed):
                return True
    return False


def _reads_gaps(model: Model, layout: Layout, site: Site, gaps: np.ndarray) -> bool:
    for name, column in _outcome_columns(model, layout, [site]).items():
        filled = arguments.as_array(column).astype(float)
        filled[len(filled) - len(gaps) :][gaps] = np.nanmax(np.append(filled, 1))
        if _changes(model, layout, site, name, filled, np.ones(site.shape, bool)):
            return True
    return False


def _changes(model: Model, layout: Layout, site: Site, name: str, values: np.ndarray, where: np.ndarray) -> bool:
    """Whether the distribution of the flagged entries of a site changes when a column has other values."""
    before = _probe(model, layout)([site.name])[site.name]
    try:
        after = _probe(_with_values(model, name, values), layout)([site.name])[site.name]
    except BodyError:  # it has not been seen to stay
        return True
    for old, new in zip(before, after, strict=True):
        if old.shape != new.shape:
            return True
        is_other = ~np.isclose(old, new, equal_nan=True)
        by_entry = is_other.shape[: where.ndim] == where.shape
        if is_other[where].any() if by_entry else is_other.any() and where.any():
            return True
    return False


def _outcome_columns(model: Model, layout: Layout, sites: list[Site]) -> dict[str, Value]:
    """The columns that these outcomes are made from: an outcome ends as they do, by rank, and changes with them."""
    found = {}
    for name, column in arguments.columns_of(model).items():
        values = arguments.as_array(column)
        for site in sites if values.dtype.kind in "biuf" and values.size else ():
            end = values[-site.shape[0] :]
            if not isinstance(site.value, np.ndarray) or end.shape != site.shape:
                continue
            is_equal = np.array_equal(end, site.value, equal_nan=True)
            is_alike = np.array_equal(_ranks(end), _ranks(site.value))
            if is_equal or (is_alike and _feeds(model, layout, name, values, site)):
                found[name] = column
    return found


def _feeds(model: Model, layout: Layout, name: str, values: np.ndarray, site: Site) -> bool:
    try:
        other = _probe(_with_values(model, name, np.roll(values, 1)), layout)
    except BodyError:  # as a solver refuses times that are out of order
        return False
    return not other.agrees(_probe(model, layout), site.name + VALUE)


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _with_values(model: Model, name: str, values: np.ndarray) -> Model:
    return arguments.with_columns(model, {name: partial(arguments.like, values=values)})


def _probe(model: Model, layout: Layout) -> Probe:
    """At a point within the parameters' supports, which is the same for the same layout, as are the constants."""
    graph = layout.graph
    generator = np.random.default_rng(0)
    point = [generator.uniform(-1, 1, graph.types[variable].shape) for variable in graph.inputs]
    values = host.evaluate(graph.only({name: graph.outputs[name].value for name in layout.coordinates}), point)
    constants = {name: site.value for name, site in layout.of_kind("constant").items()}
    frozen = model._context.frozen or Frozen(layout.dimensions.labels, constants, {}, {})
    model = model._under(frozen=frozen, is_shuffled=True)
    return Probe(model, brief_layout(model, layout.is_traceable), values)
