"""Recognise a regression in a linear form. This is the one place where that is done.

A linear form (`_graph/linear.py`) is a sum of terms. A term multiplies known arrays and *lookups*, and sums the product
over a last axis, its *width*. A lookup is the elements of an unknown at some *codes*, which are flat indices. So
`X @ b` has the known array X, one lookup of all of b, and a width of X's columns; `a[group]` has just a lookup, with a
code for each row; and a scalar is a lookup with one code.

A *factor* is a grouping of the rows, with an effect for each group. Its groups are its *levels*.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Values
from ppl._graph.linear import Form, Term, has_rows, offset_of
from ppl._regression.regression import Factor, Regression
from ppl._speedups.cells import joint_cells


class Summand(NamedTuple):
    """A term of a predictor, as columns of data times their unknown coefficients."""

    data: np.ndarray | None  # the known part that differs by row, if any, with the columns last
    unknown: Term  # the rest
    groupings: int  # how many of its lookups differ by row, as that of `a[group]` does


class Effects(NamedTuple):
    """One column of a summand, as a factor."""

    factor: Factor
    unknown: Term  # its arrays are by level, in place of by row


class LinearPredictor:
    """The summands of a linear form along an axis of rows, and the `Regression` that they make if it is a vector.

    In `c + X @ b + a[group]` the first is the regression's constant, the second is dense, and the third a factor.
    """

    def __init__(self, form: Form, rows: int) -> None:
        self.form = form
        self.rows = rows
        self.summands = [self._summand(term) for term in form if term.lookups]
        shared = [each for each in self.summands if not each.groupings]
        self.constant = [each.unknown for each in shared if each.data is None]
        self.dense = [each for each in shared if each.data is not None]
        self.grouped = [each for each in self.summands if each.groupings]

    def _summand(self, term: Term) -> Summand:
        """Split a term into the known arrays that differ by row, and the rest."""
        data = tuple(array for array in term.known if has_rows(array, self.rows))
        constants = tuple(array for array in term.known if not has_rows(array, self.rows))
        groupings = sum(has_rows(lookup.codes, self.rows) for lookup in term.lookups)
        return Summand(Term(data).coefficient if data else None, term._replace(known=constants), groupings)

    @cached_property
    def offset(self) -> np.ndarray:
        """The sum of the terms that have no unknown."""
        return offset_of(self.form)

    @property
    def variables(self) -> tuple[int, ...]:
        """The variables of the graph that the coefficients are made of."""
        return tuple(variable for term in self.form for variable in term.variables)

    def columns(self, summand: Summand) -> np.ndarray:
        """A summand's data, by row and column."""
        return np.broadcast_to(1.0 if summand.data is None else summand.data, (self.rows, summand.unknown.width))

    def by_level(self, summand: Summand) -> Iterator[Effects]:
        """Each column of a summand as a factor, whose levels are the combinations of elements that rows look up."""
        for column, unknown in zip(self.columns(summand).T, summand.unknown.columns(), strict=True):
            codes = [lookup.codes[:, 0] for lookup in unknown.lookups if has_rows(lookup.codes, self.rows)]
            cells = joint_cells(codes, self.rows)
            # The rows of a level all have the same codes, so one example row stands for them.
            lookups = tuple(
                lookup._replace(codes=lookup.codes[cells.examples]) if has_rows(lookup.codes, self.rows) else lookup
                for lookup in unknown.lookups
            )
            yield Effects(Factor(cells.codes, cells.count, [column]), unknown._replace(lookups=lookups))

    @cached_property
    def effects(self) -> list[Effects]:
        """The regression's factors, which have one column each."""
        return [effects for summand in self.grouped for effects in self.by_level(summand)]

    def regression(self, weights: np.ndarray) -> Regression:
        """The design. Its first column is that of the constant, and is 0 if there is none."""
        matrices = [self.columns(each) for each in self.dense] or [np.zeros((self.rows, 0))]
        dense = matrices[0] if len(matrices) == 1 else np.hstack(matrices)  # one matrix may be too large to copy
        return Regression(
            offset=np.broadcast_to(self.offset, self.rows),
            constants=np.array([1.0 if self.constant else 0.0]),
            dense=np.asarray(dense, float),
            factors=[each.factor for each in self.effects],
            weights=np.broadcast_to(weights, self.rows).astype(float),
        )

    def coefficients(self, values: Values) -> list[Array]:
        """The regression's β, in parts: the constant, the dense columns' coefficients, and each factor's effects.

        A term's `value` is summed over its width, and its `product` has an entry for each column.
        """
        constant = sum((jnp.ravel(term.value(values)) for term in self.constant), jnp.zeros(1))
        dense = [jnp.broadcast_to(jnp.ravel(term.product(values)), term.width) for _, term, _ in self.dense]
        effects = [jnp.ravel(each.unknown.value(values)) for each in self.effects]
        return [constant, jnp.concatenate([jnp.zeros(0), *dense]), *effects]

    def intercepts(self, among: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each variable in `among` that is added to the rows with coefficient 1, and the element that each row adds.

        For `a[group] + b * x` it yields `a` with `group`, and does not yield `b`. For `X @ b` it yields the element of
        b for X's first column of ones, if there is one. It yields nothing for `log(a)`, `sd * a` or `a.sum()`.
        """
        for summand in self.summands:
            term = summand.unknown
            lookup = term.lookups[0]
            known = term.known if summand.data is None else (summand.data, *term.known)
            is_alone = len(term.lookups) == 1 and lookup.function is None
            is_plain_sum = not known and term.width > 1  # in which no one element is the intercept
            if not is_alone or is_plain_sum or lookup.variable not in among:
                continue
            is_column_of_ones = np.atleast_2d(Term(known).coefficient == 1).all(axis=0)
            if is_column_of_ones.any():
                codes = np.broadcast_to(lookup.codes, (self.rows, term.width))
                yield lookup.variable, codes[:, is_column_of_ones.argmax()]
