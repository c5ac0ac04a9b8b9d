"""Labels are a `pandas.Index`, in their own order and type. `positions` is the one way to find some among others.

The *kind* of labels is what sort of thing they are, such as numbers, text or times; see `kind_of`. A label may be a
tuple, whose entries are its *parts*. `where` always names the user's call, for the start of an error message.
"""

import datetime
import re
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ppl._utils.arrays import to_numpy
from ppl._utils.errors import ModelError, at, first, quoted

if TYPE_CHECKING:
    import pandas as pd

Labels: TypeAlias = "pd.Index"
Zone: TypeAlias = datetime.tzinfo | str | None

_INFERRED_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean")  # as pandas' `infer_dtype` names them
_KINDS = {"M": "times", "m": "durations"} | dict.fromkeys("biuf", "numbers")  # by the letter of a NumPy type


def as_labels(value: object, where: str) -> Labels:
    """A column of labels, however a user holds it. `where` names it in a refusal."""
    codes, distinct = factorized(value, where)
    return distinct[codes]


def factorized(value: object, where: str) -> tuple[np.ndarray, Labels]:
    """Each row's code, and the distinct labels that the codes stand for, in their order of appearance.

    ["v", "u", "v"] gives [0, 1, 0] and ["v", "u"]. A missing label is refused.
    """
    column = _as_index(value, where)
    codes, _ = column.factorize()
    is_missing = codes < 0
    if is_missing.any():
        raise ModelError(
            f"{where}: the label{at(first(is_missing))} is missing ({is_missing.sum()} in all); "
            'drop those rows, or give them a label such as "unknown"'
        )
    first_rows = np.empty(codes.max(initial=-1) + 1, int)
    first_rows[codes[::-1]] = np.arange(len(codes))[::-1]  # the last write to each code stands, and no sort is needed
    # Objects that differ can be the same label, as two notations of one time are.
    labels = _canonical(column[first_rows], where)
    merged = labels.unique()
    return merged.get_indexer(labels)[codes], merged


def _objects(items: Iterable[object]) -> Labels:
    """An index of these very objects, which pandas would otherwise convert."""
    import pandas as pd

    return pd.Index(np.fromiter(items, object), dtype=object, tupleize_cols=False)


def _as_index(value: object, where: str) -> Labels:
    """A user's column as an unnamed index, with its values as they came. A set or a matrix is refused."""
    import pandas as pd

    if isinstance(value, set | frozenset):
        raise ModelError(f"{where}: a set has no order; pass sorted(labels)")
    if isinstance(value, list | tuple):
        is_nested = len(value) > 0 and isinstance(value[0], list | np.ndarray)
        if not is_nested:
            return _objects(value)
    if isinstance(value, pd.MultiIndex):
        return _objects(value)
    if isinstance(value, pd.Index | pd.Series | pd.api.extensions.ExtensionArray):
        return pd.Index(value, dtype=value.dtype, tupleize_cols=False).rename(None)
    array = to_numpy(value, where)
    if array.ndim != 1:
        raise ModelError(f"{where}: labels must be one column, but these have shape {array.shape}")
    if array.dtype.kind not in _KINDS or array.dtype == np.float16:  # pandas has no index of those
        return pd.Index(array.astype(object), dtype=object, tupleize_cols=False)
    zone = time_zone(value)
    return pd.Index(array) if zone is None else pd.DatetimeIndex(array, tz="UTC").tz_convert(zone)


