"""Divide the factors into trees and a dense block, and form their cross-products. After that nothing reads the rows.

A tree is a line of factors, each nested in the next. The dense block has the fixed effects and the small factors.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from ppl._graph.linear import parents
from ppl._mixed_model import Factor, MixedModel, NotMixed
from ppl._speedups.runs import Runs, taken

_SMALL = 150  # effects of a factor
_MAX_COLUMNS = 8  # of a factor in a tree
MAX_DENSE = 600
Product = Callable[[Array], Array]  # of some matrix and a vector


class Tree(NamedTuple):
    """Its arrays have the columns of all its factors, the finest factor's first, and end with that factor's levels."""

    factors: list[Factor]
    parents: list[np.ndarray]  # for each factor but the last, the next one's level for each of its own
    gram: np.ndarray  # ZᵀZ, by column, column and class
    classes: np.ndarray | None  # of each level, if levels with equal Gram matrices are taken together
    response: np.ndarray  # Zᵀy
    with_dense: np.ndarray  # ZᵀD, by column, dense column and level; with classes, each class's sum of outer products
    from_dense: Product  # ZᵀD
    to_dense: Product  # DᵀZ

    @property
    def reads(self) -> np.ndarray:
        return np.any([factor.reads for factor in self.factors], 0)


class Dense(NamedTuple):
    """Its effects are R(θ) (ε, 1), taken about a first least-squares fit so that no sum of squares cancels."""

    noise: np.ndarray  # places in x
    entries: tuple[np.ndarray, np.ndarray]  # the row and the column of each summand of R
    numbers: np.ndarray
    places: np.ndarray  # in the pool, by multiplicand and summand
    reads: np.ndarray
    first_fit: np.ndarray
    gram: np.ndarray  # DᵀD
    response: np.ndarray  # Dᵀy


class Design(NamedTuple):
    model: MixedModel
    trees: list[Tree]
    dense: Dense
    crossed: dict[tuple[int, int], Product]  # ZₖᵀZₗ
    squares: np.ndarray  # yᵀy
    idle: np.ndarray  # the places in x of the noise that no row reads


def design_of(model: MixedModel) -> Design:
    lines, others = _divided(model)
    root = np.sqrt(model.precision)
    fixed = [factor for factor in others if factor.levels == 1]
    coded = [factor for factor in others if factor.levels > 1]
    if sum(factor.levels * len(factor.columns) for factor in others) > MAX_DENSE:
        site = max(others, key=lambda factor: factor.levels * len(factor.columns)).site
        raise NotMixed(
            f"{site} has too many effects for a prior that is not normal, or for ones that rows share unevenly"
        )
    for factor in model.factors:
        if not all(0 < model.precision @ column**2 < np.inf for column in factor.columns):
            raise NotMixed(f"{factor.site} multiplies a predictor that is not finite, or is too extreme to be squared")
    columns = [column for factor in fixed for column in factor.columns]
    plain = np.stack(columns).T * root[:, None] if columns else np.zeros((len(root), 0))
    indicators = sparse.hstack(
        [sparse.csr_array((len(root), 0)), *(_matrix(f.codes, f.levels, f.columns, root) for f in coded)], "csr"
    )
    first_fit, response = _least_squares(plain, root * model.response)

    def against_dense(matrix: Any) -> np.ndarray:
        with_indicators = matrix.T @ indicators
        return np.hstack([matrix.T @ plain, with_indicators.toarray() if sparse.issparse(matrix) else with_indicators])

    matrices = [_matrix(line[0].codes, line[0].levels, [c for f in line for c in f.columns], root) for line in lines]
    trees = [
        _tree(line, root, each.T @ response, against_dense(each)) for line, each in zip(lines, matrices, strict=True)
    ]
    crossed = {
        (one, other): _product(matrices[one].T @ matrices[other])
        for one in range(len(lines))
        for other in range(len(lines))
        if one != other
    }
    noise, entries, numbers, places = _dense_loadings(model, fixed + coded)
    dense = Dense(
        noise,
        entries,
        numbers,
        places,
        reads=np.any([model.scale_reads & False, *(factor.reads for factor in others)], 0),
        first_fit=np.concatenate([first_fit, np.zeros(indicators.shape[1])]),
        gram=np.vstack([against_dense(plain), against_dense(indicators)]),
        response=against_dense(response[:, None])[0],
    )
    used = np.concatenate([noise, *(factor.noise.ravel() for line in lines for factor in line)])
    idle = np.setdiff1d(np.flatnonzero(~np.isnan(model.degrees)), used)
    return Design(model, trees, dense, crossed, np.array([response @ response]), idle)


def _divided(model: MixedModel) -> tuple[list[list[Factor]], list[Factor]]:
    """The lines of the trees, and the factors of the dense block.

    A small factor joins a tree only if there is no other. In the dense block it is drawn with each tree integrated out.
    """
    uses = np.bincount(np.concatenate([np.zeros(0, int), *(f.noise.ravel() + 1 for f in model.factors)]))[1:]
    lines: list[list[Factor]] = []
    others: list[Factor] = []
    for factor in sorted(model.factors, key=lambda factor: -factor.levels):
        noise = factor.noise
        is_separable = (noise >= 0).all() and (uses[noise] == 1).all() and (model.degrees[noise] == np.inf).all()
        if not is_separable or factor.levels == 1 or max(len(noise), len(factor.columns)) > _MAX_COLUMNS:
            others.append(factor)
            continue
        is_small = factor.levels * len(factor.columns) <= _SMALL
        nested = [line for line in lines if parents(line[-1].codes, factor.codes, line[-1].levels) is not None]
        if nested and (len(lines) == 1 or not is_small):
            nested[0].append(factor)
        elif is_small and lines:
            others.append(factor)
        else:
            lines.append([factor])
    return lines, others


def _matrix(codes: np.ndarray, levels: int, columns: Sequence[np.ndarray], root: np.ndarray) -> sparse.csr_array:
    """The design of a factor. Its columns go by column of data, and within that by level."""
    places = codes[:, None] + levels * np.arange(len(columns))
    values = np.stack(columns, 1) * root[:, None]
    starts = np.arange(len(root) + 1) * len(columns)
    return sparse.csr_array((values.ravel(), places.ravel(), starts), (len(root), levels * len(columns)))


def _least_squares(columns: np.ndarray, response: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients and their residuals. Any will do, and a second pass takes out the first one's rounding."""
    gram, fit = columns.T @ columns, np.zeros(columns.shape[1])
    lengths = np.sqrt(np.diag(gram))
    inverse = np.linalg.pinv(gram / lengths / lengths[:, None], 1e-13, hermitian=True) / lengths / lengths[:, None]
    for _ in range(2):
        fit += inverse @ (columns.T @ (response - columns @ fit))
    return fit, response - columns @ fit


