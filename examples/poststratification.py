"""From a national poll to each state's vote, by multilevel regression and poststratification (Gelman and Hill 2007).

For the polls of 1988, pass the path of posteriordb's election88.json.zip; without it a poll is simulated. That file has
no census, so the 3,264 cells of 51 states are filled by the poll's own national shares.
"""

import sys

import arviz as az
import numpy as np
import pandas as pd

import ppl
from ppl import distributions as dist

LEVELS = {"state": range(1, 52), "age": range(1, 5), "edu": range(1, 5), "female": range(2), "black": range(2)}
GROUPS = ["age", "edu", "female", "black"]


@ppl.model
def vote(people):
    x = np.column_stack([np.ones(len(people)), people["female"], people["black"], people["female"] * people["black"]])
    logit = x @ ppl.param("beta", dist.Normal(0, 2), shape=4)
    for name in "state", "age", "edu":
        codes, prior = ppl.index(name, people[name]), dist.Normal(0, ppl.param(f"sd {name}", dist.HalfNormal(0.5)))
        logit += ppl.param(f"by {name}", prior, dims=name)[codes]
    ppl.observe("votes", dist.Binomial(people.get("count", 1), logit=logit), people.get("y"))


if sys.argv[1:] and sys.argv[1].endswith(".zip"):
    poll = pd.DataFrame(pd.read_json(sys.argv[1], typ="series").to_dict())
else:
    rng = np.random.default_rng(1)
    poll = pd.DataFrame({name: rng.choice(levels, 11_566) for name, levels in LEVELS.items()})
    poll["y"] = rng.logistic(size=len(poll)) < rng.normal(0.5, 0.4, 52)[poll["state"]] + poll["edu"] / 9 - poll["black"]
model = vote(poll)

if __name__ == "__main__":
    fit = ppl.sample(model, seed=1)
    print(az.summary(fit, var_names=["beta", "sd state", "sd age", "sd edu"]))
    cells = pd.MultiIndex.from_product(LEVELS.values(), names=LEVELS).to_frame(index=False)
    cells = cells.join((100_000 * poll[GROUPS].value_counts(normalize=True)).round().rename("count"), GROUPS)
    votes = ppl.predict(vote(cells), fit, expected=True, new_levels="sample", seed=1).predictions["votes"].values
    shares = votes.reshape(-1, 51, 64).sum(-1) / cells["count"][:64].sum()
    print(pd.DataFrame(shares, columns=LEVELS["state"]).quantile([0.05, 0.5, 0.95]).T.round(3))
