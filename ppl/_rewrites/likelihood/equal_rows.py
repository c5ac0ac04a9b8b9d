"""Merge the rows whose data and outcomes are all equal into one, with a weight."""

import numpy as np

from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite


class EqualRows(LikelihoodRewrite):
    name = "equal rows"

    def total(self, site: LargeSite) -> Total | None:
        rows = site.rows
        function = rows.function(site.terms)
        if function is None or (cells := site.cells(function, rows.size / GAIN)) is None:
            return None
        weights = np.moveaxis(np.broadcast_to(site.weights, site.shape), rows.axis(site.terms) or 0, 0)
        summed = site.summed(function, site.weighted, [cells.total(weights)], cells)
        return summed and Total([summed], cells=cells.count)
