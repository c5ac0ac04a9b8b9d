"""Take the turns of a Python loop side by side. JAX unrolls such a loop, and XLA would compile each turn by itself.

Equations are alike if they do the same to operands that were made alike. No two of them then depend on each other, so
one equation with a batch axis can stand for them all.

A *turn* is one iteration of the loop. A *pool* is several arrays joined into one flat array, and a *view* gives the
places in a pool at which one value lies. A *kernel* is one piece of machine code that XLA compiles.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph import numpy_rules
from ppl._graph.graph import Equation, Graph, programs_of
from ppl._graph.vectorising import vectorised
from ppl._speedups.runs import taken
from ppl._utils.arrays import PyTree, Tensor

_LONG_LOOP = 8  # turns. A batch of fewer saves hardly more kernels than its own gathering adds
_LEAST_SAVED = 200  # equations. Fewer compile so quickly that batching them gains nothing
_MAX_SIZE = 1000  # of an array; a larger one costs more to copy into a batch than its own kernels do
_DEAR_TO_BATCH = "cond", "while"  # a batch would take every branch, and every turn of its longest loop


def run_batched(graph: Graph, data: PyTree, *unknowns: PyTree) -> PyTree:
    """The graph's outputs, with each group of alike equations run as one batched equation.

    The graph is run as it is if that would save few equations, or if it has effects or derivative rules of the user's.
    """
    if len(graph.equations) < _LEAST_SAVED or graph.has_user_rules or any(each.effects for each in graph.equations):
        return graph(data, *unknowns)
    groups = _alike(graph, len(jax.tree.leaves(data)))
    saved = sum(len(group) - 1 for group in groups if len(group) >= _LONG_LOOP)
    if saved < max(_LEAST_SAVED, len(graph.equations) / 4):
        return graph(data, *unknowns)
    values = _Values(graph, (data, *unknowns))
    for group in groups:
        if len(group) > 1:
            values.run_together(group)
        else:
            values.run(*group)
    return values.outputs()


def _alike(graph: Graph, data_count: int) -> list[list[Equation]]:
    """The groups of equations that are alike, in an order in which they can be run. The first inputs are data."""
    groups: dict[Hashable, list[Equation]] = {}
    origins: dict[int, Hashable] = dict.fromkeys(graph.inputs[:data_count], "data")  # equal if made alike
    depths: dict[int, int] = {}  # the longest chain of equations that leads to each variable
    differentiated = _differentiated(graph)

    def role(variable: int) -> Hashable:
        """What alike operands must share: their origin and type, or if they are large, the variable itself."""
        return (origins.get(variable), graph.types[variable]) if _is_small(graph, variable) else variable

    for equation in graph.equations:
        depth = 1 + max((depths.get(variable, 0) for variable in equation.inputs), default=0)
        key: Hashable = equation.outputs  # unique, so the equation is a group by itself
        if _is_worth_batching(equation) and all(_is_small(graph, variable) for variable in equation.outputs):
            has_slopes = tuple(variable in differentiated for variable in equation.outputs)
            key = depth, equation.key, tuple(map(role, equation.inputs)), has_slopes
        group = groups.setdefault(key, [])
        group.append(equation)
        depths |= dict.fromkeys(equation.outputs, depth)
        origins |= zip(equation.outputs, group[0].outputs, strict=True)
        if equation.name == "slice":  # x[0] and x[1] count as made alike, as each turn takes its own slice
            origins[equation.outputs[0]] = origins.get(equation.inputs[0])
    return sorted(groups.values(), key=lambda group: depths[group[0].outputs[0]])


def _differentiated(graph: Graph) -> set[int]:
    """The variables that a gradient passes through.

    They are never batched with other variables. Those would get a zero cotangent, and if one had an infinite slope, 0 ×
    ∞ would put NaN in the gradient.
    """
    found = set(jax.tree.leaves(graph.outputs))
    for equation in reversed(graph.equations):
        reached = [graph.types[variable] for variable in found.intersection(equation.outputs)]
        if equation.name != "stop_gradient" and any(jnp.issubdtype(kind.dtype, jnp.inexact) for kind in reached):
            found.update(equation.inputs)
    return found


def _is_worth_batching(equation: Equation) -> bool:
    """Whether an equation neither is nor contains a `cond` or a `while`."""
    inner = (each for program in programs_of(equation.eqn) for each in Graph.of(program).equations)
    return equation.name not in _DEAR_TO_BATCH and all(map(_is_worth_batching, inner))


def _is_small(graph: Graph, variable: int) -> bool:
    """Whether a variable may be copied into a batch: it is a small, non-empty array of a NumPy type."""
    kind = graph.types[variable]
    return isinstance(getattr(kind, "dtype", None), np.dtype) and 0 < kind.size <= _MAX_SIZE


class _ArrayPool:
    """Arrays of one type, end to end.

    Gathering from a pool takes one kernel, where stacking takes one for each part.
    """

    def __init__(self, arrays: Sequence[Tensor]) -> None:
        self._arrays = arrays
        self.size = sum(map(np.size, arrays))

    @cached_property
    def flat(self) -> Array:
        return lax.concatenate([lax.reshape(array, (np.size(array),)) for array in self._arrays], 0)


class _View(NamedTuple):
    """Where a value lies in a pool."""

    pool: _ArrayPool
    places: np.ndarray  # in the shape of the value


class _Values:
    """The values of a run. One that was made in a batch is taken out of it only if it is needed by itself."""

    def __init__(self, graph: Graph, arguments: Sequence[PyTree]) -> None:
        self._graph = graph
        self._singles = graph.constants | graph.literals
        self._singles |= zip(graph.inputs, jax.tree.leaves(arguments), strict=True)
        self._batches: dict[tuple[int, ...], Array] = {}
        self._views: dict[int, _View] = {}
        # Each argument has pools of its own, so that data stays apart from unknowns.
        for argument in jax.tree.unflatten(jax.tree.structure(arguments), graph.inputs):
            for variables in self._by_type(jax.tree.leaves(argument)):
                self._note_views(variables, _ArrayPool([self._singles[each] for each in variables]))

    def _by_type(self, variables: Iterable[int]) -> list[list[int]]:
        """The small variables among these, in a list for each type."""
        found: dict[np.dtype, list[int]] = {}
        for variable in filter(partial(_is_small, self._graph), variables):
            found.setdefault(self._graph.types[variable].dtype, []).append(variable)
        return list(found.values())

    def _note_views(self, variables: Sequence[int], pool: _ArrayPool) -> None:
        """Note that these variables lie end to end in a pool."""
        start = 0
        for variable in variables:
            kind = self._graph.types[variable]
            self._views[variable] = _View(pool, start + np.arange(kind.size, dtype=np.int32).reshape(kind.shape))
            start += kind.size

    def _view(self, variable: int) -> _View:
        """Where a value lies. One that is in no pool gets a pool of its own."""
        if variable not in self._views:
            self._note_views([variable], _ArrayPool([self._singles[variable]]))
        return self._views[variable]

    def _single(self, variable: int) -> Tensor:
        """A value by itself."""
        if variable not in self._singles:
            pool, places = self._views[variable]
            self._singles[variable] = _part(pool.flat, places.flat[0], places.shape)
        return self._singles[variable]

    def _joined(self, variables: Sequence[int]) -> Array:
        """The values, end to end."""
        views = list(map(self._view, variables))
        pools = list(dict.fromkeys(view.pool for view in views))
        starts = dict(zip(pools, np.cumsum([0, *(pool.size for pool in pools)], dtype=np.int32), strict=False))
        places = np.concatenate([starts[pool] + each.ravel() for pool, each in views])
        return taken(lax.concatenate([pool.flat for pool in pools], 0), places)

    def _operand(self, variables: tuple[int, ...]) -> tuple[Tensor, int | None]:
        """One operand of a group of equations, and its batch axis. `variables` has that operand of each equation.

        If they all have one value, it returns that value and None. Otherwise it returns the values stacked, and 0.
        """
        first = variables[0]
        literals = self._graph.literals
        if all(variable in literals for variable in variables):
            values = np.array([literals[variable] for variable in variables], self._graph.types[first].dtype)
            are_equal = values.tobytes() == values[:1].tobytes() * len(values)  # by bytes, for NaN and −0.0
            return (literals[first], None) if are_equal else (values, 0)
        if len(set(variables)) == 1:
            return self._single(first), None
        if variables not in self._batches:
            self._batches[variables] = self._joined(variables).reshape(-1, *self._graph.types[first].shape)
        return self._batches[variables], 0

    def run(self, equation: Equation) -> None:
        """Run one equation by itself.

        A small slice is also noted as a view of its operand, so that a batch can gather from the operand directly.
        """
        results = equation.bind(*map(self._single, equation.inputs))
        self._singles.update(zip(equation.outputs, jax.tree.leaves(results), strict=True))
        if equation.name == "slice" and _is_small(self._graph, equation.outputs[0]):
            pool, places = self._view(equation.inputs[0])
            sliced = numpy_rules.MOVES["slice"](places, **equation.params)
            self._views[equation.outputs[0]] = _View(pool, np.asarray(sliced))

    def run_together(self, group: Sequence[Equation]) -> None:
        """Run equations that are alike as one, with a batch axis."""
        columns = zip(*(equation.inputs for equation in group), strict=True)
        operands, axes = zip(*map(self._operand, columns), strict=True)
        outputs = list(zip(*(equation.outputs for equation in group), strict=True))

        def turn(_number: Array, own: list[Array | None]) -> PyTree:
            """One equation's results. `_number` is unused, but gives `vmap` an axis if every operand is shared."""
            shared_or_own = zip(operands, own, strict=True)
            return group[0].bind(*(shared if each is None else each for shared, each in shared_or_own))

        batched = [None if axis is None else operand for operand, axis in zip(operands, axes, strict=True)]
        results = vectorised(turn)(np.arange(len(group)), batched)
        for variables, batch in zip(outputs, jax.tree.leaves(results), strict=True):
            self._batches[variables] = batch
            self._note_views(variables, _ArrayPool([batch]))

    def outputs(self) -> PyTree:
        """The graph's outputs. The small ones are neighbouring parts of one array, which XLA packs with one kernel."""
        variables, structure = jax.tree.flatten(self._graph.outputs)
        parts = {}  # by type, an iterator over the small outputs, in their order
        for alike in self._by_type(variables):
            shapes = [self._graph.types[variable].shape for variable in alike]
            starts = np.cumsum([0, *(self._graph.types[variable].size for variable in alike)])
            parts[self._graph.types[alike[0]].dtype] = map(partial(_part, self._joined(alike)), starts, shapes)
        found = (
            next(parts[self._graph.types[each].dtype]) if _is_small(self._graph, each) else self._single(each)
            for each in variables
        )
        return jax.tree.unflatten(structure, found)


def _part(flat: Array, start: int, shape: tuple[int, ...]) -> Array:
    """The array of this shape that lies in a flat one from `start` on."""
    return lax.reshape(lax.slice(flat, (start,), (start + np.prod(shape, dtype=int),)), shape)
