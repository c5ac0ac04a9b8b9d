"""The terms `s()` and `te()`: penalised curves and surfaces, in mgcv's notation.

The basis of a smooth starts with its *lines*, which are the functions that have no penalty. Their coefficients are
`name.slope`, and those of the rest `name.weights`. A fit holds the values at the knots in place of both.

"Under a fit" means that the model runs with the levels and constants that a fit has kept, as it does on new rows.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl._fit.fit import SAMPLE
from ppl._formulas.algebra import FormulaVariable
from ppl._formulas.columns import Column, ColumnKind, Value, as_column, as_count, finite_floats
from ppl._formulas.factors import as_factor
from ppl._formulas.names import as_name, restate
from ppl._formulas.priors import Priors
from ppl._formulas.transforms import distinct_texts
from ppl._formulas.variables import Variables, within
from ppl._language.inputs import require_fitted_kind
from ppl._language.kept import fit_keeps, kept, own_site, uses_earlier_fit
from ppl._spline.bases import MAX_KNOTS, SmoothBasis, curve_basis, cyclic_basis, surface_basis, tensor_basis
from ppl._spline.statement import penalised
from ppl._utils.arrays import Tensor, dates, positions_in_space
from ppl._utils.errors import ModelError

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

# mgcv's default counts of knots: for a curve, for a surface, and for each input of te().
_CURVE_SIZE = 10
_SURFACE_SIZE = 30
_MARGIN_SIZE = 5
_MICROSECONDS_A_DAY = 86_400e6
_LABEL_DIGITS = 10  # of a knot, so that 0.30000000000000004 reads as 0.3
_REMEDIES_BY_BASIS: dict[Value, str] = {
    "re": "write a group term, as in (1 | g) or (0 + x | g)",
    "fs": "write (1 | g) + s(x, by=g)",
    "cc": "give the period, as in s(day, period=365)",
    "cp": "give the period, as in s(day, period=365)",
}


class SmoothTerm(NamedTuple):
    """The arguments of a call of `s()` or `te()`, once they are checked."""

    inputs: list[Column]
    sizes: list[int]  # one for each input of a tensor product, and otherwise one in all
    by: Column | None
    period: float | None = None


def _s(
    *inputs: Value, by: Value = None, size: Value = None, k: Value = None, period: Value = None, bs: Value = "tp"
) -> SmoothTerm:
    """`s(x)` for a curve, or `s(x, z)` for a surface."""
    if len(inputs) not in (1, 2):
        raise ModelError("s() takes one column for a curve, or two for a surface; for three write te(x, z, w)")
    is_curve = len(inputs) == 1
    valid_period = period if isinstance(period, int | float) and 0 < period < np.inf else None
    if period is not None and not (is_curve and valid_period):
        raise ModelError("period must be one positive number, in days for dates, and is for a curve of one column")
    # In one dimension a thin plate spline is a cubic one.
    allowed_bases = ("tp", "cr") if period is None else ("tp", "cc")
    if bs not in allowed_bases:
        remedy = _REMEDIES_BY_BASIS.get(bs, "leave it out, for a cubic or thin plate spline")
        raise ModelError(f"there is no such basis as this bs=; {remedy}")
    count = _size(size, k, _CURVE_SIZE if is_curve else _SURFACE_SIZE)
    least = 3 if is_curve else 4  # one more than a line or a plane has coefficients
    sizes = [as_count(count, "size", least, MAX_KNOTS)]
    return SmoothTerm(list(map(as_column, inputs)), sizes, None if by is None else as_column(by), valid_period)


def _te(*inputs: Value, by: Value = None, size: Value = None, k: Value = None, bs: Value = "cr") -> SmoothTerm:
    """`te(x, z)` for a tensor product of curves."""
    given = _size(size, k, _MARGIN_SIZE)
    counts: tuple[Value, ...] = given if isinstance(given, tuple) else (given,) * len(inputs)
    if not inputs or len(counts) != len(inputs):
        raise ModelError("te() takes some columns, and one size for all or one for each, as in te(x, z, k=c(5, 8))")
    if bs not in ("cr", "tp"):
        raise ModelError("te() has cubic splines alone; leave out bs=")
    sizes = [as_count(count, "size", 3, MAX_KNOTS) for count in counts]
    if math.prod(sizes) > MAX_KNOTS:
        raise ModelError(f"its sizes multiply to {math.prod(sizes):,} knots, and the limit is {MAX_KNOTS}; lower them")
    return SmoothTerm(list(map(as_column, inputs)), sizes, None if by is None else as_column(by))


def _size(size: Value, k: Value, default: int) -> Value:
    """The count of knots, which mgcv calls `k`."""
    if size is not None and k is not None:
        raise ModelError("size= and k= are the same thing; give one")
    return next(each for each in (size, k, default) if each is not None)


def smooth(variable: FormulaVariable, variables: Variables, priors: Priors, main_effects: Collection[str]) -> Tensor:
    """Declare a smooth's parameters, and return what it adds to each row.

    A numeric `by=` multiplies the curve, and a factor gives a curve for each level. `main_effects` has the labels of
    the formula's fixed terms of one variable.
    """
    name = as_name(f"{variables.name}.{variable.label}")
    with within(variable):
        term = variables.call(_te if variable.function == "te" else _s, variable.node)
        basis = _basis(name, term)
        labels = None
        if term.by is not None and _is_multiplier(name, term.by):
            basis = _multiplied(name, basis, term.by, has_constant=term.by.name not in main_effects)
        elif term.by is not None:
            labels = as_factor(term.by).values
        dim = as_name(term.by.name) if term.by and term.by.name else f"{name}.by"
        wiggliness = priors.of(f"{variable.label}.wiggliness")
        by_row = penalised(name, basis, priors.scale, by=labels, dim=dim, wiggliness=wiggliness)
    _report_values(name, basis, _knot_labels(basis.knots, term.inputs), () if labels is None else (dim,))
    return by_row


def _basis(name: str, term: SmoothTerm) -> SmoothBasis:
    """The basis functions of a smooth, at the rows and at its knots."""
    x = np.column_stack([_positions(column) for column in term.inputs])
    for place, column in enumerate(term.inputs):
        input_name = name if len(term.inputs) == 1 else f"{name}.{place + 1}"
        require_fitted_kind(input_name, column.values, column.where)
    if len(term.sizes) > 1:
        return tensor_basis(name, x, term.sizes)
    if len(term.inputs) > 1:
        return surface_basis(name, x, term.sizes[0])
    if term.period is None:
        return curve_basis(name, x[:, 0], term.sizes[0])
    return cyclic_basis(name, x[:, 0], term.sizes[0], term.period)


def _positions(column: Column) -> np.ndarray:
    """An input as numbers. Dates and durations count in days."""
    if column.kind is ColumnKind.LABELS:
        raise ModelError(f"{column.where} is a factor; write s(x, by=g) for a curve for each level, or (1 | g)")
    if column.kind is ColumnKind.TIMES:
        return positions_in_space(column.values, column.where)
    return finite_floats(column)


def _is_multiplier(name: str, by: Column) -> bool:
    """Whether `by` multiplies the curve, as numbers do, or is a factor. Under a fit, the fit's choice holds."""
    if uses_earlier_fit():
        return fit_keeps(f"{name}.by_size")
    return by.kind not in (ColumnKind.LABELS, ColumnKind.FLAGS)