def _canonical(distinct: Labels, where: str) -> Labels:
    """Distinct labels in the one type that their kind has, whichever library they came from.

    Objects of no known kind become text. A mix of integers and text is refused, and so is text that ends in a NUL.
    """
    import pandas as pd

    if isinstance(distinct, pd.CategoricalIndex):
        distinct = distinct.categories[distinct.codes]
    if isinstance(distinct, pd.DatetimeIndex | pd.PeriodIndex | pd.IntervalIndex):
        return distinct
    if isinstance(distinct.dtype, np.dtype) and distinct.dtype != object:
        return distinct
    items = [_in_python(item) for item in distinct]
    kind = pd.api.types.infer_dtype(_objects(items))
    if kind in ("date", "datetime", "datetime64"):
        return pd.to_datetime(items, utc=True).tz_convert(time_zone(items))
    if kind in ("timedelta", "timedelta64", "period", "interval"):
        return pd.Index(items)
    if kind == "decimal":
        return _exact_numbers([_int_or_float(item) for item in items])
    if kind in _INFERRED_NUMBERS:
        return _exact_numbers(items)
    if kind == "mixed-integer":
        raise ModelError(f"{where}: the labels mix numbers and text; make them all text with .astype(str)")
    if kind == "string" and any(item.endswith("\0") for item in items):
        raise ModelError(f"{where}: a label ends in a NUL character, which NumPy would drop; strip it first")
    if all(isinstance(item, tuple) for item in items):
        parts = [part.tolist() for part in _parts(items, where)]
        return _objects(zip(*parts, strict=True) if parts else items)
    return _objects(item.decode() if isinstance(item, bytes) else str(item) for item in items)


def _parts(combinations: "list[tuple[Hashable, ...]] | Labels", where: str) -> list[Labels]:
    """The labels at each place of some tuples, as columns. The list is empty if the tuples differ in length."""
    lengths = set(map(len, combinations))
    if len(lengths) != 1:
        return []
    return [as_labels(_objects(part), where) for part in zip(*combinations, strict=True)]


def _in_python(label: object) -> Any:
    """A label with NumPy's numbers and text as Python's own."""
    if isinstance(label, tuple):
        return tuple(map(_in_python, label))
    if isinstance(label, np.float32):
        return float(str(label))  # so that 0.1 stays 0.1
    if isinstance(label, np.number | np.bool_ | np.str_) and not isinstance(label, np.timedelta64):
        return label.item()
    return label


def _int_or_float(number: Decimal) -> int | float:
    """A decimal as an int if it is whole, so that no digit is lost."""
    return int(number) if number == int(number) else float(number)


def _exact_numbers(numbers: list[int | float]) -> Labels:
    """Numbers in a NumPy type if one changes none of them, and otherwise as objects."""
    import pandas as pd

    array = np.array(numbers)
    integers_became_floats = array.dtype.kind == "f" and float not in map(type, numbers)
    if array.dtype == object or integers_became_floats or array.tolist() != numbers:
        return _objects(numbers)
    return pd.Index(array)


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
    """Whether they are floats so large that two whole numbers may have been rounded to the same one."""
    if labels.dtype.kind != "f":
        return False
    limit = 2.0 ** (np.finfo(labels.dtype).nmant + 1)
    return bool((abs(labels) >= limit).any())


def positions(labels: Labels, among: Labels) -> np.ndarray:
    """Where each label stands among distinct others, or −1 if it is not there."""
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
        return among.get_indexer(in_zone(labels, among.tz))
    if labels.dtype.kind == among.dtype.kind == "f":
        return _positions_of_floats(labels, among)
    if labels.dtype != among.dtype or kind == "intervals":  # pandas would compare as floats, and intervals by overlap
        return _objects(among.tolist()).get_indexer(_objects(labels.tolist()))
    return among.get_indexer(labels)


def checked_positions(labels: Labels, among: Labels, where: str) -> np.ndarray:
    """The `positions` of labels, which are refused if their type keeps them from being compared with the others."""
    _require_comparable(labels, among, where)
    return positions(labels, among)


def _require_comparable(labels: Labels, among: Labels, where: str) -> None:
    """Refuse labels of another kind than the others, which `where` names, and numbers that may have lost digits."""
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
    """Whether `among` is text, and `labels` are of a kind that versions 1 and 2 of the saved format kept as text."""
    return kind_of(among) == "text" and kind_of(labels) in ("tuples", "periods", "intervals")


def _paired_parts(labels: Labels, among: Labels, where: str) -> list[tuple[Labels, Labels]]:
    """For two sets of tuples, pairs of their first columns, their second, and so on. Unequal lengths give no pairs."""
    parts = _parts(labels, where)
    known_parts = _parts(among, where)
    return list(zip(parts, known_parts, strict=True)) if len(parts) == len(known_parts) else []


