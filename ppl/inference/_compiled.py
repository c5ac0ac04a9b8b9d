"""A target, compiled and placed: its value and gradient at a batch of points, and the record of a point.

Samplers, optimisers and checks all work through this. Arrays out here are NumPy, and float64 whatever the precision of
the programs. With an eager backend the same calls run the model in Python, where a debugger can reach it.
The *record* of a point holds the values that a fit stores for it. Very many rows of data may be cut into *parts*, whose
log densities add up. A *target* is a model as a log density of one flat vector. A *centring* says how far each
hierarchical parameter is centred. The *split* is the traced gradient, with its arithmetic on data alone *hoisted* out.
"""

import math
from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.graph import Graph
from ppl._graph.vectorising import safe_to_vectorise
from ppl._regression.prices import step_of_nuts
from ppl._target import Centring, Point, Record, Target
from ppl._utils.arrays import PyTree, Tensor
from ppl.ad import Backend
from ppl.ad._backends import is_compiled
from ppl.inference._batches import BatchedGraph, PlacedGraph, TableRecorder, chunk_for, concatenated, summed
from ppl.inference._differentiation import Split, gradient_function, split
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement

# The points of one call. Every call pays to move them all, so they are few where each is large.
_RECORD_NUMBERS = 2**22
_MAX_RECORDS = 1024
_GRADIENT_NUMBERS = 2**14
_MAX_GRADIENTS = 64
# A call to an accelerator costs as much as moving about so many numbers, and a search for starts tries 16 at once.
_ACCELERATOR_NUMBERS = 2**18
_ACCELERATOR_GRADIENTS = 16
# The operations in a step of all the chains, above which a model is dear. Models of half as many sampled for a few
# seconds, and steps that follow a fitted normal saved them little more time than those took to compile.
_DEAR = 1_200_000
MAX_SHARING = 4  # the chains that share a pass over the rows


