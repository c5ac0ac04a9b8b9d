"""What summing out, cross-validating and poststratifying cost, each beside doing it by hand."""

import importlib
import warnings

import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import ppl
from benchmarks import models, posteriordb
from benchmarks.report import table, timed
from benchmarks.rows import seconds_per_gradient
from ppl import distributions as dist
from ppl.special import logsumexp

rng = np.random.default_rng(0)


@ppl.model
def mixture(y, by_hand):
    shares, means = ppl.param("shares", dist.Dirichlet(np.ones(3))), ppl.param("means", dist.Normal(0, 5), shape=3)
    scale = ppl.param("scale", dist.HalfNormal(1))
    if by_hand:
        ppl.factor("y", logsumexp(jnp.log(shares)[:, None] + dist.Normal(means[:, None], scale).logpdf(y), 0))
    else:
        ppl.observe("y", dist.Normal(means[ppl.param("z", dist.Categorical(shares), shape=len(y))], scale), y)


@ppl.model
def occupancy(cover, by_hand):
    seen = np.random.default_rng(0).random((len(cover), 4)) < 0.2
    logit = ppl.param("a", dist.Normal(0, 2)) + ppl.param("b", dist.Normal(0, 2)) * cover
    presence, chance = dist.Bernoulli(logit=logit), ppl.param("chance", dist.Beta(1, 1))
    if by_hand:
        absent = jnp.where(seen.any(1), -jnp.inf, presence.logpdf(0))
        ppl.factor("seen", jnp.logaddexp(absent, presence.logpdf(1) + dist.Bernoulli(chance).logpdf(seen).sum(1)))
    else:
        ppl.observe("seen", dist.Bernoulli(ppl.param("present", presence)[:, None] * chance), seen)


@ppl.model
def change_point(x, by_hand):
    counts, time = np.round(np.exp(x)), np.arange(len(x))
    before, after = ppl.param("rate", dist.Exponential(1), shape=2)
    if by_hand:
        ppl.factor("y", logsumexp(dist.Poisson(jnp.where(time < time[:, None], before, after)).logpdf(counts).sum(1)))
    else:
        change = ppl.param("change", dist.DiscreteUniform(0, len(x) - 1))
        ppl.observe("y", dist.Poisson(jnp.where(time < change, before, after)), counts)


def summed(model, rows):
    x = rng.normal(size=rows)
    ours, theirs = (1e6 * seconds_per_gradient(model(x, by_hand), 1.5) for by_hand in (False, True))
    return model.__name__, f"{rows:,}", f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}×"


def folds(key):
    """The folds share a program of their own, so both sides compile once. Run this with `PPL_CACHE=0`."""
    model = getattr(models, key)(posteriordb.data(key))
    first, refit = (timed(lambda: ppl.sample(model, seed=0, progress=False))[1] for _ in range(2))
    whole = timed(lambda: ppl.cross_validate(model, seed=0, progress=False))[1]
    return key, f"{whole:.2f}", f"{first:.2f} + 10 × {refit:.2f}", f"{whole / (first + 10 * refit):.2f}×"


@ppl.model
def cells(state, count, votes=None):
    codes, effects = ppl.index("state", state), ppl.param("effects", dist.Normal(0, 1), dims="state")
    ppl.observe("votes", dist.Binomial(count, logit=effects[codes]), votes)


def poststratifying():
    state, count = np.arange(3264) // 64, rng.integers(1, 100_000, 3264)
    fit = ppl.sample(cells(np.arange(51), 100, rng.integers(30, 70, 51)), seed=0, progress=False)
    first, second = (timed(lambda: ppl.predict(cells(state, count), fit, seed=0))[1] for _ in range(2))
    plain = timed(lambda: rng.binomial(count, expit(fit.posterior["effects"].values)[..., state]))[1]
    return [f"{seconds:.2f}" for seconds in (first, second, plain)]


if __name__ == "__main__":
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    importlib.import_module("arviz")  # or the first fit would be charged for that
    table(["ten folds", "seconds", "a first fit and ten refits", "ratio"], map(folds, ("kidiq", "mix", "radon")))
    table(["3,264 cells by 4,000 draws: first call, s", "second call", "NumPy"], [poststratifying()])
    cases = [(model, rows) for model in (mixture, occupancy) for rows in (1000, 10_000, 100_000)]
    header = ["model", "rows", "summed out, µs a gradient", "by hand", "ratio"]
    table(header, (summed(*case) for case in [*cases, (change_point, 112)]))
