"""A target and a kernel, compiled and placed, behind calls that take and return NumPy arrays."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._errors import ModelError, SamplingError
from ppl._target import Record, Target
from ppl.ad import Backend
from ppl.ad._backends import is_compiled
from ppl.inference import _programs as programs
from ppl.inference._block import Block, Chain, Control, Noise, unpacked
from ppl.inference._hamiltonian import Point
from ppl.inference._kernel import Info, Kernel
from ppl.inference._metric import Stretch
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement
from ppl.inference._step_size import StepSize
from ppl.inference._workers import Job, Local, Remote, cores, exported

_MAX_BLOCK = 256  # transitions
_BLOCK_NUMBERS = 2**22  # what the positions of a block, or a batch of records, may hold over all chains


class Engine:
    """Arrays are indexed by chain first. They are float64 out here whatever the precision of the programs."""

    def __init__(self, target: Target, kernel: Kernel, metric: str, placement: Placement, seed: int) -> None:
        self.target, self.kernel, self.metric, self.placement, self.seed = (
            target,
            kernel,
            metric,
            placement,
            seed,
        )
        self.dim, self.compile_time, self.gradient_cost = target.coordinates.dim, 0.0, 0.0
        self.capacity = int(np.clip(_BLOCK_NUMBERS // (placement.chains * self.dim), 1, _MAX_BLOCK))
        self._controls, self._chains = self._packings()
        self._workers: Local | Remote | None = None
        self._record: Callable[[np.ndarray, Any, Any], Record]

    # Building

    def _typed(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda a: a.astype(self.placement.dtype, copy=False) if a.dtype.kind == "f" else a, tree
        )

    def at_rest(self) -> Chain:
        """Chains at the origin, with a unit metric."""
        chains = self.placement.chains
        point = Point(np.zeros((chains, self.dim)), np.zeros((chains, self.dim)), np.zeros(chains))
        learnt = jax.tree.map(lambda value: np.full(chains, value, float), self.kernel.unlearnt())
        return Chain(point, np.ones((chains, self.dim)), StepSize.starting_at(np.ones(chains)), learnt)

    def _probe(self, length: int, tuning: Any) -> Control:
        return Control(0, length, Stretch.none(self.dim).mixing(self.metric), tuning, 1, 0, 0, True, False)

    def _examples(self) -> tuple[Any, Any, Noise]:
        """The types of a packed control, of packed chains and of noise."""
        placement = self.placement
        leading = (placement.chains,) if placement.vectorised else ()

        def each(*shape: int, dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leading + shape, dtype, sharding=placement.by_chain)

        noise = Noise(
            *(each(self.capacity, width, dtype=placement.dtype) for width in (self.dim, self.kernel.uniforms))
        )
        return self._shared(np.empty(self._controls.size)), each(self._chains.size, dtype=np.float64), noise

    def _packings(self) -> tuple[Packing, Packing]:
        """Of a control and a chain, in the types of the program: only adaptation stays in float64."""
        probe, chain = self._probe(0, self.target.tuning), jax.tree.map(lambda part: part[0], self.at_rest())
        count, rate, flag = np.int32(0), np.float64(0), np.False_
        mixing, tuning, point, scale = self._typed((probe.mixing, probe.tuning, chain.point, chain.scale))
        control = Control(count, count, mixing, tuning, count, rate, rate, flag, flag)
        return Packing(control), Packing(chain._replace(point=point, scale=scale))

    def _on_packed(self, transitions: Callable[..., Any]) -> Callable[..., Any]:
        controls, chains = self._controls, self._chains

        def run(data: Any, control: Any, packed: Any, noise: Noise) -> tuple[Any, Any]:
            moved, rows = transitions(data, controls.unpack(control), chains.unpack(packed), noise)
            return chains.pack(moved, packed.shape[:-1], jnp), rows

        return run

    def _shared(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.placement.shared), tree
        )

    def prepare(self, backend: Backend, executor: Executor | None) -> None:
        """Compile, or find already compiled. Call this in the precision of the run."""
        record_size = sum(leaf.size for leaf in jax.tree.leaves(self.target.record_shapes))
        self._batch = int(
            np.clip(_BLOCK_NUMBERS // (record_size + self.dim), 1, self.capacity * self.placement.chains)
        )
        self._gradient = programs.gradient_function(self.target, backend)
        if is_compiled(backend):
            self._compile(backend, executor)
        elif self.placement.vectorised or executor is not None:
            raise ModelError(
                f"{backend!r} runs in Python, one chain at a time on this CPU, so it cannot be used with ChEES, "
                "hundreds of chains, an accelerator or an executor; use jnp.where and a compiled backend"
            )
        else:
            self._interpret()

    def _interpret(self) -> None:
        def in_precision(function: Callable[..., Any]) -> Callable[..., Any]:
            return jax.enable_x64(self.placement.dtype == np.float64)(function)

        @in_precision
        def record(positions: np.ndarray, tuning: Any, count: Any) -> Record:
            records = [self.target.record(jnp.asarray(x), (), tuning) for x in positions[:count]]
            return jax.tree.map(lambda *rows: np.stack(rows), *records)

        block = Block(self.kernel, in_precision(self._gradient), compiled=False)
        self._record = record
        # In the caller's thread, where a debugger can reach the model.
        run = self._on_packed(block.one_chain)
        self._workers = Local(
            lambda *arguments: run(*jax.device_put(arguments)), (), self._examples()[2], threads=0
        )

    def _compile(self, backend: Backend, executor: Executor | None) -> None:
        placement, (control, chain, noise) = self.placement, self._examples()
        x = jax.ShapeDtypeStruct((self.dim,), placement.dtype)
        tuning = self._shared(self._typed(self.target.tuning))
        split = programs.split(self.target, backend, x, self._typed(self.target.tuning), placement.on_cpu)
        hoisted, self.gradient_cost = split.hoisted, split.gradient.operations()
        block = Block(self.kernel, lambda data, *rest: split.gradient(hoisted.unpack(data), *rest))
        together = block.in_lockstep if self.kernel.in_lockstep else block.staggered
        run = self._on_packed(together if placement.vectorised else block.one_chain)
        record = programs.recorder(
            lambda data, *rest: split.record(hoisted.unpack(data), *rest), placement.on_cpu
        )
        prepared = self._shared(hoisted.prepared_shapes())
        positions, count = self._shared((np.empty((self._batch, self.dim), placement.dtype), np.int32(0)))

        started = time.perf_counter()
        # Lowering holds the GIL and compiling does not, so each program compiles while the next is lowered.
        with ThreadPoolExecutor(3, "ppl-compile") as pool, jax.enable_x64(True):
            build = partial(programs.compile_once, pool=pool, quickly=placement.on_cpu)
            data, examples = jax.device_put(split.data, placement.shared), (prepared, control, chain, noise)
            if executor is None:
                key = self.kernel, self._controls.key, split.gradient.key
                running = build(key, run, examples, out_shardings=placement.by_chain)
            else:
                source = exported(run, examples, placement.devices[0].platform.replace("gpu", "cuda"))
            preparing = build(
                hoisted.once.key, hoisted.prepare, (self._shared(data),), out_shardings=placement.shared
            )
            recording = build(split.record.key, record, (prepared, positions, tuning, count))
        self.compile_time = time.perf_counter() - started
        with jax.enable_x64(True):
            data = hoisted.used(data), preparing.result()(data)
        self._record = jax.enable_x64(True)(partial(recording.result(), data))
        if executor is None:
            threads = 1 if placement.vectorised else min(placement.chains, cores())
            self._workers = Local(running.result(), data, noise, threads)
        else:
            self._workers = Remote(executor, source, data, noise)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    # Running

    def run(self, control: Control, chains: Chain, queries: Any = None) -> tuple[Chain, Point, Info]:
        """`control.length` transitions, which must not cross a multiple of `capacity`."""
        assert self._workers is not None
        count, vectorised = self.placement.chains, self.placement.vectorised
        job = Job(
            self.seed,
            control.first,
            control.length,
            self._controls.pack(control),
            None,
            self._chains.pack(chains, (count,)),
            queries,
        )
        jobs = [job] if vectorised else [job.for_chain(number) for number in range(count)]
        try:
            outcomes = self._workers.map(jobs)
        except jax.errors.JaxRuntimeError as error:
            raise SamplingError(
                f"the model failed while it ran: {str(error).strip().splitlines()[-1]}"
            ) from error
        packed, rows = (
            np.asarray(parts[0] if vectorised else parts, float) for parts in zip(*outcomes, strict=True)
        )
        return self._chains.unpack(packed, typed=False), *unpacked(rows, self.dim)

    def evaluate(self, positions: np.ndarray, tuning: Any) -> Point:
        """The density and its plain gradient at positions indexed by chain and draw."""
        pieces = [
            positions[:, start : start + self.capacity]
            for start in range(0, positions.shape[1], self.capacity)
        ]
        points = [self.run(self._probe(piece.shape[1], tuning), self.at_rest(), piece)[1] for piece in pieces]
        return Point(*(np.concatenate(parts, axis=1) for parts in zip(*points, strict=True)))

    def record(self, positions: np.ndarray, tuning: Any) -> Record:
        """The records of positions indexed by chain and draw."""
        flat, tuning, batches = positions.reshape(-1, self.dim), self._typed(tuning), []
        for start in range(0, len(flat), self._batch):
            rows = flat[start : start + self._batch]
            padded = np.zeros((self._batch, self.dim), self.placement.dtype)
            padded[: len(rows)] = rows
            batches.append(self._record(padded, tuning, np.int32(len(rows))))

        def joined(*parts: Any) -> np.ndarray:
            whole = np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
            return whole[: len(flat)].reshape(positions.shape[:2] + whole.shape[1:])

        return jax.tree.map(joined, *batches)

    def fault(self, x: np.ndarray, tuning: Any) -> str:
        """What is not finite at a point, by site and element."""
        x, tuning = self._typed((x, tuning))
        value, gradient = self._gradient(self.target.data, jnp.asarray(x), tuning)
        cause = self.target.explain(x, tuning)
        if not np.isfinite(value):
            return cause
        return (
            f"the gradient in {self.target.coordinates.name(~np.isfinite(gradient))} is not finite; {cause}"
        )
