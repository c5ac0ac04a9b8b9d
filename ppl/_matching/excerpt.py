"""The *excerpt*: a few fitted rows, which a fit keeps to see later whether the model's function has been edited.

A column that the function, or *body*, does not read is left out. If the body needs it to be there, it is kept without
its values, or *blanked*. A *probe* is the body run at one value of the parameters, and its *keys* name its results. A
*signature* is an array's shape and a weighted sum of it, by which it is known again. An *extent* is the arguments, or
*members*, that share their rows. It has *causes* if those rows depend on each other.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np

from ppl._fit.plain_data import as_plain, from_plain
from ppl._fit.record import Extent, FitRecord, Json
from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._matching.blocks import block_starts
from ppl._matching.column_types import with_fitted_types
from ppl._matching.probing import BodyError, Probe
from ppl._matching.trials import Cut, runs, with_cuts
from ppl._model import Model

_ROWS = 12  # an edit that changes one row in four then shows nearly always
_MAX_NUMBERS = 20_000  # of one argument, which makes some hundreds of kilobytes
_MAX_RUNS = 64  # to find the columns that are not read: enough to single out 8 read ones among 100
_MAX_SEARCHED = 100 * _MAX_NUMBERS  # numbers in all the arguments, beyond which those runs would take seconds

ProbeOf: TypeAlias = Callable[[Model], Probe]  # the probe of any model, at one point


def on_some_rows(whole: Probe, extents: list[Extent]) -> Model:
    """The model on a few of its rows, or on all of them if it fails on a few."""
    cuts = [Cut(extent, _some_rows(whole, extent)) for extent in extents if extent.is_rows and extent.members]
    model = with_cuts(whole.model, cuts)
    return model if runs(model) else whole.model


def _some_rows(whole: Probe, extent: Extent) -> np.ndarray:
    """The rows to keep: the first ones if they depend on each other, or else an even spread and some extremes."""
    if extent.causes:
        ends = np.append(block_starts(whole.layout, extent.size), extent.size)
        return np.arange(ends[ends >= min(_ROWS, extent.size)][0])
    numbers = [each for each in arguments.vectors_of(whole.model, extent.size) if each.dtype.kind == "f"][:_ROWS]
    extremes = [end(each) for each in numbers for end in (np.argmin, np.argmax)]
    return np.unique([*np.linspace(0, extent.size - 1, _ROWS).astype(int), *extremes])


def unread_columns(model: Model, code: str, probe_of: ProbeOf) -> list[str]:
    """The columns that can be dropped with no change to the density, as far as `_MAX_RUNS` runs can find them.

    A column whose heading appears in the body's `code`, or in an argument that is a text, is taken to be read. So
    is one that the fit stores anyway, as with each array of a long list of outcomes.
    """
    settings = [each for each in arguments.variables(model).values() if isinstance(each, str)]
    words = set(re.findall(r"\w+", code + " ".join(settings)))

    def is_named(column: str) -> bool:
        _table, *heading = re.findall(r"\w+", column)
        return words.issuperset(heading)

    candidates = [name for name in arguments.columns_of(model) if not is_named(name)]
    if not candidates or sum(map(math.prod, arguments.shapes(model).values())) > _MAX_SEARCHED:
        return []
    base = probe_of(model)
    unread: list[str] = []
    candidates = _not_in_the_fit(base, candidates)
    # The sets of columns to try dropping. A set that holds a read column is split in two.
    waiting = [candidates] if candidates else []
    for _ in range(_MAX_RUNS):
        if not waiting:
            break
        names = waiting.pop(0)
        if _has_same_density(_without(model, [*unread, *names]), base, probe_of):
            unread += names
        elif len(names) > 1:
            waiting += [names[::2], names[1::2]]
    return unread


def _not_in_the_fit(probe: Probe, names: Iterable[str]) -> list[str]:
    """Those of these columns whose values are not those of a data site or an outcome, which a fit stores."""
    stored = {arguments.fingerprint(site.value) for site in probe.layout.of_kind("data", "observe").values()}
    columns = arguments.columns_of(probe.model)
    return [name for name in names if arguments.fingerprint(columns[name]) not in stored]


def _has_same_density(model: Model, base: Probe, probe_of: ProbeOf) -> bool:
    """Whether a changed model runs, and all that its density is made of comes out as in the base."""
    keys = density_keys(base)
    try:
        probe = probe_of(model)
        return density_keys(probe) == keys and all(probe.agrees(base, key) for key in keys)
    except BodyError:
        return False


def _blanked(model: Model, kept: Collection[str], probe_of: ProbeOf) -> tuple[Model, list[str]]:
    """Blank each index, text and `kept` column that the density does not read. Return that model and their names.

    A column that the fit stores as data anyway is left alone. Arrays of xarray lose their coordinates with the indexes.
    """
    base = probe_of(model)
    variables = arguments.variables(model)
    columns = {name: each for name, each in arguments.columns_of(model).items() if arguments.belongs_to(name, kept)}
    private = _not_in_the_fit(base, columns)
    # The runs are limited, so floats come last: other columns are more likely to identify people.
    private.sort(key=lambda name: arguments.as_array(columns[name]).dtype.kind == "f")
    texts = [name for name, each in variables.items() if isinstance(each, str)]
    of_xarray = [name for name in kept if hasattr(variables[name], "coords")]

    # The labels of all the arguments go together, since the body may align one with another.
    of_labels: dict[str, Callable[[Value], Value]] = dict.fromkeys(arguments.indexes_of(model), _blank)
    of_labels.update(dict.fromkeys(of_xarray, _unlabelled))
    attempts = [of_labels]
    attempts += [{name: _blank} for name in texts + private]
    blanks: list[str] = []
    for changes in filter(None, attempts[:_MAX_RUNS]):
        blanked = arguments.with_columns(model, changes)
        if _has_same_density(blanked, base, probe_of):
            model = blanked
            blanks += [name for name, change in changes.items() if change is _blank]
    return model, blanks


def _blank(value: Value) -> Value:
    """A column that just counts its entries, or an empty text."""
    shape = arguments.shape_of(value)
    return arguments.like(value, 1 + np.arange(math.prod(shape)).reshape(shape)) if shape else ""


def _unlabelled(array: Value) -> Value:
    """An array of xarray without its coordinates."""
    return array.drop_vars(array.coords)


def _without(model: Model, names: Collection[str]) -> Model:
    """The model with these columns dropped from its tables, and None for these other variables."""

    def changed(name: str, value: Value) -> Value:
        if arguments.is_table(value):
            return value[[column for column in value.columns if f"{name}[{column!r}]" not in names]]
        return None if name in names else value

    return arguments.with_variables(model, changed)


def density_keys(probe: Probe) -> list[str]:
    """The keys of all that the fitted density is made of."""
    derived = probe.layout.of_kind("deterministic", "draw")
    return [key for key in probe.every_key() if key not in derived]


def excerpt_of(model: Model, record: FitRecord, probe_of: ProbeOf) -> Json:
    """The excerpt of a model on a few rows, or an empty dict if it does not run on what can be kept.

    The categories of blanked columns are also removed from the record.

    | Key | Holds |
    |---|---|
    | `names`, `lengths` | Each variable's name, and the length of each that is an array |
    | `values` | Those that are small enough, and of a kind that JSON can hold |
    | `blanks` | The columns that are there without their values |
    | `is_whole` | Whether every variable that may be read has a value |
    | `signatures` | Of the density on those values |
    """
    lengths = {name: shape[0] for name, shape in arguments.shapes(model).items()}
    reduced = _without(model, record.unread)
    variables = arguments.variables(reduced)
    small = {name: each for name, each in variables.items() if math.prod(arguments.shape_of(each)) <= _MAX_NUMBERS}
    kept = [name for name, each in small.items() if name not in record.unread and as_plain(each)]
    lost = variables.keys() - {*kept, *record.unread}
    if any(lost.intersection(extent.members) for extent in record.verdict.extents if extent.is_rows):
        return {}
    try:
        blanked, blanks = _blanked(reduced, kept, probe_of)
        record.categories = {name: each for name, each in record.categories.items() if name not in blanks}
        values = {name: as_plain(each) for name, each in arguments.variables(blanked).items() if name in kept}
        excerpt = {
            "names": list(variables),
            "values": values,
            "blanks": blanks,
            "lengths": lengths,
            "is_whole": not lost,
        }
        probe = probe_of(on_excerpt(model, record, excerpt, with_own_columns=False))
        return excerpt | {"signatures": probe.signatures(density_keys(probe))}
    except BodyError:
        return {}


def on_excerpt(model: Model, record: FitRecord, excerpt: Json, with_own_columns: bool) -> Model:
    """The model with the excerpt's rows and settings in place of its own.

    An array that the excerpt lacks is cut or repeated to the excerpt's length. With `with_own_columns`, the model also
    keeps its own columns in place of those that the excerpt's tables lack or that were blanked.
    """
    model = arguments.with_arguments(model, partial(_held_as_fitted, excerpt["values"]))
    fitted_names = _fitted_names(list(arguments.variables(model)), excerpt["names"])
    own_lengths = {name: shape[0] for name, shape in arguments.shapes(model).items()}
    kept_lengths = {name: excerpt["lengths"].get(fitted_names[name]) for name in own_lengths}
    # An array that the fit did not have gets the kept length of the first fitted array that is now as long as it.
    by_own_length = {own_lengths[name]: length for name, length in reversed(kept_lengths.items()) if length}

    def recalled(name: str, value: Value) -> Value:
        """The kept value of a variable, or else its own value at the excerpt's length."""
        own_length = own_lengths.get(name, 0)
        if own_length:
            length = kept_lengths[name] or by_own_length.get(own_length, own_length)
            if length != own_length:
                value = arguments.taken(value, [0], np.arange(length) % own_length)
        name = fitted_names.get(name, name)
        if name not in excerpt["values"] or (with_own_columns and name in excerpt["blanks"]):
            return value
        kept = from_plain(excerpt["values"][name])
        if with_own_columns and own_length and type(kept) is type(value):
            return _with_own_columns(name, kept, value, excerpt["blanks"])
        return kept

    return with_fitted_types(arguments.with_variables(model, recalled), record)


