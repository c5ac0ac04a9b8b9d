"""Map a function over a leading axis, with `jax.vmap` where that works and with a loop where it does not.

JAX has no public way to ask whether a primitive can be batched, so `vmap` is tried and any error is caught. An error
that has another cause is not lost, because the loop raises it again.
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
    """A function that computes the graph, and that the caller can pass to `jax.vmap` whatever primitives it uses.

    If tracing a `vmap` of the graph succeeds, the graph itself is returned. Otherwise it is wrapped so that `vmap` runs
    it in a loop over the batch. That wrapper has no reverse-mode derivative, so take any gradient before calling this.
    """
    # Only shapes are traced, so any batch size will do for the test.
    batches = [jax.ShapeDtypeStruct((2, *each.shape), each.dtype) for each in graph.shapes(graph.inputs)]
    with suppress(Exception):
        jax.eval_shape(jax.vmap(graph.__call__), batches)
        return graph
    return sequential_vmap(lambda *arguments: graph(*arguments))
