"""Reduce a normal likelihood whose mean is linear in its unknowns, by QR: ‖Xβ − y‖ = ‖R (β, −1)‖.

R is the triangle of a QR of X with y as a last column. The site is the model's statement of an outcome of many rows.

A cell is the rows that read the same unknowns. Modified Gram–Schmidt takes out, within each cell, the columns whose
unknowns differ by cell, which leaves a few rows for each. What remains involves shared unknowns alone, and becomes one
triangle. No sum of squares is ever subtracted from another, so data far from zero and nearly collinear columns lose no
more than they do row by row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression, Values
from ppl._graph.linear import Term
from ppl._graph.rows import RowGraph
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._rewrites.predictor import LinearPredictor
from ppl._speedups.cells import Cells
from ppl._utils.arrays import Tensor

_QR_NUMBERS = 2**17  # in a block of rows: 1 MB, which stays in the cache


class _Columns(NamedTuple):
    """Some columns of (X, y), and the elements of (β, −1) that multiply them."""

    data: np.ndarray  # by row and any other axis of the outcome, and then by column
    unknown: Expression  # with the columns last

    @property
    def width(self) -> int:
        return self.data.shape[-1]


class LeastSquares(LikelihoodRewrite):
    """The rewrite by QR. It takes the scale as `known`, a factor that may differ by row, times the unknown `spread`."""

    name = "QR"

    def total(self, site: LargeSite) -> Total | None:
        """The site's summed log density in its reduced form; or None if it is not normal, or too little is saved.

        A `Total` is some sums over cells, and a `rest` that is computed once. A family that is normal after a change of
        its outcome, as the log-normal is, gives the changed y and the log Jacobian as `constant`.
        """
        if site.squares is None:
            return None
        loc, scale = site.squares.arguments
        y, constant = site.squares.response()
        known, spread = site.without_factor(scale)
        # Try the mean as columns times coefficients. If that saves too little, as when each cell has few rows and many
        # columns, try the whole mean as the one coefficient of a column of ones.
        as_sum_of_terms = site.rows.linear.checked(loc)
        as_one_unknown = site.rows.linear.whole(loc)
        for mean in as_sum_of_terms, as_one_unknown:
            columns = _design_and_outcome(site.rows, LinearPredictor(mean, site.rows.size), y)
            if found := _reduced(site, columns, known, spread):
                rest = Expression.added(found.rest, site.constant(constant + normal_constant(known)))
                return found._replace(rest=rest)
        return None


def _design_and_outcome(rows: RowGraph, mean: LinearPredictor, y: np.ndarray) -> list[_Columns]:
    """The columns of (X, y): one of ones, then those of data, and last the outcome's.

    The coefficient of the ones is the sum of all the terms that have no data, such as `c + a[group]`.
    """

    def columns(data: np.ndarray, width: int, unknown: Expression) -> _Columns:
        return _Columns(np.broadcast_to(data, (*y.shape, width)), unknown)

    found = []
    if intercepts := [term for data, term, _ in mean.summands if data is None]:
        as_column = Expression.made(lambda intercept: intercept[..., None], rows.total(intercepts))
        found.append(columns(np.ones(1), 1, as_column))
    for data, term, _ in mean.summands:
        if data is not None:
            found.append(columns(data, term.width, rows.expression(term, Term.product)))
    return [*found, columns((y - mean.offset)[..., None], 1, Expression((), lambda _: -jnp.ones(1)))]


def _reduced(site: LargeSite, columns: list[_Columns], known: np.ndarray, spread: Expression) -> Total | None:
    """The log density at a scale of known × spread, less its constant; or None if that saves too little work.

    The *local* columns, whose unknowns differ by cell, are reduced to a few rows for each cell. What remains of the
    *shared* columns becomes one triangle. If the outcome is not a vector, or `spread` differs by row, every column is
    local. It also gives None if the rows read each other.
    """
    rows = site.rows
    shape = columns[0].data.shape[:-1]
    is_pooled = len(shape) == 1 and not rows.any_has_rows(spread.variables)  # whether shared columns can be pooled
    local: list[_Columns] = []  # whose unknowns differ by cell
    shared: list[_Columns] = []
    for each in columns:
        (shared if is_pooled and not rows.any_has_rows(each.unknown.variables) else local).append(each)
    columns = local + shared
    depth = sum(each.width for each in local)  # the rows of each cell's triangle
    width = sum(each.width for each in columns)
    room = _room_for_cells(rows.size, width, depth)
    function = site.function([spread, *(each.unknown for each in columns)])  # None if the rows read each other
    if function is None or room <= 0:
        return None
    roots = np.broadcast_to(np.sqrt(site.weights) / known, shape)  # of each row's precision
    matrices = [each.data for each in columns]
    total = Total()
    if local:
        numbers_in_cell = depth * width / 2  # as for a whole triangle, which is half zeros
        cells = site.cells(function, most=min(rows.size / GAIN, room / numbers_in_cell))
        if cells is None:  # there are more than that
            return None
        vectors = [roots * vector for matrix in matrices for vector in np.moveaxis(matrix, -1, 0)]
        triangles = _split(_within_cells(vectors, depth, cells), columns)

        def terms(values: Values, counts: Array, *parts: Array) -> Array:
            """Each cell's log density. If there is a pooled triangle, that has the log of the spread for all rows."""
            return _log_density(values, columns, parts, spread, None if is_pooled else counts)

        summed = site.summed(function, terms, [cells.total(np.broadcast_to(site.weights, shape)), *triangles], cells)
        if summed is None:
            return None
        total = Total([summed], cells=cells.count)
        # What is left for the shared triangle is the residuals, which are already scaled.
        matrices = [vector[..., None] for vector in vectors[depth:]]
        roots = np.ones(rows.size)
    if not is_pooled:
        return total
    triangle = _split(_triangle(matrices, roots), shared)
    count = total_weight(site)
    variables = (*spread.variables, *(variable for each in shared for variable in each.unknown.variables))
    pooled = Expression(variables, lambda values: jnp.sum(_log_density(values, shared, triangle, spread, count)))
    return total._replace(rest=pooled)


