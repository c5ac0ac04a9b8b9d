"""A transition, compiled into a block for wherever the chains run: on threads, as one vector, or on an executor.

A transition moves one chain to its next draw, and a block is some consecutive transitions. A layout is a way to loop
over a block's chains and transitions. The control is the sampler's settings for all the chains, and the orders add the
block's start and length to it. A page of noise holds the random numbers of `capacity` transitions. A pytree is packed
when its leaves are joined into one vector. A placement is the devices and the precision of a run.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppl._graph.callbacks import running_model
from ppl._utils.arrays import PyTree, Shape, Tensor
from ppl._utils.threads import cores
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement
from ppl.inference._programs import compile_once
from ppl.inference._runtime.block import Block, Noise, Orders, Transition
from ppl.inference._runtime.draws import DeviceTable
from ppl.inference._runtime.noise import NoisePages
from ppl.inference._runtime.remote import Remote
from ppl.inference._runtime.workers import Job, PackedBlock, Threads, Worker

# A call's own cost is lost in so many transitions, and a block's tables stay within some tens of megabytes.
_MAX_BLOCK = 256
_BLOCK_NUMBERS = 2**22  # the normal numbers of a block, over all chains
# One call runs up to four chains in turn, if their noise is so small that the cost of the call would show.
_MAX_GROUP = 4
_GROUP_NUMBERS = 2**14


class BlockTypes(NamedTuple):
    """Examples of what a transition takes and gives for one chain, which fix the types of its program."""

    control: PyTree
    chain: PyTree
    draw: PyTree
    normals: int  # how many random numbers of each kind it uses
    uniforms: int


class HostLayout(NamedTuple):
    """A layout whose loop runs in Python, in place of a compiled one."""

    run: Callable[[Block, PyTree, Orders, PyTree, Noise], tuple[PyTree, Array]]
    chains: int  # that it runs at once


class BlockProgram:
    """Makes transitions of all the chains. It starts to compile when it is made, and must be closed.

    Programs with equal keys are compiled once, so `key` must tell apart all that the transition may compute. With
    `on_host` the loop runs in Python, and with `executor` the executor's workers compile and run it.
    """

    def __init__(
        self,
        transition: Transition,
        key: Hashable,
        data: PyTree,
        types: BlockTypes,
        placement: Placement,
        seed: int,
        executor: Executor | None = None,
        on_host: HostLayout | None = None,
    ) -> None:
        self._placement = placement
        self._seed = seed
        self._orders = Packing(Orders._make((np.int32(0), np.int32(0), types.control)))
        self._chains = Packing(types.chain)
        self._draws = Packing(types.draw)
        self._block = Block(transition, self._draws.size)
        self.capacity = int(np.clip(_BLOCK_NUMBERS // (placement.chains * types.normals), 1, _MAX_BLOCK))
        self._group = on_host.chains if on_host else self._chains_in_a_call(types.normals)
        noise = Noise._make(
            self._by_chain((self.capacity, n), placement.dtype) for n in (types.normals, types.uniforms)
        )
        self._compiling: Future[PackedBlock] | None = None
        self._workers: Threads | Remote
        if on_host:
            looping = partial(self._with_unpacked, partial(on_host.run, self._block))
            self._workers = Threads(Worker(looping, data, NoisePages(noise, False)), threads=0)
            return
        program = self._vectorised if placement.vectorised else self._in_turn
        orders, count = placement.shared_types((np.empty(self._orders.size), np.int32(0)))
        examples = orders, self._by_chain((self._chains.size,), np.dtype(float)), noise, count
        if executor is not None:
            self._workers = Remote(executor, program, data, examples, placement)
            return
        key = key, placement.vectorised, self._orders.key, self._chains.key
        # If the chains keep every core busy, XLA should not split a kernel over threads as well.
        one_thread = not placement.vectorised and placement.chains >= cores()
        compiling = compile_once("block", key, program, data, examples, placement, one_thread, placement.by_chain)
        self._compiling = compiling
        pages = NoisePages(noise, placement.vectorised)
        fetches = not placement.vectorised
        worker = Worker(lambda *arguments: compiling.result()(*arguments), data, pages, fetches)
        self._workers = Threads(worker, 1 if placement.vectorised else min(placement.chains, cores()))

    def wait(self) -> None:
        """Wait until it is compiled."""
        if self._compiling:
            self._compiling.result()

    def close(self) -> None:
        self._workers.close()

    def __call__(self, control: PyTree, chains: PyTree, first: int, most: int) -> tuple[PyTree, PyTree]:
        """The chains and their draws after `most` transitions, or fewer if a page of noise ends first.

        Both have a leading axis of chains, and the draws then have one of transitions. The vectors among the draws of
        vectorised chains stay on their device, until NumPy is given them.
        """
        length = min(most, self.capacity - first % self.capacity)
        count = len(jax.tree.leaves(chains)[0])
        orders = self._orders.pack((first, length, control))
        job = Job(self._seed, first, length, orders, range(count), self._chains.pack(chains, (count,)))
        job_size = count if self._placement.vectorised else min(self._group, self._workers.share(count))
        jobs = [job.part(slice(start, start + job_size)) for start in range(0, count, job_size)]
        with running_model():
            results = self._workers.map(jobs)
        chains = self._chains.unpack(np.concatenate([result.chains for result in results]), typed=False)
        if self._placement.vectorised:
            tables = [_as_drawn(table, length) for table in results[0].tables]
            return chains, self._draws.of_leaves(tables)
        rows = np.concatenate([result.tables[0] for result in results], dtype=float)
        return chains, self._draws.unpack(rows, typed=False)

    def exactly(self, control: PyTree, chains: PyTree, first: int, count: int, every: int = 1) -> tuple[PyTree, PyTree]:
        """The chains and their draws after exactly `count` transitions, in as many blocks as that takes.

        The draws are NumPy arrays, thinned by `every`: with 3, those of transitions 2, 5, 8 and so on are kept.
        """
        blocks = []
        done = 0
        while done < count:
            chains, draws = self(control, chains, first + done, count - done)
            draws = jax.tree.map(np.asarray, draws)
            kept = slice((-done - 1) % every, None, every)
            blocks.append(jax.tree.map(lambda table, kept=kept: table[:, kept], draws))
            done += jax.tree.leaves(draws)[0].shape[1]
        return chains, jax.tree.map(lambda *tables: np.concatenate(tables, axis=1), *blocks)

    def _chains_in_a_call(self, normals: int) -> int:
        """How many chains a call has room for, where a transition takes so many normal numbers."""
        if self._placement.vectorised:
            return self._placement.chains
        return int(np.clip(_GROUP_NUMBERS // (self.capacity * normals), 1, min(self._placement.chains, _MAX_GROUP)))

    def _by_chain(self, shape: Shape, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """The type of an argument that has an array of this shape for each chain of a call."""
        return jax.ShapeDtypeStruct((self._group, *shape), dtype, sharding=self._placement.by_chain)

    def _in_turn(self, *arguments: PyTree) -> tuple[Tensor, list[Tensor]]:
        """The program for chains that run one after another. It gives a single table, of packed draws."""
        chains, rows = self._block.in_turn((self._orders, self._chains), *arguments)
        return chains, [rows]

    def _vectorised(self, *arguments: PyTree) -> tuple[Tensor, list[Tensor]]:
        """The program of vectorised chains. It gives a table for each part of a draw, so each can be fetched alone."""
        chains, [rows] = self._with_unpacked(self._block.vectorised, *arguments)
        return chains, jax.tree.leaves(self._draws.unpack(rows, typed=False))

    def _with_unpacked(
        self, layout: Callable[..., PyTree], data: PyTree, orders: Array, chains: Array, noise: Noise, count: Array
    ) -> tuple[Tensor, list[Tensor]]:
        """Unpack the orders and the chains, run a layout on them, and pack the chains again.

        `count` is ignored, since these layouts run every chain that the call has room for.
        """
        moved, rows = layout(data, self._orders.unpack(orders), self._chains.unpack(chains), noise)
        return self._chains.pack_traced(moved, chains.shape[:-1]), [rows]


def _as_drawn(table: Tensor, length: int) -> np.ndarray | DeviceTable:
    """The first `length` transitions of a table of draws. Vectors stay on their device, and scalars go to NumPy."""
    if isinstance(table, jax.Array) and table.ndim > 2:
        return DeviceTable(table, length)
    return np.asarray(table, float)[:, :length]
