"""The problems of the calibration. Each gives the ranks of its truths, by replication and quantity.

The data is weak, so that the priors matter. The log likelihood is among the quantities, since it shows a fault that
leaves each parameter's margin right.
"""

from unittest.mock import patch

import jax.numpy as jnp
import numpy as np
from scipy import signal, stats
from scipy.special import expit, log_expit

import ppl
from ppl import distributions as dist
from ppl._api.engines.gibbs import GibbsEngine
from ppl._api.engines.surrogate import SurrogateEngine
from ppl.inference._surrogate import costs, quadratic, request

BATCH = 10  # replications in one fit
ERRORS = np.array([0.1, 0.3, 1.0, 3.0])
READING_ERRORS, ROOT = np.tile([0.2, 1.0, 3.0], 3), np.array([[1, 0], [0.6, 0.8]])


def _ranks(draws, truths, rng):
    """Each truth's rank among draws that are on the first axis, spread at random over its cell of the unit interval."""
    below = np.concatenate([(draws[name] < truth).sum(0).reshape(len(truth), -1) for name, truth in truths.items()], 1)
    return (below + rng.random(below.shape)) / (len(next(iter(draws.values()))) + 1)


def _by_replication(fit, names, count):
    return {
        name: fit.posterior[name].values.reshape(-1, count, fit.posterior[name][0, 0].size // count) for name in names
    }


@ppl.model
def _parts(data):
    """Independent parts, and independent replications on the first axis, so that one fit tests them all."""
    column = (BATCH, 1)
    mu, tau = ppl.param("mu", dist.Normal(0, 1), shape=column), ppl.param("tau", dist.HalfNormal(1), shape=column)
    theta = ppl.param("theta", dist.Normal(mu, tau), shape=(BATCH, 4))
    ppl.observe("effects", dist.Normal(theta, ERRORS), data["effects"])

    pair = ppl.param("pair", dist.MultivariateNormal(0, chol=tau[..., None] * ROOT), shape=(BATCH, 2))
    walk = ppl.param("walk", dist.AR([0.7], ppl.param("step", dist.HalfNormal(1), shape=BATCH), 4))
    contrasts = ppl.param("contrasts", dist.ZeroSumNormal(tau[:, 0], 3))
    ppl.observe("readings", dist.Normal(jnp.hstack([pair, walk, contrasts]), READING_ERRORS), data["readings"])

    share = ppl.param("share", dist.Uniform(0, ppl.param("top", dist.Beta(3, 2), shape=BATCH)))
    ppl.observe("successes", dist.Binomial(10, share), data["successes"])

    p = ppl.param("p", dist.Dirichlet([1, 2, 3]), shape=(BATCH, 3))
    ppl.observe("counts", dist.Multinomial(8, p), data["counts"])

    factor = ppl.param("factor", dist.LKJCholesky(3, 2), shape=(BATCH, 3, 3))
    ppl.deterministic("correlations", (factor @ factor.mT)[:, *np.tril_indices(3, -1)])
    ppl.observe("vectors", dist.MultivariateNormal(0, chol=factor[:, None]), data["vectors"])

    loc = ppl.param("loc", dist.Truncated(dist.Normal(0, 1), low=-0.5), shape=column)
    ppl.observe("truncated", dist.Truncated(dist.Normal(loc, 1), 0, 2), data["truncated"])

    shape = ppl.param("shape", dist.Gamma(8, 4), shape=column)
    lifetime = dist.Weibull(shape, ppl.param("scale", dist.LogNormal(0, 0.5), shape=column))
    ppl.observe("censored", dist.Censored(lifetime, high=1.2), data["censored"])


def _simulated(rng):
    mu, tau, top = rng.normal(), abs(rng.normal()), rng.beta(3, 2)
    theta, share, p = rng.normal(mu, tau, 4), rng.uniform(0, top), rng.dirichlet([1, 2, 3])
    # The correlations of a Wishart matrix with 2 eta + dim − 1 degrees of freedom are LKJ(eta).
    correlation = np.corrcoef(rng.normal(size=(3, 7)))
    loc, shape, scale = (
        stats.truncnorm.rvs(-0.5, np.inf, random_state=rng),
        rng.gamma(8, 1 / 4),
        rng.lognormal(0, 0.5),
    )
    truth = {"mu": mu, "tau": tau, "theta": theta, "top": top, "share": share, "p": p, "loc": loc, "shape": shape}
    truth |= {"scale": scale, "correlations": correlation[np.tril_indices(3, -1)]}
    step, free = abs(rng.normal()), rng.normal(0, tau, 3)
    latent = {"pair": tau * ROOT @ rng.normal(size=2), "walk": signal.lfilter([step], [1, -0.7], rng.normal(size=4))}
    latent["contrasts"] = free - free.mean()
    return truth | latent | {"step": step}, {
        "readings": rng.normal(np.hstack(list(latent.values())), READING_ERRORS),
        "effects": rng.normal(theta, ERRORS),
        "successes": rng.binomial(10, share),
        "counts": rng.multinomial(8, p),
        "vectors": rng.multivariate_normal(np.zeros(3), correlation, 4),
        "truncated": stats.truncnorm.rvs(-loc, 2 - loc, loc, size=5, random_state=rng),
        "censored": np.minimum(scale * rng.weibull(shape, 5), 1.2),
    }


def everything(sampler, seed):
    rng = np.random.default_rng(seed)
    truths, sets = zip(*(_simulated(rng) for _ in range(BATCH)), strict=True)
    truth, data = ({name: np.array([one[name] for one in each]) for name in each[0]} for each in (truths, sets))
    options = {"chains": 2, "warmup": 200, "draws": 150, "thin": 10, "keep": list(truth), "progress": False}
    draws = _by_replication(ppl.sample(_parts(data), sampler, seed=seed, **options), truth, BATCH)
    truth = {name: value.reshape(BATCH, -1) for name, value in truth.items()}
    for values in (draws, truth):
        latent = np.concatenate([values[name] for name in ("pair", "walk", "contrasts")], -1)
        terms = stats.norm.logpdf(data["effects"], values["theta"], ERRORS).sum(-1)
        values["log likelihood"] = terms + stats.norm.logpdf(data["readings"], latent, READING_ERRORS).sum(-1)
    return _ranks(draws, truth, rng)


@ppl.model
def _one_rate(count):
    ppl.observe("count", dist.Poisson(ppl.param("rate", dist.Gamma(3, 1))), count)


def long_steps(seed):
    """One unknown and long steps, so that the states of a trajectory differ much in weight.

    Among many coordinates a fault in those weights is shared out, and hardly moves any one of them.
    """
    rng = np.random.default_rng(seed)
    truth = {"rate": rng.gamma(3, size=(1, 1))}
    count = rng.poisson(truth["rate"].item())
    options = {"chains": 1, "warmup": 100, "draws": 500, "thin": 10, "progress": False}
    fit = ppl.sample(_one_rate(count), ppl.NUTS(target_accept=0.6, refine=False), seed=seed, **options)
    draws = _by_replication(fit, truth, 1)
    for values in (draws, truth):
        values["log likelihood"] = stats.poisson.logpmf(count, values["rate"])
    return _ranks(draws, truth, rng)


_DESIGN = np.random.default_rng(0)
A, B, X = _DESIGN.permutation(400) % 170, _DESIGN.permutation(400) % 160, _DESIGN.normal(size=400)


@ppl.model
def _crossed(y):
    sd = ppl.param("sd", dist.HalfNormal(1), shape=2)
    a, b = ppl.param("a", dist.Normal(0, sd[0]), shape=170), ppl.param("b", dist.Normal(0, sd[1]), shape=160)
    mean = ppl.param("level", dist.Normal(0, 1)) + ppl.param("slope", dist.StudentT(4, 0, 1)) * X + a[A] + b[B]
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.LogNormal(0, 0.5))), y)


