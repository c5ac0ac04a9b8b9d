"""Default fits of every posteriordb posterior that has reference draws, against those draws.

Means, standard deviations and 5% and 95% quantiles must lie within Monte Carlo error, allowing for the number
of comparisons, and R-hat must be at most 1.01. A run may fail to converge only if `sample` warns that it did.
"""

import argparse
import re
import sys
import warnings

import arviz as az
import numpy as np
from scipy import stats

import ppl
from benchmarks import models, posteriordb
from benchmarks.report import table

STATISTICS = ("mean", "sd", 0.05, 0.95)
FALSE_ALARMS = 0.01


def check(key, truth, seed, limit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        fit = ppl.sample(getattr(models, key)(posteriordb.data(key)), seed=seed, progress=False)
    draws = posteriordb.scalars({name: v.values for name, v in fit.posterior.data_vars.items()})
    error = max(map(abs, posteriordb.errors(draws, truth, STATISTICS).values()))
    rhat = max(float(az.rhat(x)) for x in draws.values())
    warned = any(re.search("R-hat is above", str(warning.message)) for warning in caught)
    verdict = "right" if error <= limit and rhat <= 1.01 else "warned" if warned else "WRONG"
    return verdict, error, rhat, int(fit.sample_stats["diverging"].sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=posteriordb.POSTERIORS, default=list(posteriordb.POSTERIORS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    truths = {key: truth for key in arguments.models if (truth := posteriordb.reference(key))}
    comparisons = arguments.seeds * len(STATISTICS) * sum(map(len, truths.values()))
    limit, verdicts = stats.norm.isf(FALSE_ALARMS / 2 / comparisons), []

    def row(key):
        found, errors, rhats, divergences = zip(
            *(check(key, truths[key], seed, limit) for seed in range(arguments.seeds)), strict=True
        )
        verdicts.extend(found)
        converged = [error for verdict, error in zip(found, errors, strict=True) if verdict != "warned"]
        counts = [found.count(verdict) for verdict in ("right", "warned", "WRONG")]
        return [key, *counts, f"{max(converged, default=np.nan):.1f}", f"{max(rhats):.3f}", max(divergences)]

    print(f"{comparisons} comparisons, so the limit is {limit:.1f} Monte Carlo errors.\n")
    table(
        ["posterior", "right", "warned", "wrong", "largest error", "largest R-hat", "most divergences"],
        map(row, truths),
    )
    return "WRONG" in verdicts


if __name__ == "__main__":
    sys.exit(main())
