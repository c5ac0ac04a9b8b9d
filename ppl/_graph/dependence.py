"""The dependence structure: which elements of its sources each element of a value reads.

A rule says what the result of an equation reads of one operand. An equation with no rule reads everything.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl._graph import host
from ppl._graph.graph import WRAPPERS, Equation, Graph, scan_counts
from ppl._graph.propagation import Domain
from ppl._utils.arrays import Shape, compact

_MAX_READS = 16  # of one source by one value; any more count as reading all of it
_COMPILED = (
    "acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt clamp cosh erf_inv igamma igammac polygamma sinh"
)
ELEMENTWISE = {*host.ELEMENTWISE, *_COMPILED.split(), "integer_pow", "reduce_precision", "round", "zeta"}
_INDICES = {"gather": slice(1, 2), "scatter": slice(1, 2), "dynamic_slice": slice(1, None)}  # among the operands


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

    def through(self, outer: "Read", shape: Shape) -> "Read":
        """What a result of this shape reads, if `outer` is how it reads the value."""
        is_elementwise = all(isinstance(place, int) and place == axis for axis, place in enumerate(outer.axes))
        if is_elementwise and len(shape) == len(outer.axes):
            return Read(self.axes, self.where & outer.where)
        places = outer.places(shape)
        whole = tuple(axis for axis, place in enumerate(places) if place is None)

        def look_up(table: np.ndarray) -> np.ndarray | None:
            if not table.size or any(table.shape[axis] > 1 for axis in whole if table.ndim):
                return None
            found = table[tuple(0 if size == 1 else place for size, place in zip(table.shape, places, strict=False))]
            return np.asarray(found) if np.ndim(found) else np.reshape(found, (1,) * len(shape))

        index = tuple(i if i is None else outer.axes[i] if isinstance(i, int) else look_up(i) for i in self.axes)
        where = look_up(self.where.any(whole, keepdims=True) if self.where.ndim else self.where)
        return Read(index, outer.where if where is None else where & outer.where)

    def equals(self, other: "Read") -> bool:
        pairs = zip((*self.axes, self.where), (*other.axes, other.where), strict=True)
        return all(a is b or (type(a) is type(b) and np.array_equal(a, b)) for a, b in pairs)  # type: ignore[arg-type]


Reads = dict[int, list[Read]]  # by source; their union holds all that each element depends on


class Dependence(Domain[Reads]):
    """What each variable reads of the sources."""

    def __init__(self, graph: Graph, sources: Iterable[int]) -> None:
        super().__init__(graph, sources, _RULES)
        self.known = host.Known(graph)
        equations = [equation for equation in graph.equations if self.sources.isdisjoint(equation.outputs)]
        self._live = replace(graph, equations=equations).depending_on(self.sources)
        self._reads: dict[tuple[int, int], Read] = {}

    def sources_of(self, variables: Any) -> set[int]:
        """The sources that any of these variables depends on."""
        return set(self.graph.only(variables).cut(self.sources).inputs)

    def reading(self, variable: int, source: int, flags: np.ndarray) -> np.ndarray:
        """Which elements of a value read any of the flagged elements of a source."""
        shape = self.graph.types[variable].shape
        found = np.zeros(shape, bool)
        for read in self(variable).get(source, ()):
            found |= Read((), np.asarray(flags)).through(read, shape).where
        return found

    def read(self, equation: Equation, position: int, output: int) -> Read:
        """What a result of an equation reads of one of its operands."""
        if (position, output) not in self._reads:
            shape, result = (self.graph.types[each].shape for each in (equation.inputs[position], output))
            rule = self.rule_of(equation)
            read = rule and rule(_Operand(self, equation, position, output, shape, result))
            self._reads[position, output] = Read((None,) * len(shape)) if read is None else read
        return self._reads[position, output]

    def leaf(self, variable: int) -> Reads | None:
        if variable in self.sources:
            return {variable: [Read(tuple(range(self.graph.types[variable].ndim)))]}
        return None if variable in self._live else {}

    def transfer(self, equation: Equation, output: int) -> Reads:
        found: Reads = defaultdict(list)
        for position, operand in enumerate(equation.inputs):
            for source, reads in self(operand).items():
                outer = self.read(equation, position, output)
                for read in (read.through(outer, self.graph.types[output].shape) for read in reads):
                    if read.where.any() and not any(map(read.equals, found[source])):
                        found[source].append(read)
        return {
            source: reads if len(reads) <= _MAX_READS else [Read((None,) * self.graph.types[source].ndim)]
            for source, reads in found.items()
        }


class _Operand(NamedTuple):
    """What a rule is asked about: one operand and one result of an equation."""

    dependence: Dependence
    equation: Equation
    position: int
    output: int
    shape: Shape  # of the operand
    result: Shape

    def along(self, *whole: int) -> Read:
        """Each element reads its own place in the operand, but all of these axes."""
        axes = range(len(self.shape))
        return Read(tuple(None if axis in whole or axis - len(axes) in whole else axis for axis in axes))


def _aligned(operand: _Operand, axes: Iterable[int]) -> Read:
    """The read of an operand whose axes become these axes of the result. One of length 1 may be broadcast."""
    first = np.zeros((1,) * len(operand.result), int)
    return Read(tuple(j if n == operand.result[j] else first for n, j in zip(operand.shape, axes, strict=True)))


def _elementwise(operand: _Operand) -> Read:
    return _aligned(operand, range(len(operand.shape)))


def _select(operand: _Operand) -> Read:
    which = operand.dependence.known(operand.equation.inputs[0]) if operand.position else None
    read = _elementwise(operand)
    return read if which is None else read._replace(where=compact(np.asarray(which == operand.position - 1)))


def _dot_general(operand: _Operand) -> Read:
    ndims = tuple(operand.dependence.graph.types[variable].ndim for variable in operand.equation.inputs)
    *factors, kept = host.product_axes(ndims, operand.equation.params["dimension_numbers"])
    return Read(tuple(kept.index(axis) if axis in kept else None for axis in factors[operand.position]))


def _reduction(operand: _Operand) -> Read:
    axes = range(len(operand.shape))
    kept = [axis for axis in axes if axis not in operand.equation.params["axes"]]
    return Read(tuple(kept.index(axis) if axis in kept else None for axis in axes))


def _triangular_solve(operand: _Operand) -> Read:
    if operand.position == 0:
        return operand.along(-2, -1)
    return operand.along(-2 if operand.equation.params["left_side"] else -1)


def _scatter(operand: _Operand) -> Read | None:
    if operand.position == 0:
        return operand.along()
    is_set = operand.equation.name == "scatter" and not operand.equation.params["update_jaxpr"]
    return _move(operand) if is_set and operand.position == 2 else None


def _gather(operand: _Operand) -> Read | None:
    """What a gather reads of its index; or of its table, wherever an unknown index points."""
    dependence, equation, position, _, shape, result = operand
    if not position and dependence.known(equation.inputs[1]) is not None:
        return _move(operand)
    numbers = equation.params["dimension_numbers"]
    rows = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    if position:
        return Read((*rows, None))
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    sliced = [axis for axis in range(len(shape)) if axis not in (*numbers.collapsed_slice_dims, *batched)]
    places = {axis: j for axis, j in zip(sliced, numbers.offset_dims, strict=True) if shape[axis] == result[j]}
    return Read(tuple(rows[batched[axis]] if axis in batched else places.get(axis) for axis in range(len(shape))))


def _move(operand: _Operand) -> Read | None:
    """Run the equation on the positions of the operand's elements, to see where they go."""
    dependence, equation, position, output, shape, result = operand
    operands: list[Any] = [np.broadcast_to(-1, dependence.graph.types[each].shape) for each in equation.inputs]
    indices = _INDICES.get(equation.name, slice(0))
    operands[indices] = map(dependence.known, equation.inputs[indices])
    if 0 in shape + result or position in range(len(operands))[indices] or any(each is None for each in operands):
        return None
    parameters = equation.params | ({"fill_value": -1} if equation.name == "gather" else {})

    def run(marks: np.ndarray) -> np.ndarray:
        operands[position] = np.broadcast_to(marks, shape)
        moved = host.RULES[equation.name](*operands, **parameters)
        moved = moved[equation.outputs.index(output)] if equation.primitive.multiple_results else moved
        return compact(np.broadcast_to(moved, result))

    where = np.asarray(run(np.array(0)) == 0)
    axes: list[int | np.ndarray] = []
    for axis, size in enumerate(shape):
        # A lookup lines two axes up only by the accident of its data, which other data need not share.
        is_looked_up = equation.name == "gather" and axis in equation.params["dimension_numbers"].start_index_map
        table = run(host.positions(size, axis, len(shape)))
        same = (
            j
            for j, length in enumerate(result)
            if length == size > 1 and ((table == host.positions(size, j, len(result))) | ~where).all()
        )
        axes.append(np.maximum(table, 0) if is_looked_up else next(same, np.maximum(table, 0)))
    return Read(tuple(axes), where)


