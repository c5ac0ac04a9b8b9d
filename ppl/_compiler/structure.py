"""Which elements of its sources each element of a value reads.

That follows from one rule for each kind of step, which says what its result reads of each operand. A step with no
rule reads everything, which is always safe.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl._arrays import compact
from ppl._compiler import host
from ppl._compiler.graph import WRAPPERS, Graph, Step

_MAX_READS = 16  # of one source by one value; any more count as reading all of it
_COMPILED = (
    "acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt clamp cosh erf_inv igamma igammac polygamma sinh"
)
ELEMENTWISE = {*host.ELEMENTWISE, *_COMPILED.split(), "integer_pow", "reduce_precision", "round", "zeta"}
_LOOKUPS = ("gather", "dynamic_slice")  # their first operand is a table, and the rest say where to look


class Read(NamedTuple):
    """What each element of a value reads of another array. Arrays here broadcast against the value.

    `axes` has an entry for each axis of the other: None for all of that axis, a number j for the element's own
    position along its axis j, or an array of positions. `where` flags the elements that read anything.
    """

    axes: tuple[int | np.ndarray | None, ...]
    where: np.ndarray = np.array(True)

    def places(self, shape: tuple[int, ...]) -> list[np.ndarray | None]:
        """`axes` with each number spelt out as positions, for a value of this shape."""
        return [host.positions(shape[i], i, len(shape)) if isinstance(i, int) else i for i in self.axes]

    def through(self, step: "Read", shape: tuple[int, ...]) -> "Read":
        """What a result of this shape reads, if `step` is how it reads the value."""
        if all(isinstance(i, int) and i == axis for axis, i in enumerate(step.axes)) and len(shape) == len(step.axes):
            return Read(self.axes, self.where & step.where)
        places = step.places(shape)
        whole = tuple(axis for axis, place in enumerate(places) if place is None)

        def look_up(table: np.ndarray) -> np.ndarray | None:
            if not table.size or any(table.shape[axis] > 1 for axis in whole if table.ndim):
                return None
            found = table[tuple(0 if size == 1 else place for size, place in zip(table.shape, places, strict=False))]
            return np.asarray(found) if np.ndim(found) else np.reshape(found, (1,) * len(shape))

        index = tuple(i if i is None else step.axes[i] if isinstance(i, int) else look_up(i) for i in self.axes)
        where = look_up(self.where.any(whole, keepdims=True) if self.where.ndim else self.where)
        return Read(index, step.where if where is None else where & step.where)

    def equals(self, other: "Read") -> bool:
        pairs = zip((*self.axes, self.where), (*other.axes, other.where), strict=True)
        return all(a is b or (type(a) is type(b) and np.array_equal(a, b)) for a, b in pairs)  # type: ignore[arg-type]


def _aligned(shape: tuple[int, ...], axes: Iterable[int | None], result: tuple[int, ...]) -> Read:
    """For an operand whose axes become these axes of the result. One of length 1 may be broadcast."""
    first = np.zeros((1,) * len(result), int)
    return Read(tuple(j if j is None or n == result[j] else first for n, j in zip(shape, axes, strict=True)))


def _gathered(shape: tuple[int, ...], result: tuple[int, ...], position: int, numbers: Any) -> Read:
    """What a gather reads of its index; or of its table, wherever that index points."""
    rows = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    if position:
        return Read((*rows, None))
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    sliced = [axis for axis in range(len(shape)) if axis not in (*numbers.collapsed_slice_dims, *batched)]
    places = {axis: j for axis, j in zip(sliced, numbers.offset_dims, strict=True) if shape[axis] == result[j]}
    return Read(tuple(rows[batched[axis]] if axis in batched else places.get(axis) for axis in range(len(shape))))


class Structure:
    """The analysis of a graph, as far back as `sources`: slots that count as given, whatever made them."""

    def __init__(self, graph: Graph, sources: Iterable[int]) -> None:
        self.graph, self._types, self._sources = graph, graph.types, set(sources)
        self.known = host.Known(graph)
        self._steps = [step for step in graph.steps if self._sources.isdisjoint(step.outputs)]
        self._live = replace(graph, steps=self._steps).depending_on(self._sources)
        self._reads = {slot: {slot: [Read(tuple(range(self._types[slot].ndim)))]} for slot in self._sources}
        self._rules: dict[tuple[int, int], Read] = {}

    def sources_of(self, slots: Any) -> set[int]:
        """The sources that any of these slots depends on."""
        return set(self.graph.only(slots).cut(self._sources).inputs)

    def reads(self, slot: int) -> dict[int, list[Read]]:
        """By source, the reads whose union holds all that each element depends on."""
        for step in self._upstream(slot) if slot not in self._reads else ():
            for output in (output for output in step.outputs if output not in self._reads):
                found: dict[int, list[Read]] = defaultdict(list)
                for position, operand in enumerate(step.inputs):
                    for source, reads in self._reads.get(operand, {}).items():
                        rule, shape = self.rule(step, position, output), self._types[output].shape
                        for read in (read.through(rule, shape) for read in reads):
                            if read.where.any() and not any(map(read.equals, found[source])):
                                found[source].append(read)
                self._reads[output] = {
                    source: reads if len(reads) <= _MAX_READS else [Read((None,) * self._types[source].ndim)]
                    for source, reads in found.items()
                    if reads
                }
        return self._reads.get(slot, {})

    def reading(self, slot: int, source: int, flags: np.ndarray) -> np.ndarray:
        """Which elements of a value read any of the flagged elements of a source."""
        shape = self._types[slot].shape
        found = np.zeros(shape, bool)
        for read in self.reads(slot).get(source, ()):
            found |= Read((), np.asarray(flags)).through(read, shape).where
        return found

    def _upstream(self, slots: Any) -> list[Step]:
        steps = replace(self.graph, steps=self._steps).only(slots).steps
        return [step for step in steps if not self._live.isdisjoint(step.outputs)]

    def rule(self, step: Step, position: int, output: int) -> Read:
        """What a result of a step reads of one of its operands."""
        if (position, output) not in self._rules:
            self._rules[position, output] = self._new_rule(step, position, output)
        return self._rules[position, output]

    def _new_rule(self, step: Step, position: int, output: int) -> Read:
        name, parameters = step.name, step.equation.params
        shape, result = self._types[step.inputs[position]].shape, self._types[output].shape
        own: list[int | None] = list(range(len(shape)))
        if step.references:
            return Read((None,) * len(shape))
        if name in ELEMENTWISE:
            read = _aligned(shape, own, result)
            which = self.known(step.inputs[0]) if name == "select_n" and position else None
            return read if which is None else read._replace(where=compact(np.asarray(which == position - 1)))
        if name == "broadcast_in_dim":
            return _aligned(shape, parameters["broadcast_dimensions"], result)
        if name == "dot_general":
            ndims = tuple(self._types[slot].ndim for slot in step.inputs)
            *factors, kept = host.product_axes(ndims, parameters["dimension_numbers"])
            return Read(tuple(kept.index(axis) if axis in kept else None for axis in factors[position]))
        if name.startswith(("reduce_", "arg")) and "axes" in parameters:
            kept = [axis for axis in range(len(shape)) if axis not in parameters["axes"]]
            return Read(tuple(kept.index(axis) if axis in kept else None for axis in range(len(shape))))
        if name.startswith("cum") or name == "sort":
            own[parameters["dimension" if name == "sort" else "axis"]] = None
            return Read(tuple(own))
        if name in ("cholesky", "triangular_solve"):
            for axis in (-2, -1) if position == 0 else (-2,) if parameters["left_side"] else (-1,):
                own[axis] = None
            return Read(tuple(own))
        if name.startswith("scatter") and position == 0:
            return Read(tuple(own))
        if name == "scan":
            lanes = (self._lanes(step, position, axis)[step.outputs.index(output)] for axis in range(len(shape)))
            return Read(tuple(lanes))
        if name == "gather" and (position or self.known(step.inputs[1]) is None):
            return _gathered(shape, result, position, parameters["dimension_numbers"])
        is_set = name == "scatter" and position == 2 and not parameters["update_jaxpr"]
        moves = (name in host.MOVES or is_set) and 0 not in shape + result
        return (self._moved(step, position, output) if moves else None) or Read((None,) * len(shape))

    def _lanes(self, step: Step, position: int, axis: int) -> list[int | None]:
        """For each result of a scan, the axis along which each element reads only its own of this one, if any."""
        body, operands, results = Graph.of(step.equation.params["jaxpr"], inline=WRAPPERS), step.inputs, step.outputs
        if (len(body.inputs), len(body.outputs)) != (len(operands), len(results)):
            return [None] * len(results)
        # The operands are constants, then the carry, then what is scanned, which has one axis more than the body sees.
        extra_in, extra_out = (
            [self._types[outer].ndim - body.types[inner].ndim for outer, inner in zip(*pair, strict=True)]
            for pair in ((operands, body.inputs), (results, body.outputs))
        )
        carried = body.inputs[extra_in.count(0) - extra_out.count(0) : extra_in.count(0)]
        inner, lane = Structure(body, body.inputs), axis - extra_in[position]
        lanes: dict[int, int | None] = {body.inputs[position]: lane if lane >= 0 else None}

        def followed(slot: int) -> set[int | None]:
            reads = ((lanes[source], read) for source in lanes for read in inner.reads(slot).get(source, ()))
            places = (None if own is None else read.axes[own] for own, read in reads)
            return {place if isinstance(place, int) else None for place in places}

        while True:
            before = dict(lanes)
            for start, end in zip(carried, body.outputs, strict=False):
                if found := followed(end) | ({lanes[start]} if start in lanes else set()):
                    lanes[start] = found.pop() if len(found) == 1 else None
            if lanes == before:
                break
        ends = [{lanes.get(start)} for start in carried] + list(map(followed, body.outputs[len(carried) :]))
        single = (found.pop() if len(found) == 1 else None for found in ends)
        return [None if own is None else own + extra for own, extra in zip(single, extra_out, strict=True)]

    def _moved(self, step: Step, position: int, output: int) -> Read | None:
        """Run the step on the positions of one operand's elements, to see where they go."""
        shape, result = self._types[step.inputs[position]].shape, self._types[output].shape
        operands: list[Any] = [np.broadcast_to(-1, self._types[slot].shape) for slot in step.inputs]
        if step.name in _LOOKUPS:
            operands[1:] = map(self.known, step.inputs[1:])
            if any(operand is None for operand in operands):
                return None
        if step.name == "scatter":
            if (index := self.known(step.inputs[1])) is None:
                return None
            operands[1] = index
        parameters = step.equation.params | ({"fill_value": -1} if step.name == "gather" else {})

        def run(marks: np.ndarray) -> np.ndarray:
            operands[position] = np.broadcast_to(marks, shape)
            moved = host.RULES[step.name](*operands, **parameters)
            moved = moved[step.outputs.index(output)] if step.equation.primitive.multiple_results else moved
            return compact(np.broadcast_to(moved, result))

        if step.name in _LOOKUPS and position:
            return None
        where = np.asarray(run(np.array(0)) == 0)
        axes: list[int | np.ndarray] = []
        for axis, size in enumerate(shape):
            # A lookup lines two axes up only by the accident of its data, which other data need not share.
            is_looked_up = step.name == "gather" and axis in parameters["dimension_numbers"].start_index_map
            table = run(host.positions(size, axis, len(shape)))
            same = (
                j
                for j, length in enumerate(result)
                if length == size > 1 and ((table == host.positions(size, j, len(result))) | ~where).all()
            )
            axes.append(np.maximum(table, 0) if is_looked_up else next(same, np.maximum(table, 0)))
        return Read(tuple(axes), where)
