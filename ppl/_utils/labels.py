"""Labels are a `pandas.Index`, in their own order and type. `positions` is the one way to find some among others."""

import contextlib
import re
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

import narwhals as nw
import numpy as np

from ppl._utils.arrays import to_numpy
from ppl._utils.errors import ModelError, at, first, quoted

if TYPE_CHECKING:
    import pandas as pd

Labels: TypeAlias = "pd.Index"

_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal")
_KINDS = {"M": "times", "m": "durations"} | dict.fromkeys("biuf", "numbers")


def as_labels(value: Any, where: str) -> Labels:
    """A column of labels, however a user holds it."""
    codes, distinct = factorized(value, where)
    return distinct[codes]


def factorized(value: Any, where: str) -> tuple[np.ndarray, Labels]:
    """Each row's code, and the distinct labels that the codes stand for, in their order of appearance."""
    column = _column(value, where)
    codes = column.factorize()[0]
    if (missing := codes < 0).any():
        raise ModelError(
            f"{where}: the label{at(first(missing))} is missing ({missing.sum()} in all); "
            'drop those rows, or give them a label such as "unknown"'
        )
    rows = np.empty(codes.max(initial=-1) + 1, int)
    rows[codes[::-1]] = np.arange(len(codes))[::-1]  # the first of each
    distinct = column[rows]
    # Objects that differ can be the same label, as two notations of one time are.
    labels = _typed(distinct, where)
    merged = labels.unique()
    return merged.get_indexer(labels)[codes], merged


def _objects(items: Any) -> Labels:
    import pandas as pd

    return pd.Index(np.fromiter(items, object), dtype=object, tupleize_cols=False)


def _column(value: Any, where: str) -> Labels:
    import pandas as pd

    if isinstance(value, set | frozenset):
        raise ModelError(f"{where}: a set has no order; pass sorted(labels)")
    if isinstance(value, list | tuple) and not any(isinstance(item, list | np.ndarray) for item in value[:1]):
        return _objects(value)
    if isinstance(value, pd.MultiIndex):
        return _objects(value)
    if isinstance(value, pd.Index | pd.Series | pd.api.extensions.ExtensionArray):
        return pd.Index(value, dtype=value.dtype, tupleize_cols=False).rename(None)
    array = to_numpy(value, where)
    if array.ndim != 1:
        raise ModelError(f"{where}: labels must be one column, but these have shape {array.shape}")
    if array.dtype.kind not in _KINDS or array.dtype == np.float16:
        return pd.Index(array.astype(object), dtype=object, tupleize_cols=False)
    zone = time_zone(value)
    return pd.Index(array) if zone is None else pd.DatetimeIndex(array, tz="UTC").tz_convert(zone)


def _typed(distinct: Labels, where: str) -> Labels:
    """Distinct labels in the one form that each kind has."""
    import pandas as pd

    if isinstance(distinct, pd.CategoricalIndex):
        distinct = distinct.categories[distinct.codes]
    if isinstance(distinct, pd.DatetimeIndex | pd.PeriodIndex | pd.IntervalIndex):
        return distinct
    if isinstance(distinct.dtype, np.dtype) and distinct.dtype != object:
        return distinct
    items = [_plain(item) for item in distinct]
    kind = pd.api.types.infer_dtype(_objects(items))
    if kind in ("date", "datetime", "datetime64"):
        zone = getattr(items[0], "tzinfo", None)
        return pd.to_datetime(items, utc=True).tz_convert(zone)
    if kind in ("timedelta", "timedelta64", "period", "interval"):
        return pd.Index(items)
    if kind in _NUMBERS:
        return _exact([_plain_decimal(item) for item in items] if kind == "decimal" else items)
    if kind == "mixed-integer":
        raise ModelError(f"{where}: the labels mix numbers and text; make them all text with .astype(str)")
    if kind == "string" and any(item.endswith("\0") for item in items):
        raise ModelError(f"{where}: a label ends in a NUL character, which NumPy would drop; strip it first")
    if all(isinstance(item, tuple) for item in items):
        parts = _parts(items, where)
        return _objects(zip(*(part.tolist() for part in parts), strict=True) if parts else items)
    return _objects(item.decode() if isinstance(item, bytes) else str(item) for item in items)


