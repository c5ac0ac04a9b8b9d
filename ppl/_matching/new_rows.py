"""Which new data each verdict allows.

| Verdict | New data |
|---|---|
| Apart | Any |
| In order | Rows whose labels start where the fitted ones did, with any inputs. Any others with `alone=True`. |
| Neither | The fitted rows as they were, and rows after them that leave those as they were. |
"""

from collections.abc import Collection, Mapping

from ppl._fit.record import Cause, Causes, Extent
from ppl._language.interpreter import Site
from ppl._language.times import are_regular, skips_times
from ppl._matching.fitted_rows import Comparison, Purpose
from ppl._matching.levels import changed_by_new_levels
from ppl._matching.new_levels import Unseen, are_appended
from ppl._matching.probing import VALUE, WEIGHTS, site_of
from ppl._matching.rows import worse
from ppl._matching.trials import lengths_of
from ppl._trees import is_selected
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import are_same, positions

_REFUSALS: dict[Cause, str] = {
    "in order": "depends on the rows before each, as a series does, and these rows are not known to start where the "
    "fitted ones did. To go on from the fit, pass the fitted rows too, as they were, then the new ones with NaN for "
    "their outcomes. For other inputs at the fitted times, label those with ppl.dim, and fit again. If these rows are "
    "a whole series of their own, {alone}",
    "changes": "comes out otherwise for a row when other rows are left out. The likely cause is something that the "
    "body works out from all the rows, such as a mean, a range, ranks, codes or dummies. Keep a statistic with "
    "ppl.constant, let ppl.index make codes, make a column categorical for its dummies, and fit again",
    "raises": "cannot be worked out from some of the rows alone, as the body then fails. The likely cause is a fixed "
    "shape=, dummies of a column that is not categorical, or rows that are not passed as arguments. Give parameters "
    "dims=, pass every column, and fit again",
    "untold": "has rows that are not those of any argument, so they cannot be tested one by one. Pass its data to the "
    "model as arrays or tables, and fit again",
    "levels": "changes with which levels there are or their order, as with a.mean(), a[-1], cumsum(a), L @ z or an "
    "array in an order of its own. Pass the values of groups through ppl.data with dims=, from a Series with their "
    "labels, or declare every level with ppl.dim, in one order, both to fit and to predict",
}


def check_new_rows(
    comparison: Comparison, unseen: Mapping[str, Unseen], kept: Collection[str], wanted: Collection[str] | None
) -> None:
    """Refuse unless the verdict on each site that counts allows this data.

    `kept` names the parameters whose unlabelled entries were taken for the fitted rows' own.
    """
    if comparison.is_same_call and comparison.may_be_fitted:
        return
    _check_declared(comparison)
    causes = _of_levels(comparison, unseen)
    for extent in comparison.verdict.extents:
        if extent.is_rows or _has_moved(comparison, extent):
            is_continued = comparison.alone or _goes_on(comparison, extent)
            standing = {key: why for key, why in extent.causes.items() if why != "in order" or not is_continued}
            causes = worse(causes, standing)
    keys = [key for key in causes if _counts(comparison, key, causes[key], [*unseen, *kept], wanted)]
    if not keys:
        return
    has_first_rows = all(comparison.first_rows().values()) and (not kept or comparison.starts_as_fitted)
    for key in sorted(keys, key=lambda key: (causes[key] == "in order", key not in comparison.layout.likelihoods)):
        site = comparison.layout.sites[site_of(key)]
        if not has_first_rows or not _is_as_fitted(comparison, site, key, bool(kept)):
            takes_alone = comparison.purpose in (Purpose.PREDICT, Purpose.SCORE)
            alone = "pass alone=True" if takes_alone else "call predict with alone=True"
            hint = "; or leave it out with keep=" if site.kind in ("deterministic", "draw") else ""
            raise ModelError(f"{site.where} {_REFUSALS[causes[key]].format(alone=alone)}{hint}")


def _is_as_fitted(comparison: Comparison, site: Site, key: str, has_latents: bool) -> bool:
    """Whether a site starts as it did in the fit. One that was added since has only the others to go by."""
    needs_outcomes = site.name in comparison.observed and (site.is_tied or key.endswith(VALUE) or has_latents)
    if needs_outcomes and not comparison.starts_with_fitted_values(site):
        return False
    if not comparison.has_fitted_labels(site):
        return False
    return key.endswith(VALUE) or comparison.begins_as_fitted(key) or comparison.may_be_fitted


def _counts(
    comparison: Comparison, key: str, cause: Cause, parameters: Collection[str], wanted: Collection[str] | None
) -> bool:
    """Whether the result reads this part of a site."""
    site = comparison.layout.sites.get(site_of(key))
    if site is None or site.kind == "fixed" or (key.endswith(VALUE) and site.value is None):
        return False
    if key.endswith(WEIGHTS):
        return comparison.purpose is Purpose.SCORE
    if site.kind == "param":
        return key in parameters and not site.imputes
    if site.kind == "observe" and site.name not in comparison.observed and site.name not in comparison.record.families:
        return cause in ("changes", "levels")  # the fit never had it, so it has no fitted rows to go on from
    return site.is_likelihood or wanted is None or is_selected(key, wanted)


