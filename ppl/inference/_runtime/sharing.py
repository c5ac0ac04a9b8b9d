"""Chains that share each pass over very many rows.

The kernel's steps are compiled without the model, and between them the target's parts are dealt out to the cores. So
one chain uses every core too. The cost is a few calls from Python for each step, which is small beside such a gradient.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import numpy as np
from jax import Array

from ppl._utils.arrays import PyTree
from ppl.inference._compiled import CompiledTarget
from ppl.inference._kernels.kernel import Kernel
from ppl.inference._runtime.block import Block, Noise, Orders, Stride
from ppl.inference._runtime.hamiltonian import HamiltonianChain, HamiltonianTransition

Advance = Callable[..., tuple[Stride, Array]]  # gives the chains' states, and the positions of their next steps


@lru_cache(8)
def _programs(kernel: Kernel, width: int) -> tuple[Advance, Advance]:
    """One program that starts a block, and one that takes a step. Its data is the model's answer at the position."""
    block = Block(HamiltonianTransition(kernel, lambda answer, x, centring: answer), width)

    def with_position(orders: Orders, now: Stride) -> tuple[Stride, Array]:
        """The chain, and the position at which its next step needs the model's gradient."""
        dynamics = orders.control.dynamics(now.chain)
        ahead = dynamics.step(lambda x: (x[0], x), *kernel.departure(now.trajectory))  # no gradient is read
        return now, ahead.point.position

    def start(orders: Orders, chain: HamiltonianChain, noise: Noise) -> tuple[Stride, Array]:
        return with_position(orders, block.first_stride(orders, chain, noise))

    def step(orders: Orders, now: Stride, noise: Noise, answer: PyTree) -> tuple[Stride, Array]:
        return with_position(orders, block.stride(answer, orders, now, noise))

    return jax.jit(jax.vmap(start, (None, 0, 0))), jax.jit(jax.vmap(step, (None, 0, 0, 0)), donate_argnums=1)


def sharing_passes(
    target: CompiledTarget,
    kernel: Kernel,
    block: Block,
    data: PyTree,
    orders: Orders,
    chains: HamiltonianChain,
    noise: Noise,
) -> tuple[HamiltonianChain, Array]:
    """Run chains as `Block.vectorised` does, with the loop on the host."""
    start, step = _programs(kernel, block.width)
    put = partial(jax.device_put, device=target.placement.shared)
    is_real = chains.scale.any(axis=-1)  # a call has room for four chains, and the spare ones are all zeros
    placed_orders = put(orders)
    noise = put(noise)
    now, positions = start(placed_orders, put(chains), noise)
    while (np.array(now.transitions)[is_real] < orders.length).any():
        point = target.evaluate(np.asarray(positions), orders.control.centring)
        answer = target.placement.typed((point.log_density, point.gradient))
        now, positions = step(placed_orders, now, noise, answer)
    return now.chain, now.rows
