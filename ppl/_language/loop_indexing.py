"""Run the loops and branches of a graph on what the data decides, to find an index within them that is out of range.

A value that depends on a parameter is None here. The run is traced, so a long loop costs no Python.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._graph.graph import WRAPPERS, Equation, Graph, scan_counts
from ppl._language.lookups import LOOPS, has_lookups, lookups, out_of_range

Values = list[Any]


def _either(offence: Array, other: Array) -> Array:
    """An offence is an index and its array's size, or 0 for none; and whether a parameter decides if it is reached."""
    return jnp.where(offence[1] > 0, offence, other)


def _body(equation: Equation, name: str) -> Graph:
    return Graph.of(equation.params[name], inline=WRAPPERS)


class LoopRun:
    """`shift` is added to whatever an index out of range fetches, which shows whether that is thrown away."""

    def __init__(self, shift: float = 0) -> None:
        self._shift = shift

    def graph(self, graph: Graph, inputs: Sequence[Any], columns: Sequence[int] = ()) -> tuple[Values, Array]:
        """A graph's outputs and its first offence. `columns` are the inputs that are one row of an array."""
        values = graph.constants | graph.literals | dict(zip(graph.inputs, inputs, strict=True))
        offence = jnp.zeros(3, int)
        for equation in graph.equations:
            results, found = self.equation(equation, [values[variable] for variable in equation.inputs])
            for variable, size in lookups(graph, equation):
                if values[variable] is None or not (index := jnp.asarray(values[variable])).size:
                    continue
                wrong = out_of_range(index, size, variable in columns).ravel()
                offence = _either(offence, wrong.any() * jnp.array([index.ravel()[wrong.argmax()], size, 0], int))
                if self._shift and results[0] is not None:
                    results[0] = (results[0] + self._shift * wrong.any()).astype(results[0].dtype)
            values.update(zip(equation.outputs, results, strict=True))
            offence = offence if found is None else _either(offence, found)
        return [values[variable] for variable in jax.tree.leaves(graph.outputs)], offence

    def equation(self, equation: Equation, operands: Values) -> tuple[Values, Any]:
        if equation.name in LOOPS and has_lookups(equation):
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[equation.name](equation, operands)
        if equation.effects or any(each is None for each in operands):
            return [None] * len(equation.outputs), None
        result = equation.bind(*operands)
        return list(result) if equation.primitive.multiple_results else [result], None

    @staticmethod
    def _settled(body: Graph, inputs: Values, first: int, count: int) -> Values:
        """The inputs of a loop's body, less the carried ones that come to depend on a parameter."""
        inputs = list(inputs)
        while True:
            unknown = body.depending_on(
                variable for variable, each in zip(body.inputs, inputs, strict=True) if each is None
            )
            lost = [first + k for k in range(count) if body.outputs[k] in unknown and inputs[first + k] is not None]
            if not lost:
                return inputs
            inputs = [None if place in lost else each for place, each in enumerate(inputs)]

    @staticmethod
    def _like(carry: Values, outputs: Values) -> Values:
        return [None if old is None else new for old, new in zip(carry, outputs, strict=False)]

    def _scan(self, equation: Equation, operands: Values) -> tuple[Values, Array]:
        body, parameters = _body(equation, "jaxpr"), equation.params
        fixed, carried = scan_counts(equation, body)
        inputs = self._settled(body, operands, fixed, carried)

        def turn(state: tuple[Values, Array], rows: Values) -> tuple[tuple[Values, Array], Values]:
            outputs, found = self.graph(body, [*inputs[:fixed], *state[0], *rows], body.inputs[fixed + carried :])
            return (self._like(state[0], outputs), _either(state[1], found)), outputs[carried:]

        start, scanned = (inputs[fixed : fixed + carried], jnp.zeros(3, int)), inputs[fixed + carried :]
        (carry, offence), stacked = lax.scan(turn, start, scanned, parameters["length"], parameters["reverse"])
        return [*carry, *stacked], offence

    def _while(self, equation: Equation, operands: Values) -> tuple[Values, Array]:
        test, body = _body(equation, "cond_jaxpr"), _body(equation, "body_jaxpr")
        tested, fixed = equation.params["cond_nconsts"], equation.params["body_nconsts"]
        inputs = self._settled(body, operands[tested:], fixed, len(equation.outputs))

        def goes_on(state: tuple[Values, Array]) -> Any:
            return self.graph(test, [*operands[:tested], *state[0]])[0][0]

        def turn(state: tuple[Values, Array]) -> tuple[Values, Array]:
            outputs, found = self.graph(body, [*inputs[:fixed], *state[0]])
            return self._like(state[0], outputs), _either(state[1], found)

        start = inputs[fixed:], jnp.zeros(3, int)
        if goes_on(start) is None:  # a parameter decides how long it runs, so only its first turn is known
            return [None] * len(equation.outputs), turn(start)[1].at[2].set(1)
        return lax.while_loop(goes_on, turn, start)

    def _cond(self, equation: Equation, operands: Values) -> tuple[Values, Array]:
        branches = [Graph.of(each, inline=WRAPPERS) for each in equation.params["branches"]]
        outputs, offences = zip(*(self.graph(each, operands[1:]) for each in branches), strict=True)
        if (chosen := operands[0]) is None:
            return [None] * len(equation.outputs), jnp.stack(offences)[jnp.stack(offences)[:, 1].argmax()].at[2].set(1)
        options = zip(*outputs, strict=True)
        results = [None if any(each is None for each in cases) else lax.select_n(chosen, *cases) for cases in options]
        return results, lax.select_n(chosen, *offences)
