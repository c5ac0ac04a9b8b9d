"""Climb the log density with SciPy's L-BFGS, in memory that is linear in the dimension."""

from collections.abc import Callable

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, spacing_of

_PROBES, _ROUNDS = 6, 3


def is_finite(point: Point) -> bool:
    return bool(np.isfinite(point.log_density) and np.isfinite(point.gradient).all())


def local_scale(evaluate: Evaluate, point: Point, dtype: np.dtype, scale: np.ndarray | None = None) -> np.ndarray:
    """Units in which each row of the Hessian has length about 1 (Ruiz 2001), from differences of the gradient.

    The point may have leading axes.
    """
    generator, spacing = np.random.default_rng(0), spacing_of(dtype)
    scale = np.clip(np.abs(point.gradient), 1, 1e30) ** -0.5 if scale is None else scale
    scale = np.maximum(scale, spacing**1.5 * np.abs(point.position))  # or the differences would be lost to rounding
    for _ in range(_ROUNDS):
        moves = spacing * scale * generator.normal(size=(_PROBES, *[1] * (scale.ndim - 1), scale.shape[-1]))
        changes = (evaluate(point.position + moves).gradient - point.gradient) * scale / spacing
        length = np.sqrt(np.mean(changes**2, 0))
        scale = scale * np.where(np.isfinite(length) & (length > 0), np.clip(length**-0.5, 1e-4, 1e2), 1)
    return scale


def ascend(
    evaluate: Evaluate,
    start: Point,
    scale: np.ndarray,
    iterations: int,
    tolerance: float,
    is_enough: Callable[[list[Point]], bool] = lambda path: False,
) -> list[Point]:
    """The iterates from `start`, until one gains less than `tolerance` of the log density or `is_enough`."""
    from scipy.optimize import minimize

    path, latest = [start], [start]

    def objective(y: np.ndarray) -> tuple[float, np.ndarray]:
        x, last = start.position + scale * y, path[-1]
        expected = abs(float(last.gradient @ (x - last.position)))
        point = evaluate(x) if y.any() else start
        if is_finite(point) and point.log_density > last.log_density - 100 * expected - 1:
            latest[0] = point
            return -float(point.log_density), -scale * point.gradient
        # The line search gives up at a NaN, and backs off to nothing from a cliff. From a mirror it backs off by half.
        return expected - float(last.log_density), scale * last.gradient

    def accept(_: np.ndarray) -> None:
        path.append(latest[0])
        if is_enough(path):
            raise StopIteration

    options = {"maxiter": iterations, "ftol": tolerance, "gtol": 0, "maxls": 40}
    minimize(objective, np.zeros(len(scale)), jac=True, method="L-BFGS-B", callback=accept, options=options)
    return path
