"""Reduce a normal likelihood whose mean is linear in its unknowns, by QR: ‖Xβ − y‖ = ‖R (β, −1)‖.

Unknowns that differ by group make cells. Modified Gram–Schmidt takes their columns out within each cell, which leaves a
few rows for each. What remains involves shared unknowns alone, and becomes one triangle. No sum of squares is ever
subtracted from another, so data far from zero and nearly collinear columns lose no more than they do row by row.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression, Values
from ppl._graph.linear import Form, Term, value_of
from ppl._graph.rows import Rows
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._speedups.cells import Cells
from ppl._utils.arrays import Shape

_QR_NUMBERS = 2**17  # in a block of rows


class Columns(NamedTuple):
    data: np.ndarray  # by row and any other axis of the outcome, and then by column
    unknown: Expression  # with the columns last

    @property
    def width(self) -> int:
        return self.data.shape[-1]


class LeastSquares(LikelihoodRewrite):
    name = "QR"

    def total(self, site: LargeSite) -> Total | None:
        if site.squares is None:
            return None
        (loc, scale), (y, constant) = site.squares.arguments, site.squares.response()
        known, spread = site.without_factor(scale)
        # Where each cell has few rows and many columns, it is less work to take the mean whole.
        for mean in site.rows.linear.checked(loc), site.rows.linear.whole(loc):
            if found := _reduced(site, mean, known, spread, y):
                assert found.rest is not None
                return found._replace(rest=Expression.made(jnp.add, found.rest, site.constant(constant)))
        return None


def _reduced(site: LargeSite, mean: Form, known: Any, spread: Expression, y: np.ndarray) -> Total | None:
    """The weighted sum of the log densities at a scale of known × spread, or None if that saves too little work."""
    rows, weights = site.rows, site.weights
    is_by_cell = y.ndim > 1 or has_rows(rows, spread)  # and then no residuals can be pooled
    local, shared = _columns(rows, mean, y, is_by_cell)
    depth, width = (sum(each.width for each in group) for group in (local, local + shared))
    room = rows.size * (width - 1) / GAIN - (width - depth) ** 2
    function = site.function([spread, *(each.unknown for each in local + shared)])
    if function is None or room <= 0:
        return None
    factor = np.broadcast_to(np.sqrt(weights) / known, y.shape)[..., None]
    count, constant = weight_and_constant(weights, known, y.shape)
    matrices, total = [each.data for each in local + shared], Total()
    if local:
        if (cells := site.cells(function, min(rows.size / GAIN, 2 * room / (depth * width)))) is None:
            return None
        columns = [factor[..., 0] * matrix[..., k] for matrix in matrices for k in range(matrix.shape[-1])]
        parts = _split(_within_cells(columns, depth, cells), local + shared)
        counts = cells.total(np.broadcast_to(weights, y.shape))

        def terms(values: Values, counts: Array, *parts: Array) -> Array:
            return _log_density(values, local + shared, parts, spread, counts if is_by_cell else None)

        if (summed := site.summed(function, terms, [counts, *parts], cells)) is None:
            return None
        total = Total([summed], cells=cells.count)
        matrices, factor = [column[..., None] for column in columns[depth:]], np.ones((rows.size, 1))
    if is_by_cell:
        return total._replace(rest=Expression((), lambda _: jnp.sum(constant)))
    triangles = _split(_triangle(matrices, factor), shared)

    def pooled(values: Values) -> Array:
        return jnp.sum(_log_density(values, shared, triangles, spread, count) + constant)

    variables = (*spread.variables, *(variable for each in shared for variable in each.unknown.variables))
    return total._replace(rest=Expression(variables, pooled))


def weight_and_constant(weights: np.ndarray, known: Any, shape: Shape) -> list[np.ndarray]:
    """The rows' weight, and the constant in their density. Arrays are data, where numbers would be in the program."""
    by_row = weights, -weights * (np.log(known) + math.log(2 * math.pi) / 2)
    return [np.array([np.sum(np.broadcast_to(each, shape))]) for each in by_row]


def has_rows(rows: Rows, unknown: Expression) -> bool:
    return any(rows.axis(variable) is not None for variable in unknown.variables)


def _columns(rows: Rows, mean: Form, y: np.ndarray, are_all_local: bool) -> tuple[list[Columns], list[Columns]]:
    """The columns whose unknowns differ by cell, and the rest. The last is the outcome's, with the unknown −1."""

    def columns(data: np.ndarray, width: int, unknown: Expression) -> Columns:
        return Columns(np.broadcast_to(data, (*y.shape, width)), unknown)

    units, found = list[Term](), list[Columns]()
    for term in (term for term in mean if term.lookups):
        if any(map(rows.has_rows, term.known)):
            unknown = rows.expression(term._replace(known=()), Term.unknown)
            found.append(columns(term.coefficient, term.width, unknown))
        else:
            units.append(term)
    if units:
        found.insert(0, columns(np.ones(1), 1, Expression.made(lambda total: total[..., None], rows.total(units))))
    offset = value_of((term for term in mean if not term.lookups), {})
    found.append(columns((y - offset)[..., None], 1, Expression((), lambda _: -jnp.ones(1))))
    local = [each for each in found if are_all_local or has_rows(rows, each.unknown)]
    return local, [each for each in found if not are_all_local and not has_rows(rows, each.unknown)]


def _split(matrix: np.ndarray, columns: Sequence[Columns]) -> list[np.ndarray]:
    return np.split(matrix, np.cumsum([each.width for each in columns])[:-1], -1)


def _within_cells(columns: list[np.ndarray], depth: int, cells: Cells) -> np.ndarray:
    """The first rows of each cell's R. The later columns are left, in place, with what those do not account for."""
    triangles = np.zeros((cells.count, *columns[0].shape[1:], depth, len(columns)))
    for j, column in enumerate(columns[:depth]):
        triangles[..., j, j] = norm = np.sqrt(cells.total(column**2))
        unit = column / np.where(norm > 0, norm, 1)[cells.codes]
        for k in range(j + 1, len(columns)):
            for _ in range(2):  # the second pass takes out the rounding of a long sum
                projection = cells.total(unit * columns[k])
                triangles[..., j, k] += projection
                columns[k] -= unit * projection[cells.codes]
    return triangles


def _triangle(matrices: Sequence[np.ndarray], factor: np.ndarray) -> np.ndarray:
    """R of the matrices side by side, with each row times its factor."""
    width = sum(matrix.shape[1] for matrix in matrices)
    triangle, equation = np.zeros((width, width)), max(4 * width, _QR_NUMBERS // width)
    for start in range(0, len(factor), equation):
        block = np.hstack([matrix[start : start + equation] for matrix in matrices]) * factor[start : start + equation]
        triangle = np.linalg.qr(np.vstack([triangle, block]), "r")
    return triangle


def _log_density(values: Values, columns: list[Columns], parts: Sequence[Any], spread: Expression, count: Any) -> Array:
    residuals = sum(
        jnp.sum(part * jnp.expand_dims(each.unknown.of(values), -2), -1)
        for each, part in zip(columns, parts, strict=True)
    )
    return normal_log_density(jnp.sum(residuals**2, -1), jnp.asarray(spread.of(values), float), count)


def normal_log_density(squares: Array, scale: Array, count: Any) -> Array:
    """The log density of `count` rows with this sum of squares, less its constant.

    With a count of None, the exponent alone.
    """
    exponent = squares * (-0.5 / scale**2)
    if count is None:
        return exponent
    return jnp.where((scale > 0) & (scale < jnp.inf), exponent - count * jnp.log(scale), -jnp.inf)
