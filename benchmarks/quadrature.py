"""Posteriors of two unknowns, whose truth comes from a grid in NumPy and SciPy: tall regressions, and a new unit."""

import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import expit, log_expit

import ppl
from benchmarks import calibration_problems as problems
from ppl import distributions as dist

_GENERATOR = np.random.default_rng(0)
X = _GENERATOR.normal(size=80_000)
EVENTS = _GENERATOR.random(len(X)) < expit(X - 7)
COUNTS = _GENERATOR.negative_binomial(2, 2 / (2 + np.exp(X / 2)))
ANSWERS = np.array([[1, 1, 1, 0, 1]])


def estimates(log_density, **grids):
    """As `posteriordb.estimates` gives them, with no Monte Carlo error. Each grid has equal steps."""
    first, second = grids.values()
    logs = np.array([log_density(each, second) for each in first])
    masses, found = np.exp(logs - logs.max()), {}
    for axis, (name, grid) in enumerate(grids.items()):
        margin = masses.sum(1 - axis) / masses.sum()
        assert max(margin[0], margin[-1]) < 1e-4, f"the grid of {name} is too narrow"
        mean, cdf = margin @ grid, np.cumsum(margin) - margin / 2
        values = {"mean": mean, "sd": np.sqrt(margin @ (grid - mean) ** 2)}
        values |= {level: np.interp(float(level), cdf, grid) for level in ("0.05", "0.95")}
        found[name] = {statistic: (value, 0.0) for statistic, value in values.items()}
    return found


def _by_surrogate(model, seed):
    fit = ppl.sample(model, seed=seed, progress=False)
    assert "surrogate_acceptance" in fit.posterior.attrs
    return fit, fit.posterior


@ppl.model
def _rare():
    predictor = ppl.param("level", dist.Normal(0, 5)) + ppl.param("slope", dist.Normal(0, 1)) * X
    ppl.observe("y", dist.Bernoulli(logit=predictor), EVENTS)


def _rare_truth():
    def log_density(level, slope):
        terms = log_expit((level + slope[:, None] * X) * np.where(EVENTS, 1, -1))
        return terms.sum(1) + stats.norm.logpdf(level, 0, 5) + stats.norm.logpdf(slope)

    return estimates(log_density, level=np.linspace(-8, -6.2, 91), slope=np.linspace(0.4, 1.6, 91))


@ppl.model
def _counts():
    mean = jnp.exp(ppl.param("slope", dist.Normal(0, 1)) * X)
    ppl.observe("y", dist.NegativeBinomial(mean=mean, dispersion=ppl.param("r", dist.Gamma(2, 0.2))), COUNTS)


def _counts_truth():
    def log_density(slope, r):
        terms = stats.nbinom.logpmf(COUNTS, r[:, None], r[:, None] / (r[:, None] + np.exp(slope * X)))
        return terms.sum(1) + stats.norm.logpdf(slope) + stats.gamma.logpdf(r, 2, scale=5)

    return estimates(log_density, slope=np.linspace(0.475, 0.525, 61), r=np.linspace(1.8, 2.2, 61))


def _new_person(seed):
    fit = ppl.sample(problems.people(["a", "b"], ANSWERS.repeat(2, 0)), seed=seed, progress=False)
    found = problems.given_answers(fit, ANSWERS, seed)
    return fit, {name: found[name][:, :, 0] for name in ("ability", "log_pace")}


def _new_person_truth():
    def log_density(ability, log_pace):
        likelihood = problems.answers_log_likelihood(np.array(ability), log_pace, ANSWERS[0])
        return likelihood + stats.t.logpdf(ability, 8) + stats.norm.logpdf(log_pace)

    return estimates(log_density, ability=np.linspace(-15, 25, 2001), log_pace=np.linspace(-6, 6, 601))


# By name: a function from a seed to a fit and the draws to judge, and one that gives the truth.
PROBLEMS = {
    "rare events, surrogate": (lambda seed: _by_surrogate(_rare(), seed), _rare_truth),
    "counts, surrogate": (lambda seed: _by_surrogate(_counts(), seed), _counts_truth),
    "new person, conditional": (_new_person, _new_person_truth),
}
