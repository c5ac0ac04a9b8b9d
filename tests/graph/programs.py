"""Small random programs, for the tests of the analyses."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
