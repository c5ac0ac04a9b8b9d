"""The structure analysis and the NumPy evaluator, against JAX on generated programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from ppl._compiler import host
from ppl._compiler.graph import WRAPPERS, trace
from ppl._compiler.structure import Structure

SHAPES = (4,), (3, 4), ()


def axis_of(x, rng):
    return int(rng.integers(x.ndim))


def lookup(x, y, rng):
    axis = axis_of(x, rng)
    return jnp.take(x, rng.integers(x.shape[axis], size=rng.integers(1, 4, rng.integers(1, 3))), axis)


def combined(x, y, rng):
    return x * y if x.shape[-y.ndim :] == y.shape else x[..., None] + y.ravel()[:3]


# What these read is found exactly when they stand alone.
EXACT = [
    lambda x, y, rng: jnp.tanh(x) + 1,
    combined,
    lookup,
    lambda x, y, rng: x.T,
    lambda x, y, rng: x.reshape(-1, 1 + (x.size % 2 == 0)),
    lambda x, y, rng: x[::-1],
    lambda x, y, rng: x[len(x) // 2 :: 2],
    lambda x, y, rng: x[int(rng.integers(len(x)))],
    lambda x, y, rng: jnp.concatenate([x.ravel(), y.ravel()]),
    lambda x, y, rng: jnp.stack([x, 2 * x[::-1]], axis_of(x, rng)),
    lambda x, y, rng: jnp.pad(x, 1, constant_values=y.ravel()[0]),
    lambda x, y, rng: jnp.tile(x, 2),
    lambda x, y, rng: jnp.split(x, [1], 0)[len(x) > 1],
    lambda x, y, rng: jnp.where(rng.random(x.shape) < 0.5, x, y.ravel()[-1]),
    lambda x, y, rng: x.sum(axis_of(x, rng)),
    lambda x, y, rng: x @ rng.normal(size=(x.shape[-1], 2)),
    lambda x, y, rng: jnp.einsum("i...,i...->i", x, x),
    lambda x, y, rng: jax.vmap(lambda j: x[j])(rng.integers(len(x), size=3)),
    lambda x, y, rng: jnp.take_along_axis(x, rng.integers(len(x), size=x.shape), 0),
]
SAFE = [
    lambda x, y, rng: jnp.cumsum(x, axis_of(x, rng)),
    lambda x, y, rng: jnp.sort(x, axis_of(x, rng)),
    lambda x, y, rng: x.max(0),
    lambda x, y, rng: x.at[rng.integers(len(x), size=3)].add(y.sum()),
    lambda x, y, rng: x.at[:1].set(y.mean()),
    lambda x, y, rng: lax.scan(lambda c, row: (c / 2 + row.sum(), c * row), y.sum(), x, reverse=True)[1],
    lambda x, y, rng: jnp.linalg.cholesky(jnp.outer(y.ravel()[:3], y.ravel()[:3]) + np.eye(min(3, y.size))),
    lambda x, y, rng: lax.linalg.triangular_solve(np.tri(len(x)) * y.sum(), x.reshape(len(x), -1), left_side=True),
    lambda x, y, rng: x[jnp.argmax(y) % len(x)],
]


def generated(seed, steps, length):
    def program(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)
        for number in range(length):
            x, y = (jnp.atleast_1d(values[i]) for i in (-1 if number else rng.integers(2), rng.integers(len(values))))
            values.append(steps[rng.integers(len(steps))](x if x.size < 100 else x.ravel()[:9], y, rng))
        return values[-1]

    inputs = [np.random.default_rng(seed).uniform(0.5, 1.5, shape) for shape in SHAPES]
    return program, inputs


def patterns(program, inputs):
    """For each input, what the analysis says is read and what has a slope, by output element and input element."""
    graph = trace(program, *inputs, inline=WRAPPERS)
    structure = Structure(graph, graph.inputs)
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
