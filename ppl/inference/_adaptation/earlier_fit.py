"""The draws of an earlier fit, as a place for chains to start and a sample to tune them by."""

from dataclasses import dataclass

import numpy as np

from ppl._target import Centring, Target


@dataclass(frozen=True)
class EarlierTuning:
    """What an earlier fit's warm-up chose, as far as its draws do not show that."""

    step_size: float
    target_accept: float
    floor_width: float
    is_refined: bool
    refused_rotation: bool  # false if it was never tried, as in a model that was then too cheap
    is_fixed_length: bool


@dataclass(frozen=True)
class EarlierFit:
    """Some parameters' values by chain and draw, in the shapes that they have now. New levels are NaN."""

    values: dict[str, np.ndarray]
    tuning: EarlierTuning | None  # if a Hamiltonian sampler made it, and it has every parameter

    def positions(self, target: Target, centring: Centring, starts: int, draws: int, seed: int) -> np.ndarray:
        """For each of so many starts, positions spread over one of the earlier chains. The start is the last of them.

        Starts that share a chain have a stretch of it each, so all are as far apart as draws of the posterior.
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
        """So many of the chains, each the furthest from those before it, so that a mode of just one is not lost."""
        scaled_means = [array.mean(1) / array.std(1).mean(0) for array in self.values.values()]
        means = np.hstack([each.reshape(len(each), -1) for each in scaled_means])
        means = np.nan_to_num(means, posinf=0, neginf=0)  # of new levels, and of what never varies
        chosen = [0]
        distances = np.full(len(means), np.inf)
        while len(chosen) < count:
            distances = np.minimum(distances, np.abs(means - means[chosen[-1]]).max(1))
            distances[chosen] = -1
            chosen.append(int(distances.argmax()))
        return np.array(chosen)
