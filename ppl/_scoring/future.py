"""Leave-future-out cross-validation (Bürkner, Gabry and Vehtari 2020).

A fit of the times before some cut serves later cuts too, once each draw is weighted by the density of what came
between. The model is fitted again when those weights can no longer be trusted.

A *cut* is the first time that a fit leaves out. An *event* is a set of entries with one joint density, such as a whole
series. A *term* is what gets one score: an event, or one time of it. Its *place* is its position among the outcome's
terms, flattened. A term with a whole weight of n stands for n identical *copies*.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl._fit.replaying import in_batches, sites_of
from ppl._language.density import total
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Replay
from ppl._leaks.search import check_no_leak
from ppl._leaks.splits import ByTimes
from ppl._model import Model
from ppl._scoring.averages import Averages, RunningMeans
from ppl._scoring.held_out import HeldOutScores, mean_density
from ppl._scoring.outcome import ScoredOutcome, copies_of, weights_by_entry
from ppl._scoring.refits import Refit, Refits
from ppl._scoring.smoothing import good_k, relative_efficiency, smoothed
from ppl._scoring.tally import Tally, fold_scores
from ppl._scoring.terms import density_of
from ppl._scoring.timeline import Timeline, timeline_of
from ppl._utils.errors import ModelError

_MAX_REUSED_ERROR = 0.05  # of a score from an earlier fit; a few times that of a fit of its own
_KEPT_NUMBERS = 2**24  # of densities that are kept to be used again; 128 MiB


def leave_future_out(
    model: Model, layout: Layout, site: Site, count: int, dim: str | None, seed: int, options: Mapping[str, object]
) -> object:
    """Score each of the last `count` times, given all before it, and return ArviZ's result.

    It refuses a model in which a held-out value would help to predict itself.
    """
    timeline = timeline_of(model, site, layout, dim)
    length = len(timeline.labels)
    if count >= length:
        raise ModelError(f"cross_validate: future={count} leaves none of the {length} times of {site.where} to fit")
    first = length - count
    ndim = max(timeline.axis + 1, site.batch_ndim)
    time_of_place = _time_of_place(timeline, site, ndim)
    outcome = ScoredOutcome(site, layout, ndim, "cross_validate", skipped=time_of_place < first)
    if not len(outcome.places):
        raise ModelError(f"cross_validate: the last {count} times of {site.where} are all missing")
    refits = Refits(model, outcome, "cross_validate", seed, options)
    check_no_leak(model, ByTimes(site, timeline.times, first), "cross_validate")

    time_of_scored = time_of_place.ravel()[outcome.places]
    times = np.unique(time_of_scored).tolist()
    tally = Tally(outcome)
    pareto_k = np.zeros(len(outcome.places))
    cuts: list[int] = []  # the times at which a fit was made
    forecaster = None
    for time in refits.tracked(times, len(times), "times"):
        is_now = time_of_scored == time
        reused = forecaster.reused(time, outcome.places[is_now]) if forecaster else None
        if reused:
            scores, pareto_k[is_now] = reused
        else:
            forecaster = _Forecaster(refits, timeline, time)
            scores = fold_scores(refits, forecaster.refit, outcome.places[is_now])
            cuts.append(time)
        tally.add(scores, outcome.by_copy(is_now), timeline.labels[time], cuts[-1])

    assert forecaster is not None
    return tally.result(
        "lfo",
        _fitted_logs(forecaster, refits, timeline),
        n_samples=forecaster.refit.draws,
        good_k=good_k(forecaster.refit.draws),
        pareto_k=outcome.labelled(outcome.by_copy(pareto_k)),
        forecast_horizon=1,
        min_observations=first,
        refits=timeline.positions[cuts[1:]],
        n_refits=len(cuts) - 1,
    )


def _time_of_place(timeline: Timeline, site: Site, ndim: int) -> np.ndarray:
    """The time of each term along the outcome's first `ndim` axes."""
    return timeline.times[site.name].reshape(*site.shape[:ndim], -1)[..., 0]


