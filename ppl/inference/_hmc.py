"""Hamiltonian Monte Carlo with a Metropolis correction (Duane et al. 1987; Neal 2011)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl._errors import ModelError, whole_number
from ppl.ad import Backend
from ppl.inference._hamiltonian import Phase, Point, diverges
from ppl.inference._kernel import Info, Kernel, Sampler, Setting, check_length, select

MAX_STEPS = 1023
# Jittered to between 1 and 3, which on a whitened normal decorrelates both a coordinate and its square.
DEFAULT_LENGTH = 2.0


@dataclass(frozen=True, kw_only=True)
class HMC(Sampler):
    """HMC with `num_steps` leapfrog steps, or else a `trajectory_length` jittered by ±50%.

    Lengths are in the units of the metric, in which the posterior has standard deviations near 1, and the
    default suits the widest of them. With `num_steps` a tuned step size is jittered by ±20% instead, so that no
    direction comes back to where it started every time. The other settings are those of `NUTS`.
    """

    num_steps: int | None = None
    trajectory_length: float | None = None
    target_accept: float = 0.8
    metric: str = "auto"
    step_size: float | None = None
    ad: Backend | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_length("HMC: trajectory_length", self.trajectory_length)
        if self.num_steps is not None:
            if whole_number("HMC: num_steps", self.num_steps, 1) > 2**24:
                raise ModelError(f"HMC: num_steps must be at most {2**24:,}, not {self.num_steps}")
            if self.trajectory_length is not None:
                raise ModelError("HMC: give num_steps or trajectory_length, not both")

    @property
    def _kernel(self) -> Kernel:
        if self.num_steps is not None:
            return FixedSteps(int(self.num_steps), jitter=0.2 if self.step_size is None else 0.0)
        return JitteredLength(None if self.trajectory_length is None else float(self.trajectory_length))


class Path(NamedTuple):
    origin: Phase
    end: Phase
    step_size: Array
    steps: Array
    planned: Array
    cut_short: Array
    uniform: Array
    diverged: Array
    done: Array


class HmcKernel(Kernel):
    """A subclass plans the path."""

    @property
    def uniforms(self) -> int:
        return 2

    def plan(self, setting: Setting, jitter: Array) -> tuple[Array, Array, Array | int]:
        """The step size, the number of steps wanted, and the most allowed."""
        raise NotImplementedError

    def begin(self, point: Point, setting: Setting) -> Path:
        step_size, wanted, limit = self.plan(setting, setting.uniforms[1])
        origin, planned, no = Phase(point, setting.momentum), jnp.clip(wanted, 1, limit), jnp.bool_(False)
        return Path(
            origin,
            origin,
            step_size,
            jnp.int32(0),
            planned.astype(jnp.int32),
            wanted > limit,
            setting.uniforms[0],
            no,
            no,
        )

    def departure(self, path: Path) -> tuple[Phase, Array]:
        return path.end, path.step_size

    def arrive(self, path: Path, scratch: tuple[()], phase: Phase) -> tuple[Path, tuple[()]]:
        steps, diverged = path.steps + 1, diverges(path.origin.energy, phase.energy)
        return path._replace(
            end=phase, steps=steps, diverged=diverged, done=diverged | (steps >= path.planned)
        ), scratch

    def finish(self, path: Path, scratch: tuple[()]) -> tuple[Point, Info]:
        acceptance = jnp.where(path.diverged, 0, jnp.exp(jnp.minimum(path.origin.energy - path.end.energy, 0)))
        drawn = select(path.uniform < acceptance, path.end, path.origin)
        return drawn.point, Info(drawn.energy, acceptance, path.step_size, path.steps, 0, path.diverged, path.cut_short)


def steps_for(length: Array, setting: Setting) -> tuple[Array, Array, Array]:
    return setting.step_size, jnp.ceil(length / setting.step_size), jnp.minimum(setting.max_steps, MAX_STEPS)


@dataclass(frozen=True)
class FixedSteps(HmcKernel):
    count: int
    jitter: float

    def plan(self, setting: Setting, jitter: Array) -> tuple[Array, Array, int]:
        return setting.step_size * (1 + self.jitter * (2 * jitter - 1)), jnp.int32(self.count), self.count


@dataclass(frozen=True)
class JitteredLength(HmcKernel):
    length: float | None

    def plan(self, setting: Setting, jitter: Array) -> tuple[Array, Array, Array]:
        length = self.length or DEFAULT_LENGTH * jnp.maximum(setting.slow_width, 1)
        return steps_for(length * (0.5 + jitter), setting)
