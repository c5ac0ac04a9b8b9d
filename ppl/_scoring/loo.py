"""Leave-one-out by importance sampling, mended by moment matching and then by refits."""

import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from ppl._arviz import is_version_1
from ppl._conditional.integrating import Round
from ppl._conditional.rows import over_own
from ppl._decorator import Model, as_model
from ppl._errors import ModelError, resolve_seed, some, warn, whole_number
from ppl._fit.fit import SAMPLE, Fit, as_fit, groups_of
from ppl._fit.pairing import left_out
from ppl._fit.replaying import Arrays, by_chain, count_draws, in_batches
from ppl._matching.leakage import check_no_leak
from ppl._matching.matching import Matched, match
from ppl._model.density import Density
from ppl._model.interpreter import Site, along_first
from ppl._rewrites.joint import log_joint
from ppl._scoring import held_out
from ppl._scoring.elpd import by_row, elpd_data, good_k
from ppl._scoring.refits import Refits, scored_outcome
from ppl._scoring.scoring import TOLERANCE, scored_terms, unconstrained
from ppl._warnings import warnings_ignored

if TYPE_CHECKING:
    from xarray import Dataset

_MAX_MATCHED = 500  # coordinates, and rows, beyond which moment matching costs more than it mends
_FEW_ROWS, _MIN_REFIT_DRAWS = 100, 1000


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

    A row's own unknowns are integrated out. A row whose Pareto k is still high is mended by moment matching, and then
    by a fit without it. What is left warns. The rows of a series or a process are its entries.

    Args:
        model: the model that was fitted.
        fit: from `sample` or `load`, with every parameter kept.
        var_name: the outcome to leave out, if the model has several.
        refits: how many rows at most may get a fit of their own, the worst first.
        seed: fixes those fits and the integrals.
        progress: False to show none.

    Returns:
        ArviZ's ELPD object, which `az.compare` takes. A row that was refitted has a Pareto k of 0.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.loo(coin([1, 0, 1]), fit, seed=1).n_data_points
        3
    """
    model, groups = as_model(model, "ppl.loo"), groups_of(fit, "loo", needs="posterior")
    seed, limit, posterior = resolve_seed(seed), whole_number("refits", refits, 0), groups["posterior"]
    matched = match(model, groups, "loo", scored=True)
    if not matched.is_fitted or matched.unseen:
        raise ModelError("loo takes the data that was fitted; to score other rows, use ppl.log_likelihood")
    rows = _Rows(matched, scored_outcome(matched.layout, var_name, "loo"), posterior, seed)
    if rows.site.batch_shape:
        check_no_leak(matched.model, matched.layout, rows.site)
    terms, fitted_logs = rows.terms()
    logs, pareto_k = _smoothed(rows, terms)
    worst = [row for row in np.argsort(-pareto_k)[:limit] if pareto_k[row] > good_k(rows.count)]
    problems = []
    if worst:
        options = {"draws": max(posterior.sizes["draw"], _MIN_REFIT_DRAWS), "progress": progress}
        fits = Refits(matched.model, matched.layout, "loo", seed, options)
        found = fits.map(lambda row: rows.refitted(fits, row), worst)
        logs[worst], pareto_k[worst] = [each[0] for each in found], 0
        problems = [(row, each[1]) for row, each in zip(worst, found, strict=True) if each[1]]
    for row, own in problems[:1]:
        warn(f"loo: {len(problems)} refits are in doubt. Of that without row {rows.places[row]}: {' '.join(own)}")
    if (is_left := pareto_k > good_k(rows.count)).any():
        warn(
            f"loo: {is_left.sum()} rows of {rows.site.where} still have a Pareto k above {good_k(rows.count):.2g}, so "
            f"their scores are likely too high: {some(rows.places[is_left])}; raise refits=, or use ppl.cross_validate"
        )
    elpd, penalty, k = (
        by_row(each, rows.site.name, rows.dropped, matched.layout) for each in (logs, fitted_logs - logs, pareto_k)
    )
    return elpd_data(elpd, penalty, rows.count, bool(problems or is_left.any()), pareto_k=k)


class _Rows:
    """The terms of an outcome that are scored. A row is a position among those."""

    def __init__(self, matched: Matched, site: Site, posterior: "Dataset", seed: int) -> None:
        self.matched, self.site, self.posterior, self.seed = matched, site, posterior, seed
        self.count = count_draws(posterior)
        self._rounds: dict[int | None, Round | None] = {}  # by row, and None for all of them
        self.by_entry = site.takes_missing and site.completed is None and (bool(site.time_axis) or not site.batch_shape)
        self.dropped = left_out(site, len(site.shape) if self.by_entry else site.batch_ndim)
        self.places = np.flatnonzero(~self.dropped)
        if len(self.places) < 2:
            raise ModelError(f"loo: {site.where} has a single term, so it has no rows to leave out")

    def _round(self, rows: Any) -> Round | None:
        """The integrals over these rows' own unknowns, if they have any and those can be had."""
        site, layout, places = self.site, self.matched.layout, self.places[rows]
        if self.by_entry or (layout.summed and set(layout.summed) != set(layout.plan.row_level)):
            return None
        places = places if site.weights is None else places[site.weights.ravel()[places] == 1]
        with contextlib.suppress(ModelError):  # Pareto k judges the rows that keep their draws
            marginal = over_own(self.matched, site.name, self.places, self.count, [self.seed])
            if marginal and len(places := marginal.reading(places)):
                return Round(marginal, places, TOLERANCE)
        return None

    def _plain(self, values: Arrays) -> np.ndarray:
        matched, name = self.matched._replace(values=values), self.site.name
        return scored_terms(matched, [name], self.count, self.seed, self.by_entry)[0][name].reshape(self.count, -1)

    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores by draw and row, with the rows' own unknowns integrated out; and the log mean density without
        that.
        """
        from scipy.special import logsumexp

        terms = self._plain(self.matched.values)
        fitted_logs = logsumexp(terms, 0) - math.log(self.count)
        self._rounds[None] = self._round(slice(None))
        if every := self._rounds[None]:
            for each in every.integrals():
                terms[each.draws, each.places] = each.logs
        return terms[:, self.places], fitted_logs[self.places]

    def term(self, values: Arrays, row: int) -> np.ndarray:
        """One row's score at other draws. A few rows are integrated all together, which needs no other program."""
        key = row if self._rounds[None] and len(self.places) > _FEW_ROWS else None
        if key not in self._rounds:
            self._rounds = {None: self._rounds[None], key: self._round([row])}
        own, place = self._rounds[key], self.places[row]
        if own is None or place not in own.places:
            return self._plain(values)[:, place]
        return np.concatenate([each.logs[:, each.places == place][:, 0] for each in own.integrals(values)])

    def refitted(self, fits: Refits, row: int) -> tuple[float, list[str]]:
        site, place = self.site, self.places[row]
        is_out = np.arange(self.dropped.size).reshape(self.dropped.shape) == place
        out = np.broadcast_to(along_first(is_out, len(site.shape)), site.shape)
        refit = fits.fit(row, site.name, {site.name: ~out})
        if self.by_entry:
            event = np.flatnonzero(out.reshape(*site.batch_shape, -1).any(-1))
            scores = held_out.of_entries(refit.matched, site.name, ~out, out, event, refit.draws)
        else:
            is_kept = ~is_out & ~self.dropped
            scores = held_out.of_rows(refit.matched, site.name, is_kept, np.array([place]), refit.draws, refit.seed)
        noise = [f"Its score has a Monte Carlo error of {scores.errors[0]:.2g}."] if scores.is_noisy else []
        return scores.logs[0], refit.problems + noise


