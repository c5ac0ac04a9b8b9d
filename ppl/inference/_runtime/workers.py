"""A block's jobs, and the threads of this process that run them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._arrays import PyTree
from ppl.inference._runtime.block import Noise
from ppl.inference._runtime.noise import device_noise, host_noise

Program = Callable[..., tuple[Any, Any]]  # data, packed control and chains, noise, count
Outcome = tuple[np.ndarray, np.ndarray]  # the packed chains, and for each a row for each transition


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


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Threads:
    """A compiled call releases the GIL, so plain threads use every core. With none, jobs run in the caller's."""

    def __init__(self, program: Program, data: PyTree, shapes: Noise, threads: int) -> None:
        self._program, self._data, self._shapes, self._threads = program, data, shapes, max(threads, 1)
        self._pool = ThreadPoolExecutor(threads, "ppl-chain") if threads else None
        self._pages: dict[range, tuple[tuple[int, int], Noise]] = {}  # each group's latest, for the blocks that follow

    def share(self, chains: int) -> int:
        """The most chains that one job should have."""
        return -(-chains // self._threads)

    def map(self, jobs: Sequence[Job]) -> list[Outcome]:
        return list((self._pool.map if self._pool else map)(self.perform, jobs))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def perform(self, job: Job) -> Outcome:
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
