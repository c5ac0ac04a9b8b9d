"""A block: so many transitions of some chains, as one pure function. Everything that changes is an argument.

A sampler supplies a `Transition`, which moves one chain to its next draw. A layout is a way to run that for many
chains: in turn, as one vector, or in Python. A page holds the random numbers of a fixed count of transitions.
A pytree is packed when its leaves are joined into one vector, so that a call has few arguments.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._utils.arrays import PyTree, row, with_row
from ppl.inference._kernels.kernel import select
from ppl.inference._packing import Packing, joined


class Noise(NamedTuple):
    """The random numbers of one transition; or, with leading axes, of a page of transitions for each chain.

    Pages start at multiples of their length, and a block lies within one.
    """

    normals: Array
    uniforms: Array


class Orders(NamedTuple):
    """What the host decides for a block, the same for every chain."""

    first: Array  # the number of the first transition
    length: Array
    control: PyTree  # the engine's own settings


class Transition:
    """One transition of one chain: `begin`, then `step` until the trajectory is `done`, then `finish`.

    It is cut so that vectorised chains need not wait for each other. `control` is shared by the chains, `chain` is one
    chain's own state, and `data` holds the large arrays that never change.
    """

    def scratch(self, chain: PyTree) -> PyTree:
        """Working memory, whose contents need not outlive a transition."""
        return ()

    def begin(self, control: PyTree, chain: PyTree, noise: Noise, number: Array) -> PyTree:
        """A trajectory, which is any pytree with a flag `done`. `number` counts the transitions before this one."""
        raise NotImplementedError

    def step(self, data: PyTree, control: PyTree, chain: PyTree, trajectory: PyTree, scratch: PyTree) -> PyTree:
        """The trajectory and the scratch, one step on."""
        raise NotImplementedError

    def finish(self, data: PyTree, control: PyTree, chain: PyTree, trajectory: PyTree, scratch: PyTree) -> PyTree:
        """The chain's new state, and its draw: a pytree of what the host is to know of this transition."""
        raise NotImplementedError


class _Drawn(NamedTuple):
    """The trajectory of a transition that takes no steps."""

    noise: Noise
    done: Array


class SingleMove(Transition):
    """A transition that is all one step, as a sweep of Gibbs is. A subclass writes `move`."""

    def move(self, data: PyTree, control: PyTree, chain: PyTree, noise: Noise) -> tuple[PyTree, PyTree]:
        """The chain's new state, and its draw."""
        raise NotImplementedError

    def begin(self, control: PyTree, chain: PyTree, noise: Noise, number: Array) -> _Drawn:
        return _Drawn(noise, jnp.bool_(True))

    def step(self, data: PyTree, control: PyTree, chain: PyTree, trajectory: _Drawn, scratch: PyTree) -> PyTree:
        return trajectory, scratch

    def finish(self, data: PyTree, control: PyTree, chain: PyTree, trajectory: _Drawn, scratch: PyTree) -> PyTree:
        return self.move(data, control, chain, trajectory.noise)


class Stride(NamedTuple):
    """A vectorised chain between two steps."""

    transitions: Array  # finished in this block
    chain: PyTree
    trajectory: PyTree
    scratch: PyTree
    rows: Array


class _Turn(NamedTuple):
    """Chains that run in turn, between two transitions."""

    transitions: Array  # finished in this block, by all of them together
    chains: Array  # packed
    scratch: PyTree
    rows: Array


