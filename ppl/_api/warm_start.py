"""Line an earlier fit's draws up with a model's parameters, by label, for `sample(init=fit)`.

A layout describes a model's sites and their labelled dimensions; a `LogDensity` has none. A restatement says how to
recover a formula's parameter from its sources, which are the variables that a fit holds in its place.
"""

from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import SAMPLE, Fit, groups_of
from ppl._language.layout import Layout
from ppl._utils.arrays import Shape
from ppl._utils.errors import ModelError, some
from ppl._utils.labels import Labels, of_coordinate, positions
from ppl.inference._adaptation.earlier_fit import EarlierFit, EarlierTuning

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_MOST_DRAWS = 200  # of each chain; a warm start reads fewer
_FEWEST_DRAWS = 10  # of each chain, whose spread gives its scales
_FEWEST_IN_ALL = 100  # more than there are ever distinct starts, so that no two are the same draw


def earlier_fit(fit: Fit, shapes: dict[str, Shape], layout: Layout | None) -> EarlierFit:
    """A fit's draws of the parameters that `shapes` names, thinned, and its tuning if it has them all.

    The fit may lack some parameters, or some levels of one. Raises `ModelError` if it has none, or too few draws.
    """
    posterior = groups_of(fit, "init", needs="posterior")["posterior"]
    chains, length = (posterior.sizes.get(dim, 0) for dim in SAMPLE)
    if length < _FEWEST_DRAWS or chains * length < _FEWEST_IN_ALL:
        raise ModelError(
            f"init: the fit has too few draws to start the chains apart and tune them; pass one with {_FEWEST_IN_ALL} "
            f"or more, and {_FEWEST_DRAWS} in each chain, or pass one draw's values as a dict"
        )
    count = min(length, _MOST_DRAWS)
    places = np.linspace(0, length - 1, count)
    posterior = posterior.isel(draw=places.round().astype(int))
    found = {name: _values(posterior, name, shape, layout) for name, shape in shapes.items()}
    values = {name: array for name, array in found.items() if array is not None and np.isfinite(array).any()}
    if not values:
        raise ModelError(
            f"init: the fit has none of this model's parameters ({some(shapes)}); pass a fit of the same model that "
            "kept them, or leave init out"
        )
    # Draws of a prior stand in for a parameter that the fit lacks, and the metric that those give needs more warm-up.
    has_every_parameter = len(values) == len(shapes)
    return EarlierFit(values, _tuning(posterior) if has_every_parameter else None)


def _values(posterior: "Dataset", name: str, shape: Shape, layout: Layout | None) -> np.ndarray | None:
    """A parameter's draws, read directly or recovered from its sources; or None if the fit cannot give them."""
    restatement = layout.sites[name].restatement if layout else None
    if layout is None or restatement is None:
        return _aligned(posterior, name, shape, layout)
    sources = [
        _aligned(posterior, source, layout.sites[source].shape if source in layout.sites else None, layout)
        for source in restatement.sources
    ]
    if any(source is None for source in sources):
        return None
    with np.errstate(all="ignore"):
        recovered = restatement.recover(*sources)
    return recovered if recovered.shape[2:] == shape else None


def _aligned(posterior: "Dataset", name: str, shape: Shape | None, layout: Layout | None) -> np.ndarray | None:
    """A variable's draws by chain and draw, with its elements in the model's order, and NaN for those the fit lacks.

    `shape` is that of one draw in the model, or None to keep the fit's. Returns None if the fit has no draws of the
    variable, or has them with another number of axes.
    """
    if name not in posterior or not set(SAMPLE) <= set(posterior[name].dims):
        return None
    dims = layout.sites[name].dims if layout and name in layout.sites else None
    variable: DataArray = posterior[name].transpose(*SAMPLE, ...)
    if dims and set(dims) <= set(variable.dims):
        variable = variable.transpose(*SAMPLE, *dims, ...)
    values = variable.values.astype(float)
    if shape is not None and len(shape) != values.ndim - len(SAMPLE):
        return None
    labels_by_dim = layout.dimensions.labels if layout else {}
    for axis, dim in enumerate(variable.dims[len(SAMPLE) :], len(SAMPLE)):
        size = values.shape[axis] if shape is None else shape[axis - len(SAMPLE)]
        places = _places(labels_by_dim.get(str(dim)), size, of_coordinate(variable.get_index(dim)))
        with_gap = np.insert(values, values.shape[axis], np.nan, axis=axis)  # which the place −1 reads
        values = with_gap.take(places, axis)
    return values


def _places(labels: "Labels | None", size: int, earlier: Labels) -> np.ndarray:
    """Where each element of an axis stood in the earlier fit, or −1. Without usable labels, it goes by position."""
    if labels is not None and len(labels) == size and earlier.is_unique:
        return positions(labels, earlier)
    return np.where(np.arange(size) < len(earlier), np.arange(size), -1)


def _tuning(posterior: "Dataset") -> EarlierTuning | None:
    """What the fit's warm-up chose, or None if its sampler had no step size."""
    notes = posterior.attrs
    if "step_size" not in notes:
        return None
    return EarlierTuning(
        step_size=float(notes["step_size"]),
        target_accept=float(notes.get("target_accept", 0)),
        floor_width=float(notes.get("trajectory_floor", 0)),
        is_refined=bool(notes.get("refined")),
        refused_rotation=bool(notes.get("rotation_refused")),
        is_fixed_length=notes.get("sampler") == "HMC",
    )
