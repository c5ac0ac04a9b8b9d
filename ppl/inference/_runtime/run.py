"""Take the chains through warm-up and sampling, a block at a time.

Between blocks come adaptation, storage, progress and checkpoints. Where a block ends never changes a draw.
"""

import time
from collections.abc import Callable
from concurrent.futures import Executor

import jax
import numpy as np

from ppl._errors import SamplingError
from ppl._target import Point, Tuning
from ppl.ad._selection import is_safe
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.windows import NO_LIMIT, Window
from ppl.inference._compiled import one_blas_thread
from ppl.inference._kernels.kernel import Info
from ppl.inference._runtime.block import Chain, Control
from ppl.inference._runtime.draws import Draws
from ppl.inference._runtime.state import State
from ppl.inference._runtime.transitions import Transitions

_BLOCK_SECONDS = 0.5


class Run:
    state: State  # replaced whole after each block, so an interrupt always finds it consistent

    def __init__(self, adaptor: Adaptor, draws: Draws, executor: Executor | None) -> None:
        """Compile, or find already compiled. Call this in the precision of the run."""
        self.adaptor, self.target, self.draws = adaptor, adaptor.target, draws
        self._seconds_per_step: float | None = None
        self._steps_per_transition = 0.0
        started = time.perf_counter()
        self._transitions = Transitions(self.target, adaptor.kernel, *self._examples(), adaptor.seed, executor)
        self.target.warm()
        if self._transitions.compiling:
            self._transitions.compiling.result()
        self.compile_time = time.perf_counter() - started

    def _examples(self) -> tuple[Control, Chain]:
        """Whatever the precision of the run, adaptation stays in float64."""
        target, vector = self.target, np.zeros(self.target.dim)
        root = self.adaptor.mass_matrix.root(Correlation.none(target.dim))
        typed = root, target.target.tuning, Point(vector, vector, np.zeros(())), vector, np.zeros(())
        root, tuning, point, scale, width = target.placement.typed(typed)
        count, rate, learnt = np.int32(0), np.float64(0), jax.tree.map(np.float64, self.adaptor.kernel.unlearnt())
        control = Control(count, count, root, tuning, count, width, rate, rate, np.False_)
        return control, Chain(point, scale, StepSize.starting_at(np.ones(())), learnt)

    def close(self) -> None:
        self._transitions.close()

    def start(self) -> None:
        before = self.target.evaluations
        point, adaptation = self.adaptor.start()
        self.state = State(0, point, adaptation, np.zeros(self.adaptor.chains, int), self.target.evaluations - before)

    def until(self, stop: int, after_block: Callable[[State], None]) -> None:
        self.draws.reserve(max(stop, self.state.transitions))
        while self.state.transitions < stop:
            window = self.adaptor.window_at(self.state.transitions)
            state = self._block(self.state, window, window.stop if window else stop)
            self.state = self._adapted(state, window) if window and state.transitions == window.stop else state
            after_block(self.state)

    def _adapted(self, state: State, window: Window) -> State:
        before = self.target.evaluations
        with one_blas_thread():
            point, adaptation = self.adaptor.end_window(state.point, state.adaptation, window)
        evaluations = state.gradient_evaluations + self.target.evaluations - before
        return state._replace(point=point, adaptation=adaptation, gradient_evaluations=evaluations)

    def _length(self, first: int, stop: int) -> int:
        """As long as possible, but about half a second."""
        room = min(stop - first, self._transitions.capacity - first % self._transitions.capacity)
        if self._seconds_per_step is None:
            return 1
        return int(np.clip(_BLOCK_SECONDS / (self._seconds_per_step * self._steps_per_transition), 1, room))

    def _block(self, state: State, window: Window | None, stop: int) -> State:
        first, adaptation = state.transitions, state.adaptation
        control = Control(
            first=first,
            length=self._length(first, stop),
            root=self.adaptor.mass_matrix.root(adaptation.correlation),
            tuning=adaptation.tuning,
            max_steps=window.max_steps if window else NO_LIMIT,
            floor_width=adaptation.floor_width,
            target_accept=adaptation.target_accept,
            gain=window.gain if window and self.adaptor.step_size is None else 0,
            safe=is_safe(),
        )
        started = time.perf_counter()
        chains = Chain(state.point, adaptation.scale, adaptation.step, adaptation.learnt)
        chains, points, info = self._transitions(control, chains)
        self._seconds_per_step = (time.perf_counter() - started) / int(info.n_steps.sum())
        # Trees vary, the more so while the step size does: expect the deepest of late, at the least.
        self._steps_per_transition = max(float(info.n_steps.sum(0).mean()), self._steps_per_transition / 2)
        for chain in np.flatnonzero(~np.isfinite(chains.point.gradient).all(1)):
            fault = self.target.fault(chains.point.position[chain], adaptation.tuning)
            raise SamplingError(f"safe mode stopped chain {chain}: {fault}")
        self._store(first, points, info, adaptation.tuning)
        adaptation = adaptation._replace(step=chains.step, learnt=chains.learnt)
        return State(
            transitions=first + control.length,
            point=chains.point,
            adaptation=self.adaptor.observe(adaptation, first, points, info),
            divergences=state.divergences + (0 if window else info.diverging.sum(1).astype(int)),
            gradient_evaluations=state.gradient_evaluations + int(info.n_steps.sum()),
        )

    def _store(self, first: int, points: Point, info: Info, tuning: Tuning) -> None:
        rows = self.draws.rows(first + np.arange(points.position.shape[1] + 1))
        stored = np.flatnonzero(np.diff(rows))
        if len(stored):
            record = self.target.record(points.position[:, stored], tuning)
            statistics = {name: column[:, stored] for name, column in info._asdict().items()}
            statistics["lp"] = points.log_density[:, stored] - record.log_jacobian
            self.draws.write(int(rows[0]), {"values": record.values, "statistics": statistics})
