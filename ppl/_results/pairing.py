"""Add a group to a fit together with the data that it belongs to, which ArviZ pairs with it by position."""

from typing import TYPE_CHECKING

import numpy as np

from ppl._errors import some, warn
from ppl._modeling.layout import Layout
from ppl._results.fit import DATA, FITTED, Groups, dataset, fitted_groups, with_data
from ppl._results.suitability import Suitability

if TYPE_CHECKING:
    from xarray import Dataset

_BY_ROW = ("posterior_predictive", "log_likelihood", "prior_predictive")


def paired_with_data(groups: Groups, name: str, result: "Dataset", suitability: Suitability) -> Groups:
    layout, groups = suitability.layout, groups | {name: result}
    if name == "predictions":
        data = {key: site.value.copy() for key, site in layout.of_kind("data").items()}
        groups.pop("predictions_constant_data", None)
        return groups | ({"predictions_constant_data": dataset(data, layout, ())} if data else {})
    if name not in _BY_ROW:
        return groups
    fitted, current = fitted_groups(groups), {key: groups[key] for key in DATA if key in groups}
    rest = {key: group for key, group in groups.items() if key.removeprefix(FITTED) not in DATA}
    outcomes = layout.of_kind("observe").values()
    if absent := [site for site in outcomes if site.value is None and site.name in suitability.observed]:
        rows = {size for site in absent for size in site.shape[:1]}
        is_other = any(site.shape != suitability.observed[site.name].shape for site in absent)
        if is_other or any(shape[0] in rows for shape in suitability.changed.values()):
            warn(
                f"{name}: the data is not the fit's and {some(site.where for site in absent)} has no value, so the "
                "draws do not belong to the rows in observed_data; pass the outcome too, or use ppl.predict"
            )
            return groups
    if holds(current, layout):
        return groups
    if others := [key for key in _BY_ROW if key in groups and key != name]:
        warn(
            f"{name}: these rows are not those of the fit's {some(others)}, so one of them does not belong with "
            "observed_data; to compare them with their own data, start from the fit as ppl.sample returned it"
        )
        return rest | fitted
    if holds(fitted, layout):
        return rest | fitted
    new = {key: group for key, group in with_data({name: result}, layout).items() if key in DATA}
    return rest | new | {FITTED + key: group for key, group in fitted.items()}


def holds(data: Groups, layout: Layout) -> bool:
    """Whether the data groups have this model's values and labels, for the sites that they have at all."""
    for group, kind in zip(DATA, ("observe", "data"), strict=True):
        for name, site in layout.of_kind(kind).items():
            if isinstance(site.value, np.ndarray) and name in data.get(group, ()):
                own, stored = dataset({name: site.value}, layout, ())[name], data[group][name]
                if not np.array_equal(own, stored, equal_nan=True) or (
                    own.dims == stored.dims and not own.equals(stored)
                ):
                    return False
    return True
