"""The ways of holding outcomes apart. Each says which entries to shuffle, and which changes would be a leak.

An *entry* is one value of a watched site. Flags by entry are for all those sites, flattened and joined. An entry is
*touched* in a trial if the data that it is made from was changed.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from ppl._fit.replaying import Arrays
from ppl._language.interpreter import Site, along_first
from ppl._leaks.shuffling import Changes
from ppl._utils.arrays import compact

TRIALS = 8  # of each kind; a leak that half of them would show then slips by once in 256 times


class ByFolds(NamedTuple):
    """No entry may read the outcomes of another fold. Those of its own fold may be read in some order, as lags are."""

    site: Site
    folds: np.ndarray  # by entry

    @property
    def names(self) -> list[str]:
        """The outcomes that are held out."""
        return [self.site.name]

    @property
    def other_axes(self) -> set[int]:
        """The axes to shuffle along, besides the longest."""
        return _crossing_axes(self.folds)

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

    def leak(self, changes: Changes, is_touched: np.ndarray) -> str | None:
        """What is wrong, if changing the touched entries had an effect that it may not."""
        folds = self.folds.ravel()
        is_in_other_fold = ~np.isin(folds, folds[is_touched])
        if (changes.readers & is_in_other_fold).any():
            return (
                f"{_worked_out(self.site)} the outcomes of other rows, as with a lag or a group's mean, so those would "
                "not be left out; model that quantity with a parameter. For a lag, pass cross_validate future=, or "
                "folds= of whole series"
            )
        # If the entries can be put in an order in which each reads only earlier ones, the first to change reads none.
        # So if every touched entry had its prediction changed, there is no such order.
        if changes.predicted[is_touched].all():
            return (
                f"{_worked_out(self.site)} its own outcome, or the outcomes of other rows that read it in turn, as "
                "with a group's mean, so it would help to predict itself; model that quantity with a parameter"
            )
        return _leak_through_prior(changes)


class ByEvents(NamedTuple):
    """For simulating: an event of a simulated site may read the outcomes of its own row, and of no other.

    Outcomes with no batch, as in `for t in range(1, T): observe(f"y{t}", ..., y[t])`, are each a row of their own.
    """

    sites: list[Site]  # the outcomes that have data, and then any other simulated sites
    table_rows: Callable[[str], np.ndarray]  # of a named site's rows, as `shuffling.table_rows` gives them
    simulated: Collection[str]
    remedy: str

    @property
    def site(self) -> Site:
        """The first outcome."""
        return self.sites[0]

    @property
    def names(self) -> list[str]:
        """The sites that are watched."""
        return [site.name for site in self.sites]

    @property
    def other_axes(self) -> set[int]:
        """The axes to shuffle along, besides the longest."""
        return {axis for site in self.sites for axis in _crossing_axes(_event_of_each_entry(site))}

    def sets_to_shuffle(self, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Flags by entry: all of them, and then random halves of each site's events."""
        events = [_event_of_each_entry(site).ravel() for site in self.sites]
        yield np.ones(sum(map(len, events)), bool)
        for _ in range(TRIALS):
            yield np.concatenate([generator.permutation(len(each))[each] % 2 == 0 for each in events])

    def leak(self, changes: Changes, is_touched: np.ndarray) -> str | None:
        """What is wrong, if changing the touched entries had an effect that it may not."""
        by_site = zip(self.sites, self._by_site(is_touched), strict=True)
        touched = [(site, flags) for site, flags in by_site if flags.any()]
        for site, is_reader in zip(self.sites, self._by_site(changes.readers), strict=True):
            if site.name not in self.simulated or not is_reader.any():
                continue
            sources = [(source, flags) for source, flags in touched if _have_like_rows(source, site)]
            if sources and (is_reader & ~self._in_touched_event(site, sources)).any():
                return (
                    f"{site.where}: its distribution is worked out from the outcomes of other rows, as with a lag, so "
                    f"a simulation would follow the observed values and not its own; {self.remedy}. If it reads only "
                    "their mean or spread, keep that with ppl.constant"
                )
        return None

    def _in_touched_event(self, site: Site, sources: list[tuple[Site, np.ndarray]]) -> np.ndarray:
        """Flags for a site's events that lie in the same row of the data as a touched entry of any of the sources.

        If the site is among those, they were all made from one array, and any of its shape may be columns beside it.
        """
        is_touched = np.zeros(site.shape, bool)
        is_source = any(source is site for source, _ in sources)
        for source, flags in sources:
            if is_source and source.shape == site.shape:
                is_touched |= flags
            elif not is_source and site.batch_ndim:
                shared = np.intersect1d(self.table_rows(source.name), self.table_rows(site.name), return_indices=True)
                _, in_source, in_site = shared
                is_touched[in_site] |= flags[in_source]
        event_axes = tuple(range(site.batch_ndim, len(site.shape)))
        return is_touched.any(event_axes, keepdims=True)

    def _by_site(self, flags: np.ndarray) -> list[np.ndarray]:
        """Flags by entry, split into an array of each site's shape."""
        ends = np.cumsum([math.prod(site.shape) for site in self.sites])
        return [part.reshape(site.shape) for site, part in zip(self.sites, np.split(flags, ends[:-1]), strict=True)]


