"""Hard use that takes too long for the quick tests: many fits in a row, a million rows, 100,000 parameters."""

import gc
import sys
import warnings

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


def many_fits():
    memory = []
    for seed in range(200):
        ppl.sample(
            regression(rng.normal(size=(20_000, 2)), rng.normal(size=20_000)),
            seed=seed,
            warmup=40,
            draws=20,
            chains=2,
            progress=False,
        )
        if seed in (49, 199):
            gc.collect()
            memory.append(psutil.Process().memory_info().rss / 2**20)
    # Holding on to each fit's data would add 70 MiB.
    return memory[1] - memory[0] < 25, f"{memory[0]:.0f} MiB after 50 fits, {memory[1]:.0f} after 200"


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


if __name__ == "__main__":
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    results = {case.__name__.replace("_", " "): timed(case) for case in (many_fits, many_rows, many_parameters)}
    rows = (
        [name, "passes" if ok else "FAILS", note, f"{seconds:.0f}"] for name, ((ok, note), seconds) in results.items()
    )
    table(["case", "verdict", "finding", "seconds"], rows)
    sys.exit(not all(ok for (ok, _), _ in results.values()))
