"""A fit's draws of each parameter, and where each entry of the model's own parameter stands among them.

An axis *follows* what it has an entry for: a dimension, the unlabelled rows (`ROWS`), or codes that the model makes
itself (`FIRST`). The *verdict* notes that, and has a *cause* for each site whose rows depend on each other. It comes
from *trials*, which are runs of the model on some of its rows.
"""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ppl._fit.fit import SAMPLE, axes
from ppl._fit.record import FIRST, ROWS
from ppl._fit.replaying import count_draws
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._matching.fitted_rows import Comparison
from ppl._matching.probing import Axis, followed, labelled_axes, leading
from ppl._utils.arrays import Shape
from ppl._utils.errors import ModelError, some

if TYPE_CHECKING:
    from xarray import Dataset

# By parameter, with chains and draws on one first axis. An imputed value may have None, as the fit may have had no gap.
FittedDraws: TypeAlias = dict[str, np.ndarray | None]


def draws_of(posterior: "Dataset", layout: Layout) -> FittedDraws:
    """The draws of each of a model's parameters. A fit that lacks some is refused."""
    parameters = layout.of_kind("param")
    absent = [site for name, site in parameters.items() if name not in posterior and not site.imputes]
    if absent:
        # A formula's parameter is kept in other terms, and a user knows only those.
        shown = (name for site in absent for name in (site.restatement.sources if site.restatement else [site.name]))
        lacking = some(repr(name) for name in dict.fromkeys(shown) if name not in posterior)
        raise ModelError(
            f"the fit has no draws of {lacking}; fit this model, and if you pass keep=, keep every parameter"
        )
    return {name: _flat(site, posterior, layout) if name in posterior else None for name, site in parameters.items()}


def _flat(site: Site, posterior: "Dataset", layout: Layout) -> np.ndarray:
    """A parameter's draws on one first axis, and then along its own axes, however the fit has been transposed."""
    draws = posterior[site.name]
    count = count_draws(draws)
    if draws.ndim != len(SAMPLE) + len(site.shape):
        raise _other_shape(site, draws.shape[len(SAMPLE) :])
    names = axes(site.name, len(site.shape), layout)
    own_order = names if set(names) <= set(draws.dims) else ()
    values = draws.transpose(*SAMPLE, *own_order, ...).values
    return values.reshape(count, *values.shape[2:])


def keeps_rows(site: Site, comparison: Comparison) -> bool:
    """Whether a parameter with an entry for each unlabelled row keeps its fitted entries.

    It does on the fitted data. It also does on rows that depend on each other, since those must start with the fitted
    ones, unless the user passed `alone=True` or the parameter is new with each row.
    """
    if comparison.is_fitted:
        return True
    if comparison.alone or is_rows_own(site, comparison.layout):
        return False
    linked = {key for extent in comparison.verdict.extents if extent.is_rows for key in extent.causes}
    return not linked.isdisjoint([site.name, *comparison.layout.likelihoods])


def is_rows_own(site: Site, layout: Layout) -> bool:
    """Whether a parameter along the rows is new with each new row, as a row's class or its imputed value is."""
    return bool(site.imputes) or site.name in layout.discrete


def along_fit(site: Site, draws: np.ndarray | None, comparison: Comparison) -> list[Axis | None]:
    """Where each entry of a parameter stands in the fit, axis by axis. None is for an axis that stays as it is.

    With no draws, every entry is new. A change of length that nothing explains is refused.
    """
    if draws is None:
        return [leading(0, site.shape[0]), *[None] * (len(site.shape) - 1)]
    old_shape = draws.shape[1:]
    follows = comparison.verdict.follows.get(site.name) or [None] * len(site.shape)
    unlabelled = _unlabelled_dims(site, comparison)
    labelled = labelled_axes(comparison.layout, comparison.labels, unlabelled)
    found = followed(site, old_shape, [_with_unused_as_new(axis, comparison) for axis in labelled], follows)
    for number, (old, new) in enumerate(zip(old_shape, site.shape, strict=True)):
        if found[number] is not None:
            continue
        is_by_row = follows[number] in unlabelled or (site.dims and site.dims[number] in unlabelled)
        is_time = number - len(site.shape) == site.time_axis
        if is_by_row and keeps_rows(site, comparison):
            found[number] = leading(old, new)
        elif is_by_row:
            found[number] = Axis(ROWS, old, np.full(new, -1))
        elif old < new and (is_time or _has_grown_with_an_outcome(site, old, new, comparison)):
            found[number] = leading(old, new)
        elif old > new and follows[number] == FIRST:
            found[number] = leading(old, new, FIRST)
        elif old != new:
            raise _other_shape(site, old_shape)
    return found


def _unlabelled_dims(site: Site, comparison: Comparison) -> list[str]:
    """`ROWS`, and the dimensions whose labels do not identify a row, so that entries cannot be matched by them."""
    layout = comparison.layout
    names = [ROWS, *comparison.verdict.numbered]
    if site.imputes and site.dims:  # the gaps are labelled as the predictor's rows are
        rows = (layout.sites[site.imputes].dims or [ROWS])[0]
        if rows in names or rows not in layout.dimensions.labels:
            names.append(site.dims[0])
    return names


def _has_grown_with_an_outcome(site: Site, old: int, new: int, comparison: Comparison) -> bool:
    """Whether an outcome's rows also grew from `old` to `new`, and the parameter keeps its fitted entries.

    That identifies an axis as the rows where no trial could cut it.
    """
    grown = [each for each in comparison.outcomes if each.shape[:1] == (new,)]
    return any(comparison.observed[each.name].shape[:1] == (old,) for each in grown) and keeps_rows(site, comparison)


def _with_unused_as_new(axis: Axis, comparison: Comparison) -> Axis:
    """The axis, with each category marked as new that no fitted row had and that some row of this data has."""
    dimension = comparison.layout.dimensions[axis.name]
    is_new = np.isin(axis.places, comparison.record.unused.get(axis.name, ())) & dimension.is_used
    return axis._replace(places=np.where(is_new, -1, axis.places))


def in_new_order(draws: np.ndarray, along: list[Axis | None]) -> np.ndarray:
    """The draws along the model's axes. A new entry gets the first entry's draws, which only hold its place."""
    for number, axis in enumerate(along):
        if axis and not np.array_equal(axis.places, np.arange(axis.size)):
            draws = draws.take(np.maximum(axis.places, 0), number + 1)
    return draws


def _other_shape(site: Site, fitted: Shape) -> ModelError:
    return ModelError(
        f"{site.where} has shape {site.shape} here but {fitted} in the fit; give it dims= with labels, from ppl.index "
        "or ppl.dim, so that its entries can be matched"
    )
