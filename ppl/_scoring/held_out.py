"""The log predictive density of outcomes that a fit left out, with its Monte Carlo error.

The score is the log of the density's mean over the draws of a *refit*, which is a fit without those outcomes. If few
draws give a row any density, the unknowns that only held-out rows depend on are integrated out. A far outlier stays
noisy even then, and is *bridged*: its density is the ratio of the normalising constants of the fits with it and without
it, each of which bridge sampling gives.

An *event* is a set of entries with one joint density, such as a whole series. A *term* is what gets one score: an
event, or a part of one. Its *place* is its position among the outcome's terms, flattened. A term with a whole weight of
n stands for n identical *copies*.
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
from ppl._scoring.averages import Averages, RunningMeans
from ppl._scoring.outcome import ScoredOutcome, copies_of
from ppl._scoring.refits import Normaliser, Refit, Refits
from ppl._scoring.terms import TOLERANCE, density_of, pointwise
from ppl._utils.errors import ModelError

SETTLED_ERROR = 0.1  # a mean with no more error needs no bridge, as it rests on about 100 draws or more
MAX_ERROR = 0.25  # of a score that is trusted; a mean with more rests on a dozen draws, and is biased too
_INTEGRAL_TOLERANCE = 0.1  # of each draw's integral; the errors average out


@dataclass
class HeldOutScores:
    """The scores that one fit gives to one copy at each of some places."""

    places: np.ndarray
    logs: np.ndarray
    deviations: np.ndarray  # by block of consecutive draws and row: what the block adds to the row's error
    bridge_errors: np.ndarray  # of the rows that were bridged, whose deviations are 0
    problems: list[str]  # of the fits that they rest on

    @classmethod
    def of(cls, places: np.ndarray, averages: Averages, refit: Refit) -> "HeldOutScores":
        """The scores that are plain means over a refit's draws."""
        return cls(places, averages.logs, averages.deviations, np.zeros(len(places)), list(refit.problems))

    @property
    def errors(self) -> np.ndarray:
        """The Monte Carlo error of each score."""
        return np.hypot(np.linalg.norm(self.deviations, axis=0), self.bridge_errors)


def mean_density(
    refit: Refit, outcome: ScoredOutcome, places: np.ndarray, log_weights: np.ndarray | None = None
) -> Averages:
    """The mean density of one copy of each of these whole events, over a refit's draws."""
    at_one_draw = pointwise(refit.matched, [outcome.site.name], by_copy=True)
    return _mean_over_draws(at_one_draw, refit, places, log_weights)


def _mean_over_draws(
    at_one_draw: ForOneDraw, refit: Refit, events: np.ndarray, log_weights: np.ndarray | None = None
) -> Averages:
    """The mean density of these events, from a function that gives the log density of every event of one site."""
    means = RunningMeans(len(events), refit.draws, log_weights)
    start = 0
    for batch in in_batches(at_one_draw, refit.matched.values, refit.draws, refit.matched.layout):
        (logs,) = batch.values()
        stop = start + len(logs)
        means.add(slice(start, stop), slice(None), logs.reshape(len(logs), -1)[:, events])
        start = stop
    return means.averages()


def held_out_scores(refit: Refit, outcome: ScoredOutcome, places: np.ndarray) -> HeldOutScores:
    """The score of each of these terms, given what the refit kept. No two may be parts of one event."""
    averages = _of_parts(refit, outcome, places) if outcome.splits_events else _of_events(refit, outcome, places)
    return HeldOutScores.of(places, averages, refit)


def _of_parts(refit: Refit, outcome: ScoredOutcome, places: np.ndarray) -> Averages:
    """The mean density of a part of each of some events, such as one time of a series, given its kept parts."""
    model = refit.matched.model
    layout = refit.matched.layout
    name = outcome.site.name
    is_kept = refit.kept[name] > 0
    is_scored = outcome.entries_of(places)

    def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
        site = sites_of(model, layout, Replay(layout, values, key))[name]
        given_kept = density_of(site, is_kept | is_scored) - density_of(site, is_kept)
        return {name: given_kept / copies_of(site, site.batch_ndim)}

    return _mean_over_draws(at_one_draw, refit, outcome.events_of(places))


def _of_events(refit: Refit, outcome: ScoredOutcome, places: np.ndarray) -> Averages:
    """The mean density of some whole events.

    Where that mean is noisy, it is taken again with the unknowns that only held-out rows depend on integrated out.
    """
    site = outcome.site
    averages = mean_density(refit, outcome, places)
    is_noisy = averages.errors > TOLERANCE
    if site.weights is not None:
        is_noisy &= site.weights.ravel()[places] % 1 == 0  # an integral is of one whole copy
    if not is_noisy.any():
        return averages
    has_weight = refit.kept[site.name].reshape(*site.batch_shape, -1).all(-1)
    is_kept = has_weight & ~left_out(site, site.batch_ndim)
    with contextlib.suppress(ModelError):  # if an integral is out of reach, the errors of the draws stand
        marginal = over_held_out(refit.matched, site.name, is_kept, places[is_noisy], refit.draws, refit.stream)
        integrated = marginal.reading(places[is_noisy])  # those that depend on such an unknown
        means = RunningMeans(len(integrated), refit.draws)
        for integrals in marginal.integrals(integrated, _INTEGRAL_TOLERANCE):
            means.add(integrals.draws, np.searchsorted(integrated, integrals.places), integrals.logs)
        rows = np.searchsorted(places, integrated)
        averages.logs[rows], averages.deviations[:, rows] = means.averages()
    return averages


def bridge_rows(
    scores: HeldOutScores, rows: np.ndarray, refits: Refits, refit: Refit, with_place: Callable[[int], Normaliser]
) -> None:
    """Bridge these rows of `scores`, and overwrite each score whose error that lowers.

    `rows` are indices into the arrays of `scores`. `with_place` gives the normalising constant of a fit that has one
    more copy at a place than `refit` has. Nothing is done if the fits are unsuited to bridge sampling.
    """
    if not len(rows) or not refits.can_bridge():
        return
    without_row = refits.normaliser(refit)
    for row in rows:
        if without_row.error >= scores.errors[row]:
            continue
        with_row = with_place(int(scores.places[row]))
        error = math.hypot(with_row.error, without_row.error)
        if error < scores.errors[row]:
            scores.logs[row] = with_row.estimate - without_row.estimate
            scores.deviations[:, row] = 0
            scores.bridge_errors[row] = error
            scores.problems += with_row.problems
