"""The turns of a Python loop are taken side by side, and give what they would one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._graph import host
from ppl._graph.graph import trace
from ppl._rewrites.target import Form, model_target
from ppl._speedups.batching import run_batched
from tests.helpers import UNIT, assert_mean, sample

TURNS = 24
rng = np.random.default_rng(0)
Y = rng.normal(size=(TURNS, 6))


def hierarchy(turn, mean, scale):
    ppl.observe(f"y{turn}", dist.Normal(ppl.param(f"a{turn}", dist.Normal(mean, scale)), 1), Y[turn])


def ragged_counts(turn, mean, scale):
    x = Y[turn, : 2 + turn % 3]
    level, slope = ppl.param(f"a{turn}", dist.Normal(mean, scale)), ppl.param(f"b{turn}", dist.Gamma(2 + turn, 9))
    ppl.deterministic(f"is_high{turn}", level > slope)
    ppl.observe(f"y{turn}", dist.NegativeBinomial(mean=jnp.exp(level + slope * x), dispersion=scale), np.round(x**2))


def series(turn, mean, scale):
    rate = ppl.param(f"rate{turn}", dist.Beta(2, 2))
    path = jax.lax.scan(lambda level, seen: (level + rate * (seen - level), level), mean, Y[turn])[1]
    ppl.observe(f"y{turn}", dist.StudentT(3, path ** (1 + turn % 2), scale), Y[turn])


def vectors(turn, mean, scale):
    shares = ppl.param(f"shares{turn}", dist.Dirichlet(np.arange(1.0, 4)))
    ppl.observe(f"y{turn}", dist.Normal(mean + shares[turn % 3], scale), Y[turn])


@ppl.model
def looped(body):
    mean, scale = ppl.param("mean", UNIT), ppl.param("scale", dist.HalfNormal(1))
    for turn in range(TURNS):
        body(turn, mean, scale)


@pytest.mark.parametrize("body", [hierarchy, ragged_counts, series, vectors])
@pytest.mark.sweep
def test_a_loop_over_groups_keeps_its_density_gradient_and_record(body):
    model = looped(body)
    target = model_target(model._interpret, model._layout(), Form())
    x, centring = rng.uniform(-1, 1, target.coordinates.dim), target.reparameteriser and target.reparameteriser.trial
    arguments = x, target.data, centring or ()

    def everything(*arguments):
        return jax.value_and_grad(target.log_density)(*arguments), target.record(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppl._speedups.batching._LEAST_SAVED", np.inf)
        one_by_one = trace(everything, *arguments)
    together = trace(everything, *arguments)
    assert len(together.only(together.outputs[0]).equations) < len(one_by_one.only(one_by_one.outputs[0]).equations) / 2
    found, expected = (host.evaluate(graph, *arguments) for graph in (together, one_by_one))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-11, 1e-12), found, expected)


def test_a_turn_that_is_only_compared_adds_nothing_to_the_gradient_where_its_slope_is_infinite():
    def function(data, x):
        roots = [jnp.sqrt(x[turn]) for turn in range(200)]
        return jnp.where(roots[0] < 1, sum(roots[1:]), 0)

    graph, x = trace(function, (), np.arange(200.0), inline=()), np.arange(200.0)
    assert_allclose(jax.jit(jax.grad(lambda x: run_batched(graph, (), x)))(x), [0, *(0.5 / np.sqrt(x[1:]))])


@pytest.mark.slow
def test_a_fit_of_a_loop_has_its_exact_posterior():
    @ppl.model
    def model():
        for turn in range(4 * TURNS):
            ppl.observe(f"y{turn}", dist.Normal(ppl.param(f"a{turn}", dist.Normal(turn, 1)), 1), Y[turn % TURNS])

    posterior = sample(model()).posterior
    for turn in (0, 1, 50, 95):
        exact = stats.norm((turn + Y[turn % TURNS].sum()) / 7, 7**-0.5)
        assert_mean(posterior[f"a{turn}"].values < exact.ppf(0.3), 0.3)
