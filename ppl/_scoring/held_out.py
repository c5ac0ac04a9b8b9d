"""The log predictive density of outcomes that a fit left out, with its Monte Carlo error.

That is the density's mean over the fit's draws. Where few draws give the outcome any density, what only held-out rows
depend on is integrated out. A far outlier is beyond that too. Its score is the ratio of the normalising constants of
the fits with it and without it, each of which bridge sampling gives.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jax import Array

from ppl._conditional.rows import over_held_out
from ppl._fit.pairing import left_out
from ppl._fit.replaying import ForOneDraw, in_batches, sites_of
from ppl._language.replay import Replay
from ppl._scoring.averages import Averages, RunningMeans, averaged
from ppl._scoring.evidence import Evidence
from ppl._scoring.outcome import ScoredOutcome, copies_of
from ppl._scoring.refits import Refit, Refits
from ppl._scoring.terms import TOLERANCE, density_of, pointwise
from ppl._utils.errors import ModelError

SETTLED_ERROR = 0.1  # of a mean over draws that needs no bridge, as about 100 of them then carry it
MAX_ERROR = 0.25  # of a score that is trusted; a mean with more rests on a dozen draws, and is biased too
_INTEGRAL_TOLERANCE = 0.1  # of each draw's integral; the errors average out


@dataclass
class HeldOutScores:
    """The scores that one fit gives to one copy at each of some places."""

    places: np.ndarray
    logs: np.ndarray
    deviations: np.ndarray  # as those of `Averages`, which show how the rows' errors go together
    bridge_errors: np.ndarray  # of the rows that were bridged, whose deviations are 0
    problems: list[str]  # of the fits that they rest on

    @classmethod
    def of(cls, places: np.ndarray, averages: Averages, refit: Refit) -> "HeldOutScores":
        return cls(places, *averages, np.zeros(len(places)), list(refit.problems))

    @property
    def errors(self) -> np.ndarray:
        return np.hypot(np.linalg.norm(self.deviations, axis=0), self.bridge_errors)


def mean_density(
    refit: Refit, outcome: ScoredOutcome, places: np.ndarray, log_weights: np.ndarray | None = None
) -> Averages:
    """The mean density of one copy of each of these whole events, over a refit's draws."""
    one = pointwise(refit.matched, [outcome.site.name], by_copy=True)
    return _mean_of(one, refit, outcome, places, log_weights)


def _mean_of(
    one: ForOneDraw, refit: Refit, outcome: ScoredOutcome, events: np.ndarray, log_weights: np.ndarray | None = None
) -> Averages:
    batches = in_batches(one, refit.matched.values, refit.draws, refit.matched.layout)
    tables = (batch[outcome.site.name] for batch in batches)
    return averaged((each.reshape(len(each), -1)[:, events] for each in tables), len(events), refit.draws, log_weights)


def held_out_scores(refit: Refit, outcome: ScoredOutcome, places: np.ndarray) -> HeldOutScores:
    """Each of these terms, given what the refit kept. No two may be parts of one event."""
    averages = _of_parts(refit, outcome, places) if outcome.splits_events else _of_events(refit, outcome, places)
    return HeldOutScores.of(places, averages, refit)


def _of_parts(refit: Refit, outcome: ScoredOutcome, places: np.ndarray) -> Averages:
    model = refit.matched.model
    layout = refit.matched.layout
    name = outcome.site.name
    is_kept = refit.kept[name] > 0
    is_scored = outcome.entries_of(places)

    def one(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
        site = sites_of(model, layout, Replay(layout, values, key))[name]
        gain = density_of(site, is_kept | is_scored) - density_of(site, is_kept)
        return {name: gain / copies_of(site, site.batch_ndim)}

    return _mean_of(one, refit, outcome, outcome.events_of(places))


def _of_events(refit: Refit, outcome: ScoredOutcome, places: np.ndarray) -> Averages:
    site = outcome.site
    averages = mean_density(refit, outcome, places)
    is_noisy = averages.errors > TOLERANCE
    if site.weights is not None:
        is_noisy &= site.weights.ravel()[places] % 1 == 0  # an integral is of one whole copy
    if not is_noisy.any():
        return averages
    is_kept = refit.kept[site.name].reshape(*site.batch_shape, -1).all(-1) & ~left_out(site, site.batch_ndim)
    with contextlib.suppress(ModelError):  # if an integral is out of reach, the errors of the draws stand
        marginal = over_held_out(refit.matched, site.name, is_kept, places[is_noisy], refit.draws, refit.stream)
        integrated = marginal.reading(places[is_noisy])
        means = RunningMeans(len(integrated), refit.draws)
        for each in marginal.integrals(integrated, _INTEGRAL_TOLERANCE):
            means.add(each.draws, np.searchsorted(integrated, each.places), each.logs)
        rows = np.searchsorted(places, integrated)
        averages.logs[rows], averages.deviations[:, rows] = means.averages()
    return averages


WithRow = Callable[[int], tuple[Evidence, list[str]]]  # of a place: the log normaliser with it, and its fit's problems


def bridge_rows(scores: HeldOutScores, rows: np.ndarray, refits: Refits, refit: Refit, with_row: WithRow) -> None:
    """Give these rows of the scores the ratio of normalising constants, wherever that has the smaller error."""
    if not len(rows) or not refits.can_bridge():
        return
    below = refits.log_normaliser(refit)
    for row in rows:
        if below.error >= scores.errors[row]:
            continue
        above, problems = with_row(int(scores.places[row]))
        error = math.hypot(above.error, below.error)
        if error < scores.errors[row]:
            scores.logs[row] = above.estimate - below.estimate
            scores.deviations[:, row] = 0
            scores.bridge_errors[row] = error
            scores.problems += problems
