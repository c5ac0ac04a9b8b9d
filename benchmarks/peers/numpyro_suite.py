"""The suite in NumPyro, on its default NUTS with four host devices."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import deterministic, factor, sample
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

from benchmarks import features


def flat(support, shape=()):
    return dist.ImproperUniform(support, (), shape)


def schools(d):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("_z", dist.Normal(0, 1).expand([d["J"]])))
    sample("y", dist.Normal(theta, d["sigma"]), obs=d["y"])


def kidiq(d):
    beta, sigma = sample("beta", flat(constraints.real, (4,))), sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(features.interaction(d["mom_hs"], d["mom_iq"]) @ beta, sigma), obs=d["kid_score"])


def arK(d):
    alpha, beta = sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10).expand([d["K"]]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(alpha + features.lags(d) @ beta, sigma), obs=d["y"][d["K"] :])


def garch(d):
    mu, alpha0 = sample("mu", flat(constraints.real)), sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Uniform(0, 1))
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))
    factor("triangle", jnp.log1p(-alpha1))
    variances = jax.lax.scan(lambda v, y: (alpha0 + alpha1 * (y - mu) ** 2 + beta1 * v, v), d["sigma1"] ** 2, d["y"])[1]
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=d["y"])


def mix(d):
    mu = sample("mu", flat(constraints.ordered_vector, (2,)))
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(d["y"]) for k in range(2))
    factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def gp(d):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    cov = alpha**2 * jnp.exp(-features.squared_distances(d) / (2 * rho**2)) + 1e-10 * np.eye(d["N"])
    f = deterministic("f", jnp.linalg.cholesky(cov) @ sample("_z", dist.Normal(0, 1).expand([d["N"]])))
    sample("k", dist.Poisson(jnp.exp(f)), obs=d["k"])


def hmm(d):
    moves = jnp.log(jnp.stack([sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")]))
    mu = sample("mu", flat(constraints.positive_ordered_vector, (2,)))
    logs = dist.Normal(mu, 1).log_prob(d["y"][:, None])
    last = jax.lax.scan(lambda a, e: (jax.nn.logsumexp(a[:, None] + moves, 0) + e, None), logs[0], logs[1:])[0]
    factor("y", jax.nn.logsumexp(last) + dist.Normal(np.array([3, 10]), 1).log_prob(mu).sum())


def radon(d):
    sigma_y, sigma_alpha = (sample(name, dist.HalfNormal(1)) for name in ("sigma_y", "sigma_alpha"))
    mu_alpha, beta = (sample(name, dist.Normal(0, 10)) for name in ("mu_alpha", "beta"))
    alpha = deterministic("alpha", mu_alpha + sigma_alpha * sample("_z", dist.Normal(0, 1).expand([d["J"]])))
    sample("y", dist.Normal(alpha[d["county_idx"] - 1] + beta * d["floor_measure"], sigma_y), obs=d["log_radon"])


def irt(d):
    sigma_theta, sigma_a, sigma_b = (sample(f"sigma_{name}", dist.HalfCauchy(2)) for name in ("theta", "a", "b"))
    theta = sample("theta", dist.Normal(0, sigma_theta).expand([d["J"]]))
    a = sample("a", dist.LogNormal(0, sigma_a).expand([d["I"]]))
    b = sample("b", dist.Normal(sample("mu_b", dist.Normal(0, 5)), sigma_b).expand([d["I"]]))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=d["y"])


def diamonds(d):
    b, intercept = (sample("b", dist.Normal(0, 1).expand([d["K"] - 1])), sample("Intercept", dist.StudentT(3, 8, 10)))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(intercept + features.centred_predictors(d) @ b, sigma), obs=d["Y"])


def samplers(key, data):
    numpyro.set_host_device_count(4)
    numpyro.enable_x64()

    # One program for the whole run is NumPyro's quickest route, and lets its compiling be timed apart.
    def chain(rng_key):
        mcmc = MCMC(NUTS(globals()[key]), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(rng_key, data, extra_fields=("num_steps",))
        return mcmc.get_samples(), mcmc.get_extra_fields()

    def keys(seed):
        return jax.random.split(jax.random.PRNGKey(seed), 4)

    program = jax.pmap(chain).lower(keys(0)).compile()

    def fit(seed):
        chain_keys = keys(seed)
        started = time.perf_counter()
        draws, stats = jax.device_get(program(chain_keys))
        return draws, time.perf_counter() - started, stats["num_steps"].sum(), stats["diverging"].sum()

    return {"numpyro": fit}
