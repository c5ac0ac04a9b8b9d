"""Checks that a gradient is finite, and that it is the gradient of its function."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np

from ppl._graph.cache import staged
from ppl._log_density import LogDensity
from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError, element, some, warn
from ppl.ad._backends import Backend, is_compiled
from ppl.ad._selection import resolve

_TOLERANCE = 1e-5  # relative; central differences of a smooth density are far nearer, and a wrong formula far further
_POINTS = 3  # so that a gradient which is right at one point by chance still shows
_CANDIDATES = 100  # points that are tried, to find those at which the density is finite
_ELEMENTS = 20  # the elements of a site that are checked one by one; any others are checked together
_STEPS = (1e-3, 1e-5, 1e-7)  # for a large or noisy density, for one of size 1, and for a sharp one
_MARGIN = 10  # a judgement: a gap is plain if it is so many times the error of the difference that shows it


def verify_gradient(g: PyTree) -> bool:
    """Whether every entry of an array or pytree is finite. If not, a warning names those that are not.

    Args:
        g: the gradient.

    Returns:
        True if it is finite.

    Example:
        >>> ppl.ad.verify_gradient({"a": np.ones(2)})
        True
    """
    faults = []
    for path, leaf in jax.tree.leaves_with_path(g):
        name = "gradient" + jax.tree_util.keystr(path)
        array = np.asarray(leaf)
        faults += [f"{element(name, index)} is {array[tuple(index)]}" for index in np.argwhere(~np.isfinite(array))]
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

    Rounding hides an error in the gradient that is less than about 1e-11 times the size of the log density.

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
    chosen = resolve(backend)
    generator = np.random.default_rng(seed)
    with jax.enable_x64(True):  # differences in float32 would be all noise
        density = model if isinstance(model, LogDensity) else model.log_density()
        evaluate = chosen.value_and_grad(density)
        if is_compiled(chosen):
            evaluate = staged(evaluate, np.zeros(density.dim))
        report = GradientReport(_errors_by_site(density, evaluate, generator))
    if not report:
        warn(f"the gradient disagrees with finite differences:\n{report}")
    return report


def _errors_by_site(
    density: LogDensity, evaluate: Callable[..., tuple[jax.Array, jax.Array]], generator: np.random.Generator
) -> dict[str, float]:
    """The worst error in each site's part of the gradient, over some random points."""

    def value_at(x: np.ndarray) -> float:
        return float(evaluate(x)[0])

    candidates = (generator.uniform(-1, 1, density.dim) for _ in range(_CANDIDATES))
    points = list(itertools.islice((x for x in candidates if np.isfinite(value_at(x))), _POINTS))
    if not points:
        raise ModelError(
            f"check_gradient: the density is not finite at any of {_CANDIDATES} points; ppl.sample names the cause"
        )
    errors = dict.fromkeys(density._coordinates, 0.0)
    for x in points:
        gradient = np.asarray(evaluate(x)[1])
        for name, part in density._coordinates.items():
            for direction in _directions(part, density.dim, generator):
                is_moved = direction != 0  # another site's NaN must not be blamed on this one
                claimed = float(gradient[is_moved] @ direction[is_moved])
                errors[name] = max(errors[name], _error(value_at, x, direction, claimed))
    return errors


def _directions(part: slice, dim: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Unit vectors along some coordinates of a site, and then one that mixes the rest with random signs."""
    order = generator.permutation(np.arange(part.start, part.stop))
    for coordinate in order[:_ELEMENTS]:
        yield 1.0 * (np.arange(dim) == coordinate)
    rest = order[_ELEMENTS:]
    if len(rest):
        mixed = np.zeros(dim)
        mixed[rest] = generator.choice([-1, 1], len(rest)) / np.sqrt(len(rest))
        yield mixed


def _error(f: Callable[[np.ndarray], float], x: np.ndarray, direction: np.ndarray, claimed: float) -> float:
    """How far the claimed slope along a direction is from central differences, less their rounding error.

    It is the least such gap over `_STEPS`, relative to the slope if that is above 1, and infinite if the slope is NaN.
    A shorter step has more rounding, so it is not tried if that could hide a gap which a longer step has plainly shown.
    """

    def slope_and_rounding(step: float) -> tuple[float, float]:
        above = f(x + step * direction)
        below = f(x - step * direction)
        return (above - below) / (2 * step), 4 * np.spacing(abs(above)) / step

    best = plain_gap = np.inf
    for step in _STEPS:
        slope, rounding = slope_and_rounding(step)
        if _MARGIN * rounding > plain_gap:
            break
        gap = abs(slope - claimed)
        best = np.fmin(best, np.maximum(gap - rounding, 0) / max(1, abs(slope)))
        if best <= _TOLERANCE / 10:
            break
        longer_slope, _ = slope_and_rounding(2 * step)
        truncation = abs(longer_slope - slope)
        if gap > _MARGIN * (rounding + truncation):
            plain_gap = gap
    return float(best)
