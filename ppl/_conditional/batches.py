"""Work through a fit's draws in batches, on every core. No result depends on how many cores there are.

The *pilot* is a few draws from all over the fit, on which the method's settings are chosen for all of them. The
*density* is the joint density of the unknowns that the fit lacks, at a batch of its draws.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ppl._conditional.joint import Programs, UnitDensity
from ppl._fit.replaying import batch_numbers
from ppl._utils.threads import cores

Result = TypeVar("Result")
_PILOT_DRAWS = 64  # enough to average an error over, and a small part of a fit of thousands


def pilot(programs: Programs) -> UnitDensity:
    """The density at a few draws from all over the fit, on which to settle how much work the others need."""
    return UnitDensity(programs, np.linspace(0, programs.count - 1, min(programs.batch, _PILOT_DRAWS)).astype(int))


def over_all_draws(
    programs: Programs, work: Callable[[UnitDensity, np.random.Generator], Result]
) -> Iterator[tuple[slice, Result]]:
    """For each batch in order, the slice of its draws and the result of `work` on the density at those draws."""

    def one(numbers: np.ndarray) -> tuple[slice, Result]:
        generator = np.random.default_rng([*programs.seed, numbers[0]])
        with np.errstate(all="ignore"):
            return slice(numbers[0], numbers[-1] + 1), work(UnitDensity(programs, numbers), generator)

    threads = ThreadPoolExecutor(cores())
    try:
        yield from threads.map(one, batch_numbers(programs.count, programs.batch))
    finally:
        threads.shutdown(cancel_futures=True)
