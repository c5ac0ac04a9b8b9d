"""The time and the memory of `loo` and of `future=`. Each case runs in a new process, with no disk cache.

With `--release FOLDER`, forecasts are also timed on the code in that folder.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd

import ppl
from ppl import distributions as dist


def timed(function):
    started = time.perf_counter()
    return function(), time.perf_counter() - started


@ppl.model
def linear(x, y):
    mean = x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1])
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), y)


@ppl.model
def logistic(x, y):
    ppl.observe("y", dist.Bernoulli(logit=x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1])), y)


@ppl.model
def grouped(df):
    mean = ppl.terms("mu", "x + (1 | group)", df, scale=df["y"].std(), centre=df["y"].mean())
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), df["y"])


def regression(rows, columns, is_binary=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    mean = x @ rng.normal(size=columns) / columns**0.5
    return logistic(x, rng.logistic(size=rows) < mean) if is_binary else linear(x, rng.normal(mean))


def groups(rows, count):
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"group": rng.integers(count, size=rows), "x": rng.normal(size=rows)})
    return grouped(df.assign(y=rng.normal(df["x"] + 0.5 * rng.normal(size=count)[df["group"]])))


MODELS = {
    "Linear, 100 rows by 3": lambda: regression(100, 3),
    "Logistic, 3,000 rows by 5": lambda: regression(3000, 5, is_binary=True),
    "1,000 rows in 80 groups": lambda: groups(1000, 80),
    "Linear, 60,000 rows by 5": lambda: regression(60_000, 5),
    "Linear, 60,000 rows by 50": lambda: regression(60_000, 50),
    "Logistic, 60,000 rows by 20": lambda: regression(60_000, 20, is_binary=True),
    "60,000 rows in 1,000 groups": lambda: groups(60_000, 1000),
}


def leave_one_out(model):
    fit, fitting = timed(lambda: ppl.sample(model, seed=1, progress=False))
    scoring = timed(lambda: ppl.loo(model, fit, seed=1, progress=False))[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB
    return f"{fitting:.2f} | {scoring:.2f} | {scoring / fitting:.2f} | {peak:.2f}"


def forecasts():
    from examples.air_passengers import model

    result, seconds = timed(lambda: ppl.cross_validate(model, future=24, seed=1, progress=False))
    return f"{seconds:.1f} | {result.elpd:.2f} | {result.elpd_i.attrs['monte_carlo_error']:.2f}"


def in_new_process(case, folder):
    environment = os.environ | {"PYTHONPATH": folder, "PPL_CACHE": "0"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    return subprocess.check_output([sys.executable, __file__, "--case", case], env=environment, text=True).strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release")
    parser.add_argument("--only", choices=["loo", "future"])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    if options.case:
        print(forecasts() if options.case == "future" else leave_one_out(MODELS[options.case]()))
        sys.exit()
    if options.only != "future":
        print("| model | first fit, s | loo, s | ratio | peak memory of both, GiB |\n|---|---|---|---|---|")
        for name in MODELS:
            print(f"| {name} | {in_new_process(name, os.getcwd())} |", flush=True)
    if options.only != "loo":
        print("\n| `future=24` on AirPassengers | s | ELPD | Monte Carlo error |\n|---|---|---|---|")
        for name, folder in {"now": os.getcwd(), "the release": options.release}.items():
            if folder:
                print(f"| {name} | {in_new_process('future', folder)} |", flush=True)
