"""Line a fit's draws up with a model that may have other rows, and other groups in another order."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl import _arrays as arrays
from ppl._errors import ModelError, quoted, some, warn
from ppl._modeling.dimensions import positions
from ppl._modeling.discovery import Variation
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model
from ppl._modeling.replay import Unseen
from ppl._modeling.times import skips_times
from ppl._results.constants import KeptConstants
from ppl._results.fit import SAMPLE, Groups, axes, fitted_data, fitted_groups
from ppl._results.provenance import Provenance, table_columns

_SKIPPED = "they skip some times, and each would count as one step; list every time up to the last"


class Matched(NamedTuple):
    model: Model  # with the columns of its tables in the fitted order
    variation: Variation
    layout: Layout
    provenance: Provenance | None
    values: dict[str, np.ndarray]  # of the parameters that are not to be drawn, with chains and draws on one first axis
    unseen: dict[str, Unseen]
    dims: dict[str, list[str | None]]  # the labelled dimension that each axis of each parameter follows
    sources: dict[str, np.ndarray]  # where each label of those stands in the fit, or −1
    counts: dict[str, int]  # how many labels each has in the fit
    own: list[str]  # the discrete parameters that have a value for each row, and so need none from the fit
    extended: list[str]  # the series that go on past their fitted ends
    is_typical: bool


class _Labels:
    """The labels that a fit knows, and what may be done with others."""

    def __init__(self, groups: Groups, where: str, allow_new: bool) -> None:
        data = list(fitted_groups(groups).values())[::-1]
        self.fitted = {
            str(dim): arrays.labels(group[dim].values, f'the fit\'s dimension "{dim}"')
            for group in [*data, groups["posterior"]]
            for dim in group.indexes
            if dim not in SAMPLE
        }
        self._with_data = {dim for group in data for variable in group.data_vars.values() for dim in variable.dims}
        self._with_draws = {dim for variable in groups["posterior"].data_vars.values() for dim in variable.dims}
        self._where, self._allow_new = where, allow_new
        self.recoded: set[str] = set()  # the dimensions whose codes are not those that the new data alone would give

    def sources(self, dim: str, labels: np.ndarray, may_be_new: bool = False) -> np.ndarray:
        """Where each label stands in the fit, or −1 if it is new and that is allowed."""
        fitted = self.fitted[dim]
        kinds = {"number" if each.dtype.kind in "biufO" else each.dtype.kind for each in (fitted, labels) if len(each)}
        if len(kinds) > 1:
            raise ModelError(
                f'{self._where}: the fit has labels like {quoted(fitted[:1])[0]} in "{dim}", but the new data has '
                f"{quoted(labels[:1])[0]}; convert the new column to the type that was fitted"
            )
        found = positions(labels, fitted, f'{self._where}: "{dim}"')
        if (found < 0).any() and not (self._allow_new or may_be_new):
            raise ModelError(
                f'{self._where}: the fit has not seen {some(quoted(labels[found < 0]))} in "{dim}"; '
                'correct the label, or draw new groups from their population with predict(…, new_levels="sample")'
            )
        return found

    def levels(self, dim: str, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The fitted levels and then the new, so that a body which uses them all (a.mean(), a[0]) sees them all.

        That cannot be done if the model has data with one entry for each level.
        """
        if dim not in self.fitted or dim in self._with_data:
            return labels
        if not self._allow_new or dim not in self._with_draws:  # a column may list categories that no row uses
            labels = labels[np.isin(labels, rows) | (positions(labels, self.fitted[dim]) >= 0)]
        new = labels[self.sources(dim, labels) < 0]
        if len(new) and dim not in self._with_draws:
            raise self.unmatched(dim)
        if not np.array_equal(labels, self.fitted[dim]):
            self.recoded.add(dim)
        return arrays.labels([*self.fitted[dim], *new], self._where) if len(new) else self.fitted[dim]

    def unmatched(self, dim: str) -> ModelError:
        return ModelError(
            f'{self._where}: the labels of "{dim}" differ from the fit\'s, but no parameter has that dimension, so '
            f'none can be matched by label; give those it indexes dims="{dim}"'
        )


