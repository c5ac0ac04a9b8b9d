"""Two modes of equal mass: a fit may lose one that some chain found only with a warning.

The sign of the first coordinate says which, so that random starts fall on both sides. In the other coordinates one
is a standard normal, and the other is narrow, or tied along a diagonal.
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


def distances(x, own, shared):
    """Squared, from each mode. The second has variance `own` across the diagonal, and `shared` more along it."""
    side, rest = x[..., 0], x[..., 1:]
    mean, count = rest.mean(-1), rest.shape[-1]
    tied = ((rest - mean[..., None]) ** 2).sum(-1) / own + count * (mean - 1) ** 2 / (own + shared * count)
    return (side + 8) ** 2 + (rest**2).sum(-1), (side - 8) ** 2 + tied


def target(dim, own, shared):
    log_det = (dim - 2) * np.log(own) + np.log(own + shared * (dim - 1))

    def log_density(x):
        first, second = distances(x, own, shared)
        return -0.5 * jnp.where(x[0] < 0, first, second + log_det)

    return ppl.LogDensity(log_density, dim)


def verdict(dim, shape, metric, given, seed):
    density = target(dim, *SHAPES[shape])
    init = [{"x": np.append(side, np.ones(dim - 1))} for side in (8, 8, -8, -8)] if given else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        options = {"draws": 300, "seed": seed, "init": init, "save_warmup": True, "progress": False}
        fit = ppl.sample(density, ppl.NUTS(metric=metric, max_depth=7), **options)

    def modes(draws):
        """Those in whose bulk some draw lies."""
        return sum((distance < 10 + 2 * dim).any() for distance in distances(draws, *SHAPES[shape]))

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
