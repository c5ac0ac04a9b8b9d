"""The suites in `ppl` itself."""

import numpy as np

import ppl
from benchmarks import large_models, models, smooth_models


def _renewed(x, seed):
    """Other numbers with the same posterior, so that a later call has new data."""
    return x * (1 + 1e-12 * seed) if isinstance(x, np.ndarray) and x.size < 10**6 and (x % 1).any() else x


def samplers(key, data):
    """There is nothing to prepare: the first fit compiles."""
    model = (vars(models) | large_models.SUITE | smooth_models.SUITE)[key]

    def fit(seed):
        result = ppl.sample(model({name: _renewed(x, seed) for name, x in data.items()}), seed=seed, progress=False)
        draws, stats = result.posterior, result.sample_stats
        arrays = {name: variable.values for name, variable in draws.data_vars.items()}
        return arrays, draws.attrs["sampling_time"], stats["n_steps"].values.sum(), stats["diverging"].values.sum()

    return {"ppl": fit}
