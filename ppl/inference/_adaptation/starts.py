"""Find each chain a starting point with a finite density and gradient.

A *start* is one such point; when there are many chains, a *group* of them shares one. A *try* is a random candidate for
a start. The target's *start box* is the range of each coordinate in which the first tries are drawn.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ppl._target import START_RADIUS, Point, Target
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, SamplingError
from ppl.ad._selection import is_safe
from ppl.inference._adaptation.earlier_fit import EarlierFit
from ppl.inference._compiled import CompiledTarget

Init = Mapping[str, Numbers] | Sequence[Mapping[str, Numbers]] | EarlierFit | None
Placer = Callable[[np.ndarray], np.ndarray]  # writes the values that `init` gives for a start into a position

# A try is uniform within a radius, where `START_RADIUS` fills the target's `start_box`. None stands for a draw from the
# prior. There are about a hundred tries, as in Stan.
_RADII = [START_RADIUS] * 10 + [0.5, None, 0.1, 5.0, None, 10.0, 30.0] * 15
# Each try is repeated at these shares of its distance from the centre of the box, where values are tame: for a
# correlation matrix, the centre is the identity.
_SHRINKAGE = [1, 0.3, 0.1, 0.01]
_ABSURD = 100  # a start whose log density is so many times lower than a shrunk one's would waste warm-up on its way in
# `_MANY_CHAINS` or more chains start in `_GROUPS` groups. Nested R-hat needs many groups, with several chains in each.
_MANY_CHAINS = 64
_GROUPS = 16


def start_groups(chains: int, init: Init) -> np.ndarray | None:
    """The number of each chain's group, or None if each chain has its own start."""
    if chains < _MANY_CHAINS or isinstance(init, Sequence):
        return None
    return np.arange(chains) * _GROUPS // chains


def count_starts(chains: int, init: Init) -> int:
    """How many distinct starts the chains have."""
    return chains if start_groups(chains, init) is None else _GROUPS


def start_generator(seed: int, group: int) -> np.random.Generator:
    """The random numbers of one start, which do not depend on how many others there are."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, group)))


def inits_by_chain(init: Init, chains: int) -> Sequence[Mapping[str, Numbers]]:
    """For each chain, the dict of values that `init` gives for its start. It is empty if there are none."""
    if isinstance(init, Sequence):
        return init
    return [init if isinstance(init, Mapping) else {}] * chains


def _placers(target: Target, init: Init, count: int) -> list[Placer]:
    """For each start, a function that writes its given values into a position."""
    if isinstance(init, Sequence):
        return [target.placer(values) if values else np.asarray for values in init]
    shared = target.placer(init) if init and isinstance(init, Mapping) else np.asarray  # compiled only once
    return [shared] * count


def first_tries(target: Target, chains: int, init: Init, seed: int) -> np.ndarray:
    """For each chain, the first position that `find_starts` would try."""
    groups = start_groups(chains, init)
    if groups is None:
        groups = np.arange(chains)
    if isinstance(init, EarlierFit):
        return init.positions(target, target.centring, count_starts(chains, init), 1, seed)[groups, 0]
    positions = []
    for group, place in zip(groups.tolist(), _placers(target, init, chains), strict=True):
        uniform = start_generator(seed, group).uniform(*target.start_box, target.coordinates.dim)
        positions.append(place(uniform))
    return np.stack(positions)


def find_starts(compiled: CompiledTarget, count: int, init: Init, seed: int) -> Point:
    """Find `count` starts with a finite density and gradient, or raise an error that names the fault.

    `init` is one dict for all the starts, a list with a dict for each, or an earlier fit. An earlier fit's draws are
    used if all of them are finite. Otherwise each start is tried at the radii of `_RADII` until a try is usable.
    """
    target = compiled.target
    if isinstance(init, EarlierFit):
        positions = init.positions(target, target.centring, count, 1, seed)
        starts = compiled.evaluate(positions[:, 0], target.centring)
        if starts.is_finite:
            return starts
    generators = [start_generator(seed, number) for number in range(count)]
    placers = _placers(target, init, count)
    tries = np.zeros((count, len(_SHRINKAGE), compiled.dim))
    is_found = np.zeros(count, bool)
    furthest = -1  # the latest stage at which a try has failed; see below
    for radius in _RADII:
        for number in np.flatnonzero(~is_found):
            tries[number] = _tries(target, radius, generators[number], placers[number])
        points = compiled.evaluate(np.nan_to_num(tries), target.centring)
        is_placed = np.isfinite(tries).all(-1)
        is_usable = is_placed & points.finite_rows
        is_found = is_usable.any(1)
        if is_found.all():
            return _least_shrunk(points, is_usable)
        # The error describes the first try to reach the latest stage, since early tries are the most ordinary points.
        # The stages are 0 if `init` could not be placed, 1 if the density is not finite, and 2 if the gradient is not.
        has_density = is_placed & np.isfinite(points.log_density)
        stages = np.where(is_found, -1, is_placed[:, 0].astype(int) + has_density[:, 0])
        if stages.max() > furthest:
            furthest = stages.max()
            failure = tries[stages.argmax(), 0].copy()
        if is_safe() and furthest == 2:  # safe mode stops at the first gradient that is not finite
            break
    if furthest == 0:
        raise ModelError(
            f"init: {target.coordinates.name(~np.isfinite(failure))} is on the boundary of its support or outside "
            "it; give a value strictly inside"
        )
    raise SamplingError(
        f"no start with a finite density and gradient was found: {compiled.fault(failure, target.centring)}. "
        "Check that site's arguments and data (ppl.data finds a missing predictor), or give a start with init="
    )


def _tries(target: Target, radius: float | None, generator: np.random.Generator, place: Placer) -> list[np.ndarray]:
    """One random position at each shrinkage; or with no radius, as many draws from the prior."""
    reach = radius or START_RADIUS
    x = generator.uniform(-reach, reach, target.coordinates.dim)
    if radius is None:
        return [place(target.from_prior(x, int(generator.integers(2**31)))) for _ in _SHRINKAGE]
    low, high = target.start_box
    centre = (low + high) / 2
    stretch = (high - low) / (2 * START_RADIUS)
    offset = x * stretch
    return [place(centre + share * offset) for share in _SHRINKAGE]


def _least_shrunk(tries: Point, is_usable: np.ndarray) -> Point:
    """For each start, the least shrunk usable try whose log density is not absurdly below its best try's.

    `tries` is indexed by start and shrinkage. The least shrunk is preferred so that the starts stay far apart.
    """
    count, _, dim = tries.position.shape
    log_densities = np.where(is_usable, tries.log_density, -np.inf)
    top = log_densities.max(1, keepdims=True)
    is_plausible = log_densities >= top - _ABSURD * (np.abs(top) + dim)
    return tries.rows((np.arange(count), is_plausible.argmax(1)))