def mixed(seed):
    """Gibbs may not hand over, since NUTS would then hide its faults."""
    rng = np.random.default_rng(seed)
    sd = abs(rng.normal(size=2))
    truth = {"sd": sd, "a": rng.normal(0, sd[0], 170), "b": rng.normal(0, sd[1], 160), "level": rng.normal()}
    truth |= {"slope": rng.standard_t(4), "sigma": rng.lognormal(0, 0.5)}
    truth = {name: np.reshape(value, (1, -1)) for name, value in truth.items()}

    def mean(values):
        return values["level"] + values["slope"] * X + values["a"][..., A] + values["b"][..., B]

    y = rng.normal(mean(truth), truth["sigma"])[0]
    with patch.object(GibbsEngine, "_sweeps_for_a_draw", lambda *_: 1):
        fit = ppl.sample(_crossed(y), ppl.Gibbs(), chains=2, draws=400, thin=20, seed=seed, progress=False)
    assert fit.posterior.attrs["sampler"] == "Gibbs"
    draws = _by_replication(fit, truth, 1)
    for values in (draws, truth):
        values["log likelihood"] = stats.norm.logpdf(y, mean(values), values["sigma"]).sum(-1)
        values["overall"] = mean(values).mean(-1)
        values["standardised"] = np.mean((values["a"] / values["sd"][..., :1]) ** 2, -1)
        values["a"], values["b"] = values["a"][..., :1], values["b"][..., :1]
    return _ranks(draws, truth, rng)


