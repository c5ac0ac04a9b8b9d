"""The log density of each outcome or parameter, at each draw of a fit."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._errors import ModelError, resolve_seed, warn
from ppl._modeling.density import Density
from ppl._modeling.interpreter import Site, along_first
from ppl._modeling.model import Model, as_model
from ppl._modeling.replay import Replay
from ppl._modeling.summing import Sum
from ppl._results.fit import SAMPLE, Fit, dataset, groups_of, with_groups
from ppl._results.matching import Matched, match
from ppl._results.new_levels import NewLevels
from ppl._results.pairing import paired_with_data
from ppl._results.replaying import ForOneDraw, by_chain, count_draws, for_each_draw, like, sites_of, tables_of
from ppl._results.shared_values import SharedValues
from ppl.distributions._supports import Circle

if TYPE_CHECKING:
    from xarray import Dataset


def log_likelihood(
    model: Model, fit: Fit, *, new_levels: NewLevels = "error", by_entry: bool = False, seed: int | None = None
) -> Fit:
    """The fit with `log_likelihood`: one term for each observed event. Missing ones, and those of weight 0, are
    dropped.

    A discrete value that is a row's own is summed out.

    Args:
        model: a model called with its data.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        new_levels: as for `predict`.
        by_entry: each entry's density given the others, which LOO needs for a series, a multivariate normal, or rows
            that share a discrete value.
        seed: fixes the draws of new levels.

    Returns:
        A new fit, which `az.loo` and `az.compare` take.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.log_likelihood(coin([1, 0, 1]), fit).log_likelihood["heads"].shape
        (4, 1000, 3)
    """
    return _score(model, fit, "log_likelihood", new_levels, by_entry, seed)


def log_prior(model: Model, fit: Fit) -> Fit:
    """The fit with `log_prior`: the prior log density of each parameter, event by event.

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
    return _score(model, fit, "log_prior")


def unconstrained(matched: Matched, generator: np.random.Generator) -> np.ndarray:
    """Each draw in the model's own unconstrained coordinates. An angle's spare radius is drawn afresh."""
    layout, count = matched.layout, len(next(iter(matched.values.values())))

    def one(values: Mapping[str, Array], _: Array) -> dict[str, Any]:
        mode = Density(layout, jnp.zeros(layout.coordinates.dim), given=values)
        matched.model._interpret(mode, eager=not layout.is_traceable)
        return mode.parts

    parts = for_each_draw(one, matched.values, count, layout, layout.coordinates)
    for name in layout.angles:
        parts[name] = parts[name] * np.exp(Circle.SPREAD * generator.normal(size=(*parts[name].shape[:-1], 1)))
    return np.concatenate([part.reshape(count, -1) for part in parts.values()], axis=1, dtype=float)


def pointwise(matched: Matched, names: Collection[str], by_entry: bool = False) -> ForOneDraw:
    """The terms of these sites, with the discrete values that are their rows' own summed out."""
    model, layout = matched.model, matched.layout
    is_scored = layout.summed and any(layout.sites[each].is_likelihood for each in names)
    own = list(layout.plan.own) if is_scored else []
    plan = layout.reading.together(own) if own else None

    def terms_of(site: Site) -> Array:
        if not by_entry or site.batch_shape == site.shape or site.completed is not None:
            return site.terms()
        try:
            return site.distribution._logpdf_by_entry(site.filled, site.absent)
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from error

    def one(values: Mapping[str, Array], key: Array) -> dict[str, Any]:
        def run(discrete: dict[str, Array]) -> dict[str, Site]:
            unseen = {name: flags for name, flags in matched.unseen.items() if name not in discrete}
            return sites_of(model, layout, Replay(layout, {**values, **discrete}, key, unseen, matched.typical))

        sites = run({})
        terms = {name: terms_of(sites[name]) for name in names}
        if plan:
            summed = Sum(plan, layout.sites, tables_of(plan, layout, run))
            shared = [name for name in names if name in plan.scopes and terms[name].shape == sites[name].batch_shape]
            terms |= {name: summed.pointwise(name, terms[name]) for name in shared}
        return {name: sites[name].weighted(each) for name, each in terms.items()}

    return one


def left_out(site: Site, ndim: int) -> np.ndarray:
    """Which of a site's terms, of this rank, are missing or have no weight."""
    flags = site.absent.all(tuple(range(ndim, len(site.shape))))
    if site.completed is not None:
        flags = site.absent.any(tuple(range(ndim, len(site.shape))))
    return np.asarray(flags if site.weights is None else flags | along_first(site.weights == 0, ndim))


def _score(
    model: Model, fit: Fit, group: str, new_levels: NewLevels = "error", by_entry: bool = False, seed: int | None = 0
) -> Fit:
    model, groups = as_model(model, group), groups_of(fit, group, needs="posterior")
    matched = match(model, groups, group, new_levels=new_levels, scored=group == "log_likelihood")
    layout, posterior = matched.layout, groups["posterior"]
    sites = layout.likelihoods if group == "log_likelihood" else layout.of_kind("param")
    sites = {name: site for name, site in sites.items() if not site.imputes}
    if not sites:
        lacking = "ppl.observe site or factor(…, likelihood=True)" if group == "log_likelihood" else "ppl.param site"
        raise ModelError(f"the model has no {lacking}, so there is nothing to compute")
    one, count, cells = pointwise(matched, sites, by_entry), count_draws(posterior), 1
    if group == "log_likelihood" and layout.summed and (shared := SharedValues(matched, sites)).readers:
        is_fitted = matched.is_fitted
        if is_fitted and by_entry and shared.scalar_readers:
            one, cells = shared.summed_out(one), shared.cells
        elif is_fitted:
            shared.warn_if_decided(count)
        elif by_entry and shared.scalar_readers:
            warn(
                "log_likelihood: these are not the fitted rows, so the discrete values that they share are taken from "
                "the draws, which suits held-out rows; for LOO, pass all the fitted ones"
            )
    arrays = for_each_draw(one, matched.values, count, layout, sites, resolve_seed(seed), cells)
    result = dataset(by_chain(arrays, posterior), layout)
    for name, site in sites.items():
        if (missing := left_out(site, arrays[name].ndim - 1)).any():
            result = without_missing(result, name, missing)
    added = {group: like(result, posterior)}
    return with_groups(
        fit, groups | added if group == "log_prior" else paired_with_data(groups, added, layout, matched.is_fitted)
    )


def without_missing(terms: "Dataset", name: str, missing: np.ndarray) -> "Dataset":
    """One variable cut down to its observed events. They keep their dimension if nothing else needs all of it."""
    variable, others = terms[name], terms.drop_vars(name)
    dims = variable.dims[len(SAMPLE) :]
    shared = {dim for other in others.data_vars.values() for dim in other.dims}
    others = others.drop_dims([dim for dim in dims if dim not in shared])
    if len(dims) == 1 and dims[0] not in shared:
        return others.assign({name: variable.isel({dims[0]: ~missing})})
    dim, labels = (
        f"{name}_observed",
        [variable[own].values[place] for own, place in zip(dims, np.nonzero(~np.atleast_1d(missing)), strict=False)],
    )
    coords: dict[str, Any] = {dim: labels[0] if len(dims) == 1 else np.flatnonzero(~missing)}
    coords |= {f"{dim}_{own}": (dim, each) for own, each in zip(dims, labels, strict=True) if len(dims) > 1}
    return others.assign({name: ((*SAMPLE, dim), variable.values[:, :, ~missing])}).assign_coords(coords)
