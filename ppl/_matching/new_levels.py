"""What becomes of the labels that a fit has not seen.

The user's `new_levels` gives each dimension a *mode*: "error" refuses a new label, "sample" draws its parameters from
their prior, and "typical" puts them at that prior's centre. A *numbered* dimension's labels only count the rows.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import numpy as np

from ppl._fit.record import Verdict
from ppl._language.dimensions import Dimension
from ppl._language.frozen import unseen_labels
from ppl._language.hierarchy import has_learnt_prior
from ppl._language.layout import Layout
from ppl._language.times import skips_times
from ppl._matching.draws import is_rows_own
from ppl._matching.fitted_rows import Comparison
from ppl._matching.probing import Axis
from ppl._utils.errors import ModelError, quoted, some
from ppl._utils.labels import Labels, checked_positions, folded, positions

NewLevels: TypeAlias = str | Mapping[str, str]  # one of the modes, for every dimension or by dimension
Along: TypeAlias = Mapping[str, list[Axis | None]]  # by parameter, where the entries of each axis stand in the fit
_MODES = ("error", "sample", "typical")


def grown_axes(axes: list[Axis | None]) -> dict[int, Axis]:
    """Those of a parameter's axes that have entries which the fit lacks, by their numbers."""
    return {number: axis for number, axis in enumerate(axes) if axis and (axis.places < 0).any()}


def new_entries(
    layout: Layout, along: Along, counts: Callable[[str], bool] = lambda dim: True
) -> dict[str, np.ndarray]:
    """By parameter that has any, flags for the entries that the fit lacks. `counts` picks the dimensions to look at."""
    found = {}
    for name, axes in along.items():
        flags = np.zeros(layout.sites[name].shape, bool)
        for number, axis in grown_axes(axes).items():
            if counts(axis.name):
                np.moveaxis(flags, number, 0)[axis.places < 0] = True
        if flags.any():
            found[name] = flags
    return found


def open_dimensions(new_levels: NewLevels, verdict: Verdict) -> set[str] | None:
    """The only dimensions in which `index` may meet a new label, or None if that is not known before the model runs.

    An invalid `new_levels` is refused here.
    """
    modes = new_levels.values() if isinstance(new_levels, Mapping) else [new_levels]
    if not all(isinstance(mode, str) and mode in _MODES for mode in modes):
        raise ModelError(
            f'new_levels must be "error", "sample" or "typical", or a dict of those by dimension, not {new_levels!r}'
        )
    if isinstance(new_levels, Mapping):
        return {dim for dim, mode in new_levels.items() if mode != "error"}.union(verdict.numbered)
    return set(verdict.numbered) if new_levels == "error" else None


def typical_dimensions(new_levels: NewLevels, comparison: Comparison, along: Along) -> list[str]:
    """Check every dimension's new labels, and return the dimensions that have some and whose mode is "typical".

    It refuses a new label whose mode is "error" or that looks misspelt, and a name in `new_levels` that is no
    dimension.
    """
    layout = comparison.layout
    named = new_levels if isinstance(new_levels, Mapping) else ()
    if unknown := [dim for dim in named if dim not in layout.dimensions]:
        raise ModelError(
            f"new_levels names {some(map(repr, unknown))}, but the dimensions are {some(layout.dimensions)}"
        )
    followed = {name: {axis.name for axis in axes if axis} for name, axes in along.items()}
    parameters_along = {dim: [name for name in along if dim in followed[name]] for dim in layout.dimensions}
    typical = []
    for dim, labels in layout.dimensions.labels.items():
        dimension = layout.dimensions[dim]
        has_effects = not all(is_rows_own(layout.sites[name], layout) for name in parameters_along[dim])
        is_matched = dim in comparison.labels and dim not in comparison.verdict.numbered
        if not is_matched or not (has_effects or dimension.is_indexed):
            continue
        new = _new_labels(comparison, dim)
        if not len(new):
            continue
        mode = _mode(new_levels, layout, dim, parameters_along)
        if mode == "error":
            raise unseen_labels(dim, new, labels[dimension.codes[0]] if dimension.is_indexed else None)
        _refuse_misspelt(comparison, dim, new)
        if mode == "typical":
            typical.append(dim)
    return typical


def _new_labels(comparison: Comparison, dim: str) -> Labels:
    """The labels of a dimension that are in use now, and that no fitted row had."""
    labels = comparison.layout.dimensions.labels[dim]
    places = checked_positions(labels, comparison.labels[dim], f'the fit\'s dimension "{dim}"')
    is_new = (places < 0) | np.isin(places, comparison.record.unused.get(dim, ()))
    return labels[is_new & comparison.layout.dimensions[dim].is_used]


