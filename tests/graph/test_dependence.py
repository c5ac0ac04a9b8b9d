"""The dependence structure and the NumPy evaluator, against JAX on generated programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from ppl._graph import host
from ppl._graph.dependence import Dependence
from ppl._graph.graph import WRAPPERS, trace
from tests.graph.programs import EXACT, SAFE, generated


def patterns(program, inputs):
    """For each input, what the analysis says is read and what has a slope, by output element and input element."""
    graph = trace(program, *inputs, inline=WRAPPERS)
    structure = Dependence(graph, graph.inputs)
    jacobians = jax.jit(jax.jacfwd(program, range(len(inputs))))(*inputs)
    for source, x, jacobian in zip(graph.inputs, inputs, jacobians, strict=True):
        found = [structure.reading(graph.outputs, source, flags.reshape(x.shape)) for flags in np.eye(x.size) > 0]
        yield np.stack(found, -1).reshape(jacobian.shape), np.asarray(jacobian) != 0


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("step", range(len(EXACT)))
def test_each_rule_gives_the_jacobians_sparsity(step):
    for seed in range(3):
        for found, truth in patterns(*generated(seed, [EXACT[step]], 1)):
            assert_array_equal(found, truth)


LOOPS = [
    lambda x, y, rng: lax.scan(lambda c, _: ((c[1], c[0][::-1] * y.sum()), c[0]), (x, 0 * x), length=4)[1],
    lambda x, y, rng: lax.scan(lambda c, _: (c.T + c, c), jnp.outer(x.ravel()[:3], x.ravel()[:3]), length=2)[0],
    lambda x, y, rng: lax.scan(lambda c, row: (c * row + y.ravel()[0], jnp.roll(c, 1)), x[0], x)[rng.integers(2)],
    lambda x, y, rng: x.at[..., -1].set(2 * x[..., 0]),
]


@pytest.mark.usefixtures("unoptimised")
def test_loops_and_updates_keep_apart_only_what_is_apart():
    pairs = [pair for seed in range(12) for pair in patterns(*generated(seed, LOOPS, 2))]
    assert not any((truth & ~found).any() for found, truth in pairs)
    for program in (
        lambda x: lax.scan(lambda c, row: (c * row, c), x[0], x)[0],
        lambda x: (0 * x[0]).at[1:].set(x[0, 1:]),
    ):
        ((found, truth),) = patterns(program, [np.ones((3, 4))])
        assert_array_equal(found[1:], truth[1:])


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_no_dependence_is_missed_in_generated_programs():
    pairs = [pair for seed in range(60) for pair in patterns(*generated(seed, EXACT + SAFE, 5))]
    assert not any((truth & ~found).any() for found, truth in pairs)
    sparse = [np.mean(~found[~truth]) for found, truth in pairs if truth.any() and not truth.all()]
    assert np.mean(sparse) > 0.5, "saying that everything is read would pass the first check"


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_numpy_evaluates_generated_programs_and_their_gradients_as_jax_does():
    for seed in range(100, 150):
        program, inputs = generated(seed, EXACT + SAFE, 5)
        both = jax.value_and_grad(lambda inputs, program=program: jnp.sin(program(*inputs)).sum())
        ours, theirs = host.evaluate(trace(both, inputs), inputs), jax.jit(both)(inputs)
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-8, atol=1e-10), ours, theirs)
