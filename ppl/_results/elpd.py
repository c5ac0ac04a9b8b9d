"""ArviZ's object for an expected log predictive density, from its terms."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl._modeling.layout import Layout
from ppl._results.fit import dataset
from ppl._results.pairing import without_missing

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
    """That of LOO if it has Pareto k values, and else that of K-fold."""
    import arviz

    total, error, p = float(elpd.sum()), math.sqrt(elpd.size * float(elpd.var())), float(penalty.sum())
    common: dict[str, Any] = {"n_samples": draws, "n_data_points": elpd.size, "warning": has_doubts}
    smoothed: dict[str, Any] = {} if pareto_k is None else {"pareto_k": pareto_k, "good_k": good_k(draws)}
    if arviz.__version__.startswith("0."):  # which knows no other kind to compare than LOO and WAIC
        fields = {"elpd_loo": total, "se": error, "p_loo": p, **common, "loo_i": elpd.rename("loo_i")}
        fields |= {"scale": "log", **smoothed}
        return arviz.ELPDData(data=list(fields.values()), index=list(fields))
    from arviz_stats.utils import ELPDDataLOO, ELPDDataLOOKFold

    common |= {"elpd": total, "se": error, "p": p, "scale": "log", "elpd_i": elpd.rename("elpd_i")}
    if pareto_k is None:
        return ELPDDataLOOKFold(**common, good_k=None, p_kfold_i=penalty, n_folds=folds)  # type: ignore[arg-type]
    return ELPDDataLOO(**common, **smoothed, p_loo_i=penalty)
