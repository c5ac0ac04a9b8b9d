"""Test that what a body makes of a row depends on that row and the fit alone.

With its constants frozen, the body runs again on some of its rows, or some of its levels, and must give each the same
numbers. That also shows how to present a dimension's levels to the body, and what each parameter's axes follow.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ppl._errors import InvalidArgumentError, ModelError
from ppl._labels import Labels, as_labels, categories, column_names, positions, with_column_order
from ppl._modeling.discovery import Variation
from ppl._modeling.frozen import Order
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model
from ppl._results import arguments
from ppl._results.probing import ROWS, VALUE, Axis, Probe, agree, followed, labelled_axes, lined_up

_MAX_ROWS, _MAX_SINGLES, _MAX_GROUPS = 200, 5, 4
_LONG_BODY = 2000  # in steps; each run of one takes a good part of a second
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
    with warnings.catch_warnings(action="ignore"):  # such as NumPy's, of the spread of a single row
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
        self._summed = summed  # the lengths of other axes that a derived value may be a summary over

    def compared(self, model: Model, cuts: Sequence[Cut] = (), is_by_row: bool = True) -> Failures:
        """What comes out otherwise in this variant of the model, on the entries that the cuts keep."""
        base, verdict = self.base, self.verdict
        model = with_cuts(model, cuts, verdict.counts)
        layout = brief_layout(model, base.layout.is_traceable)
        if cuts and is_by_row:
            verdict.numbered += [dim for dim in _numbered(base.layout, layout, cuts[0]) if dim not in verdict.numbered]
        axes = labelled_axes(layout, base.layout.dimensions.labels, verdict.numbered)
        axes += [Axis(ROWS if is_by_row or number else "", cut.size, cut.places) for number, cut in enumerate(cuts)]
        values, moved = {}, []
        for name, site in layout.of_kind("param").items():
            if name in base.values:
                along = followed(site, base.values[name].shape, axes, verdict.follows.get(name, ()))
                values[name] = lined_up(base.values[name], along).reshape(site.shape)
                moved += [name] if site.dims or site.shape != base.values[name].shape else []
                if site.shape != base.values[name].shape:
                    known = verdict.follows.get(name, [None] * len(along))
                    verdict.follows[name] = [
                        (axis and axis.name) or old for axis, old in zip(along, known, strict=True)
                    ]
        verdict.optional += [name for name in base.values if name not in values and name not in verdict.optional]
        probe = Probe(model, layout, values)
        keys = [key for key in probe.keys(moved) if key.removesuffix(VALUE) in base.layout.sites]
        found, expected = probe(keys), base(keys)
        summed = [*self._summed, *(cut.size for cut in cuts[:1] if is_by_row)]
        outcomes = layout.of_kind("observe")
        differing = (key for key in keys if not agree(found[key], expected[key], axes, outcomes.get(key)))
        failures = {key: "changes" for key in differing if not base.is_summary(key, summed)}
        for site in layout.of_kind("param", "observe").values() if cuts and is_by_row else ():
            is_cut = site.name in keys and site.shape[:1] != base.layout.sites[site.name].shape[:1]
            if is_cut and site.is_tied and not site.batch_shape:
                failures[site.name] = "tied"
        for dim, dimension in layout.dimensions.items():
            if dim in base.layout.dimensions and dim not in verdict.varied:
                is_varied = dimension.given is not None or dimension.size != base.layout.dimensions[dim].size
                verdict.varied += [dim] * is_varied
        return failures

    def failing(self, cause: str, size: int | None = None) -> Failures:
        """All the sites that have an axis of this length, or all if none has."""
        sites = self.base.layout.sites
        keys = self.base.keys([name for name in self.base.values if sites[name].shape])
        return dict.fromkeys([key for key in keys if size in sites[key.removesuffix(VALUE)].shape] or keys, cause)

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
        """Of each cut by itself, until they weigh as much as the limit."""
        failures: Failures = {}
        for cut in cuts:
            if self.weight(failures) < limit:
                failures = self.attempt(model, [cut]) | failures
        return failures

    def weight(self, failures: Failures) -> float:
        """How much is lost by them. A prior matters only to new levels."""
        kinds = (self.base.layout.sites[key.removesuffix(VALUE)].kind for key in failures)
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
    singles = min(singles, 2) if len(layout.graph.steps) > _LONG_BODY else singles
    for size in row_counts(layout)[:_MAX_GROUPS]:
        if members := members_of(model, size):
            half = np.sort(generator.choice(size, min((size + 1) // 2, _MAX_ROWS), replace=False))[::-1]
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

    rows = np.unique(np.linspace(0, size - 1, _MAX_ROWS).astype(int))
    columns = [column for column in arguments.columns_of(model).values() if arguments.shape_of(column) == (size,)]
    sorts = [rows > 0, rows < size - 1]
    for column in columns[:_MAX_ROWS]:
        with contextlib.suppress(TypeError, ValueError):  # it holds objects that cannot be sorted
            ranks = pd.factorize(np.asarray(arguments.taken(column, [0], rows)), sort=True)[0]
            sorts += [ranks > 0, ranks < ranks.max(), ranks != ranks[0], ranks < 0]
    unmet, chosen = np.array(sorts), list[int]()
    while (unmet := unmet[unmet.any(1)]).size:
        best = int(unmet.sum(0).argmax())
        chosen.append(int(rows[best]))
        unmet = unmet[~unmet[:, best]]
    return chosen


def candidate_orders(layout: Layout) -> list[Orders]:
    """The ways to present the dimensions that rows look up, the likeliest first."""
    indexed = {dim: each for dim, each in layout.dimensions.items() if each.is_indexed}
    usual: Orders = {dim: "given" if each.is_declared else "fitted" for dim, each in indexed.items()}
    options: list[Orders] = [usual, dict.fromkeys(indexed, "given"), dict.fromkeys(indexed, "fitted")]
    for dim, each in indexed.items():
        options.append(usual | {dim: "fitted" if each.is_declared else "given"})
        if not each.is_declared and len(each.codes[0]) == each.size:
            options.append(usual | {dim: "rows"})
    return [each for place, each in enumerate(options) if each not in options[:place]]


def _untyped(model: Model, names: Collection[str]) -> Model:
    """The model with these columns stripped of their categories, and the columns of these tables reversed."""

    def reverse(name: str, value: Any) -> Any:
        return with_column_order(value, (column_names(value) or [])[::-1]) if name in names else value

    columns = {name: arguments.without_categories for name in names if name not in _tables(model)}
    return arguments.with_variables(arguments.with_columns(model, columns), reverse)


def _tables(model: Model) -> list[str]:
    return [name for name, value in arguments.variables(model).items() if len(column_names(value) or ()) > 1]


def _read_types(trials: Trials, model: Model, cuts: Sequence[Cut], names: list[str]) -> list[str]:
    """Those of the columns and tables that bring new failures when they are `_untyped`, found by halving."""
    weight = trials.weight(trials.verdict.failures)
    failures = trials.on_rows(_untyped(model, names), cuts, weight + 1) if names else {}
    if failures.keys() <= trials.verdict.failures.keys():
        return []
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    return names if len(names) == 1 else [name for half in halves for name in _read_types(trials, model, cuts, half)]


def examine(probe: Probe, orders: Sequence[Orders], summed: Collection[int] = ()) -> Verdict:
    """The verdict on a body under the best of these orders, all of which give the run that was probed."""
    model, layout = probe.model, probe.layout
    cuts = row_cuts(model, layout)
    categorical = [name for name, column in arguments.columns_of(model).items() if categories(column) is not None]
    typed = categorical + _tables(model)
    trials = Trials(probe, Verdict(orders=orders[0]), summed)
    # Most bodies pass at once, whatever the types.
    if trials.on_rows(_untyped(with_orders(model, orders[0]), typed), cuts, 1e-9):
        trials = _best(probe, orders, cuts, summed)
        trials.verdict.typed = _read_types(trials, with_orders(model, trials.verdict.orders), cuts, typed)
    verdict = trials.verdict
    verdict.body, verdict.settings = arguments.identity(model)
    verdict.rows = list({cut.size: cut.members for cut in cuts}.values())
    told = {1, *(cut.size for cut in cuts)}
    for name, site in layout.likelihoods.items():
        is_untold = site.shape and site.shape[0] not in told
        if is_untold and (site.is_tied or any(site.shape[0] in each.shape for each in probe([name])[name])):
            verdict.failures = trials.failing("untold", site.shape[0]) | verdict.failures
    verdict.sides = [_side(trials, size, cuts) for size in _other_sizes(model, layout)[:_MAX_GROUPS]]
    return verdict


def examine_on_new_data(model: Model, probe_of: Callable[[Model], Probe], stored: Verdict) -> Verdict:
    """The verdict on another body than the fit's, or for a fit that has none, as far as this data can show it."""
    found: list[tuple[int, Verdict]] = []
    options: list[Orders] = [{}, dict.fromkeys(model._frozen.labels, "given")]
    for orders in options:
        try:
            probe = probe_of(with_orders(model, orders))
        except Exception:  # the body is the user's, and may raise anything
            if orders is options[-1] and not found:
                raise
            continue
        sizes = [each.size for each in probe.layout.dimensions.values() if each.is_indexed]
        verdict = examine(probe, [orders], sizes)
        verdict.numbered += stored.numbered
        verdict.optional += stored.optional
        stretched = _stretched(probe, probe_of, verdict)
        verdict.failures |= stored.failures if stretched is None else stretched
        found.append((len(verdict.failures.keys() - probe.values.keys()), verdict))
        if not found[-1][0]:
            break
    return min(found, key=lambda each: each[0])[1]


