"""Make the record of a model and its data that a fit keeps.

A *probe* is the model's function, its *body*, run at the record's *point*: a value of the parameters that is made from
the last draw of the first chain. A *signature* is the shape and a weighted sum of an array that the body makes there.
The *verdict* of the test of rows (`rows.py`) has a *cause* for each result in which rows depend on each other. The
*excerpt* is a few of the fitted rows.
"""

import inspect
import math
import types
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.record import FitRecord, Signature, Verdict
from ppl._fit.replaying import Arrays
from ppl._language.frozen import Frozen, table_key
from ppl._language.layout import Layout
from ppl._matching import arguments, excerpt
from ppl._matching.arguments import Value
from ppl._matching.blocks import row_counts
from ppl._matching.column_types import argument_key, note_types
from ppl._matching.levels import unused_categories
from ppl._matching.probing import VALUE, BodyError, Probe, leading, lined_up, probe_at
from ppl._matching.rows import examine
from ppl._model import Model
from ppl._utils.arrays import digest
from ppl._utils.labels import Labels
from ppl._utils.tables import column_names

if TYPE_CHECKING:
    from xarray import Dataset

_MAX_ARRAYS = 2000  # whose fingerprints are kept, at a dozen bytes each
_POINT_SIZE = 128  # how many elements of each parameter are kept; the others repeat them


def record_of(model: Model, layout: Layout, posterior: "Dataset") -> FitRecord:
    """The record for a new fit, with the results of the tests that are run at one of its draws."""
    parameters = layout.of_kind("param")
    variables = arguments.variables(model)
    columns = arguments.columns_of(model)
    tables = {argument_key(name): column_names(variables[name]) for name in arguments.shapes(model)}
    tables |= {table_key(site.kind, site.name): site.columns for site in layout.of_kind("data", "observe").values()}
    record = FitRecord(
        families={name: site.family for name, site in layout.of_kind("param", "observe").items()},
        constants={name: list(site.aligned) for name, site in layout.sites.items() if any(site.aligned)},
        columns={name: names for name, names in tables.items() if names},
        inputs=sorted(set(map(arguments.fingerprint, columns.values()))) if len(columns) <= _MAX_ARRAYS else None,
        parameters=list(parameters),
        body=body_digest(model),
        arguments=list(arguments.shapes(model))[:_MAX_ARRAYS],
        dimensions={dim: outline(labels) for dim, labels in layout.dimensions.labels.items()},
        gaps=[name for name, column in columns.items() if arguments.gaps(column).any()],
        entries=[name for name in variables if "[" in name][:_MAX_ARRAYS],
    )
    can_predict = all(name in posterior and posterior[name].size for name in parameters)
    if can_predict:
        for name, site in parameters.items():
            if not site.imputes:
                record.point[name] = posterior[name].values[0, -1].flat[:_POINT_SIZE].tolist()
        _add_tests(record, model, layout, posterior)
    return record


