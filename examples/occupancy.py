"""Which sites hold a species that a visit may miss? Each site's presence is summed out, then drawn exactly."""

import arviz as az
import numpy as np
from scipy.special import expit

import ppl
from ppl import distributions as dist


@ppl.model
def survey(cover, seen):
    logit = ppl.param("intercept", dist.Normal(0, 2)) + ppl.param("slope", dist.Normal(0, 2)) * cover
    present = ppl.param("present", dist.Bernoulli(logit=logit), dims="site")
    ppl.observe("seen", dist.Bernoulli(present[:, None] * ppl.param("detection", dist.Beta(1, 1))), seen)
    ppl.deterministic("occupied", present.sum())


rng = np.random.default_rng(1)
cover = rng.normal(size=150)
present = rng.random(150) < expit(0.3 + cover)
seen = present[:, None] & (rng.random((150, 4)) < 0.3)
model = survey(cover, seen)

if __name__ == "__main__":
    print(az.summary(ppl.sample(model, seed=1), var_names=["intercept", "slope", "detection", "occupied"]))
    print(f"It was seen at {seen.any(1).sum()} sites, and is at {present.sum()}.")
