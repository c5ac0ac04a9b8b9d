"""Merge the rows whose data and outcomes are all equal into one, with a weight."""

from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite


class EqualRows(LikelihoodRewrite):
    name = "equal rows"

    def total(self, site: LargeSite) -> Total | None:
        """The weighted sum over one row of each cell, which is a group of equal rows.

        It is None if the rows cannot be computed apart, or if merging would not divide their number by `GAIN`.
        """
        function = site.rows.function(site.terms)
        if function is None:
            return None
        cells = site.cells(function, site.rows.size / GAIN)
        if cells is None:
            return None
        summed = site.summed(function, site.weighted, [cells.total(site.weights_by_row)], cells)
        return summed and Total([summed], cells=cells.count)
