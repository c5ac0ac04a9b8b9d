"""Everything a run needs to go on from where it stands, as NumPy arrays on the host."""

from typing import NamedTuple

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.state import Adaptation


class State(NamedTuple):
    transitions: int  # finished by every chain, warm-up included
    point: Point  # by chain, with the gradient whitened
    adaptation: Adaptation
    divergences: np.ndarray  # of each chain, after warm-up
    gradient_evaluations: int
