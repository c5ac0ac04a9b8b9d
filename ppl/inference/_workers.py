"""A block's jobs, and the threads of this process that run them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl.inference._block import Noise
from ppl.inference._randomness import device_noise, host_noise

Program = Callable[[Any, Any, Any, Noise, Any], tuple[Any, Any]]  # data, packed control and chains, noise, count
Outcome = tuple[np.ndarray, np.ndarray]  # the packed chains, and for each a row for each transition


class Job(NamedTuple):
    """One call of the block program."""

    seed: int
    first: int
    length: int
    control: np.ndarray
    numbers: range  # of the chains
    chains: np.ndarray
    queries: np.ndarray | None  # the positions to evaluate, when probing
    vectorised: bool

    def part(self, which: slice) -> "Job":
        queries = None if self.queries is None else self.queries[which]
        return self._replace(numbers=self.numbers[which], chains=self.chains[which], queries=queries)


class Worker:
    """Performs jobs, and keeps each group's current page of noise for the blocks that follow."""

    def __init__(self, program: Program, data: Any, shapes: Noise) -> None:
        self._program, self._data, self._shapes = program, data, shapes
        self._pages: dict[range, tuple[int, Noise]] = {}

    def perform(self, job: Job) -> Outcome:
        count, chains = len(job.numbers), np.zeros((len(self._shapes.momenta), job.chains.shape[1]))
        chains[:count] = job.chains
        with jax.enable_x64(True):
            chains, rows = self._program(self._data, job.control, chains, self._noise(job), np.int32(count))
            return np.asarray(chains)[:count], np.asarray(rows)[:count, : job.length]

    def _noise(self, job: Job) -> Noise:
        if job.queries is not None:
            noise = Noise(*(np.zeros(shape.shape, shape.dtype) for shape in self._shapes))
            noise.momenta[: len(job.numbers), : job.length] = job.queries
            return noise
        page = job.first // self._shapes.momenta.shape[1]
        if job.numbers not in self._pages or self._pages[job.numbers][0] != page:
            make = device_noise if job.vectorised else host_noise
            self._pages[job.numbers] = page, make(job.seed, job.numbers, page, self._shapes)
        return self._pages[job.numbers][1]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Local:
    """A compiled call releases the GIL, so plain threads use every core."""

    def __init__(self, program: Program, data: Any, shapes: Noise, threads: int) -> None:
        self._worker, self._threads = Worker(program, data, shapes), max(threads, 1)
        self._pool = ThreadPoolExecutor(threads, "ppl-chain") if threads else None

    def share(self, chains: int) -> int:
        """The most chains that one job should have."""
        return -(-chains // self._threads)

    def map(self, jobs: Sequence[Job]) -> list[Outcome]:
        return list((self._pool.map if self._pool else map)(self._worker.perform, jobs))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
