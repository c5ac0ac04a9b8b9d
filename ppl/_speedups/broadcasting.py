"""Run a graph on values that are not broadcast until an equation needs them to be.

A value that is the same in every row then costs nothing for each row, and neither does `log(scale[value])`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppl._graph.dependence import ELEMENTWISE
from ppl._graph.graph import WRAPPERS, Equation, Graph, trace

_REARRANGING = ("gather", "reshape", "rev", "slice", "squeeze", "tile", "transpose")  # only move their first operand
_IDEMPOTENT = ("reduce_and", "reduce_or", "reduce_max", "reduce_min")  # whose result is the same if entries repeat


def unbroadcast(graph: Graph, equation: Equation, *operands: Any) -> Any:
    """The results of one equation, for `Graph.run`, computed without broadcasting where that is possible.

    An operand or a result may have length 1 along any axis, and then stands for its broadcast. It is "whole" if it has
    the shape that the graph gives it. If no case below suits the equation, its operands are first made whole.
    """
    parameters = equation.params
    shapes = [graph.types[variable].shape for variable in equation.inputs]
    is_whole = [jnp.shape(operand) == shape for operand, shape in zip(operands, shapes, strict=True)]
    if equation.name == "broadcast_in_dim":
        sizes = dict(zip(parameters["broadcast_dimensions"], jnp.shape(operands[0]), strict=True))
        value = jnp.asarray(operands[0], graph.types[equation.inputs[0]].dtype)
        return value.reshape([sizes.get(axis, 1) for axis in range(len(parameters["shape"]))])
    if all(is_whole):
        return equation.bind(*operands)
    if equation.name in ELEMENTWISE:
        common = jnp.broadcast_shapes(*map(jnp.shape, operands))
        return equation.bind(*(jnp.broadcast_to(each, common) if jnp.ndim(each) else each for each in operands))
    if equation.name in _IDEMPOTENT or (equation.name == "reduce_sum" and not parameters["axes"]):
        return equation.bind(*operands)
    is_unary_on_floats = len(operands) == len(equation.outputs) == 1 and operands[0].dtype.kind == "f"
    if equation.name == "custom_jvp_call" and is_unary_on_floats and not graph.has_user_rules:
        return [_with_own_rule(equation, graph.shapes(equation.inputs[0]), operands[0])]
    if equation.name in _REARRANGING and operands[0].size == 1 and not is_whole[0]:
        # The operand is one repeated number, so any rearrangement of it is too.
        return operands[0].reshape((1,) * graph.types[equation.outputs[0]].ndim)
    if equation.name == "gather" and is_whole[0] and not parameters["dimension_numbers"].operand_batching_dims:
        table, indices = operands
        indices = jnp.broadcast_to(indices, (*indices.shape[:-1], shapes[1][-1]))  # only the last axis must be whole
        return equation.bind(table, indices)
    broadcast = [
        each if whole else jnp.broadcast_to(each, shape)
        for each, shape, whole in zip(operands, shapes, is_whole, strict=True)
    ]
    return equation.bind(*broadcast)


def _with_own_rule(equation: Equation, whole: jax.ShapeDtypeStruct, operand: Array) -> Array:
    """The result of one of ppl's functions that has a derivative rule, on an operand that is not whole.

    The function and its rule were traced for the whole shape, so both are run as a graph, by `unbroadcast`.
    """
    both = trace(lambda x, tangent: jax.jvp(equation.bind, (x,), (tangent,)), whole, whole, inline=WRAPPERS)

    def rule(primals: tuple[Array], tangents: tuple[Array]) -> Any:
        value_and_tangent = both.run(partial(unbroadcast, both), (primals, tangents))
        return tuple(jnp.broadcast_arrays(*jax.tree.leaves(value_and_tangent)))

    function = jax.custom_jvp(lambda x: rule((x,), (x,))[0])
    function.defjvp(rule)
    return function(operand)
