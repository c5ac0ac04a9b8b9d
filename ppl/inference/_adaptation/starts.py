"""Find each chain a starting point with a finite density and gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl._errors import ModelError, SamplingError
from ppl._target import Point
from ppl.ad._selection import is_safe
from ppl.inference._compiled import CompiledTarget

Init = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

# Each try is uniform within a radius of the origin of the unconstrained space.
_RADII = [2.0] * 20 + [0.5, 0.1, 5.0, 10.0, 30.0] * 16
_MANY_CHAINS, _GROUPS = 64, 16


def start_groups(chains: int, init: Init) -> np.ndarray | None:
    """For many chains, which of them share a start. Nested R-hat compares those groups."""
    if chains < _MANY_CHAINS or isinstance(init, Sequence):
        return None
    return np.arange(chains) * _GROUPS // chains


def start_generator(seed: int, group: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, group)))


def find_starts(compiled: CompiledTarget, chains: int, init: Init, seed: int) -> Point:
    target = compiled.target
    groups = start_groups(chains, init)
    groups = np.arange(chains) if groups is None else groups
    generators = [start_generator(seed, group) for group in range(groups.max() + 1)]
    if isinstance(init, Sequence):
        placers = [target.placer(values) if values else np.asarray for values in init]
    else:
        placers = [target.placer(init) if init else np.asarray] * len(generators)
    starts, found = np.zeros((len(generators), compiled.dim)), np.zeros(len(generators), bool)
    best: tuple[int, np.ndarray] | None = None
    for radius in _RADII:
        for group in np.flatnonzero(~found):
            starts[group] = placers[group](generators[group].uniform(-radius, radius, compiled.dim))
        point = compiled.evaluate(np.nan_to_num(starts)[groups], target.tuning)
        placed = np.isfinite(starts).all(1)[groups]
        has_density = placed & np.isfinite(point.log_density)
        usable = has_density & np.isfinite(point.gradient).all(1)
        if usable.all():
            return point
        found[groups] = usable
        # Report the try that got furthest, and among those the first, which is the most ordinary point.
        progress = np.where(usable, -1, placed.astype(int) + has_density)
        if best is None or progress.max() > best[0]:
            best = progress.max(), starts[groups[progress.argmax()]].copy()
        if is_safe() and best[0] == 2:
            break
    assert best is not None
    if best[0] == 0:
        raise ModelError(
            f"init: {target.coordinates.name(~np.isfinite(best[1]))} is on the boundary of its support or outside "
            "it; give a value strictly inside"
        )
    raise SamplingError(
        f"no start with a finite density and gradient was found: {compiled.fault(best[1], target.tuning)}. "
        "Check that site's arguments and data (ppl.data finds a missing predictor), or give a start with init="
    )
