"""Checks of the shapes and data that statements are given.

A *site* is what one statement makes, and an *outcome* is the site of an `observe`. An *event* is the part of a site
that has one log density, such as a vector of a multivariate normal. A *refit* is a fit with some data held out.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

import jax
import numpy as np

from ppl._language.dimensions import Dimensions
from ppl._language.interpreter import Site, along_first
from ppl._language.times import as_times, long_steps
from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, as_float, broadcasts_to, is_traced, namespace
from ppl._utils.errors import ModelError, at, first, quoted, some, whole_number
from ppl._utils.labels import Labels, are_inexact, folded, kind_of
from ppl._utils.memory import require_memory
from ppl.distributions import Distribution
from ppl.distributions._supports import Interval
from ppl.distributions._vector_supports import Partition, entry_support


def _natural_shape(dist: Distribution) -> Shape:
    return (*dist.batch_shape, *dist.event_shape)


def declared_shape(
    dist: Distribution, shape: int | Shape | None, dims: tuple[str, ...] | None, dimensions: Dimensions, where: str
) -> Shape:
    """The shape of a site that has no data: by `shape`, else by `dims`, else that of its distribution."""
    if shape is not None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        return tuple(whole_number(f"{where}: each entry of shape", size, 0) for size in sizes)
    return _natural_shape(dist) if dims is None else dimensions.shape(dims, _natural_shape(dist), where)


def sized(dist: Distribution, shape: Shape, where: str, *, is_outcome: bool = False) -> Distribution:
    """The distribution for values of this shape. It is refused unless its own shape broadcasts to that one."""
    require_memory(8 * math.prod(shape), f"{where}: a value of shape {shape}", "check its shape= or dims=")
    dist = dist._sized(shape)
    event = tuple(dist.event_shape)
    natural = _natural_shape(dist)
    ends_in_event = len(shape) >= dist.support.event_ndim and shape[len(shape) - len(event) :] == event
    if ends_in_event and broadcasts_to(natural, shape):
        return dist
    if not is_outcome:
        remedy = "shape= or dims= gives the full shape, event axes included"
    elif shape[-1:] == (1,):
        remedy = 'pass df["y"] rather than df[["y"]]'
    elif dist._time_axis and len(natural) > len(shape):
        remedy = "each argument has one entry for each series, and cannot vary with time"
    elif natural[-1:] == (1,) or len(natural) > len(shape):
        remedy = "look for an (n, 1) column among the arguments of the distribution, and flatten it"
    else:
        remedy = "give the distribution one entry for each row of the data"
    what = "the data" if is_outcome else "the site"
    raise ModelError(f"{where}: {what} has shape {shape} but its distribution has shape {natural}; {remedy}")


def shaped(value: Numbers, site: Site) -> Tensor:
    """A value that the user gave for a parameter, as floats in that parameter's shape."""
    array = as_float(value, site.where)
    if not broadcasts_to(array.shape, site.shape):
        raise ModelError(
            f"{site.where}: the value given for it has shape {array.shape}, but the site has shape {site.shape}"
        )
    return namespace(array).broadcast_to(array, site.shape)


def widened(array: np.ndarray) -> np.ndarray:
    """The array in 64 bits, so that arithmetic on a narrow column cannot wrap around.

    Flags stay flags. Whole numbers that JAX's integers cannot hold become floats.
    """
    if array.dtype == bool:
        return array
    limit = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    is_whole = array.dtype.kind != "f" and limit.min <= array.min(initial=0) and array.max(initial=0) <= limit.max
    return array.astype(np.int64 if is_whole else float, copy=False)


def weights_of(given: Numbers | None, site: Site, kept: np.ndarray | None) -> np.ndarray | None:
    """The weight of each event of a site, or None if it has no weights.

    `given` is the user's weight for each row, which must be finite and at least 0. `kept` is a refit's weight for each
    entry; if there is one, an event takes the greatest of its entries' weights in place of the user's.
    """
    if given is None and kept is None:
        return None
    if is_traced(given):
        raise ModelError(
            f"{site.where}: weights must be data, made with NumPy and not jax.numpy; for ones that depend on "
            "parameters use ppl.factor"
        )
    batch = site.batch_shape
    array = as_float(1 if given is None else given, f"{site.where}: weights")
    weights = along_first(array, len(batch))
    if not broadcasts_to(weights.shape, batch):
        raise ModelError(
            f"{site.where}: weights has shape {array.shape}, but there are {batch} terms; give one for each row"
        )
    if site.missing is not None:  # a row that has no outcome needs no weight
        weights = np.where(site.missing & ~(weights >= 0), 0, weights)
    is_valid = (weights >= 0) & (weights < np.inf)
    if not is_valid.all():
        index = first(~is_valid)
        raise ModelError(f"{site.where}: the weight{at(index)} is {weights[index]}; each must be finite and at least 0")
    if kept is not None:
        weights = kept.reshape(*batch, -1).max(-1)
    return np.broadcast_to(weights, batch).copy()


def check_times(site: Site, dimensions: Dimensions) -> None:
    """Refuse a time series whose time labels are out of order or skip some, since it takes each entry as one step."""
    if site.time_axis is None or not site.dims:
        return
    dim = site.dims[site.time_axis]
    labels = dimensions[dim].labels
    times = as_times(labels)
    if labels is None or times is None:
        return
    earlier = times[:-1]
    later = times[1:]
    if not (later > earlier).all():
        raise ModelError(
            f'{site.where}: the labels of "{dim}" are not in increasing order{at(first(later <= earlier))}, and '
            "a series needs them to be; sort the rows by time, or if they count down, negate them"
        )
    is_long = long_steps(times)
    if is_long.any():
        raise ModelError(
            f'{site.where}: the labels of "{dim}" skip some times, first after {quoted(labels[:-1][is_long])[0]}, but '
            "a series takes one step from each to the next; list every time, with NaN for a missing outcome or a "
            "holiday, or if each row is one step, label them 0, 1, 2 and so on"
        )


