"""What an engine is: a way to move chains through a posterior, as the runner sees it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ppl._target import Centring, Target
from ppl.inference._compiled import CompiledTarget
from ppl.inference._runtime.draws import DeviceTable
from ppl.inference._samplers import Sampler

State = TypeVar("State")
NamedArrays = dict[str, np.ndarray]
Attributes = dict[str, str | float]


class HandOver(Exception):
    """Warm-up has found that this engine does not suit the model, for the reason given."""


class Moves(NamedTuple):
    """A block's transitions, by chain and transition."""

    positions: np.ndarray | DeviceTable
    statistics: NamedArrays  # `lp` is the density in the engine's own coordinates


class Engine(Generic[State]):
    """Moves all the chains of a run. Its state is a value that the runner holds, and is never changed in place.

    So an interrupt always finds a whole state. Where a block ends must never change a draw.
    """

    name: ClassVar[str]  # in a checkpoint, and in the attribute that says why it handed over
    statistics: ClassVar[Mapping[str, type]] = {"lp": float, "diverging": bool}  # that it reports of each draw
    compiled: CompiledTarget  # which records its draws; `init` sets it

    def __init__(self, sampler: Sampler, target: Target) -> None:
        self.sampler = sampler  # its settings, which a checkpoint must share
        self.target = target
        self.resources = ExitStack()  # closed when the run ends
        self.compile_time = 0.0

    def init(self) -> State:
        """Find where the chains start. This, `adapt` and `restored` wait for whatever `step` needs compiled."""
        raise NotImplementedError

    def step(self, state: State, first: int, most: int) -> tuple[State, Moves]:
        """Make between 1 and `most` transitions, of which the first has this number."""
        raise NotImplementedError

    def warmup(self, state: State) -> int:
        """The length of warm-up, as far as is known yet."""
        raise NotImplementedError

    def next_adaptation(self, state: State, transitions: int) -> int | None:
        """The count of transitions at which `adapt` is next due, if it is."""
        warmup = self.warmup(state)
        return warmup if transitions < warmup else None

    def adapt(self, state: State, transitions: int) -> State:
        """Tune the chains by what they have met, or raise `HandOver`."""
        return state

    def positions(self, state: State) -> np.ndarray:
        """Where each chain stands."""
        raise NotImplementedError

    def centring(self, state: State) -> Centring:
        """The coordinates that its positions are in."""
        return ()

    def step_sizes(self, state: State) -> np.ndarray | None:
        """Each chain's, if it has one, for the display of progress."""
        return None

    def stored(self, state: State) -> NamedArrays:
        """The state by name, for a checkpoint. `position` and the first chain's `log_density` identify the model."""
        raise NotImplementedError

    def restored(self, arrays: Mapping[str, np.ndarray]) -> State:
        """The state that `stored` gave these arrays for."""
        raise NotImplementedError

    def recomputed(self, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
        """Stored arrays as this engine's program now gives them, by which other data is refused."""
        return {}

    def attributes(self, state: State, statistics: NamedArrays, is_whole: bool) -> Attributes:
        """What the fit records of the run. `statistics` are of the stored draws; `is_whole` is false after Ctrl-C."""
        return {}

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Count the time within as `compile_time`."""
        started = time.perf_counter()
        yield
        self.compile_time += time.perf_counter() - started
