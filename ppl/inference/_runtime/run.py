"""Take the chains through warm-up and sampling, a block at a time.

Between blocks come adaptation, storage, progress and checkpoints. Where a block ends never changes a draw.
"""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import jax
import numpy as np

from ppl._errors import SamplingError, warn
from ppl._target import Centring, Point
from ppl.ad._selection import is_safe
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.windows import NEAR_DIVERGENCE, NO_LIMIT, Window
from ppl.inference._kernels.hamiltonian import MAX_ENERGY_ERROR
from ppl.inference._kernels.kernel import Info
from ppl.inference._runtime.block import Chain, Control
from ppl.inference._runtime.draws import Draws
from ppl.inference._runtime.state import State
from ppl.inference._runtime.transitions import Transitions

_BLOCK_SECONDS = 0.5
_STALL_SECONDS, _STALL_FACTOR = 10.0, 30
_FIRST_GUESS = 1e-8  # seconds for an operation, before any has been timed
_PYTHON_GUESS = 1.0  # and for a step that runs in Python, whose operations are not counted


class Run:
    state: State  # replaced whole after each block, so an interrupt always finds it consistent

    def __init__(self, adaptor: Adaptor, draws: Draws, executor: Executor | None) -> None:
        """Compile, or find already compiled. Call this in the precision of the run."""
        self.adaptor, self.target, self.draws = adaptor, adaptor.target, draws
        self._seconds_per_step: float | None = None
        self._steps_per_transition, self._has_stalled = 0.0, False
        self._executor, self.compile_time = executor, 0.0
        self._programs: dict[bool, Transitions] = {}
        self._program(adaptor.refine is True, wait=False)

    def _program(self, is_refined: bool, wait: bool = True) -> Transitions:
        started, kernel = time.perf_counter(), self.adaptor.refined_kernel if is_refined else self.adaptor.kernel
        if is_refined not in self._programs:
            program = Transitions(self.target, kernel, *self._examples(), self.adaptor.seed, self._executor)
            self._programs[is_refined], self._capacity = program, program.capacity
            self.target.probe = self.target.probe or program.probe
            self.target.warm()
        # Unless the starts need the block, they are found while it compiles.
        if (wait or self.target.probe) and (compiling := self._programs[is_refined].compiling):
            compiling.result()
        self.compile_time += time.perf_counter() - started
        return self._programs[is_refined]

    @property
    def warmup(self) -> int:
        """The length of warm-up, as far as is known yet."""
        return self.adaptor.length(self.state.adaptation)

    def _examples(self) -> tuple[Control, Chain]:
        """Whatever the precision of the run, adaptation stays in float64."""
        target, vector = self.target, np.zeros(self.target.dim)
        root = self.adaptor.mass_matrix.root(Correlation.none(target.dim))
        typed = root, target.target.centring, Point(vector, vector, np.zeros(())), vector, np.zeros(())
        root, centring, point, scale, width = target.placement.typed(typed)
        count, rate, learnt = np.int32(0), np.float64(0), jax.tree.map(np.float64, self.adaptor.kernel.unlearnt())
        no = np.False_
        control = Control(count, count, root, centring, count, width, rate, rate, no, no, width, no)
        return control, Chain(point, scale, StepSize.starting_at(np.ones(())), learnt)

    def close(self) -> None:
        self.target.probe = None
        for program in self._programs.values():
            program.close()

    def start(self) -> None:
        before = self.target.evaluations
        point, adaptation = self.adaptor.start()
        self.state = State(0, point, adaptation, np.zeros(self.adaptor.chains, int), self.target.evaluations - before)

    def until(self, draws: int, after_block: Callable[[State], None]) -> None:
        """Through warm-up, and so many transitions after it."""
        while self.state.transitions < (stop := self.warmup + draws):
            self.draws.set_warmup(self.warmup)
            self.draws.reserve(stop)
            window = self.adaptor.window_at(self.state.adaptation, self.state.transitions)
            state = self._block(self.state, window, window.stop if window else stop)
            self.state = self._adapted(state, window) if window and state.transitions == window.stop else state
            after_block(self.state)

    def _adapted(self, state: State, window: Window) -> State:
        before = self.target.evaluations
        point, adaptation = self.adaptor.end_window(state.point, state.adaptation, window)
        evaluations = state.gradient_evaluations + self.target.evaluations - before
        return state._replace(point=point, adaptation=adaptation, gradient_evaluations=evaluations)

    def _length(self, first: int, stop: int) -> int:
        """A block's length: as long as possible, but about half a second."""
        room = min(stop - first, self._capacity - first % self._capacity)
        if self._seconds_per_step is None:
            return 1
        return int(np.clip(_BLOCK_SECONDS / (self._seconds_per_step * self._steps_per_transition), 1, room))

    def _patience(self, control: Control) -> float:
        """The seconds after which a block is far slower than those before it would suggest."""
        steps = max(self._steps_per_transition, self.adaptor.chains) * control.length
        guess = _FIRST_GUESS * self.target.gradient_cost if self.target.split else _PYTHON_GUESS
        seconds = steps * (self._seconds_per_step or guess)
        return max(_STALL_SECONDS, _STALL_FACTOR * seconds)

    def _report_stall(self, state: State) -> None:
        if not self._has_stalled:
            self._has_stalled = True
            cause = (
                "The model has a loop of open length, such as an adaptive ODE solver, which crawls at extreme "
                "parameters: give it a step limit (mxstep= for odeint), or tighter priors"
                if self.target.target.has_open_loops
                else "Look for a call into Python that is slow at some parameters, or for a busy machine"
            )
            warn(
                f"the run has stalled at transition {state.transitions}, and goes on waiting; Ctrl-C stops it. {cause}"
            )

    def _block(self, state: State, window: Window | None, stop: int) -> State:
        first, adaptation = state.transitions, state.adaptation
        control = Control(
            first=first,
            length=self._length(first, stop),
            root=self.adaptor.mass_matrix.root(adaptation.correlation),
            centring=adaptation.centring,
            max_steps=window.max_steps if window else NO_LIMIT,
            floor_width=adaptation.floor.width,
            target_accept=adaptation.target_accept,
            gain=window.gain if window and self.adaptor.step_size is None else 0,
            is_warmup=window is not None,
            safe=is_safe(),
            max_energy_error=NEAR_DIVERGENCE if window and window.heeds_divergences else MAX_ENERGY_ERROR,
        )
        program, started = self._program(bool(adaptation.is_refined)), time.perf_counter()
        chains = Chain(state.point, adaptation.scale, adaptation.step, adaptation.learnt)
        chains, points, info = program(control, chains, self._patience(control), partial(self._report_stall, state))
        self._seconds_per_step = (time.perf_counter() - started) / int(info.n_steps.sum())
        # Trees vary, the more so while the step size does: expect the deepest of late, at the least.
        self._steps_per_transition = max(float(info.n_steps.sum(0).mean()), self._steps_per_transition / 2)
        for chain in np.flatnonzero(~np.isfinite(chains.point.gradient).all(1)):
            fault = self.target.fault(chains.point.position[chain], adaptation.centring)
            raise SamplingError(f"safe mode stopped chain {chain}: {fault}")
        self._store(first, points, info, adaptation.centring)
        adaptation = adaptation._replace(step=chains.step, learnt=chains.learnt)
        return State(
            transitions=first + control.length,
            point=chains.point,
            adaptation=self.adaptor.observe(adaptation, first, points, info),
            divergences=state.divergences + (0 if window else info.diverging.sum(1).astype(int)),
            gradient_evaluations=state.gradient_evaluations + int(info.n_steps.sum()),
        )

    def _store(self, first: int, points: Point, info: Info, centring: Centring) -> None:
        rows = self.draws.rows(first + np.arange(points.position.shape[1] + 1))
        stored = np.flatnonzero(np.diff(rows))
        if len(stored):
            record = self.target.record(points.position[:, stored], centring)
            statistics = {name: column[:, stored] for name, column in info._asdict().items()}
            statistics["lp"] = points.log_density[:, stored] - record.log_jacobian
            self.draws.write(int(rows[0]), {"values": record.values, "statistics": statistics})
