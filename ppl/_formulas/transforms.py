"""The functions of a formula that learn something from the fitted rows, such as a mean or some knots.

Each gives the numbers that R's function of its name does. What it learns is kept, so new rows are treated alike.
"""

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np

from ppl._formulas.columns import (
    Column,
    ColumnKind,
    Value,
    as_count,
    as_switch,
    as_value,
    finite_floats,
    in_precision_of,
    is_constant,
    listed_floats,
)
from ppl._language.kept import kept
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, at, first

_MAX_DEGREE = 25  # about where R's poly gives up, as the powers can no longer be told apart
_MAX_PIECES = 500  # of a spline or a cut: the limit on the knots of ppl.spline


class Learnt:
    """What the functions of one formula learn from the fitted rows. The constants are numbered as they are met."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._numbers = itertools.count(1)

    def __call__(self, what: str, work_out: Callable[[], Numbers]) -> np.ndarray:
        """The next constant: the result of `work_out` when fitting, and the value that the fit kept when predicting."""
        return kept(f"{self._name}.{what}_{next(self._numbers)}", work_out)


def _to_learn_from(x: np.ndarray) -> np.ndarray:
    """The fitted rows of a column, which are refused if they do not vary."""
    if is_constant(x):
        raise ModelError("it is the same in every row; leave it out")
    return x


def sd(x: np.ndarray) -> np.ndarray:
    """The sample standard deviation, as in R."""
    return x.std(ddof=1)


def statistic(function: Callable[[np.ndarray], Numbers]) -> Callable[[Learnt, Value], Value]:
    """A formula's function for one number that sums up the fitted rows, such as their mean."""

    def of_the_fitted_rows(learnt: Learnt, x: Value) -> Value:
        values = finite_floats(x)
        return float(learnt(function.__name__, lambda: function(_to_learn_from(values))))

    return of_the_fitted_rows


def quantile(learnt: Learnt, x: Value, probs: Value = (0, 0.25, 0.5, 0.75, 1)) -> Value:
    """The quantiles of the fitted rows: one number, or a list of them."""
    values = finite_floats(x)
    shares = listed_floats(probs, "probs")
    if ((shares < 0) | (shares > 1)).any():
        raise ModelError("probs must be from 0 to 1")
    found = learnt("quantile", lambda: np.quantile(_to_learn_from(values), shares)).tolist()
    return found[0] if len(found) == 1 else tuple(found)


def center(learnt: Learnt, x: Value) -> Value:
    """The column less its fitted mean."""
    return scale(learnt, x, scale=False)


def scale(learnt: Learnt, x: Value, center: Value = True, scale: Value = True) -> Value:
    """The column less its fitted mean, over its fitted standard deviation.

    With `center=FALSE` it is only divided, by its root mean square. With `scale=FALSE` it is only centred.
    """
    values = finite_floats(x)
    is_centred = as_switch(center, "center")

    def spread() -> np.ndarray:
        fitted = _to_learn_from(values)
        deviations = fitted - fitted.mean() if is_centred else fitted
        return np.sqrt(deviations @ deviations / (len(values) - 1))

    divisor = learnt("scale", spread) if as_switch(scale, "scale") else 1
    mean = learnt("center", lambda: _to_learn_from(values).mean()) if is_centred else 0
    return as_value((values - mean) / divisor)


def poly(learnt: Learnt, x: Value, degree: Value = 1, raw: Value = False) -> Value:
    """Polynomials that are orthonormal over the fitted rows, or with `raw=TRUE` the plain powers of x."""
    values = finite_floats(x)
    count = as_count(degree, "the degree", 1, _MAX_DEGREE)
    if as_switch(raw, "raw"):
        return as_value(values[:, None] ** np.arange(1, count + 1))
    recurrence = cache(lambda: _recurrence(values, count))
    shifts = learnt("poly_alpha", lambda: recurrence()[0])
    squared_norms = learnt("poly_norms2", lambda: recurrence()[1])
    polynomials = [np.ones(len(values))]
    while len(polynomials) <= count:
        polynomials.append(_next_polynomial(values, polynomials, shifts, squared_norms))
    return as_value(np.column_stack(polynomials[1:]) / np.sqrt(squared_norms[1:]))


