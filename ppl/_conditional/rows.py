"""Choose what to integrate out of a row's score: what the fit lacks, or what only the scored rows tell of.

A row's *score* is its log likelihood, and a `Marginal` computes it with the chosen entries integrated out. An *entry*
is one unknown number, a *term* the log density of one event, and a *unit* a set of entries that is independent of the
others. Each function takes the name of the scored site, the count of the fit's draws and a seed. Rows are given by
their places among that site's terms, flattened.
"""

from collections.abc import Sequence

import numpy as np

from ppl._conditional.evidence import evidence_weights, present_events
from ppl._conditional.integrating import Marginal
from ppl._conditional.unknowns import Unknowns
from ppl._matching.matching import Matched


def over_unseen(matched: Matched, name: str, count: int, seed: Sequence[int]) -> Marginal:
    """The marginal over the entries that the fit lacks, and over the discrete parameters that have a value per row."""
    layout = matched.layout
    row_level = layout.plan.row_level if layout.summed else ()
    own = {each: np.ones(layout.sites[each].shape, bool) for each in row_level}
    return _marginal(Unknowns(matched, {**matched.unseen, **own}), name, count, seed)


def over_held_out(
    matched: Matched, name: str, is_kept: np.ndarray, rows: np.ndarray, count: int, seed: Sequence[int]
) -> Marginal:
    """The marginal over the entries that the held-out `rows` depend on, and that no row flagged in `is_kept` does."""
    unknowns = _every_parameter(matched)
    of_scored = unknowns.ancestors(unknowns.terms_at(name, rows))
    of_fitted = unknowns.ancestors(unknowns.by_term({name: is_kept}) > 0)
    return _marginal(unknowns.only(of_scored & ~of_fitted), name, count, seed)


def over_own(matched: Matched, name: str, rows: np.ndarray, count: int, seed: Sequence[int]) -> Marginal | None:
    """The marginal over the entries that exactly one of these rows reads, and that no other entry's prior does.

    Returns None if none of them is continuous.
    """
    unknowns = _every_parameter(matched)
    is_prior = unknowns.by_term(dict.fromkeys(unknowns.flags, 1)) > 0
    readers = unknowns.parents[unknowns.terms_at(name, rows)].sum(0)
    is_own = (readers == 1) & ~(unknowns.parents.T @ is_prior)

    # The entries of a series or a process are tied to those of other rows by their prior, and so are left out.
    units_read = _marginal(unknowns.only(is_own), name, count, seed).units_read(rows)
    shares_a_unit = units_read @ (units_read.sum(0) > 1)
    is_own &= ~(unknowns.parents.T @ unknowns.terms_at(name, rows[shares_a_unit]))
    if all(site.name in matched.layout.discrete for site in unknowns.sites_of(is_own)):
        return None
    return _marginal(unknowns.only(is_own), name, count, seed)


def _every_parameter(matched: Matched) -> Unknowns:
    """Every entry of every parameter, treated as unknown."""
    sites = matched.layout.of_kind("param")
    return Unknowns(matched, {name: np.ones(site.shape, bool) for name, site in sites.items()})


def _marginal(unknowns: Unknowns, name: str, count: int, seed: Sequence[int]) -> Marginal:
    """The marginal whose evidence is every term, other than the unknowns' own priors and the scored site's."""
    others = [unknowns.sites[each] for each in unknowns.terms if each != name]
    flags = {site.name: np.ones(unknowns.terms[site.name].shape, bool) for site in others}
    flags |= {site.name: present_events(site) for site in others if site.kind == "observe"}
    weights = evidence_weights(unknowns, flags)
    # The density of an imputed predictor is the prior of its gaps, and also evidence from its other entries.
    is_predictor = unknowns.by_term({site.name: 1 for site in others if site.completed is not None}) > 0
    is_only_prior = (unknowns.priors.sum(1) > 0) & ~is_predictor
    return Marginal(unknowns, name, np.where(is_only_prior, 0, weights), count, seed)