def _scan(operand: _Operand) -> Read | None:
    body = Graph.of(operand.equation.params["jaxpr"], inline=WRAPPERS)
    if (len(body.inputs), len(body.outputs)) != (len(operand.equation.inputs), len(operand.equation.outputs)):
        return None
    inner = Dependence(body, body.inputs)
    return Read(tuple(_batch_axis(operand, inner, axis) for axis in range(len(operand.shape))))


def _batch_axis(operand: _Operand, inner: Dependence, axis: int) -> int | None:
    """The axis of a scan's result along which each element reads only its own place on this axis of the operand."""
    body = inner.graph
    fixed, count = scan_counts(operand.equation, body)
    carried = body.inputs[fixed : fixed + count]
    axis -= operand.position >= fixed + count  # what is scanned has one axis more than the body sees
    batch_axes: dict[int, int | None] = {body.inputs[operand.position]: axis if axis >= 0 else None}

    def followed(variable: int) -> set[int | None]:
        reads = ((batch_axes[source], read) for source in batch_axes for read in inner(variable).get(source, ()))
        places = (None if batch_axis is None else read.axes[batch_axis] for batch_axis, read in reads)
        return {place if isinstance(place, int) else None for place in places}

    before = None
    while batch_axes != before:
        before = dict(batch_axes)
        for start, end in zip(carried, body.outputs, strict=False):
            if found := followed(end) | ({batch_axes[start]} if start in batch_axes else set()):
                batch_axes[start] = found.pop() if len(found) == 1 else None
    result = operand.equation.outputs.index(operand.output)
    if result < count:
        return batch_axes.get(carried[result])
    found = followed(body.outputs[result])
    only = found.pop() if len(found) == 1 else None
    return None if only is None else only + 1


_RULES = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(host.MOVES, _move),
    **{f"reduce_{name}": _reduction for name in ("and", "max", "min", "or", "prod", "sum", "xor")},
    **dict.fromkeys(["argmax", "argmin"], _reduction),
    **{
        f"cum{name}": lambda o: o.along(o.equation.params["axis"])
        for name in ("logsumexp", "max", "min", "prod", "sum")
    },
    **{f"scatter{name}": _scatter for name in ("", "-add", "-max", "-min", "-mul", "-sub", "_max", "_min", "_mul")},
    "broadcast_in_dim": lambda operand: _aligned(operand, operand.equation.params["broadcast_dimensions"]),
    "cholesky": lambda operand: operand.along(-2, -1),
    "dot_general": _dot_general,
    "gather": _gather,
    "scan": _scan,
    "select_n": _select,
    "sort": lambda operand: operand.along(operand.equation.params["dimension"]),
    "triangular_solve": _triangular_solve,
}