def with_constants(model: Model, groups: Groups, where: str) -> tuple[Layout, Variation]:
    """For a model that takes nothing from a fit but its constants."""
    constants = KeptConstants.of(groups, where)
    layout = model._layout(variation := Variation(constants=constants))
    if "posterior" not in groups:
        return layout, variation
    fitted, provenance = _Labels(groups, where, True).fitted, Provenance.read(groups["posterior"])
    labelled = {
        dim: each.labels for dim, each in layout.dimensions.items() if each.labels is not None and dim in fitted
    }
    sources = {dim: positions(labels, fitted[dim]) for dim, labels in labelled.items()}
    if moved := constants.moved(layout, provenance, sources, {dim: len(fitted[dim]) for dim in sources}):
        layout = model._layout(variation := Variation(constants=moved))
    return layout, variation


def match(model: Model, groups: Groups, where: str, *, new_levels: str = "error", scored: bool = False) -> Matched:
    """`scored` says that the outcomes will be, and so must be there."""
    if not isinstance(new_levels, str) or new_levels not in ("error", "sample", "typical"):
        raise ModelError(f'new_levels must be "error", "sample" or "typical", not {new_levels!r}')
    allow_new, constants = new_levels != "error", KeptConstants.of(groups, where)
    labels, provenance = _Labels(groups, where, allow_new), Provenance.read(groups["posterior"])
    discover, variation = (
        Model._scored_layout if scored else Model._layout,
        Variation(labels.levels, constants=constants),
    )
    with constants.lacking_new_levels(allow_new):
        layout = discover(model, variation)
    if provenance and (orders := _column_orders(model, layout, provenance, labels, where)):
        model = model._with_arguments(
            lambda n, value: arrays.with_column_order(value, orders.get(f"the argument {n}", ()))
        )
        columns = {name: orders[site.where] for name, site in layout.sites.items() if site.where in orders}
        layout = discover(model, variation := Variation(labels.levels, columns, constants=constants))
    own = [name for name in provenance.own if name in layout.summed] if provenance else []
    own = own if not own or layout.reading.are_apart(own) else []
    params = {name: site for name, site in layout.of_kind("param").items() if _is_needed(site, own, layout, groups)}
    if absent := [name for name in params if name not in groups["posterior"]]:
        raise ModelError(
            f"{where}: the fit has no draws of {some(map(repr, absent))}; fit this model, and if you pass keep=, "
            "keep every parameter"
        )
    dims = {name: _followed(site, layout, provenance, labels) for name, site in params.items()}
    sources, carried = {}, {dim for each in dims.values() for dim in each}
    given = {dim for site in layout.of_kind("fixed").values() for dim in site.dims or ()} - carried
    for dim, dimension in layout.dimensions.items():
        if dimension.labels is None or dim not in labels.fitted:
            continue
        if dim in given and provenance:  # its parameters are fixed, and so bring their own values
            sources[dim] = labels.sources(dim, dimension.labels, may_be_new=True)
        elif dim in carried or dimension.is_indexed:
            by_row = [name in own or bool(params[name].imputes) for name in params if dim in dims[name]]
            sources[dim] = labels.sources(dim, dimension.labels, may_be_new=bool(by_row) and all(by_row))
            if dim not in carried and not np.array_equal(sources[dim], np.arange(len(labels.fitted[dim]))):
                raise labels.unmatched(dim)
    _check_group_data(layout, groups, labels, where)
    _check_fixed(layout, groups, sources, where)
    counts = {dim: len(labels.fitted[dim]) for dim in sources}
    if moved := constants.moved(layout, provenance, sources, counts):
        layout = discover(model, variation := replace(variation, constants=moved))
    values, unseen, extended = {}, {}, []
    for name, site in params.items():
        draws = groups["posterior"][name]
        unnamed = provenance.carried.get(name, ()) if provenance else ()
        followed = [dim if dim in draws.dims or dim in unnamed else None for dim in dims[name]]
        for each, size in zip(followed, draws.transpose(*SAMPLE, ..., missing_dims="ignore").shape[2:], strict=False):
            if each in sources and each not in draws.dims and size != len(labels.fitted[each]):
                raise ModelError(
                    f'{where}: the fit was cut along "{each}", which {site.where} carries without naming it; '
                    "pass the whole fit"
                )
        places = [sources.get(dim or "") for dim in followed]
        if allow_new and site.time_axis and places[site.time_axis] is None and draws.ndim == 2 + len(places):
            times, fitted = np.arange(site.shape[site.time_axis]), draws.transpose(*SAMPLE, ...).shape[site.time_axis]
            places[site.time_axis] = np.where(times < fitted, times, -1) if len(times) > fitted else None
            extended += [name] * (len(times) > fitted)
        values[name], unseen[name] = _line_up(site, draws, places, layout, where)
        for axis in unseen[name] if layout.graph.outputs[name].ties is not None else ():
            if (along := followed[axis]) and axis >= len(site.shape) + (site.time_axis or -1):
                _check_extension(
                    site, along, sources[along], labels.fitted[along], layout.dimensions[along].labels, where
                )
    for site in (site for site in layout.of_kind("observe").values() if site.time_axis and site.dims):
        _check_steps(site, layout, labels, where)
    unseen = {name: flags for name, flags in unseen.items() if flags}
    found = values, unseen, dims, sources, counts, own, extended
    return Matched(model, variation, layout, provenance, *found, new_levels == "typical")


