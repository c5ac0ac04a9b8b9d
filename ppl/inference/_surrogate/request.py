"""Decide whether a regression gets a surrogate, and about which point.

A *surrogate* is a quadratic in place of the log likelihood. A point is a vector of *features*: the coefficients, and
then values such as a dispersion that every row reads. A *position* is in the sampler's own coordinates.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ppl._regression.regression import Regression
from ppl.inference._surrogate import costs
from ppl.inference._surrogate.kernels import RowKernels
from ppl.inference._surrogate.mode import Peak, common_mode, concave_mode, expanded_at
from ppl.inference._surrogate.passes import Passes
from ppl.inference._surrogate.quadratic import QuadraticLikelihood, Remainder, fitted

FeaturesAt = Callable[[np.ndarray], np.ndarray]  # from a position


class Wanted(NamedTuple):
    """A request for a surrogate: the `stored` one, or else one about `centre`, or else about the likelihood's mode."""

    bulk: Callable[[], np.ndarray]  # the positions that the chains' starts lead to on the exact density, in rows
    centre: np.ndarray | None = None
    stored: Mapping[str, np.ndarray] | None = None

    def may_pay(self, rows: int, numbers: int) -> bool:
        """Whether a site with so many rows, and so many numbers of data in all, is worth a closer look."""
        return bool(self.stored) or numbers + costs.TERM_COST * rows >= costs.MIN_WORK

    def fitted(self, regression: Regression, start: np.ndarray, features_at: FeaturesAt) -> Remainder | None:
        """The surrogate of a regression, if one suits and pays. A search for the mode may begin at `start`."""
        if not (self.stored or costs.pays(regression, len(start))):
            return None
        kernels = RowKernels(regression, shared=len(start) - regression.size)
        if not kernels.is_resizable:
            return None
        passes = Passes(regression, kernels)
        if self.stored:
            return Remainder(passes, QuadraticLikelihood(**self.stored))
        peak = self._peak(passes, start, features_at)
        return peak and fitted(passes, peak, is_recentred=self.centre is not None)

    def _peak(self, passes: Passes, start: np.ndarray, features_at: FeaturesAt) -> Peak | None:
        """The expansion to build the surrogate on, at `centre` or else at the likelihood's mode; or None.

        A likelihood that is not concave may have several modes. Then every chain's start must lead to the bulk of this
        expansion, or there is no surrogate.
        """
        given = None
        if self.centre is not None:
            rough = expanded_at(passes, self.centre)  # which sets the steps of the next one's differences
            given = expanded_at(passes, self.centre, rough)
        if passes.kernels.is_concave:
            return concave_mode(passes, start) if self.centre is None else given
        bulk = np.array([features_at(position) for position in self.bulk()])
        if self.centre is None:
            return common_mode(passes, bulk)
        return given if given and all(map(given.holds, bulk)) else None
