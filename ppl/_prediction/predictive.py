"""Simulate from a model: from its priors, or at each draw of a fit."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from ppl._conditional.given import Conditioned, Conditioning, Given
from ppl._fit.fit import Fit, as_fit, as_listed, dataset, fitted_groups, groups_of, with_data, with_groups
from ppl._fit.pairing import holds, paired_with_data, with_predictions, without_gaps
from ppl._fit.replaying import Arrays, by_chain, count_draws, for_each_draw, like, sites_of
from ppl._fit.restating import as_reported
from ppl._language.alignment import class_dimension
from ppl._language.discovery import require_steady
from ppl._language.layout import Layout
from ppl._language.notices import notify
from ppl._language.replay import Simulate
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import Matched, explained, match, with_constants
from ppl._matching.new_levels import NewLevels
from ppl._model import Model, as_model
from ppl._prediction.derived import failed_checks, report_checks
from ppl._prediction.own_outcomes import check_predicted, check_simulated
from ppl._utils.errors import ModelError, resolve_seed, some, warn, whole_number
from ppl._utils.labels import as_coordinate
from ppl._utils.memory import require_memory
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset

_INFERRED = 3  # this and the next two are streams of the seed
_REPLICATED = 4
_FORECAST = 6
Keep = str | Sequence[str] | None


@leaving_filters_as_found()
def prior_predictive(model: Model, *, draws: int = 1000, seed: int | None = None, fit: Fit | None = None) -> Fit:
    """Draws of the parameters from their priors (`prior`), and of the outcomes given them (`prior_predictive`).

    Args:
        model: a model called with its data; outcomes may be None.
        draws: how many.
        seed: fixes the draws.
        fit: one to add the groups to.

    Returns:
        A fit of one chain, with those groups and the data; or `fit` with those groups.

    Example:
        >>> ppl.prior_predictive(coin([1, 0, 1]), draws=5, seed=1).prior_predictive["heads"].shape
        (1, 5, 3)
    """
    model, count = as_model(model, "prior_predictive"), whole_number("draws", draws, 1)
    fitted = {} if fit is None else groups_of(fit, "prior_predictive")
    seed = resolve_seed(seed)
    with explained("prior_predictive"):
        model, layout = (model, model._layout()) if fit is None else with_constants(model, fitted, "prior_predictive")
        require_steady(model._interpret, layout)
    notify(layout, is_fitted=False)
    for site in layout.prior_factors():
        raise ModelError(
            f"prior_predictive: {site.where} may be part of the prior, and cannot be simulated; mark a term of the "
            "likelihood with likelihood=True, or for draws of such a prior pass ppl.sample the model with NaN outcomes"
        )
    with explained("prior_predictive"):
        check_simulated(model, layout, layout.likelihoods)
    report_checks("prior_predictive", [s for s in failed_checks(model, layout, {}, count) if s.is_strict], False)
    parts = {"prior": layout.of_kind("param", "deterministic", "draw"), "prior_predictive": layout.of_kind("observe")}
    if not (names := [name for sites in parts.values() for name in sites]):
        raise ModelError("prior_predictive: the model has no ppl.param site, so there is nothing to compute")
    with explained("prior_predictive"):
        arrays = _simulate(model, layout, {}, partial(Simulate, layout), count, seed, names)
    groups = {
        group: _with_classes(dataset({name: arrays[name][None] for name in sites}, layout), layout).assign_attrs(
            seed=seed
        )
        for group, sites in parts.items()
        if sites
    }
    groups = {name: as_reported(group, layout) for name, group in groups.items()}
    if fit is None:
        return as_fit(without_gaps(with_data(groups, layout), layout))
    rest = {name: group for name, group in fitted.items() if name != "prior"}
    return with_groups(fit, paired_with_data(rest, groups, layout, holds(fitted_groups(fitted), layout)))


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
    with explained("posterior_predictive"):
        return _predict(model, fit, "posterior_predictive", Purpose.REPLICATE, "error", None, seed, keep, draws)


@leaving_filters_as_found()
def predict(
    model: Model,
    fit: Fit,
    *,
    new_levels: NewLevels = "error",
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
        new_levels: "error", "sample" or "typical"; or a dict of those by dimension.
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
        return _predict(model, fit, "predict", Purpose.PREDICT, new_levels, given, seed, keep, draws, alone)


def chosen(keep: Keep, names: Collection[str]) -> list[str]:
    """The variables that `keep` asks for, in the model's order."""
    if keep is None:
        return list(names)
    wanted = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not wanted or any(name not in names for name in wanted):
        raise ModelError(f"keep must name some of {some(map(repr, names), 20)}, not {keep!r}")
    return [name for name in names if name in wanted]


