"""Add groups to a fit together with the data that they belong to, which ArviZ pairs with them by position."""

import numpy as np

from ppl._modeling.layout import Layout
from ppl._results.fit import DATA, FITTED, Groups, as_listed, dataset, with_data

_BY_ROW = (*DATA, "posterior_predictive", "log_likelihood", "prior_predictive")


def paired_with_data(groups: Groups, added: Groups, layout: Layout, is_fitted: bool) -> Groups:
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
