"""The ways of holding outcomes apart. Each says which entries to shuffle, and which changes would be a leak."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppl._fit.replaying import Arrays
from ppl._language.interpreter import Site, along_first
from ppl._leaks.shuffling import Changes

TRIALS = 8  # of each kind; a leak that half of them would show then slips by once in 256 times


class ByFolds(NamedTuple):
    """No entry may read the outcomes of another fold. Those of its own fold may be read in some order, as lags are."""

    site: Site
    folds: np.ndarray  # by entry

    @property
    def names(self) -> list[str]:
        """The outcomes that are held out."""
        return [self.site.name]

    def sets_to_shuffle(self, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Flags by entry: all of them, then some single folds, then halves of the folds."""
        folds = self.folds.ravel()
        labels = np.unique(folds)
        yield np.ones(len(folds), bool)
        for label in generator.permutation(labels)[:TRIALS]:
            yield folds == label
        if len(labels) > 3:  # with fewer, a half is hardly more than a single fold
            for _ in range(TRIALS):
                yield np.isin(folds, generator.permutation(labels)[::2])

    def reads_other_folds(self, changes: Changes, is_touched: np.ndarray) -> bool:
        """Whether a distribution changed in a fold that has none of the flagged entries."""
        folds = self.folds.ravel()
        is_in_other_fold = ~np.isin(folds, folds[is_touched])
        return bool((changes.readers & is_in_other_fold).any())

    def leak(self, changes: Changes, is_touched: np.ndarray) -> str | None:
        """What a distribution must have read, if changing the flagged entries had an effect that it may not."""
        if self.reads_other_folds(changes, is_touched):
            return (
                "the outcomes of other rows, as with a lag or a group's mean, so those would not be left out; model "
                "that quantity with a parameter. For a lag, pass cross_validate future=, or folds= of whole series"
            )
        # If the entries can be put in an order in which each reads only earlier ones, the first to change reads none.
        # So if every touched entry had its prediction changed, there is no such order.
        if changes.predicted[is_touched].all():
            return (
                "its own outcome, or the outcomes of other rows that read it in turn, as with a group's mean, so it "
                "would help to predict itself; model that quantity with a parameter"
            )
        return None


class ByEvents(NamedTuple):
    """For simulating outcomes of one shape: no event may read the outcomes of another. It may read its own."""

    site: Site  # the first of the outcomes
    names: list[str]

    @property
    def folds(self) -> np.ndarray:
        """The event of each entry of one outcome."""
        site = self.site
        events = np.arange(math.prod(site.batch_shape)).reshape(site.batch_shape)
        return np.broadcast_to(along_first(events, len(site.shape)), site.shape)

    def _as_folds(self) -> ByFolds:
        """The events as folds, for the entries of all the outcomes in turn."""
        return ByFolds(self.site, np.tile(self.folds.ravel(), len(self.names)))

    def sets_to_shuffle(self, generator: np.random.Generator) -> Iterator[np.ndarray]:
        return self._as_folds().sets_to_shuffle(generator)

    def leak(self, changes: Changes, is_touched: np.ndarray) -> str | None:
        """What a distribution must have read, if changing the flagged entries had an effect that it may not."""
        return "the outcomes of other rows" if self._as_folds().reads_other_folds(changes, is_touched) else None


class ByTimes(NamedTuple):
    """From the time `first` on, an outcome may be read only at later times."""

    site: Site
    times: Arrays  # by outcome and entry; the scored outcome comes first
    first: int

    @property
    def names(self) -> list[str]:
        """The outcomes that are held out."""
        return list(self.times)

    def _flat(self) -> np.ndarray:
        """The time of each entry of the outcomes, flattened and joined."""
        return np.concatenate([each.ravel() for each in self.times.values()])

    def sets_to_shuffle(self, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Flags by entry: all from some cut on. A shuffle takes two times, so the last cut is the last but one."""
        times = self._flat()
        last = times.max() - 1
        for cut in np.unique(np.linspace(min(self.first, last), last, TRIALS).round()):
            yield times >= cut

    def leak(self, changes: Changes, is_touched: np.ndarray) -> str | None:
        """What a distribution must have read, if changing the flagged entries had an effect that it may not."""
        times = self._flat()
        earliest = times[is_touched].min()
        is_scored = np.arange(len(times)) < np.prod(self.site.shape)
        reads_later = (changes.readers & (times < earliest)).any()
        reads_present = (changes.predicted & is_scored & (times == earliest)).any()
        if reads_later or reads_present:
            return (
                "outcomes of its own time or later, as with a week's mean or a centred average, so the future would "
                "not be left out; use earlier outcomes alone, as shift() does, or model that quantity with a parameter"
            )
        return None


Split = ByFolds | ByEvents | ByTimes
