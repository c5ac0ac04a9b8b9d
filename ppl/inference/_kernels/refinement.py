"""NUTS whose steps adapt within a trajectory: WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu 2025, arXiv:2506.18746).

Each step of the tree is made of 4ˡ leapfrog steps, with the least l that changes the energy by at most δ. That is
reversible only if no smaller l would do for the way back, so those are tried too. If one would, the state has no weight
and the subtree is given up, as after a U-turn. No l is above `MAX_LEVEL`, and a step may still diverge there.

Two things differ from the paper, both because a chain sticks where its steps are often given up. The levels are 4
apart, not 2, so there are fewer to disagree; and each transition shrinks its step by a random factor of up to 4.

l is called the *level*, and the leapfrog steps are the *small steps*. An *attempt* makes one whole step at one level.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl._target import Point
from ppl.inference._kernels.hamiltonian import Dynamics, Phase, diverges
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select
from ppl.inference._kernels.nuts import NutsKernel, NutsTree

TOLERANCE = 2.0  # δ. A smaller one refines the ordinary steps of a posterior with many dimensions too
MAX_LEVEL = 4  # 256 small steps, as dear as a deep tree
_JITTER = 4.0  # the ratio between two levels


class StepSearch(NamedTuple):
    """The search for the level of one step: first outwards at rising levels, then back at each lower one."""

    origin: Phase  # of the current attempt. On the way back, this is where the step ends
    now: Phase
    size: Array  # of the whole step, signed as the current attempt goes
    level: Array
    taken: Array  # small steps of the current attempt
    is_back: Array
    is_reversible: Array
    done: Array

    @classmethod
    def starting(cls, origin: Phase, size: Array) -> "StepSearch":
        no = jnp.bool_(False)
        return cls(origin, origin, size, level=jnp.int32(0), taken=jnp.int32(0), is_back=no, is_reversible=~no, done=no)

    @property
    def small_steps(self) -> Array:
        return 1 << (2 * self.level)

    def after(self, phase: Phase) -> "StepSearch":
        """The search after a small step that ended in this phase."""
        going_on = self._replace(now=phase, taken=self.taken + 1)
        return select(going_on.taken < self.small_steps, going_on, self._next_attempt(phase))

    def _next_attempt(self, end: Phase) -> "StepSearch":
        """The search after an attempt that ended in this phase.

        An attempt is accurate if it changes the energy by at most δ. Going outwards, the first accurate attempt, or the
        one at `MAX_LEVEL`, becomes the step, and the search turns back. Going back, an accurate attempt shows that a
        lower level would do, so the step is not reversible.
        """
        is_accurate = jnp.abs(end.energy - self.origin.energy) <= TOLERANCE
        turns_back = ~self.is_back & (is_accurate | (self.level == MAX_LEVEL))
        is_back = self.is_back | turns_back
        origin = select(turns_back, end, self.origin)
        level = jnp.where(is_back, self.level - 1, self.level + 1)
        is_reversible = ~(self.is_back & is_accurate)
        size = jnp.where(turns_back, -self.size, self.size)
        has_diverged = turns_back & diverges(self.origin.energy, end.energy)  # so there is no way back to try
        done = (level < 0) | ~is_reversible | has_diverged
        return StepSearch(origin, origin, size, level, jnp.int32(0), is_back, is_reversible, done)


class RefinedTree(NamedTuple):
    """A tree of NUTS, with the search for its next step."""

    tree: NutsTree
    search: StepSearch
    step_size: Array  # before its jitter
    gradients: Array  # evaluated so far
    refined: Array  # how many of its steps were split
    is_reversible: Array  # whether its last step was reversible

    @property
    def done(self) -> Array:
        return self.tree.done


@dataclass(frozen=True)
class RefinedNutsKernel(Kernel):
    """NUTS, each of whose steps is found by a `StepSearch`."""

    nuts: NutsKernel

    @property
    def uniforms(self) -> int:
        return self.nuts.uniforms + 1

    def for_vectorised_chains(self) -> "RefinedNutsKernel":
        return replace(self, nuts=self.nuts.for_vectorised_chains())

    def scratch(self, point: Point) -> Array:
        return self.nuts.scratch(point)

    def begin(self, origin: Phase, given: TransitionInput) -> RefinedTree:
        jittered = given.step_size * _JITTER ** -given.uniforms[-1]
        tree = self.nuts.begin(origin, given._replace(step_size=jittered))
        search = StepSearch.starting(*self.nuts.departure(tree))
        return RefinedTree(tree, search, given.step_size, jnp.int32(0), jnp.int32(0), jnp.bool_(True))

    def departure(self, state: RefinedTree) -> tuple[Phase, Array]:
        return state.search.now, state.search.size / state.search.small_steps

    def arrive(self, state: RefinedTree, stack: Array, phase: Phase) -> tuple[RefinedTree, Array]:
        """Take in one small step. If that ends the search, the tree grows by the whole step."""
        search = state.search.after(phase)
        searching = state._replace(search=search, gradients=state.gradients + 1)
        end = search.origin
        log_density = jnp.where(search.is_reversible, end.point.log_density, -jnp.inf)
        end = end._replace(point=end.point._replace(log_density=log_density))
        # NUTS writes nothing of `end` to its stack, so a write in the middle of a search does no harm.
        tree, stack = self.nuts.arrive(state.tree, stack, end)
        was_split = state.search.is_back | (state.search.level > 0)
        grown = searching._replace(
            tree=tree,
            search=StepSearch.starting(*self.nuts.departure(tree)),
            refined=state.refined + was_split,
            is_reversible=search.is_reversible,
        )
        return select(search.done, grown, searching), stack

    def finish(self, state: RefinedTree, stack: Array) -> tuple[Point, Info]:
        point, info = self.nuts.finish(state.tree, stack)
        diverging = info.diverging & state.is_reversible
        return point, info._replace(step_size=state.step_size, n_steps=state.gradients, diverging=diverging)

    def learn(self, learnt: tuple[()], state: RefinedTree, info: Info, dynamics: Dynamics) -> tuple[tuple[()], Array]:
        """The statistic that tunes the step size: the acceptance times the share of steps that were not split.

        Refining keeps the acceptance high at any step size, so a step that needed it counts against that size. A
        transition that ended in an irreversible step counts as 0.
        """
        unrefined = 1 - state.refined / state.tree.steps
        return learnt, info.acceptance_rate * unrefined * state.is_reversible
