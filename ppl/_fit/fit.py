"""Build and take apart a fit, in whichever container the installed ArviZ takes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard

import numpy as np

from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._utils.arviz import container
from ppl._utils.errors import ModelError
from ppl._utils.labels import Labels, as_coordinate, positions
from ppl._version import __version__

if TYPE_CHECKING:
    from xarray import Dataset

Groups: TypeAlias = dict[str, "Dataset"]  # a fit taken apart, by the names of its groups
SAMPLE = ("chain", "draw")
OBSERVED = "observed_data"
CONSTANT = "constant_data"
DATA = (OBSERVED, CONSTANT)
WITH_GAPS = "observed_data_with_gaps"  # the outcomes as they were given, once `observed_data` is cut
FITTED = "fitted_"  # starts the names of the fitted rows' groups, while other rows stand in their place


class Fit(Protocol):
    """An `xarray.DataTree` under ArviZ 1, an `InferenceData` under 0.23. Each group is an attribute and an item."""

    @property
    def attrs(self) -> Mapping[Any, Any]: ...

    def __getitem__(self, group: str, /) -> Any: ...

    def __getattr__(self, name: str, /) -> Any: ...


def as_fit(groups: Mapping[str, "Dataset"], attrs: Mapping[str, object] | None = None) -> Fit:
    """A fit of these groups."""
    return container(groups, attrs)


def is_fit(value: object) -> TypeGuard[Fit]:
    """Whether a value is a `DataTree` or an `InferenceData`. Either is a mapping too."""
    return hasattr(value, "subtree") or callable(getattr(value, "groups", None))


def groups_of(fit: Fit, where: str, *, needs: str | None = None) -> Groups:
    """The groups of what a user passed as a fit. It is refused if it is none, or lacks the group that a call needs."""
    if not is_fit(fit):
        raise ModelError(f"{where} takes a fit from ppl.sample or ppl.load, not {type(fit).__name__}")
    if not hasattr(fit, "subtree"):
        groups = {name: fit[name] for name in fit.groups()}
    elif fit.data_vars:
        raise ModelError(f"{where} takes a whole fit, not one of its groups, such as fit.posterior")
    else:
        groups = {node.relative_to(fit): node.to_dataset() for node in fit.descendants}
    if needs is not None and needs not in groups:
        raise ModelError(f"{where}: the fit has no {needs} group; pass the result of ppl.sample")
    return groups


def with_groups(fit: Fit, groups: Groups) -> Fit:
    """A new fit with these groups, whose arrays it shares, and with the old fit's attributes."""
    return as_fit({name: group.copy() for name, group in groups.items()}, fit.attrs)


def fitted_prefix(groups: Groups) -> str:
    """What the names of the fitted rows' groups start with: `FITTED` if they are set aside, and otherwise nothing."""
    return FITTED if any(FITTED + name in groups for name in DATA) else ""


def data_groups(groups: Groups, prefix: str = "") -> Groups:
    """`observed_data` and `constant_data`, read from the groups whose names have this prefix.

    If the outcomes were cut to their observed entries, the whole ones with their gaps are returned in their place.
    """
    found = {name: groups[prefix + name] for name in DATA if prefix + name in groups}
    if prefix + WITH_GAPS in groups:
        found[OBSERVED] = groups[prefix + WITH_GAPS]
    return found


def fitted_groups(groups: Groups) -> Groups:
    """The groups of data as they were fitted."""
    return data_groups(groups, fitted_prefix(groups))


def fitted_arrays(groups: Groups, name: str) -> dict[str, np.ndarray]:
    """One group of the fitted data, as arrays by site."""
    group = fitted_groups(groups).get(name)
    return {} if group is None else {str(site): array.values for site, array in group.items()}


def axes(name: str, ndim: int, layout: Layout | None) -> tuple[str, ...]:
    """The names of a site's first `ndim` axes: its dimensions, or else those that ArviZ would make up."""
    dims = None if layout is None else layout.sites[name].dims
    return tuple(f"{name}_dim_{axis}" for axis in range(ndim)) if dims is None else dims[:ndim]


def dataset(arrays: Mapping[str, np.ndarray], layout: Layout | None, leading: tuple[str, ...] = SAMPLE) -> "Dataset":
    """A group of arrays that are named after sites, with the `leading` dimensions and then the model's."""
    import xarray

    labels = _coordinates(layout) if layout else {}
    variables = {}
    coords = {}
    for name, array in arrays.items():
        dims = leading + axes(name, array.ndim - len(leading), layout)
        variables[name] = dims, array
        for dim, size in zip(dims, array.shape, strict=True):
            coords[dim] = labels[dim] if dim in labels else np.arange(size)
    return xarray.Dataset(variables, coords, {"inference_library": "ppl", "inference_library_version": __version__})


def _coordinates(layout: Layout) -> dict[str, "np.ndarray | Labels"]:
    """The labels of each of a model's dimensions, as xarray keeps them."""
    return {dim: as_coordinate(labels) for dim, labels in layout.dimensions.labels.items()}


def as_listed(result: "Dataset", layout: Layout) -> "Dataset":
    """A result with just the labels that the new data lists, in its order, where the model ran with the fit's too.

    That applies to each dimension that the user declared with `dim`, or that some data or outcome lies along.
    """
    dims_of_data = {dim for site in layout.of_kind("data", "observe").values() for dim in site.dims or ()}
    for dim, labels in layout.dimensions.labels.items():
        dimension = layout.dimensions[dim]
        is_listed = dimension.is_declared or dim in dims_of_data
        if is_listed and dimension.given is not None and dim in result.dims:
            places = positions(dimension.given, labels)
            result = result.isel({dim: places[places >= 0]})
    return result


def fits_in_integers(values: np.ndarray) -> bool:
    """Whether whole numbers, which may be floats, fit in 64-bit integers. They do not if any is NaN."""
    return bool((np.abs(values.astype(float)) < 2**63).all())


def _as_stored(site: Site, layout: Layout) -> np.ndarray:
    """A copy of a site's data. ArviZ tells counts from measurements by their type, so counts become integers."""
    are_counts = site.name in layout.discrete and fits_in_integers(site.value)
    return site.value.astype(np.int64) if are_counts else site.value.copy()


def with_data(groups: Groups, layout: Layout | None) -> Groups:
    """The groups with `observed_data`, `constant_data` and, for `predict`, the labels of every dimension."""
    if layout is None:
        return groups
    groups = dict(groups)
    sites_by_group = {OBSERVED: layout.of_kind("observe"), CONSTANT: layout.of_kind("data", "fixed", "constant")}
    for group, sites in sites_by_group.items():
        if arrays := {name: _as_stored(site, layout) for name, site in sites.items() if site.has_data}:
            groups[group] = dataset(arrays, layout, leading=())
    # ArviZ 0.23 drops a group that has only coordinates, so the labels go in one that has variables.
    holder = next(name for name in (CONSTANT, OBSERVED, *groups) if name in groups)
    groups[holder] = groups[holder].assign_coords(_coordinates(layout))
    return groups
