"""Find out whether a distribution reads an outcome that is missing, as a lag does from the second step of a forecast.

The gaps among the model's arguments are filled, and then given other values. A *cell* is one value of a column, and a
*move* gives, for each cell, the cell whose value it takes.
"""

from functools import partial
from numbers import Real

import numpy as np

from ppl._leaks.columns import MovableColumn, last_entries
from ppl._leaks.shuffling import Changes, Shuffler
from ppl._matching import arguments
from ppl._matching.probing import covers
from ppl._model import Model
from ppl._utils.warnings import warnings_ignored

_FILLS = 5  # a column's least value, its greatest and three between; a judgement, to cross a threshold or a band
_UNSORTABLE = ("mixed", "mixed-integer", "unknown-array")  # as pandas calls a column of lists or other objects


def reads_gaps(model: Model, name: str, old_gaps: np.ndarray) -> bool:
    """Whether an outcome's distribution changes with the values in its gaps, other than those that `old_gaps` flags.

    Other columns may have gaps too, as an imputed predictor does. Those are told apart by not changing the outcome.
    """
    columns = arguments.columns_of(model)
    gaps = {column: _new_gaps(values, old_gaps) for column, values in columns.items()}
    gaps = {column: flags for column, flags in gaps.items() if flags.any()}
    if not gaps:
        return False
    try:
        with warnings_ignored():
            fills = {column: partial(_filled, gaps=flags) for column, flags in gaps.items()}
            shuffler = Shuffler(arguments.with_columns(model, fills), [name])
    except Exception:  # the body failed, and a test that could not run has not passed
        return True
    refills = {column: _refills(shuffler.columns[column], flags) for column, flags in gaps.items()}
    together = (dict(zip(refills, moves, strict=True)) for moves in zip(*refills.values(), strict=True))
    if not any(map(_may_be_read, map(shuffler.trial, together))):
        return False
    for column, moves in refills.items():
        trials = [shuffler.trial({column: move}) for move in moves]
        may_make_outcome = any(changes is None or changes.values.any() for changes in trials)
        if may_make_outcome and any(map(_may_be_read, trials)):
            return True
    return False


def _may_be_read(changes: Changes | None) -> bool:
    """Whether a trial changed the distribution, or could not run."""
    return changes is None or bool(changes.readers.any())


def _new_gaps(column: object, old_gaps: np.ndarray) -> np.ndarray:
    """Flags for a column's missing cells, less any that line up with `old_gaps` or come before the outcome starts."""
    import pandas as pd

    values = arguments.as_array(column)
    is_missing = pd.isna(values)
    if is_missing.any() and pd.api.types.infer_dtype(values[~is_missing]) in _UNSORTABLE:
        return np.zeros_like(is_missing)
    if not covers(values.shape, old_gaps.shape):
        return is_missing
    is_new = np.zeros_like(is_missing)
    is_new[last_entries(old_gaps.shape)] = ~old_gaps
    return is_missing & is_new


def _filled(column: object, gaps: np.ndarray) -> object:
    """A column with its own values in these gaps. Numbers that are all alike, or all missing, get greater ones."""
    import pandas as pd

    values = arguments.as_array(column).copy()
    fills = pd.unique(values[~pd.isna(values)])
    if len(fills) < 2 and values.dtype.kind in "fO" and all(isinstance(each, Real) for each in fills):
        fills = max(fills, default=0) + 1.0 + np.arange(gaps.sum())
    values[gaps] = np.resize(fills, gaps.sum())
    return arguments.like(column, values)


def _refills(column: MovableColumn, gaps: np.ndarray) -> list[np.ndarray]:
    """`_FILLS` moves, each of which gives all these filled cells one value, from the column's least to its greatest."""
    _, firsts = np.unique(column.values[column.cells], return_index=True)
    spread = np.linspace(0, len(firsts) - 1, _FILLS).round().astype(int)
    staying = np.arange(column.values.size)
    return [np.where(gaps.ravel(), source, staying) for source in column.cells[firsts[spread]]]
