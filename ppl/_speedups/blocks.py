"""Sum a function over rows in blocks that fit the cache, with each block's value and gradient taken in one pass.

A *block* is a fixed number of rows. Where there are very many blocks they are divided into *parts*, which run side by
side on the cores of a CPU, or one on each of several devices. On a CPU the number of parts depends on the data alone,
so the rounding does not depend on how many cores there are.

Variables are numbers in the model's graph. The shared ones are those that every row reads, such as coefficients.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import DTypeLike

from ppl._graph.expression import ONE, Expression, Values
from ppl._graph.graph import WRAPPERS, Graph, trace
from ppl._graph.rows import RowFunction, RowGraph, is_resizable, resized, resized_inputs
from ppl._speedups.devices import suited_to_device
from ppl._speedups.hoisting import Hoisted, hoist
from ppl._utils.arrays import PyTree, Shape

_BLOCK_NUMBERS = 2**15  # of a block's data: 256 kB, which leaves room in a core's own cache
_BLOCK_ROWS = 2**12  # so that a few temporary vectors fit there too
_PART_OPERATIONS = 2**22  # about a millisecond, beside which a call from Python is cheap
_MIN_PARTS = 4  # with less work than that, a core for each of the four chains does as well
_MAX_PARTS = 16  # more would only add calls on the usual machine
_ALIGNMENT = 64  # bytes, as XLA wants of memory that it shares

BlockFunction = Callable[[PyTree], PyTree]  # from a block's data, to its value and gradients


class Hardware(NamedTuple):
    """Where a sum over rows will run."""

    on_cpu: bool = True
    devices: int = 1  # that the rows are split over


class RowSum(NamedTuple):
    """A sum over rows, as a function of the variables that they share."""

    block: Hoisted  # one block's value and gradients, of its data and the shared values
    data_of: Callable[[int], PyTree]  # a block's data, by its number
    blocks: int
    operations: float
    shared: list[int]
    varying: list[int]  # the shared variables that it has gradients in
    factor: Expression = ONE  # multiplies the whole sum

    @property
    def variables(self) -> tuple[int, ...]:
        return (*self.shared, *self.factor.variables)

    def data(self, parts: int) -> PyTree:
        """The arrays of all the blocks, stacked by part and block. Blocks of padding make the parts equally long."""
        shape = parts, math.ceil(self.blocks / parts)
        tables = jax.tree.map(lambda like: aligned_empty((*shape, *like.shape), like.dtype), self.data_of(0))
        for number, place in enumerate(np.ndindex(shape)):
            for table, array in zip(jax.tree.leaves(tables), jax.tree.leaves(self.data_of(number)), strict=True):
                table[place] = array
        return tables

    def whole(self) -> Expression:
        """An expression for the sum over all the blocks. It holds their data, and so needs only the shared values."""
        if self.blocks == 1:
            return Expression(self.variables, lambda values: self._value(values, lambda one: one(self.data_of(0))))
        data = jax.tree.map(operator.itemgetter(0), self.data(1))
        return Expression(self.variables, lambda values: self.part(values, data))

    def part(self, values: Values, data: PyTree) -> Array:
        """The sum over some blocks."""
        return self._value(values, lambda one: _summed(one, data))

    def sharded(self, values: Values, data: PyTree) -> Array:
        """The sum, from arrays by block and device."""
        return self._value(values, lambda one: jax.tree.map(lambda sums: sums.sum(0), _summed(jax.vmap(one), data)))

    def _value(self, values: Values, over_blocks: Callable[[BlockFunction], PyTree]) -> Array:
        """The sum, with its gradients attached. `over_blocks` adds up a block's function over the blocks."""
        shared = [lax.stop_gradient(values[variable]) for variable in self.shared]
        value, gradients = over_blocks(lambda data: self.block.rest(self.block.unpack(data), shared))
        unknowns = [values[variable] for variable in self.varying]
        return self.factor.of(values) * with_gradients(value, gradients, unknowns)


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An empty array whose memory a CPU device can share, so that it makes no copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def count_parts(sums: Sequence[RowSum]) -> int:
    """How many parts suit the cores of a CPU: a power of 2, and each long enough to be worth a call of its own."""
    parts = max((each.operations for each in sums), default=0) / _PART_OPERATIONS
    return min(2 ** int(math.log2(parts)), _MAX_PARTS) if parts >= _MIN_PARTS else 1


