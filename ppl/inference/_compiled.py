"""A target, compiled and placed: its value and gradient at a batch of points, and the record of a point.

Samplers, optimisers and checks all work through this. Arrays out here are NumPy, and float64 whatever the precision of
the programs. With an eager backend the same calls run the model in Python, where a debugger can reach it.
"""

import math
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.callbacks import running_model
from ppl._graph.graph import Graph
from ppl._graph.vectorising import safe_to_vectorise
from ppl._target import Centring, Point, Record, Target
from ppl._utils.arrays import PyTree, Tensor
from ppl._utils.threads import side_by_side
from ppl.ad import Backend
from ppl.ad._backends import is_compiled
from ppl.inference import _programs as programs
from ppl.inference._packing import Packing
from ppl.inference._placement import Placement

_RECORD_NUMBERS, _MAX_RECORDS = 2**22, 1024  # what the results of one call may hold
_GRADIENT_NUMBERS, _MAX_GRADIENTS = 2**14, 64
MAX_SHARING = 4  # the chains in one call
Result = TypeVar("Result")
Probe = Callable[[np.ndarray, Centring], tuple[np.ndarray, np.ndarray]]  # the log density and gradient of each row


class _Batched(NamedTuple):
    program: Future[Callable[..., list[Array]]]
    unpack: Callable[[list[np.ndarray]], PyTree]  # its results, from a table for each type
    size: int  # the rows of one call


