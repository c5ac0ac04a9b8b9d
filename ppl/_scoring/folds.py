"""K-fold cross-validation: deal the rows into folds, and score each fold by a fit without it.

A *row* is a position along the outcome's first axis. A *term* is what gets one score, such as a row or one time of a
series, and its *place* is its position among the outcome's terms, flattened. A term whose weight is a whole number n
stands for n identical *copies*. A *card* is what is dealt into a fold: a row of 3 terms with a weight of 2 makes 2
cards, each with one copy of all 3 terms. An *entry* is one number of the outcome. A model *leaks* if a held-out value
would help to predict itself.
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
    number_of_copy = ranks(tally.place_of_copy)  # 0 for a term's first copy, 1 for its second, and so on
    card_of_copy = _cards(row_of_copy, number_of_copy)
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
        fold_of_row = np.arange(site.shape[0])  # any two rows may be parted, so the test of leaks has a fold for each
    fold_of_entry = np.broadcast_to(along_first(fold_of_row, len(site.shape)), site.shape)
    check_no_leak(model, ByFolds(site, fold_of_entry), "cross_validate")

    def scored(fold: int) -> HeldOutScores:
        """Fit the model without the copies of this fold, and score their terms."""
        held_copies = np.bincount(tally.place_of_copy[fold_of_copy == fold], minlength=outcome.copies.size)
        stream = 1 + fold  # of random numbers; stream 0 is for the fit of all the rows
        refit = refits.fit({site.name: outcome.weights_without(held_copies)}, stream)
        return fold_scores(refits, refit, np.flatnonzero(held_copies))

    for fold, scores in enumerate(refits.map(scored, range(len(labels)))):
        tally.add(scores, fold_of_copy == fold, labels[fold], fold)
    whole = refits.fit({site.name: weights_by_entry(site)}, 0)
    fitted_logs = mean_density(whole, outcome, outcome.places).logs
    return tally.result("kfold", fitted_logs, n_samples=whole.draws, n_folds=len(labels))


def _check_count(folds: int, rows: int, site: Site) -> None:
    """Refuse a single fold, and a great many folds of under two rows each. A row counts once for each copy."""
    if folds < 2:
        raise ModelError("cross_validate: folds must have at least two different labels")
    if folds > max(_MAX_SINGLE_FOLDS, rows / 2):
        raise ModelError(
            f"cross_validate: {folds:,} folds for the {rows:,} rows of {site.where} are little more than row numbers, "
            "and each would take a fit; pass a small count, as in folds=10, or the labels of groups, or use ppl.loo"
        )


def _cards(row_of_copy: np.ndarray, number_of_copy: np.ndarray) -> np.ndarray:
    """Each copy's card, counted from 0. The copies of a weighted row are on different cards, like repeated rows."""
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

    The first of these that applies decides:

    1. The index of `folds` has the rows' labels. They are matched by label.
    2. The model leaves its rows in the order of its table. They are matched by position.
    3. The model reorders its rows, each can be traced back to the table, and `folds` is a column of that table or
       shares its index. They are reordered as the rows were.
    4. They are refused, since they could be in either order.
    """
    site = outcome.site
    given = as_labels(folds, "cross_validate: folds")
    by_label = _positions_in_folds(folds, outcome)
    if by_label is not None:
        return given[by_label]
    if len(given) != site.shape[0]:
        raise ModelError(f"cross_validate: folds has {len(given)} labels, but {site.where} has {site.shape[0]} rows")
    shuffler = Shuffler(model, [site.name])  # which traces rows by shuffling the table and running the model again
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
    labels = _labels_of_rows(outcome, None if may_be_row_numbers else index)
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


def _labels_of_rows(outcome: ScoredOutcome, wanted: "Labels | None") -> "Labels | None":
    """The labels that the outcome's rows go by, if any.

    Those of the rows' dimension are taken if `wanted` has any of them. Otherwise those of the data's own index are,
    unless the rows have since been put in another order.
    """
    site = outcome.site
    dims = site.dims or site.aligned  # as declared, or else as found from the data's labels
    of_dimension = outcome.layout.dimensions.labels.get(dims[0]) if dims and dims[0] else None
    if of_dimension is not None and wanted is not None and (positions(of_dimension, wanted) >= 0).any():
        return of_dimension
    came_with_axes = len(site.axes) == len(site.shape)  # as a pandas or xarray value does
    were_rows_reordered = 0 in site.moved
    if not came_with_axes or were_rows_reordered:
        return None
    _, of_data = site.axes[0]
    return of_data
