"""Weibull regression on right-censored survival times, simulated with a treatment effect of 0.7."""

import arviz as az
import jax.numpy as jnp
import numpy as np

import ppl
from ppl import distributions as dist


@ppl.model
def survival(time, censored, treated):
    baseline = ppl.param("baseline", dist.Normal(0, 2))
    effect = ppl.param("effect", dist.Normal(0, 1))
    shape = ppl.param("shape", dist.LogNormal(0, 0.5))
    lifetime = dist.Weibull(shape, jnp.exp(baseline + effect * ppl.data("treated", treated)))
    ppl.observe("time", dist.Censored(lifetime, high=np.where(censored, time, np.inf)), time)


rng = np.random.default_rng(1)
treated = rng.integers(0, 2, 300)
lifetime, follow_up = np.exp(1 + 0.7 * treated) * rng.weibull(1.5, 300), rng.uniform(1, 8, 300)
model = survival(np.minimum(lifetime, follow_up), lifetime > follow_up, treated)

if __name__ == "__main__":
    fit = ppl.sample(model, seed=1)
    print(az.summary(fit))
    followed_to_the_end = survival(lifetime, np.zeros(300, bool), treated)
    gain = ppl.effect(followed_to_the_end, fit, "treated")["contrast"].sel(treated=1)
    print("gain in mean lifetime:", gain.quantile([0.05, 0.5, 0.95]).values.round(2))