def _fitted_logs(last: "_Forecaster", refits: Refits, timeline: Timeline) -> np.ndarray:
    """The log mean density of every scored place under the posterior given all the times.

    The `last` fit is reweighted to that posterior if its weights can be trusted. Otherwise one more fit is made.
    """
    end = len(timeline.labels)
    places = refits.outcome.places
    reused = last.reused(end, places)
    if reused:
        scores, _ = reused
        return scores.logs
    return _Forecaster(refits, timeline, end).mean_density(places).logs


class _Past(NamedTuple):
    """By draw, the log density of what came before some time."""

    total: np.ndarray  # of all the outcomes that have times
    by_event: np.ndarray  # of one copy of each scored series. It is empty unless the times are parts of events


class _Forecaster:
    """A fit of the times before a cut, which can also stand in for fits up to later cuts."""

    def __init__(self, refits: Refits, timeline: Timeline, cut: int) -> None:
        self._model = refits.model
        self._outcome = refits.outcome
        self._times = timeline.times
        self._time_of_place = _time_of_place(timeline, self._outcome.site, len(self._outcome.shape)).ravel()
        self._cut = cut
        sites = self._outcome.layout.sites
        kept = {name: weights_by_entry(sites[name]) * (times < cut) for name, times in self._times.items()}
        self.refit: Refit = refits.fit(kept, cut)
        self._efficiency = relative_efficiency(self.refit.matched.values, self.refit.chains)
        self._recent: dict[int, _Past] = {}  # the latest results of `_before`

    def reused(self, cut: int, places: np.ndarray) -> tuple[HeldOutScores, float] | None:
        """The scores that a fit up to a later cut would give these places, and the Pareto k of the draws' weights.

        Returns None if the weights cannot be trusted or the scores are too noisy. The model must then be fitted again.
        """
        layout = self._outcome.layout
        if layout.summed and any(layout.sites[name].has_copies for name in self._times):
            return None  # each copy has discrete parameters of its own, but a draw holds those of one copy alone
        log_ratios = self._before(cut).total - self._total_at_cut
        (log_weights,), (pareto_k,) = smoothed(log_ratios[None], self._efficiency)
        if pareto_k > good_k(self.refit.draws):
            return None
        averages = self.mean_density(places, log_weights)
        if averages.errors.max() > _MAX_REUSED_ERROR:
            return None
        return HeldOutScores.of(places, averages, self.refit), pareto_k

    def mean_density(self, places: np.ndarray, log_weights: np.ndarray | None = None) -> Averages:
        """The mean density of each of these places over the draws. A time of a series is given the times before it."""
        if not self._outcome.splits_events:
            return mean_density(self.refit, self._outcome, places, log_weights)
        means = RunningMeans(len(places), self.refit.draws, log_weights)
        times = self._time_of_place[places]
        for time in np.unique(times).tolist():
            earlier = self._before(time).by_event
            given_earlier = self._before(time + 1).by_event - earlier
            rows = np.flatnonzero(times == time)
            means.add(slice(None), rows, given_earlier[:, self._outcome.events_of(places[rows])])
        return means.averages()

    @cached_property
    def _total_at_cut(self) -> np.ndarray:
        return self._before(self._cut).total

    def _before(self, time: int) -> _Past:
        """`_densities_before`, with the last few results kept, since successive times ask for the same ones."""
        if time not in self._recent:
            past = self._densities_before(time)
            self._recent[time] = past
            room = max(2, _KEPT_NUMBERS // (past.total.size + past.by_event.size))
            if len(self._recent) > room:
                del self._recent[next(iter(self._recent))]
        return self._recent[time]

    def _densities_before(self, time: int) -> _Past:
        """The log densities of the outcomes' entries before this time, by running the model at every draw."""
        layout = self._outcome.layout
        scored = self._outcome.site.name

        def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
            sites = sites_of(self._model, layout, Replay(layout, values, key))
            terms = {name: density_of(sites[name], times < time) for name, times in self._times.items()}
            by_event = (terms[scored] / copies_of(sites[scored], terms[scored].ndim)).ravel()
            wanted = by_event if self._outcome.splits_events else by_event[:0]
            return {"total": total(list(terms.values())), "by_event": wanted}

        batches = list(in_batches(at_one_draw, self.refit.matched.values, self.refit.draws, layout))
        return _Past(*(np.concatenate([batch[field] for batch in batches]) for field in _Past._fields))
