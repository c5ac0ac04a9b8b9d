"""Simulation-based calibration (Talts et al. 2018): if the posterior is right, the truth's rank in it is uniform.

Truths and data come from NumPy and SciPy, so a density and a generator that are wrong alike cannot pass.
"""

import argparse
import sys
import warnings

import jax.numpy as jnp
import numpy as np
from scipy import stats

import ppl
from benchmarks.report import table
from ppl import distributions as dist

FALSE_ALARMS = 0.01
ERRORS = np.array([0.1, 0.3, 1.0, 3.0])
SAMPLERS = {
    "NUTS, reverse": ppl.NUTS(ad="reverse"),
    "HMC, forward": ppl.HMC(ad="forward"),
    "ChEES, reverse": ppl.ChEES(ad="reverse"),
    "NUTS, forward": ppl.NUTS(ad="forward"),
    "HMC, reverse": ppl.HMC(ad="reverse"),
    "ChEES, forward": ppl.ChEES(ad="forward"),
}


@ppl.model
def everything(data):
    """Independent parts in one model, so that one fit tests them all."""
    tau = ppl.param("tau", dist.HalfNormal(1))
    theta = ppl.param("theta", dist.Normal(ppl.param("mu", dist.Normal(0, 1)), tau), shape=4)
    ppl.observe("effects", dist.Normal(theta, ERRORS), data["effects"])

    share = ppl.param("share", dist.Uniform(0, ppl.param("top", dist.Beta(3, 2))))
    ppl.observe("successes", dist.Binomial(10, share), data["successes"])

    ppl.observe("counts", dist.Multinomial(8, ppl.param("p", dist.Dirichlet([1, 2, 3]))), data["counts"])

    factor = ppl.param("factor", dist.LKJCholesky(3, 2))
    ppl.deterministic("correlations", (factor @ factor.T)[jnp.tril_indices(3, -1)])
    ppl.observe("vectors", dist.MultivariateNormal(0, chol=factor), data["vectors"])

    loc = ppl.param("loc", dist.Truncated(dist.Normal(0, 1), low=-0.5))
    ppl.observe("truncated", dist.Truncated(dist.Normal(loc, 1), 0, 2), data["truncated"])

    lifetime = dist.Weibull(ppl.param("shape", dist.Gamma(8, 4)), ppl.param("scale", dist.LogNormal(0, 0.5)))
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
    return truth, {
        "effects": rng.normal(theta, ERRORS),
        "successes": rng.binomial(10, share),
        "counts": rng.multinomial(8, p),
        "vectors": rng.multivariate_normal(np.zeros(3), correlation, 4),
        "truncated": stats.truncnorm.rvs(-loc, 2 - loc, loc, size=5, random_state=rng),
        "censored": np.minimum(scale * rng.weibull(shape, 5), 1.2),
    }


def ranks(sampler, replication):
    """Each truth's rank among thinned draws, spread at random over its cell of the unit interval."""
    rng = np.random.default_rng(replication)
    truth, data = simulate(rng)
    fit = ppl.sample(
        everything(data),
        sampler,
        chains=2,
        warmup=150,
        draws=100,
        thin=5,
        seed=replication,
        keep=list(truth),
        progress=False,
    )
    below = np.concatenate(
        [np.ravel((fit.posterior[name].values < value).sum((0, 1))) for name, value in truth.items()]
    )
    return (below + rng.random(len(below))) / (fit.posterior.sizes["chain"] * fit.posterior.sizes["draw"] + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=500)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS)[:3])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    failed = []

    def row(name):
        found = np.array([ranks(SAMPLERS[name], replication) for replication in range(arguments.replications)])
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
