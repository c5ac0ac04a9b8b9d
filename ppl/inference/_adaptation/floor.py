"""The trajectory floor: how far a trajectory must go for the slowest coordinate to move, and whether that pays.

A floor is given by a *width*, the spread of the widest coordinate that mixes slowly. NUTS makes no U-turn test on a
trajectory that is too short to cross that width, and *cuts* (ends) any whose length reaches `MAX_LENGTH` widths.

In a normal posterior no coordinate is slow, and NUTS goes too far: a draw lands opposite the last, which suits a mean
but leaves its distance from the centre as it was. There a low floor is set, only for the sake of its cut.

`whitened` is a window's positions in the units of the mass matrix, by chain, draw and coordinate. `steps` is the mean
number of integrator steps in a transition. A coordinate's *speed* is its effective draws for each step.
"""

from typing import NamedTuple

import numpy as np

from ppl.inference._kernels.nuts import MAX_LENGTH

_MAX_WIDTH = 4.0  # a heavy tail has no width to cross, so what it can add to a trajectory is bounded
# A floor that multiplies the steps by at most this, about one more doubling, is always kept. It pays by lowering the
# autocorrelation at long lags, which one window cannot measure.
_CHEAP = 2.5
_BEST_LENGTH = 3.6  # of a tree in a standard normal, for the smaller of bulk and tail ESS
_ENOUGH = 0.15  # effective draws for a draw; below this a default fit would end with a warning
_LAGS = 8  # which take in most of the autocorrelation time of a coordinate that is only a little slow
_SLOW = 1.44  # times the autocorrelation time that chance explains; a posterior with no slow coordinate gave up to 1.2


class Floor(NamedTuple):
    """A floor, with what is needed to judge it after a window. A width of 0 means that there is none."""

    width: float  # the whitened spread of the widest coordinate that mixes slowly, or 0
    coordinate: int = 0
    speed: float = 0.0  # that coordinate's, without the floor
    usual_steps: float = 0.0  # of a transition, without the floor

    def if_it_pays(self, whitened: np.ndarray, steps: float) -> "Floor":
        """This floor if it paid in the window that tried it, and else no floor.

        It pays if it added few steps, or if its coordinate kept 90% of its speed. Where a fit would have too few
        effective draws without the floor, 40% is enough. The shares are a judgement.
        """
        least_share = 0.4 if self.speed * self.usual_steps < _ENOUGH else 0.9
        is_cheap = not self.width or steps <= _CHEAP * self.usual_steps
        pays = is_cheap or _speed(whitened[..., self.coordinate], self.width, steps) >= least_share * self.speed
        return self if pays else Floor(0.0)


FOR_NORMAL = Floor(0.62)  # which cuts a tree once its length is 3.1


def fitting_step(step: np.ndarray) -> np.ndarray:
    """The step size, lowered if need be so that a tree which `FOR_NORMAL` cuts is no longer than `_BEST_LENGTH`."""
    states = 2 ** np.ceil(np.log2(MAX_LENGTH * FOR_NORMAL.width / step))
    return np.minimum(step, _BEST_LENGTH / states)


def _speed(draws: np.ndarray, width: float, steps: float) -> float:
    """One coordinate's effective draws for each step, if its draws are a first-order autoregression with sd `width`.

    With a correlation ρ, a draw is worth (1 − ρ) / (1 + ρ). That is capped at a half, as the tails gain no more.
    """
    squared_jumps = np.diff(draws) ** 2
    jump = min(float(squared_jumps.mean()) / (2 * width**2), 2 / 3)  # 1 − ρ
    return float(jump / (2 - jump) / steps)


def _autocovariance(centred: np.ndarray, lag: int) -> np.ndarray:
    """Each coordinate's autocovariance at this lag, from centred draws by chain, draw and coordinate."""
    later = centred[:, lag:]
    earlier = centred[:, : later.shape[1]]
    products = later * earlier
    return products.mean((0, 1))


def _by_chance(whitened: np.ndarray) -> float:
    """The largest of all the coordinates' autocorrelations at one lag, if their draws were independent."""
    chains, draws, dim = whitened.shape
    return np.sqrt(2 * np.log(2 * dim) / (chains * draws))


def _slow_widths(whitened: np.ndarray) -> np.ndarray:
    """The spread of each coordinate whose successive draws are clearly alike, and 0 for the others."""
    centred = whitened - whitened.mean(1, keepdims=True)
    variance = _autocovariance(centred, 0)
    is_slow = _autocovariance(centred, 1) > _by_chance(whitened) * variance
    return np.sqrt(np.where(is_slow, variance, 0))


def floor_for(whitened: np.ndarray, steps: float, step_size: float) -> Floor:
    """The floor for the widest slow coordinate; or no floor, if none is slow or trajectories are long enough."""
    widths = _slow_widths(whitened)
    widest = int(widths.argmax())
    width = min(float(widths[widest]), _MAX_WIDTH)
    if MAX_LENGTH * width <= steps * step_size:  # trajectories are longer than that as it is
        return Floor(0.0)
    return Floor(width, widest, _speed(whitened[..., widest], width, steps), steps)


def mixes_slowly(whitened: np.ndarray, stride: int) -> bool:
    """Whether some coordinate's autocorrelation time is clearly longer than chance explains.

    `whitened` holds the draw of every `stride`th transition.
    """
    centred = whitened - whitened.mean((0, 1))
    lags = range(1, min(_LAGS, whitened.shape[1] // 2) + 1)
    correlations = sum(_autocovariance(centred, lag) for lag in lags) / _autocovariance(centred, 0)
    longest_time = 1 + 2 * stride * np.max(correlations)  # of autocorrelation, in transitions
    time_by_chance = 1 + 2 * stride * np.sqrt(len(lags)) * _by_chance(whitened)
    return bool(longest_time > _SLOW * time_by_chance)
