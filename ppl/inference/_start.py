"""Find each chain a starting point with a finite density and gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl._errors import ModelError, SamplingError
from ppl.ad._selection import is_safe
from ppl.inference._engine import Engine
from ppl.inference._hamiltonian import Point
from ppl.inference._kernel import Sampler
from ppl.inference._metric import Stretch, initial_scale
from ppl.inference._randomness import start_generator
from ppl.inference._state import Seen, State
from ppl.inference._step_size import StepSize
from ppl.inference._trail import empty_trail
from ppl.inference._warmup import FIRST_STEP

Init = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

# Each try is uniform within a radius of the origin of the unconstrained space.
_RADII = [2.0] * 20 + [0.5, 0.1, 5.0, 10.0, 30.0] * 16
_MANY_CHAINS, _GROUPS = 64, 16


def start_groups(chains: int, init: Init) -> np.ndarray | None:
    """For many chains, which of them share a start. Nested R-hat compares those groups."""
    if chains < _MANY_CHAINS or isinstance(init, Sequence):
        return None
    return np.arange(chains) * _GROUPS // chains


def first_state(engine: Engine, sampler: Sampler, init: Init, adapts: bool) -> State:
    chains, dim = engine.placement.chains, engine.dim
    point, evaluations = _find_points(engine, init)
    scale = np.ones((chains, dim))
    if adapts and sampler.metric != "unit":
        scale = initial_scale(point.gradient)
    step = StepSize.starting_at(np.full(chains, float(sampler.step_size or FIRST_STEP)))
    return State(
        transitions=0,
        chains=engine.signature.at_rest()._replace(
            point=point._replace(gradient=scale * point.gradient), scale=scale, step=step
        ),
        stretch=Stretch.none(dim),
        slow_width=0.0,
        tuning=engine.target.tuning,
        target_accept=sampler.target_accept,
        seen=Seen.nothing(chains, dim),
        divergences=np.zeros(chains, int),
        gradient_evaluations=evaluations,
        rescues=np.zeros((0, 4), int),
        trail=empty_trail(point.position),
    )


def _find_points(engine: Engine, init: Init) -> tuple[Point, int]:
    target, chains = engine.target, engine.placement.chains
    groups = start_groups(chains, init)
    groups = np.arange(chains) if groups is None else groups
    generators = [start_generator(engine.seed, group) for group in range(groups.max() + 1)]
    if isinstance(init, Sequence):
        placers = [target.placer(values) if values else np.asarray for values in init]
    else:
        placers = [target.placer(init) if init else np.asarray] * len(generators)
    starts, found = np.zeros((len(generators), engine.dim)), np.zeros(len(generators), bool)
    best: tuple[int, np.ndarray] | None = None
    for tries, radius in enumerate(_RADII, 1):
        for group in np.flatnonzero(~found):
            starts[group] = placers[group](generators[group].uniform(-radius, radius, engine.dim))
        point = Point(*(part[:, 0] for part in engine.evaluate(np.nan_to_num(starts)[groups, None], target.tuning)))
        placed = np.isfinite(starts).all(1)[groups]
        has_density = placed & np.isfinite(point.log_density)
        usable = has_density & np.isfinite(point.gradient).all(1)
        if usable.all():
            return point, tries * chains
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
        f"no start with a finite density and gradient in {tries} tries: {engine.fault(best[1], target.tuning)}. "
        "Check that site's arguments and data (ppl.data finds a missing predictor), or give a start with init="
    )
