"""The dependence structure: which elements of its sources each element of a value reads.

A source is a variable that the caller names, such as a parameter. The answer may hold more than is read, never less.
A rule says what the result of an equation reads of one operand. An equation with no rule reads everything.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl._graph import host, numpy_rules
from ppl._graph.graph import WRAPPERS, Equation, Graph, scan_counts
from ppl._graph.propagation import AbstractDomain
from ppl._utils.arrays import PyTree, Shape, compact

# The most `Read`s that one value keeps of one source; more count as reading all of it. An unrolled loop adds one at
# each step, so there must be a bound. Its size is a judgement.
_MAX_READS = 16
_WITHOUT_NUMPY_RULES = (
    "acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt clamp cosh erf_inv igamma igammac polygamma sinh"
)
ELEMENTWISE = {
    *numpy_rules.ELEMENTWISE,
    *_WITHOUT_NUMPY_RULES.split(),
    "integer_pow",
    "reduce_precision",
    "round",
    "zeta",
}
# The positions of the operands that are indices.
_INDICES = {"gather": slice(1, 2), "scatter": slice(1, 2), "dynamic_slice": slice(1, None)}

Place = int | np.ndarray | None


class Read(NamedTuple):
    """What each element of a value reads of another array. Arrays here broadcast against the value.

    `axes` has an entry for each axis of the other: None for all of that axis, a number j for the element's own
    position along its axis j, or an array of positions. `where` flags the elements that read anything.

    So `a.sum(0)` reads a matrix a as `Read((None, 0))`, and `a[codes]` reads a vector as `Read((codes,))`.
    """

    axes: tuple[Place, ...]
    where: np.ndarray = np.array(True)

    def places(self, shape: Shape) -> list[np.ndarray | None]:
        """`axes` with each number spelt out as positions, for a value of this shape."""
        return [numpy_rules.positions(shape[j], j, len(shape)) if isinstance(j, int) else j for j in self.axes]

    def through(self, outer: "Read", shape: Shape) -> "Read":
        """Compose two reads: `self` is how a value reads an array, and `outer` is how a result reads that value.

        It returns how the result, which has this shape, reads the array. So `a[codes]` followed by `[rows]` gives the
        read of `a[codes[rows]]`.
        """
        keeps_axes = all(isinstance(place, int) and place == axis for axis, place in enumerate(outer.axes))
        if keeps_axes and len(shape) == len(outer.axes):
            return Read(self.axes, self.where & outer.where)
        places = outer.places(shape)
        whole_axes = tuple(axis for axis, place in enumerate(places) if place is None)

        def look_up(table: np.ndarray) -> np.ndarray | None:
            """Re-index a table that has an entry for each element of the value, to have one for each of the result.

            It gives None if the table is empty, or varies along an axis that the result reads whole.
            """
            if not table.size or any(table.shape[axis] > 1 for axis in whole_axes if table.ndim):
                return None
            index = tuple(0 if size == 1 else place for size, place in zip(table.shape, places, strict=False))
            found = np.asarray(table[index])
            return found if found.ndim else found.reshape((1,) * len(shape))

        def composed(place: Place) -> Place:
            if place is None:
                return None
            return outer.axes[place] if isinstance(place, int) else look_up(place)

        reads_anything = self.where.any(whole_axes, keepdims=True) if self.where.ndim else self.where
        where = look_up(np.asarray(reads_anything))
        return Read(tuple(map(composed, self.axes)), outer.where if where is None else where & outer.where)

    def equals(self, other: "Read") -> bool:
        """Whether two reads have equal fields. Reads with different fields may still mean the same elements."""
        pairs = zip((*self.axes, self.where), (*other.axes, other.where), strict=True)
        return all(_is_same(one, another) for one, another in pairs)


def _is_same(one: Place, other: Place) -> bool:
    """Whether two places are equal. An axis's number never equals an array of positions."""
    if one is other:
        return True
    return type(one) is type(other) and np.array_equal(np.asarray(one), np.asarray(other))


def _everything(ndim: int) -> Read:
    """Each element reads all of an array with so many axes."""
    return Read((None,) * ndim)


Reads = dict[int, list[Read]]  # by source; their union holds all that each element depends on


