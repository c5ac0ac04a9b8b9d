"""The test of rows. With its constants frozen, a body runs again on some of its rows, which keep their order.

| Verdict | Test |
|---|---|
| Apart | Any rows come out as they do among all. |
| In order | The first rows come out the same without the last, and with a last row that is far out. |
| Neither | Any other, and so a body that fails on the rows that it is given. |
"""

from dataclasses import replace

import numpy as np

from ppl._fit.record import FIRST, Causes, Extent, FitRecord, Verdict
from ppl._matching import arguments
from ppl._matching.blocks import block_starts, lookup_codes, row_counts
from ppl._matching.levels import examine_levels, presentation
from ppl._matching.outliers import outlying_trials
from ppl._matching.probing import Probe, site_of
from ppl._matching.trials import MAX_ROWS, Cut, Trial, lengths_of, members_of, runs, trial, with_cuts, with_orders

_MAX_EXTENTS = 4  # a body that loops over groups may have an outcome for each, and every extent takes a dozen runs
_MAX_SINGLES = 12  # rows tried alone; two or three are of every sort, and each column with gaps may need one more


def examine(probe: Probe, verdict: Verdict) -> None:
    """Fill in the verdict on a body and its data."""
    verdict.extents = _extents(probe)
    verdict.orders = presentation(probe, verdict.extents)
    probe.model = with_orders(probe.model, verdict.orders)
    uncut = dict(probe.layout.likelihoods)
    for extent in verdict.extents:
        examination = _Examination(probe, verdict, extent)
        extent.dims = examination.row_labels()
        extent.causes = examination.causes()
        uncut = {name: site for name, site in uncut.items() if name not in examination.cut_sites}
    for name, site in uncut.items():
        if site.shape[:1] > (1,) and (site.is_tied or any(site.shape[0] in each.shape for each in probe([name])[name])):
            verdict.extents.append(Extent({}, 0, causes={name: "untold"}))
    verdict.groups = examine_levels(probe, verdict)


def examine_again(probe: Probe, verdict: Verdict, record: FitRecord) -> None:
    """Add what new rows show, which may have gaps or values that the fit lacked. Arguments keep their roles."""
    counts = row_counts(probe.layout)
    for extent in (each for each in verdict.extents if each.is_rows and each.members):
        lengths = lengths_of(probe.model, extent)
        sizes = [size for size in counts if size in lengths.values()] or [*lengths.values()] or counts
        if not (size := min(sizes, default=0)):
            continue
        members = {name: axes for name, axes in members_of(probe.model, size).items() if name not in record.arguments}
        for name, length in lengths.items():
            if length == size or (extent.has_companions and length % size == 0):
                members[name] = extent.members[name]
        examination = _Examination(probe, verdict, replace(extent, members=members, size=size))
        extent.dims = extent.dims or examination.row_labels()
        causes = examination.causes()
        # Fitted rows that were apart are no series, so what links these is a statistic, such as one that fills a gap.
        was_apart = record.signatures.keys() - extent.causes.keys() if extent.size != 1 else set()
        extent.causes = worse(extent.causes, causes) | dict.fromkeys(sorted(was_apart & causes.keys()), "changes")
    if record.excerpt is None:  # a fit of format 3, which has no verdict on the later axes of its outcomes
        for extent in (each for each in _extents(probe) if not each.is_rows):
            examination = _Examination(probe, verdict, extent)
            verdict.extents.append(replace(extent, dims=examination.row_labels(), causes=examination.causes()))


def worse(causes: Causes, others: Causes) -> Causes:
    """The causes of both. Of two for one key, rows that are in order are the lesser."""
    return others | causes | {key: cause for key, cause in others.items() if causes.get(key) == "in order"}


