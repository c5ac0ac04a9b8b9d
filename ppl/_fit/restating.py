"""A fit holds what a user would report. The parameters behind that are worked out again when they are needed.

So its draws do not depend on constants that only shape a prior, and fits to several tables can be joined by chain.
Any other constant gives the draws their meaning, so each chain carries a checksum of those.
"""

import zlib
from typing import TYPE_CHECKING

import numpy as np

from ppl._errors import ModelError
from ppl._fit.fit import SAMPLE, axes
from ppl._model.layout import Layout
from ppl._model.restatement import Restatement

if TYPE_CHECKING:
    from xarray import Dataset

_CHECKSUM = "constants_checksum"


def _restatements(layout: Layout) -> dict[str, Restatement]:
    return {name: site.restatement for name, site in layout.of_kind("param").items() if site.restatement}


def as_reported(draws: "Dataset", layout: Layout) -> "Dataset":
    """A group of draws, less each parameter that can be recovered from the rest."""
    restatements = _restatements(layout)
    for name, restatement in restatements.items():
        if restatement.report and name in draws:
            draws = draws.assign(restatement.report(draws))
    needless = [name for name, each in restatements.items() if name in draws and _has_all(draws, each.sources)]
    their_dims = {dim for name in needless for dim in draws[name].dims}
    draws = draws.drop_vars(needless)
    used_dims = {dim for variable in draws.values() for dim in variable.dims}
    return draws.drop_vars(their_dims - used_dims, errors="ignore")


def with_parameters(posterior: "Dataset", layout: Layout) -> "Dataset":
    """A posterior with the parameters that `as_reported` left out, in the terms of this layout's constants."""
    _require_same_constants(posterior)
    recovered = {}
    for name, restatement in _restatements(layout).items():
        if _has_all(posterior, restatement.sources):
            sources = [_in_site_order(posterior, source, layout) for source in restatement.sources]
            values = restatement.recover(*sources)
            recovered[name] = (*SAMPLE, *axes(name, values.ndim - len(SAMPLE), layout)), values
    return posterior.assign(recovered) if recovered else posterior


def _has_all(draws: "Dataset", names: tuple[str, ...]) -> bool:
    return all(name in draws and set(SAMPLE) <= set(draws[name].dims) for name in names)


def _in_site_order(posterior: "Dataset", name: str, layout: Layout) -> np.ndarray:
    dims = layout.sites[name].dims if name in layout.sites else None
    return posterior[name].transpose(*SAMPLE, *(dims or ()), ...).values.astype(float, copy=False)


def with_checksum(posterior: "Dataset", layout: Layout) -> "Dataset":
    """A posterior whose chains say which constants they were fitted with, if the model has any that matter."""
    constants = [site.value for site in layout.of_kind("constant").values() if not site.only_shapes_priors]
    if not constants:
        return posterior
    checksum = zlib.crc32(b"".join(np.asarray(value).tobytes() for value in constants))
    by_chain = np.full(posterior.sizes["chain"], checksum)
    return posterior.assign_coords({_CHECKSUM: ("chain", by_chain)}).assign_attrs({_CHECKSUM: checksum})


def _require_same_constants(posterior: "Dataset") -> None:
    """A join keeps the attributes of its first fit, as it does that fit's constants."""
    if _CHECKSUM not in posterior.coords:
        return
    by_chain = np.ravel(posterior[_CHECKSUM])
    if (by_chain != posterior.attrs.get(_CHECKSUM, by_chain[:1])).any():
        raise ModelError(
            "the fit joins chains that were fitted with other constants, such as the centre of scale(x) or the knots "
            "of a spline, so their draws mean different things; make this call with each fit, and join the results"
        )
