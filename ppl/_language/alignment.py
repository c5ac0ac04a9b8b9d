"""Put what a statement is given in the order of its dimensions, or refuse where two orders could be meant."""

import itertools
from typing import Any

import numpy as np

from ppl._graph.graph import Graph
from ppl._language.checks import widened
from ppl._language.dimensions import Dimension
from ppl._language.interpreter import ModelTrace, Site
from ppl._utils.arrays import compact, is_traced, numbers
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import are_same, as_labels, axes_of, categories, column_names, is_ordered, kind_of, positions
from ppl.distributions import Distribution


def aligned_data(value: Any, site: Site, run: ModelTrace) -> np.ndarray:
    """A site's data as numbers, in the order of its dimensions. The site notes what it was aligned to."""
    site.axes = axes_of(value)
    kept = run.frozen.kept(site.name) if run.frozen and site.kind == "data" else None
    aligned = run.dimensions.align(value, site.dims, site.where, kept)
    columns_dim = aligned.dims[-1] if aligned.dims else None
    if (
        run.frozen
        and aligned.value is value
        and not (columns_dim and run.dimensions.labels.get(columns_dim) is not None)
    ):
        value = run.frozen.in_column_order(value, site.where)
        aligned = aligned._replace(value=value)
    site.aligned, site.moved, site.columns = aligned.dims, aligned.moved, column_names(value)
    if site.columns and 1 in aligned.moved and columns_dim:
        site.columns = list(map(str, run.dimensions.labels[columns_dim]))
    array = widened(numbers(aligned.value, site.where))
    if site.dims or any(site.aligned):
        run.aligned.append(array)
    return array


def aligned_arguments(dist: Distribution, names: tuple[str, ...] | None, run: ModelTrace, where: str) -> Distribution:
    """The distribution with each labelled argument in the order of the dimensions that it matches."""

    def aligned(value: Any) -> Any:
        found = run.dimensions.align(value, names, f"{where}: an argument of its distribution", is_argument=True)
        if any(found.dims):
            run.aligned.append(numbers(found.value, where))
        return found.value

    return dist._rebuilt(aligned)


def class_dimension(name: str) -> str:
    return f"{name}_class"


def class_codes(value: Any, dist: Distribution, name: str, run: ModelTrace) -> Any:
    """A column of categories, for a distribution over classes, as the class of each row.

    Their labels become the dimension `name_class`, and a fit's hold for any later column. Ratings of 1 to 5 are classes
    0 to 4. Numbers that start at 0 already are classes, whichever of them occur.
    """
    import pandas as pd

    where, dim = f'observe("{name}")', class_dimension(name)
    if dist._classes is None:
        return value
    if (classes := run.frozen.labels.get(dim) if run.frozen else None) is not None and len(classes) == dist._classes:
        run.dimensions[dim] = Dimension(len(classes), classes)
    else:
        classes = None if is_traced(value) or value is None else _listed_classes(value, dist, where)
    if classes is None or value is None or is_traced(value):
        return value
    run.dimensions[dim] = Dimension(len(classes), classes)
    column = np.asarray(value, object)
    is_present = ~pd.isna(column)
    rows = as_labels(column[is_present], where)
    if kind_of(rows) == "numbers" and kind_of(classes) != "numbers":  # they are the classes' own numbers
        return value
    if ((found := positions(rows, classes)) < 0).any():
        raise ModelError(f"{where}: {quoted(rows[found < 0])[0]} is not one of the fitted classes, {some(classes)}")
    codes = np.full(column.shape, np.nan)
    codes[is_present] = found
    codes = codes.astype(int) if is_present.all() else codes
    return pd.Series(codes, value.index) if isinstance(value, pd.Series) else codes