class CompiledTarget:
    """Make it in the precision of the run. With `plain` it takes no shortcut: no hoisting, rewrite or cache."""

    def __init__(self, target: Target, backend: Backend, placement: Placement, *, plain: bool = False) -> None:
        self.target, self.backend, self.placement, self._is_plain = target, backend, placement, plain
        self.dim, self.evaluations = target.coordinates.dim, 0
        self.record_size = record_size = sum(leaf.size for leaf in jax.tree.leaves(target.record_shapes))
        self._records = int(np.clip(_RECORD_NUMBERS // (record_size + self.dim), 1, _MAX_RECORDS))
        self._gradients = int(np.clip(_GRADIENT_NUMBERS // self.dim, 1, _MAX_GRADIENTS))
        self._python_gradient = self._in_precision(programs.gradient_function(target, backend))
        self._header = Packing((np.int32(0), placement.typed(target.centring)))
        self.split: programs.Split | None = None
        self.probe: Probe | None = None  # another program that gives gradients, and so saves compiling one
        self.data: list[PyTree] = []  # on the device, with the arithmetic on it alone done
        if is_compiled(backend):
            x, centring = placement.typed((np.zeros(self.dim), target.centring))
            self.split = programs.split(target, backend, x, centring, placement.on_cpu, plain)
            self.data = self._placed(*self.split.prepared(target.data))
        if self.has_parts:
            self._gradients = min(placement.chains, MAX_SHARING)

    def _placed(self, passed: list[Tensor], worked_out: PyTree) -> list[PyTree]:
        """The data on the device, for each part of the rows.

        Their own arrays come last of those that are passed as they are.
        """
        parts = self.target.rewritten.parts if self.target.rewritten else [()]
        with jax.enable_x64(True):
            common, worked_out = jax.device_put(
                (passed[: len(passed) - len(parts[0])], worked_out), self.placement.shared
            )
            return [([*common, *part], worked_out) for part in jax.device_put(parts, self.placement.by_row)]

    @property
    def has_parts(self) -> bool:
        """Whether `evaluate` uses every core by itself, and takes several points through one pass over the rows."""
        return len(self.data) > 1

    @property
    def gradient_cost(self) -> float:
        """The cost of a gradient, in operations."""
        return len(self.data) * self.split.operations if self.split else 0.0

    def value_and_grad(self, data: PyTree, x: Array, centring: Centring) -> tuple[Array, Array]:
        """The gradient in a program that holds the model itself, as a sampler's does. `data` stands for `self.data`."""
        if self.split is None:
            return self._python_gradient((), x, centring)
        gradient = safe_to_vectorise(self.split.gradient) if self.placement.vectorised else self.split.gradient
        return _added([gradient(self.split.hoisted.unpack(part), x, centring) for part in data])

    def compile(
        self,
        name: str,
        key: Hashable,
        function: Callable[..., Result],
        data: PyTree,
        examples: PyTree,
        **options: Any,
    ) -> Future[Callable[..., Result]]:
        """Start to compile `function(data, *examples)`, or find it compiled. `key` says what it computes."""
        arguments = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), data), *examples
        with jax.enable_x64(True):
            key = object() if self._is_plain else key
            return programs.compile_once(name, key, function, arguments, self.placement.on_cpu, **options)

    def warm(self) -> None:
        """Compile its programs side by side, and wait for them."""
        if self.split:
            for batched in [self._record_program] if self.probe else [self._gradient_program, self._record_program]:
                batched.program.result()

    def evaluate(self, positions: np.ndarray, centring: Centring, *, may_probe: bool = True) -> Point:
        """The log density and its gradient, at positions with any leading axes."""
        self.evaluations += math.prod(positions.shape[:-1])
        if self.probe and may_probe:
            value, gradient = self.probe(positions.reshape(-1, self.dim), centring)
            value, gradient = value.reshape(positions.shape[:-1]), gradient.reshape(positions.shape)
        elif self.split:
            value, gradient = self._in_batches(self._gradient_program, self.data, positions, centring)
        else:
            value, gradient = self._in_python(self._python_gradient, positions, centring)
        rounded = positions.astype(self.placement.dtype, copy=False)
        return Point(*(part.astype(float, copy=False) for part in (rounded, gradient, value)))

    def record(self, positions: np.ndarray, centring: Centring) -> Record:
        """Without what the tuner needs, which can be far larger than the values."""
        return self._recorded(positions, centring, lambda record: record._replace(draws=()))

    def draws(self, positions: np.ndarray, centring: Centring) -> PyTree:
        return self._recorded(positions, centring, lambda record: record.draws)

    def _recorded(self, positions: np.ndarray, centring: Centring, part: Callable[[Record], Result]) -> Result:
        if self.split:
            return self._in_batches(self._record_program, self.data[:1], positions, centring, part)
        record = self._in_precision(lambda data, x, centring: part(self.target.record(x, data, centring)))
        return self._in_python(record, positions, centring)

    def recentred(
        self, positions: np.ndarray, gradients: np.ndarray, centring: Centring
    ) -> tuple[Point, Centring] | None:
        """The same points, by chain and draw, under a tuning fitted to them; or None if they do not allow one."""
        if (reparameteriser := self.target.reparameteriser) is None:
            return None
        draws = self.draws(positions, centring)
        with np.errstate(all="ignore"):
            centring = reparameteriser.refit(centring, gradients, draws)
            moved = self.evaluate(reparameteriser.move(centring, positions, draws), centring)
        return (moved, centring) if np.isfinite(moved.log_density).all() and np.isfinite(moved.gradient).all() else None

    def fault(self, x: np.ndarray, centring: Centring) -> str:
        """What is not finite at a point, by site and element."""
        point = self.evaluate(x, centring, may_probe=False)  # whose metric would spread one NaN over the gradient
        cause = self.target.explain(*self.placement.typed((x, centring)))
        if not np.isfinite(point.log_density) or np.isfinite(point.gradient).all():
            return cause
        return f"the gradient in {self.target.coordinates.name(~np.isfinite(point.gradient))} is not finite; {cause}"

    def _in_precision(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return jax.enable_x64(self.placement.dtype == np.float64)(function)

    @cached_property
    def _gradient_program(self) -> _Batched:
        assert self.split is not None
        return self._batched("gradient", self.split.gradient, self._gradients, in_turn=not self.has_parts)

    @cached_property
    def _record_program(self) -> _Batched:
        assert self.split is not None
        return self._batched("record", self.split.record, self._records, in_turn=True)

    def _batched(self, name: str, graph: Graph, size: int, in_turn: bool) -> _Batched:
        def program(data: PyTree, given: Array) -> list[Array]:
            def one(x: Array) -> list[Array]:
                results = jax.tree.leaves(function(unpack(data), x, self._header.unpack(given)[1]))
                return [packing.pack([results[place] for place in places], xp=jnp) for packing, places in by_type]

            rows = given[self._header.size :].reshape(size, self.dim).astype(self.placement.dtype)
            return programs.for_each_row(one, rows, given[0].astype(np.int32) if in_turn else None, graph.largest())

        def unpacked(tables: list[np.ndarray]) -> PyTree:
            found: dict[int, np.ndarray] = {}
            for table, (packing, places) in zip(tables, by_type, strict=True):
                found.update(zip(places, packing.unpack(table, typed=False), strict=True))
            return jax.tree.unflatten(structure, [found[place] for place in range(len(kinds))])

        assert self.split is not None
        in_turn &= self.placement.on_cpu
        function = graph if in_turn else safe_to_vectorise(graph)
        kinds, structure = jax.tree.flatten(graph.shapes(graph.outputs))
        by_type = _by_type(kinds)
        unpack, example = self.split.hoisted.unpack, np.zeros(self._header.size + size * self.dim)
        key, examples = (graph.key, self._header.key, in_turn), self.placement.shared_types((example,))
        return _Batched(self.compile(name, key, program, self.data[0], examples), unpacked, size)

    def _in_batches(
        self,
        batched: _Batched,
        data: list[PyTree],
        positions: np.ndarray,
        centring: Centring,
        part: Callable[[PyTree], PyTree] = lambda whole: whole,
    ) -> PyTree:
        (program, unpack, size), rows, offset = batched, positions.reshape(-1, self.dim), self._header.size

        def batch(start: int) -> PyTree:
            # One argument for all that changes, as each costs a transfer.
            some, given = rows[start : start + size], np.zeros(offset + size * self.dim)
            given[:offset], given[offset : offset + some.size] = self._header.pack((len(some), centring)), some.ravel()
            if len(data) == 1:
                return call(given, len(some), data[0])
            with np.errstate(all="ignore"):
                return _added(list(side_by_side.map(partial(call, given, len(some)), data)))

        def call(given: np.ndarray, count: int, data: PyTree) -> PyTree:
            with jax.enable_x64(True):
                return part(unpack([np.asarray(table)[:count] for table in program.result()(data, given)]))

        with running_model():
            return _joined([batch(start) for start in range(0, len(rows), size)], positions)

    def _in_python(self, function: Callable[..., PyTree], positions: np.ndarray, centring: Centring) -> PyTree:
        rows, centring = self.placement.typed((positions.reshape(-1, self.dim), centring))
        results = [function((), jnp.asarray(x), centring) for x in rows]
        return _joined(jax.tree.map(lambda part: np.asarray(part)[None], results), positions)


def _by_type(kinds: list[jax.ShapeDtypeStruct]) -> list[tuple[Packing, list[int]]]:
    """A packing for the results of each type, and their places. Scalars come first, where they fuse."""
    places: dict[np.dtype, list[int]] = {}
    for place in sorted(range(len(kinds)), key=lambda place: kinds[place].size != 1):
        places.setdefault(kinds[place].dtype, []).append(place)
    return [(Packing([kinds[place] for place in each], dtype), each) for dtype, each in places.items()]


def _added(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda first, *others: sum(others, first), *parts)


def _joined(batches: list[PyTree], positions: np.ndarray) -> PyTree:
    return jax.tree.map(
        lambda *parts: np.concatenate(parts).reshape(positions.shape[:-1] + parts[0].shape[1:]), *batches
    )
