"""Run the loops and branches of a graph on its data alone, to find an index within them that is out of range.

Such an index is an *offence*, and a *lookup* is an equation that picks entries by an index. A value that depends on a
parameter is *unknown*, and is None here. The run is traced, so a long loop costs no Python.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._graph.graph import WRAPPERS, Equation, Graph, scan_counts
from ppl._language.lookups import LOOPS, has_lookups, lookups, out_of_range, shifted
from ppl._utils.arrays import Numeric

Values: TypeAlias = list[Any]  # arrays, and None for each that depends on a parameter


class Offence(NamedTuple):
    """The first index that is out of range, in traced integers. A size of 0 says that there is none."""

    value: Array
    size: Array  # of its array
    depends_on_parameters: Array  # whether a parameter decides if it is reached

    @staticmethod
    def of(value: Numeric = 0, size: Numeric = 0) -> "Offence":
        """An offence from plain numbers. With none, it stands for no offence."""
        return Offence(jnp.asarray(value, int), jnp.asarray(size, int), jnp.zeros((), bool))

    def or_else(self, later: "Offence") -> "Offence":
        """This offence if it is one, and otherwise the later."""
        return jax.tree.map(lambda own, other: jnp.where(self.size > 0, own, other), self, later)

    def in_doubt(self) -> "Offence":
        """This offence, marked as one that is reached only for some values of the parameters."""
        return self._replace(depends_on_parameters=jnp.ones((), bool))


LoopState: TypeAlias = tuple[Values, Offence]


class LoopRun:
    """An interpreter that gives the results of equations, together with their first offence.

    `shift` is added to whatever an index out of range fetches, which shows whether that is thrown away.
    """

    def __init__(self, shift: float = 0) -> None:
        self._shift = shift

    def equation(self, equation: Equation, operands: Values) -> tuple[Values, Offence | None]:
        """The results of an equation; and if it is a loop or a branch that has lookups, their first offence."""
        if equation.name in LOOPS and has_lookups(equation):
            rule = {"scan": self._scan, "while": self._while, "cond": self._cond}[equation.name]
            return rule(equation, operands)
        if equation.effects or _has_unknowns(operands):
            return _unknown_results(equation), None
        result = equation.bind(*operands)
        return list(result) if equation.primitive.multiple_results else [result], None

    def _graph(self, graph: Graph, inputs: Values, rows: Sequence[int] = ()) -> LoopState:
        """A graph's outputs and its first offence. `rows` are the inputs that are one row of a scanned array."""
        values = graph.constants | graph.literals | dict(zip(graph.inputs, inputs, strict=True))
        offence = Offence.of()
        for equation in graph.equations:
            results, within = self.equation(equation, [values[variable] for variable in equation.inputs])
            if within is not None:
                offence = offence.or_else(within)
            for variable, size in lookups(graph, equation):
                if values[variable] is None or not jnp.size(values[variable]):
                    continue
                index = jnp.asarray(values[variable]).astype(int)  # a narrow or unsigned type cannot hold ±size
                is_wrong = out_of_range(index, size, is_row=variable in rows).ravel()
                offence = offence.or_else(Offence.of(index.ravel()[is_wrong.argmax()], is_wrong.any() * size))
                if self._shift and results[0] is not None:
                    results[0] = shifted(results[0], self._shift * is_wrong.any())
            values.update(zip(equation.outputs, results, strict=True))
        return [values[variable] for variable in jax.tree.leaves(graph.outputs)], offence

    def _turn(
        self, body: Graph, constants: Values, state: LoopState, rows: Sequence[Any] = ()
    ) -> tuple[LoopState, Values]:
        """One turn of a loop: its next state, and the outputs that it does not carry."""
        carry, offence = state
        row_variables = body.inputs[len(constants) + len(carry) :]
        outputs, found = self._graph(body, [*constants, *carry, *rows], row_variables)
        next_carry = [None if old is None else new for old, new in zip(carry, outputs, strict=False)]
        return (next_carry, offence.or_else(found)), outputs[len(carry) :]

    def _scan(self, equation: Equation, operands: Values) -> LoopState:
        """A scan's results and its first offence. Its operands are constants, the carry, and the scanned arrays."""
        body = Graph.of(equation.params["jaxpr"], inline=WRAPPERS)
        constant_count, carry_count = scan_counts(equation, body)
        constants = operands[:constant_count]
        scanned = operands[constant_count + carry_count :]
        initial = operands[constant_count : constant_count + carry_count]
        start = _known_carry(body, constants, initial, scanned)
        (carry, offence), stacked = lax.scan(
            lambda state, rows: self._turn(body, constants, state, rows),
            (start, Offence.of()),
            scanned,
            length=equation.params["length"],
            reverse=equation.params["reverse"],
        )
        return [*carry, *stacked], offence

    def _while(self, equation: Equation, operands: Values) -> LoopState:
        """A while loop's results and first offence. Its operands are the test's constants, the body's and the carry."""
        test = Graph.of(equation.params["cond_jaxpr"], inline=WRAPPERS)
        body = Graph.of(equation.params["body_jaxpr"], inline=WRAPPERS)
        test_end = equation.params["cond_nconsts"]
        body_end = test_end + equation.params["body_nconsts"]
        constants = operands[test_end:body_end]

        def goes_on(state: LoopState) -> Any:
            (flag,), _ = self._graph(test, [*operands[:test_end], *state[0]])
            return flag

        def turn(state: LoopState) -> LoopState:
            return self._turn(body, constants, state)[0]

        start = _known_carry(body, constants, operands[body_end:], []), Offence.of()
        if goes_on(start) is None:  # a parameter decides how long it runs, so only its first turn is known
            _, offence = turn(start)
            return _unknown_results(equation), offence.in_doubt()
        return lax.while_loop(goes_on, turn, start)

    def _cond(self, equation: Equation, operands: Values) -> LoopState:
        """The results and first offence of the chosen branch; or if a parameter chooses, the first offence of any."""
        chosen, *arguments = operands
        branches = [Graph.of(each, inline=WRAPPERS) for each in equation.params["branches"]]
        outputs, offences = zip(*(self._graph(branch, arguments) for branch in branches), strict=True)
        if chosen is None:
            return _unknown_results(equation), functools.reduce(Offence.or_else, offences).in_doubt()
        results = [
            None if _has_unknowns(cases) else lax.select_n(chosen, *cases) for cases in zip(*outputs, strict=True)
        ]
        return results, jax.tree.map(lambda *cases: lax.select_n(chosen, *cases), *offences)


def _has_unknowns(values: Sequence[Any]) -> bool:
    return any(value is None for value in values)


def _unknown_results(equation: Equation) -> Values:
    return [None] * len(equation.outputs)


def _known_carry(body: Graph, constants: Values, carry: Values, scanned: Values) -> Values:
    """A loop's initial carry, with None for each value that comes to depend on a parameter in some turn."""
    while True:
        inputs = zip(body.inputs, [*constants, *carry, *scanned], strict=True)
        unknown = body.depending_on(variable for variable, value in inputs if value is None)
        ends = list(zip(carry, body.outputs, strict=False))
        if not any(value is not None and output in unknown for value, output in ends):
            return carry
        carry = [None if output in unknown else value for value, output in ends]
