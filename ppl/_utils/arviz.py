"""All that differs between ArviZ 1 and ArviZ 0.23, which is what Python 3.11 installs.

ArviZ is imported only when it is needed, since that takes a second.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def is_version_1() -> bool:
    """Whether ArviZ has data trees, nested R-hat and a class for each kind of ELPD."""
    import arviz

    return not arviz.__version__.startswith("0.")


def container(groups: Mapping[str, "Dataset"], attrs: Mapping[str, object] | None) -> Any:
    """The object that ArviZ takes for a fit: an `xarray.DataTree`, or under ArviZ 0.23 an `InferenceData`."""
    import arviz
    import xarray

    if is_version_1():
        return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **groups})
    return arviz.InferenceData(attrs=dict(attrs or {}), warn_on_custom_groups=False, save_warmup=True, **groups)


def pareto_smoothed(log_weights: np.ndarray, efficiency: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """The smoothed log weights along the last axis, whose weights sum to 1, and their Pareto k.

    `efficiency` is the effective sample size of the draws over their count.
    """
    import arviz

    if not is_version_1():
        return arviz.psislw(log_weights, efficiency)
    from arviz_stats.base import array_stats

    return array_stats.psislw(-log_weights, efficiency)  # it takes log likelihoods, and negates them


def elpd_object(
    kind: Literal["loo", "kfold", "lfo"], elpd: "DataArray", penalty: "DataArray", fields: Mapping[str, object]
) -> object:
    """ArviZ's result of this kind, with the standard error that ArviZ gives it.

    `elpd` is each row's score, and `penalty` its share of the effective number of parameters. The other `fields` are
    named as in ArviZ 1.
    """
    import arviz

    ddof = 1 if kind == "loo" and is_version_1() else 0  # its other estimators divide the variance by n
    with np.errstate(invalid="ignore"):  # a score may be −∞
        standard_error = float(np.sqrt(elpd.size * elpd.values.var(ddof=ddof)))
    total = float(elpd.values.sum())
    total_penalty = float(penalty.values.sum())

    if is_version_1():
        from arviz_stats.utils import ELPDDataLFO, ELPDDataLOO, ELPDDataLOOKFold

        result_type = {"loo": ELPDDataLOO, "kfold": ELPDDataLOOKFold, "lfo": ELPDDataLFO}[kind]
        return result_type(
            elpd=total,
            se=standard_error,
            p=total_penalty,
            n_data_points=elpd.size,
            scale="log",
            elpd_i=elpd.rename("elpd_i"),
            **{f"p_{kind}_i": penalty, "good_k": None, **fields},
        )

    # ArviZ 0.23 compares only LOO and WAIC, and prints the first three entries by their position.
    entries = {
        "elpd_loo": total,
        "se": standard_error,
        "p_loo": total_penalty,
        "n_samples": fields["n_samples"],
        "n_data_points": elpd.size,
        "warning": fields["warning"],
        "loo_i": elpd.rename("loo_i"),
        "scale": "log",
        **{name: fields[name] for name in ("pareto_k", "good_k") if name in fields},
    }
    return arviz.ELPDData(data=list(entries.values()), index=list(entries))
