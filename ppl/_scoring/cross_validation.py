"""K-fold and leave-future-out cross-validation."""

from typing import Any, NamedTuple

import numpy as np

from ppl._arrays import Numbers
from ppl._decorator import Model, as_model
from ppl._errors import ModelError, resolve_seed, some, warn, whole_number
from ppl._fit.pairing import left_out
from ppl._graph import host
from ppl._labels import as_labels, in_order, positions
from ppl._matching.leakage import check_no_leak
from ppl._model.interpreter import Site, along_first
from ppl._model.layout import Layout
from ppl._model.notices import notify
from ppl._scoring import held_out
from ppl._scoring.elpd import by_row, elpd_data
from ppl._scoring.held_out import Scores
from ppl._scoring.refits import Refit, Refits, scored_outcome


class Fold(NamedTuple):
    label: Any
    kept: dict[str, np.ndarray]  # by outcome, the entries that its fit sees
    scored: np.ndarray  # flags, in the shape of the result


def cross_validate(
    model: Model,
    *,
    folds: int | Numbers = 10,
    future: int | None = None,
    seed: int | None = None,
    var_name: str | None = None,
    **sample_options: object,
) -> object:
    """The expected log predictive density of each row, from a fit that left its fold out.

    What only the held-out rows depend on, such as the effects of a group that is left out whole, is integrated out.
    It warns of a fit that did not converge, and of a Monte Carlo error that matters.

    Args:
        model: a model called with its data.
        folds: how many, made at random; or a label for each row, to leave groups out.
        future: in place of folds, how many of the last times to score, each given all before it. Time is the
            outcome's last axis, or that of its series.
        seed: fixes the folds and the draws.
        var_name: the outcome to leave out, if the model has several.
        sample_options: as for `sample`, except for `checkpoint` and `keep`. With an `executor`, folds run side by side.

    Returns:
        ArviZ's ELPD object, which `az.compare` takes. Its pointwise values have the attribute `monte_carlo_error`.

    Example:
        >>> ppl.cross_validate(coin([1, 0, 1]), folds=3, seed=1, progress=False).n_data_points
        3
    """
    model, seed = as_model(model, "ppl.cross_validate"), resolve_seed(seed)
    layout = model._fitted_layout()
    refits, site = (
        Refits(model, layout, "cross_validate", seed, sample_options),
        scored_outcome(layout, var_name, "cross_validate"),
    )
    notify(layout)
    if future is None:
        dropped, parts = _by_rows(site, folds, seed)
        check_no_leak(model, layout, site)
    elif np.ndim(folds) or folds != 10:
        raise ModelError("cross_validate takes folds= or future=, not both")
    else:
        dropped, parts = _by_times(site, layout, whole_number("future", future, 1))

    def score(number: int) -> tuple[list[Scores], Refit]:
        """The first fit has all the rows, and scores every fold for the penalty."""
        kept = parts[number - 1].kept if number else {name: np.ones_like(each) for name, each in parts[0].kept.items()}
        refit = refits.fit(number, site.name, kept)
        found = [_scores(refit, site, parts[number - 1])] if number else _fitted_scores(refit, site, parts)
        return found, refit._replace(matched=refit.matched._replace(values={}))

    (seen, whole), *results = refits.map(score, range(len(parts) + 1))
    if failed := [
        (part.label, refit.problems) for part, (_, refit) in zip(parts, results, strict=True) if refit.problems
    ]:
        warn(
            f"cross_validate: the fit without fold {some(label for label, _ in failed)} did not converge, so those "
            f"rows' scores are in doubt. Of fold {some([failed[0][0]])}: {' '.join(failed[0][1])}"
        )
    logs, errors, fitted_logs = np.zeros((3, *dropped.shape))
    for part, own, (found, _) in zip(parts, seen, results, strict=True):
        (logs[part.scored], errors[part.scored]), fitted_logs[part.scored] = found[0], own.logs
    error = float(np.sqrt((errors**2).sum()))
    standard_error = np.sqrt((~dropped).sum()) * logs[~dropped].std()
    is_noisy = Scores(logs, errors).is_noisy or error > max(1, standard_error / 4)
    if is_noisy:
        warn(
            f"cross_validate: the Monte Carlo error is {error:.2g}, and {errors.max():.2g} for one row, whose score "
            "rests on few draws and is likely too low; raise draws=, or leave out fewer rows at a time"
        )
    elpd, penalty = (by_row(each[~dropped], site.name, dropped, layout) for each in (logs, fitted_logs - logs))
    elpd = elpd.assign_attrs(monte_carlo_error=error)
    return elpd_data(elpd, penalty, whole.draws, bool(failed or is_noisy), folds=len(parts))


