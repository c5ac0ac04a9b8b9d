"""Map a function over a leading axis: as one vector, or in turn where JAX cannot batch a primitive that it uses.

There is no public way to ask whether a primitive can be batched, so it is tried. An error that has another cause is
not lost, as it arises again when the function is taken in turn.
"""

from collections.abc import Callable
from contextlib import suppress

import jax
from jax import lax
from jax.custom_batching import sequential_vmap

from ppl._graph.graph import Graph
from ppl._utils.arrays import PyTree


def vectorised(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.vmap` over the first axis of every argument, or a compiled loop where that fails."""

    def mapped(*arguments: PyTree) -> PyTree:
        with suppress(Exception):
            return jax.vmap(function)(*arguments)
        return lax.map(lambda row: function(*row), arguments)

    return mapped


def safe_to_vectorise(graph: Graph) -> Callable[..., PyTree]:
    """The graph as a function that `jax.vmap` can take. It cannot be differentiated again."""
    batches = [jax.ShapeDtypeStruct((2, *each.shape), each.dtype) for each in graph.shapes(graph.inputs)]
    with suppress(Exception):
        jax.eval_shape(jax.vmap(graph.__call__), batches)
        return graph
    return sequential_vmap(lambda *arguments: graph(*arguments))
