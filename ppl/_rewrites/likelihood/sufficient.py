"""Merge the rows that share a distribution, but for a known exposure, by their sufficient statistics.

A family declares its log density as a sum of *parts*, which are its reductions. A *cell* is the rows with equal
arguments in one part. An *exposure* is a known factor of a rate, such as `hours` in `Poisson(hours * rate)`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl._graph.expression import Expression, Values
from ppl._graph.rows import RowFunction
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._speedups.blocks import RowSum
from ppl._speedups.cells import Cells
from ppl.distributions._base import Reduction, Sufficient


class _Grouped(NamedTuple):
    """One part of a family's reduction, and the cells in which its arguments are equal."""

    part: Sufficient
    arguments: list[Expression]
    exposure: np.ndarray
    function: RowFunction
    cells: Cells | None  # None if too few rows would merge


class SufficientStatistics(LikelihoodRewrite):
    name = "sufficient statistics"

    def total(self, site: LargeSite) -> Total | None:
        return total_of_parts(site, site.reductions, must_merge=True)


def total_of_parts(site: LargeSite, reductions: Sequence[Reduction], *, must_merge: bool) -> Total | None:
    """The sum of the parts that have sufficient statistics. Each is summed over its cells, or else over the rows.

    It is None if a part's rows read each other or cannot run in blocks, or with `must_merge` if no part has cells.
    """
    parts = []
    for reduction in reductions:
        if isinstance(reduction, Sufficient):
            grouped = _grouped(site, reduction)
            if grouped is None:
                return None
            parts.append(grouped)
    if must_merge and not any(part.cells for part in parts):
        return None
    sums = []
    constants = []
    for grouped in parts:
        constant, *statistics = grouped.part.statistics(grouped.exposure)
        summed = _summed(site, grouped, statistics)
        if summed is None:
            return None
        sums.append(summed)
        constants.append(constant)
    cells = max((part.cells.count if part.cells else site.rows.size for part in parts), default=0)
    return Total(sums, site.constant(sum(constants)), cells)


def _grouped(site: LargeSite, part: Sufficient) -> _Grouped | None:
    """The part with its cells, once any known exposure is taken out of its first argument.

    It is None if the rows read each other or have unknowns of their own.
    """
    arguments = list(map(Expression.at, part.arguments))
    exposure = np.ones(())
    if part.exposure == "rate":
        exposure, arguments[0] = site.without_factor(part.arguments[0])
    elif part.exposure == "log":
        offset, arguments[0] = site.without_offset(part.arguments[0])
        exposure = np.exp(offset)
    function = site.function(arguments)
    if function is None:
        return None
    return _Grouped(part, arguments, exposure, function, site.cells(function, site.rows.size / GAIN / part.cost))


def _summed(site: LargeSite, grouped: _Grouped, statistics: Sequence[np.ndarray]) -> RowSum | None:
    """The sum of a part's log density over its cells, from each row's statistics."""
    part, arguments, _, function, cells = grouped
    weights = np.broadcast_to(site.weights, site.shape)
    totals = []
    for statistic in statistics:
        further_axes = (1,) * (np.ndim(statistic) - weights.ndim)
        weighted = weights.reshape(weights.shape + further_axes) * statistic
        totals.append(cells.total(weighted) if cells else weighted)

    def terms(values: Values, *totals: Array) -> Array:
        return part.log_density(*(argument.of(values) for argument in arguments), *totals)

    return site.summed(function, terms, totals, cells)
