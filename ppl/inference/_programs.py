"""Compile what a run needs: the data-only arithmetic, the block of transitions, and the record of a draw."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._compiler.cache import Recent
from ppl._compiler.graph import trace
from ppl._compiler.hoisting import Hoisted, hoist
from ppl._compiler.rewriting import rewritten
from ppl._compiler.tracing import explained_errors
from ppl._errors import ModelError
from ppl._target import Record, Target
from ppl.ad import Backend
from ppl.inference._kernel import row, with_row

_compiled: Recent[Future[Any]] = Recent(48)


def gradient_function(target: Target, backend: Backend) -> Callable[[Any, Array, Any], tuple[Array, Array]]:
    def value_and_grad(data: Any, x: Array, tuning: Any) -> tuple[Array, Array]:
        with explained_errors():
            value, gradient = backend.value_and_grad(lambda x: target.log_density(x, data, tuning))(x)
        if jnp.shape(value) or jnp.shape(gradient) != x.shape:
            raise ModelError(
                f"{backend!r} must give one number and a gradient of shape {x.shape}, "
                f"but gave shapes {jnp.shape(value)} and {jnp.shape(gradient)}"
            )
        return jnp.asarray(value, x.dtype), jnp.asarray(gradient, x.dtype)

    return value_and_grad


class Split(NamedTuple):
    """A target after differentiation, with its data-only arithmetic taken out."""

    hoisted: Hoisted
    data: list[Any]
    gradient: Any  # graphs of (prepared data, x, tuning)
    record: Any


def split(target: Target, backend: Backend, x: Any, tuning: Any, on_cpu: bool) -> Split:
    # Splitting after differentiation also finds the constants inside derivative rules and the backward pass.
    def both(data: Any, x: Array, tuning: Any) -> tuple[Any, Record]:
        return gradient_function(target, backend)(data, x, tuning), target.record(x, data, tuning)

    graph = trace(both, target.data, x, tuning)
    if quicker := rewritten(graph, on_cpu):
        graph = trace(quicker, target.data, x, tuning)
    graph, constants = graph.lifted()
    hoisted = hoist(graph, varying=len(jax.tree.leaves((x, tuning))))
    gradient, record = hoisted.rest.outputs
    # A JAX array of the user's own stays float64 even in a float32 run.
    types = hoisted.once.shapes(hoisted.once.inputs)
    data = [array.astype(kind.dtype, copy=False) for array, kind in zip((*constants, *target.data), types, strict=True)]
    return Split(hoisted, data, hoisted.rest.only(gradient, effects=True), hoisted.rest.only(record))


def recorder(record: Callable[[Any, Array, Any], Record], in_turn: bool) -> Callable[..., Record]:
    """The records of the first `count` rows of positions.

    On a CPU they are made in turn, so that a draw's rounding does not depend on its place in a block.
    """

    def program(data: Any, positions: Array, tuning: Any, count: Array) -> Record:
        if not in_turn:
            return jax.vmap(record, (None, 0, None))(data, positions, tuning)

        def add(index: Array, records: Record) -> Record:
            new = record(data, row(positions, index), tuning)
            return jax.tree.map(lambda table, value: with_row(table, index, value), records, new)

        shapes = jax.eval_shape(record, data, positions[0], tuning)
        empty = jax.tree.map(lambda leaf: jnp.zeros((len(positions), *leaf.shape), leaf.dtype), shapes)
        return lax.fori_loop(0, count, add, empty)

    return program


def compiler_options(on_cpu: bool) -> dict[str, Any]:
    """On a CPU this level takes a quarter less time to compile, and its programs run as fast."""
    return {"xla_backend_optimization_level": 1} if on_cpu else {}


def compile_once(
    key: Hashable,
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    pool: ThreadPoolExecutor,
    on_cpu: bool,
    **options: Any,
) -> Future[Any]:
    """Lower here and compile on the pool, unless a program with this key and these argument types is at hand."""
    leaves, structure = jax.tree.flatten(examples)

    def start() -> Future[Any]:
        return pool.submit(jax.jit(function, **options).lower(*examples).compile, compiler_options(on_cpu))

    return _compiled.get((key, tuple(leaves), structure, tuple(options.items())), start)
