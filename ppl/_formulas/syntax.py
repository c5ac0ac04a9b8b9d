"""Read a formula into a tree, by R's grammar. Python's spellings, such as `**` and `True`, are read too.

The tree is made of `ast` nodes, so that `ast.unparse` gives a variable one name however it was spaced or spelt. It is
never compiled. `a:b` is held as `a @ b`, and `a || b` as `a ^ b`.
"""

import ast
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ppl._utils.errors import ModelError

_MAX_LENGTH = 100_000  # characters: room for as many terms as a formula may have, and read within half a second
_MAX_DEPTH = 100  # of a tree, which is walked by recursion within Python's limit of 1,000 frames

_LETTER = r"(?:[A-Za-z_.]|[^\x00-\xa0\s])"
_TOKEN = re.compile(
    rf"""
      (?P<number> (?:[0-9]+\.?[0-9]*|\.[0-9]+) (?:[eE][+-]?[0-9]+)? L? )
    | (?P<name> {_LETTER} (?:{_LETTER}|[0-9]|::)* )
    | (?P<backticked> `[^`]*` )
    | (?P<text> "(?:[^"\\]|\\["'\\])*" | '(?:[^'\\]|\\["'\\])*' )
    | (?P<symbol> %in% | %% | %/% | \*\* | // | \|\| | [<>=!]= | \S )
    """,
    re.VERBOSE,
)
_WORDS = {"TRUE": True, "True": True, "FALSE": False, "False": False, "NULL": None, "None": None}

# How tightly each operator binds, as in R's ?Syntax.
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _PERCENT, _COLON, _SIGN, _POWER = range(10)
_BINARY: dict[str, tuple[int, ast.operator | ast.cmpop]] = {
    "|": (_OR, ast.BitOr()),
    "||": (_OR, ast.BitXor()),
    "&": (_AND, ast.BitAnd()),
    "==": (_COMPARISON, ast.Eq()),
    "!=": (_COMPARISON, ast.NotEq()),
    "<": (_COMPARISON, ast.Lt()),
    "<=": (_COMPARISON, ast.LtE()),
    ">": (_COMPARISON, ast.Gt()),
    ">=": (_COMPARISON, ast.GtE()),
    "+": (_SUM, ast.Add()),
    "-": (_SUM, ast.Sub()),
    "*": (_PRODUCT, ast.Mult()),
    "/": (_PRODUCT, ast.Div()),
    "%": (_PRODUCT, ast.Mod()),
    "//": (_PRODUCT, ast.FloorDiv()),
    "%%": (_PERCENT, ast.Mod()),
    "%/%": (_PERCENT, ast.FloorDiv()),
    "%in%": (_PERCENT, ast.In()),
    ":": (_COLON, ast.MatMult()),
    "^": (_POWER, ast.Pow()),
    "**": (_POWER, ast.Pow()),
}
_UNARY: dict[str, tuple[int, ast.unaryop]] = {
    "!": (_NOT, ast.Invert()),
    "~": (_SIGN, ast.Invert()),
    "-": (_SIGN, ast.USub()),
    "+": (_SIGN, ast.UAdd()),
}
_REMEDIES = {
    "~": "give only the right-hand side, and pass the outcome to ppl.observe",
    "|": "that is no group term; add each in brackets of its own, as in + (1 + x | g)",
    "||": "that is no group term; add each in brackets of its own, as in + (1 + x || g)",
    "$": "write the column's name alone",
    "": "it lacks its last term or a closing bracket; for an intercept alone, write 1",
}
_USUAL_REMEDY = "join terms with +, put arithmetic and comparisons in I(), and put an awkward name in `backticks`"


class _Token(NamedTuple):
    kind: str  # the name of its group in `_TOKEN`
    text: str
    start: int
    end: int


def summands(formula: str) -> list[ast.expr]:
    """The trees of the parts that a formula adds up. One that it subtracts has a minus sign."""
    if len(formula) > _MAX_LENGTH:
        raise ModelError(f"the formula has {len(formula):,} characters, and the limit is {_MAX_LENGTH:,}; shorten it")
    tree = _Parser(formula).whole()
    _require_shallow(tree, _operands)
    return split_sum(tree)


def split_sum(node: ast.expr) -> list[ast.expr]:
    """`a + b - c` as a, b and −c."""
    parts: list[ast.expr] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        part = node.right
        if isinstance(node.op, ast.Sub):
            part = ast.copy_location(ast.UnaryOp(ast.USub(), part), part)
        parts.append(part)
        node = node.left
    return [node, *reversed(parts)]


def _operands(node: ast.AST) -> Iterable[ast.AST]:
    """The children of a node, for measuring depth. A call or a comparison is instead checked here, and has none.

    A sum of terms is expanded in a loop, so all its parts count as one level. Inside a call or a comparison everything
    is evaluated by recursion, so there each `+` counts as a level.
    """
    if isinstance(node, ast.Call | ast.Compare):
        _require_shallow(node, ast.iter_child_nodes)
        return ()
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        return split_sum(node)
    return ast.iter_child_nodes(node)


