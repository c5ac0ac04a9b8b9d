"""The owner of warm-up. It sees every draw, and at the end of each adaptation window it refits what is due.

Only dual averaging happens elsewhere: it acts after every transition, so the compiled program applies
`StepSize.updated`.

- A *block* is the draws of one call of that program.
- The *metric* is the mass matrix. *Whitened* values are in its units.
- The *centring* says how far each hierarchical site is centred, and so fixes the sampler's coordinates.
- The *rotation* moves nearly normal coordinates exactly along the flow of a fitted normal. A coordinate with a long
  tail may be *hurried* instead: it drifts at a *pace* above 1 (`rotation.py`).
- The *floor* is a least length for trajectories (`floor.py`).
- *Refined* steps are split where they are too long (`_kernels/refinement.py`).
- *Ridges* are long, thin directions of the posterior (`ridges.py`).
- A *rescue* restarts a chain that is caught in a negligible mode (`rescue.py`).
- The *trail* records where the chains stood at a few transitions (`trail.py`).
- A *warm start* is one from an earlier fit.

In the methods, `used` is the tuning that a window's draws were made with, and `state` is the tuning being refitted.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np

from ppl._target import Point
from ppl.inference._adaptation import trail
from ppl.inference._adaptation.floor import FOR_NORMAL, Floor, fitting_step, floor_for, mixes_slowly
from ppl.inference._adaptation.mass_matrix import (
    MASS_MATRICES,
    Correlation,
    MassMatrix,
    agreement,
    with_ridges,
)
from ppl.inference._adaptation.rescue import rescues
from ppl.inference._adaptation.ridges import ridge_span
from ppl.inference._adaptation.rotation import (
    STUCK,
    FittedNormal,
    fitted_normal,
    have_settled,
    hurrying_long_tails,
    is_unsafe,
    likeness,
)
from ppl.inference._adaptation.starts import Init, inits_by_chain
from ppl.inference._adaptation.state import Adaptation, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.windows import (
    DEFAULT_WARMUP,
    MAX_WARMUP,
    Window,
    is_drifting,
    schedule,
)
from ppl.inference._compiled import CompiledTarget
from ppl.inference._kernels.hamiltonian import CorrelationRoot, Rotation
from ppl.inference._kernels.hmc import QuarterTurn
from ppl.inference._kernels.kernel import Info, Kernel
from ppl.inference._kernels.nuts import NutsKernel
from ppl.inference._kernels.refinement import RefinedNutsKernel

_FIRST_STEP = 0.25  # what a whitened normal of some hundreds of dimensions takes
# Shares of late warm-up's transitions that come near to diverging.
_TOLERATED = 0.002  # about one transition in a default window
_MANY = 0.02  # enough to spoil a fit
_A_FEW = 8  # divergences that may come together by chance, from one visit to a tail
_REFINED_ACCEPT = {False: 0.85, True: 0.95}  # the target with refined steps, by whether divergences were many
_LAST_RESORT = 0.8  # what the step size is multiplied by if the very last window diverged
# Limits on `_misfit`. Below the first, more warm-up would change nothing; below the second, trajectories still turn as
# in a normal. Both are judgements.
_NORMAL = 0.1
_NEARLY_NORMAL = 0.3
# A centring is fitted to so many draws, which estimate a slope to 7%, unless their records would take over 64 MB.
_CENTRING_DRAWS = 200
_CENTRING_NUMBERS = 2**23


@dataclass(frozen=True)
class Adaptor:
    """The settings of a warm-up. The chains' points come and go with their gradients whitened, as kernels hold them."""

    target: CompiledTarget
    kernel: Kernel
    mass_matrix: MassMatrix
    chains: int
    warmup: int | None  # None goes on until it has settled
    seed: int
    init: Init
    target_accept: float
    step_size: float | None  # if the user fixed it
    floor: bool  # whether it may set a least length for trajectories
    refine: bool | str  # whether steps are refined; "auto" leaves that to the divergences
    rescue: bool  # whether it may restart a chain
    may_rotate: bool
    may_leave_tree: bool  # whether a fixed length may take the place of NUTS, as it may if no sampler was named

    @cached_property
    def windows(self) -> list[Window]:
        """The plan of warm-up, before any window is repeated or skipped."""
        return schedule(DEFAULT_WARMUP if self.warmup is None else self.warmup)

    @property
    def has_given_start(self) -> np.ndarray:
        """A flag for each chain whose start the user gave."""
        return np.array([bool(each) for each in inits_by_chain(self.init, self.chains)])

    def length(self, state: Adaptation) -> int:
        """The length of warm-up, as far as is known yet."""
        return (self.windows[-1].stop if self.windows else 0) + state.delay

    def window_at(self, state: Adaptation, transition: int) -> Window | None:
        """The window that a transition lies in, or None after warm-up."""
        for window in self.windows:
            if window.stop + state.delay > transition:
                return window._replace(start=window.start + state.delay, stop=window.stop + state.delay)
        return None

    def kernel_of(self, state: Adaptation) -> Kernel:
        """The kernel now in use: the sampler's own, or the one that warm-up has put in its place."""
        if state.is_refined:
            assert isinstance(self.kernel, NutsKernel)
            return RefinedNutsKernel(self.kernel)
        return QuarterTurn() if state.is_fixed_length else self.kernel

    def root(self, correlation: Correlation) -> CorrelationRoot:
        """A correlation's root as the program takes it.

        Vectorised chains get a single form, the most general, since an accelerator waits at a branch between forms.
        """
        root = self.mass_matrix.root(correlation)
        if root.form is None or not self.target.placement.vectorised:
            return root
        return root._replace(form=None) if root.matrix is None else MASS_MATRICES["dense"].root(correlation)

    def rotation(self, state: Adaptation) -> Rotation | None:
        """The rotation as the program takes it, or None for a program that will never have one."""
        if not self.may_rotate:
            return None
        inverse = state.correlation._replace(variances=1 / state.correlation.variances)
        return Rotation(state.normal.centre, state.normal.rotates, state.normal.pace, self.root(inverse))

    def untuned(self) -> Adaptation:
        """The tuning before any draw, with unit scales."""
        shape = self.chains, self.target.dim
        return Adaptation(
            step=StepSize.starting_at(np.full(self.chains, float(self.step_size or _FIRST_STEP))),
            target_accept=self.target_accept,
            scale=np.ones(shape),
            correlation=Correlation.none(self.target.dim),
            centring=self.target.target.centring,
            normal=FittedNormal.none(self.target.dim, self.may_rotate),
            floor=Floor(0.0),
            learnt=jax.tree.map(lambda value: np.full(self.chains, value, float), self.kernel.unlearnt()),
            is_refined=self.refine is True,
            is_fixed_length=False,
            delay=0,
            has_settled=True,
            window=WindowDraws.none(*shape),
            rescues=np.zeros((0, 4), int),
            trail=np.zeros((self.chains, 0, 0)),
        )

    def observe(self, state: Adaptation, first: int, points: Point, info: Info) -> Adaptation:
        """Add a block of draws to the trail and to the current window's record.

        The block begins at transition `first`, and lies within one window or after the last.
        """
        state = state._replace(trail=trail.extended(state, first, points.position, self.length(state), self.target))
        window = self.window_at(state, first)
        if window is None:
            return state
        kept = window.kept(self.chains, self.target.dim) - first  # as places in the block
        kept = kept[(kept >= 0) & (kept < points.position.shape[1])]

        def joined(before: np.ndarray, new: np.ndarray) -> np.ndarray:
            added = np.asarray(new)[:, kept]
            whole = np.concatenate([before, added], axis=1)
            return np.ascontiguousarray(whole)  # or the rounding of later sums would depend on the blocks

        seen = state.window
        seen = WindowDraws(
            positions=joined(seen.positions, points.position),
            gradients=joined(seen.gradients, points.gradient),
            log_densities=joined(seen.log_densities, points.log_density),
            divergences=seen.divergences + int(info.diverging.sum()),
            steps=seen.steps + int(info.n_steps.sum()),
            stuck=seen.stuck + int(np.sum(info.acceptance_rate < STUCK)),
        )
        return state._replace(window=seen)

    @np.errstate(all="ignore")
    def end_window(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        """Refit what this window is for, and return the chains' points and the tuning for the next window.

        It may also restart chains, change the kernel, repeat this window, skip ahead, or begin warm-up again.
        """
        used = state
        if window.fits_metric:
            point, state = self.refit(point, state, window)
        state = self._with_floor(state, window)
        if self.step_size is None:
            state = self._restart_step_size(state, used, window)
        ends_warm_start = window.start == 0 and used.delay < 0  # a warm start has skipped the windows that rescue
        if (window.rescues or ends_warm_start) and self.rescue:
            point, state = self._rescue(point, state, window)
        if ends_warm_start and self._is_drifting(used):  # the earlier fit was no guide
            return point, self._started_afresh(state, window)
        if window.must_settle:
            state = self._repeated_if_drifting(state, used, window)
        state = self._with_kernel(state, used, window)
        state = self._for_a_normal(state, used, window)
        return point, state._replace(window=WindowDraws.none(self.chains, self.target.dim))

    def lost_mode(self, state: Adaptation) -> trail.LostMode | None:
        """After sampling, a mode that some chain left in warm-up and that no chain is in now; or None."""
        with np.errstate(all="ignore"):
            return trail.lost_mode(state, self.target, self.has_given_start, self.seed)

    def refit(self, point: Point, used: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        """Fit the centring, mass matrix and rotation that are due, and give the chains' points in the new terms.

        The window's last draw must be the chains' current point.
        """
        state = used
        positions = used.window.positions
        gradients = _plain_gradients(used)
        if window.fits_centring and self.target.target.reparameteriser is not None:
            positions, gradients = self._thinned_for_centring(positions, gradients)
            if recentred := self.target.recentred(positions, gradients, used.centring):
                (positions, gradients, log_densities), centring = recentred
                point = Point(positions[:, -1], point.gradient, log_densities[:, -1])
                state = state._replace(centring=centring)
        if self.mass_matrix.adapts:
            scale, correlation = self.mass_matrix.fit(positions, gradients, used.scale, self.target.gradient_cost)
            state = state._replace(scale=scale, correlation=correlation)
            if window.finds_ridges:
                state = self._with_ridges(point, state, positions, gradients)
        if window.fits_rotation:
            state = self._with_rotation(state, used, window, positions, gradients)
        current_gradient = gradients[:, -1]
        whitened = state.correlation.apply(state.scale * current_gradient)
        return point._replace(gradient=whitened), state

    def _thinned_for_centring(self, positions: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The draws and gradients, thinned to about as many as a centring needs, since each costs a gradient.

        Each chain keeps its last draw, and is not thinned to fewer than five.
        """
        draws = positions.shape[1]
        wanted = min(_CENTRING_DRAWS, _CENTRING_NUMBERS / self.target.record_size)
        stride = max(1, min(draws // 5, round(draws * self.chains / wanted)))
        kept = slice((draws - 1) % stride, None, stride)
        return positions[:, kept], gradients[:, kept]

    def _with_ridges(self, point: Point, state: Adaptation, positions: np.ndarray, gradients: np.ndarray) -> Adaptation:
        """The state with ridges added to its correlation, if the metric takes them and the draws are too few."""
        dim = self.target.dim
        has_few_draws = self.chains * positions.shape[1] < 2 * dim or dim > 256
        if not (self.mass_matrix.takes_ridges and has_few_draws) or state.correlation.kind == "dense":
            return state
        evaluate = partial(self.target.evaluate, centring=state.centring)
        scale = state.scale[:, None]
        x = positions / scale
        g = gradients * scale
        ridges = ridge_span(evaluate, point, state.scale, g, self.target.placement.dtype)
        if not len(ridges):
            return state
        return state._replace(correlation=with_ridges(state.correlation, ridges, x, g, self.target.gradient_cost))

    def _with_rotation(
        self, state: Adaptation, used: Adaptation, window: Window, positions: np.ndarray, gradients: np.ndarray
    ) -> Adaptation:
        """The state with a normal fitted for its new metric, unless steps are refined or rotation is ruled out.

        No coordinate rotates until the chains have settled, since a rotation would fling a chain that is still far off.
        """
        seen = used.window
        if used.is_refined or not used.normal.is_allowed:
            return state
        if not have_settled(seen.log_densities, self.target.dim):
            return state._replace(normal=FittedNormal.none(self.target.dim, is_allowed=True))
        # The draws are judged under the metric that they were made with, which was not fitted to them.
        whitened = used.whitened(seen.positions)
        alike = likeness(whitened, seen.gradients)
        normal = fitted_normal(positions, gradients, state.scale, state.correlation, alike)
        if window.finds_tails and normal.rotates.any():
            normal = hurrying_long_tails(normal, whitened, seen.gradients)
        return state._replace(normal=normal)

    def _with_kernel(self, state: Adaptation, used: Adaptation, window: Window) -> Adaptation:
        """Decide whether trajectories of a fixed length take the place of NUTS.

        They begin when the rotation does, if the window that fits the floor is still to come. That window gives them up
        if they mix slowly. They also end when the rotation does.
        """
        if not (self.may_leave_tree and state.normal.rotates.any()):
            return state._replace(is_fixed_length=False)
        if not used.is_fixed_length:
            is_early = not (window.fits_length or used.normal.rotates.any())
            return state._replace(is_fixed_length=is_early)
        if not window.fits_length:
            return state
        unhurried = used.whitened(used.window.positions)[..., state.normal.pace == 1]
        is_slow = mixes_slowly(unhurried, window.stride(self.chains, self.target.dim))
        return state._replace(is_fixed_length=not is_slow)

    def _with_floor(self, state: Adaptation, window: Window) -> Adaptation:
        """Set the trajectory floor, or judge the one that this window has tried."""
        steps = state.window.steps / (self.chains * window.length)
        if window.fits_length and self.floor and self.mass_matrix.adapts:
            step_size = float(np.exp(np.median(state.step.log_average)))
            return state._replace(floor=floor_for(state.whitened(state.window.positions), steps, step_size))
        if window.tries_floor and not state.is_refined:
            return state._replace(floor=state.floor.if_it_pays(state.whitened(state.window.positions), steps))
        return state

    def _restart_step_size(self, state: Adaptation, used: Adaptation, window: Window) -> Adaptation:
        """Start dual averaging again from its estimate, and then respond to the window's divergences.

        The chains whose estimates agree share their mean. What the kernel has learnt for itself is settled too.
        """
        log_step = np.asarray(used.step.log_average)
        agrees = agreement(log_step)
        if agrees.any():
            log_step = np.where(agrees, log_step[agrees].mean(), log_step)
        step = np.exp(log_step)
        # A step that suited a very different mass matrix says nothing about this one.
        log_change = np.log(state.scale / used.scale)
        if np.abs(log_change).max() > np.log(10):
            step = np.maximum(step, _FIRST_STEP)
        state = state._replace(step=StepSize.starting_at(step), learnt=self.kernel.settle(state.learnt))
        if used.normal.rotates.any():
            return self._judged_rotation(state, used, window)
        return self._heeding_divergences(state, window) if window.heeds_divergences else state

    def _judged_rotation(self, state: Adaptation, used: Adaptation, window: Window) -> Adaptation:
        """If too many transitions diverged or stuck, give up hurrying the long tails, or else the whole rotation.

        Where it may, warm-up grows so that another window follows to tune the step size.
        """
        seen = state.window
        if not (window.is_steady and is_unsafe(seen.divergences, seen.stuck, self.chains * window.length)):
            return state
        added = self._room_to_tune_again(state, window)
        if (used.normal.pace > 1).any() and added is not None:
            unhurried = state.normal._replace(pace=np.ones(self.target.dim))
            return state._replace(normal=unhurried, delay=state.delay + added)
        return state._replace(
            normal=FittedNormal.none(self.target.dim, is_allowed=False),
            step=StepSize.starting_at(np.asarray(state.step.size) / 2),  # about what leapfrog takes
            delay=state.delay + (added or 0),
        )

    def _heeding_divergences(self, state: Adaptation, window: Window) -> Adaptation:
        """If the window diverged too often, raise the target acceptance for a smaller step, or refine the steps.

        Refined steps take a new program, and two or three times the gradients. So a smaller step is tried first, unless
        there were many divergences and a step is cheap. Either way, rotation is ruled out from then on. After the last
        window no tuning follows, so there the step size itself is cut.
        """
        divergences = state.window.divergences
        transitions = self.chains * window.length
        # How often earlier windows have halved the target's share of rejections. If never, one divergence may pass.
        halvings = round(np.log2((1 - self.target_accept) / (1 - state.target_accept)))
        if divergences <= max(_TOLERATED * transitions, 0 if halvings else 1):
            return state
        state = state._replace(normal=FittedNormal.none(self.target.dim, is_allowed=False))
        are_many = divergences > _MANY * transitions
        is_grave = are_many and divergences > _A_FEW
        has_smaller_step_failed = halvings and divergences + halvings > 2
        needs_refining = (is_grave and not self.target.is_dear) or has_smaller_step_failed
        added = self._room_to_tune_again(state, window)
        if needs_refining and self.refine == "auto" and not state.is_refined and added is not None:
            target_accept = max(self.target_accept, _REFINED_ACCEPT[are_many])
            return state._replace(is_refined=True, target_accept=target_accept, delay=state.delay + added)
        if window.stop == self.length(state):
            state = state._replace(step=StepSize.starting_at(_LAST_RESORT * np.asarray(state.step.size)))
        rejections = (1 - state.target_accept) / (4 if is_grave and self.target.is_dear else 2)
        return state._replace(target_accept=1 - rejections)

    def _room_to_tune_again(self, state: Adaptation, window: Window) -> int | None:
        """The transitions to add so that a window follows this one, or None if warm-up may not grow by them."""
        if window.stop < self.length(state):
            return 0
        may_grow = self.warmup is None and window.stop + window.length <= MAX_WARMUP
        return window.length if may_grow else None

    def _rescue(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        """Restart each chain that is caught in a negligible mode as a copy of the best one."""
        evaluate = partial(self.target.evaluate, centring=state.centring)
        moves = rescues(evaluate, point, state.scale, ~self.has_given_start, self.target.placement.dtype)
        sources = np.arange(self.chains)
        for move in moves:
            sources[move.chain] = move.source
        by_chain = point, state.scale, state.step, state.learnt
        point, scale, step, learnt = jax.tree.map(lambda part: part[sources], by_chain)
        rows = [*state.rescues, *((window.stop, *move) for move in moves)]
        return point, state._replace(scale=scale, step=step, learnt=learnt, rescues=np.array(rows, int).reshape(-1, 4))

    def _is_drifting(self, used: Adaptation) -> bool:
        """Whether the window's chains were still on their way in, or the scales that they used were far off."""
        seen = used.window
        # A new centring has new scales, so the old are judged in the coordinates that they were used in.
        refitted = used.scale
        if self.mass_matrix.adapts:
            refitted, _ = MASS_MATRICES["diag"].fit(seen.positions, _plain_gradients(used), used.scale, 0)
        return is_drifting(seen.positions, seen.log_densities, used.scale, refitted)

    def _started_afresh(self, state: Adaptation, window: Window) -> Adaptation:
        """After the first window of a warm start, go through the whole of warm-up from where the chains stand."""
        return self.untuned()._replace(
            scale=state.scale,
            correlation=state.correlation,
            centring=state.centring,
            delay=window.stop,
            rescues=state.rescues,
            trail=state.trail,
        )

    def _repeated_if_drifting(self, state: Adaptation, used: Adaptation, window: Window) -> Adaptation:
        """Repeat a window that drifted. If warm-up may not grow by so much, note that it has not settled."""
        if not self._is_drifting(used):
            return state._replace(has_settled=True)
        room = MAX_WARMUP - DEFAULT_WARMUP if self.warmup is None else 0
        if not window.may_end:  # the earlier window that must settle leaves half the room to the later one
            room //= 2
        if state.delay + window.length > room:
            return state._replace(has_settled=False)
        return state._replace(delay=state.delay + window.length, has_settled=True)

    def _for_a_normal(self, state: Adaptation, used: Adaptation, window: Window) -> Adaptation:
        """Take the shortcuts that a nearly normal posterior allows: skip to the last window, and cut trees short.

        The floor `FOR_NORMAL` cuts the trees of NUTS. It is dropped once steps are refined. If it is still in use when
        warm-up ends, the step size is lowered to suit it.
        """
        has_settled = state.has_settled and state.delay == used.delay
        skips_to_last = window.may_end and self.warmup is None and has_settled and _misfit(used) < _NORMAL
        if skips_to_last:
            state = state._replace(delay=window.stop - self.windows[-1].start)
        may_tune = self.floor and self.mass_matrix.adapts and self.step_size is None
        may_cut = may_tune and isinstance(self.kernel, NutsKernel) and not state.floor.width
        if may_cut and (skips_to_last or (window.fits_length and _misfit(used) < _NEARLY_NORMAL)):
            state = state._replace(floor=FOR_NORMAL)
        if state.floor.width != FOR_NORMAL.width or state.is_fixed_length:
            return state
        if state.is_refined:
            return state._replace(floor=Floor(0.0))
        if window.stop == self.length(state):
            return state._replace(step=StepSize.starting_at(fitting_step(np.asarray(state.step.size))))
        return state


def _plain_gradients(used: Adaptation) -> np.ndarray:
    """The window's gradients in the sampler's own coordinates, and not whitened."""
    scale = used.scale[:, None]
    return used.correlation.apply(used.window.gradients, -1) / scale


def _misfit(used: Adaptation) -> float:
    """The largest variance of a coordinate's whitened position plus gradient, which is 0 for a standard normal.

    The metric is the one that was fitted before the window. Any divergence makes the misfit infinite.
    """
    seen = used.window
    if seen.divergences:
        return np.inf
    residuals = used.whitened(seen.positions - seen.positions.mean((0, 1))) + seen.gradients
    return float(residuals.var((0, 1)).max())
