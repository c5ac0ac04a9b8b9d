"""Dual averaging of the step size (Hoffman and Gelman 2014, section 3.2)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

_DAMPING = 10  # t₀


class StepSize(NamedTuple):
    size: Any
    log_average: Any  # the estimate to keep
    log_start: Any  # μ, which the iterates are drawn towards
    shortfall: Any  # the sum of target − acceptance
    updates: Any

    @classmethod
    def starting_at(cls, size: np.ndarray) -> "StepSize":
        return cls(size, np.log(size), np.log(size), np.zeros_like(size), np.zeros_like(size))

    def updated(self, shortfall: Array, gain: Array) -> "StepSize":
        """After one more transition. `gain` is 1/γ: large to find the scale quickly, small to settle."""
        count, total = self.updates + 1, self.shortfall + shortfall
        root = jnp.sqrt(count)
        log_size = jnp.clip(self.log_start - gain * root * total / (count + _DAMPING), -60, 60)
        log_average = self.log_average + (log_size - self.log_average) / (root * jnp.sqrt(root))  # κ = ¾
        return StepSize(jnp.exp(log_size), log_average, self.log_start, total, count)
