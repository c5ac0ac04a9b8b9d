"""The posteriordb models, as a user of `ppl` would write them. Each takes that posterior's data."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.ode import odeint

import ppl
from benchmarks.features import centred_predictors, interaction, lags, squared_distances
from ppl import distributions as dist


@ppl.model
def schools(d):
    mu = ppl.param("mu", dist.Normal(0, 5))
    tau = ppl.param("tau", dist.HalfCauchy(5))
    theta = ppl.param("theta", dist.Normal(mu, tau), shape=d["J"])
    ppl.observe("y", dist.Normal(theta, d["sigma"]), d["y"])


@ppl.model
def kidiq(d):
    beta = ppl.param("beta", dist.Flat(), shape=4)
    sigma = ppl.param("sigma", dist.HalfCauchy(2.5))
    ppl.observe("y", dist.Normal(interaction(d["mom_hs"], d["mom_iq"]) @ beta, sigma), d["kid_score"])


@ppl.model
def arK(d):
    alpha = ppl.param("alpha", dist.Normal(0, 10))
    beta = ppl.param("beta", dist.Normal(0, 10), shape=d["K"])
    sigma = ppl.param("sigma", dist.HalfCauchy(2.5))
    ppl.observe("y", dist.Normal(alpha + lags(d) @ beta, sigma), d["y"][d["K"] :])


def garch_scales(d, mu, alpha0, alpha1, beta1):
    def step(variance, y):
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    return jnp.sqrt(lax.scan(step, d["sigma1"] ** 2, d["y"])[1])


@ppl.model
def garch(d):
    mu = ppl.param("mu", dist.Flat())
    alpha0 = ppl.param("alpha0", dist.HalfFlat())
    alpha1 = ppl.param("alpha1", dist.Uniform(0, 1))
    beta1 = ppl.param("beta1", dist.Uniform(0, 1 - alpha1))
    ppl.factor("constant over the triangle", jnp.log1p(-alpha1))
    ppl.observe("y", dist.Normal(mu, garch_scales(d, mu, alpha0, alpha1, beta1)), d["y"])


@ppl.model
def mix(d):
    mu = ppl.param("mu", dist.Ordered(dist.Normal(0, 2), 2))
    sigma = ppl.param("sigma", dist.HalfNormal(2), shape=2)
    theta = ppl.param("theta", dist.Beta(5, 5))
    ppl.observe("y", dist.Mixture([theta, 1 - theta], dist.Normal(mu, sigma)), d["y"])


def kernel(d, alpha, rho, noise):
    return alpha**2 * jnp.exp(-squared_distances(d) / (2 * rho**2)) + noise * np.eye(d["N"])


@ppl.model
def gp(d):
    rho = ppl.param("rho", dist.Gamma(25, 4))
    alpha = ppl.param("alpha", dist.HalfNormal(2))
    f = ppl.param("f", dist.MultivariateNormal(0, cov=kernel(d, alpha, rho, 1e-10)), centered=False)
    ppl.observe("k", dist.Poisson(log_rate=f), d["k"])


@ppl.model
def hmm(d):
    rows = [ppl.param(name, dist.Dirichlet([1, 1])) for name in ("theta1", "theta2")]
    mu = ppl.param("mu", dist.Ordered(dist.HalfFlat(), 2))
    ppl.factor("prior of mu", dist.Normal([3, 10], 1).logpdf(mu))
    ppl.observe("y", dist.HMM([0.5, 0.5], rows, dist.Normal(mu, 1)), d["y"])


@ppl.model
def radon(d, centered="auto"):
    sigma_y = ppl.param("sigma_y", dist.HalfNormal(1))
    sigma_alpha = ppl.param("sigma_alpha", dist.HalfNormal(1))
    mu_alpha = ppl.param("mu_alpha", dist.Normal(0, 10))
    beta = ppl.param("beta", dist.Normal(0, 10))
    alpha = ppl.param("alpha", dist.Normal(mu_alpha, sigma_alpha), shape=d["J"], centered=centered)
    ppl.observe("y", dist.Normal(alpha[d["county_idx"] - 1] + beta * d["floor_measure"], sigma_y), d["log_radon"])


@ppl.model
def irt(d, centered="auto"):
    sigma_theta, sigma_a, sigma_b = (ppl.param(f"sigma_{name}", dist.HalfCauchy(2)) for name in ("theta", "a", "b"))
    mu_b = ppl.param("mu_b", dist.Normal(0, 5))
    theta = ppl.param("theta", dist.Normal(0, sigma_theta), shape=d["J"], centered=centered)
    a = ppl.param("a", dist.LogNormal(0, sigma_a), shape=d["I"], centered=centered)
    b = ppl.param("b", dist.Normal(mu_b, sigma_b), shape=d["I"], centered=centered)
    ppl.observe("y", dist.Bernoulli(logit=a[:, None] * (theta - b[:, None])), d["y"])


@ppl.model
def diamonds(d):
    b = ppl.param("b", dist.Normal(0, 1), shape=d["K"] - 1)
    intercept = ppl.param("Intercept", dist.StudentT(3, 8, 10))
    sigma = ppl.param("sigma", dist.HalfStudentT(3, 10))
    ppl.observe("Y", dist.Normal(intercept + centred_predictors(d) @ b, sigma), d["Y"])


@ppl.model
def arma(d):
    mu = ppl.param("mu", dist.Normal(0, 10))
    phi = ppl.param("phi", dist.Normal(0, 2))
    theta = ppl.param("theta", dist.Normal(0, 2))
    sigma = ppl.param("sigma", dist.HalfCauchy(2.5))

    def step(past, y):
        expected = mu + phi * past[0] + theta * past[1]
        return (y, y - expected), expected

    ppl.observe("y", dist.Normal(lax.scan(step, (mu, 0.0), d["y"])[1], sigma), d["y"])


@ppl.model
def kilpisjarvi(d):
    alpha = ppl.param("alpha", dist.Normal(d["pmualpha"], d["psalpha"]))
    beta = ppl.param("beta", dist.Normal(d["pmubeta"], d["psbeta"]))
    ppl.observe("y", dist.Normal(alpha + beta * d["x"], ppl.param("sigma", dist.HalfFlat())), d["y"])


@ppl.model
def earnings(d):
    beta = ppl.param("beta", dist.Flat(), shape=4)
    sigma = ppl.param("sigma", dist.HalfFlat())
    ppl.observe("y", dist.Normal(interaction(d["height"], d["male"]) @ beta, sigma), np.log(d["earn"]))


@ppl.model
def blr(d):
    beta = ppl.param("beta", dist.Normal(0, 10), shape=d["D"])
    ppl.observe("y", dist.Normal(d["X"] @ beta, ppl.param("sigma", dist.HalfNormal(10))), d["y"])


@ppl.model
def gp_regr(d):
    rho = ppl.param("rho", dist.Gamma(25, 4))
    alpha = ppl.param("alpha", dist.HalfNormal(2))
    sigma = ppl.param("sigma", dist.HalfNormal(1))
    ppl.observe("y", dist.MultivariateNormal(0, cov=kernel(d, alpha, rho, sigma)), d["y"])


@ppl.model
def lotka_volterra(d):
    theta = ppl.param("theta", dist.Truncated(dist.Normal([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]), low=0))
    sigma = ppl.param("sigma", dist.LogNormal(-1, 1), shape=2)
    start = ppl.param("z_init", dist.LogNormal(np.log(10), 1), shape=2)

    def growth(log_z, _, theta):
        prey, predators = jnp.exp(log_z)
        return jnp.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])

    log_z = odeint(growth, jnp.log(start), np.append(0.0, d["ts"]), theta, rtol=1e-6, atol=1e-6, mxstep=100)
    ppl.observe("y", dist.LogNormal(log_z, sigma), np.vstack([d["y_init"], d["y"]]))
