"""The log density of each outcome or parameter, at each draw of a fit.

An *event* is a set of entries with one joint density, such as a number or a vector, and a *term* is one such log
density. An unknown is *unseen* if the fit has no draws of it, as with the effect of a new group.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from ppl._conditional.rows import over_unseen
from ppl._fit.fit import Fit, dataset, groups_of, with_groups
from ppl._fit.pairing import left_out, paired_with_data, without_missing
from ppl._fit.replaying import Arrays, by_chain, count_draws, for_each_draw, like
from ppl._language.hierarchy import is_effect
from ppl._language.layout import Layout
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import Matched, explained, match
from ppl._matching.new_levels import NewLevels
from ppl._model import Model, as_model
from ppl._prediction.model_checks import failed_checks, report_checks
from ppl._scoring.terms import TOLERANCE, given_the_others
from ppl._utils.errors import ModelError, resolve_seed, warn
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset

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
    model = as_model(model, "log_likelihood")
    groups = groups_of(fit, "log_likelihood", needs="posterior")
    posterior = groups["posterior"]
    matched = match(model, groups, "log_likelihood", Purpose.SCORE, new_levels=new_levels, scored=True, alone=alone)
    layout = matched.layout
    names = [name for name, site in layout.likelihoods.items() if not site.imputes]
    if not names:
        raise ModelError(
            "the model has no ppl.observe site or factor(…, likelihood=True), so there is nothing to compute"
        )
    seed = resolve_seed(seed)
    terms = _terms_by_draw(matched, names, posterior, "log_likelihood", seed, by_entry)
    with explained("log_likelihood"):
        errors = _integrate_unseen(terms, matched, seed)
    group = _as_group(terms, layout, posterior)
    for name, error in errors.items():
        group[name].attrs["integration_error"] = error
        if error > _MAX_ERROR:
            warn(
                f"log_likelihood: with the new unknowns integrated out, a term of {layout.sites[name].where} has an "
                f"error of {error:.2g} at each draw; average its density over the draws, or fit the new rows too"
            )
    return with_groups(fit, paired_with_data(groups, {"log_likelihood": group}, layout, matched.is_fitted))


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
    model = as_model(model, "log_prior")
    groups = groups_of(fit, "log_prior", needs="posterior")
    posterior = groups["posterior"]
    matched = match(model, groups, "log_prior", Purpose.EVALUATE)
    layout = matched.layout
    names = [name for name, site in layout.of_kind("param").items() if not site.imputes]
    if not names:
        raise ModelError("the model has no ppl.param site, so there is nothing to compute")
    terms = _terms_by_draw(matched, names, posterior, "log_prior")
    group = _as_group(terms, layout, posterior)
    for name in names:
        if not np.isfinite(group[name].values).all():
            raise ModelError(
                f'log_prior: the density of param("{name}") is not finite at some draws, which were rounded onto the '
                "edge of its support; give it a prior with less mass so near that edge, or make its log the parameter"
            )
    effects = [name for name in names if is_effect(layout, name)]
    return with_groups(fit, groups | {"log_prior": group.set_coords(effects)})


def _terms_by_draw(
    matched: Matched, names: Collection[str], posterior: "Dataset", where: str, seed: int = 0, by_entry: bool = False
) -> Arrays:
    """The log density of each term of these sites, by draw. New data that fails a strict check is refused."""
    count = count_draws(posterior)
    if not matched.is_fitted:
        failed = failed_checks(matched.model, matched.layout, matched.values, count, matched.unseen)
        report_checks(where, [site for site in failed if site.is_strict], is_fitted=False)
    with explained(where):
        at_one_draw, cells = given_the_others(matched, names, by_entry=by_entry)
        return for_each_draw(at_one_draw, matched.values, count, matched.layout, names, seed, cells)


def _integrate_unseen(terms: Arrays, matched: Matched, seed: int) -> dict[str, float]:
    """Overwrite each term that depends on an unseen unknown with the log of its integral over that unknown.

    Returns, for each site that has such terms, the largest error of one. Terms by entry cannot be integrated, and are
    refused.
    """
    layout = matched.layout
    errors: dict[str, float] = {}
    already_summed = layout.plan.row_level if layout.summed else ()
    if all(name in already_summed for name in matched.unseen):
        return errors
    for name, table in terms.items():
        site = layout.sites[name]
        count = len(table)
        marginal = over_unseen(matched, name, count, [seed])
        scored = np.flatnonzero(~left_out(site, site.batch_ndim))
        places = marginal.reading(scored)  # the flat positions of the events that depend on an unseen unknown
        if len(places) and table.shape[1:] != site.batch_shape:
            raise ModelError(
                f"{site.where} reads unknowns that the fit lacks, which cannot be integrated out entry by entry; leave "
                "out by_entry=True, or fit the new rows too"
            )
        by_place = table.reshape(count, -1)  # a view
        for integrals in marginal.integrals(places, TOLERANCE):
            weights = 1 if site.weights is None else site.weights.ravel()[integrals.places]
            by_place[integrals.draws, integrals.places] = weights * integrals.logs
            errors[name] = max(errors.get(name, 0), float(integrals.errors.max()))
    return errors


def _as_group(terms: Arrays, layout: Layout, posterior: "Dataset") -> "Dataset":
    """Terms by draw as a group of a fit, without those that are missing or have no weight."""
    group = dataset(by_chain(terms, posterior), layout)
    for name, table in terms.items():
        is_dropped = left_out(layout.sites[name], table.ndim - 1)
        if is_dropped.any():
            group = without_missing(group, name, is_dropped, layout)
    return like(group, posterior)
