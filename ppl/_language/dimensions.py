"""Named dimensions, and the one function that aligns a value to their labels.

An axis *goes by label* if its entries are looked up by their own labels, and *by position* if they stay as they came.
A body may run again on new data *under a fit*. A dimension can then have the fitted labels followed by any new ones,
and an array that the fit *kept* supplies the entries that the new data lacks.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ppl._utils.arrays import Shape, numbers
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import Labels, are_same, kind_of, positions
from ppl._utils.tables import axes_of

Names: TypeAlias = Sequence[str | None]  # for each axis of a value, its dimension if it has one
OwnAxis: TypeAlias = tuple[Hashable, "Labels | None"]  # the name and the labels that an axis of a value came with
_REMEMBERED = 16  # earlier columns that `_check_paired` compares a new one with; a loop over groups makes many


class Dimension(NamedTuple):
    """A named axis, such as the groups of a hierarchy. Its entries are *levels*."""

    size: int
    labels: "Labels | None" = None
    codes: tuple[np.ndarray, ...] = ()  # for each call of `index` on it, the level of each row
    given: "Labels | None" = None  # the labels that the data lists, where a fit's have taken their place
    is_declared: bool = False  # by `dim`

    @property
    def is_indexed(self) -> bool:
        """Whether rows look its levels up, through `index`."""
        return bool(self.codes)

    @property
    def is_used(self) -> np.ndarray:
        """Flags for the levels that some row looks up. If it is not indexed, all count."""
        if not self.codes:
            return np.ones(self.size, bool)
        return np.bincount(np.concatenate(self.codes), minlength=self.size) > 0

    @property
    def listed(self) -> Labels:
        """The labels in the order in which the rows of its first `index` meet them; all of them if it has no rows."""
        assert self.labels is not None
        if not self.codes:
            return self.labels
        codes = self.codes[0]
        _, first_rows = np.unique(codes, return_index=True)
        return self.labels[codes[np.sort(first_rows)]]

    @property
    def is_shuffled(self) -> bool:
        """Whether some `index` met each label in just one row, and not in the labels' order.

        A column of that length could then be in the order of the rows or in that of the labels.
        """
        unsorted = (codes for codes in self.codes if len(codes) == self.size and (np.diff(codes) < 0).any())
        return any(len(np.unique(codes)) == self.size for codes in unsorted)


class Kept(NamedTuple):
    """An array that a fit kept, with the fitted labels of each axis that has any."""

    values: np.ndarray
    labels: Sequence["Labels | None"]


class Aligned(NamedTuple):
    """A value in the order of its dimensions."""

    value: Any  # as it was given, unless something had to move; then a NumPy array
    dims: Names = ()
    moved: Sequence[int] = ()  # the axes whose entries changed places


class _UnmatchedRows(NamedTuple):
    """The labels of a value's rows, where no dimension has labels for them to follow, so that they go by position."""

    where: str
    dim: str | None
    labels: Labels


def check_name(name: object, whose: str) -> str:
    """The name of a site or a dimension, once it is seen to be one that a fit can hold."""
    if not isinstance(name, str) or not name or "/" in name or name in ("chain", "draw"):
        raise ModelError(
            f'{whose} name must be a non-empty string without "/", other than "chain" and "draw", not {name!r}'
        )
    return name


def as_names(dims: str | Sequence[str] | None, where: str) -> tuple[str, ...] | None:
    """A statement's `dims` as a tuple of distinct names."""
    if dims is None:
        return None
    is_list = isinstance(dims, Sequence) and not isinstance(dims, str)
    names = tuple(check_name(name, f"{where}: a dimension's") for name in (dims if is_list else [dims]))
    if len(set(names)) < len(names):
        raise ModelError(f"{where}: dims {names} repeat a name; declare a second dimension with the same labels")
    return names


