"""Tell censoring at known limits, as in a Tobit model, from censoring at an outcome's own values, as of survival times.

Under the latter a row that was not censored has no true bound, so the mean of the recorded value tells nothing.
"""

import re

import numpy as np

from ppl._language.interpreter import Site
from ppl._leaks.shuffling import Shuffler
from ppl._matching.matching import Matched
from ppl._utils.arrays import broadcasts_to

_BOUND = re.compile(r"\b(?:low|high)=\x00(\d+)")  # in a site's template, which has a NUL and each argument's place
_ROUNDING = 1e-6  # relative; a value that is on its bound may have been stored as float32
_TELLING = 5  # bounds; so many are in the order of their values by chance once in 120 times


def is_censored_at_own_values(matched: Matched, site: Site) -> bool:
    """Whether an outcome's bounds differ by row, and either look or are found to be made from its values."""
    if not site.has_data or not re.search(r"\bCensored\(", site.description):
        return False
    assert matched.comparison is not None
    arguments = matched.comparison.probe.arrays(site.name)
    bounds = [arguments[int(place)] for place in _BOUND.findall(site.template)]
    is_present = ~site.absent
    by_entry = [
        np.broadcast_to(each, site.shape)[is_present] for each in bounds if broadcasts_to(each.shape, site.shape)
    ]
    varying = [each for each in by_entry if len(np.unique(each)) > 1]
    if not varying:
        return False
    values = site.value[is_present]
    return any(_has_stand_ins(each, values) for each in varying) or _reads_own_values(matched, site)


def _has_stand_ins(bounds: np.ndarray, values: np.ndarray) -> bool:
    """Whether the rows that were not censored have made-up bounds.

    That is one bound for them all that no row reaches, such as inf; or bounds that rise with the values, as value + 1.
    """
    is_censored = np.isclose(values, bounds, rtol=_ROUNDING, atol=0)
    bounds_of_others = bounds[~is_censored]
    distinct = np.unique(bounds_of_others)
    if len(distinct) <= 1:
        is_beyond_chance = np.isinf(distinct).all() or len(bounds_of_others) >= _TELLING
        return bool(is_beyond_chance and not np.isin(distinct, bounds[is_censored]).any())
    by_value = np.lexsort((-bounds_of_others, values[~is_censored]))  # so that two bounds for one value show as a fall
    in_order = bounds_of_others[by_value]
    return len(distinct) >= _TELLING and bool((in_order[1:] >= in_order[:-1]).all())


def _reads_own_values(matched: Matched, site: Site) -> bool:
    """Whether an outcome's distribution changes when its values trade rows.

    What is worked out from an outcome changes with every column that the outcome is made from. So a single such column
    that is not read clears it. A column that could not be shuffled clears nothing.
    """
    shuffler = Shuffler(matched.model, [site.name])
    trials = [changes for _, changes in shuffler.search(lambda changes: bool(changes.readers.any()))]
    return bool(trials) and all(changes is None or changes.readers.any() for changes in trials)
