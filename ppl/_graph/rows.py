"""Find the part of a graph that treats each row alike and apart, and run it on another number of rows.

An array's rows are its axis whose length is their number. An equation is row-wise if, by the dependence structure, each
row of its result reads only the same row of each operand. Where an axis has that length by accident, less is row-wise.
A variable is *live* if it depends on a parameter, and otherwise *known*. One without rows is *shared*.

A *linear form* (`linear.py`) writes a value as a sum of terms, each known arrays times elements of unknowns. *Codes*
are the indices of those elements. A value that is left *whole* is not taken apart, and counts as an unknown itself.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._graph.dependence import Dependence
from ppl._graph.expression import Expression, Values
from ppl._graph.graph import WRAPPERS, Equation, Graph, is_program, programs_of
from ppl._graph.linear import RULES, Form, Linear, Lookup, Rule, Term, has_rows, is_identity
from ppl._utils.arrays import PyTree, Shape, Tensor

_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")  # the parameters of equations that can hold a length
# The equations that run their sub-programs on whole operands. Others, such as `scatter-add`, run theirs on elements.
_RUN_WHOLE = {*WRAPPERS, "cond", "scan"}


class RowFunction(NamedTuple):
    """A part of a graph that works on each row by itself."""

    graph: Graph  # of (*shared, *data)
    shared: list[int]  # the variables without rows that it reads
    data: list[int]  # those with rows, which are all known


class _RowLinear(Linear):
    """Linear forms in which each row reads only its own row of an unknown that has rows.

    Codes into such an unknown would point elsewhere once the rows are merged or split, so that value is left whole.
    """

    def __init__(self, dependence: Dependence, sources: Iterable[int], rules: Mapping[str, Rule], size: int) -> None:
        super().__init__(dependence, sources, rules)
        self._size = size

    def transfer(self, equation: Equation, output: int) -> Form:
        form = super().transfer(equation, output)
        return self.whole(output) if self._mixes_rows(form) else form

    def argument(self, lookup: Lookup, primitive: str) -> Form | None:
        form = super().argument(lookup, primitive)
        return None if form and self._mixes_rows(form) else form

    def _mixes_rows(self, form: Form) -> bool:
        """Whether the form reads an unknown that has rows in any way but each row reading its own."""
        for variable, codes, _ in (lookup for term in form for lookup in term.lookups):
            kind = self.graph.types[variable]
            if self._size not in kind.shape:
                continue
            if not (has_rows(codes, self._size) and is_identity(codes, kind.size)):
                return True
            if self._size_before_rows(codes.shape) != self._size_before_rows(kind.shape):  # a reshape has moved them
                return True
        return False

    def _size_before_rows(self, shape: Shape) -> int:
        return math.prod(shape[: shape.index(self._size)])


class RowGraph:
    """A graph whose inputs are its parameters, in which any axis of length `size` is taken for the rows."""

    def __init__(self, graph: Graph, size: int) -> None:
        self.graph = replace(graph, constants=dict(graph.constants))  # a copy, as `expression` adds to them
        self.size = size
        self.dependence = Dependence(graph, graph.inputs)
        self.live = graph.depending_on(graph.inputs)

    def axis(self, variable: int) -> int | None:
        """The axis of a variable that holds the rows, if it has one."""
        shape = getattr(self.graph.types[variable], "shape", ())
        return shape.index(self.size) if self.size in shape else None

    def any_has_rows(self, variables: Iterable[int]) -> bool:
        return any(self.axis(variable) is not None for variable in variables)

    def linear_in(self, rules: Mapping[str, Rule]) -> Linear:
        """Linear forms by these rules, in the unknowns that have no rows."""
        shared = [variable for variable in self.live if self.axis(variable) is None]
        return _RowLinear(self.dependence, shared, rules, self.size)

    @cached_property
    def linear(self) -> Linear:
        return self.linear_in(RULES)

    def expression(self, term: Term, method: Callable[[Term, Values], Tensor] = Term.value) -> Expression:
        """An expression for `method(term, values)`, which by default is the term's value.

        The term's arrays that have rows are added to the graph as constants. The expression reads them as variables, so
        it can later be given only some of the rows.
        """
        # An unknown that has rows is read as it stands, and needs no codes.
        arrays = [*term.known, *(codes for variable, codes, _ in term.lookups if self.axis(variable) is None)]
        variables = {id(array): self.graph.add_constant(array) for array in arrays if has_rows(array, self.size)}

        def value(values: Values) -> Tensor:
            given = {identity: values[variable] for identity, variable in variables.items()}
            return method(term.mapped(lambda array: given.get(id(array), array)), values)

        return Expression((*variables.values(), *term.variables), value)

    def total(self, form: Iterable[Term]) -> Expression:
        """The sum of some terms."""
        return Expression.added(*map(self.expression, form))

    def known(self, variable: int) -> np.ndarray:
        """The value of a variable that depends on no parameter."""
        value = self.graph.constants[variable] if variable in self.graph.constants else self.dependence.known(variable)
        assert value is not None
        return np.asarray(value)

    def by_row(self, variable: int) -> np.ndarray:
        """Known data, with its rows first."""
        return np.moveaxis(self.known(variable), self.axis(variable) or 0, 0)

    def function(self, outputs: PyTree, given: Collection[int] = ()) -> RowFunction | None:
        """The function that computes these variables from shared values and each row's data.

        It is None if rows read each other or have unknowns of their own. The `given` variables count as data.
        """
        shared: list[int] = []
        data: list[int] = []
        seen = set(self.graph.literals)
        pending = jax.tree.leaves(outputs)
        while pending:
            variable = pending.pop()
            if variable in seen:
                continue
            seen.add(variable)
            if self.axis(variable) is None:
                shared.append(variable)
            elif variable in given:
                data.append(variable)
            elif self._is_made_by_row(variable):
                pending += self.graph.producers[variable].inputs
            elif variable in self.live or self.graph.types[variable].shape.count(self.size) > 1:
                return None
            else:
                data.append(variable)
        part = replace(self.graph, outputs=outputs).cut(shared + data)
        return RowFunction(replace(part, inputs=shared + data), shared, data)

    def _is_made_by_row(self, variable: int) -> bool:
        """Whether a row function should compute a variable from its operands.

        It should if the equation is row-wise and its result is live or a broadcast. Other known values are read as
        data.
        """
        equation = self.graph.producers.get(variable)
        if equation is None:
            return False
        return (variable in self.live or equation.name == "broadcast_in_dim") and self._is_row_wise(equation)

    def _is_row_wise(self, equation: Equation) -> bool:
        """Whether an equation gives the right result when it is run on only some of the rows.

        The answer is no if it has effects, if it loops over the rows, or if one of its arrays has a second axis at
        least as long as the rows. An equation with sub-programs is judged by the equations in those.
        """
        variables = [each for each in equation.inputs + equation.outputs if self.axis(each) is not None]
        long_axes = [sum(length >= self.size for length in self.graph.types[each].shape) for each in variables]
        if equation.effects or max(long_axes, default=0) > 1:
            return False
        if programs := programs_of(equation.eqn):
            is_over_rows = equation.params.get("length") == self.size
            if is_over_rows or equation.name not in _RUN_WHOLE:
                return False
            return all(RowGraph(Graph.of(each), self.size)._is_all_row_wise() for each in programs)
        return not variables or all(self._keeps_rows(equation, output) for output in equation.outputs)

    def _is_all_row_wise(self) -> bool:
        """Whether every equation is row-wise, and no constant has rows, since a constant cannot be shortened."""
        return not self.any_has_rows(self.graph.constants) and all(map(self._is_row_wise, self.graph.equations))

    def _keeps_rows(self, equation: Equation, output: int) -> bool:
        """Whether each row of a result reads only the same row of each operand."""
        row_axis = self.axis(output)
        if row_axis is None or equation.name.startswith("scatter"):
            return False
        if not self.any_has_rows(equation.inputs):
            counts_another_axis = equation.name == "iota" and equation.params["dimension"] != row_axis
            return counts_another_axis or equation.name == "broadcast_in_dim"
        for position, axis in enumerate(map(self.axis, equation.inputs)):
            if axis is not None:
                place = self.dependence.read(equation, position, output).axes[axis]
                if not (isinstance(place, int) and place == row_axis):
                    return False
        return True


def _with_length(shape: Iterable[int], old: int, new: int) -> Shape:
    return tuple(new if length == old else length for length in shape)


def resized_inputs(graph: Graph, old: int, new: int) -> list[jax.ShapeDtypeStruct]:
    """The types of a graph's inputs, for `new` rows in place of `old`."""
    kinds = (graph.types[variable] for variable in graph.inputs)
    return [jax.ShapeDtypeStruct(_with_length(k.shape, old, new), k.dtype, weak_type=k.weak_type) for k in kinds]


