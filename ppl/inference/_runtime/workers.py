"""A block's jobs, and the threads of this process that run them.

A block is some consecutive transitions of all the chains, and a job is that block for some of them. The orders are the
settings that the chains share. A pytree is packed when its leaves are joined into one vector. Noise is random numbers.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

import jax
import numpy as np

from ppl._utils.arrays import PyTree, Tensor
from ppl.inference._runtime.noise import NoisePages

# From the data, the packed orders and chains, the noise and the count of chains, to the packed chains and some tables.
PackedBlock = Callable[..., tuple[Tensor, list[Tensor]]]


class Job(NamedTuple):
    """One call of the block program."""

    seed: int
    first: int  # the number of the first transition
    length: int  # in transitions
    orders: np.ndarray  # packed
    numbers: range  # of the chains
    chains: np.ndarray  # packed

    def part(self, which: slice) -> "Job":
        """The same job for some of its chains."""
        return self._replace(numbers=self.numbers[which], chains=self.chains[which])


class JobResult(NamedTuple):
    """What a job gives."""

    chains: np.ndarray  # packed
    tables: list[Tensor]  # the draws, by chain and transition. Those left on a device may have spare room in both


class Worker:
    """Runs jobs of one program on one set of data. With `fetches`, it brings their tables to the host."""

    def __init__(self, program: PackedBlock, data: PyTree, noise: NoisePages, fetches: bool = True) -> None:
        self._program = program
        self._data = data
        self._noise = noise
        self._fetches = fetches

    def __call__(self, job: Job) -> JobResult:
        count = len(job.numbers)
        room = self._noise.shapes.normals.shape[0]  # the fixed count of chains that the program was compiled for
        padded = np.zeros((room, job.chains.shape[1]))
        padded[:count] = job.chains
        with jax.enable_x64(True):
            noise = self._noise.around(job.seed, job.numbers, job.first)
            chains, tables = self._program(self._data, job.orders, padded, noise, np.int32(count))
        if self._fetches:
            tables = [np.asarray(table)[:count, : job.length] for table in tables]
        return JobResult(np.asarray(chains)[:count], tables)


class Threads:
    """Runs jobs on its own threads, or on the caller's if `threads` is 0. A compiled call releases the GIL."""

    def __init__(self, worker: Worker, threads: int) -> None:
        self._worker = worker
        # This is no `ThreadPoolExecutor`, whose threads Python waits for at exit: one stuck in the model would then
        # outlast Ctrl-C.
        self._queue: SimpleQueue[tuple[Job, Future[JobResult]] | None] = SimpleQueue()
        self._daemons = [threading.Thread(target=self._serve, name="ppl-chain", daemon=True) for _ in range(threads)]
        for thread in self._daemons:
            thread.start()

    def share(self, chains: int) -> int:
        """The most chains that one job should have."""
        return math.ceil(chains / max(len(self._daemons), 1))

    def map(self, jobs: Sequence[Job]) -> list[JobResult]:
        """The jobs' results, in order. After an error or Ctrl-C, the jobs that have not started are cancelled."""
        if not self._daemons:
            return [self._worker(job) for job in jobs]
        futures: list[Future[JobResult]] = [Future() for _ in jobs]
        try:
            for pair in zip(jobs, futures, strict=True):
                self._queue.put(pair)
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        """Tell each thread to stop, and wait briefly for it."""
        for _ in self._daemons:
            self._queue.put(None)
        for thread in self._daemons:  # one that is still freeing its arrays when Python exits would abort the process
            thread.join(0.1)

    def _serve(self) -> None:
        """One thread's loop: run jobs from the queue until it gives None."""
        for job, future in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._worker(job))
                except BaseException as error:
                    future.set_exception(error)
