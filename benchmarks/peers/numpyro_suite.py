"""The suites in NumPyro, on its default NUTS with four host devices."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import deterministic, factor, sample
from numpyro import distributions as dist
from numpyro.contrib.hsgp.approximation import hsgp_matern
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


def _effects(d, name, is_centred=False, prior=None):
    scale, shape = sample(f"sd_{name}", prior or dist.HalfNormal(1)), [d[f"n_{name}"]]
    if is_centred:
        return sample(name, dist.Normal(0, scale).expand(shape))[d[name] - 1]
    return deterministic(name, scale * sample(f"_{name}", dist.Normal(0, 1).expand(shape)))[d[name] - 1]


def election88(d):
    eta = features.election_predictors(d) @ sample("beta", dist.Normal(0, 100).expand([5]))
    eta += sum(_effects(d, name, prior=dist.Uniform(0, 100)) for name in features.ELECTION_FACTORS.values())
    sample("y", dist.Bernoulli(logits=eta), obs=d["y"])


def insteval(d):
    mean = sample("mu", dist.Normal(3, 2)) + sum(_effects(d, name) for name in features.INSTEVAL_FACTORS)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=d["y"])


def _crossed(d):
    return sample("mu", dist.Normal(0, 2)) + sum(_effects(d, name, True) for name in features.FLIGHT_FACTORS)


def flights_late(d):
    sample("late", dist.Bernoulli(logits=_crossed(d)), obs=d["late"])


def flights_delay(d):
    mean = _crossed(d) + sample("slope", dist.Normal(0, 1)) * d["distance"]
    sample("delay", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=d["delay"])


def logistic(d):
    eta = sample("alpha", dist.Normal(0, 2)) + d["X"] @ sample("beta", dist.Normal(0, 1).expand([d["K"]]))
    sample("y", dist.Bernoulli(logits=eta), obs=d["y"])


def structural(d):
    """NumPyro has no filter of its own, and one in a `scan` is far quicker than sampling the states."""
    sigma, beta = (
        sample("sigma", flat(constraints.positive_ordered_vector, (3,))),
        sample("beta", flat(constraints.real, (2,))),
    )
    moves, loading = features.level_and_seasons().values()
    steps = jnp.diag(jnp.pad(sigma[1::-1] ** 2, (0, 10)))

    def step(state, y):
        mean, cov = state
        shared, error = cov @ loading, y - mean @ loading
        variance = shared @ loading + sigma[2] ** 2
        mean, cov = mean + shared * error / variance, cov - jnp.outer(shared, shared) / variance
        return (moves @ mean, moves @ cov @ moves.T + steps), -0.5 * (jnp.log(variance) + error**2 / variance)

    terms = jax.lax.scan(step, (np.zeros(12), 100 * np.eye(12)), d["y"] - beta[0] * d["x"] - beta[1] * d["w"])[1]
    factor("y", terms.sum() + dist.StudentT(4, 0, 1).log_prob(sigma).sum())


def hilbert(d):
    amplitude, length = sample("amplitude", dist.HalfNormal(1)), sample("length", dist.InverseGamma(5, 1))
    f = deterministic("f", hsgp_matern(d["x"], 2.5, amplitude**2, length, d["L"], d["M"]))
    sample("y", dist.Normal(f, sample("sigma", dist.HalfNormal(1))), obs=d["y"])


def bym2(d):
    phi, theta = (
        sample("phi", flat(constraints.zero_sum(1), (d["N"],))),
        sample("theta", dist.Normal(0, 1).expand([d["N"]])),
    )
    factor("neighbours", -0.5 * jnp.sum((phi[d["node1"] - 1] - phi[d["node2"] - 1]) ** 2))
    rho, sigma = sample("rho", dist.Beta(0.5, 0.5)), sample("sigma", dist.HalfNormal(1))
    area = sigma * (jnp.sqrt(rho / d["scaling_factor"]) * phi + jnp.sqrt(1 - rho) * theta)
    sample("y", dist.Poisson(d["E"] * jnp.exp(sample("beta0", dist.Normal(0, 1)) + area)), obs=d["y"])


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
