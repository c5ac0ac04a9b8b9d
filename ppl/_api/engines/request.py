"""What an engine is asked, and how it answers.

An engine is a way to sample. A placement is the devices and the precision of a run. A target is the model as a log
density of one flat vector, and a form says in which coordinates and with which rewrites. A surrogate is a cheap
approximation to that density. In a hand-over, an engine gives the run up to another.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ppl._api.settings import Settings
from ppl._api.source import Source
from ppl._rewrites.target import Form
from ppl._target import Target
from ppl.inference._gibbs.sweep import Plan
from ppl.inference._placement import Placement
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.engine import Engine, HandOver


@dataclass
class Request:
    """One call of `sample`. The placement of its source is that of the offer that is being taken up."""

    source: Source
    settings: Settings
    seed: int
    wanted: list[str]  # the variables to store
    saved: Checkpoint | None
    plan: Plan | None = None  # of a Gibbs sweep, if the model was found to be a linear mixed one
    # A search that finds no surrogate leaves an exact target here, so that the Hamiltonian engine need not make it too.
    exact_targets: dict[Placement, Target] = field(default_factory=dict)

    @property
    def resumed(self) -> str | None:
        """The name of the engine whose stored run is to go on, if there is one."""
        return self.saved.engine if self.saved else None

    def target(self, form: Form) -> Target:
        """The model's target in this form, which stores only the variables that the fit needs."""
        return self.source.target(form).keeping(self.source.recorded(self.wanted))


class Offer(NamedTuple):
    """An engine's price for a request on one placement."""

    name: str  # of the engine
    seconds: float  # for the effective draws of a default fit, as `inference/_prices.py` reckons them
    build: Callable[[], Engine | None]  # gives None if a closer look shows that it does not suit
    is_asked_for: bool = False  # by the user, so that its price does not matter


class TryAgain(HandOver):
    """A hand-over that names what to try next: `build` makes that engine, such as a surrogate about a new centre."""

    def __init__(self, reason: str, build: Callable[[], Engine | None]) -> None:
        super().__init__(reason)
        self.build = build
