"""The weighted average over the rows of a site, within each level of a column.

The *test of rows* is made when a model is fitted: it runs the body again on some of the rows, and its *verdict* says
which sites have rows that depend on other rows.
"""

import math

import numpy as np
import scipy

from ppl._language.interpreter import Site, along_first
from ppl._language.layout import Layout
from ppl._matching.matching import Matched
from ppl._matching.rows import may_move_rows_across
from ppl._prediction.effects.column import ModelInput
from ppl._utils.errors import ModelError, at, first, some
from ppl._utils.labels import as_labels, positions


class RowAverage:
    """Averages arrays of a site's shape along their first axis, within each group of rows. Other axes stay.

    `weights` has the site's shape. `groups` has a code for each row, from 0 up with none skipped. A *cell* is one
    average: a group, and a position along the other axes.
    """

    def __init__(self, weights: np.ndarray, groups: np.ndarray) -> None:
        self.weights = weights
        self.groups = groups
        self.shape = (groups.max() + 1, *weights.shape[1:])
        width = math.prod(weights.shape[1:])
        cells = (groups[:, None] * width + np.arange(width)).ravel()
        totals = np.bincount(cells, weights.ravel())
        self.has_empty_cell = bool((totals == 0).any())
        entries = np.flatnonzero(weights)  # what has no weight may be NaN
        shares = weights.ravel()[entries] / totals[cells[entries]]
        self._matrix = scipy.sparse.csr_array((shares, (cells[entries], entries)), (len(totals), weights.size))

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """(draws, rows, …) to (draws, groups, …). A categorical outcome has one more axis, for its classes."""
        classes = batch.shape[1 + self.weights.ndim :]
        by_entry = batch.reshape(len(batch), self.weights.size, -1).swapaxes(0, 1)
        by_cell = self._matrix @ by_entry.reshape(self.weights.size, -1)
        by_draw = by_cell.reshape(len(by_cell), len(batch), -1).swapaxes(0, 1)
        return by_draw.reshape(len(batch), *self.shape, *classes)


def row_average(matched: Matched, site: Site, by: ModelInput | None) -> RowAverage:
    """The average over a site's rows, in which each counts as often as its frequency weight says."""
    layout = matched.layout
    if not math.prod(site.shape):
        raise ModelError(f"{site.where} has no rows to average over; call the model with some")
    if site.dims and layout.dimensions[site.dims[0]].given is not None:  # the data's own levels, if they are others
        raise ModelError(
            f'{site.where} has a row for each fitted "{site.dims[0]}", and the data lists other levels; pass every '
            "fitted level, in the fitted order, and mark those of interest in a column for by="
        )
    weights = np.broadcast_to(along_first(_frequencies(layout, site), len(site.shape)), site.shape)
    groups = np.zeros(site.shape[:1] or 1, int) if by is None else _groups(matched, site, by)
    average = RowAverage(weights, groups)
    if average.has_empty_cell:
        raise ModelError(f"{site.where}: all the rows of an average have the weight 0; leave those rows out")
    return average


def _frequencies(layout: Layout, site: Site) -> np.ndarray:
    """An outcome's own weights. A deterministic site takes those of the outcomes with as many rows, if they agree."""
    with_its_rows = [each for each in layout.likelihoods.values() if each.shape[:1] == site.shape[:1]]
    outcomes = [site] if site.kind == "observe" else with_its_rows
    if all(each.weights is None for each in outcomes):
        return np.ones(())
    weights, *others = (np.asarray(1 if each.weights is None else each.weights, float) for each in outcomes)
    are_shared = all(np.array_equal(weights, other) for other in others)
    if not are_shared or weights.shape != site.shape[: weights.ndim]:
        raise ModelError(
            f"{site.where} has the rows of {some([each.where for each in outcomes])}, but no one weight for each of "
            "its entries; name an outcome as var_name"
        )
    return weights


def _groups(matched: Matched, site: Site, by: ModelInput) -> np.ndarray:
    """Each row's index among the levels of `by`.

    It is refused unless `by` has a value for each row, and the site's rows are known to be in the order of `by`.
    """
    if not site.shape or by.values.shape != site.shape[:1]:
        raise ModelError(
            f"by={by.name!r} has the shape {by.values.shape}, but it needs one value for each row of {site.where}, "
            f"whose shape is {site.shape}; filter or reshape the table outside the model"
        )
    if not by.is_present.all():
        raise ModelError(
            f"by={by.name!r} is missing{at(first(~by.is_present))}; drop those rows, or give them a label such as "
            '"unknown"'
        )
    groups = positions(as_labels(by.values, by.name), by.levels)
    if not _keeps_order_of_rows(matched, site, groups):
        raise ModelError(
            f"the rows of {site.where} may not be in the order of by={by.name!r}, since the body sorts them or works "
            "something out from all of them; sort the table outside the model, and keep a statistic with ppl.constant"
        )
    return groups


def _keeps_order_of_rows(matched: Matched, site: Site, groups: np.ndarray) -> bool:
    """Whether the body is known to leave each row of a site in the group that the data gives it.

    The rows must not have been reordered by label, or depend on later rows. A sort can pass that test, so the body is
    also run on the rows up to a change of group, where it must give the same results as on all the rows.
    """
    comparison = matched.comparison
    assert comparison is not None
    # The test of rows gives no cause if each row depends on its own data alone, and "in order" if on earlier rows too.
    causes = {extent.causes.get(site.name) for extent in comparison.verdict.extents if extent.is_rows}
    with_its_rows = [each for each in matched.layout.sites.values() if each.shape[:1] == site.shape[:1]]
    were_aligned_by_label = any(0 in each.moved for each in with_its_rows)  # which reorders their first axis
    if were_aligned_by_label or not causes <= {None, "in order"}:
        return False
    ends_of_runs = 1 + np.flatnonzero(np.diff(groups))
    return not may_move_rows_across(comparison.probe, comparison.verdict, site.name, ends_of_runs)
