"""Fit a model again without some of its outcomes. Whole rows get a weight of 0, so the fits share one program.

Such a fit is a *refit*. To *bridge* is to estimate the integral of its density by bridge sampling.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from ppl._api.sample import fitted, sample
from ppl._api.settings import Settings
from ppl._api.source import Source
from ppl._diagnostics.diagnostics import suspected_problems
from ppl._fit.fit import groups_of
from ppl._fit.replaying import Arrays, count_draws
from ppl._matching.matching import Matched, match_fitted
from ppl._model import Model
from ppl._scoring.evidence import UnusableDrawsError, log_normaliser
from ppl._scoring.outcome import ScoredOutcome
from ppl._scoring.terms import unconstrained
from ppl._utils.errors import ModelError, some
from ppl.inference import NUTS
from ppl.inference._placement import place

_AT_ONCE = 16  # fits on an executor, which covers the usual 10 folds; each only waits in a thread here
_REFITS = 5  # a tag in the seed, which keeps the refits' random numbers apart from its other uses
_MIN_BRIDGED = 100  # draws of a chain; with fewer, the error of a bridge is itself unknown
Item = TypeVar("Item")
Result = TypeVar("Result")


class Refit(NamedTuple):
    """One fit in which some outcomes were held out."""

    kept: Arrays  # by outcome, the weight that each entry had
    matched: Matched  # its draws, with a model in which nothing of the scored outcome is held out
    chains: int
    draws: int  # of all the chains
    stream: list[int]  # its own seed
    problems: list[str]  # what its diagnostics suspect


class Normaliser(NamedTuple):
    """The log of the integral of a refit's density, which is the log marginal likelihood of what it kept."""

    estimate: float
    error: float
    problems: list[str]  # of the refit


class Refits:
    """Makes fits of a model with the `given` options of `sample`, for scoring one outcome."""

    def __init__(
        self, model: Model, outcome: ScoredOutcome, where: str, seed: int, given: Mapping[str, object]
    ) -> None:
        self.model = model
        self.outcome = outcome
        self._where = where
        self._seed = seed
        options = {name: each.default for name, each in inspect.signature(sample).parameters.items()}
        wrong = [name for name in given if name not in options or name in ("model", "checkpoint", "keep")]
        if wrong:
            raise ModelError(f"{where} does not take {some(wrong)}; it takes the other options of ppl.sample")
        sampler = given.get("sampler")
        options |= {**given, "sampler": sampler or NUTS(), "is_automatic": sampler is None}
        settings = Settings(**{field.name: options[field.name] for field in dataclasses.fields(Settings)})
        self._is_shown = bool(settings.progress)
        self._settings = dataclasses.replace(settings, progress=False)
        in_lockstep = settings.sampler._in_lockstep
        self._placement = place(options["device"], options["dtype"], settings.chains, in_lockstep, options["shard"])

    def fit(self, kept: Arrays, *numbers: int) -> Refit:
        """Fit the model with the weights in `kept`, which has one for each entry of some outcomes.

        `numbers` are mixed into the seed, so that each fit has random numbers of its own.
        """
        stream = [self._seed, _REFITS, *numbers]
        seed = int(np.random.SeedSequence(stream).generate_state(1, np.uint64)[0])
        fit = fitted(self._source(kept), self._settings, self._placement, seed)
        groups = groups_of(fit, self._where)
        posterior = groups["posterior"]
        if posterior.attrs.get("partial"):  # the user stopped this fit, and so means to stop them all
            raise KeyboardInterrupt
        model = self.model
        layout = self.outcome.layout
        others = {name: weights for name, weights in kept.items() if name != self.outcome.site.name}
        if others:  # the other outcomes keep their gaps, since what was held out must not inform a score
            model = model._under(kept=others)
            layout = model._layout()
        matched = match_fitted(model, layout, groups)
        problems = list(suspected_problems(fit, self._settings.diagnose))
        return Refit(kept, matched, posterior.sizes["chain"], count_draws(posterior), stream, problems)

    def can_bridge(self) -> bool:
        """Whether these fits have the draws and the parameters that bridge sampling needs."""
        draws = self._settings.draws // self._settings.thin
        return draws >= _MIN_BRIDGED and self.outcome.layout.coordinates.dim > 0

    def normaliser(self, refit: Refit) -> Normaliser:
        """A refit's normalising constant by bridge sampling, with an infinite error if its draws cannot give that."""
        source = self._source(refit.kept)
        generator = np.random.default_rng(refit.stream)
        placement = place(device=None, dtype=None, chains=1, in_lockstep=False)
        with source.opened(self._settings.sampler.ad, placement), np.errstate(all="ignore"):
            positions = unconstrained(refit.matched, generator).reshape(refit.chains, -1, source.dim)
            try:
                return Normaliser(*log_normaliser(source, positions, generator), refit.problems)
            except UnusableDrawsError:
                return Normaliser(np.nan, np.inf, refit.problems)

    def _source(self, kept: Arrays) -> Source:
        """The model with these weights on its outcomes, as the sampler takes it."""
        return Source(self.model._under(kept=kept), f"ppl.{self._where}", is_fold=True)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The result of some work on each item, under a progress bar. With an executor they run side by side."""
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            results = map(work, items) if self._settings.executor is None else threads.map(work, items)
            return list(self.tracked(results, len(items), "fits"))

    def tracked(self, items: Iterable[Item], count: int, title: str) -> Iterable[Item]:
        """The items, with a progress bar that follows them if the user wants one."""
        return track(items, title, count, console=Console(stderr=True), disable=not (self._is_shown and count))
