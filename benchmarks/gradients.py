"""Time and memory of one gradient, by backend, chunk size and dimension; and the cost of the modelling layer."""

import jax
import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks.report import seconds_per_gradient, table, timed
from ppl import distributions as dist

BACKENDS = [ppl.ad.Reverse(), ppl.ad.Forward(1), ppl.ad.Forward(10), ppl.ad.Forward(40), ppl.ad.Forward(200)]


@ppl.model
def groups(y):
    effect = ppl.param("effect", dist.Normal(0, 1), shape=len(y))
    ppl.observe("y", dist.Poisson(log_rate=effect + effect.mean()), y)


def by_backend(dim):
    density, x = groups(np.arange(dim) % 5).log_density(), np.zeros(dim)
    cells = []
    for backend in BACKENDS:
        evaluate = backend.value_and_grad(density)
        memory = jax.jit(evaluate).lower(x).compile().memory_analysis().temp_size_in_bytes
        (seconds,) = seconds_per_gradient([lambda x, _, evaluate=evaluate: evaluate(x)], x, budget=0.03, rounds=2)
        cells.append(f"{1e6 * seconds:,.1f} µs, {memory / 1024:,.0f} KiB")
    eager = ppl.ad.Reverse(compiled=False).value_and_grad(density)
    return [f"{dim:,}", *cells, f"{1e6 * min(timed(eager, x)[1] for _ in range(10)):,.0f} µs"]


def mixture_ratios():
    def by_hand(x, y):
        z = (y[:, None] - x[:3]) * jnp.exp(-x[3:6])
        return jax.nn.logsumexp(jax.nn.log_softmax(x[6:]) - 0.5 * z**2 - x[3:6] - 0.5 * np.log(2 * np.pi), 1).sum()

    def by_logsumexp(x, y):
        terms = dist.Normal(x[:3], jnp.exp(x[3:6])).logpdf(y[:, None])
        return ppl.special.logsumexp(jax.nn.log_softmax(x[6:]) + terms, 1).sum()

    def by_mixture(x, y):
        return dist.Mixture(jax.nn.softmax(x[6:]), dist.Normal(x[:3], jnp.exp(x[3:6]))).logpdf(y).sum()

    functions = [jax.value_and_grad(f) for f in (by_hand, by_logsumexp, by_mixture)]
    hand, *ours = seconds_per_gradient(functions, np.linspace(-1, 1, 9), np.random.default_rng(0).normal(size=10_000))
    return [
        [name, f"{1e6 * seconds:.0f}", f"{seconds / hand:.2f}"]
        for name, seconds in zip(("logsumexp", "Mixture"), ours, strict=True)
    ]


if __name__ == "__main__":
    names = ["Reverse()", *(f"Forward({backend.chunk_size})" for backend in BACKENDS[1:]), "Reverse(compiled=False)"]
    table(["dimension", *names], map(by_backend, (10, 100, 1000, 10_000)))
    table(["three normals, 10,000 rows, through", "µs", "÷ hand-written JAX"], mixture_ratios())
