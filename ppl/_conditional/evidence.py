"""What counts as evidence about the unknowns, and with what weight."""

from collections.abc import Mapping

import numpy as np

from ppl._conditional.unknowns import Unknowns
from ppl._language.interpreter import Site
from ppl._utils.errors import ModelError


def present_events(site: Site) -> np.ndarray:
    """Flags for the terms of a likelihood that have any entry observed."""
    return np.asarray(~site.absent.all(tuple(range(site.batch_ndim, len(site.shape)))))


def evidence_weights(unknowns: Unknowns, flags: Mapping[str, np.ndarray]) -> np.ndarray:
    """The weights by term, for the flagged terms of each site.

    Each copy of a weighted row has discrete values of its own.
    """
    sites, layout = unknowns.sites, unknowns.matched.layout
    given = {name: 1 if sites[name].weights is None else sites[name].weights for name in flags}
    weights = unknowns.by_term({name: each * given[name] for name, each in flags.items()})
    is_weighted = (weights > 0) & (weights != 1)
    if not is_weighted.any() or not layout.summed:
        return weights
    copied = unknowns.by_entry({name: unknowns.flags[name] for name in layout.plan.copied if name in unknowns.flags})
    is_copied = is_weighted & (unknowns.parents @ copied)
    if (others := unknowns.ancestors(is_copied) & ~copied).any():
        raise ModelError(
            f"weighted rows have discrete values of their own, and also read new entries of "
            f"{unknowns.sites_of(others)[0].where}; repeat each row in place of its weight"
        )
    return np.where(is_copied, 1, weights)
