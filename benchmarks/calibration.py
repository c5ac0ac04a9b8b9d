"""Simulation-based calibration (Talts et al. 2018): if the posterior is right, the truth's rank in it is uniform.

Truths and data come from NumPy and SciPy, so a density and a generator that are wrong alike cannot pass.
"""

import argparse
import itertools
import sys
import warnings
from functools import partial

import numpy as np
from scipy import stats

import ppl
from benchmarks import calibration_problems as problems
from benchmarks.report import table

FALSE_ALARMS = 0.01
BEYOND_DOUBT = 1e-9  # a p-value that ends a run early, as a faulty sampler may be very slow
# By name, a function from a seed to the ranks of some replications, and how many replications it gets.
RUNS = {
    "NUTS": (partial(problems.everything, ppl.NUTS(ad="reverse")), 2000),
    "long steps": (problems.long_steps, 3000),
    "refined": (partial(problems.everything, ppl.NUTS(ad="reverse", refine=True)), 500),
    "HMC": (partial(problems.everything, ppl.HMC(ad="reverse")), 500),
    "ChEES": (partial(problems.everything, ppl.ChEES(ad="reverse")), 500),
    # Few coordinates and a low acceptance keep the steps long. Else tuning shortens them until a fault hardly shows.
    "rotation": (partial(problems.rotating, ppl.NUTS(rotate=True, target_accept=0.5), 4), 12_000),
    "fixed length": (partial(problems.rotating, None, 6000), 24_000),
    "forward": (partial(problems.everything, ppl.NUTS(ad="forward")), 100),
    "Gibbs": (problems.mixed, 300),
    "surrogate": (problems.tall, 300),
    "conditional": (problems.new_units, 5000),
}


def p_values(ranks):
    """The ranks show a shift. Their distances from the middle show a posterior that is too wide or too narrow."""
    return [stats.kstest(u, "uniform").pvalue for column in ranks.T for u in (column, abs(2 * column - 1))]


def ranked(replicate, count):
    ranks, seeds = replicate(0), itertools.count(1)
    while len(ranks) < count and min(p_values(ranks)) > BEYOND_DOUBT:
        ranks = np.vstack([ranks, replicate(next(seeds))])
    return ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--replications", type=int, help="in place of each run's own number")
    arguments, failed = parser.parse_args(), []
    warnings.simplefilter("ignore", ppl.SamplingWarning)

    def row(name):
        replicate, count = RUNS[name]
        ranks = ranked(replicate, arguments.replications or count)
        found = p_values(ranks)
        limit = FALSE_ALARMS / len(found) / len(RUNS)
        failed.append(min(found) < limit)
        return [name, len(ranks), len(found), f"{min(found):.2g}", f"{limit:.1g}", "FAILS" if failed[-1] else "passes"]

    table(["run", "replications", "tests", "smallest p", "limit", "verdict"], map(row, arguments.runs))
    return any(failed)


if __name__ == "__main__":
    sys.exit(main())
