"""Line a fit's draws up with a model that may have other rows, and other groups in another order."""

from typing import Any, NamedTuple

import numpy as np

from ppl import _arrays as arrays
from ppl._errors import ModelError, some, warn
from ppl._modeling.dimensions import positions
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model
from ppl._modeling.replay import Unseen
from ppl._results.fit import SAMPLE, Groups, axes


class Matched(NamedTuple):
    layout: Layout
    values: dict[str, np.ndarray]  # of every parameter, with chains and draws on one first axis
    unseen: dict[str, Unseen]


class _Labels:
    """The labels that a fit knows, and what may be done with others."""

    def __init__(self, groups: Groups, where: str, allow_new: bool) -> None:
        data = [groups[name] for name in ("constant_data", "observed_data") if name in groups]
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

    def sources(self, dim: str, labels: np.ndarray) -> np.ndarray:
        """Where each label stands in the fit, or −1 if it is new and that is allowed."""
        fitted = self.fitted[dim]
        if (
            len({"number" if each.dtype.kind in "biuf" else each.dtype.kind for each in (fitted, labels) if len(each)})
            > 1
        ):
            raise ModelError(
                f'{self._where}: the fit has labels like {fitted[0]!r} in "{dim}", but the new data has '
                f"{labels[0]!r}; convert the new column to the type that was fitted"
            )
        found = positions(labels, fitted)
        if (found < 0).any() and not self._allow_new:
            raise ModelError(
                f'{self._where}: the fit has not seen {some(map(repr, labels[found < 0].tolist()))} in "{dim}"; '
                'correct the label, or draw new groups from their population with predict(…, new_levels="sample")'
            )
        return found

    def levels(self, dim: str, labels: np.ndarray) -> np.ndarray:
        """The fitted levels and then the new, so that a body which uses them all (a.mean(), a[0]) sees them all.

        That cannot be done if the model has data with one entry for each level.
        """
        if dim not in self.fitted or dim in self._with_data:
            return labels
        new = labels[self.sources(dim, labels) < 0]
        if len(new) and dim not in self._with_draws:
            raise self.unmatched(dim)
        if not np.array_equal(labels, self.fitted[dim]):
            self.recoded.add(dim)
        return np.concatenate([self.fitted[dim], new]) if len(new) else self.fitted[dim]

    def unmatched(self, dim: str) -> ModelError:
        return ModelError(
            f'{self._where}: the labels of "{dim}" differ from the fit\'s, but no parameter has that dimension, so '
            f'none can be matched by label; give those it indexes dims="{dim}"'
        )


def match(model: Model, groups: Groups, where: str, *, allow_new: bool) -> Matched:
    labels = _Labels(groups, where, allow_new)
    layout = model._layout(levels=labels.levels)
    params = layout.of_kind("param")
    if absent := [name for name in params if name not in groups["posterior"]]:
        raise ModelError(
            f"{where}: the fit has no draws of {some(map(repr, absent))}; fit this model, and if you pass keep=, "
            "keep every parameter"
        )
    sources, carried = {}, {dim for site in params.values() for dim in site.dims or ()}
    for dim, dimension in layout.dimensions.items():
        if dimension.labels is not None and dim in labels.fitted and (dim in carried or dimension.is_indexed):
            sources[dim] = labels.sources(dim, dimension.labels)
            if dim not in carried and not np.array_equal(sources[dim], np.arange(len(labels.fitted[dim]))):
                raise labels.unmatched(dim)
    _check_changed_data(layout, groups, labels, where)
    lined_up = {
        name: _line_up(site, groups["posterior"][name], sources, layout, where) for name, site in params.items()
    }
    values = {name: value for name, (value, _) in lined_up.items()}
    return Matched(layout, values, {name: unseen for name, (_, unseen) in lined_up.items() if unseen})


def _check_changed_data(layout: Layout, groups: Groups, labels: _Labels, where: str) -> None:
    """New data can line up with the draws by an accident of length, where no label says that it should."""
    of_outcomes, of_params = (
        {dim for site in layout.of_kind(kind).values() for dim in site.dims or ()} for kind in ("observe", "param")
    )
    for name, site in layout.of_kind("data").items():
        old = groups["constant_data"].get(name) if "constant_data" in groups else None
        if old is None or np.array_equal(old, site.value):
            continue
        for dim in labels.recoded if site.dims is None else ():
            if old.shape[:1] == (len(labels.fitted[dim]),):
                raise ModelError(
                    f'{where}: {site.where} may have one entry for each "{dim}", whose labels are not in the fitted '
                    f'order; give it dims="{dim}" if so, and otherwise the name of its own dimension'
                )
        for dim in of_outcomes & of_params & set(site.dims or ()):
            if layout.dimensions[dim].labels is None and old.shape == site.shape:
                warn(
                    f'{where}: {site.where} has changed, but "{dim}" has no labels, so each row takes the parameters '
                    f'of the fitted row in its place; if the rows are new, label them with ppl.dim("{dim}", ids)'
                )


def _line_up(
    site: Site, draws: Any, sources: dict[str, np.ndarray], layout: Layout, where: str
) -> tuple[np.ndarray, Unseen]:
    names = axes(site.name, len(site.shape), layout)
    if not set(SAMPLE) <= set(draws.dims):
        raise ModelError(
            f"{where}: the draws of {site.name!r} lack a chain or draw dimension; select with a list: chain=[0]"
        )
    values = draws.transpose(*SAMPLE, *(names if set(names) <= set(draws.dims) else ()), ...).values
    values, unseen = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:]), {}
    for axis, dim in enumerate(names):
        if dim in sources and dim in draws.dims:
            values = values.take(np.maximum(sources[dim], 0), axis + 1)
            if (sources[dim] < 0).any():
                unseen[axis] = sources[dim] < 0
    if values.shape[1:] != site.shape:
        raise ModelError(
            f"{where}: {site.where} has shape {site.shape} here but {values.shape[1:]} in the fit; give it dims= "
            "with labels, from ppl.index or ppl.dim, so that its entries can be matched"
        )
    return values, unseen
