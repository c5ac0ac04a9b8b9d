"""Which factors of each term take contrasts, so that the columns of a design are independent.

A *term* is a product of variables. Its *margins* are its numeric variables times the contrasts of each subset of its
factors: those of `a:x` are x, and x times the contrasts of a. Each term supplies the margins that no earlier term has.
A *block* is a set of columns: one margin, or several merged.

Here each variable is known only by its index among the formula's variables, and by its size.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ppl._utils.errors import ModelError

_MAX_COLUMNS = 4000  # room for two factors of the most levels that a term may have


class VariableSize(NamedTuple):
    """All that the choice of contrasts needs to know of a variable."""

    width: int  # its levels, or its columns if it is numeric
    is_factor: bool


class Coded(NamedTuple):
    """A variable within a block of columns. A factor has contrasts, or else a dummy for every level."""

    variable: int
    has_contrasts: bool


Numbered = tuple[int, ...]  # a term, as the numbers of its variables
ColumnBlock = tuple[Coded, ...]  # the product of each column of each of these variables with each of the others'


@lru_cache(256)
def column_blocks(terms: tuple[Numbered, ...], sizes: tuple[VariableSize, ...]) -> list[list[ColumnBlock]]:
    """For each term, the blocks of columns that it supplies. Too many columns in all are refused."""
    spanned: set[frozenset[Coded]] = set()
    margins_by_term = []
    columns = 0
    for term in terms:
        margins = [margin for margin in _margins(term, sizes) if frozenset(margin) not in spanned]
        spanned.update(map(frozenset, margins))
        margins_by_term.append(margins)
        columns += sum(block_width(margin, sizes) for margin in margins)
        require_few_columns(columns)
    return [_merged(margins) for margins in margins_by_term]


def require_few_columns(count: int) -> None:
    """Refuse a design of too many columns."""
    if count > _MAX_COLUMNS:
        raise ModelError(
            f"the formula has more than {_MAX_COLUMNS:,} coefficients; make a large factor a group term, as in "
            "(1 | g), or leave out some interactions"
        )


def block_width(block: ColumnBlock, sizes: Sequence[VariableSize]) -> int:
    """How many columns a block has. A factor has one contrast fewer than it has levels."""
    return math.prod(sizes[variable].width - has_contrasts for variable, has_contrasts in block)


def _margins(term: Numbered, sizes: Sequence[VariableSize]) -> Iterator[ColumnBlock]:
    """The margins of a term: its numeric variables, with the contrasts of each subset of its factors."""
    choices = [(Coded(each, True), None) if sizes[each].is_factor else (Coded(each, False),) for each in term]
    for chosen in itertools.product(*choices):
        yield tuple(part for part in chosen if part)


def _merged(blocks: Sequence[ColumnBlock]) -> list[ColumnBlock]:
    """Fewer blocks that span the same columns.

    Two blocks that differ only in that one has a factor's contrasts merge into one with all that factor's dummies. For
    example, the intercept and the contrasts of `a` merge into the dummies of `a`.
    """
    merged: dict[frozenset[Coded], ColumnBlock] = {}
    for block in sorted(blocks, key=len):
        # The keys are the smaller blocks that this one could merge with, and the values the factor that each lacks.
        lacking = {frozenset(block) - {part}: part for part in block if part.has_contrasts}
        if merged.keys().isdisjoint(lacking):
            merged[frozenset(block)] = block
            continue
        smaller = next(each for each in merged if each in lacking)
        del merged[smaller]
        widened = tuple(Coded(part.variable, False) if part == lacking[smaller] else part for part in block)
        merged = {frozenset(each): each for each in _merged([*merged.values(), widened])}
    return list(merged.values())


@lru_cache(256)
def margin_that_r_omits(terms: tuple[Numbered, ...], sizes: tuple[VariableSize, ...]) -> Numbered | None:
    """The variables of a margin that these terms span here but would not span in R, or None if there is none.

    R gives a factor contrasts if the rest of its term lies within an earlier term, even one that does not span that
    rest. So in R, `x:z + x:a` lacks x, and has no slope for the first level of a.
    """
    in_r: set[frozenset[Coded]] = set()
    earlier: list[set[int]] = []
    takes_every_level = () not in terms  # with no intercept, R gives the first factor a dummy for every level
    for term in terms:
        contrasted = set()
        for variable in (each for each in term if sizes[each].is_factor):
            rest = set(term) - {variable}
            if rest and not takes_every_level and any(rest <= other for other in earlier):
                contrasted.add(Coded(variable, True))
            takes_every_level = False
        in_r.update(frozenset(margin) for margin in _margins(term, sizes) if contrasted.issubset(margin))
        earlier.append(set(term))
    for term in terms:
        for margin in _margins(term, sizes):
            if frozenset(margin) not in in_r:
                return tuple(part.variable for part in margin)
    return None
