"""Correct draws from normal approximations by Pareto-smoothed importance weights (Vehtari et al. 2024)."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ppl._target import Point
from ppl._utils.arviz import pareto_smoothed
from ppl._utils.errors import SamplingError
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._curvature import Evaluate

# The paper's two limits for the shape of the weights' tail: their variance is finite below the first, and no
# practical number of draws is enough above the second.
_SAFE_PARETO_K = 0.5
MAX_PARETO_K = 0.7
_ALL_BUT_EQUAL = 0.05  # the standard deviation of log weights below which their tail is only noise
# A normal breaks Stein's identities by this much if its mean is off by a quarter of a standard deviation, or its
# variance by a quarter. Less is tolerable in a quick look.
_STEIN_TOLERANCE = 0.25


class Weighted(NamedTuple):
    """Draws with importance weights that sum to 1."""

    points: Point
    weights: np.ndarray
    pareto_k: float

    @property
    def ess(self) -> float:
        """The number of equally weighted draws that they are worth."""
        return float(1 / np.sum(self.weights**2))

    def resampled(self, count: int, generator: np.random.Generator) -> Point:
        """Draws by systematic resampling, which repeats none more than it must.

        If Pareto k is too high to trust the weights, equal weights are used.
        """
        size = len(self.weights)
        weights = self.weights if self.pareto_k <= MAX_PARETO_K else np.full(size, 1 / size)
        levels = (generator.random() + np.arange(count)) / count
        rows = np.searchsorted(np.cumsum(weights), levels).clip(max=size - 1)
        return self.points.rows(generator.permutation(rows))

    def misfits(self) -> np.ndarray:
        """Flags for the coordinates that fail Stein's identities: E[g] = 0 and E[(x − x̄) g] = −1.

        Here x is a position, g is the gradient of the log density there, and E is over the posterior. Weights cannot
        show the mass that no draw came near, but the gradients at the edge of the draws point to it.
        """
        x, g, _ = self.points
        weights = self.weights
        x = x - weights @ x
        flags = np.zeros(x.shape[1], bool)
        sd = np.sqrt(weights @ x**2)
        for terms in g * sd, 1 + x * g:  # each has mean 0 and no units
            mean = weights @ terms
            standard_error = np.sqrt(weights**2 @ (terms - mean) ** 2)
            flags |= np.abs(mean) > _STEIN_TOLERANCE + 4 * standard_error  # 4, as many coordinates are tested
        return flags


def weighted(
    evaluate: Evaluate, normals: list[NormalApproximation], count: int, generator: np.random.Generator
) -> Weighted:
    """About `count` weighted draws from an equal mixture of the approximations.

    If their weights have a heavy tail, twice as many are drawn from a mixture that also has wider copies of the normals
    (Hesterberg 1995). Those draws are returned if their Pareto k is both lower and acceptable.
    """
    plain = _from_mixture(evaluate, normals, count, generator)
    if plain.pareto_k <= _SAFE_PARETO_K:
        return plain
    # A normal's draws lie in a shell whose thickness is 0.7 / √dim of its radius. Each normal is kept, and
    # gets two copies, which are wider by one thickness and by about three.
    widths = 1 + np.array([0, 0.7, 2]) / len(normals[0].mean) ** 0.5
    copies = [normal._replace(scale=normal.scale * width) for normal in normals for width in widths]
    wider = _from_mixture(evaluate, copies, 2 * count, generator)
    return wider if wider.pareto_k < min(plain.pareto_k, MAX_PARETO_K) else plain


def _from_mixture(
    evaluate: Evaluate, normals: list[NormalApproximation], count: int, generator: np.random.Generator
) -> Weighted:
    """Equally many draws from each normal, with smoothed weights against the mixture of all the normals.

    Draws whose density or gradient is not finite are dropped. If that is nearly all of them, it raises `SamplingError`.
    Weights that are all but equal are not smoothed, and get a Pareto k of 0.
    """
    per_normal = math.ceil(count / len(normals))
    points = evaluate(np.concatenate([normal.draw(generator, per_normal) for normal in normals]))
    if points.finite_rows.mean() < 0.05:  # of the usual 4,000, that leaves too few to fit the tail of their weights
        raise SamplingError("the log density is not finite at most draws of the approximation; use ppl.sample")
    points = points.rows(points.finite_rows)
    log_weights = points.log_density - logsumexp([normal.logpdf(points.position) for normal in normals], 0)
    if log_weights.std() < _ALL_BUT_EQUAL:
        return Weighted(points, softmax(log_weights), 0.0)
    smoothed, pareto_k = pareto_smoothed(log_weights - log_weights.max())
    return Weighted(points, softmax(smoothed), float(np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf)))
