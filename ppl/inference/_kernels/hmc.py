"""Hamiltonian Monte Carlo with a Metropolis correction (Duane et al. 1987; Neal 2011)."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl._target import Point
from ppl.inference._kernels.hamiltonian import Phase, diverges
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select

MAX_STEPS = 1023  # as many as NUTS takes by default
# A length, jittered to between 1 and 3, which on a whitened normal decorrelates both a coordinate and its square.
DEFAULT_LENGTH = 2.0
# About a quarter of a turn, after which a normal's draw and its square are both independent of the last.
_QUARTER_TURN = 1.7
# The share by which it varies either way. At a half, the squares keep enough of the last draw that among thousands
# of elements some R-hat passes 1.01 by chance.
_TURN_JITTER = 0.4


class Itinerary(NamedTuple):
    """The steps that a path is to take."""

    step_size: Array
    wanted: Array  # the number of steps
    allowed: Array | int  # and the limit on it


class HmcPath(NamedTuple):
    """A trajectory of a length that is known at its start."""

    origin: Phase
    end: Phase
    step_size: Array
    steps: Array  # taken so far
    planned: Array
    is_cut_short: Array  # by the limit on steps
    uniform: Array  # for the accept step
    diverged: Array
    done: Array


class HmcKernel(Kernel):
    """Follow a path to its end, and accept that by the change in energy. A subclass plans the path."""

    in_lockstep: ClassVar[bool] = False  # whether all chains must end together, so that even a divergence waits

    @property
    def uniforms(self) -> int:
        return 2

    def plan(self, given: TransitionInput, jitter: Array) -> Itinerary:
        """The steps of a transition. `jitter` is a uniform number."""
        raise NotImplementedError

    def begin(self, origin: Phase, given: TransitionInput) -> HmcPath:
        step_size, wanted, allowed = self.plan(given, given.uniforms[1])
        return HmcPath(
            origin=origin,
            end=origin,
            step_size=step_size,
            steps=jnp.int32(0),
            planned=jnp.clip(wanted, 1, allowed).astype(jnp.int32),
            is_cut_short=wanted > allowed,
            uniform=given.uniforms[0],
            diverged=jnp.bool_(False),
            done=jnp.bool_(False),
        )

    def departure(self, path: HmcPath) -> tuple[Phase, Array]:
        return path.end, path.step_size

    def arrive(self, path: HmcPath, scratch: tuple[()], phase: Phase) -> tuple[HmcPath, tuple[()]]:
        steps = path.steps + 1
        diverged = diverges(path.origin.energy, phase.energy)
        done = steps >= path.planned
        if self.in_lockstep:
            phase = select(path.diverged, path.end, phase)
            diverged |= path.diverged
        else:
            done |= diverged
        return path._replace(end=phase, steps=steps, diverged=diverged, done=done), scratch

    def finish(self, path: HmcPath, scratch: tuple[()]) -> tuple[Point, Info]:
        log_ratio = jnp.minimum(path.origin.energy - path.end.energy, 0)
        acceptance = jnp.where(path.diverged, 0, jnp.exp(log_ratio))
        drawn = select(path.uniform < acceptance, path.end, path.origin)
        return drawn.point, Info(
            energy=drawn.energy,
            acceptance_rate=acceptance,
            step_size=path.step_size,
            n_steps=path.steps,
            tree_depth=jnp.int32(0),
            diverging=path.diverged,
            reached_max_treedepth=path.is_cut_short,
        )


def steps_for(length: Array, given: TransitionInput) -> Itinerary:
    """Steps of the given size, enough to cover a length."""
    return Itinerary(given.step_size, jnp.ceil(length / given.step_size), jnp.minimum(given.max_steps, MAX_STEPS))


@dataclass(frozen=True)
class FixedSteps(HmcKernel):
    """`count` steps, whose size varies between transitions by up to the share `jitter` either way."""

    count: int
    jitter: float

    def plan(self, given: TransitionInput, jitter: Array) -> Itinerary:
        factor = 1 + self.jitter * (2 * jitter - 1)
        return Itinerary(given.step_size * factor, jnp.int32(self.count), self.count)


@dataclass(frozen=True)
class JitteredLength(HmcKernel):
    """A length that varies by half either way. The default grows with the widest coordinate that mixes slowly."""

    length: float | None

    def plan(self, given: TransitionInput, jitter: Array) -> Itinerary:
        length = self.length or DEFAULT_LENGTH * jnp.maximum(given.floor_width, 1)
        return steps_for(length * (0.5 + jitter), given)


@dataclass(frozen=True)
class QuarterTurn(HmcKernel):
    """What takes the place of NUTS in a posterior that is nearly normal.

    Its steps are so long that rounding their number up would overshoot, so they are shortened to fit the length.
    """

    def plan(self, given: TransitionInput, jitter: Array) -> Itinerary:
        length = _QUARTER_TURN * (1 + _TURN_JITTER * (2 * jitter - 1))
        itinerary = steps_for(length, given)
        return itinerary._replace(step_size=length / itinerary.wanted)