class CompiledTarget:
    """A target's programs on their devices. With `plain` they take no shortcut: no hoisting, rewrite or cache.

    It must be made while JAX is set to the precision of the run.
    """

    def __init__(self, target: Target, backend: Backend, placement: Placement, *, plain: bool = False) -> None:
        self.target = target
        self.backend = backend
        self.placement = placement
        self.is_plain = plain
        self.dim = target.coordinates.dim
        self.evaluations = 0  # of the gradient, by `evaluate`
        self.record_size = sum(leaf.size for leaf in jax.tree.leaves(target.record_shapes))
        self.split: Split | None = None  # if the backend is compiled
        self.data: list[PyTree] = []  # on the device, with the arithmetic on it alone done
        self._python_gradient = self._in_precision(gradient_function(target, backend))
        if is_compiled(backend):
            x, centring = placement.typed((np.zeros(self.dim), target.centring))
            self.split = split(target, backend, x, centring, placement.on_cpu, plain)
            self.data = self._placed(*self.split.prepared(target.data))

    def _placed(self, passed: list[Tensor], worked_out: PyTree) -> list[PyTree]:
        """The data on the device, with one entry for each part of the rows.

        `passed` are the arrays that the programs read as they are, and `worked_out` the results of hoisting. `passed`
        ends with the first part's own arrays, and each entry has its own part's in their place.
        """
        parts = self.target.rewritten.parts if self.target.rewritten else [()]
        common = passed[: len(passed) - len(parts[0])]
        with jax.enable_x64(True):
            common, worked_out = jax.device_put((common, worked_out), self.placement.shared)
            return [([*common, *part], worked_out) for part in jax.device_put(parts, self.placement.by_row)]

    @property
    def has_parts(self) -> bool:
        """Whether `evaluate` uses every core by itself, and takes several points through one pass over the rows."""
        return len(self.data) > 1

    @property
    def gradient_cost(self) -> float:
        """The cost of a gradient, in operations."""
        return len(self.data) * self.split.operations if self.split else 0.0

    @property
    def is_dear(self) -> bool:
        """Whether a fit's time goes mostly into its steps, so that fewer would repay a larger program."""
        if self.split is None or not self.placement.on_cpu:
            return True
        return self.placement.chains * step_of_nuts(self.dim, self.gradient_cost) > _DEAR

    def value_and_grad(self, data: PyTree, x: Array, centring: Centring) -> tuple[Array, Array]:
        """The log density and its gradient, for use within a sampler's program, which passes `self.data` as `data`."""
        if self.split is None:
            return self._python_gradient((), x, centring)
        gradient = safe_to_vectorise(self.split.gradient) if self.placement.vectorised else self.split.gradient
        return summed([gradient(self.split.hoisted.unpack(part), x, centring) for part in data])

    def warm(self) -> None:
        """Compile its programs side by side, and wait for them."""
        if self.split:
            for program in self._gradients, self._records:
                program.compiling.result()

    def evaluate(self, positions: np.ndarray, centring: Centring) -> Point:
        """The log density and its gradient, at positions with any leading axes."""
        self.evaluations += math.prod(positions.shape[:-1])
        if self.split:
            value, gradient = self._gradients(positions, centring)
        else:
            value, gradient = self._in_python(self._python_gradient, positions, centring)
        rounded = positions.astype(self.placement.dtype, copy=False)
        return Point(*(part.astype(float, copy=False) for part in (rounded, gradient, value)))

    def record(self, positions: np.ndarray, centring: Centring) -> Record:
        """The record of each position, without its `draws`, which can be far larger than its values."""
        return self._recorded(positions, centring, lambda record: record._replace(draws=()))

    def draws(self, positions: np.ndarray, centring: Centring) -> PyTree:
        """What the reparameterisations need of each position, to be refitted."""
        return self._recorded(positions, centring, lambda record: record.draws)

    def table_recorder(self, example: Array, thin: int) -> TableRecorder:
        """A program for the values of every `thin`th position of tables like this one, which are on the device."""
        assert self.split is not None
        whole = self.split.record.outputs
        graph = self.split.record.only(Record(whole.values, whole.log_jacobian))
        return TableRecorder(self._placed_graph("table", graph, self.data[:1]), example, thin)

    def recentred(
        self, positions: np.ndarray, gradients: np.ndarray, centring: Centring
    ) -> tuple[Point, Centring] | None:
        """Fit a new centring to points by chain and draw. Return the same points in its coordinates, and the centring.

        Returns None if the model has no centring, or if some density or gradient is not finite under the new one.
        """
        reparameteriser = self.target.reparameteriser
        if reparameteriser is None:
            return None
        draws = self.draws(positions, centring)
        with np.errstate(all="ignore"):
            centring = reparameteriser.refit(centring, gradients, draws)
            moved = self.evaluate(reparameteriser.move(centring, positions, draws), centring)
        return (moved, centring) if moved.is_finite else None

    def fault(self, x: np.ndarray, centring: Centring) -> str:
        """What is not finite at a point, by site and element."""
        point = self.evaluate(x, centring)
        cause = self.target.explain(*self.placement.typed((x, centring)))
        if not np.isfinite(point.log_density) or np.isfinite(point.gradient).all():
            return cause
        return f"the gradient in {self.target.coordinates.name(~np.isfinite(point.gradient))} is not finite; {cause}"

    @cached_property
    def _gradients(self) -> BatchedGraph:
        """The program for the log density and its gradient, which starts to compile when it is first asked for."""
        assert self.split is not None
        placed = self._placed_graph("gradient", self.split.gradient, self.data)
        if self.has_parts:
            size = min(self.placement.chains, MAX_SHARING)
            return BatchedGraph(placed, self.dim, size, chunk=size)
        if self.placement.on_cpu:
            return self._batched(placed, int(np.clip(_GRADIENT_NUMBERS // self.dim, 1, _MAX_GRADIENTS)))
        groups = np.clip(_ACCELERATOR_NUMBERS // (self.dim * _ACCELERATOR_GRADIENTS), 1, _ACCELERATOR_GRADIENTS)
        return self._batched(placed, int(groups) * _ACCELERATOR_GRADIENTS)

    @cached_property
    def _records(self) -> BatchedGraph:
        assert self.split is not None
        placed = self._placed_graph("record", self.split.record, self.data[:1])
        return self._batched(placed, int(np.clip(_RECORD_NUMBERS // (self.record_size + self.dim), 1, _MAX_RECORDS)))

    def _placed_graph(self, name: str, graph: Graph, parts: list[PyTree]) -> PlacedGraph:
        assert self.split is not None
        header = Packing((np.int32(0), self.placement.typed(self.target.centring)))
        return PlacedGraph(name, graph, parts, self.split.hoisted.unpack, header, self.placement, not self.is_plain)

    def _batched(self, placed: PlacedGraph, size: int) -> BatchedGraph:
        """A program for `size` points in each call. A CPU takes them in turn, and an accelerator side by side."""
        chunk = 1 if self.placement.on_cpu else chunk_for(placed.graph, size)
        return BatchedGraph(placed, self.dim, size, chunk)

    def _recorded(self, positions: np.ndarray, centring: Centring, part: Callable[[Record], PyTree]) -> PyTree:
        """What `part` picks from the record of each position."""
        if self.split:
            return self._records(positions, centring, part)
        record = self._in_precision(lambda data, x, centring: part(self.target.record(x, data, centring)))
        return self._in_python(record, positions, centring)

    def _in_precision(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jax.enable_x64(self.placement.dtype == np.float64)(function)

    def _in_python(self, function: Callable[..., PyTree], positions: np.ndarray, centring: Centring) -> PyTree:
        """A function of `(data, x, centring)` at each position in turn, with no compiling."""
        rows, centring = self.placement.typed((positions.reshape(-1, self.dim), centring))
        results = [function((), jnp.asarray(x), centring) for x in rows]
        return concatenated(jax.tree.map(lambda part: np.asarray(part)[None], results), positions)