def _add_tests(record: FitRecord, model: Model, layout: Layout, posterior: "Dataset") -> None:
    """Run the body as it will run under this fit, and fill in the record's verdict, signatures, types and excerpt.

    If discrete parameters offer several points, the record keeps the one at which the test of rows finds the most.
    """
    data = layout.of_kind("data", "fixed", "constant")
    arrays = {name: site.value for name, site in data.items() if site.has_data}
    dims = record.constants | {name: list(site.dims) for name, site in data.items() if site.dims}
    model = model._under(frozen=Frozen(layout.dimensions.labels, arrays, dims, record.columns))
    fixed = {name: arrays[name] for name in model._context.fixed if name in arrays}

    def point_of(record: FitRecord) -> Arrays:
        return {name: value_at_point(record, name, layout.sites[name].shape) for name in record.point} | fixed

    def count_causes(point: dict[str, list[float]]) -> int:
        """How many causes the test of rows finds at a point, or −1 if the body fails there."""
        verdict = Verdict()
        try:
            probe = probe_at(point_of(FitRecord(point=point)), verdict, model, layout)
            probe(probe.every_key())
        except BodyError:
            return -1
        examine(probe, verdict)
        return sum(len(extent.causes) for extent in verdict.extents)

    if others := _switched_points(record, layout, posterior):
        record.point = max([record.point, *others], key=count_causes)
    probe_of = partial(probe_at, point_of(record), record.verdict)
    probe = probe_of(model, layout)
    examine(probe, record.verdict)
    record.signatures = signatures(probe)
    record.unused = unused_categories(probe)

    few = excerpt.on_some_rows(probe, record.verdict.extents)
    record.unread = excerpt.unread_columns(few, _code_of(model), probe_of)
    note_types(record, arguments.columns_of(model))
    record.excerpt = excerpt.excerpt_of(few, record, probe_of)

    # If rows depend on each other, new data must start with the fitted ones, so keep fingerprints to check that by.
    linked_sizes = {extent.size for extent in record.verdict.extents if extent.causes and extent.is_rows}
    for name, column in arguments.columns_and_indexes_of(model).items():
        size = arguments.shape_of(column)[0]
        if size in linked_sizes and record.inputs is not None:
            record.rows[name] = size, "/".join(arguments.leading_fingerprint(column, size))


def _switched_points(record: FitRecord, layout: Layout, posterior: "Dataset") -> list[dict[str, list[float]]]:
    """The record's point with its discrete parameters at their greatest draws, and at their least, if those differ.

    One draw may switch a term off, as under a spike and slab, and so hide what the term does with the rows. A parameter
    that has an entry for each row stays as it is, since one draw of it has several values.
    """
    along_rows = [(count,) for count in row_counts(layout)]
    switches = [name for name in record.point if name in layout.discrete]
    switches = [name for name in switches if layout.sites[name].shape[:1] not in along_rows]
    points = []
    for extreme in (np.max, np.min):
        values = {name: extreme(posterior[name].values, (0, 1)).flat[:_POINT_SIZE].tolist() for name in switches}
        points.append(record.point | values)
    return [point for point in points if point != record.point]


def value_at_point(record: FitRecord, name: str, shape: Sequence[int]) -> np.ndarray:
    """A parameter's value at the record's point, in this shape.

    The record keeps only its first entries. The others repeat those with small changes, so they have a draw's usual
    sizes.
    """
    kept = np.array(record.point[name])
    return lined_up(kept, [leading(len(kept), math.prod(shape))]).reshape(shape)


def outline(labels: Labels) -> str:
    """A fingerprint of up to sixteen labels and the count of all, to show if a fit was cut or sorted along them."""
    spread = labels[:: 1 + len(labels) // 16]
    return arguments.fingerprint([*map(str, spread), str(len(labels))])


def signatures(probe: Probe) -> dict[str, Signature]:
    """The signatures of every site. The outcomes' data needs none, as the fit holds it."""
    return probe.signatures([key for key in probe.every_key() if not key.endswith(VALUE)])


def body_digest(model: Model) -> str:
    """A digest that changes when the body's code does, or that of a function which it calls."""
    return digest([_code_of(model)])[:12]


def _code_of(model: Model) -> str:
    """The body's code as text, with the helpers and the values that it captures."""
    passed = arguments.variables(model)

    def described(value: Value, depth: int) -> str:
        """A value as text. Functions and arrays are looked into only while some depth is left."""
        if depth and isinstance(value, types.FunctionType):
            function = inspect.unwrap(value)
            codes = [
                (code.co_code, [described(constant, 0) for constant in code.co_consts], code.co_names)
                for code in arguments.codes_within(function.__code__)
            ]
            captured = {name: each for name, each in arguments.captured(function).items() if name not in passed}
            return repr([codes, {name: described(each, depth - 1) for name, each in captured.items()}])
        if depth and arguments.shape_of(value):
            return arguments.fingerprint(value)
        return repr(value) if isinstance(value, int | float | str) else ""

    return described(model._body.func, depth=2)