def _listed_classes(value: Any, dist: Distribution, where: str) -> Any:
    """The labels of the classes, if the column's categories are those."""
    listed = categories(value)
    has_text = isinstance(next(iter(np.asarray(value if listed is None else listed, object).flat), None), str)
    if has_text and (listed is None or (dist._is_ordinal and not is_ordered(value))):
        raise ModelError(
            f"{where} holds text, which gives {dist!r} no order of its classes; list them in order, with "
            'pd.Categorical(column, ["low", "middle", "high"], ordered=True) or pl.Enum'
        )
    if listed is None or not len(listed):
        return None
    listed = as_labels(listed, where)
    counts_from_zero = kind_of(listed) == "numbers" and listed.min() == 0
    if counts_from_zero and listed.is_monotonic_increasing and len(listed) != dist._classes:
        return None
    if len(listed) != dist._classes or (counts_from_zero and not listed.is_monotonic_increasing):
        raise ModelError(
            f"{where} has the categories {some(listed)}, but {dist!r} has {dist._classes} classes, counted from "
            "0; list every class in order with .cat.set_categories, or pass the class of each row as a plain integer"
        )
    return listed


def check_order(run: ModelTrace, graph: Graph) -> None:
    """Once the body has run, refuse data whose order was in doubt. With a fit, the test of consistency does that."""
    for drawn, outcome in itertools.product(run.of_kind("draw"), run.of_kind("observe")):
        if drawn.columns != outcome.columns and sorted(drawn.columns or ()) == sorted(outcome.columns or ()):
            raise ModelError(
                f"{drawn.where} is given the columns {some(drawn.columns or ())}, but {outcome.where} takes them in "
                f"the order {some(outcome.columns or ())}; put the table's columns in that order"
            )
    if run.frozen is None:
        for site in run.of_kind("data", "observe", "constant"):
            _check_declared_later(site, run)
            _check_shuffled(site, run)
            if site.kind == "observe" and 0 in site.moved:
                _check_moved_alone(site, run, graph)


def _check_declared_later(site: Site, run: ModelTrace) -> None:
    """Note the dimensions that a value's labels match, of those that were declared after it was used."""
    among = site.dims or [name for name, each in run.dimensions.items() if not each.is_shuffled]
    site.aligned = list(site.aligned or [None] * len(site.axes))
    for axis, (name, labels) in enumerate(site.axes):
        dim = run.dimensions.matching(name, labels, among)
        if site.aligned[axis] or labels is None or dim not in run.dimensions.labels:
            continue
        if not are_same(labels, run.dimensions.labels[dim]):
            raise ModelError(
                f'{site.where} has the labels of "{dim}" in another order; declare that dimension before it, so that '
                "it can follow them"
            )
        site.aligned[axis] = dim


def _check_shuffled(site: Site, run: ModelTrace) -> None:
    for axis, dim in enumerate(site.dims or ()):
        dimension = run.dimensions[dim]
        if dimension.labels is None or not dimension.is_shuffled:
            continue
        own = site.axes[axis][1] if site.axes else None
        places = None if own is None else positions(own, dimension.labels)
        if places is None or (places < 0).any() or any(np.array_equal(places, codes) for codes in dimension.codes):
            raise ModelError(
                f'{site.where}: each "{dim}" has one row, and the rows are not in the order of its labels, so the '
                f'entries could be in either order; declare that of the rows first, with ppl.dim("{dim}", column)'
            )


def _check_moved_alone(site: Site, run: ModelTrace, graph: Graph) -> None:
    """An outcome whose rows followed their labels must not meet a column that stayed where it was."""
    for array in map(np.asarray, graph.only(graph.outputs[site.name].arguments).constants.values()):
        is_column = array.shape[:1] == site.shape[:1] and len(compact(array)) > 1
        if is_column and not any(
            each.size == array.size and np.allclose(each.flat, array.flat) for each in run.aligned
        ):
            raise ModelError(
                f'{site.where}: its rows have the labels of "{site.aligned[0]}" in another order, but its distribution '
                "reads a column that has no labels; put the table in the order of that dimension, with .loc"
            )
