"""Merge the rows that share a distribution, but for a known exposure, by their sufficient statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ppl._graph.expression import Expression, Values
from ppl._graph.rows import RowFunction
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._speedups.blocks import RowSum
from ppl._speedups.cells import Cells
from ppl.distributions._base import Sufficient


class _Grouped(NamedTuple):
    """One part of a family's reduction, and the cells in which its arguments are equal."""

    part: Sufficient
    arguments: list[Expression]
    exposure: Any
    function: RowFunction
    cells: Cells | None


class SufficientStatistics(LikelihoodRewrite):
    name = "sufficient statistics"

    def total(self, site: LargeSite) -> Total | None:
        return total_of_parts(site, [part for part in site.reductions if isinstance(part, Sufficient)], must_merge=True)


def total_of_parts(site: LargeSite, reductions: Sequence[Any], *, must_merge: bool) -> Total | None:
    """The sum of some parts of a family's reduction, each by its own cells if it has any."""
    found = [_grouped(site, part) for part in reductions]
    parts = [part for part in found if part]
    if len(parts) < len(found) or (must_merge and not any(part.cells for part in parts)):
        return None
    summed = [_summed(site, part) for part in parts]
    sums = [each for each, _ in summed if each]
    cells = max((part.cells.count if part.cells else site.rows.size for part in parts), default=0)
    return (
        Total(sums, site.constant(sum(constant for _, constant in summed)), cells) if len(sums) == len(parts) else None
    )


def _grouped(site: LargeSite, part: Sufficient) -> _Grouped | None:
    arguments, exposure = list(map(Expression.at, part.arguments)), 1.0
    if part.exposure == "rate":
        exposure, arguments[0] = site.without_factor(part.arguments[0])
    elif part.exposure == "log":
        offset, arguments[0] = site.without_offset(part.arguments[0])
        exposure = np.exp(offset)
    if (function := site.function(arguments)) is None:
        return None
    return _Grouped(part, arguments, exposure, function, site.cells(function, site.rows.size / GAIN / part.cost))


def _summed(site: LargeSite, grouped: _Grouped) -> tuple[RowSum | None, Any]:
    """The sum over the cells, and by row the part of the density that is constant."""
    part, arguments, exposure, function, cells = grouped
    constant, *statistics = part.statistics(exposure)
    weights = np.broadcast_to(site.weights, site.shape)
    by_row = (weights.reshape(weights.shape + (1,) * (np.ndim(each) - weights.ndim)) * each for each in statistics)
    totals = [cells.total(each) if cells else each for each in by_row]

    def terms(values: Values, *totals: Array) -> Array:
        return part.log_density(*(argument.of(values) for argument in arguments), *totals)

    return site.summed(function, terms, totals, cells), constant
