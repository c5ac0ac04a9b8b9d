"""Refuse a model that can be simulated, but whose density cannot be fitted or scored.

The *layout* lists a model's sites, and has the graph of its traced body. A *term* is part of the log density.
"""

import itertools

import numpy as np

from ppl._language.layout import SCORED, Layout
from ppl._utils.errors import ModelError


def require_outcomes(layout: Layout) -> None:
    """Refuse an outcome that has no value."""
    for site in layout.of_kind("observe").values():
        if site.value is None:
            raise ModelError(
                f"{site.where}: the value is None, so there is nothing to fit or score; check the column's "
                "name. Only prior_predictive, posterior_predictive and predict accept None"
            )


def require_fittable(layout: Layout) -> None:
    """Refuse a model whose graph shows that it cannot be fitted. A body that cannot be traced is not checked."""
    if layout.is_traceable:
        _refuse_failed_requirements(layout)
        _refuse_terms_that_read_draws(layout)
        _refuse_copies_of_imputed_rows(layout)


def _refuse_failed_requirements(layout: Layout) -> None:
    """Refuse a strict check that fails whatever the parameters are."""
    for name, site in layout.of_kind("check").items():
        if site.is_strict and layout.dependence.known(layout.graph.outputs[name].value) == np.False_:
            raise ModelError(site.message)


def _refuse_terms_that_read_draws(layout: Layout) -> None:
    scored = layout.of_kind(*SCORED)
    for drawn in layout.of_kind("draw").values():
        for name in layout.reading_any([drawn.name], scored, "terms"):
            raise ModelError(
                f"{scored[name].where} reads {drawn.where}, which is made only after the fit, so it cannot be part of "
                "the density; make it a ppl.param"
            )


def _refuse_copies_of_imputed_rows(layout: Layout) -> None:
    """Refuse a row that reads a continuous imputed value and has a weight other than 0 or 1.

    A weight stands for copies of the row. They would share that one unknown, where each needs its own.
    """
    variables = layout.graph.outputs
    imputed = [site for site in layout.of_kind("param").values() if site.imputes and site.name not in layout.discrete]
    weighted = [site for site in layout.likelihoods.values() if site.has_copies]
    for unknown, reader in itertools.product(imputed, weighted):
        predictor = layout.sites[str(unknown.imputes)]
        if reader.shape[:1] != predictor.shape[:1]:  # the predictor is by group, so copies do share its value
            continue
        every_entry = np.ones(unknown.shape, bool)
        reads = layout.dependence.reading(variables[reader.name].terms, variables[unknown.name].value, every_entry)
        is_copied = ~np.isin(np.asarray(reader.weights), (0, 1))
        if (reads & is_copied).any():
            raise ModelError(
                f"{reader.where}: a weighted row reads an imputed value of {unknown.where}, and each copy of "
                "the row would need one of its own; repeat such rows in place of their weights, or drop them"
            )
