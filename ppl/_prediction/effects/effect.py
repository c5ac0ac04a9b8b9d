"""`ppl.effect`: set a column in every row, and average the expected outcome.

A *match* pairs a model with the draws of a fit.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import Fit, groups_of
from ppl._fit.replaying import by_chain, count_draws, like
from ppl._language.interpreter import Site
from ppl._matching.matching import Matched, explained
from ppl._matching.new_levels import NewLevels
from ppl._model import Model, as_model
from ppl._prediction.as_new import AsNew, match_as_new
from ppl._prediction.effects.averaging import row_average
from ppl._prediction.effects.censoring import is_censored_at_own_values
from ppl._prediction.effects.column import ModelInput
from ppl._prediction.effects.estimating import estimates
from ppl._prediction.effects.labelling import as_dataset
from ppl._prediction.effects.what_if import WITHOUT_A_MEAN, changed_model
from ppl._prediction.results import thinned
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, resolve_seed, some
from ppl._utils.memory import require_memory
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset


@leaving_filters_as_found()
def effect(
    model: Model,
    fit: Fit,
    of: str,
    *,
    at: Numbers | Sequence[Hashable] | None = None,
    by: str | None = None,
    var_name: str | None = None,
    new_levels: NewLevels = "error",
    as_new: AsNew = None,
    alone: bool = False,
    draws: int | None = None,
    seed: int | None = None,
) -> "Dataset":
    """The average expected outcome of a model's rows, had a column had each of some values in all of them.

    The other columns keep their values, and each row counts as often as its weight says. An outcome that has classes
    gives their probabilities, and any other its mean.

    Args:
        model: a model called with the rows to average over; outcomes may be None.
        fit: from `sample`, `approximate` or `load`, with every parameter kept.
        of: the name of a column of the model's table, or of one of its arguments.
        at: the values to set it to; by default a factor's levels, or a grid over a number's range.
        by: the name of a column, within each level of which to average.
        var_name: the outcome, if there are several; or a deterministic site that has a value for each row.
        new_levels, alone: as for `predict`, if the rows are not the fitted ones.
        as_new: by dimension, "typical" to put its effects at their prior's centre, or "sample" to average over their
            population.
        draws: how many of each chain to use, evenly spread.
        seed: fixes whatever is drawn afresh.

    Returns:
        An `xarray.Dataset` by chain and draw, with dimensions named after `of` and `by`. `expected` is the average at
        each value, and `contrast` is that less the average at the first. If the outcome has a derivative in the
        column, `slope` is the average of that at each row's own value.

    Example:
        >>> @ppl.model
        ... def line(x, y):
        ...     ppl.observe("y", dist.Normal(ppl.param("b", dist.Normal(0, 5)) * ppl.data("x", x), 1), y)
        >>> model = line([1.0, 2.0, 4.0], [2.1, 3.9, 8.2])
        >>> ppl.effect(model, ppl.sample(model, seed=1, progress=False), "x", at=[0, 1])["contrast"].shape
        (4, 1000, 2)
    """
    # The body meets values of our choosing, and a result that is not finite is refused.
    with explained("effect"), np.errstate(all="ignore"):
        model = as_model(model, "effect")
        groups = groups_of(fit, "effect", needs="posterior")
        posterior = thinned(groups["posterior"], draws)
        count = count_draws(posterior)
        seed = resolve_seed(seed)
        wanted = [var_name] if isinstance(var_name, str) else []
        matched = match_as_new(model, groups | {"posterior": posterior}, "effect", new_levels, as_new, wanted, alone)
        site = _site_to_average(matched, var_name)
        column = _column_to_set(matched, site, of)
        by_column = None if by is None else ModelInput(matched.model, by, "by")
        average = row_average(matched, site, by_column)

        assert matched.comparison is not None
        is_continuous = column.is_number and _takes_any_number(matched, column)
        if at is None:
            values = column.default_values(is_continuous)
        else:
            values = column.checked_values(at, has_every_level=matched.comparison.may_be_fitted)
        cells = count * len(values) * int(np.prod(average.shape))
        size = 8 * 8 * cells  # 8 bytes each in about 8 arrays: `expected`, `contrast` and their working copies
        require_memory(size, "the result", "use fewer draws, fewer values in at, or a by with fewer levels")
        arrays = estimates(matched, site, column, values, average, count, seed, is_continuous=is_continuous)

        is_curve = len(values) > 2 and not column.is_factor(is_continuous)
        result = as_dataset(by_chain(arrays, posterior), site, matched.layout, column, values, by_column, is_curve)
        return like(result, posterior).assign_attrs(seed=seed)


def _site_to_average(matched: Matched, var_name: str | None) -> Site:
    """The named site, or else the one outcome that is not an imputed predictor.

    It refuses an angle, and an outcome that is censored at bounds made from its own values.
    """
    layout = matched.layout
    outcomes = [name for name, site in layout.of_kind("observe").items() if site.completed is None]
    allowed = list(layout.of_kind("observe", "deterministic"))
    if var_name is None and len(outcomes) == 1:
        var_name = outcomes[0]
    if var_name not in allowed:
        choices = some(map(repr, dict.fromkeys(outcomes + allowed)), 20)
        raise ModelError(f"var_name must name the outcome or deterministic site to average: one of {choices}")
    site = layout.sites[var_name]
    if site.family == "VonMises":
        raise ModelError(f"{site.where} is an angle, and angles have no plain average; {WITHOUT_A_MEAN}")
    if is_censored_at_own_values(matched, site):
        raise ModelError(
            f"{site.where} is censored at bounds that are made from its own values, as survival times are, so its mean "
            f"would depend on which rows were cut short; call the model with no row censored, or {WITHOUT_A_MEAN}"
        )
    return site


def _column_to_set(matched: Matched, site: Site, name: str) -> ModelInput:
    """The input that `of` names. A matrix is refused unless it has the site's shape."""
    column = ModelInput(matched.model, name, "of")
    if column.values.ndim > 1 and column.values.shape != site.shape:
        raise ModelError(
            f"of={name!r} has the shape {column.values.shape}, so it may hold several predictors; pass the model a "
            "table with named columns, and name one of those"
        )
    return column


def _takes_any_number(matched: Matched, column: ModelInput) -> bool:
    """Whether the body accepts a number between the column's values, which it does not if they are labels.

    The test raises the column's least value a little, and runs the body.
    """
    distinct = column.levels[np.isfinite(column.levels)].to_numpy(float)
    if not len(distinct):  # as with a bound that is infinite, at which there is no slope
        return False
    gap = distinct[1] - distinct[0] if len(distinct) > 1 else (abs(distinct[0]) or 1.0)
    between = distinct[0] + gap / np.pi  # which is no whole number, and no likely label
    try:
        changed_model(matched, column, np.where(column.values == distinct[0], between, column.values))
    except ModelError:
        return False
    return True
