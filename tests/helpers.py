"""Models and checks that several test files use. Sharing a model shares its compiled program."""

import os
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager
from pathlib import Path

import arviz as az
import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._fit.fit import as_fit, dataset, groups_of, with_data
from ppl._graph import host
from ppl._graph.graph import trace
from ppl._matching.recording import record_of
from ppl._rewrites.target import Form, model_target

ROOT = Path(__file__).parents[1]

ARVIZ_1 = not az.__version__.startswith("0.")

UNIT = dist.Normal(0, 1)

Y = np.array([1.2, 0.4, 2.1, 1.7, 0.9, 1.4])


@ppl.model
def conjugate(y=Y, prior_scale=2.0):
    mu = ppl.param("mu", dist.Normal(0, prior_scale))
    rate = ppl.param("rate", dist.Gamma(3, 2))
    ppl.deterministic("double", 2 * mu)
    ppl.observe("y", dist.Normal(mu, 1), y)
    ppl.observe("k", dist.Poisson(rate), [3, 1, 4])


def conjugate_posterior(y=Y, prior_scale=2.0):
    precision = len(y) + prior_scale**-2
    return {"mu": stats.norm(np.sum(y) / precision, precision**-0.5), "rate": stats.gamma(11, scale=1 / 5)}


@ppl.model
def schools(centered="auto"):
    mu = ppl.param("mu", dist.Normal(0, 5))
    tau = ppl.param("tau", dist.HalfCauchy(5))
    theta = ppl.param("theta", dist.Normal(mu, tau), shape=8, centered=centered)
    ppl.observe("y", dist.Normal(theta, [15, 10, 16, 11, 9, 11, 10, 18]), [28, 8, -3, 7, -1, 1, 18, 12])


@ppl.model
def series():
    """Gaussian priors of each kind, scaled by a parameter. With no data, `scale` keeps its prior."""
    scale = ppl.param("scale", dist.LogNormal(0, 0.2))
    ppl.param("walk", dist.RandomWalk(dist.Normal(0, scale), 3))
    ppl.param("ar", dist.AR([0.5], scale, 3))
    ppl.param("pair", dist.MultivariateNormal(0, chol=scale * np.array([[1, 0], [0.6, 0.8]])))
    ppl.param("contrasts", dist.ZeroSumNormal(scale, 3))


