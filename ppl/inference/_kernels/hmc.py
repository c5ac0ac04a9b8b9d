"""Hamiltonian Monte Carlo with a Metropolis correction (Duane et al. 1987; Neal 2011)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl._target import Point
from ppl.inference._kernels.hamiltonian import Phase, diverges
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select

MAX_STEPS = 1023
# Jittered to between 1 and 3, which on a whitened normal decorrelates both a coordinate and its square.
DEFAULT_LENGTH = 2.0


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

    def plan(self, given: TransitionInput, jitter: Array) -> tuple[Array, Array, Array | int]:
        """The step size, the number of steps wanted, and the most allowed."""
        raise NotImplementedError

    def begin(self, point: Point, given: TransitionInput) -> Path:
        step_size, wanted, limit = self.plan(given, given.uniforms[1])
        origin, planned, no = Phase(point, given.momentum), jnp.clip(wanted, 1, limit), jnp.bool_(False)
        return Path(
            origin,
            origin,
            step_size,
            jnp.int32(0),
            planned.astype(jnp.int32),
            wanted > limit,
            given.uniforms[0],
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


def steps_for(length: Array, given: TransitionInput) -> tuple[Array, Array, Array]:
    return given.step_size, jnp.ceil(length / given.step_size), jnp.minimum(given.max_steps, MAX_STEPS)


@dataclass(frozen=True)
class FixedSteps(HmcKernel):
    count: int
    jitter: float

    def plan(self, given: TransitionInput, jitter: Array) -> tuple[Array, Array, int]:
        return given.step_size * (1 + self.jitter * (2 * jitter - 1)), jnp.int32(self.count), self.count


@dataclass(frozen=True)
class JitteredLength(HmcKernel):
    length: float | None

    def plan(self, given: TransitionInput, jitter: Array) -> tuple[Array, Array, Array]:
        length = self.length or DEFAULT_LENGTH * jnp.maximum(given.floor_width, 1)
        return steps_for(length * (0.5 + jitter), given)
