"""A table, a regression on it, and ways to see what a formula makes of it without compiling anything."""

import json

import numpy as np
import pandas as pd
import polars as pl

import ppl
from ppl import distributions as dist
from ppl._fit.fit import as_fit, dataset, groups_of, with_data
from ppl._fit.record import FitRecord
from ppl._formulas.algebra import parse
from ppl._formulas.coding import design_matrix
from ppl._formulas.variables import Variables
from ppl._language.interpreter import Context, Handler, interpret
from tests.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
BY_R = json.loads((FIXTURES / "formulas-by-r.json").read_text())

N = 120
_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": _rng.normal(50, 10, N),
        "z": _rng.gamma(3, size=N),
        "k": _rng.integers(1, 4, N),
        "arm": _rng.choice(["placebo", "low", "high"], N),
        "size": pd.Categorical(_rng.choice(["S", "M", "L"], N), ["S", "M", "L"]),
        "flag": _rng.random(N) < 0.4,
        "g": _rng.choice(list("abcdef"), N),
        "y": _rng.normal(size=N),
        "grade": pd.Categorical.from_codes(_rng.integers(3, size=N), ["low", "medium", "high"], ordered=True),
    }
)


@ppl.model
def regression(df, formula, **options):
    mean = ppl.deterministic("mean", ppl.terms("mu", formula, df, **{"scale": 2, "centre": 1} | options))
    y = None if isinstance(df, pl.DataFrame) else df.get("y")
    ppl.observe("outcome", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), y)


def prior_of(df, formula, draws=30, **options):
    return ppl.prior_predictive(regression(df, formula, **options), draws=draws, seed=1).prior.isel(chain=0)


def as_posterior(model):
    """Draws from the prior serve as a fit's, and need no sampler."""
    groups = groups_of(ppl.prior_predictive(model, draws=20, seed=1), "test")
    return as_fit({"posterior": groups["prior"], "constant_data": groups["constant_data"]})


def design_of(df, formula, fitted=None):
    """The fixed terms' design, as a DataFrame; with `fitted`, as a fit to that table codes these rows."""
    designs = []

    def body(table):
        designs.append(design_matrix(parse(formula).fixed, Variables("mu", table)))

    frozen = None
    if fitted is not None:
        layout = ppl.model(body)(fitted)._layout()
        frozen = FitRecord().frozen(with_data({"posterior": dataset({"none": np.zeros((1, 1))}, None)}, layout))
    interpret(lambda: body(df), Context(frozen=frozen), Handler())
    return pd.DataFrame(designs[-1].values, columns=designs[-1].labels)


def refusal_of(df, formula, **options):
    """The message with which a formula is refused, or None."""
    try:
        regression(df, formula, **options)._layout()
    except ppl.ModelError as error:
        return str(error)
    return None
