"""Pathfinder: the best of the normal approximations along a path of L-BFGS (Zhang, Carpenter, Gelman and Vehtari 2022).

Two things differ from the paper. Only some of a long path's iterates are scored. And the best approximation, whose
rank is at most twice the history's length, is then refitted to the gradients at its own draws while its ELBO improves.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._curvature import Evaluate
from ppl.inference._lbfgs import local_scale, path_from

_HISTORY = 6  # curvature pairs, as in the paper
# A path need not reach the top, since the best normal often lies before it and is refitted anyway.
_ITERATIONS = 400
_TOLERANCE = 1e-10
# Neighbouring iterates give much the same normal, so few are scored. All use the same noise, so few draws rank them.
_SCORED = 15
_ELBO_DRAWS = 16
_REFITS = 6  # at most; one is exact for a normal posterior


def one_path(
    evaluate: Evaluate, start: Point, dtype: np.dtype, generator: np.random.Generator
) -> tuple[float, NormalApproximation]:
    """The ELBO of the best approximation that a climb from this start leads to, and that approximation."""
    dim = len(start.position)
    tolerance = max(_TOLERANCE, float(np.finfo(dtype).eps))
    scale = local_scale(evaluate, start, dtype)
    candidates: list[NormalApproximation] = []
    for _ in range(2):  # the units at a far start do not suit the end of the path
        path = list(path_from(evaluate, start, scale, _ITERATIONS, tolerance))
        candidates += _normals_along(path, scale**2)
        start = path[-1]
        scale = local_scale(evaluate, start, dtype, scale)
    candidates.append(NormalApproximation(start.position, scale, Correlation.none(dim)))
    best = _best(evaluate, candidates, generator.normal(size=(_ELBO_DRAWS, dim)))
    # Two draws for each dimension allow a dense fit. The bounds limit its noise and its cost.
    draws = np.clip(2 * dim, 100, 500)
    return _refitted(evaluate, best, generator.normal(size=(draws, dim)))


def _normals_along(path: list[Point], diagonal: np.ndarray) -> Iterator[NormalApproximation]:
    """The normals at some evenly spaced iterates. `diagonal` is α, the first guess at the inverse Hessian.

    The letters are the paper's: s is a move, and z is the fall of the gradient over it. Together they are a curvature
    pair. Each pair that is sound also updates α.
    """
    scored = np.linspace(1, len(path) - 1, _SCORED).round()
    moves: list[np.ndarray] = []
    falls: list[np.ndarray] = []
    for number, (before, point) in enumerate(pairwise(path), 1):
        s = point.position - before.position
        z = before.gradient - point.gradient
        a = np.sum(diagonal * z * z)
        b = s @ z
        c = np.sum(s * s / diagonal)
        # The density must curve down, and the cosine between s and z must be above 10⁻⁶, or the update is rounding.
        if b > 0 and a * c < 1e12 * b * b:
            updated = 1 / (a / (b * diagonal) + z * z / b - a * s * s / (b * c * diagonal**2))
            diagonal = np.where(updated > 0, updated, diagonal)
            moves.append(s)
            falls.append(z)
        if moves and number in scored:
            yield _normal_at(point, diagonal, np.transpose(moves[-_HISTORY:]), np.transpose(falls[-_HISTORY:]))


def _normal_at(point: Point, diagonal: np.ndarray, s: np.ndarray, z: np.ndarray) -> NormalApproximation:
    """A normal, from the compact form of the inverse Hessian, diag(α) + β Γ βᵀ (Byrd, Nocedal and Schnabel 1994).

    The columns of s and z are the latest curvature pairs.
    """
    scale = np.sqrt(diagonal)
    scaled_z = diagonal[:, None] * z
    inverse = np.linalg.inv(np.triu(s.T @ z))
    corner = inverse.T @ (np.diag(np.sum(s * z, 0)) + z.T @ scaled_z) @ inverse
    gamma = np.block([[np.zeros_like(inverse), -inverse], [-inverse.T, corner]])
    beta = np.hstack([scaled_z, s])
    # In the units of the scale, it differs from the identity only in the span of β.
    basis, triangle = np.linalg.qr(beta / scale[:, None])
    variances, vectors = np.linalg.eigh(np.eye(len(triangle)) + triangle @ gamma @ triangle.T)
    correlation = Correlation((basis @ vectors).T, variances)
    return NormalApproximation.with_gradient(point.position, point.gradient, scale, correlation)


def _refitted(evaluate: Evaluate, normal: NormalApproximation, noise: np.ndarray) -> tuple[float, NormalApproximation]:
    """Refit a normal to the gradients at its own draws while that raises its ELBO. Gives the ELBO and the normal."""
    elbo, points = _elbo(evaluate, normal, noise)
    if np.isfinite(elbo):
        for _ in range(_REFITS):
            refit = _best(evaluate, NormalApproximation.fits(points), noise[:_ELBO_DRAWS])
            new_elbo, new_points = _elbo(evaluate, refit, noise)
            gain = new_elbo - elbo
            if gain > -0.01:  # a tie goes to the refit, which has seen more of the posterior
                normal = refit
                elbo = new_elbo
                points = new_points
            if gain < 0.05:  # which importance weights make up at little cost
                break
    return elbo, normal


def _best(evaluate: Evaluate, normals: list[NormalApproximation], noise: np.ndarray) -> NormalApproximation:
    """The normal with the highest ELBO under the same noise."""
    return max(normals, key=lambda normal: _elbo(evaluate, normal, noise)[0])


def _elbo(evaluate: Evaluate, normal: NormalApproximation, noise: np.ndarray) -> tuple[float, Point]:
    """The ELBO, which is the mean log ratio at the normal's own draws or −∞ if that is not finite; and those draws."""
    points = evaluate(np.nan_to_num(normal.from_noise(noise)))
    elbo = normal.log_ratios(points).mean()
    if np.isfinite(elbo) and points.is_finite:
        return elbo, points
    return -np.inf, points
