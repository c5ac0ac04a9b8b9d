"""A block's jobs, and the threads of this process that run them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._utils.arrays import PyTree
from ppl.inference._runtime.block import Noise
from ppl.inference._runtime.noise import device_noise, host_noise

Program = Callable[..., tuple[Any, Any]]  # data, packed control and chains, noise, count
JobResult = tuple[np.ndarray, np.ndarray]  # the packed chains, and for each a row for each transition


class Job(NamedTuple):
    """One call of the block program."""

    seed: int
    first: int
    length: int
    control: np.ndarray
    numbers: range  # of the chains
    chains: np.ndarray
    vectorised: bool

    def part(self, which: slice) -> "Job":
        return self._replace(numbers=self.numbers[which], chains=self.chains[which])


class Threads:
    """A compiled call releases the GIL, so plain threads use every core. With none, jobs run in the caller's."""

    def __init__(self, program: Program, data: PyTree, shapes: Noise, threads: int) -> None:
        self._program, self._data, self._shapes, self._threads = program, data, shapes, max(threads, 1)
        # An executor's threads are waited for at exit, so one that is stuck in the model would outlast Ctrl-C.
        self._queue: SimpleQueue[tuple[Job, Future[JobResult]] | None] = SimpleQueue()
        self._daemons = [threading.Thread(target=self._serve, name="ppl-chain", daemon=True) for _ in range(threads)]
        for thread in self._daemons:
            thread.start()
        self._pages: dict[range, tuple[tuple[int, int], Noise]] = {}  # each group's latest, for the blocks that follow

    def share(self, chains: int) -> int:
        """The most chains that one job should have."""
        return -(-chains // self._threads)

    def map(self, jobs: Sequence[Job], patience: float, on_stall: Callable[[], None]) -> list[JobResult]:
        """`on_stall` is called if they are not done in `patience` seconds."""
        if not self._daemons:
            alarm = threading.Timer(patience, on_stall)
            try:
                alarm.start()
                return list(map(self.perform, jobs))
            finally:
                alarm.cancel()
        futures: list[Future[JobResult]] = [Future() for _ in jobs]
        try:
            for pair in zip(jobs, futures, strict=True):
                self._queue.put(pair)
            if wait(futures, patience).not_done:
                on_stall()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        for _ in self._daemons:
            self._queue.put(None)
        for thread in self._daemons:  # one that is still freeing its arrays when Python exits would abort the process
            thread.join(0.1)

    def _serve(self) -> None:
        for job, future in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self.perform(job))
                except BaseException as error:
                    future.set_exception(error)

    def perform(self, job: Job) -> JobResult:
        count, chains = len(job.numbers), np.zeros((len(self._shapes.momenta), job.chains.shape[1]))
        chains[:count] = job.chains
        with jax.enable_x64(True):
            chains, rows = self._program(self._data, job.control, chains, self._noise(job), np.int32(count))
            return np.asarray(chains)[:count], np.asarray(rows)[:count, : job.length]

    def _noise(self, job: Job) -> Noise:
        seed, page, shapes = job.seed, job.first // self._shapes.momenta.shape[1], self._shapes
        which, noise = self._pages.get(job.numbers, (None, shapes))
        if which != (seed, page):
            noise = device_noise(seed, page, shapes) if job.vectorised else host_noise(seed, job.numbers, page, shapes)
            self._pages[job.numbers] = (seed, page), noise
        return noise
