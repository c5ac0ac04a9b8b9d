"""Weigh a mode by its curvature: Newton's method, with a Laplace estimate of the mass at each step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl._target import Point

Evaluate = Callable[[np.ndarray], Point]  # at positions with any leading axes

_NEWTON_STEPS = 25
_ELBO_DRAWS = 32
_NEAR_THE_TOP = 0.5  # in log density; a typical draw is half the dimension below it


class Quadratic(NamedTuple):
    """The log density near a point, with the curvature of a saddle turned downwards."""

    point: Point
    root: np.ndarray  # of the covariance
    is_concave: bool

    @property
    def newton_step(self) -> np.ndarray:
        return self.root @ (self.point.gradient @ self.root)

    @property
    def rise(self) -> float:
        return 0.5 * float(self.point.gradient @ self.newton_step)

    @property
    def log_volume(self) -> float:
        return np.linalg.slogdet(self.root)[1] + len(self.root) / 2 * np.log(2 * np.pi)

    @property
    def log_mass(self) -> float:
        return self.point.log_density + self.log_volume

    def holds(self, positions: np.ndarray) -> np.ndarray:
        """Which rows lie in the bulk of its normal distribution."""
        whitened = np.linalg.solve(self.root, (positions - self.point.position).T)
        return np.sum(whitened**2, 0) < 10 + 3 * len(self.root)


def quadratic(evaluate: Evaluate, x: np.ndarray, root: np.ndarray, spacing: float) -> Quadratic | None:
    """A quadratic, by central differences along the columns of an earlier root, in which the curvature is nearly the
    identity.
    """
    steps = spacing * root.T
    near = evaluate(np.concatenate([x[None], x + steps, x - steps]))
    above, below = np.split(near.gradient[1:], 2)
    curvature = (below - above) @ root / (2 * spacing)
    if not (np.isfinite(curvature).all() and np.isfinite(near.log_density[0])):
        return None
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    widths = np.maximum(np.abs(values), 1e-12) ** -0.5
    return Quadratic(Point(*(part[0] for part in near)), root @ (vectors * widths), bool(values.min() > 0))


def spacing_of(dtype: np.dtype) -> float:
    """The spacing for differences of the gradient, in standard deviations."""
    return float(np.finfo(dtype).eps) ** 0.25


def newton_path(
    evaluate: Evaluate, x: np.ndarray, scale: np.ndarray, dtype: np.dtype, tolerance: float = _NEAR_THE_TOP
) -> tuple[list[Quadratic], bool]:
    """The approximations on the way up from x, and whether they end at a mode."""
    path: list[Quadratic] = []
    root, spacing = np.diag(scale), spacing_of(dtype)
    while len(path) < _NEWTON_STEPS and (here := quadratic(evaluate, x, root, spacing)):
        path.append(here)
        root = here.root
        if here.rise < tolerance * (1 + len(x) / 50):
            if len(path) > 1:
                return path, here.is_concave
            continue  # measure it again, along better axes
        tried = evaluate(x + np.geomspace(1, 1e-6, 14)[:, None] * here.newton_step)
        best = np.nan_to_num(tried.log_density, nan=-np.inf).argmax()
        if tried.log_density[best] > here.point.log_density:
            x = tried.position[best]
        elif len(path) > 1:
            break
    return path, False


def least_mass(evaluate: Evaluate, path: list[Quadratic]) -> float:
    """A lower bound on the log mass: the best ELBO about either end of a climb, less three standard errors."""
    bounds = [-np.inf]
    for each in path[:1] + path[1:][-1:]:
        noise = np.random.default_rng(0).normal(size=(_ELBO_DRAWS, len(each.root)))
        for width in (1.0, 0.3):
            logs = evaluate(each.point.position + width * noise @ each.root.T).log_density + 0.5 * np.sum(noise**2, 1)
            volume = each.log_volume + len(each.root) * np.log(width)
            bounds.append(logs.mean() - 3 * logs.std() / _ELBO_DRAWS**0.5 + volume)
    return np.nanmax(bounds)
