"""The trajectory floor: how far a trajectory must go for the slowest coordinate to move."""

import numpy as np

_MAX_WIDTH = 4.0  # a heavy tail has no width to cross, so what it can add to a trajectory is bounded


def floor_width(whitened: np.ndarray) -> float:
    """The largest standard deviation among the coordinates whose successive draws are clearly alike, or 0."""
    chains, draws, dim = whitened.shape
    x = whitened - whitened.mean(1, keepdims=True)
    variance, lagged = np.mean(x * x, (0, 1)), np.mean(x[:, 1:] * x[:, :-1], (0, 1))
    by_chance = np.sqrt(2 * np.log(2 * dim) / (chains * draws))  # the largest of so many correlations
    return min(float(np.sqrt(variance.max(where=lagged > by_chance * variance, initial=0))), _MAX_WIDTH)
