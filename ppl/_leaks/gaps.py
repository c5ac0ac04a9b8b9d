"""Find out whether a distribution reads an outcome that is missing, as a lag does from the second step of a forecast.

The gaps among the model's arguments are filled, and then given other values. A *cell* is one value of a column, and a
*move* gives, for each cell, the cell whose value it takes.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ppl._fit.replaying import Arrays
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._leaks.columns import MovableColumn, last_entries
from ppl._leaks.shuffling import Changes, Shuffler
from ppl._matching import arguments
from ppl._matching.probing import covers
from ppl._model import Model
from ppl._utils.warnings import warnings_ignored

_FILLS = 5  # a column's least value, its greatest and three between; a judgement, to cross a threshold or a band
_UNSORTABLE = ("mixed", "mixed-integer", "unknown-array")  # as pandas calls a column of lists or other objects


def outcome_with_read_gaps(model: Model, layout: Layout, readers: Sequence[str], new_gaps: Arrays) -> str | None:
    """The first outcome whose new gaps, which are flagged by name, decide the distribution of any of the readers.

    Other columns may have gaps too. Those are told apart by not changing an outcome. What `observe` returns is held
    fixed, since in a prediction that has draws in its gaps and may be read. A test that cannot run has not passed.
    """
    sites = [layout.sites[name] for name in new_gaps]
    old_gaps = [site.absent & ~new_gaps[site.name] for site in sites]
    cells = {name: _new_missing_cells(column, old_gaps) for name, column in arguments.columns_of(model).items()}
    cells = {name: flags for name, flags in cells.items() if flags.any()}
    if not cells:
        return None
    fills = {name: partial(_filled, gaps=flags) for name, flags in cells.items()}
    returned = {site.name: _with_ones_in_gaps(site, layout) for site in sites}
    watched = list(dict.fromkeys([*new_gaps, *readers]))
    try:
        with warnings_ignored():
            shuffler = Shuffler(arguments.with_columns(model, fills), watched, returned=returned)
    except Exception:  # the body failed
        return watched[0]
    is_of_reader = np.concatenate([np.full(site.shape, site.name in readers).ravel() for site in shuffler.sites])

    def may_be_read(changes: Changes | None) -> bool:
        return changes is None or bool(changes.readers[is_of_reader].any())

    refills = {name: _refills(shuffler.columns[name], flags) for name, flags in cells.items()}
    together = (dict(zip(refills, moves, strict=True)) for moves in zip(*refills.values(), strict=True))
    if not any(map(may_be_read, map(shuffler.trial, together))):
        return None
    for name, moves in refills.items():
        trials = [shuffler.trial({name: move}) for move in moves]
        changed = [watched[0] if changes is None else changes.outcome for changes in trials]
        if any(changed) and any(map(may_be_read, trials)):
            return next(filter(None, changed))
    return None


def _with_ones_in_gaps(site: Site, layout: Layout) -> np.ndarray:
    """An outcome's values, as whole numbers if it is discrete."""
    values = np.nan_to_num(site.value, nan=1)
    return values.astype(int) if site.name in layout.discrete else values


def _new_missing_cells(column: object, old_gaps: list[np.ndarray]) -> np.ndarray:
    """Flags for a column's missing cells, less any that line up with an outcome's old gaps or precede every outcome.

    An outcome of half the column's size or less may be any group of its rows, so that one is not lined up.
    """
    import pandas as pd

    values = arguments.as_array(column)
    is_missing = pd.isna(values)
    if is_missing.any() and pd.api.types.infer_dtype(values[~is_missing]) in _UNSORTABLE:
        return np.zeros_like(is_missing)
    lined_up = [flags for flags in old_gaps if covers(values.shape, flags.shape) and 2 * flags.size > values.size]
    is_in_outcome = np.full(values.shape, not lined_up)
    for flags in lined_up:
        is_in_outcome[last_entries(flags.shape)] = True
        is_missing[last_entries(flags.shape)] &= ~flags
    return is_missing & is_in_outcome


def _filled(column: object, gaps: np.ndarray) -> object:
    """A column with its own values in these gaps; or, if it has too few to vary, with both flags or greater numbers."""
    import pandas as pd

    values = arguments.as_array(column).copy()
    fills = pd.unique(values[~pd.isna(values)])
    kind = pd.api.types.infer_dtype(fills)
    if kind == "boolean":
        fills = np.array([False, True])
    elif len(fills) < 2 and values.dtype.kind in "fO" and kind in ("empty", "integer", "floating"):
        fills = max(fills, default=0) + 1.0 + np.arange(gaps.sum())
    values[gaps] = np.resize(fills, gaps.sum())
    return arguments.like(column, values)


def _refills(column: MovableColumn, gaps: np.ndarray) -> list[np.ndarray]:
    """`_FILLS` moves, each of which gives all these filled cells one value, from the column's least to its greatest."""
    _, firsts = np.unique(column.values[column.cells], return_index=True)
    spread = np.linspace(0, len(firsts) - 1, _FILLS).round().astype(int)
    staying = np.arange(column.values.size)
    return [np.where(gaps.ravel(), source, staying) for source in column.cells[firsts[spread]]]
