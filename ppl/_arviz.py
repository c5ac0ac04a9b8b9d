"""All that differs between ArviZ 1 and ArviZ 0.23, which is what Python 3.11 installs. Each imports it when called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def is_version_1() -> bool:
    """Whether ArviZ has data trees, nested R-hat and moment matching."""
    import arviz

    return not arviz.__version__.startswith("0.")


def container(groups: Mapping[str, "Dataset"], attrs: Mapping[str, Any] | None) -> Any:
    """The object that ArviZ takes for a fit."""
    import arviz
    import xarray

    if is_version_1():
        return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **groups})
    return arviz.InferenceData(attrs=dict(attrs or {}), warn_on_custom_groups=False, save_warmup=True, **groups)


def pareto_smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The smoothed log weights, and their Pareto k."""
    import arviz

    if not is_version_1():
        return arviz.psislw(log_weights)
    from arviz_stats.base import array_stats

    return array_stats.psislw(-log_weights)  # it takes log likelihoods, whose negatives are its log weights


def elpd_object(
    elpd: "DataArray", penalty: "DataArray", common: Mapping[str, Any], smoothed: Mapping[str, Any], folds: int
) -> object:
    """The result of LOO if `smoothed` has its Pareto k values, and else that of K-fold."""
    import arviz

    total, error, p = float(elpd.sum()), float(np.sqrt(elpd.size * elpd.var())), float(penalty.sum())
    if not is_version_1():  # which knows no other kind to compare than LOO and WAIC
        fields = {"elpd_loo": total, "se": error, "p_loo": p, **common, "loo_i": elpd.rename("loo_i")}
        fields |= {"scale": "log", **smoothed}
        return arviz.ELPDData(data=list(fields.values()), index=list(fields))
    from arviz_stats.utils import ELPDDataLOO, ELPDDataLOOKFold

    fields = {**common, "elpd": total, "se": error, "p": p, "scale": "log", "elpd_i": elpd.rename("elpd_i")}
    if smoothed:
        return ELPDDataLOO(**fields, **smoothed, p_loo_i=penalty)
    return ELPDDataLOOKFold(**fields, good_k=None, p_kfold_i=penalty, n_folds=folds)  # type: ignore[arg-type]