def _extents(probe: Probe) -> list[Extent]:
    """The rows of each outcome, and then their later axes. Rows that no argument has are made from the longest."""
    model = with_orders(probe.model, dict.fromkeys(probe.layout.dimensions, "given"))
    lengths = {name: shape[0] for name, shape in arguments.shapes(model).items()}
    longest = max(lengths.values(), default=0)
    counts = [size if members_of(model, size) or size == 1 else longest for size in row_counts(probe.layout)]
    later = [size for site in probe.layout.likelihoods.values() for size in site.shape[1:] if size > 1]
    extents: list[Extent] = []
    for size in dict.fromkeys(counts + later):
        if size and len(extents) < _MAX_EXTENTS and (members := members_of(model, size, size in counts)):
            extents.append(Extent(members, size, is_rows=size in counts))
    for extent in extents:
        # Arrays and counts that fit the rows may do so by chance, so they are cut only if the body needs that.
        multiples = {
            name: [0] for name, length in lengths.items() if length > extent.size and length % extent.size == 0
        }
        variables = arguments.variables(model)
        extent.counts = [name for name, value in variables.items() if type(value) is int and value == extent.size]
        if extent.size > 1 and (multiples or extent.counts):
            all_but_last = Cut(extent, np.arange(block_starts(probe.layout, extent.size)[-1]))
            extent.has_companions = not runs(with_cuts(model, [all_but_last]))
            extent.members |= multiples if extent.has_companions else {}
    return extents


