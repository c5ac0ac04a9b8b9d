"""Run a block's jobs on the workers of a user's executor."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._arrays import digest
from ppl._compiler.cache import Recent, use_disk_cache
from ppl._errors import ModelError, SamplingError
from ppl.inference._block import Noise
from ppl.inference._programs import compiler_options
from ppl.inference._workers import Job, Outcome, Program, Worker


class Parcel(NamedTuple):
    """What a worker needs besides a job. It travels once: after that its digests stand for it."""

    program: bytes  # serialised by `jax.export`, over flat lists of arrays
    data: list[np.ndarray]


class Order(NamedTuple):
    program_digest: str
    data_digest: str
    shapes: Noise
    job: Job


class _Lacking(Exception):
    """The worker does not hold what a digest stands for."""


_programs: Recent[Any] = Recent(8)
_data: Recent[Any] = Recent(4)


def work(order: Order, parcel: Parcel | None = None) -> Outcome | None:
    """The task that a worker runs. It returns None to ask for the parcel."""

    def opened() -> Parcel:
        if parcel is None:
            raise _Lacking
        return parcel

    def load_program() -> Any:
        exported = jax.export.deserialize(bytearray(opened().program))
        use_disk_cache()
        return (
            jax.jit(exported.call).lower(*exported.in_avals).compile(compiler_options(exported.platforms == ("cpu",)))
        )

    with jax.enable_x64(True):
        try:
            flat = _programs.get(order.program_digest, load_program)
            data = _data.get((order.program_digest, order.data_digest), lambda: jax.device_put(opened().data))
        except _Lacking:
            return None

    return Worker(lambda *arguments: flat(*jax.tree.leaves(arguments)), data, order.shapes).perform(order.job)


def exported(program: Program, examples: tuple[Any, ...], device: Any) -> tuple[bytes, str]:
    """The serialised program, and a digest that leaves out the source positions, which vary with the caller."""
    leaves, structure = jax.tree.flatten(examples)
    flat = jax.jit(lambda *leaves: program(*jax.tree.unflatten(structure, leaves)))
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    platform = "cuda" if device.platform == "gpu" else device.platform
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

    def __init__(self, executor: Executor, program: tuple[bytes, str], data: Any, shapes: Noise) -> None:
        self._executor = executor
        self._parcel = Parcel(program[0], [np.asarray(leaf) for leaf in jax.tree.leaves(data)])
        # The program fixes the arrays' shapes, so the data's digest need only cover their bytes.
        self._digests = program[1], digest(self._parcel.data)
        self._shapes = Noise(*(jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes))

    def share(self, chains: int) -> int:
        """An executor does not say how many workers it has, so each chain is a job."""
        return 1

    def map(self, jobs: Sequence[Job]) -> list[Outcome]:
        orders = [Order(*self._digests, self._shapes, job) for job in jobs]
        try:
            first_try = [self._executor.submit(work, order) for order in orders]
            futures = [
                future if future.result() is not None else self._executor.submit(work, order, self._parcel)
                for order, future in zip(orders, first_try, strict=True)
            ]
            return [outcome for future in futures if (outcome := future.result()) is not None]
        except Exception as error:
            lost = (
                "a worker died and the executor cannot replace it" if isinstance(error, BrokenExecutor) else repr(error)
            )
            raise SamplingError(
                f"the executor failed: {lost}; with checkpoint=, the same call goes on from there"
            ) from error

    def close(self) -> None:
        """The executor is the user's to shut down."""
