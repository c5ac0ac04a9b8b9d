"""What counts as evidence about the unknowns that a fit lacks, and with what weight.

An *entry* is one unknown number, and a *term* the log density of one event, which is usually one row.
"""

import numpy as np

from ppl._conditional.unknowns import Unknowns
from ppl._language.interpreter import Site
from ppl._language.replay import Flags
from ppl._utils.errors import ModelError


def present_events(site: Site) -> np.ndarray:
    """Flags for the events of a site that have any entry observed."""
    return np.asarray(~site.absent.all(site.event_axes))


def evidence_weights(unknowns: Unknowns, flags: Flags) -> np.ndarray:
    """The weight of each term as evidence: its row's weight if it is flagged, and otherwise 0.

    A row of weight 3 stands for three copies. If each copy has discrete values of its own, those are informed by one
    copy, so the weight is 1. Such a row is refused if it also depends on other unknowns, which would need the full
    weight.
    """
    layout = unknowns.matched.layout
    weights = unknowns.by_term({name: layout.sites[name].weighted(np.asarray(flags[name], float)) for name in flags})
    is_weighted = (weights > 0) & (weights != 1)
    if not is_weighted.any() or not layout.summed:
        return weights
    copied_entries = unknowns.entries_of(layout.plan.copied)
    is_copied = is_weighted & (unknowns.parents @ copied_entries)
    if others := unknowns.sites_of(unknowns.ancestors(is_copied) & ~copied_entries):
        raise ModelError(
            f"weighted rows have discrete values of their own, and also read new entries of {others[0].where}; "
            "repeat each row in place of its weight"
        )
    return np.where(is_copied, 1, weights)
