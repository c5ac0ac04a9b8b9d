"""What a body makes of its data at one point: the arguments of each distribution, and each derived value."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl._fit.record import FIRST, ROWS, Signature, Verdict
from ppl._fit.replaying import Arrays
from ppl._graph import host
from ppl._graph.graph import Graph
from ppl._language.discovery import Variation
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._model import Model
from ppl._utils.labels import Labels, positions
from ppl._utils.warnings import callback_errors_unlogged, warnings_ignored

VALUE = "/value"  # after an outcome's name, for its data in place of its distribution
WEIGHTS = "/weights"
_SOLVED = 1e-3  # how far a solver's result may move with its other points; the loosest tolerance in common use


class BodyError(Exception):
    """The user's body failed on data that a test gave it."""


def site_of(key: str) -> str:
    return key.partition("/")[0]


class Axis(NamedTuple):
    """How the entries along a dimension, or the rows, stand to those of another run."""

    name: str
    size: int  # in the other run
    places: np.ndarray  # where each entry stands there, or −1


def leading(old: int, new: int, name: str = ROWS) -> Axis:
    """An axis that starts with the entries of another."""
    places = np.arange(new)
    return Axis(name, old, np.where(places < old, places, -1))


def labelled_axes(layout: Layout, others: Mapping[str, Labels], numbered: Collection[str]) -> list[Axis]:
    shared = {dim: labels for dim, labels in layout.dimensions.labels.items() if dim in others and dim not in numbered}
    return [Axis(dim, len(others[dim]), positions(labels, others[dim])) for dim, labels in shared.items()]


def followed(site: Site, shape: Sequence[int], axes: Sequence[Axis], known: Sequence[str | None]) -> list[Axis | None]:
    """What each axis of a parameter follows, which had this shape: by its name, as was found before, or by its size."""
    found = []
    for number, (old, new) in enumerate(zip(shape, site.shape, strict=False)):
        names = [*(site.dims or ())[number : number + 1], *known[number : number + 1]]
        fitting = [axis for axis in axes if (axis.size, len(axis.places)) == (old, new)]
        named = [axis for axis in fitting if axis.name in names]
        found.append(next(iter(named or (fitting if old != new and FIRST not in names else ())), None))
    return found


def axes_of_parameter(site: Site, shape: Sequence[int], axes: Sequence[Axis], verdict: Verdict) -> list[Axis]:
    """As `followed`, where any other axis starts as it did. It goes with the rows if it lost as many entries."""
    lost = {axis.size - len(axis.places) for axis in axes if axis.name == ROWS} - {0}
    found = zip(followed(site, shape, axes, verdict.follows.get(site.name, ())), shape, site.shape, strict=True)
    return [
        axis or leading(old, new, ROWS if old - new in lost else FIRST if new < old else "") for axis, old, new in found
    ]