def _is_needed(site: Site, own: list[str], layout: Layout, groups: Groups) -> bool:
    """Whether a parameter is to take the fit's draws. Those that belong to other rows are drawn afresh."""
    posterior = groups["posterior"]
    if not site.imputes and site.name not in own:
        return True
    owner = layout.sites[site.imputes or site.name]
    if owner.dims and all(layout.dimensions[dim].labels is not None for dim in owner.dims[:1]):
        return site.name in posterior
    if not site.imputes:
        return site.name in posterior and posterior[site.name].shape[2:] == site.shape
    return np.array_equal(fitted_data(groups)[0].get(site.imputes, []), owner.value, equal_nan=True)


def _check_extension(site: Site, dim: str, sources: np.ndarray, fitted: np.ndarray, labels: Any, where: str) -> None:
    """New entries of a process are drawn given the fitted ones, so those must all be there, and a series' in place."""
    problem = None
    if (sources >= 0).sum() < len(fitted):
        problem = "some fitted ones are not there; list the old and the new together"
    elif site.time_axis and not np.array_equal(sources[: len(fitted)], np.arange(len(fitted))):
        problem = "they do not all come after the fitted ones; to fill in a time, declare it before fitting"
    elif site.time_axis and skips_times(fitted, labels):
        problem = _SKIPPED
    if problem:
        raise ModelError(f'{where}: {site.where} has new labels in "{dim}", but {problem}')


def _check_steps(site: Site, layout: Layout, labels: _Labels, where: str) -> None:
    assert site.dims is not None
    assert site.time_axis is not None
    times, fitted = layout.dimensions[dim := site.dims[site.time_axis]].labels, labels.fitted.get(dim)
    if (
        times is not None
        and fitted is not None
        and np.array_equal(times[:1], fitted[:1])
        and skips_times(fitted, times)
    ):
        raise ModelError(f'{where}: {site.where} has new labels in "{dim}", but {_SKIPPED}')


def _followed(site: Site, layout: Layout, provenance: Provenance | None, labels: _Labels) -> list[str | None]:
    """For each axis, its own dimension if that has labels, else the one that it was found to carry in the fit."""

    def is_labelled(dim: str | None) -> bool:
        return dim in labels.fitted and dim in layout.dimensions and layout.dimensions[dim].labels is not None

    blank: list[str | None] = [None] * len(site.shape)
    found = provenance.carried.get(site.name, blank) if provenance else blank
    pairs = zip(site.dims or blank, found if len(found) == len(blank) else blank, strict=True)
    return [next(filter(is_labelled, pair), None) for pair in pairs]


