"""The owner of warm-up. It sees every draw, and at the end of each adaptation window it refits what is due.

Only dual averaging happens elsewhere: it acts after every transition, so the compiled block applies `StepSize.updated`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np

from ppl._target import Point
from ppl.inference._adaptation import trail
from ppl.inference._adaptation.floor import FOR_NORMAL, Floor, fitting_step, floor_for
from ppl.inference._adaptation.mass_matrix import (
    MASS_MATRICES,
    Correlation,
    MassMatrix,
    agreement,
    initial_scale,
    with_ridges,
)
from ppl.inference._adaptation.optimised_starts import into_the_bulk
from ppl.inference._adaptation.rescue import rescues
from ppl.inference._adaptation.ridges import ridge_span
from ppl.inference._adaptation.starts import Init, count_starts, find_starts, start_groups
from ppl.inference._adaptation.state import Adaptation, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.windows import DEFAULT_WARMUP, MAX_WARMUP, Window, is_drifting, schedule
from ppl.inference._compiled import CompiledTarget
from ppl.inference._kernels.kernel import Info, Kernel
from ppl.inference._kernels.nuts import NutsKernel

_FIRST_STEP = 0.25
_TOLERATED, _MANY = 0.002, 0.02  # shares of late warm-up's transitions that come near to diverging
_A_FEW = 8  # as many as may come together by chance, from one visit to a tail
_REFINED_ACCEPT = {False: 0.85, True: 0.95}  # by whether there were many
_LAST_RESORT = 0.8  # what the step size is multiplied by if the very last window diverged
# The share of any coordinate's gradient, by variance, that its position does not explain.
_NORMAL, _NEARLY_NORMAL = 0.1, 0.3
_CENTRING_DRAWS, _CENTRING_NUMBERS = 200, 2**23


def _whitened(positions: np.ndarray, state: Adaptation) -> np.ndarray:
    return state.correlation.apply(positions / state.scale[:, None], -1)


def _misfit(state: Adaptation) -> float:
    """How far the window's gradients are from a standard normal's, under a metric that was fitted before it."""
    positions, gradients = (part - part.mean((0, 1)) for part in state.window[:2])
    misfit = np.mean((_whitened(positions, state) + gradients) ** 2, (0, 1)).max()
    return np.inf if state.window.divergences else float(misfit)


@dataclass(frozen=True)
class Adaptor:
    """The chains' points come and go with their gradients whitened, as the kernels hold them."""

    target: CompiledTarget
    kernel: Kernel
    refined_kernel: Kernel
    mass_matrix: MassMatrix
    chains: int
    warmup: int | None  # None goes on until it has settled
    seed: int
    init: Init
    target_accept: float
    step_size: float | None  # if the user fixed it
    floor: bool
    refine: bool | str
    rescue: bool

    @cached_property
    def _windows(self) -> list[Window]:
        return schedule(DEFAULT_WARMUP if self.warmup is None else self.warmup)

    @property
    def has_given_start(self) -> np.ndarray:
        inits = self.init if isinstance(self.init, Sequence) else [self.init] * self.chains
        return np.array([bool(each) for each in inits])

    def length(self, state: Adaptation) -> int:
        """The length of warm-up, as far as is known yet."""
        return (self._windows[-1].stop if self._windows else 0) + state.delay

    def window_at(self, state: Adaptation, transition: int) -> Window | None:
        window = next((window for window in self._windows if window.stop + state.delay > transition), None)
        return window and window._replace(start=window.start + state.delay, stop=window.stop + state.delay)

    def start(self) -> tuple[Point, Adaptation]:
        groups = start_groups(self.chains, self.init)
        groups = np.arange(self.chains) if groups is None else groups
        point = find_starts(self.target, count_starts(self.chains, self.init), self.init, self.seed)
        scale = initial_scale(point.gradient)
        if self._windows:
            point, scale = into_the_bulk(self.target, point, scale, ~self.has_given_start[: len(scale)])
        point = Point(*(part[groups] for part in point))
        scale = scale[groups] if self._windows and self.mass_matrix.adapts else np.ones_like(point.position)
        return point._replace(gradient=scale * point.gradient), Adaptation(
            step=StepSize.starting_at(np.full(self.chains, float(self.step_size or _FIRST_STEP))),
            target_accept=self.target_accept,
            scale=scale,
            correlation=Correlation.none(self.target.dim),
            centring=self.target.target.centring,
            floor=Floor(0.0),
            learnt=jax.tree.map(lambda value: np.full(self.chains, value, float), self.kernel.unlearnt()),
            is_refined=self.refine is True,
            delay=0,
            has_settled=True,
            window=WindowDraws.none(self.chains, self.target.dim),
            rescues=np.zeros((0, 4), int),
            trail=trail.empty_trail(point.position),
        )

    def observe(self, state: Adaptation, first: int, points: Point, info: Info) -> Adaptation:
        """Take in a block of draws, which lies within one window or after the last."""
        state = state._replace(trail=trail.extended(state, first, points.position, self.length(state), self.target))
        if (window := self.window_at(state, first)) is None:
            return state
        kept, old = window.kept(self.chains, self.target.dim) - first, state.window
        kept = kept[(kept >= 0) & (kept < points.position.shape[1])]
        pairs = zip(old[:3], points, strict=True)
        joined = (np.concatenate([before, new[:, kept]], axis=1) for before, new in pairs)
        x, g, logs = map(np.ascontiguousarray, joined)  # or the rounding of their sums would depend on the blocks
        counts = old.divergences + int(info.diverging.sum()), old.steps + int(info.n_steps.sum())
        return state._replace(window=WindowDraws(x, g, logs, *counts))

    def end_window(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        old, draws = state, state.window
        gradients = state.correlation.apply(draws.gradients, -1) / state.scale[:, None]
        steps = draws.steps / (self.chains * (window.stop - window.start))
        step_size = float(np.exp(np.median(state.step.log_average)))
        with np.errstate(all="ignore"):
            if window.fits_metric:
                point, state = self._refit(point, state, window, gradients)
            if window.fits_length and self.floor and self.mass_matrix.adapts:
                state = state._replace(floor=floor_for(_whitened(draws.positions, state), steps, step_size))
            if window.tries_floor and not state.is_refined:
                state = state._replace(floor=state.floor.if_it_pays(_whitened(draws.positions, state), steps))
            if self.step_size is None:
                state = self._restart_step_size(state, window, old.scale)
            if window.rescues and self.rescue:
                point, state = self._rescue(point, state, window)
            if window.must_settle:
                state = self._repeated_if_drifting(state, window, gradients, old.scale)
            has_settled = state.has_settled and state.delay == old.delay
            ends = window.may_end and self.warmup is None and has_settled and _misfit(old) < _NORMAL
            if ends:
                state = state._replace(delay=window.stop - self._windows[-1].start)
            if self._may_cut(state) and (ends or (window.fits_length and _misfit(old) < _NEARLY_NORMAL)):
                state = state._replace(floor=FOR_NORMAL)
            if state.floor.width == FOR_NORMAL.width and state.is_refined:
                state = state._replace(floor=Floor(0.0))
            if state.floor.width == FOR_NORMAL.width and window.stop == self.length(state):
                state = state._replace(step=StepSize.starting_at(fitting_step(state.step.size)))
        return point, state._replace(window=WindowDraws.none(self.chains, self.target.dim))

    def _may_cut(self, state: Adaptation) -> bool:
        is_tuned = self.floor and self.mass_matrix.adapts and self.step_size is None
        return is_tuned and isinstance(self.kernel, NutsKernel) and not state.floor.width

    def _repeated_if_drifting(
        self, state: Adaptation, window: Window, gradients: np.ndarray, scale: np.ndarray
    ) -> Adaptation:
        draws, length = state.window, window.stop - window.start
        # A new centring has new scales, so the old are judged in the coordinates that they were used in.
        better = (
            MASS_MATRICES["diag"].fit(draws.positions, gradients, scale, 0)[0] if self.mass_matrix.adapts else scale
        )
        if not is_drifting(draws.positions, draws.log_densities, scale, better):
            return state._replace(has_settled=True)
        # The early window may take half of the room, so that the later one has some.
        room = (MAX_WARMUP - DEFAULT_WARMUP) // (1 if window.finds_ridges else 2) if self.warmup is None else 0
        is_repeated = state.delay + length <= room
        return state._replace(delay=state.delay + length * is_repeated, has_settled=is_repeated)

    def lost_mode(self, state: Adaptation) -> tuple[int, float] | None:
        """After sampling: a chain that left a mode which no chain is in, and that mode's share of the mass."""
        with np.errstate(all="ignore"):
            return trail.lost_mode(state, self.target, self.has_given_start, self.seed)

    def _refit(
        self, point: Point, state: Adaptation, window: Window, gradients: np.ndarray
    ) -> tuple[Point, Adaptation]:
        """A new centring and mass matrix. The window's last draw is the chains' current point."""
        positions = state.window.positions
        if window.fits_centring and self.target.target.reparameteriser is not None:
            wanted = min(_CENTRING_DRAWS, _CENTRING_NUMBERS / self.target.record_size)
            stride = max(1, min(positions.shape[1] // 5, round(positions.shape[1] * self.chains / wanted)))
            positions, gradients = (part[:, (part.shape[1] - 1) % stride :: stride] for part in (positions, gradients))
            if recentred := self.target.recentred(positions, gradients, state.centring):
                (positions, gradients, log_densities), centring = recentred
                point = Point(positions[:, -1], point.gradient, log_densities[:, -1])
                state = state._replace(centring=centring)
        if self.mass_matrix.adapts:
            scale, correlation = self.mass_matrix.fit(positions, gradients, state.scale, self.target.gradient_cost)
            state = state._replace(scale=scale, correlation=correlation)
            has_few_draws = self.chains * positions.shape[1] < 2 * self.target.dim or self.target.dim > 256
            if window.finds_ridges and self.mass_matrix.takes_ridges and has_few_draws and correlation.kind != "dense":
                evaluate = partial(self.target.evaluate, centring=state.centring)
                x, g = positions / scale[:, None], gradients * scale[:, None]
                if len(ridges := ridge_span(evaluate, point, scale, g, self.target.placement.dtype)):
                    correlation = with_ridges(correlation, ridges, x, g, self.target.gradient_cost)
                    state = state._replace(correlation=correlation)
        return point._replace(gradient=state.correlation.apply(state.scale * gradients[:, -1])), state

    def _restart_step_size(self, state: Adaptation, window: Window, old_scale: np.ndarray) -> Adaptation:
        log_step, count = state.step.log_average, self.chains * (window.stop - window.start)
        if (agrees := agreement(log_step)).any():
            log_step = np.where(agrees, log_step[agrees].mean(), log_step)
        # A step that suited a very different mass matrix says nothing about this one.
        changed = np.abs(np.log(state.scale / old_scale)).max() > np.log(10)
        step = np.maximum(np.exp(log_step), _FIRST_STEP if changed else 0)
        # A smaller step is tried first, since refining takes a new program and nearly twice the gradients.
        found = state.window.divergences * window.heeds_divergences
        cautions = round(np.log2((1 - self.target_accept) / (1 - state.target_accept)))  # each halves the rejections
        diverged = found > max(_TOLERATED * count, not cautions)
        are_many = bool(found > _MANY * count)
        is_serious = (are_many and found > _A_FEW) or (cautions and found + cautions > 2)
        if diverged and is_serious and self.refine == "auto" and not state.is_refined:
            # The step size has to be tuned again, so the last window is repeated for it, if warm-up may grow.
            more = (window.stop - window.start) * (window.stop == self.length(state))
            if not more or (self.warmup is None and window.stop + more <= MAX_WARMUP):
                target_accept, diverged = max(self.target_accept, _REFINED_ACCEPT[are_many]), False
                state = state._replace(is_refined=True, target_accept=target_accept, delay=state.delay + more)
        return state._replace(
            step=StepSize.starting_at(step * (_LAST_RESORT if diverged and window.stop == self.length(state) else 1)),
            learnt=self.kernel.settle(state.learnt),
            target_accept=(1 + state.target_accept) / 2 if diverged else state.target_accept,
        )

    def _rescue(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        evaluate = partial(self.target.evaluate, centring=state.centring)
        moves = rescues(evaluate, point, state.scale, ~self.has_given_start, self.target.placement.dtype)
        sources = np.arange(self.chains)
        for move in moves:
            sources[move.chain] = move.source
        point, scale, step, learnt = jax.tree.map(
            lambda part: part[sources], (point, state.scale, state.step, state.learnt)
        )
        record = np.array([*state.rescues, *((window.stop, *move) for move in moves)], int).reshape(-1, 4)
        return point, state._replace(scale=scale, step=step, learnt=learnt, rescues=record)
