"""Run a body with the values of some columns moved about, and see which outcomes and distributions change.

A cell is one value of a column among the model's arguments, and an entry one value of an outcome. A move gives, for
each cell of a column, the cell whose value it takes. A trial is one run of the body after some moves.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ppl._fit.replaying import Arrays
from ppl._graph import host
from ppl._language.discovery import Variation
from ppl._language.frozen import Frozen
from ppl._language.interpreter import Site, along_first
from ppl._language.layout import Layout
from ppl._leaks.columns import MovableColumn, is_movable
from ppl._matching import arguments
from ppl._model import Model
from ppl._utils.arrays import Numbers, broadcasts_to
from ppl._utils.warnings import warnings_ignored

# A relative change that is far more than the order of a sum can make, in double and in single precision.
_DOUBLE_ROUNDING = 1e-10
_SINGLE_ROUNDING = 1e-5
_IN_PLACE_TRIALS = 3  # shuffles after which a column that lines up with the outcome is taken to be in its order
_IN_PLACE_ENTRIES = 8  # that must have changed by then; so many line up by chance less than once in 256 times
_SPARE_TRIALS = 16  # beyond those that would tell every two cells apart if no values were tied
_PROBED = 32  # cells that are changed one at a time; enough for a few to lie inside a panel's short series
_MIN_CHOSEN = 4  # of those cells that are kept, so that some two are likely to differ
_SHRINKAGES = (1, 1e-3, 1e-6)  # of an arbitrary point; a judgement, to suit predictors of up to some millions
# The arguments of the built-in families that may be a total, a bound or a known error.
_MAY_BE_KNOWN = {"n", "low", "high", "scale", "df", "cov", "chol", "precision", "noise_cov"}


class Changes(NamedTuple):
    """What a trial changed. The flags are for the entries of the outcomes, flattened and joined."""

    values: np.ndarray  # whose value changed
    readers: np.ndarray  # whose distribution changed
    predicted: np.ndarray  # those of them in which an argument changed that is no known total, bound or error
    outcome: str | None  # the first whose value changed
    prior: str | None  # a site whose prior changed in more than a single number


class _Snapshot(NamedTuple):
    """One run of the body."""

    layout: Layout
    arguments: dict[str, list[tuple[np.ndarray, ...]]]  # of each site's distribution, each at a few fixed points


class Shuffler:
    """Runs trials on a model's columns, and watches the sites of these names. Constants are worked out afresh.

    With an `axis`, each array that has the rank of such a site, and its length along that axis, is shuffled along it.
    `returned` holds, by outcome, what `observe` is to hand back in every run, in place of the data.
    """

    def __init__(
        self, model: Model, names: Sequence[str], axis: int | None = None, returned: Arrays | None = None
    ) -> None:
        self._model = model._under(is_shuffled=True)
        self._names = names
        self._variation = Variation(returned=returned or {})
        self.generator = np.random.default_rng(0)
        given = arguments.columns_of(model).items()
        self.columns = {name: MovableColumn(each) for name, each in given if is_movable(each)}
        layout = self._model._layout(self._variation)
        self._centres = _prior_centres(layout)
        self._first = self._snapshot(layout)
        self.sites = [layout.sites[name] for name in names]
        observed = [site for site in self.sites if site.kind == "observe" and site.has_data]
        self.outcomes: dict[str, np.ndarray] = {site.name: site.value for site in observed}
        if axis is not None:
            self._shuffle_along(axis)
        self._varying = layout.graph.depending_on(layout.graph.inputs)  # the variables that read a parameter
        self.entries = sum(math.prod(site.shape) for site in self.sites)
        is_single = any(each.values.dtype in (np.float16, np.float32) for each in self.columns.values())
        self._rounding = _DOUBLE_ROUNDING if jax.config.jax_enable_x64 and not is_single else _SINGLE_ROUNDING

    def _shuffle_along(self, axis: int) -> None:
        """Set the axis of each column that lines up with a watched site along it."""
        lengths = {(len(site.shape), site.shape[axis]) for site in self.sites if axis < len(site.shape)}
        for column in self.columns.values():
            if axis < len(column.shape) and (len(column.shape), column.shape[axis]) in lengths:
                column.axis = axis

    def copies_of(self, outcome: np.ndarray) -> tuple[str, ...]:
        """The columns that are an outcome, or rise with it as the argument of a log does."""
        of_its_shape = [name for name, column in self.columns.items() if column.shape == outcome.shape]
        return tuple(name for name in of_its_shape if self.columns[name].ranks_like(outcome))

    def _snapshot(self, layout: Layout) -> _Snapshot:
        """The arguments of the outcomes' and the parameters' distributions, at a few fixed points.

        One point could hide what an argument reads. A link may saturate or overflow there, so the point is also taken
        nearer to 0. A term may be switched off, so the last point lies by the priors' centres, on their other side.
        """
        graph = layout.graph
        generator = np.random.default_rng(0)
        arbitrary = {variable: generator.uniform(0.1, 1.5, graph.types[variable].shape) for variable in graph.inputs}
        points = [[shrinkage * value for value in arbitrary.values()] for shrinkage in _SHRINKAGES]
        by_priors = dict(arbitrary)
        for name in layout.of_kind("param"):
            variable = graph.outputs[name].input
            if variable in arbitrary:
                value = arbitrary[variable]
                by_priors[variable] = np.ones_like(value) if name in layout.discrete else self._centres[name] - value
        points.append(list(by_priors.values()))
        watched = {name: _deciding(layout, name) for name in [*self._names, *layout.of_kind("param")]}
        part = graph.only(watched)
        by_point = [host.evaluate(part, point) for point in points]
        by_site = {name: list(zip(*(found[name] for found in by_point), strict=True)) for name in watched}
        return _Snapshot(layout, by_site)

    def _layout_after(self, moves: Mapping[str, np.ndarray]) -> Layout | None:
        """The layout after these moves; or None if the body then fails, as one that needs sorted times does."""

        def moved(name: str, _: object) -> object:
            return self.columns[name].moved(moves[name])

        model = arguments.with_columns(self._model, {name: partial(moved, name) for name in moves})
        try:
            with warnings_ignored():
                return self._with_first_codings(model)
        except Exception:
            return None

    def _with_first_codings(self, model: Model) -> Layout:
        """A model's layout, with the means, bases and knots that the unshuffled rows gave a formula or spline.

        Those are statistics of whole predictors. If one is a lag they change with any outcome, and so would every row.
        """
        first = self._first.layout
        layout = model._layout(self._variation, traceable=first.is_traceable)
        constants = {name: site.value for name, site in layout.of_kind("constant").items()}
        codings = {name: site.value for name, site in first.of_kind("constant").items() if site.is_coding}
        if all(np.array_equal(constants.get(name, ()), value) for name, value in codings.items()):
            return layout
        frozen = Frozen(layout.dimensions.labels, constants | codings, {}, {})
        return model._under(frozen=frozen)._layout(self._variation, traceable=first.is_traceable)

    def _has_same_sites(self, layout: Layout) -> bool:
        """Whether a run made the sites that the first did, with the watched ones in their shapes."""
        first = self._first.layout.sites
        if layout.sites.keys() != first.keys():
            return False
        return all(layout.sites[name].shape == first[name].shape for name in self._first.arguments)

    def trial(self, moves: Mapping[str, np.ndarray]) -> Changes | None:
        """What these moves of these columns change; or None if the body then fails, or makes other sites."""
        layout = self._layout_after(moves)
        if layout is None or not self._has_same_sites(layout):
            return None
        after = self._snapshot(layout)
        values, readers, predicted = zip(*(self._changes_of(site, after) for site in self.sites), strict=True)
        changed = (site.name for site, flags in zip(self.sites, values, strict=True) if flags.any())
        outcome = next(changed, None)
        priors = (name for name, site in layout.of_kind("param").items() if not site.imputes)
        prior = next((name for name in priors if self._prior_changed(name, after)), None)
        return Changes(np.concatenate(values), np.concatenate(readers), np.concatenate(predicted), outcome, prior)

    def trial_together(self, names: Sequence[str], move: np.ndarray) -> Changes | None:
        """The trial in which these columns all make the same move."""
        return self.trial(dict.fromkeys(names, move))

    def _differs_by_point(self, old: Sequence[np.ndarray], new: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`_differs` for one argument at each point.

        After the first point the scale is at least 1, as a tiny argument may carry the rounding of larger numbers.
        """
        return [self._differs(old[point], new[point], least_scale=min(point, 1)) for point in range(len(old))]

    def _differs(self, old: np.ndarray, new: np.ndarray, least_scale: float = 0) -> np.ndarray:
        """Flags for the elements that differ by more than rounding; or one flag, if the shapes differ."""
        if old.shape != new.shape:
            return np.ones((), bool)
        old = old.astype(float)
        scale = np.abs(old[np.isfinite(old)]).max(initial=least_scale)
        if old.size <= 1:
            scale = max(scale, 1)  # a mean may be 0 but for rounding
        return ~np.isclose(old, new.astype(float), rtol=0, atol=self._rounding * scale, equal_nan=True)

    def _changes_of(self, site: Site, after: _Snapshot) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One outcome's part of the three sets of flags in `Changes`."""
        values = np.zeros(site.shape, bool)
        if site.name in self.outcomes:
            values |= self._differs(site.value, after.layout.sites[site.name].value)
        old_arguments = self._first.arguments[site.name]
        new_arguments = after.arguments[site.name]
        readers = np.full(site.shape, len(old_arguments) != len(new_arguments))
        predicted = np.zeros(site.shape, bool)
        for old, new, predicts in zip(old_arguments, new_arguments, self._predicting(site), strict=False):
            flags = _by_entry(np.asarray(np.any(self._differs_by_point(old, new), 0)), site)
            readers |= flags
            predicted |= flags & predicts
        return values.ravel(), readers.ravel(), predicted.ravel()

    def _predicting(self, site: Site) -> list[bool]:
        """For each argument of a site's distribution, whether it is more than a known total, bound or error."""
        named = re.findall(r"(\w+)=\x00(\d+)", site.template)  # which has a NUL and its place for each argument
        never_known = {int(place) for name, place in named if name not in _MAY_BE_KNOWN}
        variables = _deciding(self._first.layout, site.name)
        return [variable in self._varying or place in never_known for place, variable in enumerate(variables)]

    def _prior_changed(self, name: str, after: _Snapshot) -> bool:
        """Whether an argument of a parameter's prior changed in more than a single number, however often repeated."""
        for old, new in zip(self._first.arguments[name], after.arguments[name], strict=False):
            for values, differs in zip(old, self._differs_by_point(old, new), strict=True):
                if np.unique(values[differs]).size > 1:
                    return True
        return False

    def search(self, is_worth_splitting: Callable[[Changes], bool]) -> Iterator[tuple[list[str], Changes | None]]:
        """Sets of columns that the outcomes are made from, found by halving, with what shuffling each set changes.

        A single column on which the body then fails comes with None.
        """
        waiting = [list(self.columns)] if self.columns else []
        while waiting:
            names = waiting.pop()
            columns = {name: self.columns[name] for name in names}
            changes = self.trial({name: each.shuffle(each.cells, self.generator) for name, each in columns.items()})
            if changes is not None and not changes.values.any():
                continue
            if len(names) > 1 and (changes is None or is_worth_splitting(changes)):
                half = len(names) // 2
                waiting += [names[half:], names[:half]]
            else:
                yield names, changes

    def chooses_rows(self, name: str) -> bool:
        """Whether a column's values decide how many entries the outcomes have, as those of a filter do."""
        column = self.columns[name]
        for source in column.pair(column.cells, self.generator):
            move = np.arange(column.values.size)
            move[column.cells[::2]] = source  # a shuffle would keep the count of each value, so half get one value
            layout = self._layout_after({name: move})
            if layout is not None and any(layout.sites.get(each.name, each).shape != each.shape for each in self.sites):
                return True
        return False

    def entry_of_cell(self, names: Sequence[str]) -> np.ndarray:
        """For each cell of columns that move together, the entry of the outcomes that it becomes, or −1 if unknown.

        Random halves are shuffled, and a cell is matched with the entry that changes whenever it does.
        """
        column = self.columns[names[0]]
        size = column.values.size
        # A history has one bit for each trial: whether the cell or the entry changed in it.
        cell_histories = np.zeros(size, np.uint64)
        entry_histories = np.zeros(self.entries, np.uint64)
        trials = min(2 * size.bit_length() + _SPARE_TRIALS, 64)
        for number in range(1, trials + 1):
            half = self.generator.permutation(column.cells)[: max(2, len(column.cells) // 2)]
            move = column.shuffle(half, self.generator)
            changes = self.trial_together(names, move)
            if changes is not None:
                cell_histories = 2 * cell_histories + column.changed_by(move)
                entry_histories = 2 * entry_histories + changes.values
            is_in_place = size == self.entries and not (entry_histories & ~cell_histories).any()
            has_seen_enough = np.count_nonzero(entry_histories) >= min(size, _IN_PLACE_ENTRIES)
            if is_in_place and has_seen_enough and number >= _IN_PLACE_TRIALS:
                return np.arange(size)
        return _matching_histories(cell_histories, entry_histories)

    def inner_cells(self, names: Sequence[str]) -> np.ndarray:
        """Some of the cells that go into most entries. The first values of a differenced series go into fewer."""
        column = self.columns[names[0]]
        cells = self.generator.permutation(column.cells)[:_PROBED]
        counts = np.zeros(len(cells), int)  # of the entries that each one changes
        for number, cell in enumerate(cells):
            move = np.arange(column.values.size)
            move[cell] = column.pair(column.cells, self.generator, cell)[-1]
            changes = self.trial_together(names, move)
            if changes is not None:
                counts[number] = changes.values.sum()
        highest = np.sort(counts)[-_MIN_CHOSEN:]
        return cells[counts >= highest.min()]

    def traced_rows(self, length: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """For each column that makes the first outcome, its length, and which of its rows makes each row, or −1.

        With a `length`, other columns are passed over.
        """
        shape = self.sites[0].shape
        for (name,), changes in self.search(lambda _: True):
            column = self.columns[name]
            if changes is None or length not in (None, column.shape[0]):
                continue
            entries = self.entry_of_cell([name])
            cells = np.flatnonzero(entries >= 0)
            origins = np.full(shape[0], -1)
            outcome_rows = np.unravel_index(entries[cells], shape)[0]
            origins[outcome_rows] = np.unravel_index(cells, column.shape)[0]
            yield column.shape[0], origins

    def origins_of_rows(self) -> np.ndarray:
        """For each row of the first outcome, the row of equally long data that it comes from, or −1 if unknown."""
        rows = self.sites[0].shape[0]
        found = (origins for _, origins in self.traced_rows(rows) if (origins >= 0).any())
        return next(found, np.full(rows, -1))

    def goes_with_rows(self, other: Numbers) -> bool:
        """Whether a column is in the order of the model's table: it equals one of its columns, or shares its index."""
        index = getattr(other, "index", None) if hasattr(other, "iloc") else None
        values = np.asarray(other)
        for column in self.columns.values():
            if index is not None and hasattr(column.original, "iloc") and index.is_(column.original.index):
                return True
            if len(column.cells) == column.values.size and np.array_equal(column.values, values):
                return True
        return False


def table_rows(model: Model, name: str) -> np.ndarray:
    """The row of the data that each of a site's rows comes from, counted back from the last, which is −1.

    If they cannot all be traced, they are taken to be the last rows in their order, since a lag leaves out the first.
    """
    shuffler = Shuffler(model, [name])
    traced = (origins - length for length, origins in shuffler.traced_rows() if (origins >= 0).all())
    return next(traced, np.arange(-shuffler.sites[0].shape[0], 0))


def _deciding(layout: Layout, name: str) -> list[int]:
    """The graph's variables for the arguments of a site's distribution, or for a deterministic site's value."""
    variables = layout.graph.outputs[name]
    return [variables.value] if layout.sites[name].kind == "deterministic" else variables.arguments or []


def _prior_centres(layout: Layout) -> dict[str, np.ndarray]:
    """By parameter, the centre of its prior in unconstrained coordinates, or 0 where that is not known."""
    known = host.Known(layout.graph)
    centres = {}
    for name in layout.of_kind("param"):
        bulk = layout.graph.outputs[name].bulk
        centre = np.asarray(0 if bulk is None else known(bulk.centre), float)
        centres[name] = np.where(np.isfinite(centre), centre, 0)
    return centres


def _matching_histories(of_cells: np.ndarray, of_entries: np.ndarray) -> np.ndarray:
    """For each cell, an entry with the same history; or −1 if it has none, never changed, or is like another cell."""
    order = np.argsort(of_entries, kind="stable")
    nearest = np.searchsorted(of_entries[order], of_cells).clip(max=len(order) - 1)
    entries = order[nearest]
    _, kinds, counts = np.unique(of_cells, return_inverse=True, return_counts=True)
    is_matched = (of_entries[entries] == of_cells) & (of_cells > 0) & (counts[kinds] == 1)
    return np.where(is_matched, entries, -1)


def _by_entry(flags: np.ndarray, site: Site) -> np.ndarray:
    """Given flags in the shape of a distribution's argument, flags for the site's entries that read those.

    An argument may have last axes of its own, as the probabilities of classes do. The fewest such axes are
    dropped that let the rest broadcast to the site.
    """
    for own_axes in range(flags.ndim + 1):
        leading = flags.any(tuple(range(flags.ndim - own_axes, flags.ndim)))
        for shape in (site.shape, site.batch_shape):
            if broadcasts_to(leading.shape, shape):
                return along_first(np.broadcast_to(leading, shape), len(site.shape))
    raise AssertionError("a single flag fits any shape")
