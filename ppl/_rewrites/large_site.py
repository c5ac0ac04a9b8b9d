"""A site of many rows, as a likelihood rewrite sees it.

η is a regression's linear predictor. A cell is a group of rows that have the same data, and so can be merged. A
reduction is a simpler form of its log density that the site's family declares. A site is one statement of a model, and
its terms are the log densities of its events. A form (`_graph/linear.py`) is a value written as a sum of products of
known arrays and lookups, which are elements of unknowns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression
from ppl._graph.linear import PRODUCT_RULES, Form, Term, offset_of
from ppl._graph.rows import RowFunction, RowGraph
from ppl._rewrites.predictor import LinearPredictor
from ppl._speedups.blocks import Hardware, RowSum, row_sum
from ppl._speedups.cells import Cells, find_cells
from ppl._utils.arrays import Shape
from ppl.distributions._base import Canonical, Reduction, Squares
from ppl.special._elementary import times

GAIN = 2  # the least by which merging rows must divide the work, as less would not repay the merging
_MAX_OFFSET = 30  # so that its exponential, and that of the rest, stay far from overflow


@dataclass
class LargeSite:
    rows: RowGraph  # the model's graph, along this site's rows
    terms: int  # the variable that holds its log density, before any weights
    weights: np.ndarray  # which broadcast to the terms, with 0 for a missing one
    reductions: list[Reduction]  # that its family declares, with variables for their arguments
    hardware: Hardware

    @property
    def shape(self) -> Shape:
        return self.rows.graph.types[self.terms].shape

    @property
    def squares(self) -> Squares | None:
        """The family's reduction, if that is to a normal density."""
        return next((each for each in self.reductions if isinstance(each, Squares)), None)

    @cached_property
    def canonical(self) -> tuple[Canonical, LinearPredictor] | None:
        """The family and η, if this is a regression of counts or binary outcomes whose rows have one dispersion."""
        family = next((each for each in self.reductions if isinstance(each, Canonical)), None)
        if family is None or len(self.shape) != 1:
            return None
        if any(self.rows.graph.types[dispersion].size > 1 for dispersion in family.arguments[1:]):
            return None
        form = self._before_link(family)
        predictor = self.regression_predictor(form) if form else None
        return (family, predictor) if predictor else None

    def _before_link(self, family: Canonical) -> Form | None:
        """The form of η, or None if it cannot be found.

        If the family was given a rate, η is its logarithm, which needs the rate to be a product such as `hours *
        exp(u)`. If it was given a probability, the model must have written that as `logistic(η)`.
        """
        linear = self.rows.linear
        form = linear.checked(family.arguments[0])
        if family.link == "log":
            return linear.logarithm(form)
        if family.link == "logit":
            is_one_lookup = len(form) == 1 and form[0].is_lookup
            return linear.argument(form[0].lookups[0], "logistic") if is_one_lookup else None
        return form

    def regression_predictor(self, form: Form) -> LinearPredictor | None:
        """A vector's form as a predictor, or None if its data is not finite or it may have a coefficient for each row.

        The second holds if an unknown has rows, or if a term multiplies two lookups by row, as `a[person] * b[item]`
        does.
        """
        predictor = LinearPredictor(form, self.rows.size)
        if self.rows.any_has_rows(predictor.variables) or any(each.groupings > 1 for each in predictor.grouped):
            return None
        arrays = [predictor.offset, *(each.data for each in predictor.summands if each.data is not None)]
        return predictor if all(np.isfinite(array.sum()) for array in arrays) else None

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

    @property
    def weights_by_row(self) -> np.ndarray:
        """The weight of each term, with the rows first."""
        return np.moveaxis(np.broadcast_to(self.weights, self.shape), self.rows.axis(self.terms) or 0, 0)

    def weighted(self, terms: Array, weights: Array | None = None) -> Array:
        """The terms times weights that have their rows first."""
        return terms if weights is None else times(jnp.moveaxis(weights, 0, self.rows.axis(self.terms) or 0), terms)

    def constant(self, by_row: np.ndarray | float) -> Expression:
        """The weighted sum of a known number for each term.

        It is held as an array, which counts as data, so that other data can share the compiled program.
        """
        weighted = np.where(self.weights == 0, 0, self.weights * by_row)
        total = np.array([np.sum(np.broadcast_to(weighted, self.shape))])
        return Expression((), lambda _: jnp.sum(total))

    def without_offset(self, variable: int) -> tuple[np.ndarray, Expression]:
        """Split a variable into a known offset that differs by row, and an expression for the rest of the sum.

        `log(hours) + a[group]` gives `log(hours)` and `a[group]`. If there is no usable offset, it gives 0 and the
        variable.
        """
        return self._split_offset(self.rows.linear.checked(variable)) or (np.zeros(()), Expression.at(variable))

    def without_factor(self, variable: int) -> tuple[np.ndarray, Expression]:
        """Split a variable into a known, positive factor that differs by row, and an expression for the other factors.

        `hours * exp(a)` and `exp(log(hours) + a)` both give `hours` and `exp(a)`. If there is no usable factor, it
        gives 1 and the variable.
        """
        rows = self.rows
        whole = np.ones(()), Expression.at(variable)
        form = rows.linear_in(PRODUCT_RULES).checked(variable)
        if len(form) != 1:
            return whole
        known = form[0].coefficient[..., 0]
        factors = []
        for lookup in form[0].lookups:
            split = self._split_offset(rows.linear.exponent(lookup) or ())
            if split:
                offset, exponent = split
                known = known * np.exp(offset)
                factors.append(Expression.made(jnp.exp, exponent))
            else:
                factors.append(rows.expression(Term(lookups=(lookup,))))
        if not self._is_usable(np.log(known)):
            return whole
        return known, Expression.made(lambda *parts: math.prod(parts, start=1.0), *factors)

    def _split_offset(self, form: Form) -> tuple[np.ndarray, Expression] | None:
        """A form's known part and the sum of its other terms, or None if `_is_usable` rejects the known part."""
        offset = offset_of(form)
        return (offset, self.rows.total(term for term in form if term.lookups)) if self._is_usable(offset) else None

    def _is_usable(self, offset: np.ndarray) -> bool:
        """Whether an offset differs by row, and is small enough to be taken out."""
        return self.rows.size in offset.shape and np.abs(offset).max() < _MAX_OFFSET
