"""The test of leaks: a held-out row's score may read nothing that was worked out from a held-out outcome.

The outcomes are shuffled where they come in, among the model's arguments, and the body is run again to see whose
distribution changes. A shuffle keeps the mean and the spread of all the outcomes, so those may set a scale.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ppl._leaks.shuffling import Changes, Shuffler
from ppl._leaks.splits import TRIALS, Split
from ppl._model import Model
from ppl._utils.errors import ModelError

_MAX_SUSPECTS = 8  # columns that are examined for one outcome; those of a wide table are all read alike


def check_no_leak(model: Model, split: Split, where: str) -> None:
    """Refuse a model whose scores, under this way of holding rows out, would read what is held out."""
    leak = first_leak(model, split)
    if leak:
        raise ModelError(f"{where}: {leak}")


def first_leak(model: Model, split: Split) -> str | None:
    """What a model reads that it may not under this split, in words; or None."""
    for axis in [None, *split.other_axes]:
        if leak := _leak_along(Shuffler(model, split.names, axis), split):
            return leak
    return None


def _leak_along(shuffler: Shuffler, split: Split) -> str | None:
    """The leak, if any, that this shuffler's moves show."""
    copies = [shuffler.copies_of(outcome) for outcome in shuffler.outcomes.values()]
    if len(split.names) == 1 and any(copies) and _is_plain_outcome(shuffler, copies[0]):
        return None
    if leak := _leak_of_sources(shuffler, split):
        return leak
    for names in dict.fromkeys(copies):
        if leak := _leak_of_copies(shuffler, split, names):
            return leak
    return None


def _is_read(changes: Changes) -> bool:
    """Whether a trial changed any distribution."""
    return bool(changes.readers.any() or changes.prior)


def _is_plain_outcome(shuffler: Shuffler, names: Sequence[str]) -> bool:
    """Whether these columns give the outcome and nothing reads them, which settles most models in one run."""
    column = shuffler.columns[names[0]]
    changes = shuffler.trial_together(names, column.shuffle(column.cells, shuffler.generator))
    return changes is not None and bool(changes.values.any()) and not _is_read(changes)


def _leak_of_sources(shuffler: Shuffler, split: Split) -> str | None:
    """The leak, if any, through the columns that the outcomes are made from, each taken by itself.

    What is worked out from an outcome changes with every such column. So if one of them is not read, the others are
    predictors or keys, as the first reading is in a change from one reading to the next.
    """
    is_cleared = np.zeros(shuffler.entries, bool)  # the entries that come from a column with no leak
    leaks: list[tuple[np.ndarray, str]] = []  # each with the entries that come from its column
    examined: Counter[str | None] = Counter()  # the columns, by the first outcome that they make
    for names, changes in shuffler.search(_is_read):
        if changes is None:
            column = shuffler.columns[names[0]]
            if any(map(column.ranks_like, shuffler.outcomes.values())):
                leaks.append((np.ones_like(is_cleared), _untested(split, names)))
        elif not _is_read(changes):
            is_cleared |= changes.values
        elif examined[changes.outcome] < _MAX_SUSPECTS and not shuffler.chooses_rows(names[0]):
            leak = _leak_of(shuffler, split, names, may_read_itself=False)
            if leak:
                leaks.append((changes.values, leak))
            else:
                is_cleared |= changes.values
            examined[changes.outcome] += 1
            if all(examined[name] == _MAX_SUSPECTS for name in shuffler.outcomes):
                break
    for is_made, leak in leaks:
        # Shuffles change other entries where values are tied, so the two sets need only overlap and be of a size.
        has_clear_source = (is_made & is_cleared).any() and 2 * is_cleared.sum() >= is_made.sum()
        if not has_clear_source:
            return leak
    return None


def _leak_of_copies(shuffler: Shuffler, split: Split, names: Sequence[str]) -> str | None:
    """The leak, if any, through these columns, if they hold an outcome more than once, as `y` and `log_y` do.

    A predictor can rise with the outcome by chance, so a row may read its own, and sorted columns do not count.
    """
    if len(names) < 2 or shuffler.columns[names[0]].is_sorted or _is_plain_outcome(shuffler, names):
        return None
    return _leak_of(shuffler, split, names, may_read_itself=True)


def _leak_of(shuffler: Shuffler, split: Split, names: Sequence[str], may_read_itself: bool) -> str | None:
    """What is wrong with how the model reads these columns, which move together; or None."""
    column = shuffler.columns[names[0]]
    entry_of_cell = shuffler.entry_of_cell(names)
    has_failed = False
    for sets in _rounds(shuffler, split, names, entry_of_cell):
        has_run = False
        for cells in sets:
            move = column.shuffle(cells, shuffler.generator)
            is_changed = column.changed_by(move)
            if not is_changed.any():
                continue
            changes = shuffler.trial_together(names, move)
            if changes is None:
                has_failed = True
            elif changes.values.any():
                has_run = True
                is_touched = changes.values.copy()  # and those whose cell changed, though they came out the same
                entries = entry_of_cell[is_changed]
                is_touched[entries[entries >= 0]] = True
                if may_read_itself and not changes.readers[~is_touched].any():
                    changes = changes._replace(predicted=np.zeros_like(is_touched))
                if leak := split.leak(changes, is_touched):
                    return leak
        if has_run:
            return None
    return _untested(split, names) if has_failed else None


def _rounds(
    shuffler: Shuffler, split: Split, names: Sequence[str], entry_of_cell: np.ndarray
) -> list[list[np.ndarray]]:
    """Rounds of sets of cells to shuffle. A later round is for when no shuffle of an earlier one changed an outcome.

    The first aims at what is held out. Where those values are all tied, or cannot be traced to their cells, pairs of
    other cells stand in for them: of those that make outcomes, and at last of any.
    """
    column = shuffler.columns[names[0]]
    generator = shuffler.generator

    def pairs_among(cells: np.ndarray, count: int) -> list[np.ndarray]:
        return [column.pair(cells, generator) for _ in range(count)]

    is_traced = entry_of_cell[column.cells] >= 0
    traced = column.cells[is_traced]
    aimed = [traced[flags[entry_of_cell[traced]]] for flags in split.sets_to_shuffle(generator)]
    widest = aimed[0]
    if len(widest):
        aimed += pairs_among(widest, TRIALS)
    if len(traced) == 2:  # to swap those touches both, which leaves no row that could show a leak
        aimed += pairs_among(column.cells, TRIALS)
    making_outcomes = traced if len(traced) else shuffler.inner_cells(names)
    return [aimed, pairs_among(making_outcomes, 2 * TRIALS), pairs_among(column.cells, 2 * TRIALS)]


def _untested(split: Split, names: Sequence[str]) -> str:
    """The message for a column that could not be shuffled."""
    return (
        f"the body fails when the values of {names[0]} change places, so it cannot be tested for reading held-out "
        f"outcomes; check and prepare the outcome of {split.site.where} outside the model, and pass it in as it is"
    )
