"""Put what a statement is given in the order of its dimensions, or refuse where two orders could be meant.

A *site* is what one statement makes, and an *outcome* is the site of an `observe`. An axis has *moved* if its entries
were reordered to follow the labels of a dimension. A dimension is *shuffled* if `index` met each of its labels in just
one row, and not in their order. `run.frozen` is what a fit kept, if the body is being run again under that fit.
"""

import itertools

import numpy as np

from ppl._graph.graph import Graph
from ppl._language.checks import widened
from ppl._language.dimensions import Dimension
from ppl._language.frozen import table_key
from ppl._language.interpreter import ModelTrace, Site
from ppl._utils.arrays import Numbers, compact, is_traced, numbers
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import Labels, are_same, as_labels, kind_of, positions
from ppl._utils.tables import axes_of, categories, column_names, is_ordered
from ppl.distributions import Distribution


def aligned_data(value: Numbers, site: Site, run: ModelTrace) -> np.ndarray:
    """A site's data as numbers, in the order of its dimensions.

    Under a fit, the columns of a table that no dimension labels are put in the fitted order. This also sets the site's
    `axes`, `aligned`, `moved` and `columns`, and lists the array in `run.aligned` if it has any dimension.
    """
    kept = run.frozen.kept(site.name) if run.frozen and site.kind == "data" else None
    site.axes = axes_of(value)
    aligned, site.aligned, site.moved = run.dimensions.align(value, site.dims, site.where, kept)
    column_labels = run.dimensions.labels.get(site.aligned[-1] or "") if site.aligned else None
    if run.frozen and aligned is value and column_labels is None:
        aligned = value = run.frozen.in_column_order(value, table_key(site.kind, site.name), site.where)
    site.columns = column_names(value)
    if site.columns and 1 in site.moved and column_labels is not None:
        site.columns = list(map(str, column_labels))
    array = widened(numbers(aligned, site.where))
    if site.dims or any(site.aligned):
        run.aligned.append(array)
    return array


def aligned_arguments(dist: Distribution, names: tuple[str, ...] | None, run: ModelTrace, where: str) -> Distribution:
    """The distribution with each labelled argument in the order of the dimensions that it matches."""

    def aligned(value: object) -> object:
        found = run.dimensions.align(value, names, f"{where}: an argument of its distribution", is_argument=True)
        if any(found.dims):
            run.aligned.append(numbers(found.value, where))
        return found.value

    return dist._rebuilt(aligned)


def aligned_weights(weights: Numbers, site: Site, run: ModelTrace) -> Numbers:
    """An outcome's weights, in the order of its first dimensions.

    Except under a fit, weights are refused if the outcome's rows have moved and nothing shows that the weights are in
    the new order, since each could then meet the wrong row.
    """
    where = f"{site.where}: weights"
    dims = site.dims[: np.ndim(weights)] if site.dims else ()
    found = run.dimensions.align(weights, dims or None, where)
    if site.moved and run.frozen is None and not is_traced(weights):
        array = numbers(found.value, where)
        varying = [axis for axis, size in enumerate(compact(array).shape) if size > 1]
        for axis in set(site.moved).intersection(varying).difference(found.moved):
            labels = run.dimensions.labels[str(site.aligned[axis])]
            came_in_order = any(own is not None and are_same(own, labels) for _, own in axes_of(weights))
            if not came_in_order and not _is_aligned(array, run):
                raise ModelError(
                    f'{site.where} has the labels of "{site.aligned[axis]}" in another order, but its weights have no '
                    "labels; pass a column with the same index, or put the table in the order of that dimension"
                )
    return found.value


def _is_aligned(array: np.ndarray, run: ModelTrace) -> bool:
    """Whether an array holds the numbers of one that a statement has put in its dimensions' order."""
    return any(each.size == array.size and np.allclose(each.flat, array.flat, atol=0) for each in run.aligned)


def class_dimension(name: str) -> str:
    """The name of the dimension that labels the classes of a categorical outcome."""
    return f"{name}_class"


def class_codes(value: Numbers | None, dist: Distribution, site: Site, run: ModelTrace) -> Numbers | None:
    """An outcome's value with each category replaced by its class number, if the distribution is over classes.

    The categories 1 to 5 become the classes 0 to 4, and are declared as the dimension `<name>_class`. Under a fit, the
    fitted categories decide the numbers. A value for which no categories are known is returned as it is.
    """
    if dist._classes is None:
        return value
    dim = class_dimension(site.name)
    has_data = value is not None and not is_traced(value)
    classes = run.frozen.labels.get(dim) if run.frozen else None
    if classes is None or len(classes) != dist._classes:
        classes = _listed_classes(value, dist, site.where) if has_data else None
    if classes is None:
        return value
    run.dimensions[dim] = Dimension(len(classes), classes)
    return _as_codes(value, classes, site.where) if has_data else value