def _multiplied(name: str, basis: SmoothBasis, by: Column, has_constant: bool) -> SmoothBasis:
    """The basis of z f(x), where z is `by` over its root mean square.

    With `has_constant`, f gains a constant function, as in mgcv. It must not if `by` is also a fixed term of the
    formula, since z times a constant would repeat that term.
    """
    multiplier = finite_floats(by)
    size = kept(f"{name}.by_size", lambda: np.sqrt(np.mean(multiplier**2)))
    if not size > 0:
        raise ModelError(f"{by.where} is 0 in every row; leave the term out")
    features = basis.features
    at_knots = basis.at_knots
    if has_constant:
        features = np.insert(features, 0, 1, axis=1)
        at_knots = np.insert(at_knots, 0, 1, axis=1)
    return basis._replace(
        features=features * (multiplier / size)[:, None],
        at_knots=at_knots / size,
        line_count=basis.line_count + has_constant,
    )


def _knot_labels(knots: np.ndarray, inputs: list[Column]) -> np.ndarray:
    """The label of each knot: a number or a time for a curve, and text such as "1.5, 20" for a surface."""
    columns = []
    for days_or_numbers, column in zip(knots.T, inputs, strict=True):
        if column.kind is ColumnKind.TIMES and dates(column.values) is not None:
            columns.append(np.round(days_or_numbers * _MICROSECONDS_A_DAY).astype("M8[us]"))
        else:
            columns.append(np.array(distinct_texts(days_or_numbers, _LABEL_DIGITS), float))
    if len(columns) == 1:
        return columns[0]
    texts = [
        np.datetime_as_string(each, "m") if each.dtype.kind == "M" else distinct_texts(each, 5) for each in columns
    ]
    return np.array([", ".join(knot) for knot in zip(*texts, strict=True)])


def _report_values(name: str, basis: SmoothBasis, knots: np.ndarray, by_dims: tuple[str, ...]) -> None:
    """Have the fit hold a smooth as its values at the knots, in place of the coefficients of its basis."""
    slope_site = own_site(f"{name}.slope").name if basis.line_count else None
    weights_site = own_site(f"{name}.weights").name
    prefix = weights_site.removesuffix(".weights")

    def report(draws: "Dataset") -> dict[str, "DataArray"]:
        """The values at the knots, from the draws of the coefficients."""
        import xarray

        if slope_site and slope_site not in draws:
            return {}
        coefficients = draws[weights_site].values
        if slope_site:
            slopes = draws[slope_site].values.reshape(*coefficients.shape[:-1], basis.line_count)
            coefficients = np.concatenate([slopes, coefficients], -1)
        dims = (*SAMPLE, *by_dims, f"{prefix}.knot")
        return {f"{prefix}.values": xarray.DataArray(coefficients @ basis.at_knots.T, {dims[-1]: knots}, dims)}

    def recover(functions: int | slice, values: np.ndarray) -> np.ndarray:
        """The coefficients of these basis functions, from the values at the knots."""
        if values.shape[-1] != len(knots):
            raise ModelError(f"{prefix}.values must have a value for each of its {len(knots)} knots")
        to_weights = np.linalg.pinv(basis.at_knots)[functions]
        return values @ to_weights.T

    restate(f"{name}.weights", [f"{name}.values"], partial(recover, slice(basis.line_count, None)), report)
    if slope_site:
        lines = 0 if basis.line_count == 1 else slice(basis.line_count)
        restate(f"{name}.slope", [f"{name}.values"], partial(recover, lines))
