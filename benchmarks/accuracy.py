"""Default fits of each posterior, against posteriordb's reference draws, a long CmdStan run or quadrature.

Means, standard deviations and 5% and 95% quantiles must lie within Monte Carlo error, allowing for the number
of comparisons, and R-hat must be at most 1.01. A run may fall short only if `sample` warns of its R-hat or its ESS.
A mean or a standard deviation may also fall short if it warns that that element's tail is too heavy for them.
ESS is the smallest of bulk and tail over every element, and gradients include warm-up. With no reference, no error is
shown, and only convergence is judged.
"""

import argparse
import re
import sys
import warnings
from functools import partial

from scipy import stats

import ppl
from benchmarks import datasets, models, posteriordb, quadrature, references, wide_models
from benchmarks.report import smallest_ess, table

FALSE_ALARMS = 0.01
GROUPS = {
    "first": [key for key in posteriordb.POSTERIORS if key not in posteriordb.WIDE],
    "wide": [*posteriordb.WIDE, *datasets.OTHERS],
    "Gibbs": [f"{key}, Gibbs" for key in ("schools", "kidiq", "blr", "diamonds", "pilots")],
    "quadrature": list(quadrature.PROBLEMS),
}


def fitted(key, seed):
    """A fit, and the draws to judge."""
    name, _, sampler = key.partition(", ")
    model = getattr(models if hasattr(models, name) else wide_models, name)(datasets.data(name))
    fit = ppl.sample(model, getattr(ppl, sampler)() if sampler else None, seed=seed, progress=False)
    assert sampler in ("", fit.posterior.attrs["sampler"]), f"{key} was handed over"
    return fit, fit.posterior


def problem(key):
    if key in quadrature.PROBLEMS:
        run, truth = quadrature.PROBLEMS[key]
        return run, truth()
    return partial(fitted, key), references.estimates(key.partition(", ")[0]) or {}


def check(run, truth, seed, limit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        fit, draws = run(seed)
        arrays = {name: variable.values for name, variable in draws.items()}
        ess, rhat = smallest_ess(arrays)
    errors = posteriordb.errors(posteriordb.scalars(arrays), truth)
    error = max(map(abs, errors.values()), default=0)
    said = [str(warning.message) for warning in caught]
    heavy = re.findall(r"(\w+)(?:\[.*?\])? \(", "".join(each for each in said if "too heavy" in each))
    off = [(name.partition("[")[0], statistic) for (name, statistic), each in errors.items() if abs(each) > limit]
    is_explained = rhat <= 1.01 and all(name in heavy and statistic in ("mean", "sd") for name, statistic in off)
    warned = is_explained or any(re.search("R-hat is above|effective sample size", each) for each in said)
    verdict = "right" if error <= limit and rhat <= 1.01 else "warned" if warned else "WRONG"
    gradients = fit.posterior.attrs["gradient_evaluations"] / 1000
    return verdict, error, rhat, ess, int(fit.sample_stats["diverging"].sum()), gradients


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(GROUPS), help=f"by name, or the groups {list(GROUPS)}")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    keys = [key for name in arguments.models for key in GROUPS.get(name, [name])]
    runs, truths = (dict(zip(keys, part, strict=True)) for part in zip(*map(problem, keys), strict=True))
    comparisons = arguments.seeds * sum(len(each) for truth in truths.values() for each in truth.values())
    limit, verdicts = stats.norm.isf(FALSE_ALARMS / 2 / max(comparisons, 1)), []

    def row(key):
        found, errors, rhats, *others = zip(
            *(check(runs[key], truths[key], seed, limit) for seed in range(arguments.seeds)), strict=True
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
