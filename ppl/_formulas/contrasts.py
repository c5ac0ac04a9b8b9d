"""Which factors of each term take contrasts, so that the columns of a design are independent.

A term spans one margin for each subset of its factors: `a:x` spans x, and x by the contrasts of a. Each term supplies
the margins that no earlier one has. Here a variable is a number, and nothing is known of the rows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ppl._utils.errors import ModelError

_MAX_COLUMNS = 4000  # room for two factors of the most levels that a term may have


class VariableSize(NamedTuple):
    width: int  # its levels, or its columns if it is numeric
    is_factor: bool


class Coded(NamedTuple):
    """A variable within a block of columns. A factor has contrasts, or else a dummy for every level."""

    variable: int
    has_contrasts: bool


Numbered = tuple[int, ...]  # a term
ColumnBlock = tuple[Coded, ...]


@lru_cache(256)
def column_blocks(terms: tuple[Numbered, ...], sizes: tuple[VariableSize, ...]) -> list[list[ColumnBlock]]:
    """The blocks of each term. Their columns are counted before any is made."""
    spanned: set[frozenset[Coded]] = set()
    margins_by_term = []
    columns = 0
    for term in terms:
        margins = [margin for margin in _margins(term, sizes) if frozenset(margin) not in spanned]
        spanned.update(map(frozenset, margins))
        margins_by_term.append(margins)
        columns += sum(_width(margin, sizes) for margin in margins)
        require_few_columns(columns)
    return [_merged(margins) for margins in margins_by_term]


def require_few_columns(count: int) -> None:
    if count > _MAX_COLUMNS:
        raise ModelError(
            f"the formula has more than {_MAX_COLUMNS:,} coefficients; make a large factor a group term, as in "
            "(1 | g), or leave out some interactions"
        )


def _width(block: ColumnBlock, sizes: Sequence[VariableSize]) -> int:
    return math.prod(sizes[variable].width - has_contrasts for variable, has_contrasts in block)


def _margins(term: Numbered, sizes: Sequence[VariableSize]) -> Iterator[ColumnBlock]:
    """Each factor is there by its contrasts, or is left out. A numeric variable is always there."""
    choices = [(Coded(each, True), None) if sizes[each].is_factor else (Coded(each, False),) for each in term]
    for chosen in itertools.product(*choices):
        yield tuple(part for part in chosen if part)


def _merged(blocks: Sequence[ColumnBlock]) -> list[ColumnBlock]:
    """Fewer blocks of the same span: a block, and that block by a factor's contrasts, make it by every level."""
    merged: dict[frozenset[Coded], ColumnBlock] = {}
    for block in sorted(blocks, key=len):
        whole = frozenset(block)
        partners = {whole - {part}: part for part in block if part.has_contrasts}
        if merged.keys().isdisjoint(partners):
            merged[whole] = block
            continue
        partner = next(each for each in merged if each in partners)
        del merged[partner]
        widened = tuple(Coded(part.variable, False) if part == partners[partner] else part for part in block)
        merged = {frozenset(each): each for each in _merged([*merged.values(), widened])}
    return list(merged.values())


@lru_cache(256)
def margin_that_r_omits(terms: tuple[Numbered, ...], sizes: tuple[VariableSize, ...]) -> Numbered | None:
    """A margin that these terms span here and not in R, if there is one.

    R gives a factor contrasts if the rest of its term lies within an earlier term, even one that does not span it. So
    there `x:z + x:a` lacks x, and has no slope for the first level of a.
    """
    in_r: set[frozenset[Coded]] = set()
    earlier: list[set[int]] = []
    takes_every_level = () not in terms  # as the first factor does, where there is no intercept
    for term in terms:
        contrasted = set()
        for variable in (each for each in term if sizes[each].is_factor):
            rest = set(term) - {variable}
            if rest and not takes_every_level and any(rest <= other for other in earlier):
                contrasted.add(Coded(variable, True))
            takes_every_level = False
        in_r.update(frozenset(margin) for margin in _margins(term, sizes) if contrasted.issubset(margin))
        earlier.append(set(term))
    omitted = (margin for term in terms for margin in _margins(term, sizes) if frozenset(margin) not in in_r)
    return next((tuple(part.variable for part in margin) for margin in omitted), None)
