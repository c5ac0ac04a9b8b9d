"""`loo` against exact leave-one-out, in conjugate regressions with one far outlier or one row of high leverage.

No row may be off by more than 1 unless a warning names it, and nine fits in ten should need no warning.
"""

import argparse
import re
import sys
import warnings

import jax.numpy as jnp
import numpy as np
from scipy import stats

import ppl
from ppl import distributions as dist

CASES = {"5 sd": 5, "10 sd": 10, "40 sd": 40, "leverage": None}


@ppl.model
def unknown_noise(x, y):
    mean = x @ ppl.param("b", dist.Flat(), shape=x.shape[1])
    ppl.observe("y", dist.Normal(mean, jnp.exp(ppl.param("log_sigma", dist.Flat()))), y)


def student_scores(x, y):
    scores = []
    for row in range(len(y)):
        others, seen = np.delete(x, row, 0), np.delete(y, row)
        inverse = np.linalg.inv(others.T @ others)
        slopes = inverse @ others.T @ seen
        df = len(seen) - x.shape[1]
        variance = np.sum((seen - others @ slopes) ** 2) / df * (1 + x[row] @ inverse @ x[row])
        scores.append(stats.t.logpdf(y[row], df, x[row] @ slopes, variance**0.5))
    return np.array(scores)


@ppl.model
def known_noise(x, y):
    ppl.observe("y", dist.Normal(x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1]), 1), y)


def normal_scores(x, y):
    precision = np.linalg.inv(x @ x.T + np.eye(len(y)))
    return stats.norm.logpdf(precision @ y / np.diag(precision), 0, np.diag(precision) ** -0.5)


MODELS = {
    "20 rows, 2 slopes": (unknown_noise, student_scores, 20, 2),
    "40 rows, 12 slopes": (unknown_noise, student_scores, 40, 12),
    "100 rows, 8 slopes": (unknown_noise, student_scores, 100, 8),
    "80 rows, 50 slopes, known noise": (known_noise, normal_scores, 80, 50),
}


def table(rows, columns, outlier, seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    x[0, 1] = x[0, 1] if outlier else 100
    y = x @ rng.normal(size=columns) + np.append(outlier or rng.normal(), rng.normal(size=rows - 1))
    return x, y


def one_fit(model, exact, x, y, seed, refits):
    """Whether it warned; and of the rows that no warning names, the largest error and the first's in its own mcse."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = ppl.sample(model(x, y), seed=seed, progress=False)
        caught.clear()
        result = ppl.loo(model(x, y), fit, refits=refits, seed=seed, progress=False)
    lists = re.findall(r"far off: ([\d, ]+)", " ".join(str(each.message) for each in caught))
    named = [int(row) for each in lists for row in re.findall(r"\d+", each)]
    found = result.elpd_i if hasattr(result, "elpd_i") else result.loo_i
    errors = found.values - exact(x, y)
    errors[named] = 0
    return bool(result.warning), abs(errors).max(), errors[0] / found["mcse"].values[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--refits", type=int, default=10)
    parser.add_argument("--only", default="", help="a part of a model's name")
    options = parser.parse_args()
    print("| model | first row | fits that warn | largest error | first row's error in mcse, rms |")
    print("|---|---|---|---|---|")
    has_passed = True
    for name, (model, exact, rows, columns) in MODELS.items():
        for case, outlier in CASES.items() if options.only in name else ():
            fits = [
                one_fit(model, exact, *table(rows, columns, outlier, seed), seed, options.refits)
                for seed in range(options.seeds)
            ]
            warned, largest, standardised = np.array(fits).T
            has_passed &= largest.max() <= 1 and warned.mean() <= 0.1
            figures = f"{warned.sum():.0f} of {len(fits)} | {largest.max():.2f} | {np.mean(standardised**2) ** 0.5:.1f}"
            print(f"| {name} | {case} | {figures} |", flush=True)
    sys.exit(not has_passed)
