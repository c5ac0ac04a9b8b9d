"""Where each chain stood at a few fixed transitions, kept to find a mode that warm-up visited and the draws lack."""

import jax
import numpy as np

from ppl.inference._engine import Engine
from ppl.inference._randomness import start_generator
from ppl.inference._rescue import abandoned_mode
from ppl.inference._state import State

_EARLY = np.array([0, 5, 10, 15, 20, 30, 40, 60, 80, 120, 180, 280])  # transitions of warm-up
_LATE = 20 * np.arange(1, 51)  # and after it
_MAX_DIM, _MAX_CHAINS = 200, 32
_NEAR_A_START = 0.1


def empty_trail(starts: np.ndarray) -> np.ndarray:
    chains, dim = starts.shape
    trail = np.full((chains, len(_EARLY) + len(_LATE), dim * (dim <= _MAX_DIM and chains <= _MAX_CHAINS)), np.nan)
    trail[:, 0] = starts[:, : trail.shape[-1]]
    return trail


def extended(state: State, positions: np.ndarray, warmup: int, engine: Engine) -> np.ndarray:
    """The trail after a block. Warm-up's part of it is in the first centring, and ends when that changes."""
    rows = np.concatenate([np.where(warmup > _EARLY, _EARLY, 0), warmup + _LATE]) - int(state.transitions) - 1
    kept = (rows >= 0) & (rows < positions.shape[1])
    if not state.trail.size or not kept.any():
        return state.trail
    if not all(jax.tree.leaves(jax.tree.map(np.array_equal, state.tuning, engine.target.tuning))):
        kept[: len(_EARLY)] = False
    trail = state.trail.copy()
    trail[:, kept] = positions[:, rows[kept]]
    return trail


def lost_mode(state: State, engine: Engine, is_given: np.ndarray) -> tuple[int, float] | None:
    """A chain that left a mode which no chain is in, and that mode's share of the mass."""
    early, late = np.split(state.trail, [len(_EARLY)], axis=1)
    late, target = late[:, np.isfinite(late).all((0, 2))], engine.target
    if not late.size:
        return None
    if target.tuner is not None:
        late = target.tuner.move(target.tuning, late, engine.record(late, state.tuning).notes)
    # A chain has settled if its log density has stopped rising. A start that was chosen counts by its surroundings.
    heights = engine.evaluate(np.nan_to_num(early), target.tuning).log_density
    heights[~np.isfinite(early).all(2)] = np.nan
    has_settled = np.abs(np.diff(heights, prepend=np.nan)) < 3 + 2 * engine.dim**0.5
    has_settled[:, 0], early = is_given, early.copy()
    early[:, 0] += _NEAR_A_START * start_generator(engine.seed, 0).normal(size=engine.dim)
    chains = np.nonzero(has_settled)[0]
    if not len(chains):
        return None
    late = late.reshape(-1, engine.dim)
    scale = np.where(late.std(0) > 0, late.std(0), 1)
    found = abandoned_mode(
        lambda x: engine.evaluate_rows(x, target.tuning), early[has_settled], late, scale, engine.placement.dtype
    )
    return found and (int(chains[found[0]]), found[1])