def _positions_by_part(labels: Labels, among: Labels) -> np.ndarray:
    """`positions` for tuples, two of which are the same if each of their parts is the same label."""
    pairs = _paired_parts(labels, among, "the labels")
    if not pairs:
        return among.get_indexer(labels)
    codes = []
    known_codes = []
    for part, known_part in pairs:
        # Each part becomes its place among the known part's distinct labels, so the tuples compare as integers.
        known, distinct = factorized(known_part, "")
        known_codes.append(known.tolist())
        codes.append(positions(part, distinct).tolist())
    known_tuples = _objects(zip(*known_codes, strict=True))
    return known_tuples.get_indexer(_objects(zip(*codes, strict=True)))


def _positions_of_floats(labels: Labels, among: Labels) -> np.ndarray:
    """`positions` for floats. Two fractions are the same label if they differ only by the coarser type's rounding."""
    rounding = max(np.finfo(labels.dtype).eps, np.finfo(among.dtype).eps)
    order = np.argsort(among.to_numpy())
    wanted = labels.astype(float)
    known = among[order].astype(float)
    nearest = known.get_indexer(wanted, method="nearest")
    are_whole = (wanted % 1 == 0) & (known[nearest] % 1 == 0)
    is_same = np.isclose(known[nearest], wanted, rtol=np.where(are_whole, 0, 2 * rounding), atol=0)
    return np.where(is_same, order[nearest], -1)


def _texts(labels: Labels) -> list[str]:
    """Labels as text, in which equal tuples read alike: (1,), (1.0,) and (np.int64(1),)."""

    def text_of(label: Hashable) -> str:
        text = re.sub(r"np\.(True|False)_", r"\1", str(label))  # np.True_ is True
        text = re.sub(r"np\.\w+\(('[^']*'|[^()]*)\)", r"\1", text)  # np.int64(1) is 1
        return re.sub(r"(?<=\d)\.0(?=[,)\]])", "", text)  # 1.0 is 1

    return list(map(text_of, labels))


def joined(*parts: Labels) -> Labels:
    """Labels of one kind, end to end."""
    head, *rest = parts
    if kind_of(head) == "times":
        return head.append([in_zone(part, head.tz) for part in rest if len(part)])
    labels = _objects(label for part in parts for label in part)
    return _objects(map(str, labels)) if kind_of(head) == "text" else _canonical(labels, "")


def spare_labels(labels: Labels, count: int) -> Labels:
    """So many new labels of the same kind, which go on from the greatest of these.

    After 7 come 8 and 9, after "b" come "b~" and "b~~", and times go on by days.
    """
    last = _in_python(in_order(labels)[-1])  # a NumPy integer could wrap round
    kind = kind_of(labels)
    if kind == "tuples":
        heads = as_labels([label[0] for label in labels], "")
        return _objects((head, *last[1:]) for head in spare_labels(heads, count).tolist())
    day = np.timedelta64(1, "D")
    steps: dict[str, Any] = {"text": "~", "times": day, "durations": day}
    step = last.length if kind == "intervals" else steps.get(kind, 1)
    return _canonical(_objects(last + step * number for number in range(1, count + 1)), "")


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


def as_coordinate(labels: Labels) -> "np.ndarray | Labels":
    """The labels as xarray keeps them. ArviZ can read periods, intervals and times with a zone only as objects."""
    if kind_of(labels) == "text":
        return np.array(labels.tolist(), str)
    return labels.to_numpy(copy=True) if isinstance(labels.dtype, np.dtype) else _objects(labels)


def of_coordinate(index: Labels) -> Labels:
    """The labels that a coordinate holds: the inverse of `as_coordinate`."""
    were_made_objects = index.dtype == object and kind_of(index) in ("periods", "intervals", "timestamps")
    return _canonical(index, "") if were_made_objects else index


def time_zone(value: object) -> Zone:
    """The zone of a list of times or of a pandas or polars column of them, or None."""
    if isinstance(value, list | tuple) and value:
        return getattr(value[0], "tzinfo", None)
    dtype = getattr(value, "dtype", None)
    return getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)


def in_zone(times: "pd.DatetimeIndex", zone: Zone) -> "pd.DatetimeIndex":
    """The times in `zone`. Times that have no zone of their own are read as its local time.

    If `zone` is None, times that have a zone become UTC with no zone, and the others stay as they are.
    """
    if times.tz is not None:
        return times.tz_convert(zone)
    return times if zone is None else times.tz_localize(zone)
