"""Logistic growth, solved by JAX's own ODE solver inside the model."""

import arviz as az
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint

import ppl
from ppl import distributions as dist


@ppl.model
def growth(times, sizes):
    rate = ppl.param("rate", dist.LogNormal(0, 0.5))
    capacity = ppl.param("capacity", dist.LogNormal(np.log(100), 1))
    start = ppl.param("start", dist.LogNormal(np.log(5), 1))

    def slope(log_size, _, rate, capacity):
        return rate * (1 - jnp.exp(log_size) / capacity)

    # A step limit keeps wild early proposals from taking long.
    log_size = odeint(slope, jnp.log(start), times, rate, capacity, rtol=1e-9, atol=1e-9, mxstep=200)
    ppl.observe("size", dist.LogNormal(log_size, ppl.param("noise", dist.HalfNormal(0.5))), sizes)


times = np.arange(12.0)
model = growth(times, 120 / (1 + 29 * np.exp(-0.8 * times)) * np.random.default_rng(1).lognormal(0, 0.1, 12))

if __name__ == "__main__":
    print(az.summary(ppl.sample(model, seed=1)))
