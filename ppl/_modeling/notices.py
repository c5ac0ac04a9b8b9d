"""Tell the user what was decided about their data."""

from collections.abc import Hashable

from ppl._errors import quoted, some, warn
from ppl._labels import Labels, folded, kind_of
from ppl._modeling.dimensions import Dimensions
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout
from ppl._modeling.times import long_steps


def notify(layout: Layout, *, is_fitted: bool = True) -> None:
    """Some of it matters only if the data is to be fitted."""
    for site in layout.sites.values() if is_fitted else ():
        _of_gaps(site, layout.dimensions)
    if "sample" in layout.dimensions or "sample" in layout.of_kind("param", "observe", "deterministic"):
        warn(
            'ArviZ stacks chains and draws into a dimension named "sample", so az.extract and some plots will fail '
            'on this model\'s own dimension or site of that name; rename it, for example to "specimen"'
        )
    for name, dimension in layout.dimensions.items():
        if dimension.labels is not None and (groups := _lookalikes(dimension.labels)):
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


def _lookalikes(labels: Labels) -> list[list[str]]:
    """The groups of labels that differ only by case or outer spaces."""
    groups: dict[Hashable, list[str]] = {}
    for key, label in zip(folded(labels), labels, strict=True) if kind_of(labels) == "text" else ():
        groups.setdefault(key, []).append(label)
    return [group for group in groups.values() if len(group) > 1]
