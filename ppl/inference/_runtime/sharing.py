"""Chains that share each pass over very many rows.

The kernel's steps are compiled without the model, and between them the target's parts are dealt out to the cores. So
one chain uses every core too. The cost is a few calls from Python for each step, which is small beside such a gradient.
"""

from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from ppl._utils.arrays import PyTree
from ppl.inference._compiled import CompiledTarget
from ppl.inference._kernels.hamiltonian import leapfrog
from ppl.inference._kernels.kernel import Kernel
from ppl.inference._runtime.block import Block, Chain, Control, Noise, Stride


@lru_cache(8)
def _programs(kernel: Kernel) -> tuple[Any, Any]:
    """Each gives the chains' states, and the positions that their next steps will reach."""
    block = Block(kernel, lambda answer, x, centring: answer)

    def asking(control: Control, now: Stride) -> tuple[Stride, Array]:
        ahead = leapfrog(lambda x: (x[0], x), now.chain.scale, control.root, *kernel.departure(now.trajectory))
        return now, ahead.point.position

    def start(control: Control, chain: Chain, noise: Noise) -> tuple[Stride, Array]:
        return asking(control, block.first_stride(control, chain, noise))

    def resume(control: Control, now: Stride, noise: Noise, answer: PyTree) -> tuple[Stride, Array]:
        return asking(control, block.stride(answer, control, now, noise))

    return jax.jit(jax.vmap(start, (None, 0, 0))), jax.jit(jax.vmap(resume, (None, 0, 0, 0)), donate_argnums=1)


def sharing_passes(
    target: CompiledTarget, kernel: Kernel, _: PyTree, control: Control, chains: Chain, noise: Noise
) -> tuple[Chain, Array]:
    """Run chains as `Block.staggered`, for a kernel that takes one leapfrog step at a time."""
    (start, resume), put = _programs(kernel), partial(jax.device_put, device=target.placement.shared)
    is_real, orders, noise = chains.scale.any(-1), put(control), put(noise)
    now, positions = start(orders, put(chains), noise)
    while (np.array(now.transitions)[is_real] < control.length).any():
        point = target.evaluate(np.asarray(positions), control.centring)
        now, positions = resume(orders, now, noise, target.placement.typed((point.log_density, point.gradient)))
    return now.chain, now.rows
