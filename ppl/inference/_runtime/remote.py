"""Run a block's jobs on the workers of a user's executor."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._graph.cache import lower, use_disk_cache
from ppl._graph.recent import Recent
from ppl._utils.arrays import PyTree, digest
from ppl._utils.blas import one_blas_thread
from ppl._utils.errors import ModelError, SamplingError
from ppl.inference._placement import Placement
from ppl.inference._programs import compiler_options
from ppl.inference._runtime.block import Noise
from ppl.inference._runtime.workers import Job, JobResult, Program, Threads


class Parcel(NamedTuple):
    """What a worker needs besides a job. It travels once: after that its digests stand for it."""

    program: bytes  # serialised by `jax.export`, over flat lists of arrays
    data: list[np.ndarray]


class Order(NamedTuple):
    program_digest: str
    data_digest: str
    platform: str
    devices: int  # how many the chains are split over
    shapes: Noise
    job: Job


class _Lacking(Exception):
    """The worker does not hold what a digest stands for."""


_programs: Recent[Any] = Recent(8)
_loaded: Recent[Threads] = Recent(4)


def work(order: Order, parcel: Parcel | None = None) -> JobResult | None:
    """The task that a worker runs. It returns None to ask for the parcel."""

    def opened() -> Parcel:
        if parcel is None:
            raise _Lacking
        return parcel

    def load_program() -> Any:
        exported = jax.export.deserialize(bytearray(opened().program))
        use_disk_cache()
        # The arguments end with the control, the chains, their two kinds of noise, and their count.
        shardings = [placement.shared] * (len(exported.in_avals) - 4) + [placement.by_chain] * 3 + [placement.shared]
        examples = [_placed(kind, sharding) for kind, sharding in zip(exported.in_avals, shardings, strict=True)]
        compile_with = lower("remote", exported.call, examples, out_shardings=placement.by_chain)
        return compile_with(compiler_options(placement.on_cpu))

    def load_data() -> Threads:
        program = _programs.get((order.program_digest, placement.devices), load_program)
        data = jax.device_put(opened().data, placement.shared)
        shapes = Noise(*(_placed(shape, placement.by_chain) for shape in order.shapes))
        return Threads(lambda *arguments: program(*jax.tree.leaves(arguments)), data, shapes, threads=0)

    placement = _own_placement(order)
    with jax.enable_x64(True):
        try:
            loaded = _loaded.get((order.program_digest, order.data_digest, placement.devices), load_data)
        except _Lacking:
            return None
    with one_blas_thread():
        return loaded.perform(order.job)


def _placed(kind: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)


def _own_placement(order: Order) -> Placement:
    """The worker's own devices of the caller's kind and number, whatever its default is."""
    try:
        devices = jax.local_devices(backend=order.platform)
    except RuntimeError:
        devices = []
    if len(devices) < order.devices:
        raise SamplingError(
            f"a worker has {len(devices)} {order.platform} devices, and the run needs {order.devices}; give every "
            "worker the caller's devices, or choose others with device="
        )
    return Placement(
        tuple(devices[: order.devices]), order.shapes.momenta.dtype, len(order.job.numbers), order.job.vectorised
    )


def _exported(program: Program, examples: tuple[Any, ...], device: Any) -> tuple[bytes, str]:
    """The serialised program, and a digest that leaves out the source positions, which vary with the caller."""
    leaves, structure = jax.tree.flatten(examples)
    flat = jax.jit(lambda *leaves: program(*jax.tree.unflatten(structure, leaves)))
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    platform = (
        ("rocm" if "rocm" in device.client.platform_version else "cuda")
        if device.platform == "gpu"
        else device.platform
    )
    try:
        source = bytes(jax.export.export(flat, platforms=[platform])(*shapes).serialize())
    except NotImplementedError as error:
        raise ModelError(
            "executor=: the model calls back into Python (ppl.ad.external, a debug print or a solver's error "
            "check), so its program cannot be sent to a worker; remove that, or run without an executor"
        ) from error
    except ImportError as error:
        raise ModelError('executor= needs one more package: pip install "ppl-hmc[cluster]"') from error
    text = flat.trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
    return source, hashlib.sha256(text.encode()).hexdigest()


class Remote:
    """Workers get the compiled program's source and its arrays, never the model, so they cannot see stale data."""

    def __init__(
        self, executor: Executor, program: Program, data: PyTree, examples: PyTree, placement: Placement
    ) -> None:
        self._executor, self._devices = executor, (placement.devices[0].platform, len(placement.devices))
        with jax.enable_x64(True):
            source, program_digest = _exported(program, (data, *examples), placement.devices[0])
        self._parcel = Parcel(source, [np.asarray(leaf) for leaf in jax.tree.leaves(data)])
        # The program fixes the arrays' shapes, so the data's digest need only cover their bytes.
        self._digests = program_digest, digest(self._parcel.data)
        self._shapes = Noise(*(jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in examples[2]))

    def share(self, chains: int) -> int:
        """An executor does not say how many workers it has, so each chain is a job."""
        return 1

    def map(self, jobs: Sequence[Job], patience: float, on_stall: Callable[[], None]) -> list[JobResult]:
        """A cluster may be slow for reasons of its own, so no stall is reported."""
        orders = [Order(*self._digests, *self._devices, self._shapes, job) for job in jobs]
        try:
            first_try = [self._executor.submit(work, order) for order in orders]
            futures = [
                future if future.result() is not None else self._executor.submit(work, order, self._parcel)
                for order, future in zip(orders, first_try, strict=True)
            ]
            return [result for future in futures if (result := future.result()) is not None]
        except Exception as error:
            lost = (
                "a worker died and the executor cannot replace it" if isinstance(error, BrokenExecutor) else repr(error)
            )
            raise SamplingError(
                f"the executor failed: {lost}; with checkpoint=, the same call goes on from there"
            ) from error

    def close(self) -> None:
        """The executor is the user's to shut down."""
