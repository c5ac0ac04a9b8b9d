"""When warm-up refits what. Everything happens at fixed transition counts, so pauses change nothing."""

from typing import NamedTuple

import numpy as np

DEFAULT_WARMUP = 350
MIN_WARMUP, MAX_WARMUP = 20, 1000
NO_LIMIT = 2**30
NEAR_DIVERGENCE = 30.0  # an energy error. Late warm-up is too short to meet rare divergences, so it heeds these

_SHORTEST = 5
_KEPT_DRAWS, _KEPT_NUMBERS = 1024, 2**22  # limits on what a window keeps, over all chains


class Window(NamedTuple):
    stop: int
    gain: float  # of dual averaging
    max_steps: int = NO_LIMIT
    fits_metric: bool = True
    fits_centring: bool = False
    fits_length: bool = False
    heeds_divergences: bool = False
    rescues: bool = False
    finds_ridges: bool = False
    must_settle: bool = False  # a warm-up of no fixed length repeats it until nothing drifts
    may_end: bool = False  # and skips from it to the last window, if the posterior is all but normal
    tries_floor: bool = False
    start: int = 0

    def kept(self, chains: int, dim: int) -> np.ndarray:
        """The transitions whose draws are kept until its end: all of them, unless they would take too much room."""
        room = max(_SHORTEST, min(_KEPT_DRAWS, _KEPT_NUMBERS // dim) // chains)
        stride = -((self.start - self.stop) // room)
        return np.arange(self.stop - 1, self.start - 1, -stride)[::-1]


# Early windows are short and their trajectories too: a poor metric is quicker to mend than to sample with.
_PLAN = (
    Window(5, 20, 15),
    Window(10, 20, 15),
    Window(20, 20, 15),
    Window(30, 20, 31),
    Window(40, 20, 31),
    Window(60, 10, 127, fits_centring=True),
    Window(80, 10, 127, fits_centring=True, must_settle=True),
    Window(120, 10, 255, fits_centring=True, rescues=True),
    Window(180, 5, fits_centring=True, rescues=True, finds_ridges=True, must_settle=True, may_end=True),
    Window(280, 5, fits_length=True, heeds_divergences=True, finds_ridges=True),
    Window(315, 5, fits_metric=False, heeds_divergences=True, tries_floor=True),
    Window(DEFAULT_WARMUP, 3, fits_metric=False, heeds_divergences=True),
)


def schedule(warmup: int) -> list[Window]:
    """The plan scaled to this length. Windows that become too short merge with the next."""
    windows: list[Window] = []
    for planned in _PLAN:
        start, stop = windows[-1].stop if windows else 0, planned.stop * warmup // DEFAULT_WARMUP
        # The step size needs time to suit the last metric.
        if stop - start >= _SHORTEST and warmup - stop >= 2 * _SHORTEST:
            windows.append(planned._replace(start=start, stop=stop, gain=_gain(planned, start)))
    if warmup:
        start = windows[-1].stop if windows else 0
        windows.append(_PLAN[-1]._replace(start=start, stop=warmup, gain=_gain(_PLAN[-1], start)))
    return windows


def _gain(planned: Window, start: int) -> float:
    """The gain of dual averaging. In a short warm-up even a late window may find the step size far off."""
    return planned.gain if start >= 100 else max(planned.gain, 10)


def is_drifting(positions: np.ndarray, log_densities: np.ndarray, old_scale: np.ndarray, scale: np.ndarray) -> bool:
    """Whether the chains were still on their way in during a window, or its mass matrix was still far off."""

    def change(draws: np.ndarray) -> np.ndarray:
        """The drift from the first half to the second, in standard deviations within a half."""
        halves = np.array_split(draws, 2, axis=1)
        spread = np.sqrt(np.mean([half.var(1) for half in halves], (0, 1)))
        return (halves[1].mean(1) - halves[0].mean(1)) / spread

    moves = change(positions)
    # Drift takes every chain the same way, where slow mixing takes each its own.
    shared = np.minimum(np.abs(moves.min(0)), np.abs(moves.max(0))) * (moves.min(0) * moves.max(0) > 0)
    is_rising = change(log_densities).max() > 3
    is_rescaled = np.abs(np.median(np.log(scale / old_scale), 0)).max() > np.log(3)
    return bool(is_rising or is_rescaled or shared.max() > (2 if len(moves) > 2 else 4))
