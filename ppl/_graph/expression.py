"""A function of some variables of a graph, to be computed in place of others."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ppl._utils.arrays import PyTree

Values = Mapping[int, Any]  # by variable: NumPy's arrays on the host, and JAX's in a trace


class Expression(NamedTuple):
    """A function, with the variables whose values it must be given."""

    variables: tuple[int, ...]
    of: Callable[[Values], PyTree]  # `expression.of(values)` computes it

    @classmethod
    def at(cls, variable: int) -> "Expression":
        """The value of one variable."""
        return cls((variable,), operator.itemgetter(variable))

    @classmethod
    def made(cls, function: Callable[..., PyTree], *parts: "Expression") -> "Expression":
        """The expression `function(*parts)`, which reads the variables of all the parts."""
        variables = tuple(variable for part in parts for variable in part.variables)
        return cls(variables, lambda values: function(*(part.of(values) for part in parts)))

    @classmethod
    def added(cls, *parts: "Expression") -> "Expression":
        """The sum of other expressions."""
        return cls.made(lambda first=0.0, *others: sum(others, first), *parts)


ZERO = Expression((), lambda _: 0.0)
ONE = Expression((), lambda _: 1.0)
