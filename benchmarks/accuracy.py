"""Default fits of each posterior, against posteriordb's reference draws or a long CmdStan run.

Means, standard deviations and 5% and 95% quantiles must lie within Monte Carlo error, allowing for the number
of comparisons, and R-hat must be at most 1.01. A run may fall short only if `sample` warns of its R-hat or its ESS.
ESS is the smallest of bulk and tail over every element, and gradients include warm-up. With no reference, no error is
shown, and only convergence is judged.
"""

import argparse
import re
import sys
import warnings

from scipy import stats

import ppl
from benchmarks import datasets, models, posteriordb, references, wide_models
from benchmarks.report import smallest_ess, table

FALSE_ALARMS = 0.01
GROUPS = {
    "first": [key for key in posteriordb.POSTERIORS if key not in posteriordb.WIDE],
    "wide": [*posteriordb.WIDE, *datasets.OTHERS],
}


def check(model, truth, seed, limit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        fit = ppl.sample(model, seed=seed, progress=False)
        arrays = {name: v.values for name, v in fit.posterior.data_vars.items()}
        ess, rhat = smallest_ess(arrays)
    error = max(map(abs, posteriordb.errors(posteriordb.scalars(arrays), truth).values()), default=0)
    warned = any(re.search("R-hat is above|effective sample size", str(warning.message)) for warning in caught)
    verdict = "right" if error <= limit and rhat <= 1.01 else "warned" if warned else "WRONG"
    gradients = fit.posterior.attrs["gradient_evaluations"] / 1000
    return verdict, error, rhat, ess, int(fit.sample_stats["diverging"].sum()), gradients


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(GROUPS), help=f"by name, or the groups {list(GROUPS)}")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    keys = [key for name in arguments.models for key in GROUPS.get(name, [name])]
    truths = {key: references.estimates(key) or {} for key in keys}
    comparisons = arguments.seeds * sum(len(each) for truth in truths.values() for each in truth.values())
    limit, verdicts = stats.norm.isf(FALSE_ALARMS / 2 / max(comparisons, 1)), []

    def row(key):
        model = getattr(models if hasattr(models, key) else wide_models, key)(datasets.data(key))
        found, errors, rhats, *others = zip(
            *(check(model, truths[key], seed, limit) for seed in range(arguments.seeds)), strict=True
        )
        verdicts.extend(found)
        converged = [error for verdict, error in zip(found, errors, strict=True) if verdict != "warned"]
        counts = [found.count(verdict) for verdict in ("right", "warned", "WRONG")]
        ranges = (f"{min(each):,.0f} to {max(each):,.0f}" for each in others)
        return [
            key,
            *counts,
            f"{max(converged):.1f}" if converged and truths[key] else "",
            f"{max(rhats):.3f}",
            *ranges,
        ]

    print(f"{comparisons} comparisons, so the limit is {limit:.1f} Monte Carlo errors.\n")
    header = ["right", "warned", "wrong", "largest error", "largest R-hat", "ESS", "divergences", "1,000 gradients"]
    table(["posterior", *header], map(row, truths))
    return "WRONG" in verdicts


if __name__ == "__main__":
    sys.exit(main())
