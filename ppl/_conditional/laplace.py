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
    """Each unit's quadratic approximation at a position, from gradients one column of `root` to each side.

    That is steadier than the Hessian, and is defined at a kink. With `is_damped`, the root changes only half as much,
    in logs. Coordinates that only pad a unit to the common dimension keep a scale of 1.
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
    """The Laplace fit that Newton's method reaches from a start, which broadcasts over the draws.

    It stops once every unit has a settled scale, and a step that is under `tolerance` standard deviations or gains next
    to nothing. Units of zero density are not waited for. After `_MAX_ITERATIONS` it returns what it has.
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


def _starts(programs: Programs, draw_number: int) -> tuple[np.ndarray, LaplaceFit]:
    """Starts for the search, from the prior at the fit's draw of this number; and a normal as broad as that prior."""
    units = programs.units
    draws = np.nan_to_num(programs.prior_draws(draw_number), posinf=0, neginf=0) * units.is_real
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
    """The modes at the fit's middle draw, searched for from draws of the prior; and a normal as broad as that prior.

    The heaviest mode comes first, and a unit with fewer modes than others repeats its heaviest. A unit that has no
    point of positive density, or more than `_MAX_MODES` modes, is refused.
    """
    units = programs.units
    draw_number = programs.count // 2
    starts, broad = _starts(programs, draw_number)
    found = broad._replace(mode=starts)
    joint = UnitDensity(programs, np.full(len(starts), draw_number))
    if units.states.max() > 1:  # each joint value of the discrete unknowns may have a mode of its own
        found = newton(joint.in_states(np.arange(joint.size)), found, tolerance=0.3)
    found = newton(joint, found, tolerance=0.1)
    log_mass = joint(found.mode) + found.log_volume
    sites = units.unknowns.sites_of(units.needed)
    if (log_mass.max(0) == -np.inf).any():
        raise too_large(sites, "no draw from their prior allows the outcomes that are given")
    modes: list[LaplaceFit] = []
    is_left = log_mass >= log_mass.max(0) - _NEGLIGIBLE
    while is_left.any():
        if len(modes) == _MAX_MODES:
            raise too_large(sites, f"their conditional has more than {_MAX_MODES} modes")
        heaviest_left = np.where(is_left, log_mass, -np.inf).argmax(0)
        best = np.where(is_left.any(0), heaviest_left, log_mass.argmax(0))
        modes.append(LaplaceFit(*(each[best, np.arange(units.count)][None] for each in found)))
        is_left &= np.linalg.norm(modes[-1].whitened(found.mode), axis=-1) > 2  # within 2 sd, it is the same mode
    return modes, broad
