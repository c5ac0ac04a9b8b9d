"""The block program of a run, compiled, and the workers that its calls go to."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.callbacks import running_model
from ppl._target import Point
from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError
from ppl._utils.threads import cores
from ppl.inference._compiled import MAX_SHARING, CompiledTarget, Probe
from ppl.inference._kernels.kernel import Info, Kernel
from ppl.inference._packing import Packing
from ppl.inference._runtime.block import Block, Chain, Control, Noise, unpacked
from ppl.inference._runtime.noise import noise_program
from ppl.inference._runtime.probe import BlockProbe, can_probe
from ppl.inference._runtime.remote import Remote
from ppl.inference._runtime.sharing import sharing_passes
from ppl.inference._runtime.workers import Job, Program, Threads

_MAX_BLOCK = 256  # transitions
_BLOCK_NUMBERS = 2**22  # what the positions of a block may hold over all chains
_GROUP_NUMBERS = 2**14  # and over the chains that a thread runs in one call


def _in_python(block: Block, data: PyTree, control: Control, chains: Chain, noise: Noise) -> tuple[Chain, Array]:
    chain, own_noise = jax.tree.map(lambda part: part[0], (chains, noise))
    return jax.tree.map(lambda part: part[None], block.one_chain(data, *jax.device_put((control, chain, own_noise))))


class Transitions:
    """`control` and `chain` are examples, which fix the types of the program's arguments."""

    def __init__(
        self,
        target: CompiledTarget,
        kernel: Kernel,
        control: Control,
        chain: Chain,
        seed: int,
        executor: Executor | None,
    ) -> None:
        placement, dim = target.placement, target.dim
        self._placement, self._dim, self._seed = placement, dim, seed
        self._controls, self._chains = Packing(control), Packing(chain)
        self.capacity = int(np.clip(_BLOCK_NUMBERS // (placement.chains * dim), 1, _MAX_BLOCK))
        in_turn = int(np.clip(_GROUP_NUMBERS // (self.capacity * dim), 1, min(placement.chains, 4)))
        is_plain = type(kernel).advance is Kernel.advance and not target.target.has_open_loops
        shares = target.has_parts and is_plain and not placement.vectorised and executor is None
        in_turn = min(placement.chains, MAX_SHARING) if shares else in_turn if target.split else 1
        self._group = placement.chains if placement.vectorised else in_turn  # the chains that one call has room for

        def by_chain(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self._group, *shape), dtype, sharding=placement.by_chain)

        noise = Noise(*(by_chain((self.capacity, width), placement.dtype) for width in (dim, kernel.uniforms)))
        orders, count = placement.shared_types((np.empty(self._controls.size), np.int32(0)))
        examples = orders, by_chain((self._chains.size,), np.float64), noise, count
        block = Block(
            kernel, target.value_and_grad, target.split is not None, has_trust_region=target.target.has_open_loops
        )
        layout = "in_turn" if not placement.vectorised else "in_lockstep" if kernel.in_lockstep else "staggered"
        program: Program = partial(block.in_turn, (self._controls, self._chains))
        program = self._on_packed(getattr(block, layout)) if placement.vectorised else program
        self.compiling: Future[Program] | None = None
        self.probe: Probe | None = None
        self._workers: Threads | Remote
        if target.split is None:
            if placement.vectorised or executor is not None:
                raise ModelError(
                    f"{target.backend!r} runs in Python, one chain at a time on this CPU, so it cannot be used with "
                    "ChEES, an accelerator or an executor; use jnp.where and a compiled backend"
                )
            self._workers = Threads(self._on_packed(partial(_in_python, block)), (), noise, threads=0)
        elif shares:
            self._workers = Threads(self._on_packed(partial(sharing_passes, target, kernel)), (), noise, threads=0)
        else:
            # With an executor too, since two programs round differently, and the draws would show that.
            probes = can_probe(target, kernel, self._controls)
            if probes or executor is None:
                key = kernel, layout, block.has_trust_region, self._controls.key, target.split.gradient.key
                has_the_cores = not placement.vectorised and placement.chains >= cores()
                options = {"one_thread": has_the_cores, "out_shardings": placement.by_chain}
                self.compiling = compiling = target.compile("block", key, program, target.data, examples, **options)
            if probes:
                self.probe = BlockProbe(compiling, target, control, chain, noise)
            if executor is not None:
                self._workers = Remote(executor, program, target.data, examples, placement)
                return
            if placement.vectorised:
                with jax.enable_x64(True):
                    noise_program(noise)  # which compiles beside the block
            threads = 1 if placement.vectorised else min(placement.chains, cores())
            self._workers = Threads(lambda *arguments: compiling.result()(*arguments), target.data, noise, threads)

    def _on_packed(self, transitions: Program) -> Program:
        """A method of `Block`, made to take its control and chains packed."""

        def run(data: PyTree, control: Array, packed: Array, noise: Noise, *_count: Array) -> tuple[Array, Array]:
            moved, rows = transitions(data, self._controls.unpack(control), self._chains.unpack(packed), noise)
            return self._chains.pack(moved, packed.shape[:-1], jnp), rows

        return run

    def close(self) -> None:
        self._workers.close()

    def __call__(
        self, control: Control, chains: Chain, patience: float, on_stall: Callable[[], None]
    ) -> tuple[Chain, Point, Info]:
        """The chains after `control.length` transitions, and those. They must not cross a multiple of `capacity`."""
        count, vectorised = self._placement.chains, self._placement.vectorised
        orders, packed = self._controls.pack(control), self._chains.pack(chains, (count,))
        job = Job(self._seed, control.first, control.length, orders, range(count), packed, vectorised)
        size = count if vectorised else min(self._group, self._workers.share(count))
        with running_model():
            jobs = [job.part(slice(start, start + size)) for start in range(0, count, size)]
            results = self._workers.map(jobs, patience, on_stall)
        packed, rows = (np.concatenate(parts, dtype=float) for parts in zip(*results, strict=True))
        return self._chains.unpack(packed, typed=False), *unpacked(rows, self._dim)