def _refuse_misspelt(comparison: Comparison, dim: str, new: Labels) -> None:
    """Refuse a new label that equals a fitted one but for its case or outer spaces."""
    fitted = comparison.labels[dim].delete(comparison.record.unused.get(dim, []))
    known = set(folded(fitted))
    is_alike = np.array([isinstance(label, str | tuple) and label in known for label in folded(new)])
    if is_alike.any():
        raise ModelError(
            f'{some(quoted(new[is_alike]))} in "{dim}" differs from a fitted label only by case or outer spaces; '
            "correct it"
        )


def _mode(new_levels: NewLevels, layout: Layout, dim: str, parameters_along: Mapping[str, list[str]]) -> str:
    """The mode for a dimension's new levels.

    A single mode for all dimensions applies only to one with a learnt population, or to rows or times. A factor with
    fixed effects gets "error", unless a dict names it.
    """
    if isinstance(new_levels, Mapping):
        return new_levels.get(dim, "error")
    is_covered = _is_learnt(layout, dim, parameters_along) or _is_open_ended(layout, dim, parameters_along[dim])
    return new_levels if is_covered else "error"


def _is_open_ended(layout: Layout, dim: str, parameters: Collection[str]) -> bool:
    """Whether a dimension is that of an outcome's rows, or a series' time, and so no factor with a list of levels."""
    of_rows = [site.dims[0] for site in layout.likelihoods.values() if site.dims]
    is_rows = dim in of_rows and not layout.dimensions[dim].is_indexed
    return is_rows or any(layout.sites[name].time_axis for name in parameters)


def _is_learnt(layout: Layout, dim: str, parameters_along: Mapping[str, list[str]]) -> bool:
    """Whether the fit learnt a population for a dimension's levels, from which new ones can be drawn.

    It did if a parameter along the dimension has a prior that reads other parameters, or is scaled as in `sd * z`. The
    scale must not itself lie along this dimension or another that `index` made.
    """
    scales = set(layout.of_kind("param"))
    for other, names in parameters_along.items():
        if other == dim or layout.dimensions[other].is_indexed:
            scales -= set(names)
    return any(has_learnt_prior(layout, name, scales) for name in parameters_along[dim])


def are_appended(dimension: Dimension, fitted: Labels) -> bool:
    """Whether the new labels come after all the fitted ones, and skip no time.

    They must be listed last. If the fitted labels were sorted, they must also sort last, unless `dim` declared the
    order.
    """
    labels = dimension.labels
    assert labels is not None
    is_new = positions(labels if dimension.given is None else dimension.given, fitted) < 0
    are_listed_last = not (is_new[:-1] & ~is_new[1:]).any()
    breaks_sorting = fitted.is_monotonic_increasing and not labels.is_monotonic_increasing and not dimension.is_declared
    return are_listed_last and not breaks_sorting and not skips_times(fitted, labels)


def check_new_entries(comparison: Comparison, along: Along) -> None:
    """Refuse a parameter's new entries if they are not the next times of its series, or if a factor may read them.

    A factor outside the likelihood may be part of the prior, and new entries are drawn from their `param` alone.
    """
    layout = comparison.layout
    factors = [site for site in layout.of_kind("factor").values() if not site.is_likelihood]
    for name, flags in new_entries(layout, along).items():
        site = layout.sites[name]
        time = along[name][site.time_axis] if site.time_axis else None
        has_new_times = time is not None and time.name in comparison.labels and (time.places < 0).any()
        if time and has_new_times and not are_appended(layout.dimensions[time.name], comparison.labels[time.name]):
            raise ModelError(
                f'{site.where} has new labels in "{time.name}", but they skip some times, or do not all come after the '
                "fitted ones; list every time up to the last, and to fill one in, declare it before fitting"
            )
        for factor in factors:
            reader = layout.graph.outputs[factor.name].value
            source = layout.graph.outputs[name].value
            if not layout.is_traceable or layout.dependence.reading(reader, source, flags).any():
                raise ModelError(
                    f"{factor.where} may be part of the prior of {site.where}, and cannot be simulated, so a new level "
                    "cannot be drawn; write the whole prior as a distribution, mark a term of the likelihood with "
                    "likelihood=True, or declare the new levels with ppl.dim before fitting"
                )
