"""Take known data out of a value with rows: as the coefficients of a sum of unknowns, or as one offset or factor.

In `a[group] + b * (x - 3)` the unknowns are `a[group]` and `b`, with the coefficients 1 and x − 3.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._compiler.graph import Step
from ppl._compiler.rows import Rows

_MAX_PRODUCTS = 256
_MAX_OFFSET = 30  # so that its exponential, and that of the rest, stay far from overflow
_SAME = ("name", "copy", "convert_element_type", "broadcast_in_dim")
_OPERATIONS: dict[str, tuple[bool, Any, Any]] = {  # whether it acts on offsets, and what inverts its second operand
    "add": (True, np.add, None),
    "sub": (True, np.subtract, jnp.negative),
    "mul": (False, np.multiply, None),
    "div": (False, np.divide, jnp.reciprocal),
}
Values = Mapping[int, Any]  # by slot


class Formula(NamedTuple):
    """A function of some slots of a graph."""

    slots: tuple[int, ...]
    of: Callable[[Values], Any]

    @classmethod
    def at(cls, slot: int) -> "Formula":
        return cls((slot,), operator.itemgetter(slot))

    @classmethod
    def made(cls, function: Callable[..., Any], *parts: "Formula") -> "Formula":
        slots = tuple(slot for part in parts for slot in part.slots)
        return cls(slots, lambda values: function(*(part.of(values) for part in parts)))


ONE = Formula((), lambda _: 1.0)


class Product(NamedTuple):
    coefficient: np.ndarray | None  # None for 1
    unknown: Formula = ONE  # the product is part of the offset if this is `ONE`
    is_inner: bool = False  # both have one more axis, which is summed over; the value then has no axis but its rows


Affine = list[Product]


def affine(rows: Rows, slot: int) -> Affine:
    """Whatever cannot be taken apart is an unknown by itself."""
    found: dict[int, Affine] = {}

    def form(slot: int) -> Affine:
        if rows.axis(slot) is not None and slot not in rows.live:
            return [Product(rows.known(slot))]
        return found.get(slot) or [Product(None, Formula.at(slot))]

    for step in _steps_with_rows(rows, slot):
        products = _step(rows, step, form)
        has_data = any(product.coefficient is not None for product in products)
        if len(products) <= _MAX_PRODUCTS and (has_data or step.name in _SAME):
            found[step.outputs[0]] = products
    return form(slot)


def total(products: Affine) -> Formula:
    """The sum of their unknowns."""
    return Formula.made(lambda *parts: sum(parts, 0.0), *(product.unknown for product in products))


class Peeled(NamedTuple):
    """A known offset and the terms that are added to it, or a known positive factor and what it multiplies."""

    known: Any
    rest: list[Formula]

    def joined(self, operation: Callable[[Any, Any], Any]) -> Formula:
        return Formula.made(lambda *parts: functools.reduce(operation, parts), *self.rest or [ONE])


def peeled(rows: Rows, slot: int, is_log: bool = False) -> tuple[Any, Formula]:
    """A known factor, and the rest. If the value is a logarithm, that factor is exp of its offset."""
    offsets: dict[int, Peeled] = {}
    factors: dict[int, Peeled] = {}

    def find(slot: int, is_offset: bool) -> Peeled:
        if rows.axis(slot) is not None and slot not in rows.live:
            logs = rows.known(slot) if is_offset else np.log(rows.known(slot))
            if np.abs(logs).max() < _MAX_OFFSET:
                return Peeled(rows.known(slot), [])
        return (offsets if is_offset else factors).get(slot) or Peeled(float(not is_offset), [Formula.at(slot)])

    for step in _steps_with_rows(rows, slot):
        if step.name in _OPERATIONS:
            is_offset, operation, inverse = _OPERATIONS[step.name]
            a, b = (find(operand, is_offset) for operand in step.inputs)
            rest = a.rest + [Formula.made(inverse, each) if inverse else each for each in b.rest]
            if np.ndim(known := operation(a.known, b.known)) and len(rest) <= _MAX_PRODUCTS:
                (offsets if is_offset else factors)[step.outputs[0]] = Peeled(known, rest)
        elif step.name == "exp" and (inner := offsets.get(step.inputs[0])):
            factors[step.outputs[0]] = Peeled(np.exp(inner.known), [Formula.made(jnp.exp, inner.joined(jnp.add))])
        elif step.name == "log" and (inner := factors.get(step.inputs[0])):
            offsets[step.outputs[0]] = Peeled(np.log(inner.known), [Formula.made(jnp.log, inner.joined(jnp.multiply))])
        elif _changes_nothing(rows, step):
            for found in (found for found in (offsets, factors) if step.inputs[0] in found):
                found[step.outputs[0]] = found[step.inputs[0]]
    whole = offsets.get(slot, Peeled(0.0, [Formula.at(slot)])) if is_log else find(slot, False)
    return (np.exp(whole.known), whole.joined(jnp.add)) if is_log else (whole.known, whole.joined(jnp.multiply))


def _steps_with_rows(rows: Rows, slot: int) -> list[Step]:
    steps = (step for step in rows.graph.only(slot).steps if step.outputs[0] in rows.live)
    return [
        s for s in steps if rows.axis(s.outputs[0]) is not None and rows.graph.types[s.outputs[0]].dtype.kind == "f"
    ]


def _changes_nothing(rows: Rows, step: Step) -> bool:
    if step.name not in _SAME:
        return False
    before, after = rows.graph.types[step.inputs[0]], rows.graph.types[step.outputs[0]]
    return before.dtype == after.dtype and before.shape in ((), after.shape)


def _step(rows: Rows, step: Step, form: Callable[[int], Affine]) -> Affine:
    name, types = step.name, [rows.graph.types[slot] for slot in step.inputs + step.outputs]
    if _changes_nothing(rows, step):
        return form(step.inputs[0])
    if name in ("add", "add_any"):
        return form(step.inputs[0]) + form(step.inputs[1])
    if name in ("sub", "neg"):
        return [*(form(step.inputs[0]) if name == "sub" else ()), *map(_negated, form(step.inputs[-1]))]
    if name == "mul":
        return _multiplied(*map(form, step.inputs))
    if name == "div":
        known, unknown = peeled(rows, step.inputs[1])
        inverse = Formula.made(jnp.reciprocal, unknown) if unknown.slots else ONE
        return _multiplied(form(step.inputs[0]), [Product(1 / known if np.ndim(known) else None, inverse)])
    if name == "dot_general" and types[2].ndim == 1:
        return _inner(rows, step)
    if name == "reduce_sum" and (types[0].ndim, types[1].ndim, rows.axis(step.inputs[0])) == (2, 1, 0):
        (product, *others), shape = form(step.inputs[0]), types[0].shape
        if not others and product.coefficient is not None and product.unknown is not ONE:
            return [
                Product(
                    np.broadcast_to(product.coefficient, shape), Formula.made(jnp.atleast_1d, product.unknown), True
                )
            ]
    return []


def _negated(product: Product) -> Product:
    if product.unknown is ONE:
        return Product(-np.asarray(product.coefficient))
    return product._replace(unknown=Formula.made(operator.neg, product.unknown))


def _multiplied(left: Affine, right: Affine) -> Affine:
    def one(a: Product, b: Product) -> Product:
        a, b = (b, a) if b.is_inner else (a, b)
        factor = b.coefficient[:, None] if a.is_inner and b.coefficient is not None else b.coefficient
        coefficient = factor if a.coefficient is None else a.coefficient if factor is None else a.coefficient * factor
        if ONE in (a.unknown, b.unknown):
            return Product(coefficient, a.unknown if b.unknown is ONE else b.unknown, a.is_inner)
        times = (lambda u, v: u * jnp.expand_dims(v, -1)) if a.is_inner else operator.mul
        return Product(coefficient, Formula.made(times, a.unknown, b.unknown), a.is_inner)

    if len(left) * len(right) > _MAX_PRODUCTS or all(any(p.is_inner for p in each) for each in (left, right)):
        return []
    return [one(a, b) for a in left for b in right]


def _inner(rows: Rows, step: Step) -> Affine:
    """A matrix of data times a vector, which may be the row's own."""
    matrix, vector = sorted(step.inputs, key=rows.live.__contains__)
    is_plain = matrix not in rows.live and rows.graph.types[matrix].ndim == 2 and rows.axis(matrix) is not None
    if not is_plain or rows.graph.types[vector].shape not in (rows.by_row(matrix).shape[1:], rows.by_row(matrix).shape):
        return []
    return [Product(rows.by_row(matrix), Formula.at(vector), True)] if rows.is_row_wise(step) else []
