"""Test the arguments that are not by row, such as a table of groups or a list of labels."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ppl._decorator import Model
from ppl._errors import ModelError
from ppl._labels import Labels, as_labels, column_names, positions
from ppl._matching import arguments
from ppl._matching.trials import (
    MAX_ROWS,
    Cut,
    Failures,
    Members,
    Side,
    Trials,
    members_of,
    row_counts,
    with_orders,
)
from ppl._model.frozen import Order
from ppl._model.layout import Layout


def other_sizes(model: Model, layout: Layout) -> list[int]:
    """The lengths of the arguments' axes, other than the rows, that a dimension, an outcome or a whole argument has."""
    shapes = [shape for shape in map(arguments.shape_of, arguments.variables(model).values()) if shape]
    sizes = [len(labels) for labels in layout.dimensions.labels.values()]
    sizes += [size for site in layout.likelihoods.values() for size in site.shape] + [shape[0] for shape in shapes]
    skipped = {0, 1, *row_counts(layout)}
    return [size for size in dict.fromkeys(sizes) if size not in skipped and any(size in shape for shape in shapes)]


def examine_side(trials: Trials, size: int, rows: Sequence[Cut]) -> Side:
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
    if not members:
        return Side({}, size)
    codes = {} if dimension.is_indexed else _code_columns(model, size, rows)
    levels = levels_of(model, members, layout.dimensions.labels[dim])

    def tried(order: Order, kept: np.ndarray, codes: Mapping[str, np.ndarray]) -> Failures:
        cuts = [Cut(members, size, kept)]
        if len(kept) < size:
            for cut in {cut.size: cut for cut in rows}.values():
                looked_up = [np.isin(each, levels[kept]) for each in (*dimension.codes, *codes.values())]
                if looked_up := [each for each in looked_up if len(each) == cut.size]:
                    places = np.flatnonzero(np.all(looked_up, 0))[: min(cut.size - 1, MAX_ROWS)]
                    cuts.append(cut._replace(places=places))
        recoded = arguments.with_columns(model, {name: partial(_recoded, each, kept) for name, each in codes.items()})
        return trials.attempt(with_orders(recoded, orders | {dim: order}), cuts, is_by_row=False)

    usual, sides = orders.get(dim, "given"), []
    other: Order = "given" if usual == "fitted" or codes else "fitted"  # codes count the labels as they are given
    for order, recoded in ((usual, {}), (other, codes)):
        failures = tried(order, kept[::-1] if dimension.is_declared else kept, recoded)
        is_known = failures if not dimension.is_declared else not failures
        reordered = failures if is_known else tried(order, np.arange(size)[::-1], recoded)
        sides.append(Side(members, size, dim, order, failures, reordered))
        if not failures:
            break
    return min(sides, key=lambda side: (trials.weight(side.failures), trials.weight(side.reordered)))


def _code_columns(model: Model, size: int, rows: Sequence[Cut]) -> dict[str, np.ndarray]:
    """The columns that may be the positions of so many labels, each counted from 0."""
    found = {}
    for name, column in arguments.columns_of(model).items():
        if arguments.shape_of(column) in [(cut.size,) for cut in rows] and np.asarray(column).dtype.kind in "iuf":
            values = np.asarray(column)
            if values.min() >= 0 and values.max() <= size and np.ptp(values) < size and not (values % 1).any():
                found[name] = (values - (values.max() == size)).astype(int)
    return {name: codes for name, codes in found.items() if 2 * len(np.unique(codes)) > size}


def _recoded(codes: np.ndarray, kept: np.ndarray, column: Any) -> Any:
    """A column of codes, for the labels that were at these places."""
    places = np.zeros(codes.max() + kept.max() + 1, int)
    places[kept] = np.arange(len(kept))
    return (np.asarray(column) if isinstance(column, list | tuple) else column) + (places[codes] - codes)


def levels_of(model: Model, members: Members, labels: Labels) -> np.ndarray:
    """The level that each entry of these variables stands for, by any column or index that has the labels."""
    indexes = [getattr(value, "index", None) for name, value in arguments.variables(model).items() if name in members]
    columns = arguments.columns_of(model).items()
    own = [column for name, column in columns if name in members or name.rpartition("[")[0] in members]
    for column in [*own, *indexes]:
        with contextlib.suppress(ModelError, TypeError):
            if arguments.shape_of(column) == labels.shape:
                places = positions(as_labels(column, ""), labels)
                if np.array_equal(np.sort(places), np.arange(len(labels))):
                    return places
    return np.arange(len(labels))
