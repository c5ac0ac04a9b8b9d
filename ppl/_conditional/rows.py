"""Choose what to integrate out of a row's score: what the fit lacks, or what only the scored rows tell of."""

import numpy as np

from ppl._conditional.evidence import evidence_weights, present_events
from ppl._conditional.integrating import Marginal
from ppl._conditional.unknowns import Unknowns
from ppl._matching.matching import Matched


def _marginal(unknowns: Unknowns, name: str, count: int, seed: list[int]) -> Marginal:
    """Given every term that reads the unknowns, other than their own priors and the scored site's."""
    others = {
        other: present_events(site) if site.kind == "observe" else np.ones(unknowns.terms[other].shape, bool)
        for other, site in unknowns.sites.items()
        if other in unknowns.terms and other != name
    }
    weights = evidence_weights(unknowns, others)
    is_prior = unknowns.priors @ np.ones(unknowns.count, bool)
    is_imputing = unknowns.by_term({other: 1 for other in others if unknowns.sites[other].completed is not None}) > 0
    return Marginal(unknowns, name, np.where(is_prior & ~is_imputing, 0, weights), count, seed)


def over_unseen(matched: Matched, name: str, count: int, seed: list[int]) -> Marginal:
    """Over the entries that the fit lacks, and the discrete values that are rows' own."""
    layout = matched.layout
    own = {each: np.ones(layout.sites[each].shape, bool) for each in (layout.plan.row_level if layout.summed else ())}
    return _marginal(Unknowns(matched, {**matched.unseen, **own}), name, count, seed)


def _every_parameter(matched: Matched) -> Unknowns:
    sites = matched.layout.of_kind("param")
    return Unknowns(matched, {name: np.ones(site.shape, bool) for name, site in sites.items()})


def over_held_out(
    matched: Matched, name: str, is_kept: np.ndarray, rows: np.ndarray, count: int, seed: list[int]
) -> Marginal:
    """Over the entries that these rows depend on, and none of the rows that were fitted."""
    unknowns = _every_parameter(matched)
    scored = np.zeros(unknowns.term_count, bool)
    scored[unknowns.terms[name].ravel()[rows]] = True
    fitted = unknowns.by_term({name: is_kept}) > 0
    return _marginal(unknowns.only(unknowns.ancestors(scored) & ~unknowns.ancestors(fitted)), name, count, seed)


def over_own(matched: Matched, name: str, rows: np.ndarray, count: int, seed: list[int]) -> Marginal | None:
    """Over the entries that one of these rows reads, and no other row or prior. None if none is continuous."""
    unknowns = _every_parameter(matched)
    priors = unknowns.by_term(dict.fromkeys(unknowns.flags, 1)) > 0
    readers = unknowns.parents[unknowns.terms[name].ravel()[rows]].sum(0)
    is_own = (readers == 1) & ~(unknowns.parents.T @ priors)
    marginal = _marginal(unknowns.only(is_own), name, count, seed)
    # The entries of a series or a process are tied to those of other rows.
    touched = marginal.units_read(rows)
    is_tied = touched @ (touched.sum(0) > 1)
    is_own &= ~unknowns.parents[unknowns.terms[name].ravel()[rows[is_tied]]].sum(0).astype(bool)
    if all(site.name in matched.layout.discrete for site in unknowns.sites_of(is_own)):
        return None
    return _marginal(unknowns.only(is_own), name, count, seed)
