"""Expand a formula into its terms, by the algebra of Wilkinson and Rogers (1973) as R and lme4 have it.

Where R would drop something that was typed, as it does the square in `x + x^2`, the formula is refused.

A *term* is a product of variables, such as `x:arm`. The trees come from `syntax`, which holds `a:b` as `a @ b`
(`MatMult`) and `a || b` as `a ^ b` (`BitXor`).
"""

import ast
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ppl._formulas.syntax import split_sum, summands
from ppl._utils.errors import ModelError

_MAX_TERMS = 2000  # a design this wide takes some seconds to orthonormalise, and the time grows as the cube
_MAX_PAIRS = 100_000  # of terms crossed in all, many of which may come to the same: a third of a second
_MAX_PENALISED = 200  # group terms and smooths. Each has sites of its own, which take minutes to compile by the hundred
SMOOTHS = ("s", "te", "mo")


@dataclass(frozen=True, eq=False)
class FormulaVariable:
    """A column, or an expression of columns. A formula has one such object for each, however often it is typed."""

    node: ast.expr
    label: str  # as the fit names it

    @property
    def function(self) -> str | None:
        """The name of the function, if the whole variable is a call."""
        return ast.unparse(self.node.func) if isinstance(self.node, ast.Call) else None

    @property
    def where(self) -> str:
        """The variable as a message names it."""
        return f"the {'column' if isinstance(self.node, ast.Name) else 'term'} {self.label!r}"


Product = tuple[FormulaVariable, ...]  # the variables of a term. The intercept has none


class GroupTerm(NamedTuple):
    """`(terms | factor)`, or with `||` if its effects are independent."""

    terms: tuple[Product, ...]
    factor: Product
    is_correlated: bool


class Formula(NamedTuple):
    """The terms of a formula, by kind. `smooths` has the calls of `mo` too."""

    fixed: tuple[Product, ...]
    groups: tuple[GroupTerm, ...]
    smooths: tuple[FormulaVariable, ...]
    offsets: tuple[FormulaVariable, ...]


def term_label(term: Product) -> str:
    """A term as the fit names it, such as "x:arm"."""
    return ":".join(variable.label for variable in term) or "Intercept"


@lru_cache(256)
def parse(text: str) -> Formula:
    """The terms that a formula's text expands to.

    It refuses too many group terms and smooths, a repeated group term, and a smooth or an offset inside another term.
    """
    whole = _Expander(text).total(summands(text))
    terms = whole.in_order()
    leading = [term[0] for term in terms if term]  # a smooth or an offset is refused below unless it stands alone
    smooths = tuple(variable for variable in leading if variable.function in SMOOTHS)
    if len(whole.groups) + len(smooths) > _MAX_PENALISED:
        raise ModelError(f"the formula has more than {_MAX_PENALISED} group terms and smooths; leave some out")
    for group, count in Counter(whole.groups).items():
        if count > 1:
            raise ModelError(f"a group term of {term_label(group.factor)!r} is there twice; leave one out")
    in_groups = [term for group in whole.groups for term in (*group.terms, group.factor)]
    interactions = [term for term in terms if len(term) > 1]
    for term in in_groups + interactions:
        if _has_smooth_or_offset(term):
            raise ModelError(
                f"in {term_label(term)!r}, s(), te(), mo() and offset() must stand alone; write s(x, by=g) for a curve "
                "for each level, and s(x, by=z) for z times a curve"
            )
    return Formula(
        fixed=tuple(term for term in terms if not _has_smooth_or_offset(term)),
        groups=tuple(whole.groups),
        smooths=smooths,
        offsets=tuple(variable for variable in leading if variable.function == "offset"),
    )


def _has_smooth_or_offset(term: Product) -> bool:
    """Whether a term must stay out of the design matrix, as smooths and offsets do."""
    return any(variable.function in (*SMOOTHS, "offset") for variable in term)


@dataclass
class _TermSum:
    """The distinct terms that a sum comes to."""

    terms: dict[frozenset[FormulaVariable], Product] = field(default_factory=dict)  # a:b and b:a are one term
    groups: list[GroupTerm] = field(default_factory=list)
    has_intercept: bool | None = None  # None if the sum does not say

    def add(self, terms: Iterable[Product]) -> None:
        for term in terms:
            self.terms.setdefault(frozenset(term), term)
            self.require_few()

    def require_few(self) -> None:
        """Refuse the sum as soon as it has too many terms."""
        if len(self.terms) + len(self.groups) > _MAX_TERMS:
            raise _too_many_terms()

    def in_order(self) -> tuple[Product, ...]:
        """The terms: the intercept unless it was taken away, then the main effects, then pairs, and so on."""
        intercept: list[Product] = [] if self.has_intercept is False else [()]
        return (*intercept, *sorted(self.terms.values(), key=len))


def _too_many_terms() -> ModelError:
    return ModelError(
        f"the formula expands to more than {_MAX_TERMS:,} terms; for interactions of pairs alone, write (a + b + c)^2"
    )


def _joined(*terms: Product) -> Product:
    """The interaction of some terms, in which each variable stands once."""
    return tuple(dict.fromkeys(itertools.chain(*terms)))


def _distinct(terms: Iterable[Product]) -> list[Product]:
    """Each term once, however its variables are ordered."""
    total = _TermSum()
    total.add(terms)
    return list(total.terms.values())


