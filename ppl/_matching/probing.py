"""What a body makes of its data at one point: the arguments of each distribution, and each derived value."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl._decorator import Model
from ppl._graph import host
from ppl._graph.graph import Graph
from ppl._labels import Labels, positions
from ppl._model.discovery import Variation
from ppl._model.interpreter import Site
from ppl._model.layout import Layout

ROWS = "/rows"  # what an axis follows if it has an entry for each unlabelled row; no dimension has such a name
FIRST = "/first"  # what one follows if the body sizes it by the largest code, so that it has the first entries
VALUE, WEIGHTS = "/value", "/weights"  # after an outcome's name, for those in place of its distribution
Arrays = dict[str, np.ndarray]
Signature = list[tuple[Sequence[int], float, float]]  # of each array: its shape, a weighted sum, and that sum's scale


def site_of(key: str) -> str:
    return key.partition("/")[0]


class Axis(NamedTuple):
    """How the entries along a dimension, or the rows, stand to those of another run."""

    name: str
    size: int  # in the other run
    places: np.ndarray  # where each entry stands there, or −1


def labelled_axes(layout: Layout, others: Mapping[str, Labels], numbered: Collection[str]) -> list[Axis]:
    shared = {dim: labels for dim, labels in layout.dimensions.labels.items() if dim in others and dim not in numbered}
    return [Axis(dim, len(others[dim]), positions(labels, others[dim])) for dim, labels in shared.items()]


def followed(site: Site, shape: Sequence[int], axes: Sequence[Axis], known: Sequence[str | None]) -> list[Axis | None]:
    """What each axis of a parameter follows, which had this shape: by its name, as was found before, or by its size."""
    found: list[Axis | None] = []
    for number, (old, new) in enumerate(zip(shape, site.shape, strict=False)):
        names = site.dims and site.dims[number], known[number] if number < len(known) else None
        fitting = [axis for axis in axes if (axis.size, len(axis.places)) == (old, new)]
        named = [axis for axis in fitting if axis.name in names]
        found.append(next(iter(named or (fitting if old != new else ())), None))
    return found


def lined_up(value: np.ndarray, axes: Sequence["Axis | None"]) -> np.ndarray:
    """A value along other axes. Each new entry is like one of the old, but equal to none."""
    for number, axis in enumerate(axes):
        if axis is not None:
            is_new, counts = axis.places < 0, np.arange(len(axis.places))
            value = value.take(np.where(is_new, counts % axis.size, axis.places), number)
            if value.dtype.kind == "f":
                value = value * (1 + is_new * np.cos(counts) / 8)[host.positions(len(counts), number, value.ndim)]
    return value


class Probe:
    """A model whose parameters have these values. Its other unknowns have values that never change."""

    def __init__(self, model: Model, layout: Layout, values: Arrays) -> None:
        self.model, self.layout, self.values = model, layout, values
        self._found: dict[str, list[np.ndarray]] = {}
        traced = (
            layout if layout.is_traceable else model._layout(Variation(values=values, is_brief=True), traceable=False)
        )
        self._graph, self._given = traced.graph, {}
        for name, site in layout.of_kind("param", "draw", "observe").items():
            if layout.is_traceable and (site.kind != "observe" or site.value is None):
                value = values.get(name, 0 if site.kind == "draw" and name not in layout.discrete else 1)
                self._given[self._graph.outputs[name].value] = np.broadcast_to(value, site.shape)

    def keys(self, parameters: Collection[str] = ()) -> list[str]:
        """The names of what can be asked for, with the priors of just these parameters."""
        sites = self.layout.of_kind("observe", "deterministic", "draw", "factor").values()
        outcomes = [site.name + VALUE for site in sites if site.kind == "observe" and site.value is not None]
        outcomes += [site.name + WEIGHTS for site in sites if site.weights is not None]
        return [*(site.name for site in sites if site.kind != "factor" or site.is_likelihood), *outcomes, *parameters]

    def graph(self, keys: Iterable[str]) -> Graph:
        def variables(key: str) -> list[int]:
            own = self._graph.outputs[site_of(key)]
            return [own.value] if key.endswith(VALUE) or own.arguments is None else own.arguments

        return self._graph.only({key: variables(key) for key in keys}).cut(self._given)

    def __call__(self, keys: Collection[str]) -> dict[str, list[np.ndarray]]:
        for key in (key for key in keys if key.endswith(WEIGHTS)):
            weights = self.layout.sites[site_of(key)].weights
            self._found[key] = [] if weights is None else [weights]
        graph = self.graph(key for key in keys if key not in self._found)
        self._found |= host.evaluate(graph, [self._given[variable] for variable in graph.inputs])
        return {key: self._found[key] for key in keys}

    def is_summary(self, key: str, lengths: Collection[int]) -> bool:
        """Whether a derived value is made from arrays of these lengths, and has no such axis itself."""
        site = self.layout.sites.get(key)
        if site is None or site.kind in ("param", "observe") or not set(lengths).isdisjoint(site.shape):
            return False
        graph = self.graph([key])
        read = (graph.types[variable].shape for equation in graph.equations for variable in equation.inputs)
        return not self.layout.is_traceable or any(not set(lengths).isdisjoint(shape) for shape in read)


def _tolerance(dtype: np.dtype) -> float:
    return 1e-4 if dtype == np.float32 else 1e-8


def agree(arrays: list[np.ndarray], others: list[np.ndarray], axes: Sequence[Axis], site: Site | None = None) -> bool:
    """Whether each array equals its counterpart in another run, wherever both have an entry.

    An axis may follow any of `axes` that has its length, or none, unless it is one of the site's own.
    """
    pairs = zip(arrays, others, strict=True)
    return len(arrays) == len(others) and all(_agrees(*pair, axes, site) for pair in pairs)


def _is_own_axis(site: Site, length: int, is_last: bool, axes: Sequence[Axis]) -> bool:
    """Whether an argument's axis must be one along which the site's entries follow their labels."""
    names = [name for name, size in zip(site.dims or site.aligned, site.shape, strict=False) if size == length]
    names = names[-1:] if is_last and site.shape[-1:] == (length,) else names
    return bool(names) and {axis.name for axis in axes}.issuperset(names)


def _agrees(array: np.ndarray, other: np.ndarray, axes: Sequence[Axis], site: Site | None) -> bool:
    array = array.reshape((1,) * other.ndim) if array.size == 1 else array
    if array.ndim != other.ndim:
        return False
    options = []
    for number, (old, new) in enumerate(zip(other.shape, array.shape, strict=True)):
        moved = [axis.places for axis in axes if (axis.size, len(axis.places)) == (old, new)]
        must_move = moved and site and _is_own_axis(site, new, number == array.ndim - 1, axes)
        options.append([*moved, np.arange(new)] if old == new and not must_move else moved)
    for places in itertools.product(*options):
        is_matched: list[np.ndarray] = [each >= 0 for each in places]
        matches: list[np.ndarray] = [each[each >= 0] for each in places]
        own: np.ndarray = array[np.ix_(*is_matched)].astype(float)
        theirs: np.ndarray = other[np.ix_(*matches)].astype(float)
        # Single precision rounds each array, and a large offset must not hide a change in what varies.
        rounding = max(_tolerance(array.dtype), _tolerance(other.dtype))
        finite = theirs[np.isfinite(theirs)]
        if np.allclose(own, theirs, rounding / 100, 10 * rounding * min(1, abs(finite).max(initial=0)), equal_nan=True):
            return True
    return False


def _weighted_sum(array: np.ndarray) -> tuple[float, float]:
    values = np.nan_to_num(array.astype(float).ravel(), nan=1, posinf=2, neginf=3)
    weights = 0.5 + np.arange(values.size) * 0.6180339887498949 % 1
    return float(values @ weights), float(_tolerance(array.dtype) / 100 * abs(values).sum())


def signature(arrays: list[np.ndarray]) -> Signature:
    return [(array.shape, *_weighted_sum(array)) for array in arrays]


def begins_with(arrays: list[np.ndarray], signed: Any) -> bool:
    """Whether each array starts, along every axis, with the one that was signed."""
    if len(arrays) != len(signed):
        return False
    for array, (shape, total, rounding) in zip(arrays, signed, strict=True):
        if array.ndim != len(shape) or (np.array(array.shape) < shape).any():
            return False
        found, own_rounding = _weighted_sum(array[tuple(map(slice, shape))])
        if not abs(found - total) <= max(rounding, own_rounding):
            return False
    return True
