"""Run a model's body once for each draw, to simulate from it or to score it."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._compiler.cache import staged
from ppl._compiler.tracing import fresh_traces, library_code
from ppl._errors import ModelError, resolve_seed, warn, whole_number
from ppl._memory import require_memory
from ppl._modeling.density import Density
from ppl._modeling.discovery import warn_if_unsteady
from ppl._modeling.interpreter import Mode
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model, as_model
from ppl._modeling.replay import Replay, Simulate, Unseen
from ppl._results.fit import SAMPLE, Fit, as_fit, dataset, groups_of, with_data, with_groups
from ppl._results.matching import Matched, match
from ppl._results.pairing import paired_with_data
from ppl._results.suitability import Suitability
from ppl.distributions._supports import Circle

if TYPE_CHECKING:
    from xarray import Dataset

_BATCH_NUMBERS = 2**21  # what the largest array of a batch of draws may hold
_MAX_BATCH = 1000
Arrays = dict[str, np.ndarray]


def prior_predictive(model: Model, *, draws: int = 1000, seed: int | None = None) -> Fit:
    """Draws of the parameters from their priors (`prior`), and of the outcomes given them (`prior_predictive`).

    Args:
        model: a model called with its data; outcomes may be None.
        draws: how many.
        seed: fixes the draws.

    Returns:
        A fit of one chain, with those groups and the data.

    Example:
        >>> ppl.prior_predictive(coin([1, 0, 1]), draws=5, seed=1).prior_predictive["heads"].shape
        (1, 5, 3)
    """
    model, count = as_model(model, "prior_predictive"), whole_number("draws", draws, 1)
    layout, seed = model._layout(), resolve_seed(seed)
    layout.notify(missing=False)
    warn_if_unsteady(model._interpret, layout)
    for site in layout.of_kind("factor").values():
        warn(f"{site.where} cannot be simulated, so prior_predictive draws as if it were not there")
    arrays = _simulate(model, layout, {}, {}, count, seed, ("param", "deterministic", "observe"))
    groups = {
        name: dataset({key: arrays[key][None] for key in layout.of_kind(*kinds)}, layout).assign_attrs(seed=seed)
        for name, kinds in (("prior", ("param", "deterministic")), ("prior_predictive", ("observe",)))
        if layout.of_kind(*kinds)
    }
    return as_fit(with_data(groups, layout))


def posterior_predictive(model: Model, fit: Fit, *, seed: int | None = None) -> Fit:
    """The fit with `posterior_predictive`: a fresh draw of every outcome, missing or not, for each of its draws.

    Args:
        model: a model called with its data.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        seed: fixes the draws.

    Returns:
        A new fit.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.posterior_predictive(coin([1, 0, 1]), fit, seed=1).posterior_predictive["heads"].shape
        (4, 1000, 3)
    """
    return _predict(model, fit, "posterior_predictive", "posterior_predictive", ("observe",), False, seed)


def predict(model: Model, fit: Fit, *, new_levels: str = "error", seed: int | None = None) -> Fit:
    """The fit with `predictions`: the outcomes and deterministic sites of a model bound to new data.

    Groups are matched by label. With `new_levels="sample"` one that the fit has not seen is drawn from its
    fitted population.

    Args:
        model: the model called with the new data; outcomes may be None.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        new_levels: "error" or "sample".
        seed: fixes the draws.

    Returns:
        A new fit.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.predict(coin(None), fit, seed=1).predictions["heads"].shape
        (4, 1000)
    """
    if new_levels not in ("error", "sample"):
        raise ModelError(f'new_levels must be "error" or "sample", not {new_levels!r}')
    return _predict(model, fit, "predict", "predictions", ("observe", "deterministic"), new_levels == "sample", seed)


def log_likelihood(model: Model, fit: Fit) -> Fit:
    """The fit with `log_likelihood`: one term for each observed event. Missing ones are dropped.

    Args:
        model: a model called with its data.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.

    Returns:
        A new fit, which `az.loo` and `az.compare` take.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.log_likelihood(coin([1, 0, 1]), fit).log_likelihood["heads"].shape
        (4, 1000, 3)
    """
    return _score(model, fit, "log_likelihood", "observe")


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
    return _score(model, fit, "log_prior", "param")


def unconstrained(matched: Matched, generator: np.random.Generator) -> np.ndarray:
    """Each draw in the model's own unconstrained coordinates. An angle's spare radius is drawn afresh."""
    layout, count = matched.layout, len(next(iter(matched.values.values())))

    def one(values: Mapping[str, Array], _: Array) -> dict[str, Any]:
        mode = Density(layout, jnp.zeros(layout.coordinates.dim), given=values)
        matched.model._interpret(mode, eager=not layout.is_traceable)
        return mode.parts

    parts = _for_each_draw(one, matched.values, count, layout, ("param",))
    for name in layout.angles:
        parts[name] = parts[name] * np.exp(Circle.SPREAD * generator.normal(size=(*parts[name].shape[:-1], 1)))
    return np.concatenate([part.reshape(count, -1) for part in parts.values()], axis=1, dtype=float)


def _predict(
    model: Model, fit: Fit, where: str, group: str, kinds: tuple[str, ...], allow_new: bool, seed: int | None
) -> Fit:
    model, groups, seed = as_model(model, where), groups_of(fit, where, needs="posterior"), resolve_seed(seed)
    matched = match(model, groups, where, allow_new=allow_new)
    model, layout, suitability = matched.model, matched.layout, Suitability(matched, groups, where)
    layout.notify(missing=False)
    warn_if_unsteady(model._interpret, layout, matched.variation)
    suitability.check_prediction()
    arrays = _simulate(model, layout, matched.values, matched.unseen, _count(groups["posterior"]), seed, kinds)
    result = _like(dataset(_by_chain(arrays, groups["posterior"]), layout), groups["posterior"])
    return with_groups(fit, paired_with_data(groups, group, result.assign_attrs(seed=seed), suitability))


def _simulate(
    model: Model,
    layout: Layout,
    values: Arrays,
    unseen: dict[str, Unseen],
    count: int,
    seed: int,
    kinds: tuple[str, ...],
) -> Arrays:
    words = np.random.SeedSequence(seed).generate_state(2)

    def one(values: Mapping[str, Array], number: Array) -> dict[str, Any]:
        key = random.fold_in(random.wrap_key_data(jnp.asarray(words), impl="threefry2x32"), number)
        return {site.name: site.value for site in _sites(model, layout, Simulate(layout, values, key, unseen), kinds)}

    arrays = _for_each_draw(one, values, count, layout, kinds)
    for name, site in layout.of_kind("observe", "param").items():
        array = arrays.get(name, np.zeros(0))
        if failed := np.isnan(array).sum():
            warn(f"{site.where}: {failed} simulated values are NaN, as its distribution had invalid parameters there")
        elif name in layout.discrete and (np.abs(array) < 2.0**63).all():
            arrays[name] = array.astype(np.int64)
    return arrays


def _score(model: Model, fit: Fit, group: str, kind: str) -> Fit:
    model, groups = as_model(model, group), groups_of(fit, group, needs="posterior")
    matched = match(model, groups, group, scored=kind == "observe")
    model, layout, values = matched.model, matched.layout, matched.values
    suitability = Suitability(matched, groups, group)
    if not warn_if_unsteady(model._interpret, layout, matched.variation):
        suitability.check_score()

    def one(values: Mapping[str, Array], _: Array) -> dict[str, Any]:
        return {site.name: site.log_density() for site in _sites(model, layout, Replay(layout, values), (kind,))}

    arrays = _by_chain(_for_each_draw(one, values, _count(groups["posterior"]), layout, (kind,)), groups["posterior"])
    result = dataset(arrays, layout)
    for name, site in layout.of_kind(kind).items():
        if site.missing is not None:
            result = _without_missing(result, name, site.missing)
    return with_groups(fit, paired_with_data(groups, group, _like(result, groups["posterior"]), suitability))


def _without_missing(terms: "Dataset", name: str, missing: np.ndarray) -> "Dataset":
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


def _sites(model: Model, layout: Layout, mode: Mode, kinds: tuple[str, ...]) -> list[Any]:
    run = model._interpret(mode, eager=not layout.is_traceable)
    layout.check_same_run(run)
    return run.of_kind(*kinds)


def _for_each_draw(
    one: Callable[..., dict[str, Any]], values: Arrays, count: int, layout: Layout, kinds: tuple[str, ...]
) -> Arrays:
    """`one(values, number)` for each draw, in batches small enough to bound the working memory."""
    sites = layout.of_kind(*kinds)
    if not sites:
        raise ModelError(f"the model has no ppl.{kinds[0]} site, so there is nothing to compute")
    size = 8 * count * sum(math.prod(site.shape) for site in sites.values())
    require_memory(
        size, "the result", "use fewer draws, as in fit.sel(draw=slice(None, None, 10)), or fewer rows at a time"
    )
    batch = (
        int(np.clip(_BATCH_NUMBERS // max(1, layout.graph.largest()), 1, min(count, _MAX_BATCH)))
        if layout.is_traceable
        else 1
    )

    def inputs(start: int) -> tuple[Arrays, np.ndarray]:
        rows = np.minimum(np.arange(start, start + batch), count - 1).astype(np.uint32)  # the last batch is padded
        return {name: array[rows] for name, array in values.items()}, rows

    def in_python(values: Arrays, rows: np.ndarray) -> dict[str, Any]:
        return {
            name: jnp.asarray(v)[None] for name, v in one({name: a[0] for name, a in values.items()}, rows[0]).items()
        }

    program = staged(jax.vmap(one), *inputs(0)) if layout.is_traceable else in_python
    results: Arrays = {}
    with library_code() if layout.is_traceable else fresh_traces():
        for start in range(0, count, batch):
            for name, array in program(*inputs(start)).items():
                if name not in results:
                    results[name] = np.empty((count, *array.shape[1:]), array.dtype)
                results[name][start : start + batch] = np.asarray(array)[: count - start]
    return {name: results[name] for name in sites}


def _count(posterior: "Dataset") -> int:
    if not (count := math.prod(posterior.sizes.get(dim, 0) for dim in SAMPLE)):
        raise ModelError("the fit has no draws, or lacks a chain or draw dimension; select with a list: chain=[0]")
    return count


def _by_chain(arrays: Arrays, posterior: "Dataset") -> Arrays:
    return {name: a.reshape(*(posterior.sizes[dim] for dim in SAMPLE), *a.shape[1:]) for name, a in arrays.items()}


def _like(result: "Dataset", posterior: "Dataset") -> "Dataset":
    return result.assign_coords({dim: posterior[dim].values for dim in SAMPLE})
