"""Take the chains through warm-up and sampling, a block at a time.

Between blocks come adaptation, storage, progress and checkpoints. Where a block ends never changes a draw.
"""

import threading
import time
from collections.abc import Callable
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from ppl._errors import SamplingError
from ppl.ad._selection import is_safe
from ppl.inference._block import Control
from ppl.inference._draws import Draws
from ppl.inference._engine import Engine
from ppl.inference._hamiltonian import Point
from ppl.inference._kernel import Info, Sampler
from ppl.inference._schedule import NO_LIMIT, Window, schedule
from ppl.inference._state import Seen, State
from ppl.inference._trail import extended
from ppl.inference._warmup import end_window

_BLOCK_SECONDS = 0.5
_blas = cache(ThreadpoolController)
_blas_lock = threading.Lock()  # the limit is process-wide, so concurrent runs must not restore it under each other


class Runner:
    def __init__(
        self, engine: Engine, sampler: Sampler, warmup: int, draws: Draws, state: State, movable: np.ndarray
    ) -> None:
        self._movable = movable  # the chains that warm-up may restart
        self.engine, self.sampler, self.warmup, self.draws = engine, sampler, warmup, draws
        self.state = state  # replaced whole after each block, so an interrupt always finds it consistent
        self._windows = schedule(warmup)
        self._seconds_per_step: float | None = None
        self._steps_per_transition = 0.0

    def run_until(self, stop: int, after_block: Callable[[State], None]) -> None:
        self.draws.reserve(max(stop, self.state.transitions))
        while self.state.transitions < stop:
            state = self.state
            window = next((w for w in self._windows if w.stop > state.transitions), None)
            state = self._block(state, window, window.stop if window else stop)
            if window and state.transitions == window.stop:
                # BLAS rounds differently on different numbers of threads.
                with _blas_lock, _blas().limit(limits=1):
                    state = end_window(
                        state, window, self.engine, self.sampler, window is self._windows[-1], self._movable
                    )
            self.state = state
            after_block(state)

    def _length(self, first: int, stop: int) -> int:
        """As long as possible, but about half a second."""
        room = min(stop - first, self.engine.capacity - first % self.engine.capacity)
        if self._seconds_per_step is None:
            return 1
        return int(np.clip(_BLOCK_SECONDS / (self._seconds_per_step * self._steps_per_transition), 1, room))

    def _block(self, state: State, window: Window | None, stop: int) -> State:
        first = int(state.transitions)
        control = Control(
            first=first,
            length=self._length(first, stop),
            mixing=state.stretch.mixing(self.sampler.metric),
            tuning=state.tuning,
            max_steps=window.max_steps if window else NO_LIMIT,
            slow_width=state.slow_width,
            target_accept=state.target_accept,
            gain=window.gain if window and self.sampler.step_size is None else 0,
            safe=is_safe(),
        )
        started = time.perf_counter()
        chains, points, info = self.engine.run(control, state.chains)
        self._seconds_per_step = (time.perf_counter() - started) / info.n_steps.sum()
        # Trees vary, the more so while the step size does: expect the deepest of late, at the least.
        self._steps_per_transition = max(info.n_steps.sum(0).mean(), self._steps_per_transition / 2)
        for chain in np.flatnonzero(~np.isfinite(chains.point.gradient).all(1)):
            raise SamplingError(
                f"safe mode stopped chain {chain}: {self.engine.fault(chains.point.position[chain], state.tuning)}"
            )
        self._store(first, points, info, state)
        return state._replace(
            transitions=first + control.length,
            chains=chains,
            trail=extended(state, points.position, self.warmup, self.engine),
            seen=self._seen(state.seen, window, first, points, info) if window else state.seen,
            divergences=state.divergences + (0 if window else info.diverging.sum(1).astype(int)),
            gradient_evaluations=state.gradient_evaluations + int(info.n_steps.sum()),
        )

    def _seen(self, seen: Seen, window: Window, first: int, points: Point, info: Info) -> Seen:
        chains, length, dim = points.position.shape
        kept = window.kept(chains, dim) - first
        kept = kept[(kept >= 0) & (kept < length)]
        return Seen(
            np.concatenate([seen.positions, points.position[:, kept]], axis=1),
            np.concatenate([seen.gradients, points.gradient[:, kept]], axis=1),
            seen.divergences + int(info.diverging.sum()),
        )

    def _store(self, first: int, points: Point, info: Info, state: State) -> None:
        rows = self.draws.rows(first + np.arange(points.position.shape[1] + 1))
        stored = np.flatnonzero(np.diff(rows))
        if len(stored):
            record = self.engine.record(points.position[:, stored], state.tuning)
            statistics = {name: column[:, stored] for name, column in info._asdict().items()}
            statistics["lp"] = points.log_density[:, stored] - record.log_stretch
            self.draws.write(int(rows[0]), {"values": record.values, "statistics": statistics})

    def rounding_noise(self) -> float:
        """How much of the log density is rounding error: what tiny moves change beyond what the gradient explains."""
        chains = self.state.chains
        moves = 1e-2 * np.cos(np.arange(1, 9)[:, None] * np.arange(1, self.engine.dim + 1)) / np.sqrt(self.engine.dim)
        positions = chains.point.position[:, None] + chains.scale[:, None] * self.state.stretch.apply(moves)
        point = self.engine.evaluate(positions, self.state.tuning)
        slopes = (point.gradient[:, 1:] + point.gradient[:, :-1]) / 2
        unexplained = np.diff(point.log_density) - np.sum(slopes * np.diff(point.position, axis=1), -1)
        # A value too coarse to change at all is no better than its spacing.
        spacing = np.spacing(np.abs(point.log_density).astype(self.engine.placement.dtype))
        return float(np.fmax(np.median(np.abs(unexplained)), np.median(spacing)))
