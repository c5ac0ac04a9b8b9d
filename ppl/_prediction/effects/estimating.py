"""The averages that `effect` reports: at each value of a column, their contrasts, and the slope."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ppl._fit.replaying import Arrays
from ppl._language.interpreter import Site, along_first
from ppl._matching.matching import Matched
from ppl._prediction.effects.averaging import RowAverage
from ppl._prediction.effects.column import ModelInput
from ppl._prediction.effects.noise import without_noise
from ppl._prediction.effects.slope import FiniteDifference, finite_difference
from ppl._prediction.effects.statistics import check_no_statistic
from ppl._prediction.effects.what_if import ChangedModel, WhatIf, changed_model
from ppl._prediction.model_checks import failed_checks, report_checks
from ppl._prediction.own_outcomes import check_replicated
from ppl._utils.errors import ModelError, quoted
from ppl._utils.labels import Labels


def estimates(
    matched: Matched,
    site: Site,
    column: ModelInput,
    values: Labels,
    average: RowAverage,
    count: int,
    seed: int,
    *,
    is_continuous: bool,
) -> Arrays:
    """The arrays `expected` and `contrast`, and `slope` if the site has a derivative in the column.

    Their axes are the draws, the column's values, and then those of `average`. The slope has no axis of values. It
    refuses a column from which the body works out a statistic, and one that has no effect on the site.
    """

    def model_at(place: int) -> ChangedModel:
        """The model with the column set to `values[place]` in every row. Its failed checks are reported."""
        with _naming_the_value(column, values[[place]]):
            changed = changed_model(matched, column, column.filled_with(values[[place]]))
        failed = failed_checks(changed.model, changed.layout, matched.values, count, matched.unseen)
        report_checks("effect", failed, is_fitted=False)
        return changed

    # Only the models at the two ends are kept, since each holds arrays as long as the rows.
    ends = {place: model_at(place) for place in {0, len(values) - 1}}
    what_if = WhatIf(matched, site, column, list(ends.values()), count, seed)
    check_replicated(matched, [site.name, *(each.name for each in what_if.drawn)])
    for place in ends:
        check_no_statistic(what_if, column.filled_with(values[[place]]))
    slope = _slope_plan(what_if, average) if is_continuous else None

    def estimate(repeats: int, number: int) -> Arrays:
        """The arrays, averaged over `repeats` fresh draws of what is random. `number` picks their random stream."""
        by_value = []
        for place in range(len(values)):
            changed = ends.get(place) or model_at(place)
            with _naming_the_value(column, values[[place]]):
                by_value.append(what_if.averages(changed, average, repeats, number))
        expected = np.stack(by_value, axis=1)
        at_first_value = expected[:, :1]
        arrays = {"expected": expected, "contrast": expected - at_first_value}
        if slope is not None:
            difference, over_present_rows = slope
            lower = what_if.averages(what_if.changed(difference.lower), over_present_rows, repeats, number)
            upper = what_if.averages(what_if.changed(difference.upper), over_present_rows, repeats, number)
            arrays["slope"] = (upper - lower) / difference.width
        return arrays

    arrays = without_noise(estimate) if what_if.drawn else estimate(repeats=1, number=0)
    if len(values) > 1 and slope is None and not arrays["contrast"].any():
        raise ModelError(
            f"{site.where} is the same at every value of {column.name!r}, so the body does not read it there, or only "
            "through ppl.constant; name a column that it reads, and work out any square or dummy of it in the model"
        )
    return arrays


@contextmanager
def _naming_the_value(column: ModelInput, value: Labels) -> Iterator[None]:
    """Make a refusal say at which value it arose, since the user's own data may be free of the fault."""
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"with {column.name!r} set to {quoted(value)[0]} in every row, {error}. If that value is the cause, list "
            "others with at=, or call the model with its outcomes left out"
        ) from error


def _slope_plan(what_if: WhatIf, average: RowAverage) -> tuple[FiniteDifference, RowAverage] | None:
    """The finite difference for the slope, and an average over the rows in which the column is not missing.

    Returns None if no slope can be taken, as when the site has no derivative or a group has no such row.
    """
    column = what_if.column
    if not column.is_present.all():
        if column.values.shape != average.weights.shape[: column.values.ndim]:
            return None
        average = RowAverage(average.weights * along_first(column.is_present, average.weights.ndim), average.groups)
    if average.has_empty_cell or not what_if.has_smooth_draws:
        return None
    difference = finite_difference(what_if, average)
    if difference is None:
        return None
    check_no_statistic(what_if, difference.upper)
    return difference, average
