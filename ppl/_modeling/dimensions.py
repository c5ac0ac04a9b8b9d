"""Named dimensions and their labels."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl._arrays import Shape, are_inexact, as_labels, indexes, numbers
from ppl._errors import ModelError, quoted, some, warn


class Dimension(NamedTuple):
    size: int
    labels: np.ndarray | None = None
    is_indexed: bool = False  # whether `index` has handed out codes for it

    @property
    def has_names(self) -> bool:
        """Whether its labels surely name things, and are not the numbers of rows."""
        return self.labels is not None and (self.is_indexed or self.labels.dtype.kind == "U")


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


def positions(labels: np.ndarray, among: np.ndarray, where: str | None = None) -> np.ndarray:
    """Where each label stands among the known ones, or −1. With `where`, ones that cannot be told apart are refused."""
    import pandas as pd

    kinds = {labels.dtype.kind, among.dtype.kind}
    if "f" in kinds and kinds & set("iuO"):  # pandas would compare them as floats
        if where and (are_inexact(labels) or are_inexact(among)):
            raise ModelError(
                f"{where}: whole-number labels meet floats too large to hold every digit; read both columns as "
                "integers or as text"
            )
        labels, among = labels.astype(object), among.astype(object)
    found = pd.Index(among, among.dtype if among.dtype == object else None).get_indexer(labels)
    if kinds == {"U"} and (found < 0).any():
        known = {_plain_tuple(label): place for place, label in enumerate(among.tolist())}
        found[found < 0] = [known.get(_plain_tuple(label), -1) for label in labels[found < 0].tolist()]
    return found


def _plain_tuple(label: str) -> str:
    """Tuples are kept as their text, which differs for equal ones: (1,), (1.0,) and (np.int64(1),)."""
    if not (label.startswith("(") and label.endswith(")")):
        return label
    label = re.sub(r"np\.(True|False)_", r"\1", re.sub(r"np\.\w+\(('[^']*'|[^()]*)\)", r"\1", label))
    return re.sub(r"(?<=\d)\.0(?=[,)])", "", label)


def lookalikes(labels: np.ndarray) -> list[list[str]]:
    """The groups of labels that differ only by case or outer spaces."""
    groups: dict[str, list[str]] = {}
    for label in labels.tolist() if labels.dtype.kind == "U" else ():
        groups.setdefault(label.strip().casefold(), []).append(label)
    return [group for group in groups.values() if len(group) > 1]


class Dimensions(dict[str, Dimension]):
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

    def places(self, index: Any, name: str) -> np.ndarray:
        """Where each of a dimension's labels stands in a pandas index, or −1. One that only counts has no labels."""
        size, wanted, _ = self[name]
        own = None if wanted is None else as_labels(index)
        is_named = own is not None and index.name is not None and not re.search(r"dim_\d+$", str(index.name))
        if own is None or wanted is None or (not is_named and np.array_equal(own, np.arange(len(own)))):
            return np.full(size, -1)
        return positions(wanted, own)

    def alike(self, index: Any) -> str | None:
        """The dimension that has the labels of a pandas index, in any order."""
        sized = (name for name, each in self.items() if index is not None and each.size == len(index) > 0)
        return next((name for name in sized if (self.places(index, name) >= 0).all()), None)

    def in_order(self, value: Any, names: tuple[str, ...] | None, where: str) -> Any:
        """A value given for a parameter, with its axes and their labels in the order of the dimensions'."""
        if not names or not 0 < len(own := indexes(value)) <= len(names):
            return value
        axes = list(value.dims if hasattr(value, "indexes") else (getattr(index, "name", "") for index in own))
        axes = axes if len(set(axes) & set(names)) == len(axes) else list(names[-len(own) :])
        array = numbers(value, where)
        for axis, (index, name) in enumerate(zip(own, axes, strict=True)):
            if name in self and self._goes_by_label(index, places := self.places(index, name), name, where):
                array = array.take(places, axis)
        array = array.transpose([axes.index(name) for name in names if name in axes])
        return np.expand_dims(array, [place for place, name in enumerate(names) if name not in axes])

    def _goes_by_label(self, index: Any, places: np.ndarray, name: str, where: str) -> bool:
        """An unnamed index of numbers may be what is left of the row numbers of a sorted table."""
        labels = np.asarray(self[name].labels)
        if (places < 0).all():
            return False
        are_numbers, lacking = labels.dtype.kind in "biufO", labels[places < 0]
        are_moved = ((places >= 0) & (places != np.arange(len(places)))).any()
        if len(lacking) and len(index) == len(labels) and not are_moved:  # some are spelt in another way
            return False
        if len(lacking) and (not are_numbers or index.name == name):
            raise ModelError(
                f'{where}: the value given for it lacks {some(quoted(lacking))} of "{name}"; give one for every '
                "label, or pass a NumPy array to go by position"
            )
        if not len(lacking) and (not are_numbers or index.name is not None):
            return True
        if are_moved and (index.name is not None or not len(lacking)):
            warn(
                f'{where}: the value given for it goes by position, but its index has labels of "{name}" in other '
                f'places; if those are meant, name the index with .rename_axis("{name}")'
            )
        return False

    def shape(self, names: tuple[str, ...], natural: Shape, where: str) -> Shape:
        """The shape that these dimensions give. One not yet declared takes its size from `natural`."""
        sizes = dict(zip(names[::-1], natural[::-1], strict=False))
        if unknown := [name for name in names if name not in self and name not in sizes]:
            raise ModelError(
                f"{where}: the size of dimension {some(map(repr, unknown))} is unknown; "
                "declare it first with ppl.dim or ppl.index, or pass shape="
            )
        return tuple(self[name].size if name in self else sizes[name] for name in names)
