"""Formulas drawn from the grammar, over columns of every kind, span what they should or are refused.

Each piece of a formula is drawn together with its meaning, in plain NumPy. A term's columns are all the products of
its variables' columns, with a dummy for every level, so the truth knows nothing of contrasts.
"""

import datetime
import itertools
import math
import operator
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ppl
from tests.formulas.helpers import design_of, refusal_of

ROWS = 150
_rng = np.random.default_rng(0)
NUMBERS = {name: _rng.integers(1, 60, ROWS) / 8 for name in ("x", "sparse", "decimal", "narrow", "km/h")}
NUMBERS |= {name: _rng.integers(1, 5, ROWS) for name in ("k", "nullable", "tiny")}
FLAGS = {name: _rng.random(ROWS) < 0.5 for name in ("flag", "maybe")}
ORDER = ["low", "medium", "high"]
LABELS = {name: _rng.choice(ORDER, ROWS) for name in ("text", "category", "grade")}
DAYS = [datetime.date(2020, 1, 1 + row % 3) for row in range(ROWS)]
UNUSABLE = {  # as plain terms, and in arithmetic
    "date": DAYS,
    "duration": [day - DAYS[0] for day in DAYS],
    "clock": [datetime.time(row % 3) for row in range(ROWS)],
    "lists": [[1] * (1 + row % 2) for row in range(ROWS)],
    "records": [{"a": row % 2} for row in range(ROWS)],
    "gap": [None, *NUMBERS["x"][1:]],
    "unlabelled": [None, *LABELS["text"][1:].tolist()],
}
PLAIN = {name: values.tolist() for name, values in (NUMBERS | FLAGS | LABELS).items()} | UNUSABLE
PLAIN["decimal"] = [Decimal(f"{value:.3f}") for value in NUMBERS["decimal"]]
PANDAS_TYPES = {"sparse": "Sparse[float]", "narrow": "float32", "nullable": "Int64", "tiny": "int8", "maybe": "boolean"}
PANDAS_TYPES |= {"category": pd.CategoricalDtype([*ORDER, "unused"]), "grade": pd.CategoricalDtype(ORDER, ordered=True)}
POLARS_TYPES = {"narrow": pl.Float32, "tiny": pl.UInt8, "category": pl.Categorical, "grade": pl.Enum(ORDER)}
TABLES = {"pandas": pd.DataFrame(PLAIN).astype(PANDAS_TYPES), "polars": pl.DataFrame(PLAIN).cast(POLARS_TYPES)}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARISONS = {"<": operator.lt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
FUNCTIONS = {"log": np.log, "np.sqrt": np.sqrt, "abs": abs, "sin": np.sin, "-": operator.neg}


def dummies(values):
    return 1.0 * (values[:, None] == np.unique(values))


class Grammar:
    """Each method draws some text, and gives its meaning too. `is_sound` says whether all so far had a meaning."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.is_sound = True
        self.columns = {}

    def one_of(self, options):
        return list(options)[self.rng.integers(len(options))]

    def number(self, depth):
        if self.rng.random() < 0.02:
            self.is_sound = False
            return f"sqrt({self.one_of(UNUSABLE | LABELS)})", np.ones(ROWS)
        kind = self.one_of(["column", "arithmetic", "function", "power", "flag", "ifelse"]) if depth else "column"
        if kind == "column":
            name = self.one_of(NUMBERS)
            return f"`{name}`", 1.0 * NUMBERS[name]
        if kind == "flag":
            text, flags = self.flag(depth - 1)
            return f"(2 * {text})", 2.0 * flags
        text, values = self.number(depth - 1)
        if kind == "power":
            return f"({text} {self.one_of(['^', '**'])} 2)", values**2
        if kind == "function":
            name = self.one_of(FUNCTIONS)
            return f"({name}({text}))", FUNCTIONS[name](values)
        other_text, others = self.number(depth - 1)
        if kind == "ifelse":
            test, flags = self.flag(depth - 1)
            return f"ifelse({test}, {text}, {other_text})", np.where(flags, values, others)
        symbol = self.one_of(ARITHMETIC)
        return f"({text} {symbol} {other_text})", ARITHMETIC[symbol](values, others)

    def flag(self, depth):
        kind = self.one_of(["column", "number", "order", "among", "both"]) if depth else "column"
        symbol = self.one_of(COMPARISONS)
        if kind == "column":
            name = self.one_of(FLAGS)
            return name, FLAGS[name]
        if kind == "number":
            name = self.one_of(NUMBERS)
            return f"(`{name}` {symbol} 2)", COMPARISONS[symbol](NUMBERS[name], 2)
        if kind == "order":
            ranks = np.array([ORDER.index(label) for label in LABELS["grade"]])
            return f"(grade {symbol} 'medium')", COMPARISONS[symbol](ranks, 1)
        if kind == "among":
            name = self.one_of(LABELS)
            return f"({name} %in% c('low', 'high'))", LABELS[name] != "medium"
        (text, flags), (other_text, others) = self.flag(depth - 1), self.flag(depth - 1)
        return f"({text} | !{other_text})", flags | ~others

    def variable(self):
        kind = self.one_of(["number", "label", "flag", "expression", "factor", "poly"] * 6 + ["unusable"])
        if kind == "unusable":
            self.is_sound = False
            return self.one_of(UNUSABLE), np.ones((ROWS, 1))
        if kind == "label":
            name = self.one_of(LABELS | FLAGS)
            return name, dummies((LABELS | FLAGS)[name])
        if kind == "flag":
            text, flags = self.flag(2)
            return f"I({text})", dummies(flags)
        if kind == "factor":
            name = self.one_of(["k", "tiny", "nullable", "text", "flag"])
            template = self.one_of(["factor({})", "as.factor({})", "C({})", "C({}, contrasts='sum')"])
            return template.format(name), dummies((NUMBERS | LABELS | FLAGS)[name])
        text, values = self.number(2 if kind == "expression" else 0)
        if kind == "poly":
            powers = values[:, None] ** [1, 2]
            return f"poly({text}, 2)", powers - powers.mean(0)
        return f"I({text})" if kind == "expression" else text, values[:, None]

    def terms(self, depth):
        """A set of terms, each a set of variables' texts."""
        symbol = self.one_of(["", "+", "+", ":", "*", "/", "%in%", "^"]) if depth else ""
        if not symbol:
            text, self.columns[text] = self.variable()
            return text, {frozenset([text])}
        (left_text, left), (right_text, right) = self.terms(depth - 1), self.terms(depth - 1)
        if symbol == "^":
            pairs = {one | other for one in left | right for other in left | right}
            return f"({left_text} + {right_text})^2", pairs
        pairs = {one | other for one in left for other in right}
        meanings = {
            "+": left | right,
            ":": pairs,
            "*": left | right | pairs,
            "/": left | {term.union(*left) for term in right},
            "%in%": {term.union(*right) for term in left},
        }
        return f"(({left_text}) {symbol} ({right_text}))", meanings[symbol]

    def formula(self):
        text, terms = self.terms(self.one_of([1, 2]))
        ending = self.one_of(["", "", " - 1", " + 0"])
        terms |= set() if ending else {frozenset()}
        factors_by_term = ([self.columns[variable].T for variable in term] for term in terms)
        products = (each for factors in factors_by_term for each in itertools.product(*factors))
        return text + ending, np.column_stack([math.prod(each, start=np.ones(ROWS)) for each in products])


def is_within(columns, others):
    sizes = np.linalg.norm(others, axis=0)
    basis = others[:, sizes > 0] / sizes[sizes > 0]
    left = columns - basis @ np.linalg.lstsq(basis, columns, rcond=1e-13)[0]
    return bool((np.linalg.norm(left, axis=0) <= 1e-6 * np.linalg.norm(columns, axis=0)).all())


@pytest.mark.parametrize("library", TABLES)
@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 800), marks=pytest.mark.slow)], ids=str)
def test_each_design_spans_what_it_should_or_is_refused(library, seeds):
    accepted = []
    for seed in seeds:
        grammar = Grammar(seed)
        with np.errstate(all="ignore"):
            formula, truth = grammar.formula()
        is_sound = grammar.is_sound and np.isfinite(truth).all()
        try:
            design = design_of(TABLES[library], formula).to_numpy()
        except ppl.ModelError:
            accepted += [False] * int(is_sound)
            continue
        assert is_sound, formula
        assert is_within(design, truth), formula
        assert is_within(truth, design), formula
        accepted.append(True)
    assert np.mean(accepted) > 0.8, "refusing everything must not pass"


