"""Work through a fit's draws in batches, on every core. No result depends on how many there are."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ppl._conditional.joint import Programs, UnitDensity
from ppl._utils.threads import cores

Result = TypeVar("Result")


def pilot(programs: Programs) -> UnitDensity:
    """A few draws from all over the fit, on which to settle how much work the others need."""
    return UnitDensity(programs, np.linspace(0, programs.count - 1, min(programs.batch, 64)).astype(int))


def in_batches(
    programs: Programs, work: Callable[[UnitDensity, np.random.Generator], Result], seed: Any
) -> Iterator[tuple[slice, Result]]:
    def one(start: int) -> tuple[slice, Result]:
        rows = np.arange(start, min(start + programs.batch, programs.count))
        with np.errstate(all="ignore"):
            return slice(start, rows[-1] + 1), work(UnitDensity(programs, rows), np.random.default_rng([*seed, start]))

    threads = ThreadPoolExecutor(cores())
    try:
        yield from threads.map(one, range(0, programs.count, programs.batch))
    finally:
        threads.shutdown(cancel_futures=True)
