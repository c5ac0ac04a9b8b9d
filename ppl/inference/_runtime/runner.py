"""Take any engine through warm-up and sampling, a block of transitions at a time, and store its draws.

An engine is a way to sample, such as NUTS or Gibbs. A transition moves every chain to its next draw. A block is the
transitions of one call of the engine, and is sized to take about half a second. A centring says how far each
hierarchical parameter is centred, and so which values a position stands for.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Generic, NamedTuple

import numpy as np

from ppl._target import Centring
from ppl._utils.errors import warn
from ppl._utils.threads import side_by_side
from ppl.inference._batches import TableRecorder
from ppl.inference._runtime import schema
from ppl.inference._runtime.draws import DeviceTable, StoredDraws
from ppl.inference._runtime.engine import Attributes, Engine, Moves, NamedArrays, State

_BLOCK_SECONDS = 0.5  # Ctrl-C and the display of progress wait this long, and a block's own cost is lost in it
# A block has stalled once it has taken both this many seconds and this many times its expected time. Deeper NUTS trees
# or a busy machine would slow it by less.
_STALL_SECONDS = 10.0
_STALL_FACTOR = 30
_FIRST_GUESS = 1e-8  # seconds for an operation, before any has been timed: a generous one
_PYTHON_GUESS = 1.0  # and for a transition that runs in Python, whose operations are not counted


class Standing(NamedTuple, Generic[State]):
    """How far a run has come."""

    transitions: int  # finished by every chain, warm-up included
    divergences: np.ndarray  # of each chain, after warm-up
    state: State


class Runner(Generic[State]):
    """A run of one engine. Making it compiles the engine, and finds its starts.

    With `reports_stalls`, it warns once of a block that takes far too long.
    """

    def __init__(self, engine: Engine[State], draws: StoredDraws, reports_stalls: bool) -> None:
        self.engine = engine
        self._draws = draws
        self._reports_stalls = reports_stalls
        self._storing: Future[None] | None = None
        self._recorder: TableRecorder | None = None
        self._seconds: float | None = None  # that a transition of all the chains is expected to take
        self.started = time.perf_counter()
        state = engine.init()
        self.now = Standing(0, np.zeros(engine.compiled.placement.chains, int), state)

    @property
    def warmup(self) -> int:
        """The length of warm-up, as far as is known yet."""
        return self.engine.warmup(self.now.state)

    @property
    def draws(self) -> StoredDraws:
        """The draws, with those of every finished block written."""
        if self._storing:
            self._storing.result()
        self._draws.warmup = self.warmup
        return self._draws

    def until(self, draws: int, after_block: Callable[[], None]) -> None:
        """Run until warm-up and `draws` further transitions are done, calling `after_block` after each block."""
        while self.now.transitions < self.warmup + draws:
            self._advance(self.warmup + draws)
            after_block()

    def _advance(self, stop: int) -> None:
        """Make a block of transitions that ends by `stop`, store its draws, and adapt if that is due."""
        engine = self.engine
        first, divergences, state = self.now
        due = engine.next_adaptation(state, first)
        most = self._length(first, min(due or stop, stop))
        started = time.perf_counter()
        with self._watching_for_a_stall(most):
            state, moves = engine.step(state, first, most)
        length = moves.positions.shape[1]
        seconds = time.perf_counter() - started
        # The cost of a transition varies, most of all in warm-up. So the estimate rises at once, but falls by at most
        # half after each block.
        self._seconds = max(seconds / length, (self._seconds or 0) / 2)
        self.draws.reserve(stop)
        self._store(first, moves, engine.centring(state))
        if first >= self.warmup:
            divergences = divergences + moves.statistics["diverging"].sum(1).astype(int)
        if first + length == due:
            state = engine.adapt(state, due)
        self.now = Standing(first + length, divergences, state)

    def _length(self, first: int, stop: int) -> int:
        """The transitions to ask for: as many as fit in a block's time. The first block is timed on one."""
        if self._seconds is None:
            return 1
        return int(np.clip(_BLOCK_SECONDS / self._seconds, 1, stop - first))

    def _store(self, first: int, moves: Moves, centring: Centring) -> None:
        """Turn a block's positions into the user's variables, and store those that thinning keeps, with statistics.

        For a compiled model this happens on another thread, while the next block runs.
        """
        compiled = self.engine.compiled
        positions = moves.positions
        if isinstance(positions, DeviceTable) and self._recorder is None:  # now, so that it compiles during warm-up
            self._recorder = compiled.table_recorder(positions.table, self._draws.thin)
        kept = self._draws.stored_among(first, positions.shape[1])
        if kept is None:
            return
        start = self._draws.rows(first)

        def write() -> None:
            if isinstance(positions, DeviceTable) and self._recorder:
                record = self._recorder(positions.table, kept, centring)
            else:
                record = compiled.record(np.asarray(positions)[:, kept], centring)
            statistics = {name: column[:, kept] for name, column in moves.statistics.items()}
            statistics["lp"] = statistics["lp"] - record.log_jacobian
            self._draws.write(start, {"values": record.values, "statistics": statistics})

        if compiled.split is None:  # the model runs in Python
            write()
        else:
            self._storing = side_by_side.submit(write)

    @contextmanager
    def _watching_for_a_stall(self, length: int) -> Iterator[None]:
        """A context for a block of this length, which warns if it lasts too long."""
        alarm = threading.Timer(self._patience(length), self._report_stall)
        try:
            if self._reports_stalls:
                alarm.start()
            yield
        finally:
            alarm.cancel()

    def _patience(self, length: int) -> float:
        """The seconds after which a block of this length is far slower than those before it would suggest."""
        compiled = self.engine.compiled
        guess_for_a_chain = _FIRST_GUESS * compiled.gradient_cost if compiled.split else _PYTHON_GUESS
        seconds = self._seconds or guess_for_a_chain * compiled.placement.chains
        return max(_STALL_SECONDS, _STALL_FACTOR * seconds * length)

    def _report_stall(self) -> None:
        self._reports_stalls = False
        if self.engine.target.has_open_loops:
            cause = (
                "The model has a loop of open length, such as an adaptive ODE solver, which crawls at extreme "
                "parameters: give it a step limit (mxstep= for odeint), or tighter priors"
            )
        else:
            cause = "Look for a call into Python that is slow at some parameters, or for a busy machine"
        warn(f"the run has stalled at transition {self.now.transitions}, and goes on waiting; Ctrl-C stops it. {cause}")

    def stored(self) -> NamedArrays:
        """The run's state under the names of `schema`, with the values by which its model is recognised."""
        engine = self.engine
        transitions, divergences, state = self.now
        own = {"engine": np.array(engine.name), "transitions": np.array(transitions), "divergences": divergences}
        return own | engine.stored(state) | self._values(engine.positions(state), engine.centring(state))

    def resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Go on from a stored state."""
        self.now = Standing(int(arrays["transitions"]), arrays["divergences"], self.engine.restored(arrays))

    def recomputed(self, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
        """What this run's program gives at a stored state, under the names that those numbers are stored by."""
        centring = schema.centring_of(arrays, self.engine.target)
        return self._values(arrays["position"], centring) | self.engine.recomputed(arrays)

    def _values(self, positions: np.ndarray, centring: Centring) -> NamedArrays:
        """The user's variables at these positions, under a checkpoint's names."""
        values = self.engine.compiled.record(positions, centring).values
        return {f"values/{name}": np.asarray(value) for name, value in values.items()}

    def attributes(self, is_whole: bool) -> Attributes:
        """What the fit records of the engine. `is_whole` is false if Ctrl-C cut the run short."""
        rows = self.draws.rows(self.now.transitions)
        statistics = self.draws.read(min(self.draws.warmup_rows, rows), rows)["statistics"]
        return self.engine.attributes(self.now.state, statistics, is_whole)
