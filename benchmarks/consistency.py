"""What the test of rows adds to a fit: the time spent in it, within whole calls of `sample`."""

import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd

import ppl
from benchmarks.report import table, timed
from ppl import distributions as dist
from ppl._api import finishing


@ppl.model
def schools(effect, error):
    population = dist.Normal(ppl.param("mu", dist.Normal(0, 5)), ppl.param("tau", dist.HalfCauchy(5)))
    ppl.observe("effect", dist.Normal(ppl.param("theta", population, shape=len(error)), error), effect)


@ppl.model
def grouped(df, is_sound):
    group, x = ppl.index("g", df["group"]), ppl.data("x", df["x"])
    a = ppl.param("a", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), dims="g")
    centre = ppl.constant("centre", x.mean()) if is_sound else x.mean()
    ppl.observe("y", dist.Normal(a[group] + ppl.param("b", dist.Normal(0, 1)) * (x - centre), 1), df["y"])


@ppl.model
def tall(x, y):
    ppl.observe("y", dist.Normal(x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1]), 1), y)


@ppl.model
def smooth(x, y):
    kernel = ppl.gp.Matern(ppl.param("amplitude", dist.HalfNormal(1)), ppl.param("length", dist.InverseGamma(10, 10)))
    ppl.observe("y", dist.Normal(ppl.gp.latent("f", kernel, x, basis=30) + ppl.spline("g", x, 1), 1), y)


def rows(count):
    rng = np.random.default_rng(0)
    labels = np.array([f"g{number}" for number in range(100)])
    return pd.DataFrame({"group": rng.choice(labels, count), "x": rng.normal(size=count), "y": rng.normal(size=count)})


CASES = {
    "eight schools": lambda: schools([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]),
    "a process and a spline": lambda: smooth(rows(200)["x"], rows(200)["y"]),
    "1,000 rows, not passing": lambda: grouped(rows(1000), is_sound=False),
    "1,000,000 rows in groups": lambda: grouped(rows(10**6), is_sound=True),
    "1,000,000 rows, not passing": lambda: grouped(rows(10**6), is_sound=False),
    "1,000,000 rows by 20": lambda: tall(np.random.default_rng(0).normal(size=(10**6, 20)), rows(10**6)["y"]),
}


def measure(name):
    """The seconds of the test in a first fit, and its median share of a later one."""
    model, spent, record = CASES[name](), [], finishing.record_of

    def timed_record(*arguments):
        started = time.perf_counter()
        made = record(*arguments)
        spent.append(time.perf_counter() - started)
        return made

    finishing.record_of = timed_record
    calls = 21 if name == "eight schools" else 2
    whole = [timed(lambda: ppl.sample(model, seed=1, progress=False))[1] for _ in range(calls)]
    return f"{spent[0]:.3f}", f"{whole[0]:.1f}", f"{np.median(np.divide(spent, whole)[1:]):.1%}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    if len(sys.argv) > 1:
        print(*measure(sys.argv[1]))
    else:
        command = [sys.executable, "-m", "benchmarks.consistency"]
        results = ([name, *subprocess.check_output([*command, name], text=True).split()] for name in CASES)
        table(["model", "the test in a first fit, s", "that fit, s", "its share of a second call"], results)
