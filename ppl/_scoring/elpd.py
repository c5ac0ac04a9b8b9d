"""ArviZ's object for an expected log predictive density, from the score of each copy of each row.

A row with a whole weight of n stands for n identical *copies*.
"""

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

    Each array has a value for each copy. `logs` are the held-out scores, `fitted_logs` the scores under a fit of all
    the rows, and `errors` the Monte Carlo errors of `logs`. `total_error` is that of their sum. The other `fields` are
    ArviZ's.
    """
    elpd = outcome.labelled(logs).assign_coords(mcse=outcome.labelled(errors).variable)
    penalty = outcome.labelled(fitted_logs - logs)
    return elpd_object(kind, elpd.assign_attrs(monte_carlo_error=total_error), penalty, fields)
