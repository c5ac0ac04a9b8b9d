"""Build and take apart a fit, in whichever container the installed ArviZ takes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._utils.arviz import container
from ppl._utils.errors import ModelError
from ppl._utils.labels import as_coordinate, positions
from ppl._version import __version__

if TYPE_CHECKING:
    from xarray import Dataset

Groups = dict[str, "Dataset"]
SAMPLE = ("chain", "draw")
DATA, FITTED = ("observed_data", "constant_data"), "fitted_"
WITH_GAPS = "observed_data_with_gaps"  # the outcomes as they were given, once `observed_data` is cut


class Fit(Protocol):
    """An `xarray.DataTree` under ArviZ 1, an `InferenceData` under 0.23. Each group is an attribute and an item."""

    @property
    def attrs(self) -> Mapping[Any, Any]: ...

    def __getitem__(self, group: str, /) -> Any: ...

    def __getattr__(self, name: str, /) -> Any: ...


def as_fit(groups: Mapping[str, "Dataset"], attrs: Mapping[str, Any] | None = None) -> Fit:
    return container(groups, attrs)


def groups_of(fit: Fit, where: str, *, needs: str | None = None) -> Groups:
    if hasattr(fit, "subtree"):
        if fit.data_vars:
            raise ModelError(f"{where} takes a whole fit, not one of its groups, such as fit.posterior")
        groups = {node.relative_to(fit): node.to_dataset() for node in fit.descendants}
    elif callable(getattr(fit, "groups", None)):
        groups = {name: fit[name] for name in fit.groups()}
    else:
        raise ModelError(f"{where} takes a fit from ppl.sample or ppl.load, not {type(fit).__name__}")
    if needs is not None and needs not in groups:
        raise ModelError(f"{where}: the fit has no {needs} group; pass the result of ppl.sample")
    return groups


def with_groups(fit: Fit, groups: Groups) -> Fit:
    """A new fit with these groups and the old one's attributes, which shares their arrays."""
    return as_fit({name: group.copy() for name, group in groups.items()}, fit.attrs)


def fitted_groups(groups: Groups) -> Groups:
    """The data groups as they were fitted. They are set aside under other names while other rows take theirs."""
    prefix = FITTED if any(FITTED + name in groups for name in DATA) else ""
    found = {name: groups[prefix + name] for name in DATA if prefix + name in groups}
    return found | ({DATA[0]: groups[prefix + WITH_GAPS]} if prefix + WITH_GAPS in groups else {})


def fitted_data(groups: Groups) -> list[dict[Any, np.ndarray]]:
    """The fitted outcomes, and the other fitted data, by site."""
    fitted = fitted_groups(groups)
    return [{key: array.values for key, array in fitted.get(name, {}).items()} for name in DATA]


def axes(name: str, ndim: int, layout: Layout | None) -> tuple[str, ...]:
    dims = layout.sites[name].dims if layout is not None else None
    return tuple(f"{name}_dim_{axis}" for axis in range(ndim)) if dims is None else dims[:ndim]


def dataset(arrays: Mapping[str, np.ndarray], layout: Layout | None, leading: tuple[str, ...] = SAMPLE) -> "Dataset":
    """Arrays named after sites, with the model's dimensions and labels."""
    import xarray

    variables = {name: (leading + axes(name, a.ndim - len(leading), layout), a) for name, a in arrays.items()}
    coords = {dim: np.arange(size) for dims, a in variables.values() for dim, size in zip(dims, a.shape, strict=True)}
    coords |= {dim: labels for dim, labels in _labels(layout).items() if dim in coords}
    return xarray.Dataset(variables, coords, {"inference_library": "ppl", "inference_library_version": __version__})


def _labels(layout: Layout | None) -> dict[str, Any]:
    return {} if layout is None else {dim: as_coordinate(each) for dim, each in layout.dimensions.labels.items()}


def as_listed(result: "Dataset", layout: Layout) -> "Dataset":
    """Cut to the labels that the user listed, along a dimension that they declared or gave data for."""
    with_data = {dim for site in layout.of_kind("data", "observe").values() for dim in site.dims or ()}
    for dim, (_, labels, _, given, is_declared) in layout.dimensions.items():
        if labels is not None and given is not None and dim in result.dims and (is_declared or dim in with_data):
            places = positions(given, labels)
            result = result.isel({dim: places[places >= 0]})
    return result


def _as_stored(site: Site, layout: Layout) -> np.ndarray:
    """ArviZ tells counts from measurements by their type."""
    are_counts = (
        site.name in layout.discrete
        and site.value.dtype.kind in "bf"
        and (np.abs(site.value.astype(float)) < 2**63).all()
    )
    return site.value.astype(np.int64) if are_counts else site.value.copy()


def with_data(groups: Groups, layout: Layout | None) -> Groups:
    """The groups with `observed_data`, `constant_data` and, for `predict`, the labels of every dimension."""
    if layout is None:
        return groups
    groups = dict(groups)
    for name, kinds in (("observed_data", ("observe",)), ("constant_data", ("data", "fixed", "constant"))):
        sites = layout.of_kind(*kinds).values()
        if known := {site.name: _as_stored(site, layout) for site in sites if isinstance(site.value, np.ndarray)}:
            groups[name] = dataset(known, layout, ())
    # ArviZ 0.23 drops a group that has only coordinates, so the labels go in one that has variables.
    holder = next(name for name in ("constant_data", "observed_data", *groups) if name in groups)
    return groups | {holder: groups[holder].assign_coords(_labels(layout))}