class Dependence(AbstractDomain[Reads]):
    """What each variable reads of the sources. `known(variable)` gives the value of one that reads no input."""

    def __init__(self, graph: Graph, sources: Iterable[int]) -> None:
        super().__init__(graph, sources, _RULES)
        self.known = host.Known(graph)
        equations = [equation for equation in graph.equations if self.sources.isdisjoint(equation.outputs)]
        self._live = replace(graph, equations=equations).depending_on(self.sources)
        self._reads: dict[tuple[int, int], Read] = {}  # by an operand's position and a result's variable

    def sources_of(self, variables: PyTree) -> set[int]:
        """The sources that any of these variables depends on."""
        return set(self.graph.only(variables).cut(self.sources).inputs)

    def reading(self, variable: int, source: int, flags: np.ndarray) -> np.ndarray:
        """Which elements of a value read any of the flagged elements of a source."""
        shape = self.graph.types[variable].shape
        found = np.zeros(shape, bool)
        flagged = Read((), np.asarray(flags))
        for read in self(variable).get(source, ()):
            found |= flagged.through(read, shape).where
        return found

    def read(self, equation: Equation, position: int, output: int) -> Read:
        """What a result of an equation reads of one of its operands."""
        if (position, output) not in self._reads:
            shape = self.graph.types[equation.inputs[position]].shape
            operand = _Operand(self, equation, position, output, shape, self.graph.types[output].shape)
            rule = self.rule_of(equation)
            read = rule(operand) if rule else None
            self._reads[position, output] = _everything(len(shape)) if read is None else read
        return self._reads[position, output]

    def leaf(self, variable: int) -> Reads | None:
        """A source reads its own elements, and a variable that depends on no source reads nothing. Otherwise None."""
        if variable in self.sources:
            return {variable: [Read(tuple(range(self.graph.types[variable].ndim)))]}
        return None if variable in self._live else {}

    def transfer(self, equation: Equation, output: int) -> Reads:
        """The reads of an output: those of each operand, composed with how the output reads that operand."""
        shape = self.graph.types[output].shape
        found: Reads = defaultdict(list)
        for position, operand in enumerate(equation.inputs):
            for source, inner_reads in self(operand).items():
                outer = self.read(equation, position, output)
                for inner in inner_reads:
                    read = inner.through(outer, shape)
                    if read.where.any() and not any(map(read.equals, found[source])):
                        found[source].append(read)
        for source, reads in found.items():
            if len(reads) > _MAX_READS:
                found[source] = [_everything(self.graph.types[source].ndim)]
        return dict(found)


class _Operand(NamedTuple):
    """What a rule is asked about: one operand and one result of an equation. A rule that cannot tell returns None."""

    dependence: Dependence
    equation: Equation
    position: int  # among the operands
    output: int  # the result's variable
    shape: Shape
    result_shape: Shape

    def whole_along(self, *whole_axes: int) -> Read:
        """Each element reads all of these axes, which may count from the end, and its own place on the others."""
        axes: list[Place] = list(range(len(self.shape)))
        for axis in whole_axes:
            axes[axis] = None
        return Read(tuple(axes))

    def aligned(self, result_axes: Iterable[int]) -> Read:
        """The operand's axes become these axes of the result. One of length 1 may be broadcast."""
        zero = np.zeros((1,) * len(self.result_shape), int)
        pairs = zip(self.shape, result_axes, strict=True)
        return Read(tuple(axis if size == self.result_shape[axis] else zero for size, axis in pairs))


def _elementwise(operand: _Operand) -> Read:
    return operand.aligned(range(len(operand.shape)))


def _select(operand: _Operand) -> Read:
    """A case is read only where it is chosen, if the choice is known."""
    read = _elementwise(operand)
    case = operand.position - 1  # the first operand chooses
    chosen = operand.dependence.known(operand.equation.inputs[0]) if case >= 0 else None
    return read if chosen is None else read._replace(where=compact(np.asarray(chosen == case)))


def _keeping(subscripts: Iterable[int], result_subscripts: list[int]) -> Read:
    """The read of a sum over the axes whose subscripts the result lacks."""
    return Read(tuple(result_subscripts.index(each) if each in result_subscripts else None for each in subscripts))


