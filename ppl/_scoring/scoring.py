"""The log density of each outcome or parameter, at each draw of a fit."""

from collections.abc import Collection

import numpy as np

from ppl._conditional.rows import over_unseen
from ppl._fit.fit import Fit, dataset, groups_of, with_groups
from ppl._fit.pairing import left_out, paired_with_data, without_missing
from ppl._fit.replaying import Arrays, by_chain, count_draws, for_each_draw, like
from ppl._language.hierarchy import is_effect
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import Matched, explained, match
from ppl._matching.new_levels import NewLevels
from ppl._model import Model, as_model
from ppl._prediction.model_checks import failed_checks, report_checks
from ppl._scoring.terms import TOLERANCE, given_the_others
from ppl._utils.errors import ModelError, resolve_seed, warn
from ppl._utils.warnings import leaving_filters_as_found

_MAX_ERROR = 0.1  # in the log of an integral; five times what is aimed at


@leaving_filters_as_found()
def log_likelihood(
    model: Model,
    fit: Fit,
    *,
    new_levels: NewLevels = "error",
    alone: bool = False,
    by_entry: bool = False,
    seed: int | None = None,
) -> Fit:
    """The fit with `log_likelihood`: one term for each observed event. Missing ones, and those of weight 0, are
    dropped.

    Unknowns that the fit lacks are integrated out of each row, given the other outcomes that read them. A discrete
    value is summed out if it is a row's own, or if fitted rows share it; then it is given the other rows.

    Args:
        model: a model called with its data.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        new_levels: as for `predict`.
        alone: as for `predict`.
        by_entry: each entry's density given the others, which LOO needs for a series or a multivariate normal.
        seed: fixes the nodes of the integrals.

    Returns:
        A new fit, which `az.loo` and `az.compare` take. A variable with integrals has their `integration_error`.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.log_likelihood(coin([1, 0, 1]), fit).log_likelihood["heads"].shape
        (4, 1000, 3)
    """
    return _score(model, fit, "log_likelihood", Purpose.SCORE, new_levels, by_entry, seed, alone)


@leaving_filters_as_found()
def log_prior(model: Model, fit: Fit) -> Fit:
    """The fit with `log_prior`: the prior log density of each parameter, event by event.

    The group's variables are the top-level priors, which are those that a check of prior sensitivity should scale.
    The terms of effects whose prior is learnt are held as coordinates, and are read by name in the same way.

    Args:
        model: a model called with its data.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.

    Returns:
        A new fit.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.log_prior(coin([1, 0, 1]), fit).log_prior["p"].shape
        (4, 1000)
    """
    result = _score(model, fit, "log_prior", Purpose.EVALUATE)
    for name, terms in groups_of(result, "log_prior")["log_prior"].variables.items():
        if "draw" in terms.dims and not np.isfinite(terms.values).all():
            raise ModelError(
                f'log_prior: the density of param("{name}") is not finite at some draws, which were rounded onto the '
                "edge of its support; give it a prior with less mass so near that edge, or make its log the parameter"
            )
    return result


def scored_terms(
    matched: Matched, names: Collection[str], count: int, seed: int, by_entry: bool = False
) -> tuple[Arrays, dict[str, float]]:
    """The terms by draw; and for each site that needed integrals, the largest error of one."""
    layout = matched.layout
    likelihoods = [name for name in names if layout.sites[name].is_likelihood]
    one, cells = given_the_others(matched, names, by_entry=by_entry)
    arrays = for_each_draw(one, matched.values, count, layout, names, seed, cells)
    errors: dict[str, float] = {}
    if not likelihoods or matched.unseen.keys() <= set(layout.plan.row_level if layout.summed else ()):
        return arrays, errors
    for name in likelihoods:
        site = layout.sites[name]
        marginal = over_unseen(matched, name, count, [seed])
        places = marginal.reading(np.flatnonzero(~left_out(site, site.batch_ndim)))
        if len(places) and arrays[name].shape[1:] != site.batch_shape:
            raise ModelError(
                f"{site.where} reads unknowns that the fit lacks, which cannot be integrated out entry by entry; leave "
                "out by_entry=True, or fit the new rows too"
            )
        for each in marginal.integrals(places, TOLERANCE):
            weights = 1 if site.weights is None else site.weights.ravel()[each.places]
            arrays[name].reshape(count, -1)[each.draws, each.places] = weights * each.logs
            errors[name] = max(errors.get(name, 0), float(each.errors.max()))
    return arrays, errors


def _score(
    model: Model,
    fit: Fit,
    group: str,
    purpose: Purpose,
    new_levels: NewLevels = "error",
    by_entry: bool = False,
    seed: int | None = 0,
    alone: bool = False,
) -> Fit:
    model = as_model(model, group)
    groups = groups_of(fit, group, needs="posterior")
    is_likelihood = purpose is Purpose.SCORE
    matched = match(model, groups, group, purpose, new_levels=new_levels, scored=is_likelihood, alone=alone)
    layout = matched.layout
    posterior = groups["posterior"]
    sites = layout.likelihoods if is_likelihood else layout.of_kind("param")
    sites = {name: site for name, site in sites.items() if not site.imputes}
    if not sites:
        lacking = "ppl.observe site or factor(…, likelihood=True)" if is_likelihood else "ppl.param site"
        raise ModelError(f"the model has no {lacking}, so there is nothing to compute")
    failed = failed_checks(matched.model, layout, matched.values, count_draws(posterior), matched.unseen)
    report_checks(group, [site for site in failed if site.is_strict and not matched.is_fitted], False)
    with explained(group):
        arrays, errors = scored_terms(matched, sites, count_draws(posterior), resolve_seed(seed), by_entry)
    result = dataset(by_chain(arrays, posterior), layout)
    for name, site in sites.items():
        if (missing := left_out(site, arrays[name].ndim - 1)).any():
            result = without_missing(result, name, missing, layout)
    for name, error in errors.items():
        result[name].attrs["integration_error"] = error
        if error > _MAX_ERROR:
            warn(
                f"log_likelihood: with the new unknowns integrated out, a term of {sites[name].where} has an error of "
                f"{error:.2g} at each draw; average its density over the draws, or fit the new rows too"
            )
    result = like(result, posterior)
    if not is_likelihood:
        result = result.set_coords([name for name in sites if is_effect(layout, name)])
    added = {group: result}
    return with_groups(
        fit, groups | added if not is_likelihood else paired_with_data(groups, added, layout, matched.is_fitted)
    )
