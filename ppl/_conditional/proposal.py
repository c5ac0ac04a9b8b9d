"""Propose the unknowns that a fit lacks from a mixture, which has a Laplace approximation at each mode.

A *unit* is a set of unknowns that is independent of the others, and has its own mixture. The mixture's components are
its *parts*. A proposal is *thin* at a point where the conditional's density is many times its own. Where the modes'
parts are too thin, a *broad part* as wide as the prior is added. The *pilot* is a few draws from all over the fit.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl._conditional.batches import pilot
from ppl._conditional.joint import Programs, UnitDensity, log_sum
from ppl._conditional.laplace import LaplaceFit, find_modes, newton
from ppl.inference._curvature import times

_BROAD_SHARE = 0.25  # enough to reach a far tail, while most proposals stay near the modes
_SURVEYED = 32  # proposals at each draw of the pilot, which makes some two thousand for each unit
_THIN = 8  # the importance weight from which a proposal counts as too thin at a point
_TOLERATED = 0.003  # the mass that may lie at such points, which is about the error allowed in a unit's draws
_STRETCH = 0.45  # of the noise in one dimension: it doubles a normal number of 4.8, and adds 3% to one of 1


class Survey(NamedTuple):
    """What a few draws of the fit tell of every other: where the modes lie, and which units need a broad part."""

    modes: list[LaplaceFit]
    broad: LaplaceFit | None = None
    broad_shares: np.ndarray | float = 0  # by unit


def survey(programs: Programs) -> Survey:
    """Find the modes, and decide on the pilot which units need a broad part.

    A unit needs one if much of its mass lies where the modes' parts are thin, as beside an outlier.
    """
    units = programs.units
    density = pilot(programs)
    if not units.dimension:
        shape = 1, units.count
        density(np.zeros((density.size, units.count, 0)))  # compile once, before any threads start
        return Survey([LaplaceFit(np.zeros((*shape, 0)), np.zeros((*shape, 0, 0)), np.zeros(shape))])

    modes, broad = find_modes(programs)
    half_broad = Proposal(density, Survey(modes, broad, 0.5))
    generator = np.random.default_rng(programs.seed)
    log_weights = []
    narrow_log_weights = []  # as they would be under the modes' parts alone
    for _ in range(_SURVEYED):
        position, log_proposal = half_broad.draw(generator)
        log_joint = density(position)
        log_narrow = log_sum(half_broad.log_parts(position)[:-1]) + math.log(2)  # their shares sum to a half
        log_weights.append(log_joint - log_proposal)
        narrow_log_weights.append(log_joint - log_narrow)
    log_total = log_sum(np.array(log_weights))
    is_thin = narrow_log_weights - log_total > math.log(_THIN / _SURVEYED)
    thin_mass = np.nan_to_num(np.exp(log_weights - log_total) * is_thin).sum(0)
    needs_broad = thin_mass.mean(0) > _TOLERATED
    return Survey(modes, broad, _BROAD_SHARE * needs_broad) if needs_broad.any() else Survey(modes)


class Proposal:
    """A mixture for each draw and unit. A point of a part is `mode + root @ z`.

    The noise z is the sinh of a normal, whose tails are heavier than any exponential's. In many dimensions it must stay
    near the normal, so its stretch and its extra `width` fade as they grow.

    Attributes:
        parts: a Laplace fit at each mode, and then the broad one if there is one.
        log_shares: by part, draw and unit.
    """

    def __init__(self, density: UnitDensity, found: Survey, width: float = 0) -> None:
        self._is_real = density.units.is_real
        self.parts = [newton(density, mode, tolerance=1) if density.units.dimension else mode for mode in found.modes]
        log_masses = np.array([part.log_volume for part in self.parts])
        if len(self.parts) > 1:
            log_masses = log_masses + [density(part.mode) for part in self.parts]
        log_masses = np.maximum(log_masses, -1e300)  # so that modes which all have no mass share alike
        masses = np.exp(log_masses - log_masses.max(0))
        shares = list(masses / masses.sum(0) * (1 - found.broad_shares))
        if found.broad is not None:
            self.parts.append(found.broad)
            shares.append(np.broadcast_to(found.broad_shares, shares[0].shape))
        self.log_shares = np.log(shares)
        self._inverses = [_inverse(part.root) for part in self.parts] if len(self.parts) > 1 else []
        dimensions = np.maximum(self._is_real.sum(-1, keepdims=True), 1)
        self._stretch = _STRETCH / dimensions**0.25
        self._spread = 1 + width / dimensions

    def noise(self, normal: np.ndarray) -> np.ndarray:
        """The noise z that standard normal numbers make."""
        return np.sinh(self._stretch * self._spread * normal) / self._stretch * self._is_real

    def log_noise_density(self, z: np.ndarray) -> np.ndarray:
        """The log density of the noise, by draw and unit."""
        normal = np.arcsinh(self._stretch * z) / (self._stretch * self._spread)
        squared_slope = self._spread**2 * (1 + (self._stretch * z) ** 2)  # of z in the normal number
        terms = normal**2 + np.log(2 * math.pi * squared_slope)
        return -(terms * self._is_real).sum(-1) / 2

    def point(self, part: LaplaceFit, z: np.ndarray) -> np.ndarray:
        """The position that a part makes of this noise."""
        return part.mode + times(part.root, z)

    def log_parts(self, position: np.ndarray) -> np.ndarray:
        """The log of each part's density times its share, for a mixture of several."""
        log_densities = [
            self.log_noise_density(times(inverse, position - part.mode)) - part.log_volume
            for part, inverse in zip(self.parts, self._inverses, strict=True)
        ]
        return self.log_shares + log_densities

    def log_density(self, position: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The log density at a position that was made from this noise."""
        if len(self.parts) == 1:
            return self.log_noise_density(z) - self.parts[0].log_volume
        return log_sum(self.log_parts(position))

    def draw(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A position, and its log density."""
        z = self.noise(generator.standard_normal(self.parts[0].mode.shape))
        points = [self.point(part, z) for part in self.parts]
        position = points[0]
        if len(points) > 1:
            ends = np.exp(self.log_shares[:-1]).cumsum(0)
            chosen = (ends < generator.uniform(size=z.shape[:2])).sum(0)
            position = np.choose(chosen[..., None], points)
        return position, self.log_density(position, z)


def _inverse(root: np.ndarray) -> np.ndarray:
    """The inverses of a stack of matrices. NumPy's own is slow for many of size 1."""
    return 1 / root if root.shape[-1] == 1 else np.linalg.inv(root)
