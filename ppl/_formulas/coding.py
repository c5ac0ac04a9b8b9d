"""The design matrix of some terms.

A *term* is a product of variables, such as `x:arm`. A *piece* is one column of one variable, so each column of the
matrix is a product of pieces. A *block* is a set of a term's columns in which each factor is coded in one way, by
contrasts or by dummies.

An imputed predictor depends on parameters, so the matrix holds a *stand-in*: the column with its mean in the gaps.

"Under a fit" means that the model runs with the levels and constants that a fit has kept, as it does on new rows.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl._formulas.algebra import FormulaVariable, Product, term_label
from ppl._formulas.columns import moderate
from ppl._formulas.contrasts import (
    ColumnBlock,
    VariableSize,
    block_width,
    column_blocks,
    margin_that_r_omits,
    require_few_columns,
)
from ppl._formulas.factors import Levels
from ppl._formulas.variables import ImputedColumn, Predictor, Variables
from ppl._language.kept import uses_earlier_fit
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError, label_text, quoted
from ppl._utils.memory import require_memory

_BYTES_FOR_A_CELL = 24  # a float in the columns, in the matrix, and in its centred copy
_MAX_LEVELS = 2000  # of a term. A factor with more is nearly always an identifier, or numbers that were read as text


class DesignMatrix(NamedTuple):
    """The columns of some terms, each of which gets one coefficient."""

    values: np.ndarray  # by row and column, with a stand-in for each imputed predictor
    labels: list[str]
    terms: list[Product]  # of each column
    corrections: dict[int, Tensor]  # for each column that reads an imputed predictor, its true value less `values`


class _Piece(NamedTuple):
    """One column of one variable. If it is imputed, `known` is its stand-in."""

    label: str
    known: np.ndarray
    imputed: Array | None = None

    @property
    def actual(self) -> Tensor:
        return self.known if self.imputed is None else self.imputed


def design_matrix(terms: Sequence[Product], variables: Variables) -> DesignMatrix:
    """The columns of some terms. A factor has contrasts wherever its dummies would repeat what earlier columns span.

    It refuses a factor of one level, a matrix that is too large, and two columns of one name.
    """
    listed = list(dict.fromkeys(itertools.chain(*terms)))
    predictors = list(_predictors(listed, variables))
    if not uses_earlier_fit():
        _require_several_levels(listed, predictors)
    sizes = tuple(map(_size, predictors))
    blocks_by_term = _blocks(terms, listed, sizes)
    width = sum(block_width(block, sizes) for blocks in blocks_by_term for block in blocks)
    require_memory(
        _BYTES_FOR_A_CELL * variables.rows * width, "its design matrix", "use a group term for a large factor"
    )

    def pieces_by_column(blocks: list[ColumnBlock]) -> Iterator[list[_Piece]]:
        """For each column of these blocks, the pieces that it is the product of."""
        for block in blocks:
            for places in _places_by_column(block, sizes):
                yield [
                    _piece(listed[variable].label, predictors[variable], has_contrasts, places[variable])
                    for variable, has_contrasts in block
                ]

    labels: list[str] = []
    owners: list[Product] = []
    columns: list[np.ndarray] = []
    corrections = {}
    for term, blocks in zip(terms, blocks_by_term, strict=True):
        for pieces in pieces_by_column(blocks):
            known = _product(pieces, variables.rows, term)
            if any(piece.imputed is not None for piece in pieces):
                corrections[len(columns)] = math.prod(piece.actual for piece in pieces) - known
            labels.append(":".join(piece.label for piece in pieces) or "Intercept")
            owners.append(term)
            columns.append(known)
    for label, count in Counter(labels).items():
        if count > 1:
            raise ModelError(f"two of its coefficients would be named {label!r}; rename a column")
    values = np.reshape(columns, (width, variables.rows)).T
    return DesignMatrix(values, labels, owners, corrections)


def _product(pieces: list[_Piece], rows: int, term: Product) -> np.ndarray:
    """One column of a term: the product of one column of each of its variables."""
    with np.errstate(all="ignore"):
        product = math.prod((piece.known for piece in pieces), start=np.ones(rows))
    return moderate(product, f"the term {term_label(term)!r}")


def _predictors(listed: list[FormulaVariable], variables: Variables) -> Iterator[Predictor]:
    """Yield the value of each variable, and refuse as soon as the numeric ones have too many columns in all."""
    numeric_columns = 0
    for variable in listed:
        predictor = variables.predictor(variable)
        if not isinstance(predictor, Levels):
            numeric_columns += _size(predictor).width
        require_few_columns(numeric_columns)
        yield predictor


def _blocks(
    terms: Sequence[Product], listed: list[FormulaVariable], sizes: tuple[VariableSize, ...]
) -> list[list[ColumnBlock]]:
    """The blocks of each term. `sizes` are those of the variables in `listed`.

    It refuses a term of too many levels, and a formula for which R would leave out a term that is included here.
    """
    number_of = {variable: number for number, variable in enumerate(listed)}
    numbered = tuple(tuple(number_of[variable] for variable in term) for term in terms)
    for term, numbers in zip(terms, numbered, strict=True):
        levels = math.prod(sizes[number].width for number in numbers)
        if levels > _MAX_LEVELS:
            raise ModelError(
                f"the term {term_label(term)!r} has {levels:,} levels, and the limit is {_MAX_LEVELS:,}; make it a "
                "group term, as in (1 | g). If it should be a number, convert its column"
            )
    blocks = column_blocks(numbered, sizes)
    omitted = None if uses_earlier_fit() else margin_that_r_omits(numbered, sizes)
    if omitted:
        margin = term_label(tuple(listed[number] for number in omitted))
        raise ModelError(f"its interactions need the term {margin!r}, which R would leave out; add it to the formula")
    return blocks


def _size(predictor: Predictor) -> VariableSize:
    """The levels of a factor, or the columns of a numeric variable."""
    if isinstance(predictor, Levels):
        return VariableSize(len(predictor.labels), is_factor=True)
    has_columns = isinstance(predictor, np.ndarray) and predictor.ndim == 2
    return VariableSize(np.shape(predictor)[1] if has_columns else 1, is_factor=False)


def _require_several_levels(listed: list[FormulaVariable], predictors: list[Predictor]) -> None:
    """Refuse a factor that has fewer than two levels."""
    for variable, predictor in zip(listed, predictors, strict=True):
        if isinstance(predictor, Levels) and len(predictor.labels) < 2:
            only = "".join(quoted(predictor.labels)) or "no level"
            raise ModelError(f"{variable.where} has {only} in every row, so it has no effect to learn; leave it out")


def _places_by_column(block: ColumnBlock, sizes: Sequence[VariableSize]) -> Iterator[dict[int, int]]:
    """For each column of a block, which column it takes of each variable.

    The columns of a polynomial or a spline stay together. Among factors the first varies fastest, as in R.
    """
    factors = [part for part in block if sizes[part.variable].is_factor]
    numbers = [part for part in block if not sizes[part.variable].is_factor]
    slowest_first = [*reversed(factors), *numbers]
    ranges = {part.variable: range(block_width((part,), sizes)) for part in slowest_first}
    for places in itertools.product(*ranges.values()):
        yield dict(zip(ranges, places, strict=True))


def _piece(name: str, predictor: Predictor, has_contrasts: bool, place: int) -> _Piece:
    """The column of a variable at this index among its own columns, with its label.

    A factor's label is `f[a]` for a dummy, `f[T.a]` for a treatment contrast and `f[S.a]` for a sum contrast.
    """
    if isinstance(predictor, ImputedColumn):
        return _Piece(name, predictor.stand_in, predictor.values)
    if not isinstance(predictor, Levels):
        return _Piece(name, predictor) if predictor.ndim == 1 else _Piece(f"{name}[{place + 1}]", predictor[:, place])
    codes, labels, has_sum_contrasts = predictor
    if not has_contrasts:
        return _Piece(f"{name}[{label_text(labels[place])}]", codes == place)
    if has_sum_contrasts:  # the last level's deviation is minus the sum of the others
        return _Piece(f"{name}[S.{label_text(labels[place])}]", 1.0 * (codes == place) - (codes == len(labels) - 1))
    return _Piece(f"{name}[T.{label_text(labels[place + 1])}]", codes == place + 1)