def _parts(combinations: "list[Any] | Labels", where: str) -> list[Labels]:
    """The columns of labels that tuples are made of. Tuples of several lengths have none."""
    if len(set(map(len, combinations))) != 1:
        return []
    return [as_labels(_objects(part), where) for part in zip(*combinations, strict=True)]


def _plain(item: Any) -> Any:
    """A label in Python's own types."""
    if isinstance(item, tuple):
        return tuple(map(_plain, item))
    if isinstance(item, np.float32):
        return float(str(item))
    return item.item() if isinstance(item, np.number | np.bool_ | np.str_) and item.dtype.kind != "m" else item


def _plain_decimal(item: Any) -> int | float:
    return int(item) if item == int(item) else float(item)


def _exact(items: list[Any]) -> Labels:
    """Numbers in the plainest type that changes none of them."""
    import pandas as pd

    plain = np.array(items)
    is_exact = plain.tolist() == items and (plain.dtype.kind != "f" or float in map(type, items))
    return pd.Index(plain) if plain.dtype != object and is_exact else _objects(items)


def in_order(labels: Labels) -> Labels:
    """Labels sorted by their own comparison, or as text if they have none."""
    try:
        return labels.sort_values()
    except TypeError:
        return labels[np.argsort(_texts(labels))]


def kind_of(labels: Labels) -> str:
    """What sort of thing the labels are. Labels of two kinds are never the same."""
    if labels.dtype.kind in _KINDS:
        return _KINDS[labels.dtype.kind]
    item = labels[0] if len(labels) else ""
    if isinstance(item, int | float):
        return "numbers"
    return "text" if isinstance(item, str) else f"{type(item).__name__.lower()}s"


def are_inexact(labels: Labels) -> bool:
    """Whether they are floats beyond the range in which each whole number has one of its own."""
    return labels.dtype.kind == "f" and bool((abs(labels) >= 2.0 ** (np.finfo(labels.dtype).nmant + 1)).any())


def positions(labels: Labels, among: Labels) -> np.ndarray:
    """Where each label stands among distinct others, or −1."""
    if not len(labels) or not len(among):
        return np.full(len(labels), -1)
    if _were_stored_as_text(labels, among):
        return _objects(_texts(among)).get_indexer(_texts(labels))
    kind = kind_of(labels)
    if kind != kind_of(among):
        return np.full(len(labels), -1)
    if kind == "tuples":
        return _positions_by_part(labels, among)
    if kind == "times":
        labels = in_zone(labels, among.tz)
    if labels.dtype.kind == among.dtype.kind == "f":
        return _nearest(labels, among)
    if labels.dtype != among.dtype and kind != "times":  # pandas would compare numbers as floats
        labels = _objects(labels.tolist())
        among = _objects(among.tolist())
    return among.get_indexer(labels) if kind != "intervals" else _objects(among).get_indexer(_objects(labels))


def checked_positions(labels: Labels, among: Labels, where: str) -> np.ndarray:
    """The `positions` of labels, which are refused if their type keeps them from being compared with the others."""
    _require_comparable(labels, among, where)
    return positions(labels, among)


def _require_comparable(labels: Labels, among: Labels, where: str) -> None:
    if not len(labels) or not len(among) or _were_stored_as_text(labels, among):
        return
    kind = kind_of(labels)
    if kind != kind_of(among):
        raise ModelError(
            f"{where} has labels like {quoted(among)[0]}, but the data has {quoted(labels)[0]}; "
            "convert the column to that type, and give any new level a label of that type too"
        )
    if kind == "numbers" and labels.dtype != among.dtype and (are_inexact(labels) or are_inexact(among)):
        raise ModelError(
            f"{where}: whole-number labels meet floats too large to hold every digit; read both columns as "
            "integers or as text"
        )
    if kind == "tuples":
        for number, (part, known_part) in enumerate(_paired_parts(labels, among, where), 1):
            _require_comparable(part, known_part, f"part {number} of {where}")