def _held_as_fitted(kept: Json, name: str, value: Value) -> Value:
    """An argument as a table or as a dict of columns, whichever the fit had. A dict gets the kept columns it lacks."""
    is_dict = type(value) is dict
    if is_dict and name in kept:
        return from_plain(kept[name])
    entries = (re.fullmatch(rf"{name}\['([^'\\]*)'\]", each) for each in kept)
    fitted = {entry[1]: from_plain(kept[entry[0]]) for entry in entries if entry}
    if fitted and arguments.is_table(value):
        return fitted | {column: value[column] for column in value.columns}
    return fitted | value if is_dict else value


def _fitted_names(names: list[str], fitted: list[str]) -> dict[str, str]:
    """By variable, its name in the fit. A new name in the place of one that is gone is taken for a renaming."""
    renamed = {new: old for new, old in zip(names, fitted, strict=False) if new not in fitted and old not in names}
    return {name: renamed.get(name, name) for name in names}


def _with_own_columns(name: str, kept: Value, own: Value, blanks: Collection[str]) -> Value:
    """A kept table, with the index and the columns that it lacks taken from another of the same length."""
    if f"{name}.index" in blanks:
        kept = kept.set_axis(own.index)
    for column in own.columns if arguments.is_table(own) else ():
        if column not in kept.columns or f"{name}[{column!r}]" in blanks:
            values = getattr(own[column], "array", own[column])  # without its index, which pandas would align by
            kept = arguments.with_column(kept, column, values)
    return kept
