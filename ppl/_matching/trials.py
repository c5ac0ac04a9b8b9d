"""Runs of a body on some of its rows, each compared with one on all of them; and the verdict that they add to."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ppl._decorator import Model
from ppl._errors import InvalidArgumentError, ModelError
from ppl._labels import Labels, column_names, positions
from ppl._matching import arguments
from ppl._matching.probing import FIRST, ROWS, Axis, Probe, agree, followed, labelled_axes, lined_up, site_of
from ppl._model.discovery import Variation
from ppl._model.frozen import Order
from ppl._model.layout import Layout
from ppl._warnings import warnings_ignored

MAX_ROWS, _MAX_SINGLES, MAX_GROUPS = 200, 5, 4
LONG_BODY = 2000  # in steps; each run of one takes a good part of a second
Failures = dict[str, str]  # by key of a `Probe`, the cause: "changes", "raises", "tied" or "untold"
Orders = dict[str, Order]
Members = dict[str, list[int]]  # the variables that have an axis of some length, and those axes


@dataclass
class Side:
    """The verdict on arguments that are not by row, such as a table of groups. It holds when they are others."""

    members: Members
    size: int
    dim: str | None = None  # whose size their length is
    order: Order | None = None  # that it needs then
    failures: Failures = field(default_factory=dict)  # on some of the entries
    reordered: Failures = field(default_factory=dict)  # on all of them, in another order


@dataclass
class Verdict:
    body: str = ""  # these two are as `arguments.identity`
    settings: str = ""
    rows: list[Members] = field(default_factory=list)
    counts: bool = False  # whether an argument that equals the number of rows is that number
    orders: Orders = field(default_factory=dict)
    failures: Failures = field(default_factory=dict)
    sides: list[Side] = field(default_factory=list)
    follows: dict[str, list[str | None]] = field(default_factory=dict)  # by parameter and axis: a dimension, or ROWS
    numbered: list[str] = field(default_factory=list)  # the dimensions whose labels only count the rows
    varied: list[str] = field(default_factory=list)  # the dimensions that were given other labels
    typed: list[str] = field(default_factory=list)  # the columns whose categories, and tables whose order, it reads
    optional: list[str] = field(default_factory=list)  # the parameters that some of the rows do without

    def is_about(self, model: Model) -> bool:
        """Whether a model is the same body, and the arguments that were cut together still have one length."""
        shapes = {name: arguments.shape_of(value) for name, value in arguments.variables(model).items()}
        lengths = [
            {shapes[n][axes[0]] for n, axes in each.items() if shapes.get(n, ())[axes[0] :]} for each in self.rows
        ]
        return (self.body, self.settings) == arguments.identity(model) and all(len(each) < 2 for each in lengths)


class Cut(NamedTuple):
    members: Members
    size: int
    places: np.ndarray


def brief_layout(model: Model, traceable: bool | None = None) -> Layout:
    with warnings_ignored():  # such as NumPy's, of the spread of a single row
        return model._layout(Variation(is_brief=True), traceable=traceable)


def with_orders(model: Model, orders: Mapping[str, Order]) -> Model:
    return model._under(frozen=replace(model._frozen, orders=dict(orders)))


def with_cuts(model: Model, cuts: Sequence[Cut], counts: bool = False) -> Model:
    def changed(name: str, value: Any) -> Any:
        for cut in cuts:
            if counts and type(value) is int and value == cut.size:
                return len(cut.places)
            value = arguments.taken(value, cut.members[name], cut.places) if name in cut.members else value
        return value

    return arguments.with_variables(model, changed)


def members_of(model: Model, size: int, *, any_axis: bool = False) -> Members:
    """A table has rows alone, unless `any_axis`, and so has a square array that is not symmetric."""
    found = {}
    for name, value in arguments.variables(model).items():
        axes = [axis for axis, length in enumerate(arguments.shape_of(value)) if length == size]
        if hasattr(value, "columns") and not any_axis:
            is_square = len(axes) == 2 and column_names(value) == list(map(str, getattr(value, "index", ())))
            axes = axes if is_square else [axis for axis in axes if axis == 0]
        elif len(axes) > 1 and not (isinstance(value, np.ndarray) and np.array_equal(value, value.T)):
            axes = axes[:1]
        if axes:
            found[name] = axes
    return found


def row_counts(layout: Layout) -> list[int]:
    """The lengths of the first axes of the outcomes, or of the derived values in a model that has none."""
    sites = layout.likelihoods or layout.of_kind("deterministic", "draw")
    return list(dict.fromkeys(site.shape[0] for site in sites.values() if site.shape and site.shape[0]))


class Trials:
    """Runs of a body on changed data, each compared with one on all of it."""

    def __init__(self, base: Probe, verdict: Verdict, summed: Collection[int] = ()) -> None:
        self.base, self.verdict = base, verdict
        self.summed = summed  # the lengths of other axes that a derived value may be a summary over

    def probed(self, model: Model, cuts: Sequence[Cut], is_by_row: bool = True) -> tuple[Probe, list[Axis]]:
        """This variant of the model at the same point, and how its axes stand to those of the whole."""
        base, verdict = self.base, self.verdict
        model = with_cuts(model, cuts, verdict.counts)
        layout = brief_layout(model, base.layout.is_traceable)
        if cuts and is_by_row:
            verdict.numbered += [dim for dim in _numbered(base.layout, layout, cuts[0]) if dim not in verdict.numbered]
        axes = labelled_axes(layout, base.layout.dimensions.labels, verdict.numbered)
        axes += [Axis(ROWS if is_by_row or number else "", cut.size, cut.places) for number, cut in enumerate(cuts)]
        values = {}
        for name in (name for name in layout.of_kind("param") if name in base.values):
            site, shape = layout.sites[name], base.values[name].shape
            known = verdict.follows.get(name, [None] * len(shape))
            along = followed(site, shape, axes, known)
            for number, (old, new) in enumerate(zip(shape, site.shape, strict=True)):
                if along[number] is None and new < old:
                    along[number] = first = Axis(FIRST, old, np.arange(new))
                    axes.append(first)
            values[name] = lined_up(base.values[name], along).reshape(site.shape)
            if site.shape != shape:
                verdict.follows[name] = [(axis and axis.name) or old for axis, old in zip(along, known, strict=True)]
        verdict.optional += [name for name in base.values if name not in values and name not in verdict.optional]
        return Probe(model, layout, values), axes

    def compared(self, model: Model, cuts: Sequence[Cut] = (), is_by_row: bool = True) -> Failures:
        """What comes out otherwise in this variant of the model, on the entries that the cuts keep."""
        base, verdict = self.base, self.verdict
        probe, axes = self.probed(model, cuts, is_by_row)
        layout = probe.layout
        moved = [n for n, value in probe.values.items() if layout.sites[n].dims or value.shape != base.values[n].shape]
        keys = [key for key in probe.keys(moved) if site_of(key) in base.layout.sites]
        found, expected = probe(keys), base(keys)
        summed = [*self.summed, *(cut.size for cut in cuts[:1] if is_by_row)]
        outcomes = layout.of_kind("observe")
        differing = (key for key in keys if not agree(found[key], expected[key], axes, outcomes.get(key)))
        failures = {key: "changes" for key in differing if not base.is_summary(key, summed)}
        if cuts and is_by_row:
            for site in layout.of_kind("param", "observe").values():
                is_cut = site.name in keys and site.shape[:1] != base.layout.sites[site.name].shape[:1]
                if is_cut and site.is_tied and not site.batch_shape:
                    failures[site.name] = "tied"
        for dim, dimension in layout.dimensions.items():
            if dim in base.layout.dimensions and dim not in verdict.varied:
                is_varied = dimension.given is not None or dimension.size != base.layout.dimensions[dim].size
                if is_varied:
                    verdict.varied.append(dim)
        return failures

    def failing(self, cause: str, size: int | None = None) -> Failures:
        """All the sites that have an axis of this length, or all if none has."""
        sites = self.base.layout.sites
        keys = self.base.keys([name for name in self.base.values if sites[name].shape])
        return dict.fromkeys([key for key in keys if size in sites[site_of(key)].shape] or keys, cause)

    def attempt(self, model: Model, cuts: Sequence[Cut], is_by_row: bool = True) -> Failures:
        """`compared`, where an error is a failure too, unless it is of a scale that few rows make 0, or the like."""
        try:
            return self.compared(model, cuts, is_by_row)
        except InvalidArgumentError:
            return {}
        except Exception as error:  # the body is the user's, and may raise anything
            if cuts and len(cuts[0].places) == 1 < cuts[0].size - 1 and not isinstance(error, ModelError):
                pair = np.append(cuts[0].places, cuts[0].places - 1) % cuts[0].size
                return self.attempt(model, [cuts[0]._replace(places=pair)], is_by_row)
            return self.failing("raises", cuts[0].size if cuts and is_by_row else None)

    def on_rows(self, model: Model, cuts: Sequence[Cut], limit: float = np.inf) -> Failures:
        """The trials of each cut by itself, until they weigh as much as the limit."""
        failures: Failures = {}
        for cut in cuts:
            if self.weight(failures) < limit:
                failures = self.attempt(model, [cut]) | failures
        return failures

    def weight(self, failures: Failures) -> float:
        """How much is lost by them. A prior matters only to new levels."""
        kinds = (self.base.layout.sites[site_of(key)].kind for key in failures)
        return sum({"param": 0.001, "observe": 1000}.get(kind, 1) for kind in kinds)


def _numbered(whole: Layout, part: Layout, cut: Cut) -> Iterator[str]:
    """The dimensions that have a label for each row, which does not stay with its row."""

    def by_row(layout: Layout, dim: str) -> Labels:
        dimension = layout.dimensions[dim]
        return layout.dimensions.labels[dim][dimension.codes[0] if dimension.codes else slice(None)]

    for dim in whole.dimensions.labels.keys() & part.dimensions.labels.keys():
        if whole.dimensions[dim].size != cut.size:
            continue
        old, new = by_row(whole, dim), by_row(part, dim)
        has_own = (len(old), len(new)) == (cut.size, len(cut.places))
        if has_own and (positions(new, old[cut.places].unique()) < 0).any():
            yield dim


def row_cuts(model: Model, layout: Layout, singles: int = _MAX_SINGLES) -> list[Cut]:
    """For each table of rows: half of them, shuffled; two; and single ones that between them are of every sort."""
    cuts, generator = [], np.random.default_rng(0)
    singles = min(singles, 2) if len(layout.graph.equations) > LONG_BODY else singles
    for size in row_counts(layout)[:MAX_GROUPS]:
        if members := members_of(model, size):
            half = np.sort(generator.choice(size, min((size + 1) // 2, MAX_ROWS), replace=False))[::-1]
            cuts.append(Cut(members, size, np.roll(half, len(half) // 3)))
            rows = _telling_rows(model, size)
            pair = np.array([rows[0], (rows[0] + size // 2) % size]) if rows else None
            cuts += [Cut(members, size, pair)] if pair is not None and size > 3 and singles > 1 else []
            cuts += [Cut(members, size, np.array([row])) for row in rows[:singles]]
    return cuts


def _telling_rows(model: Model, size: int) -> list[int]:
    """A few rows among which each column is above its least value, below its greatest, not its first, and missing.

    A statistic of one row can equal that of all only if the row is at one of those places.
    """
    import pandas as pd

    rows = np.unique(np.linspace(0, size - 1, MAX_ROWS).astype(int))
    columns = [column for column in arguments.columns_of(model).values() if arguments.shape_of(column) == (size,)]
    sorts = [rows > 0, rows < size - 1]
    for column in columns[:MAX_ROWS]:
        with contextlib.suppress(TypeError, ValueError):  # it holds objects that cannot be sorted
            ranks = pd.factorize(np.asarray(arguments.taken(column, [0], rows)), sort=True)[0]
            sorts += [ranks > 0, ranks < ranks.max(), ranks != ranks[0], ranks < 0]
    unmet, chosen = np.array(sorts), list[int]()
    while (unmet := unmet[unmet.any(1)]).size:
        best = int(unmet.sum(0).argmax())
        chosen.append(int(rows[best]))
        unmet = unmet[~unmet[:, best]]
    return chosen
