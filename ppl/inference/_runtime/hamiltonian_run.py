"""Take chains that follow gradients through warm-up and sampling, a block at a time.

Between blocks come adaptation, storage, progress and checkpoints. Where a block ends never changes a draw.
"""

import json
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

import jax
import numpy as np

from ppl._target import Centring, Point
from ppl._utils.errors import SamplingError, warn
from ppl.ad._selection import is_safe
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.mass_matrix import Correlation
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._adaptation.windows import NEAR_DIVERGENCE, NO_LIMIT, Window
from ppl.inference._kernels.hamiltonian import MAX_ENERGY_ERROR
from ppl.inference._kernels.kernel import Info
from ppl.inference._runtime import schema
from ppl.inference._runtime.block import Chain, Control
from ppl.inference._runtime.draws import STATISTICS, Draws
from ppl.inference._runtime.run import Arrays, Run, Status
from ppl.inference._runtime.state import State
from ppl.inference._runtime.transitions import Transitions
from ppl.inference._verification import check_rounding

_BLOCK_SECONDS = 0.5
_STALL_SECONDS, _STALL_FACTOR = 10.0, 30
_FIRST_GUESS = 1e-8  # seconds for an operation, before any has been timed
_PYTHON_GUESS = 1.0  # and for a step that runs in Python, whose operations are not counted


class HamiltonianRun(Run):
    statistics = STATISTICS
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
        return self.adaptor.length(self.state.adaptation)

    @property
    def status(self) -> Status:
        return Status(int(self.state.transitions), self.state.divergences, self.state.adaptation.step.size)

    @property
    def positions(self) -> tuple[np.ndarray, Centring]:
        return self.state.point.position, self.state.adaptation.centring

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
        before, started = self.target.evaluations, time.perf_counter()
        point, adaptation = self.adaptor.start()
        self.start_time = time.perf_counter() - started
        self.state = State(0, point, adaptation, np.zeros(self.adaptor.chains, int), self.target.evaluations - before)

    def advance(self, stop: int) -> None:
        window = self.adaptor.window_at(self.state.adaptation, self.state.transitions)
        state = self._block(self.state, window, window.stop if window else stop)
        self.state = self._adapted(state, window) if window and state.transitions == window.stop else state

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

    def _transitions(self, state: State, window: Window | None, stop: int) -> tuple[Chain, Point, Info]:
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
        return chains, points, info

    def _block(self, state: State, window: Window | None, stop: int) -> State:
        return self._after(state, window, *self._transitions(state, window, stop))

    def _after(
        self, state: State, window: Window | None, chains: Chain, points: Point, info: Info, **statistics: np.ndarray
    ) -> State:
        """Store a block's draws, with any further statistics, and give the state that follows them."""
        first, adaptation = state.transitions, state.adaptation
        self._store(first, points, {"lp": points.log_density, **info._asdict(), **statistics}, adaptation.centring)
        adaptation = adaptation._replace(step=chains.step, learnt=chains.learnt)
        return State(
            transitions=first + points.position.shape[1],
            point=chains.point,
            adaptation=self.adaptor.observe(adaptation, first, points, info),
            divergences=state.divergences + (0 if window else info.diverging.sum(1).astype(int)),
            gradient_evaluations=state.gradient_evaluations + int(info.n_steps.sum()),
        )

    def _store(self, first: int, points: Point, statistics: Arrays, centring: Centring) -> None:
        if (kept := self.draws.stored_among(first, points.position.shape[1])) is not None:
            record = self.target.record(points.position[:, kept], centring)
            statistics = {name: column[:, kept] for name, column in statistics.items()}
            statistics["lp"] = statistics["lp"] - record.log_jacobian
            self.draws.write(int(self.draws.rows(first)), {"values": record.values, "statistics": statistics})

    def stored(self) -> Arrays:
        state = self.state
        return schema.arrays_of(state, self.target.target) | self._values(
            state.point.position, state.adaptation.centring
        )

    def resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.state = schema.state_of(arrays, self.target.target, self.adaptor.kernel.unlearnt())

    def numbers(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        positions, centring = arrays["position"], schema.centring_of(arrays, self.target.target)
        return self._values(positions, centring) | {
            "log_density": self.target.evaluate(positions, centring).log_density
        }

    def _values(self, positions: np.ndarray, centring: Centring) -> Arrays:
        values = self.target.record(positions, centring).values
        return {f"values/{name}": np.asarray(value) for name, value in values.items()}

    def attributes(self, is_whole: bool) -> dict[str, Any]:
        compiled, adaptation = self.target, self.state.adaptation
        found = {
            "gradient_evaluations": self.state.gradient_evaluations,
            "shortcuts": ", ".join(compiled.split.optimisations if compiled.split else ()) or "none",
            "rewritten_rows": json.dumps(compiled.target.rewritten.notes if compiled.target.rewritten else {}),
        }
        if is_whole and compiled.placement.dtype == np.float32:
            check_rounding(compiled, self.state.point.position, adaptation.scale, adaptation.centring)
        if is_whole and (lost := self.adaptor.lost_mode(adaptation)):
            found["lost_mode"] = json.dumps({"chain": lost[0], "share": lost[1]})
        return found | _warmup_choices(self)


def _warmup_choices(run: HamiltonianRun) -> dict[str, str | float]:
    """What warm-up chose, as attributes: text and numbers, and JSON for what is by site.

    Each is the median over the chains.
    """
    chosen, target = run.state.adaptation, run.target.target

    def by_site(arrays: dict[str, np.ndarray]) -> str:
        return json.dumps({name: array.tolist() for name, array in arrays.items()}, separators=(",", ":"))

    scale, degrees = (
        np.median(chosen.scale, 0),
        target.reparameteriser.degrees(chosen.centring) if target.reparameteriser else {},
    )
    moves = [
        dict(zip(("transition", "chain", "source", "negligible"), move, strict=True))
        for move in chosen.rescues.tolist()
    ]
    return {
        "metric": chosen.correlation.kind if run.adaptor.mass_matrix.adapts else "unit",
        "metric_scales": by_site({name: target.coordinates.take(scale, name) for name in target.coordinates}),
        "step_size": float(np.median(chosen.step.size)),
        "centring": by_site({name: degree.round(3) for name, degree in degrees.items()}),
        "trajectory_floor": float(chosen.floor.width),
        "refined": int(chosen.is_refined),
        "warmup_settled": int(chosen.has_settled),
        "rescues": json.dumps([move | {"negligible": bool(move["negligible"])} for move in moves]),
    }
