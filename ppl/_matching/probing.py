"""Run a model's function, its *body*, at one value of its parameters, and compare the results of two such runs.

A *probe* is one such run, and the *point* is that value. A *key* names one of its results. A site's name is the key of
its distribution's arguments, or of its value if it has no distribution. An outcome also has keys for its data and its
weights.

An array's axis *follows* a dimension, or the rows, if it has an entry for each of theirs. The fit's *verdict* notes
what each parameter's axes follow: a dimension, the unlabelled rows (`ROWS`), or codes that the body makes itself
(`FIRST`).
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl._fit.record import FIRST, ROWS, Signature, Verdict
from ppl._fit.replaying import Arrays
from ppl._graph import host, numpy_rules
from ppl._graph.graph import Graph
from ppl._language.discovery import Variation
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._model import Model
from ppl._utils.arrays import Shape
from ppl._utils.labels import Labels, positions
from ppl._utils.warnings import callback_errors_unlogged, warnings_ignored

VALUE = "/value"  # after an outcome's name, for its data in place of its distribution
WEIGHTS = "/weights"
_SOLVED = 1e-3  # how far a solver's result may move with its other points; the loosest tolerance in common use
_CANCELLING = 1000  # terms that cancel may be this many times their sum, whose rounding error grows as much
_GOLDEN = 0.6180339887498949  # the golden ratio less 1, whose multiples never repeat, modulo 1


class BodyError(Exception):
    """The user's body failed on data that a test gave it."""


def site_of(key: str) -> str:
    """The name of the site that a key belongs to."""
    return key.partition("/")[0]


class Axis(NamedTuple):
    """Where the entries of a dimension, or the rows, stand in another run.

    For example, with the labels c, a, d here and a, b, c there, `size` is 3 and `places` is [2, 0, −1].
    """

    name: str
    size: int  # in the other run
    places: np.ndarray  # where each entry stands there, or −1

    def fits(self, old: int, new: int) -> bool:
        """Whether it could describe an axis of length `old` in the other run and `new` in this one."""
        return self.size == old and len(self.places) == new


def leading(old: int, new: int, name: str = ROWS) -> Axis:
    """An axis of `new` entries that starts with the `old` ones of another run."""
    places = np.arange(new)
    return Axis(name, old, np.where(places < old, places, -1))


def labelled_axes(layout: Layout, others: Mapping[str, Labels], numbered: Collection[str]) -> list[Axis]:
    """An `Axis` for each dimension that has labels both in the layout and in `others`, except the `numbered` ones.

    The labels of those only count the rows, so equal labels do not mean the same row.
    """
    shared = {dim: labels for dim, labels in layout.dimensions.labels.items() if dim in others and dim not in numbered}
    return [Axis(dim, len(others[dim]), positions(labels, others[dim])) for dim, labels in shared.items()]


def followed(site: Site, old_shape: Shape, axes: Sequence[Axis], known: Sequence[str | None]) -> list[Axis | None]:
    """For each axis of a parameter, the one of `axes` that it follows, or None.

    The lengths must fit. The first choice is an axis that the site's `dims` or the `known` names give. If the length
    has changed, any that fits will do, unless the axis is known to follow `FIRST`.
    """
    found = []
    for number, (old, new) in enumerate(zip(old_shape, site.shape, strict=False)):
        names = [each[number] for each in (site.dims or (), known) if number < len(each)]
        fitting = [axis for axis in axes if axis.fits(old, new)]
        options = [axis for axis in fitting if axis.name in names]
        if old != new and FIRST not in names:
            options += fitting
        found.append(options[0] if options else None)
    return found


def axes_of_parameter(site: Site, old_shape: Shape, axes: Sequence[Axis], verdict: Verdict) -> list[Axis]:
    """An `Axis` for each axis of a parameter: the one that `followed` finds, or else one that keeps its first entries.

    The latter is named `ROWS` if it lost as many entries as the rows did, `FIRST` if it lost some other number, and ""
    if it lost none.
    """
    rows_lost = {axis.size - len(axis.places) for axis in axes if axis.name == ROWS} - {0}

    def unexplained(old: int, new: int) -> Axis:
        if old - new in rows_lost:
            return leading(old, new, ROWS)
        return leading(old, new, FIRST if new < old else "")

    found = followed(site, old_shape, axes, verdict.follows.get(site.name, ()))
    return [axis or unexplained(old, new) for axis, old, new in zip(found, old_shape, site.shape, strict=True)]