def _dot_general(operand: _Operand) -> Read:
    ndims = tuple(operand.dependence.graph.types[variable].ndim for variable in operand.equation.inputs)
    *factors, result = numpy_rules.product_axes(ndims, operand.equation.params["dimension_numbers"])
    return _keeping(factors[operand.position], result)


def _reduction(operand: _Operand) -> Read:
    axes = range(len(operand.shape))
    return _keeping(axes, [axis for axis in axes if axis not in operand.equation.params["axes"]])


def _cumulative(operand: _Operand) -> Read:
    return operand.whole_along(operand.equation.params["axis"])


def _triangular_solve(operand: _Operand) -> Read:
    """Each element reads all of the matrix, and one column or row of the right-hand side."""
    if operand.position == 0:
        return operand.whole_along(-2, -1)
    return operand.whole_along(-2 if operand.equation.params["left_side"] else -1)


def _scatter(operand: _Operand) -> Read | None:
    """The operands are a table, an index and the updates. Each element reads its own place in the table.

    Updates that overwrite are followed to their places. For the index and any other updates it gives None.
    """
    if operand.position == 0:
        return _elementwise(operand)
    overwrites = operand.equation.name == "scatter" and not operand.equation.params["update_jaxpr"]
    return _move(operand) if overwrites and operand.position == 2 else None


def _gather(operand: _Operand) -> Read | None:
    """The operands are a table and an index. An unknown index may point anywhere along the axes that it indexes."""
    dependence, equation, position, _, shape, result_shape = operand
    is_table = position == 0
    if is_table and dependence.known(equation.inputs[1]) is not None:
        return _move(operand)
    numbers = equation.params["dimension_numbers"]
    row_axes = [axis for axis in range(len(result_shape)) if axis not in numbers.offset_dims]
    if not is_table:
        return Read((*row_axes, None))
    axes: list[Place] = [None] * len(shape)
    for axis, index_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        axes[axis] = row_axes[index_axis]
    unsliced_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced_axes = [axis for axis in range(len(shape)) if axis not in unsliced_axes]
    for axis, result_axis in zip(sliced_axes, numbers.offset_dims, strict=True):
        if shape[axis] == result_shape[result_axis]:  # the slice is the whole axis, wherever it starts
            axes[axis] = result_axis
    return Read(tuple(axes))


def _move(operand: _Operand) -> Read | None:
    """The read of an equation that only moves elements about, such as a slice; or None if its indices are unknown.

    The equation is run in NumPy with this operand replaced by its elements' positions, and the other data by −1. The
    result then shows where each element came from. An empty array or an index operand also gives None.
    """
    dependence, equation, position, output, shape, result_shape = operand
    index_positions = range(len(equation.inputs))[_INDICES.get(equation.name, slice(0))]
    if 0 in shape + result_shape or position in index_positions:
        return None
    operands = [np.broadcast_to(-1, dependence.graph.types[variable].shape) for variable in equation.inputs]
    for index_position in index_positions:
        index = dependence.known(equation.inputs[index_position])
        if index is None:
            return None
        operands[index_position] = index
    is_gather = equation.name == "gather"
    parameters = equation.params | {"fill_value": -1} if is_gather else equation.params

    def moved(marks: np.ndarray) -> np.ndarray:
        """The equation's result, with these marks in place of the operand."""
        operands[position] = np.broadcast_to(marks, shape)
        result = numpy_rules.RULES[equation.name](*operands, **parameters)
        if equation.primitive.multiple_results:
            result = result[equation.outputs.index(output)]
        return compact(np.broadcast_to(result, result_shape))

    where = np.asarray(moved(np.array(0)) == 0)
    # A lookup lines two axes up only by the accident of its data, which other data need not share.
    looked_up_axes = equation.params["dimension_numbers"].start_index_map if is_gather else ()
    axes: list[Place] = []
    for axis, size in enumerate(shape):
        origins = moved(numpy_rules.positions(size, axis, len(shape)))
        same_axis = None if axis in looked_up_axes else _axis_in_step(origins, where, size, result_shape)
        axes.append(np.maximum(origins, 0) if same_axis is None else same_axis)
    return Read(tuple(axes), where)


