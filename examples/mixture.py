"""A mixture of two normals, with the probability that each point belongs to each."""

import arviz as az
import numpy as np

import ppl
from ppl import distributions as dist


@ppl.model
def mixture(y):
    ppl.dim("component", ["low", "high"])
    weights = ppl.param("weights", dist.Dirichlet([2, 2]), dims="component")
    loc = ppl.param("loc", dist.Ordered(dist.Normal(0, 5), 2), dims="component")  # so labels cannot switch
    scale = ppl.param("scale", dist.LogNormal(0, 0.5), dims="component")
    law = dist.Mixture(weights, dist.Normal(loc, scale))
    ppl.observe("y", law, y, dims="point")
    ppl.deterministic("membership", law.state_probabilities(y), dims=("point", "component"))


rng = np.random.default_rng(1)
model = mixture(np.concatenate([rng.normal(-2, 1, 60), rng.normal(2, 0.7, 140)]))

if __name__ == "__main__":
    fit = ppl.sample(model, seed=1)
    print(az.summary(fit, var_names=["weights", "loc", "scale"]))
    print(fit.posterior["membership"].mean(("chain", "draw")).to_pandas().head())
