"""K-fold cross-validation: deal the rows into folds, and score each fold by a fit without it.

A *row* is a position along the outcome's first axis. A *term* is what gets one score, such as a row or one time of a
series, and its *place* is its position among the outcome's terms, flattened. A term with a whole weight of n stands for
n identical *copies*. A model *leaks* if a held-out value would help to predict itself.
"""

from collections.abc import Mapping

import numpy as np

from ppl._language.interpreter import Site, along_first
from ppl._language.layout import Layout
from ppl._language.reads import ranks
from ppl._leaks.search import check_no_leak
from ppl._leaks.shuffling import Shuffler
from ppl._leaks.splits import ByFolds
from ppl._model import Model
from ppl._scoring.held_out import HeldOutScores, mean_density
from ppl._scoring.outcome import ScoredOutcome, weights_by_entry
from ppl._scoring.refits import Refits
from ppl._scoring.tally import Tally, fold_scores
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, quoted, whole_number
from ppl._utils.labels import Labels, as_labels, in_order, positions
from ppl._utils.tables import axes_of

_MAX_SINGLE_FOLDS = 1000  # of about one row each; so many fits take the best part of an hour, and `loo` seconds


def k_fold(
    model: Model, layout: Layout, site: Site, folds: int | Numbers, seed: int, options: Mapping[str, object]
) -> object:
    """Score each fold by a fit without it, and return ArviZ's result. `folds` is a count, or a label for each row.

    A model that leaks is refused. One more fit, of all the rows, gives the effective number of parameters.
    """
    if not site.batch_shape:
        raise ModelError(
            f"cross_validate: {site.where} is a single event, so it has no rows to leave out; for a series pass "
            "future=, or use ppl.loo"
        )
    outcome = ScoredOutcome(site, layout, site.batch_ndim, "cross_validate")
    refits = Refits(model, outcome, "cross_validate", seed, options)
    tally = Tally(outcome)
    row_of_copy = np.unravel_index(tally.place_of_copy, outcome.shape)[0]
    card_of_copy = _cards(row_of_copy, ranks(tally.place_of_copy))
    if np.ndim(folds):
        given = _in_order_of_rows(folds, model, outcome)
        labels = in_order(given[np.unique(row_of_copy)].unique())
        _check_count(len(labels), card_of_copy.max(initial=-1) + 1, site)
        fold_of_row = positions(given, labels)
        fold_of_copy = fold_of_row[row_of_copy]
    else:
        count = whole_number("folds", folds, 2)
        fold_of_copy = _dealt(count, card_of_copy, seed, site)
        labels = as_labels(np.arange(count), "cross_validate: folds")
        fold_of_row = np.arange(site.shape[0])  # the check for leaks must allow for any two rows being parted
    fold_of_entry = np.broadcast_to(along_first(fold_of_row, len(site.shape)), site.shape)
    check_no_leak(model, ByFolds(site, fold_of_entry), "cross_validate")

    def scored(fold: int) -> HeldOutScores:
        held_copies = np.bincount(tally.place_of_copy[fold_of_copy == fold], minlength=outcome.copies.size)
        refit = refits.fit({site.name: outcome.weights_without(held_copies)}, 1 + fold)
        return fold_scores(refits, refit, np.flatnonzero(held_copies))

    for fold, scores in enumerate(refits.map(scored, range(len(labels)))):
        tally.add(scores, fold_of_copy == fold, labels[fold], fold)
    whole = refits.fit({site.name: weights_by_entry(site)}, 0)
    fitted_logs = mean_density(whole, outcome, outcome.places).logs
    return tally.result("kfold", fitted_logs, n_samples=whole.draws, n_folds=len(labels))


def _check_count(folds: int, rows: int, site: Site) -> None:
    """Refuse too few folds, and too many to fit."""
    if folds < 2:
        raise ModelError("cross_validate: folds must have at least two different labels")
    if folds > max(_MAX_SINGLE_FOLDS, rows / 2):
        raise ModelError(
            f"cross_validate: {folds:,} folds for the {rows:,} rows of {site.where} are little more than row numbers, "
            "and each would take a fit; pass a count, as in folds=10, or the labels of groups, or use ppl.loo"
        )