def _were_stored_as_text(labels: Labels, among: Labels) -> bool:
    """Whether the others are the text that fits of formats 1 and 2 hold in place of such labels."""
    return kind_of(among) == "text" and kind_of(labels) in ("tuples", "periods", "intervals")


def _paired_parts(labels: Labels, among: Labels, where: str) -> list[tuple[Labels, Labels]]:
    """Each part of some combinations beside that of others. There are none unless all have as many parts."""
    parts = _parts(labels, where)
    known_parts = _parts(among, where)
    return list(zip(parts, known_parts, strict=True)) if len(parts) == len(known_parts) else []


def _positions_by_part(labels: Labels, among: Labels) -> np.ndarray:
    """Two combinations are the same if each of their parts is the same label."""
    pairs = _paired_parts(labels, among, "the labels")
    if not pairs:
        return among.get_indexer(labels)
    codes = []
    known_codes = []
    for part, known_part in pairs:
        known, distinct = factorized(known_part, "")
        known_codes.append(known.tolist())
        codes.append(positions(part, distinct).tolist())
    return _objects(zip(*known_codes, strict=True)).get_indexer(_objects(zip(*codes, strict=True)))


def _nearest(labels: Labels, among: Labels) -> np.ndarray:
    """Floats are the same label if they differ only by the rounding of the coarser type."""
    rounding = max(np.finfo(labels.dtype).eps, np.finfo(among.dtype).eps)
    order = np.argsort(among.to_numpy())
    wanted, known = labels.astype(float), among[order].astype(float)
    nearest = known.get_indexer(wanted, method="nearest")
    are_whole = (wanted % 1 == 0) & (known[nearest] % 1 == 0)
    is_same = np.isclose(known[nearest], wanted, rtol=np.where(are_whole, 0, 2 * rounding), atol=0)
    return np.where(is_same, order[nearest], -1)


def _texts(labels: Labels) -> list[str]:
    """Labels as text, in which equal tuples read alike: (1,), (1.0,) and (np.int64(1),)."""
    texts = (re.sub(r"np\.(True|False)_", r"\1", str(label)) for label in labels)
    texts = (re.sub(r"np\.\w+\(('[^']*'|[^()]*)\)", r"\1", text) for text in texts)
    return [re.sub(r"(?<=\d)\.0(?=[,)\]])", "", text) for text in texts]


def joined(*parts: Labels) -> Labels:
    """Labels of one kind, end to end."""
    if kind_of(parts[0]) == "text":
        return _objects(str(label) for part in parts for label in part)
    if kind_of(parts[0]) == "times":
        return parts[0].append([in_zone(part, parts[0].tz) for part in parts[1:] if len(part)])
    return _typed(_objects(label for part in parts for label in part), "")


def spare_labels(labels: Labels, count: int) -> Labels:
    """Labels of the same kind that are none of these."""
    last = in_order(labels)[-1]
    kind = kind_of(labels)
    if kind == "tuples":
        firsts = as_labels([label[0] for label in labels], "")
        return _objects((first, *last[1:]) for first in spare_labels(firsts, count).tolist())
    steps: dict[str, Any] = {
        "text": "~",
        "times": np.timedelta64(1, "D"),
        "durations": np.timedelta64(1, "D"),
    }
    step = last.length if kind == "intervals" else steps.get(kind, 1)
    return _typed(_objects(last + step * (1 + place) for place in range(count)), "")


def are_same(labels: Labels, others: Labels) -> bool:
    """Whether they are the same labels in the same order."""
    return len(labels) == len(others) and np.array_equal(positions(labels, others), np.arange(len(others)))


def folded(labels: Labels) -> list[Hashable]:
    """Labels without the differences of case and outer spaces, which are seldom meant."""

    def fold(label: Hashable) -> Hashable:
        if isinstance(label, tuple):
            return tuple(map(fold, label))
        return label.strip().casefold() if isinstance(label, str) else label

    return list(map(fold, labels))


