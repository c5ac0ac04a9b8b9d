"""Run a few chains together, so that one pass over very many rows of data gives the gradients of them all.

The sampler's steps are compiled without the model. Between steps the host evaluates the model, whose rows are cut into
parts for the cores to share. So even one chain uses every core. The cost is a few calls from Python for each step,
which is small beside such a gradient.

An answer is the log density and its gradient, as the host passes them to a step. A block is a run of transitions, its
orders are the settings that all its chains share, and a stride is the state of a chain between two steps.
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
    """A program that starts a block, and one that takes a step given the answer. `width` is a packed draw's size."""
    # The answer comes in as the transition's data, so the stand-in for the model just returns that data.
    block = Block(HamiltonianTransition(kernel, lambda answer, x, centring: answer), width)

    def with_position(orders: Orders, now: Stride) -> tuple[Stride, Array]:
        """The chain, and the position at which its next step needs the model's gradient."""
        dynamics = orders.control.dynamics(now.chain)
        # A step's end position does not depend on the gradient there, so a dummy of the right shapes finds it.
        ahead = dynamics.step(lambda x: (x[0], x), *kernel.departure(now.trajectory))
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
    """Run a block with its loop on the host, and return the chains and their packed draws, as `Block.vectorised` does.

    `data` is unused, since the target holds its own.
    """
    start, step = _programs(kernel, block.width)
    put = partial(jax.device_put, device=target.placement.shared)
    is_real = chains.scale.any(axis=-1)  # a call has room for a fixed count of chains, and spare ones are zeros
    placed_orders = put(orders)
    noise = put(noise)
    now, positions = start(placed_orders, put(chains), noise)
    while (np.array(now.transitions)[is_real] < orders.length).any():
        point = target.evaluate(np.asarray(positions), orders.control.centring)
        answer = target.placement.typed((point.log_density, point.gradient))
        now, positions = step(placed_orders, now, noise, answer)
    return now.chain, now.rows
