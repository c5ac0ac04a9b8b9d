"""The base class of every analysis of a graph. It works out a fact about each variable from those of its operands.

The fact is the variable's *abstract value*, such as which inputs it reads. A *rule* gives it for one primitive.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from ppl._graph.graph import Equation, Graph

Value = TypeVar("Value")


class AbstractDomain(Generic[Value]):
    """An abstract value for each variable of a graph, worked out once, when it is asked for.

    The analysis goes back as far as its `sources`, which count as given whatever made them. A primitive that has no
    rule, or whose rule returns None, gives the domain's safe answer.
    """

    def __init__(self, graph: Graph, sources: Iterable[int], rules: Mapping[str, Callable[..., Any]]) -> None:
        self.graph = graph
        self.sources = set(sources)
        self.rules = rules
        self._values: dict[int, Value] = {}

    def __call__(self, variable: int) -> Value:
        """The abstract value of a variable. Those of the variables that it needs are worked out first, and kept."""
        pending = [variable]  # a stack, since a long body would pass Python's limit on recursion
        while pending:
            current = pending.pop()
            if current in self._values:
                continue
            value = self.leaf(current)
            if value is not None:
                self._values[current] = value
                continue
            equation = self.graph.producers[current]
            unseen = [operand for operand in equation.inputs if operand not in self._values]
            if unseen:
                pending += [current, *unseen]  # it is met again after its operands
            else:
                self._values[current] = self.transfer(equation, current)
        return self._values[variable]

    def rule_of(self, equation: Equation) -> Callable[..., Any] | None:
        """The table's rule for an equation. One that reads or writes a mutable reference has none."""
        return None if equation.references else self.rules.get(equation.name)

    def leaf(self, variable: int) -> Value | None:
        """The value of a variable whose operands need not be looked at, such as a source; otherwise None."""
        raise NotImplementedError

    def transfer(self, equation: Equation, output: int) -> Value:
        """The value of an output, once the equation's operands have theirs."""
        raise NotImplementedError