def lined_up(value: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    """A value of another run, rearranged along this run's axes.

    An entry that the other run lacks copies an old one. A float is then changed by up to an eighth, so that copies
    differ.
    """
    for number, axis in enumerate(axes):
        is_new = axis.places < 0
        counts = np.arange(len(axis.places))
        value = value.take(np.where(is_new, counts % max(axis.size, 1), axis.places), number)
        if value.dtype.kind == "f":
            factors = 1 + is_new * np.cos(counts) / 8
            value = value * factors[numpy_rules.positions(len(counts), number, value.ndim)]
    return value


def brief_layout(model: Model, traceable: bool | None = None, values: Arrays | None = None) -> Layout:
    """The layout of a body on data of a test's making, without its densities. If it fails, that is a `BodyError`."""
    with warnings_ignored(), callback_errors_unlogged():
        try:
            return model._layout(Variation(values=values or {}, is_brief=True), traceable=traceable)
        except Exception as error:
            raise BodyError(error) from error


class Probe:
    """A model whose parameters have these values. Calling it with some keys gives the arrays of each.

    Its other unknowns get fixed stand-ins: 0 for a continuous `draw` site, and 1 for the rest, such as an outcome of
    None.
    """

    def __init__(self, model: Model, layout: Layout, values: Arrays) -> None:
        self.model = model
        self.layout = layout
        self.values = values
        self._found: dict[str, list[np.ndarray]] = {}
        self._given: dict[int, np.ndarray] = {}  # by variable of the graph
        if not layout.is_traceable:
            self._graph = brief_layout(model, False, values).graph
            return
        self._graph = layout.graph
        for name, site in layout.of_kind("param", "draw", "observe").items():
            if site.kind != "observe" or site.value is None:
                is_noise = site.kind == "draw" and name not in layout.discrete
                value = values.get(name, 0 if is_noise else 1)
                self._given[self._graph.outputs[name].value] = np.broadcast_to(value, site.shape)

    def keys(self, others: Collection[str] = ()) -> list[str]:
        """The keys of the likelihoods, the derived values, and the outcomes' data and weights, followed by `others`."""
        derived = self.layout.of_kind("deterministic", "draw")
        outcomes = self.layout.likelihoods.values()
        data = [site.name + VALUE for site in outcomes if site.kind == "observe" and site.value is not None]
        weights = [site.name + WEIGHTS for site in outcomes if site.weights is not None]
        return [*self.layout.likelihoods, *derived, *data, *weights, *others]

    def every_key(self) -> list[str]:
        """`keys`, with those of the priors and the factors."""
        return self.keys([*self.values, *self.layout.of_kind("factor")])

    def _graph_of(self, keys: Iterable[str]) -> Graph:
        """The part of the graph that computes these keys from the values that are given."""

        def variables(key: str) -> list[int]:
            own = self._graph.outputs[site_of(key)]
            return [own.value] if key.endswith(VALUE) or own.arguments is None else own.arguments

        return self._graph.only({key: variables(key) for key in keys}).cut(self._given)

    def __call__(self, keys: Collection[str]) -> dict[str, list[np.ndarray]]:
        for key in keys:
            if key.endswith(WEIGHTS):
                weights = self.layout.sites[site_of(key)].weights
                self._found[key] = [] if weights is None else [weights]
        graph = self._graph_of(key for key in keys if key not in self._found)
        inputs = [self._given[variable] for variable in graph.inputs]
        with callback_errors_unlogged():
            try:
                self._found |= host.evaluate(graph, inputs)
            except RuntimeError as error:  # from a callback, as when a solver refuses its times
                raise BodyError(error) from error
        return {key: self._found[key] for key in keys}

    def arrays(self, key: str) -> list[np.ndarray]:
        """The arrays of one key."""
        return self._found[key] if key in self._found else self([key])[key]

    @cached_property
    def slack(self) -> float:
        """The relative error of a solver in the body, or 0 if it has none."""
        return _SOLVED if self._graph.has_open_loops() else 0

    def is_summary(self, key: str, lengths: set[int]) -> bool:
        """Whether a key is a derived value that reduces over an axis of one of these lengths, as a total of rows does.

        It must have no such axis itself, and be computed from an array that has. Without a graph, only the first is
        checked.
        """
        site = self.layout.sites.get(key)
        if site is None or site.kind not in ("deterministic", "draw") or lengths.intersection(site.shape):
            return False
        if not self.layout.is_traceable:
            return True
        graph = self._graph_of([key])
        operands = (variable for equation in graph.equations for variable in equation.inputs)
        return any(lengths.intersection(graph.types[variable].shape) for variable in operands)

    def agrees(self, other: "Probe", key: str, axes: Sequence[Axis] = ()) -> bool:
        """Whether each array of a key equals its counterpart in another run, wherever both have an entry.

        Entries are paired along any of `axes` whose lengths fit. An axis of unchanged length may also be paired by
        position, unless it is a labelled axis of the outcome itself.
        """
        arrays = self.arrays(key)
        others = other.arrays(key)
        outcome = self.layout.of_kind("observe").get(key)
        pairs = zip(arrays, others, strict=True)
        return len(arrays) == len(others) and all(_agree(*pair, axes, outcome, self.slack) for pair in pairs)

    def signatures(self, keys: Collection[str]) -> dict[str, Signature]:
        """The *signature* of each key: the shape, a weighted sum and its tolerance for each of its arrays."""
        return {key: [(each.shape, *_weighted_sum(each)) for each in arrays] for key, arrays in self(keys).items()}

    def begins_with(self, key: str, signature: Signature, slack: float = 0) -> bool:
        """Whether each array of a key starts, along every axis, with the array that the signature was made from."""
        arrays = self.arrays(key)
        if len(arrays) != len(signature):
            return False
        for array, (shape, total, tolerance) in zip(arrays, signature, strict=True):
            if not covers(array.shape, shape):
                return False
            found, own_tolerance = _weighted_sum(array[tuple(map(slice, shape))], slack)
            if not abs(found - total) <= max(tolerance, own_tolerance):
                return False
        return True


def covers(shape: Shape, other: Sequence[int]) -> bool:
    """Whether an array of one shape could start, along every axis, with an array of another."""
    return len(shape) == len(other) and all(own >= size for own, size in zip(shape, other, strict=True))


def probe_at(point: Arrays, verdict: Verdict, model: Model, layout: Layout | None = None) -> Probe:
    """The probe of a model that runs under a fit, with the fit's `point` lined up with the model's own axes.

    A parameter that `condition` has fixed is freed if the point has a value for it, and takes that value.
    """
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
    """A sum in which each entry has its own weight, so that their order counts; and its tolerance."""
    values = np.nan_to_num(array.astype(float).ravel(), nan=1, posinf=2, neginf=3)
    weights = 0.5 + (np.arange(values.size) * _GOLDEN) % 1
    return float(values @ weights), float(max(_rounding(array), slack) * abs(values).sum())


def _is_own_axis(outcome: Site, length: int, is_last: bool, axes: Sequence[Axis]) -> bool:
    """Whether an argument's axis of this length is a dimension of the outcome, and `axes` has that dimension.

    Its entries must then be paired by label. If several of the outcome's dimensions could be meant, `axes` must have
    all.
    """
    dims = zip(outcome.dims or outcome.aligned, outcome.shape, strict=False)
    names = [name for name, size in dims if size == length]
    if is_last and outcome.shape[-1:] == (length,):  # broadcasting pairs the last axes
        names = names[-1:]
    return bool(names) and {axis.name for axis in axes}.issuperset(names)


def _agree(array: np.ndarray, other: np.ndarray, axes: Sequence[Axis], outcome: Site | None, slack: float) -> bool:
    """Whether an array equals one of another run, for some choice of what each of its axes follows.

    Only entries that both runs have are compared, and NaN equals NaN.
    """
    if array.size and (array == array.flat[0]).all() and (other == array.flat[0]).all():
        return True  # whatever their lengths, as with the zeros that shape a draw
    if array.size == 1:
        array = array.reshape((1,) * other.ndim)
    if array.ndim != other.ndim:
        return False
    choices = []
    for number, (old, new) in enumerate(zip(other.shape, array.shape, strict=True)):
        options = [axis.places for axis in axes if axis.fits(old, new)]
        must_move = options and outcome and _is_own_axis(outcome, new, number == array.ndim - 1, axes)
        if old == new and not must_move:
            options.append(np.arange(new))
        choices.append(options)
    rounding = max(_rounding(array), _rounding(other))
    for places in itertools.product(*choices):
        is_matched: list[np.ndarray] = [each >= 0 for each in places]
        matches: list[np.ndarray] = [each[each >= 0] for each in places]
        own: np.ndarray = array[np.ix_(*is_matched)].astype(float)
        theirs: np.ndarray = other[np.ix_(*matches)].astype(float)
        # The scale stops at 1, so that a large offset does not hide a change in what varies.
        scale = min(1, abs(theirs[np.isfinite(theirs)]).max(initial=0))
        absolute = max(_CANCELLING * rounding, slack) * scale
        if np.allclose(own, theirs, rtol=max(rounding, slack), atol=absolute, equal_nan=True):
            return True
    return False
