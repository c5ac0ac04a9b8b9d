"""A notation means what it means in R, or is refused with what to write."""

import datetime
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ppl
from tests.formulas.helpers import BY_R, TABLE, N, design_of, prior_of, refusal_of


@pytest.mark.parametrize("formula", BY_R["designs"])
def test_the_columns_are_those_of_r_on_fitted_and_new_rows(formula):
    rows = pd.DataFrame(BY_R["rows"])
    found = pd.concat([design_of(rows[:8], formula), design_of(rows[8:], formula, fitted=rows[:8])])
    assert_allclose(found.drop(columns="Intercept"), BY_R["designs"][formula], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "labels"),
    [
        ("~ I(x^2) + log( z )", ["Intercept", "I(x ** 2)", "log(z)"]),
        ("x + (0 + flag)", ["x", "flag[False]", "flag[True]"]),
        ("-1 + x + 1", ["Intercept", "x"]),
        ("x * z - z - 1", ["x", "x:z"]),
        ("(x + z) / k", ["Intercept", "x", "z", "x:z:k"]),
        ("0 + cut(x, c(-Inf, 50, Inf))", [f"cut(x, c(-Inf, 50, Inf))[{each}]" for each in ("(-Inf,50]", "(50,Inf]")]),
    ],
)
def test_coefficients_are_named_after_their_terms(formula, labels):
    assert list(design_of(TABLE, formula)) == labels


def test_sum_contrasts_are_deviations_from_the_mean_of_the_levels():
    design = design_of(TABLE, 'C(size, contrasts="sum")')
    means = TABLE.groupby("size", observed=True)["y"].mean()
    assert [label[-5:] for label in design][1:] == ["[S.S]", "[S.M]"]
    assert_allclose(np.linalg.lstsq(design, TABLE["y"])[0], [means.mean(), *(means - means.mean())[:2]])


def test_flags_count_as_0_and_1():
    table = {"smokes": [False, True, True], "drinks": [False, False, True]}
    assert design_of(table, "0 + I(smokes + drinks)").iloc[:, 0].tolist() == [0, 1, 2]


def test_an_ordered_category_compares_by_its_order_even_as_plain_text():
    formula = '0 + I(1 * (grade >= "medium")) + as.numeric(grade)'
    new = {"grade": ["high", "low", "medium"]}
    assert design_of(new, formula, fitted=TABLE).values.tolist() == [[1, 3], [0, 1], [1, 2]]
    assert_allclose(design_of(TABLE, formula).iloc[:, 0], TABLE["grade"] >= "medium")


def test_ordered_numbers_keep_their_ranks_on_new_rows():
    doses = {"dose": pd.Categorical([10, 20, 5], [20, 10, 5], ordered=True)}
    assert design_of({"dose": [5, 20]}, "0 + as.numeric(dose)", fitted=doses).values.tolist() == [[3], [1]]
    with pytest.raises(ppl.ModelError, match="not fitted as an ordered category"):
        design_of(doses, "as.numeric(dose)", fitted={"dose": [5, 10, 20]})


def test_any_label_can_be_a_group():
    table = {"cell": [(1, "a"), (2, "a"), (1, "a")], "band": list(pd.cut([1, 5, 9], 2)), "lists": [[1], [2], [1]]}
    assert refusal_of(table, "(1 | cell) + factor(band)") is None
    assert "holds neither" in refusal_of(table, "(1 | lists)")


@pytest.mark.parametrize(("column", "levels"), [("k", [1, 2]), ("k + 1", [1, 3])])
def test_a_numbered_reference_is_named_in_quotes_as_in_r(column, levels):
    design = design_of(TABLE, f'relevel(factor({column}), ref="3")')
    assert_allclose(design.values[:, 1:], TABLE[["k"]].values == levels)


def test_a_reference_may_be_any_text():
    design = design_of({"age": ["(20, 30]", "(30, 40]", "(40, 50]"]}, 'C(age, reference="(30, 40]")')
    assert [label.split("[T.")[1] for label in design.columns[1:]] == ["(20, 30]]", "(40, 50]]"]


def test_a_column_is_looked_up_letter_for_letter():
    table = {"m²": [1, 2], "m2": [3, 4], "2nd": [5, 6], "pi": [7, 8], "log(m2)": [9, 10], "उम्र": [11, 12]}
    design = design_of(table, "0 + m² + `2nd` + I(pi) + `log(m2)` + उम्र")
    assert design.values.T.tolist() == [[1, 2], [5, 6], [7, 8], [9, 10], [11, 12]]


def test_a_column_named_intercept_is_a_column():
    table = {"Intercept": TABLE["z"], "x": TABLE["x"]}
    prior = prior_of(table, "0 + Intercept + x")
    assert_allclose(prior["mu.b"].values @ list(table.values()), prior["mean"], atol=1e-9)
    assert "rename a column" in refusal_of(table, "Intercept + x")


def test_a_header_runs_no_code(tmp_path):
    table = {"x": [1.0, 2, 4], f"x` + np.savetxt({str(tmp_path / 'marker')!r}, x) + `x": [3.0, 1, 2]}
    assert "no function 'np.savetxt'" in refusal_of(table, " + ".join(f"`{name}`" for name in table))
    assert not list(tmp_path.iterdir())
    assert "takes 1 argument" in refusal_of(table, "np.exp(x, x)")  # NumPy would write into the second


