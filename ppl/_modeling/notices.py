"""Tell the user what was decided about their data."""

import numpy as np

from ppl._errors import quoted, some, warn
from ppl._modeling.dimensions import Dimensions, lookalikes
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout
from ppl._modeling.times import long_steps


def notify(layout: Layout, *, is_fitted: bool = True) -> None:
    """Some of it matters only if the data is to be fitted."""
    for site in layout.sites.values() if is_fitted else ():
        _of_gaps(site, layout.dimensions)
        _of_order(site, layout.dimensions)
    if "sample" in layout.dimensions or "sample" in layout.of_kind("param", "observe", "deterministic"):
        warn(
            'ArviZ stacks chains and draws into a dimension named "sample", so az.extract and some plots will fail '
            'on this model\'s own dimension or site of that name; rename it, for example to "specimen"'
        )
    for name, dimension in layout.dimensions.items():
        if dimension.labels is not None and (groups := lookalikes(dimension.labels)):
            warn(
                f'dimension "{name}": labels that differ only by case or outer spaces count as separate '
                f"groups: {some(groups)}; if they are the same, clean them with .str.strip().str.lower()"
            )


def _of_gaps(site: Site, dimensions: Dimensions) -> None:
    if site.kind == "observe" and 0 in site.shape:
        warn(f"{site.where} has no rows, so it tells the fit nothing; check any filter on the data")
    if site.missing is not None and site.completed is None:
        warn(
            f"{site.where}: {site.missing.sum()} of {site.missing.size} values are missing and are left "
            "out of the likelihood; ppl.posterior_predictive fills them in"
        )
    if site.time_axis and site.dims:
        times = dimensions[dim := site.dims[site.time_axis]].labels
        if times is not None and (is_long := long_steps(times)).any():
            warn(
                f'{site.where}: the labels of "{dim}" skip some times, first after {quoted(times[:-1][is_long])[0]}, '
                "and each gap counts as one step; list every time, with NaN for an outcome that is missing"
            )


def _of_order(site: Site, dimensions: Dimensions) -> None:
    for index in site.indexes:
        dim = dimensions.alike(index)
        if dim and dimensions[dim].has_names and (np.diff(dimensions.places(index, dim)) < 0).any():
            warn(
                f'{site.where} goes by position, but its own labels are those of "{dim}" in another order; '
                "put it in that order with .reindex, or declare its order with ppl.dim"
            )
