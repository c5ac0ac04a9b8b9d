"""Fold lookups that are added together, as in `by_school[school] + by_class[class_]`, into one.

Where one factor is nested in another, or both have few levels, their tables can be added first. Each row then needs one
gather, and its gradient one scatter, in place of two.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._graph.expression import Expression
from ppl._graph.linear import RULES, SUM_RULES, Form, Lookup, Term, parents, value_of
from ppl._graph.rows import Rows

_FEW = 256  # the most entries in a table of all the pairs of levels


class _Table(NamedTuple):
    values: Expression
    size: int
    codes: np.ndarray  # of each row


def folded(rows: Rows) -> dict[int, Expression]:
    """By variable, a quicker expression for each sum that has one."""
    graph, linear = rows.graph, rows.linear_in(SUM_RULES | {"gather": RULES["gather"]})
    additions = [each for each in graph.equations if each.name == "add" and each.outputs[0] in rows.live]
    sums = {each.outputs[0] for each in additions if graph.types[each.outputs[0]].shape == (rows.size,)}
    outermost = sums - {operand for output in sums for operand in graph.producers[output].inputs}
    return {variable: found for variable in outermost if (found := _folded_sum(rows, linear(variable)))}


def _folded_sum(rows: Rows, form: Form) -> Expression | None:
    tables = [_table(rows, term) for term in form]
    found, kept = sorted(filter(None, tables), key=lambda table: -table.size), list[_Table]()
    for table in found:
        for place, larger in enumerate(kept):
            if both := _joined(larger, table):
                kept[place] = both
                break
        else:
            kept.append(table)
    if len(kept) == len(found):
        return None
    others = [term for term, table in zip(form, tables, strict=True) if table is None]
    parts = [_taken(table.values, table.codes) for table in kept]
    if others:
        variables = tuple(lookup.variable for term in others for lookup in term.lookups)
        parts.append(Expression(variables, lambda values: value_of(others, values)))
    return Expression.made(lambda first, *rest: sum(rest, first), *parts)


def _table(rows: Rows, term: Term) -> _Table | None:
    if term.known or len(term.lookups) != 1:
        return None
    variable, codes, _ = term.lookups[0]
    size = rows.graph.types[variable].size
    if size >= rows.size or not rows.has_rows(codes):
        return None
    return _Table(Expression.made(jnp.ravel, Expression.at(variable)), size, codes[:, 0])


def _joined(larger: _Table, smaller: _Table) -> _Table | None:
    if (parent := parents(larger.codes, smaller.codes, larger.size)) is not None:
        return larger._replace(values=Expression.made(jnp.add, larger.values, _taken(smaller.values, parent)))
    if larger.size * smaller.size > _FEW:
        return None
    pairs = Expression.made(lambda a, b: (a[:, None] + b).ravel(), larger.values, smaller.values)
    return _Table(pairs, larger.size * smaller.size, larger.codes * smaller.size + smaller.codes)


def _taken(table: Expression, codes: np.ndarray) -> Expression:
    return Expression.made(lambda values: Lookup(0, codes).value({0: values}), table)
