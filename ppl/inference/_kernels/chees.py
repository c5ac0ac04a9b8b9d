"""ChEES-HMC: the trajectory length is tuned across many chains that move in lockstep.

Hoffman, Radul and Sountsov (2021). The length T climbs the gradient of ¼ E[(‖x′ − Ex‖² − ‖x − Ex‖²)²], the
change in the squared distance from the mean, with each coordinate in units of its own scale.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference._kernels.hamiltonian import CorrelationRoot
from ppl.inference._kernels.hmc import DEFAULT_LENGTH, MAX_STEPS, HmcKernel, Path, steps_for
from ppl.inference._kernels.kernel import Info, TransitionInput

_LEARNING_RATE = 0.025
_MEMORY = 0.95  # of the moving averages
_LEAST_ACCEPTANCE = 0.05  # bounds what one stuck chain can do to the harmonic mean


class Length(NamedTuple):
    log_length: Any
    log_average: Any
    mean_square: Any  # of the criterion's gradient, as in Adam
    weight: Any  # what the moving average's weights sum to so far


def _halton(number: Array) -> Array:
    """The base-2 Halton sequence: the bits of number + 1, mirrored about the binary point."""
    bits = np.arange(24, dtype=np.int32)
    return jnp.sum(((number + 1) >> bits & 1) * 0.5 ** (bits + 1))


@dataclass(frozen=True)
class CheesKernel(HmcKernel):
    in_lockstep: ClassVar[bool] = True

    def plan(self, given: TransitionInput, jitter: Array) -> tuple[Array, Array, Array]:
        return steps_for(_halton(given.number) * jnp.exp(given.learnt.log_length), given)

    def unlearnt(self) -> Length:
        return Length(np.log(DEFAULT_LENGTH), np.log(DEFAULT_LENGTH), 0.0, 0.0)

    def learn(
        self, learnt: Length, path: Path, info: Info, scale: Array, root: CorrelationRoot
    ) -> tuple[Length, Array]:
        weight = info.acceptance_rate

        def weighted_mean(value: Array) -> Array:
            return lax.psum(jnp.where(weight > 0, weight * value, 0), "chains") / (lax.psum(weight, "chains") + 1e-30)

        start, end = path.origin.point.position, path.end.point.position
        before, after = (start - lax.pmean(start, "chains")) / scale, (end - weighted_mean(end)) / scale
        time = path.steps * path.step_size
        slope = weighted_mean(time * (after @ after - before @ before) * (after @ root(path.end.momentum)))
        slope = jnp.where(jnp.isfinite(slope**2), slope, 0)

        mean_square = _MEMORY * learnt.mean_square + (1 - _MEMORY) * slope**2
        total = _MEMORY * learnt.weight + (1 - _MEMORY)
        log_length = learnt.log_length + _LEARNING_RATE * slope / (jnp.sqrt(mean_square / total) + 1e-30)
        # Only the upper limit follows the step size: early steps are tiny, and say nothing of the length.
        log_length = jnp.minimum(log_length, jnp.maximum(jnp.log(MAX_STEPS * path.step_size), learnt.log_length))
        log_average = learnt.log_average + (1 - _MEMORY) * (log_length - learnt.log_average)
        harmonic_mean = 1 / lax.pmean(1 / jnp.maximum(weight, _LEAST_ACCEPTANCE), "chains")
        return Length(log_length, log_average, mean_square, total), harmonic_mean

    def settle(self, learnt: Length) -> Length:
        # A new metric changes the size of the gradient, so its history is forgotten too.
        forgotten = np.zeros_like(learnt.weight)
        return Length(learnt.log_average, learnt.log_average, forgotten, forgotten)