def _stretched(probe: Probe, probe_of: Callable[[Model], Probe], verdict: Verdict) -> Failures | None:
    """What changes with one more row, of larger numbers, which one row or a grid cannot show. None if there is none."""
    for size in row_counts(probe.layout)[:1]:
        members, places = members_of(probe.model, size), np.append(np.arange(size), size - 1)
        longer = with_cuts(probe.model, [Cut(members, size, places)], verdict.counts)
        for kinds in ("iuf", "f"):  # whole numbers may be labels, or outcomes that have a bound
            with contextlib.suppress(Exception):
                base = probe_of(arguments.with_last_row_raised(longer, size + 1, kinds))
                return Trials(base, verdict).compared(base.model, [Cut(members, size + 1, places[:-1])])
    return None


def _best(probe: Probe, orders: Sequence[Orders], cuts: Sequence[Cut], summed: Collection[int]) -> Trials:
    integers = [value for value in arguments.variables(probe.model).values() if type(value) is int]
    has_counts = any(cut.size in integers for cut in cuts)
    best, least = None, np.inf
    for counts, order in ((counts, order) for order in orders for counts in (False, True)[: 1 + has_counts]):
        trials = Trials(probe, Verdict(counts=counts, orders=order), summed)
        trials.verdict.failures = trials.on_rows(with_orders(probe.model, order), cuts, least)
        if (weight := trials.weight(trials.verdict.failures)) < least:
            best, least = trials, weight
        if not least:
            break
    assert best is not None
    return best


