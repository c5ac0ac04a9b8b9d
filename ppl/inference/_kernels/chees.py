"""ChEES-HMC: the trajectory length is tuned across many chains that move in lockstep.

Hoffman, Radul and Sountsov (2021). The length T climbs the gradient of ¼ E[(‖x′ − Ex‖² − ‖x − Ex‖²)²], the
change in the squared distance from the mean, with each coordinate in units of its own scale. The expectations are
over the chains, which are vectorised along an axis named "chains".
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import Numeric
from ppl.inference._kernels.hamiltonian import Dynamics
from ppl.inference._kernels.hmc import DEFAULT_LENGTH, MAX_STEPS, HmcKernel, HmcPath, Itinerary, steps_for
from ppl.inference._kernels.kernel import Info, TransitionInput

_LEARNING_RATE = 0.025  # of Adam, as in the paper
_MEMORY = 0.95  # of the moving averages, as in the paper
_LEAST_ACCEPTANCE = 0.05  # bounds what one stuck chain can do to the harmonic mean
_TINY = 1e-30  # keeps a ratio of zeros at zero


class LearntLength(NamedTuple):
    """The trajectory length, and the state of the optimiser that tunes it."""

    log_length: Numeric
    log_average: Numeric  # the estimate to keep
    mean_square: Numeric  # of the criterion's gradient, as in Adam
    weight: Numeric  # what the moving average's weights sum to so far


def _halton(number: Array) -> Array:
    """The base-2 Halton sequence: the bits of number + 1, mirrored about the binary point."""
    places = np.arange(24, dtype=np.int32)
    bits = ((number + 1) >> places) & 1
    return jnp.sum(bits * 0.5 ** (places + 1))


def _criterion_slope(path: HmcPath, acceptance: Array, dynamics: Dynamics) -> Array:
    """The criterion's derivative in log T, averaged over the chains by their acceptance rates."""

    def weighted_mean(value: Array) -> Array:
        weighted = jnp.where(acceptance > 0, acceptance * value, 0)
        return lax.psum(weighted, "chains") / (lax.psum(acceptance, "chains") + _TINY)

    start = path.origin.point.position
    end = path.end.point.position
    before = (start - lax.pmean(start, "chains")) / dynamics.scale
    after = (end - weighted_mean(end)) / dynamics.scale
    velocity = dynamics.root(path.end.momentum)  # a root of the correlations, so this is in units of `scale` too
    time = path.steps * path.step_size
    slope = weighted_mean(time * (after @ after - before @ before) * (after @ velocity))
    return jnp.where(jnp.isfinite(slope**2), slope, 0)


@dataclass(frozen=True)
class CheesKernel(HmcKernel):
    """HMC whose length is the same for all chains: a number of the Halton sequence, times the length that is learnt."""

    in_lockstep: ClassVar[bool] = True

    def plan(self, given: TransitionInput, jitter: Array) -> Itinerary:
        """The steps to take. The Halton number stands in for each chain's own jitter, so all take equally many."""
        return steps_for(_halton(given.number) * jnp.exp(given.learnt.log_length), given)

    def unlearnt(self) -> LearntLength:
        return LearntLength(np.log(DEFAULT_LENGTH), np.log(DEFAULT_LENGTH), 0.0, 0.0)

    def learn(self, learnt: LearntLength, path: HmcPath, info: Info, dynamics: Dynamics) -> tuple[LearntLength, Array]:
        """One step of Adam, without momentum, on the log length; and the acceptance rate to steer the step size by."""
        slope = _criterion_slope(path, info.acceptance_rate, dynamics)
        mean_square = _MEMORY * learnt.mean_square + (1 - _MEMORY) * slope**2
        weight = _MEMORY * learnt.weight + (1 - _MEMORY)
        log_length = learnt.log_length + _LEARNING_RATE * slope / (jnp.sqrt(mean_square / weight) + _TINY)
        # The length may not grow beyond `MAX_STEPS` steps. One already over that is kept, as early steps are tiny.
        longest = jnp.maximum(jnp.log(MAX_STEPS * path.step_size), learnt.log_length)
        log_length = jnp.minimum(log_length, longest)
        log_average = learnt.log_average + (1 - _MEMORY) * (log_length - learnt.log_average)
        # The step size is steered by the harmonic mean of the chains' acceptance rates.
        harmonic_mean = 1 / lax.pmean(1 / jnp.maximum(info.acceptance_rate, _LEAST_ACCEPTANCE), "chains")
        return LearntLength(log_length, log_average, mean_square, weight), harmonic_mean

    def settle(self, learnt: LearntLength) -> LearntLength:
        # A new metric changes the size of the gradient, so its history is forgotten too.
        forgotten = np.zeros_like(learnt.weight)
        return LearntLength(learnt.log_average, learnt.log_average, forgotten, forgotten)
