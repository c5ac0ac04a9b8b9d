"""The models of the format-3 fixtures of formulas. Run with the release 0.2.0 on the path, this file made them."""

from pathlib import Path

import numpy as np
import pandas as pd

import ppl
from ppl import distributions as dist

FIXTURES = Path(__file__).parents[1] / "fixtures"
_row = np.arange(36)
ROWS = pd.DataFrame(
    {
        "x": 20 + _row * 7 % 19,
        "z": 1 + _row * 5 % 11 / 4,
        "k": _row % 2,
        "arm": np.array(["low", "high", "none"])[_row // 2 % 3],
        "g": np.array(list("abcd"))[_row // 9],
        "y": np.sin(_row),
    }
)
NEW_ROWS = ROWS.drop(columns="y")[::7].assign(x=lambda rows: rows["x"] + 2.5)
RUN = {"chains": 1, "warmup": 30, "seed": 1, "progress": False}


@ppl.model
def with_priors(df):
    """Each of these is now coded or given its prior in another way."""
    priors = {"Intercept": dist.Normal(0, 9), "g.sd": dist.HalfNormal(1), "arm.corr": dist.LKJCholesky(2, 3)}
    formula = "scale(x) + arm * poly(z, 2) + s(x, by=k, size=4) + (x | g) + (z | arm) + (1 | g:k)"
    mean = ppl.deterministic("mean", ppl.terms("mu", formula, df, scale=1, priors=priors))
    ppl.observe("y", dist.Normal(mean, 1), df.get("y"))


@ppl.model
def with_defaults(df):
    mean = ppl.terms("mu", "arm + s(x, size=4) + (z | g) + (1 | g:k)", df, scale=1)
    ppl.observe("y", dist.Normal(mean, 1), df["y"])


if __name__ == "__main__":
    fit = ppl.sample(with_priors(ROWS), draws=8, **RUN)
    ppl.save(fit, FIXTURES / "fit-3-formula.nc")
    np.save(FIXTURES / "fit-3-formula-mean.npy", ppl.predict(with_priors(NEW_ROWS), fit).predictions["mean"])
    fit = ppl.sample(with_defaults(ROWS), draws=4, checkpoint=FIXTURES / "checkpoint-3-formula.db", **RUN)
    np.save(FIXTURES / "checkpoint-3-formula-b.npy", fit.posterior["mu.b"])