def _column_orders(
    model: Model, layout: Layout, provenance: Provenance, labels: _Labels, where: str
) -> dict[str, list[str]]:
    """The fitted order, for each table whose columns are in another and that no dimension's labels stand for."""
    followed = {dim for site in layout.of_kind("param").values() for dim in _followed(site, layout, provenance, labels)}
    moved = [
        dimension.labels
        for dim, dimension in layout.dimensions.items()
        if dim in followed and dimension.labels is not None and not np.array_equal(dimension.labels, labels.fitted[dim])
    ]
    orders = {}
    for table, columns in table_columns(model, layout).items():
        fitted = provenance.columns.get(table, columns)
        is_site = not table.startswith("the argument")
        site_dims = next((site.dims or () for site in layout.sites.values() if site.where == table), ())
        if any(set(each.astype(str)) <= set(columns) for each in moved) or (moved and followed & set(site_dims[1:])):
            continue
        if [name for name in columns if name in fitted] != [name for name in fitted if name in columns]:
            orders[table] = fitted
        if len(columns) == len(fitted) and set(columns) != set(fitted) and (is_site or _is_matrix(columns, layout)):
            warn(
                f"{where}: {table} has the columns {some(n for n in columns if n not in fitted)} in place of the fit's "
                f"{some(n for n in fitted if n not in columns)}, and they are matched by position; if they are not "
                "the same, use df.reindex(columns=…) with the fitted ones"
            )
    return orders


def _is_matrix(columns: list[str], layout: Layout) -> bool:
    """Whether the body may use a table whole, and not column by column."""
    return any(array.ndim == 2 and len(columns) in array.shape for array in layout.graph.constants.values())


def _check_group_data(layout: Layout, groups: Groups, labels: _Labels, where: str) -> None:
    """New data can line up with the codes by an accident of length, where no label says that it should."""
    fitted: Any = fitted_groups(groups).get("constant_data", {})
    for name, site in layout.of_kind("data").items():
        if site.dims is not None or name not in fitted or np.array_equal(fitted[name], site.value):
            continue
        for dim in labels.recoded:
            if fitted[name].shape[:1] == (len(labels.fitted[dim]),):
                raise ModelError(
                    f'{where}: {site.where} may have one entry for each "{dim}", whose labels are not in the fitted '
                    f'order; give it dims="{dim}" if so, and otherwise the name of its own dimension'
                )


def _check_fixed(layout: Layout, groups: Groups, sources: dict[str, np.ndarray], where: str) -> None:
    """The values that were fixed for the fit, given again with no labels, would pass to other groups."""
    fitted = fitted_data(groups)[1]
    for name, site in layout.of_kind("fixed").items():
        for axis, dim in enumerate(site.dims or ()):
            is_repeated = dim in sources and name in fitted and np.array_equal(fitted[name], site.value)
            if is_repeated and not np.array_equal(site.value.take(np.maximum(sources[dim], 0), axis), site.value):
                raise ModelError(
                    f'{where}: {site.where} is fixed to the values that it had in the fit, but the labels of "{dim}" '
                    "are not in their fitted places; give them as a Series with those labels"
                )


def _line_up(
    site: Site, draws: Any, sources: list[np.ndarray | None], layout: Layout, where: str
) -> tuple[np.ndarray, Unseen]:
    """`sources` has, for each axis that follows labels, where they stand in the fit."""
    names = axes(site.name, len(site.shape), layout)
    if not set(SAMPLE) <= set(draws.dims):
        raise ModelError(
            f"{where}: the draws of {site.name!r} lack a chain or draw dimension; select with a list: chain=[0]"
        )
    values = draws.transpose(*SAMPLE, *(names if set(names) <= set(draws.dims) else ()), ...).values
    values, unseen = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:]), {}
    for axis, places in enumerate(sources):
        if places is not None and values.ndim == 1 + len(sources):
            values = values.take(np.maximum(places, 0), axis + 1)
            if (places < 0).any():
                unseen[axis] = places < 0
    if values.shape[1:] != site.shape:
        raise ModelError(
            f"{where}: {site.where} has shape {site.shape} here but {values.shape[1:]} in the fit; give it dims= "
            "with labels, from ppl.index or ppl.dim, so that its entries can be matched"
            + (', or let the series go on with new_levels="sample"' if site.time_axis else "")
        )
    return values, unseen
