"""The one compiled program of a run: "do n transitions". Everything that changes is an argument."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._target import Point
from ppl._utils.arrays import PyTree, row, with_row
from ppl.inference._adaptation.step_size import StepSize
from ppl.inference._kernels.hamiltonian import (
    MAX_ENERGY_ERROR,
    SMALL,
    CorrelationRoot,
    Phase,
    leapfrog,
    leaves_trust_region,
)
from ppl.inference._kernels.kernel import Info, Kernel, TransitionInput, select
from ppl.inference._packing import Packing, joined


class Chain(NamedTuple):
    point: Point
    scale: Any  # the diagonal part of the metric
    step: StepSize
    learnt: PyTree  # what the kernel tunes for itself


class Control(NamedTuple):
    """What the host decides for a block, the same for every chain."""

    first: Any  # the number of the first transition
    length: Any
    root: CorrelationRoot
    centring: PyTree
    max_steps: Any
    floor_width: Any = 0
    target_accept: Any = 0
    gain: Any = 0  # of dual averaging; 0 freezes the step size and the kernel's own tuning
    is_warmup: Any = False
    safe: Any = False  # stop at a point with a finite density and a gradient that is not
    max_energy_error: Any = MAX_ENERGY_ERROR
    is_probe: Any = False  # evaluate the model at the momentum, and record that; see `BlockProbe`


class Noise(NamedTuple):
    """A page of transitions, with a row for each. Pages start at multiples of their length, and a block lies in one."""

    momenta: Any
    uniforms: Any


class Stride(NamedTuple):
    """A chain between two leapfrog steps."""

    transitions: Array  # finished in this block
    chain: Chain
    trajectory: PyTree
    scratch: PyTree
    rows: Array


def unpacked(rows: Any, dim: int) -> tuple[Point, Info]:
    """What a block recorded, from rows of position, gradient, log density and `Info`."""
    scalars = [rows[..., column] for column in range(2 * dim, rows.shape[-1])]
    return Point(rows[..., :dim], rows[..., dim : 2 * dim], scalars[0]), Info(*scalars[1:])


def _empty_rows(noise: Noise) -> Array:
    *leading, dim = noise.momenta.shape
    return jnp.zeros((*leading, 2 * dim + 1 + len(Info._fields)), noise.momenta.dtype)


def _begin(kernel: Kernel, control: Control, chain: Chain, noise: Noise, index: Array) -> Any:
    number = control.first + index
    momentum, uniforms = (row(page, lax.rem(number, jnp.int32(len(page)))) for page in noise)
    step_size = chain.step.size.astype(momentum.dtype)
    limits = control.max_steps, control.floor_width
    given = TransitionInput(momentum, uniforms, step_size, *limits, number, chain.learnt, control.max_energy_error)
    return kernel.begin(chain.point, given)


def _finish(kernel: Kernel, control: Control, chain: Chain, trajectory: PyTree, scratch: PyTree) -> tuple[Chain, Array]:
    point, info = kernel.finish(trajectory, scratch)
    last = kernel.departure(trajectory)[0].point
    at_fault = control.safe & jnp.isfinite(last.log_density) & ~jnp.isfinite(last.gradient.sum())
    point = select(at_fault | control.is_probe, last, point)
    learnt, acceptance = kernel.learn(chain.learnt, trajectory, info, chain.scale, control.root)
    adapted = chain.step.updated(control.target_accept - acceptance, control.gain), learnt
    step, learnt = select(control.gain > 0, adapted, (chain.step, chain.learnt))
    return Chain(point, chain.scale, step, learnt), joined([*point, *info], point.position.dtype)


def _arrive(kernel: Kernel, *arguments: Any) -> Any:
    return kernel.arrive(*arguments)


def _python_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


@dataclass(frozen=True)
class Block:
    """Each way to run chains maps `(data, control, chain, noise)` to the new chain and a row for each transition."""

    kernel: Kernel
    value_and_grad: Callable[[Any, Array, Any], tuple[Array, Array]]  # of (data, x, tuning)
    compiled: bool = True
    has_trust_region: bool = False

    def _part(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # When the model cannot be compiled, the parts between its evaluations still can.
        return partial(function if self.compiled else jax.jit(function, static_argnums=0), self.kernel)

    def _step(
        self, data: PyTree, control: Control, chain: Chain, trajectory: PyTree, scratch: PyTree
    ) -> tuple[Any, Any]:
        def step(start: Phase, size: Array) -> Phase:
            def evaluate(x: Array) -> tuple[Array, Array]:
                x = lax.optimization_barrier(jnp.where(control.is_probe, start.momentum, x))
                if not self.has_trust_region:
                    value, gradient = self.value_and_grad(data, x, control.centring)
                    return lax.optimization_barrier(value), gradient  # or each reader would work it out again
                # In warm-up a wild leap is a divergence, and the model is spared it.
                is_outside = control.is_warmup & leaves_trust_region(start.point.position, x, chain.scale)
                value, gradient = self.value_and_grad(
                    data, jnp.where(is_outside, start.point.position, x), control.centring
                )
                return jnp.where(is_outside, -jnp.inf, value), gradient

            return leapfrog(evaluate, chain.scale, control.root, start, size)

        if self.compiled:
            return self.kernel.advance(trajectory, scratch, step)
        return self._part(_arrive)(trajectory, scratch, step(*self.kernel.departure(trajectory)))

    @property
    def _loop(self) -> Callable[..., Any]:
        return lax.while_loop if self.compiled else _python_loop

    def one_chain(self, data: PyTree, control: Control, chain: Chain, noise: Noise) -> tuple[Chain, Array]:
        def transition(state: tuple[Array, Chain, Any, Array]) -> tuple[Array, Chain, Any, Array]:
            index, chain, scratch, rows = state
            start = self._part(_begin)(control, chain, noise, index), scratch
            end = self._loop(lambda now: ~now[0].done, lambda now: self._step(data, control, chain, *now), start)
            chain, record = self._part(_finish)(control, chain, *end)
            return index + 1, chain, end[1], with_row(rows, index, record)

        start = jnp.int32(0), chain, self.kernel.scratch(chain.point), _empty_rows(noise)
        _, chain, _, rows = self._loop(lambda state: state[0] < control.length, transition, start)
        return chain, rows

    def in_turn(
        self, packings: tuple[Packing, Packing], data: PyTree, orders: Array, chains: Array, noise: Noise, count: Array
    ) -> tuple[Array, Array]:
        """The first `count` of some packed chains, one after another: one call for several costs less than one each.

        Each loop unpacks for itself, so that the slices fuse with what reads them. The metric's large matrices would
        not fuse, and be copied at every step.
        """
        chain_of, root = packings[1].unpack, packings[0].unpack(orders).root
        large = {name: a for name, a in root._asdict().items() if a is not None and a.ndim == 2 and a.shape[1] > SMALL}

        def control_of(orders: Array) -> Control:
            control = packings[0].unpack(orders)
            return control._replace(root=control.root._replace(**large))

        def transition(state: tuple[Array, Array, PyTree, Array]) -> tuple[Array, Array, PyTree, Array]:
            (number, chains, scratch, rows), control = state, control_of(orders)
            member, index = lax.div(number, control.length), lax.rem(number, control.length)
            chain = chain_of(packed := row(chains, member))
            start = _begin(self.kernel, control, chain, Noise(*(row(page, member) for page in noise)), index), scratch
            end = lax.while_loop(
                lambda now: ~now[0].done,
                lambda now: self._step(data, control_of(orders), chain_of(packed), *now),
                start,
            )
            chain, record = _finish(self.kernel, control, chain, *end)
            place = member, index, jnp.int32(0)
            rows = lax.dynamic_update_slice(rows, record[None, None], place, allow_negative_indices=False)
            return number + 1, with_row(chains, member, packings[1].pack(chain, xp=jnp)), end[1], rows

        start = jnp.int32(0), chains, self.kernel.scratch(chain_of(chains[0]).point), _empty_rows(noise)
        return lax.while_loop(lambda now: now[0] < count * control_of(orders).length, transition, start)[1::2]

    def in_lockstep(self, data: PyTree, control: Control, chains: Chain, noise: Noise) -> tuple[Chain, Array]:
        """Vectorised chains that all wait for the longest trajectory of each transition."""
        return jax.vmap(partial(self.one_chain, data, control), axis_name="chains")(chains, noise)

    def staggered(self, data: PyTree, control: Control, chains: Chain, noise: Noise) -> tuple[Chain, Array]:
        """Vectorised chains that step together, but each start a transition as soon as their last one ends."""
        end = lax.while_loop(
            lambda now: (now.transitions < control.length).any(),
            lambda now: jax.vmap(partial(self.stride, data, control))(now, noise),
            jax.vmap(partial(self.first_stride, control))(chains, noise),
        )
        return end.chain, end.rows

    def first_stride(self, control: Control, chain: Chain, noise: Noise) -> Stride:
        trajectory = _begin(self.kernel, control, chain, noise, jnp.int32(0))
        return Stride(jnp.int32(0), chain, trajectory, self.kernel.scratch(chain.point), _empty_rows(noise))

    def stride(self, data: PyTree, control: Control, now: Stride, noise: Noise) -> Stride:
        """One step, and the start of the next transition if it ends this one."""
        trajectory, scratch = self._step(data, control, now.chain, now.trajectory, now.scratch)
        counts = trajectory.done & (now.transitions < control.length)  # a chain that is through idles on
        finished, record = _finish(self.kernel, control, now.chain, trajectory, scratch)
        chain = select(counts, finished, now.chain)
        rows = now.rows.at[jnp.where(counts, now.transitions, len(now.rows))].set(record, mode="drop")
        following = _begin(self.kernel, control, chain, noise, now.transitions + counts)
        return Stride(now.transitions + counts, chain, select(trajectory.done, following, trajectory), scratch, rows)