def _as_codes(value: Numbers | None, classes: Labels, where: str) -> Numbers | None:
    """The place of each row's label among the classes, and NaN for a missing one. Other labels are refused."""
    import pandas as pd

    column = np.asarray(value, object)
    is_present = ~pd.isna(column)
    labels = as_labels(column[is_present], where)
    if kind_of(labels) == "numbers" and kind_of(classes) != "numbers":  # the column holds class numbers already
        return value
    places = positions(labels, classes)
    if (places < 0).any():
        raise ModelError(f"{where}: {quoted(labels[places < 0])[0]} is not one of the fitted classes, {some(classes)}")
    codes = np.full(column.shape, np.nan)
    codes[is_present] = places
    if is_present.all():
        codes = codes.astype(int)
    return pd.Series(codes, value.index) if isinstance(value, pd.Series) else codes


def _listed_classes(value: Numbers | None, dist: Distribution, where: str) -> "Labels | None":
    """A column's categories, if it has one for each class of the distribution.

    The result is None if it has no categories, or if they are another count of numbers that start at 0 and so are class
    numbers already. Any other mismatch is refused, as is text whose order is not given.
    """
    listed = categories(value)
    items = np.asarray(value if listed is None else listed, object)
    has_text = items.size > 0 and isinstance(items.flat[0], str)
    if has_text and (listed is None or (dist._is_ordinal and not is_ordered(value))):
        raise ModelError(
            f"{where} holds text, which gives {dist!r} no order of its classes; list them in order, with "
            'pd.Categorical(column, ["low", "middle", "high"], ordered=True) or pl.Enum'
        )
    if listed is None or not len(listed):
        return None
    labels = as_labels(listed, where)
    has_every_class = len(labels) == dist._classes
    counts_from_zero = kind_of(labels) == "numbers" and labels.min() == 0
    is_unsorted_count = counts_from_zero and not labels.is_monotonic_increasing
    if is_unsorted_count or not (has_every_class or counts_from_zero):
        raise ModelError(
            f"{where} has the categories {some(labels)}, but {dist!r} has {dist._classes} classes, counted from "
            "0; list every class in order with .cat.set_categories, or pass the class of each row as a plain integer"
        )
    return labels if has_every_class else None


def check_order(run: ModelTrace, graph: Graph) -> None:
    """Once the body has run, refuse data whose order is in doubt.

    A `draw` and an outcome that have the same columns must have them in the same order. The order of rows is checked
    only when there is no fit; under a fit, `_matching/rows.py` does that.
    """
    for drawn, outcome in itertools.product(run.of_kind("draw"), run.of_kind("observe")):
        drawn_columns = drawn.columns or []
        fitted_columns = outcome.columns or []
        if drawn_columns != fitted_columns and sorted(drawn_columns) == sorted(fitted_columns):
            raise ModelError(
                f"{drawn.where} is given the columns {some(drawn_columns)}, but {outcome.where} takes them in "
                f"the order {some(fitted_columns)}; put the table's columns in that order"
            )
    if run.frozen is None:
        for site in run.of_kind("data", "observe", "constant"):
            _check_declared_later(site, run)
            _check_shuffled(site, run)
            if site.kind == "observe" and 0 in site.moved:
                _check_moved_alone(site, run, graph)


def _check_declared_later(site: Site, run: ModelTrace) -> None:
    """Refuse data that has the labels of a dimension declared after it, but in another order.

    If the order is the same, that dimension is noted in `site.aligned`.
    """
    among = site.dims or [name for name, each in run.dimensions.items() if not each.is_shuffled]
    site.aligned = list(site.aligned or [None] * len(site.axes))
    for axis, (name, labels) in enumerate(site.axes):
        dim = run.dimensions.matching((name, labels), among)
        if site.aligned[axis] or labels is None or dim not in run.dimensions.labels:
            continue
        if not are_same(labels, run.dimensions.labels[dim]):
            raise ModelError(
                f'{site.where} has the labels of "{dim}" in another order; declare that dimension before it, so that '
                "it can follow them"
            )
        site.aligned[axis] = dim


def _check_shuffled(site: Site, run: ModelTrace) -> None:
    """Refuse data along a shuffled dimension, unless its labels show that its entries belong to groups, not rows."""
    for axis, dim in enumerate(site.dims or ()):
        dimension = run.dimensions[dim]
        if dimension.labels is None or not dimension.is_shuffled:
            continue
        own = site.axes[axis][1] if site.axes else None
        if own is not None:
            places = positions(own, dimension.labels)
            is_in_row_order = any(np.array_equal(places, codes) for codes in dimension.codes)
            if (places >= 0).all() and not is_in_row_order:
                continue
        raise ModelError(
            f'{site.where}: each "{dim}" has one row, and the rows are not in the order of its labels, so the '
            f'entries could be in either order; declare that of the rows first, with ppl.dim("{dim}", column)'
        )


def _check_moved_alone(site: Site, run: ModelTrace, graph: Graph) -> None:
    """Refuse an outcome whose rows have moved, if its distribution reads a column that was not aligned likewise."""
    constants = graph.only(graph.outputs[site.name].arguments).constants
    for array in map(np.asarray, constants.values()):
        if array.shape[:1] != site.shape[:1] or len(compact(array)) <= 1:
            continue
        if not _is_aligned(array, run):
            raise ModelError(
                f'{site.where}: its rows have the labels of "{site.aligned[0]}" in another order, but its distribution '
                "reads a column that has no labels; put the table in the order of that dimension, with .loc"
            )
