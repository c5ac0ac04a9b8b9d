"""ArviZ's object for an expected log predictive density, from the score of each copy of each row."""

from typing import Literal

import numpy as np

from ppl._scoring.outcome import ScoredOutcome
from ppl._utils.arviz import elpd_object


def elpd_data(
    kind: Literal["loo", "kfold", "lfo"],
    outcome: ScoredOutcome,
    *,
    logs: np.ndarray,
    fitted_logs: np.ndarray,
    errors: np.ndarray,
    total_error: float,
    **fields: object,
) -> object:
    """The result of `loo` or `cross_validate`.

    The arrays are by copy: the scores, those under a fit of all the rows, and the scores' Monte Carlo errors.
    `total_error` is that of their sum. The other `fields` are ArviZ's.
    """
    elpd = outcome.labelled(logs).assign_coords(mcse=outcome.labelled(errors).variable)
    penalty = outcome.labelled(fitted_logs - logs)
    return elpd_object(kind, elpd.assign_attrs(monte_carlo_error=total_error), penalty, fields)
