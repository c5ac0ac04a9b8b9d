"""The values of a formula's variables in a table. Whatever is worked out from all the rows is a `constant`."""

import ast
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from ppl._arrays import dates, is_traced, numbers
from ppl._errors import ModelError, at, brief, first, quoted, some, whole_number
from ppl._formulas.parsing import is_column, label
from ppl._labels import Labels, as_labels, categories, factorized, in_order, positions
from ppl._model import checks
from ppl._model.interpreter import current
from ppl._model.statements import constant, dim


class Classes(NamedTuple):
    """What `C` makes: a column that is to be taken as labels."""

    column: Any
    reference: Any = None


class Smooth(NamedTuple):
    """What `s` makes."""

    x: Any
    by: Any
    size: int


class Levels(NamedTuple):
    """A categorical variable. Its first label is the reference."""

    codes: np.ndarray
    labels: Labels


def as_name(text: str) -> str:
    """Text as the name of a site or a dimension, which a netCDF file could not hold with a slash."""
    return f"{text}_" if text in ("chain", "draw") else text.replace("/", "_")


class Variables:
    """`name` is that of the statement. Its errors do not say which statement that is."""

    def __init__(self, name: str, table: Any) -> None:
        frame = None if isinstance(table, Mapping) else getattr(table, "columns", None)
        if not isinstance(table, Mapping) and (frame is None or not hasattr(table, "shape")):
            raise ModelError(f"the data must be a pandas or polars DataFrame, or a dict of columns, not {brief(table)}")
        self._name, self._table, self._keys = name, table, list(table if frame is None else frame)
        self._values: dict[str, Any] = {}
        self._constants, self._read = 0, dict[int, tuple[str, Any]]()
        given = (len(column) for column in table.values() if np.ndim(column)) if frame is None else iter([len(table)])
        self.rows = next(given, 0)

    def _column(self, name: str) -> Any:
        keys = [key for key in self._keys if str(key) == name]
        if len(keys) != 1:
            problem = "has several columns named" if keys else "has no column"
            raise ModelError(f"the data {problem} {name!r}; its columns are {some(map(repr, self._keys), 20)}")
        column = self._table[keys[0]]
        if is_traced(column):
            raise ModelError(
                f"the column {name!r} depends on a parameter, as an imputed one does, and a formula reads only data; "
                'add its term yourself: ppl.terms(…) + ppl.param("slope", prior) * x'
            )
        if np.shape(column) != (self.rows,):
            raise ModelError(f"the column {name!r} has shape {np.shape(column)}, but the data has {self.rows} rows")
        return column

    def _is_numeric(self, column: Any) -> bool:
        import pandas as pd

        series = nw.from_native(column, series_only=True, pass_through=True)
        if isinstance(series, nw.Series) and series.dtype != nw.Object:
            return series.dtype.is_numeric()
        kind = pd.api.types.infer_dtype(np.ravel(column) if isinstance(column, np.ndarray) else list(column))
        return kind in ("integer", "floating", "mixed-integer-float", "decimal", "empty")

    def _in_expression(self, name: str) -> Any:
        """A column as an expression sees it. Whole numbers are floats, so that a power cannot overflow."""
        column, where = self._column(name), f"the column {name!r}"
        if self._is_numeric(column):
            value = checks.complete(numbers(column, where), where).astype(float)
        else:
            value = as_labels(column, where).to_numpy()
        self._read[id(value)] = name, value
        return value

    def source(self, value: Any) -> tuple[str | None, Any]:
        """The name and the column itself, if an expression has passed a column on unchanged."""
        name = self._read.get(id(value), (None,))[0]
        return name, value if name is None else self._column(name)

    def evaluated(self, variable: str) -> Any:
        if is_column(variable):
            return self._column(label(variable))
        functions = _FUNCTIONS | {"scale": self._scale, "center": self._center, "poly": self._poly}
        tree, names = ast.parse(variable, mode="eval"), dict[str, Any](np=np)
        called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
        try:
            for node in (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id != "np"):
                if node not in called:
                    names[node.id] = self._in_expression(label(node.id))
                elif node.id not in functions:
                    raise ModelError(f"there is no function {node.id!r}; use one of NumPy's, or {some(functions, 20)}")
                else:  # a column may have the name of a function
                    names[f"{node.id}()"], node.id = functions[node.id], f"{node.id}()"
            with np.errstate(all="ignore"):
                return eval(compile(tree, "<formula>", "eval"), names)
        except Exception as error:
            raise ModelError(f"in the term {label(variable)!r}: {error}") from error

    def labels(self, variable: str) -> Any:
        """A variable as a column of labels, whatever its type."""
        value = self.evaluated(variable)
        column = self.source(value.column if isinstance(value, Classes) else value)[1]
        factorized(column, _where(variable))
        return column

    def numbers(self, variable: str, value: Any) -> np.ndarray:
        """By row, and by column if it has several."""
        array = checks.complete(numbers(value, _where(variable)), _where(variable)).astype(float, copy=False)
        if array.shape[:1] != (self.rows,) or array.ndim > 2:
            raise ModelError(f"{_where(variable)} has shape {array.shape}, but the data has {self.rows} rows")
        return array

    def __getitem__(self, variable: str) -> np.ndarray | Levels:
        if variable not in self._values:
            value = self.evaluated(variable)
            is_fitted_as_levels = self._fitted_labels(variable) is not None
            if isinstance(value, Classes) or is_fitted_as_levels or not (self._is_numeric(value) or _is_dated(value)):
                self._values[variable] = self._levels(variable, value if isinstance(value, Classes) else Classes(value))
            else:
                self._values[variable] = self.numbers(variable, value)
        return self._values[variable]

    def _dimension(self, variable: str) -> str:
        return as_name(f"{self._name}.{label(variable)}.level")

    def _fitted_labels(self, variable: str) -> "Labels | None":
        return fitted_labels(self._dimension(variable))

    def _levels(self, variable: str, classes: Classes) -> Levels:
        column, where = self.source(classes.column)[1], _where(variable)
        rows, distinct = factorized(column, where)
        if (labels := self._fitted_labels(variable)) is None:
            if current("terms").frozen is not None:
                raise ModelError(
                    f"{where} holds labels, such as {quoted(distinct)[0]}, but it was not fitted as a factor"
                )
            checks.check_distinct_labels(distinct, label(variable))
            labels = _in_their_order(distinct, categories(column), classes.reference, where)
        codes = positions(distinct, labels, where)[rows]
        if (codes < 0).any():
            raise ModelError(
                f"{where} has the level {quoted(distinct[rows[codes < 0]])[0]}{at(first(codes < 0))}, which was not "
                f"fitted; use one of {some(quoted(labels))}. Only a group term, (1 | g), can take new levels"
            )
        dim(self._dimension(variable), labels)
        return Levels(codes, labels)

    def _kept(self, kind: str, value: Callable[[], Any]) -> np.ndarray:
        self._constants += 1
        return kept(f"{self._name}.{kind}_{self._constants}", value)

    def _center(self, x: np.ndarray) -> np.ndarray:
        return x - self._kept("center", lambda: x.mean(0))

    def _scale(self, x: np.ndarray) -> np.ndarray:
        sd = self._kept("scale", lambda: x.std(0, ddof=1))
        if not np.all(sd > 0):
            raise ModelError("it is the same in every row, so it cannot be scaled; leave it out")
        return self._center(x) / sd

    def _poly(self, x: np.ndarray, degree: int = 1, raw: bool = False) -> np.ndarray:
        """Orthogonal polynomials, as R has them."""
        from formulaic.transforms import poly

        degree, state = whole_number("the degree", degree, 1), dict[str, dict[int, float]]()
        if raw:
            return x[:, None] ** np.arange(1, degree + 1)
        if current("terms").frozen is None and len(np.unique(x)) <= degree:
            raise ModelError("its degree must be less than the number of distinct values")
        poly(x, degree, _state=state)
        for key, own in state.items():
            state[key] = dict(enumerate(self._kept(f"poly_{key}", partial(_in_order_of_keys, own))))
        return np.asarray(poly(x, degree, _state=state).__wrapped__)


