"""Add groups to a fit together with the data that they belong to, which ArviZ pairs with them by position.

A *gap* is a missing entry of an outcome, and *replicates* are its prior or posterior predictive draws.
"""

from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import (
    CONSTANT,
    DATA,
    FITTED,
    OBSERVED,
    SAMPLE,
    WITH_GAPS,
    Groups,
    as_listed,
    data_groups,
    dataset,
    fits_in_integers,
    fitted_prefix,
    with_data,
)
from ppl._language.interpreter import Site, along_first
from ppl._language.layout import Layout

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_REPLICATES = ("posterior_predictive", "prior_predictive")
_BY_ROW = (*DATA, WITH_GAPS, "posterior_predictive", "log_likelihood", "prior_predictive")
_PREDICTORS = "predictions_constant_data"


def paired_with_data(groups: Groups, added: Groups, layout: Layout, is_fitted: bool) -> Groups:
    """A fit's groups joined with those `added` for a model's rows, so that all that go by row have the same rows.

    `is_fitted` says whether the model's rows are the fitted ones. If not, its data takes their place, and the groups
    of the fitted rows are set aside under names that start with `FITTED`.
    """
    prefix = fitted_prefix(groups)
    of_fitted_rows = {name: groups[prefix + name] for name in _BY_ROW if prefix + name in groups}
    rest = {name: group for name, group in groups.items() if name.removeprefix(FITTED) not in _BY_ROW}
    if is_fitted or of_fitted_rows.keys().isdisjoint(DATA):
        paired = rest | of_fitted_rows | added
    elif prefix and holds(groups, layout):  # the fit has these new rows already
        paired = groups | added
    else:
        set_aside = {FITTED + name: group for name, group in of_fitted_rows.items()}
        paired = rest | set_aside | added | data_groups(with_data(added, layout))
    return without_gaps(paired, layout)


def with_predictions(groups: Groups, added: Groups, layout: Layout) -> Groups:
    """A fit's groups and its new predictions, with the data that those were made from."""
    groups = {name: group for name, group in groups.items() if name != _PREDICTORS} | added
    if data := {name: site.value.copy() for name, site in layout.of_kind("data").items()}:
        groups[_PREDICTORS] = as_listed(dataset(data, layout, leading=()), layout)
    return groups


def holds(groups: Groups, layout: Layout) -> bool:
    """Whether the groups of data have this model's values and labels."""
    data = data_groups(groups)
    for name, site in layout.of_kind("observe", "data").items():
        group = data.get(OBSERVED if site.kind == "observe" else CONSTANT)
        if not _is_stored(site, None if group is None else group.get(name), layout):
            return False
    return True


def _is_stored(site: Site, stored: "DataArray | None", layout: Layout) -> bool:
    """Whether a stored variable is a site's data. An outcome that has none only needs its shape."""
    if not site.has_data:
        return stored is None or stored.shape == site.shape
    if stored is None or not np.array_equal(site.value, stored, equal_nan=True):
        return False
    own = dataset({site.name: site.value}, layout, leading=())[site.name]
    return own.dims != stored.dims or own.equals(stored)


def left_out(site: Site, ndim: int) -> np.ndarray:
    """Flags along a site's first `ndim` axes, for the terms that are not scored.

    Those are the terms that are wholly missing, that have any imputed entry, or whose weight is 0.
    """
    later_axes = tuple(range(ndim, len(site.shape)))
    flags = site.absent.all(later_axes) if site.completed is None else site.absent.any(later_axes)
    if site.weights is not None:
        flags = flags | along_first(site.weights == 0, ndim)
    return np.asarray(flags)


def without_gaps(groups: Groups, layout: Layout) -> Groups:
    """The groups with the outcomes and their replicates cut to the entries that were observed and have weight.

    The whole data is then kept beside them, as `WITH_GAPS`. Counts that were floats only to hold NaN become integers.
    """
    groups = dict(groups)
    whole = data_groups(groups).get(OBSERVED)
    if whole is None:
        return groups
    for name, site in layout.of_kind("observe").items():
        if name not in whole or whole[name].shape != site.shape:
            continue
        is_missing = np.isnan(whole[name].values) | left_out(site, len(site.shape))
        if is_missing.any() and not is_missing.all():
            for key in (OBSERVED, *_REPLICATES):
                if key in groups and _is_uncut(groups[key], site):
                    groups[key] = without_missing(groups[key], name, is_missing, layout)
                    groups[WITH_GAPS] = whole
        observed = groups[OBSERVED][name]
        if WITH_GAPS in groups and name in layout.discrete and fits_in_integers(observed.values):
            groups[OBSERVED] = groups[OBSERVED].assign({name: observed.astype(np.int64)})
    return groups


def _is_uncut(group: "Dataset", site: Site) -> bool:
    """Whether a group has an outcome with all of its entries."""
    if site.name not in group:
        return False
    variable = group[site.name]
    return variable.shape[-len(site.shape) :] == site.shape and _observed_dim(site.name) not in variable.dims


def _observed_dim(name: str) -> str:
    return f"{name}_observed"


def without_missing(group: "Dataset", name: str, missing: np.ndarray, layout: Layout) -> "Dataset":
    """A group with one variable cut down to the entries that are not missing.

    A vector keeps its dimension if no other outcome has that. Otherwise the entries are flattened along a new
    dimension, `<name>_observed`, whose coordinates say where each came from.
    """
    variable = group[name]
    leading = tuple(dim for dim in SAMPLE if dim in variable.dims)
    dims = variable.dims[len(leading) :]
    shared = {dim for other, site in layout.likelihoods.items() if other != name for dim in site.dims or ()}
    rest = group.drop_vars(name).drop_dims([dim for dim in dims if dim not in shared], errors="ignore")
    if len(dims) == 1 and dims[0] not in shared:
        return rest.assign({name: variable.isel({dims[0]: ~missing})})

    new_dim = _observed_dim(name)
    rest = rest.assign({name: ((*leading, new_dim), variable.values[..., ~missing], variable.attrs)})
    places = np.nonzero(~np.atleast_1d(missing))
    labels = {dim: variable[dim].values[place] for dim, place in zip(dims, places, strict=False)}
    if len(dims) == 1:
        return rest.assign_coords({new_dim: labels[dims[0]]})
    by_axis = {f"{new_dim}_{dim}": (new_dim, own) for dim, own in labels.items()}
    return rest.assign_coords({new_dim: np.flatnonzero(~missing), **by_axis})
