"""What centring gains, and how time and memory grow with the dimension."""

import argparse
import resource
import subprocess
import sys
import warnings

import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks import models, posteriordb
from benchmarks.report import smallest_ess, table
from ppl import distributions as dist

SEEDS = range(5)


@ppl.model
def funnel():
    ppl.param("x", dist.Normal(0, jnp.exp(ppl.param("v", dist.Normal(0, 3)) / 2)), shape=9)


@ppl.model
def means(y):
    ppl.observe("y", dist.Normal(ppl.param("b", dist.Normal(0, 1), shape=len(y)), 1), y)


def efficiency(model):
    """Medians of the smallest ESS, that per 1,000 gradients with warm-up, and the divergences."""

    def one(seed):
        fit = ppl.sample(model, seed=seed, progress=False)
        ess = smallest_ess({name: v.values for name, v in fit.posterior.data_vars.items()})[0]
        return (ess, 1000 * ess / fit.posterior.attrs["gradient_evaluations"], int(fit.sample_stats["diverging"].sum()))

    return np.median([one(seed) for seed in SEEDS], axis=0)


def centring():
    for name, model in (("schools", models.schools(posteriordb.data("schools"))), ("Neal's funnel", funnel())):
        yield [name, *(f"{figure:.0f}" for figure in efficiency(model)), ""]
    for key, published in (("irt", True), ("radon", False)):
        ours, theirs = (efficiency(getattr(models, key)(posteriordb.data(key), form)) for form in ("auto", published))
        yield [key, f"{ours[0]:.0f}", f"{ours[1]:.1f}", f"{ours[2]:.0f}", f"{ours[1] / theirs[1]:.1f}×"]


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def sized(size):
    """In a fresh process: µs a gradient, and the MiB that the fit adds to a tiny one's."""
    rng = np.random.default_rng(0)
    ppl.sample(means(np.zeros(2)), draws=10, progress=False)
    before = peak()
    model = means(rng.normal(size=size))
    attrs = ppl.sample(model, ppl.NUTS(), seed=0, chains=2, warmup=100, draws=100, progress=False).posterior.attrs
    print(1e6 * attrs["sampling_time"] / attrs["gradient_evaluations"], peak() - before)


def growth(sizes):
    commands = ([sys.executable, "-m", "benchmarks.scaling", "--sized", str(size)] for size in sizes)
    figures = np.array([subprocess.check_output(command, text=True).split() for command in commands], float)
    cells = [f"{small:,.0f} → {large:,.0f} ({large / small:.1f}×)" for small, large in figures.T]
    return [f"dimensions: {' → '.join(f'{size:,}' for size in sizes)}", *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sized", type=int, help=argparse.SUPPRESS)
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    if size := parser.parse_args().sized:
        sys.exit(sized(size))
    # First, because a new process starts with its parent's peak memory as its own.
    table(["growth", "µs a gradient", "added MiB"], [growth((10**3, 10**4))])
    table(["written centred", "ESS", "per 1,000 gradients", "divergences", "÷ published form"], centring())
