"""Two modes of equal mass: a fit may lose one that some chain found only with a warning.

One is a standard normal. The other is narrow, or tied along a diagonal, and far enough off that no chain crosses.
"""

import argparse
import itertools
import sys
import warnings

import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks.report import table

SHAPES = {"narrow": (1e-6, 0.0), "very narrow": (1e-14, 0.0), "tied": (1e-4, 1.0), "wide and tied": (0.3, 3.0)}


def target(dim, own, shared):
    """The second mode has variance `own` across the diagonal, and `shared` more in each coordinate along it."""
    centre, along = 5.0 * (-1.0) ** np.arange(dim), own + shared * dim
    height = -0.5 * ((dim - 1) * np.log(own) + np.log(along))

    def log_density(x):
        z = x - centre / 5
        second = height - 0.5 * jnp.sum((z - z.mean()) ** 2) / own - 0.5 * dim * z.mean() ** 2 / along
        return jnp.logaddexp(-0.5 * jnp.sum((x + centre) ** 2), second)

    return ppl.LogDensity(log_density, dim), centre


def verdict(dim, shape, metric, given, seed):
    density, centre = target(dim, *SHAPES[shape])
    init = [{"x": x} for x in (centre / 5, centre / 5, -centre, -centre)] if given else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        options = {"draws": 300, "seed": seed, "init": init, "save_warmup": True, "progress": False}
        fit = ppl.sample(density, ppl.NUTS(metric=metric, max_depth=7), **options)

    def modes(draws):
        """Those in whose bulk some draw lies."""
        z, first = draws - centre / 5, np.sum((draws + centre) ** 2, -1)
        own, shared = SHAPES[shape]
        second = np.sum((z - z.mean(-1, keepdims=True)) ** 2, -1) / own + dim * z.mean(-1) ** 2 / (own + shared * dim)
        return sum((distance < 10 + 2 * dim).any() for distance in (first, second))

    found = 2 if given else modes(np.concatenate([fit.warmup_posterior["x"], fit.posterior["x"]], 1))
    if found < 2 or modes(fit.posterior["x"].values) == 2:
        return "kept" if found == 2 else "one found"
    return "warned" if any(w.category is ppl.SamplingWarning for w in caught) else "LOST"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds, kinds, rows = range(parser.parse_args().seeds), ("kept", "one found", "warned", "LOST"), []
    for dim, given in itertools.product((2, 10, 30, 100), (False, True)):
        cases = itertools.product(("auto", "unit", "diag", "low_rank", "dense"), SHAPES, seeds)
        found = [verdict(dim, shape, metric, given, seed) for metric, shape, seed in cases]
        rows.append([dim, "init" if given else "default", *map(found.count, kinds)])
    table(["dimensions", "starts", *kinds], rows)
    return any(row[-1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
