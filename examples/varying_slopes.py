"""An intercept and a slope for each subject, correlated through an LKJ prior."""

import arviz as az
import numpy as np
import pandas as pd

import ppl
from ppl import distributions as dist


@ppl.model
def slopes(df):
    subject = ppl.index("subject", df["subject"])
    ppl.dim("term", ["intercept", "slope"])
    mean = ppl.param("mean", dist.Normal(0, 5), dims="term")
    spread = ppl.param("spread", dist.HalfNormal(2), dims="term")
    factor = ppl.param("factor", dist.LKJCholesky(2, 2))
    ppl.deterministic("correlation", factor[1, 0])
    population = dist.MultivariateNormal(mean, chol=spread[:, None] * factor)
    own = ppl.param("own", population, dims=("subject", "term"))
    line = own[subject, 0] + own[subject, 1] * ppl.data("x", df["x"])
    ppl.observe("y", dist.Normal(line, ppl.param("sigma", dist.HalfNormal(2))), df["y"])


rng = np.random.default_rng(1)
truth = rng.multivariate_normal([1, -0.5], [[1, 0.3], [0.3, 0.25]], 40)
frame = pd.DataFrame({"subject": np.repeat(np.arange(40), 6), "x": rng.normal(size=240)})
frame["y"] = truth[frame["subject"], 0] + truth[frame["subject"], 1] * frame["x"] + rng.normal(size=240)
model = slopes(frame)

if __name__ == "__main__":
    print(az.summary(ppl.sample(model, seed=1), var_names=["mean", "spread", "correlation", "sigma"]))
