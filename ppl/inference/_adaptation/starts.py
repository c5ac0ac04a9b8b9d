"""Find each chain a starting point with a finite density and gradient, and bring it to the bulk of the posterior."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ppl._target import START_RADIUS, Point, Target
from ppl._utils.errors import ModelError, SamplingError
from ppl.ad._selection import is_safe
from ppl.inference._adaptation.earlier_fit import EarlierFit
from ppl.inference._compiled import CompiledTarget

Init = Mapping[str, Any] | Sequence[Mapping[str, Any]] | EarlierFit | None

# Each try is uniform within a radius, of which the first fills the target's box; or for None a draw from the prior.
_RADII = [2.0] * 10 + [0.5, None, 0.1, 5.0, None, 10.0, 30.0] * 15
_SHRINKAGE = np.array([1, 0.3, 0.1, 0.01])
_ABSURD = 100  # how many times lower than the best a start's log density may be
_MANY_CHAINS, _GROUPS = 64, 16


def start_groups(chains: int, init: Init) -> np.ndarray | None:
    """For many chains, which of them share a start. Nested R-hat compares those groups."""
    if chains < _MANY_CHAINS or isinstance(init, Sequence):
        return None
    return np.arange(chains) * _GROUPS // chains


def count_starts(chains: int, init: Init) -> int:
    return chains if start_groups(chains, init) is None else _GROUPS


def start_generator(seed: int, group: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, group)))


def inits_by_chain(init: Init, chains: int) -> Sequence[Mapping[str, Any]]:
    """The values that each chain's start is given, which may be none."""
    if isinstance(init, Sequence):
        return init
    return [init if isinstance(init, Mapping) else {}] * chains


def _placers(target: Target, init: Init, count: int) -> list[Callable[[np.ndarray], np.ndarray]]:
    """For each start, a function that writes its given values into a position."""
    if isinstance(init, Sequence):
        return [target.placer(values) if values else np.asarray for values in init]
    return [target.placer(init) if init and isinstance(init, Mapping) else np.asarray] * count


def first_tries(target: Target, chains: int, init: Init, seed: int) -> np.ndarray:
    """For each chain, the first position that `find_starts` would try."""
    groups = start_groups(chains, init)
    groups = np.arange(chains) if groups is None else groups
    if isinstance(init, EarlierFit):
        return init.positions(target, target.centring, count_starts(chains, init), 1, seed)[groups, 0]
    generators = [start_generator(seed, int(group)) for group in groups]
    positions = [generator.uniform(*target.start_box, target.coordinates.dim) for generator in generators]
    return np.stack([place(x) for place, x in zip(_placers(target, init, chains), positions, strict=True)])


def find_starts(compiled: CompiledTarget, count: int, init: Init, seed: int) -> Point:
    """A number of starts, apart from each other. `init` is one dict for all of them, or a list with one for each."""
    target = compiled.target
    if isinstance(init, EarlierFit):
        starts = compiled.evaluate(init.positions(target, target.centring, count, 1, seed)[:, 0], target.centring)
        if starts.is_finite:
            return starts
    generators = [start_generator(seed, number) for number in range(count)]
    placers = _placers(target, init, count)
    tries, found = np.zeros((count, len(_SHRINKAGE), compiled.dim)), np.zeros(count, bool)
    best: tuple[int, np.ndarray] | None = None
    for radius in _RADII:
        for number in np.flatnonzero(~found):
            tries[number] = _tries(compiled, radius, generators[number], placers[number])
        points = compiled.evaluate(np.nan_to_num(tries), target.centring)
        placed = np.isfinite(tries).all(-1)
        has_density = placed & np.isfinite(points.log_density)
        usable = has_density & np.isfinite(points.gradient).all(-1)
        if (found := usable.any(1)).all():
            # The centre of a support is tame, as the identity is among correlations; but starts should stay far apart.
            log_densities = np.where(usable, points.log_density, -np.inf)
            top = log_densities.max(1, keepdims=True)
            widest = (log_densities >= top - _ABSURD * (np.abs(top) + compiled.dim)).argmax(1)
            return Point(*(part[np.arange(count), widest] for part in points))
        # Report the try that got furthest, and among those the first, which is the most ordinary point.
        progress = np.where(found, -1, placed[:, 0].astype(int) + has_density[:, 0])
        if best is None or progress.max() > best[0]:
            best = progress.max(), tries[progress.argmax(), 0].copy()
        if is_safe() and best[0] == 2:
            break
    assert best is not None
    if best[0] == 0:
        raise ModelError(
            f"init: {target.coordinates.name(~np.isfinite(best[1]))} is on the boundary of its support or outside "
            "it; give a value strictly inside"
        )
    raise SamplingError(
        f"no start with a finite density and gradient was found: {compiled.fault(best[1], target.centring)}. "
        "Check that site's arguments and data (ppl.data finds a missing predictor), or give a start with init="
    )


def _tries(
    compiled: CompiledTarget, radius: float | None, generator: np.random.Generator, place: Callable[..., np.ndarray]
) -> list[np.ndarray]:
    x = generator.uniform(-(radius or 2), radius or 2, compiled.dim)
    if radius is None:
        return [place(compiled.target.from_prior(x, int(generator.integers(2**31)))) for _ in _SHRINKAGE]
    low, high = compiled.target.start_box
    return [place((low + high) / 2 + share * x * (high - low) / (2 * START_RADIUS)) for share in _SHRINKAGE]