def _in_order_of_keys(values: Mapping[int, float]) -> list[float]:
    return [values[key] for key in sorted(values)]


def kept(name: str, value: Callable[[], Any]) -> np.ndarray:
    """A `constant`, which is worked out only when it is fitted."""
    return constant(name, value() if current("terms").frozen is None else 0)


def fitted_labels(name: str) -> "Labels | None":
    """The labels that a dimension has in the fit, if the body runs under one."""
    run = current("terms")
    return None if run.frozen is None else run.frozen.labels.get(name)


def _is_dated(value: Any) -> bool:
    return dates(value) is not None


def _where(variable: str) -> str:
    return f"the {'column' if is_column(variable) else 'term'} {label(variable)!r}"


def _in_their_order(distinct: Labels, listed: Any, reference: Any, where: str) -> Labels:
    """The levels that some row has, with the reference first."""
    labels = in_order(distinct) if listed is None else as_labels(listed, where)
    labels = labels[positions(labels, distinct) >= 0]
    if reference is None:
        return labels
    (place,) = positions(as_labels([reference], where), labels)
    if place < 0:
        raise ModelError(f"{where} has no level {reference!r}; its levels are {some(quoted(labels))}")
    return labels[[place, *np.delete(np.arange(len(labels)), place)]]


_FUNCTIONS: dict[str, Any] = {
    "C": Classes,
    "factor": lambda x: Classes(x),  # R's second argument is not a reference
    "I": lambda x: x,
    "offset": lambda x: x,
    "s": lambda x, by=None, size=10: Smooth(x, by, size),
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")},
}
