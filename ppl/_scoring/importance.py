"""Each row's leave-one-out score from the draws of the whole fit, by importance sampling."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from ppl._conditional.integrating import Round
from ppl._conditional.rows import over_own
from ppl._scoring.averages import log_sum_errors
from ppl._scoring.outcome import ScoredOutcome
from ppl._scoring.shared_values import has_shared_values
from ppl._scoring.smoothing import is_light, smoothed
from ppl._scoring.table import DensityTable
from ppl._scoring.terms import TOLERANCE
from ppl._utils.errors import ModelError

_FEW_ROWS = 1000  # ArviZ smooths so many in about a second, so each gets its own Pareto k
_CHUNK = 2**20  # numbers that are smoothed at once; ArviZ makes several copies
_FINITE_VARIANCE = 0.5  # the Pareto k below which weights have one
_STRETCH = 1.5  # of the draws about their mean, which carries some just past the edge of the posterior


@dataclass
class LooScores:
    """The leave-one-out scores of an outcome, by place. Each repair overwrites some."""

    logs: np.ndarray
    errors: np.ndarray  # their Monte Carlo errors
    pareto_k: np.ndarray
    fitted_logs: np.ndarray  # the log mean density under the whole fit
    is_edge: np.ndarray  # whether the row rules out parameters that the others allow

    def set(self, place: int, log: float, error: float, pareto_k: float) -> None:
        self.logs[place] = log
        self.errors[place] = error
        self.pareto_k[place] = pareto_k


def importance_sampled(table: DensityTable, outcome: ScoredOutcome, efficiency: float, seed: int) -> LooScores:
    """Score every place. `efficiency` is the effective sample size of the draws over their count.

    A large table first gets a quick pass with raw weights, and then only the rows with a heavy weight are smoothed.
    """
    size = outcome.copies.size
    scores = LooScores(np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size, bool))
    places = outcome.places
    is_compiled = table.matched.layout.is_traceable and bool(table.matched.values)
    if len(places) > _FEW_ROWS and is_compiled:
        raw = table.raw_weights()
        scores = replace(scores, logs=raw.logs, errors=raw.errors, fitted_logs=raw.fitted_logs)
        is_settled = np.isfinite(raw.logs) & np.isfinite(raw.fitted_logs) & is_light(raw.largest_share, table.count)
        places = places[~is_settled[places]]
    for piece in table.pieces(places):
        scores.fitted_logs[piece] = _score_smoothed(scores, piece, table.terms(piece), efficiency)
    integrated = _integrate_own_unknowns(scores, table, outcome, efficiency, seed)
    if _has_moving_support(outcome):
        scores.is_edge = _edges(table) & (outcome.copies == 1)
        scores.is_edge[integrated] = False
        scores.pareto_k[scores.is_edge] = np.inf
    return scores


def _score_smoothed(scores: LooScores, places: np.ndarray, terms: np.ndarray, efficiency: float) -> np.ndarray:
    """Score these places from their terms by place and draw, and return the log of each one's mean density."""
    from scipy.special import logsumexp

    draws = terms.shape[1]
    log_means = np.empty(len(places))
    chunk_count = min(len(places), 1 + terms.size // _CHUNK)
    for rows in np.array_split(np.arange(len(places)), chunk_count):
        chunk = terms[rows]
        chunk = np.ascontiguousarray(chunk)
        log_weights, pareto_k = smoothed(-chunk, efficiency)
        scores.logs[places[rows]] = logsumexp(log_weights + chunk, 1)
        scores.errors[places[rows]] = log_sum_errors(np.exp(log_weights))
        scores.pareto_k[places[rows]] = pareto_k
        log_means[rows] = logsumexp(chunk, 1) - np.log(draws)
    return log_means


def _has_moving_support(outcome: ScoredOutcome) -> bool:
    """Whether parameters may decide which values the outcome can take. Its weights then hide what they miss."""
    return outcome.site.kind == "observe" and not outcome.site.is_inside and not outcome.splits_events


def _integrate_own_unknowns(
    scores: LooScores, table: DensityTable, outcome: ScoredOutcome, efficiency: float, seed: int
) -> list[int]:
    """Score again the rows that have unknowns of their own, with those integrated out, if any of them is in doubt.

    Returns the places that were scored again.
    """
    layout = outcome.layout
    site = outcome.site
    is_in_doubt = (scores.pareto_k > _FINITE_VARIANCE) | _has_moving_support(outcome)
    done: list[int] = []
    if outcome.splits_events or has_shared_values(layout) or not is_in_doubt.any():
        return done
    unweighted = outcome.places if site.weights is None else np.flatnonzero(site.weights == 1)
    with contextlib.suppress(ModelError):  # an integral that is out of reach leaves the row to its Pareto k
        marginal = over_own(table.matched, site.name, outcome.places, table.count, [seed])
        if marginal is None:
            return done
        places = marginal.reading(np.intersect1d(unweighted, outcome.places))
        if not is_in_doubt[places].any():
            return done
        for piece in table.pieces(places):
            terms = np.empty((table.count, len(piece)))
            for integrals in Round(marginal, piece, TOLERANCE).integrals():
                terms[integrals.draws] = integrals.logs
            _score_smoothed(scores, piece, terms.T, efficiency)
            done += piece.tolist()
    return done


def _edges(table: DensityTable) -> np.ndarray:
    """Flags for the places that alone rule out some point just beyond the draws, as the largest of uniform rows does.

    The fit without such a row has mass where the whole fit has none, and no weights can show that.
    """

    def stretched(draws: np.ndarray) -> np.ndarray:
        centre = draws.mean(0)
        return centre + _STRETCH * (draws - centre) if draws.dtype.kind == "f" else draws

    is_edge: np.ndarray = np.zeros(1, bool)
    if not table.matched.layout.is_traceable:  # a body that runs in Python refuses a scale stretched below 0
        return is_edge
    beyond = {name: stretched(draws) for name, draws in table.matched.values.items()}
    for terms in table.batches(beyond):
        is_impossible = terms == -np.inf
        has_one_cause = is_impossible.sum(1) == 1  # by draw
        is_edge = is_edge | is_impossible[has_one_cause].any(0)
    return is_edge