@ppl.model
def nested():
    """With no data on them, the two scales keep their priors."""
    level, group = ppl.param("level", dist.Normal(0, 1)), np.arange(6)
    outer = ppl.param("outer", dist.Normal(0, ppl.param("between", dist.LogNormal(0, 0.2))), shape=2)
    inner = ppl.param("inner", dist.Normal(0, ppl.param("within", dist.LogNormal(0, 0.2))), shape=6)
    ppl.deterministic("sum", level + outer[group // 3] + inner[group])


def gaussian(scales):
    scales = np.asarray(scales, float)
    return ppl.LogDensity(lambda x: -0.5 * ((x / scales) ** 2).sum(), len(scales))


def sample(model, sampler=None, **options):
    """A quiet, seeded fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ppl.SamplingWarning)
        return ppl.sample(model, sampler, **{"seed": 1, "progress": False} | options)


def made_up_fit(model, draws=4, **values):
    """A fit with these draws, and arbitrary ones of the other parameters. It saves compiling a sampler."""
    layout, rng = model._layout(), np.random.default_rng(0)
    arrays = {}
    for name, site in layout.of_kind("param").items():
        shape = (1, draws, *site.shape)
        arrays[name] = np.array(np.broadcast_to(values[name], shape)) if name in values else rng.uniform(1, 2, shape)
    posterior = dataset(arrays, layout)
    record_of(model, layout, posterior).write(posterior)
    return as_fit(with_data({"posterior": posterior}, layout))


def without_record(fit):
    """As a fit of format 1."""
    groups = groups_of(fit, "test")
    return as_fit(groups | {"posterior": groups["posterior"].drop_attrs(deep=False)})


def warnings_of(model, sampler=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = ppl.sample(model, sampler, **{"seed": 1, "progress": False} | options)
    return fit, "\n".join(str(w.message) for w in caught if w.category is ppl.SamplingWarning)


def assert_mean(draws, truth, errors=4.5):
    """The mean of draws by chain is the truth, within so many Monte Carlo standard errors."""
    draws = np.asarray(draws, float)
    assert abs(draws.mean() - truth) <= errors * float(az.mcse(draws)), (draws.mean(), truth)


def assert_follows(draws, law):
    draws = np.asarray(draws)
    assert az.ess(draws) > draws.size / 25, "so few effective draws would let anything pass"
    assert_mean(draws, law.mean())
    assert_mean((draws - law.mean()) ** 2, law.var())
    assert_mean(draws < law.ppf(0.1), 0.1)
    assert_mean(draws > law.ppf(0.9), 0.1)


def assert_conjugate(fit, **data):
    for name, law in conjugate_posterior(**data).items():
        assert_follows(fit.posterior[name], law)


def assert_same_draws(one, other):
    for group in ("posterior", "sample_stats"):
        for name, variable in one[group].data_vars.items():
            np.testing.assert_array_equal(variable, other[group][name], err_msg=name)


def assert_lp_is_exact(model, fit):
    density = model.log_density()
    draw = {name: values.values[1, -1] for name, values in fit.posterior.data_vars.items()}
    assert_allclose(fit.sample_stats["lp"][1, -1], density(density.unconstrain(draw)), rtol=1e-7)


def assert_same_posterior(fit, reference):
    """Three quantiles of each variable's first and last element agree, within Monte Carlo error."""
    for name in fit.posterior.data_vars:
        arrays = fit.posterior[name].values, reference.posterior[name].values
        tables = [array.reshape(*array.shape[:2], -1) for array in arrays]
        for element in np.flatnonzero(tables[1].std((0, 1)) > 1e-9)[[0, -1]]:
            for quantile in np.quantile(tables[1][..., element], [0.1, 0.5, 0.9]):
                flags = [1.0 * (table[..., element] < quantile) for table in tables]
                error = np.hypot(*(float(az.mcse(each)) for each in flags))
                assert abs(flags[0].mean() - flags[1].mean()) < 4.5 * error < 0.12, (name, element)


def group_names(fit):
    return set(fit.children) if ARVIZ_1 else set(fit.groups())


@contextmanager
def compilations():
    """A list that grows with each compilation, or load from disk, within the block."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def start_python(code, *arguments, env=None, **options):
    environment = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment, **pipes | options)


def run_python(code, *arguments, **options):
    process = start_python(code, *arguments, **options)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def given(mean, cov, y):
    """The mean and covariance of the entries of y that are NaN."""
    unseen = np.isnan(y)
    gain = np.linalg.solve(cov[np.ix_(~unseen, ~unseen)], cov[np.ix_(~unseen, unseen)]).T
    return mean[unseen] + gain @ (y - mean)[~unseen], cov[np.ix_(unseen, unseen)] - gain @ cov[np.ix_(~unseen, unseen)]


def assert_normal(draws, mean, cov):
    """Independent draws have this mean and covariance, within Monte Carlo error."""
    z = np.linalg.solve(np.linalg.cholesky(cov), (np.reshape(draws, (-1, len(mean))) - mean).T)
    assert np.abs(z.mean(1)).max() < 4.5 / z.shape[1] ** 0.5
    assert np.abs(z @ z.T / z.shape[1] - np.eye(len(z))).max() < 4.5 * (2 / z.shape[1]) ** 0.5


def empty_fit(draws=4000):
    return as_fit({"posterior": dataset({"unused": np.zeros((1, draws))}, None)})


def assert_as_written(model, x=None, rtol=1e-10):
    """Compares value and gradient with the plain model's, on the host, and returns what was done to each site."""
    target = model_target(model._interpret, model._layout(), Form(centring=None))
    x = np.random.default_rng(1).uniform(-1, 1, target.coordinates.dim) if x is None else x
    parts = target.rewritten.parts if target.rewritten else [()]
    quick = trace(jax.value_and_grad(target.log_density), x, target.data, ())
    found = [host.evaluate(quick, x, target.data[: len(target.data) - len(part)], part) for part in parts]
    plain = host.evaluate(trace(jax.value_and_grad(model.log_density()), x), x)
    for own, expected in zip(zip(*found, strict=True), plain, strict=True):
        assert np.isfinite(expected).all()
        assert_allclose(sum(own), expected, rtol=rtol, atol=rtol * np.abs(expected).max())
    return target.rewritten.notes if target.rewritten else {}


MODULES = [ppl, ppl.ad, ppl.distributions, ppl.distributions.supports, ppl.gp, ppl.inference, ppl.special]
