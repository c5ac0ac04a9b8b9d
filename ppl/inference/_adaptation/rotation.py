"""Fit the normal whose flow the integrator follows exactly, and judge which coordinates may follow it.

The inverse mass matrix is that normal's covariance, so only its centre is left to find. Throughout, z is a whitened
position and g its whitened gradient, by chain, draw and coordinate. `_kernels/hamiltonian.py` has the integrator.

A coordinate that follows the flow *rotates*. Any other *drifts* as in leapfrog, at a speed that is multiplied by its
*pace*. The *metric* is the mass matrix, and *whitened* values are in its units.
"""

from typing import NamedTuple

import numpy as np

from ppl.inference._adaptation.mass_matrix import Correlation

# Rotating a coordinate z leaves a force of g + z in place of g. Under a fitted metric that has 2 (1 − ρ) times the
# variance, where ρ is the correlation of z and −g. So a rotation gains from ρ = 0.5, and from 0.8 it gains clearly.
_LEAST_LIKENESS = 0.8
_LEAST_SHARE = 0.9  # of the coordinates that must rotate for any to do so, since the others limit the step size
# A transition with a lower acceptance rate is stuck. Where the energy error is normal, as it is if one step suits the
# whole posterior, that never happens; dual averaging's own excursions cause up to one in some hundreds.
STUCK = np.exp(-8)
_MOST_STUCK = 0.005
# The log of a scale that may be near 0 has a long tail, where a chain lingers.
_LEAST_LACK = 0.04  # 1 − ρ in such a coordinate: what a skewness of 0.4 gives
_TAIL_PACE = 2.0  # which gave such a scale 1.7 times the effective draws, where 1.3 gave 1.3 times
_MOST_TAILS = 3  # coordinates that may get that pace. Each shortens every step, so it must stand out from the rest


class FittedNormal(NamedTuple):
    """The rotation that warm-up has chosen."""

    centre: np.ndarray  # a position
    rotates: np.ndarray  # a flag for each whitened coordinate
    pace: np.ndarray  # how quickly each drifts, which is 1 unless it has a long tail
    is_allowed: bool  # false once it has been found unsafe

    @classmethod
    def none(cls, dim: int, is_allowed: bool) -> "FittedNormal":
        """No coordinate rotates, so the steps are leapfrog's."""
        return cls(np.zeros(dim), np.zeros(dim, bool), np.ones(dim), is_allowed)


def have_settled(log_densities: np.ndarray, dim: int) -> bool:
    """Whether the mean log density is about the same in every chain, and in both halves of a window.

    In a normal, the log density of a draw has an sd of √(dim / 2). The limit is about four of those.
    """
    levels = [half.mean(1) for half in np.array_split(log_densities, 2, axis=1)]
    return bool(np.ptp(levels) < 3 + 3 * np.sqrt(dim))


def is_unsafe(divergences: int, stuck: int, transitions: int) -> bool:
    """Whether a window had more divergent or stuck transitions than chance explains."""
    return divergences > 1 or stuck > max(2, _MOST_STUCK * transitions)


def likeness(whitened: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Each whitened coordinate's correlation with minus its gradient, over all chains together. A normal has 1."""
    z = whitened - whitened.mean((0, 1))
    g = gradients - gradients.mean((0, 1))

    def product(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.einsum("cnd,cnd->d", one, other)

    return np.nan_to_num(-product(z, g) / np.sqrt(product(z, z) * product(g, g)))


def fitted_normal(
    positions: np.ndarray, gradients: np.ndarray, scale: np.ndarray, correlation: Correlation, alike: np.ndarray
) -> FittedNormal:
    """The normal for a metric, from draws, their plain gradients, and each coordinate's `likeness`.

    No coordinate rotates unless nearly all of them are like a normal. The whitened centre is the mean of z plus the
    mean of g, which is exact for a normal from any draws.
    """
    rotates = alike > _LEAST_LIKENESS
    if rotates.mean() < _LEAST_SHARE:
        return FittedNormal.none(len(rotates), is_allowed=True)
    scale = np.median(scale, 0)
    mean_g = correlation.apply(scale * gradients.mean((0, 1)))
    centre = positions.mean((0, 1)) + scale * correlation.apply(np.where(rotates, mean_g, 0))
    return FittedNormal(centre, rotates, np.ones(len(rotates)), is_allowed=True)


def hurrying_long_tails(normal: FittedNormal, whitened: np.ndarray, gradients: np.ndarray) -> FittedNormal:
    """The same normal, in which the few coordinates with a long tail on one side do not rotate, but drift quickly."""
    lack = 1 - likeness(whitened, gradients)
    centred = whitened - whitened.mean((0, 1))
    squares = centred**2
    skewness = np.mean(squares * centred, (0, 1)) / squares.mean((0, 1)) ** 1.5
    lack_of_the_others = np.sort(lack)[:-_MOST_TAILS].max(initial=0)
    stands_out = lack > max(_LEAST_LACK, 1.5 * lack_of_the_others)
    is_skewed = skewness**2 > 2 * lack  # skewness alone gives a lack of a quarter of its square; a ridge has none
    has_tail = stands_out & is_skewed
    return normal._replace(rotates=normal.rotates & ~has_tail, pace=np.where(has_tail, _TAIL_PACE, 1))
