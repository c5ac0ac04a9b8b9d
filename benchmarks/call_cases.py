"""Every public call of `ppl`, on a table with a count, a predictor and a group of about 20 rows."""

import functools
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import ppl
from ppl import distributions as dist

SIZES = (200, 10_000)
QUIET = {"seed": 0, "progress": False}


def simulated(rows):
    rng = np.random.default_rng(0)
    group = rng.integers(0, rows // 20, rows)
    x = rng.normal(size=rows)
    y = rng.poisson(np.exp(0.3 * x + rng.normal(0, 0.5, rows // 20)[group]))
    return pd.DataFrame({"x": x, "group": group, "y": y})


@ppl.model
def by_formula(frame):
    eta = ppl.terms("eta", "x + (1 | group)", frame, scale=1)
    ppl.observe("y", dist.Poisson(log_rate=eta), frame["y"])


@ppl.model
def mean_count(y):
    ppl.observe("y", dist.Poisson(ppl.param("rate", dist.Gamma(2, 2))), y)


@ppl.model
def statements(frame):
    """The statements that the other models lack."""
    x = ppl.data("x", frame["x"])
    ppl.dim("group", np.unique(frame["group"]))
    effects = ppl.param("effects", dist.Normal(0, 1), dims="group")[ppl.index("group", frame["group"])]
    eta = ppl.deterministic("eta", effects + x - ppl.constant("centre", x.mean()))
    ppl.factor("penalty", -0.5 * eta**2, likelihood=True)
    ppl.check("finite", jnp.isfinite(eta).all(), "eta overflows")
    ppl.draw("next", dist.Poisson(log_rate=eta[0]))
    ppl.submodel("part", mean_count(frame["y"]))


@ppl.model
def curve(x):
    ppl.spline("f", x, 1)


@ppl.model
def process(x):
    ppl.gp.latent("f", ppl.gp.ExpQuad(1, 1), x, basis=20)


def calls_on(rows):
    """By name, a function that does what the call needs first, and returns the call."""
    frame = simulated(rows)
    model = by_formula(frame)
    x = frame["x"].to_numpy()
    folder = tempfile.TemporaryDirectory()
    fit = functools.cache(lambda: ppl.sample(model, **QUIET))

    def saved():
        ppl.save(fit(), Path(folder.name) / "fit.nc")
        return Path(folder.name) / "fit.nc"

    def effect():
        return ppl.effect(model, fit(), "x", seed=0)

    def ready(call):
        return lambda: call

    def given(prepare, call):
        return lambda: functools.partial(call, prepare())

    def density_and_point():
        density = model.log_density()
        return density, np.zeros(density.dim)

    calls = {
        "sample": ready(lambda: ppl.sample(model, **QUIET)),
        "sample, of a LogDensity": ready(lambda: ppl.sample(ppl.LogDensity(lambda u: -u @ u / 2, rows // 20), **QUIET)),
        "optimize": ready(lambda: ppl.optimize(mean_count(frame["y"]), seed=0)),
        "approximate": ready(lambda: ppl.approximate(model, seed=0)),
        "prior_predictive": ready(lambda: ppl.prior_predictive(model, seed=0)),
        "prior_predictive, of the other statements": ready(lambda: ppl.prior_predictive(statements(frame), seed=0)),
        "prior_predictive, of a spline": ready(lambda: ppl.prior_predictive(curve(x), seed=0)),
        "prior_predictive, of gp.latent": ready(lambda: ppl.prior_predictive(process(x), seed=0)),
        "posterior_predictive": given(fit, lambda fit: ppl.posterior_predictive(model, fit, seed=0)),
        "predict": given(fit, lambda fit: ppl.predict(by_formula(frame.assign(x=x + 1)), fit, seed=0)),
        "log_likelihood": given(fit, lambda fit: ppl.log_likelihood(model, fit)),
        "log_prior": given(fit, lambda fit: ppl.log_prior(model, fit)),
        "log_evidence": given(fit, lambda fit: ppl.log_evidence(model, fit, seed=0)),
        "loo": given(fit, lambda fit: ppl.loo(model, fit, **QUIET)),
        "cross_validate, 2 folds": ready(lambda: ppl.cross_validate(model, folds=2, **QUIET)),
        "diagnose": given(fit, ppl.diagnose),
        "save": given(fit, lambda _: saved()),
        "load": given(saved, ppl.load),
        "Model.logp": ready(lambda: mean_count(frame["y"]).logp({"rate": 1.0})),
        "Model.condition": ready(lambda: mean_count(frame["y"]).condition({"rate": 1.0})),
        "Model.log_density": ready(lambda: by_formula(frame).log_density()),
        "Model.graph": ready(lambda: by_formula(frame).graph()),
        "ad.gradient": given(density_and_point, lambda pair: ppl.ad.gradient(*pair)),
        "ad.check_gradient": ready(lambda: ppl.ad.check_gradient(model)),
    }
    if hasattr(ppl, "effect"):
        calls["effect"] = given(fit, lambda _: effect())
        calls["plot_effect"] = given(effect, ppl.plot_effect)
    return calls
