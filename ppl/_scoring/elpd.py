"""ArviZ's object for an expected log predictive density, from its terms."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ppl._arviz import elpd_object
from ppl._fit.fit import dataset
from ppl._fit.pairing import without_missing
from ppl._model.layout import Layout

if TYPE_CHECKING:
    from xarray import DataArray


def good_k(draws: int) -> float:
    """The largest Pareto k at which importance sampling from so many draws can be trusted (Vehtari et al. 2024)."""
    return min(1 - 1 / math.log10(max(draws, 11)), 0.7)


def by_row(values: np.ndarray, name: str, dropped: np.ndarray, layout: Layout) -> "DataArray":
    """Numbers for the terms of a site that are not dropped, labelled as in `log_likelihood`."""
    terms = np.zeros(dropped.shape)
    terms[~dropped] = values
    labelled = dataset({name: terms[None, None]}, layout)
    labelled = without_missing(labelled, name, dropped, layout) if dropped.any() else labelled
    return labelled[name].isel(chain=0, draw=0, drop=True)


def elpd_data(
    elpd: "DataArray",
    penalty: "DataArray",
    draws: int,
    has_doubts: bool,
    *,
    folds: int = 0,
    pareto_k: "DataArray | None" = None,
) -> object:
    """The result of LOO if it has Pareto k values, and else that of K-fold."""
    common = {"n_samples": draws, "n_data_points": elpd.size, "warning": has_doubts}
    smoothed = {} if pareto_k is None else {"pareto_k": pareto_k, "good_k": good_k(draws)}
    return elpd_object(elpd, penalty, common, smoothed, folds)
