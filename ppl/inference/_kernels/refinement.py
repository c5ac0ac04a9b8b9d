"""NUTS whose steps adapt within a trajectory: WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu 2025, arXiv:2506.18746).

Each step of the tree is made of 4ˡ leapfrog steps, with the least l that changes the energy by at most δ. That is
reversible only if no smaller l would do for the way back, so those are tried too. If one would, the state has no weight
and the subtree is given up, as after a U-turn.

Two things differ from the paper, both because a chain sticks where its steps are often given up. The levels are 4
apart, not 2, so there are fewer to disagree; and each transition shrinks its step by a random factor of up to 4.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl._target import Point
from ppl.inference._kernels.hamiltonian import CorrelationRoot, Phase
from ppl.inference._kernels.kernel import Info, Leapfrog, TransitionInput, select
from ppl.inference._kernels.nuts import NutsKernel, Tree

TOLERANCE = 2.0  # δ
MAX_LEVEL = 4
_JITTER = 4.0


class Search(NamedTuple):
    end: Phase
    level: Array  # of the next attempt
    is_back: Array  # whether `end` is found, and the attempts are now from there
    is_reversible: Array
    done: Array
    gradients: Array


def refined_step(leapfrog: Leapfrog, start: Phase, step: Array) -> Search:
    def attempt(search: Search) -> Search:
        origin, count = select(search.is_back, search.end, start), 1 << (2 * search.level)
        size = jnp.where(search.is_back, -step, step) / count
        end = lax.fori_loop(0, count, lambda _, phase: leapfrog(phase, size), origin)
        is_accurate = jnp.abs(end.energy - origin.energy) <= TOLERANCE
        is_back = search.is_back | is_accurate | (search.level == MAX_LEVEL)
        level, is_reversible = (
            search.level + jnp.where(is_back, -1, 1).astype(jnp.int32),
            ~(search.is_back & is_accurate),
        )
        end, done = select(search.is_back, search.end, end), (level < 0) | ~is_reversible
        return Search(end, level, is_back, is_reversible, done, search.gradients + count)

    no, zero = jnp.bool_(False), jnp.int32(0)
    return lax.while_loop(lambda search: ~search.done, attempt, Search(start, zero, no, ~no, no, zero))


class RefinedTree(NamedTuple):
    tree: Tree
    step_size: Array  # before its jitter
    gradients: Array
    refined: Array  # how many of its steps were
    is_reversible: Array

    @property
    def done(self) -> Array:
        return self.tree.done


@dataclass(frozen=True)
class RefinedNutsKernel(NutsKernel):
    @property
    def uniforms(self) -> int:
        return super().uniforms + 1

    def begin(self, point: Point, given: TransitionInput) -> RefinedTree:  # type: ignore[override]
        tree = super().begin(point, given._replace(step_size=given.step_size * _JITTER ** -given.uniforms[-1]))
        return RefinedTree(tree, given.step_size, jnp.int32(0), jnp.int32(0), jnp.bool_(True))

    def departure(self, state: RefinedTree) -> tuple[Phase, Array]:  # type: ignore[override]
        return super().departure(state.tree)

    def advance(self, state: RefinedTree, stack: Array, leapfrog: Leapfrog) -> tuple[RefinedTree, Array]:
        found = refined_step(leapfrog, *self.departure(state))
        point = found.end.point._replace(
            log_density=jnp.where(found.is_reversible, found.end.point.log_density, -jnp.inf)
        )
        tree, stack = self.arrive(state.tree, stack, found.end._replace(point=point))
        counts = state.gradients + found.gradients, state.refined + (found.gradients > 1)
        return RefinedTree(tree, state.step_size, *counts, found.is_reversible), stack

    def finish(self, state: RefinedTree, stack: Array) -> tuple[Point, Info]:  # type: ignore[override]
        point, info = super().finish(state.tree, stack)
        return point, info._replace(
            step_size=state.step_size, n_steps=state.gradients, diverging=info.diverging & state.is_reversible
        )

    def learn(
        self, learnt: tuple[()], state: RefinedTree, info: Info, scale: Array, root: CorrelationRoot
    ) -> tuple[tuple[()], Array]:
        # Refining keeps the acceptance high at any step size, so a step that needed it counts against that size.
        return learnt, info.acceptance_rate * (1 - state.refined / state.tree.steps) * state.is_reversible
