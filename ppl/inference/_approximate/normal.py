"""A normal distribution whose covariance has the form of an inverse mass matrix: scales, and a few eigenvectors."""

from typing import NamedTuple, Self

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.mass_matrix import Correlation, MassMatrix, fitted_correlation


class _Richest(MassMatrix):
    """The mass matrix with every correlation that the draws can show, whatever it would cost a sampler."""

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        return fitted_correlation(x, g)


class NormalApproximation(NamedTuple):
    """The distribution of mean + scale × (W z) for standard normal noise z, where W is the correlation's root."""

    mean: np.ndarray
    scale: np.ndarray
    correlation: Correlation

    @classmethod
    def of_root(cls, mean: np.ndarray, root: np.ndarray) -> Self:
        """The normal whose covariance is root rootᵀ."""
        scale = np.linalg.norm(root, axis=1)
        directions, widths, _ = np.linalg.svd(root / scale[:, None])
        return cls(mean, scale, Correlation(directions.T, widths**2))

    @classmethod
    def with_gradient(cls, x: np.ndarray, gradient: np.ndarray, scale: np.ndarray, correlation: Correlation) -> Self:
        """The normal of this covariance whose log density has this gradient at x. Its mean is a Newton step away."""
        return cls(x + scale * correlation.apply(scale * gradient, 2), scale, correlation)

    @classmethod
    def fits(cls, points: Point) -> list[Self]:
        """Two normals of least Fisher divergence from these points: one without correlations and one with."""
        x, g, _ = points
        normals = []
        for kind in MassMatrix(), _Richest():
            (scale,), correlation = kind.fit(x[None], g[None], x.std(0)[None], gradient_cost=0)  # as one chain
            normals.append(cls.with_gradient(x.mean(0), g.mean(0), scale, correlation))
        return normals

    def from_noise(self, noise: np.ndarray) -> np.ndarray:
        return self.mean + self.scale * self.correlation.apply(noise)

    def to_noise(self, x: np.ndarray) -> np.ndarray:
        """The standard normal noise that `from_noise` takes to x."""
        return self.correlation.apply((x - self.mean) / self.scale, -1)

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return self.from_noise(generator.normal(size=(count, len(self.mean))))

    def logpdf(self, x: np.ndarray) -> np.ndarray:
        widths = self.scale * np.sqrt(2 * np.pi)
        log_volume = np.log(widths).sum() + 0.5 * np.log(self.correlation.variances).sum()
        return -0.5 * np.sum(self.to_noise(x) ** 2, -1) - log_volume

    def log_ratios(self, points: Point) -> np.ndarray:
        """The log of the target's density over this one, at each point."""
        return points.log_density - self.logpdf(points.position)
