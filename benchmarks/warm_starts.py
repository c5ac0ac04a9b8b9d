"""A refit with 5% more rows and some new groups, from nothing and from the earlier fit."""

import warnings

import numpy as np
import pandas as pd

import ppl
from benchmarks.report import sampled_ess, table
from ppl import distributions as dist


@ppl.model
def visits(df):
    logit = ppl.terms("mu", "x + (1 | clinic) + (1 | doctor)", df, scale=1)
    ppl.observe("returned", dist.Bernoulli(logit=logit), df["returned"])


def simulated(rows, doctors):
    """The last 5% of the rows include a few doctors who have none before."""
    rng = np.random.default_rng(0)
    doctor = rng.integers(0, np.where(np.arange(rows) < rows / 1.05, 0.97 * doctors, doctors))
    df = pd.DataFrame({"doctor": doctor, "clinic": rng.integers(0, 20, rows), "x": rng.normal(size=rows)})
    logit = 0.5 * df["x"] + rng.normal(0, 0.6, doctors)[doctor] + rng.normal(0, 0.4, 20)[df["clinic"]]
    return df.assign(returned=rng.logistic(size=rows) < logit)


def row(rows, doctors):
    import arviz as az

    df = simulated(rows, doctors)
    earlier = ppl.sample(visits(df[: round(rows / 1.05)]), seed=1, progress=False)
    fits = [ppl.sample(visits(df), init=init, seed=2, progress=False) for init in (None, earlier)]
    gradients = [fit.posterior.attrs["gradient_evaluations"] - int(fit.sample_stats["n_steps"].sum()) for fit in fits]
    sizes = [sampled_ess({name: v.values for name, v in fit.posterior.data_vars.items()}, 50) for fit in fits]
    cold, warm = (az.summary(fit, round_to=12) for fit in fits)
    errors = abs(cold["mean"] - warm["mean"]) / np.hypot(cold["mcse_mean"], warm["mcse_mean"])
    return [
        f"{rows:,} rows, {doctors:,} doctors",
        *(f"{count:,}" for count in gradients),
        f"{gradients[1] / gradients[0]:.2f}",
        " and ".join(f"{size:,.0f}" for size in sizes),
        f"{errors.max():.1f} of {len(errors)}",
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    header = [
        "model",
        "warm-up's gradients, cold",
        "warm",
        "ratio",
        "ESS",
        "largest gap of means, in MC errors",
    ]
    table(header, (row(*size) for size in ((1050, 60), (21_000, 600))))