@dataclass(frozen=True)
class Block:
    """The layouts of a transition: `in_turn`, `vectorised` and `in_python`.

    Each returns the chains' new states, and a table of packed draws by chain and transition. The table has room for a
    whole page, and its rows past the block's length are zeros.
    """

    transition: Transition
    width: int  # of a draw, packed

    def in_turn(
        self, packings: tuple[Packing, Packing], data: PyTree, orders: Array, chains: Array, noise: Noise, count: Array
    ) -> tuple[Array, Array]:
        """Run the block for the first `count` of some packed chains, one after another, which saves a call for each.

        `packings` unpack the orders and one chain. Each loop unpacks those for itself, so that XLA fuses the slices
        with what reads them.
        """
        order_packing, chain_packing = packings
        unpacked_orders = order_packing.unpacker(orders)

        def one_transition(now: _Turn) -> _Turn:
            own_orders = unpacked_orders()
            # One counter runs through all the transitions of the first chain, then of the second, and so on.
            chain_number = lax.div(now.transitions, own_orders.length)
            index = lax.rem(now.transitions, own_orders.length)
            packed = row(now.chains, chain_number)
            chain = chain_packing.unpack(packed)
            page = Noise(*(row(pages, chain_number) for pages in noise))

            def step(state: PyTree) -> PyTree:
                return self.transition.step(data, unpacked_orders().control, chain_packing.unpack(packed), *state)

            start = self._begin(own_orders, chain, page, index)
            trajectory, scratch = lax.while_loop(lambda state: ~state[0].done, step, (start, now.scratch))
            chain, draw = self.transition.finish(data, own_orders.control, chain, trajectory, scratch)
            new_row = _as_row(draw, now.rows)[None, None]
            place = chain_number, index, jnp.int32(0)
            rows = lax.dynamic_update_slice(now.rows, new_row, place, allow_negative_indices=False)
            chains = with_row(now.chains, chain_number, chain_packing.pack_traced(chain))
            return _Turn(now.transitions + 1, chains, scratch, rows)

        def goes_on(now: _Turn) -> Array:
            return now.transitions < count * unpacked_orders().length

        scratch = self.transition.scratch(chain_packing.unpack(chains[0]))
        end = lax.while_loop(goes_on, one_transition, _Turn(jnp.int32(0), chains, scratch, self._empty_rows(noise)))
        return end.chains, end.rows

    def vectorised(self, data: PyTree, orders: Orders, chains: PyTree, noise: Noise) -> tuple[PyTree, Array]:
        """Chains that step together in one loop. Each starts a transition as soon as its last one ends."""
        strides = jax.vmap(partial(self.stride, data, orders), axis_name="chains")
        end = lax.while_loop(
            lambda now: (now.transitions < orders.length).any(),
            lambda now: strides(now, noise),
            jax.vmap(partial(self.first_stride, orders))(chains, noise),
        )
        return end.chain, end.rows

    def first_stride(self, orders: Orders, chain: PyTree, noise: Noise) -> Stride:
        """One chain at the start of a block."""
        trajectory = self._begin(orders, chain, noise, jnp.int32(0))
        return Stride(jnp.int32(0), chain, trajectory, self.transition.scratch(chain), self._empty_rows(noise))

    def stride(self, data: PyTree, orders: Orders, now: Stride, noise: Noise) -> Stride:
        """One step of one chain, and the start of its next transition if the step ends this one."""
        trajectory, scratch = self.transition.step(data, orders.control, now.chain, now.trajectory, now.scratch)
        finished, draw = self.transition.finish(data, orders.control, now.chain, trajectory, scratch)
        # A chain that has made all the block's transitions goes on stepping, but nothing of that is kept.
        is_kept = trajectory.done & (now.transitions < orders.length)
        chain = select(is_kept, finished, now.chain)
        place = jnp.where(is_kept, now.transitions, len(now.rows))  # a row beyond the last is dropped
        rows = now.rows.at[place].set(_as_row(draw, now.rows), mode="drop")
        transitions = now.transitions + is_kept
        following = self._begin(orders, chain, noise, transitions)
        return Stride(transitions, chain, select(trajectory.done, following, trajectory), scratch, rows)

    def in_python(self, data: PyTree, orders: Orders, chains: PyTree, noise: Noise) -> tuple[PyTree, Array]:
        """One chain, with the loops in Python, for a model that cannot be compiled."""
        chain, page = jax.device_put(jax.tree.map(lambda part: part[0], (chains, noise)))
        control = jax.device_put(orders.control)
        scratch = self.transition.scratch(chain)
        rows = self._empty_rows(page)
        for index in map(jnp.int32, range(orders.length)):
            trajectory = self._begin(orders._replace(control=control), chain, page, index)
            while not trajectory.done:
                trajectory, scratch = self.transition.step(data, control, chain, trajectory, scratch)
            chain, draw = self.transition.finish(data, control, chain, trajectory, scratch)
            rows = _with_draw(rows, index, draw)
        return jax.tree.map(lambda part: part[None], (chain, rows))

    def _begin(self, orders: Orders, chain: PyTree, page: Noise, index: Array) -> PyTree:
        """Begin the block's transition number `index`, with that transition's row of the page of noise."""
        number = orders.first + index
        place = lax.rem(number, jnp.int32(len(page.normals)))
        noise = Noise(*(row(numbers, place) for numbers in page))
        return self.transition.begin(orders.control, chain, noise, number)

    def _empty_rows(self, noise: Noise) -> Array:
        """A table of zeros, with room for a packed draw for each transition that the noise covers."""
        return jnp.zeros((*noise.normals.shape[:-1], self.width), noise.normals.dtype)


def _as_row(draw: PyTree, rows: Array) -> Array:
    return joined(jax.tree.leaves(draw), rows.dtype)


@jax.jit
def _with_draw(rows: Array, index: Array, draw: PyTree) -> Array:
    return with_row(rows, index, _as_row(draw, rows))
