"""The noise, or random numbers, of a run's transitions. It goes by seed, chain and transition, not by order of use.

A page is the noise of a fixed number of consecutive transitions, which is made in one go.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.special import ndtr

from ppl._utils.threads import side_by_side
from ppl.inference._runtime.block import Noise

_TRANSITIONS = 1  # the number of the seed's stream for transitions; stream 0 is for the starts
# NumPy makes the noise of so many chains in less time than they take to use it. That spares an accelerator a program
# that took it 2.3 s to compile.
_FEW_CHAINS = 16


class NoisePages:
    """Makes pages of noise for one program, and keeps the latest page of each group of chains.

    `shapes` has the types of a page, whose axes are chain, transition and number.
    """

    def __init__(self, shapes: Noise, is_vectorised: bool) -> None:
        self.shapes = shapes
        self._is_vectorised = is_vectorised
        self._latest: dict[range, tuple[tuple[int, int], Noise]] = {}  # by group of chains: its seed, page and noise
        self._ahead: dict[tuple[int, range, int], Future[Noise]] = {}  # the next page, by its seed, chains and number
        self._on_device = is_vectorised and shapes.normals.shape[0] > _FEW_CHAINS
        if self._on_device:
            _noise_program(shapes)  # so that it compiles beside the block

    def around(self, seed: int, chains: range, transition: int) -> Noise:
        """The page that holds a transition. Its rows are these chains', and any spare ones may be zeros."""
        page = transition // self.shapes.normals.shape[1]
        if chains not in self._latest or self._latest[chains][0] != (seed, page):
            self._latest[chains] = (seed, page), self._made(seed, chains, page)
        return self._latest[chains][1]

    def _made(self, seed: int, chains: range, page: int) -> Noise:
        """A page of noise: made on the device for many vectorised chains, and otherwise by NumPy."""
        if self._on_device:
            return _device_noise(seed, page, self.shapes)
        if not self._is_vectorised:
            return _host_noise(seed, chains, page, self.shapes)
        # The next page is made and sent while the device works through this one.
        ahead = self._ahead.get((seed, chains, page))
        following = seed, chains, page + 1
        self._ahead = {following: side_by_side.submit(self._sent, *following)}
        return ahead.result() if ahead else self._sent(seed, chains, page)

    def _sent(self, seed: int, chains: range, page: int) -> Noise:
        """A page from NumPy, put on the chains' devices."""
        with jax.enable_x64(True):
            return jax.device_put(_host_noise(seed, chains, page, self.shapes), self.shapes.normals.sharding)


def _host_noise(seed: int, chains: range, page: int, shapes: Noise) -> Noise:
    """Noise from NumPy, with a stream for each chain and page. It needs no compiling."""
    noise = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
    for chain, normals, uniforms in zip(chains, *noise, strict=False):
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_TRANSITIONS, chain, page)))
        generator.random(dtype=uniforms.dtype, out=uniforms)
        generator.standard_normal(dtype=normals.dtype, out=normals)
    return noise


def _device_noise(seed: int, page: int, shapes: Noise) -> Noise:
    """The noise of all the chains, made where they run."""
    words = np.random.SeedSequence(seed, spawn_key=(_TRANSITIONS,)).generate_state(2)
    return _noise_program(shapes)(words, np.uint32(page * shapes.normals.shape[1]))


@lru_cache(8)
@jax.enable_x64(True)
def _noise_program(shapes: Noise) -> Callable[[np.ndarray, np.uint32], Noise]:
    """A compiled function that makes a page, from a seed's two 32-bit words and the page's first transition."""
    chains, capacity, normals = shapes.normals.shape
    uniforms = shapes.uniforms.shape[-1]

    def of_transition(words: Array, chain: Array, transition: Array) -> Noise:
        # Threefry is built for keys that merely count, so no hashing is needed to tell them apart.
        key = random.wrap_key_data(words + jnp.stack([chain, transition]), impl="threefry2x32")
        numbers = random.normal(key, (normals + uniforms,), shapes.normals.dtype)
        return Noise(numbers[:normals], ndtr(numbers[normals:]))  # the normal CDF makes the rest uniform

    def of_page(words: Array, first: Array) -> Noise:
        transitions = first + jnp.arange(capacity, dtype=jnp.uint32)
        of_chain = jax.vmap(partial(of_transition, words), (None, 0))
        return jax.vmap(of_chain, (0, None))(jnp.arange(chains, dtype=jnp.uint32), transitions)

    program = jax.jit(of_page, out_shardings=shapes.normals.sharding)
    return program.lower(np.zeros(2, np.uint32), np.uint32(0)).compile()
