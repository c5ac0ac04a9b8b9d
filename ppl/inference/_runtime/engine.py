"""What an engine is: a way to move chains through a posterior, as the runner sees it.

A transition moves every chain to its next draw, and a block is the transitions of one call of `step`. A target is the
model as a log density of one flat vector. A centring says how far each hierarchical parameter is centred there.
"""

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
    """This engine does not suit the model, for the reason given, so the run must start again with another."""


class Moves(NamedTuple):
    """A block's transitions, by chain and transition."""

    positions: np.ndarray | DeviceTable
    statistics: NamedArrays  # `lp` is the density in the engine's own coordinates


class Engine(Generic[State]):
    """Moves all the chains of a run. Its state is a value that the runner holds, and is never changed in place.

    So an interrupt always finds a whole state. The draws must not depend on how the transitions are cut into blocks.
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
        """The chains' first state. Like `adapt` and `restored`, it returns only once `step`'s program is compiled."""
        raise NotImplementedError

    def step(self, state: State, first: int, most: int) -> tuple[State, Moves]:
        """Make between 1 and `most` transitions. `first` counts the transitions that were made before them."""
        raise NotImplementedError

    def warmup(self, state: State) -> int:
        """The length of warm-up, as far as is known yet."""
        raise NotImplementedError

    def next_adaptation(self, state: State, transitions: int) -> int | None:
        """The count of transitions at which `adapt` is next due, or None if it will not be called again."""
        warmup = self.warmup(state)
        return warmup if transitions < warmup else None

    def adapt(self, state: State, transitions: int) -> State:
        """The state after tuning the chains by their warm-up so far. It may raise `HandOver`."""
        return state

    def positions(self, state: State) -> np.ndarray:
        """Where each chain stands."""
        raise NotImplementedError

    def centring(self, state: State) -> Centring:
        """The centring that the state's positions are in, or () if the engine tunes none."""
        return ()

    def step_sizes(self, state: State) -> np.ndarray | None:
        """Each chain's step size, for the display of progress; or None if the engine has none."""
        return None

    def stored(self, state: State) -> NamedArrays:
        """The state by name, for a checkpoint. `position` and the first chain's `log_density` identify the model."""
        raise NotImplementedError

    def restored(self, arrays: Mapping[str, np.ndarray]) -> State:
        """The state that `stored` gave these arrays for."""
        raise NotImplementedError

    def recomputed(self, arrays: Mapping[str, np.ndarray]) -> NamedArrays:
        """Some of a checkpoint's arrays, worked out again at its positions. A mismatch means other data or model."""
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