class ByTimes(NamedTuple):
    """From the time `first` on, an outcome may be read only at later times."""

    site: Site
    times: Arrays  # by outcome and entry; the scored outcome comes first
    first: int

    @property
    def names(self) -> list[str]:
        """The outcomes that are held out."""
        return list(self.times)

    @property
    def other_axes(self) -> set[int]:
        """The axes to shuffle along, besides the longest."""
        return _crossing_axes(self.times[self.site.name])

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
        """What is wrong, if changing the touched entries had an effect that it may not."""
        times = self._flat()
        earliest = times[is_touched].min()
        is_scored = np.arange(len(times)) < np.prod(self.site.shape)
        reads_later = (changes.readers & (times < earliest)).any()
        reads_present = (changes.predicted & is_scored & (times == earliest)).any()
        if reads_later or reads_present:
            return (
                f"{_worked_out(self.site)} outcomes of its own time or later, as with a week's mean or a centred "
                "average, so the future would not be left out; use earlier outcomes alone, as shift() does, or model "
                "that quantity with a parameter"
            )
        return _leak_through_prior(changes)


Split = ByFolds | ByEvents | ByTimes


def _worked_out(site: Site) -> str:
    """The start of a message about what a held-out row reads."""
    return f"the distribution of a row of {site.where} is worked out from"


def _leak_through_prior(changes: Changes) -> str | None:
    """The message for a prior that changed in a trial, if one did."""
    if not changes.prior:
        return None
    return (
        f'the prior of param("{changes.prior}") is worked out from single outcomes or groups of them, so those '
        "would not be left out; give it a prior that does not read them, or one whose parameters are learnt"
    )


def _crossing_axes(labels: np.ndarray) -> set[int]:
    """The first axis along which the labels of folds or times change, unless they change along the longest.

    A shuffle along the longest would keep each label's own mean, and so could not show who reads that.
    """
    crosses = np.array(compact(labels).shape) > 1
    if not crosses.any() or crosses[np.argmax(labels.shape)]:
        return set()
    return {int(crosses.argmax())}


def _event_of_each_entry(site: Site) -> np.ndarray:
    """The number of the event that each of a site's entries belongs to, in the site's shape."""
    events = np.arange(math.prod(site.batch_shape)).reshape(site.batch_shape)
    return np.broadcast_to(along_first(events, len(site.shape)), site.shape)


def _have_like_rows(outcome: Site, reader: Site) -> bool:
    """Whether an outcome runs along the same kind of rows as another site, so that one of its rows can be a lag.

    One with half as many rows or fewer is taken to be of groups, and each row may look up that of its own group.
    """
    if not outcome.batch_ndim or not reader.batch_ndim:
        return outcome.batch_ndim == reader.batch_ndim and outcome.shape == reader.shape
    return outcome.shape[1:] == reader.shape[1:] and 2 * outcome.shape[0] > reader.shape[0]
