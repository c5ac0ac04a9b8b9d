"""Every random number of a run, as a function of seed, chain, transition and use alone."""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import ndtr

from ppl.inference._runtime.block import Noise

_TRANSITIONS = 1  # the seed's stream 0 is for the starts


def host_noise(seed: int, chains: range, page: int, shapes: Noise) -> Noise:
    """Noise from NumPy, with a stream for each chain and page. It needs no compiling."""
    noise = Noise(*(np.zeros(shape.shape, shape.dtype) for shape in shapes))
    for chain, momenta, uniforms in zip(chains, *noise, strict=False):
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_TRANSITIONS, chain, page)))
        generator.random(dtype=uniforms.dtype, out=uniforms)
        generator.standard_normal(dtype=momenta.dtype, out=momenta)
    return noise


def device_noise(seed: int, page: int, shapes: Noise) -> Noise:
    """The noise of all the chains, vectorised, made where they run."""
    words = np.random.SeedSequence(seed, spawn_key=(_TRANSITIONS,)).generate_state(2)
    return noise_program(shapes)(words, np.uint32(page * shapes.momenta.shape[1]))


@lru_cache(8)
def noise_program(shapes: Noise) -> Callable[[np.ndarray, np.uint32], Noise]:
    (chains, capacity, dim), dtype = shapes.momenta.shape, shapes.momenta.dtype

    def one(words: Array, chain: Array, transition: Array) -> Noise:
        # Threefry is built for keys that merely count, so no hashing is needed to tell them apart.
        key = random.wrap_key_data(words + jnp.stack([chain, transition]), impl="threefry2x32")
        normals = random.normal(key, (dim + shapes.uniforms.shape[-1],), dtype)
        return Noise(normals[:dim], ndtr(normals[dim:]))

    def every(words: Array, first: Array) -> Noise:
        transitions = first + jnp.arange(capacity, dtype=jnp.uint32)
        by_transition = jax.vmap(partial(one, words), (None, 0))
        return jax.vmap(by_transition, (0, None))(jnp.arange(chains, dtype=jnp.uint32), transitions)

    return jax.jit(every, out_shardings=shapes.momenta.sharding).lower(np.zeros(2, np.uint32), np.uint32(0)).compile()
