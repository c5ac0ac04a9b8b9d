"""K-fold and leave-future-out cross-validation."""

import numpy as np

from ppl._language.notices import notify
from ppl._model import Model, as_model
from ppl._scoring.folds import k_fold
from ppl._scoring.future import leave_future_out
from ppl._scoring.outcome import scored_site
from ppl._utils.arrays import Numbers
from ppl._utils.errors import ModelError, resolve_seed, whole_number
from ppl._utils.warnings import leaving_filters_as_found


@leaving_filters_as_found()
def cross_validate(
    model: Model,
    *,
    folds: int | Numbers = 10,
    future: int | None = None,
    time: str | None = None,
    seed: int | None = None,
    var_name: str | None = None,
    **sample_options: object,
) -> object:
    """The expected log predictive density of each row, from a fit that left its fold out.

    What only the held-out rows depend on, such as the effects of a group that is left out whole, is integrated out.
    It warns of a fit that did not converge, and of a Monte Carlo error that matters. It refuses a model in which a
    held-out outcome would help to predict itself.

    Args:
        model: a model called with its data.
        folds: how many, made at random; or a label for each row, to leave groups out.
        future: in place of folds, how many of the last times to score, each given all before it.
        time: the outcome's dimension whose labels are the times. By default it is that of its series, else the one
            whose labels are dates, else the last.
        seed: fixes the folds and the draws.
        var_name: the outcome to leave out, if the model has several.
        sample_options: as for `sample`, except for `checkpoint` and `keep`. With an `executor`, folds run side by side.

    Returns:
        ArviZ's ELPD object, which `az.compare` takes. Its pointwise values have the coordinate `mcse`, and the
        attribute `monte_carlo_error` for their sum.

    Example:
        >>> ppl.cross_validate(coin([1, 0, 1]), folds=3, seed=1, progress=False).n_data_points
        3
    """
    model = as_model(model, "ppl.cross_validate")
    seed = resolve_seed(seed)
    has_own_folds = np.ndim(folds) or folds != 10
    if future is not None and has_own_folds:
        raise ModelError("cross_validate takes folds= or future=, not both")
    if future is None and time is not None:
        raise ModelError("cross_validate takes time= only with future=, the count of last times to score")
    layout = model._fitted_layout()
    site = scored_site(layout, var_name, "cross_validate")
    notify(layout)
    if future is None:
        return k_fold(model, layout, site, folds, seed, sample_options)
    return leave_future_out(model, layout, site, whole_number("future", future, 1), time, seed, sample_options)
