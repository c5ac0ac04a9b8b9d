"""Harder posteriors that warm-up was not first tuned on, written centred and with no tuning. Each takes its data."""

import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from jax.scipy.special import expit, logit

import ppl
from benchmarks.features import ELECTION_FACTORS, election_predictors, hinges
from ppl import distributions as dist


@ppl.model
def pilots(d):
    mean = 0
    for name, size, group in ("a", d["n_groups"], d["group_id"]), ("b", d["n_scenarios"], d["scenario_id"]):
        centre, spread = ppl.param(f"mu_{name}", dist.Normal(0, 1)), ppl.param(f"sigma_{name}", dist.Uniform(0, 100))
        mean += ppl.param(name, dist.Normal(10 * centre, spread), shape=size)[group - 1]
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma_y", dist.Uniform(0, 100))), d["y"])


@ppl.model
def glmm_poisson(d):
    alpha, beta = ppl.param("alpha", dist.Uniform(-20, 20)), ppl.param("beta", dist.Uniform(-10, 10), shape=3)
    eps = ppl.param("eps", dist.Normal(0, ppl.param("sigma", dist.Uniform(0, 5))), shape=d["n"])
    cubic = np.vander(d["year"], 4, increasing=True)[:, 1:] @ beta
    ppl.observe("C", dist.Poisson(log_rate=alpha + cubic + eps), d["C"])


@ppl.model
def mh(d):
    omega, mean_p, sigma = (
        ppl.param(n, dist.Uniform(0, top)) for n, top in [("omega", 1), ("mean_p", 1), ("sigma", 5)]
    )
    captures = dist.Binomial(d["T"], logit=ppl.param("eps", dist.Normal(logit(mean_p), sigma), shape=d["M"]))
    ppl.observe("y", dist.ZeroInflated(captures, 1 - omega), d["y"])


def _may_be_absent(omega, terms, was_seen):
    return jnp.logaddexp(jnp.log(omega) + terms, jnp.where(was_seen, -jnp.inf, jnp.log1p(-omega)))


@ppl.model
def mth(d):
    omega, sigma = ppl.param("omega", dist.Uniform(0, 1)), ppl.param("sigma", dist.Uniform(0, 5))
    by_time = logit(ppl.param("mean_p", dist.Uniform(0, 1), shape=d["T"]))
    eps = ppl.param("eps", dist.Normal(0, sigma), shape=d["M"])
    captures = dist.Bernoulli(logit=by_time + eps[:, None])
    ppl.factor("y", _may_be_absent(omega, captures.logpdf(d["y"]).sum(1), d["y"].any(1)))


@ppl.model
def multi_occupancy(d):
    alpha, beta = (ppl.param(name, dist.Cauchy(0, 2.5)) for name in ("alpha", "beta"))
    root = ppl.param("sigma_uv", dist.HalfCauchy(2.5), shape=2)[:, None] * ppl.param("L_uv", dist.LKJCholesky(2, 2))
    presence, detection = ppl.param("uv", dist.MultivariateNormal(0, chol=root), shape=(d["S"], 2)).T[..., None]
    visits = dist.ZeroInflated(dist.Binomial(d["K"], logit=beta + detection), expit(-alpha - presence))
    counts = np.vstack([d["X"], np.zeros((d["S"] - d["n"], d["J"]), int)])
    ppl.factor("X", _may_be_absent(ppl.param("Omega", dist.Beta(2, 2)), visits.logpdf(counts).sum(1), counts.any(1)))


_INTERCEPTS = {"": (-13, 36), "_sigma": (0, 10)}  # of the motorcycle's mean, and of the log of its noise


def _motorcycle(d, curve):
    mean, log_sd = (ppl.param(f"Intercept{t}", dist.StudentT(3, *prior)) + curve(t) for t, prior in _INTERCEPTS.items())
    ppl.observe("Y", dist.Normal(mean, jnp.exp(log_sd)), d["Y"])


@ppl.model
def accel_splines(d):
    def curve(t):
        linear, wiggly = d[f"Xs{t}"], d[f"Zs{t}_1_1"]
        prior = dist.Normal(0, ppl.param(f"sds{t}", dist.HalfStudentT(3, 36)))
        slopes = ppl.param(f"bs{t}", dist.Flat(), shape=linear.shape[1])
        return linear @ slopes + wiggly @ ppl.param(f"s{t}", prior, shape=wiggly.shape[1])

    _motorcycle(d, curve)


@ppl.model
def accel_gp(d):
    def curve(t):
        amplitude = ppl.param(f"sdgp{t}", dist.HalfStudentT(3, 36))
        length = ppl.param(f"lscale{t}", dist.InverseGamma(1.124909, 0.0177))
        decay = jnp.exp(-((length * d[f"slambda{t}_1"].ravel()) ** 2) / 4)
        return d[f"Xgp{t}_1"] @ ppl.param(
            f"w{t}", dist.Normal(0, amplitude * (2 * np.pi) ** 0.25 * length**0.5 * decay)
        )

    _motorcycle(d, curve)


@ppl.model
def prophet(d):
    k, m = (ppl.param(name, dist.Normal(0, 5)) for name in "km")
    trend = m + k * d["t"] + hinges(d) @ ppl.param("delta", dist.Laplace(0, d["tau"]), shape=d["S"])
    beta = ppl.param("beta", dist.Normal(0, d["sigmas"]))
    multiplied, added = (d["X"] @ (beta * d[which]) for which in ("s_m", "s_a"))
    ppl.observe("y", dist.Normal(trend * (1 + multiplied) + added, ppl.param("sigma", dist.HalfNormal(0.5))), d["y"])


