"""Sum a function over rows in blocks that fit the cache, with each block's value and gradient taken in one pass.

Very many blocks form parts, which can run side by side: on the cores of a CPU, or one on each of several devices. How
many there are depends on the data alone, so the rounding does not depend on how many cores there are.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.expression import ONE, Expression, Values
from ppl._graph.graph import WRAPPERS, Graph, trace
from ppl._graph.rows import RowFunction, Rows, is_resizable, resized, resized_inputs
from ppl._speedups.hoisting import Hoisted, hoist
from ppl._speedups.peephole import rewritten
from ppl._utils.arrays import PyTree, Shape

_BLOCK_NUMBERS, _BLOCK_ROWS = 2**15, 2**12
_PART_OPERATIONS, _MIN_PARTS, _MAX_PARTS = 2**22, 4, 16
_ALIGNMENT = 64  # bytes


class Hardware(NamedTuple):
    on_cpu: bool = True
    devices: int = 1  # that the rows are split over


class RowSum(NamedTuple):
    block: Hoisted  # its value and gradients, of (its data, the shared values)
    data_of: Callable[[int], PyTree]  # a block, by number
    blocks: int
    operations: float
    shared: list[int]
    varying: list[int]  # the shared variables that it has gradients in
    factor: Expression = ONE  # of the whole sum

    @property
    def variables(self) -> tuple[int, ...]:
        return (*self.shared, *self.factor.variables)

    def data(self, parts: int) -> PyTree:
        """Every block's arrays, by part and block."""
        shape = parts, -(-self.blocks // parts)

        tables = jax.tree.map(lambda like: aligned_empty((*shape, *like.shape), like.dtype), self.data_of(0))
        for number, place in enumerate(np.ndindex(shape)):
            for table, array in zip(*map(jax.tree.leaves, (tables, self.data_of(number))), strict=True):
                table[place] = array
        return tables

    def whole(self) -> Callable[[Values], Array]:
        if self.blocks == 1:
            return lambda values: self._value(values, lambda one: one(self.data_of(0)))
        data = jax.tree.map(operator.itemgetter(0), self.data(1))
        return lambda values: self.part(values, data)

    def part(self, values: Values, data: PyTree) -> Array:
        """The sum over some blocks."""
        return self._value(values, lambda one: _summed(one, data))

    def sharded(self, values: Values, data: PyTree) -> Array:
        """The sum, from arrays by block and device."""
        return self._value(values, lambda one: jax.tree.map(lambda sums: sums.sum(0), _summed(jax.vmap(one), data)))

    def _value(self, values: Values, over_blocks: Callable[[Callable[[PyTree], PyTree]], PyTree]) -> Array:
        shared = [lax.stop_gradient(values[variable]) for variable in self.shared]
        value, gradients = over_blocks(lambda data: self.block.rest(self.block.unpack(data), shared))
        return self.factor.of(values) * with_gradients(
            value, gradients, [values[variable] for variable in self.varying]
        )


def aligned_empty(shape: Shape, dtype: Any) -> np.ndarray:
    """An array that a CPU device shares, where it would copy another."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def count_parts(sums: Sequence[RowSum]) -> int:
    """How many parts suit the cores of a CPU: a power of 2, and each long enough to be worth a call of its own."""
    parts = 2 ** int(max((each.operations / _PART_OPERATIONS for each in sums), default=0)).bit_length() // 2
    return min(parts, _MAX_PARTS) if parts >= _MIN_PARTS else 1


def row_sum(
    rows: Rows,
    function: RowFunction,
    terms: Callable[..., Array],
    statistics: Sequence[np.ndarray],
    chosen: np.ndarray | None,
    hardware: Hardware,
) -> RowSum | None:
    """Σ terms(the function's outputs, *statistics) over the chosen rows, for which the statistics are, rows first."""
    types, count = rows.graph.types, rows.size if chosen is None else len(chosen)
    varying = [variable for variable in function.shared if variable in rows.live and types[variable].dtype.kind == "f"]

    def total(
        unknowns: list[Array], data: list[Array], by_row: list[Array], is_real: Array, shared: list[Array]
    ) -> Array:
        values = dict(zip(function.shared, shared, strict=True)) | dict(zip(varying, unknowns, strict=True))
        found = terms(function.graph(list(values.values()), data), *by_row)
        return jnp.sum(jnp.where(is_real, found.sum([a for a, n in enumerate(found.shape) if n != rows.size]), 0))

    def value_and_grad(data: list[Array], by_row: list[Array], is_real: Array, shared: list[Array]) -> Any:
        unknowns = [shared[function.shared.index(variable)] for variable in varying]
        return jax.value_and_grad(total)(unknowns, data, by_row, is_real, shared)

    by_row = [jax.ShapeDtypeStruct((rows.size, *each.shape[1:]), jnp.result_type(float)) for each in statistics]
    examples = rows.graph.shapes(function.data), by_row, jax.ShapeDtypeStruct((rows.size,), bool)
    whole = trace(value_and_grad, *examples, rows.graph.shapes(function.shared), inline=WRAPPERS)
    if not varying or not is_resizable(whole, rows.size):
        return None
    width = sum(each.size for each in jax.tree.leaves(examples[:2])) // rows.size
    tables = sum(types[variable].size for variable in varying)
    room = count if chosen is None else _rounded_up(count)
    # Each block adds to the gradient of every table, so it must be long beside those.
    longest = max(min(_BLOCK_ROWS, _BLOCK_NUMBERS // width), 4 * tables, 64) if hardware.on_cpu else room
    blocks = hardware.devices * -(-room // (hardware.devices * longest))
    length = 8 * -(-room // (8 * blocks))
    block = _for_block(whole, rows.size, length, len(function.shared), hardware.on_cpu)

    # Additions into one place wait for each other, so rows that were sorted by group are dealt out of order.
    start = int(count * 0.618) if any(equation.name == "scatter-add" for equation in whole.equations) else 1
    stride = next(stride for stride in itertools.count(start) if math.gcd(stride, count) == 1)

    def data_of(number: int) -> PyTree:
        places = number * length + np.arange(length)
        taken = places * stride % count  # the padding repeats real rows, on which nothing can go wrong
        sources = taken if chosen is None else chosen[taken]
        data = [
            rows.known(variable)[(slice(None),) * (rows.axis(variable) or 0) + (sources,)] for variable in function.data
        ]
        data += [*(each[taken].astype(by_row[0].dtype) for each in statistics), places < count]
        return block.prepare(data)

    return RowSum(block, data_of, blocks, blocks * block.rest.operations(), function.shared, varying)


def _rounded_up(count: int) -> int:
    """The count rounded up to one of four sizes in each doubling, so that other data seldom needs another program."""
    unit = max(8, 2 ** (count.bit_length() - 3))
    return -(-count // unit) * unit


def _for_block(whole: Graph, old: int, new: int, shared: int, on_cpu: bool) -> Hoisted:
    examples = resized_inputs(whole, old, new)
    graph = trace(resized(whole.only(whole.outputs), old, new), *examples)
    return hoist(
        trace(quicker, *examples) if (quicker := rewritten(graph, on_cpu, is_shuffled=True)) else graph, varying=shared
    )


def _summed(one: Callable[[PyTree], PyTree], blocks: PyTree) -> PyTree:
    one = jax.jit(one, inline=True)  # so that it is traced once
    kinds = jax.eval_shape(one, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), blocks))
    zeros = jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), kinds)
    return lax.scan(lambda sums, data: (jax.tree.map(jnp.add, sums, one(data)), None), zeros, blocks)[0]


@jax.custom_jvp
def with_gradients(value: Array, gradients: list[Array], unknowns: list[Array]) -> Array:
    """A value whose gradients in some unknowns have been worked out already."""
    return value


@with_gradients.defjvp
def _by_gradients(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
    return primals[0], sum(
        jnp.sum(gradient * tangent) for gradient, tangent in zip(primals[1], tangents[2], strict=True)
    )