def row_sum(
    rows: RowGraph,
    function: RowFunction,
    terms: Callable[..., Array],
    statistics: Sequence[np.ndarray],
    chosen: np.ndarray | None,
    hardware: Hardware,
) -> RowSum | None:
    """Prepare Σ terms(the function's outputs, *statistics), over the `chosen` rows or else all, to run in blocks.

    `statistics` are further arrays of data, with one entry along their first axis for each row that is summed. The
    value and gradient are traced on all the rows, and then resized to one block. It gives None if that cannot be done,
    or if the function reads no shared float that depends on a parameter.
    """
    types = rows.graph.types
    varying = [variable for variable in function.shared if variable in rows.live and types[variable].dtype.kind == "f"]

    def value_and_grad(data: list[Array], by_row: list[Array], is_real: Array, shared: list[Array]) -> PyTree:
        """The sum over the rows that are real and not padding, and its gradients in the varying variables."""
        values = dict(zip(function.shared, shared, strict=True))

        def total(unknowns: list[Array]) -> Array:
            arguments = values | dict(zip(varying, unknowns, strict=True))
            found = terms(function.graph(list(arguments.values()), data), *by_row)
            other_axes = [axis for axis, length in enumerate(found.shape) if length != rows.size]
            return jnp.sum(jnp.where(is_real, found.sum(other_axes), 0))

        return jax.value_and_grad(total)([values[variable] for variable in varying])

    dtype = jnp.result_type(float)
    by_row = [jax.ShapeDtypeStruct((rows.size, *each.shape[1:]), dtype) for each in statistics]
    data = rows.graph.shapes(function.data)
    is_real = jax.ShapeDtypeStruct((rows.size,), bool)
    whole = trace(value_and_grad, data, by_row, is_real, rows.graph.shapes(function.shared), inline=WRAPPERS)
    if not varying or not is_resizable(whole, rows.size):
        return None
    count = rows.size if chosen is None else len(chosen)
    blocks, length = _blocks_and_length(
        rows=count if chosen is None else _rounded_up(count),
        width=sum(each.size for each in data + by_row) // rows.size,
        unknowns=sum(types[variable].size for variable in varying),
        hardware=hardware,
    )
    examples = resized_inputs(whole, rows.size, length)
    graph = trace(resized(whole.only(whole.outputs), rows.size, length), *examples)
    block = hoist(suited_to_device(graph, hardware.on_cpu, *examples), varying=len(function.shared))
    stride = _stride(whole, count)

    def data_of(number: int) -> PyTree:
        """The prepared data of one block, with flags for the rows that are real and not padding."""
        places = number * length + np.arange(length)
        taken = places * stride % count  # the padding repeats real rows, on which nothing can go wrong
        sources = taken if chosen is None else chosen[taken]
        arrays = [np.moveaxis(rows.by_row(each)[sources], 0, rows.axis(each) or 0) for each in function.data]
        return block.prepare([*arrays, *(each[taken].astype(dtype) for each in statistics), places < count])

    return RowSum(block, data_of, blocks, blocks * block.rest.operations(), function.shared, varying)


def _blocks_and_length(rows: int, width: int, unknowns: int, hardware: Hardware) -> tuple[int, int]:
    """The number of blocks and the rows in each, for so many rows of `width` numbers.

    The length is a multiple of 8, to fill whole vector registers. Off a CPU, each device gets one block.
    """
    longest = rows
    if hardware.on_cpu:  # each block adds to the gradient of every unknown, so it must be long beside those
        longest = max(min(_BLOCK_ROWS, _BLOCK_NUMBERS // width), 4 * unknowns, 64)
    blocks = hardware.devices * math.ceil(rows / (hardware.devices * longest))
    return blocks, 8 * math.ceil(rows / (8 * blocks))


def _rounded_up(count: int) -> int:
    """The count rounded up to one of four sizes in each doubling, so that other data seldom needs another program."""
    unit = max(8, 2 ** (count.bit_length() - 3))
    return unit * math.ceil(count / unit)


def _stride(graph: Graph, count: int) -> int:
    """The step, modulo `count`, from each row that the blocks take to the next.

    It is 1 unless the graph has a scatter-add. Additions into one place wait for each other, so the step is then about
    0.618 × count, which spreads out neighbouring rows even if the data is sorted by group. The step is coprime to
    `count`, so no row is missed.
    """
    if all(equation.name != "scatter-add" for equation in graph.equations):
        return 1
    return next(stride for stride in itertools.count(int(count * 0.618)) if math.gcd(stride, count) == 1)


def _summed(one: BlockFunction, blocks: PyTree) -> PyTree:
    """The sum of a function over the first axis of some arrays."""
    one = jax.jit(one, inline=True)  # so that it is traced once
    kinds = jax.eval_shape(one, jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), blocks))
    zeros = jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), kinds)
    return lax.scan(lambda sums, data: (jax.tree.map(jnp.add, sums, one(data)), None), zeros, blocks)[0]


@jax.custom_jvp
def with_gradients(value: Array, gradients: list[Array], unknowns: list[Array]) -> Array:
    """The value, with a derivative rule that makes `gradients` its gradients in `unknowns`."""
    return value


@with_gradients.defjvp
def _by_gradients(primals: PyTree, tangents: PyTree) -> PyTree:
    value, gradients, _ = primals
    _, _, moves = tangents
    return value, sum(jnp.sum(gradient * move) for gradient, move in zip(gradients, moves, strict=True))
