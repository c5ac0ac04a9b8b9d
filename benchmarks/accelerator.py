"""Large data and many chains on any device, beside NumPyro with vectorised chains on the same one.

Both run 300 warm-up transitions. Times are of warm-up and sampling, without compiling.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks.report import seconds_per_gradient, smallest_ess, table, timed
from ppl import distributions as dist
from ppl.inference import _placement

WARMUP = 300


class Ours:
    """The few statements that the cases need, so that each is written once for both libraries."""

    dist = dist
    observe = staticmethod(ppl.observe)

    @staticmethod
    def param(name, prior, *shape):
        return ppl.param(name, prior, shape=shape)

    @staticmethod
    def coin(logit):
        return dist.Bernoulli(logit=logit)


class Peer:
    def __init__(self):
        import numpyro

        self.dist, self.sample = numpyro.distributions, numpyro.sample

    def param(self, name, prior, *shape):
        return self.sample(name, prior.expand(shape))

    def observe(self, name, law, value):
        self.sample(name, law, obs=value)

    def coin(self, logit):
        return self.dist.Bernoulli(logits=logit)


def logistic(p, x, y):
    p.observe("y", p.coin(x @ p.param("b", p.dist.Normal(0, 1), x.shape[1])), y)


def hierarchical(groups):
    def model(p, group, y):
        population = p.dist.Normal(p.param("mu", p.dist.Normal(0, 1)), p.param("tau", p.dist.HalfNormal(1)))
        p.observe(
            "y", p.dist.Normal(p.param("a", population, groups)[group], p.param("sigma", p.dist.HalfNormal(1))), y
        )

    return model


def cases(size):
    """A name, a model, its data, the chains and draws, and our samplers."""
    rng = np.random.default_rng(0)

    def coins(rows, columns):
        x = rng.normal(size=(rows, columns))
        return x, (rng.logistic(size=rows) < x @ rng.normal(size=columns) / columns**0.5).astype(float)

    rows = max(200, int(1e5 * size))
    yield f"logistic, {10 * rows:,} × 50", logistic, coins(10 * rows, 50), 4, 300, [ppl.NUTS()]
    for groups in (8, rows // 10):
        group = rng.integers(0, groups, rows)
        data = group, rng.normal(size=groups)[group] + rng.normal(size=rows)
        yield f"{rows:,} rows in {groups:,} groups", hierarchical(groups), data, 4, 300, [ppl.NUTS()]
    chains = max(16, min(1024, int(1024 * 25 * size)))
    yield (f"{chains:,} chains, 100 dimensions", logistic, coins(500, 100), chains, 50, [ppl.ChEES(), ppl.NUTS()])


def _ess(arrays):
    """Over up to 50 elements of each variable."""
    return smallest_ess({name: np.reshape(x, (*x.shape[:2], -1))[..., :50] for name, x in arrays.items()})[0]


def run_ours(model, data, chains, draws, sampler, dtype, warmup=WARMUP):
    fit = ppl.sample(
        ppl.model(model)(Ours, *data),
        sampler,
        chains=chains,
        draws=draws,
        warmup=warmup,
        seed=0,
        dtype=dtype,
        progress=False,
    )
    steps = fit.sample_stats["n_steps"].values
    # The share of vectorised steps that do useful work, if chains wait at each transition or only at the end.
    useful = f"{steps.mean() / steps.max(0).mean():.0%}, {steps.mean() / steps.mean(1).max():.0%}"
    return (
        _ess({name: v.values for name, v in fit.posterior.data_vars.items()}),
        fit.posterior.attrs["sampling_time"],
        useful,
    )


def run_peer(model, data, chains, draws, dtype):
    from numpyro.infer import MCMC, NUTS

    def run(key, data):
        mcmc = MCMC(
            NUTS(model),
            num_warmup=WARMUP,
            num_samples=draws,
            num_chains=chains,
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(key, Peer(), *data)
        return mcmc.get_samples(group_by_chain=True)

    with jax.enable_x64(dtype == "float64"):
        arguments = jax.random.PRNGKey(0), jax.device_put(data)
        program = jax.jit(run).lower(*arguments).compile()
        samples, seconds = timed(lambda: jax.device_get(program(*arguments)))
    return _ess(samples), seconds


def rows(arguments):
    for name, model, data, chains, draws, samplers in cases(arguments.size):
        peer = run_peer(model, data, chains, draws, arguments.dtype) if arguments.peer else None
        if peer:
            yield [name, "NumPyro", f"{peer[0]:,.0f}", f"{peer[1]:.1f}", "", ""]
        for sampler in samplers:
            ess, seconds, useful = run_ours(model, data, chains, draws, sampler, arguments.dtype)
            ratio = f"{ess / seconds / (peer[0] / peer[1]):.1f}×" if peer else ""
            yield [name, f"ppl {type(sampler).__name__}", f"{ess:,.0f}", f"{seconds:.1f}", ratio, useful]


def bandwidth(arguments):
    """The regression's gradient, beside one plain pass over its matrix."""
    x, y = (part.astype(arguments.dtype) for part in next(cases(arguments.size))[2])
    gradient = jax.value_and_grad(lambda b, data: dist.Bernoulli(logit=data[0] @ b).logpdf(data[1]).sum())
    with jax.enable_x64(arguments.dtype == "float64"):
        one_pass = lambda b, data: (jnp.sum(data[0] @ b), b)  # noqa: E731
        ours, floor = seconds_per_gradient([gradient, one_pass], np.zeros(50, arguments.dtype), (x, y))
    speed = x.nbytes / floor / 1e9
    print(f"Gradient: {1e3 * ours:.2f} ms, {ours / floor:.1f}× one pass over the matrix ({speed:.0f} GB/s).")


def layouts(arguments):
    """Many chains as threads and as one vector."""
    *_, (_, model, data, chains, draws, _) = cases(arguments.size)
    for name, warmup, body, inputs in (
        ("100 dimensions", 40, model, data),
        ("11 dimensions", 100, hierarchical(8), (np.arange(40) % 8, np.sin(np.arange(40)))),
    ):
        times = []
        for _placement.VECTORISE_ON_CPU in (False, True):
            times.append(run_ours(body, inputs, chains, draws, ppl.NUTS(), arguments.dtype, warmup)[1])
        yield [f"{chains} chains, {name}", *(f"{seconds:.1f}" for seconds in times)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1.0, help="the share of the full problem sizes")
    parser.add_argument("--device", default=jax.default_backend(), choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"])
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--layouts", action="store_true", help="compare threads with vectorised chains instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    with jax.default_device(device := jax.devices(options.device)[0]):
        print(f"{device.device_kind}, {options.dtype}, JAX {jax.__version__}\n")
        if options.layouts:
            table(["NUTS", "threads, s", "vectorised, s"], layouts(options))
        else:
            table(
                ["case", "sampler", "ESS", "seconds", "ESS/s ÷ NumPyro", "useful steps: lockstep, staggered"],
                rows(options),
            )
            bandwidth(options)
