"""The value of each variable of a formula, by a small interpreter of its expressions.

A *variable* is a column, or an expression of columns such as `log(x)`. A *flag* is a boolean. "Under a fit" means that
the model runs with the levels and constants that a fit has kept, as it does on new rows.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._formulas import factors
from ppl._formulas.algebra import FormulaVariable
from ppl._formulas.columns import (
    Column,
    ColumnKind,
    Native,
    TableColumns,
    Value,
    as_column,
    as_floats,
    as_value,
    finite_floats,
    in_precision_of,
    listed_floats,
)
from ppl._formulas.factors import Levels
from ppl._formulas.functions import (
    CONSTANTS,
    CONTRASTS,
    FUNCTIONS,
    LEARNING_FUNCTIONS,
    OPERATORS,
    Function,
    Result,
    called,
    elementwise,
    is_textual,
    unknown_function,
)
from ppl._formulas.names import as_name
from ppl._formulas.transforms import Learnt
from ppl._language import checks
from ppl._language.interpreter import current
from ppl._language.kept import fit_keeps, fitted_labels, kept, uses_earlier_fit
from ppl._utils.errors import ModelError
from ppl._utils.labels import factorized


class ImputedColumn(NamedTuple):
    """A predictor whose gaps are unknowns."""

    values: Array
    stand_in: np.ndarray  # with the mean in its gaps, for the default priors


Predictor = np.ndarray | Levels | ImputedColumn  # an array is by row, and by column if it has several


@contextmanager
def within(variable: FormulaVariable) -> Iterator[None]:
    """A context that puts this variable's name before the message of a `ModelError`, and silences NumPy's warnings.

    The message about a plain column is left alone, since it names that column already.
    """
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused where it is used
            yield
    except ModelError as error:
        if not isinstance(variable.node, ast.Name):
            error.args = (f"in {variable.where}: {error}",)
        raise


class Variables:
    """Works out the variables of the formula `name` from a table."""

    def __init__(self, name: str, table: Native) -> None:
        self.name = name
        self._columns = TableColumns(table)
        self.rows = self._columns.rows
        self._predictors: dict[FormulaVariable, Predictor] = {}
        self._is_column_by_name: dict[str, bool] = {}
        learnt = Learnt(name)
        self._functions: dict[str, Function] = {
            **FUNCTIONS,
            **{key: partial(function, learnt) for key, function in LEARNING_FUNCTIONS.items()},
            "as.numeric": self._as_numeric,
            "as.integer": self._as_integer,
        }

    def predictor(self, variable: FormulaVariable) -> Predictor:
        """A variable's value for a design matrix: numbers, a factor or an imputed column. It is worked out once."""
        if variable not in self._predictors:
            with within(variable):
                column = as_column(self._value(variable.node))
                self._predictors[variable] = self._as_predictor(variable, column)
        return self._predictors[variable]

    def labels(self, variable: FormulaVariable) -> Native:
        """A variable as the labels of groups."""
        with within(variable):
            column = factors.as_factor(self._value(variable.node))
            factorized(column.values, column.where)  # so that a missing label is refused by the column's name
        return column.values

    def call(self, function: Callable[..., Result], node: ast.expr) -> Result:
        """Apply `function` to the values of a call's arguments. R's `include.lowest=` becomes `include_lowest=`."""
        assert isinstance(node, ast.Call)
        arguments = [self._value(argument) for argument in node.args]
        keywords = {str(each.arg).replace(".", "_").lower(): self._value(each.value) for each in node.keywords}
        if len(keywords) < len(node.keywords):
            raise ModelError("an argument is given twice")
        return called(ast.unparse(node.func), function, arguments, keywords)

    def _as_predictor(self, variable: FormulaVariable, column: Column) -> Predictor:
        """A column as a factor, as numbers or as an imputed predictor.

        Flags are fitted as a factor. Under a fit, flags or numbers are a factor only if the variable was fitted as one.
        """
        dimension = as_name(f"{self.name}.{variable.label}.level")
        if column.kind is ColumnKind.UNKNOWNS:
            return _imputed(column)
        is_new_factor = column.kind is ColumnKind.FLAGS and not uses_earlier_fit()
        if column.kind is ColumnKind.LABELS or is_new_factor or fitted_labels(dimension) is not None:
            return factors.levels_of(column, dimension, column.where)
        if column.name is None:  # a calculated value, which may have several columns, as that of poly() has
            return checks.complete(column.values.astype(float), column.where)
        return as_floats(column)

    def _value(self, node: ast.expr) -> Value:
        """The value of an expression."""
        match node:
            case ast.Constant(bool() | int() | float() | str() | None as literal):
                return literal
            case ast.Name(name):
                return self._named(name)
            case ast.Call(ast.Name(name)):
                if name not in self._functions:
                    raise unknown_function(name)
                return self.call(self._functions[name], node)
            case ast.UnaryOp(operator, operand):
                return elementwise(OPERATORS[type(operator)], self._value(operand))
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return elementwise(OPERATORS[type(operator)], self._value(left), self._value(right))
            case ast.Compare(left, [ast.In()], [right]):
                return _is_in(as_column(self._value(left)), self._value(right))
            case ast.Compare(left, [comparison], [right]):
                return self._compared(comparison, self._value(left), self._value(right))
        raise ModelError(": and || cannot stand inside a function; write c(1, 2, 3) for a range, and | for or")

    def _named(self, name: str) -> Value:
        """The column of this name, or else a constant such as `pi`.

        A column that was fitted as an ordered category is taken as labels, even if the new rows hold numbers.
        """
        if name in CONSTANTS and not self._means_a_column(name):
            return CONSTANTS[name]
        if name not in self._columns and name in CONTRASTS:
            raise ModelError(f"the data has no column {name!r}; for those contrasts, {CONTRASTS[name]}")
        was_ordered = fitted_labels(factors.order_dimension(self.name, name)) is not None
        return factors.as_factor(self._columns[name]) if was_ordered else self._columns[name]

    def _means_a_column(self, name: str) -> bool:
        """Whether the name of a constant, such as `T`, stands for a column of the table.

        The fit keeps the answer, so the name means the same for new rows whatever columns they have.
        """
        if name not in self._is_column_by_name:
            site = f"{self.name}.{name}.is_column"
            is_column = name in self._columns
            if not uses_earlier_fit() or fit_keeps(site):  # a stored fit may lack the site
                is_column = bool(kept(site, lambda: float(name in self._columns)))
            self._is_column_by_name[name] = is_column
        return self._is_column_by_name[name]

    def _compared(self, comparison: ast.cmpop, left: Value, right: Value) -> Value:
        """The flags of a comparison. Only the labels of an ordered category can be less or greater."""
        compare = OPERATORS[type(comparison)]
        labelled = [each for each in (left, right) if isinstance(each, Column) and each.kind is ColumnKind.LABELS]
        if not labelled:
            return elementwise(compare, _rounded_like(right, left), _rounded_like(left, right))
        column = labelled[0]
        other = right if column is left else left
        if isinstance(other, tuple):
            raise ModelError('to compare with several labels, write f %in% c("a", "b")')
        if not isinstance(comparison, ast.Eq | ast.NotEq):
            order = factors.order_of(column, self.name)
            return as_value(compare(factors.ranks_in(order, left), factors.ranks_in(order, right)))
        if isinstance(other, Column):
            is_equal = factors.are_equal(column, factors.as_factor(other))
        else:
            is_equal = factors.is_among(column, (other,))
        return as_value(is_equal if isinstance(comparison, ast.Eq) else ~is_equal)

    def _as_numeric(self, x: Value) -> Value:
        """`as.numeric(x)`. As in R, an ordered category gives its ranks, counted from 1."""
        if is_textual(x):
            order = factors.order_of(as_column(x), self.name)
            return as_value(factors.ranks_in(order, x) + 1.0)
        return as_value(as_floats(x))

    def _as_integer(self, x: Value) -> Value:
        """`as.integer(x)`, which rounds towards 0."""
        return elementwise(np.trunc, self._as_numeric(x))


