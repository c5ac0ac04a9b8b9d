"""Propose the unknowns from a mixture: a Laplace fit at each mode, and the prior's breadth where those fall short."""

import math
from typing import Any, NamedTuple

import numpy as np

from ppl._conditional.batches import pilot
from ppl._conditional.joint import Programs, UnitDensity, log_sum
from ppl._conditional.laplace import LaplaceFit, find_modes, newton
from ppl.inference._curvature import times

_BROAD_SHARE = 0.25
_SURVEYED = 32  # proposals at each draw of the pilot
_THIN, _TOLERATED = 8, 0.003  # the weight at which a proposal is too thin, and the mass that may lie there


class Survey(NamedTuple):
    """What one draw of the fit tells of every other."""

    modes: list[LaplaceFit]
    broad: LaplaceFit | None = None
    broad_shares: Any = 0  # by unit


def survey(programs: Programs, seed: Any) -> Survey:
    """A unit keeps the broad part if much of its mass lies where the others are thin, as beside an outlier."""
    units, joint, generator = programs.units, pilot(programs), np.random.default_rng(seed)
    if not units.dimension:
        joint(np.zeros((joint.size, units.count, 0)))  # compile once, before any threads start
        return Survey([LaplaceFit(*(np.zeros((1, units.count, *[0] * ndim)) for ndim in (1, 2, 0)))])
    modes, broad = find_modes(programs)
    proposal, weights, narrow_weights = Proposal(joint, Survey(modes, broad, 0.5)), [], []
    for _ in range(_SURVEYED):
        position, log_proposal = proposal.draw(generator)
        log_joint = joint(position)
        weights.append(log_joint - log_proposal)
        narrow_weights.append(log_joint - log_sum(proposal.log_parts(position)[:-1]) - math.log(2))
    log_total = log_sum(np.array(weights))
    is_thin = narrow_weights - log_total > math.log(_THIN / _SURVEYED)
    is_kept = np.nan_to_num(np.exp(weights - log_total) * is_thin).sum(0).mean(0) > _TOLERATED
    return Survey(modes, broad, _BROAD_SHARE * is_kept) if is_kept.any() else Survey(modes)


class Proposal:
    """A mixture whose noise is the sinh of a normal, whose tails are heavier than any exponential's.

    In many dimensions the noise must stay near the normal, so its stretch and its extra `width` fade as they grow.
    """

    def __init__(self, joint: UnitDensity, found: Survey, width: float = 0) -> None:
        self._is_real = joint.units.is_real
        self.parts = [newton(joint, each, 1) if joint.units.dimension else each for each in found.modes]
        log_densities = [joint(each.mode) for each in self.parts] if len(self.parts) > 1 else 0
        masses = np.maximum(np.add(log_densities, [each.log_volume for each in self.parts]), -1e300)
        shares = np.exp(masses - masses.max(0))
        shares = list(shares / shares.sum(0) * (1 - found.broad_shares))
        if found.broad is not None:
            self.parts.append(found.broad)
            shares.append(np.broadcast_to(found.broad_shares, shares[0].shape))
        self.log_shares = np.log(shares)
        self._inverses = [_inverse(each.root) for each in self.parts] if len(self.parts) > 1 else []
        sizes = np.maximum(self._is_real.sum(-1, keepdims=True), 1)
        self._stretch, self._spread = 0.45 / sizes**0.25, 1 + width / sizes

    def noise(self, normal: np.ndarray) -> np.ndarray:
        return np.sinh(self._stretch * self._spread * normal) / self._stretch * self._is_real

    def log_noise_density(self, z: np.ndarray) -> np.ndarray:
        normal = np.arcsinh(self._stretch * z) / (self._stretch * self._spread)
        terms = normal**2 + np.log((1 + (self._stretch * z) ** 2) * (2 * math.pi * self._spread**2))
        return -(terms * self._is_real).sum(-1) / 2

    def point(self, part: LaplaceFit, z: np.ndarray) -> np.ndarray:
        return part.mode + times(part.root, z)

    def log_parts(self, position: np.ndarray) -> np.ndarray:
        """The density of each part, times its share."""
        pairs = zip(self.parts, self._inverses, strict=True)
        return self.log_shares + [self.log_noise_density(times(m, position - p.mode)) - p.log_volume for p, m in pairs]

    def log_density(self, position: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The log density at a position that was made from this noise."""
        if len(self.parts) == 1:
            return self.log_noise_density(z) - self.parts[0].log_volume
        return log_sum(self.log_parts(position))

    def draw(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A position, and its log density."""
        z = self.noise(generator.standard_normal(self.parts[0].mode.shape))
        position = self.point(self.parts[0], z)
        if len(self.parts) > 1:
            chosen = (np.exp(self.log_shares[:-1]).cumsum(0) < generator.uniform(size=z.shape[:2])).sum(0)
            position = np.choose(chosen[..., None], [self.point(each, z) for each in self.parts])
        return position, self.log_density(position, z)


def _inverse(root: np.ndarray) -> np.ndarray:
    return 1 / root if root.shape[-1] == 1 else np.linalg.inv(root)
