"""Leave-one-out by importance sampling, repaired by moment matching and then by refits.

A *term* is what gets one score, such as a row or one time of a series, and its *place* is its position among the
outcome's terms, flattened. A term with a whole weight of n stands for n identical *copies*. A *refit* is a new fit
without one copy. An *edge* is a row that alone bounds a parameter, as the largest of uniform rows does.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import Fit, groups_of
from ppl._fit.replaying import count_draws
from ppl._language.layout import Layout
from ppl._leaks.search import check_no_leak
from ppl._leaks.splits import ByFolds
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import match
from ppl._model import Model, as_model
from ppl._scoring.elpd import elpd_data
from ppl._scoring.held_out import MAX_ERROR, SETTLED_ERROR, HeldOutScores, bridge_rows, held_out_scores
from ppl._scoring.importance import LooScores, importance_sampled
from ppl._scoring.moment_matching import MomentMatcher, can_match
from ppl._scoring.outcome import ScoredOutcome, scored_site, weights_by_entry
from ppl._scoring.refits import Normaliser, Refits
from ppl._scoring.smoothing import good_k, relative_efficiency
from ppl._scoring.table import DensityTable
from ppl._utils.blas import one_blas_thread
from ppl._utils.errors import ModelError, resolve_seed, warn, whole_number
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset

_MAX_FAILURES = 5  # consecutive ones, after which moment matching stops, as the rows that follow are harder still
_MIN_REFIT_DRAWS = 1000  # of a chain, as in `sample`


@leaving_filters_as_found()
def loo(
    model: Model,
    fit: Fit,
    *,
    var_name: str | None = None,
    refits: int = 10,
    seed: int | None = None,
    progress: bool | str = "auto",
) -> object:
    """The expected log predictive density of each row given all the others.

    A row whose Pareto k is high is repaired: by integrating out its own unknowns, by moment matching, or by a fit
    without it. A warning names each row that was not. The rows of a series or a process are its entries, and a row
    with a whole weight is so many rows.

    Args:
        model: the model that was fitted.
        fit: from `sample` or `load`, with every parameter kept.
        var_name: the outcome to leave out, if the model has several.
        refits: how many rows at most may get a fit of their own, the worst first.
        seed: fixes those fits and the integrals.
        progress: False to show none.

    Returns:
        ArviZ's ELPD object, which `az.compare` takes. Its pointwise values have the coordinate `mcse`, and the
        attribute `monte_carlo_error` for their sum. A row that a refit repaired has a Pareto k of 0.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.loo(coin([1, 0, 1]), fit, seed=1).n_data_points
        3
    """
    model = as_model(model, "ppl.loo")
    groups = groups_of(fit, "loo", needs="posterior")
    posterior = groups["posterior"]
    seed = resolve_seed(seed)
    max_refits = whole_number("refits", refits, 0)
    matched = match(model, groups, "loo", Purpose.EVALUATE, scored=True)
    if not matched.is_fitted or matched.unseen:
        raise ModelError("loo takes the data that was fitted; to score other rows, use ppl.log_likelihood")
    outcome = _outcome(matched.layout, var_name)
    place_of_entry = outcome.by_entry(np.arange(outcome.copies.size))
    check_no_leak(model, ByFolds(outcome.site, place_of_entry), "loo")  # each term is a fold of its own
    options = {"draws": max(posterior.sizes["draw"], _MIN_REFIT_DRAWS), "progress": progress}
    fits = Refits(matched.model, outcome, "loo", seed, options)

    table = DensityTable(matched, outcome, count_draws(posterior))
    efficiency = relative_efficiency(matched.values, posterior.sizes["chain"])
    scores = importance_sampled(table, outcome, efficiency, seed)
    k_before_repairs = scores.pareto_k.copy()

    def in_doubt() -> np.ndarray:
        """The places whose scores cannot be trusted, the worst first."""
        places = outcome.places[scores.pareto_k[outcome.places] > good_k(table.count)]
        pareto_k = scores.pareto_k[places]
        worst_first = np.argsort(-pareto_k, kind="stable")
        return places[worst_first]

    with one_blas_thread():
        _match_moments(scores, in_doubt(), table, posterior, efficiency, seed)
    still_in_doubt = in_doubt()
    _refit(scores, still_in_doubt[:max_refits], fits)
    unrepaired = in_doubt()
    if len(unrepaired):
        remedy = "raise refits=" if len(still_in_doubt) > max_refits else "fit with more draws"
        warn(
            f"loo: {len(unrepaired)} rows of {outcome.site.where} were not repaired, and still have a Pareto k above "
            f"{good_k(table.count):.2g}, so their scores may be far off: {outcome.named(unrepaired)}; {remedy}, "
            "or use ppl.cross_validate"
        )

    def by_copy(values: np.ndarray) -> np.ndarray:
        return outcome.by_copy(values[outcome.places])

    errors_of_sums = scores.errors * outcome.copies  # the copies of a row share their error
    return elpd_data(
        "loo",
        outcome,
        logs=by_copy(scores.logs),
        fitted_logs=by_copy(scores.fitted_logs),
        errors=by_copy(scores.errors),
        total_error=float(np.linalg.norm(errors_of_sums[outcome.places])),
        n_samples=table.count,
        warning=bool(len(unrepaired)),
        good_k=good_k(table.count),
        pareto_k=outcome.labelled(by_copy(scores.pareto_k)),
        influence_pareto_k=outcome.labelled(by_copy(k_before_repairs)),
    )


def _outcome(layout: Layout, name: str | None) -> ScoredOutcome:
    """The terms to leave out: the entries of a series or of a single vector, and otherwise whole events."""
    site = scored_site(layout, name, "loo")
    can_have_gaps = site.takes_missing and site.completed is None
    by_entry = can_have_gaps and (bool(site.time_axis) or not site.batch_shape)
    outcome = ScoredOutcome(site, layout, len(site.shape) if by_entry else site.batch_ndim, "loo")
    if outcome.copies[outcome.places].sum() < 2:
        raise ModelError(f"loo: {site.where} has a single term, so it has no rows to leave out")
    return outcome


def _match_moments(
    scores: LooScores, places: np.ndarray, table: DensityTable, posterior: "Dataset", efficiency: float, seed: int
) -> None:
    """Overwrite the scores of those of these places that moment matching can repair.

    `places` has the worst first. They are tried from the other end, until `_MAX_FAILURES` fail in a row. Edges are
    skipped, since only a refit repairs them.
    """
    chains = posterior.sizes["chain"]
    is_edge = scores.is_edge[places]
    places = places[~is_edge]
    is_approximate = "pareto_k" in posterior.attrs  # its draws cannot give a ratio of normalising constants
    if not len(places) or is_approximate or not can_match(table.matched.layout, chains, posterior.sizes["draw"]):
        return
    matcher = MomentMatcher(table, chains, efficiency, seed)
    failures = 0
    for place in places[::-1]:
        found = matcher.score(place)
        if found and found.error <= MAX_ERROR:
            scores.set(place, *found)
            failures = 0
        else:
            failures += 1
        if failures == _MAX_FAILURES:
            return


def _refit(scores: LooScores, places: np.ndarray, fits: Refits) -> None:
    """Overwrite the score of each of these places with that from a refit, and warn of refits that did not converge.

    A noisy score is tried again by bridge sampling, and is not used if it stays too noisy. A place's Pareto k becomes 0
    only if its score is used and its refit converged.
    """
    outcome = fits.outcome
    site = outcome.site
    if outcome.splits_events:  # no weights make a fit in which just one copy of a series has a gap
        places = places[outcome.copies[places] == 1]

    @cache
    def with_every_row() -> Normaliser:
        return fits.normaliser(fits.fit({site.name: weights_by_entry(site)}, 0))

    def refitted(place: int) -> HeldOutScores:
        held = np.arange(outcome.copies.size) == place
        refit = fits.fit({site.name: outcome.weights_without(held)}, 1 + place)
        found = held_out_scores(refit, outcome, np.array([place]))
        noisy_rows = np.flatnonzero(found.errors > SETTLED_ERROR)
        bridge_rows(found, noisy_rows, fits, refit, lambda _: with_every_row())
        return found

    unconverged = {}
    for place, found in zip(places, fits.map(refitted, places.tolist()), strict=True):
        if found.problems:
            unconverged[place] = " ".join(found.problems)
        if found.errors[0] <= MAX_ERROR:
            pareto_k = scores.pareto_k[place] if found.problems else 0
            scores.set(place, found.logs[0], found.errors[0], pareto_k)
    if unconverged:
        problems = next(iter(unconverged.values()))
        rows = outcome.named(np.array(list(unconverged)))
        warn(f"loo: the refits for the rows {rows} did not converge. Of one of them: {problems}")
