"""Simulation-based calibration (Talts et al. 2018): if the posterior is right, the truth's rank in it is uniform.

Truths and data come from NumPy and SciPy, so a density and a generator that are wrong alike cannot pass.
"""

import argparse
import sys
import warnings

import jax.numpy as jnp
import numpy as np
from scipy import signal, stats

import ppl
from benchmarks.report import table
from ppl import distributions as dist

FALSE_ALARMS = 0.01
BATCH = 10  # replications in one fit
ERRORS = np.array([0.1, 0.3, 1.0, 3.0])
READING_ERRORS, ROOT = np.tile([0.2, 1.0, 3.0], 3), np.array([[1, 0], [0.6, 0.8]])
SAMPLERS = {
    "NUTS, reverse": ppl.NUTS(ad="reverse"),
    "NUTS, refined": ppl.NUTS(ad="reverse", refine=True),
    "HMC, reverse": ppl.HMC(ad="reverse"),
    "ChEES, reverse": ppl.ChEES(ad="reverse"),
    "NUTS, forward": ppl.NUTS(ad="forward"),
    "HMC, forward": ppl.HMC(ad="forward"),
    "ChEES, forward": ppl.ChEES(ad="forward"),
}


@ppl.model
def everything(data):
    """Independent parts, and independent replications on the first axis, so that one fit tests them all."""
    column = (BATCH, 1)
    mu, tau = ppl.param("mu", dist.Normal(0, 1), shape=column), ppl.param("tau", dist.HalfNormal(1), shape=column)
    theta = ppl.param("theta", dist.Normal(mu, tau), shape=(BATCH, 4))
    ppl.observe("effects", dist.Normal(theta, ERRORS), data["effects"])

    pair = ppl.param("pair", dist.MultivariateNormal(0, chol=tau[..., None] * ROOT), shape=(BATCH, 2))
    walk = ppl.param("walk", dist.AR([0.7], ppl.param("step", dist.HalfNormal(1), shape=BATCH), 4))
    contrasts = ppl.param("contrasts", dist.ZeroSumNormal(tau[:, 0], 3))
    ppl.observe("readings", dist.Normal(jnp.hstack([pair, walk, contrasts]), READING_ERRORS), data["readings"])

    share = ppl.param("share", dist.Uniform(0, ppl.param("top", dist.Beta(3, 2), shape=BATCH)))
    ppl.observe("successes", dist.Binomial(10, share), data["successes"])

    p = ppl.param("p", dist.Dirichlet([1, 2, 3]), shape=(BATCH, 3))
    ppl.observe("counts", dist.Multinomial(8, p), data["counts"])

    factor = ppl.param("factor", dist.LKJCholesky(3, 2), shape=(BATCH, 3, 3))
    ppl.deterministic("correlations", (factor @ factor.mT)[:, *np.tril_indices(3, -1)])
    ppl.observe("vectors", dist.MultivariateNormal(0, chol=factor[:, None]), data["vectors"])

    loc = ppl.param("loc", dist.Truncated(dist.Normal(0, 1), low=-0.5), shape=column)
    ppl.observe("truncated", dist.Truncated(dist.Normal(loc, 1), 0, 2), data["truncated"])

    shape = ppl.param("shape", dist.Gamma(8, 4), shape=column)
    lifetime = dist.Weibull(shape, ppl.param("scale", dist.LogNormal(0, 0.5), shape=column))
    ppl.observe("censored", dist.Censored(lifetime, high=1.2), data["censored"])


def simulate(rng):
    mu, tau, top = rng.normal(), abs(rng.normal()), rng.beta(3, 2)
    theta, share, p = rng.normal(mu, tau, 4), rng.uniform(0, top), rng.dirichlet([1, 2, 3])
    # The correlations of a Wishart matrix with 2 eta + dim − 1 degrees of freedom are LKJ(eta).
    correlation = np.corrcoef(rng.normal(size=(3, 7)))
    loc, shape, scale = (
        stats.truncnorm.rvs(-0.5, np.inf, random_state=rng),
        rng.gamma(8, 1 / 4),
        rng.lognormal(0, 0.5),
    )
    truth = {"mu": mu, "tau": tau, "theta": theta, "top": top, "share": share, "p": p, "loc": loc, "shape": shape}
    truth |= {"scale": scale, "correlations": correlation[np.tril_indices(3, -1)]}
    step, free = abs(rng.normal()), rng.normal(0, tau, 3)
    latent = {"pair": tau * ROOT @ rng.normal(size=2), "walk": signal.lfilter([step], [1, -0.7], rng.normal(size=4))}
    latent["contrasts"] = free - free.mean()
    return truth | latent | {"step": step}, {
        "readings": rng.normal(np.hstack(list(latent.values())), READING_ERRORS),
        "effects": rng.normal(theta, ERRORS),
        "successes": rng.binomial(10, share),
        "counts": rng.multinomial(8, p),
        "vectors": rng.multivariate_normal(np.zeros(3), correlation, 4),
        "truncated": stats.truncnorm.rvs(-loc, 2 - loc, loc, size=5, random_state=rng),
        "censored": np.minimum(scale * rng.weibull(shape, 5), 1.2),
    }


def ranks(sampler, seed):
    """Each truth's rank among thinned draws, spread at random over its cell of the unit interval."""
    rng = np.random.default_rng(seed)
    truths, sets = zip(*(simulate(rng) for _ in range(BATCH)), strict=True)
    truth, data = ({name: np.array([one[name] for one in each]) for name in each[0]} for each in (truths, sets))
    options = {"chains": 2, "warmup": 200, "draws": 150, "thin": 10, "keep": list(truth), "progress": False}
    draws = ppl.sample(everything(data), sampler, seed=seed, **options).posterior
    count = draws.sizes["chain"] * draws.sizes["draw"]
    below = np.hstack(
        [(draws[n].values.reshape(count, BATCH, -1) < v.reshape(BATCH, -1)).sum(0) for n, v in truth.items()]
    )
    return (below + rng.random(below.shape)) / (count + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=500)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS)[:4])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    failed = []

    def row(name):
        found = np.vstack([ranks(SAMPLERS[name], seed) for seed in range(-(-arguments.replications // BATCH))])
        # The ranks show a shift; their distances from the middle show a posterior too wide or too narrow.
        p_values = [stats.kstest(u, "uniform").pvalue for column in found.T for u in (column, abs(2 * column - 1))]
        limit = FALSE_ALARMS / len(p_values) / len(arguments.samplers)
        failed.append(min(p_values) < limit)
        return [
            name,
            len(found),
            len(p_values),
            f"{min(p_values):.2g}",
            f"{limit:.1g}",
            "FAILS" if failed[-1] else "passes",
        ]

    table(["sampler", "replications", "tests", "smallest p", "limit", "verdict"], map(row, arguments.samplers))
    return any(failed)


if __name__ == "__main__":
    sys.exit(main())