class Dimensions(dict[str, Dimension]):
    """The dimensions of a model, by name."""

    def __init__(self) -> None:
        super().__init__()
        self._unmatched: list[_UnmatchedRows] = []

    @property
    def labels(self) -> dict[str, Labels]:
        """The labels of the dimensions that have any."""
        return {name: each.labels for name, each in self.items() if each.labels is not None}

    def fit(self, names: tuple[str, ...] | None, shape: Shape, where: str) -> None:
        """Refuse a shape that does not match these dimensions. A new dimension takes its size from the shape."""
        if names is None:
            return
        if len(names) != len(shape):
            raise ModelError(f"{where}: dims {names} must name every axis of its shape {shape}, and no more")
        for name, size in zip(names, shape, strict=True):
            known = self.setdefault(name, Dimension(size)).size
            if size != known:
                raise ModelError(
                    f'{where}: it has {size} entries along "{name}", but that dimension has {known}; '
                    "check that they come from the same rows, or use another dimension"
                )

    def shape(self, names: tuple[str, ...], natural: Shape, where: str) -> Shape:
        """The shape that these dimensions give. One that is new takes its size from the end of `natural`."""
        natural_sizes = dict(zip(reversed(names), reversed(natural), strict=False))
        if unknown := [name for name in names if name not in self and name not in natural_sizes]:
            raise ModelError(
                f"{where}: the size of dimension {some(map(repr, unknown))} is unknown; "
                "declare it first with ppl.dim or ppl.index, or pass shape="
            )
        return tuple(self[name].size if name in self else natural_sizes[name] for name in names)

    def matching(self, axis: OwnAxis, among: Sequence[str]) -> str | None:
        """Which of these dimensions an axis runs over: the one of its name, or else the one with its labels."""
        name, labels = axis
        if name in among:
            return str(name)
        if labels is None or _may_be_row_numbers(name, labels):
            return None
        for dim in among:
            known = self.get(dim, Dimension(0))
            listed = known.labels if known.given is None else known.given
            if listed is not None and _are_same_set(labels, listed):
                return dim
        return None

    def align(
        self,
        value: object,
        names: Sequence[str] | None,
        where: str,
        kept: Kept | None = None,
        *,
        is_argument: bool = False,
        is_parameter: bool = False,
    ) -> Aligned:
        """A value with its axes in the order of `names`, and its entries in the order of their dimensions' labels.

        Args:
            value: anything. One of pandas, polars or xarray has labels of its own to go by.
            names: the dimensions of its site. Without them, each axis follows any dimension that it matches.
            where: the statement, for messages.
            kept: the fit's value of the same site, which supplies the entries of fitted labels that this one lacks.
            is_argument: whether it is a distribution's argument, which may have axes that are none of its site's.
            is_parameter: whether it is a parameter's value, whose entries belong to levels and not to rows.
        """
        axes: list[OwnAxis] = list(axes_of(value))
        if not axes and names and kept is not None:
            axes = [(None, None)] * np.ndim(value)  # type: ignore[arg-type]
        if not axes or (names and len(axes) > len(names) and not is_argument):
            return Aligned(value)
        dims = self._dimensions_of(axes, names, is_argument)
        if dims[0] not in self.labels and not is_parameter:
            self._check_paired(axes[0], dims[0], where)

        names = names or ()
        order = [dims.index(name) for name in names if name in dims]
        are_all_named = len(order) == len(dims)
        is_transposed = are_all_named and order != sorted(order)
        lacks_later_axes = are_all_named and set(dims) != set(names[-len(dims) :])  # so it would broadcast wrongly
        if is_transposed and kept is not None:
            # The fit's array has its axes in another order than the value, so it must not supply any entries.
            kept = kept._replace(labels=[None] * len(kept.labels))

        # Put each axis in the order of its labels. A blank is a label whose values are all NaN; a fit may fill it in.
        array = value
        moved = []
        for axis, dim in enumerate(dims):
            if dim is None or dim not in self.labels:
                continue
            own = axes[axis][1]
            if own is not None and self._goes_by_label(axes[axis][0], own, axis, dim, where, is_parameter):
                may_have_blanks = kept is not None and self[dim].given is not None
            elif kept is not None and len(kept.labels) == len(dims) and not is_transposed:
                own = self._implied_labels(numbers(array, where), axis, dim, kept)
                may_have_blanks = False
            else:
                continue
            is_in_order = are_same(own, self.labels[dim])
            if not is_in_order:
                moved.append(axis)
            if not is_in_order or may_have_blanks:
                array = self._taken(numbers(array, where), own, axis, dim, where, kept)

        # Put the axes themselves in the order of `names`, with one of length 1 for each dimension that the value lacks.
        if not is_transposed and not lacks_later_axes:
            return Aligned(array, dims, moved)
        lacking = [place for place, name in enumerate(names) if name not in dims]
        array = np.expand_dims(numbers(array, where).transpose(order), lacking)
        return Aligned(array, names, [names.index(dims[axis]) for axis in moved])

    def _dimensions_of(self, axes: list[OwnAxis], names: Sequence[str] | None, is_argument: bool) -> list[str | None]:
        """The dimension that each axis of a value runs over, or None for an axis that has none.

        Axes are matched by name or by labels: among the site's `names`, or without those among all labelled dimensions.
        """
        if names is None:  # a shuffled dimension is left out, since a column with its labels may belong to the rows
            labelled = [name for name in self.labels if not self[name].is_shuffled]
            return [self.matching(axis, labelled) for axis in axes]
        if is_argument:
            return [self.matching(axis, names) for axis in axes]
        found: list[str | None] = []
        for axis, usual in zip(axes, names[-len(axes) :], strict=True):
            free = [name for name in (usual, *names) if name not in found]
            found.append(self.matching(axis, free))
        # The axes that match nothing take the last of the dimensions that are left, as in broadcasting.
        left = [name for name in names if name not in found]
        spare = iter(left[len(left) - found.count(None) :])
        return [dim or next(spare) for dim in found]

    def _check_paired(self, axis: OwnAxis, dim: str | None, where: str) -> None:
        """Refuse rows that go by position, if an earlier such value had the same labels in another order.

        The labels of these rows are then remembered, to be compared with later values.
        """
        name, labels = axis
        if labels is None or _may_be_row_numbers(name, labels):
            return
        for other in self._unmatched:
            is_other_dimension = dim and other.dim and dim != other.dim
            if is_other_dimension or labels.equals(other.labels):
                continue
            if _are_same_set(labels, other.labels) and not are_same(labels, other.labels):
                raise ModelError(
                    f"{where} has the labels of {other.where} in another order, and they would be paired by position; "
                    "put both in one order with .loc, or declare the labels first with ppl.dim and give both dims="
                )
        last = self._unmatched[-1] if self._unmatched else None
        if last is None or dim != last.dim or not labels.equals(last.labels):
            self._unmatched = [*self._unmatched[-_REMEMBERED:], _UnmatchedRows(where, dim, labels)]

    def _goes_by_label(self, name: Hashable, own: Labels, axis: int, dim: str, where: str, is_parameter: bool) -> bool:
        """Whether an axis with the labels `own` goes by label.

        It does if it has every label of the dimension. With only some of them, it does if its entries belong to groups
        and its labels are out of place; the labels that it lacks are later refused or taken from a fit.

        A first axis of unnamed integers never does, since those may be row numbers. It is refused if its entries belong
        to groups and it has just the dimension's labels in another order, since either reading could be meant.
        """
        places = positions(self.labels[dim], own)
        is_found = places >= 0
        if not is_found.any() and name != dim:
            return False
        is_as_long = len(own) == len(places)
        is_in_place = is_as_long and (places == np.arange(len(places)))[is_found].all()
        is_moved_group = (is_parameter or self[dim].is_indexed) and not is_in_place
        if axis > 0 or not _may_be_row_numbers(name, own):
            return bool(is_found.all() or is_moved_group)
        if is_moved_group and is_as_long and is_found.all():
            raise ModelError(
                f'{where}: its index has the labels of "{dim}" in another order, but no name, so it may be row '
                f'numbers; name it with .rename_axis("{dim}"), or pass .to_numpy() to go by position'
            )
        return False

    def _implied_labels(self, array: np.ndarray, axis: int, dim: str, kept: Kept) -> Labels:
        """The labels to assume, under a fit, for an axis that goes by position.

        They are the fitted labels if the array is the fitted one and rows look its dimension up. Otherwise they are the
        labels that the new data lists, if the axis is that long, and else the dimension's.
        """
        dimension = self[dim]
        fitted = kept.labels[axis]
        if fitted is not None and dimension.is_indexed and np.array_equal(array, kept.values, equal_nan=True):
            return fitted
        if dimension.given is not None and array.shape[axis] == len(dimension.given):
            return dimension.given
        return self.labels[dim]

    def _taken(self, array: np.ndarray, own: Labels, axis: int, dim: str, where: str, kept: Kept | None) -> np.ndarray:
        """The array with one axis, whose labels are `own`, put in the order of a dimension's labels.

        A label that has no value here, and that no row of the new data has, takes its entry from the fit's array.
        Any other label that the array lacks is refused.
        """
        labels = self.labels[dim]
        given = self[dim].given
        places = positions(labels, own)
        fitted = kept.labels[axis] if kept is not None and axis < len(kept.labels) else None
        if kept is not None and fitted is not None and given is not None:
            # A summary by a categorical column has NaN for the categories that no row has.
            other_axes = tuple(each for each in range(array.ndim) if each != axis)
            blanks = np.flatnonzero(np.isnan(array).all(other_axes))
            has_no_value = (places < 0) | np.isin(places, blanks)
            has_no_row = positions(labels, given) < 0
            places_in_fit = np.maximum(positions(labels, fitted), 0)  # for a label that neither has, any entry will do
            # The fit's entries are appended to the array's own, so their places start at `len(own)`.
            places = np.where(has_no_value & has_no_row, len(own) + places_in_fit, places)
            if np.array_equal(np.delete(array.shape, axis), np.delete(kept.values.shape, axis)):
                array = np.concatenate([array, kept.values], axis)
        is_lacking = (places < 0) | (places >= array.shape[axis])
        if is_lacking.any():
            raise ModelError(
                f'{where}: its value lacks {some(quoted(labels[is_lacking]))} of "{dim}"; give one for every label, '
                "as in a Series with those labels"
            )
        return array.take(places, axis)


def _are_same_set(labels: Labels, others: Labels) -> bool:
    """Whether two lists have the same labels, in any order."""
    return len(labels) == len(others) and bool((positions(labels, others) >= 0).all())


def _may_be_row_numbers(name: Hashable, labels: Labels) -> bool:
    """Whether an index is unnamed integers, which is what sorting or filtering leaves of a table's row numbers."""
    return name is None and kind_of(labels) == "numbers" and labels.dtype.kind in "iu"
