"""All that warm-up has chosen so far, and what it needs to choose again. Arrays are indexed by chain first.

*Whitened* values are in the units of the mass matrix, which is also called the metric.
"""

from typing import NamedTuple

import numpy as np

from ppl._target import Centring, Point
from ppl._utils.arrays import PyTree
from ppl.inference._adaptation.floor import Floor
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.rotation import FittedNormal
from ppl.inference._adaptation.step_size import StepSize


class WindowDraws(NamedTuple):
    """What the current adaptation window has met so far."""

    positions: np.ndarray  # by chain, draw and coordinate
    gradients: np.ndarray  # whitened
    log_densities: np.ndarray
    divergences: int
    steps: int
    stuck: int  # the transitions that had next to no chance to move

    @classmethod
    def none(cls, chains: int, dim: int) -> "WindowDraws":
        return cls(np.zeros((chains, 0, dim)), np.zeros((chains, 0, dim)), np.zeros((chains, 0)), 0, 0, 0)


class Adaptation(NamedTuple):
    """The tuning of a Hamiltonian sampler."""

    step: StepSize
    target_accept: float
    scale: np.ndarray  # with `correlation`, the inverse mass matrix: diag(scale) C diag(scale)
    correlation: Correlation
    centring: Centring  # how far each hierarchical site is centred
    normal: FittedNormal  # whose flow the integrator follows exactly
    floor: Floor  # the least length of a trajectory
    learnt: PyTree  # what the kernel tunes for itself
    is_refined: bool  # whether steps adapt within a trajectory
    is_fixed_length: bool  # whether a jittered fixed length has taken the place of NUTS's tree
    delay: int  # the transitions that repeated windows have added to warm-up, less those of skipped ones
    has_settled: bool  # false if the chains still drifted in a window that there was no room to repeat
    window: WindowDraws
    rescues: np.ndarray  # a row for each restart of a chain: the transition, and then the fields of a `Move`
    trail: np.ndarray  # where each chain stood at a few fixed transitions; NaN where that is not known

    def whitened(self, positions: np.ndarray) -> np.ndarray:
        """Positions or their differences, by chain and draw, in the units of the metric."""
        scale = self.scale[:, None]
        return self.correlation.apply(positions / scale, -1)


class HamiltonianState(NamedTuple):
    """Everything that a Hamiltonian run needs to go on from where it stands, as NumPy arrays on the host."""

    point: Point  # by chain, with the gradient whitened
    adaptation: Adaptation
    gradient_evaluations: int
