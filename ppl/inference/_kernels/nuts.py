"""The No-U-Turn sampler: multinomial, iterative, with all three U-turn tests.

Hoffman and Gelman (2014), with the sampling of Betancourt (2017, arXiv:1701.02434).

The tree is a binary counter. States are numbered in the order they are reached, the origin being 0. Row k of
a stack holds a finished span of 2ᵏ states that awaits its partner, and state n is joined to one row for each
trailing 1 in n. A join that takes in the whole tree so far completes a doubling.

Many quick coordinates can turn a trajectory before a slow one has gone anywhere. If warm-up finds such a one,
spans too short to cross it are not tested. The test can miss a span that has gone round several times, so one of 1.5
times that length counts as turned. Both rules depend on a span's size alone, so the chain stays reversible.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl._target import Point
from ppl._utils.arrays import row, with_row
from ppl.inference._kernels.hamiltonian import Phase, diverges
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select

# In standard deviations. The squared jump per step peaks at a time of 2.33, a draw lies about half a tree away,
# and a tree rounds its length up by √2 on average.
MIN_LENGTH = 3.3
MAX_LENGTH = 1.5 * MIN_LENGTH
_MAX_GAIN = 60.0  # so that weights add up in float32. A chain in its posterior gains that much once in e⁶⁰ states


class Span(NamedTuple):
    """Consecutive states, and the one drawn from them. Spans are stored flat, as one copy moves a whole one."""

    left: Array  # the momentum of the earliest in time
    right: Array
    momentum_sum: Array
    draw: Point
    draw_energy: Array
    weight: Array  # as a ratio to the origin's

    @classmethod
    def of(cls, phase: Phase, weight: Array) -> "Span":
        return cls(phase.momentum, phase.momentum, phase.momentum, phase.point, phase.energy, weight)

    def packed(self) -> Array:
        position, gradient, log_density = self.draw
        scalars = [scalar[None] for scalar in (log_density, self.draw_energy, self.weight)]
        return jnp.concatenate([self.left, self.right, self.momentum_sum, position, gradient, *scalars])

    @classmethod
    def unpacked(cls, flat: Array) -> "Span":
        left, right, momentum_sum, position, gradient = jnp.split(flat[:-3], 5)
        return cls(left, right, momentum_sum, Point(position, gradient, flat[-3]), flat[-2], flat[-1])


def turns(earlier: Span, later: Span) -> Array:
    """Whether the union turns back on itself, or either span does with the nearest state of the other."""
    tests = [
        (earlier.momentum_sum + later.momentum_sum, earlier.left, later.right),
        (earlier.momentum_sum + later.left, earlier.left, later.left),
        (later.momentum_sum + earlier.right, earlier.right, later.right),
    ]
    return jnp.stack([total * end for total, *ends in tests for end in ends]).sum(1).min() <= 0


def join(old: Span, new: Span, forward: Array, is_doubling: Array, uniform: Array) -> tuple[Span, Array]:
    """The union of two spans, and whether it turns.

    Within a subtree the draw is in proportion to weight. A doubling favours the new half, to move further.
    """
    weight = old.weight + new.weight
    take_new = uniform * jnp.where(is_doubling, old.weight, weight) < new.weight
    draw, energy = select(take_new, (new.draw, new.draw_energy), (old.draw, old.draw_energy))
    earlier, later = select(forward, (old, new), (new, old))
    union = Span(earlier.left, later.right, old.momentum_sum + new.momentum_sum, draw, energy, weight)
    return union, turns(earlier, later)


class Tree(NamedTuple):
    ends: Array  # the earliest and the latest state, packed
    latest: Array  # the span that the last state ended up in, packed; it is not yet on the stack
    level: Array  # its row
    doubling: Array  # the number of the doubling that the last state is part of
    steps: Array
    acceptance_sum: Array
    diverged: Array
    failed: Array  # by that, or by a U-turn
    start_energy: Array
    step_size: Array
    max_steps: Array
    max_energy_error: Array
    min_states: Array  # a span of fewer is not tested for a U-turn
    max_states: Array  # and one of so many counts as turned
    # One to choose the direction of each doubling, then one for the joins of each level. The final draw
    # passes through at most one join of a level, so joins of the same level can share their number.
    uniforms: Array

    @property
    def done(self) -> Array:
        return self.failed | (self.steps >= self.max_steps)

    @property
    def depth(self) -> Array:
        """The doublings completed."""
        return jnp.maximum(self.doubling, self.level)

    @property
    def forward(self) -> Array:
        """Which end is growing, or grew last."""
        return row(self.uniforms, jnp.where(self.done, self.doubling, self.depth)) < 0.5


def _pack(phase: Phase) -> Array:
    position, gradient, log_density = phase.point
    return jnp.concatenate([position, gradient, phase.momentum, log_density[None]])


def _unpack(flat: Array) -> Phase:
    position, gradient, momentum = jnp.split(flat[:-1], 3)
    return Phase(Point(position, gradient, flat[-1]), momentum)


@dataclass(frozen=True)
class NutsKernel(Kernel):
    max_depth: int

    @property
    def uniforms(self) -> int:
        return 2 * self.max_depth

    def scratch(self, point: Point) -> Array:
        return jnp.zeros((self.max_depth, 5 * len(point.position) + 3), point.position.dtype)

    def begin(self, point: Point, given: TransitionInput) -> Tree:
        origin = Phase(point, given.momentum)
        zero, count, no = jnp.zeros_like(point.log_density), jnp.int32(0), jnp.bool_(False)
        states = given.floor_width / given.step_size  # in one width
        return Tree(
            ends=jnp.tile(_pack(origin), (2, 1)),
            latest=Span.of(origin, zero + 1).packed(),
            level=count,
            doubling=count,
            steps=count,
            acceptance_sum=zero,
            diverged=no,
            failed=no,
            start_energy=origin.energy,
            step_size=given.step_size,
            max_steps=jnp.minimum(given.max_steps, 2**self.max_depth - 1),
            max_energy_error=zero + given.max_energy_error,
            min_states=MIN_LENGTH * states,
            max_states=jnp.where(given.floor_width > 0, MAX_LENGTH * states, jnp.inf),
            uniforms=given.uniforms,
        )

    def departure(self, tree: Tree) -> tuple[Phase, Array]:
        forward = tree.forward
        return _unpack(row(tree.ends, forward.astype(jnp.int32))), jnp.where(forward, 1, -1) * tree.step_size

    def arrive(self, tree: Tree, stack: Array, phase: Phase) -> tuple[Tree, Array]:
        stack = with_row(stack, tree.level, tree.latest)
        number, energy, depth, forward = tree.steps + 1, phase.energy, tree.depth, tree.forward
        diverged = diverges(tree.start_energy, energy, tree.max_energy_error)
        weight = jnp.where(diverged, 0, jnp.exp(jnp.minimum(tree.start_energy - energy, _MAX_GAIN)))

        def has_partner(state: tuple[Array, Array, Array]) -> Array:
            level, _, failed = state
            return ((number >> level) & 1 == 1) & ~failed

        def join_partner(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            level, span, _ = state
            old, uniform = Span.unpacked(row(stack, level)), row(tree.uniforms, self.max_depth + level)
            union, turned = join(old, Span.unpacked(span), forward, level == depth, uniform)
            return (
                level + 1,
                union.packed(),
                (turned & (2 << level >= tree.min_states)) | (2 << level >= tree.max_states),
            )

        leaf = jnp.int32(0), Span.of(phase, weight).packed(), diverged
        level, latest, failed = lax.while_loop(has_partner, join_partner, leaf)
        return tree._replace(
            ends=with_row(tree.ends, forward.astype(jnp.int32), _pack(phase)),
            latest=latest,
            level=level,
            doubling=depth,
            steps=number,
            acceptance_sum=tree.acceptance_sum + jnp.minimum(weight, 1),
            diverged=diverged,
            failed=failed,
        ), stack

    def finish(self, tree: Tree, stack: Array) -> tuple[Point, Info]:
        # A subtree that failed within is discarded whole, which leaves the tree as the stack last held it.
        whole = Span.unpacked(lax.select(tree.level > tree.doubling, tree.latest, row(stack, tree.depth)))
        return whole.draw, Info(
            energy=whole.draw_energy,
            acceptance_rate=tree.acceptance_sum / tree.steps,
            step_size=tree.step_size,
            n_steps=tree.steps,
            tree_depth=tree.depth,
            diverging=tree.diverged,
            reached_max_treedepth=~tree.failed,
        )
