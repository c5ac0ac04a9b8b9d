"""What every sampler's run offers to the code that sees it through, shows its progress and saves it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl._target import Centring
from ppl.inference._compiled import CompiledTarget
from ppl.inference._runtime.draws import Draws

Arrays = dict[str, np.ndarray]


class HandOver(Exception):
    """Warm-up has found that this kind of run does not suit the model, for the reason given."""


class Status(NamedTuple):
    transitions: int  # finished by every chain, warm-up included
    divergences: np.ndarray  # of each chain, after warm-up
    step_sizes: np.ndarray | None


class Run:
    """Chains that go a block at a time. Where a block ends never changes a draw."""

    statistics: Mapping[str, type]  # that it stores of each draw
    target: CompiledTarget
    draws: Draws
    compile_time: float
    start_time = 0.0  # spent in finding the starts

    @property
    def status(self) -> Status:
        raise NotImplementedError

    @property
    def warmup(self) -> int:
        """The length of warm-up, as far as is known yet."""
        raise NotImplementedError

    @property
    def positions(self) -> tuple[np.ndarray, Centring]:
        """Where each chain stands, and in which coordinates."""
        raise NotImplementedError

    def advance(self, stop: int) -> None:
        """Make a block of transitions that ends by `stop`, and store its draws. An interrupt must leave it whole."""
        raise NotImplementedError

    def until(self, draws: int, after_block: Callable[[], None]) -> None:
        """Go through warm-up, and so many transitions after it."""
        while self.status.transitions < (stop := self.warmup + draws):
            self.draws.set_warmup(self.warmup)
            self.draws.reserve(stop)
            self.advance(stop)
            after_block()

    def stored(self) -> Arrays:
        """The state, under the names of `schema`. With it go the `numbers` by which the model is recognised."""
        raise NotImplementedError

    def resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError

    def numbers(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """What this run's program gives at a stored state, under the names that those numbers are stored by."""
        raise NotImplementedError

    def attributes(self, is_whole: bool) -> dict[str, Any]:
        """What the fit records of the run. One that was not interrupted is checked first."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError
