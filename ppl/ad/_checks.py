"""Checks that a gradient is finite, and that it is the gradient of its function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from ppl._graph.cache import staged
from ppl._log_density import LogDensity
from ppl._utils.errors import ModelError, element, some, warn
from ppl.ad._backends import Backend, is_compiled
from ppl.ad._selection import resolve

_TOLERANCE = 1e-5
_POINTS = 3
_ELEMENTS = 20  # of a larger site, this many are checked alone and the rest together


def verify_gradient(g: Any) -> bool:
    """Whether every entry of an array or pytree is finite. If not, a warning names those that are not.

    Args:
        g: the gradient.

    Returns:
        True if it is finite.

    Example:
        >>> ppl.ad.verify_gradient({"a": np.ones(2)})
        True
    """
    faults = [
        f"{element('gradient' + jax.tree_util.keystr(path), index)} is {np.asarray(leaf)[tuple(index)]}"
        for path, leaf in jax.tree.leaves_with_path(g)
        for index in np.argwhere(~np.isfinite(leaf))
    ]
    if faults:
        warn(f"the gradient is not finite: {some(faults)}")
    return not faults


class _HasDensity(Protocol):
    """A `Model`, which lies above this layer."""

    def log_density(self) -> LogDensity: ...


@dataclass(frozen=True)
class GradientReport:
    """The worst relative error at each site. True if all of them are small."""

    errors: dict[str, float]

    @property
    def ok(self) -> bool:
        return all(error <= _TOLERANCE for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(
            f"{name}: {'ok' if error <= _TOLERANCE else 'WRONG'} (relative error {error:.1e})"
            for name, error in self.errors.items()
        )


def check_gradient(
    model: _HasDensity | LogDensity, *, backend: Backend | str | None = None, seed: int = 0
) -> GradientReport:
    """Compare the gradient of a `Model` or `LogDensity` with finite differences at a few random points.

    Args:
        model: a model called with its data, or a `LogDensity`.
        backend: None for the one in force, or a `Backend`, or "auto", "forward" or "reverse".
        seed: fixes the points.

    Returns:
        A report with `ok`, and `errors` by site. It warns if they are not small.

    Example:
        >>> ppl.ad.check_gradient(coin([1, 0, 1])).ok
        True
    """
    if not isinstance(model, LogDensity) and not hasattr(model, "log_density"):
        raise ModelError(f"check_gradient takes a model called with its data, or a LogDensity, not {model!r}")
    chosen, rng = resolve(backend), np.random.default_rng(seed)
    with jax.enable_x64(True):  # differences in float32 would be all noise
        density = model if isinstance(model, LogDensity) else model.log_density()
        evaluate: Callable[..., Any] = chosen.value_and_grad(density)
        evaluate = staged(evaluate, np.zeros(density.dim)) if is_compiled(chosen) else evaluate
        errors: dict[str, list[float]] = {name: [] for name in density._coordinates}
        candidates = (rng.uniform(-1, 1, density.dim) for _ in range(100))
        finite = (x for x in candidates if np.isfinite(evaluate(x)[0]))
        points = [x for _, x in zip(range(_POINTS), finite, strict=False)]
        if not points:
            raise ModelError(
                "check_gradient: the density is not finite at any of 100 points; ppl.sample names the cause"
            )
        for x in points:
            gradients = np.asarray(evaluate(x)[1])
            for name, part in density._coordinates.items():
                for index, weights in _directions(part, rng):
                    direction = np.zeros(density.dim)
                    direction[index] = weights
                    claimed = float(np.sum(gradients[index] * weights))
                    errors[name].append(_error(lambda x: float(evaluate(x)[0]), x, direction, claimed))
    report = GradientReport({name: float(np.max(found, initial=0)) for name, found in errors.items()})
    if not report:
        warn(f"the gradient disagrees with finite differences:\n{report}")
    return report


def _directions(part: slice, rng: np.random.Generator) -> list[tuple[Any, Any]]:
    order = rng.permutation(np.arange(part.start, part.stop))
    rest = order[_ELEMENTS:]
    together = [(rest, rng.choice([-1, 1], len(rest)) / np.sqrt(len(rest)))] if len(rest) else []
    return [(index, 1.0) for index in order[:_ELEMENTS]] + together


def _error(f: Callable[[np.ndarray], float], x: np.ndarray, direction: np.ndarray, claimed: float) -> float:
    """How far a gradient is from central differences, beyond their rounding, at the step that suits best."""
    best = np.inf
    for step in (1e-5, 1e-3, 1e-7):
        above, below = f(x + step * direction), f(x - step * direction)
        gradient, rounding = (above - below) / (2 * step), 4 * np.spacing(abs(above)) / step
        best = np.fmin(best, np.maximum(abs(gradient - claimed) - rounding, 0) / max(1, abs(gradient)))
        if best <= _TOLERANCE / 10:
            break
    return best
