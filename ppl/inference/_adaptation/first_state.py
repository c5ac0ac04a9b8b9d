"""The chains before their first transition: where they start, and how they are tuned, from nothing or from a fit.

A *warm start* is from an earlier fit, and a *cold start* is from nothing. With many chains, a group shares each start.
The *metric* is the mass matrix, and the *centring* is how far each hierarchical site is centred. The *rotation*
(`rotation.py`) and the *floor* (`floor.py`) are further tuning of the trajectories.
"""

import jax
import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.earlier_fit import EarlierFit, EarlierTuning
from ppl.inference._adaptation.floor import Floor
from ppl.inference._adaptation.optimised_starts import into_the_bulk
from ppl.inference._adaptation.rotation import FittedNormal
from ppl.inference._adaptation.starts import count_starts, find_starts, start_groups
from ppl.inference._adaptation.state import Adaptation, HamiltonianState, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.trail import empty_trail
from ppl.inference._adaptation.windows import WARM_SKIP, WARM_SKIP_UNTUNED, WARM_WINDOWS
from ppl.inference._lbfgs import initial_scale


def first_state(adaptor: Adaptor) -> HamiltonianState:
    """Find each chain's start, and its first tuning."""
    before = adaptor.target.evaluations
    found = _warm_start(adaptor, adaptor.init) if isinstance(adaptor.init, EarlierFit) else None
    point, state = found or _cold_start(adaptor)
    groups = start_groups(adaptor.chains, adaptor.init)
    if groups is not None:
        point, scale = jax.tree.map(lambda part: part[groups], (point, state.scale))
        state = state._replace(scale=scale)
    state = state._replace(trail=empty_trail(point.position))
    return HamiltonianState(point, state, adaptor.target.evaluations - before)


def _cold_start(adaptor: Adaptor) -> tuple[Point, Adaptation]:
    """A point for each distinct start, and the first tuning, which has only a scale for each start.

    If there is a warm-up, each start that the user did not give is first taken uphill into the bulk of the posterior.
    """
    starts = count_starts(adaptor.chains, adaptor.init)
    point = find_starts(adaptor.target, starts, adaptor.init, adaptor.seed)
    scale = initial_scale(point.gradient)
    if adaptor.windows:
        point, scale = into_the_bulk(adaptor.target, point, scale, ~adaptor.has_given_start[:starts])
    if not (adaptor.windows and adaptor.mass_matrix.adapts):
        scale = np.ones_like(scale)
    return point._replace(gradient=scale * point.gradient), adaptor.untuned()._replace(scale=scale)


@np.errstate(all="ignore")
def _warm_start(adaptor: Adaptor, earlier: EarlierFit) -> tuple[Point, Adaptation] | None:
    """The starts and their tuning, fitted to an earlier fit's draws as if those were two windows of warm-up.

    It returns None if the present model's density or gradient is not finite at one of the draws. The gradients are the
    present model's, so the centring and the metric suit its data, new group levels included.
    """
    compiled = adaptor.target
    starts = count_starts(adaptor.chains, adaptor.init)
    state = adaptor.untuned()._replace(scale=np.ones((starts, compiled.dim)))
    for window in WARM_WINDOWS:
        draws = max(2, len(window.kept(1, compiled.dim)) // starts)
        positions = earlier.positions(compiled.target, state.centring, starts, draws, adaptor.seed)
        points = compiled.evaluate(positions, state.centring)
        if not points.is_finite:
            return None
        if window.fits_centring and adaptor.mass_matrix.adapts:
            spread = positions.std((0, 1))
            spread = np.where(spread > 0, spread, 1)
            state = state._replace(scale=state.scale * spread)
        whitened = state.correlation.apply(state.scale[:, None] * points.gradient)
        seen = WindowDraws(points.position, whitened, points.log_density, divergences=0, steps=0, stuck=0)
        last = Point(*(part[:, -1] for part in points))
        point, state = adaptor.refit(last, state._replace(window=seen), window)
    state = state._replace(window=WindowDraws.none(adaptor.chains, compiled.dim))
    return point, _with_earlier_tuning(adaptor, state, earlier.tuning)


def _with_earlier_tuning(adaptor: Adaptor, state: Adaptation, tuning: EarlierTuning | None) -> Adaptation:
    """Take over what the earlier warm-up chose and this sampler allows, and skip the windows that chose it."""
    if tuning is None or _rules_out_rotation(adaptor, tuning):
        may_rotate_later = adaptor.may_rotate and tuning is None
        state = state._replace(normal=FittedNormal.none(adaptor.target.dim, may_rotate_later))
    is_fixed_length = adaptor.may_leave_tree and bool(state.normal.rotates.any())
    if adaptor.warmup is None:
        state = state._replace(delay=-(WARM_SKIP if tuning else WARM_SKIP_UNTUNED))
    if tuning is None or adaptor.step_size is not None:
        return state._replace(is_fixed_length=is_fixed_length)
    has_floor = adaptor.floor and adaptor.mass_matrix.adapts
    return state._replace(
        step=StepSize.starting_at(np.full(adaptor.chains, tuning.step_size)),
        target_accept=max(adaptor.target_accept, tuning.target_accept),
        floor=Floor(tuning.floor_width if has_floor else 0.0),
        is_refined=state.is_refined or (tuning.is_refined and adaptor.refine == "auto"),
        is_fixed_length=is_fixed_length and tuning.is_fixed_length,
    )


def _rules_out_rotation(adaptor: Adaptor, tuning: EarlierTuning) -> bool:
    """Whether the earlier warm-up found rotation unsafe, or met the divergences that would have ended one."""
    return tuning.refused_rotation or tuning.is_refined or tuning.target_accept > adaptor.target_accept
