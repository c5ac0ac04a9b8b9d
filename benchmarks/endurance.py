"""Hard use that takes too long for the quick tests: many calls in a row, a million rows, 100,000 parameters.

python -m benchmarks.endurance [CASE …]
"""

import gc
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import psutil

import ppl
from benchmarks.report import table, timed
from benchmarks.scaling import means
from ppl import distributions as dist

rng = np.random.default_rng(0)


@ppl.model
def regression(x, y):
    mean = x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1])
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), y)


@ppl.model
def grouped(df):
    mean = ppl.terms("mu", "x + (1 | g)", df, scale=2)
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(2))), df.get("y"))


@ppl.model
def logistic(x, y):
    ppl.observe("y", dist.Bernoulli(logit=x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1])), y)


@ppl.model
def compounded(x, y=None):
    """JAX could keep the trace of its loop, so each of its traces is made afresh."""
    rate = ppl.param("rate", dist.Normal(0, 0.1))
    grown = jax.lax.fori_loop(0, 3, lambda _, value: value * (1 + rate), x * (1 + rate))
    ppl.observe("y", dist.Normal(grown, 1), y)


def groups():
    return {"x": rng.normal(size=60), "g": np.arange(60) % 6, "y": rng.normal(size=60)}


def short_fit(model, sampler=None):
    return ppl.sample(model, sampler, warmup=60, draws=20, chains=2, progress=False)


def growth(call, count):
    """The most that so many calls add to the memory of the process after the first twenty."""
    memory = []
    for number in range(1, count + 1):
        call()
        if number % 20 == 0:
            gc.collect()
            memory.append(psutil.Process().memory_info().rss / 1e6)
    added = max(memory) - memory[0]
    return added < 50, f"{count:,} calls add at most {added:.0f} MB to {memory[0]:.0f}"


def predictions():
    fit = short_fit(grouped(groups()))
    return growth(lambda: ppl.predict(grouped({"x": rng.normal(size=2), "g": [1, 2]}), fit), 2000)


def predictions_with_a_loop():
    fit = short_fit(compounded(*rng.normal(size=(2, 30))))
    return growth(lambda: ppl.predict(compounded(rng.normal(size=2)), fit), 2000)


def nuts_fits():
    return growth(lambda: short_fit(regression(rng.normal(size=(20_000, 2)), rng.normal(size=20_000))), 200)


def gibbs_fits():
    return growth(lambda: short_fit(grouped(groups()), ppl.Gibbs()), 200)


def surrogate_fits():
    def fit():
        model = logistic(rng.normal(size=(50_000, 10)), rng.random(50_000) < 0.5)
        assert "surrogate_acceptance" in short_fit(model).posterior.attrs

    return growth(fit, 200)


def many_rows():
    x = rng.normal(size=(10**6, 3))
    y = x @ [1, -2, 3] + rng.normal(size=10**6)
    b = ppl.sample(regression(x, y), seed=0, chains=2, warmup=150, draws=200, progress=False).posterior["b"].values
    error = np.abs((b.mean((0, 1)) - np.linalg.lstsq(x, y)[0]) / b.std((0, 1))).max()
    return error < 0.25, f"means within {error:.2f} posterior sd of least squares"


def many_parameters():
    y = rng.normal(size=10**5)
    b = ppl.sample(means(y), seed=0, chains=2, warmup=100, draws=50, progress=False).posterior["b"].values
    variance = np.mean((b - y / 2) ** 2)
    return abs(variance - 0.5) < 0.002, f"posterior variance {variance:.4f}, where 0.5 is exact"


def measured(case):
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    return timed(case)


CASES = predictions, predictions_with_a_loop, nuts_fits, gibbs_fits, surrogate_fits, many_rows, many_parameters

if __name__ == "__main__":
    cases = [case for case in CASES if case.__name__ in sys.argv[1:]] or CASES
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        results = list(processes.map(measured, cases))
    rows = [
        [case.__name__.replace("_", " "), "passes" if ok else "FAILS", note, f"{seconds:.0f}"]
        for case, ((ok, note), seconds) in zip(cases, results, strict=True)
    ]
    table(["case", "verdict", "finding", "seconds"], rows)
    sys.exit(not all(ok for (ok, _), _ in results))
