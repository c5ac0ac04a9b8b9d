"""A few of the fitted rows, which a fit keeps so that it can see whether a body still makes the same of them.

A column that the body does not read is left out. If the body needs it to be there, it is kept without its values.
"""

import math
import re
from collections.abc import Callable, Collection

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
_MAX_RUNS = 64  # to find the columns that are not read: enough for 8 that are among 100
ProbeOf = Callable[[Model], Probe]


def on_some_rows(whole: Probe, extents: list[Extent]) -> Model:
    """The model on a few of its rows, if it runs on those."""
    cuts = [Cut(extent, _some_rows(whole, extent)) for extent in extents if extent.is_rows and extent.members]
    model = with_cuts(whole.model, cuts)
    return model if runs(model) else whole.model


def _some_rows(whole: Probe, extent: Extent) -> np.ndarray:
    """The first rows of a series. Of others, some from end to end, and those with the extremes of the first columns."""
    if extent.causes:
        ends = np.append(block_starts(whole.layout, extent.size), extent.size)
        return np.arange(ends[ends >= min(_ROWS, extent.size)][0])
    columns = map(arguments.as_array, arguments.columns_of(whole.model).values())
    numbers = [each for each in columns if each.shape == (extent.size,) and each.dtype.kind == "f"][:_ROWS]
    extremes = [end(each) for each in numbers for end in (np.argmin, np.argmax)]
    return np.unique([*np.linspace(0, extent.size - 1, _ROWS).astype(int), *extremes])


def unread_columns(model: Model, code: str, probe_of: ProbeOf) -> list[str]:
    """The columns without which the density is the same, of those that neither the code nor a setting names."""
    text = code + " ".join(each for each in arguments.variables(model).values() if isinstance(each, str))
    words = set(re.findall(r"\w+", text))
    names = [name for name in arguments.columns_of(model) if not words.issuperset(re.findall(r"\w+", name)[1:])]
    if not names or sum(map(math.prod, arguments.shapes(model).values())) > 100 * _MAX_NUMBERS:
        return []
    base = probe_of(model)
    unread: list[str] = []
    groups = [names]
    for number, group in enumerate(groups):
        if number > _MAX_RUNS:
            break
        is_unread = _has_same_density(_without(model, [*unread, *group]), base, probe_of)
        unread += group if is_unread else []
        groups += [group[::2], group[1::2]] if not is_unread and len(group) > 1 else []
    return unread


def _has_same_density(model: Model, base: Probe, probe_of: ProbeOf) -> bool:
    keys = density_keys(base)
    try:
        probe = probe_of(model)
        return density_keys(probe) == keys and all(probe.agrees(base, key) for key in keys)
    except BodyError:
        return False


def _blanked(model: Model, kept: Collection[str], probe_of: ProbeOf) -> tuple[Model, list[str]]:
    """The model without the values of each index, text and column that its density does not read, and their names."""
    base = probe_of(model)
    stored = {arguments.fingerprint(site.value) for site in base.layout.of_kind("data", "observe").values()}
    columns = {name: each for name, each in arguments.columns_of(model).items() if arguments.belongs_to(name, kept)}
    names = [name for name, each in columns.items() if arguments.fingerprint(each) not in stored]
    names.sort(key=lambda name: arguments.as_array(columns[name]).dtype.kind == "f")  # what may name people is first
    variables = arguments.variables(model)
    texts = [name for name, each in variables.items() if isinstance(each, str)]
    labelled = {name: _unlabelled for name in kept if hasattr(variables[name], "coords")}
    groups = [dict.fromkeys(arguments.indexes_of(model), _blank) | labelled]
    groups += [{name: _blank} for name in texts + names]
    blanks: list[str] = []
    for group in filter(None, groups[:_MAX_RUNS]):
        blanked = arguments.with_columns(model, group)
        if _has_same_density(blanked, base, probe_of):
            model = blanked
            blanks += [name for name, change in group.items() if change is _blank]
    return model, blanks


def _blank(value: Value) -> Value:
    shape = arguments.shape_of(value)
    return arguments.like(value, 1 + np.arange(math.prod(shape)).reshape(shape)) if shape else ""


def _unlabelled(array: Value) -> Value:
    return array.drop_vars(array.coords)


def _without(model: Model, names: Collection[str]) -> Model:
    def changed(name: str, value: Value) -> Value:
        if arguments.is_table(value):
            return value[[column for column in value.columns if f"{name}[{column!r}]" not in names]]
        return None if name in names else value

    return arguments.with_variables(model, changed)


def density_keys(probe: Probe) -> list[str]:
    """The keys of all that the fitted density is made of."""
    derived = probe.layout.of_kind("deterministic", "draw")
    return [key for key in probe.keys([*probe.values, *probe.layout.of_kind("factor")]) if key not in derived]


def excerpt_of(model: Model, record: FitRecord, probe_of: ProbeOf) -> Json:
    """The model's arguments with its signatures on them, or an empty dict if it does not run on what can be kept."""
    lengths = {name: shape[0] for name, shape in arguments.shapes(model).items()}
    reduced = _without(model, record.unread)
    variables = arguments.variables(reduced)
    small = {name: each for name, each in variables.items() if math.prod(arguments.shape_of(each)) <= _MAX_NUMBERS}
    kept = [name for name, each in small.items() if name not in record.unread and as_plain(each)]
    left = variables.keys() - {*kept, *record.unread}
    if any(name in left for extent in record.verdict.extents if extent.is_rows for name in extent.members):
        return {}
    try:
        blanked, blanks = _blanked(reduced, kept, probe_of)
        record.categories = {name: each for name, each in record.categories.items() if name not in blanks}
        values = {name: as_plain(each) for name, each in arguments.variables(blanked).items() if name in kept}
        excerpt: Json = {"names": list(variables), "values": values, "blanks": blanks}
        excerpt |= {"lengths": lengths, "is_whole": not left}
        probe = probe_of(on_excerpt(model, record, excerpt, with_own_columns=False))
        return excerpt | {"signatures": probe.signatures(density_keys(probe))}
    except BodyError:
        return {}


def on_excerpt(model: Model, record: FitRecord, excerpt: Json, with_own_columns: bool) -> Model:
    """A model on the rows and the settings that were kept. Its other arrays repeat their own rows, to be as long."""
    variables = arguments.variables(model)
    renamed = zip(variables, excerpt["names"], strict=False)
    fitted_name = {new: old for new, old in renamed if new not in excerpt["names"] and old not in variables}
    shapes = arguments.shapes(model)
    lengths = {name: excerpt["lengths"].get(fitted_name.get(name, name)) for name in shapes}
    usual_length = {shapes[name][0]: length for name, length in reversed(lengths.items()) if length}
    blanks = excerpt["blanks"]

    def recalled(name: str, value: Value) -> Value:
        own = shapes.get(name, [0])[0]
        if own and own != (length := lengths[name] or usual_length.get(own, own)):
            value = arguments.taken(value, [0], np.arange(length) % own)
        name = fitted_name.get(name, name)
        if name not in excerpt["values"] or (with_own_columns and name in blanks):
            return value
        kept = from_plain(excerpt["values"][name])
        if not (with_own_columns and own and type(kept) is type(value)):
            return kept
        if f"{name}.index" in blanks:
            kept = kept.set_axis(value.index)
        for column in value.columns if arguments.is_table(value) else ():
            if column not in kept.columns or f"{name}[{column!r}]" in blanks:
                kept = arguments.with_column(kept, column, getattr(value[column], "array", value[column]))
        return kept

    return with_fitted_types(arguments.with_variables(model, recalled), record)
