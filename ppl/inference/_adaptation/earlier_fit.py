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
    rotates: bool
    is_fixed_length: bool


@dataclass(frozen=True)
class EarlierFit:
    """Some parameters' values by chain and draw, in the shapes that they have now. New levels are NaN."""

    values: dict[str, np.ndarray]
    tuning: EarlierTuning | None  # if a Hamiltonian sampler made it

    def positions(self, target: Target, centring: Centring, starts: int, draws: int, seed: int) -> np.ndarray:
        """For each of so many starts, positions spread over one of the earlier chains, of which it takes the last.

        Starts that share a chain end at different places in it, so all are as far apart as draws of the posterior.
        """
        chains, length = next(iter(self.values.values())).shape[:2]
        turn, chain = np.divmod(np.arange(starts), chains)
        shares = (np.arange(draws, 0, -1) - 1 + turn[:, None] / (turn.max() + 1)) / draws
        places = chain[:, None], length - 1 - (shares * length).astype(int)
        values = {name: array[places].reshape(starts * draws, *array.shape[2:]) for name, array in self.values.items()}
        return target.from_values(values, centring, seed).reshape(starts, draws, -1)
