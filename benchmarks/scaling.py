"""What centring gains, what `sample` spends outside its kernel, and how both grow with the size of a model."""

import argparse
import resource
import subprocess
import sys
import warnings

import arviz as az
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

import ppl
from benchmarks import models, posteriordb
from benchmarks.report import table, timed
from ppl import distributions as dist

SEEDS = range(5)


@ppl.model
def funnel():
    ppl.param("x", dist.Normal(0, jnp.exp(ppl.param("v", dist.Normal(0, 3)) / 2)), shape=9)


@ppl.model
def regression(x, y):
    mean = x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1])
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), y)


@ppl.model
def means(y):
    ppl.observe("y", dist.Normal(ppl.param("b", dist.Normal(0, 1), shape=len(y)), 1), y)


def efficiency(model):
    """Medians of the smallest ESS, that per 1,000 gradients with warm-up, and the divergences."""

    def one(seed):
        fit = ppl.sample(model, seed=seed, progress=False)
        ess = min(float(variable.min()) for variable in az.ess(fit).data_vars.values())
        return (ess, 1000 * ess / fit.posterior.attrs["gradient_evaluations"], int(fit.sample_stats["diverging"].sum()))

    return np.median([one(seed) for seed in SEEDS], axis=0)


def centring():
    for name, model in (("schools", models.schools(posteriordb.data("schools"))), ("Neal's funnel", funnel())):
        yield [name, *(f"{figure:.0f}" for figure in efficiency(model)), ""]
    for key, published in (("irt", True), ("radon", False)):
        ours, theirs = (efficiency(getattr(models, key)(posteriordb.data(key), form)) for form in ("auto", published))
        yield [key, f"{ours[0]:.0f}", f"{ours[1]:.1f}", f"{ours[2]:.0f}", f"{ours[1] / theirs[1]:.1f}×"]


def overhead(key):
    model = getattr(models, key)(posteriordb.data(key))
    fits = [timed(lambda: ppl.sample(model, seed=0)) for _ in range(2)]
    return [
        key,
        *(
            f"{wall - fit.posterior.attrs['compile_time'] - fit.posterior.attrs['sampling_time']:.2f}"
            for fit, wall in fits
        ),
    ]


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def sized(kind, size):
    """In a fresh process: µs a gradient, and the MiB that the fit adds to a tiny one's."""
    rng = np.random.default_rng(0)
    ppl.sample(means(np.zeros(2)), draws=10, progress=False)
    before = peak()
    model = (
        regression(rng.normal(size=(size, 5)), rng.normal(size=size))
        if kind == "rows"
        else means(rng.normal(size=size))
    )
    attrs = ppl.sample(model, seed=0, chains=2, warmup=100, draws=100, progress=False).posterior.attrs
    print(1e6 * attrs["sampling_time"] / attrs["gradient_evaluations"], peak() - before)


def plain_passes(rows):
    """µs for NumPy, on one thread, to make the two passes over the matrix that the regression's gradient needs."""
    x, b = np.random.default_rng(0).normal(size=(5, rows)), np.ones(5)
    with threadpool_limits(1):
        return 1e6 * min(timed(lambda: x @ (b @ x))[1] for _ in range(50))


def growth(kind, sizes):
    commands = ([sys.executable, "-m", "benchmarks.scaling", "--sized", kind, str(size)] for size in sizes)
    figures = np.array([subprocess.check_output(command, text=True).split() for command in commands], float)
    cells = [f"{small:,.0f} → {large:,.0f} ({large / small:.1f}×)" for small, large in figures.T]
    return [f"{kind}: {' → '.join(f'{size:,}' for size in sizes)}", *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sized", nargs=2, help=argparse.SUPPRESS)
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    if job := parser.parse_args().sized:
        sys.exit(sized(job[0], int(job[1])))
    # First, because a new process starts with its parent's peak memory as its own.
    sizes = {"rows": (10**5, 10**6), "dimensions": (10**3, 10**4)}
    table(["growth", "µs a gradient", "added MiB"], (growth(*item) for item in sizes.items()))
    fewer, more = map(plain_passes, sizes["rows"])
    print(f"NumPy's two products alone: {fewer:,.0f} → {more:,.0f} µs ({more / fewer:.1f}×)\n")
    small = "kidiq", "schools", "garch"
    table(["seconds outside compiling and sampling", "first fit", "refit"], map(overhead, small))
    table(["written centred", "ESS", "per 1,000 gradients", "divergences", "÷ published form"], centring())
