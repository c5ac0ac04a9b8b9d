"""Fit a model again without some of its outcomes. Whole rows get a weight of 0, so the fits share one program."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from ppl._api.sample import fitted, sample
from ppl._api.settings import Settings
from ppl._api.source import Source
from ppl._decorator import Model
from ppl._diagnostics.diagnostics import suspected_problems
from ppl._errors import ModelError, some
from ppl._fit.fit import groups_of
from ppl._fit.replaying import count_draws
from ppl._matching.matching import Matched, match_fitted
from ppl._model.interpreter import Site
from ppl._model.layout import Layout
from ppl.inference import NUTS
from ppl.inference._placement import place

_AT_ONCE = 16  # fits, on an executor
_REFITS = 5  # the seed's stream
Result = TypeVar("Result")


class Refit(NamedTuple):
    matched: Matched  # with the scored outcome whole again
    draws: int
    seed: list[int]
    problems: list[str]


def scored_outcome(layout: Layout, name: str | None, where: str) -> Site:
    names = [key for key, site in layout.likelihoods.items() if site.completed is None or key == name]
    if name not in names and (name is not None or len(names) != 1):
        there = f"pass var_name= for one of {some(map(repr, names))}" if names else "it has no outcome"
        raise ModelError(f"{where} leaves out the rows of one outcome of the model; {there}")
    return layout.sites[name or names[0]]


class Refits:
    def __init__(self, model: Model, layout: Layout, where: str, seed: int, given: Mapping[str, Any]) -> None:
        self._model, self._layout, self._where, self._seed = model, layout, where, seed
        options = {name: each.default for name, each in inspect.signature(sample).parameters.items()}
        if wrong := [name for name in given if name not in options or name in ("model", "checkpoint", "keep")]:
            raise ModelError(f"{where} does not take {some(wrong)}; it takes the other options of ppl.sample")
        options |= {**given, "sampler": given.get("sampler") or NUTS(), "is_automatic": given.get("sampler") is None}
        self._settings = settings = Settings(**{f.name: options[f.name] for f in dataclasses.fields(Settings)})
        self._is_shown, settings.progress = bool(settings.progress), False
        in_lockstep = settings.sampler._in_lockstep
        self._placement = place(options["device"], options["dtype"], settings.chains, in_lockstep, options["shard"])

    def fit(self, number: int, name: str, kept: Mapping[str, np.ndarray]) -> Refit:
        """A fit on the entries that are kept, for scoring the site of this name.

        Each number has a stream of its own.
        """
        weights = {key: self._layout.sites[key].weighted(1.0 * flags) for key, flags in kept.items()}
        stream = [self._seed, _REFITS, number]
        seed = int(np.random.SeedSequence(stream).generate_state(1, np.uint64)[0])
        source = Source(self._model._under(kept=weights), f"ppl.{self._where}", is_fold=True)
        fit = fitted(source, self._settings, self._placement, seed)
        groups = groups_of(fit, self._where)
        if groups["posterior"].attrs.get("partial"):
            raise KeyboardInterrupt
        model, layout = self._model, self._layout
        if others := {other: flags for other, flags in weights.items() if other != name}:
            model = model._under(kept=others)
            layout = model._layout()
        matched = match_fitted(model, layout, groups)
        return Refit(matched, count_draws(groups["posterior"]), stream, list(suspected_problems(fit)))

    def map(self, work: Callable[[int], Result], numbers: Sequence[int]) -> list[Result]:
        """Side by side if there is an executor, under a progress bar."""
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            results = (map if self._settings.executor is None else threads.map)(work, numbers)
            is_hidden = not self._is_shown or not len(numbers)
            return list(track(results, "fits", len(numbers), console=Console(stderr=True), disable=is_hidden))
