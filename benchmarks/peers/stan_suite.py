"""The suite in CmdStan, compiled with `--O1`. The programs are in `stan/`."""

import os
import re
import shutil
from pathlib import Path

import cmdstanpy
import numpy as np

from benchmarks import features

HELPERS = ("z", "shape", "level")
EXTRA = {
    "kidiq": lambda d: {"X": features.interaction(d["mom_hs"], d["mom_iq"])},
    "arK": lambda d: {"X": features.lags(d)},
    "diamonds": lambda d: {"Xc": features.centred_predictors(d)},
    "structural": lambda d: features.level_and_seasons(),
    "prophet": lambda d: {"hinges": features.hinges(d)},
    "election88": lambda d: {"X": features.election_predictors(d)},
    "accel_splines": lambda d: {name: int(np.ravel(d[name])[0]) for name in ("knots_1", "knots_sigma_1")},
}


def program(key, data):
    """The compiled model, and the data as it takes it."""
    source = shutil.copy2(Path(__file__).parent / "stan" / f"{key}.stan", os.environ["BENCHMARK_SCRATCH"])
    model = cmdstanpy.CmdStanModel(stan_file=source, stanc_options={"O1": True})
    return model, data | EXTRA.get(key, lambda d: {})(data)


def samplers(key, data):
    model, data = program(key, data)
    cores = min(4, len(os.sched_getaffinity(0)))

    def fit(seed):
        run = model.sample(data, chains=4, parallel_chains=cores, seed=seed + 1, show_progress=False)
        # Stan's own clock, spread evenly over the cores: starting processes and reading files is not sampling.
        totals = [re.search(r"([\d.e-]+) seconds \(Total\)", Path(f).read_text())[1] for f in run.csv_files]
        draws = {
            name: x.reshape(4, -1, *x.shape[1:]) for name, x in run.stan_variables().items() if name not in HELPERS
        }
        steps = run.method_variables()["n_leapfrog__"].sum()
        return draws, sum(map(float, totals)) / cores, steps, np.sum(run.divergences)

    return {"stan": fit}
