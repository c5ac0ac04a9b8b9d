"""Probabilistic programming on JAX: decorate a function, call `sample`, read the posterior with ArviZ."""

import os as _os

import jax as _jax

from ppl import ad, distributions, gp, inference, special
from ppl._api.approximation import approximate, optimize
from ppl._api.sample import sample
from ppl._diagnostics.diagnostics import diagnose
from ppl._fit.storage import load, save
from ppl._formulas.terms import terms
from ppl._language.statements import (
    check,
    constant,
    data,
    deterministic,
    dim,
    draw,
    factor,
    index,
    observe,
    param,
)
from ppl._log_density import LogDensity
from ppl._model import Model, model, submodel
from ppl._prediction.effects.effect import effect
from ppl._prediction.effects.plot import plot_effect
from ppl._prediction.predictive import posterior_predictive, predict
from ppl._prediction.prior import prior_predictive
from ppl._scoring.cross_validation import cross_validate
from ppl._scoring.evidence import log_evidence
from ppl._scoring.loo import loo
from ppl._scoring.scoring import log_likelihood, log_prior
from ppl._spline.statement import spline
from ppl._utils.errors import ModelError, SamplingError, SamplingWarning
from ppl._version import __version__
from ppl.inference import HMC, NUTS, ChEES, Gibbs

if "JAX_ENABLE_X64" not in _os.environ:
    _jax.config.update("jax_enable_x64", True)

__all__ = [
    "HMC",
    "NUTS",
    "ChEES",
    "Gibbs",
    "LogDensity",
    "Model",
    "ModelError",
    "SamplingError",
    "SamplingWarning",
    "__version__",
    "ad",
    "approximate",
    "check",
    "constant",
    "cross_validate",
    "data",
    "deterministic",
    "diagnose",
    "dim",
    "distributions",
    "draw",
    "effect",
    "factor",
    "gp",
    "index",
    "inference",
    "load",
    "log_evidence",
    "log_likelihood",
    "log_prior",
    "loo",
    "model",
    "observe",
    "optimize",
    "param",
    "plot_effect",
    "posterior_predictive",
    "predict",
    "prior_predictive",
    "sample",
    "save",
    "special",
    "spline",
    "submodel",
    "terms",
]
