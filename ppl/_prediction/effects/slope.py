"""The step for an average slope by finite differences, since a body may do anything with its data in NumPy or pandas.

Steps are tried from large to small, until two in turn give each row the same derivative. So the column's units, its
origin and the curvature need not be known.

`what_if` evaluates the site that is averaged, with other values in the column.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._prediction.effects.averaging import RowAverage
from ppl._prediction.effects.what_if import WhatIf
from ppl._utils.errors import ModelError

_SHRINKAGE = math.e**2  # from each step to the next; irrational, so that no two are multiples of a curve's period
_RESOLVED = 1000  # the least step, in roundings of the column's largest value
_AGREED = 1e-5  # two steps that differ so little end the search; the smaller has about a fiftieth of that as its error
_USABLE = 1e-3  # what single precision can reach, and far below any posterior's spread
# The steps down and up from each value. One-sided ones are for a column that touches the end of what the body takes.
_DIRECTIONS = ((-1, 1), (0, 1), (-1, 0))


class FiniteDifference(NamedTuple):
    """The derivative is the difference between the results at `upper` and at `lower`, over `width`."""

    lower: np.ndarray
    upper: np.ndarray
    width: float


def finite_difference(what_if: WhatIf, average: RowAverage) -> FiniteDifference | None:
    """An accurate finite difference, or None if the site has no derivative in the column, as with a step function.

    Central differences are tried first, and then one-sided ones. The first kind that reaches `_USABLE` gives its best
    step.
    """
    for down, up in _DIRECTIONS:
        best = None
        least_error = _USABLE
        for difference, error in _judged_differences(what_if, average, down, up):
            if error <= least_error:
                best = difference
                least_error = error
            elif best is not None:  # rounding has taken over
                break
            if error <= _AGREED:
                break
        if best is not None:
            return best
    return None


def _judged_differences(
    what_if: WhatIf, average: RowAverage, down: int, up: int
) -> Iterator[tuple[FiniteDifference, float]]:
    """Yield ever smaller differences, each with an estimate of its error.

    The error is the relative change of the rows' derivatives from those of the step before. It stops early if the
    derivatives are all 0.
    """
    values = what_if.column.values.astype(float)
    previous = None
    for step in _steps(values):
        difference = FiniteDifference(values + down * step, values + up * step, (up - down) * step)
        derivatives = _derivatives(what_if, difference)
        if previous is not None and derivatives is not None:
            size = average(abs(derivatives)).sum()
            if size == 0:
                return
            yield difference, average(abs(derivatives - previous)).sum() / size
        previous = derivatives


def _steps(values: np.ndarray) -> Iterator[float]:
    """Ever smaller steps, from a small part of the column's range down to what floats resolve.

    Each is rounded so that adding it to the column's largest magnitude is exact.
    """
    finite = values[np.isfinite(values)]
    largest = float(abs(finite).max())
    scale = float(np.ptp(finite)) or largest or 1.0
    least = _RESOLVED * float(jnp.finfo(jnp.result_type(float)).eps) * max(largest, scale)
    step = scale / _SHRINKAGE**2
    while step > least:
        yield (largest + step) - largest
        step /= _SHRINKAGE


def _derivatives(what_if: WhatIf, difference: FiniteDifference) -> np.ndarray | None:
    """Each row's derivative at a few draws, or None if the body refuses the values, as a logarithm may."""
    try:
        lower = what_if.pilot(what_if.changed(difference.lower))
        upper = what_if.pilot(what_if.changed(difference.upper))
    except ModelError:
        return None
    return (upper - lower) / difference.width
