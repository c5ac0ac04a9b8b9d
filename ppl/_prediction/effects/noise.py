"""Average out what is drawn afresh, such as new groups, so that an interval shows only the posterior's doubt."""

from collections.abc import Callable

import numpy as np

from ppl._fit.replaying import Arrays
from ppl._utils.errors import warn

# A set of new groups as large as the fitted one has about the posterior's own variance, so 16 of them add a sixteenth.
_FIRST_REPEATS = 16
_MOST_REPEATS = 256  # enough for the average of a single new group, where some dozens were fitted
_NOISE = 0.3  # of a result's spread. Noise of that size widens an interval by 5%


def without_noise(estimate: Callable[[int, int], Arrays]) -> Arrays:
    """The mean of estimates over enough fresh draws that their noise hardly widens the posterior.

    `estimate` takes how many to average over, and a number that picks their random stream. Their count is doubled until
    the estimates from its two halves agree. If they still do not at `_MOST_REPEATS`, it warns.
    """
    repeats = _FIRST_REPEATS // 2
    arrays = estimate(repeats, 0)
    while repeats < _MOST_REPEATS:
        others = estimate(repeats, repeats)  # each round has another count, so that also serves to number its stream
        is_settled = all(_is_settled(arrays[name], others[name]) for name in arrays)
        arrays = {name: (arrays[name] + others[name]) / 2 for name in arrays}
        repeats *= 2
        if is_settled:
            return arrays
    warn(
        f"effect: the average over {repeats} fresh draws for each draw of the fit is still noisy, so its intervals are "
        "too wide; average over more rows and groups, as by repeating the table with new labels"
    )
    return arrays


def _is_settled(half: np.ndarray, other_half: np.ndarray) -> bool:
    """Whether the noise in the mean of two halves is small beside its spread over the draws.

    Each is measured as the half-width of a 90% interval, since a variance would hang on a few far draws.
    """
    mean = (half + other_half) / 2
    noise = np.quantile(abs(half - mean), 0.9, axis=0)
    spread = np.quantile(abs(mean - np.median(mean, axis=0)), 0.9, axis=0)
    return bool((noise <= _NOISE * spread).all())
