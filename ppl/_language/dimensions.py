"""Named dimensions, and the one function that aligns a value to their labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl._utils.arrays import Shape, numbers
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import Labels, are_same, axes_of, kind_of, positions

Names = Sequence[str | None]  # for each axis of a value, its dimension if it has one
_REMEMBERED = 16  # columns that a new one is compared with; a loop over groups makes any number


class Dimension(NamedTuple):
    size: int
    labels: "Labels | None" = None
    codes: tuple[np.ndarray, ...] = ()  # that each `index` of it handed out
    given: "Labels | None" = None  # the labels that the data lists, where a fit's have taken their place
    is_declared: bool = False  # by `dim`

    @property
    def is_indexed(self) -> bool:
        return bool(self.codes)

    @property
    def is_used(self) -> np.ndarray:
        """Which levels some row looks up. Without rows, all count."""
        return (
            np.bincount(np.concatenate(self.codes), minlength=self.size) > 0 if self.codes else np.ones(self.size, bool)
        )

    @property
    def listed(self) -> Labels:
        """The labels as the data gives them: in the order in which its rows first have them, if it has rows."""
        assert self.labels is not None
        if not self.codes:
            return self.labels
        return self.labels[self.codes[0][np.sort(np.unique(self.codes[0], return_index=True)[1])]]

    @property
    def is_shuffled(self) -> bool:
        """Whether it has one row for each label, in another order, so that a column could be in either."""
        whole = (codes for codes in self.codes if len(codes) == self.size and (np.diff(codes) < 0).any())
        return any(len(np.unique(codes)) == self.size for codes in whole)


class Kept(NamedTuple):
    """An array that a fit kept, with the fitted labels of each axis that has any."""

    values: np.ndarray
    labels: Sequence["Labels | None"]


class Aligned(NamedTuple):
    value: Any  # as it was given, unless something had to move
    dims: Names = ()
    moved: Sequence[int] = ()  # the axes whose entries changed places


def check_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not name or "/" in name or name in ("chain", "draw"):
        raise ModelError(
            f'{what} name must be a non-empty string without "/", other than "chain" and "draw", not {name!r}'
        )
    return name


def as_names(dims: Any, where: str) -> tuple[str, ...] | None:
    if dims is None:
        return None
    names = tuple(dims) if isinstance(dims, Sequence) and not isinstance(dims, str) else (dims,)
    for name in names:
        check_name(name, f"{where}: a dimension's")
    if len(set(names)) < len(names):
        raise ModelError(f"{where}: dims {names} repeat a name; declare a second dimension with the same labels")
    return names


class _Column(NamedTuple):
    """The labels of a value's rows, where no dimension has labels for it to follow."""

    where: str
    dim: str | None
    labels: Labels