def as_coordinate(labels: Labels) -> Any:
    """The labels as xarray keeps them. ArviZ can read periods, intervals and times with a zone only as objects."""
    if kind_of(labels) == "text":
        return np.array(labels.tolist(), str)
    return labels.to_numpy(copy=True) if isinstance(labels.dtype, np.dtype) else _objects(labels)


def of_coordinate(index: Labels) -> Labels:
    """The labels that a coordinate holds."""
    is_boxed = index.dtype == object and kind_of(index) in ("periods", "intervals", "timestamps")
    return _typed(index, "") if is_boxed else index


def time_zone(value: Any) -> Any:
    """The zone of a column of times, or None."""
    dtype = getattr(value, "dtype", None)
    if isinstance(value, list | tuple) and value:
        return getattr(value[0], "tzinfo", None)
    return getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)


def in_zone(times: Any, zone: Any) -> Any:
    """A `DatetimeIndex` in a zone. Times that have none are read in it, and for no zone others become UTC."""
    if times.tz is not None:
        return times.tz_convert(zone)
    return times if zone is None else times.tz_localize(zone)


def is_ordered(column: Any) -> bool:
    """Whether the order of a column's categories is the user's own, as that of a polars enum always is."""
    return bool(getattr(column.dtype, "ordered", "enum" in str(column.dtype).lower()))


def categories(value: Any) -> Any:
    """The categories of a column that fixes their order, else None."""
    import pandas as pd

    column = nw.from_native(value, series_only=True, pass_through=True)
    if isinstance(column, nw.Series) and isinstance(column.dtype, nw.Enum):
        return list(column.dtype.categories)
    # pandas keeps an order even for unordered categories; a polars Categorical has none of its own.
    return value.dtype.categories if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype) else None


def axes_of(value: Any) -> list[tuple[Any, "Labels | None"]]:
    """The name and the labels of each axis of a pandas, polars or xarray value. Other values have none.

    An axis has no labels if they repeat, or only count from 0 and have no name.
    """
    import pandas as pd

    if isinstance(value, pd.Series | pd.DataFrame):
        axes = [(index.name, index) for index in value.axes]
    elif hasattr(value, "dims") and hasattr(value, "indexes"):
        axes = [(None if re.search(r"dim_\d+$", str(dim)) else dim, value.indexes.get(dim)) for dim in value.dims]
    else:
        axes = [(None, None), (None, pd.Index(names))] if (names := column_names(value)) else []
    return [(name, _axis_labels(index, name)) for name, index in axes]


def _axis_labels(index: Any, name: Any) -> "Labels | None":
    if index is None or (name is None and index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))):
        return None
    with contextlib.suppress(ModelError, TypeError):
        return index if index.dtype.kind in "iu" and index.is_unique else _distinct_labels(index)
    return None


def _distinct_labels(index: Any) -> "Labels | None":
    distinct = factorized(index, "")[1]
    return distinct if len(distinct) == len(index) else None


def column_names(value: Any) -> list[str] | None:
    """The names of the columns of a table, or of a labelled matrix, if each has its own."""
    import pandas as pd

    is_matrix = hasattr(value, "indexes") and getattr(value, "ndim", 0) == 2
    columns = value.indexes.get(value.dims[1]) if is_matrix else getattr(value, "columns", None)
    if not isinstance(columns, list | pd.Index) or isinstance(columns, pd.RangeIndex):
        return None
    names = [str(name) for name in columns]
    return names if names and len(set(names)) == len(names) else None


def with_column_order(table: Any, order: Any) -> Any:
    """The table with those of its columns that are listed put in that order, in the places that they held."""
    own = {name: place for place, name in enumerate(column_names(table) or ())}
    shared = [own[name] for name in order if name in own]
    if shared == sorted(shared):
        return table
    places = np.arange(len(own))
    places[sorted(shared)] = shared
    return getattr(table, "iloc", table)[:, places.tolist()]