def _require_shallow(node: ast.AST, children: Callable[[ast.AST], Iterable[ast.AST]]) -> None:
    """Refuse a tree that is too deep for recursion. The check goes level by level, so it needs none itself."""
    generation = [node]
    for _ in range(_MAX_DEPTH):
        generation = [child for each in generation for child in children(each)]
        if not generation:
            return
    raise _too_deep()


def _too_deep() -> ModelError:
    return ModelError(f"a term is more than {_MAX_DEPTH} operations deep; work it out as a column of the data")


class _Parser:
    """A precedence-climbing parser. Each node notes where it stands in the text, for messages."""

    def __init__(self, formula: str) -> None:
        self._formula = formula
        self._tokens = [_Token(str(each.lastgroup), each[0], *each.span()) for each in _TOKEN.finditer(formula)]
        self._tokens.append(_Token("symbol", "", len(formula), len(formula)))
        self._place = 0
        self._depth = 0

    def whole(self) -> ast.expr:
        """The tree of the whole formula."""
        self._takes("~")  # as R writes a formula with no outcome
        tree = self._expression(_SUM)  # so a bar or a comparison needs brackets
        self._require("")
        return tree

    @property
    def _next(self) -> _Token:
        return self._tokens[self._place]

    @property
    def _next_tightness(self) -> int:
        """How tightly the next token binds, or −1 if it is no binary operator."""
        return _BINARY[self._next.text][0] if self._next.text in _BINARY else -1

    def _takes(self, symbol: str) -> bool:
        """Move past a symbol if it comes next, and return whether it did."""
        is_next = self._next.text == symbol
        if is_next:
            self._place += 1
        return is_next

    def _require(self, symbol: str) -> None:
        """Move past a symbol that must come next. The empty one marks the end."""
        if not self._takes(symbol):
            raise self._unreadable()

    def _unreadable(self) -> ModelError:
        """The refusal of the next token, with the text around it and a remedy."""
        token = self._next
        nearby = self._formula[max(0, token.start - 40) : token.end + 20]
        place = repr(token.text[:40]) if token.text else "its end"
        return ModelError(f"{nearby!r} cannot be read at {place}; {_REMEDIES.get(token.text, _USUAL_REMEDY)}")

    def _located(self, node: ast.expr, start: int) -> ast.expr:
        """The node, marked as running from `start` to the end of the last token that was read."""
        node.col_offset = start
        node.end_col_offset = self._tokens[self._place - 1].end
        return node

    def _expression(self, loosest: int = _OR) -> ast.expr:
        """Read the longest expression whose operators all bind at least as tightly as `loosest`."""
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise _too_deep()
        start = self._next.start
        left = self._located(self._operand(), start)
        while self._next_tightness >= loosest:
            tightness, operator = _BINARY[self._next.text]
            self._place += 1
            right = self._expression(_POWER if tightness == _POWER else tightness + 1)  # a^b^c is a^(b^c)
            if tightness == self._next_tightness == _COMPARISON:
                raise ModelError("comparisons cannot be chained; write I(0 < x & x < 1)")
            if isinstance(operator, ast.cmpop):
                left = self._located(ast.Compare(left, [operator], [right]), start)
            else:
                left = self._located(ast.BinOp(left, operator, right), start)
        self._depth -= 1
        return left

    def _operand(self) -> ast.expr:
        """Read a word, a signed expression or one in brackets. `[…]` stands for `c(…)`, and `{…}` for `I(…)`."""
        if self._next.kind != "symbol":
            return self._word()
        for symbol, (tightness, operator) in _UNARY.items():
            if self._takes(symbol):
                return ast.UnaryOp(operator, self._expression(tightness))
        if self._takes("["):
            return self._call("c", "]")
        if self._takes("{"):
            return self._call("I", "}")
        self._require("(")
        inner = self._expression()
        self._require(")")
        return inner

    def _word(self) -> ast.expr:
        """Read a number, a text, a name or a call."""
        kind, text, _, _ = self._next
        self._place += 1
        if kind == "number":
            digits = text.removesuffix("L")
            is_whole = digits.isdigit() and len(digits) < 20  # a longer one is beyond NumPy's integers
            return ast.Constant(int(digits) if is_whole else float(digits))
        if kind == "text":
            return ast.Constant(re.sub(r"\\(.)", r"\1", text[1:-1]))
        if kind == "backticked":
            return ast.Name(text[1:-1], ast.Load())
        if self._takes("("):
            return self._call(text, ")")
        return ast.Constant(_WORDS[text]) if text in _WORDS else ast.Name(text, ast.Load())

    def _call(self, function: str, closing: str) -> ast.Call:
        """Read a call's arguments, whose opening bracket has been read, and its closing one."""
        call = ast.Call(ast.Name(function, ast.Load()), [], [])
        while not self._takes(closing):
            if self._next.kind == "name" and self._tokens[self._place + 1].text == "=":
                keyword = self._next.text
                self._place += 2
                call.keywords.append(ast.keyword(keyword, self._expression()))
            else:
                call.args.append(self._expression())
            if self._next.text != closing:
                self._require(",")
        return call
