"""Run a block's jobs: on threads of this process, or on the workers of a user's executor."""

import hashlib
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._compiler.cache import Recent, use_disk_cache
from ppl._errors import ModelError, SamplingError
from ppl.inference._block import Noise
from ppl.inference._randomness import device_noise, host_noise

Program = Callable[[Any, Any, Any, Noise], tuple[Any, Any]]  # data, packed control, packed chains, noise
Outcome = tuple[np.ndarray, np.ndarray]  # the packed chains, and a row for each transition


class Job(NamedTuple):
    """One call of the block program."""

    seed: int
    first: int
    length: int
    control: np.ndarray
    number: int | None  # of the chain, or None for all of them, vectorised
    chains: np.ndarray
    queries: np.ndarray | None  # the positions to evaluate, when probing

    def for_chain(self, number: int) -> "Job":
        queries = None if self.queries is None else self.queries[number]
        return self._replace(number=number, chains=self.chains[number], queries=queries)


def perform(program: Program, data: Any, shapes: Noise, job: Job) -> Outcome:
    with jax.enable_x64(True):
        if job.queries is not None:
            noise = Noise(*(np.zeros(shape.shape, shape.dtype) for shape in shapes))
            noise.momenta[..., : job.length, :] = job.queries
        elif job.number is None:
            noise = device_noise(job.seed, job.first, shapes)
        else:
            noise = host_noise(job.seed, job.number, job.first, job.length, shapes)
        chains, rows = program(data, job.control, job.chains, noise)
        return np.asarray(chains), np.asarray(rows)[..., : job.length, :]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Local:
    """A compiled call releases the GIL, so plain threads use every core."""

    def __init__(self, program: Program, data: Any, shapes: Noise, threads: int) -> None:
        self._perform = lambda job: perform(program, data, shapes, job)
        self._pool = ThreadPoolExecutor(threads, "ppl-chain") if threads else None

    def map(self, jobs: Sequence[Job]) -> list[Outcome]:
        return list((self._pool.map if self._pool else map)(self._perform, jobs))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)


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
        return jax.jit(exported.call).lower(*exported.in_avals).compile()

    with jax.enable_x64(True):
        try:
            flat = _programs.get(order.program_digest, load_program)
            data = _data.get(order.data_digest, lambda: jax.device_put(opened().data))
        except _Lacking:
            return None

    return perform(lambda *arguments: flat(*jax.tree.leaves(arguments)), data, order.shapes, order.job)


def exported(program: Program, examples: tuple[Any, ...], platform: str) -> bytes:
    leaves, structure = jax.tree.flatten(examples)
    flat = jax.jit(lambda *leaves: program(*structure.unflatten(leaves)))
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    try:
        return bytes(jax.export.export(flat, platforms=[platform])(*shapes).serialize())
    except NotImplementedError as error:
        raise ModelError(
            "executor=: the model calls back into Python (ppl.ad.external, a debug print or a solver's error "
            "check), so its program cannot be sent to a worker; remove that, or run without an executor"
        ) from error
    except ImportError as error:
        raise ModelError('executor= needs one more package: pip install "ppl-hmc[cluster]"') from error


class Remote:
    """Workers get the compiled program's source and its arrays, never the model, so they cannot see stale data."""

    def __init__(self, executor: Executor, program: bytes, data: Any, shapes: Noise) -> None:
        self._executor = executor
        self._parcel = Parcel(program, [np.asarray(leaf) for leaf in jax.tree.leaves(data)])
        self._digests = [
            hashlib.sha256(part).hexdigest() for part in (program, pickle.dumps(self._parcel.data))
        ]
        self._shapes = Noise(*(jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes))

    def map(self, jobs: Sequence[Job]) -> list[Outcome]:
        orders = [Order(self._digests[0], self._digests[1], self._shapes, job) for job in jobs]
        try:
            first_try = [self._executor.submit(work, order) for order in orders]
            futures = [
                future if future.result() is not None else self._executor.submit(work, order, self._parcel)
                for order, future in zip(orders, first_try, strict=True)
            ]
            return [outcome for future in futures if (outcome := future.result()) is not None]
        except Exception as error:
            lost = (
                "a worker died and the executor cannot replace it"
                if isinstance(error, BrokenExecutor)
                else repr(error)
            )
            raise SamplingError(
                f"the executor failed: {lost}; with checkpoint=, the same call goes on from there"
            ) from error

    def close(self) -> None:
        """The executor is the user's to shut down."""
