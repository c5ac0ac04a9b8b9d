"""Move a fit's draws to the posterior without one row, by matching moments (Paananen et al. 2021).

Half of each chain shapes an affine map, in tempered steps. The other half is then moved and weighed, and its mean
weight is the ratio of the two posteriors' normalising constants. A good Pareto k does not show that the draws have
arrived: a cloud that stops short can have one. Weights that are nearly equal do show it, since the density without the
row must then fall away on every side of the cloud, as the fitted density does around the draws.

The *evenness* of weights is their effective count over their count. To *temper* them is to raise them to a power below
1. A row's *place* is its position in the flattened outcome, and its *term* is its log density.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppl._graph.cache import staged
from ppl._graph.tracing import library_code
from ppl._graph.vectorising import vectorised
from ppl._language.density import Density
from ppl._language.layout import Layout
from ppl._rewrites.joint import log_joint
from ppl._scoring.averages import log_sum_errors
from ppl._scoring.shared_values import has_shared_values
from ppl._scoring.smoothing import good_k, smoothed
from ppl._scoring.table import DensityTable
from ppl._scoring.terms import unconstrained

_MIN_EVENNESS = 0.3  # to accept a score; a normal cloud that is 1.1 standard deviations off has that
_STEP_EVENNESS = 0.3  # to which each step's weights are tempered, so that their moments are steady
_EVEN_ENOUGH = 0.8  # to stop, as further steps would lower the error by little
_MAX_STEPS = 40  # each moves the draws by about one standard deviation
_MAX_FULL_STEPS = 4  # with no tempering, after which the map has settled
_DRAWS_FOR_A_COORDINATE = 4  # of a half; with fewer, the noise of the means alone makes the weights uneven
_LEAST_VARIANCE = 0.1  # to which one step may shrink a direction; tempered weights ask for less only by chance
_COOLING = 0.8  # the power to which each round of tempering raises the weights; a finer search would gain little
_MIN_DRAWS = 200  # of a half; fewer say little of evenness

_SHAPING, _JUDGING = 0, 1  # the two halves of the draws


class MatchedScore(NamedTuple):
    """One row's leave-one-out score, from the moved draws."""

    log: float
    error: float
    pareto_k: float


class _AffineMap(NamedTuple):
    """From a whitened draw z to the point `mean + z @ root`."""

    mean: np.ndarray
    root: np.ndarray
    log_stretch: float  # the log of its volume over that of the map which whitened the draws