def _rounded_like(other: Value, value: Value) -> Value:
    """`value`, rounded to the precision of the column `other` if it is a single float, and otherwise unchanged."""
    return float(in_precision_of(other, as_floats(value))) if isinstance(value, float) else value


def _is_in(column: Column, wanted: Value) -> Value:
    """`column %in% wanted`: whether each row has one of these labels or numbers."""
    if isinstance(wanted, Column):
        raise ModelError('%in% needs a list on its right, as in f %in% c("a", "b")')
    if column.kind is ColumnKind.LABELS:
        return as_value(factors.is_among(column, wanted if isinstance(wanted, tuple) else (wanted,)))
    floats = finite_floats(column)
    listed = listed_floats(wanted, "what numbers are compared with")
    return as_value(np.isin(floats, in_precision_of(column, listed)))


def _imputed(column: Column) -> ImputedColumn:
    """A column that depends on parameters, with its stand-in: the observed entries, and their mean in the gaps.

    The observed entries are found through the `observe` statement that returned the column, so any other column is
    refused. Under a fit the priors are already set, and zeros serve as the stand-in.
    """
    if uses_earlier_fit():
        return ImputedColumn(jnp.asarray(column.values), np.zeros(len(column.values)))
    run = current("terms")
    for site in run.of_kind("observe"):
        if site.completed is column.values and not site.absent.all():
            observed = np.asarray(run.handler.known(site.name, site.value))  # a simulation puts a draw in the site
            return ImputedColumn(column.values, np.where(site.absent, observed[~site.absent].mean(), observed))
    raise ModelError(
        f"{column.where} depends on a parameter, and a formula reads only data or what ppl.observe(…, impute=True) "
        'returns for a column with some values; add its term yourself: ppl.terms(…) + ppl.param("slope", prior) * x'
    )