def lined_up(value: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    """A value along other axes. Each new entry is like one of the old, but equal to none."""
    for number, axis in enumerate(axes):
        is_new = axis.places < 0
        counts = np.arange(len(axis.places))
        value = value.take(np.where(is_new, counts % max(axis.size, 1), axis.places), number)
        if value.dtype.kind == "f":
            value = value * (1 + is_new * np.cos(counts) / 8)[host.positions(len(counts), number, value.ndim)]
    return value


def brief_layout(model: Model, traceable: bool | None = None, values: Arrays | None = None) -> Layout:
    """The layout of a body on data of a test's making, which it need not take."""
    with warnings_ignored(), callback_errors_unlogged():
        try:
            return model._layout(Variation(values=values or {}, is_brief=True), traceable=traceable)
        except Exception as error:
            raise BodyError(error) from error


class Probe:
    """A model whose parameters have these values. Its other unknowns have values that never change."""

    def __init__(self, model: Model, layout: Layout, values: Arrays) -> None:
        self.model = model
        self.layout = layout
        self.values = values
        self._found: dict[str, list[np.ndarray]] = {}
        self._graph = layout.graph if layout.is_traceable else brief_layout(model, False, values).graph
        self._given = {}
        for name, site in layout.of_kind("param", "draw", "observe").items():
            if layout.is_traceable and (site.kind != "observe" or site.value is None):
                value = values.get(name, 0 if site.kind == "draw" and name not in layout.discrete else 1)
                self._given[self._graph.outputs[name].value] = np.broadcast_to(value, site.shape)

    def keys(self, parameters: Collection[str] = ()) -> list[str]:
        """The names of what can be asked for, with the priors of just these parameters."""
        derived = self.layout.of_kind("deterministic", "draw")
        outcomes = self.layout.likelihoods.values()
        data = [site.name + VALUE for site in outcomes if site.kind == "observe" and site.value is not None]
        weights = [site.name + WEIGHTS for site in outcomes if site.weights is not None]
        return [*self.layout.likelihoods, *derived, *data, *weights, *parameters]

    def graph(self, keys: Iterable[str]) -> Graph:
        def variables(key: str) -> list[int]:
            own = self._graph.outputs[site_of(key)]
            return [own.value] if key.endswith(VALUE) or own.arguments is None else own.arguments

        return self._graph.only({key: variables(key) for key in keys}).cut(self._given)

    def __call__(self, keys: Collection[str]) -> dict[str, list[np.ndarray]]:
        for key in keys:
            if key.endswith(WEIGHTS):
                weights = self.layout.sites[site_of(key)].weights
                self._found[key] = [] if weights is None else [weights]
        graph = self.graph(key for key in keys if key not in self._found)
        inputs = [self._given[variable] for variable in graph.inputs]
        with callback_errors_unlogged():
            try:
                self._found |= host.evaluate(graph, inputs)
            except RuntimeError as error:  # from a callback, as when a solver refuses its times
                raise BodyError(error) from error
        return {key: self._found[key] for key in keys}

    @cached_property
    def slack(self) -> float:
        """The relative error of a solver in the body, or 0 if it has none."""
        return _SOLVED if self._graph.has_open_loops() else 0

    def is_summary(self, key: str, lengths: Collection[int]) -> bool:
        """Whether a derived value is made from arrays of these lengths, and has no such axis itself."""
        site = self.layout.sites.get(key)
        if site is None or site.kind not in ("deterministic", "draw") or not set(lengths).isdisjoint(site.shape):
            return False
        graph = self.graph([key])
        read = (graph.types[variable].shape for equation in graph.equations for variable in equation.inputs)
        return not self.layout.is_traceable or any(not set(lengths).isdisjoint(shape) for shape in read)

    def agrees(self, other: "Probe", key: str, axes: Sequence[Axis] = ()) -> bool:
        """Whether each array of a site equals its counterpart in another run, wherever both have an entry.

        An axis may follow any of `axes` that has its length. It may also stay, unless it is one of an outcome's own.
        """
        arrays = self([key])[key]
        others = other([key])[key]
        outcome = self.layout.of_kind("observe").get(key)
        pairs = zip(arrays, others, strict=True)
        return len(arrays) == len(others) and all(_agree(*pair, axes, outcome, self.slack) for pair in pairs)

    def signatures(self, keys: Collection[str]) -> dict[str, Signature]:
        return {key: [(each.shape, *_weighted_sum(each)) for each in arrays] for key, arrays in self(keys).items()}

    def begins_with(self, key: str, signature: Signature, slack: float = 0) -> bool:
        """Whether each array of a site starts, along every axis, with the one that was signed."""
        arrays = self([key])[key]
        if len(arrays) != len(signature):
            return False
        for array, (shape, total, tolerance) in zip(arrays, signature, strict=True):
            if array.ndim != len(shape) or (np.array(array.shape) < shape).any():
                return False
            found, own_tolerance = _weighted_sum(array[tuple(map(slice, shape))], slack)
            if not abs(found - total) <= max(tolerance, own_tolerance):
                return False
        return True


def probe_at(point: Arrays, verdict: Verdict, model: Model, layout: Layout | None = None) -> Probe:
    """A model that runs under a fit, at a value of its parameters, which holds for any that it fixes too."""
    fixed = {name: value for name, value in model._context.fixed.items() if name not in point}
    if layout is None or len(fixed) < len(model._context.fixed):
        model = model._under(fixed=fixed)
        layout = brief_layout(model)
    axes = labelled_axes(layout, model._frozen.labels, verdict.numbered)
    values = {}
    for name, site in layout.of_kind("param").items():
        if name in point and point[name].ndim == len(site.shape):
            values[name] = lined_up(point[name], axes_of_parameter(site, point[name].shape, axes, verdict))
    return Probe(model, layout, values)


def _rounding(array: np.ndarray) -> float:
    """The relative error that a body's arithmetic may leave: ten roundings in single precision, more in double."""
    return 1e-6 if array.dtype == np.float32 else 1e-10


def _weighted_sum(array: np.ndarray, slack: float = 0) -> tuple[float, float]:
    """A sum in which no two entries have one weight, and its tolerance."""
    values = np.nan_to_num(array.astype(float).ravel(), nan=1, posinf=2, neginf=3)
    weights = 0.5 + np.arange(values.size) * 0.6180339887498949 % 1
    return float(values @ weights), float(max(_rounding(array), slack) * abs(values).sum())


def _is_own_axis(site: Site, length: int, is_last: bool, axes: Sequence[Axis]) -> bool:
    """Whether an argument's axis must be one along which the site's entries follow their labels."""
    names = [name for name, size in zip(site.dims or site.aligned, site.shape, strict=False) if size == length]
    names = names[-1:] if is_last and site.shape[-1:] == (length,) else names
    return bool(names) and {axis.name for axis in axes}.issuperset(names)


def _agree(array: np.ndarray, other: np.ndarray, axes: Sequence[Axis], site: Site | None, slack: float) -> bool:
    if array.size and (array == array.flat[0]).all() and (other == array.flat[0]).all():
        return True  # whatever their lengths, as with the zeros that shape a draw
    array = array.reshape((1,) * other.ndim) if array.size == 1 else array
    if array.ndim != other.ndim:
        return False
    options = []
    for number, (old, new) in enumerate(zip(other.shape, array.shape, strict=True)):
        moved = [axis.places for axis in axes if (axis.size, len(axis.places)) == (old, new)]
        must_move = moved and site and _is_own_axis(site, new, number == array.ndim - 1, axes)
        options.append([*moved, np.arange(new)] if old == new and not must_move else moved)
    rounding = max(_rounding(array), _rounding(other))
    for places in itertools.product(*options):
        is_matched: list[np.ndarray] = [each >= 0 for each in places]
        matches: list[np.ndarray] = [each[each >= 0] for each in places]
        own: np.ndarray = array[np.ix_(*is_matched)].astype(float)
        theirs: np.ndarray = other[np.ix_(*matches)].astype(float)
        # Terms may cancel, but a large offset must not hide a change in what varies.
        scale = min(1, abs(theirs[np.isfinite(theirs)]).max(initial=0))
        if np.allclose(own, theirs, max(rounding, slack), max(1000 * rounding, slack) * scale, equal_nan=True):
            return True
    return False
