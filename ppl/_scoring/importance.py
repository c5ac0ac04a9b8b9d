"""Each row's leave-one-out score from the draws of the whole fit, by importance sampling.

A row's *own* unknowns are those that no other row reads. A row is an *edge* if it alone bounds a parameter, as the
largest of uniform rows does. The fit without it has mass where the whole fit has none, and no weights can show that.

A row's *place* is its position in the flattened outcome, and its *terms* are its log densities at the draws.
"""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from ppl._conditional.integrating import Round
from ppl._conditional.rows import over_own
from ppl._fit.replaying import Arrays
from ppl._language.replay import Flags
from ppl._scoring.averages import log_sum_errors
from ppl._scoring.outcome import ScoredOutcome
from ppl._scoring.shared_values import has_shared_values
from ppl._scoring.smoothing import is_light, smoothed
from ppl._scoring.table import DensityTable
from ppl._scoring.terms import TOLERANCE
from ppl._utils.errors import ModelError

_FEW_ROWS = 1000  # ArviZ smooths so many in about a second, so each gets its own Pareto k
_CHUNK = 2**20  # numbers that are smoothed at once; ArviZ makes several copies
_FINITE_VARIANCE = 0.5  # the Pareto k below which weights have a finite variance
_STRETCH = 1.5  # of the draws about their mean, which carries some just past the edge of the posterior
_OWN_VALUES = 12  # tried at each point; if half of all values make a row possible, all miss 1 time in 4,096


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
    Rows that have unknowns of their own may be scored again with those integrated out. An edge gets an infinite Pareto
    k.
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
    may_have_edges = _has_moving_support(outcome) or outcome.site.kind == "factor"
    if may_have_edges:
        is_single = outcome.copies == 1  # a weighted row's other copies would keep the bound in place
        scores.is_edge = np.isin(np.arange(size), _edges(table, own={})) & is_single
    integrated, own = _integrate_own_unknowns(scores, table, outcome, efficiency, seed)
    if may_have_edges and integrated:
        scores.is_edge[integrated] = np.isin(integrated, _edges(table, own))
    scores.pareto_k[scores.is_edge] = np.inf
    return scores


def _score_smoothed(scores: LooScores, places: np.ndarray, terms: np.ndarray, efficiency: float) -> np.ndarray:
    """Write the smoothed scores of these places into `scores`, and return the log of each one's mean density.

    `terms` is by place and draw.
    """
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
    """Whether parameters may decide which values the outcome can take, so that a row may be an edge."""
    return outcome.site.kind == "observe" and not outcome.site.is_inside and not outcome.splits_events


def _integrate_own_unknowns(
    scores: LooScores, table: DensityTable, outcome: ScoredOutcome, efficiency: float, seed: int
) -> tuple[list[int], Flags]:
    """Score again the rows that have unknowns of their own, with those integrated out, if any of them is in doubt.

    Returns the places that were scored again, and by site the flags of the entries that are some row's own.
    """
    layout = outcome.layout
    site = outcome.site
    is_in_doubt = (scores.pareto_k > _FINITE_VARIANCE) | scores.is_edge | _has_moving_support(outcome)
    done: list[int] = []
    own: Flags = {}
    if outcome.splits_events or has_shared_values(layout) or not is_in_doubt.any():
        return done, own
    unweighted = outcome.places if site.weights is None else np.flatnonzero(site.weights == 1)
    with contextlib.suppress(ModelError):  # an integral that is out of reach leaves the row to its Pareto k
        marginal = over_own(table.matched, site.name, outcome.places, table.count, [seed])
        if marginal is None:
            return done, own
        own = marginal.unknowns.flags
        places = marginal.reading(np.intersect1d(unweighted, outcome.places))  # those that have own unknowns
        if not is_in_doubt[places].any():
            return done, own
        for piece in table.pieces(places):
            terms = np.empty((table.count, len(piece)))
            for integrals in Round(marginal, piece, TOLERANCE).integrals():
                terms[integrals.draws] = integrals.logs
            _score_smoothed(scores, piece, terms.T, efficiency)
            done += piece.tolist()
    return done, own


def _edges(table: DensityTable, own: Flags) -> np.ndarray:
    """The places that are edges, with repeats.

    The draws are stretched away from their mean, and a row is an edge if it is the only impossible one at some such
    point. It must stay so at several other draws of the entries flagged in `own`, since those are integrated out.
    """
    if not table.matched.layout.is_traceable:  # a body that runs in Python refuses a scale stretched below 0
        return np.zeros(0, int)

    def points(shift: int) -> Arrays:
        """The stretched draws, each with the own entries of the draw that comes `shift` before it."""
        found = {}
        for name, draws in table.matched.values.items():
            centre = draws.mean(0)
            stretched = centre + _STRETCH * (draws - centre) if draws.dtype.kind == "f" else draws
            found[name] = np.where(own[name], np.roll(draws, shift, 0), stretched) if name in own else stretched
        return found

    causes = _sole_causes(table, points(0))
    for shift in range(1, _OWN_VALUES):
        if not own or (causes < 0).all():
            break
        causes[_sole_causes(table, points(shift)) != causes] = -1
    return causes[causes >= 0]


def _sole_causes(table: DensityTable, points: Arrays) -> np.ndarray:
    """For each point, the one place that is impossible there; or −1 if none is, or several are."""
    causes = []
    for terms in table.batches(points):
        is_impossible = terms == -np.inf
        causes.append(np.where(is_impossible.sum(1) == 1, is_impossible.argmax(1), -1))
    return np.concatenate(causes)
