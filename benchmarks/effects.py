"""The time and the memory of `effect`, as the first call after a fit. Each case runs in a new process.

The target is under 3 s for a factor on 10,000 rows and 4,000 draws. Run it with `PPL_CACHE=0`, to count compiling.
"""

import resource
import subprocess
import sys
import time

import numpy as np
import pandas as pd

import ppl
from benchmarks.report import table
from ppl import distributions as dist

FITTED_ROWS = 10_000
CASES = {
    "A factor of 2 levels": (10_000, "treated", {}),
    "A factor of 3 levels, by another": (10_000, "arm", {"by": "treated"}),
    "A slope and a contrast": (10_000, "age", {"at": [40, 50]}),
    "A curve of 25 values": (10_000, "age", {}),
    "A factor of 2 levels, over the population of groups": (10_000, "treated", {"as_new": {"clinic": "sample"}}),
    "A factor of 2 levels, on more rows": (100_000, "treated", {}),
}


@ppl.model
def trial(df):
    logit = ppl.terms("mu", "treated * age + arm + (1 | clinic)", df, scale=2)
    ppl.observe("cured", dist.Bernoulli(logit=logit), df["cured"])


def patients(rows):
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"age": rng.normal(50, 10, rows), "arm": rng.choice(["a", "b", "c"], rows)})
    df = df.assign(treated=rng.choice(["no", "yes"], rows), clinic=rng.integers(50, size=rows))
    logit = 0.5 * (df["treated"] == "yes") - (df["age"] - 50) / 20 + np.sin(df["clinic"])
    return df.assign(cured=rng.logistic(size=rows) < logit)


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB


def measured(case):
    rows, of, options = CASES[case]
    fit = ppl.sample(trial(patients(FITTED_ROWS)), seed=1, progress=False)
    model = trial(patients(rows))
    before = peak_memory()
    started = time.perf_counter()
    ppl.effect(model, fit, of, seed=1, **options)
    return f"{rows:,} | {time.perf_counter() - started:.2f} | {before:.2f} | {peak_memory():.2f}"


def in_new_process(case):
    return subprocess.check_output([sys.executable, "-m", "benchmarks.effects", case], text=True).strip()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measured(sys.argv[1]))
    else:
        header = ["4,000 draws of a logistic model", "rows", "s", "peak GiB of the fit", "and with the effect"]
        table(header, ([case, in_new_process(case)] for case in CASES))
