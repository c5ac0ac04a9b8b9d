"""Pathfinder: the best of the normal approximations along a path of L-BFGS (Zhang, Carpenter, Gelman and Vehtari 2022).

Two things differ from the paper. Only some of a long path's iterates are scored. And the best approximation, whose
rank is at most twice the history's length, is then refitted to the gradients at its own draws while its ELBO improves.
"""

from collections.abc import Iterator

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._curvature import Evaluate
from ppl.inference._lbfgs import local_scale, path_from

_HISTORY = 6
_ITERATIONS, _TOLERANCE = 400, 1e-10
_SCORED, _ELBO_DRAWS = 15, 16
_REFITS, _REFIT_DRAWS = 6, (100, 500)


def _approximation(point: Point, diagonal: np.ndarray, s: np.ndarray, z: np.ndarray) -> NormalApproximation:
    """A normal, from the compact form of the inverse Hessian, diag(α) + β Γ βᵀ (Byrd, Nocedal and Schnabel 1994)."""
    inverse, scale = np.linalg.inv(np.triu(s.T @ z)), np.sqrt(diagonal)
    corner = inverse.T @ (np.diag(np.sum(s * z, 0)) + z.T @ (diagonal[:, None] * z)) @ inverse
    gamma = np.block([[np.zeros_like(inverse), -inverse], [-inverse.T, corner]])
    basis, triangle = np.linalg.qr(np.hstack([diagonal[:, None] * z, s]) / scale[:, None])
    variances, vectors = np.linalg.eigh(np.eye(len(triangle)) + triangle @ gamma @ triangle.T)
    correlation = Correlation((basis @ vectors).T, variances)
    return NormalApproximation(
        point.position + scale * correlation.apply(scale * point.gradient, 2), scale, correlation
    )


def _along(path: list[Point], diagonal: np.ndarray) -> Iterator[NormalApproximation]:
    scored = np.linspace(1, len(path) - 1, _SCORED).round()
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    for number in range(1, len(path)):
        s, z = path[number].position - path[number - 1].position, path[number - 1].gradient - path[number].gradient
        a, b, c = np.sum(diagonal * z * z), s @ z, np.sum(s * s / diagonal)
        if b > 0 and np.isfinite(a * c) and a * c < 1e12 * b * b:
            updated = 1 / (a / (b * diagonal) + z * z / b - a * s * s / (b * c * diagonal**2))
            diagonal, pairs = np.where(updated > 0, updated, diagonal), [*pairs[1 - _HISTORY :], (s, z)]
        if pairs and number in scored:
            yield _approximation(path[number], diagonal, *(np.transpose(each) for each in zip(*pairs, strict=True)))


def _elbo(evaluate: Evaluate, normal: NormalApproximation, noise: np.ndarray) -> tuple[float, Point]:
    points = evaluate(np.nan_to_num(normal.from_noise(noise)))
    elbo = np.mean(points.log_density - normal.logpdf(points.position))
    return elbo if np.isfinite(elbo) and np.isfinite(points.gradient).all() else -np.inf, points


def one_path(
    evaluate: Evaluate, start: Point, dtype: np.dtype, generator: np.random.Generator
) -> tuple[float, NormalApproximation]:
    """An approximation and its ELBO."""
    dim, scale = len(start.position), local_scale(evaluate, start, dtype)
    candidates: list[NormalApproximation] = []
    for _ in range(2):  # the units at a far start do not suit the end of the path
        path = list(path_from(evaluate, start, scale, _ITERATIONS, max(_TOLERANCE, float(np.finfo(dtype).eps))))
        candidates += _along(path, scale**2)
        start, scale = path[-1], local_scale(evaluate, path[-1], dtype, scale)
    candidates.append(NormalApproximation(start.position, scale, Correlation.none(dim)))
    noise = generator.normal(size=(_ELBO_DRAWS, dim))
    best = max(candidates, key=lambda normal: _elbo(evaluate, normal, noise)[0])
    noise = generator.normal(size=(int(np.clip(2 * dim, *_REFIT_DRAWS)), dim))
    elbo, points = _elbo(evaluate, best, noise)
    if np.isfinite(elbo):
        for _ in range(_REFITS):
            refit = max(
                NormalApproximation.fits(points), key=lambda normal: _elbo(evaluate, normal, noise[:_ELBO_DRAWS])[0]
            )
            gain = (found := _elbo(evaluate, refit, noise))[0] - elbo
            if gain > -0.01:
                best, (elbo, points) = refit, found
            if gain < 0.05:
                break
    return elbo, best
