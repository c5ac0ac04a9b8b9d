"""The No-U-Turn sampler: multinomial, iterative, with all three U-turn tests.

Hoffman and Gelman (2014), with the sampling of Betancourt (2017, arXiv:1701.02434).

The tree is a binary counter. States are numbered in the order they are reached, the origin being 0. Row k of
a stack holds a finished span of 2ᵏ states that awaits its partner, and state n is joined to one row for each
trailing 1 in n. A join that takes in the whole tree so far completes a doubling.

Many quick coordinates can turn a trajectory before a slow one has gone anywhere. If warm-up finds a slow coordinate,
it gives that coordinate's spread as `floor_width`, and spans too short to cross it are not tested for a U-turn. The
test can miss a span that has gone round several times, so a span of 1.5 times that length counts as turned. Both rules
depend on a span's size alone, so the chain stays reversible.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._target import Point
from ppl._utils.arrays import row, with_row
from ppl.inference._kernels.hamiltonian import Phase, diverges
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select

# Lengths of a span, in units of `floor_width`. The squared jump per step peaks at a time of 2.33, a draw lies about
# half a tree away, and a tree rounds its length up by √2 on average: 2.33 × 2 / √2 = 3.3.
MIN_LENGTH = 3.3
MAX_LENGTH = 1.5 * MIN_LENGTH
_MAX_GAIN = 60.0  # caps a log weight, so that sums fit in float32. In the posterior, one state in e⁶⁰ exceeds it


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
        """One vector, of five arrays as long as a position and then three scalars."""
        position, gradient, log_density = self.draw
        scalars = [scalar[None] for scalar in (log_density, self.draw_energy, self.weight)]
        return jnp.concatenate([self.left, self.right, self.momentum_sum, position, gradient, *scalars])

    @classmethod
    def unpacked(cls, flat: Array) -> "Span":
        left, right, momentum_sum, position, gradient = jnp.split(flat[:-3], 5)
        return cls(left, right, momentum_sum, Point(position, gradient, flat[-3]), flat[-2], flat[-1])


def turns(earlier: Span, later: Span) -> Array:
    """Whether the union turns back on itself, or either span does with the nearest state of the other."""
    sums_and_ends = [
        (earlier.momentum_sum + later.momentum_sum, earlier.left, later.right),
        (earlier.momentum_sum + later.left, earlier.left, later.left),
        (later.momentum_sum + earlier.right, earlier.right, later.right),
    ]
    products = [total * end for total, *ends in sums_and_ends for end in ends]
    return jnp.stack(products).sum(1).min() <= 0


class NutsTree(NamedTuple):
    """A trajectory of NUTS, but for the spans that are on its stack."""

    ends: Array  # the earliest and the latest state, packed
    latest: Array  # the span that the last state ended up in, packed; it is not yet on the stack
    level: Array  # that span's row in the stack
    doubling: Array  # the number of the doubling that the last state is part of
    steps: Array
    acceptance_sum: Array
    diverged: Array
    failed: Array  # by a divergence, a U-turn, or a span of `max_states`
    start_energy: Array
    step_size: Array
    max_steps: Array
    max_energy_error: Array
    min_states: Array  # a span of fewer states is not tested for a U-turn
    max_states: Array  # a span of this many states counts as turned
    # One to choose the direction of each doubling, then one for the joins of each level. The final draw
    # passes through at most one join of a level, so joins of the same level can share their uniform.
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
        """Whether the end that is growing, or that grew last, is the later one in time."""
        doubling = jnp.where(self.done, self.doubling, self.depth)
        return row(self.uniforms, doubling) < 0.5

    def has_partner(self, level: Array) -> Array:
        """Whether the stack's row `level` holds a span that awaits a partner: that bit of the next state's number."""
        return ((self.steps + 1) >> level) & 1 == 1


def _pack(phase: Phase) -> Array:
    position, gradient, log_density = phase.point
    return jnp.concatenate([position, gradient, phase.momentum, phase.offset, log_density[None]])


def _unpack(flat: Array, dim: int) -> Phase:
    position, gradient, momentum, offset = jnp.split(flat[:-1], [dim, 2 * dim, 3 * dim])
    return Phase(Point(position, gradient, flat[-1]), momentum, offset)


class Join(NamedTuple):
    """The union of two spans."""

    union: Span
    takes_new: Array  # whether its draw is the newer span's
    failed: Array  # by a U-turn, or by its length


class Joined(NamedTuple):
    """A new state, with the spans that it has been joined to so far."""

    level: Array
    span: Array  # packed
    failed: Array


@dataclass(frozen=True)
class NutsKernel(Kernel):
    """NUTS with at most 2 to the power `max_depth` states. Its scratch is the stack of spans."""

    max_depth: int
    is_vectorised: bool = False

    @property
    def uniforms(self) -> int:
        return 2 * self.max_depth

    def for_vectorised_chains(self) -> "NutsKernel":
        return replace(self, is_vectorised=True)

    def scratch(self, point: Point) -> Array:
        return jnp.zeros((self.max_depth, 5 * len(point.position) + 3), point.position.dtype)

    def begin(self, origin: Phase, given: TransitionInput) -> NutsTree:
        zero = jnp.zeros_like(origin.point.log_density)
        states_in_a_width = given.floor_width / given.step_size
        return NutsTree(
            ends=jnp.tile(_pack(origin), (2, 1)),
            latest=Span.of(origin, zero + 1).packed(),
            level=jnp.int32(0),
            doubling=jnp.int32(0),
            steps=jnp.int32(0),
            acceptance_sum=zero,
            diverged=jnp.bool_(False),
            failed=jnp.bool_(False),
            start_energy=origin.energy,
            step_size=given.step_size,
            max_steps=jnp.minimum(given.max_steps, 2**self.max_depth - 1),
            max_energy_error=zero + given.max_energy_error,
            min_states=MIN_LENGTH * states_in_a_width,
            max_states=jnp.where(given.floor_width > 0, MAX_LENGTH * states_in_a_width, jnp.inf),
            uniforms=given.uniforms,
        )

    def departure(self, tree: NutsTree) -> tuple[Phase, Array]:
        forward = tree.forward
        end = _unpack(row(tree.ends, forward.astype(jnp.int32)), dim=len(tree.latest) // 5)
        return end, jnp.where(forward, 1, -1) * tree.step_size

    def arrive(self, tree: NutsTree, stack: Array, phase: Phase) -> tuple[NutsTree, Array]:
        """Add a new state to the tree, and join it to each span on the stack that it completes."""
        stack = with_row(stack, tree.level, tree.latest)
        energy = phase.energy
        diverged = diverges(tree.start_energy, energy, tree.max_energy_error)
        weight = jnp.where(diverged, 0, jnp.exp(jnp.minimum(tree.start_energy - energy, _MAX_GAIN)))
        leaf = Joined(jnp.int32(0), Span.of(phase, weight).packed(), diverged)
        join_all = self._join_at_once if self.is_vectorised else self._join_in_turn
        joined = join_all(tree, stack, leaf)
        tree = tree._replace(
            ends=with_row(tree.ends, tree.forward.astype(jnp.int32), _pack(phase)),
            latest=joined.span,
            level=joined.level,
            doubling=tree.depth,
            steps=tree.steps + 1,
            acceptance_sum=tree.acceptance_sum + jnp.minimum(weight, 1),
            diverged=diverged,
            failed=joined.failed,
        )
        return tree, stack

    def finish(self, tree: NutsTree, stack: Array) -> tuple[Point, Info]:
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

    def _joiner(self, tree: NutsTree) -> Callable[[Array, Span, Span], Join]:
        """A function that joins two spans of a level.

        Within a subtree the draw is in proportion to weight. A doubling favours the new half, to move further.
        """
        forward = tree.forward
        depth = tree.depth

        def join(level: Array, old: Span, new: Span) -> Join:
            weight = old.weight + new.weight
            uniform = row(tree.uniforms, self.max_depth + level)
            takes_new = uniform * jnp.where(level == depth, old.weight, weight) < new.weight
            draw, energy = select(takes_new, (new.draw, new.draw_energy), (old.draw, old.draw_energy))
            earlier, later = select(forward, (old, new), (new, old))
            union = Span(earlier.left, later.right, old.momentum_sum + new.momentum_sum, draw, energy, weight)
            states = 2 << level
            failed = (turns(earlier, later) & (states >= tree.min_states)) | (states >= tree.max_states)
            return Join(union, takes_new, failed)

        return join

    def _join_in_turn(self, tree: NutsTree, stack: Array, leaf: Joined) -> Joined:
        """Join a new state to its partners, one after another. There is one on average."""
        join = self._joiner(tree)

        def goes_on(now: Joined) -> Array:
            return tree.has_partner(now.level) & ~now.failed

        def with_partner(now: Joined) -> Joined:
            union, _, failed = join(now.level, Span.unpacked(row(stack, now.level)), Span.unpacked(now.span))
            return Joined(now.level + 1, union.packed(), failed)

        return lax.while_loop(goes_on, with_partner, leaf)

    def _join_at_once(self, tree: NutsTree, stack: Array, leaf: Joined) -> Joined:
        """What `_join_in_turn` gives, with every level's join tried side by side, since loops stall an accelerator.

        The span that would meet row k is the new state with all the rows below k, so running sums give it.
        """
        levels = jnp.arange(self.max_depth, dtype=jnp.int32)
        is_below = levels < levels[:, None]
        olds = jax.vmap(Span.unpacked)(stack)
        state = Span.unpacked(leaf.span)

        def meeting(level: Array, is_below: Array) -> Span:
            """The span that would meet this row, but for its draw, which is chosen afterwards."""
            far = Span.unpacked(jnp.where(level > 0, row(stack, jnp.maximum(level - 1, 0)), leaf.span))
            return state._replace(
                left=jnp.where(tree.forward, far.left, state.left),
                right=jnp.where(tree.forward, state.right, far.right),
                momentum_sum=state.momentum_sum + jnp.sum(olds.momentum_sum, 0, where=is_below[:, None]),
                weight=state.weight + jnp.sum(olds.weight, where=is_below),
            )

        joins = jax.vmap(self._joiner(tree))(levels, olds, jax.vmap(meeting)(levels, is_below))
        follows_failure = leaf.failed | (is_below & joins.failed).any(1)
        level = jnp.min(levels, where=follows_failure | ~tree.has_partner(levels), initial=self.max_depth)
        last = jax.tree.map(lambda part: row(part, jnp.maximum(level - 1, 0)), joins)
        # The draw is from the highest row whose join kept its own, or else is the new state.
        source = jnp.max(levels, where=(levels < level) & ~joins.takes_new, initial=-1)
        drawn = Span.unpacked(jnp.where(source >= 0, row(stack, jnp.maximum(source, 0)), leaf.span))
        union = last.union._replace(draw=drawn.draw, draw_energy=drawn.draw_energy)
        return select(level > 0, Joined(level, union.packed(), last.failed), leaf)
