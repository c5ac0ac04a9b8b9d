"""A fit holds what a user would report. The parameters behind that are worked out again when they are needed.

For example, a formula samples the coefficients of orthonormal columns, and the fit holds those of the user's columns.
Such a parameter has a `Restatement`, whose sources are the variables that the fit holds in its place.

A fit's draws then do not depend on constants that only shape a prior, so fits to several tables can be joined by chain.
Any other constant gives the draws their meaning, so each chain carries a checksum of those.
"""

import zlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import SAMPLE, axes
from ppl._language.layout import STORED, Layout
from ppl._language.restatement import Restatement
from ppl._trees import by_leaf
from ppl._utils.arrays import Numbers, as_float, broadcasts_to
from ppl._utils.errors import ModelError

if TYPE_CHECKING:
    from xarray import Dataset

_CHECKSUM = "constants_checksum"
_NEEDED = "needed_for_precision"  # the attribute of a parameter that stays beside its sources
_COMPARED_DRAWS = 100  # which give a spread to within a tenth
_OF_THE_SPREAD = 0.01  # the error allowed in a recovered parameter: less than that of the mean of 4,000 draws
_OF_THE_SIZE = 1e-6  # likewise, for one that does not vary: a few roundings of a float32


def _restatements(layout: Layout) -> dict[str, Restatement]:
    """The `Restatement` of each parameter that has one."""
    return {name: site.restatement for name, site in layout.of_kind("param").items() if site.restatement}


def reported_names(layout: Layout) -> dict[str, str]:
    """By parameter, the variable that a fit holds in its place, where that is no site, as with a smooth's values."""
    sources = {name: restatement.sources[0] for name, restatement in _restatements(layout).items()}
    return {name: source for name, source in sources.items() if source not in layout.sites}


def shown_names(names: Collection[str], layout: Layout) -> list[str]:
    """The variables that a fit of these sites holds."""
    reported = reported_names(layout)
    hidden = _restatements(layout).keys() - reported.keys()
    return [reported.get(name, name) for name in names if name not in hidden]


def restated_start(init: Mapping[str, Numbers], layout: Layout) -> dict[str, Numbers]:
    """A user's `init`, which names variables as a fit shows them, turned into values of the sampler's parameters.

    A parameter that `init` names directly keeps that value. Giving only some of a parameter's sources is refused.
    """
    reported = reported_names(layout).values()
    init = by_leaf(init, [*layout.of_kind(*STORED), *reported])
    start = {name: value for name, value in init.items() if name not in reported}
    for name, (sources, recover, _) in _restatements(layout).items():
        if name in init or init.keys().isdisjoint(sources):
            continue
        if not init.keys() >= set(sources):
            raise ModelError(f"init: {' and '.join(sources)} set a start only together; give both, or neither")
        draws = [_as_one_draw(init[source], source, layout) for source in sources]
        start[name] = recover(*draws)[0, 0]
    return start


def _as_one_draw(value: Numbers, name: str, layout: Layout) -> np.ndarray:
    """A user's start for a variable, as an array with a chain and a draw."""
    where = f"init: {name}"
    site = layout.sites.get(name)
    aligned = layout.dimensions.align(value, site.dims if site else None, where, is_parameter=True)
    array = as_float(aligned.value, where)
    shape = site.shape if site else array.shape
    if not (broadcasts_to(array.shape, shape) and np.isfinite(array).all()):
        raise ModelError(f"{where} must be finite numbers of the shape {shape}, as one draw of a fit is")
    return np.broadcast_to(array, (1, 1, *shape))


def as_reported(draws: "Dataset", layout: Layout) -> "Dataset":
    """A group of draws with the sources added, and without the parameters that can be recovered from them.

    A parameter that rounding would spoil in recovery stays, and is marked with the attribute `_NEEDED`.
    """
    restatements = {name: each for name, each in _restatements(layout).items() if name in draws}
    for restatement in restatements.values():
        if restatement.report:
            draws = draws.assign(restatement.report(draws))
    needless = []
    for name, restatement in restatements.items():
        if not _has_all(draws, restatement.sources):
            continue
        if _comes_back(draws, name, layout):
            needless.append(name)
        else:
            draws = draws.assign({name: draws[name].assign_attrs({_NEEDED: 1})})
    their_dims = {dim for name in needless for dim in draws[name].dims}
    draws = draws.drop_vars(needless)
    used_dims = {dim for variable in draws.values() for dim in variable.dims}
    return draws.drop_vars(their_dims - used_dims, errors="ignore")


