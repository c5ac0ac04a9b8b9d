"""`ppl.posterior_predictive` and `ppl.predict`: simulate from a model at each draw of a fit.

An outcome's entry is *held* if it keeps its observed value, as evidence about unknowns that the fit lacks. A site is
*tied* if its entries are dependent, as those of a series are. A *match* pairs a model with the draws of a fit.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ppl._conditional.given import Conditioned, Conditioning, Given
from ppl._fit.fit import Fit, as_listed, groups_of, with_groups
from ppl._fit.pairing import paired_with_data, with_predictions
from ppl._fit.replaying import Arrays, by_chain, count_draws, like
from ppl._language.interpreter import Site
from ppl._language.notices import notify
from ppl._language.replay import Simulate, is_partial
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import Matched, explained, match
from ppl._matching.new_levels import NewLevels
from ppl._model import Model, as_model
from ppl._prediction.as_new import AsNew, match_as_new
from ppl._prediction.model_checks import failed_checks, report_checks
from ppl._prediction.own_outcomes import check_predicted, check_replicated
from ppl._prediction.results import labelled, thinned, with_class_labels
from ppl._prediction.simulation import simulate
from ppl._prediction.streams import Stream
from ppl._trees import selected
from ppl._utils.errors import ModelError, resolve_seed
from ppl._utils.memory import require_memory
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset

Keep: TypeAlias = str | Sequence[str] | None


@leaving_filters_as_found()
def posterior_predictive(
    model: Model, fit: Fit, *, seed: int | None = None, keep: Keep = None, draws: int | None = None
) -> Fit:
    """The fit with `posterior_predictive`: a fresh draw of every observed outcome, for each of its draws.

    Missing outcomes are left out here and in `observed_data`, so that ArviZ can pair the two. `predict` fills them in.

    Args:
        model: a model called with its data.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        seed: fixes the draws.
        keep: the names of the only variables to compute.
        draws: how many of each chain to use, evenly spread.

    Returns:
        A new fit.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.posterior_predictive(coin([1, 0, 1]), fit, seed=1).posterior_predictive["heads"].shape
        (4, 1000, 3)
    """
    where = "posterior_predictive"
    with explained(where):
        model = as_model(model, where)
        groups = groups_of(fit, where, needs="posterior")
        posterior = thinned(groups["posterior"], draws)
        matched = match(model, groups | {"posterior": posterior}, where, Purpose.REPLICATE)
        layout = matched.layout
        outcomes = layout.of_kind("observe")
        names = _names_to_compute(keep, outcomes)
        prediction = _Prediction(matched, posterior, resolve_seed(seed))
        prediction.report(where)
        check_replicated(matched, names)
        # An outcome that has no value at all is drawn given the others. Otherwise every one is drawn afresh.
        lacks_an_outcome = any(site.value is None or site.absent.all() for site in outcomes.values())
        result = prediction.result(names, None if lacks_an_outcome else ())
        groups = paired_with_data(groups, {where: result}, layout, matched.is_fitted)
        if "observed_data" in groups:
            groups["observed_data"] = with_class_labels(groups["observed_data"], layout)
        return with_groups(fit, groups)


@leaving_filters_as_found()
def predict(
    model: Model,
    fit: Fit,
    *,
    expected: bool = False,
    new_levels: NewLevels = "error",
    as_new: AsNew = None,
    given: Given = None,
    alone: bool = False,
    seed: int | None = None,
    keep: Keep = None,
    draws: int | None = None,
) -> Fit:
    """The fit with `predictions`: the outcomes, deterministic sites and draws of a model bound to new data.

    A regression predicts any rows. A model whose rows depend on those before them predicts the fitted labels with any
    inputs, and later ones; with `alone=True`, any others. A statistic of the data that was not frozen is refused.

    Groups are matched by label. With `new_levels="sample"` one that the fit has not seen is drawn from its
    fitted population, and a latent series goes on from the fitted one. With "typical" it is put at its prior's centre,
    which under a link is not the population's average.

    Outcomes that are None or NaN are predicted given the present ones of their unit, such as a new person's. A unit
    with nothing missing is drawn afresh, so no outcome informs its own prediction unless `given` names it. If there
    are units of both kinds, `given` must say which is meant.

    Args:
        model: the model called with the new data; outcomes may be None.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        expected: whether to give each outcome's mean in place of a draw of it. An outcome that has classes gives their
            probabilities, along a last dimension with their labels.
        new_levels: "error", "sample" or "typical"; or a dict of those by dimension.
        as_new: "sample" or "typical" by dimension, to treat even its fitted levels as unseen.
        given: the outcomes to hold and to learn from in every unit; `()` for none.
        alone: whether the rows are a whole series or experiment of their own, such as a new patient's doses.
        seed: fixes the draws.
        keep: the names of the only variables to compute, which may be parameters too.
        draws: how many of each chain to use, evenly spread.

    Returns:
        A new fit.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.predict(coin(None), fit, seed=1).predictions["heads"].shape
        (4, 1000)
    """
    with explained("predict"):
        model = as_model(model, "predict")
        groups = groups_of(fit, "predict", needs="posterior")
        if not isinstance(expected, bool | np.bool_):
            raise ModelError(f"expected must be True or False, not {expected!r}")
        posterior = thinned(groups["posterior"], draws)
        wanted = None if keep is None else _as_list(keep)
        matched = match_as_new(model, groups | {"posterior": posterior}, "predict", new_levels, as_new, wanted, alone)
        layout = matched.layout
        parameters = {} if keep is None else layout.of_kind("param")
        names = _names_to_compute(keep, parameters | layout.of_kind("observe", "deterministic", "draw"))
        means = list(layout.of_kind("observe")) if expected else []
        prediction = _Prediction(matched, posterior, resolve_seed(seed), means)
        prediction.report("predict")
        check_predicted(matched)
        result = prediction.result(names, given, may_ask=True, goes_on=not alone)
        return with_groups(fit, with_predictions(groups, {"predictions": result}, layout))


def _as_list(keep: str | Sequence[str]) -> list[str]:
    return [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)


def _names_to_compute(keep: Keep, available: Collection[str]) -> list[str]:
    """The names that `keep` selects from those available, or all of them if it is None."""
    if not available:
        raise ModelError("the model has no ppl.observe site, so there is nothing to compute")
    return selected(keep, available, "keep")


@dataclass
class _Prediction:
    """A matched model, to be simulated at each draw of a posterior."""

    matched: Matched
    posterior: "Dataset"
    seed: int
    means: Collection[str] = ()  # the outcomes that give their expected values in place of draws

    def __post_init__(self) -> None:
        self.layout = self.matched.layout
        self.count = count_draws(self.posterior)

    def report(self, where: str) -> None:
        """Pass on the notices about the data, and the body's own checks that fail."""
        matched = self.matched
        notify(self.layout, is_fitted=False)
        failed = failed_checks(matched.model, self.layout, matched.values, self.count, matched.unseen)
        report_checks(where, failed, matched.is_fitted)

    def result(self, names: list[str], given: Given, *, may_ask: bool = False, goes_on: bool = False) -> "Dataset":
        """Simulate the named sites. What is missing is drawn given the outcomes that are evidence about it.

        `given` is the user's choice of outcomes to hold. With `may_ask`, a call is refused if it leaves the evidence
        ambiguous. With `goes_on`, the times of a series that come after the fitted ones are forecast.
        """
        conditioning = Conditioning(self.matched, self.count)
        evidence = conditioning.events(given, may_ask)
        given_events = conditioning.named(given)
        known = conditioning.known(evidence, [self.seed, Stream.INFERRED])
        arrays = self._simulated(known, self.seed, names)

        # An entry that was held only as evidence about others is now drawn too, given just what `given` names.
        not_given = [name for name in names if name not in given_events]
        held_as_evidence = [name for name in not_given if name in evidence and evidence[name].any()]
        if held_as_evidence:
            seed = [self.seed, Stream.REPLICATED]
            fresh = self._simulated(conditioning.known(given_events, seed), seed, held_as_evidence)
            for name in held_as_evidence:
                was_held = known.held[name] & ~self.layout.sites[name].absent
                arrays[name] = _replaced(arrays[name], was_held, fresh[name])

        if goes_on:
            arrays |= {name: self._with_forecast(self.layout.sites[name], arrays[name], known) for name in not_given}

        result = like(labelled(by_chain(arrays, self.posterior), self.layout), self.posterior)
        result = as_listed(result, self.layout).assign_attrs(seed=self.seed)
        return result.assign_attrs(conditional_error=known.error) if known.error else result

    def _with_forecast(self, site: Site, draws: np.ndarray, known: Conditioned) -> np.ndarray:
        """The draws of a site, in which any observed times after the fitted ones are forecast from the fitted ones.

        The draws are returned unchanged unless the site is a series that has such times.
        """
        assert self.matched.comparison is not None
        fitted = self.matched.comparison.observed.get(site.name)
        if fitted is None or not site.is_tied or not isinstance(site.value, np.ndarray):
            return draws
        fitted_shape = site.batch_shape + fitted.shape[site.batch_ndim :]
        is_fitted = np.zeros(site.shape, bool)
        is_fitted[tuple(map(slice, fitted_shape))] = True
        is_later = ~is_fitted & ~site.absent
        if not is_later.any():
            return draws
        held = {**known.held, site.name: is_fitted & ~site.absent}
        forecast = self._simulated(known._replace(held=held), [self.seed, Stream.FORECAST], [site.name])
        return _replaced(draws, is_later, forecast[site.name])

    def _simulated(self, known: Conditioned, seed: int | list[int], names: Collection[str]) -> Arrays:
        """The named sites by draw. An outcome that is held whole is its data, which needs no run of the body."""
        arrays = {}
        for name in known.held.keys() & names:
            site = self.layout.sites[name]
            if name in self.means:
                _check_mean_is_unconditional(site, known.held[name])
            elif known.held[name].all() and name not in known.values:
                arrays[name] = self._data_by_draw(site)
        if rest := [name for name in names if name not in arrays]:
            handler = partial(Simulate, self.layout, unseen=known.unseen, typical=self.matched.typical, held=known.held)
            model = self.matched.model
            arrays |= simulate(model, self.layout, known.values, handler, self.count, seed, rest, self.means)
        return {name: arrays[name] for name in names}

    def _data_by_draw(self, site: Site) -> np.ndarray:
        """An outcome's observed values, repeated for every draw."""
        data = site.value.astype(np.int64 if site.name in self.layout.discrete else float)
        require_memory(self.count * data.nbytes, "the result", "use fewer draws or variables, as with draws= and keep=")
        return np.repeat(data[None], self.count, axis=0)


def _check_mean_is_unconditional(site: Site, held: np.ndarray) -> None:
    """Refuse the mean of an event that is held in part, since a distribution gives no conditional mean."""
    if site.is_tied and is_partial(held, site):
        raise ModelError(
            f"{site.where} is to be predicted given some of its own values, and {site.family} has no such conditional "
            "mean; predict without expected=True and average the draws, or pass None for the outcome to get its mean "
            "given the parameters alone"
        )


def _replaced(draws: np.ndarray, flags: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Draws of a site with its flagged entries taken from others. Both may have a last axis of classes."""
    has_classes = draws.ndim > 1 + flags.ndim
    if has_classes:
        flags = flags[..., None]
    return np.where(flags, others, draws)
