"""Counts that switch between a quiet and a busy state, with the hidden states summed out."""

import arviz as az
import numpy as np

import ppl
from ppl import distributions as dist


@ppl.model
def switching(counts):
    ppl.dim("state", ["quiet", "busy"])
    ppl.dim("next", ["quiet", "busy"])
    moves = ppl.param("moves", dist.Dirichlet([[8, 2], [2, 8]]), dims=("state", "next"))
    rate = ppl.param("rate", dist.Ordered(dist.Gamma(2, 0.3), 2), dims="state")
    law = dist.HMM([0.5, 0.5], moves, dist.Poisson(rate))
    ppl.observe("counts", law, counts, dims="day")
    ppl.deterministic("busy", law.state_probabilities(counts)[:, 1], dims="day")


rng = np.random.default_rng(1)
is_busy = np.cumsum(rng.random(200) < 0.1) % 2 == 1
model = switching(rng.poisson(np.where(is_busy, 9, 2)))

if __name__ == "__main__":
    fit = ppl.sample(model, seed=1)
    print(az.summary(fit, var_names=["moves", "rate"]))
    guess = fit.posterior["busy"].mean(("chain", "draw")).values > 0.5
    print(f"The likelier state is the true one on {np.mean(guess == is_busy):.0%} of days.")
