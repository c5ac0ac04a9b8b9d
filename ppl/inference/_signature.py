"""The shapes and types of everything that passes between the host and a run's programs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._target import Target
from ppl.inference._block import Chain, Control, Noise
from ppl.inference._hamiltonian import Point
from ppl.inference._kernel import Kernel
from ppl.inference._metric import Stretch
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement
from ppl.inference._step_size import StepSize

_MAX_BLOCK = 256  # transitions
_BLOCK_NUMBERS = 2**22  # what the positions of a block, or a batch of records, may hold over all chains
_GROUP_NUMBERS = 2**14  # and over the chains that a thread runs in one call


class Signature:
    def __init__(self, target: Target, kernel: Kernel, metric: str, placement: Placement) -> None:
        self.kernel, self.placement, self.dim = kernel, placement, target.coordinates.dim
        self.unit_mixing = Stretch.none(self.dim).mixing(metric)
        self.capacity = int(np.clip(_BLOCK_NUMBERS // (placement.chains * self.dim), 1, _MAX_BLOCK))
        in_turn = int(np.clip(_GROUP_NUMBERS // (self.capacity * self.dim), 1, min(placement.chains, 4)))
        self.group = placement.chains if placement.vectorised else in_turn  # the chains that one call has room for
        record_size = sum(leaf.size for leaf in jax.tree.leaves(target.record_shapes))
        self.batch = int(np.clip(_BLOCK_NUMBERS // (record_size + self.dim), 1, self.capacity * placement.chains))

        # Whatever the precision of the run, adaptation stays in float64.
        count, width, rate, flag = np.int32(0), placement.dtype.type(0), np.float64(0), np.False_
        chain = jax.tree.map(lambda part: part[0], self.at_rest())
        mixing, tuning, point, scale = self.typed((self.unit_mixing, target.tuning, chain.point, chain.scale))
        self.controls = Packing(Control(count, count, mixing, tuning, count, width, rate, rate, flag, flag))
        self.chains = Packing(chain._replace(point=point, scale=scale))

    def at_rest(self) -> Chain:
        """Chains at the origin, with a unit metric."""
        chains = self.placement.chains
        point = Point(np.zeros((chains, self.dim)), np.zeros((chains, self.dim)), np.zeros(chains))
        learnt = jax.tree.map(lambda value: np.full(chains, value, float), self.kernel.unlearnt())
        return Chain(point, np.ones((chains, self.dim)), StepSize.starting_at(np.ones(chains)), learnt)

    def typed(self, tree: Any) -> Any:
        """In the precision of the run."""
        return jax.tree.map(lambda a: a.astype(self.placement.dtype, copy=False) if a.dtype.kind == "f" else a, tree)

    def shared(self, tree: Any) -> Any:
        """The types of arrays that every chain reads."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.placement.shared), tree)

    def _by_chain(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.group, *shape), dtype, sharding=self.placement.by_chain)

    @property
    def noise(self) -> Noise:
        widths = self.dim, self.kernel.uniforms
        return Noise(*(self._by_chain((self.capacity, width), self.placement.dtype) for width in widths))

    @property
    def block_arguments(self) -> tuple[Any, Any, Noise, Any]:
        """The types of what the block program takes after its data."""
        control, count = self.shared((np.empty(self.controls.size), np.int32(0)))
        return control, self._by_chain((self.chains.size,), np.float64), self.noise, count

    def on_packed(self, transitions: Callable[..., Any]) -> Callable[..., Any]:
        """A method of `Block`, made to take its control and chains packed."""

        def run(data: Any, control: Any, packed: Any, noise: Noise, count: Any = None) -> tuple[Any, Any]:
            moved, rows = transitions(data, self.controls.unpack(control), self.chains.unpack(packed), noise)
            return self.chains.pack(moved, packed.shape[:-1], jnp), rows

        return run