def _smoothed(rows: _Rows, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's score and Pareto k, by ArviZ, after moment matching where it has that."""
    import arviz
    import xarray

    name, layout = rows.site.name, rows.matched.layout
    table = xarray.Dataset({name: ((*SAMPLE, "row"), by_chain({name: terms}, rows.posterior)[name])})
    # ArviZ takes the draws' relative efficiency from the posterior, for which a few elements will do.
    few = np.hstack([each.reshape(rows.count, -1)[:, :5] for each in rows.matched.values.values()] or [terms[:, :5]])
    few = by_chain({name: few[:, np.ptp(few, 0) > 0][:, :50]}, rows.posterior)[name]
    data = as_fit({"posterior": xarray.Dataset({"x": ((*SAMPLE, "element"), few)}), "log_likelihood": table})
    is_constant = np.ptp(terms, 0) <= 1e-9 * (1 + abs(terms[0]))  # it has no tail to fit, and needs no weights
    with warnings_ignored(), np.errstate(all="ignore"):
        result = arviz.loo(data, pointwise=True, var_name=name)
        result.pareto_k.values[is_constant] = 0
        high = int((result.pareto_k.values > good_k(rows.count)).sum())
        is_smooth = layout.is_traceable and set(layout.summed) <= set(layout.plan.row_level if layout.summed else ())
        is_small = 0 < min(high, layout.coordinates.dim) <= max(high, layout.coordinates.dim) <= _MAX_MATCHED
        if is_version_1() and is_smooth and is_small:
            result = _moment_matched(rows, data, result)
    logs = result.elpd_i if hasattr(result, "elpd_i") else result.loo_i
    return np.where(is_constant, terms[0], logs.values), np.nan_to_num(
        result.pareto_k.values, nan=np.inf, posinf=np.inf
    )


def _moment_matched(rows: _Rows, data: Fit, result: Any) -> Any:
    import arviz
    import xarray

    matched, layout = rows.matched, rows.matched.layout

    def one(point: Mapping[str, Array], _: Array) -> dict[str, Any]:
        sites = matched.model._interpret(Density(layout, point["x"])).sites
        total = log_joint(Density(layout, point["x"]), matched.model._interpret, eager=False)
        return {"/log joint": total} | {name: sites[name].value for name in layout.coordinates}

    def evaluated(positions: Any) -> dict[str, np.ndarray]:
        flat = positions.transpose(*SAMPLE, ...).values.reshape(rows.count, -1)
        batches = list(in_batches(one, {"x": flat}, rows.count, layout))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    def like(values: np.ndarray, positions: Any) -> Any:
        values = by_chain({"": values}, rows.posterior)[""]
        return xarray.DataArray(values, {dim: positions[dim] for dim in SAMPLE}, SAMPLE)

    def log_density(positions: Any) -> Any:
        return like(np.nan_to_num(evaluated(positions)["/log joint"], nan=-np.inf, neginf=-np.inf), positions)

    def log_likelihood(positions: Any, row: int) -> Any:
        values = {name: each for name, each in evaluated(positions).items() if name in layout.coordinates}
        return like(rows.term(matched.values | values, row), positions)

    start = by_chain({"": unconstrained(matched, np.random.default_rng(rows.seed))}, rows.posterior)[""]
    coords = {dim: np.arange(size) for dim, size in zip(SAMPLE, start.shape, strict=False)}
    positions = xarray.DataArray(start, coords, (*SAMPLE, "coordinate"))
    with contextlib.suppress(ValueError):  # moved draws can leave the model's domain, and refits then take over
        return arviz.loo_moment_match(
            data, result, log_density, log_likelihood, positions, rows.site.name, pointwise=True
        )
    return result