def _next_polynomial(
    x: np.ndarray, polynomials: list[np.ndarray], shifts: np.ndarray, squared_norms: np.ndarray
) -> np.ndarray:
    """One step of the recurrence pₖ₊₁ = (x − shiftₖ) pₖ − (‖pₖ‖² / ‖pₖ₋₁‖²) pₖ₋₁."""
    last = len(polynomials) - 1
    overlap = squared_norms[last] / squared_norms[last - 1] * polynomials[last - 1] if last else 0
    return (x - shifts[last]) * polynomials[last] - overlap


def _recurrence(x: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The constants of `_next_polynomial` for these rows: each step's shift, and each polynomial's squared norm."""
    if len(np.unique(x)) <= degree:
        raise ModelError("its degree must be less than the number of distinct values")
    polynomials = [np.ones(len(x))]
    shifts = np.zeros(degree)
    squared_norms = np.full(degree + 1, float(len(x)))
    for step in range(degree):
        shifts[step] = x @ polynomials[step] ** 2 / squared_norms[step]
        polynomials.append(_next_polynomial(x, polynomials, shifts, squared_norms))
        squared_norms[step + 1] = polynomials[-1] @ polynomials[-1]
    if not (np.isfinite(squared_norms) & (squared_norms > 0)).all():
        raise ModelError("its powers are beyond the range of a float; take the polynomial of scale(x)")
    return shifts, squared_norms


def bs(
    learnt: Learnt, x: Value, df: Value = None, knots: Value = None, degree: Value = 3, *, boundary_knots: Value = None
) -> Value:
    """A B-spline basis without its first function. Beyond the boundary knots, the outermost polynomials continue."""
    values = finite_floats(x)
    power = as_count(degree, "the degree", 1, _MAX_DEGREE)
    breaks = learnt("knots", lambda: _breaks(values, df, knots, boundary_knots, least_df=power))
    return as_value(_b_splines(breaks, power, values))


def ns(learnt: Learnt, x: Value, df: Value = None, knots: Value = None, *, boundary_knots: Value = None) -> Value:
    """Natural cubic splines: the combinations of B-splines with no curvature at the boundary, straight beyond it."""
    values = finite_floats(x)
    breaks = learnt("knots", lambda: _breaks(values, df, knots, boundary_knots, least_df=1))
    ends = breaks[[0, -1]]
    inside = values.clip(*ends)
    slopes = _b_splines(breaks, 3, inside, derivative=1)
    splines = _b_splines(breaks, 3, inside) + (values - inside)[:, None] * slopes
    end_curvatures = _b_splines(breaks, 3, ends, derivative=2)
    combinations = np.linalg.qr(end_curvatures.T, "complete").Q[:, 2:]  # their null space
    return as_value(splines @ combinations)


def _breaks(x: np.ndarray, df: Value, knots: Value, boundary: Value, least_df: int) -> np.ndarray:
    """All the knots, in order: the low boundary knot, the inner ones and the high one.

    The inner knots are `knots`, or else `df - least_df` evenly spaced quantiles of x. `least_df` is how many columns
    the spline has with no inner knot.
    """
    if df is not None and knots is not None:
        raise ModelError("it takes df= or knots=, not both")
    ends = np.quantile(_to_learn_from(x), [0, 1]) if boundary is None else listed_floats(boundary, "Boundary.knots")
    is_inside = (x >= ends[0]) & (x <= ends[1]) if len(ends) == 2 else np.zeros(len(x), bool)
    inside = x[is_inside]
    if not len(inside):
        raise ModelError("Boundary.knots must be a low and a high number, with some rows between them")
    if knots is None:
        count = 0 if df is None else as_count(df, "df", least_df, _MAX_PIECES) - least_df
        inner = np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1])
    else:
        inner = np.sort(listed_floats(knots, "knots"))
    low, high = ends
    breaks = np.r_[low, inner, high]
    if not np.isfinite(breaks).all() or (np.diff(breaks) <= 0).any():
        raise ModelError("its knots must differ, and lie within the range of the column; lower df, or give knots=")
    return breaks


def _b_splines(breaks: np.ndarray, degree: int, x: np.ndarray, derivative: int = 0) -> np.ndarray:
    """The B-splines at x, by row and function. The first is left out, since with it they would sum to the intercept."""
    from scipy.interpolate import BSpline

    coefficients = np.eye(len(breaks) + degree - 1)[:, 1:]
    return BSpline(np.pad(breaks, degree, mode="edge"), coefficients, degree)(x, derivative)


def cut(
    learnt: Learnt, x: Value, breaks: Value, labels: Value = None, include_lowest: Value = False, right: Value = True
) -> Value:
    """The interval that each number lies in, as an ordered category. A number that lies in none is refused.

    `breaks` lists the edges, or is a count of equal intervals over the fitted range.
    """
    import pandas as pd

    values = finite_floats(x)
    if isinstance(breaks, tuple) and len(breaks) > 1:
        edges = np.sort(listed_floats(breaks, "breaks"))
    else:
        count = as_count(breaks, "the number of intervals", 2, _MAX_PIECES)
        edges = learnt("breaks", lambda: _equal_intervals(_to_learn_from(values), count))
    stored_edges = in_precision_of(x, edges)
    if len(set(stored_edges)) < len(edges):
        raise ModelError("its breaks must all differ")
    is_right = as_switch(right, "right")
    closes_both_ends = as_switch(include_lowest, "include.lowest")
    names = _interval_names(edges, is_right, closes_both_ends) if labels is None else labels
    if not isinstance(names, tuple) or None in names or not len(set(names)) == len(names) == len(edges) - 1:
        raise ModelError(f"labels must be c(…), with another name for each of the {len(edges) - 1} intervals")
    codes = np.searchsorted(stored_edges, values, side="left" if is_right else "right") - 1
    if closes_both_ends:
        codes[values == stored_edges[0]] = 0
        codes[values == stored_edges[-1]] = len(names) - 1
    is_outside = (codes < 0) | (codes >= len(names))
    if is_outside.any():
        raise ModelError(
            f"the value {values[is_outside][0]:g}{at(first(is_outside))} lies in no interval; give breaks that cover "
            "it, as c(-Inf, 0, Inf) does, or include.lowest=TRUE for a value on the outer one"
        )
    return Column(pd.Categorical.from_codes(codes, names, ordered=True), ColumnKind.LABELS)


def _equal_intervals(x: np.ndarray, count: int) -> np.ndarray:
    """The edges of so many equal intervals that cover x."""
    edges = np.linspace(x.min(), x.max(), count + 1)
    edges[[0, -1]] += np.array([-1, 1]) * np.ptp(x) / 1000  # as R does, so that the least and the greatest lie inside
    return edges


def _interval_names(edges: np.ndarray, is_right: bool, closes_both_ends: bool) -> tuple[str, ...]:
    """R's names for the intervals, such as "(0,18]"."""
    texts = distinct_texts(edges, least_digits=3)  # as R shows them
    opening, closing = "(]" if is_right else "[)"
    names = [f"{opening}{low},{high}{closing}" for low, high in itertools.pairwise(texts)]
    if closes_both_ends:
        names[0] = "[" + names[0][1:]
        names[-1] = names[-1][:-1] + "]"
    return tuple(names)


def distinct_texts(values: np.ndarray, least_digits: int) -> list[str]:
    """Numbers as text, with the fewest digits that tell them apart."""
    for digits in range(least_digits, 18):  # 17 tell any two floats apart
        texts = [f"{value:.{digits}g}".replace("inf", "Inf") for value in values]
        if len(set(texts)) == len(set(values)):
            break
    return texts
