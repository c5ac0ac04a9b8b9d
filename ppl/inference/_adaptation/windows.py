"""The schedule of warm-up: its windows, what is refitted at the end of each, and the test for drift.

Everything happens at fixed transition counts, so pausing a run changes nothing. The *metric* is the mass matrix, and
the *centring* is how far each hierarchical site is centred. The rotation, the floor, ridges and rescues each have a
file beside this one. A *warm start* is one from an earlier fit.
"""

import math
from typing import NamedTuple

import numpy as np

DEFAULT_WARMUP = 350
MIN_WARMUP = 20  # with fewer transitions, dual averaging has not found the scale of the step
MAX_WARMUP = 1000  # Stan's default
NO_LIMIT = 2**30
NEAR_DIVERGENCE = 30.0  # the energy error that late warm-up counts as a divergence, as true ones may be too rare

_SHORTEST = 5  # transitions, which with four chains give a first estimate of the scales
# Limits on what a window keeps, over all chains: enough for a dense metric of 256 dimensions, and 64 MB.
_KEPT_DRAWS = 1024
_KEPT_NUMBERS = 2**22


class Window(NamedTuple):
    """A stretch of warm-up, and what is done at its end."""

    stop: int
    gain: float  # of dual averaging
    max_steps: int = NO_LIMIT  # of a trajectory
    fits_metric: bool = True
    fits_centring: bool = False
    fits_rotation: bool = False  # the normal whose flow the integrator follows exactly
    fits_length: bool = False  # the floor, which is the least length of a trajectory
    heeds_divergences: bool = False  # whether its divergences may lead to smaller steps
    rescues: bool = False  # whether a chain in a negligible mode is restarted
    finds_ridges: bool = False  # whether long, thin directions are sought for the metric
    # Whether long-tailed coordinates get a quicker pace. That is left to the last window that fits a rotation, since a
    # later fit would bring back a pace that was given up.
    finds_tails: bool = False
    must_settle: bool = False  # a warm-up of no fixed length repeats it until nothing drifts
    may_end: bool = False  # such a warm-up skips from it to the last window, if the posterior is all but normal
    tries_floor: bool = False  # it runs with the new floor, which is kept only if it has paid
    start: int = 0

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_steady(self) -> bool:
        """Whether the gain is so low that a bad transition cannot be blamed on a swing of the step size."""
        return self.gain <= 5

    def stride(self, chains: int, dim: int) -> int:
        """The transitions from one draw that the window keeps to the next: 1, unless all would take too much room."""
        room = max(_SHORTEST, min(_KEPT_DRAWS, _KEPT_NUMBERS // dim) // chains)
        return math.ceil(self.length / room)

    def kept(self, chains: int, dim: int) -> np.ndarray:
        """The transitions whose draws are kept, which end with the last."""
        return np.arange(self.stop - 1, self.start - 1, -self.stride(chains, dim))[::-1]


# Early windows are short and their trajectories too: a poor metric is quicker to mend than to sample with.
_PLAN = (
    Window(5, 20, 15),
    Window(10, 20, 15),
    Window(20, 20, 15, fits_rotation=True),
    Window(30, 20, 31, fits_rotation=True),
    Window(40, 20, 31, fits_rotation=True),
    Window(60, 10, 127, fits_centring=True, fits_rotation=True),
    Window(80, 10, 127, fits_centring=True, fits_rotation=True, must_settle=True),
    Window(120, 10, 255, fits_centring=True, fits_rotation=True, rescues=True),
    Window(
        180, 5, fits_centring=True, fits_rotation=True, rescues=True, finds_ridges=True, must_settle=True, may_end=True
    ),
    Window(280, 5, fits_rotation=True, fits_length=True, heeds_divergences=True, finds_ridges=True, finds_tails=True),
    Window(315, 5, fits_metric=False, heeds_divergences=True, tries_floor=True),
    Window(DEFAULT_WARMUP, 3, fits_metric=False, heeds_divergences=True),
)
# A warm start fits its tuning to draws of an earlier fit, as if they were these two windows, whose lengths count the
# draws over all chains. It then skips to the last two windows of the plan, which tune the step size; or to the last
# four, if that fit chose no step size, floor or kernel.
WARM_WINDOWS = (
    Window(100, 0, fits_centring=True),
    Window(300, 0, fits_rotation=True, finds_ridges=True, finds_tails=True),
)
WARM_SKIP = _PLAN[-3].stop
WARM_SKIP_UNTUNED = _PLAN[-5].stop


def schedule(warmup: int) -> list[Window]:
    """The plan scaled to this length. A window that becomes too short gives its transitions to the next."""
    windows: list[Window] = []
    start = 0
    for planned in _PLAN:
        stop = planned.stop * warmup // DEFAULT_WARMUP
        # The step size needs time to suit the last metric.
        if stop - start >= _SHORTEST and warmup - stop >= 2 * _SHORTEST:
            windows.append(planned._replace(start=start, stop=stop, gain=_gain(planned, start)))
            start = stop
    if warmup:
        windows.append(_PLAN[-1]._replace(start=start, stop=warmup, gain=_gain(_PLAN[-1], start)))
    return windows


def _gain(planned: Window, start: int) -> float:
    """The gain of dual averaging. In a short warm-up even a late window may find the step size far off."""
    return planned.gain if start >= 100 else max(planned.gain, 10)


def is_drifting(positions: np.ndarray, log_densities: np.ndarray, old_scale: np.ndarray, scale: np.ndarray) -> bool:
    """Whether the chains were still on their way in during a window, or its mass matrix was still far off.

    Any of three signs is enough: some chain's log density rose, some coordinate's scale changed over threefold, or all
    the chains moved the same way in some coordinate. The limits are wide, since the largest of thousands of coordinates
    must not pass them by chance.
    """
    is_rising = _drift(log_densities).max() > 3
    log_changes = np.log(scale / old_scale)
    typical_changes = np.median(log_changes, 0)
    is_rescaled = abs(typical_changes).max() > np.log(3)
    # Drift takes every chain the same way, where slow mixing takes each its own.
    drifts = _drift(positions)
    is_same_way = drifts.min(0) * drifts.max(0) > 0
    shared_drift = np.where(is_same_way, np.abs(drifts).min(0), 0)
    is_moving = shared_drift.max() > (2 if len(drifts) > 2 else 4)
    return bool(is_rising or is_rescaled or is_moving)


def _drift(draws: np.ndarray) -> np.ndarray:
    """Each chain's change from the first half of its draws to the second, in standard deviations within a half."""
    first, second = np.array_split(draws, 2, axis=1)
    spread = np.sqrt(np.mean([first.var(1), second.var(1)], (0, 1)))
    return (second.mean(1) - first.mean(1)) / spread