def _axis_in_step(origins: np.ndarray, where: np.ndarray, size: int, result_shape: Shape) -> int | None:
    """The first axis of the result along which element i always came from position i, or None if there is none.

    `origins` has the position that each element came from, along an operand's axis of length `size`. Only the elements
    flagged by `where` count.
    """
    for axis, length in enumerate(result_shape):
        if length == size > 1:
            is_in_place = origins == numpy_rules.positions(size, axis, len(result_shape))
            if (is_in_place | ~where).all():
                return axis
    return None


def _scan(operand: _Operand) -> Read | None:
    """The read of a `scan`. Only batch axes are followed, and every other axis of the operand is read whole.

    A batch axis is one whose elements the loop never mixes, as when it advances several series side by side.
    """
    equation = operand.equation
    body = Graph.of(equation.params["jaxpr"], inline=WRAPPERS)
    if len(body.inputs) != len(equation.inputs) or len(body.outputs) != len(equation.outputs):
        return None
    inner = Dependence(body, body.inputs)
    return Read(tuple(_batch_axis(operand, inner, axis) for axis in range(len(operand.shape))))


def _batch_axis(operand: _Operand, inner: Dependence, axis: int) -> int | None:
    """The axis of a scan's result along which each element reads only its own place on this axis of the operand.

    It is None if there is no such axis. `inner` is the dependence of the loop's body. The axis is followed through the
    carried values, step after step, until nothing changes.
    """
    body = inner.graph
    fixed_count, carried_count = scan_counts(operand.equation, body)
    carried = body.inputs[fixed_count : fixed_count + carried_count]
    is_scanned = operand.position >= fixed_count + carried_count
    axis_in_body = axis - 1 if is_scanned else axis  # the body does not see the axis of time
    # By each input of the body that reads the operand: its axis that follows the operand's, or None if none does.
    batch_axes = {body.inputs[operand.position]: axis_in_body if axis_in_body >= 0 else None}

    def axes_followed(variable: int) -> set[int | None]:
        """The axes that the batch axis becomes on the paths to this variable, with None for a path that mixes it."""
        found: set[int | None] = set()
        for source, batch_axis in batch_axes.items():
            for read in inner(variable).get(source, ()):
                place = None if batch_axis is None else read.axes[batch_axis]
                found.add(place if isinstance(place, int) else None)
        return found

    before = None
    while batch_axes != before:  # until one more step of the loop changes nothing
        before = dict(batch_axes)
        for start, end in zip(carried, body.outputs, strict=False):
            found = axes_followed(end)
            if start in batch_axes:
                found.add(batch_axes[start])
            if found:
                batch_axes[start] = _only_one(found)
    result = operand.equation.outputs.index(operand.output)
    if result < carried_count:
        return batch_axes.get(carried[result])
    axis_of_step = _only_one(axes_followed(body.outputs[result]))
    return None if axis_of_step is None else axis_of_step + 1  # the steps are stacked along a first axis


def _only_one(axes: set[int | None]) -> int | None:
    """The set's only member, or None if it has none or several."""
    return next(iter(axes)) if len(axes) == 1 else None


_RULES = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(numpy_rules.MOVES, _move),
    **{f"reduce_{name}": _reduction for name in ("and", "max", "min", "or", "prod", "sum", "xor")},
    **dict.fromkeys(["argmax", "argmin"], _reduction),
    **{f"cum{name}": _cumulative for name in ("logsumexp", "max", "min", "prod", "sum")},
    **{f"scatter{name}": _scatter for name in ("", "-add", "-max", "-min", "-mul", "-sub", "_max", "_min", "_mul")},
    "broadcast_in_dim": lambda operand: operand.aligned(operand.equation.params["broadcast_dimensions"]),
    "cholesky": lambda operand: operand.whole_along(-2, -1),
    "dot_general": _dot_general,
    "gather": _gather,
    "scan": _scan,
    "select_n": _select,
    "sort": lambda operand: operand.whole_along(operand.equation.params["dimension"]),
    "triangular_solve": _triangular_solve,
}
