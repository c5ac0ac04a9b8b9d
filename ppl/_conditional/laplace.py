"""Find each unit's conditional modes by Newton's method.

A *unit* is a set of unknowns that is independent of the others, given one draw of the fit. The *root* of a normal
approximation is a square root of its covariance.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ppl._conditional.joint import Programs, UnitDensity
from ppl._conditional.unknowns import too_large
from ppl._target import Point
from ppl.inference._curvature import Quadratic, curvature_along, newton_iterates

_STARTS = 32  # of the search for modes: enough to fall into any that holds a tenth of the prior
_REACH = 7  # of the farthest start, in the prior's standard deviations, beyond which it has next to no mass
_MAX_MODES = 4  # each adds to the cost of every proposal
_NEGLIGIBLE = 15  # the log of the ratio of masses at which a mode is dropped: under one draw in a million
_MAX_ITERATIONS = 60  # from afar Newton's method takes about ten, so this allows for much damping
_DAMPED_AFTER = 8  # iterations; a scale can swing to and fro beside a steep wall


class LaplaceFit(NamedTuple):
    """A normal approximation, by draw and unit. A point is `mode + root @ z`."""

    mode: np.ndarray
    root: np.ndarray
    log_volume: np.ndarray  # the log determinant of the root

    def whitened(self, position: np.ndarray) -> np.ndarray:
        """The z of a position."""
        return np.linalg.solve(self.root, (position - self.mode)[..., None])[..., 0]


def _quadratic(joint: UnitDensity, position: np.ndarray, root: np.ndarray, is_damped: bool) -> Quadratic:
    """Each unit's quadratic, from gradients one unit of the last root to each side.

    That is steadier than the Hessian, and is defined at a kink. Coordinates that only pad a unit keep a scale of 1.
    """
    is_real = joint.units.is_real
    identity = np.eye(position.shape[-1])
    curvature = curvature_along(lambda near: np.stack(list(map(joint.gradient, near))), position, root, 1)
    curvature = np.where(is_real[..., None] & is_real[..., None, :], curvature, identity)
    is_finite = np.isfinite(curvature).all((-1, -2), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(is_finite, curvature, 100 * identity))  # which narrows it tenfold
    values = abs(values).clip(1e-4, 1e12)  # so one step widens the root by at most 100, and narrows it by at most 1e6
    if is_damped:
        values = np.sqrt(values)
    change = (vectors / np.sqrt(values)[..., None, :]) @ vectors.swapaxes(-1, -2)  # symmetric, so padding stays apart
    return Quadratic(Point(position, joint.gradient(position) * is_real, joint(position)), root @ change, values)


def newton(joint: UnitDensity, start: LaplaceFit, tolerance: float) -> LaplaceFit:
    """The fit at the end of Newton's method, once each step is under `tolerance` standard deviations.

    The start broadcasts over the draws.
    """
    iterations = itertools.count()

    def measure(position: np.ndarray, root: np.ndarray) -> Quadratic:
        return _quadratic(joint, position, root, is_damped=next(iterations) >= _DAMPED_AFTER)

    mode, root, _ = (np.broadcast_to(each, (joint.size, *each.shape[1:])) for each in start)
    for here, gain in itertools.islice(newton_iterates(measure, joint, mode, root), _MAX_ITERATIONS):
        # A Newton step of t standard deviations raises a normal log density by t² / 2.
        is_near = here.rise < tolerance**2 / 2
        is_stalled = gain < tolerance**2 / 8
        has_its_scale = (abs(np.log(here.curvatures)) < 1).all(-1)
        is_impossible = here.point.log_density == -np.inf
        if np.all((is_near | is_stalled) & has_its_scale | is_impossible):
            break
    mode = here.point.position + is_near[..., None] * here.newton_step
    return LaplaceFit(mode, here.root, np.linalg.slogdet(here.root)[1])


def _starts(programs: Programs, row: int) -> tuple[np.ndarray, LaplaceFit]:
    """Starts for the search at one draw of the fit, from the prior; and a normal as broad as that prior."""
    units = programs.units
    draws = np.nan_to_num(programs.prior_draws(row), posinf=0, neginf=0) * units.is_real
    low, centre, high = np.quantile(draws, [0.16, 0.5, 0.84], 0)[:, None]
    scale = np.where(high > low, (high - low) / 2, 1)
    broad = LaplaceFit(centre, scale[..., None] * np.eye(units.dimension), np.log(scale).sum(-1))
    # A narrow likelihood can make a mode far out, so half the starts are moved out, in pairs on opposite sides.
    draws = draws[:_STARTS]
    pairs = len(draws) // 4
    directions = (draws[:pairs] - centre) / scale
    directions = np.nan_to_num(directions / np.linalg.norm(directions, axis=-1, keepdims=True))
    offsets = np.linspace(_REACH, 2, pairs)[:, None, None] * directions * scale
    return np.concatenate([centre + offsets, centre - offsets, draws[2 * pairs :]]), broad


def find_modes(programs: Programs) -> tuple[list[LaplaceFit], LaplaceFit]:
    """The modes at one draw of the fit, searched for from draws of the prior; and a normal as broad as that prior.

    A unit with fewer modes than others repeats its best.
    """
    units = programs.units
    row = programs.count // 2
    starts, broad = _starts(programs, row)
    found = broad._replace(mode=starts)
    joint = UnitDensity(programs, np.full(len(starts), row))
    if units.states.max() > 1:  # each state may have a mode of its own
        found = newton(joint.in_states(np.arange(joint.size)), found, 0.3)
    found = newton(joint, found, 0.1)
    mass = joint(found.mode) + found.log_volume
    sites = units.unknowns.sites_of(units.needed)
    if (mass.max(0) == -np.inf).any():
        raise too_large(sites, "no draw from their prior allows the outcomes that are given")
    modes: list[LaplaceFit] = []
    is_left = mass >= mass.max(0) - _NEGLIGIBLE
    while is_left.any():
        if len(modes) == _MAX_MODES:
            raise too_large(sites, f"their conditional has more than {_MAX_MODES} modes")
        heaviest_left = np.where(is_left, mass, -np.inf).argmax(0)
        best = np.where(is_left.any(0), heaviest_left, mass.argmax(0))
        modes.append(LaplaceFit(*(each[best, np.arange(units.count)][None] for each in found)))
        is_left &= np.linalg.norm(modes[-1].whitened(found.mode), axis=-1) > 2  # within 2 sd, it is the same mode
    return modes, broad