def _predict(
    model: Model,
    fit: Fit,
    where: str,
    purpose: Purpose,
    new_levels: NewLevels,
    given: Given,
    seed: int | None,
    keep: Keep,
    draws: int | None,
    alone: bool = False,
) -> Fit:
    model, groups, seed = as_model(model, where), groups_of(fit, where, needs="posterior"), resolve_seed(seed)
    posterior = groups["posterior"]
    is_prediction = purpose is Purpose.PREDICT
    if draws is not None:
        if whole_number("draws", draws, 1) > (there := posterior.sizes.get("draw", 0)):
            raise ModelError(f"draws={draws} is for each chain, and the fit's have only {there}")
        posterior = posterior.isel(draw=np.arange(draws) * there // draws)
    wanted = () if not is_prediction else [keep] if isinstance(keep, str) else keep
    matched = match(
        model, groups | {"posterior": posterior}, where, purpose, new_levels=new_levels, wanted=wanted, alone=alone
    )
    model, layout = matched.model, matched.layout
    if not (sites := layout.of_kind("observe", *["deterministic", "draw"] * is_prediction)):
        raise ModelError("the model has no ppl.observe site, so there is nothing to compute")
    parameters = layout.of_kind("param") if is_prediction and keep is not None else {}
    names = chosen(keep, parameters | sites)
    count = count_draws(posterior)
    notify(layout, is_fitted=False)
    report_checks(where, failed_checks(model, layout, matched.values, count, matched.unseen), matched.is_fitted)
    is_wholly_missing = (site.value is None or site.absent.all() for site in layout.of_kind("observe").values())
    given = given if is_prediction or any(is_wholly_missing) else ()
    check_predicted(matched, names, is_replicate=not is_prediction)
    conditioning = Conditioning(matched, count)
    events, named = conditioning.events(given, may_ask=is_prediction), conditioning.named(given)
    known = conditioning.known(events, [seed, _INFERRED])
    arrays = _simulate_from(matched, known, count, seed, names)
    # An entry that was held only for the sake of others is drawn again, without them.
    if again := [name for name in names if name in events and name not in named and events[name].any()]:
        fresh = _simulate_from(
            matched, conditioning.known(named, [seed, _REPLICATED]), count, [seed, _REPLICATED], again
        )
        arrays |= {
            name: np.where(known.held[name] & ~layout.sites[name].absent, fresh[name], arrays[name]) for name in again
        }
    if is_prediction and not alone:
        arrays |= _with_later_times(matched, known, arrays, [name for name in names if name not in named], seed)
    result = _with_classes(like(dataset(by_chain(arrays, posterior), layout), posterior), layout)
    result = as_listed(result, layout).assign_attrs(
        seed=seed, **{"conditional_error": known.error} if known.error else {}
    )
    if is_prediction:
        return with_groups(fit, with_predictions(groups, {"predictions": result}, layout))
    return with_groups(fit, paired_with_data(groups, {"posterior_predictive": result}, layout, matched.is_fitted))


def _with_later_times(
    matched: Matched, known: Conditioned, arrays: Arrays, names: Collection[str], seed: int
) -> Arrays:
    """Each series that has present outcomes after the fitted times, with those forecast from the fitted ones."""
    assert matched.comparison is not None
    found = {}
    for site in matched.comparison.outcomes:
        if site.name not in names or not site.is_tied or not isinstance(site.value, np.ndarray):
            continue
        fitted = matched.comparison.observed[site.name]
        is_fitted = np.zeros(site.shape, bool)
        is_fitted[tuple(map(slice, site.batch_shape + fitted.shape[site.batch_ndim :]))] = True
        if (is_later := ~is_fitted & ~site.absent).any():
            held = {**known.held, site.name: is_fitted & ~site.absent}
            count = len(arrays[site.name])
            forecast = _simulate_from(matched, known._replace(held=held), count, [seed, _FORECAST], [site.name])
            found[site.name] = np.where(is_later, forecast[site.name], arrays[site.name])
    return found


def _with_classes(result: "Dataset", layout: Layout) -> "Dataset":
    """With the labels of each categorical outcome, which its values are positions in."""
    for name in map(str, result.data_vars):
        if (labels := layout.dimensions.labels.get(dim := class_dimension(name))) is not None:
            result = result.assign_coords({dim: as_coordinate(labels)})
            result[name].attrs["categories"] = [str(label) for label in labels]
    return result


def _simulate_from(matched: Matched, known: Conditioned, count: int, seed: Any, names: Collection[str]) -> Arrays:
    handler = partial(Simulate, matched.layout, unseen=known.unseen, typical=matched.typical, held=known.held)
    layout = matched.layout
    whole = [name for name in names if name in known.held and known.held[name].all() and name not in known.values]
    drawn = [name for name in names if name not in whole]
    arrays = _simulate(matched.model, layout, known.values, handler, count, seed, drawn) if drawn else {}
    for name in whole:
        value = layout.sites[name].value.astype(np.int64 if name in layout.discrete else float)
        require_memory(count * value.nbytes, "the result", "use fewer draws or variables, as with draws= and keep=")
        arrays[name] = np.repeat(value[None], count, 0)
    return {name: arrays[name] for name in names}


def _simulate(
    model: Model,
    layout: Layout,
    values: Arrays,
    handler: Callable[[Mapping[str, Array], Array], Simulate],
    count: int,
    seed: Any,
    names: Collection[str],
) -> Arrays:
    def one(values: Mapping[str, Array], key: Array) -> dict[str, Any]:
        sites = sites_of(model, layout, handler(values, key))
        return {name: sites[name].value for name in names}

    arrays = for_each_draw(one, values, count, layout, names, seed)
    for name, site in layout.of_kind("observe", "param", "draw").items():
        array = arrays.get(name, np.zeros(0))
        if name in layout.discrete and array.size and array.min() > -(2.0**63) and array.max() < 2.0**63:
            arrays[name] = array.astype(np.int64, copy=False)
        elif failed := np.sum(np.isnan(array) if array.dtype.kind == "f" else array == -(2**63)):
            is_ordered = site.family == "Ordered"
            cause = (
                "elements that too seldom fall in order by chance, or " if is_ordered else ""
            ) + "invalid parameters there"
            warn(f"{site.where}: {failed} simulated values are NaN, as its distribution had {cause}")
    return arrays
