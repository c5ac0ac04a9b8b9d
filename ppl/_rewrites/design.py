"""A linear form as the design of a regression: an offset, a level, columns with coefficients, and tables with codes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Values
from ppl._graph.linear import Form, Lookup, Term, value_of
from ppl._graph.rows import Rows
from ppl._rewrites.large_site import LargeSite
from ppl.distributions._base import Canonical


class Table(NamedTuple):
    """`column × effects[codes]`. The effects are those elements of a variable that some row reads."""

    unknown: Term  # with an element for each level
    size: int
    codes: np.ndarray
    column: np.ndarray | None  # None for 1


class Design(NamedTuple):
    """η = offset + level + Σ column × coefficient + Σ table. Every unknown is a function of variables without rows."""

    offset: Any
    level: list[Term]
    matrices: list[np.ndarray]  # by row and column
    coefficients: list[Term]  # of each matrix
    tables: list[Table]

    @property
    def columns(self) -> list[np.ndarray]:
        return [column for matrix in self.matrices for column in matrix.T]

    @property
    def variables(self) -> tuple[int, ...]:
        terms = [*self.level, *self.coefficients, *(table.unknown for table in self.tables)]
        return tuple(lookup.variable for term in terms for lookup in term.lookups)

    def unknowns(self, values: Values) -> tuple[Array, Array, list[Array]]:
        """The level, the coefficients, and the effects of each table."""
        level = jnp.sum(jnp.asarray(value_of(self.level, values)))
        parts = [
            jnp.broadcast_to(jnp.ravel(term.coefficient * term.unknown(values)), term.width)
            for term in self.coefficients
        ]
        tables = [jnp.ravel(table.unknown.value(values)) for table in self.tables]
        return level, jnp.concatenate([jnp.zeros(0), *parts]), tables

    def transposed(self, by_row: np.ndarray) -> list[np.ndarray]:
        """The gradient of Σ by_row × η in the level, the coefficients and each table."""
        by_column = np.concatenate([np.zeros(0), *(by_row @ matrix for matrix in self.matrices)])
        by_table = [
            np.bincount(t.codes, by_row if t.column is None else by_row * t.column, t.size) for t in self.tables
        ]
        return [by_row.sum(keepdims=True), by_column, *by_table]


class CanonicalRegression(NamedTuple):
    family: Canonical
    form: Form  # of η
    design: Design


def canonical_regression(site: LargeSite) -> CanonicalRegression | None:
    """A site of counts or binary outcomes whose η is linear, and whose rows all have one dispersion."""
    rows, family = site.rows, next((each for each in site.reductions if isinstance(each, Canonical)), None)
    if family is None or len(site.shape) != 1:
        return None
    if any(rows.graph.types[dispersion].size > 1 for dispersion in family.arguments[1:]):
        return None
    form = _canonical_form(rows, family)
    design = form and design_of(rows, form)
    return CanonicalRegression(family, form, design) if form and design else None


def _canonical_form(rows: Rows, family: Canonical) -> Form | None:
    """The form of η. The family's argument may be made of it by a link that was applied by hand."""
    linear = rows.linear
    form = linear.checked(family.arguments[0])
    if family.link == "log":
        return linear.logarithm(form)
    if family.link == "logit":
        is_plain = len(form) == 1 and not form[0].known and len(form[0].lookups) == 1
        return linear.argument(form[0].lookups[0], "logistic") if is_plain else None
    return form


def design_of(rows: Rows, form: Form) -> Design | None:
    """The design of a vector's form, or None if a term has an unknown with rows, or two that differ by row."""
    design = Design(value_of((term for term in form if not term.lookups), {}), [], [], [], [])
    for term in (term for term in form if term.lookups):
        by_row = [lookup for lookup in term.lookups if rows.has_rows(lookup.codes)]
        if len(by_row) > 1 or any(rows.axis(lookup.variable) is not None for lookup in term.lookups):
            return None
        if by_row:
            design.tables.extend(_table(rows, column) for column in term.columns())
        elif data := tuple(filter(rows.has_rows, term.known)):
            design.matrices.append(np.broadcast_to(Term(data).coefficient, (rows.size, term.width)))
            design.coefficients.append(term._replace(known=tuple(a for a in term.known if not rows.has_rows(a))))
        else:
            design.level.append(term)
    is_finite = np.isfinite(design.offset).all() and all(np.isfinite(each.sum(0)).all() for each in design.matrices)
    return design if is_finite and all(t.column is None or np.isfinite(t.column).all() for t in design.tables) else None


def _table(rows: Rows, term: Term) -> Table:
    (lookup,) = (each for each in term.lookups if rows.has_rows(each.codes))
    is_read = np.bincount(lookup.codes[:, 0]) > 0
    codes = (np.cumsum(is_read, dtype=np.int32) - 1)[lookup.codes[:, 0]]
    effects = Lookup(lookup.variable, np.flatnonzero(is_read).astype(np.int32)[:, None], lookup.function)
    shared = tuple(array for array in term.known if not rows.has_rows(array))
    unknown = Term(shared, (effects, *(each for each in term.lookups if each is not lookup)))
    data = tuple(filter(rows.has_rows, term.known))
    column = Term(data).coefficient[:, 0] if data else None
    return Table(unknown, len(effects.codes), codes, None if column is None or (column == 1).all() else column)