def _room_for_cells(rows: int, width: int, depth: int) -> float:
    """How many numbers the cells' triangles may hold, if a gradient is to read at most 1 / `GAIN` as many as X has.

    `width` counts the columns of (X, y), and `depth` the local ones. The others take a square of their own.
    """
    return rows * (width - 1) / GAIN - (width - depth) ** 2


def _split(matrix: np.ndarray, columns: Sequence[_Columns]) -> list[np.ndarray]:
    """The parts of a matrix that belong to each of these sets of columns."""
    return np.split(matrix, np.cumsum([each.width for each in columns])[:-1], -1)


def _within_cells(columns: list[np.ndarray], depth: int, cells: Cells) -> np.ndarray:
    """The first `depth` rows of each cell's R, by modified Gram–Schmidt.

    It changes `columns` in place: those after the first `depth` are left holding their residuals on the first ones.
    """
    triangles = np.zeros((cells.count, *columns[0].shape[1:], depth, len(columns)))
    for j, column in enumerate(columns[:depth]):
        norm = np.sqrt(cells.total(column**2))
        triangles[..., j, j] = norm
        unit = column / np.where(norm > 0, norm, 1)[cells.codes]
        for k in range(j + 1, len(columns)):
            for _ in range(2):  # the second pass takes out the rounding of a long sum
                projection = cells.total(unit * columns[k])
                triangles[..., j, k] += projection
                columns[k] -= unit * projection[cells.codes]
    return triangles


def _triangle(matrices: Sequence[np.ndarray], factors: np.ndarray) -> np.ndarray:
    """The R in a QR of the matrices side by side, with each row times its factor. It works in blocks of rows."""
    width = sum(matrix.shape[1] for matrix in matrices)
    length = max(4 * width, _QR_NUMBERS // width)  # each block factors the triangle again, so must be long beside it
    triangle = np.zeros((width, width))
    for start in range(0, len(factors), length):
        rows = slice(start, start + length)
        parts = [matrix[rows] for matrix in matrices]
        by_row = factors[rows, None]
        block = np.hstack(parts) * by_row
        triangle = np.linalg.qr(np.vstack([triangle, block]), "r")
    return triangle


def _log_density(
    values: Values, columns: list[_Columns], parts: Sequence[Tensor], spread: Expression, count: Tensor | None
) -> Array:
    """The normal log density of the residuals R (β, −1), where R comes in a part for each set of columns.

    `count` is as for `normal_log_density`.
    """
    products = [part * jnp.expand_dims(each.unknown.of(values), -2) for each, part in zip(columns, parts, strict=True)]
    residuals = sum(jnp.sum(product, -1) for product in products)
    return normal_log_density(jnp.sum(residuals**2, -1), jnp.asarray(spread.of(values), float), count)


def normal_log_density(squares: Array, scale: Array, count: Tensor | None) -> Array:
    """The log density of `count` rows with this sum of squares, less its constant.

    With a count of None it is the exponent alone.
    """
    exponent = squares * (-0.5 / scale**2)
    if count is None:
        return exponent
    return jnp.where((scale > 0) & (scale < jnp.inf), exponent - count * jnp.log(scale), -jnp.inf)


def normal_constant(known: np.ndarray) -> np.ndarray:
    """The constant in each row's normal log density, where its scale has this known factor."""
    return -np.log(known) - math.log(2 * math.pi) / 2


def total_weight(site: LargeSite) -> np.ndarray:
    """The sum of the weights. An array is passed to a compiled program where a number would be compiled into it."""
    return np.array([site.weights_by_row.sum()])
