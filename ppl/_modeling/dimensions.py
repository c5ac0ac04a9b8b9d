"""Named dimensions and their labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl._arrays import Shape
from ppl._errors import ModelError, some


class Dimension(NamedTuple):
    size: int
    labels: np.ndarray | None = None
    is_indexed: bool = False  # whether `index` has handed out codes for it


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


def positions(labels: np.ndarray, among: Any) -> np.ndarray:
    """Where each label stands among the known ones, or −1."""
    import pandas as pd

    return pd.Index(among).get_indexer(pd.Index(labels))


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

    def shape(self, names: tuple[str, ...], natural: Shape, where: str) -> Shape:
        """The shape that these dimensions give. One not yet declared takes its size from `natural`."""
        sizes = dict(zip(names[::-1], natural[::-1], strict=False))
        if unknown := [name for name in names if name not in self and name not in sizes]:
            raise ModelError(
                f"{where}: the size of dimension {some(map(repr, unknown))} is unknown; "
                "declare it first with ppl.dim or ppl.index, or pass shape="
            )
        return tuple(self[name].size if name in self else sizes[name] for name in names)