def _has_moved(comparison: Comparison, extent: Extent) -> bool:
    """Whether a later axis of the outcomes has another length or other labels, or a statistic along it other data."""
    lengths = set(lengths_of(comparison.model, extent).values())
    if lengths - {extent.size} or not comparison.moved.keys().isdisjoint(extent.dims):
        return True
    by_row = {name for each in comparison.verdict.extents if each.is_rows for name in each.members}
    return "changes" in extent.causes.values() and not comparison.has_fitted_arrays(extent.members.keys() - by_row)


def _goes_on(comparison: Comparison, extent: Extent) -> bool:
    """Whether an extent's labels start where the fitted ones did, and skip no time. New units start afresh."""
    dimensions = comparison.layout.dimensions
    units = [dim for each in comparison.verdict.extents if each.is_rows for dim in each.dims if dim in comparison.moved]
    are_new = any((positions(dimensions[dim].listed, comparison.labels[dim]) < 0).all() for dim in units)
    if are_new and not extent.is_rows:
        return True
    for site in (site for site in comparison.outcomes if site.is_tied and site.name in extent.causes):
        is_longer = site.shape[site.batch_ndim :] > comparison.observed[site.name].shape[site.batch_ndim :]
        if is_longer and (site.value is None or site.absent.all()):
            return False  # it would be no forecast
    dims = [dim for dim in extent.dims if dim in dimensions.labels and dim in comparison.labels]
    if not dims:
        keys = [is_same for name, is_same in comparison.first_rows().items() if name.endswith(".index")]
        return extent.is_rows and bool(keys) and all(keys)
    for dim in dims:
        own = dimensions[dim].listed
        fitted = comparison.labels[dim]
        if not are_same(own[: len(fitted)], fitted[: len(own)]):
            return False
        if set(extent.causes.values()) == {"in order"} and are_regular(fitted) and skips_times(fitted, own):
            raise ModelError(
                f'the labels of "{dim}" skip some times, and each would count as one step; list every time up to the '
                "last, or pass alone=True if the model reads how long each step is"
            )
    return True


def _check_declared(comparison: Comparison) -> None:
    """The codes and the columns that go with a declared dimension are the user's, and cannot follow its labels."""
    along_outcomes = {dim for extent in comparison.verdict.extents for dim in extent.dims}
    along_outcomes |= {dim for site in comparison.layout.likelihoods.values() for dim in site.dims or ()}
    for dim, own in comparison.moved.items():
        fitted = comparison.labels[dim]
        is_matched = dim in along_outcomes or comparison.layout.dimensions[dim].is_indexed
        if is_matched or are_same(own[: len(fitted)], fitted):
            continue
        parameters = [site for site in comparison.layout.of_kind("param").values() if not site.imputes]
        if any(dim in site.dims if site.dims else len(own) in site.shape for site in parameters):
            raise ModelError(
                f'dim("{dim}") lists {some(quoted(own))}, but {some(quoted(fitted))} were fitted, and no ppl.index '
                "reads it, so the data cannot be matched to them; list the fitted labels first, in their order, and "
                "put the codes or the columns that go with them in that order too"
            )


def _of_levels(comparison: Comparison, unseen: Mapping[str, Unseen]) -> Causes:
    """What changes with the levels that this data has."""
    layout = comparison.layout
    verdict = comparison.verdict
    causes: Causes = {}
    for dim, groups in verdict.groups.items():
        is_sized_by_data = verdict.orders[dim] == "given" and dim in comparison.moved
        if is_sized_by_data or not comparison.has_fitted_arrays(groups.members):
            causes |= dict.fromkeys(groups.causes, "levels")
    along_rows = {dim for extent in verdict.extents for dim in extent.dims}
    for dim, own in comparison.moved.items():
        is_grown = (positions(own, comparison.labels[dim]) < 0).any()
        has_unknowns = dim not in along_rows and any(dim in (layout.sites[name].dims or ()) for name in unseen)
        if (
            is_grown
            and (has_unknowns or layout.dimensions[dim].is_indexed)
            and verdict.orders.get(dim, "fitted") == "fitted"
        ):
            are_last = are_appended(layout.dimensions[dim], comparison.labels[dim])
            causes |= dict.fromkeys(changed_by_new_levels(comparison.probe, verdict, dim, are_last), "levels")
    for name, flags in unseen.items():
        site = layout.sites[name]
        has_longer_events = site.is_tied and max(flags) >= site.batch_ndim
        if has_longer_events and not comparison.alone and not comparison.has_fitted_labels(site):
            causes[name] = "in order"  # the new entries of a process need the fitted ones
    return causes
