"""Compile what a run needs: the data-only arithmetic, the block of transitions, and the record of a draw."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl._compiler import host
from ppl._compiler.cache import lower
from ppl._compiler.explaining import explained_errors
from ppl._compiler.graph import trace
from ppl._compiler.hoisting import Hoisted, hoist
from ppl._compiler.recent import Recent
from ppl._compiler.rewriting import rewritten
from ppl._compiler.tracing import fresh_traces
from ppl._errors import ModelError
from ppl._target import Record, Target
from ppl.ad import Backend
from ppl.inference._kernel import row, with_row

_compiled: Recent[Future[Any]] = Recent(48)
_WORKING_NUMBERS = 2**24  # what the largest array may hold, over the draws that an accelerator records at once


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
    plain_gradient: Callable[..., Any]  # of (x, tuning, a way to take a step): on the host, with no shortcut
    shortcuts: list[str]


def split(target: Target, backend: Backend, x: Any, tuning: Any, on_cpu: bool, plain: bool) -> Split:
    # Splitting after differentiation also finds the constants inside derivative rules and the backward pass.
    def both(data: Any, x: Array, tuning: Any) -> tuple[Any, Record]:
        return gradient_function(target, backend)(data, x, tuning), target.record(x, data, tuning)

    with fresh_traces():  # derivative rules are traced only now
        graph = trace(both, target.data, x, tuning)
    slopes = graph.only(graph.outputs[0][1])
    if quicker := not plain and rewritten(graph, on_cpu):
        graph = trace(quicker, target.data, x, tuning)
    graph, constants = graph.lifted()
    hoisted = hoist(graph, varying=len(jax.tree.leaves((x, tuning))), at_all=not plain)
    gradient, record = hoisted.rest.outputs
    # A JAX array of the user's own stays float64 even in a float32 run.
    types = hoisted.once.shapes(hoisted.once.inputs)
    arrays = zip((*constants, *target.data), types, strict=True)
    data = [array if array.dtype == kind.dtype else array.astype(kind.dtype) for array, kind in arrays]
    return Split(
        hoisted,
        data,
        hoisted.rest.only(gradient, effects=True),
        hoisted.rest.only(record),
        lambda x, tuning, step: host.evaluate(slopes, target.data, x, tuning, step=step),
        ["centring"] * (target.tuner is not None)
        + ["hoisting"] * bool(hoisted.once.steps)
        + ["rewrites"] * bool(quicker),
    )


def recorder(record: Callable[[Any, Array, Any], Record], in_turn: bool, largest: int) -> Callable[..., Record]:
    """The records of the first `count` rows of positions.

    On a CPU they are made in turn, so that a draw's rounding does not depend on its place in a block. Elsewhere they
    are made in chunks, sized by the `largest` array on the way to one record, which may be far larger than it is.
    """

    def program(data: Any, positions: Array, tuning: Any, count: Array) -> Record:
        if not in_turn:
            chunk = min(len(positions), max(1, _WORKING_NUMBERS // max(1, largest)))
            return lax.map(lambda x: record(data, x, tuning), positions, batch_size=chunk)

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
    name: str,
    key: Hashable,
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    pool: ThreadPoolExecutor,
    on_cpu: bool,
    **options: Any,
) -> Future[Any]:
    """Lower here and compile on the pool, unless a program with this key and these argument types is at hand."""
    leaves, structure = jax.tree.flatten(examples)
    key = name, key, tuple(leaves), structure, tuple(options.items())

    def start() -> Future[Any]:
        return pool.submit(lower(name, function, examples, **options), compiler_options(on_cpu))

    future = _compiled.get(key, start)
    if future.done() and (future.cancelled() or future.exception()):  # memory may have run out only that once
        _compiled.discard(key)
        return _compiled.get(key, start)
    return future