PIECES = [*PLAIN, "1", "0", "2.5", "'low'", "TRUE", "NULL", "Inf", "c()", "c(1, 3)", "c('low', 1)", "-1", "1e400"]
CALLS = "s te mo offset I C c factor ordered relevel poly ns bs cut scale quantile mean ifelse round log np.clip"
KEYWORDS = "by k period bs df knots degree Boundary.knots labels levels reference contrasts raw right"
SYMBOLS = ["+", "-", "*", "/", ":", "^", "|", "||", "&", "==", "<", "%in%", "%%"]


def anything(rng, depth):
    """Text that follows the grammar, with no regard for sense."""
    kind = rng.choice(["piece", "call", "call", "operator"]) if depth else "piece"
    if kind == "piece":
        return str(rng.choice(PIECES if rng.random() < 0.6 else ["x", "k", "grade", "3"]))
    if kind == "operator":
        return f"({anything(rng, depth - 1)} {rng.choice(SYMBOLS)} {anything(rng, depth - 1)})"
    arguments = [anything(rng, depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 3]))]
    arguments += [f"{rng.choice(KEYWORDS.split())}={anything(rng, 0)}"] * (rng.random() < 0.3)
    return f"{rng.choice(CALLS.split())}({', '.join(arguments)})"


@pytest.mark.parametrize("library", TABLES)
@pytest.mark.parametrize("count", [100, pytest.param(300, marks=pytest.mark.slow)])
def test_nonsense_raises_nothing_but_a_refusal(library, count):
    rng = np.random.default_rng(count)
    refusals = [refusal_of(TABLES[library], anything(rng, rng.choice([1, 1, 2]))) for _ in range(count)]
    assert None in refusals
    assert all(each.startswith('terms("mu"): ') for each in refusals if each)
