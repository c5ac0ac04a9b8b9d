"""Find the elements (scalars of a variable) whose tail index is ½ or more, so that their variance is infinite.

The mean of their draws then converges slowly or never, and its Monte Carlo error does not show that.
"""

import numpy as np

from ppl._diagnostics.convergence import Element, Elements
from ppl._utils.arviz import pareto_smoothed

_INFINITE_VARIANCE = 0.5
_LEAST_PARETO_K = 0.35  # one and a half standard errors of Pareto k below ½
_TAIL = 0.05  # the share of the draws that Hill's estimate reads
_LEAST_DRAWS = 400  # which leave 20 in the tail
_WIDE = 15  # the range in interquartile ranges: about 6 for a normal, 8 for an exponential, and 50 at an index of ½
_SAMPLED = 100  # draws, which give the interquartile range to about an eighth


def heavy_tailed(elements: Elements) -> dict[Element, float]:
    """The elements whose tails are too heavy for a variance, with their tail indices.

    The index is Hill's estimate, which is steady, but is high for a skewed or a bounded distribution too. So an element
    is reported only if ArviZ's Pareto k is high as well.
    """
    count = elements.chains * elements.draws
    if count < _LEAST_DRAWS:
        return {}
    tail_length = int(_TAIL * count)
    # Hill's estimate has an sd of index / √length, and the largest of n normal errors is about √(2 log n) sds.
    by_chance = _INFINITE_VARIANCE * np.sqrt(2 * np.log(elements.count + 2) / tail_length)
    found = {}
    for which in elements.pick(np.flatnonzero(elements.scores(_is_wide))):
        draws = elements.values(which)
        with np.errstate(all="ignore"):
            log_distances = np.sort(np.log(abs(draws - np.median(draws))), axis=None)
            hill_index = float(np.mean(log_distances[-tail_length:] - log_distances[-tail_length - 1]))
            if not _INFINITE_VARIANCE + by_chance < hill_index < np.inf:
                continue
            _, pareto_k = pareto_smoothed(log_distances[count // 2 :] - log_distances[-1])
        if pareto_k > _LEAST_PARETO_K:
            found[which] = hill_index
    return found


def _is_wide(draws: np.ndarray) -> np.ndarray:
    """Flags for the elements whose range is many times their interquartile range, unless the latter is 0."""
    rows = draws.reshape(-1, draws.shape[-1])
    sample = np.sort(rows[:: len(rows) // _SAMPLED], 0)
    spread = sample[3 * len(sample) // 4] - sample[len(sample) // 4]
    return (spread > 0) & (np.ptp(rows, 0) > _WIDE * spread)
