"""Checks of the shapes and data that statements are given."""

from typing import Any

import numpy as np

from ppl._arrays import Shape, as_float, broadcasts_to, is_traced, namespace, numbers, row_labels
from ppl._errors import ModelError, at, first, warn, whole_number
from ppl._modeling.dimensions import Dimensions, positions
from ppl._modeling.interpreter import Site
from ppl.distributions import Distribution
from ppl.distributions._supports import Interval, Support


def natural_shape(law: Distribution) -> Shape:
    return tuple(law.batch_shape) + tuple(law.event_shape)


def declared_shape(
    law: Distribution, shape: Any, dims: tuple[str, ...] | None, dimensions: Dimensions, where: str
) -> Shape:
    """The shape of a site that has no data: by `shape`, else by `dims`, else that of its distribution."""
    if shape is not None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        return tuple(whole_number(f"{where}: each entry of shape", size, 0) for size in sizes)
    return natural_shape(law) if dims is None else dimensions.shape(dims, natural_shape(law), where)


def fitted(law: Distribution, shape: Shape, where: str, what: str) -> Distribution:
    """The distribution for values of this shape. It may broadcast up to them, never they up to it."""
    law = law._sized(shape)
    event, natural = tuple(law.event_shape), natural_shape(law)
    ends_in_event = len(shape) >= law.support.event_ndim and shape[len(shape) - len(event) :] == event
    if ends_in_event and broadcasts_to(natural, shape):
        return law
    if what == "the site":
        remedy = "shape= or dims= gives the full shape, event axes included"
    elif shape[-1:] == (1,):
        remedy = 'pass df["y"] rather than df[["y"]]'
    elif natural[-1:] == (1,) or len(natural) > len(shape):
        remedy = "look for an (n, 1) column among the arguments of the distribution, and flatten it"
    else:
        remedy = "give the distribution one entry for each row of the data"
    raise ModelError(f"{where}: {what} has shape {shape} but its distribution has shape {natural}; {remedy}")


def shaped(value: Any, shape: Shape, where: str) -> Any:
    """A value that the user gave for a parameter, in that parameter's shape."""
    array = as_float(value, where)
    if not broadcasts_to(array.shape, shape):
        raise ModelError(f"{where}: the value given for it has shape {array.shape}, but the site has shape {shape}")
    return namespace(array).broadcast_to(array, shape)


def widened(array: np.ndarray) -> np.ndarray:
    """64-bit numbers, so that arithmetic on a narrow column cannot wrap around. Flags stay flags."""
    return array if array.dtype == bool else array.astype(float if array.dtype.kind == "f" else np.int64, copy=False)


def complete(value: Any, where: str) -> np.ndarray:
    """Numbers with none missing or infinite."""
    if value is None:
        raise ModelError(f"{where}: the value is None; check the column's name")
    array = numbers(value, where)
    if (bad := ~np.isfinite(array)).any():
        index = first(bad)
        state = "missing" if np.isnan(array[index]) else "infinite"
        raise ModelError(
            f"{where}: the value{at(index)} is {state} ({bad.sum()} such in all); "
            "drop those rows, fill them in, or model them with ppl.param"
        )
    return array


def check_own_labels(value: Any, site: Site, dimensions: Dimensions) -> None:
    """Rows match by position, which is a trap when `index` chose the order and the value is labelled in another."""
    own, dimension = row_labels(value), dimensions[site.dims[0]] if site.dims else None
    if own is not None and dimension is not None and dimension.is_indexed:
        places = positions(own, dimension.labels)
        if (np.diff(places) < 0).any() and np.array_equal(np.sort(places), np.arange(len(places))):
            warn(
                f"{site.where}: its rows are matched by position, but their own labels are those of its dimension in "
                "another order; put them in that order, or declare theirs first with ppl.dim"
            )


def missing_events(site: Site) -> np.ndarray | None:
    """Which events of an outcome are missing, if any. Only whole events can be left out."""
    gaps = np.isnan(site.value)
    if not gaps.any():
        return None
    axes = tuple(range(len(site.batch_shape), len(site.shape)))
    if (partial := gaps & ~gaps.all(axes, keepdims=True)).any():
        raise ModelError(
            f"{site.where}: the value{at(first(partial))} is missing, but {site.distribution!r} ties it to its "
            "neighbours, so it cannot be left out alone; drop the whole vector, or fill the gap with a ppl.param"
        )
    return np.asarray(gaps.all(axes))


def check_support(site: Site) -> bool:
    """Refuse known data that its distribution cannot produce. False if that also depends on parameters."""
    support: Support = site.distribution.support
    bounds = support.low, support.high
    if isinstance(support, Interval):
        support = type(support)(*(None if is_traced(bound) else bound for bound in bounds))
    contained = support.contains(site.value.astype(float, copy=False))
    inside = np.isfinite(site.value).all(tuple(range(-support.event_ndim, 0))) & (is_traced(contained) or contained)
    outside = ~np.asarray(inside if site.missing is None else inside | site.missing)
    if outside.any():
        index = first(outside)
        raise ModelError(
            f"{site.where}: the value{at(index)} is {site.value[index]}, but under {site.distribution!r} it must "
            f"be {support.description} ({outside.sum()} such in all); correct the data, mark it missing with "
            "NaN, or choose a distribution that allows it"
        )
    return not is_traced((contained, *bounds))
