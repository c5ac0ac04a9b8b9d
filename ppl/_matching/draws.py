"""A fit's draws of each parameter, and where each entry of the model's own parameter stands among them."""

from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import SAMPLE, axes
from ppl._fit.record import FIRST, ROWS
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._matching.fitted_rows import Comparison
from ppl._matching.probing import Axis, followed, labelled_axes, leading
from ppl._utils.errors import ModelError, some

if TYPE_CHECKING:
    from xarray import Dataset


def draws_of(posterior: "Dataset", layout: Layout) -> dict[str, np.ndarray | None]:
    """The draws of each parameter, on one first axis. An imputed value needs none, as the fit may have had no gap."""
    parameters = layout.of_kind("param")
    if absent := [name for name, site in parameters.items() if name not in posterior and not site.imputes]:
        # A formula's parameter is kept in other terms, and a user knows only those.
        sources = (each for name in absent for each in getattr(parameters[name].restatement, "sources", [name]))
        lacking = some(repr(name) for name in dict.fromkeys(sources) if name not in posterior)
        raise ModelError(
            f"the fit has no draws of {lacking}; fit this model, and if you pass keep=, keep every parameter"
        )
    return {name: _flat(site, posterior, layout) if name in posterior else None for name, site in parameters.items()}


def _flat(site: Site, posterior: "Dataset", layout: Layout) -> np.ndarray:
    draws = posterior[site.name]
    if not set(SAMPLE) <= set(draws.dims) or not all(draws.sizes[dim] for dim in SAMPLE):
        raise ModelError("the fit has no draws, or lacks a chain or draw dimension; select with a list: chain=[0]")
    if draws.ndim != len(SAMPLE) + len(site.shape):
        raise _other_shape(site, draws.shape[len(SAMPLE) :])
    names = axes(site.name, len(site.shape), layout)
    values = draws.transpose(*SAMPLE, *(names if set(names) <= set(draws.dims) else ()), ...).values
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def keeps_rows(site: Site, comparison: Comparison) -> bool:
    """Whether a parameter of unlabelled rows has the fitted entries: in the fitted data, or at a series' start."""
    linked = {key for extent in comparison.verdict.extents if extent.is_rows for key in extent.causes}
    is_series = not comparison.alone and not linked.isdisjoint([site.name, *comparison.layout.likelihoods])
    return comparison.is_fitted or (is_series and not site.imputes and site.name not in comparison.layout.discrete)


def along_fit(site: Site, draws: np.ndarray | None, comparison: Comparison) -> list[Axis | None]:
    """Where each entry of a parameter stands in the fit, axis by axis. None is for an axis that stays as it is."""
    if draws is None:
        return [leading(0, site.shape[0]), *[None] * (len(site.shape) - 1)]
    layout = comparison.layout
    known = comparison.verdict.follows.get(site.name) or [None] * len(site.shape)
    unlabelled = [ROWS, *comparison.verdict.numbered]
    if site.imputes and site.dims:
        rows = (layout.sites[site.imputes].dims or [ROWS])[0]
        unlabelled += [site.dims[0]] if rows in unlabelled or rows not in layout.dimensions.labels else []
    labelled = [_as_new(axis, comparison) for axis in labelled_axes(layout, comparison.labels, unlabelled)]
    found = followed(site, draws.shape[1:], labelled, known)
    # Rows that no trial could cut have grown if an outcome has.
    grown = [(comparison.observed[each.name].shape[:1], each.shape[:1]) for each in comparison.outcomes]
    for number, (old, new, carried) in enumerate(zip(draws.shape[1:], site.shape, known, strict=True)):
        if found[number] is not None:
            continue
        is_series = number - len(site.shape) == site.time_axis
        is_longer = old < new and (is_series or (((old,), (new,)) in grown and keeps_rows(site, comparison)))
        if carried in unlabelled or (site.dims and site.dims[number] in unlabelled):
            found[number] = leading(old, new) if keeps_rows(site, comparison) else Axis(ROWS, old, np.full(new, -1))
        elif is_longer:
            found[number] = leading(old, new)
        elif old > new and carried == FIRST:
            found[number] = leading(old, new, FIRST)
        elif old != new:
            raise _other_shape(site, draws.shape[1:])
    return found


def _as_new(axis: Axis, comparison: Comparison) -> Axis:
    """An axis along which a category that no fitted row had is new, if some row has it now."""
    dimension = comparison.layout.dimensions[axis.name]
    is_new = np.isin(axis.places, comparison.record.unused.get(axis.name, ())) & dimension.is_used
    return axis._replace(places=np.where(is_new, -1, axis.places))


def in_new_order(draws: np.ndarray, along: list[Axis | None]) -> np.ndarray:
    """The draws along the model's axes, with any of them in the place of a new entry."""
    for number, axis in enumerate(along):
        if axis and not np.array_equal(axis.places, np.arange(axis.size)):
            draws = draws.take(np.maximum(axis.places, 0), number + 1)
    return draws


def _other_shape(site: Site, fitted: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"{site.where} has shape {site.shape} here but {fitted} in the fit; give it dims= with labels, from ppl.index "
        "or ppl.dim, so that its entries can be matched"
    )
