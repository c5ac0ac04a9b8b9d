"""A block's jobs, and the threads of this process that run them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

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
