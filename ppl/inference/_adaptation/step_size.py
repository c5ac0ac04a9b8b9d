"""Dual averaging of the step size (Hoffman and Gelman 2014, section 3.2)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._utils.arrays import Numeric, Tensor

_DAMPING = 10  # t₀, as in the paper
_LOG_LIMIT = 60  # keeps a step size within float32


class StepSize(NamedTuple):
    """A chain's step size, and the state of its adaptation."""

    size: Tensor
    log_average: Tensor  # the estimate to keep
    log_start: Tensor  # μ, which the iterates are drawn towards
    shortfall: Tensor  # the sum of target − acceptance
    updates: Tensor

    @classmethod
    def starting_at(cls, size: np.ndarray) -> "StepSize":
        return cls(size, np.log(size), np.log(size), np.zeros_like(size), np.zeros_like(size))

    def updated(self, shortfall: Array, gain: Numeric, largest: Numeric = np.inf) -> "StepSize":
        """The state after one more transition, whose acceptance rate fell short of the target by `shortfall`.

        `gain` is 1/γ: large to find the scale quickly, small to settle. The size never exceeds `largest`. At that size
        a surplus of acceptance is forgotten, or the step would be slow to shrink again.
        """
        count = self.updates + 1
        root = jnp.sqrt(count)
        rate = gain * root / (count + _DAMPING)
        total = jnp.maximum(self.shortfall + shortfall, (self.log_start - jnp.log(largest)) / rate)
        log_size = jnp.clip(self.log_start - rate * total, -_LOG_LIMIT, _LOG_LIMIT)
        log_average = self.log_average + (log_size - self.log_average) / (root * jnp.sqrt(root))  # κ = ¾
        return StepSize(jnp.exp(log_size), log_average, self.log_start, total, count)
