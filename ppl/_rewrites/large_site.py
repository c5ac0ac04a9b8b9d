"""A site of many rows, as a likelihood rewrite sees it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression
from ppl._graph.linear import MOVE_RULES, PRODUCT_RULES, Form, Term, value_of
from ppl._graph.rows import RowFunction, Rows
from ppl._speedups.blocks import Hardware, RowSum, row_sum
from ppl._speedups.cells import Cells, find_cells
from ppl._target import Wanted
from ppl._utils.arrays import Shape
from ppl.distributions._base import Reduction, Squares
from ppl.special._elementary import times

GAIN = 2  # the least by which merging rows must divide the work
_MAX_OFFSET = 30  # so that its exponential, and that of the rest, stay far from overflow


@dataclass
class LargeSite:
    rows: Rows  # the model's graph, along this site's rows
    terms: int  # the variable that holds its log density, before any weights
    weights: np.ndarray  # which broadcast to the terms, with 0 for a missing one
    reductions: list[Reduction]  # that its family declares, with variables for their arguments
    hardware: Hardware
    parameters: Collection[int]  # the variables that hold each parameter's own unconstrained value
    example: Sequence[np.ndarray]  # of the graph's inputs: a position, and the arrays of a centring
    surrogate: Wanted | None  # None unless the sampler can correct one

    @property
    def shape(self) -> Shape:
        return self.rows.graph.types[self.terms].shape

    @property
    def squares(self) -> Squares | None:
        """The family's reduction, if that is to a normal density."""
        return next((each for each in self.reductions if isinstance(each, Squares)), None)

    def cells(self, function: RowFunction, most: float) -> Cells | None:
        """The groups of rows in which a function has the same data, or None if there are more than `most`."""
        return find_cells(list(map(self.rows.by_row, function.data)), self.rows.size, most)

    def function(self, expressions: Sequence[Expression]) -> RowFunction | None:
        """The row-wise function that gives these expressions their variables."""
        return self.rows.function({variable: variable for each in expressions for variable in each.variables})

    def summed(
        self,
        function: RowFunction,
        terms: Callable[..., Array],
        arrays: Sequence[np.ndarray],
        cells: Cells | None = None,
    ) -> RowSum | None:
        """Σ terms(the function's outputs, *arrays) over the rows, or over one row of each cell."""
        return row_sum(self.rows, function, terms, arrays, cells.examples if cells else None, self.hardware)

    def weighted(self, terms: Array, weights: Array | None = None) -> Array:
        """The terms times weights that have their rows first."""
        return terms if weights is None else times(jnp.moveaxis(weights, 0, self.rows.axis(self.terms) or 0), terms)

    def constant(self, by_row: Any) -> Expression:
        """A weighted sum. It is held as an array, which is data, where a number would be part of the program."""
        weighted = np.where(self.weights == 0, 0, self.weights * by_row)
        total = np.array([np.sum(np.broadcast_to(weighted, self.shape))])
        return Expression((), lambda _: jnp.sum(total))

    def without_offset(self, variable: int) -> tuple[Any, Expression]:
        """The known part of a sum that differs by row, or 0; and the rest."""
        return self._split_offset(self.rows.linear.checked(variable)) or (0.0, Expression.at(variable))

    def without_factor(self, variable: int) -> tuple[Any, Expression]:
        """The known, positive factor of a product that differs by row, or 1; and the rest."""
        rows = self.rows
        form = rows.linear_in(MOVE_RULES | PRODUCT_RULES).checked(variable)
        if len(form) != 1:
            return 1.0, Expression.at(variable)
        known, factors = form[0].coefficient[..., 0], []
        for lookup in form[0].lookups:
            exponent = rows.linear.exponent(lookup)
            if split := exponent and self._split_offset(exponent):
                known = known * np.exp(split[0])
                factors.append(Expression.made(jnp.exp, split[1]))
            else:
                factors.append(rows.expression(Term(lookups=(lookup,))))
        if rows.size not in known.shape or not np.abs(np.log(known)).max() < _MAX_OFFSET:
            return 1.0, Expression.at(variable)
        return known, Expression.made(lambda *parts: math.prod(parts, start=1.0), *factors)

    def _split_offset(self, form: Form) -> tuple[np.ndarray, Expression] | None:
        offset = value_of((term for term in form if not term.lookups), {})
        if self.rows.size not in np.shape(offset) or not np.abs(offset).max() < _MAX_OFFSET:
            return None
        return offset, self.rows.total(term for term in form if term.lookups)
