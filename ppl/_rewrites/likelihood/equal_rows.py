"""Merge the rows whose data and outcomes are all equal into one, with a weight."""

from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite


class EqualRows(LikelihoodRewrite):
    name = "equal rows"

    def total(self, site: LargeSite) -> Total | None:
        function = site.rows.function(site.terms)
        if function is None:
            return None
        cells = site.cells(function, site.rows.size / GAIN)
        if cells is None:
            return None
        summed = site.summed(function, site.weighted, [cells.total(site.weights_by_row)], cells)
        return summed and Total([summed], cells=cells.count)