class Dimensions(dict[str, Dimension]):
    def __init__(self) -> None:
        super().__init__()
        self._by_position: list[_Column] = []

    def fit(self, names: tuple[str, ...] | None, shape: Shape, where: str) -> None:
        """Check a value's shape against its dimensions. A new one takes its size from the value."""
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
        """The shape that these dimensions give. One not yet declared takes its size from `natural`."""
        sizes = dict(zip(names[::-1], natural[::-1], strict=False))
        if unknown := [name for name in names if name not in self and name not in sizes]:
            raise ModelError(
                f"{where}: the size of dimension {some(map(repr, unknown))} is unknown; "
                "declare it first with ppl.dim or ppl.index, or pass shape="
            )
        return tuple(self[name].size if name in self else sizes[name] for name in names)

    @property
    def labels(self) -> dict[str, Labels]:
        """The labels of the dimensions that have any."""
        return {name: each.labels for name, each in self.items() if each.labels is not None}

    def matching(self, name: Any, labels: "Labels | None", among: Sequence[str]) -> str | None:
        """Which of these dimensions an axis runs over: the one of its name, or else the one with its labels."""
        if name in among:
            return name
        if labels is None or _may_be_row_numbers(name, labels):
            return None
        for dim in among:
            known = self.get(dim, Dimension(0))
            listed = known.labels if known.given is None else known.given
            if listed is not None and len(listed) == len(labels) and (positions(labels, listed) >= 0).all():
                return dim
        return None

    def align(
        self,
        value: Any,
        names: Sequence[str] | None,
        where: str,
        kept: Kept | None = None,
        *,
        is_argument: bool = False,
        is_parameter: bool = False,
    ) -> Aligned:
        """A value with its axes in the order of `names`, and its entries in the order of their dimensions' labels.

        Without names, each axis follows any dimension that it matches. The argument of a distribution may have axes
        that are none of its site's. `kept` supplies the entries of fitted labels that the value lacks.
        """
        axes = axes_of(value)
        if not axes and names and kept is not None:
            axes = [(None, None)] * np.ndim(value)
        if not axes or (names and len(axes) > len(names) and not is_argument):
            return Aligned(value)
        dims = self._dimensions_of(axes, names, is_argument)
        if dims[0] not in self.labels and not is_parameter:
            self._check_paired(*axes[0], dims[0], where)
        order = [dims.index(name) for name in names or () if name in dims]
        is_transposed = len(order) == len(dims) and order != sorted(order)
        is_spread = len(order) == len(dims) and set(dims) != set((names or ())[-len(dims) :])
        array, moved = value, []
        for axis, (dim, (name, own)) in enumerate(zip(dims, axes, strict=True)):
            if dim is None or dim not in self.labels:
                continue
            if own is not None and self._goes_by_label(name, own, axis, dim, where, is_parameter):
                listed = own
            elif kept is not None and len(kept.labels) == len(dims) and not is_transposed:
                listed = self._labels_by_position(numbers(array, where), axis, dim, kept)
            else:
                continue
            if not are_same(listed, self.labels[dim]) or (kept and listed is own and self[dim].given is not None):
                array = self._taken(numbers(array, where), listed, axis, dim, where, None if is_transposed else kept)
                moved += [] if are_same(listed, self.labels[dim]) else [axis]
        if names and (is_transposed or is_spread):
            lacking = [place for place, name in enumerate(names) if name not in dims]
            array = np.expand_dims(numbers(array, where).transpose(order), lacking)
            return Aligned(array, names, [list(names).index(str(dims[axis])) for axis in moved])
        return Aligned(array, dims, moved)

    def _check_paired(self, name: Any, labels: "Labels | None", dim: str | None, where: str) -> None:
        """Rows that go by position must not meet others that have the same labels in another order."""
        if labels is None or _may_be_row_numbers(name, labels):
            return
        for other in self._by_position:
            is_apart = dim and other.dim and dim != other.dim
            if is_apart or len(labels) != len(other.labels) or labels.equals(other.labels):
                continue
            if (positions(labels, other.labels) >= 0).all() and not are_same(labels, other.labels):
                raise ModelError(
                    f"{where} has the labels of {other.where} in another order, and they would be paired by position; "
                    "put both in one order with .loc, or declare the labels first with ppl.dim and give both dims="
                )
        if not any(dim == other.dim and labels.equals(other.labels) for other in self._by_position[-1:]):
            self._by_position = [*self._by_position[-_REMEMBERED:], _Column(where, dim, labels)]

    def _dimensions_of(self, axes: list[Any], names: Sequence[str] | None, is_argument: bool) -> list[str | None]:
        if names is None:  # a column that has a label for each row is not moved, though the labels are a dimension's
            among = [name for name, each in self.items() if each.labels is not None and not each.is_shuffled]
            return [self.matching(name, labels, among) for name, labels in axes]
        if is_argument:
            return [self.matching(name, labels, names) for name, labels in axes]
        found: list[str | None] = []
        for (name, labels), usual in zip(axes, names[-len(axes) :], strict=True):
            free = [each for each in (usual, *names) if each not in found]
            found.append(self.matching(name, labels, free))
        rest = [name for name in names if name not in found]
        return [dim or rest.pop(-found[axis:].count(None)) for axis, dim in enumerate(found)]

    def _goes_by_label(self, name: Any, own: Labels, axis: int, dim: str, where: str, is_parameter: bool) -> bool:
        """Whether an axis's labels are the dimension's. If only some are, a column of rows goes by position."""
        places = positions(self.labels[dim], own)
        is_in_place = len(own) == len(places) and ((places < 0) | (places == np.arange(len(places)))).all()
        is_by_group = is_parameter or self[dim].is_indexed
        if (places < 0).all() and name != dim:
            return False
        if axis == 0 and _may_be_row_numbers(name, own):
            if is_by_group and not is_in_place and len(own) == len(places) and (places >= 0).all():
                raise ModelError(
                    f'{where}: its index has the labels of "{dim}" in another order, but no name, so it may be row '
                    f'numbers; name it with .rename_axis("{dim}"), or pass .to_numpy() to go by position'
                )
            return False
        return bool((places >= 0).all()) or (is_by_group and not is_in_place)

    def _labels_by_position(self, array: np.ndarray, axis: int, dim: str, kept: Kept) -> Labels:
        """The labels of an axis that has none: the fitted ones if it holds the fitted values, else those given."""
        labels, given, fitted = self.labels[dim], self[dim].given, kept.labels[axis]
        is_repeated = array.shape == kept.values.shape and np.array_equal(array, kept.values, equal_nan=True)
        if fitted is not None and is_repeated and self[dim].is_indexed:
            return fitted
        return given if given is not None and array.shape[axis] == len(given) else labels

    def _taken(self, array: np.ndarray, own: Labels, axis: int, dim: str, where: str, kept: Kept | None) -> np.ndarray:
        """The entries of a dimension's labels: from the array, or from the fit for a label that no row now has."""
        labels, given = self.labels[dim], self[dim].given
        places = positions(labels, own)
        fitted = None if kept is None else kept.labels[axis]
        if kept is not None and fitted is not None and given is not None:
            # A summary by a categorical column has NaN for the categories that no row has.
            is_blank = np.isnan(array).all(tuple(each for each in range(array.ndim) if each != axis))
            is_unused = ((places < 0) | np.isin(places, np.flatnonzero(is_blank))) & (positions(labels, given) < 0)
            places = np.where(is_unused, len(own) + np.maximum(positions(labels, fitted), 0), places)
            if np.delete(array.shape, axis).tolist() == np.delete(kept.values.shape, axis).tolist():
                array = np.concatenate([array, kept.values], axis)
        if (lacking := (places < 0) | (places >= array.shape[axis])).any():
            raise ModelError(
                f'{where}: its value lacks {some(quoted(labels[lacking]))} of "{dim}"; give one for every label, '
                "as in a Series with those labels"
            )
        return array.take(places, axis)


def _may_be_row_numbers(name: Any, labels: Labels) -> bool:
    """An unnamed index of integers is what sorting or filtering leaves of a table's row numbers."""
    return name is None and kind_of(labels) == "numbers" and labels.dtype.kind in "iu"
