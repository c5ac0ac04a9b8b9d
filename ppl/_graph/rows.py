"""Find the part of a graph that treats each row alike and apart, and run it on another number of rows.

The rows are the one axis of their length. An equation is row-wise if, by the dependence structure, each row of its
result reads only the same row of each operand. Where an axis has that length by accident, less is row-wise.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._graph.dependence import Dependence
from ppl._graph.expression import Expression, Values
from ppl._graph.graph import WRAPPERS, Equation, Graph, is_program, programs_of
from ppl._graph.linear import RULES, Linear, Term, is_identity
from ppl._utils.arrays import Shape

_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")  # the parameters of equations that can hold a length


class RowFunction(NamedTuple):
    graph: Graph  # of (*shared, *data)
    shared: list[int]  # the variables without rows that it reads
    data: list[int]  # those with rows, which are all known


class Rows:
    """A graph whose inputs are its parameters, seen along the axis of this length."""

    def __init__(self, graph: Graph, size: int) -> None:
        self.graph, self.size, self.dependence = (
            replace(graph, constants=dict(graph.constants)),
            size,
            Dependence(graph, graph.inputs),
        )
        self.live = graph.depending_on(graph.inputs)

    def axis(self, variable: int) -> int | None:
        shape = getattr(self.graph.types[variable], "shape", ())
        return shape.index(self.size) if self.size in shape else None

    def linear_in(self, rules: Mapping[str, Any]) -> Linear:
        """Linear forms by these rules, in the unknowns that have no rows."""
        return Linear(self.dependence, (variable for variable in self.live if self.axis(variable) is None), rules)

    @cached_property
    def linear(self) -> Linear:
        return self.linear_in(RULES)

    def has_rows(self, array: Any) -> bool:
        """Whether an array of a term differs by row."""
        return self.size in np.shape(array)[:-1]

    def expression(self, term: Term, method: Callable[[Term, Values], Any] = Term.value) -> Expression:
        """A term's value, or its `unknown`. Its arrays that have rows become data of the graph, as `function` needs."""
        variables = {id(array): self.graph.add_constant(array) for array in term.known if self.has_rows(array)}
        for variable, codes, _ in term.lookups:
            is_whole = self.axis(variable) is not None and is_identity(codes, self.graph.types[variable].size)
            if self.has_rows(codes) and not is_whole:
                variables[id(codes)] = self.graph.add_constant(codes)

        def value(values: Values) -> Any:
            given = {identity: values[variable] for identity, variable in variables.items()}
            return method(term.mapped(lambda array: given.get(id(array), array)), values)

        return Expression((*variables.values(), *(lookup.variable for lookup in term.lookups)), value)

    def total(self, form: Iterable[Term]) -> Expression:
        return Expression.made(lambda *terms: sum(terms, 0.0), *map(self.expression, form))

    def known(self, variable: int) -> np.ndarray:
        value = self.graph.constants[variable] if variable in self.graph.constants else self.dependence.known(variable)
        assert value is not None
        return np.asarray(value)

    def by_row(self, variable: int) -> np.ndarray:
        """Known data, with its rows first."""
        return np.moveaxis(self.known(variable), self.axis(variable) or 0, 0)

    def function(self, outputs: Any, given: Collection[int] = ()) -> RowFunction | None:
        """What makes these variables of shared values and each row's data. None if rows have unknowns of their own.

        The `given` variables count as data.
        """
        shared, data, seen, pending = [], [], set(), jax.tree.leaves(outputs)
        while pending:
            if (variable := pending.pop()) in seen or variable in self.graph.literals:
                continue
            seen.add(variable)
            equation = self.graph.producers.get(variable)
            if self.axis(variable) is None:
                shared.append(variable)
            elif variable in given:
                data.append(variable)
            elif (
                equation
                and (variable in self.live or equation.name == "broadcast_in_dim")
                and self.is_row_wise(equation)
            ):
                pending += equation.inputs
            elif variable in self.live or self.graph.types[variable].shape.count(self.size) > 1:
                return None
            else:
                data.append(variable)
        part = replace(self.graph, outputs=outputs).cut(shared + data)
        return RowFunction(replace(part, inputs=shared + data), shared, data)

    def is_row_wise(self, equation: Equation) -> bool:
        shapes = [
            self.graph.types[variable].shape
            for variable in equation.inputs + equation.outputs
            if self.axis(variable) is not None
        ]
        if equation.effects or any(sum(n >= self.size for n in shape) > 1 for shape in shapes):
            return False
        if programs := programs_of(equation.eqn):
            is_over_rows = equation.name == "while" or equation.params.get("length") == self.size
            return not is_over_rows and all(Rows(Graph.of(each), self.size)._is_all_row_wise() for each in programs)
        return not shapes or all(self._keeps_rows(equation, output) for output in equation.outputs)

    def _is_all_row_wise(self) -> bool:
        return all(self.axis(variable) is None for variable in self.graph.constants) and all(
            map(self.is_row_wise, self.graph.equations)
        )

    def _keeps_rows(self, equation: Equation, output: int) -> bool:
        row_axis = self.axis(output)
        if row_axis is None or equation.name.startswith("scatter"):
            return False
        axes = {
            position: axis
            for position, variable in enumerate(equation.inputs)
            if (axis := self.axis(variable)) is not None
        }
        if not axes:
            return equation.name == "broadcast_in_dim" or (
                equation.name == "iota" and equation.params["dimension"] != row_axis
            )
        places = (self.dependence.read(equation, position, output).axes[axis] for position, axis in axes.items())
        return all(isinstance(place, int) and place == row_axis for place in places)


def with_length(shape: Iterable[int], old: int, new: int) -> Shape:
    return tuple(new if length == old else length for length in shape)


def resized_inputs(graph: Graph, old: int, new: int) -> list[jax.ShapeDtypeStruct]:
    kinds = (graph.types[variable] for variable in graph.inputs)
    return [jax.ShapeDtypeStruct(with_length(k.shape, old, new), k.dtype, weak_type=k.weak_type) for k in kinds]


def is_resizable(graph: Graph, size: int) -> bool:
    """A derivative rule of the user's own may hold data, or flatten the rows together with another axis."""
    flattens = any(
        equation.name == "reshape"
        and size in graph.types[equation.inputs[0]].shape
        and size not in graph.types[variable].shape
        for variable, equation in graph.producers.items()
    )
    return not flattens and not any(size in np.shape(value) for value in graph.constants.values())


def resized(graph: Graph, old: int, new: int) -> Callable[..., Any]:
    """The graph for `new` rows. It must have been differentiated already, since a custom rule cannot be resized."""

    def changed(name: str, value: Any) -> Any:
        if is_program(value):
            inner = Graph.of(value, inline=WRAPPERS)
            return jax.make_jaxpr(resized(inner, old, new))(*resized_inputs(inner, old, new))
        if name == "branches":
            return tuple(changed("", branch) for branch in value)
        return with_length(value, old, new) if name in _SIZES and value is not None else value

    def apply(equation: Equation, *operands: Any) -> Any:
        primitive, parameters = equation.primitive, equation.params
        return primitive.bind(*operands, **primitive.get_bind_params({n: changed(n, v) for n, v in parameters.items()}))

    return lambda *arguments: graph.run(apply, arguments)
