"""The test of rows: whether a model gives a row the same result when other rows are left out or changed.

The *body* is the function that `@model` decorates. A *probe* is the body run at one fixed value of its parameters, with
the fit's constants. It gives arrays by *key*, which names the arguments of a site's distribution, an outcome's data or
weights, or a derived value. A *trial* is a probe on changed data, usually on some of the rows in their order, compared
with the *base* probe on the data as it is.

An *extent* is an axis of the outcomes, usually the rows, and its *members* are the arguments that run along it and so
are cut together. A *block* is consecutive rows that the body takes together, such as the alternatives of one choice.

A key's rows are *apart* if each comes out the same without the others. Any other key is *linked*, and gets a *cause*.
The *verdict* holds the extents, each with its causes.

| Cause | Given when |
|---|---|
| "in order" | Rows depend only on earlier ones: they come out the same if the last row is dropped, or made an outlier |
| "changes" | Rows depend on later ones too, as through a mean of all the rows |
| "raises" | The body fails without the last block |
| "untold" | No trial cut the outcome's rows, so nothing is known of them |

A fifth cause, "levels", comes from `levels.py`.
"""

import copy
from dataclasses import replace

import numpy as np

from ppl._fit.record import FIRST, Causes, Extent, FitRecord, Verdict
from ppl._matching import arguments
from ppl._matching.blocks import block_starts, lookup_codes, row_counts
from ppl._matching.levels import examine_levels, level_orders
from ppl._matching.outliers import outlying_trials
from ppl._matching.probing import Probe, site_of
from ppl._matching.trials import MAX_ROWS, Cut, Trial, lengths_of, members_of, runs, trial, with_cuts, with_orders
from ppl._model import Model

_MAX_EXTENTS = 4  # a body that loops over groups may have an outcome for each, and every extent takes a dozen runs
_MAX_SINGLES = 12  # rows tried alone; two or three usually do, and each column with gaps may need one more
_MAX_ENDS = 12  # places to cut the rows at, to see whether the body sorts them; a judgement, as each takes a run


def examine(probe: Probe, verdict: Verdict) -> None:
    """Fill in a verdict: its extents with their causes, and what `levels.py` finds of each dimension.

    An outcome that no trial could cut gets the cause "untold", unless all its rows have the same distribution.
    """
    verdict.extents = _extents(probe)
    verdict.orders = level_orders(probe, verdict.extents)
    probe.model = with_orders(probe.model, verdict.orders)
    tested = set()
    for extent in verdict.extents:
        examination = _Examination(probe, verdict, extent)
        extent.dims = examination.row_labels()
        extent.causes = examination.causes()
        tested |= examination.cut_sites
    for name, site in probe.layout.likelihoods.items():
        rows = site.shape[0] if site.shape else 0
        if name in tested or rows < 2:
            continue
        if site.is_tied or any(rows in array.shape for array in probe.arrays(name)):  # so its rows are not all alike
            verdict.extents.append(Extent({}, 0, causes={name: "untold"}))
    verdict.groups = examine_levels(probe, verdict)


def examine_again(probe: Probe, verdict: Verdict, record: FitRecord) -> None:
    """Repeat the test of rows on the probe's new data, and add what it finds to the fit's verdict, in place.

    New rows can show a link that the fitted rows hid. For example, a body that fills gaps with a column's mean has rows
    that are apart as long as there is no gap. A fit with no verdict on the later axes of its outcomes also gets one
    here.
    """
    for extent in verdict.extents:
        if not extent.is_rows or not extent.members:
            continue
        on_new_rows = _on_new_rows(probe, extent, record)
        if not on_new_rows.size:
            continue
        examination = _Examination(probe, verdict, on_new_rows)
        extent.dims = extent.dims or examination.row_labels()
        causes = examination.causes()
        # A key that was apart in the fit is no series, so a new link comes from a statistic and is never "in order".
        # A fit of one row is no evidence of that.
        were_apart = record.signatures.keys() - extent.causes.keys() if extent.size != 1 else set()
        newly_linked = sorted(were_apart & causes.keys())
        extent.causes = worse(extent.causes, causes) | dict.fromkeys(newly_linked, "changes")
    if record.excerpt is None:  # a fit of format 3, which has no verdict on the later axes of its outcomes
        for extent in _extents(probe):
            if not extent.is_rows:
                examination = _Examination(probe, verdict, extent)
                verdict.extents.append(replace(extent, dims=examination.row_labels(), causes=examination.causes()))


