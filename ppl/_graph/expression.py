"""A function of some variables of a graph, to be computed in place of others."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ppl._graph.graph import Equation, Graph

Values = Mapping[int, Any]  # by variable


class Expression(NamedTuple):
    variables: tuple[int, ...]
    of: Callable[[Values], Any]

    @classmethod
    def at(cls, variable: int) -> "Expression":
        return cls((variable,), operator.itemgetter(variable))

    @classmethod
    def made(cls, function: Callable[..., Any], *parts: "Expression") -> "Expression":
        variables = tuple(variable for part in parts for variable in part.variables)
        return cls(variables, lambda values: function(*(part.of(values) for part in parts)))


ONE = Expression((), lambda _: 1.0)


def with_expressions(graph: Graph, expressions: Mapping[int, Expression]) -> Callable[..., Any]:
    """The graph as a function, in which these variables take their values from expressions of earlier ones."""
    values = dict(graph.literals)

    def apply(equation: Equation, *operands: Any) -> Any:
        values.update(zip(equation.inputs, operands, strict=True))
        for output in expressions.keys() & set(equation.outputs):
            return expressions[output].of(values)
        return equation.bind(*operands)

    return lambda *arguments: graph.run(apply, arguments)
