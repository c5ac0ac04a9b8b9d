"""Line a fit's draws up with a model that may have other rows, and other groups in another order."""

from typing import Any, NamedTuple

import numpy as np

from ppl import _arrays as arrays
from ppl._errors import ModelError, some
from ppl._modeling.dimensions import extended, positions
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model
from ppl._results.fit import SAMPLE, Groups, axes


class Matched(NamedTuple):
    layout: Layout
    values: dict[str, np.ndarray]  # of every parameter, with chains and draws on one first axis
    unseen: dict[str, np.ndarray]  # the elements of parameters that belong to labels the fit has not met


def match(model: Model, groups: Groups, where: str, *, allow_new: bool) -> Matched:
    data = [groups[name] for name in ("constant_data", "observed_data") if name in groups]
    coords = {
        str(dim): group[dim].values
        for group in [*data, groups["posterior"]]
        for dim in group.indexes
        if dim not in SAMPLE
    }
    # Where it can, `index` keeps the fitted levels, so that a body which uses them all (a - a.mean(), a[0])
    # still sees them all. It cannot if the model has data with one entry for each level.
    with_data = {dim for group in data for variable in group.data_vars.values() for dim in variable.dims}
    fitted = {dim: arrays.labels(labels, f'the fit\'s dimension "{dim}"') for dim, labels in coords.items()}
    layout = model._layout(levels={dim: labels for dim, labels in fitted.items() if dim not in with_data})

    params = layout.of_kind("param")
    if absent := [name for name in params if name not in groups["posterior"]]:
        raise ModelError(
            f"{where}: the fit has no draws of {some(map(repr, absent))}; fit this model, and if you pass keep=, "
            "keep every parameter"
        )
    sources = {}
    carried = {dim for site in params.values() for dim in site.dims or ()}
    for dim, dimension in layout.dimensions.items():
        if dimension.labels is None or dim not in fitted or not (dim in carried or dimension.is_indexed):
            continue
        extended(fitted[dim], dimension.labels, dim)  # refuses labels of another type
        sources[dim] = found = positions(dimension.labels, fitted[dim])
        if (found < 0).any() and not allow_new:
            raise ModelError(
                f'{where}: the fit has not seen {some(map(repr, dimension.labels[found < 0].tolist()))} in "{dim}"; '
                'correct the label, or draw new groups from their population with predict(…, new_levels="sample")'
            )
        if dim not in carried and not np.array_equal(found, np.arange(len(fitted[dim]))):
            raise ModelError(
                f'{where}: the labels of "{dim}" differ from the fit\'s, but no parameter has that dimension, so '
                f'none can be matched by label; give those it indexes dims="{dim}"'
            )
    lined_up = {
        name: _line_up(site, groups["posterior"][name], sources, layout, where)
        for name, site in params.items()
    }
    values = {name: value for name, (value, _) in lined_up.items()}
    return Matched(layout, values, {name: unseen for name, (_, unseen) in lined_up.items() if unseen.any()})


def _line_up(
    site: Site, draws: Any, sources: dict[str, np.ndarray], layout: Layout, where: str
) -> tuple[np.ndarray, np.ndarray]:
    names = axes(site.name, len(site.shape), layout)
    if not set(SAMPLE) <= set(draws.dims):
        raise ModelError(
            f"{where}: the draws of {site.name!r} lack a chain or draw dimension; select with a list: chain=[0]"
        )
    values = draws.transpose(*SAMPLE, *(names if set(names) <= set(draws.dims) else ()), ...).values
    values, unseen = (
        values.reshape(values.shape[0] * values.shape[1], *values.shape[2:]),
        np.zeros(site.shape, bool),
    )
    for axis, dim in enumerate(names):
        if dim in sources and dim in draws.dims:
            values = values.take(np.maximum(sources[dim], 0), axis + 1)
            unseen[(slice(None),) * axis + (sources[dim] < 0,)] = True
    if values.shape[1:] != site.shape:
        raise ModelError(
            f"{where}: {site.where} has shape {site.shape} here but {values.shape[1:]} in the fit; give it dims= "
            "with labels, from ppl.index or ppl.dim, so that its entries can be matched"
        )
    return values, unseen
