"""Refuse an index that points outside its array, which JAX would clamp, wrap or drop in silence.

It goes by the values that the data gives the index, or that parameters can give it.
One whose result is thrown away, as by `jnp.where`, is allowed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl._graph import host
from ppl._graph.graph import Equation, Graph, trace
from ppl._language.lookups import LOOPS, has_lookups, lookups, out_of_range
from ppl._language.loop_indexing import LoopRun
from ppl._utils.errors import ModelError, at, first

_FAR = 1e6  # for a parameter on the whole line: beyond the length of an array that it could index
_NEAR_END = 15  # in a logit or a logarithm: within 1e-6 of a bound, which single precision still tells from it


def check_indices(graph: Graph, among: Sequence[Equation] | None = None) -> None:
    """Check the lookups of a graph, or just those of some of its equations."""
    known, names = host.Known(graph), dict[int, str]()  # the parameter that each variable came from
    for equation in graph.equations:
        name = next((names[variable] for variable in equation.inputs if variable in names), None)
        if name := equation.params["name"] if equation.name == "name" else name:
            names.update(dict.fromkeys(equation.outputs, name))
        if among is not None and not any(equation is each for each in among):
            continue
        if equation.name in LOOPS and has_lookups(equation):
            _check_loop(graph, equation, known, name)
        for variable, size in lookups(graph, equation):
            if (index := known(variable)) is None or not (wrong := out_of_range(index, size)).any():
                continue
            if not _is_masked(graph, equation, wrong):
                raise _refusal(
                    index, size, names.get(equation.inputs[0]), is_update=equation.name.startswith("scatter")
                )


def check_computed_indices(graph: Graph, inputs: Mapping[str, int], unbounded: Collection[str]) -> None:
    """Refuse an index that is worked out from these parameters, if it leaves its array at the ends of their range."""
    inputs = {name: variable for name, variable in inputs.items() if variable in graph.inputs}
    live = graph.depending_on(inputs.values())
    picking = [equation for equation in graph.equations if _may_pick_by(graph, equation, live)]
    if not picking:
        return
    generator = np.random.default_rng(0)
    for ends in ([-1], [1], [-1, 1], [-1, 1]):
        point = {}
        for name, variable in inputs.items():
            kind = graph.types[variable]
            point[variable] = generator.choice(ends, kind.shape).astype(kind.dtype) * (
                _FAR if name in unbounded else _NEAR_END
            )
        others = [variable for variable in graph.inputs if variable not in point]
        try:
            check_indices(replace(graph, inputs=others, constants=graph.constants | point), picking)
        except ModelError as error:
            raise ModelError(
                "an index that is worked out from a parameter can leave its array, where JAX would take another "
                f"entry in silence: at the end of that parameter's range, {str(error).partition('. ')[0]}. Give the "
                "parameter a prior with bounds, or say what is meant there with jnp.clip(index, 0, size - 1)"
            ) from None


def _may_pick_by(graph: Graph, equation: Equation, live: set[int]) -> bool:
    """Whether an equation has a lookup whose index may be one of these variables, or be rounded from them."""
    if equation.name != "scan":
        return any(variable in live for variable, _ in lookups(graph, equation))
    body = Graph.of(equation.params["jaxpr"])
    inner = body.depending_on(own for own, outer in zip(body.inputs, equation.inputs, strict=True) if outer in live)
    return any(variable in inner for each in body.equations for variable, _ in lookups(body, each))


def _some_point(graph: Graph) -> list[np.ndarray] | None:
    if any(isinstance(value, jax.core.Tracer) for value in graph.constants.values()):
        return None
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, graph.types[variable].shape) for variable in graph.inputs]


def _are_same(arrays: Any, others: Any) -> bool:
    pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(others), strict=True)
    return all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)


def _is_masked(graph: Graph, lookup: Equation, wrong: np.ndarray) -> bool:
    """Whether these indices add only zeros; or fetch what is thrown away, as in `jnp.where(code >= 0, a[code], 0)`."""
    if lookup.name not in ("gather", "scatter-add") or (point := _some_point(graph)) is None:
        return False
    if wrong.size != np.prod(rows := graph.types[lookup.inputs[1]].shape[:-1]):
        return False
    flags = np.expand_dims(wrong.reshape(rows), lookup.params["dimension_numbers"][0])
    if lookup.name == "scatter-add":
        return not np.where(flags, host.evaluate(graph.only(lookup.inputs[2]), point), 0).any()

    def outputs(shift: Any) -> Any:
        def apply(equation: Equation, *operands: Any) -> Any:
            return host.apply(equation, *operands) + shift if equation is lookup else host.apply(equation, *operands)

        return host.evaluate(graph, point, apply=apply)

    plain = outputs(0)
    return not _are_same(plain, outputs(~flags)) and _are_same(plain, outputs(flags))


def _check_loop(graph: Graph, loop: Equation, known: host.Known, name: str | None) -> None:
    operands = list(map(known, loop.inputs))
    search = trace(lambda operands: LoopRun().equation(loop, operands)[1], operands)
    index, size, may_be_reached = host.evaluate(search.only(search.outputs), operands)
    if not size:
        return

    def outputs(shift: float) -> Any:
        def apply(equation: Equation, *operands: Any) -> Any:
            if equation is not loop:
                return host.apply(equation, *operands)
            return host.evaluate(
                trace(lambda *each: LoopRun(shift).equation(loop, list(each))[0], *operands), *operands
            )

        return host.evaluate(graph, point, apply=apply)

    point = _some_point(graph)
    if may_be_reached or point is None or loop.effects or not _are_same(outputs(0), outputs(1)):
        raise _refusal(np.asarray(index), int(size), name, place=" within a loop or a branch")


def _refusal(index: np.ndarray, size: int, name: str | None, is_update: bool = False, place: str = "") -> ModelError:
    what = "an array" if name is None else f'param("{name}"), or an array computed from it,'
    if (beyond := (index >= size) | (index < -size)).any():
        row = first(beyond)
        to_drop = ". To drop such updates, give the array a spare entry for them and slice it off" if is_update else ""
        return ModelError(
            f"{what} has {size} entries but is indexed by {index[row]}{at(row)}{place}. The likely cause is codes that "
            f"count from 1: subtract 1, or let ppl.index make them{to_drop}"
        )
    return ModelError(
        f"{what} is indexed by -1{at(first(index == -1))}{place}. That is pandas' code for a missing label, and "
        f"would wrap to the last group: drop those rows or label them, or write {size - 1} if you mean the last"
    )
