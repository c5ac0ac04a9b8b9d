"""Refuse new data that a model cannot be run on, given how its rows depend on each other.

| The rows are | New data that is allowed |
|---|---|
| Apart | Any |
| In order | Rows whose labels start where the fitted ones did, with any inputs. Any others with `alone=True`. |
| Neither | The fitted rows as they were, and rows after them that leave those as they were. |

Rows are *apart* if each comes out the same without the others, and *in order* if it does without the later ones. A
*key* names a part of a site, such as its distribution's arguments or its data. A *cause* says why a key's rows are not
apart, and `_REFUSALS` explains each. An *extent* is an axis of the outcomes, with its causes and its *members*, the
arguments along it. The *verdict*, from `rows.py`, holds the extents. A dimension has *moved* if its labels are not the
fitted ones.
"""

from collections.abc import Collection

from ppl._fit.record import Cause, Causes, Extent
from ppl._language.interpreter import Site
from ppl._language.times import are_regular, skips_times
from ppl._matching.fitted_rows import Comparison, Purpose
from ppl._matching.levels import changed_by_new_levels
from ppl._matching.new_levels import Along, are_appended, grown_axes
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


def check_new_rows(comparison: Comparison, along: Along, kept: Collection[str], wanted: Collection[str] | None) -> None:
    """Refuse unless the verdict on each site that counts allows this data.

    `kept` names the parameters whose unlabelled entries were taken for the fitted rows' own. `wanted` names the derived
    values that count, or is None for all.
    """
    if comparison.is_fitted_call:
        return
    _check_declared(comparison)
    grown = {name: axes for name, axes in along.items() if grown_axes(axes)}
    causes = _standing_causes(comparison, grown)
    keys = [key for key in causes if _is_read(comparison, key, causes[key], [*grown, *kept], wanted)]
    if not keys:
        return
    has_first_rows = all(comparison.first_rows.values()) and (not kept or comparison.starts_as_fitted)

    def later_in_the_report(key: str) -> tuple[bool, bool]:
        """A sort key that puts first the causes that alone=True would not lift, and among equals the outcomes."""
        return causes[key] == "in order", key not in comparison.layout.likelihoods

    for key in sorted(keys, key=later_in_the_report):
        site = comparison.layout.sites[site_of(key)]
        if not has_first_rows or not _is_as_fitted(comparison, site, key, has_latents=bool(kept)):
            takes_alone = comparison.purpose in (Purpose.PREDICT, Purpose.SCORE)
            alone = "pass alone=True" if takes_alone else "call predict with alone=True"
            hint = "; or leave it out with keep=" if site.kind in ("deterministic", "draw") else ""
            raise ModelError(f"{site.where} {_REFUSALS[causes[key]].format(alone=alone)}{hint}")


def _standing_causes(comparison: Comparison, grown: Along) -> Causes:
    """The causes that hold against this data, unless it starts with the fitted rows as they were."""
    causes = _causes_of_levels(comparison, grown)
    for extent in comparison.verdict.extents:
        if not extent.is_rows and not _has_moved(comparison, extent):
            continue
        standing = extent.causes
        if comparison.alone or _goes_on(comparison, extent):
            standing = {key: cause for key, cause in standing.items() if cause != "in order"}
        causes = worse(causes, standing)
    return causes


def _is_as_fitted(comparison: Comparison, site: Site, key: str, has_latents: bool) -> bool:
    """Whether a site starts with its fitted labels and results, and with its fitted outcomes where those matter.

    They matter for a series, for the key of the data itself, and if parameters keep fitted entries by row
    (`has_latents`). A site that was added since the fit has no results to compare, and passes if the rows are the
    fitted ones.
    """
    is_data = key.endswith(VALUE)
    needs_outcomes = site.name in comparison.observed and (site.is_tied or is_data or has_latents)
    if needs_outcomes and not comparison.starts_with_fitted_values(site):
        return False
    if not comparison.has_fitted_labels(site):
        return False
    return is_data or comparison.begins_as_fitted(key) or comparison.may_be_fitted


def _is_read(
    comparison: Comparison, key: str, cause: Cause, parameters: Collection[str], wanted: Collection[str] | None
) -> bool:
    """Whether a key with this cause affects what the call returns.

    A prior does only if it is of one of `parameters`, and a derived value only if it is `wanted`.
    """
    site = comparison.layout.sites.get(site_of(key))
    if site is None or site.kind == "fixed" or (key.endswith(VALUE) and site.value is None):
        return False
    if key.endswith(WEIGHTS):
        return comparison.purpose is Purpose.SCORE
    if site.kind == "param":
        return key in parameters and not site.imputes
    was_fitted = site.name in comparison.observed or site.name in comparison.record.families
    if site.kind == "observe" and not was_fitted:
        return cause in ("changes", "levels")  # it has no fitted rows to go on from
    return site.is_likelihood or wanted is None or is_selected(key, wanted)