@ppl.model
def uk_drivers(d):
    season_sd, level_sd, noise_sd = ppl.param("sigma", dist.Ordered(dist.HalfStudentT(4, 1), 3))
    centre, reach = d["y"].mean(), 3 * d["y"].std(ddof=1)
    level = ppl.param("mu", dist.Uniform(centre - reach, centre + reach), shape=d["n"])
    seasonal = ppl.param("seasonal", dist.Flat(), shape=d["n"])
    ppl.factor("steps", dist.Normal(0, level_sd).logpdf(jnp.diff(level)))
    ppl.factor("years", dist.Normal(0, season_sd).logpdf(jnp.convolve(seasonal, np.ones(12), "valid")))
    effects = np.column_stack([d["x"], d["w"]]) @ ppl.param("beta", dist.Flat(), shape=2)
    ppl.observe("y", dist.Normal(level + seasonal + effects, noise_sd), d["y"])


@ppl.model
def hmm_gaussian(d):
    size, even = d["K"], dist.Dirichlet(np.ones(d["K"]))
    first, moves = ppl.param("pi1", even), ppl.param("A", even, shape=(size, size))
    means, sds = ppl.param("mu", dist.Ordered(dist.Flat(), size)), ppl.param("sigma", dist.HalfFlat(), shape=size)
    ppl.factor("first", dist.Normal(means, sds).logpdf(d["y"][0]))  # posteriordb scores it under every state
    ppl.observe("y", dist.HMM(first @ moves, moves, dist.Normal(means, sds)), d["y"][1:])


@ppl.model
def one_comp(d):
    *rates, sigma = (ppl.param(name, dist.HalfCauchy(1)) for name in ("k_a", "K_m", "V_m", "sigma"))

    def slope(level, time, k_a, K_m, V_m):
        return (d["D"] * k_a * jnp.exp(-k_a * time) - V_m * level / (K_m + level)) / d["V"]

    levels = odeint(slope, 0.0, np.r_[float(d["t0"]), d["times"]], *rates, rtol=1e-6, atol=1e-6, mxstep=1000)[1:]
    ppl.observe("C_hat", dist.LogNormal(jnp.log(levels), sigma), d["C_hat"])


@ppl.model
def hier_2pl(d):
    root = ppl.param("tau", dist.Exponential(0.1), shape=2)[:, None] * ppl.param("L_Omega", dist.LKJCholesky(2, 4))
    items = dist.MultivariateNormal(ppl.param("mu", dist.Normal(0, [1, 5])), chol=root)
    log_slope, difficulty = ppl.param("xi", items, shape=(d["I"], 2)).T
    ability, item = ppl.param("theta", dist.Normal(0, 1), shape=d["J"])[d["jj"] - 1], d["ii"] - 1
    ppl.observe("y", dist.Bernoulli(logit=jnp.exp(log_slope)[item] * (ability - difficulty[item])), d["y"])


@ppl.model
def election88(d):
    eta = election_predictors(d) @ ppl.param("beta", dist.Normal(0, 100), shape=5)
    for name, factor in ELECTION_FACTORS.items():
        prior = dist.Normal(0, ppl.param(f"sigma_{name}", dist.Uniform(0, 100)))
        eta += ppl.param(name, prior, shape=d[f"n_{factor}"])[d[factor] - 1]
    ppl.observe("y", dist.Bernoulli(logit=eta), d["y"])


@ppl.model
def bym2(d):
    phi, theta = ppl.param("phi", dist.Flat(), shape=d["N"]), ppl.param("theta", dist.Normal(0, 1), shape=d["N"])
    ppl.factor("neighbours", -((phi[d["node1"] - 1] - phi[d["node2"] - 1]) ** 2) / 2)
    ppl.factor("centre", dist.Normal(0, d["N"] / 1000).logpdf(phi.sum()))
    rho, sigma = ppl.param("rho", dist.Beta(0.5, 0.5)), ppl.param("sigma", dist.HalfNormal(1))
    area = sigma * (jnp.sqrt(rho / d["scaling_factor"]) * phi + jnp.sqrt(1 - rho) * theta)
    ppl.observe("y", dist.Poisson(log_rate=ppl.param("beta0", dist.Normal(0, 1)) + np.log(d["E"]) + area), d["y"])


@ppl.model
def horseshoe(d):
    tau = ppl.param("tau", dist.HalfStudentT(d["nu_global"], 2 * d["scale_global"]))
    local = tau * ppl.param("local", dist.HalfStudentT(d["nu_local"], 1), shape=d["d"])
    slab = d["slab_scale"] ** 2 * ppl.param("caux", dist.InverseGamma(d["slab_df"] / 2, d["slab_df"] / 2))
    beta = ppl.param("beta", dist.Normal(0, local / jnp.sqrt(1 + local**2 / slab)))
    ppl.observe("y", dist.Bernoulli(logit=ppl.param("beta0", dist.Normal(0, d["scale_icept"])) + d["x"] @ beta), d["y"])


@ppl.model
def volatility(d):
    mu, phi = ppl.param("mu", dist.Normal(0, 5)), ppl.param("phi", dist.Uniform(-1, 1))
    h = ppl.param("h", dist.AR([phi], ppl.param("sigma", dist.HalfNormal(1)), d["N"]))
    ppl.observe("y", dist.Normal(0, jnp.exp((mu + h) / 2)), d["y"])


@ppl.model
def insteval(d):
    mean = ppl.param("mu", dist.Normal(3, 2))
    for name in "student", "lecturer", "department":
        prior = dist.Normal(0, ppl.param(f"sd_{name}", dist.HalfNormal(1)))
        mean += ppl.param(f"by_{name}", prior, shape=d[f"n_{name}"])[d[name] - 1]
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(2))), d["y"])
