"""Reduce a normal likelihood whose mean is affine in its unknowns, by QR: ‖Xβ − y‖ = ‖R (β, −1)‖.

Unknowns that differ by group make cells. Modified Gram–Schmidt takes their columns out within each cell, which leaves a
few rows for each. What remains involves shared unknowns alone, and becomes one triangle. No sum of squares is ever
subtracted from another, so data far from zero and nearly collinear columns lose no more than they do row by row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._compiler.affine import ONE, Affine, Formula, Product, Values, peeled, total
from ppl._compiler.blocks import Hardware, RowSum, row_sum
from ppl._compiler.cells import Cells, find_cells
from ppl._compiler.rows import RowFunction, Rows

_QR_NUMBERS = 2**17  # in a block of rows


class Columns(NamedTuple):
    data: np.ndarray  # by row and any other axis of the outcome, and then by column
    unknown: Formula  # with the columns last

    @property
    def width(self) -> int:
        return self.data.shape[-1]


class ByCell(NamedTuple):
    """The arguments of `row_sum`."""

    function: RowFunction
    terms: Callable[..., Array]
    statistics: list[np.ndarray]
    chosen: np.ndarray


def least_squares(
    rows: Rows, mean: Affine, scale: int, y: np.ndarray, weights: np.ndarray, gain: float
) -> tuple[Formula, ByCell | None] | None:
    """The weighted sum of the normal log densities, in two parts, or None if that is not `gain` times less work."""
    known, spread = peeled(rows, scale)
    is_by_cell = y.ndim > 1 or _has_rows(rows, spread)  # and then no residuals can be pooled
    own, shared = _columns(rows, mean, y, is_by_cell)
    depth, width = (sum(each.width for each in group) for group in (own, own + shared))
    room = rows.size * (width - 1) / gain - (width - depth) ** 2
    function = rows.function(
        {slot: slot for each in (spread, *(c.unknown for c in own + shared)) for slot in each.slots}
    )
    if function is None or room <= 0:
        return None
    data, most = list(map(rows.by_row, function.data)), min(rows.size / gain, 2 * room / max(1, depth * width))
    cells = find_cells(data, rows.size, most) if own else None
    if own and cells is None:
        return None
    factor = np.broadcast_to(np.sqrt(weights) / known, y.shape)[..., None]
    count, constant = _totals(weights, known, y.shape)
    matrices, by_cell = [each.data for each in own + shared], None
    if cells is not None:
        columns = [factor[..., 0] * matrix[..., k] for matrix in matrices for k in range(matrix.shape[-1])]
        parts = np.split(_within_cells(columns, depth, cells), np.cumsum([m.shape[-1] for m in matrices])[:-1], -1)
        counts = cells.total(np.broadcast_to(weights, y.shape)) * is_by_cell

        def terms(values: Values, counts: Array, *parts: Array) -> Array:
            return _log_density(values, own + shared, parts, spread, counts if is_by_cell else None)

        by_cell = ByCell(function, terms, [counts, *parts], cells.examples)
        matrices, factor = [column[..., None] for column in columns[depth:]], np.ones((rows.size, 1))
    if is_by_cell:
        return Formula((), lambda _: jnp.sum(constant)), by_cell
    triangles = np.split(_triangle(matrices, factor), np.cumsum([each.width for each in shared])[:-1], -1)
    slots = tuple(slot for each in (spread, *(columns.unknown for columns in shared)) for slot in each.slots)
    return Formula(
        slots, lambda values: jnp.sum(_log_density(values, shared, triangles, spread, count) + constant)
    ), by_cell


def sum_of_squares(
    rows: Rows, loc: int, scale: int, y: np.ndarray, weights: np.ndarray, hardware: Hardware
) -> tuple[Formula, RowSum] | None:
    """For rows that do not merge. With the scale taken out of the sum, its slope needs no pass over them."""
    (known, spread), function = peeled(rows, scale), rows.function(loc)
    if function is None or _has_rows(rows, spread):
        return None

    def terms(loc: Array, y: Array, *precision: Array) -> Array:
        return precision[0] * (loc - y) ** 2 if precision else (loc - y) ** 2

    precision, (count, constant) = weights / known**2, _totals(weights, known, y.shape)
    own = [y, np.broadcast_to(precision, y.shape)] if np.ndim(precision) else [y]
    if (summed := row_sum(rows, function, terms, own, None, hardware)) is None:
        return None
    rest = Formula.made(lambda scale: jnp.sum(_normal(jnp.zeros(()), jnp.ravel(scale)[0], count) + constant), spread)
    return rest, summed._replace(factor=Formula.made(lambda scale: -0.5 / jnp.ravel(scale)[0] ** 2, spread))


def _totals(weights: np.ndarray, known: Any, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The rows' weight, and the constant in their density. Arrays are data, where numbers would be in the program."""
    by_row = weights, -weights * (np.log(known) + math.log(2 * math.pi) / 2)
    return [np.array([np.sum(np.broadcast_to(each, shape))]) for each in by_row]


def _has_rows(rows: Rows, unknown: Formula) -> bool:
    return any(rows.axis(slot) is not None for slot in unknown.slots)


def _columns(rows: Rows, mean: Affine, y: np.ndarray, are_all_own: bool) -> tuple[list[Columns], list[Columns]]:
    """Those whose unknowns differ by cell, and the rest. The last of all is the outcome's, with the unknown −1."""
    offset = sum(np.asarray(product.coefficient, float) for product in mean if product.unknown is ONE)
    units = [product for product in mean if product.coefficient is None]
    products = [Product(np.ones(()), total(units))] if units else []
    products += [product for product in mean if product.coefficient is not None and product.unknown is not ONE]
    products.append(Product(y - offset if np.ndim(offset) else y, Formula((), lambda _: -1.0)))
    own: list[Columns] = []
    shared: list[Columns] = []
    for data, unknown, is_inner in products:
        assert data is not None
        if not is_inner:
            data, unknown = data[..., None], Formula.made(lambda value: jnp.expand_dims(value, -1), unknown)
        columns = Columns(np.broadcast_to(data, (*y.shape, data.shape[-1])), unknown)
        (own if are_all_own or _has_rows(rows, unknown) else shared).append(columns)
    return own, shared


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
    triangle, step = np.zeros((width, width)), max(4 * width, _QR_NUMBERS // width)
    for start in range(0, len(factor), step):
        block = np.hstack([matrix[start : start + step] for matrix in matrices]) * factor[start : start + step]
        triangle = np.linalg.qr(np.vstack([triangle, block]), "r")
    return triangle


def _log_density(values: Values, columns: list[Columns], parts: Sequence[Any], spread: Formula, count: Any) -> Array:
    residuals = sum(
        jnp.sum(part * jnp.expand_dims(each.unknown.of(values), -2), -1)
        for each, part in zip(columns, parts, strict=True)
    )
    return _normal(jnp.sum(residuals**2, -1), jnp.asarray(spread.of(values), float), count)


def _normal(squares: Array, scale: Array, count: Any) -> Array:
    terms = squares * (-0.5 / scale**2)
    return (
        terms if count is None else jnp.where((scale > 0) & (scale < jnp.inf), terms - count * jnp.log(scale), -jnp.inf)
    )
