"""Where each chain stood at a few fixed transitions, kept to find a mode that warm-up visited and the draws lack.

That record is the *trail*, and those transitions are its *marks*: `_EARLY` and then `_LATE`. A trail is indexed by
chain, mark and coordinate, and is NaN at a mark that has not been passed. A run that keeps no trail has one with no
coordinates. The *centring* is the sampler's choice of coordinates, which warm-up may change.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ppl.inference._adaptation.rescue import abandoned_mode
from ppl.inference._adaptation.starts import start_generator
from ppl.inference._adaptation.state import Adaptation
from ppl.inference._compiled import CompiledTarget

_EARLY = np.array([0, 5, 10, 15, 20, 30, 40, 60, 80, 120, 180, 280])  # of warm-up; chains move furthest at first
_LATE = 20 * np.arange(1, 51)  # transitions after it, spread over those of a default run
# The search compares every early position with every late one, and takes curvatures. Beyond these it would be dear.
_MAX_DIM = 200
_MAX_CHAINS = 32
_NEAR_A_START = 0.1  # a given start is moved so far, since it may be just on a saddle or a spike


class LostMode(NamedTuple):
    """A mode that no chain is in."""

    chain: int  # that left it
    share: float  # of the mass of this mode and the nearest visited one together


def empty_trail(starts: np.ndarray) -> np.ndarray:
    """The trail of chains that stand at their starts."""
    chains, dim = starts.shape
    kept = dim if dim <= _MAX_DIM and chains <= _MAX_CHAINS else 0
    trail = np.full((chains, len(_EARLY) + len(_LATE), kept), np.nan)
    trail[:, 0] = starts[:, :kept]
    return trail


def extended(state: Adaptation, first: int, positions: np.ndarray, warmup: int, compiled: CompiledTarget) -> np.ndarray:
    """The trail with the marks filled in that fall among `positions`, the draws after `first` transitions.

    Early marks are recorded only while the centring is the target's initial one, so that all are in the same
    coordinates.
    """
    early = np.where(warmup > _EARLY, _EARLY, 0)  # a mark beyond warm-up becomes 0, which matches no draw
    columns = np.concatenate([early, warmup + _LATE]) - first - 1
    is_passed = (columns >= 0) & (columns < positions.shape[1])
    if not state.trail.size or not is_passed.any():
        return state.trail
    if not all(map(np.array_equal, jax.tree.leaves(compiled.target.centring), jax.tree.leaves(state.centring))):
        is_passed[: len(_EARLY)] = False
    trail = state.trail.copy()
    trail[:, is_passed] = np.asarray(positions)[:, columns[is_passed]]
    return trail


def lost_mode(state: Adaptation, compiled: CompiledTarget, is_given: np.ndarray, seed: int) -> LostMode | None:
    """A mode that some chain settled in during warm-up, or was started in by the user, and that no chain is in now."""
    early, late = np.split(state.trail.copy(), [len(_EARLY)], axis=1)
    late = late[:, np.isfinite(late).all((0, 2))]
    if not late.size:
        return None
    target = compiled.target
    evaluate = partial(compiled.evaluate, centring=target.centring)
    if target.reparameteriser is not None:
        late = target.reparameteriser.move(target.centring, late, compiled.draws(late, state.centring))
    log_densities = evaluate(np.nan_to_num(early)).log_density
    log_densities[~np.isfinite(early).all(2)] = np.nan
    # A chain has settled if its log density changes no more than between two draws of a normal, whose sd is √dim.
    has_settled = np.abs(np.diff(log_densities, prepend=np.nan)) < 3 + 2 * compiled.dim**0.5
    has_settled[:, 0] = is_given
    if not has_settled.any():
        return None
    early[:, 0] += _NEAR_A_START * start_generator(seed, 0).normal(size=compiled.dim)
    late = late.reshape(-1, compiled.dim)
    scale = np.where(late.std(0) > 0, late.std(0), 1)
    found = abandoned_mode(evaluate, early[has_settled], late, scale, compiled.placement.dtype)
    if found is None:
        return None
    row, share = found
    chains, _ = np.nonzero(has_settled)
    return LostMode(int(chains[row]), share)
