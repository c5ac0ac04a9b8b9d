"""Fold lookups that are added together, as in `by_school[school] + by_class[class_]`, into one.

Where one factor is nested in another, or both have few levels, their tables can be added first. Each row then needs one
gather, and its gradient one scatter, in place of two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ppl._compiler.affine import Formula
from ppl._compiler.graph import Graph, Step
from ppl._compiler.rows import Rows

_FEW = 256  # the most entries in a table of all the pairs of levels
_MAX_SUMMANDS = 64


class Lookup(NamedTuple):
    table: Formula
    size: int
    codes: np.ndarray


def folded(rows: Rows) -> dict[int, Formula]:
    """By slot, a quicker formula for each sum that has one."""
    summands: dict[int, list[int]] = {}
    for step in rows.graph.steps:
        if (
            step.name == "add"
            and step.outputs[0] in rows.live
            and rows.graph.types[step.outputs[0]].shape == (rows.size,)
        ):
            both = [each for slot in step.inputs for each in summands.get(slot, [slot])]
            summands[step.outputs[0]] = both if len(both) <= _MAX_SUMMANDS else list(step.inputs)
    inner = {slot for output in summands for slot in rows.graph.makers[output].inputs}
    return {slot: found for slot in summands.keys() - inner if (found := _sum(rows, summands[slot]))}


def with_formulas(graph: Graph, formulas: dict[int, Formula]) -> Callable[..., Any]:
    """The graph as a function, in which these slots take their values from formulas of earlier ones."""
    values = dict(graph.literals)

    def apply(step: Step, *operands: Any) -> Any:
        values.update(zip(step.inputs, operands, strict=True))
        formula = next((formulas[slot] for slot in step.outputs if slot in formulas), None)
        return step.bind(*operands) if formula is None else formula.of(values)

    return lambda *arguments: graph.run(apply, arguments)


def _sum(rows: Rows, slots: list[int]) -> Formula | None:
    lookups = [(slot, _lookup(rows, slot)) for slot in slots]
    found, kept = sorted((each for _, each in lookups if each), key=lambda each: -each.size), list[Lookup]()
    for lookup in found:
        for place, other in enumerate(kept):
            if both := _joined(other, lookup):
                kept[place] = both
                break
        else:
            kept.append(lookup)
    parts = [_taken(each.table, each.codes) for each in kept] + [Formula.at(slot) for slot, each in lookups if not each]
    return Formula.made(lambda first, *rest: sum(rest, first), *parts) if len(kept) < len(found) else None


def _lookup(rows: Rows, slot: int) -> Lookup | None:
    step, types = rows.graph.makers.get(slot), rows.graph.types
    if step is None or step.name != "gather" or slot not in rows.live or step.inputs[1] in rows.live:
        return None
    table, index = types[step.inputs[0]], rows.known(step.inputs[1])
    is_plain = table.ndim == types[slot].ndim == 1 and table.size < rows.size and index.shape == (rows.size, 1)
    is_inside = is_plain and index.min() >= 0 and index.max() < table.size
    return Lookup(Formula.at(step.inputs[0]), table.size, index[:, 0].astype(np.int32)) if is_inside else None


def _joined(larger: Lookup, smaller: Lookup) -> Lookup | None:
    parent = np.zeros(larger.size, np.int32)
    parent[larger.codes] = smaller.codes
    if np.array_equal(parent[larger.codes], smaller.codes):
        return larger._replace(table=Formula.made(lambda a, b: a + b, larger.table, _taken(smaller.table, parent)))
    if larger.size * smaller.size > _FEW:
        return None
    pairs = Formula.made(lambda a, b: (a[:, None] + b).ravel(), larger.table, smaller.table)
    return Lookup(pairs, larger.size * smaller.size, larger.codes * smaller.size + smaller.codes)


def _taken(table: Formula, codes: np.ndarray) -> Formula:
    return Formula.made(lambda t: t.at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False), table)