class _Expander:
    """Expands the trees of one formula, whose text it quotes in refusals."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._variables: dict[str, FormulaVariable] = {}  # by their trees, which tell log(x) from a column of that name
        self._pairs = 0  # of terms that have been crossed so far

    def _quoted(self, node: ast.expr) -> str:
        """The text of this node as it was typed, in quotes, for a message."""
        return repr(self._text[node.col_offset : node.end_col_offset][:200])

    def total(self, parts: Iterable[ast.expr]) -> _TermSum:
        """What the parts of a sum come to. They take effect from left to right."""
        total = _TermSum()
        for part in parts:
            match part:
                case ast.Constant(0 | 1 as number) | ast.UnaryOp(ast.UAdd(), ast.Constant(0 | 1 as number)):
                    total.has_intercept = number == 1
                case ast.UnaryOp(ast.USub(), ast.Constant(0 | 1 as number)):
                    total.has_intercept = number == 0
                case ast.UnaryOp(ast.USub(), removed):
                    self._remove(total, removed)
                case ast.BinOp(op=ast.BitOr() | ast.BitXor()):
                    total.groups += self._groups(part)
                case ast.BinOp(op=ast.Add() | ast.Sub()):
                    inner = self.total(split_sum(part))
                    total.groups += inner.groups
                    total.add(inner.terms.values())
                    if inner.has_intercept is not None:
                        total.has_intercept = inner.has_intercept
                case _:
                    total.add(self._terms(part))
            total.require_few()
        return total

    def _remove(self, total: _TermSum, node: ast.expr) -> None:
        """Take away from a sum the terms that follow a minus sign."""
        for term in self._terms(node):
            if term[0].function == "offset":
                raise ModelError(f"{self._quoted(node)} cannot follow a minus sign; write + offset(-x) to subtract x")
            if total.terms.pop(frozenset(term), None) is None:
                raise ModelError(
                    f"the term {term_label(term)!r} is taken away, but no earlier part of its sum has it; leave it "
                    "out, or write I(x - z) for a difference"
                )

    def _groups(self, node: ast.BinOp) -> list[GroupTerm]:
        """The group terms of `(effects | factors)`. There are several if the factors nest, as in `a / b`."""
        effects = self.total(split_sum(node.left))
        if effects.groups or not effects.in_order():
            raise ModelError(f"{self._quoted(node)} needs terms before its bar and a column after it, as in (1 | g)")
        factors = sorted(self._terms(node.right), key=len)
        return [GroupTerm(effects.in_order(), factor, isinstance(node.op, ast.BitOr)) for factor in factors]

    def _terms(self, node: ast.expr) -> list[Product]:
        """The terms of an operand, such as `a * b`. It can neither add the intercept nor take it away."""
        match node:
            case ast.Name("."):
                raise ModelError('a dot cannot stand for the other columns; list them, as " + ".join(names) does')
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power > 0:
                return self._power(node, self._terms(left), power)
            case ast.BinOp(left, ast.Mult() | ast.MatMult() | ast.Div() as operator, right):
                return self._crossed(node, operator, self._terms(left), self._terms(right))
            case ast.Compare(left, [ast.In() as nesting], [right]):
                return self._crossed(node, nesting, self._terms(left), self._terms(right))
            case ast.Name() | ast.Call() | ast.Compare():
                variable = self._variables.setdefault(ast.dump(node), FormulaVariable(node, ast.unparse(node)))
                return [(variable,)]
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._terms(operand)
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.BitOr() | ast.BitXor()):
                return self._bracketed(node)
            case ast.Constant(str(name)):
                raise ModelError(f"{self._quoted(node)} is text, not a column; write `{name}`")
        raise ModelError(
            f"{self._quoted(node)} is no term; put arithmetic in I(), as in I(2 * x), I(x^0.5) and I(!flag), and write "
            "0 or 1 only as a part of the whole sum"
        )

    def _bracketed(self, node: ast.expr) -> list[Product]:
        """The terms of a sum that is an operand, as in `(a + b):x`."""
        total = self.total(split_sum(node))
        if total.groups:
            raise ModelError(
                f"{self._quoted(node)} is no group term there; add each in brackets of its own, as in + (1 + x | g)"
            )
        if total.has_intercept is not None or not total.terms:
            raise ModelError(
                f"{self._quoted(node)} must hold terms alone; move any 0 or 1 out of the brackets, as in 0 + a:x, or "
                "write I(x - 1) for arithmetic"
            )
        return list(total.terms.values())

    def _crossed(self, node: ast.expr, operator: ast.AST, left: list[Product], right: list[Product]) -> list[Product]:
        """The terms of `left:right`, `left * right`, `left / right`, or else `left %in% right`."""
        adds_nothing = len(right) == 1 and all(set(right[0]) <= set(term) for term in left)
        if adds_nothing:
            raise self._repeats_a_term(node)
        match operator:
            case ast.MatMult():
                return self._interactions(left, right)
            case ast.Mult():
                return _distinct([*left, *right, *self._interactions(left, right)])
            case ast.Div():
                return _distinct([*left, *self._interactions([_joined(*left)], right)])
        return self._interactions(left, [_joined(*right)])

    def _interactions(self, left: list[Product], right: list[Product]) -> list[Product]:
        """The interaction of each term on the left with each on the right. They are counted before they are made."""
        self._pairs += len(left) * len(right)
        if self._pairs > _MAX_PAIRS:
            raise _too_many_terms()
        return _distinct(_joined(one, other) for one, other in itertools.product(left, right))

    def _power(self, node: ast.expr, base: list[Product], power: int) -> list[Product]:
        """The interactions of up to `power` of the terms."""
        if len(base) == 1 and power > 1:
            raise self._repeats_a_term(node)
        terms = base
        for _ in range(min(power, len(base)) - 1):
            terms = self._interactions(terms, base)
        return terms

    def _repeats_a_term(self, node: ast.expr) -> ModelError:
        return ModelError(
            f"{self._quoted(node)} crosses a term with itself, which adds nothing; for a square write I(x^2) or "
            "poly(x, 2)"
        )
