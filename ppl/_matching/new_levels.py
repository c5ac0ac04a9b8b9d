"""What becomes of the labels that a fit has not seen."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from ppl._fit.record import Verdict
from ppl._language.dimensions import Dimension
from ppl._language.frozen import unseen_labels
from ppl._language.hierarchy import has_learnt_prior
from ppl._language.layout import Layout
from ppl._language.times import skips_times
from ppl._matching.probing import Axis
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import Labels, checked_positions, folded, positions

NewLevels: TypeAlias = str | Mapping[str, str]
Along: TypeAlias = Mapping[str, list[Axis | None]]  # what each axis of each parameter follows
Unseen: TypeAlias = dict[int, np.ndarray]  # by axis of a parameter, flags for the labels that its fit has not met
_MODES = ("error", "sample", "typical")


def unseen_along(along: list[Axis | None]) -> Unseen:
    return {number: axis.places < 0 for number, axis in enumerate(along) if axis and (axis.places < 0).any()}


def entries(unseen: Unseen, shape: tuple[int, ...]) -> np.ndarray:
    """Flags for the entries that have any such label."""
    flags = np.zeros(shape, bool)
    for axis, is_new in unseen.items():
        flags[(slice(None),) * axis + (is_new,)] = True
    return flags


def open_dimensions(new_levels: NewLevels, verdict: Verdict) -> set[str] | None:
    """The only dimensions in which `index` may meet a new label, as far as is known before the body has run."""
    modes = new_levels if isinstance(new_levels, Mapping) else {"": new_levels}
    if not all(isinstance(mode, str) and mode in _MODES for mode in modes.values()):
        raise ModelError(
            f'new_levels must be "error", "sample" or "typical", or a dict of those by dimension, not {new_levels!r}'
        )
    if modes.get("", "error") != "error":
        return None
    return {dim for dim, mode in modes.items() if mode != "error"}.union(verdict.numbered)


def typical_dimensions(
    new_levels: NewLevels,
    layout: Layout,
    fitted: Mapping[str, Labels],
    along: Along,
    numbered: Collection[str],
    unused: Mapping[str, list[int]],
) -> list[str]:
    """The dimensions whose new levels go to their prior's centre. A new label that is not covered is refused."""
    if isinstance(new_levels, Mapping) and (unknown := [dim for dim in new_levels if dim not in layout.dimensions]):
        raise ModelError(
            f"new_levels names {some(map(repr, unknown))}, but the dimensions are {some(layout.dimensions)}"
        )
    users = {dim: [name for name in along if dim in (a and a.name for a in along[name])] for dim in layout.dimensions}
    typical = []
    for dim, labels in layout.dimensions.labels.items():
        is_indexed = layout.dimensions[dim].is_indexed
        # A row's own class or imputed value is new with each new row.
        needed = [n for n in users[dim] if is_indexed or not (n in layout.discrete or layout.sites[n].imputes)]
        if dim not in fitted or dim in numbered or not (needed or is_indexed):
            continue
        places = checked_positions(labels, fitted[dim], f'the fit\'s dimension "{dim}"')
        new = labels[((places < 0) | np.isin(places, unused.get(dim, ()))) & layout.dimensions[dim].is_used]
        if not len(new):
            continue
        if isinstance(new_levels, Mapping):
            mode = new_levels.get(dim, "error")
        else:
            is_covered = _is_learnt(layout, dim, users) or _is_open_ended(layout, dim, users[dim])
            mode = new_levels if is_covered else "error"
        if mode == "error":
            raise unseen_labels(dim, new, labels[layout.dimensions[dim].codes[0]] if is_indexed else None)
        known = set(folded(fitted[dim].delete(unused.get(dim, []))))
        is_alike = np.array([isinstance(label, str | tuple) and label in known for label in folded(new)])
        if is_alike.any():
            raise ModelError(
                f'{some(quoted(new[is_alike]))} in "{dim}" differs from a fitted label only by case or outer spaces; '
                "correct it"
            )
        typical += [dim] if mode == "typical" else []
    return typical


def _is_open_ended(layout: Layout, dim: str, users: Collection[str]) -> bool:
    """Whether a dimension is that of an outcome's rows, or a series' time, and so no factor with a list of levels."""
    rows = [site.dims[0] for site in layout.likelihoods.values() if site.dims]
    is_rows = dim in rows and not layout.dimensions[dim].is_indexed
    return is_rows or any(layout.sites[name].time_axis for name in users)


def _is_learnt(layout: Layout, dim: str, users: Mapping[str, Collection[str]]) -> bool:
    """Whether a parameter along a dimension has a prior that reads others, or is scaled by one that has no groups."""
    grouped = {name for each, names in users.items() for name in names if layout.dimensions[each].is_indexed}
    scales = set(layout.of_kind("param")) - grouped - set(users[dim])
    return any(has_learnt_prior(layout, name, scales) for name in users[dim])


def are_appended(dimension: Dimension, fitted: Labels) -> bool:
    """Whether the new labels come after all the fitted ones in their own order too, with no time skipped."""
    assert dimension.labels is not None
    listed = dimension.labels if dimension.given is None else dimension.given
    is_new = positions(listed, fitted) < 0
    is_sorted = dimension.is_declared or not fitted.is_monotonic_increasing or dimension.labels.is_monotonic_increasing
    return is_sorted and not (np.diff(is_new.astype(int)) < 0).any() and not skips_times(fitted, dimension.labels)


def check_new_entries(layout: Layout, fitted: Mapping[str, Labels], unseen: Mapping[str, Unseen], along: Along) -> None:
    """A new entry is drawn from its `param` alone, and one of a series is the next after the last."""
    for name, flags in unseen.items():
        site = layout.sites[name]
        time = along[name][site.time_axis] if site.time_axis else None
        is_longer = time is not None and time.name in fitted and (time.places < 0).any()
        if time and is_longer and not are_appended(layout.dimensions[time.name], fitted[time.name]):
            raise ModelError(
                f'{site.where} has new labels in "{time.name}", but they skip some times, or do not all come after the '
                "fitted ones; list every time up to the last, and to fill one in, declare it before fitting"
            )
        for factor in (each for each in layout.of_kind("factor").values() if not each.is_likelihood):
            variables = layout.graph.outputs[factor.name].value, layout.graph.outputs[name].value
            if not layout.is_traceable or layout.dependence.reading(*variables, entries(flags, site.shape)).any():
                raise ModelError(
                    f"{factor.where} may be part of the prior of {site.where}, and cannot be simulated, so a new level "
                    "cannot be drawn; write the whole prior as a distribution, mark a term of the likelihood with "
                    "likelihood=True, or declare the new levels with ppl.dim before fitting"
                )