def _comes_back(draws: "Dataset", name: str, layout: Layout) -> bool:
    """Whether a parameter can be recovered from its sources despite rounding, which may fail in float32."""
    if not draws[name].size:
        return True
    compared = draws.isel(chain=[0], draw=slice(_COMPARED_DRAWS))
    actual = _in_site_order(compared, name, layout)
    errors = abs(_recovered(compared, name, layout) - actual).mean((0, 1))
    allowed = _OF_THE_SPREAD * actual.std((0, 1)) + _OF_THE_SIZE * abs(actual).mean((0, 1))
    return bool((errors <= allowed).all())


def _recovered(draws: "Dataset", name: str, layout: Layout) -> np.ndarray:
    """A parameter's draws, worked out from those of its sources."""
    sources, recover, _ = _restatements(layout)[name]
    with np.errstate(all="ignore"):
        return recover(*(_in_site_order(draws, source, layout) for source in sources))


def with_parameters(posterior: "Dataset", layout: Layout) -> "Dataset":
    """A posterior with the parameters that `as_reported` left out, recovered with this layout's constants.

    A posterior that joins chains which were fitted with different constants is refused.
    """
    _require_same_constants(posterior)
    recovered = {}
    for name, restatement in _restatements(layout).items():
        was_kept = name in posterior and _NEEDED in posterior[name].attrs
        if _has_all(posterior, restatement.sources) and not was_kept:
            values = _recovered(posterior, name, layout)
            dims = SAMPLE + axes(name, values.ndim - len(SAMPLE), layout)
            recovered[name] = dims, values
    return posterior.assign(recovered) if recovered else posterior


def _has_all(draws: "Dataset", names: tuple[str, ...]) -> bool:
    """Whether a group has these variables by chain and draw."""
    return all(name in draws and set(SAMPLE) <= set(draws[name].dims) for name in names)


def _in_site_order(posterior: "Dataset", name: str, layout: Layout) -> np.ndarray:
    """A variable's draws by chain, draw and its site's own axes, however the user has transposed the fit."""
    dims = layout.sites[name].dims if name in layout.sites else None
    return posterior[name].transpose(*SAMPLE, *(dims or ()), ...).values.astype(float, copy=False)


def with_checksum(posterior: "Dataset", layout: Layout) -> "Dataset":
    """A posterior with a checksum of the model's constants on each chain, if any constants give the draws meaning."""
    # A parameter that stays in the fit has its meaning from the constants that shape its prior, too.
    all_matter = any(name in posterior for name in _restatements(layout))
    sites = layout.of_kind("constant").values()
    constants = [site.value for site in sites if all_matter or not site.only_shapes_priors]
    if not constants:
        return posterior
    checksum = zlib.crc32(b"".join(np.asarray(value).tobytes() for value in constants))
    by_chain = np.full(posterior.sizes["chain"], checksum)
    return posterior.assign_coords({_CHECKSUM: ("chain", by_chain)}).assign_attrs({_CHECKSUM: checksum})


def _require_same_constants(posterior: "Dataset") -> None:
    """Refuse chains whose checksum is not the fit's own. A join of fits keeps only the first fit's constants."""
    if _CHECKSUM not in posterior.coords:
        return
    by_chain = np.ravel(posterior[_CHECKSUM])
    if (by_chain != posterior.attrs.get(_CHECKSUM, by_chain[:1])).any():
        raise ModelError(
            "the fit joins chains that were fitted with other constants, such as the centre of scale(x) or the knots "
            "of a spline, so their draws mean different things; make this call with each fit, and join the results"
        )
