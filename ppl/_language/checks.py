"""Checks of the shapes and data that statements are given."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from ppl._language.dimensions import Dimensions
from ppl._language.interpreter import Site, along_first
from ppl._language.times import as_times, long_steps
from ppl._utils.arrays import Shape, as_float, broadcasts_to, is_traced, namespace
from ppl._utils.errors import ModelError, at, first, quoted, some, whole_number
from ppl._utils.labels import Labels, are_inexact, folded, kind_of
from ppl._utils.memory import require_memory
from ppl.distributions import Distribution
from ppl.distributions._supports import Interval, Support
from ppl.distributions._vector_supports import Partition, entry_support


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


def fitted(dist: Distribution, shape: Shape, where: str, *, has_data: bool = False) -> Distribution:
    """The distribution for values of this shape. It may broadcast up to them, never they up to it."""
    require_memory(8 * math.prod(shape), f"{where}: a value of shape {shape}", "check its shape= or dims=")
    dist = dist._sized(shape)
    event, natural = tuple(dist.event_shape), natural_shape(dist)
    ends_in_event = len(shape) >= dist.support.event_ndim and shape[len(shape) - len(event) :] == event
    if ends_in_event and broadcasts_to(natural, shape):
        return dist
    what = "the data" if has_data else "the site"
    if not has_data:
        remedy = "shape= or dims= gives the full shape, event axes included"
    elif dist._time_axis and len(natural) > len(shape) and shape[-1:] != (1,):
        remedy = "each argument has one entry for each series, and cannot vary with time"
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


def weights_of(given: Any, site: Site, kept: np.ndarray | None) -> np.ndarray | None:
    """One for each event. Those given may be one for each row. Those that are `kept` take their place."""
    if given is None and kept is None:
        return None
    if is_traced(given):
        raise ModelError(
            f"{site.where}: weights must be data, made with NumPy and not jax.numpy; for ones that depend on "
            "parameters use ppl.factor"
        )
    weights, batch = as_float(1 if given is None else given, f"{site.where}: weights"), site.batch_shape
    if not broadcasts_to(along_first(weights, len(batch)).shape, batch):
        raise ModelError(
            f"{site.where}: weights has shape {weights.shape}, but there are {batch} terms; give one for each row"
        )
    weights = np.where(
        False if site.missing is None else site.missing & ~(along_first(weights, len(batch)) >= 0),
        0,
        along_first(weights, len(batch)),
    )
    if (wrong := ~((weights >= 0) & (weights < np.inf))).any():
        raise ModelError(
            f"{site.where}: the weight{at(first(wrong))} is {weights[first(wrong)]}; each must be finite and at least 0"
        )
    return np.broadcast_to(weights if kept is None else kept.reshape(*batch, -1).max(-1), batch).copy()


def check_times(site: Site, dimensions: Dimensions) -> None:
    """A series takes its entries as one step after another, so labels that are times must be in order."""
    if site.distribution._time_axis is None or not site.dims:
        return
    dim = site.dims[site.distribution._time_axis]
    if (times := as_times(labels := dimensions[dim].labels)) is None or labels is None:
        return
    if not (times[1:] > times[:-1]).all():
        raise ModelError(
            f'{site.where}: the labels of "{dim}" are not in increasing order{at(first(times[1:] <= times[:-1]))}, and '
            "a series needs them to be; sort the rows by time, or if they count down, negate them"
        )
    if (is_long := long_steps(times)).any():
        raise ModelError(
            f'{site.where}: the labels of "{dim}" skip some times, first after {quoted(labels[:-1][is_long])[0]}, but '
            "a series takes one step from each to the next; list every time, with NaN for a missing outcome or a "
            "holiday, or if each row is one step, label them 0, 1, 2 and so on"
        )


def check_distinct_labels(labels: Labels, dim: str) -> None:
    """Labels that differ only by case or outer spaces may be one group or several."""
    groups: dict[Hashable, list[str]] = {}
    if kind_of(labels) in ("text", "tuples"):
        for key, label in zip(folded(labels), labels, strict=True):
            groups.setdefault(key, []).append(label)
    if alike := [group for group in groups.values() if len(group) > 1]:
        raise ModelError(
            f'index("{dim}"): some labels differ only by case or outer spaces: {some(alike)}; if they are the same, '
            f'clean them with .str.strip().str.lower(), and if not, list them all first with ppl.dim("{dim}", labels)'
        )


def check_exact_labels(labels: Labels, where: str) -> None:
    if are_inexact(labels):
        raise ModelError(
            f"{where}: the labels are floats too large to hold every digit, so different ones may have become "
            "equal; read the column as integers or as text"
        )


def complete(array: np.ndarray, where: str) -> np.ndarray:
    """The array, once it is seen to have nothing missing or infinite."""
    if (bad := ~np.isfinite(array)).any():
        index = first(bad)
        state = "missing" if np.isnan(array[index]) else "infinite"
        raise ModelError(
            f"{where}: the value{at(index)} is {state} ({bad.sum()} such in all); "
            "drop those rows, fill them in, or take the predictor from ppl.observe(…, impute=True)"
        )
    return array


def find_missing(site: Site, is_imputed: bool, kept: np.ndarray | None) -> None:
    """Note which events of an outcome are missing, and which entries if some events are missing in part."""
    missing_mask, axes = np.isnan(site.value), tuple(range(len(site.batch_shape), len(site.shape)))
    if kept is not None:  # whole events are held out by their weights
        missing_mask = missing_mask | ((kept == 0) & kept.any(axes, keepdims=True))
    if axes and not is_imputed:
        try:
            site.distribution._check_missing(missing_mask)
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from None
    if missing_mask.any():
        whole = np.asarray(missing_mask.all(axes))
        site.missing, site.missing_mask = (
            whole if whole.any() else None,
            missing_mask if (missing_mask.any(axes) & ~whole).any() else None,
        )


def takes_missing(site: Site) -> bool:
    """Whether the density of an event can be had without any of its entries, as a normal one's can."""
    support = site.distribution.support
    if not support.event_ndim or entry_support(support) is None or site.imputes:
        return False
    missing_mask = np.zeros(site.shape, bool)
    missing_mask.flat[:1] = True
    try:
        site.distribution._check_missing(missing_mask)
    except ModelError:
        return False
    return True


