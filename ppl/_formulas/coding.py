"""The design matrix of some terms."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl._formulas.algebra import FormulaVariable, Product, term_label
from ppl._formulas.columns import moderate
from ppl._formulas.contrasts import ColumnBlock, VariableSize, column_blocks, margin_that_r_omits, require_few_columns
from ppl._formulas.factors import Levels
from ppl._formulas.variables import ImputedColumn, Predictor, Variables
from ppl._language.kept import is_under_a_fit
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError, label_text, quoted
from ppl._utils.memory import require_memory

_MAX_LEVELS = 2000  # of a term. A factor with more is nearly always an identifier, or numbers that were read as text


class DesignMatrix(NamedTuple):
    values: np.ndarray  # by row and column, with a stand-in for each imputed predictor
    labels: list[str]
    terms: list[Product]  # of each column
    corrections: dict[int, Tensor]  # by each column that reads an imputed predictor, what its stand-in lacks


class _Piece(NamedTuple):
    """One column of one variable."""

    label: str
    known: np.ndarray
    imputed: Array | None = None

    @property
    def actual(self) -> Tensor:
        return self.known if self.imputed is None else self.imputed


def design_matrix(terms: Sequence[Product], variables: Variables) -> DesignMatrix:
    """A factor has contrasts wherever its dummies would repeat what earlier columns span."""
    listed = list(dict.fromkeys(itertools.chain(*terms)))
    predictors = list(_predictors(listed, variables))
    blocks_by_term = _blocks(terms, listed, predictors)
    widths = (len(list(_cells(block, predictors))) for blocks in blocks_by_term for block in blocks)
    require_memory(24 * variables.rows * sum(widths), "its design matrix", "use a group term for a large factor")
    labels: list[str] = []
    owners: list[Product] = []
    columns: list[np.ndarray] = []
    corrections = {}
    for term, blocks in zip(terms, blocks_by_term, strict=True):
        for pieces in (each for block in blocks for each in _pieces_by_column(block, listed, predictors)):
            known = _product(pieces, variables.rows, term)
            if any(piece.imputed is not None for piece in pieces):
                corrections[len(columns)] = math.prod(piece.actual for piece in pieces) - known
            labels.append(":".join(piece.label for piece in pieces) or "Intercept")
            owners.append(term)
            columns.append(known)
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise ModelError(f"two of its coefficients would be named {repeated[0]!r}; rename a column")
    return DesignMatrix(np.reshape(columns, (len(columns), variables.rows)).T, labels, owners, corrections)


def _product(pieces: list[_Piece], rows: int, term: Product) -> np.ndarray:
    with np.errstate(all="ignore"):
        product = math.prod((piece.known for piece in pieces), start=np.ones(rows))
    return moderate(product, f"the term {term_label(term)!r}")


def _predictors(listed: list[FormulaVariable], variables: Variables) -> Iterator[Predictor]:
    """Each numeric column has a coefficient at least, so too many show before all are worked out."""
    numeric_columns = 0
    for variable in listed:
        predictor = variables.predictor(variable)
        numeric_columns += 0 if isinstance(predictor, Levels) else _size(predictor).width
        require_few_columns(numeric_columns)
        yield predictor


def _blocks(
    terms: Sequence[Product], listed: list[FormulaVariable], predictors: list[Predictor]
) -> list[list[ColumnBlock]]:
    """The blocks of each term, once the terms are seen to be sound and few enough."""
    numbers = {variable: number for number, variable in enumerate(listed)}
    numbered = tuple(tuple(numbers[variable] for variable in term) for term in terms)
    sizes = tuple(map(_size, predictors))
    if not is_under_a_fit():
        _require_several_levels(listed, predictors)
    for term, own in zip(terms, numbered, strict=True):
        if (count := math.prod(sizes[number].width for number in own)) > _MAX_LEVELS:
            raise ModelError(
                f"the term {term_label(term)!r} has {count:,} levels, and the limit is {_MAX_LEVELS:,}; make it a "
                "group term, as in (1 | g). If it should be a number, convert its column"
            )
    blocks = column_blocks(numbered, sizes)
    if not is_under_a_fit() and (omitted := margin_that_r_omits(numbered, sizes)):
        margin = term_label(tuple(listed[number] for number in omitted))
        raise ModelError(f"its interactions need the term {margin!r}, which R would leave out; add it to the formula")
    return blocks


def _size(predictor: Predictor) -> VariableSize:
    if isinstance(predictor, Levels):
        return VariableSize(len(predictor.labels), is_factor=True)
    has_columns = isinstance(predictor, np.ndarray) and predictor.ndim == 2
    return VariableSize(np.shape(predictor)[1] if has_columns else 1, is_factor=False)


def _require_several_levels(listed: list[FormulaVariable], predictors: list[Predictor]) -> None:
    for variable, predictor in zip(listed, predictors, strict=True):
        if isinstance(predictor, Levels) and len(predictor.labels) < 2:
            only = "".join(quoted(predictor.labels)) or "no level"
            raise ModelError(f"{variable.where} has {only} in every row, so it has no effect to learn; leave it out")


def _cells(block: ColumnBlock, predictors: list[Predictor]) -> Iterator[dict[int, int]]:
    """For each column of a block, which column it takes of each variable.

    The columns of a polynomial or a spline stay together. Among factors the first varies fastest, as in R.
    """
    factors = [part for part in block if isinstance(predictors[part.variable], Levels)]
    slowest_first = [*reversed(factors), *(part for part in block if part not in factors)]
    counts = {variable: _size(predictors[variable]).width - has_contrasts for variable, has_contrasts in slowest_first}
    for places in itertools.product(*map(range, counts.values())):
        yield dict(zip(counts, places, strict=True))


def _pieces_by_column(
    block: ColumnBlock, listed: list[FormulaVariable], predictors: list[Predictor]
) -> Iterator[list[_Piece]]:
    for cell in _cells(block, predictors):
        yield [_piece(listed[each].label, predictors[each], has_contrasts, cell[each]) for each, has_contrasts in block]


def _piece(name: str, predictor: Predictor, has_contrasts: bool, place: int) -> _Piece:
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