def may_move_rows_across(probe: Probe, verdict: Verdict, key: str, ends: np.ndarray) -> bool:
    """Whether, for some `end` in `ends`, a key's first `end` rows change when the later rows are dropped.

    This catches a body that sorts its rows, which passes for "in order" if the first and the last stay in place. Only
    ends between blocks are tried, and at most `_MAX_ENDS` of them. The body may fail on too few rows, so one trial that
    runs is enough; but if none does, the test has not passed.
    """
    size = probe.layout.sites[site_of(key)].shape[0]
    ends = np.intersect1d(ends, block_starts(probe.layout, size))
    extents = [replace(extent, size=size) for extent in verdict.extents if extent.is_rows and key in extent.causes]
    chosen_ends = ends[:: 1 + len(ends) // _MAX_ENDS]
    cuts = [Cut(extent, np.arange(end)) for end in chosen_ends for extent in extents]
    has_run = False
    for cut in cuts:
        found = trial(probe, copy.deepcopy(verdict), probe.model, cut)
        if found and key in found.differing:
            return True
        has_run |= found is not None
    return bool(cuts) and not has_run


def _on_new_rows(probe: Probe, extent: Extent, record: FitRecord) -> Extent:
    """A copy of a fitted extent, with the size and the members that it has in the probe's new data.

    The size is the least count of an outcome's rows that is also a member's length. Failing that, it is the shortest
    member's length, or with no member left, the least count of rows. A fitted member stays if its length suits that
    size. An argument that the fit did not have joins if it has that length, but a fitted one that was no member never
    joins.
    """
    counts = row_counts(probe.layout)
    lengths = lengths_of(probe.model, extent)
    matching_counts = [count for count in counts if count in lengths.values()]
    size = min(matching_counts or list(lengths.values()) or counts, default=0)
    members = {name: axes for name, axes in members_of(probe.model, size).items() if name not in record.arguments}
    for name, length in lengths.items():
        is_multiple = extent.has_companions and size and length % size == 0  # several entries for each row
        if length == size or is_multiple:
            members[name] = extent.members[name]
    return replace(extent, members=members, size=size)


def worse(causes: Causes, others: Causes) -> Causes:
    """Merge two sets of causes. For a key in both, `causes` wins, unless its cause is the mildest, "in order"."""
    outweighing = {key: cause for key, cause in others.items() if causes.get(key) == "in order"}
    return others | causes | outweighing


def _extents(probe: Probe) -> list[Extent]:
    """An extent for each length of the outcomes' rows, and then of their later axes, up to `_MAX_EXTENTS`.

    If no argument is as long as an outcome, as after a lag or a filter, the longest arguments are taken for its rows.
    """
    model = with_orders(probe.model, dict.fromkeys(probe.layout.dimensions, "given"))
    longest = max((shape[0] for shape in arguments.shapes(model).values()), default=0)
    counts = [size if size == 1 or members_of(model, size) else longest for size in row_counts(probe.layout)]
    later = [size for site in probe.layout.likelihoods.values() for size in site.shape[1:] if size > 1]
    extents = []
    for size in dict.fromkeys(counts + later):
        is_rows = size in counts
        members = members_of(model, size, is_rows)
        if size and members:
            extents.append(_with_needed_members(probe, model, Extent(members, size, is_rows)))
        if len(extents) == _MAX_EXTENTS:
            break
    return extents


def _with_needed_members(probe: Probe, model: Model, extent: Extent) -> Extent:
    """Settle the arguments whose size may match the extent's only by chance, and return the extent, changed in place.

    An array that gives a parameter its shape through `like` stops being a member if the body runs without cutting it.
    If the body cannot run with just the members cut, the extent gets *companions* that are cut too: each integer that
    equals its size, and each array whose length is a multiple of its size.
    """
    size = extent.size
    variables = arguments.variables(model)
    extent.counts = [name for name, value in variables.items() if type(value) is int and value == size]
    if size == 1:
        return extent

    def can_be_cut(extent: Extent) -> bool:
        """Whether the body runs on the first blocks, which copies little, or else on all but the last."""
        starts = block_starts(probe.layout, size)
        ends = dict.fromkeys([starts[min(MAX_ROWS, len(starts) - 1)], starts[-1]])
        return any(runs(with_cuts(model, [Cut(extent, np.arange(end))])) for end in ends)

    templates = {id(site.like) for site in probe.layout.sites.values()}
    data = {name: axes for name, axes in extent.members.items() if id(variables[name]) not in templates}
    if 0 < len(data) < len(extent.members) and can_be_cut(replace(extent, members=data)):
        extent.members = data
    lengths = {name: shape[0] for name, shape in arguments.shapes(model).items()}
    multiples = {name: [0] for name, length in lengths.items() if length > size and length % size == 0}
    if (multiples or extent.counts) and not can_be_cut(extent):
        extent.has_companions = True
        extent.members |= multiples
    return extent


class _Examination:
    """Runs the trials of one extent, and notes in the verdict what they show of parameters and dimensions."""

    def __init__(self, base: Probe, verdict: Verdict, extent: Extent) -> None:
        self._base = base
        self._verdict = verdict
        self._extent = extent
        self._starts = block_starts(base.layout, extent.size)
        self._block_count = len(self._starts)
        self.cut_sites: set[str] = set()  # the sites that were seen to run along the extent

    def causes(self) -> Causes:
        """The cause of each key whose rows are not apart."""
        if self._block_count == 1:
            return self._causes_of_one_row()
        linked = self._not_apart()
        causes: Causes = dict.fromkeys(sorted(linked), "in order")
        if linked:
            causes |= self._not_in_order(linked)
        moved = self._moved_by_outliers(linked.union(self._extent.causes))
        return causes | dict.fromkeys(sorted(moved), "changes")

    def row_labels(self) -> list[str]:
        """The dimensions whose labels name the rows, found by a trial without the first block.

        Such a dimension loses its first label in that trial. One that gets shorter but keeps its first label, as 0, 1,
        2 becomes 0, 1, only counts the rows. It is not returned, and is added to `verdict.numbered`.
        """
        whole = self._base.layout.dimensions
        sizes = {self._extent.size, self._block_count, *row_counts(self._base.layout)}
        dims = [dim for dim in whole.labels if len(whole[dim].listed) in sizes]
        if not dims or self._block_count == 1:
            return []
        without_first = self._trial(self._blocks(1, self._block_count), Verdict())
        if without_first is None:
            return []
        named = []
        for dim in dims:
            labels = whole[dim].listed
            later_labels = without_first.probe.layout.dimensions.get(dim, whole[dim]).listed
            if not 0 < len(later_labels) < len(labels):
                continue
            if later_labels[0] != labels[0]:
                named.append(dim)
            elif dim not in self._verdict.numbered:
                self._verdict.numbered.append(dim)
        return named

    def _blocks(self, first: int, last: int) -> np.ndarray:
        """The rows of the blocks from `first` up to but not including `last`, which is capped at `MAX_ROWS`."""
        ends = np.append(self._starts, self._extent.size)
        return np.arange(ends[first], ends[min(last, MAX_ROWS)])

    def _trial(self, rows: np.ndarray, verdict: Verdict | None = None) -> Trial | None:
        """The trial on these rows, or None if the body fails. Each site that changes shape is added to `cut_sites`.

        A trial writes its findings on parameters into a verdict. Pass an empty `verdict` to keep them out of the real
        one.
        """
        found = trial(self._base, verdict or self._verdict, self._base.model, Cut(self._extent, rows))
        if found:
            sites = found.probe.layout.sites
            for name, site in self._base.layout.sites.items():
                if sites.get(name, site).shape != site.shape:
                    self.cut_sites.add(name)
        return found

    def _not_apart(self) -> set[str]:
        """The linked keys: those that come out differently on an even spread of rows, or on a single row.

        A site whose event ties its entries together, such as a series, is linked if a trial shortens that event. If the
        body fails on any trial, every key that may run along the rows is taken to be linked.
        """
        size = self._extent.size
        spread = np.unique(np.linspace(1, size - 1, min(size // 2, MAX_ROWS)).astype(int))
        trials = [self._trial(spread)] if len(spread) > 1 else []
        for row in _telling_rows(self._base, size):
            trials += self._trials_of_row(row)
        if None in trials:
            return self._keys_along_rows()
        linked = set()
        whole = self._base.layout.sites
        for found in filter(None, trials):
            linked |= found.differing
            for name, site in found.probe.layout.of_kind("param", "observe").items():
                if site.is_tied and site.event_shape != whole.get(name, site).event_shape:
                    linked.add(name)
        return linked

    def _trials_of_row(self, row: int) -> list[Trial | None]:
        """The trial of a row alone. If the body fails on that, the trials of the row with each of two partners.

        A body may need several rows, as for the spread of a prior. Where a pair fails too, most of the rows are tried.
        """
        size = self._extent.size
        alone = self._trial(np.array([row]))
        if alone or size <= 2:
            return [alone]
        first = 1 if row == size - 1 else 0
        with_most = np.union1d([row], first + np.arange(min(size, MAX_ROWS) - 1))
        # One partner could equal a statistic by chance, so two are tried.
        pairs = [np.union1d([row], [(row + step) % size]) for step in (1, size // 2)]
        return [self._trial(pair) or self._trial(with_most) for pair in pairs]

    def _keys_along_rows(self) -> set[str]:
        """The keys whose sites have an axis of the extent's length. If no outcome is among those, every key."""
        layout = self._base.layout
        sizes = {self._extent.size, self._block_count, *lengths_of(self._base.model, self._extent).values()}
        keys = self._base.keys([name for name in self._base.values if layout.sites[name].shape])
        along = {key for key in keys if sizes.intersection(layout.sites[site_of(key)].shape)}
        return along if along.intersection(layout.likelihoods) else set(keys)

    def _not_in_order(self, linked: set[str]) -> Causes:
        """The causes that are worse than "in order", found by trials without the last block and on the first alone.

        If the body fails without the last block, all the `linked` keys get "raises". If it makes its own codes, they
        all get "changes". Otherwise the keys that differ in either trial get "changes".
        """
        most = self._trial(self._blocks(0, self._block_count - 1))
        if most is None:
            return dict.fromkeys(linked, "raises")
        first = self._trial(self._blocks(0, 1)) or most  # a lag may need more rows than one
        changed = linked if self._makes_codes() else most.differing | first.differing
        return dict.fromkeys(changed, "changes")

    def _makes_codes(self) -> bool:
        """Whether the body numbers a column's values itself, as in `effect[pd.factorize(group)[0]]`, or makes dummies.

        Codes in order of appearance stay the same without the last rows, so they would pass for "in order". To expose
        them, a trial drops every row that has the first row's code, and the other rows then get new codes or the body
        fails.
        """
        import pandas as pd

        size = self._extent.size
        of_columns = [pd.factorize(column)[0] for column in _sortable_columns(self._base, size)]
        of_index = [codes for dimension in self._base.layout.dimensions.values() for codes in dimension.codes]
        for codes in lookup_codes(self._base.layout, size):
            groups_rows_as_a_column_does = _is_among(pd.factorize(codes)[0], of_columns)
            is_from_ppl_index = _is_among(codes, of_index)
            if groups_rows_as_a_column_does and not is_from_ppl_index and 1 < len(np.unique(codes)) < size:
                later = np.flatnonzero(codes != codes[0])[:MAX_ROWS]
                part = trial(self._base, self._verdict, self._base.model, Cut(self._extent, later))
                if not part or not _is_among(codes[later], lookup_codes(part.probe.layout, len(later))):
                    return True
        # `FIRST` marks a parameter that shrank in a trial by another count than the rows did, as with fewer dummies.
        return any(FIRST in axes for axes in self._verdict.follows.values())

    def _moved_by_outliers(self, linked: set[str]) -> set[str]:
        """The keys whose other rows change when the last block is made an outlier, far above them or far below.

        Each outlier is then also tried alone, and a key that changes there counts too, unless it is known to be
        `linked`. Long data is first cut to `MAX_ROWS` blocks.
        """
        base = self._base
        extent = self._extent
        starts = self._starts
        first_blocks = self._trial(self._blocks(0, MAX_ROWS)) if self._block_count > MAX_ROWS else None
        if first_blocks:
            base = first_blocks.probe
            extent = replace(extent, size=starts[MAX_ROWS])
            starts = starts[:MAX_ROWS]
        last_block = Cut(extent, np.arange(starts[-1], extent.size))
        moved = set()
        for is_above in (True, False):
            for far in outlying_trials(base, self._verdict, extent, starts[-1], is_above):
                moved |= far.differing
                if base.slack and not is_above:
                    continue  # the body has a solver, such as odeint, which gives no true value back in time
                if alone := trial(far.probe, self._verdict, far.probe.model, last_block):
                    moved |= alone.differing - linked
        return moved

    def _causes_of_one_row(self) -> Causes:
        """The causes for data of one row, found by examining that row doubled. If the body fails on that, none."""
        doubled = self._trial(np.zeros(2, int), Verdict())
        if doubled is None:
            return {}
        return _Examination(doubled.probe, self._verdict, replace(self._extent, size=2)).causes()


def _is_among(codes: np.ndarray, others: list[np.ndarray]) -> bool:
    return any(np.array_equal(codes, each) for each in others)


def _sortable_columns(probe: Probe, size: int) -> list[np.ndarray]:
    """The vectors of this size that hold numbers, times or texts, and not lists or objects."""
    import pandas as pd

    columns = arguments.vectors_of(probe.model, size)[:MAX_ROWS]
    return [each for each in columns if not pd.api.types.infer_dtype(each).startswith(("mixed", "unknown", "complex"))]


def _telling_rows(probe: Probe, size: int) -> list[int]:
    """Up to `_MAX_SINGLES` rows to try alone, chosen so that a column's statistic is likely to differ on one of them.

    The candidates are an even spread of rows and each column's first gap. Rows are picked greedily to meet these
    wishes, where some candidate can: a row other than the first, a row other than the last, and for each column a gap,
    a value above the least, one below the greatest, and one that differs from the first row's. This is a heuristic, and
    can miss.
    """
    import pandas as pd

    columns = _sortable_columns(probe, size)
    first_gaps = [pd.isna(column).argmax() for column in columns]
    candidates = np.unique([*np.linspace(0, size - 1, MAX_ROWS).astype(int), *first_gaps])
    wishes = [candidates > 0, candidates < size - 1]
    for column in columns:
        ranks, _ = pd.factorize(column[candidates], sort=True)  # a gap gets −1
        wishes += [ranks < 0, ranks > 0, ranks < ranks.max(), ranks != ranks[0]]
    would_meet = np.array(wishes)  # by wish that is still open, and by candidate
    chosen: list[int] = []
    while would_meet.any() and len(chosen) < _MAX_SINGLES:
        best = would_meet.sum(0).argmax()
        chosen.append(int(candidates[best]))
        is_met = would_meet[:, best]
        would_meet = would_meet[~is_met]
    return chosen