PREDICTOR = _DESIGN.normal(size=2000)


@ppl.model
def _logistic(y):
    beta = ppl.param("beta", dist.Normal(0, 0.3), shape=2)
    ppl.observe("y", dist.Bernoulli(logit=beta[0] + beta[1] * PREDICTOR), y)


def _spoilt(passes, mode, is_recentred):
    good = quadratic.fitted(passes, mode, is_recentred).quadratic
    slope = good.slope + np.sqrt(np.diag(good.information)) / 3
    return quadratic.Remainder(passes, good._replace(information=good.information * 0.6, slope=slope))


def tall(seed):
    """The surrogate is spoilt and may not hand over. A good one would pass with no accept step at all."""
    rng = np.random.default_rng(seed)

    def predictor(values):
        return values["beta"][..., :1] + values["beta"][..., 1:] * PREDICTOR

    truth = {"beta": rng.normal(0, 0.3, (1, 2))}
    y = rng.random(len(PREDICTOR)) < expit(predictor(truth)[0])
    with (
        patch.object(costs, "MIN_WORK", 1000),
        patch.object(request, "fitted", _spoilt),
        patch.object(SurrogateEngine, "_judge", lambda *_: None),
    ):
        fit = ppl.sample(_logistic(y), chains=2, warmup=60, draws=100, thin=10, seed=seed, progress=False)
    assert "surrogate_acceptance" in fit.posterior.attrs
    draws = _by_replication(fit, truth, 1)
    for values in (draws, truth):
        values["log likelihood"] = log_expit(predictor(values) * np.where(y, 1, -1)).sum(-1)
    return _ranks(draws, truth, rng)


DIFFICULTIES, PEOPLE = np.linspace(-2, 2, 5), 500


@ppl.model
def people(names, answers):
    """`predict` keeps the draws of `spread`. That is all but known, so a new person's conditional is the posterior."""
    ppl.dim("person", names)
    spread = ppl.param("spread", dist.LogNormal(0, 1e-4))
    ability = ppl.param("ability", dist.StudentT(8, 0, spread), dims="person")
    log_pace = ppl.param("log_pace", dist.Normal(0, spread), dims="person")
    logit = jnp.exp(log_pace)[:, None] * (ability[:, None] - DIFFICULTIES)
    ppl.observe("answer", dist.Bernoulli(logit=logit), answers, dims=("person", "item"))


def answers_log_likelihood(ability, log_pace, answers):
    logit = np.exp(log_pace)[..., None] * (ability[..., None] - DIFFICULTIES)
    return log_expit(logit * np.where(answers, 1, -1)).sum(-1)


def given_answers(fit, answers, seed, draws=None):
    new = people([f"new {number}" for number in range(len(answers))], answers)
    options = {"new_levels": "sample", "given": "answer", "keep": ["ability", "log_pace"], "draws": draws}
    return ppl.predict(new, fit, seed=seed, **options).predictions


def new_units(seed):
    rng = np.random.default_rng(seed)
    truth = {"ability": rng.standard_t(8, PEOPLE), "log_pace": rng.normal(size=PEOPLE)}
    logit = np.exp(truth["log_pace"])[:, None] * (truth["ability"][:, None] - DIFFICULTIES)
    answers = 1 * (rng.logistic(size=logit.shape) < logit)
    fit = ppl.sample(people(["a", "b"], answers[:2]), seed=seed, progress=False)
    found = given_answers(fit, answers, seed, draws=200)
    draws = {name: found[name].values.reshape(-1, PEOPLE) for name in truth}
    for values in (draws, truth):
        values["log likelihood"] = answers_log_likelihood(values["ability"], values["log_pace"], answers)
    return _ranks(draws, truth, rng)


@ppl.model
def _rates(counts):
    ppl.observe("counts", dist.Poisson(ppl.param("rate", dist.Gamma(8, 1), shape=len(counts))), counts)


def rotating(sampler, count, seed):
    """So many independent rates, whose logarithms are skewed but near enough to normal for the steps to rotate."""
    rng = np.random.default_rng(seed)
    truth = {"rate": rng.gamma(8, size=(count, 1))}
    counts = rng.poisson(truth["rate"][:, 0])
    fit = ppl.sample(_rates(counts), sampler, seed=seed, draws=125, thin=5, progress=False)
    assert fit.posterior.attrs["rotating"] or count < 100, "the run would test plain leapfrog"
    return _ranks(_by_replication(fit, truth, count), truth, rng)
