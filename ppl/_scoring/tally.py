"""Gather the scores that the fits of a cross-validation give, and say which are in doubt.

A *term* is what gets one score, such as a row or one time of a series, and its *place* is its position among the
outcome's terms, flattened. A term with a whole weight of n stands for n identical *copies*. To *bridge* a row is to
score it by the ratio of the normalising constants of fits with it and without it.
"""

from collections.abc import Hashable
from typing import Literal

import numpy as np

from ppl._scoring.elpd import elpd_data
from ppl._scoring.held_out import MAX_ERROR, SETTLED_ERROR, HeldOutScores, bridge_rows, held_out_scores
from ppl._scoring.outcome import ScoredOutcome, weights_by_entry
from ppl._scoring.refits import Normaliser, Refit, Refits
from ppl._utils.errors import some, warn

_MAX_BRIDGED = 3  # rows of one fit, each of which costs a further fit; more point to too few draws, not to outliers


def fold_scores(refits: Refits, refit: Refit, places: np.ndarray) -> HeldOutScores:
    """The scores of the places that a fit left out. Up to `_MAX_BRIDGED` noisy ones are bridged, the worst first."""
    outcome = refits.outcome
    name = outcome.site.name

    def with_place(place: int) -> Normaliser:
        """The normalising constant of a new fit, which has what `refit` kept and one more copy at this place."""
        one_copy = weights_by_entry(outcome.site) / outcome.by_entry(outcome.copies)
        kept = refit.kept | {name: refit.kept[name] + one_copy * outcome.entries_of(place)}
        fold_number = refit.stream[-1]
        return refits.normaliser(refits.fit(kept, fold_number, 1 + place))

    scores = held_out_scores(refit, outcome, places)
    is_noisy = scores.errors > SETTLED_ERROR
    if is_noisy.sum() > _MAX_BRIDGED:  # too many to bridge, so only those that cannot be trusted at all count
        is_noisy = scores.errors > MAX_ERROR
    if outcome.splits_events:  # no weights make a fit in which just one copy of a series is longer
        is_noisy &= outcome.copies[places] == 1
    noisy = np.flatnonzero(is_noisy)
    errors = scores.errors[noisy]
    noisiest_first = noisy[np.argsort(-errors, kind="stable")]
    bridge_rows(scores, noisiest_first[:_MAX_BRIDGED], refits, refit, with_place)
    return scores


class Tally:
    """The score of each copy of each scored term, filled in fold by fold."""

    def __init__(self, outcome: ScoredOutcome) -> None:
        self._outcome = outcome
        self.place_of_copy = outcome.by_copy(outcome.places)
        self._logs = np.zeros(len(self.place_of_copy))
        self._errors = np.zeros(len(self.place_of_copy))
        self._deviations: dict[int, np.ndarray] = {}  # by fit, what each block of its draws adds to the sum's error
        self._bridge_variance = 0.0
        self._unconverged: dict[Hashable, list[str]] = {}

    def add(self, scores: HeldOutScores, is_held: np.ndarray, label: Hashable, fit_number: int) -> None:
        """Take in the scores of the flagged copies, which make up the fold of this label.

        Folds that were scored from the same draws must have the same `fit_number`, since their errors go together.
        """
        rows = np.searchsorted(scores.places, self.place_of_copy[is_held])
        self._logs[is_held] = scores.logs[rows]
        self._errors[is_held] = scores.errors[rows]
        copies = np.bincount(rows, minlength=len(scores.places))
        self._deviations[fit_number] = self._deviations.get(fit_number, 0) + scores.deviations @ copies
        self._bridge_variance += np.sum((scores.bridge_errors * copies) ** 2)
        if scores.problems:
            self._unconverged[label] = scores.problems

    def result(self, kind: Literal["kfold", "lfo"], fitted_logs: np.ndarray, **fields: object) -> object:
        """ArviZ's object, after warning of fits that did not converge and of a Monte Carlo error that matters.

        `fitted_logs` has the log mean density of each scored place, under a fit of all the rows.
        """
        outcome = self._outcome
        if self._unconverged:
            label, problems = next(iter(self._unconverged.items()))
            warn(
                f"cross_validate: the fit without fold {some(self._unconverged)} did not converge, so those rows' "
                f"scores are in doubt. Of fold {some([label])}: {' '.join(problems)}"
            )
        variance = self._bridge_variance + sum(np.sum(each**2) for each in self._deviations.values())
        total_error = float(np.sqrt(variance))
        noisy = self.place_of_copy[self._errors > MAX_ERROR]
        standard_error = np.sqrt(len(self._logs)) * self._logs.std()
        # An error under 1 decides no comparison, and one of a quarter of the standard error widens that by 3%.
        is_noisy = len(noisy) > 0 or total_error > max(1, standard_error / 4)
        if is_noisy:
            rows = f", and these rows' scores rest on few draws and are likely too low: {outcome.named(noisy)}"
            warn(
                f"cross_validate: the Monte Carlo error is {total_error:.2g}{rows if len(noisy) else ''}; raise "
                "draws=, or leave out fewer rows at a time"
            )
        return elpd_data(
            kind,
            outcome,
            logs=self._logs,
            fitted_logs=outcome.by_copy(fitted_logs),
            errors=self._errors,
            total_error=total_error,
            warning=bool(self._unconverged or is_noisy),
            **fields,
        )
