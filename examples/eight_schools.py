"""Coaching effects in eight schools (Rubin 1981). Prints a summary and saves a trace plot."""

import arviz as az
import matplotlib.pyplot as plt

import ppl
from ppl import distributions as dist


@ppl.model
def schools(effect, error):
    ppl.dim("school", list("ABCDEFGH"))
    mu = ppl.param("mu", dist.Normal(0, 5))
    tau = ppl.param("tau", dist.HalfCauchy(5))
    theta = ppl.param("theta", dist.Normal(mu, tau), dims="school")  # warm-up un-centres this by itself
    ppl.observe("effect", dist.Normal(theta, error), effect, dims="school")


model = schools(effect=[28, 8, -3, 7, -1, 1, 18, 12], error=[15, 10, 16, 11, 9, 11, 10, 18])

if __name__ == "__main__":
    fit = ppl.sample(model, seed=1)
    print(az.summary(fit))
    az.plot_trace(fit, var_names=["mu", "tau"])
    plt.savefig("eight_schools.png")
    print("Saved eight_schools.png")
