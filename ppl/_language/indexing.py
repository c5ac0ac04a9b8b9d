"""Refuse an index that points outside its array, which JAX would clamp, wrap or drop in silence.

The checks use the values that the data gives an index, or that parameters can give it. A *lookup* is an equation of
the model's graph that picks entries by an index.

A bad index is allowed if it is *masked*, which means that its result is thrown away, as by `jnp.where`. A *trial* finds
that out: it adds a *shift* to what the index fetches, and sees whether the graph's outputs change.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ppl._graph import host
from ppl._graph.graph import Equation, Graph, trace
from ppl._language.lookups import LOOPS, has_lookups, lookups, out_of_range, shifted
from ppl._language.loop_indexing import LoopRun
from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError, at, first

_FAR = 1e6  # for a parameter on the whole line: beyond the length of an array that it could index
_NEAR_END = 15  # in a logit or a logarithm: within 1e-6 of a bound, which single precision still tells from it
_LONG_SHIFT = 30  # a judgement: past most thresholds in a body, and short of overflowing an exponential


class _BadIndex(NamedTuple):
    """An index that leaves its array, in the words of a refusal."""

    finding: str
    advice: str


def check_indices(graph: Graph, given: Mapping[int, np.ndarray] | None = None) -> None:
    """Refuse a graph in which a known index leaves its array. Some of its inputs may be `given` values."""
    if bad := _first_bad_index(_with_constants(graph, given or {}), graph.equations):
        raise ModelError(f"{bad.finding}. {bad.advice}")


def check_computed_indices(graph: Graph, inputs: Mapping[str, int], unbounded: Collection[str]) -> None:
    """Refuse an index that is worked out from these parameters, if it leaves its array at the ends of their range.

    `inputs` has the graph's input for each continuous parameter, and `unbounded` names those on the whole real line.
    """
    inputs = {name: variable for name, variable in inputs.items() if variable in graph.inputs}
    live = graph.depending_on(inputs.values())
    suspects = [equation for equation in graph.equations if _may_pick_by(graph, equation, live)]
    if not suspects:
        return
    generator = np.random.default_rng(0)
    for sides in ([-1], [1], [-1, 1], [-1, 1]):  # every element low, every element high, and twice each at random
        point = {}
        for name, variable in inputs.items():
            array_type = graph.types[variable]
            distance = _FAR if name in unbounded else _NEAR_END
            point[variable] = distance * generator.choice(sides, array_type.shape).astype(array_type.dtype)
        if bad := _first_bad_index(_with_constants(graph, point), suspects):
            raise ModelError(
                "an index that is worked out from a parameter can leave its array, where JAX would take another "
                f"entry in silence: at the end of that parameter's range, {bad.finding}. Give the "
                "parameter a prior with bounds, or say what is meant there with jnp.clip(index, 0, size - 1)"
            )


def _with_constants(graph: Graph, values: Mapping[int, np.ndarray]) -> Graph:
    """The graph with some of its inputs held at these values."""
    inputs = [variable for variable in graph.inputs if variable not in values]
    return replace(graph, inputs=inputs, constants={**graph.constants, **values})


def _may_pick_by(graph: Graph, equation: Equation, live: set[int]) -> bool:
    """Whether an equation has a lookup whose index is one of these variables, or within a scan is made from one."""
    if equation.name != "scan":
        return any(index in live for index, _ in lookups(graph, equation))
    body = Graph.of(equation.params["jaxpr"])
    live_inputs = [own for own, outer in zip(body.inputs, equation.inputs, strict=True) if outer in live]
    live_within = body.depending_on(live_inputs)
    return any(index in live_within for inner in body.equations for index, _ in lookups(body, inner))


def _first_bad_index(graph: Graph, equations: Sequence[Equation]) -> _BadIndex | None:
    """The first index of these equations that leaves its array and is not masked, or None."""
    known = host.Known(graph)
    for equation in equations:
        if equation.name in LOOPS and has_lookups(equation) and (bad := _bad_index_in_loop(graph, equation, known)):
            return bad
        for variable, size in lookups(graph, equation):
            index = known(variable)
            if index is None:
                continue
            is_wrong = np.asarray(out_of_range(index, size))
            if is_wrong.any() and not _is_masked(graph, equation, is_wrong):
                array = _array_name(graph, equation.inputs[:1])
                return _described(array, index, size, is_update=equation.name.startswith("scatter"))
    return None


def _is_masked(graph: Graph, lookup: Equation, is_wrong: np.ndarray) -> bool:
    """Whether the wrong indices add only zeros, or fetch what is thrown away: `jnp.where(code >= 0, a[code], 0)`."""
    points = _trial_points(graph)
    if lookup.name not in ("gather", "scatter-add") or not points:
        return False
    rows = graph.types[lookup.inputs[1]].shape[:-1]
    if is_wrong.size != math.prod(rows):
        return False
    window_axes = lookup.params["dimension_numbers"][0]  # those of the slice that each index fetches or adds
    flags = np.expand_dims(is_wrong.reshape(rows), window_axes)
    if lookup.name == "scatter-add":
        updates = graph.only(lookup.inputs[2])
        return not any(np.where(flags, host.evaluate(updates, point), 0).any() for point in points)

    def shifted_lookup(shift: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        fetched = np.asarray(host.apply(lookup, *operands))
        return np.asarray(shifted(fetched, shift))

    changes_outputs = partial(_changes_outputs, graph, lookup, shifted_lookup)
    if not changes_outputs(points[:1], [~flags]):
        return False  # even shifting what the valid indices fetch has no effect, so the trial shows nothing
    if changes_outputs(points, [flags]):
        return False
    # A shift of 1 may not cross a threshold, so long ones are tried too. They may leave a function's domain, and a mask
    # of 0 times NaN is NaN, so only finite results count.
    return not changes_outputs(points, [_LONG_SHIFT * flags, -_LONG_SHIFT * flags], only_finite=True)


def _bad_index_in_loop(graph: Graph, loop: Equation, known: host.Known) -> _BadIndex | None:
    """The first index within a loop or a branch that leaves its array, unless it is masked."""
    operands = list(map(known, loop.inputs))
    search = trace(lambda operands: LoopRun().equation(loop, operands)[1], operands)
    index, size, depends_on_parameters = host.evaluate(search.only(search.outputs), operands)
    if not size:  # `LoopRun` found no index out of range
        return None

    def shifted_loop(shift: float, *operands: np.ndarray) -> list[np.ndarray]:
        program = trace(lambda *values: LoopRun(shift).equation(loop, list(values))[0], *operands)
        return host.evaluate(program, *operands)

    points = _trial_points(graph)
    can_be_tried = points and not depends_on_parameters and not loop.effects
    if can_be_tried and not _changes_outputs(graph, loop, shifted_loop, points, [1]):
        return None
    array = _array_name(graph, loop.inputs)
    return _described(array, np.asarray(index), int(size), place=" within a loop or a branch")


def _trial_points(graph: Graph) -> list[list[np.ndarray]]:
    """Arbitrary inputs for a graph, and the same with the opposite signs. There are none if its data is traced."""
    if any(isinstance(value, jax.core.Tracer) for value in graph.constants.values()):
        return []
    generator = np.random.default_rng(0)
    point = [generator.uniform(-1, 1, graph.types[variable].shape) for variable in graph.inputs]
    return [point, [-value for value in point]] if point else [point]


def _changes_outputs(
    graph: Graph,
    tried: Equation,
    with_shift: Callable[..., PyTree],
    points: list[list[np.ndarray]],
    shifts: Sequence[np.ndarray | float],
    only_finite: bool = False,
) -> bool:
    """Whether any of the shifts changes the graph's outputs at any of the points.

    `with_shift(shift, *operands)` is run in place of the equation `tried`. With `only_finite`, an output that becomes
    NaN or infinite does not count as changed.
    """

    def outputs(point: list[np.ndarray], shift: np.ndarray | float) -> list[np.ndarray]:
        def apply(equation: Equation, *operands: np.ndarray) -> PyTree:
            return with_shift(shift, *operands) if equation is tried else host.apply(equation, *operands)

        return jax.tree.leaves(host.evaluate(graph, point, apply=apply))

    def differ(plain: np.ndarray, moved: np.ndarray) -> bool:
        counted = np.where(np.isfinite(moved), moved, plain) if only_finite else moved
        return not np.array_equal(plain, counted, equal_nan=True)

    for point in points:
        unshifted = outputs(point, 0)
        if any(any(map(differ, unshifted, outputs(point, shift))) for shift in shifts):
            return True
    return False


def _array_name(graph: Graph, variables: Sequence[int]) -> str:
    """How a message refers to one of these arrays: by the parameter that it came from, as discovery named it."""
    sources: dict[int, str] = {}

    def source_among(variables: Sequence[int]) -> str | None:
        return next((sources[variable] for variable in variables if variable in sources), None)

    for equation in graph.equations:
        name = equation.params["name"] if equation.name == "name" else source_among(equation.inputs)
        if name:
            sources.update(dict.fromkeys(equation.outputs, name))
    name = source_among(variables)
    return "an array" if name is None else f'param("{name}"), or an array computed from it,'


def _described(array: str, index: np.ndarray, size: int, is_update: bool = False, place: str = "") -> _BadIndex:
    """The words for the first entry of an index that is beyond its array, or else for its first −1."""
    is_beyond = (index >= size) | (index < -size)
    if not is_beyond.any():
        return _BadIndex(
            f"{array} is indexed by -1{at(first(index == -1))}{place}",
            "That is pandas' code for a missing label, and would wrap to the last group: drop those rows or label "
            f"them, or write {size - 1} if you mean the last",
        )
    row = first(is_beyond)
    advice = "The likely cause is codes that count from 1: subtract 1, or let ppl.index make them"
    if is_update:
        advice += ". To drop such updates, give the array a spare entry for them and slice it off"
    return _BadIndex(f"{array} has {size} entries but is indexed by {index[row]}{at(row)}{place}", advice)