class _Examination:
    """The trials of one extent. The first rows are taken in whole blocks, which in most models are single rows."""

    def __init__(self, base: Probe, verdict: Verdict, extent: Extent) -> None:
        self._base = base
        self._verdict = verdict
        self._extent = extent
        self._starts = block_starts(base.layout, extent.size)
        self._count = len(self._starts)
        self.cut_sites: set[str] = set()  # those that were seen to run along the extent

    def causes(self) -> Causes:
        """The verdict on each site whose rows are not apart."""
        if self._count == 1:
            return self._beside_a_copy()
        linked = self._not_apart()
        causes: Causes = dict.fromkeys(sorted(linked), "in order")
        if linked:
            causes |= self._not_in_order(linked)
        return causes | dict.fromkeys(sorted(self._moved_by_outliers(linked | set(self._extent.causes))), "changes")

    def row_labels(self) -> list[str]:
        """The dimensions that name the rows. One whose first label stays without the first row only counts them."""
        whole = self._base.layout.dimensions
        sizes = {self._extent.size, self._count, *row_counts(self._base.layout)}
        dims = [dim for dim in whole.labels if len(whole[dim].listed) in sizes and self._count > 1]
        if not dims or not (later := self._on(self._blocks(1, self._count), Verdict())):
            return []
        named = []
        for dim in dims:
            part = later.probe.layout.dimensions.get(dim, whole[dim]).listed
            if not 0 < len(part) < len(whole[dim].listed):
                continue
            if part[0] != whole[dim].listed[0]:
                named.append(dim)
            elif dim not in self._verdict.numbered:
                self._verdict.numbered.append(dim)
        return named

    def _blocks(self, first: int, last: int) -> np.ndarray:
        """The rows of the blocks from `first` up to `last`, or of as many as a trial takes."""
        ends = np.append(self._starts, self._extent.size)
        return np.arange(ends[first], ends[min(last, MAX_ROWS)])

    def _on(self, rows: np.ndarray, verdict: Verdict | None = None) -> Trial | None:
        found = trial(self._base, verdict or self._verdict, self._base.model, Cut(self._extent, rows))
        if found:
            sites = found.probe.layout.sites
            self.cut_sites |= {
                name for name, site in self._base.layout.sites.items() if sites.get(name, site).shape != site.shape
            }
        return found

    def _not_apart(self) -> set[str]:
        """What comes out otherwise on every other row or on single ones, and each series that those cut short."""
        size = self._extent.size
        sites = self._base.layout.sites
        spread = np.unique(np.linspace(1, size - 1, min(size // 2, MAX_ROWS)).astype(int))
        trials: list[Trial | None] = [self._on(spread)] if len(spread) > 1 else []
        for row in _telling_rows(self._base, size):
            if single := self._on(np.array([row])):
                trials.append(single)
                continue
            # A body may need a few rows, as for the spread of a prior. One partner could equal a statistic by chance.
            all_but_one = np.union1d([row], np.arange(min(size, MAX_ROWS) - 1) + (row == size - 1))
            pairs = [np.union1d([row], [(row + step) % size]) for step in (1, size // 2)] if size > 2 else []
            trials += [self._on(pair) or self._on(all_but_one) for pair in pairs] or [None]
        if None in trials:
            sizes = {size, self._count, *lengths_of(self._base.model, self._extent).values()}
            keys = self._base.keys([name for name in self._base.values if sites[name].shape])
            along = {key for key in keys if not sizes.isdisjoint(sites[site_of(key)].shape)}
            return along if along & self._base.layout.likelihoods.keys() else set(keys)
        linked = set()
        for found in filter(None, trials):
            linked |= found.differing
            for name, site in found.probe.layout.of_kind("param", "observe").items():
                if site.is_tied and site.shape[site.batch_ndim :] != sites.get(name, site).shape[site.batch_ndim :]:
                    linked.add(name)
        return linked

    def _not_in_order(self, linked: set[str]) -> Causes:
        """What comes out otherwise on all the blocks but the last, or on the first."""
        most = self._on(self._blocks(0, self._count - 1))
        if most is None:
            return dict.fromkeys(linked, "raises")
        first = self._on(self._blocks(0, 1)) or most  # a lag may need more rows than one
        return dict.fromkeys(linked if self._makes_codes() else most.differing | first.differing, "changes")

    def _makes_codes(self) -> bool:
        """Whether the body numbers a column's values itself, and looks a parameter up by those codes or by dummies.

        Codes in order of appearance are the same without the last rows, but start again without their first value.
        """
        import pandas as pd

        size = self._extent.size
        labels = [pd.factorize(each)[0] for each in _sortable_columns(self._base, size)]
        indexed = [codes for each in self._base.layout.dimensions.values() for codes in each.codes]
        for codes in lookup_codes(self._base.layout, size):
            is_own = _is_among(pd.factorize(codes)[0], labels) and not _is_among(codes, indexed)
            if is_own and 1 < len(np.unique(codes)) < size:
                later = np.flatnonzero(codes != codes[0])[:MAX_ROWS]
                part = trial(self._base, self._verdict, self._base.model, Cut(self._extent, later))
                if not part or not _is_among(codes[later], lookup_codes(part.probe.layout, len(later))):
                    return True
        return any(FIRST in axes for axes in self._verdict.follows.values())

    def _moved_by_outliers(self, linked: set[str]) -> set[str]:
        """What changes for the other rows when the last is far out, or for no row but that one when alone."""
        base = self._base
        extent = self._extent
        if self._count > MAX_ROWS and (part := self._on(self._blocks(0, self._count))):
            base = part.probe
            extent = replace(extent, size=self._starts[MAX_ROWS])
        last = Cut(extent, np.arange(self._starts[self._starts < extent.size][-1], extent.size))
        moved = set()
        for is_above in (True, False):
            for far in outlying_trials(base, self._verdict, extent, last.places[0], is_above):
                moved |= far.differing
                # A solver such as odeint gives no true value at a time that goes back, so that row says nothing.
                if (is_above or not base.slack) and (alone := trial(far.probe, self._verdict, far.probe.model, last)):
                    moved |= alone.differing - linked
        return moved

    def _beside_a_copy(self) -> Causes:
        """One row shows nothing, so it is tried twice over, if the body takes that. A label cannot come twice."""
        doubled = self._on(np.zeros(2, int), Verdict())
        return _Examination(doubled.probe, self._verdict, replace(self._extent, size=2)).causes() if doubled else {}


def _is_among(codes: np.ndarray, others: list[np.ndarray]) -> bool:
    return any(np.array_equal(codes, each) for each in others)


def _sortable_columns(probe: Probe, size: int) -> list[np.ndarray]:
    """The columns of so many numbers, times or texts. Others hold lists or objects."""
    import pandas as pd

    columns = map(arguments.as_array, arguments.columns_of(probe.model).values())
    by_row = [each for each in columns if each.shape == (size,)][:MAX_ROWS]
    return [each for each in by_row if not pd.api.types.infer_dtype(each).startswith(("mixed", "unknown", "complex"))]


def _telling_rows(probe: Probe, size: int) -> list[int]:
    """A few rows among which each column is missing, above its least value, below its greatest, and not its first.

    A statistic of one row can equal that of all only if the row is at one of those places.
    """
    import pandas as pd

    columns = _sortable_columns(probe, size)
    rows = np.unique([*np.linspace(0, size - 1, MAX_ROWS).astype(int), *(pd.isna(each).argmax() for each in columns)])
    sorts = [rows > 0, rows < size - 1]
    for column in columns:
        ranks = pd.factorize(column[rows], sort=True)[0]
        sorts += [ranks < 0, ranks > 0, ranks < ranks.max(), ranks != ranks[0]]
    unmet = np.array(sorts)
    chosen: list[int] = []
    while (unmet := unmet[unmet.any(1)]).size and len(chosen) < _MAX_SINGLES:
        best = unmet.sum(0).argmax()
        chosen.append(int(rows[best]))
        unmet = unmet[~unmet[:, best]]
    return chosen