def is_resizable(graph: Graph, size: int) -> bool:
    """Whether a graph can run on another number of rows.

    It cannot if a derivative rule of the user's own holds data, or flattens the rows together with another axis.
    """
    flattens = any(
        equation.name == "reshape"
        and size in graph.types[equation.inputs[0]].shape
        and size not in graph.types[variable].shape
        for variable, equation in graph.producers.items()
    )
    return not flattens and not any(size in np.shape(value) for value in graph.constants.values())


def resized(graph: Graph, old: int, new: int) -> Callable[..., PyTree]:
    """A function that runs the graph on `new` rows in place of `old`, by changing the lengths in its equations.

    Take any derivative first, since a custom derivative rule cannot be resized.
    """

    def changed(name: str, value: Any) -> Any:
        """An equation's parameter, for the new number of rows."""
        if is_program(value):
            inner = Graph.of(value, inline=WRAPPERS)
            return jax.make_jaxpr(resized(inner, old, new))(*resized_inputs(inner, old, new))
        if name == "branches":
            return tuple(changed("branch", branch) for branch in value)
        return _with_length(value, old, new) if name in _SIZES and value is not None else value

    def apply(equation: Equation, *operands: Tensor) -> PyTree:
        parameters = {name: changed(name, value) for name, value in equation.params.items()}
        return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(parameters))

    return lambda *arguments: graph.run(apply, arguments)
