"""K-fold cross-validation. A fold gives its rows a weight of 0, which is data, so all folds share one program."""

import dataclasses
import inspect
import math
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.progress import track

from ppl._arrays import Numbers
from ppl._errors import ModelError, resolve_seed, some, warn, whole_number
from ppl._labels import as_labels, in_order, positions
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model, as_model
from ppl._modeling.notices import notify
from ppl._results.diagnostics import suspected_problems
from ppl._results.fit import dataset, groups_of
from ppl._results.leakage import check_no_leak
from ppl._results.matching import match_fitted
from ppl._results.replaying import count_draws, in_batches
from ppl._results.scoring import left_out, pointwise, without_missing
from ppl._sampling.sample import fitted, sample
from ppl._sampling.settings import Settings
from ppl._sampling.source import Source
from ppl.inference import NUTS
from ppl.inference._placement import place

if TYPE_CHECKING:
    from xarray import DataArray

_AT_ONCE = 16  # folds, on an executor


def cross_validate(
    model: Model,
    *,
    folds: int | Numbers = 10,
    seed: int | None = None,
    var_name: str | None = None,
    **sample_options: object,
) -> object:
    """The expected log predictive density of each row, from a fit that left its fold out.

    The effects of a group that is left out whole come from their population. A fold that did not converge warns.

    Args:
        model: a model called with its data.
        folds: how many, made at random; or a label for each row, to leave groups out.
        seed: fixes the folds and the draws.
        var_name: the outcome to leave out, if the model has several.
        sample_options: as for `sample`, except for `checkpoint` and `keep`. With an `executor`, folds run side by side.

    Returns:
        ArviZ's ELPD object, which `az.compare` takes.

    Example:
        >>> ppl.cross_validate(coin([1, 0, 1]), folds=3, seed=1, progress=False).n_data_points
        3
    """
    from scipy.special import logsumexp

    model, seed = as_model(model, "ppl.cross_validate"), resolve_seed(seed)
    options = _options(sample_options)
    settings = Settings(**{field.name: options[field.name] for field in dataclasses.fields(Settings)})
    is_shown, settings.progress = bool(settings.progress), False
    placement = place(
        options["device"], options["dtype"], settings.chains, settings.sampler._kernel.in_lockstep, options["shard"]
    )
    layout = model._fitted_layout()
    notify(layout)
    site = _outcome(layout, var_name)
    shape = layout.graph.types[layout.graph.outputs[site.name].terms].shape
    dropped = left_out(site, len(shape))
    check_no_leak(model, layout, site)
    labels, codes = _folds(folds, site, dropped, seed)
    members = [np.flatnonzero(codes == fold) for fold in range(len(labels))]

    def score(fold: int) -> tuple[np.ndarray, int, list[str]]:
        training = model._under(kept={site.name: 1.0 * (codes != fold)})
        fit = fitted(Source(training, "ppl.cross_validate", is_fold=True), settings, placement, seed + 1 + fold)
        groups = groups_of(fit, "cross_validate")
        matched, count = match_fitted(model, layout, groups), count_draws(groups["posterior"])
        if groups["posterior"].attrs.get("partial"):
            raise KeyboardInterrupt
        # A fit scores the rows that it left out and, for the penalty, those of the fold before, which it has seen.
        rows = np.concatenate([members[fold], members[fold - 1]])
        batches = in_batches(pointwise(matched, [site.name]), matched.values, count, matched.layout)
        sums = [logsumexp(np.asarray(batch[site.name])[:, rows], 0) for batch in batches]
        return logsumexp(sums, 0) - math.log(count), count, list(suspected_problems(fit))

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        results = (map if settings.executor is None else threads.map)(score, range(len(labels)))
        shown = track(results, "folds", len(labels), console=Console(stderr=True), disable=not is_shown)
        scores, counts, problems = zip(*shown, strict=True)
    if failed := [place for place, found in enumerate(problems) if found]:
        warn(
            f"cross_validate: the fit without fold {some(labels[failed])} did not converge, so those rows' scores are "
            f"in doubt. Of fold {some(labels[failed[:1]])}: {' '.join(problems[failed[0]])}"
        )
    held, seen = np.zeros((2, *shape))
    for fold, rows in enumerate(members):
        held[rows], seen[members[fold - 1]] = np.split(scores[fold], [len(rows)])
    by_row = dataset({site.name: np.array([held, seen - held])[None]}, layout)
    by_row = without_missing(by_row, site.name, dropped) if dropped.any() else by_row
    elpd, penalty = (by_row[site.name].isel(chain=0, draw=part, drop=True) for part in range(2))
    return _elpd_data(elpd, penalty, min(counts), len(labels), bool(failed))


def _options(given: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: each.default for name, each in inspect.signature(sample).parameters.items()}
    if wrong := [name for name in given if name not in defaults or name in ("model", "checkpoint", "keep")]:
        raise ModelError(f"cross_validate does not take {some(wrong)}; it takes the other options of ppl.sample")
    return defaults | given | {"sampler": given.get("sampler") or NUTS()}


def _outcome(layout: Layout, name: str | None) -> Site:
    names = [key for key, site in layout.likelihoods.items() if site.completed is None or key == name]
    if name not in names and (name is not None or len(names) != 1):
        there = f"pass var_name= for one of {some(map(repr, names))}" if names else "it has no outcome"
        raise ModelError(f"cross_validate leaves out the rows of one outcome of the model; {there}")
    site = layout.sites[name or names[0]]
    if not layout.graph.types[layout.graph.outputs[site.name].terms].shape:
        raise ModelError(
            f"cross_validate: {site.where} is a single event, so it has no rows to leave out; for a series or a "
            "process use az.loo of log_likelihood(…, by_entry=True)"
        )
    return site


def _folds(folds: Any, site: Site, dropped: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Their labels, and each row's."""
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
    return labels, positions(given, labels)


def _elpd_data(elpd: "DataArray", penalty: "DataArray", draws: int, folds: int, has_doubts: bool) -> object:
    import arviz

    total, error, p = float(elpd.sum()), math.sqrt(elpd.size * float(elpd.var())), float(penalty.sum())
    sizes: dict[str, Any] = {"n_samples": draws, "n_data_points": elpd.size, "warning": has_doubts}
    if arviz.__version__.startswith("0."):  # which knows no other kind to compare than LOO and WAIC
        fields = {"elpd_loo": total, "se": error, "p_loo": p} | sizes | {"loo_i": elpd.rename("loo_i"), "scale": "log"}
        return arviz.ELPDData(data=list(fields.values()), index=list(fields))
    from arviz_stats.utils import ELPDDataLOOKFold

    own: dict[str, Any] = {"good_k": None, "elpd_i": elpd.rename("elpd_i"), "p_kfold_i": penalty, "n_folds": folds}
    return ELPDDataLOOKFold(elpd=total, se=error, p=p, scale="log", **sizes, **own)