AWKWARD = TABLE.assign(
    gap=TABLE["x"].mask(TABLE.index == 3),
    label=TABLE["g"].mask(TABLE.index == 3),
    day=pd.date_range("2020-01-01", periods=N),
    since=pd.to_timedelta(np.arange(N), "D"),
    clock=[datetime.time(hour % 24) for hour in range(N)],
    lists=[[1, 2]] * N,
    same="a",
)
MISTAKES = {
    "y ~ x": "only the right-hand side",
    ".": "list them",
    "x + weight": "no column 'weight'",
    "x + log(weight)": r"term 'log\(weight\)'.*no column",
    "x + lag(z)": r"term 'lag\(z\)'.*no function",
    "np.cumsum(x)": "no function",
    "I(x - np.mean(x))": r"write mean\(x\)",
    "x.mean()": "no function",
    "I(x[0])": "cannot be read",
    "2nd": "backticks",
    "x + 1 | g": "no group term",
    "x * (1 | g)": "no group term",
    "x + (1 | g": "closing bracket",
    "x + ( | g)": "cannot be read",
    "(0 | g)": "needs terms",
    "(1 | g) + (1 | g)": "there twice",
    "x +": "lacks its last term",
    "x z": "cannot be read at 'z'",
    "x + x**2": r"I\(x\^2\)",
    "x * x": r"I\(x\^2\)",
    "2 * x": r"I\(2 \* x\)",
    "x - z": r"I\(x - z\)",
    "1 - offset(log(z))": r"offset\(-x\)",
    "(0 + arm):x": "out of the brackets",
    "x:z + x:arm": "need the term 'x'",
    "s(x):arm": "must stand alone",
    "I(offset(x))": "must stand alone",
    "log(x - 50)": r"term 'log\(x - 50\)'.* at row \d+ is missing",
    "I(log(x - 50) > 0)": "is missing",
    "I(1e200 * x)": "use other units",
    "s(x, exp(x))": "could not bend there",
    "I(0 < x < 1)": "cannot be chained",
    "I(k %in% 1:2)": r"c\(1, 2, 3\)",
    "gap": "column 'gap': the value at row 3 is missing",
    "(1 | label)": "column 'label': the label at row 3 is missing",
    "day": "column 'day' holds dates or durations; divide by a unit",
    "since": "column 'since' holds dates or durations",
    "clock": "column 'clock' holds neither",
    "lists": "column 'lists' holds neither",
    "same": "'a' in every row",
    "I(2 * arm)": "column 'arm' holds text or categories",
    "I(size > 'M')": "has no order",
    "I(grade > 'top')": "not in the order",
    "I(arm == 1)": "has labels like",
    "poly(k, 3)": "less than the number of distinct",
    "poly(x, z, degree=2)": "the arguments of poly are",
    "cut(x, c(50, 100))": "lies in no interval",
    "relevel(factor(k + 1), ref=3)": 'as in ref="3"',
    "C(arm, reference='none')": "no level 'none'",
    "C(arm, contr.sum)": 'contrasts="sum"',
    "s(x, arm)": r"s\(x, by=g\)",
    "s(g, bs='re')": r"\(1 \| g\)",
    "s(x, bs='cc')": "period=",
    "s(x, I(2 * x))": "on one line",
    "ti(x, z)": r"te\(x, z\)",
    "mo(x)": "whole numbers",
    "mo(size)": "has no order",
}


@pytest.mark.parametrize("formula", MISTAKES)
def test_a_mistake_is_refused_with_its_remedy(formula):
    assert re.match(rf'terms\("mu"\): .*({MISTAKES[formula]})', refusal_of(AWKWARD, formula))


def test_columns_in_two_orders_are_not_paired_by_position():
    assert "different orders" in refusal_of({"x": TABLE["x"], "z": TABLE["z"].sort_values()}, "x + z")


def joined(symbol, letter, count):
    return symbol.join(f"{letter}{number}" for number in range(count))


WIDE = {f"x{number}": TABLE["x"] for number in range(150)} | {f"g{number}": TABLE["g"] for number in range(30)}
ABSURD = {
    "a product": (joined("*", "x", 20), "2,000 terms"),
    "a power": (f"({joined('+', 'x', 150)})^150", "2,000 terms"),
    "repeated powers": (" + ".join([f"({joined('+', 'x', 10)})^10"] * 100), "2,000 terms"),
    "levels": (joined(":", "g", 30), "levels, and the limit"),
    "columns": (f"({joined('+', 'g', 30)})^2", "4,000 coefficients"),
    "groups": (f"(1 | {joined('*', 'g', 10)})", "group terms and smooths"),
    "correlations": (f"({joined('+', 'x', 150)} | g0)", "correlated effects"),
    "brackets": ("(" * 5000 + "x0" + ")" * 5000, "deep"),
    "a long sum in a term": (f"I({' + '.join(['x0'] * 2000)})", "deep"),
    "a degree": ("poly(x0, 1000000)", "at most"),
    "knots": ("te(x0, x1, x2, x3)", "625 knots"),
    "a tower": ("I(x0 * 9^9^9^9)", "infinite"),
    "length": ("x0 + " * 100_000, "characters"),
}


@pytest.mark.parametrize("kind", ABSURD)
def test_an_absurd_formula_is_refused_before_it_is_expanded(kind):
    formula, message = ABSURD[kind]
    with pytest.raises(ppl.ModelError, match=message):
        prior_of(WIDE, formula)


def test_a_long_sum_in_brackets_is_no_deep_term():
    assert design_of(WIDE, f"0 + ({joined('+', 'x', 150)}):g0").shape == (N, 900)
