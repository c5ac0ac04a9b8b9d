"""The trajectory floor: how far a trajectory must go for the slowest coordinate to move, and whether that pays.

In a normal posterior none is slow, and NUTS goes too far: a draw lands opposite the last, which suits a mean but
leaves its distance from the centre as it was. There the floor is a low one, for the sake of the cut that comes with it.
"""

from typing import NamedTuple

import numpy as np

from ppl.inference._kernels.nuts import MAX_LENGTH

_MAX_WIDTH = 4.0  # a heavy tail has no width to cross, so what it can add to a trajectory is bounded
_CHEAP = 2.5  # one more doubling goes unjudged: it pays by the long lags, which one window cannot measure
_BEST_LENGTH = 3.6  # of a tree in a standard normal, for the smaller of bulk and tail ESS
_ENOUGH = 0.15  # effective draws for a draw; below this a default fit would end with a warning


class Floor(NamedTuple):
    width: float  # the whitened spread of the widest coordinate that mixes slowly, or 0
    coordinate: int = 0
    speed: float = 0.0  # that coordinate's, without the floor
    usual_steps: float = 0.0  # of a transition, without the floor

    def if_it_pays(self, whitened: np.ndarray, steps: float) -> "Floor":
        """After a window with the floor, whose transitions took so many steps. One that is needed may cost more."""
        worth = 0.4 if self.speed * self.usual_steps < _ENOUGH else 0.9
        is_cheap = not self.width or steps <= _CHEAP * self.usual_steps
        pays = is_cheap or _speed(whitened[..., self.coordinate], self.width, steps) >= worth * self.speed
        return self if pays else Floor(0.0)


FOR_NORMAL = Floor(0.62)  # which cuts a tree once its length is 3.1


def fitting_step(step: np.ndarray) -> np.ndarray:
    """A step size no larger, with which the trees that `FOR_NORMAL` cuts are no longer than is best."""
    states = 2 ** np.ceil(np.log2(MAX_LENGTH * FOR_NORMAL.width / step))
    return np.minimum(step, _BEST_LENGTH / states)


def _speed(draws: np.ndarray, width: float, steps: float) -> float:
    """Effective draws for a step, as of a first-order autoregression. The tails allow no more than half for a draw."""
    jump = min(np.mean(np.diff(draws) ** 2) / (2 * width**2), 2 / 3)
    return float(jump / (2 - jump) / steps)


def floor_for(whitened: np.ndarray, steps: float, step_size: float) -> Floor:
    """The floor, from the widest of the coordinates whose successive draws are clearly alike."""
    chains, draws, dim = whitened.shape
    x = whitened - whitened.mean(1, keepdims=True)
    variance, lagged = np.mean(x * x, (0, 1)), np.mean(x[:, 1:] * x[:, :-1], (0, 1))
    by_chance = np.sqrt(2 * np.log(2 * dim) / (chains * draws))  # the largest of so many correlations
    widths = np.sqrt(np.where(lagged > by_chance * variance, variance, 0))
    width, widest = min(float(widths.max()), _MAX_WIDTH), int(widths.argmax())
    if MAX_LENGTH * width <= steps * step_size:  # trajectories are longer than that as it is
        return Floor(0.0)
    return Floor(width, widest, _speed(whitened[..., widest], width, steps), steps)
