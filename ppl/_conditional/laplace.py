"""Find each unit's conditional modes by Newton's method."""

from typing import NamedTuple

import numpy as np

from ppl._conditional.joint import Programs, UnitDensity
from ppl._conditional.unknowns import too_large

_STARTS, _MAX_MODES, _MAX_ITERATIONS, _MAX_TRIALS = 32, 4, 60, 30
_REACH = 7  # of the farthest start, in the prior's standard deviations
_NEGLIGIBLE = 15  # the log of the ratio of masses at which a mode is dropped
_DAMPED_AFTER = 8  # iterations; a scale can swing to and fro beside a steep wall


class LaplaceFit(NamedTuple):
    """A normal approximation, by draw and unit. A point is `mode + root @ z`."""

    mode: np.ndarray
    root: np.ndarray
    log_volume: np.ndarray  # the log determinant of the root

    def whitened(self, position: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.root, (position - self.mode)[..., None])[..., 0]


def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return np.einsum("...ij,...j->...i", matrix, vector)


def _curvature(joint: UnitDensity, mode: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors, in the root's units, from gradients one unit to each side.

    That is steadier than the Hessian at the mode, and is defined at a kink.
    """
    is_real, size = joint.units.is_real, mode.shape[-1]
    columns = []
    for axis in range(size):
        offset = root[..., axis] * is_real
        change = joint.gradient(mode - offset) - joint.gradient(mode + offset)
        columns.append(times(root.swapaxes(-1, -2), change) / 2)
    matrix = np.where(is_real[..., None] & is_real[..., None, :], np.stack(columns, -1), np.eye(size))
    is_finite = np.isfinite(matrix).all((-1, -2), keepdims=True)
    matrix = np.where(is_finite, (matrix + matrix.swapaxes(-1, -2)) / 2, 100 * np.eye(size))
    values, vectors = np.linalg.eigh(matrix) if size > 1 else (matrix[..., 0], np.ones_like(matrix))
    return abs(values).clip(1e-4, 1e12), vectors


def _line_search(
    joint: UnitDensity,
    mode: np.ndarray,
    step: np.ndarray,
    log_density: np.ndarray,
    slope: np.ndarray,
    is_active: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's multiple of its step, and the height there. It shrinks until it gains, and grows while it does."""
    best, top, length = np.zeros(log_density.shape), log_density, np.ones(log_density.shape)
    for _ in range(_MAX_TRIALS):
        found = joint(mode + length[..., None] * step)
        gains = is_active & (found > top)
        grows = gains & (length >= 1) & ((length > 1) | (found - log_density > 0.6 * slope))
        shrinks = is_active & ~gains & (best == 0) & (length * slope > 1e-3)
        best, top = np.where(gains, length, best), np.where(gains, found, top)
        length, is_active = np.where(grows, 2 * length, length / 4), grows | shrinks
        if not is_active.any():
            break
    return best, top


def newton(joint: UnitDensity, start: LaplaceFit, tolerance: float) -> LaplaceFit:
    """Newton's method from a start that broadcasts over the draws, until each step is under so many standard
    deviations.
    """
    mode, root, log_volume = (np.broadcast_to(each, (joint.size, *each.shape[1:])) for each in start)
    is_stalled, log_density = np.zeros(log_volume.shape, bool), None
    for iteration in range(_MAX_ITERATIONS):
        values, vectors = _curvature(joint, mode, root)
        values = values if iteration < _DAMPED_AFTER else np.sqrt(values)
        root = root @ (vectors / np.sqrt(values)[..., None, :]) @ vectors.swapaxes(-1, -2)
        log_volume = log_volume - np.log(values).sum(-1) / 2
        pull = np.nan_to_num(times(root.swapaxes(-1, -2), joint.gradient(mode)), posinf=0, neginf=0)
        step, slope = times(root, pull) * joint.units.is_real, (pull**2).sum(-1)
        is_near = slope < tolerance**2
        is_settled = (is_near | is_stalled) & (abs(np.log(values)) < 1).all(-1)
        if log_density is None and not is_settled.all():
            log_density = joint(mode)
        if log_density is None or (is_settled | (log_density == -np.inf)).all():
            return LaplaceFit(mode + is_near[..., None] * step, root, log_volume)
        length, top = _line_search(joint, mode, step, log_density, slope, log_density > -np.inf)
        mode, is_stalled, log_density = mode + length[..., None] * step, top - log_density < tolerance**2 / 8, top
    return LaplaceFit(mode, root, log_volume)


def find_modes(programs: Programs) -> tuple[list[LaplaceFit], LaplaceFit]:
    """The modes at one draw of the fit, from many draws of the prior; and a normal as broad as those.

    A unit with fewer modes than others repeats its best.
    """
    units, row = programs.units, programs.count // 2
    starts = np.nan_to_num(programs.prior_draws(row), posinf=0, neginf=0) * units.is_real
    low, centre, high = np.quantile(starts, [0.16, 0.5, 0.84], 0)[:, None]
    scale = np.where(high > low, (high - low) / 2, 1)
    broad = LaplaceFit(centre, scale[..., None] * np.eye(units.dimension), np.log(scale).sum(-1))
    # A narrow likelihood can make a mode far out, so some starts are moved out, in pairs on opposite sides.
    starts, far = starts[:_STARTS], min(len(starts), _STARTS) // 4
    directions = (starts[:far] - centre) / scale
    directions = np.nan_to_num(directions / np.linalg.norm(directions, axis=-1, keepdims=True))
    offsets = np.linspace(_REACH, 2, far)[:, None, None] * directions * scale
    found = broad._replace(mode=np.concatenate([centre + offsets, centre - offsets, starts[2 * far :]]))
    joint = UnitDensity(programs, np.full(len(found.mode), row))
    if units.states.max() > 1:  # each state may have a mode of its own
        found = newton(joint.in_states(np.arange(joint.size)), found, 0.3)
    found = newton(joint, found, 0.1)
    mass, modes = joint(found.mode) + found.log_volume, list[LaplaceFit]()
    sites = units.unknowns.sites_of(units.needed)
    if (mass.max(0) == -np.inf).any():
        raise too_large(sites, "no draw from their prior allows the outcomes that are given")
    is_left = mass >= mass.max(0) - _NEGLIGIBLE
    while is_left.any():
        if len(modes) == _MAX_MODES:
            raise too_large(sites, f"their conditional has more than {_MAX_MODES} modes")
        best = np.where(is_left.any(0), np.where(is_left, mass, -np.inf).argmax(0), mass.argmax(0))
        modes.append(LaplaceFit(*(each[best, np.arange(units.count)][None] for each in found)))
        is_left &= np.linalg.norm(modes[-1].whitened(found.mode), axis=-1) > 2
    return modes, broad
