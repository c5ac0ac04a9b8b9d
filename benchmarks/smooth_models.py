"""A structural series, a Hilbert-space process and a map. Each takes its data."""

import jax.numpy as jnp
import numpy as np

import ppl
from ppl import distributions as dist


@ppl.model
def structural(d):
    """uk_drivers, with its level and its seasons summed out."""
    season, level, noise = ppl.param("sigma", dist.Ordered(dist.HalfStudentT(4, 1), 3))
    effects = np.column_stack([d["x"], d["w"]]) @ ppl.param("beta", dist.Flat(), shape=2)
    ppl.observe("y", dist.StateSpace.structural(noise=noise, level=level, seasons={12: season}, mean=effects), d["y"])


@ppl.model
def hilbert(d):
    amplitude, length = ppl.param("amplitude", dist.HalfNormal(1)), ppl.param("length", dist.InverseGamma(5, 1))
    f = ppl.gp.latent("f", ppl.gp.Matern(amplitude, length, 2.5), d["x"], basis=d["M"], boundary=d["L"])
    ppl.observe("y", dist.Normal(f, ppl.param("sigma", dist.HalfNormal(1))), d["y"])


@ppl.model
def bym2(d):
    rho, sigma = ppl.param("rho", dist.Beta(0.5, 0.5)), ppl.param("sigma", dist.HalfNormal(1))
    phi = ppl.param("phi", dist.ICAR(np.column_stack([d["node1"], d["node2"]]) - 1, d["N"], sigma * jnp.sqrt(rho)))
    area = ppl.param("area", dist.Normal(ppl.param("beta0", dist.Normal(0, 1)) + phi, sigma * jnp.sqrt(1 - rho)))
    ppl.observe("y", dist.Poisson(log_rate=np.log(d["E"]) + area), d["y"])


SUITE = {each.__name__: each for each in (structural, hilbert, bym2)}
