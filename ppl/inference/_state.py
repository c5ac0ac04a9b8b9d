"""Everything a run needs to go on from where it stands, as NumPy arrays on the host."""

from typing import Any, NamedTuple

import numpy as np

from ppl.inference._block import Chain
from ppl.inference._metric import Stretch


class Seen(NamedTuple):
    """What the current warm-up window has met so far."""

    positions: np.ndarray  # by chain, draw and coordinate
    gradients: np.ndarray  # whitened
    divergences: Any

    @classmethod
    def nothing(cls, chains: int, dim: int) -> "Seen":
        return cls(np.zeros((chains, 0, dim)), np.zeros((chains, 0, dim)), 0)


class State(NamedTuple):
    """Checkpoints store these fields by name, so renaming one changes their format."""

    transitions: Any  # finished by every chain, warm-up included
    chains: Chain
    stretch: Stretch
    slow_width: Any
    tuning: Any
    target_accept: Any
    seen: Seen
    divergences: np.ndarray  # of each chain, after warm-up
    gradient_evaluations: Any
    rescues: np.ndarray  # a row for each move: the transition, and then a `Move`
    trail: np.ndarray  # by chain, where it stood at a few fixed transitions; NaN where that is not known
