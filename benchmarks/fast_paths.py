"""Each fast path beside `rewrite=False`, where a posterior may have several modes. It exits 1 if any pair differs.

A pair agrees if both fits warn that their chains disagree, or if no quantile differs by more than Monte Carlo error.

python -m benchmarks.fast_paths [--seeds N] [--cases WORD]
"""

import argparse
import itertools
import json
import sys
import warnings
from functools import partial

import arviz as az
import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks.report import table
from ppl import distributions as dist

ROWS = 80_000  # the fewest for which a regression on one column has a surrogate
TRUTH = {"level": 1.0, "slope": 2.0, "sigma": 1.0}
FLAT = {"level": 1.0, "slope": 0.0004, "sigma": 2.0}  # the mode that goes through the far-out predictors
INITS = {"random": None, "at the truth": TRUTH, "in the minor mode": FLAT, "one in each": [TRUTH, FLAT]}
FAMILIES = {
    "Student-t": lambda mean, sigma: dist.StudentT(4, mean, sigma),
    "Cauchy": dist.Cauchy,
    "contaminated normal": lambda mean, sigma: dist.Mixture(
        [0.95, 0.05], [dist.Normal(mean, sigma), dist.Normal(mean, 1000 * sigma)]
    ),
}


@ppl.model
def robust(family, x, y):
    mean = ppl.param("level", dist.Normal(0, 5)) + ppl.param("slope", dist.Normal(0, 5)) * x
    ppl.observe("y", FAMILIES[family](mean, ppl.param("sigma", dist.HalfNormal(5))), y)


def tall(family, flaw, seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = 1 + 2 * x + rng.standard_t(4, rows)
    if flaw == "leverage":
        x[: rows // 200] = 999
    if flaw == "outliers":
        y[: rows // 20] += 300
    return robust(family, x, y)


@ppl.model
def shrunk(group, x, y):
    """Its slope has one mode in the prior's spike, and another where the data has it."""
    effects = ppl.param("effects", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), shape=group.max() + 1)
    mean = effects[group] + ppl.param("slope", dist.Cauchy(0, 1e-12)) * x
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), y)


def mixed(seed):
    rng = np.random.default_rng(seed)
    group = np.arange(2000) % 500
    x = rng.normal(size=len(group))
    return shrunk(group, x, rng.normal(size=500)[group] + 0.25 * x + rng.normal(size=len(x)))


@ppl.model
def doses(family, dose, y):
    """Its rows merge, as there are few doses and few outcomes."""
    mean = ppl.param("level", dist.Normal(0, 5)) + ppl.param("slope", dist.Normal(0, 5)) * jnp.asarray(dose)
    ppl.observe("y", FAMILIES[family](mean, ppl.param("sigma", dist.HalfNormal(5))), y)


def merged(family, seed):
    rng = np.random.default_rng(seed)
    dose = rng.integers(-2, 3, 8000).astype(float)
    y = np.round(1 + 2 * dose + 2 * rng.standard_t(4, len(dose)))
    dose[:40] = 999
    return doses(family, dose, y)


def cases():
    """By name, the model for a seed, and its starts."""
    found = {}
    for family, (start, init) in itertools.product(FAMILIES, INITS.items()):
        found[f"{family}, leverage, {start}"] = partial(tall, family, "leverage"), init
        found[f"{family}, equal rows, {start}"] = partial(merged, family), init
    for family in FAMILIES:
        found[f"{family}, outliers, random"] = partial(tall, family, "outliers"), None
    in_spike, outside = ({"slope": slope, "spread": 1.0, "sigma": 1.0} for slope in (0.0, 0.25))
    starts = {"random": None, "in the spike": in_spike, "outside it": outside, "one in each": [in_spike, outside]}
    return found | {f"mixed, {start}": (mixed, init) for start, init in starts.items()}


def fitted(model, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = ppl.sample(model, chains=2, draws=500, progress=False, **options)
    said = [str(each.message) for each in caught]
    return fit.posterior, any("R-hat" in each and "only mix slowly" not in each for each in said)


def largest_gap(one, other):
    """Between the shares of draws below a quantile of both fits together, in Monte Carlo standard errors."""
    gaps = []
    for name in {"level", "slope", "sigma", "spread"}.intersection(one.data_vars):
        draws = one[name].values, other[name].values
        for level in (0.1, 0.5, 0.9):
            flags = [1.0 * (each < np.quantile(draws, level)) for each in draws]
            error = np.sqrt(sum(level * (1 - level) / az.ess(each, method="tail", prob=(0.1, 0.9)) for each in draws))
            gaps.append(abs(flags[0].mean() - flags[1].mean()) / error)
    return max(gaps)


def compared(model, init, seed):
    """The path that the default took, what was found, and whether that is agreement."""
    quick, quick_warns = fitted(model, init=init, seed=seed)
    plain, plain_warns = fitted(model, init=init, seed=seed, rewrite=False)
    methods = [note["method"] for note in json.loads(quick.attrs["rewritten_rows"]).values()]
    path = ", ".join(methods) or quick.attrs["sampler"]
    if quick_warns or plain_warns:
        who = [name for name, warns in (("the default", quick_warns), ("NUTS", plain_warns)) if warns]
        return path, f"a warning from {' and '.join(who)}", quick_warns == plain_warns
    gap = largest_gap(quick, plain)
    return path, f"{gap:.1f} errors apart", gap < 4.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--cases", default="", help="a part of their names")
    arguments = parser.parse_args()
    verdicts = []

    def rows():
        for (name, (model, init)), seed in itertools.product(cases().items(), range(arguments.seeds)):
            if arguments.cases in name:
                path, finding, agrees = compared(model(seed), init, seed)
                verdicts.append(agrees)
                yield [name, seed, path, finding, "agrees" if agrees else "DIFFERS"]

    table(["case", "seed", "the default took", "finding", "verdict"], rows())
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
