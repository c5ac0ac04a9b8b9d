"""Run a block's jobs on the workers of a user's executor.

Workers get the compiled program's source and its arrays, never the model, so they cannot see stale data.
A block is some consecutive transitions of all the chains, and a job is that block for some of them. A placement is the
devices and the precision of a run. Noise is the random numbers that the transitions use.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from ppl._graph.cache import lower, use_disk_cache
from ppl._graph.recent import Recent
from ppl._utils.arrays import PyTree, digest
from ppl._utils.blas import one_blas_thread
from ppl._utils.errors import ModelError, SamplingError
from ppl.inference._placement import Placement
from ppl.inference._programs import compiled_with, compiler_options
from ppl.inference._runtime.block import Noise
from ppl.inference._runtime.noise import NoisePages
from ppl.inference._runtime.workers import Job, JobResult, PackedBlock, Worker


class Parcel(NamedTuple):
    """The program and its data. A worker gets them only if it asks, and then caches them under their digests."""

    program: bytes  # serialised by `jax.export`, over flat lists of arrays
    data: list[np.ndarray]


class Assignment(NamedTuple):
    """What a run asks of a worker, the same for all its jobs."""

    program_digest: str
    data_digest: str
    platform: str
    devices: int  # how many the chains are split over
    is_vectorised: bool
    shapes: Noise  # the shapes and types of the noise that a call takes


class _Lacking(Exception):
    """The worker does not hold what a digest stands for."""


_programs: Recent[PackedBlock] = Recent(8)
_loaded: Recent[Worker] = Recent(4)


def work(assignment: Assignment, job: Job, parcel: Parcel | None = None) -> JobResult | None:
    """Run a job on a worker. If the worker has no cached program and data and no parcel, return None to ask."""
    placement = _own_placement(assignment, len(job.numbers))
    program_key = assignment.program_digest, placement.devices

    def load() -> Worker:
        if parcel is None:
            raise _Lacking
        program = _programs.get(program_key, lambda: _imported(parcel.program, placement))
        data = jax.device_put(parcel.data, placement.shared)
        shapes = jax.tree.map(lambda shape: _placed(shape, placement.by_chain), assignment.shapes)
        return Worker(program, data, NoisePages(shapes, placement.vectorised))

    try:
        with jax.enable_x64(True):
            worker = _loaded.get((program_key, assignment.data_digest), load)
    except _Lacking:
        return None
    with one_blas_thread():
        return worker(job)


def _placed(kind: jax.ShapeDtypeStruct | jax.core.ShapedArray, sharding: Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)


def _own_placement(assignment: Assignment, chains: int) -> Placement:
    """A placement on as many of the worker's devices as the caller has, of the same kind. Raises if it has too few."""
    try:
        devices = jax.local_devices(backend=assignment.platform)
    except RuntimeError:
        devices = []
    if len(devices) < assignment.devices:
        raise SamplingError(
            f"a worker has {len(devices)} {assignment.platform} devices, and the run needs {assignment.devices}; give "
            "every worker the caller's devices, or choose others with device="
        )
    dtype = assignment.shapes.normals.dtype
    return Placement(tuple(devices[: assignment.devices]), dtype, chains, assignment.is_vectorised)


def _imported(source: bytes, placement: Placement) -> PackedBlock:
    """A serialised program, compiled for the worker's devices."""
    exported = jax.export.deserialize(bytearray(source))
    use_disk_cache()
    examples = [_placed(kind, placement.shared) for kind in exported.in_avals]
    # The arguments end with the chains, their two kinds of noise, and their count.
    examples[-4:-1] = [_placed(kind, placement.by_chain) for kind in examples[-4:-1]]
    compile_with = lower("remote", exported.call, examples, out_shardings=placement.by_chain)
    program = compiled_with(compile_with, compiler_options(placement.platform))
    return lambda *arguments: program(*jax.tree.leaves(arguments))


def _exported(program: PackedBlock, examples: PyTree, placement: Placement) -> tuple[bytes, str]:
    """The serialised program, and its digest. Raises `ModelError` if it cannot be serialised.

    The digest is of the lowered text, since the serialised bytes hold source positions, which vary with the caller.
    """
    leaves, structure = jax.tree.flatten(examples)
    flat = jax.jit(lambda *leaves: program(*jax.tree.unflatten(structure, leaves)))
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    platform = placement.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in placement.devices[0].client.platform_version else "cuda"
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
    """An executor, with the program that its workers are to run. `examples` are the program's other arguments."""

    def __init__(
        self, executor: Executor, program: PackedBlock, data: PyTree, examples: PyTree, placement: Placement
    ) -> None:
        self._executor = executor
        with jax.enable_x64(True):
            source, program_digest = _exported(program, (data, *examples), placement)
        self._parcel = Parcel(source, [np.asarray(leaf) for leaf in jax.tree.leaves(data)])
        _, _, noise, _ = examples
        self._assignment = Assignment(
            program_digest=program_digest,
            data_digest=digest(self._parcel.data),  # of the bytes alone, since the program fixes the shapes
            platform=placement.platform,
            devices=len(placement.devices),
            is_vectorised=placement.vectorised,
            shapes=jax.tree.map(lambda shape: jax.ShapeDtypeStruct(shape.shape, shape.dtype), noise),
        )

    def share(self, chains: int) -> int:
        """The most chains that one job should have: 1, since an executor does not say how many workers it has."""
        return 1

    def map(self, jobs: Sequence[Job]) -> list[JobResult]:
        """The jobs' results, in order. Each job goes without the parcel, and again with it if its worker asks."""
        try:
            futures = [self._executor.submit(work, self._assignment, job) for job in jobs]
            for place, job in enumerate(jobs):
                if futures[place].result() is None:
                    futures[place] = self._executor.submit(work, self._assignment, job, self._parcel)
            results = [future.result() for future in futures]
        except Exception as error:
            cause = "a worker died and the executor cannot replace it"
            cause = cause if isinstance(error, BrokenExecutor) else repr(error)
            raise SamplingError(
                f"the executor failed: {cause}; with checkpoint=, the same call goes on from there"
            ) from error
        return [result for result in results if result is not None]

    def close(self) -> None:
        """The executor is the user's to shut down."""
