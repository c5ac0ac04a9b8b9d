"""The column or argument that `effect` sets: where it is, the values that it is set to, and the model with those.

A *setting* is an argument that is a single value, and not a column.
"""

from functools import partial

import numpy as np

from ppl._matching import arguments
from ppl._matching.arguments import Value
from ppl._model import Model
from ppl._utils.arrays import numbers
from ppl._utils.errors import ModelError, brief, quoted, some
from ppl._utils.labels import Labels, as_labels, factorized, in_order, kind_of, positions
from ppl._utils.tables import categories

_GRID_SIZE = 25  # enough to draw a curve with a few bends, and each value costs a pass over the rows and the draws
_FEW_LEVELS = 10  # more than the doses of an experiment usually are, and fewer than the inputs of a curve


class ModelInput:
    """An argument of a model, or a column of a table or dict that it was called with.

    `key` is its name among `arguments.columns_of`, such as df['x']. `values` has no axis if it is a single setting.
    `levels` has its distinct values, in the order of its categories or else sorted. `listed` has its categories if it
    is categorical, and is otherwise None. `keyword` is "of" or "by", for messages.
    """

    def __init__(self, model: Model, name: str, keyword: str) -> None:
        import pandas as pd

        self.name = name
        self.key, column = _find(model, name, keyword)
        self.values = arguments.as_array(column)
        self.is_present = ~np.asarray(pd.isna(self.values))
        if not self.is_present.any():
            raise ModelError(f"{keyword}={name!r} has no value that is not missing; name another column")
        where = f"{keyword}={name!r}"
        present = self.values[self.is_present]
        codes, distinct = factorized(present, where)
        listed = categories(column)
        self.listed = None if listed is None else as_labels(listed, where)
        order = in_order(distinct) if self.listed is None else self.listed
        places = positions(order, distinct)
        self.levels = order[places >= 0]
        first_rows = np.unique(codes, return_index=True)[1]
        codes_of_levels = places[places >= 0]
        rows_of_levels = first_rows[codes_of_levels]
        self._entries = present[rows_of_levels]  # each level, as the column holds it
        self.is_number = self.listed is None and self.levels.dtype.kind in "iuf"
        if self.is_number and self.values.dtype == object:
            self.values = numbers(self.values, where)

    @property
    def is_whole(self) -> bool:
        return self.is_number and bool((self.levels % 1 == 0).all())

    @property
    def is_time(self) -> bool:
        return self.listed is None and kind_of(self.levels) in ("times", "durations", "periods")

    def is_factor(self, takes_any_number: bool) -> bool:
        """Whether its values are labels, and not points on a scale.

        Times never are. Numbers are labels if the body accepts none between them, and they are whole or few.
        """
        if not self.is_number:
            return not self.is_time
        return not takes_any_number and (self.is_whole or len(self.levels) <= _FEW_LEVELS)

    def default_values(self, takes_any_number: bool) -> Labels:
        """The values to set if the user gives none: a factor's levels, or a grid over the range of a number or a time.

        A column of two values, or of a few whole numbers, gives those. The grid is picked from the column's own values
        unless the body takes any number: an exact Gaussian process, for one, takes only those that were fitted.
        """
        levels = self.levels
        if len(levels) < 2:
            raise ModelError(
                f"{self.name!r} has the single value {quoted(levels)[0]}; list those to compare, with at=[…]"
            )
        has_few_values = len(levels) == 2 or (self.is_whole and len(levels) <= _GRID_SIZE)
        if self.is_factor(takes_any_number) or has_few_values:
            return levels
        if takes_any_number:
            finite = levels[np.isfinite(levels)]
            return as_labels(np.linspace(finite[0], finite[-1], _GRID_SIZE), self.name)
        places = np.linspace(0, len(levels) - 1, _GRID_SIZE).round().astype(int)
        return levels[np.unique(places)]

    def checked_values(self, at: object, has_every_level: bool) -> Labels:
        """The user's values, as labels of the column's kind.

        `has_every_level` says that the rows may be the fitted ones, so that the column holds every valid label. A
        mistyped label must be refused here, since a body that tests `arm == "b"` would take it for another arm.
        """
        labels = as_labels([at] if np.isscalar(at) else at, "at")
        if not len(labels) or not labels.is_unique:
            raise ModelError(f"at must list one or more values, each once, not {brief(at)}")
        if kind_of(labels) != kind_of(self.levels):
            raise ModelError(
                f"{self.name!r} has values like {quoted(self.levels)[0]}, but at has {quoted(labels)[0]}; list values "
                "of the column's type"
            )
        if self.is_number:
            if not np.isfinite(labels.to_numpy(float)).all():
                raise ModelError(f"at must hold finite numbers, not {brief(at)}")
            return labels.astype(int) if labels.dtype == bool else labels
        known = self._known_labels(has_every_level)
        if known is None:
            return labels
        places = positions(labels.astype(object) if known.dtype == bool else labels, known)
        if (places < 0).any():
            raise ModelError(
                f"at has {some(quoted(labels[places < 0]))}, but the values of {self.name!r} are "
                f"{some(quoted(known), 20)}; list some of those"
            )
        return known[places]

    def _known_labels(self, has_every_level: bool) -> "Labels | None":
        """The labels that a column other than of numbers can take, or None if only the body can tell."""
        if self.levels.dtype == bool:
            return as_labels([False, True], self.name)
        if self.is_time or (has_every_level and self.values.ndim):
            return self.levels
        return self.listed

    def filled_with(self, label: Labels, where: np.ndarray | bool = True) -> np.ndarray:
        """The column's values, with this one label in every entry or in the flagged ones."""
        (place,) = positions(label, self.levels)
        entry = label.to_numpy() if place < 0 or self.is_number else self._entries[[place]]
        # Whole numbers stay so, since the body may index by them. They are widened, so that none overflows.
        if self.is_number:
            stays_whole = self.values.dtype.kind in "iu" and entry[0] % 1 == 0
            entry = entry.astype(np.int64 if stays_whole else float)
        return np.where(where, entry.reshape(()), self.values)

    def in_model(self, model: Model, values: np.ndarray) -> Model:
        """The model with these values in place of the column's. Its categories are not restored here."""
        return arguments.with_columns(model, {self.key: partial(_held_as, values=values)})


def _find(model: Model, name: str, keyword: str) -> tuple[str, Value]:
    """The one argument or column of this name, and its key."""
    settings = {key: value for key, value in arguments.variables(model).items() if _is_setting(value)}
    inputs = arguments.columns_of(model) | settings
    keys = [key for key in inputs if key == name or key.endswith(f"[{name!r}]")] if isinstance(name, str) else []
    if not keys:
        raise ModelError(
            f"{keyword}={brief(name)} names no argument of the model and no column of its tables; it has "
            f"{some(inputs, 20) or 'none'}"
        )
    if len(keys) > 1:
        raise ModelError(
            f"{keyword}={name!r} could be any of {some(keys)}; pass the data in one table, or write "
            f'{keyword}="{keys[-1]}" for that one alone'
        )
    return keys[0], inputs[keys[0]]


def _is_setting(value: Value) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()


def _held_as(column: Value, values: np.ndarray) -> Value:
    """These values in the same kind of container as `column`. NaN becomes null in a polars column that had nulls."""
    if not values.ndim:
        return values.item() if type(column) in (bool, int, float, str) else values[()]
    made = arguments.like(column, values)
    has_polars_nulls = hasattr(column, "null_count") and column.null_count() and values.dtype.kind == "f"
    return made.fill_nan(None) if has_polars_nulls else made
