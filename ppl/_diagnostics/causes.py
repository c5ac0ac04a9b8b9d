"""Look in the draws for why chains disagree or mix slowly, so that a warning can name a remedy that works.

A cause only words the advice of a warning that is given anyway. So the thresholds here are judgements, set so that
only a plain case is named.

An *element* is one scalar of a variable. Each finder below returns its `Cause`, or None if the draws do not show it.
"""

from typing import NamedTuple

import numpy as np

from ppl._diagnostics.convergence import Element, Elements

_MIN_DRAWS = 50  # in a chain, for its mean and its quantiles to say anything
_EXAMINED = 4  # of the worst elements, which are those that the warning names
_MAX_COMPONENTS = 50  # a longer variable is hardly the components of a mixture
_RIDGE = 0.98  # the rank correlation from which two parameters count as one: each leaves a fifth of the other's sd
# Ranks take a sort. If the draws have over `_MAX_NUMBERS` numbers, a ridge is sought only among the first
# `_MAX_PARTNERS` elements of the variables that have at most `_SHORT` elements.
_MAX_NUMBERS = 2**22
_SHORT = 20
_MAX_PARTNERS = 200


class Cause(NamedTuple):
    """Why the chains mix badly, and what to do about it."""

    finding: str
    advice: str


def cause_of(elements: Elements, worst: list[Element], log_densities: np.ndarray | None) -> Cause | None:
    """The first cause that the draws show. `worst` lists the elements at fault, the worst first."""
    if elements.draws < _MIN_DRAWS:
        return None
    worst = worst[:_EXAMINED]
    return (
        _switched_labels(elements, log_densities)
        or _separate_modes(elements, worst)
        or _ridge(elements, worst)
        or _unsettled(elements)
    )


def _switched_labels(elements: Elements, log_densities: np.ndarray | None) -> Cause | None:
    """A variable whose means differ between chains, but agree once each chain's are sorted."""
    if elements.chains == 1:
        return None
    if log_densities is not None:
        # Only modes of equal density can be one mode with its labels exchanged.
        gap_by_chance = 1 + 0.5 * np.median(log_densities.std(1))
        if np.ptp(log_densities.mean(1)) > gap_by_chance:
            return None
    for name, table in elements.tables.items():
        if not 2 <= table.shape[-1] <= _MAX_COMPONENTS or table.dtype.kind != "f":
            continue
        means = table.mean(1)
        distance = np.ptp(means, 0).max()
        distance_once_sorted = np.ptp(np.sort(means, 1), 0).max()
        spreads_within_chains = np.sqrt(np.median(table.var(1), 0))
        if distance > 3 * spreads_within_chains.min() and distance_once_sorted < distance / 5:
            return Cause(
                f"the chains hold the same values of {name} in different orders, which is label switching",
                f"Give {name} an Ordered prior, or otherwise tell its components apart",
            )
    return None


def _separate_modes(elements: Elements, worst: list[Element]) -> Cause | None:
    """An element in which no chain drifts, and the central 98% of two sets of chains do not overlap."""
    if elements.chains == 1 or elements.superchains is not None:
        return None
    for which in worst:
        draws = elements.values(which)
        first_half, second_half = np.array_split(draws, 2, axis=1)
        drifts = np.abs(first_half.mean(1) - second_half.mean(1))
        is_still = (drifts < 0.7 * draws.std(1)).all()  # the halves of a steady drift lie 1.7 sds apart
        order = np.argsort(draws.mean(1))
        bottoms: np.ndarray = np.quantile(draws, 0.01, axis=1)
        tops: np.ndarray = np.quantile(draws, 0.99, axis=1)
        lower_chains = order[:-1]
        upper_chains = order[1:]
        gaps = bottoms[upper_chains] - tops[lower_chains]
        if is_still and gaps.max() > 0:
            low, high = np.split(order, [gaps.argmax() + 1])
            return Cause(
                f"chains {elements.chain_labels(low)} and {elements.chain_labels(high)} sit in separate modes, with "
                f"{elements.label(which)} near {draws[low].mean():.3g} and {draws[high].mean():.3g}",
                "More draws will not join them. Compare their lp; start every chain in the mode that you mean with "
                "init=, or rule the other out with a prior",
            )
    return None


def _ridge(elements: Elements, worst: list[Element]) -> Cause | None:
    """A parameter among `worst` that moves as one with another parameter, within chains.

    Derived quantities are left out, since they follow the parameters that they are made from.
    """
    from scipy.stats import rankdata

    partners = [which for which in elements if elements.is_parameter(which)]
    if elements.count * elements.chains * elements.draws > _MAX_NUMBERS:
        short = [which for which in partners if elements.tables[which.variable].shape[-1] <= _SHORT]
        partners = short[:_MAX_PARTNERS]
    suspects = [which for which in worst if which in partners]
    if not suspects:
        return None
    draws = np.stack([elements.values(which) for which in partners], -1)
    with np.errstate(all="ignore"):
        ranks = rankdata(draws, axis=1) - (elements.draws + 1) / 2
        norms = np.sqrt(np.sum(ranks**2, (0, 1)))
        ranks = np.nan_to_num(ranks / norms)  # so that a sum of products is a correlation
    for which in suspects:
        correlations = np.einsum("cd,cde->e", ranks[..., partners.index(which)], ranks)
        # Ignore the exact correlation of an element with itself, or with its twin in a simplex or a symmetric matrix.
        is_same_variable = np.array([other.variable == which.variable for other in partners])
        correlations[is_same_variable & (np.abs(correlations) > 1 - 1e-9)] = 0
        closest = int(np.abs(correlations).argmax())
        if abs(correlations[closest]) > _RIDGE:
            return Cause(
                f"{elements.label(which)} and {elements.label(partners[closest])} lie on a ridge (rank correlation "
                f"{correlations[closest]:.3f}), so the data tells only a combination of them",
                "Give one of them a firmer prior, fix it, or make that combination the parameter",
            )
    return None


def _unsettled(elements: Elements) -> Cause | None:
    """A warm-up that ended while the chains still drifted."""
    notes = elements.posterior.attrs
    if notes.get("warmup_settled", 1):
        return None
    length = int(notes["tuning_steps"])
    return Cause(
        f"warm-up had not settled after {length} transitions",
        f"Try warmup={max(1000, 3 * length)}; if the chains still drift, look for an improper posterior",
    )