def _other_sizes(model: Model, layout: Layout) -> list[int]:
    """The lengths of the arguments' axes, other than the rows, that a dimension, an outcome or a whole argument has."""
    shapes = [shape for shape in map(arguments.shape_of, arguments.variables(model).values()) if shape]
    sizes = [len(labels) for labels in layout.dimensions.labels.values()]
    sizes += [size for site in layout.likelihoods.values() for size in site.shape] + [shape[0] for shape in shapes]
    skipped = {0, 1, *row_counts(layout)}
    return [size for size in dict.fromkeys(sizes) if size not in skipped and any(size in shape for shape in shapes)]


def _side(trials: Trials, size: int, rows: Sequence[Cut]) -> Side:
    """Run the body without the first and the last of so many entries, and without the rows that look those up."""
    model, layout, orders = trials.base.model, trials.base.layout, trials.verdict.orders
    dim = next((dim for dim, labels in layout.dimensions.labels.items() if len(labels) == size), None)
    is_outcomes = any(size in site.shape for site in layout.likelihoods.values())
    tables = [column_names(value) for value in arguments.variables(model).values()]
    is_columns = is_outcomes or (dim is not None and list(map(str, layout.dimensions.labels[dim])) in tables)
    members, kept = members_of(model, size, any_axis=is_columns), np.arange(1, max(size - 1, 2))
    if dim is None:
        failures = trials.attempt(with_orders(model, orders), [Cut(members, size, kept)], is_by_row=False)
        is_kept = {
            key: cause == "changes" and not trials.base.is_summary(key, [size]) for key, cause in failures.items()
        }
        return Side(members, size, failures={key: cause for key, cause in failures.items() if is_kept[key]})
    dimension = layout.dimensions[dim]
    members = {name: axes for name, axes in members.items() if axes[0] == 0 or not dimension.is_indexed}
    cuts = [Cut(members, size, kept[::-1] if dimension.is_declared else kept)]
    levels = _levels_of(model, members, layout.dimensions.labels[dim])[kept]
    for cut in {cut.size: cut for cut in rows}.values():
        if looked_up := [np.isin(codes, levels) for codes in dimension.codes if len(codes) == cut.size]:
            cuts.append(cut._replace(places=np.flatnonzero(np.all(looked_up, 0))[: min(cut.size - 1, _MAX_ROWS)]))
    sides, usual = [], orders.get(dim, "given")
    for order in (usual, "given" if usual == "fitted" else "fitted") if members else ():
        variant = with_orders(model, orders | {dim: order})
        sides.append(side := Side(members, size, dim, order, trials.attempt(variant, cuts, is_by_row=False)))
        if not side.failures:
            break
        backwards = [Cut(members, size, np.arange(size)[::-1])]
        side.reordered = trials.attempt(variant, backwards, is_by_row=False) if dimension.is_declared else side.failures
    return min(
        sides, key=lambda side: (trials.weight(side.failures), trials.weight(side.reordered)), default=Side({}, size)
    )


def _levels_of(model: Model, members: Members, labels: Labels) -> np.ndarray:
    """The level that each entry of these variables stands for, by any column or index that has the labels."""
    indexes = [getattr(value, "index", None) for name, value in arguments.variables(model).items() if name in members]
    for column in [*arguments.columns_of(model).values(), *indexes]:
        with contextlib.suppress(ModelError, TypeError):
            if arguments.shape_of(column) == labels.shape:
                places = positions(as_labels(column, ""), labels)
                if np.array_equal(np.sort(places), np.arange(len(labels))):
                    return places
    return np.arange(len(labels))
