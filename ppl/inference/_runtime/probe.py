"""Gradients from the block program, which holds the model already: a program of their own would compile it again."""

from concurrent.futures import Future

import jax
import numpy as np

from ppl._graph.callbacks import running_model
from ppl._target import Centring
from ppl.inference._compiled import CompiledTarget
from ppl.inference._kernels.kernel import Kernel
from ppl.inference._kernels.nuts import NutsKernel
from ppl.inference._packing import Packing
from ppl.inference._runtime.block import Chain, Control, Noise
from ppl.inference._runtime.workers import Program

_MAX_DIM, _MAX_CONTROL = 512, 2**17  # each call pays for a whole page of transitions, and for the metric


def can_probe(target: CompiledTarget, kernel: Kernel, controls: Packing) -> bool:
    is_small = target.dim <= _MAX_DIM and controls.size <= _MAX_CONTROL and not target.has_parts
    return is_small and type(kernel) is NutsKernel and not target.placement.vectorised


class BlockProbe:
    """Each point is the momentum of a transition of one step. Under a unit metric its whitened gradient is its own.

    `control` and `chain` are the program's examples, in which the metric has no correlation.
    """

    def __init__(self, program: Future[Program], target: CompiledTarget, control: Control, chain: Chain, noise: Noise):
        self._program, self._data, self._shape, self._controls = program, target.data, noise.momenta, Packing(control)
        self._control = control._replace(max_steps=1, is_probe=True)
        chains = np.tile(Packing(chain).pack(chain._replace(scale=np.ones(target.dim))), (len(noise.momenta), 1))
        uniforms = np.zeros(noise.uniforms.shape, noise.uniforms.dtype)
        with jax.enable_x64(True):
            self._chains, self._uniforms = jax.device_put((chains, uniforms), target.placement.by_chain)
            self._one = jax.device_put(np.int32(1), target.placement.shared)

    def __call__(self, positions: np.ndarray, centring: Centring) -> tuple[np.ndarray, np.ndarray]:
        (_, capacity, dim), results = self._shape.shape, np.empty((len(positions), positions.shape[1] + 1))
        with running_model(), jax.enable_x64(True):
            for start in range(0, len(positions), capacity):
                some, momenta = positions[start : start + capacity], np.empty(self._shape.shape, self._shape.dtype)
                momenta[0, : len(some)] = some
                orders = self._controls.pack(self._control._replace(length=len(some), centring=centring))
                noise = Noise(momenta, self._uniforms)
                rows = self._program.result()(self._data, orders, self._chains, noise, self._one)[1]
                results[start : start + capacity] = np.asarray(rows)[0, : len(some), dim : 2 * dim + 1]
        return results[:, -1], results[:, :-1]
