"""Parameters that are there for the sampler's sake, and that a fit states in other terms."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

Report = Callable[["Dataset"], Mapping[str, "DataArray"]]


class Restatement(NamedTuple):
    """How a fit stores other variables in place of a parameter, and how it gets that parameter back from them.

    For example, a sampler may move the coefficients of orthonormal columns, while the fit holds the coefficients
    of the user's own columns.

    Attributes:
        sources: the variables that the fit holds in its place, and from which it is recovered.
        recover: the parameter's draws, given those of each source as positional arguments, in order. All have chain
            and draw as their first axes.
        report: makes the sources from a group of draws, unless they are deterministic sites.
    """

    sources: tuple[str, ...]
    recover: Callable[..., np.ndarray]
    report: Report | None = None
