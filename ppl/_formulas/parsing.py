"""Take a formula apart: fixed terms, group terms, smooths and offsets."""

import ast
import keyword
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ppl._errors import ModelError

Product = tuple[str, ...]  # the variables of a term, each a column's name or an expression. () is 1
_SPECIAL = ("s", "offset")
# A name in backticks or with dots, outside a string. It is encoded as an identifier, so that it may hold anything.
_AWKWARD_NAME = re.compile(
    r""""[^"]*"|'[^']*'|`(?P<quoted>[^`]*)`|(?<![\w.])(?!np\.)(?P<dotted>[^\W\d]\w*(?:\.\w*)+)(?![\w.(])"""
)
_ENCODED = re.compile(r"_column_([0-9a-f]*)_")


class Group(NamedTuple):
    """`(terms | factor)`, or with `||` if its effects are independent."""

    terms: tuple[Product, ...]
    factor: Product
    is_correlated: bool


class Formula(NamedTuple):
    fixed: tuple[Product, ...]
    groups: tuple[Group, ...]
    smooths: tuple[str, ...]
    offsets: tuple[str, ...]


def _encoded(match: re.Match[str]) -> str:
    name = match["dotted"] or match["quoted"]
    if name is None or (name.isascii() and name.isidentifier() and not keyword.iskeyword(name)):
        return name or match[0]
    return f"_column_{name.encode(errors='surrogatepass').hex()}_"


def label(variable: str) -> str:
    """A variable as the fit names it. That of a column is its name."""
    return _ENCODED.sub(lambda match: bytes.fromhex(match[1]).decode(errors="surrogatepass"), variable)


def is_column(variable: str) -> bool:
    return variable.isidentifier()


def term_label(term: Product) -> str:
    return ":".join(map(label, term)) or "Intercept"


@lru_cache(256)
def parse(text: str) -> Formula:
    """A mistake raises a `ModelError` that quotes its term."""
    others, groups = [], list[Group]()
    for sign, tokens in _summands(_tokens(text)):
        source = _source(tokens)
        bars = [place for place, (depth, token) in enumerate(_with_depths(tokens)) if _is_operator(token, "|")]
        if any(_is_operator(token, "~") for token in tokens):
            raise ModelError(
                f"{label(source)!r} has a ~; give only the right-hand side, and pass the outcome to ppl.observe"
            )
        if bars:
            groups += _groups(sign, tokens, bars)
        else:
            _products(source)
            others.append(f"{sign} {source}")
    if repeated := [group for place, group in enumerate(groups) if group in groups[:place]]:
        raise ModelError(f"a group term of {term_label(repeated[0].factor)!r} is there twice; leave one out")
    terms = _products(" ".join(others) or "1")
    for term in (*terms, *(term for group in groups for term in (*group.terms, group.factor))):
        if any(map(_special, term)) and (len(term) > 1 or term not in terms):
            raise ModelError(
                f"in {term_label(term)!r}, s() and offset() must stand alone; write s(x, by=g) for a curve by group"
            )
    smooths, offsets = (tuple(term[0] for term in terms if term and _special(term[0]) == name) for name in _SPECIAL)
    return Formula(tuple(term for term in terms if not any(map(_special, term))), tuple(groups), smooths, offsets)


def _tokens(text: str) -> list[Any]:
    from formulaic.errors import FormulaicError
    from formulaic.parser.algos import tokenize

    try:
        return list(tokenize(_AWKWARD_NAME.sub(_encoded, text)))
    except FormulaicError as error:
        raise ModelError(f"the formula {text!r} cannot be read: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return label(str(error).partition("\n")[0])


def _is_operator(token: Any, symbol: str) -> bool:
    return token.kind.value == "operator" and symbol in token.token


def _with_depths(tokens: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each token, with the number of brackets around it."""
    depth = 0
    for token in tokens:
        is_bracket = token.kind.value == "context"
        depth -= is_bracket and token.token in ")]"
        yield depth, token
        depth += is_bracket and token.token in "(["


def _summands(tokens: Sequence[Any]) -> list[tuple[str, list[Any]]]:
    parts: list[tuple[str, list[Any]]] = [("+", [])]
    for depth, token in _with_depths(tokens):
        if depth == 0 and token.kind.value == "operator" and set(token.token) <= set("+-"):
            parts.append(("-" if token.token.count("-") % 2 else "+", []))
        else:
            parts[-1][1].append(token)
    if not parts[-1][1]:
        raise ModelError(f"the formula {label(_source(tokens))!r} lacks its last term; for an intercept alone, write 1")
    return [part for part in parts if part[1]]


def _source(tokens: Sequence[Any]) -> str:
    """Python that is not a call was written in braces."""
    is_braced = (token.kind.value == "python" and token.source[token.source_start] == "{" for token in tokens)
    return " ".join(f"I({each.token})" if flag else each.token for each, flag in zip(tokens, is_braced, strict=True))


def _groups(sign: str, tokens: Sequence[Any], bars: Sequence[int]) -> list[Group]:
    depths, source = [depth for depth, _ in _with_depths(tokens)], _source(tokens)
    is_enclosed = tokens[0].token == "(" and tokens[-1].token == ")" and min(depths[1:-1]) == 1
    bar = tokens[bars[0]].token
    if sign != "+" or not is_enclosed or len(bars) > 1 or depths[bars[0]] != 1 or bar not in ("|", "||"):
        raise ModelError(f"{label(source)!r} is no group term; add each in brackets of its own, as in + (1 + x | g)")
    sides = tokens[1 : bars[0]], tokens[bars[0] + 1 : -1]
    terms, factors = _products(_source(sides[0])), [each for each in _products(_source(sides[1])) if each]
    if not (sides[0] and terms and factors):
        raise ModelError(f"{label(source)!r} needs terms before its bar and a column after it, as in (1 | g)")
    return [Group(terms, factor, bar == "|") for factor in factors]


def _products(source: str) -> tuple[Product, ...]:
    """The terms, lowest order first, with the intercept unless it is taken away."""
    import formulaic

    def variable(factor: Any) -> str:
        if factor.eval_method.value == "literal":
            raise ModelError(f"{label(source)!r} multiplies a term by a number; write I({factor.expr} * x)")
        return factor.expr

    try:
        terms = formulaic.Formula(source)
    except (formulaic.errors.FormulaicError, SyntaxError, KeyError) as error:
        raise ModelError(f"the term {label(source)!r} cannot be read: {_first_line(error)}") from None
    return tuple(() if term == "1" else tuple(map(variable, term.factors)) for term in terms)


def _special(variable: str) -> str | None:
    """The name of the function, if the whole variable is a call of `s` or `offset`."""
    call = None if is_column(variable) else ast.parse(variable, mode="eval").body
    name = call.func.id if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) else None
    return name if name in _SPECIAL else None