def check_distinct_labels(labels: Labels, dim: str) -> None:
    """Refuse labels that differ only by case or outer spaces, since they may be one group or several."""
    if kind_of(labels) not in ("text", "tuples"):
        return
    spellings: dict[Hashable, list[Hashable]] = defaultdict(list)
    for key, label in zip(folded(labels), labels, strict=True):
        spellings[key].append(label)
    if alike := [group for group in spellings.values() if len(group) > 1]:
        raise ModelError(
            f'index("{dim}"): some labels differ only by case or outer spaces: {some(alike)}; if they are the same, '
            f'clean them with .str.strip().str.lower(), and if not, list them all first with ppl.dim("{dim}", labels)'
        )


def check_exact_labels(labels: Labels, where: str) -> None:
    """Refuse labels that are floats so large that rounding may have merged some."""
    if are_inexact(labels):
        raise ModelError(
            f"{where}: the labels are floats too large to hold every digit, so different ones may have become "
            "equal; read the column as integers or as text"
        )


def complete(array: np.ndarray, where: str) -> np.ndarray:
    """The array, once it is seen to have nothing missing or infinite."""
    is_bad = ~np.isfinite(array)
    if is_bad.any():
        index = first(is_bad)
        state = "missing" if np.isnan(array[index]) else "infinite"
        raise ModelError(
            f"{where}: the value{at(index)} is {state} ({is_bad.sum()} such in all); "
            "drop those rows, fill them in, or take the predictor from ppl.observe(…, impute=True)"
        )
    return array


def find_missing(site: Site, is_imputed: bool, kept: np.ndarray | None) -> None:
    """Set `site.missing` if some events are wholly missing, and `site.missing_mask` if some are missing in part.

    Gaps that the distribution cannot leave out of an event are refused, unless they are to be imputed. `kept` has each
    entry's weight in a refit, which is 0 if it is held out.
    """
    axes = site.event_axes
    is_missing = np.isnan(site.value)
    if kept is not None:  # an event that a refit holds out in part has gaps; a whole one just gets no weight
        is_missing = is_missing | ((kept == 0) & kept.any(axes, keepdims=True))
    if axes and not is_imputed:
        try:
            site.distribution._check_missing(is_missing)
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from None
    is_wholly_missing = np.asarray(is_missing.all(axes))
    if is_missing.any() and is_wholly_missing.any():
        site.missing = is_wholly_missing
    if (is_missing.any(axes) & ~is_wholly_missing).any():
        site.missing_mask = is_missing


def takes_missing(site: Site) -> bool:
    """Whether an event still has a density when some of its entries are missing, as a multivariate normal has."""
    support = site.distribution.support
    if not support.event_ndim or entry_support(support) is None or site.imputes:
        return False
    one_gap = np.zeros(site.shape, bool)
    one_gap.flat[:1] = True
    try:
        site.distribution._check_missing(one_gap)
    except ModelError:
        return False
    return True


def check_support(site: Site) -> bool:
    """Refuse known data that its distribution cannot produce.

    Return whether the check was complete. It is not if the support depends on parameters, or if some event is missing
    in part.
    """
    dist = site.distribution
    support = dist.support
    is_skipped = site.missing
    if site.missing_mask is not None:  # check entry by entry where the support allows, and else only the whole events
        support = entry_support(support) or support
        is_skipped = site.missing_mask.any(support._axes)
    bounds = [support.low, support.high]
    if isinstance(support, Interval):  # drop any bound that depends on parameters, so that the other can be checked
        support = type(support)(*(None if is_traced(bound) else bound for bound in bounds))

    value = site.value.astype(float, copy=False)
    is_contained = support.contains(value)
    is_allowed = support.has_infinities | np.isfinite(value).all(support._axes)
    if not is_traced(is_contained):
        is_allowed = is_allowed & is_contained
    if is_skipped is not None:
        is_allowed = is_allowed | is_skipped
    is_outside = ~np.asarray(is_allowed)
    if is_outside.any():
        index = first(is_outside)
        remedy = "correct the data, mark it missing with NaN, or choose a distribution that allows it"
        if dist._classes is not None and (value[is_outside] == dist._classes).all():
            remedy = "classes count from 0, so subtract 1 from ratings that count from 1"
        raise ModelError(
            f"{site.where}: the value{at(index)} is {site.value[index]}, but under {dist!r} it must "
            f"be {support.description} ({is_outside.sum()} such in all); {remedy}"
        )
    return site.missing_mask is None and not is_traced([is_contained, *bounds])


def discrete_bounds(site: Site) -> tuple[Numeric, Numeric]:
    """The least and the greatest value of each entry of a discrete parameter. One that lacks either is refused."""

    def is_finite(bound: Numeric | None) -> bool:
        return bound is not None and bool(is_traced(bound) or np.isfinite(np.asarray(bound)).all())

    support = site.distribution.support
    entry = entry_support(support)
    if entry is None and isinstance(support, Partition):
        entry = Interval(0, support.total[..., None])
    if entry is None or not is_finite(entry.low) or not is_finite(entry.high):
        raise ModelError(
            f"{site.where}: {site.distribution!r} is discrete, and has no finite list of values to sum over; give a "
            "count an upper bound with Truncated(…, high=), or write a chain as an HMM"
        )
    return entry.low, entry.high
