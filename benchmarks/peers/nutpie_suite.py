"""The suites in PyMC, sampled by nutpie (Numba) with its diagonal and its low-rank metric."""

import time
from functools import partial

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import ordered

from benchmarks import features

_MAX_LOW_RANK = 300  # dimensions; with more, that metric passes the time limit and the other would go unmeasured


def schools(d):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("_z", shape=d["J"]))
    pm.Normal("y", theta, d["sigma"], observed=d["y"])


def kidiq(d):
    mean = pt.dot(features.interaction(d["mom_hs"], d["mom_iq"]), pm.Flat("beta", shape=4))
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=d["kid_score"])


def arK(d):
    mean = pm.Normal("alpha", 0, 10) + pt.dot(features.lags(d), pm.Normal("beta", 0, 10, shape=d["K"]))
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=d["y"][d["K"] :])


def garch(d):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("triangle", pt.log1p(-alpha1))
    first = pt.as_tensor(np.float64(d["sigma1"] ** 2))
    shocks = alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2
    later = pytensor.scan(lambda shock, v, b: shock + b * v, [shocks], [first], [beta1], return_updates=False)
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=d["y"])


def mix(d):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=d["y"])


def gp(d):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    cov = alpha**2 * pt.exp(-features.squared_distances(d) / (2 * rho**2)) + 1e-10 * np.eye(d["N"])
    f = pm.Deterministic("f", pt.linalg.cholesky(cov) @ pm.Normal("_z", shape=d["N"]))
    pm.Poisson("k", pt.exp(f), observed=d["k"])


def hmm(d):
    moves = pt.log(pt.stack([pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]))
    mu = pm.Deterministic("mu", pt.cumsum(pm.HalfFlat("_gaps", shape=2)))
    logs = -0.5 * (d["y"][:, None] - mu) ** 2
    sums = pytensor.scan(
        lambda e, a, m: pt.logsumexp(a[:, None] + m, axis=0) + e, [logs[1:]], [logs[0]], [moves], return_updates=False
    )
    pm.Potential("y", pt.logsumexp(sums[-1]) - 0.5 * pt.sum((mu - np.array([3, 10])) ** 2))


def radon(d):
    sigma_y, sigma_alpha = (pm.HalfNormal(name, 1) for name in ("sigma_y", "sigma_alpha"))
    mu_alpha, beta = (pm.Normal(name, 0, 10) for name in ("mu_alpha", "beta"))
    alpha = pm.Deterministic("alpha", mu_alpha + sigma_alpha * pm.Normal("_z", shape=d["J"]))
    pm.Normal("y", alpha[d["county_idx"] - 1] + beta * d["floor_measure"], sigma_y, observed=d["log_radon"])


def irt(d):
    sigma_theta, sigma_a, sigma_b = (pm.HalfCauchy(f"sigma_{name}", 2) for name in ("theta", "a", "b"))
    theta, a = pm.Normal("theta", 0, sigma_theta, shape=d["J"]), pm.LogNormal("a", 0, sigma_a, shape=d["I"])
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), sigma_b, shape=d["I"])
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=d["y"])


def diamonds(d):
    b, intercept = pm.Normal("b", shape=d["K"] - 1), pm.StudentT("Intercept", 3, mu=8, sigma=10)
    mean = intercept + pt.dot(features.centred_predictors(d), b)
    pm.Normal("Y", mean, pm.HalfStudentT("sigma", 3, 10), observed=d["Y"])


def _effects(d, name, is_centred=False, prior=None):
    scale, size = (prior or partial(pm.HalfNormal, sigma=1))(f"sd_{name}"), d[f"n_{name}"]
    if is_centred:
        return pm.Normal(name, 0, scale, shape=size)[d[name] - 1]
    return pm.Deterministic(name, scale * pm.Normal(f"_{name}", shape=size))[d[name] - 1]


def election88(d):
    eta, prior = (
        pt.dot(features.election_predictors(d), pm.Normal("beta", 0, 100, shape=5)),
        partial(pm.Uniform, upper=100),
    )
    eta += sum(_effects(d, name, prior=prior) for name in features.ELECTION_FACTORS.values())
    pm.Bernoulli("y", logit_p=eta, observed=d["y"])


