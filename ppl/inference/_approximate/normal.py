"""A normal distribution whose covariance has the form of an inverse mass matrix: scales, and a few eigenvectors."""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.mass_matrix import MASS_MATRICES, Correlation, MassMatrix, fitted_correlation


class _Richest(MassMatrix):
    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        return fitted_correlation(x, g)


class NormalApproximation(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    correlation: Correlation

    @classmethod
    def of_root(cls, mean: np.ndarray, root: np.ndarray) -> "NormalApproximation":
        scale = np.linalg.norm(root, axis=1)
        directions, widths, _ = np.linalg.svd(root / scale[:, None])
        return cls(mean, scale, Correlation(directions.T, widths**2))

    @classmethod
    def fits(cls, points: Point) -> list["NormalApproximation"]:
        """Without correlations and with, each with the least Fisher divergence at these rows. Exact for a normal."""
        x, g, found = points.position, points.gradient, []
        for kind in (MASS_MATRICES["diag"], _Richest()):
            (scale,), correlation = kind.fit(x[None], g[None], x.std(0)[None], 0)
            found.append(cls(x.mean(0) + scale * correlation.apply(scale * g.mean(0), 2), scale, correlation))
        return found

    def from_noise(self, noise: np.ndarray) -> np.ndarray:
        return self.mean + self.scale * self.correlation.apply(noise)

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return self.from_noise(generator.normal(size=(count, len(self.mean))))

    def logpdf(self, x: np.ndarray) -> np.ndarray:
        noise = self.correlation.apply((x - self.mean) / self.scale, -1)
        log_volume = np.log(self.scale * np.sqrt(2 * np.pi)).sum() + 0.5 * np.log(self.correlation.variances).sum()
        return -0.5 * np.sum(noise**2, -1) - log_volume
