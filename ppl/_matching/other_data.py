"""Whether a model's rows are the fitted ones; and, if a site has not passed the test of consistency, that they are."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ppl._errors import ModelError, at, first
from ppl._fit.fit import Groups, fitted_data
from ppl._labels import Labels, are_same, positions, spare_labels
from ppl._matching import arguments
from ppl._matching.leakage import reads_future
from ppl._matching.new_levels import Unseen, are_appended
from ppl._matching.probing import ROWS, VALUE, WEIGHTS, Axis, Probe, begins_with, site_of
from ppl._matching.provenance import Provenance, outline, signatures
from ppl._matching.sides import levels_of
from ppl._matching.trials import Cut, Failures, Trials, Verdict, members_of, row_cuts, with_cuts, with_orders
from ppl._model.interpreter import Site
from ppl._model.layout import Layout
from ppl._model.times import skips_times

_TOGETHER = "pass the fitted rows too, as they were, with the new ones after them"
_CAUSES = {
    "changes": "comes out otherwise for a row when other rows are left out. The likely cause is something that the "
    "body works out from the rows, such as a mean, a range, codes, dummies or a lag. Keep a statistic with "
    f"ppl.constant, let ppl.index make codes, and fit again; or for a series, {_TOGETHER}",
    "raises": "cannot be worked out from some of the rows alone, as the body then fails. The likely cause is a fixed "
    "shape=, dummies of a column that is not categorical, or rows that are not passed as arguments. Give parameters "
    f"dims=, pass every column, and fit again; or {_TOGETHER}",
    "tied": f"ties its entries together, as a series or a process does, so new ones need the fitted ones; {_TOGETHER}, "
    "and NaN for the outcomes to predict",
    "untold": "has rows that are not those of any argument, so they cannot be tested one by one. Filter or reshape "
    f"the table outside the model, pass it in, and fit again; or {_TOGETHER}",
    "levels": "changes with which levels there are or their order, as with a.mean(), a[-1], cumsum(a), L @ z or an "
    "array in an order of its own. Pass the values of groups through ppl.data with dims=, or declare every level with "
    "ppl.dim, in one order, both to fit and to predict",
}


@dataclass
class Comparison:
    """A comparison of a model's data with a fit's."""

    probe: Probe
    layout: Layout
    record: Provenance
    groups: Groups
    verdict: Verdict
    probe_of: Callable[..., Probe]  # another model
    where: str

    def __post_init__(self) -> None:
        self.model, self.labels = self.probe.model, self.probe.model._frozen.labels
        self.observed, self.constant = fitted_data(self.groups)
        self.outcomes = [site for name, site in self.layout.of_kind("observe").items() if name in self.observed]

    # Identity

    def has_labelled_rows(self, site: Site) -> bool:
        dim = site.dims[0] if site.dims else None
        return dim in self.layout.dimensions.labels and dim not in self.verdict.numbered

    def has_grown(self, old: int, new: int) -> bool:
        """Whether rows that did not pass were so many in the fit, and are so many now."""
        sizes = (
            (self.observed[s.name].shape[:1], s.shape[:1]) for s in self.outcomes if s.name in self.verdict.failures
        )
        return ((old,), (new,)) in sizes

    def keeps_rows(self, site: Site) -> bool:
        """Whether a parameter of unlabelled rows has the fitted entries: in the fitted data, or at a series' start."""
        is_series = not self.verdict.failures.keys().isdisjoint([site.name, *self.layout.likelihoods])
        return self.is_fitted or (is_series and not site.imputes and site.name not in self.layout.discrete)

    @cached_property
    def is_fitted(self) -> bool:
        """An outcome that is None stands for the fitted one only where the fitted rows are what is asked for."""
        is_given = self.where != "predict" or all(site.value is not None for site in self.outcomes)
        return is_given and self._may_be_fitted

    @cached_property
    def _may_be_fitted(self) -> bool:
        for site in self.outcomes:
            fitted = self.observed[site.name]
            if isinstance(site.value, np.ndarray) and not np.array_equal(fitted, site.value, equal_nan=True):
                return False
            if site.shape != fitted.shape or not self._has_fitted_labels(site):
                return False
        return self._is_same_call or all(map(self._begins_as_fitted, self._row_keys))

    @cached_property
    def _row_keys(self) -> list[str]:
        """The sites that hold what is known of the rows, besides their outcomes."""
        own = [name for name in self.probe.values if name in self._signatures]
        return [name for name in self.layout.likelihoods if name in self._signatures or not self._signatures] + own

    @cached_property
    def _is_same_call(self) -> bool:
        """Whether it is the fitted body on the fitted arrays, whatever its other arguments."""
        stored = self.record.verdict
        is_small = all(arguments.is_hashed_whole(each) for each in arguments.columns_of(self.model).values())
        is_same_body = stored is not None and stored.body == arguments.identity(self.model)[0]
        return is_same_body and is_small and not self.moved and self.record.has_arrays_of(self.model)

    @cached_property
    def _signatures(self) -> Mapping[str, Any]:
        """The fit's signatures; or if it has none, those of the first rows, if these can be seen to be its own."""
        if self.record.signatures:
            return self.record.signatures
        sizes = {site.shape[0]: len(self.observed[site.name]) for site in self.outcomes if site.shape}
        if any(fitted > size for size, fitted in sizes.items()):
            return {}
        cuts = [Cut(members_of(self.model, size), size, np.arange(old)) for size, old in sizes.items() if old < size]
        start = self.probe_of(with_cuts(self.model, cuts, self.verdict.counts)) if cuts else self.probe
        stored = self.observed | self.constant
        data = [s for s in start.layout.of_kind("observe", "data").values() if s.name in stored and s.value is not None]
        is_seen = bool(data) and all(np.array_equal(stored[s.name], s.value, equal_nan=True) for s in data)
        is_known = self.record.has_arrays_of(start.model) if self.record.inputs is not None else is_seen
        return signatures(start, self.verdict) if is_known else {}

    def _begins_as_fitted(self, key: str) -> bool:
        return key in self._signatures and begins_with(self.probe([key])[key], self._signatures[key])

    def _has_fitted_labels(self, site: Site) -> bool:
        """Whether each of its dimensions starts with the labels that were fitted."""
        labels = self.layout.dimensions.labels
        dims = [dim for dim in site.dims or () if dim in labels and dim in self.labels]
        return all(are_same(labels[dim][: len(self.labels[dim])], self.labels[dim]) for dim in dims)

    def _has_fitted_outcomes(self, site: Site) -> bool:
        """Whether its first values are the fitted ones. A series that goes on needs all of those."""
        fitted = self.observed.get(site.name)
        if fitted is None or fitted.ndim != len(site.shape) or (np.array(site.shape) < fitted.shape).any():
            return False
        start = site.value[tuple(map(slice, fitted.shape))] if isinstance(site.value, np.ndarray) else np.nan
        may_lack = not site.is_tied or site.shape == fitted.shape
        return bool(((start == fitted) | np.isnan(fitted) | (np.isnan(start) & may_lack)).all())

    # What did not pass

    def check(
        self,
        unseen: Mapping[str, Unseen],
        along: Mapping[str, list[Axis | None]],
        wanted: Collection[str] | None,
        may_be_new: bool,
    ) -> None:
        """Refuse unless each site that counts has passed, or starts with the fitted rows as they were."""
        own = [name for name, axes in along.items() if any(axis and axis.name == ROWS for axis in axes)]
        own = [name for name in own if name not in self.layout.discrete and not self.layout.sites[name].imputes]
        kept = [name for name in own if self.keeps_rows(self.layout.sites[name])]
        if own and not kept and not may_be_new and self._may_be_fitted:
            raise ModelError(
                f"{self.layout.sites[own[0]].where} has a value for each row, and these may be the fitted rows or new "
                'ones like them; pass the outcomes too for the fitted rows, or new_levels="sample" for new ones'
            )
        self._check_not_cut()
        if not self.is_fitted:
            self._check_complete()
        failures = self._failures(unseen)
        keys = [key for key in failures if self._counts(key, [*unseen, *kept], wanted)]
        keys = [key for key in keys if failures[key] in ("changes", "levels") or not self._is_unfitted(key)]
        needed = self._row_keys if kept and not self.is_fitted else []
        if not keys or (self._is_same_call and self._may_be_fitted):
            return
        has_first_rows = self.record.has_first_rows_of(self.model)
        for key in [*keys, *needed]:
            site = self.layout.sites[site_of(key)]
            needs_outcomes = site.kind == "observe" and (site.is_tied or key.endswith(VALUE) or bool(kept))
            is_fitted = self._has_fitted_labels(site) and (not needs_outcomes or self._has_fitted_outcomes(site))
            if not is_fitted or not has_first_rows or not (key.endswith(VALUE) or self._begins_as_fitted(key)):
                culprit = self.layout.sites[site_of(key if key in keys else keys[0])]
                hint = "; or leave it out with keep=" if culprit.kind == "deterministic" else ""
                raise ModelError(f"{culprit.where} {_CAUSES[failures.get(key, failures[keys[0]])]}{hint}")
        for site in (site for site in self.outcomes if site.name in keys and site.shape):
            if reads_future(self.probe, self.probe_of, site, len(self.observed[site.name])):
                raise ModelError(
                    f"{site.where}: a new row's distribution is worked out from an outcome that is missing, as a lag "
                    "is after the first step; predict one step at a time, or write the series with AR or StateSpace"
                )

    def _check_complete(self) -> None:
        """Refuse a row whose distribution reads a missing number."""
        columns = arguments.columns_of(self.model)
        numbers = {name: each for name, each in columns.items() if "float" in str(getattr(each, "dtype", "")).lower()}
        missing_mask = {name: np.isnan(np.asarray(each, float)) for name, each in numbers.items()}
        missing_mask = {name: each.reshape(len(each), -1).any(1) for name, each in missing_mask.items() if each.any()}
        if missing_mask:
            for name, site in self.layout.likelihoods.items():
                for array in (array for array in self.probe([name])[name] if array.ndim and array.size):
                    rows = np.isnan(array).reshape(len(array), -1).any(1)
                    causes = [
                        key for key, flags in missing_mask.items() if flags.shape == rows.shape and flags[rows].all()
                    ]
                    if rows.any() and causes:
                        raise ModelError(
                            f"{site.where}: its distribution{at(first(rows))} reads a missing value, as of "
                            f"{causes[0]}; "
                            "drop such rows, fill them in, or model the predictor with impute=True"
                        )

    def _counts(self, key: str, parameters: Collection[str], wanted: Collection[str] | None) -> bool:
        site = self.layout.sites.get(site_of(key))
        if site is None or site.kind == "fixed" or (key.endswith(VALUE) and site.value is None):
            return False
        if key.endswith(WEIGHTS):
            return self.where == "log_likelihood"
        if site.kind == "param":
            return key in parameters and not site.imputes
        return site.is_likelihood or wanted is None or key in wanted

    def _is_unfitted(self, key: str) -> bool:
        """Whether it is an outcome that the fit never had, and so has no fitted rows to go with."""
        site = self.layout.sites[site_of(key)]
        return site.kind == "observe" and site.name not in self.observed and site.name not in self.record.families

    def _check_not_cut(self) -> None:
        """Codes, constants and parameters with no dims= go with the fitted labels as a whole."""
        carried = {dim for each in (*self.record.carried.values(), *self.record.constants.values()) for dim in each}
        carried |= {dim for dim, each in self.layout.dimensions.items() if each.is_indexed}
        for dim in carried & self.record.dimensions.keys() & self.labels.keys():
            if outline(self.labels[str(dim)]) != self.record.dimensions[str(dim)]:
                raise ModelError(f'the fit was cut or sorted along "{dim}"; pass the whole fit')

    def _failures(self, unseen: Mapping[str, Unseen]) -> Failures:
        """The sites that fail, by the verdict, and by what only this data can show."""
        grown = [dim for dim, own in self.moved.items() if (positions(own, self.labels[dim]) < 0).any()]
        trials = Trials(self.probe, copy.deepcopy(self.verdict), [len(self.moved[dim]) for dim in grown])
        failures = self._of_sides() | self._of_series(unseen)
        if self.verdict is self.record.verdict and not self._may_be_fitted:
            found = trials.on_rows(self.model, row_cuts(self.model, self.probe.layout, singles=1))
            failures |= {key: cause for key, cause in found.items() if cause == "changes"}
        of_levels = {key for dim in self.moved for key in self._of_levels(trials, dim, dim in grown)}
        return failures | dict.fromkeys(sorted(of_levels), "levels") | self.verdict.failures

    @cached_property
    def moved(self) -> dict[str, Labels]:
        """The labels of the dimensions for which the data gives others than were fitted."""
        shared = [(dim, self.layout.dimensions[dim], own) for dim, own in self.layout.dimensions.labels.items()]
        shared = [each for each in shared if each[0] in self.labels and each[0] not in self.verdict.numbered]
        return {dim: own for dim, each, own in shared if each.given is not None or not are_same(own, self.labels[dim])}

    def _of_sides(self) -> Failures:
        failures: Failures = {}
        sizes = {name: arguments.shape_of(v) for name, v in arguments.variables(self.model).items()}
        for side in (side for side in self.verdict.sides if self.record.has_other(self.model, side, self.verdict)):
            found = {key: cause for key, cause in side.failures.items() if cause == "changes"}
            if side.dim in self.moved:
                given = self.layout.dimensions[side.dim].given
                given, fitted = self.moved[side.dim] if given is None else given, self.labels[side.dim]
                is_reordered = len(given) == len(fitted) and (positions(given, fitted) >= 0).all()
                found = side.reordered if is_reordered else side.failures
                # Its own order holds only for arrays that have just the levels of the rows.
                is_short = any(len(given) not in sizes.get(name, ()) for name in side.members)
                if is_short and side.order != self.verdict.orders.get(side.dim, self._usual_order(side.dim)):
                    found = dict.fromkeys(self.probe.keys(), "")
            if side.dim in self.layout.dimensions.labels and not self.layout.dimensions[side.dim].is_declared:
                levels = levels_of(self.model, side.members, self.layout.dimensions.labels[side.dim])
                found = found | (side.reordered if (np.diff(levels) < 0).any() else {})
            failures |= dict.fromkeys(found, "levels" if side.dim else "changes")
        return failures

    def _usual_order(self, dim: str) -> str:
        return "given" if self.layout.dimensions[dim].is_declared else "fitted"

    def _of_series(self, unseen: Mapping[str, Unseen]) -> Failures:
        """New entries of a process need the fitted ones, and so does a fitted unit's series at other times."""
        sites = self.layout.sites
        tied = [name for name, flags in unseen.items() if sites[name].is_tied and max(flags) >= sites[name].batch_ndim]
        for site in self.outcomes:
            if not site.time_axis or not site.dims or site.dims[site.time_axis] not in self.moved:
                continue
            dim, rows = site.dims[site.time_axis], site.dims[0]
            times, fitted = self.moved[dim], self.labels[dim]
            is_new_unit = (
                rows != dim and rows in self.moved and (positions(self.moved[rows], self.labels[rows]) < 0).all()
            )
            if not is_new_unit and not are_same(times[: len(fitted)], fitted[: len(times)]):
                tied.append(site.name)
            elif skips_times(fitted, times):
                raise ModelError(
                    f'{site.where}: the labels of "{dim}" skip some times, and each would count as one step; '
                    "list every time up to the last"
                )
        return dict.fromkeys(tied, "tied")

    def _of_levels(self, trials: Trials, dim: str, is_grown: bool) -> Failures:
        """What changes with a dimension's levels, where the verdict could not tell."""
        frozen, dimension = self.model._frozen, self.layout.dimensions[dim]
        order = frozen.orders.get(dim, self._usual_order(dim))
        failures: Failures = {}
        if dim not in self.verdict.varied and dimension.is_declared and order != "fitted":
            failures = trials.attempt(with_orders(self.model, {**frozen.orders, dim: "fitted"}), [])
            is_unproven = self.verdict is not self.record.verdict and "raises" in failures.values()
            failures = {} if is_unproven else failures
        if is_grown and order == "fitted":
            # A level after the new ones shows a.mean() and a[-1], and one before them cumsum(a).
            labels = self.moved[dim]
            spare = spare_labels(labels, 2)
            before = spare[:0] if are_appended(dimension, self.labels[dim]) else spare[:1]
            failures = trials.attempt(self.model._under(frozen=replace(frozen, spare={dim: (before, spare[1:])})), [])
        return failures