def _has_moved(comparison: Comparison, extent: Extent) -> bool:
    """Whether a later axis of the outcomes, such as a panel's times, has another length or other labels than fitted.

    If the model takes a statistic along the axis, other data in the arguments that go by that axis alone counts too.
    """
    has_other_length = any(length != extent.size for length in lengths_of(comparison.model, extent).values())
    if has_other_length or any(dim in comparison.moved for dim in extent.dims):
        return True
    by_row = {name for each in comparison.verdict.extents if each.is_rows for name in each.members}
    return "changes" in extent.causes.values() and not comparison.has_fitted_arrays(extent.members.keys() - by_row)


def _goes_on(comparison: Comparison, extent: Extent) -> bool:
    """Whether an extent goes on from the fit: its labels, or else its table's index, start as the fitted ones did.

    A later axis also passes if every row is a new unit, such as a new person, whose series starts afresh. Labels that
    start rightly but then skip some of a series' regular times raise an error.
    """
    dimensions = comparison.layout.dimensions
    if not extent.is_rows and _has_only_new_units(comparison):
        return True
    if any(_is_longer_without_its_past(comparison, site) for site in comparison.outcomes if site.name in extent.causes):
        return False
    dims = [dim for dim in extent.dims if dim in dimensions.labels and dim in comparison.labels]
    if not dims:  # the index of a table may label the rows instead
        are_same_indexes = [is_same for name, is_same in comparison.first_rows.items() if name.endswith(".index")]
        return extent.is_rows and bool(are_same_indexes) and all(are_same_indexes)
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


def _has_only_new_units(comparison: Comparison) -> bool:
    """Whether some dimension that labels the rows, such as the people of a panel, has none of the fitted labels."""
    of_rows = [dim for extent in comparison.verdict.extents if extent.is_rows for dim in extent.dims]
    listed = {dim: comparison.layout.dimensions[dim].listed for dim in of_rows if dim in comparison.moved}
    return any((positions(labels, comparison.labels[dim]) < 0).all() for dim, labels in listed.items())


def _is_longer_without_its_past(comparison: Comparison, site: Site) -> bool:
    """Whether an outcome is a series with more steps than were fitted, and no values. That would be no forecast."""
    is_longer = site.is_tied and site.event_shape > comparison.observed[site.name].shape[site.batch_ndim :]
    return is_longer and (site.value is None or bool(site.absent.all()))


def _check_declared(comparison: Comparison) -> None:
    """Refuse a declared dimension in another order, if the codes or columns that go with it are the user's own."""
    layout = comparison.layout
    along_outcomes = {dim for extent in comparison.verdict.extents for dim in extent.dims}
    along_outcomes |= {dim for site in layout.likelihoods.values() for dim in site.dims or ()}
    parameters = [site for site in layout.of_kind("param").values() if not site.imputes]
    for dim, own in comparison.moved.items():
        if dim in along_outcomes or layout.dimensions[dim].is_indexed or comparison.starts_with_fitted_labels(dim):
            continue
        # A parameter without dims= may lie along it if it has its length.
        if any(dim in site.dims if site.dims else len(own) in site.shape for site in parameters):
            raise ModelError(
                f'dim("{dim}") lists {some(quoted(own))}, but {some(quoted(comparison.labels[dim]))} were fitted, and '
                "no ppl.index reads it, so the data cannot be matched to them; list the fitted labels first, in their "
                "order, and put the codes or the columns that go with them in that order too"
            )


def _causes_of_levels(comparison: Comparison, grown: Along) -> Causes:
    """The causes that come from the levels that this data has. `grown` has the parameters with new entries."""
    layout = comparison.layout
    verdict = comparison.verdict
    causes: Causes = {}
    # What the fit found to depend on the levels counts if the levels, or the arguments that go by them, have changed.
    for dim, groups in verdict.groups.items():
        is_sized_by_data = verdict.orders[dim] == "given" and dim in comparison.moved
        if is_sized_by_data or not comparison.has_fitted_arrays(groups.members):
            causes |= dict.fromkeys(groups.causes, "levels")

    # New groups must not change the results of the others, as they would through a mean over the groups.
    along_rows = {dim for extent in verdict.extents for dim in extent.dims}
    with_unknowns = {dim for name in grown for dim in layout.sites[name].dims or ()} - along_rows
    for dim, own in comparison.moved.items():
        has_new_labels = (positions(own, comparison.labels[dim]) < 0).any()
        is_of_groups = dim in with_unknowns or layout.dimensions[dim].is_indexed
        if has_new_labels and is_of_groups and verdict.orders.get(dim) != "given":
            are_last = are_appended(layout.dimensions[dim], comparison.labels[dim])
            causes |= dict.fromkeys(changed_by_new_levels(comparison.probe, verdict, dim, are_last), "levels")

    for name, axes in grown.items():
        site = layout.sites[name]
        has_longer_events = site.is_tied and max(grown_axes(axes)) >= site.batch_ndim
        if has_longer_events and not comparison.alone and not comparison.has_fitted_labels(site):
            causes[name] = "in order"  # the new entries of a process need the fitted ones
    return causes