def check_support(site: Site) -> bool:
    """Refuse known data that its distribution cannot produce. False if that also depends on parameters."""
    support: Support = site.distribution.support
    value, skipped = site.value.astype(float, copy=False), site.missing
    if site.missing_mask is not None and (entry := entry_support(support)):
        support, skipped = entry, site.missing_mask
    elif site.missing_mask is not None:
        skipped = site.missing_mask.any(support._axes)
    bounds = support.low, support.high
    if isinstance(support, Interval):
        support = type(support)(*(None if is_traced(bound) else bound for bound in bounds))
    contained = support.contains(value)
    is_finite = support.has_infinities | np.isfinite(value).all(support._axes)
    inside = is_finite & (is_traced(contained) or contained)
    outside = ~np.asarray(inside if skipped is None else inside | skipped)
    if outside.any():
        index = first(outside)
        remedy = "correct the data, mark it missing with NaN, or choose a distribution that allows it"
        if site.distribution._classes is not None and (value[outside] == site.distribution._classes).all():
            remedy = "classes count from 0, so subtract 1 from ratings that count from 1"
        raise ModelError(
            f"{site.where}: the value{at(index)} is {site.value[index]}, but under {site.distribution!r} it must "
            f"be {support.description} ({outside.sum()} such in all); {remedy}"
        )
    return site.missing_mask is None and not is_traced((contained, *bounds))


def discrete_bounds(site: Site) -> tuple[Any, Any]:
    """The least and the greatest value of each entry of a discrete parameter, which must have both."""
    support = site.distribution.support
    entry = entry_support(support) or (
        Interval(0, support.total[..., None]) if isinstance(support, Partition) else None
    )
    if entry is None or any(b is None or not (is_traced(b) or np.isfinite(b).all()) for b in (entry.low, entry.high)):
        raise ModelError(
            f"{site.where}: {site.distribution!r} is discrete, and has no finite list of values to sum over; give a "
            "count an upper bound with Truncated(…, high=), or write a chain as an HMM"
        )
    return entry.low, entry.high
