"""The draws of an earlier fit, as a place for chains to start and a sample to tune them by.

A *new level* is an element of a parameter, such as a new group's effect, that the earlier fit did not have.
"""

from dataclasses import dataclass

import numpy as np

from ppl._target import Centring, Target


@dataclass(frozen=True)
class EarlierTuning:
    """The choices of an earlier fit's warm-up that cannot be recovered from its draws."""

    step_size: float
    target_accept: float
    floor_width: float  # sets the least length of a trajectory (`floor.py`); 0 for none
    is_refined: bool  # whether steps adapted within a trajectory
    refused_rotation: bool  # whether the rotation (`rotation.py`) was given up; false if it was never tried
    is_fixed_length: bool  # whether a fixed trajectory length took the place of NUTS


@dataclass(frozen=True)
class EarlierFit:
    """Some parameters' values by chain and draw, in the shapes that they have now. New levels are NaN."""

    values: dict[str, np.ndarray]
    tuning: EarlierTuning | None  # None unless a Hamiltonian sampler made the fit, and the fit has every parameter

    def positions(self, target: Target, centring: Centring, starts: int, draws: int, seed: int) -> np.ndarray:
        """Positions from the earlier draws, by start, draw and coordinate. A new chain begins at its start's last.

        Each start takes `draws` evenly spaced draws from one earlier chain. Starts that share a chain get a separate
        stretch of it each, so that all the starts are as far apart as draws of the posterior.
        """
        chains, length = next(iter(self.values.values())).shape[:2]
        stretch, chain = np.divmod(np.arange(starts), chains)  # the stretches are counted from a chain's end
        if starts < chains:
            chain = self._furthest_apart(starts)
        stretch_length = length // (stretch.max() + 1)
        ends = length - 1 - stretch * stretch_length
        before_the_end = np.arange(draws)[::-1] * stretch_length // draws
        places = chain[:, None], ends[:, None] - before_the_end
        values = {name: array[places].reshape(starts * draws, *array.shape[2:]) for name, array in self.values.items()}
        return target.from_values(values, centring, seed).reshape(starts, draws, -1)

    @np.errstate(all="ignore")
    def _furthest_apart(self, count: int) -> np.ndarray:
        """The numbers of `count` chains: chain 0, and then each time the one furthest from those already chosen.

        Chains are compared by their means. This keeps a mode that only one chain was in.
        """
        scaled_means = [array.mean(1) / array.std(1).mean(0) for array in self.values.values()]
        means = np.hstack([each.reshape(len(each), -1) for each in scaled_means])
        means = np.nan_to_num(means, posinf=0, neginf=0)  # new levels and constants count as 0
        chosen = [0]
        distances = np.full(len(means), np.inf)
        while len(chosen) < count:
            distances = np.minimum(distances, np.abs(means - means[chosen[-1]]).max(1))
            distances[chosen] = -1
            chosen.append(int(distances.argmax()))
        return np.array(chosen)
