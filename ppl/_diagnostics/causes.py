"""Look in the draws for why chains disagree or mix slowly, so that a warning can name a remedy that works."""

from typing import NamedTuple

import numpy as np

from ppl._diagnostics.convergence import Element, Elements

_RIDGE = 0.98  # the rank correlation within chains from which two parameters count as one
_EXAMINED, _MAX_NUMBERS = 4, 2**22


class Cause(NamedTuple):
    finding: str
    advice: str


def cause_of(elements: Elements, worst: list[Element], log_densities: np.ndarray | None) -> Cause | None:
    """`worst` lists the elements at fault, the worst first."""
    if elements.draws < 50:
        return None
    worst = worst[:_EXAMINED]
    return (
        _switched_labels(elements, log_densities)
        or _separate_modes(elements, worst)
        or _ridge(elements, worst)
        or _unsettled(elements)
    )


def _spread(draws: np.ndarray) -> np.ndarray:
    """Within chains, by element."""
    return np.sqrt(np.median(draws.var(1), 0))


def _switched_labels(elements: Elements, log_densities: np.ndarray | None) -> Cause | None:
    """Only modes of equal density can be one mode with its labels exchanged."""
    if log_densities is not None and np.ptp(log_densities.mean(1)) > 1 + 0.5 * np.median(log_densities.std(1)):
        return None
    for name, table in elements.tables.items():
        if not (2 <= table.shape[-1] <= 50 and elements.chains > 1 and table.dtype.kind == "f"):
            continue
        means = table.mean(1)
        apart, once_sorted = (np.ptp(each, 0).max() for each in (means, np.sort(means, 1)))
        if apart > 3 * _spread(table).min() and once_sorted < apart / 5:
            return Cause(
                f"the chains hold the same values of {name} in different orders, which is label switching",
                f"Give {name} an Ordered prior, or otherwise tell its components apart",
            )
    return None


def _separate_modes(elements: Elements, worst: list[Element]) -> Cause | None:
    if elements.chains > 1 and elements.groups is None:
        for which in worst:
            x = elements.values(which)
            order, halves = np.argsort(x.mean(1)), np.array_split(x, 2, axis=1)
            bottoms: np.ndarray = np.quantile(x, 0.01, axis=1)
            tops: np.ndarray = np.quantile(x, 0.99, axis=1)
            gaps = bottoms[order[1:]] - tops[order[:-1]]
            is_still = (np.abs(halves[0].mean(1) - halves[1].mean(1)) < 0.7 * x.std(1)).all()
            if is_still and gaps.max() > 0:
                low, high = (np.sort(part) for part in np.split(order, [gaps.argmax() + 1]))
                return Cause(
                    f"chains {low.tolist()} and {high.tolist()} sit in separate modes, with {elements.label(which)} "
                    "near "
                    f"{x[low].mean():.3g} and {x[high].mean():.3g}",
                    "More draws will not join them. Compare their lp; start every chain in the mode that you mean with "
                    "init=, or rule the other out with a prior",
                )
    return None


def _ridge(elements: Elements, worst: list[Element]) -> Cause | None:
    """Among the parameters alone, as a derived quantity follows its own closely."""
    from scipy.stats import rankdata

    def ranks(draws: np.ndarray) -> np.ndarray:
        centred = rankdata(draws, axis=1) - (draws.shape[1] + 1) / 2
        return centred / np.sqrt(np.sum(centred**2, (0, 1)))

    others = [which for which in elements if elements.is_parameter(which)]
    if elements.count * elements.chains * elements.draws > _MAX_NUMBERS:
        others = [which for which in others if elements.tables[which.variable].shape[-1] <= 20][:200]
    if not (suspects := [which for which in worst if which in others]):
        return None
    with np.errstate(all="ignore"):
        table = np.nan_to_num(ranks(np.stack([elements.values(which) for which in others], -1)))
    for which in suspects:
        correlations = np.einsum("cd,cde->e", table[..., others.index(which)], table)
        # An element follows itself exactly, and its twin in a simplex or a symmetric matrix.
        is_own = np.array([other.variable == which.variable for other in others])
        correlations[is_own & (np.abs(correlations) > 1 - 1e-9)] = 0
        if abs(correlations[partner := int(np.abs(correlations).argmax())]) > _RIDGE:
            pair = f"{elements.label(which)} and {elements.label(others[partner])}"
            return Cause(
                f"{pair} lie on a ridge (rank correlation {correlations[partner]:.3f}), so the data tells only a "
                "combination of them",
                "Give one of them a firmer prior, fix it, or make that combination the parameter",
            )
    return None


def _unsettled(elements: Elements) -> Cause | None:
    if elements.posterior.attrs.get("warmup_settled", 1):
        return None
    length = int(elements.posterior.attrs["tuning_steps"])
    return Cause(
        f"warm-up had not settled after {length} transitions",
        f"Try warmup={max(1000, 3 * length)}; if the chains still drift, look for an improper posterior",
    )
