"""`as_new=`: set aside what a fit has learnt of each level of a dimension.

A *match* pairs a model with the draws of a fit. It flags each entry of a parameter that is to be drawn from its prior
(`unseen`, the mode "sample") or put at the centre of that prior (`typical`).
"""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from ppl._fit.fit import Groups
from ppl._language.hierarchy import is_effect
from ppl._language.layout import Layout
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import Matched, match
from ppl._matching.new_levels import NewLevels
from ppl._matching.probing import Probe
from ppl._model import Model
from ppl._utils.errors import ModelError, brief, some

AsNew: TypeAlias = Mapping[str, str] | None  # "typical" or "sample", by dimension


def match_as_new(
    model: Model,
    groups: Groups,
    where: str,
    new_levels: NewLevels,
    as_new: AsNew,
    wanted: Collection[str] | None,
    alone: bool,
) -> Matched:
    """The match for a prediction, in which every level of the dimensions of `as_new` counts as unseen."""
    as_new = {} if as_new is None else as_new
    if not isinstance(as_new, Mapping) or not all(map(_is_mode, as_new.values())):
        raise ModelError(
            f'as_new must be a dict of "typical" or "sample" by dimension, such as {{"subject": "typical"}}, not '
            f"{brief(as_new)}"
        )
    # The dimensions of `as_new` may also have labels that the fit has not seen, which get the same mode.
    fitted_modes = {dim: mode for dim, mode in as_new.items() if dim in groups["posterior"].dims}
    if isinstance(new_levels, Mapping):
        new_levels = {**new_levels, **fitted_modes}
    elif fitted_modes and new_levels == "error":
        new_levels = fitted_modes
    matched = match(model, groups, where, Purpose.PREDICT, new_levels=new_levels, wanted=wanted, alone=alone)
    by_mode: dict[str, list[str]] = {"typical": [], "sample": []}
    for dim, mode in as_new.items():
        by_mode[mode] += _parameters_along(matched.layout, dim)
    return without_draws_of(matched, by_mode["sample"], by_mode["typical"]) if as_new else matched


def without_draws_of(matched: Matched, sampled: Collection[str], typical: Collection[str] = ()) -> Matched:
    """The match with the `sampled` parameters drawn from their priors, and the `typical` ones put at their centres.

    It is refused if their priors cannot be drawn from by themselves; see `_check_can_be_redrawn`.
    """
    layout = matched.layout
    replaced = [*sampled, *typical]
    _check_can_be_redrawn(matched, replaced)

    def flags(known: Mapping[str, np.ndarray], whole: Collection[str]) -> dict[str, np.ndarray]:
        """The `known` flags, but with none for the replaced parameters, except that those in `whole` are all true."""
        kept = {name: each for name, each in known.items() if name not in replaced}
        return kept | {name: np.ones(layout.sites[name].shape, bool) for name in whole}

    unseen = flags(matched.unseen, sampled)
    return matched._replace(unseen=unseen, typical=flags(matched.typical, typical), is_fitted=False)


def _is_mode(mode: object) -> bool:
    return isinstance(mode, str) and mode in ("typical", "sample")


def _parameters_along(layout: Layout, dim: str) -> list[str]:
    """The parameters that have this dimension among their `dims=`.

    It refuses if there are none, or if a hierarchical parameter has no `dims=` but an axis of that dimension's size.
    """
    parameters = [site for site in layout.of_kind("param").values() if not site.imputes]
    names = [site.name for site in parameters if dim in (site.dims or ())]
    if not names:
        dims = dict.fromkeys(each for site in parameters for each in site.dims or ())
        raise ModelError(
            f"as_new names {dim!r}, but no parameter has that among its dims=; they have "
            f"{some(map(repr, dims), 20) or 'none'}"
        )
    for site in parameters:
        if site.dims is None and layout.dimensions[dim].size in site.shape and is_effect(layout, site.name):
            raise ModelError(
                f'{site.where} may have an entry for each "{dim}", which as_new would miss; give it dims=, which '
                "needs no new fit"
            )
    return names


def _check_can_be_redrawn(matched: Matched, replaced: Collection[str]) -> None:
    """Refuse to replace these parameters if a `factor` may be part of their prior, or another prior depends on them.

    The other parameter would keep draws that were fitted around the old values.
    """
    layout = matched.layout
    others = [name for name, site in layout.of_kind("param").items() if name not in replaced and not site.imputes]
    for name in replaced:
        for site in layout.prior_factors():
            if not layout.is_traceable or layout.reading_any([name], [site.name]):
                raise ModelError(
                    f"{site.where} may be part of the prior of {layout.sites[name].where}, which so cannot be taken "
                    "as new; write the whole prior as a distribution, or mark a term of the likelihood with "
                    "likelihood=True"
                )
        if readers := _priors_reading(matched, name, others):
            raise ModelError(
                f"{layout.sites[name].where} is taken as new, but the prior of {layout.sites[readers[0]].where} reads "
                "it, and that would keep its fitted draws; name a dimension of that parameter in as_new too"
            )


def _priors_reading(matched: Matched, name: str, others: list[str]) -> list[str]:
    """Those of the `others` whose priors depend on the parameter `name`.

    The traced graph shows that. A body that cannot be traced is run at two values of the parameter, each run being a
    `Probe`, and the priors are compared.
    """
    if matched.layout.is_traceable:
        return matched.layout.reading_any([name], others, "terms")
    assert matched.comparison is not None
    probe = matched.comparison.probe
    value = probe.values[name]
    other_value = value == 0 if name in matched.layout.discrete else value / 2 + 0.3  # within (0, 1) if it was
    moved = Probe(probe.model, probe.layout, probe.values | {name: other_value})
    return [other for other in others if not moved.agrees(probe, other)]
