"""Pathfinder on the ten-model suite, beside CmdStan's, both on their defaults.

Errors are the largest over the parameters, against the reference draws or, where there are none, a long run of NUTS:
of a mean, in reference standard deviations, and of a standard deviation, as a factor. Figures are medians over seeds.
"""

import argparse
import os
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np

import ppl
from benchmarks import models, posteriordb
from benchmarks.report import table


def arrays(fit):
    return {name: variable.values for name, variable in fit.posterior.data_vars.items()}


def errors(draws, truth):
    draws = posteriordb.scalars(draws)
    means = [abs(draws[name].mean() - x.mean()) / x.std() for name, x in truth.items()]
    return max(means), np.exp(max(abs(np.log(max(draws[name].std(), 1e-300) / x.std())) for name, x in truth.items()))


def ours(model, truth, seed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        fit = ppl.approximate(model, seed=seed)
    figures = fit.posterior.attrs["pareto_k"], fit.posterior.attrs["gradient_evaluations"]
    return *errors(arrays(fit), truth), *figures, any(w.category is ppl.SamplingWarning for w in caught)


def theirs(program, data, truth, seed):
    with tempfile.TemporaryDirectory() as folder:
        run = program.pathfinder(data, seed=seed + 1, refresh=1, output_dir=folder)
        log = next(Path(folder).glob("*stdout.txt")).read_text()
        draws = {name: x[None] for name, x in run.stan_variables().items()}
    pareto_k = re.search(r"Pareto k value \(([\d.]+|inf)", log)  # it is printed only above 0.7
    count = sum(map(int, re.findall(r"Best Iter.*evaluations: \((\d+)\)", log)))
    return *errors(draws, truth), float(pareto_k[1]) if pareto_k else 0.0, count, bool(pareto_k)


def rows(key, seeds, with_stan):
    data = posteriordb.data(key)
    model = getattr(models, key)(data)
    with warnings.catch_warnings(action="ignore"):
        truth = posteriordb.reference(key) or posteriordb.scalars(
            arrays(ppl.sample(model, draws=2500, seed=0, progress=False))
        )
    results = {"ppl": [ours(model, truth, seed) for seed in seeds]}
    if with_stan:
        from benchmarks.peers.stan_suite import program

        results["stan"] = [theirs(*program(key, data), truth, seed) for seed in seeds]
    for library, found in results.items():
        mean, sd, pareto_k, count, _ = np.median(found, 0)
        silent = sum((each[0] > 0.3 or each[1] > 1.3) and not each[4] for each in found)
        shown = "≤ 0.7" if library == "stan" and pareto_k <= 0.7 else f"{pareto_k:.2f}"
        yield [key, library, f"{mean:.2f}", f"{sd:.2f}", shown, f"{count:,.0f}", sum(each[4] for each in found), silent]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=posteriordb.POSTERIORS, default=list(posteriordb.SUITE))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("BENCHMARK_SCRATCH", scratch)
        table(
            ["model", "library", "mean error", "sd error", "pareto_k", "evaluations", "warned", "poor in silence"],
            (row for key in arguments.models for row in rows(key, range(arguments.seeds), not arguments.no_peer)),
        )