def can_match(layout: Layout, chains: int, draws: int) -> bool:
    """Whether moments can be matched for this model, from chains of so many draws."""
    half = chains * (draws // 2)
    has_enough = half >= max(_MIN_DRAWS, _DRAWS_FOR_A_COORDINATE * layout.coordinates.dim)
    return layout.is_traceable and not has_shared_values(layout) and layout.coordinates.dim > 0 and has_enough


class MomentMatcher:
    """Scores the rows of an outcome by moment matching, one at a time, with one compiled program."""

    def __init__(self, table: DensityTable, chains: int, efficiency: float, seed: int) -> None:
        positions = unconstrained(table.matched, np.random.default_rng(seed))
        positions = positions.reshape(chains, -1, positions.shape[-1])
        length = positions.shape[1] // 2
        halves = np.stack([positions[:, :length], positions[:, -length:]]).reshape(2, chains * length, -1)
        halves = np.nan_to_num(halves, posinf=0, neginf=0)  # a draw that was rounded onto a boundary
        mean = halves[_SHAPING].mean(0)
        deviations = (halves[_SHAPING] - mean) / np.sqrt(chains * length)
        root = np.linalg.qr(deviations, "r")  # of their covariance, which may be singular
        self._start = _AffineMap(mean, root, 0)
        self._whitened = (halves - mean) @ np.linalg.pinv(root)
        self._efficiency = efficiency
        self._evaluate = _compiled(table, halves[_SHAPING])
        self._log_joints = [self._evaluate(points, 0)[0] for points in halves]  # the same for any place

    def score(self, place: int) -> MatchedScore | None:
        """The row's score, or None if the moved draws do not show it to be right."""
        from scipy.special import logsumexp

        with np.errstate(all="ignore"):
            log_weights = self._log_weights(self._fitted_map(place), _JUDGING, place)
        if _evenness(log_weights) < _MIN_EVENNESS:
            return None
        count = len(log_weights)
        pareto_k = smoothed(log_weights[None], self._efficiency).pareto_k[0]
        if pareto_k > good_k(count):
            return None
        weights = np.exp(log_weights - log_weights.max())
        log_ratio = logsumexp(log_weights) - np.log(count)  # of the constant without the row to that with it
        return MatchedScore(-log_ratio, float(log_sum_errors(weights[None])[0]), pareto_k)

    def _log_weights(self, moved: _AffineMap, half: int, place: int) -> np.ndarray:
        """The log importance weights of one half of the draws, once this map has moved them.

        A weight is the density of the posterior without the row, over that of the moved draws. Neither is normalised.
        """
        log_joints, terms = self._evaluate(moved.mean + self._whitened[half] @ moved.root, place)
        log_weights = log_joints - terms + moved.log_stretch - self._log_joints[half]
        return np.where(np.isfinite(log_weights), log_weights, -np.inf)

    def _fitted_map(self, place: int) -> _AffineMap:
        """The map for this row. It moves the shaping half step by step, until its weights are even or no step helps."""
        moved = self._start
        full_steps = 0
        for _ in range(_MAX_STEPS):
            log_weights = self._log_weights(moved, _SHAPING, place)
            evenness = _evenness(log_weights)
            full_steps += evenness >= _STEP_EVENNESS
            is_lost = np.isfinite(log_weights).mean() <= _STEP_EVENNESS  # then no tempering makes them even
            if is_lost or evenness >= _EVEN_ENOUGH or full_steps > _MAX_FULL_STEPS:
                break
            moved = _stepped(moved, self._whitened[_SHAPING], _tempered(log_weights))
        return moved


def _compiled(table: DensityTable, points: np.ndarray) -> Callable[[np.ndarray, int], np.ndarray]:
    """Compile a function of unconstrained points and a place, for as many points as there are in `points`.

    The function returns an array of two rows: the log joint at each point, and the place's term at each point.
    """
    model = table.matched.model
    layout = table.matched.layout
    any_draw = {name: draws[0] for name, draws in table.matched.values.items()}  # it supplies the discrete values
    shape = *table.grouping(len(points)), points.shape[1]  # by group, point and coordinate; `np.resize` pads to it

    def at_each(points: Array, place: Array) -> tuple[Array, Array]:
        def at_one(x: Array) -> tuple[Array, Array]:
            sites = model._interpret(Density(layout, x)).sites
            values = any_draw | {name: sites[name].value for name in layout.coordinates}
            return log_joint(Density(layout, x), model._interpret, eager=False), table.at(values)[place]

        return jax.lax.map(vectorised(at_one), points)

    program = staged(at_each, np.resize(points, shape), np.int32(0))

    def evaluate(points: np.ndarray, place: int) -> np.ndarray:
        with library_code():
            found = program(np.resize(points, shape), np.int32(place))
        return np.array(found).reshape(2, -1)[:, : len(points)]

    return evaluate


def _evenness(log_weights: np.ndarray) -> float:
    """The effective sample size of some weights over their count: 1 if they are equal."""
    if not np.isfinite(log_weights.max()):
        return 0.0
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.mean() ** 2 / np.mean(weights**2))


def _tempered(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1, raised to a power that leaves them even enough."""
    from scipy.special import softmax

    while _evenness(log_weights) < _STEP_EVENNESS:
        log_weights = _COOLING * log_weights
    return softmax(log_weights)


def _stepped(moved: _AffineMap, whitened: np.ndarray, weights: np.ndarray) -> _AffineMap:
    """The next map after `moved`: it gives the draws the mean and the covariance that they have under these weights.

    It stretches only the directions whose variance changes by more than noise, which for one row are few.
    """
    count, size = whitened.shape
    shift = weights @ whitened
    weighted = (whitened - shift) * np.sqrt(weights)[:, None]
    variances, directions = np.linalg.eigh(weighted.T @ weighted)
    variances = variances.clip(_LEAST_VARIANCE)
    noise = 2 * np.sqrt(size * (weights @ weights - 1 / count))  # the edge of Wigner's semicircle
    stretches = np.where(abs(np.log(variances)) > noise, np.sqrt(variances), 1)
    root = (directions * stretches) @ directions.T @ moved.root
    return _AffineMap(moved.mean + shift @ moved.root, root, moved.log_stretch + np.log(stretches).sum())