def _product(matrix: Any) -> Product:
    """Multiplication by a matrix, which is stored as padded runs if it is sparse."""
    entries = sparse.coo_array(matrix)
    if 6 * entries.nnz >= np.prod(matrix.shape) or not entries.nnz:
        table = entries.toarray()
        return lambda vector: jnp.asarray(table) @ vector
    runs = Runs.of(entries.row, matrix.shape[0])
    columns, values = entries.col[runs.rows].astype(np.int32), entries.data[runs.rows] * runs.is_real
    return lambda vector: runs.totals(values * taken(lax.optimization_barrier(vector), columns))


def _tree(line: list[Factor], root: np.ndarray, response: np.ndarray, with_dense: np.ndarray) -> Tree:
    finest, columns = line[0], [column * root for factor in line for column in factor.columns]
    levels, width = finest.levels, len(columns)
    gram = np.array([[np.bincount(finest.codes, a * b, levels) for b in columns] for a in columns])
    by_level = with_dense.reshape(width, levels, -1).transpose(0, 2, 1)
    tables = [parents(fine.codes, coarse.codes, fine.levels) for fine, coarse in pairwise(line)]
    tree = Tree(
        factors=line,
        parents=[table.astype(np.int32) for table in tables if table is not None],
        gram=gram,
        classes=None,
        response=response.reshape(width, levels),
        with_dense=by_level,
        from_dense=_product(with_dense),
        to_dense=_product(with_dense.T),
    )
    if tables or width > 1 or any(each.places.shape[1] > 1 for each in finest.loadings):
        return tree
    distinct, classes = np.unique(gram.ravel(), return_inverse=True)
    if len(distinct) * max(4, with_dense.shape[1] / 8) > levels:
        return tree
    by_class = np.split(with_dense[np.argsort(classes)], np.cumsum(np.bincount(classes))[:-1])
    outer = np.stack([rows.T @ rows for rows in by_class], -1)
    return tree._replace(gram=distinct[None, None], classes=classes.astype(np.int32), with_dense=outer)


def _dense_loadings(model: MixedModel, factors: list[Factor]) -> tuple[Any, ...]:
    """The noise of the dense block, and the summands of its R. Noise that is not normal is in it even if unread."""
    read = [factor.noise.ravel() for factor in factors]
    noise = np.concatenate([*read, np.flatnonzero(model.degrees < np.inf)])
    noise = noise[np.sort(np.unique(noise, return_index=True)[1])]  # in the order of the effects
    noise = noise[noise >= 0]
    place_of = np.full(len(model.degrees) + 1, len(noise))  # the constant comes last
    place_of[noise] = np.arange(len(noise))
    depth = max((len(each.places) for factor in factors for each in factor.loadings), default=1)
    rows, columns, numbers, places = [np.zeros(0, int)], [np.zeros(0, int)], [np.zeros(0)], [np.zeros((depth, 0), int)]
    start = 0
    for factor in factors:
        for column, element, number, multiplicands in factor.loadings:
            rows.append(start + column * factor.levels + np.arange(factor.levels))
            columns.append(place_of[factor.noise[element]])
            numbers.append(np.full(factor.levels, number))
            padded = np.pad(multiplicands, ((0, depth - len(multiplicands)), (0, 0)))
            places.append(np.broadcast_to(padded, (depth, factor.levels)))
        start += factor.levels * len(factor.columns)
    return noise, (np.concatenate(rows), np.concatenate(columns)), np.concatenate(numbers), np.hstack(places)
