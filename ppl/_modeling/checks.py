"""Checks of the shapes and data that statements are given."""

import math
from typing import Any

import jax
import numpy as np

from ppl import _arrays as arrays
from ppl._arrays import Shape, as_float, broadcasts_to, is_traced, namespace, numbers, row_labels
from ppl._errors import ModelError, at, first, some, warn, whole_number
from ppl._memory import require_memory
from ppl._modeling.dimensions import Dimensions, positions
from ppl._modeling.interpreter import ModelTrace, Site
from ppl.distributions import Distribution
from ppl.distributions._supports import Interval, Support


def natural_shape(dist: Distribution) -> Shape:
    return tuple(dist.batch_shape) + tuple(dist.event_shape)


def declared_shape(
    dist: Distribution, shape: Any, dims: tuple[str, ...] | None, dimensions: Dimensions, where: str
) -> Shape:
    """The shape of a site that has no data: by `shape`, else by `dims`, else that of its distribution."""
    if shape is not None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        return tuple(whole_number(f"{where}: each entry of shape", size, 0) for size in sizes)
    return natural_shape(dist) if dims is None else dimensions.shape(dims, natural_shape(dist), where)


def fitted(dist: Distribution, shape: Shape, where: str, what: str) -> Distribution:
    """The distribution for values of this shape. It may broadcast up to them, never they up to it."""
    require_memory(8 * math.prod(shape), f"{where}: a value of shape {shape}", "check its shape= or dims=")
    dist = dist._sized(shape)
    event, natural = tuple(dist.event_shape), natural_shape(dist)
    ends_in_event = len(shape) >= dist.support.event_ndim and shape[len(shape) - len(event) :] == event
    if ends_in_event and broadcasts_to(natural, shape):
        return dist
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
    """64-bit numbers, so that arithmetic on a narrow column cannot wrap around. Flags stay flags.

    Whole numbers that JAX's integers cannot hold become floats.
    """
    if array.dtype == bool:
        return array
    limit = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    is_whole = array.dtype.kind != "f" and limit.min <= array.min(initial=0) and array.max(initial=0) <= limit.max
    return array.astype(np.int64 if is_whole else float, copy=False)


def in_column_order(
    value: Any, name: str, dims: tuple[str, ...] | None, run: ModelTrace
) -> tuple[Any, list[str] | None]:
    """A table with its columns in the order of their dimension's labels, else in the fitted one; and that order."""
    if (own := arrays.column_names(value)) is None:
        return value, None
    labels = run.dimensions[dims[-1]].labels if dims and dims[-1] in run.dimensions else None
    is_labelled = labels is not None and labels.dtype.kind == "U" and sorted(labels) == sorted(own)
    value = arrays.with_column_order(value, labels if is_labelled else run.mode.columns(name) or own)
    return value, arrays.column_names(value)


def class_codes(value: Any, dist: Distribution, where: str) -> Any:
    """A column of numbered categories, for a distribution over classes, as the class of each row.

    Ratings of 1 to 5 are classes 0 to 4. Numbers that start at 0 already are classes, whichever of them occur.
    """
    listed = None if dist._classes is None or is_traced(value) else arrays.categories(value)
    if listed is None or (listed := np.asarray(listed)).dtype.kind not in "iuf" or not len(listed):
        return value
    is_increasing, values = (np.diff(listed) > 0).all(), numbers(value, where)
    if len(listed) == dist._classes and (is_increasing or listed.min() != 0):
        codes = positions(values, listed)
        return np.where(codes < 0, np.nan, codes) if (codes < 0).any() else codes
    if listed[0] == 0 and is_increasing:
        return value
    raise ModelError(
        f"{where} has the categories {some(listed)}, but {dist!r} has {dist._classes} classes, counted from 0; list "
        "every class in order with .cat.set_categories, or pass the class of each row as a plain integer"
    )


def check_exact_labels(labels: np.ndarray, where: str) -> None:
    if arrays.are_inexact(labels):
        warn(
            f"{where}: the labels are floats too large to hold every digit, so different ones may have become "
            "equal; read the column as integers or as text"
        )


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
    """Rows match by position, which is a trap when the value is labelled in another order than its dimension."""
    own, dimension = row_labels(value), dimensions[site.dims[0]] if site.dims else None
    if own is None or dimension is None or dimension.labels is None:
        return
    if dimension.is_indexed or dimension.labels.dtype.kind == "U":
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
