"""Two Gaussian processes: one integrated out under normal noise, one latent under counts."""

import arviz as az
import numpy as np

import ppl
from ppl import distributions as dist


@ppl.model
def covariance():
    length = ppl.param("length", dist.Gamma(20, 10))
    height = ppl.param("height", dist.HalfNormal(2))
    return ppl.gp.Matern(height, length)


@ppl.model
def regression(x, y):
    noise = ppl.param("noise", dist.HalfNormal(1))
    cov = ppl.submodel("kernel", covariance())(x) + noise**2 * np.eye(len(x))
    ppl.observe("y", dist.MultivariateNormal(0, cov=cov), y)


@ppl.model
def counts(x, k):
    f = ppl.gp.latent("f", ppl.submodel("kernel", covariance()), x)
    ppl.observe("k", dist.Poisson(log_rate=f), k)


rng = np.random.default_rng(1)
x = np.linspace(0, 10, 20)
model = regression(x, np.sin(x) + 0.3 * rng.normal(size=20))
latent_model = counts(x, rng.poisson(np.exp(np.sin(x))))

if __name__ == "__main__":
    for each in (model, latent_model):
        print(az.summary(ppl.sample(each, seed=1), var_names=["kernel.length", "kernel.height"]))