def _cards(row_of_copy: np.ndarray, number_of_copy: np.ndarray) -> np.ndarray:
    """Each copy's card, counted from 0. A card is what is dealt into a fold: all the terms of one copy of one row.

    So the copies of a weighted row are dealt apart, as repeated rows would be. `number_of_copy` counts the copies of
    each term from 0.
    """
    pair_of_copy = row_of_copy * (number_of_copy.max(initial=0) + 1) + number_of_copy
    return np.unique(pair_of_copy, return_inverse=True)[1]


def _dealt(count: int, card_of_copy: np.ndarray, seed: int, site: Site) -> np.ndarray:
    """Each copy's fold, at random, in folds as equal as can be."""
    cards = card_of_copy.max(initial=-1) + 1
    if count > cards:
        raise ModelError(f"cross_validate: folds={count} is more than the {cards} rows of {site.where}")
    _check_count(count, cards, site)
    fold_of_card = np.random.default_rng(seed).permutation(cards) % count
    return fold_of_card[card_of_copy]


def _in_order_of_rows(folds: Numbers, model: Model, outcome: ScoredOutcome) -> Labels:
    """The user's fold labels, in the order of the outcome's rows.

    They are matched by their index if it has the rows' labels, and otherwise by position. If the model's body reorders
    its rows, they are reordered in the same way, or refused when it is unclear which order they are in.
    """
    site = outcome.site
    given = as_labels(folds, "cross_validate: folds")
    by_label = _positions_in_folds(folds, outcome)
    if by_label is not None:
        return given[by_label]
    if len(given) != site.shape[0]:
        raise ModelError(f"cross_validate: folds has {len(given)} labels, but {site.where} has {site.shape[0]} rows")
    shuffler = Shuffler(model, [site.name])
    origins = shuffler.origins_of_rows()  # the row of the data that each comes from, or −1 if that is unknown
    is_traced_back = origins >= 0
    is_displaced = is_traced_back & (origins != np.arange(len(origins)))
    was_aligned_by_label = 0 in site.moved  # which reorders the first axis
    if not was_aligned_by_label and not is_displaced.any():
        return given
    if is_traced_back.all() and shuffler.goes_with_rows(folds):  # the folds are in the order of the model's table
        return given[origins]
    raise ModelError(
        f"cross_validate: the model puts the rows of {site.where} in another order than it is given them, so folds "
        "could be in either; put the table in that order first, or pass folds as a Series with the outcome's labels"
    )


def _positions_in_folds(folds: Numbers, outcome: ScoredOutcome) -> np.ndarray | None:
    """Where each row of the outcome stands in the index of `folds`, or None if they cannot be matched by label.

    An index that has only some of the rows' labels is refused, unless it may be mere row numbers.
    """
    site = outcome.site
    index_name, index = next(iter(axes_of(folds)), (None, None))
    if index is None:
        return None
    may_be_row_numbers = index_name is None and index.dtype.kind in "iu"
    # The rows are known by the labels of their dimension if the folds use those, and else by their data's own index.
    dim = next(iter(site.dims or site.aligned), None)
    declared = outcome.layout.dimensions.labels.get(dim or "")
    if declared is not None and not may_be_row_numbers and (positions(declared, index) >= 0).any():
        labels = declared
    elif len(site.axes) == len(site.shape) and 0 not in site.moved:
        _, labels = site.axes[0]
    else:
        return None
    if labels is None or len(labels) != site.shape[0]:
        return None
    found = positions(labels, index)
    if (found >= 0).all():
        return found
    if (found < 0).all() or may_be_row_numbers:
        return None
    raise ModelError(
        f"cross_validate: folds has no label for the row {quoted(labels[found < 0])[0]} of {site.where}; give one for "
        "each row"
    )
