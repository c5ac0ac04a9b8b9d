"""Refuse to set a column from which the body works out a statistic, since the statistic would move with it.

The *test of rows* is made when a model is fitted: it runs the body again on some of the rows. Its *verdict* has an
*extent* for each axis of the outcomes, whose *members* are the arguments along that axis. An extent gives a *cause* for
each site whose rows depend on other rows. The cause "in order" means on earlier rows alone.
"""

import jax.numpy as jnp
import numpy as np

from ppl._matching import arguments
from ppl._prediction.effects.what_if import WhatIf
from ppl._utils.errors import ModelError

_ROUNDING = 1000  # how many roundings may lie between two runs of a body on the same row, as its sums change order


def check_no_statistic(what_if: WhatIf, values: np.ndarray) -> None:
    """Refuse if giving the column these values would also change something that the body works out from all rows.

    The test of rows settles the matter if each row depends only on itself or on earlier rows. Otherwise a single number
    is refused, and a column must pass `_half_comes_out_right`.
    """
    comparison = what_if.matched.comparison
    assert comparison is not None
    column = what_if.column
    names = [what_if.site.name, *(site.name for site in what_if.drawn), *what_if.matched.typical]
    extents = comparison.verdict.extents
    causes = {extent.causes[name] for extent in extents for name in names if name in extent.causes}
    # A fit in an older format has no excerpt of its data, and its verdict does not tell "in order" from other causes.
    allowed = set() if comparison.record.excerpt is None else {"in order"}
    was_tested = any(arguments.belongs_to(column.key, extent.members) for extent in extents)
    is_single_value = column.values.size == 1
    if causes <= allowed and (was_tested or is_single_value):
        return
    if is_single_value or not _half_comes_out_right(what_if, values):
        raise ModelError(
            f"{what_if.site.where} reads something that the body works out from all the rows, such as a mean, a "
            f"range, codes or dummies, and that would change as {column.name!r} is set. Keep a statistic with "
            "ppl.constant, let ppl.index make codes, make a column categorical for its dummies, and fit again"
        )


def _half_comes_out_right(what_if: WhatIf, values: np.ndarray) -> bool:
    """Whether changing a random half of the column leaves each row's result as with no change, or as with all of it.

    A statistic of the column would take a third value, and move the rows with it. The results are compared at a few
    draws of the fit.
    """
    column = what_if.column
    is_in_half = np.random.default_rng(0).permutation(column.values.size).reshape(column.values.shape) % 2 == 0
    try:
        with_half = what_if.pilot(what_if.changed(np.where(is_in_half & column.is_present, values, column.values)))
    except ModelError:
        return False
    with_none = what_if.pilot(what_if.unchanged)
    with_all = what_if.pilot(what_if.changed(values))
    largest = abs(with_none[np.isfinite(with_none)]).max(initial=0)
    tolerance = _ROUNDING * jnp.finfo(jnp.result_type(float)).eps * largest
    is_as_none = np.isclose(with_half, with_none, rtol=0, atol=tolerance, equal_nan=True)
    is_as_all = np.isclose(with_half, with_all, rtol=0, atol=tolerance, equal_nan=True)
    return bool((is_as_none | is_as_all).all())
