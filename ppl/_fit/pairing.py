"""Add groups to a fit together with the data that they belong to, which ArviZ pairs with them by position."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ppl._fit.fit import DATA, FITTED, SAMPLE, WITH_GAPS, Groups, as_listed, dataset, with_data
from ppl._language.interpreter import Site, along_first
from ppl._language.layout import Layout

if TYPE_CHECKING:
    from xarray import Dataset

_REPLICATES = ("posterior_predictive", "prior_predictive")
_BY_ROW = (*DATA, WITH_GAPS, "posterior_predictive", "log_likelihood", "prior_predictive")


def paired_with_data(groups: Groups, added: Groups, layout: Layout, is_fitted: bool) -> Groups:
    return without_gaps(_paired(groups, added, layout, is_fitted), layout)


def _paired(groups: Groups, added: Groups, layout: Layout, is_fitted: bool) -> Groups:
    """While other rows stand in a fit, the groups of the fitted ones are set aside under names with a prefix."""
    is_aside = any(FITTED + name in groups for name in DATA)
    rest = {name: group for name, group in groups.items() if name.removeprefix(FITTED) not in _BY_ROW}
    prefix = FITTED if is_aside else ""
    fitted = {name: groups[prefix + name] for name in _BY_ROW if prefix + name in groups}
    if is_fitted or not any(name in fitted for name in DATA):
        return rest | fitted | added
    if is_aside and holds(groups, layout):
        return groups | added
    aside = {FITTED + name: group for name, group in fitted.items()}
    return rest | aside | added | {name: group for name, group in with_data(added, layout).items() if name in DATA}


def with_predictions(groups: Groups, added: Groups, layout: Layout) -> Groups:
    data = {name: site.value.copy() for name, site in layout.of_kind("data").items()}
    groups = {name: group for name, group in groups.items() if name != "predictions_constant_data"} | added
    return groups | ({"predictions_constant_data": as_listed(dataset(data, layout, ()), layout)} if data else {})


def holds(data: Groups, layout: Layout) -> bool:
    """Whether the data groups have this model's values and labels, and the shape of any outcome that is None."""
    data = data | ({DATA[0]: data[WITH_GAPS]} if WITH_GAPS in data else {})
    for group, kind in zip(DATA, ("observe", "data"), strict=True):
        for name, site in layout.of_kind(kind).items():
            stored = data[group].get(name) if group in data else None
            if not isinstance(site.value, np.ndarray):
                is_held = stored is None or stored.shape == site.shape
            else:
                own = dataset({name: site.value}, layout, ())[name]
                is_held = stored is not None and np.array_equal(own, stored, equal_nan=True)
                is_held = is_held and stored is not None and (own.dims != stored.dims or own.equals(stored))
            if not is_held:
                return False
    return True


def left_out(site: Site, ndim: int) -> np.ndarray:
    """Which of a site's terms, of this rank, are missing or have no weight."""
    flags = site.absent.all(tuple(range(ndim, len(site.shape))))
    if site.completed is not None:
        flags = site.absent.any(tuple(range(ndim, len(site.shape))))
    return np.asarray(flags if site.weights is None else flags | along_first(site.weights == 0, ndim))


def without_gaps(groups: Groups, layout: Layout) -> Groups:
    """The outcomes and their replicates, cut to the entries that were observed. The whole data is kept beside them."""
    whole, groups = groups.get(WITH_GAPS, groups.get(DATA[0])), dict(groups)
    if whole is not None:
        for name, site in layout.of_kind("observe").items():
            if whole is None or name not in whole or whole[name].shape != site.shape:
                continue
            missing_mask = np.isnan(whole[name].values) | left_out(site, len(site.shape))
            if missing_mask.any() and not missing_mask.all():
                for key in (DATA[0], *_REPLICATES):
                    variable = groups[key].get(name) if key in groups else None
                    if (
                        variable is not None
                        and variable.shape[-missing_mask.ndim :] == missing_mask.shape
                        and f"{name}_observed" not in variable.dims
                    ):
                        groups[key], groups[WITH_GAPS] = without_missing(groups[key], name, missing_mask, layout), whole
            if WITH_GAPS in groups and name in layout.discrete and np.all(abs(groups[DATA[0]][name].values) < 2**63):
                groups[DATA[0]] = groups[DATA[0]].assign({name: groups[DATA[0]][name].astype(np.int64)})
    return groups


def without_missing(group: "Dataset", name: str, missing: np.ndarray, layout: Layout) -> "Dataset":
    """One variable cut down to its observed events. They keep their dimension if no other outcome has it."""
    variable, others = group[name], group.drop_vars(name)
    leading = tuple(dim for dim in SAMPLE if dim in variable.dims)
    dims = variable.dims[len(leading) :]
    shared = {dim for other, site in layout.likelihoods.items() if other != name for dim in site.dims or ()}
    others = others.drop_dims([dim for dim in dims if dim not in shared and dim in others.dims])
    if len(dims) == 1 and dims[0] not in shared:
        return others.assign({name: variable.isel({dims[0]: ~missing})})
    dim, places = f"{name}_observed", np.nonzero(~np.atleast_1d(missing))
    labels = [variable[own].values[place] for own, place in zip(dims, places, strict=False)]
    coords: dict[str, Any] = {dim: labels[0] if len(dims) == 1 else np.flatnonzero(~missing)}
    coords |= {f"{dim}_{own}": (dim, each) for own, each in zip(dims, labels, strict=True) if len(dims) > 1}
    return others.assign({name: ((*leading, dim), variable.values[..., ~missing], variable.attrs)}).assign_coords(
        coords
    )
