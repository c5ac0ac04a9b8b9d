"""Correct draws from normal approximations by Pareto-smoothed importance weights (Vehtari et al. 2024)."""

from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from ppl._target import Point
from ppl._utils.arviz import pareto_smoothed
from ppl._utils.errors import SamplingError
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._curvature import Evaluate

_SAFE_PARETO_K, MAX_PARETO_K = 0.5, 0.7
_ALL_BUT_EQUAL = 0.05  # the standard deviation of log weights below which their tail is only noise
_STEIN_TOLERANCE = 0.25


class Weighted(NamedTuple):
    points: Point
    weights: np.ndarray
    pareto_k: float

    @property
    def ess(self) -> float:
        return float(1 / np.sum(self.weights**2))

    def resampled(self, count: int, generator: np.random.Generator) -> Point:
        """Systematically, which repeats no draw more than it must. Weights that cannot be trusted are not used."""
        weights = self.weights if self.pareto_k <= MAX_PARETO_K else np.full(len(self.weights), 1 / len(self.weights))
        rows = np.searchsorted(np.cumsum(weights), (generator.random() + np.arange(count)) / count)
        rows = generator.permutation(np.minimum(rows, len(weights) - 1))
        return jax.tree.map(lambda part: part[rows], self.points)

    def misfits(self) -> np.ndarray:
        """Flags for the coordinates that fail Stein's identities: E g = 0 and E (x − x̄) g = −1 under the posterior.

        Weights cannot show the mass that no draw came near, but the gradients at the edge of the draws point to it.
        """
        x = self.points.position - self.weights @ self.points.position
        flags = np.zeros(x.shape[1], bool)
        for terms in (self.points.gradient * np.sqrt(self.weights @ x**2), 1 + x * self.points.gradient):
            mean = self.weights @ terms
            flags |= np.abs(mean) > _STEIN_TOLERANCE + 4 * np.sqrt(self.weights**2 @ (terms - mean) ** 2)
        return flags


def weighted(
    evaluate: Evaluate, normals: list[NormalApproximation], count: int, generator: np.random.Generator
) -> Weighted:
    """About so many draws from an equal mixture of the approximations.

    If their weights have a heavy tail, wider copies join the mixture (Hesterberg 1995), and stay if they mend that.
    """
    plain = _weighted(evaluate, normals, count, generator)
    if plain.pareto_k <= _SAFE_PARETO_K:
        return plain
    widths = 1 + np.array([0, 0.7, 2]) / len(normals[0].mean) ** 0.5
    wider = _weighted(evaluate, [n._replace(scale=n.scale * w) for n in normals for w in widths], 2 * count, generator)
    return wider if wider.pareto_k < min(plain.pareto_k, MAX_PARETO_K) else plain


def _weighted(
    evaluate: Evaluate, normals: list[NormalApproximation], count: int, generator: np.random.Generator
) -> Weighted:
    points = evaluate(np.concatenate([normal.draw(generator, -(-count // len(normals))) for normal in normals]))
    usable = np.isfinite(points.log_density) & np.isfinite(points.gradient).all(1)
    if usable.mean() < 0.05:
        raise SamplingError("the log density is not finite at most draws of the approximation; use ppl.sample")
    points = jax.tree.map(lambda part: part[usable], points)
    logs = points.log_density - logsumexp([normal.logpdf(points.position) for normal in normals], 0)
    if logs.std() < _ALL_BUT_EQUAL:
        return Weighted(points, softmax(logs), 0.0)
    smoothed, pareto_k = pareto_smoothed(logs - logs.max())
    return Weighted(points, softmax(smoothed), float(np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf)))
