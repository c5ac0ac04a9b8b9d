"""Where each chain stood at a few fixed transitions, kept to find a mode that warm-up visited and the draws lack."""

from typing import NamedTuple

import jax
import numpy as np

from ppl.inference._adaptation.rescue import abandoned_mode
from ppl.inference._adaptation.starts import start_generator
from ppl.inference._adaptation.state import Adaptation
from ppl.inference._compiled import CompiledTarget

_EARLY = np.array([0, 5, 10, 15, 20, 30, 40, 60, 80, 120, 180, 280])  # transitions of warm-up
_LATE = 20 * np.arange(1, 51)  # and after it
_MAX_DIM, _MAX_CHAINS = 200, 32
_NEAR_A_START = 0.1


class LostMode(NamedTuple):
    """A mode that no chain is in."""

    chain: int  # that left it
    share: float  # of the mass


def empty_trail(starts: np.ndarray) -> np.ndarray:
    chains, dim = starts.shape
    trail = np.full((chains, len(_EARLY) + len(_LATE), dim * (dim <= _MAX_DIM and chains <= _MAX_CHAINS)), np.nan)
    trail[:, 0] = starts[:, : trail.shape[-1]]
    return trail


def extended(state: Adaptation, first: int, positions: np.ndarray, warmup: int, compiled: CompiledTarget) -> np.ndarray:
    """The trail after a block. Warm-up's part of it is in the first centring, and ends when that changes."""
    rows = np.concatenate([np.where(warmup > _EARLY, _EARLY, 0), warmup + _LATE]) - first - 1
    kept = (rows >= 0) & (rows < positions.shape[1])
    if not state.trail.size or not kept.any():
        return state.trail
    first_and_now = zip(*map(jax.tree.leaves, (compiled.target.centring, state.centring)), strict=True)
    if not all(np.array_equal(*pair) for pair in first_and_now):
        kept[: len(_EARLY)] = False
    trail = state.trail.copy()
    trail[:, kept] = np.asarray(positions)[:, rows[kept]]
    return trail


def lost_mode(state: Adaptation, compiled: CompiledTarget, is_given: np.ndarray, seed: int) -> LostMode | None:
    """A chain that left a mode which no chain is in, and that mode's share of the mass."""
    if not state.trail.size:
        return None
    early, late = np.split(state.trail, [len(_EARLY)], axis=1)
    late, target = late[:, np.isfinite(late).all((0, 2))], compiled.target
    if not late.size:
        return None
    if target.reparameteriser is not None:
        late = target.reparameteriser.move(target.centring, late, compiled.draws(late, state.centring))
    # A chain has settled if its log density has stopped rising. A start that was chosen counts by its surroundings.
    log_densities = compiled.evaluate(np.nan_to_num(early), target.centring).log_density
    log_densities[~np.isfinite(early).all(2)] = np.nan
    has_settled = np.abs(np.diff(log_densities, prepend=np.nan)) < 3 + 2 * compiled.dim**0.5
    has_settled[:, 0], early = is_given, early.copy()
    early[:, 0] += _NEAR_A_START * start_generator(seed, 0).normal(size=compiled.dim)
    chains = np.nonzero(has_settled)[0]
    if not len(chains):
        return None
    late = late.reshape(-1, compiled.dim)
    scale = np.where(late.std(0) > 0, late.std(0), 1)
    found = abandoned_mode(
        lambda x: compiled.evaluate(x, target.centring), early[has_settled], late, scale, compiled.placement.dtype
    )
    return found and LostMode(int(chains[found[0]]), found[1])
