"""Pareto-smoothed importance sampling (Vehtari et al. 2024), by ArviZ, for weights of any shape.

The *Pareto k* of some weights says how heavy their tail is. The higher it is, the less their estimate can be trusted.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl._fit.replaying import Arrays
from ppl._utils.arviz import pareto_smoothed
from ppl._utils.warnings import warnings_ignored

_MIN_TAIL = 5  # draws; ArviZ fits no shorter tail
_SMALL_SHARE = 1 / 400  # of the total weight; smoothing a tail below that moves a score by a few thousandths
_NEAR_EQUAL = 1.5  # times the mean weight, the limit that replaces `_SMALL_SHARE` when the draws are few
_MEASURED = 20  # elements of the posterior, whose mean efficiency stands for all
_MEASURED_OF_EACH = 5  # elements of one variable, so that a large one does not crowd out the rest
_FLAT = 1e-9  # a spread of log weights that is only rounding


class Smoothed(NamedTuple):
    """Smoothed importance weights, and the shape of their tails."""

    log_weights: np.ndarray  # by row and draw; each row's weights sum to 1
    pareto_k: np.ndarray  # by row


def good_k(draws: int) -> float:
    """The largest Pareto k at which importance sampling from so many draws can be trusted, as in ArviZ."""
    return min(1 - 1 / math.log10(max(draws, 11)), 0.7)


def is_light(largest_share: np.ndarray, draws: int) -> np.ndarray:
    """Whether the largest weight is so small a share of all that the shape of their tail does not matter."""
    return largest_share <= max(_SMALL_SHARE, _NEAR_EQUAL / draws)


def relative_efficiency(values: Arrays, chains: int) -> float:
    """The effective sample size of a fit's draws over their count, which sets the length of the tail to smooth.

    It is the mean over a few elements of the posterior, or 1 if none varies or the chains are too short.
    """
    import arviz

    elements = []
    for draws in values.values():
        columns = draws.reshape(len(draws), -1).T[:_MEASURED_OF_EACH]
        elements += [column.reshape(chains, -1).astype(float) for column in columns if column.min() < column.max()]
    if not elements or elements[0].shape[1] < 4:  # ArviZ takes no shorter chain
        return 1.0
    return float(np.mean([arviz.ess(each, method="mean") / each.size for each in elements[:_MEASURED]]))


def smoothed(log_weights: np.ndarray, efficiency: float) -> Smoothed:
    """Smooth and normalise log weights, which are by row and draw, and give each row's Pareto k.

    ArviZ's k is noisy: it passes one row in ten whose true k is 1. Hill's (1975) estimate from the same tail has half
    that noise, so it is reported where it fails a row that ArviZ's would pass, and where ArviZ gives none. A row whose
    weights are all light, as `is_light` judges, gets 0 in place of a high k.

    If the draws are too few to fit a tail, nothing is smoothed, and k is infinite for every row that is not light.
    """
    from scipy.special import logsumexp

    draws = log_weights.shape[1]
    tail_length = int(min(draws / 5, 3 * math.sqrt(draws / efficiency)))  # as in the paper
    with warnings_ignored(), np.errstate(all="ignore"):
        log_weights = log_weights - logsumexp(log_weights, 1, keepdims=True)
        is_harmless = is_light(np.exp(log_weights.max(1)), draws)
        if tail_length < _MIN_TAIL:
            return Smoothed(log_weights, np.where(is_harmless, 0, np.inf))
        cut = draws - tail_length - 1
        partitioned = np.partition(log_weights, cut, axis=1)
        tail = partitioned[:, cut + 1 :]
        hill_k = np.nan_to_num(tail.mean(1) - partitioned[:, cut], nan=np.inf, posinf=np.inf)
        pareto_k = hill_k.copy()
        has_tail = np.isfinite(hill_k) & (np.ptp(tail, axis=1) > _FLAT)  # ArviZ fails on a flat one
        if has_tail.any():
            log_weights[has_tail], pareto_k[has_tail] = pareto_smoothed(log_weights[has_tail], efficiency)
    limit = good_k(draws)
    only_hill_fails = (pareto_k <= limit) & (hill_k > limit)
    pareto_k = np.where(np.isnan(pareto_k) | only_hill_fails, hill_k, pareto_k)
    pareto_k[is_harmless & (pareto_k > limit)] = 0
    return Smoothed(log_weights, pareto_k)
