"""What accuracy costs: gradient time beside the textbook formulas, and the time to compile each density."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import ppl
from benchmarks.report import seconds_per_gradient, table, timed
from ppl import distributions as dist
from ppl._graph.graph import trace
from ppl._speedups.hoisting import hoist
from tests.families import EVERY

ROWS, TRIALS = 10_000, 20


def negative_binomial(eta, r, y):
    log_total = jnp.log(r + jnp.exp(eta))
    return gammaln(y + r) - gammaln(r) - gammaln(y + 1) + r * (jnp.log(r) - log_total) + y * (eta - log_total)


def choose(y):
    return gammaln(TRIALS + 1.0) - gammaln(y + 1) - gammaln(TRIALS - y + 1)


# Each takes a linear predictor for each row and one positive number.
CASES = {
    "Normal": (dist.Normal, lambda eta, s, y: -0.5 * ((y - eta) / s) ** 2 - jnp.log(s) - 0.5 * np.log(2 * np.pi)),
    "Bernoulli(logit=)": (lambda eta, _: dist.Bernoulli(logit=eta), lambda eta, _, y: y * eta - jax.nn.softplus(eta)),
    "Binomial(logit=)": (
        lambda eta, _: dist.Binomial(TRIALS, logit=eta),
        lambda eta, _, y: choose(y) + y * eta - TRIALS * jax.nn.softplus(eta),
    ),
    "Binomial(p)": (
        lambda eta, _: dist.Binomial(TRIALS, 0.5 + eta / 4),
        lambda eta, _, y: choose(y) + y * jnp.log(0.5 + eta / 4) + (TRIALS - y) * jnp.log1p(-0.5 - eta / 4),
    ),
    "Poisson(log_rate=)": (
        lambda eta, _: dist.Poisson(log_rate=eta),
        lambda eta, _, y: y * eta - jnp.exp(eta) - gammaln(y + 1),
    ),
    "Poisson(rate)": (
        lambda eta, _: dist.Poisson(eta + 2),
        lambda eta, _, y: y * jnp.log(eta + 2) - eta - 2 - gammaln(y + 1),
    ),
    "NegativeBinomial": (lambda eta, r: dist.NegativeBinomial(mean=jnp.exp(eta), dispersion=r), negative_binomial),
}


def as_sampled(term, predictor, x):
    """The gradient of a model with this term as `sample` runs it: what depends on the data alone is done first."""

    @ppl.model
    def model():
        intercept, slope, log_scale = ppl.param("x", dist.Flat(), shape=3)
        term(intercept + slope * predictor, jnp.exp(log_scale))

    graph, data = trace(jax.value_and_grad(model().log_density()), x).lifted()
    hoisted = hoist(graph, varying=1)
    return hoisted.rest, hoisted.unpack(hoisted.prepare(data))


def gradient_row(name):
    (ours, textbook), x = CASES[name], np.array([0.3, 0.5, 0.2])
    predictor = np.random.default_rng(0).uniform(-1, 1, ROWS)
    y = np.asarray(ours(x[0] + x[1] * predictor, 2.0).sample(jax.random.key(0)), float)
    terms = lambda *p: ppl.observe("y", ours(*p), y), lambda *p: ppl.factor("y", textbook(*p, y))
    graphs, data = zip(*(as_sampled(term, predictor, x) for term in terms), strict=True)
    times = seconds_per_gradient([lambda x, data, i=i: graphs[i](data[i], x) for i in range(2)], x, data)
    return [name, *(f"{1e6 * seconds:.0f}" for seconds in times), f"{times[0] / times[1]:.2f}"]


def compile_seconds(make, parameters):
    x = make(*parameters).support.interior(make(*parameters).event_shape) + np.zeros(
        (100, *make(*parameters).event_shape)
    )
    return timed(jax.jit(jax.value_and_grad(lambda p, x: make(*p).logpdf(x).sum())).lower(parameters, x).compile)[1]


if __name__ == "__main__":
    table([f"{ROWS:,} rows", "ppl, µs", "textbook, µs", "ratio"], map(gradient_row, CASES))
    times = {row.name: compile_seconds(row.make, row.parameters) for row in EVERY}
    times["Truncated(Gamma)"] = compile_seconds(lambda a, b: dist.Truncated(dist.Gamma(a, b), 1), (2.0, 3.0))
    times["Truncated(StudentT)"] = compile_seconds(lambda n, m: dist.Truncated(dist.StudentT(n, m, 1), 0), (4.0, 1.0))
    slowest = sorted(times, key=times.get, reverse=True)[:10]
    table(["logpdf and gradient", "seconds to compile"], ([name, f"{times[name]:.2f}"] for name in slowest))
    print(f"Median of {len(times)}: {np.median(list(times.values())):.2f} s")