def insteval(d):
    mean = pm.Normal("mu", 3, 2) + sum(_effects(d, name) for name in features.INSTEVAL_FACTORS)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=d["y"])


def _crossed(d):
    return pm.Normal("mu", 0, 2) + sum(_effects(d, name, True) for name in features.FLIGHT_FACTORS)


def flights_late(d):
    pm.Bernoulli("late", logit_p=_crossed(d), observed=d["late"])


def flights_delay(d):
    pm.Normal("delay", _crossed(d) + pm.Normal("slope") * d["distance"], pm.HalfNormal("sigma", 2), observed=d["delay"])


def logistic(d):
    pm.Bernoulli(
        "y", logit_p=pm.Normal("alpha", 0, 2) + pt.dot(d["X"], pm.Normal("beta", shape=d["K"])), observed=d["y"]
    )


def structural(d):
    """A Kalman filter in a `scan`, which is what pymc-extras builds."""
    sigma, beta = pm.Deterministic("sigma", pt.cumsum(pm.HalfFlat("_gaps", shape=3))), pm.Flat("beta", shape=2)
    moves, loading = map(pt.as_tensor, features.level_and_seasons().values())

    def step(y, mean, cov, steps, noise):
        shared, error = cov @ loading, y - mean @ loading
        variance = shared @ loading + noise
        mean, cov = mean + shared * error / variance, cov - pt.outer(shared, shared) / variance
        return moves @ mean, moves @ cov @ moves.T + steps, -0.5 * (pt.log(variance) + error**2 / variance)

    first, y = [pt.zeros(12), 100 * pt.eye(12), None], d["y"] - beta[0] * d["x"] - beta[1] * d["w"]
    noises = [pt.diag(pt.concatenate([sigma[1::-1] ** 2, pt.zeros(10)])), sigma[2] ** 2]
    terms = pytensor.scan(step, [y], first, noises, return_updates=False)[2]
    pm.Potential("y", terms.sum() + pm.logp(pm.StudentT.dist(4), sigma).sum())


def hilbert(d):
    cov = pm.HalfNormal("amplitude") ** 2 * pm.gp.cov.Matern52(1, pm.InverseGamma("length", 5, 1))
    f = pm.gp.HSGP(m=[d["M"]], L=[d["L"]], cov_func=cov).prior("f", X=d["x"][:, None])
    pm.Normal("y", f, pm.HalfNormal("sigma"), observed=d["y"])


def bym2(d):
    links = np.zeros((d["N"], d["N"]), int)
    links[d["node1"] - 1, d["node2"] - 1] = 1
    phi, theta, rho = pm.ICAR("phi", W=links | links.T), pm.Normal("theta", shape=d["N"]), pm.Beta("rho", 0.5, 0.5)
    area = pm.HalfNormal("sigma") * (pt.sqrt(rho / d["scaling_factor"]) * phi + pt.sqrt(1 - rho) * theta)
    pm.Poisson("y", pt.exp(pm.Normal("beta0") + np.log(d["E"]) + area), observed=d["y"])


def samplers(key, data):
    with pm.Model() as model:
        globals()[key](data)
    compiled = nutpie.compile_pymc_model(model)

    def fit(adaptation, seed):
        started = time.perf_counter()
        running = nutpie.sample(
            compiled, chains=4, seed=seed, progress_bar=False, adaptation=adaptation, blocking=False
        )
        running._sampler.wait(None)  # the draws are done here; building their tables is not sampling
        seconds = time.perf_counter() - started
        trace = running.wait()
        draws = {name: v.values for name, v in trace.posterior.data_vars.items() if not name.endswith("__")}
        return draws, seconds, trace.sample_stats["n_steps"].sum(), trace.sample_stats["diverging"].sum()

    low_rank = {"nutpie low rank": partial(fit, "low_rank")} if compiled.n_dim < _MAX_LOW_RANK else {}
    return {"nutpie": partial(fit, "diag")} | low_rank