def _is_series(site: Site, fold: Fold) -> bool:
    """Whether the fold scores a time within each event."""
    return fold.scored.ndim > site.batch_ndim


def _scores(refit: Refit, site: Site, fold: Fold) -> Scores:
    kept = fold.kept[site.name]
    if _is_series(site, fold):
        entries = np.broadcast_to(along_first(fold.scored, len(site.shape)), site.shape)
        events = np.flatnonzero(fold.scored.any(-1))
        return held_out.of_entries(refit.matched, site.name, kept, entries, events, refit.draws)
    is_kept = kept.reshape(*site.batch_shape, -1).all(-1) & ~left_out(site, site.batch_ndim)
    return held_out.of_rows(refit.matched, site.name, is_kept, np.flatnonzero(fold.scored), refit.draws, refit.seed)


def _fitted_scores(refit: Refit, site: Site, folds: list[Fold]) -> list[Scores]:
    if _is_series(site, folds[0]):
        return [_scores(refit, site, fold) for fold in folds]
    every = held_out.mean_density(refit.matched, site.name, np.arange(folds[0].scored.size), refit.draws)
    return [Scores(*(each[fold.scored.ravel()] for each in every)) for fold in folds]


def _by_rows(site: Site, folds: Any, seed: int) -> tuple[np.ndarray, list[Fold]]:
    """The terms that are not scored, and the folds."""
    if not site.batch_shape:
        raise ModelError(
            f"cross_validate: {site.where} is a single event, so it has no rows to leave out; for a series pass "
            "future=, or use ppl.loo"
        )
    dropped = left_out(site, site.batch_ndim)
    counts = ~dropped.reshape(len(dropped), -1).all(1)
    if np.ndim(folds):
        if len(given := as_labels(folds, "cross_validate: folds")) != len(counts):
            raise ModelError(f"cross_validate: folds has {len(given)} labels, but {site.where} has {len(counts)} rows")
    else:
        if whole_number("folds", folds, 2) > counts.sum():
            raise ModelError(f"cross_validate: folds={folds} is more than the {counts.sum()} rows of {site.where}")
        numbers = np.zeros(len(counts), int)
        numbers[counts] = np.random.default_rng(seed).permutation(counts.sum()) % folds
        given = as_labels(numbers, "cross_validate: folds")
    if len(labels := in_order(given[counts].unique())) < 2:
        raise ModelError("cross_validate: folds must have at least two different labels")
    codes = positions(given, labels)

    def fold(number: int) -> Fold:
        kept = np.broadcast_to(along_first(codes != number, len(site.shape)), site.shape)
        return Fold(labels[number], {site.name: kept}, along_first(codes == number, dropped.ndim) & ~dropped)

    return dropped, list(map(fold, range(len(labels))))


def _time_axis(site: Site) -> int:
    """A vector that is no series, such as a row of correlated outcomes, stays whole."""
    if site.time_axis or not site.batch_shape:
        return len(site.shape) + (site.time_axis or -1)
    return site.batch_ndim - 1


def _by_times(site: Site, layout: Layout, count: int) -> tuple[np.ndarray, list[Fold]]:
    """Other outcomes along the same times are left out too."""
    axis = _time_axis(site)
    length = site.shape[axis] if site.shape else 0
    if count >= length:
        raise ModelError(f"cross_validate: future={count} leaves none of the {length} times of {site.where} to fit")

    def is_in_step(other: Site) -> bool:
        if not other.shape or other.completed is not None or other.shape[_time_axis(other)] != length:
            return False
        return not (site.dims and other.dims) or site.dims[axis] == other.dims[_time_axis(other)]

    outcomes = [other for other in layout.likelihoods.values() if other is site or is_in_step(other)]
    times = {each.name: host.positions(length, _time_axis(each), len(each.shape)) for each in outcomes}
    own_times = host.positions(length, axis, axis + 1)
    dropped = left_out(site, axis + 1) | (own_times < length - count)
    labels = layout.dimensions.labels.get(site.dims[axis] if site.dims else "", range(length))

    def fold(time: int) -> Fold:
        kept = {name: np.broadcast_to(each < time, layout.sites[name].shape) for name, each in times.items()}
        return Fold(labels[time], kept, (own_times == time) & ~dropped)

    folds = [each for each in map(fold, range(length - count, length)) if each.scored.any()]
    if not folds:
        raise ModelError(f"cross_validate: the last {count} times of {site.where} are all missing")
    return dropped, folds
