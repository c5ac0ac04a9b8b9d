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
from ppl.inference._adaptation.floor import floor_width
from ppl.inference._adaptation.mass_matrix import Correlation, MassMatrix, agreement, initial_scale
from ppl.inference._adaptation.rescue import rescues
from ppl.inference._adaptation.starts import Init, find_starts
from ppl.inference._adaptation.state import Adaptation, WindowDraws
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.windows import Window, schedule
from ppl.inference._compiled import CompiledTarget
from ppl.inference._kernels.kernel import Info, Kernel

_FIRST_STEP = 0.25
_TOLERATED = 0.002  # the share of divergent transitions that late warm-up lets pass
_LAST_RESORT = 0.8  # what the step size is multiplied by if the very last window diverged
_CENTRING_DRAWS = 200


@dataclass(frozen=True)
class Adaptor:
    """The chains' points come and go with their gradients whitened, as the kernels hold them."""

    target: CompiledTarget
    kernel: Kernel
    mass_matrix: MassMatrix
    chains: int
    warmup: int
    seed: int
    init: Init
    target_accept: float
    step_size: float | None  # if the user fixed it
    floor: bool
    rescue: bool

    @cached_property
    def windows(self) -> list[Window]:
        return schedule(self.warmup)

    @property
    def has_given_start(self) -> np.ndarray:
        inits = self.init if isinstance(self.init, Sequence) else [self.init] * self.chains
        return np.array([bool(each) for each in inits])

    def window_at(self, transition: int) -> Window | None:
        return next((window for window in self.windows if window.stop > transition), None)

    def start(self) -> tuple[Point, Adaptation]:
        point = find_starts(self.target, self.chains, self.init, self.seed)
        scale = (
            initial_scale(point.gradient) if self.warmup and self.mass_matrix.adapts else np.ones_like(point.position)
        )
        return point._replace(gradient=scale * point.gradient), Adaptation(
            step=StepSize.starting_at(np.full(self.chains, float(self.step_size or _FIRST_STEP))),
            target_accept=self.target_accept,
            scale=scale,
            correlation=Correlation.none(self.target.dim),
            tuning=self.target.target.tuning,
            floor_width=0.0,
            learnt=jax.tree.map(lambda value: np.full(self.chains, value, float), self.kernel.unlearnt()),
            window=WindowDraws.none(self.chains, self.target.dim),
            rescues=np.zeros((0, 4), int),
            trail=trail.empty_trail(point.position),
        )

    def observe(self, state: Adaptation, first: int, points: Point, info: Info) -> Adaptation:
        """Take in a block of draws, which lies within one window or after the last."""
        state = state._replace(trail=trail.extended(state, first, points.position, self.warmup, self.target))
        if (window := self.window_at(first)) is None:
            return state
        kept = window.kept(self.chains, self.target.dim) - first
        kept = kept[(kept >= 0) & (kept < points.position.shape[1])]
        draws = WindowDraws(
            np.concatenate([state.window.positions, points.position[:, kept]], axis=1),
            np.concatenate([state.window.gradients, points.gradient[:, kept]], axis=1),
            state.window.divergences + int(info.diverging.sum()),
        )
        return state._replace(window=draws)

    def end_window(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        old_scale = state.scale
        with np.errstate(all="ignore"):
            if window.fits_metric:
                point, state = self._refit(point, state, window)
            if self.step_size is None:
                state = self._restart_step_size(state, window, old_scale)
            if window.rescues and self.rescue:
                point, state = self._rescue(point, state, window)
        return point, state._replace(window=WindowDraws.none(self.chains, self.target.dim))

    def lost_mode(self, state: Adaptation) -> tuple[int, float] | None:
        """After sampling: a chain that left a mode which no chain is in, and that mode's share of the mass."""
        with np.errstate(all="ignore"):
            return trail.lost_mode(state, self.target, self.has_given_start, self.seed)

    def _refit(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        """A new centring and mass matrix. The window's last draw is the chains' current point."""
        positions = state.window.positions
        gradients = state.correlation.apply(state.window.gradients, -1) / state.scale[:, None]
        if window.fits_centring and self.target.target.tuner is not None:
            stride = max(1, min(positions.shape[1] // 5, round(positions.shape[1] * self.chains / _CENTRING_DRAWS)))
            positions, gradients = (part[:, (part.shape[1] - 1) % stride :: stride] for part in (positions, gradients))
            if recentred := self.target.recentred(positions, gradients, state.tuning):
                (positions, gradients, log_densities), tuning = recentred
                point, state = (
                    Point(positions[:, -1], point.gradient, log_densities[:, -1]),
                    state._replace(tuning=tuning),
                )
        if self.mass_matrix.adapts:
            scale, correlation = self.mass_matrix.fit(positions, gradients, state.scale, self.target.gradient_cost)
            state = state._replace(scale=scale, correlation=correlation)
            if window.fits_length and self.floor:
                state = state._replace(floor_width=floor_width(correlation.apply(positions / scale[:, None], -1)))
        return point._replace(gradient=state.correlation.apply(state.scale * gradients[:, -1])), state

    def _restart_step_size(self, state: Adaptation, window: Window, old_scale: np.ndarray) -> Adaptation:
        log_step, tolerated = state.step.log_average, _TOLERATED * self.chains * (window.stop - window.start)
        if (agrees := agreement(log_step)).any():
            log_step = np.where(agrees, log_step[agrees].mean(), log_step)
        # A step that suited a very different mass matrix says nothing about this one.
        changed = np.abs(np.log(state.scale / old_scale)).max() > np.log(10)
        step = np.maximum(np.exp(log_step), _FIRST_STEP if changed else 0)
        diverged = window.heeds_divergences and state.window.divergences > tolerated
        return state._replace(
            step=StepSize.starting_at(step * (_LAST_RESORT if diverged and window.stop == self.warmup else 1)),
            learnt=self.kernel.settle(state.learnt),
            target_accept=(1 + state.target_accept) / 2 if diverged else state.target_accept,
        )

    def _rescue(self, point: Point, state: Adaptation, window: Window) -> tuple[Point, Adaptation]:
        evaluate = partial(self.target.evaluate, tuning=state.tuning)
        moves = rescues(evaluate, point, state.scale, ~self.has_given_start, self.target.placement.dtype)
        sources = np.arange(self.chains)
        for move in moves:
            sources[move.chain] = move.source
        point, scale, step, learnt = jax.tree.map(
            lambda part: part[sources], (point, state.scale, state.step, state.learnt)
        )
        record = np.array([*state.rescues, *((window.stop, *move) for move in moves)], int).reshape(-1, 4)
        return point, state._replace(scale=scale, step=step, learnt=learnt, rescues=record)
