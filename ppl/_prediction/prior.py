"""`ppl.prior_predictive`: simulate from a model's priors."""

from functools import partial

from ppl._fit.fit import Fit, Groups, as_fit, fitted_groups, groups_of, with_data, with_groups
from ppl._fit.pairing import holds, paired_with_data, without_gaps
from ppl._fit.restating import as_reported
from ppl._language.discovery import require_steady
from ppl._language.layout import Layout
from ppl._language.notices import notify
from ppl._language.replay import Simulate
from ppl._matching.matching import explained, with_constants
from ppl._model import Model, as_model
from ppl._prediction.model_checks import failed_checks, report_checks
from ppl._prediction.own_outcomes import check_simulated
from ppl._prediction.results import labelled
from ppl._prediction.simulation import simulate
from ppl._utils.errors import ModelError, resolve_seed, whole_number
from ppl._utils.warnings import leaving_filters_as_found


@leaving_filters_as_found()
def prior_predictive(model: Model, *, draws: int = 1000, seed: int | None = None, fit: Fit | None = None) -> Fit:
    """Draws of the parameters from their priors (`prior`), and of the outcomes given them (`prior_predictive`).

    Args:
        model: a model called with its data; outcomes may be None.
        draws: how many.
        seed: fixes the draws.
        fit: one to add the groups to.

    Returns:
        A fit of one chain, with those groups and the data; or `fit` with those groups.

    Example:
        >>> ppl.prior_predictive(coin([1, 0, 1]), draws=5, seed=1).prior_predictive["heads"].shape
        (1, 5, 3)
    """
    with explained("prior_predictive"):
        model = as_model(model, "prior_predictive")
        count = whole_number("draws", draws, 1)
        seed = resolve_seed(seed)
        if fit is None:
            layout = model._layout()
            groups = _simulated_groups(model, layout, count, seed)
            return as_fit(without_gaps(with_data(groups, layout), layout))
        fitted = groups_of(fit, "prior_predictive")
        model, layout = with_constants(model, fitted, "prior_predictive")
        groups = _simulated_groups(model, layout, count, seed)
        is_fitted = holds(fitted_groups(fitted), layout)
        others = {name: group for name, group in fitted.items() if name != "prior"}
        return with_groups(fit, paired_with_data(others, groups, layout, is_fitted))


def _simulated_groups(model: Model, layout: Layout, count: int, seed: int) -> Groups:
    """`prior` and `prior_predictive`, each as one chain, if the model has sites for it.

    It refuses a body that gives other numbers when run again, has a `factor` in its prior, reads other rows of its own
    outcomes, or fails a strict check.
    """
    require_steady(model._interpret, layout)
    notify(layout, is_fitted=False)
    if factors := layout.prior_factors():
        raise ModelError(
            f"{factors[0].where} may be part of the prior, and cannot be simulated; mark a term of the likelihood "
            "with likelihood=True, or for draws of such a prior pass ppl.sample the model with NaN outcomes"
        )
    check_simulated(model, layout, layout.likelihoods)
    strict_failures = [site for site in failed_checks(model, layout, {}, count) if site.is_strict]
    report_checks("prior_predictive", strict_failures, is_fitted=False)

    unknowns = layout.of_kind("param", "deterministic", "draw")
    outcomes = layout.of_kind("observe")
    if not unknowns and not outcomes:
        raise ModelError("the model has no ppl.param site, so there is nothing to compute")
    arrays = simulate(model, layout, {}, partial(Simulate, layout), count, seed, [*unknowns, *outcomes])
    groups = {}
    for group, names in (("prior", unknowns), ("prior_predictive", outcomes)):
        if names:
            one_chain = labelled({name: arrays[name][None] for name in names}, layout)
            groups[group] = as_reported(one_chain.assign_attrs(seed=seed), layout)
    return groups
