"""The Stan programs in `stan/`, run by stanli, which compiles no machine code."""

import time
from pathlib import Path

import numpy as np
import stanli

from benchmarks.peers.stan_suite import EXTRA, HELPERS

_PROGRAMS = {"hmm": "hmm_by_hand"}  # stanli has no hmm_marginal


def samplers(key, data):
    data = {name: np.asarray(value).tolist() for name, value in (data | EXTRA.get(key, lambda d: {})(data)).items()}
    model = stanli.Model(stan_file=Path(__file__).parent / "stan" / f"{_PROGRAMS.get(key, key)}.stan", data=data)

    def fit(seed):
        started = time.perf_counter()
        run = model.sample(seed=seed + 1, refresh=0)
        seconds = time.perf_counter() - started
        draws = {name: run[name].reshape(4, -1, *run[name].shape[1:]) for name in run.variables if name not in HELPERS}
        return (
            draws,
            seconds,
            run.sampler_stats[..., stanli.SAMPLER_COLUMNS.index("n_leapfrog__")].sum(),
            np.sum(run.divergences),
        )

    return {"stanli": fit}
