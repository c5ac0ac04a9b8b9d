"""The log predictive density of outcomes that a fit left out, with its Monte Carlo error."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ppl._conditional.rows import over_held_out
from ppl._errors import ModelError
from ppl._fit.replaying import ForOneDraw, in_batches, sites_of
from ppl._matching.matching import Matched
from ppl._model.replay import Replay
from ppl._scoring.scoring import pointwise

_BLOCKS = 20  # of consecutive draws, whose means give the error
_ACCURATE = 0.02  # the error of a row's score below which the draws alone will do
_MAX_ERROR = 0.4
_TOLERANCE = 0.1  # of each draw's integral; the errors average out


class Scores(NamedTuple):
    logs: np.ndarray
    errors: np.ndarray

    @property
    def is_noisy(self) -> bool:
        """Whether a score rests on so few draws that it is biased too, by an unknown amount."""
        return bool(self.errors.max() > _MAX_ERROR)


class _Means:
    """Running means of densities over the draws, by row and by block."""

    def __init__(self, rows: int, count: int) -> None:
        self._blocks = np.arange(count) * min(_BLOCKS, count) // count
        self._sums = np.full((self._blocks[-1] + 1, rows), -np.inf)

    def add(self, draws: slice, rows: Any, logs: np.ndarray) -> None:
        from scipy.special import logsumexp

        blocks = self._blocks[draws]
        for block in np.unique(blocks):
            self._sums[block, rows] = np.logaddexp(self._sums[block, rows], logsumexp(logs[blocks == block], 0))

    def scores(self) -> Scores:
        logs = np.logaddexp.reduce(self._sums) - math.log(len(self._blocks))
        with np.errstate(invalid="ignore"):
            ratios = np.exp(self._sums - logs) / np.bincount(self._blocks)[:, None]
        return Scores(logs, np.nan_to_num(ratios.std(0) / math.sqrt(max(len(ratios) - 1, 1)), nan=1))


def _averaged(batches: Iterable[np.ndarray], rows: np.ndarray, count: int) -> Scores:
    means, start = _Means(len(rows), count), 0
    for batch in batches:
        means.add(slice(start, start + len(batch)), slice(None), batch.reshape(len(batch), -1)[:, rows])
        start += len(batch)
    return means.scores()


def _by_draws(one: ForOneDraw, matched: Matched, name: str, rows: np.ndarray, count: int) -> Scores:
    return _averaged((batch[name] for batch in in_batches(one, matched.values, count, matched.layout)), rows, count)


def mean_density(matched: Matched, name: str, rows: np.ndarray, count: int) -> Scores:
    """The mean density of these terms of a site, flattened, over the draws."""
    return _by_draws(pointwise(matched, [name]), matched, name, rows, count)


def of_rows(matched: Matched, name: str, is_kept: np.ndarray, rows: np.ndarray, count: int, seed: list[int]) -> Scores:
    """Where the draws are too few for a row, what only the held-out rows depend on is integrated out."""
    scores, weights = mean_density(matched, name, rows, count), matched.layout.sites[name].weights
    is_whole = True if weights is None else weights.ravel()[rows] == 1
    if not (is_noisy := scores.errors > _ACCURATE).any():
        return scores
    with contextlib.suppress(ModelError):  # the errors of the draws then stand, and are reported
        marginal = over_held_out(matched, name, is_kept, rows[is_noisy], count, seed)
        places, means = marginal.reading(rows[is_noisy & is_whole]), _Means(len(rows), count)
        for each in marginal.integrals(places, _TOLERANCE):
            means.add(each.draws, np.searchsorted(rows, each.places), each.logs)
        is_mended = np.isin(rows, places)
        scores = Scores(*(np.where(is_mended, new, old) for new, old in zip(means.scores(), scores, strict=True)))
    return scores


def of_entries(
    matched: Matched, name: str, kept: np.ndarray, scored: np.ndarray, events: np.ndarray, count: int
) -> Scores:
    """The scores of the scored entries of each of these events, such as a series, given those that were kept."""

    def one(values: Mapping[str, Array], key: Array) -> dict[str, Any]:
        site = sites_of(matched.model, matched.layout, Replay(matched.layout, values, key))[name]
        after, before = (
            site.distribution._logpdf_present(site.filled, site.absent | ~f) for f in (kept | scored, kept)
        )
        return {name: site.weighted(after - before)}

    return _by_draws(one, matched, name, events, count)
