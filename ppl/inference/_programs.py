"""Differentiate a target, take its data-only arithmetic out, and compile programs that are made of the rest."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.cache import lower
from ppl._graph.epochs import fresh_traces, library_code
from ppl._graph.explaining import explained_errors
from ppl._graph.graph import Graph, trace
from ppl._graph.recent import Recent, traced
from ppl._speedups.devices import suited_to_device
from ppl._speedups.hoisting import Hoisted, hoist
from ppl._target import Centring, Record, Target
from ppl._utils.arrays import PyTree, Tensor, row, with_row
from ppl._utils.errors import ModelError
from ppl.ad import Backend
from ppl.ad._backends import backend_key

_compiled: Recent[Future[Any]] = Recent(48)
# Lowering holds the GIL and compiling does not, so each program compiles while the next is lowered.
_pool = ThreadPoolExecutor(3, "ppl-compile")
_WORKING_NUMBERS = 2**24  # what the largest array may hold, over the rows that an accelerator takes at once


def gradient_function(target: Target, backend: Backend) -> Callable[[Any, Array, Any], tuple[Array, Array]]:
    def value_and_grad(data: PyTree, x: Array, centring: PyTree) -> tuple[Array, Array]:
        with explained_errors():
            value, gradient = backend.value_and_grad(lambda x: target.log_density(x, data, centring))(x)
        if jnp.shape(value) or jnp.shape(gradient) != x.shape:
            raise ModelError(
                f"{backend!r} must give one number and a gradient of shape {x.shape}, "
                f"but gave shapes {jnp.shape(value)} and {jnp.shape(gradient)}"
            )
        return jnp.asarray(value, x.dtype), jnp.asarray(gradient, x.dtype)

    return value_and_grad


@dataclass
class Split:
    """A target after differentiation, with its data-only arithmetic taken out. It serves any data of those shapes."""

    hoisted: Hoisted
    constants: tuple[Tensor, ...]  # of derivative rules
    gradient: Graph  # of (prepared data, x, tuning)
    record: Graph
    as_written: Graph  # the gradient with no shortcut, of (the target's data, x, tuning)
    optimisations: list[str]
    operations: float  # of the gradient
    is_checked: bool = False

    def prepared(self, data: Sequence[Tensor]) -> PyTree:
        # A JAX array of the user's own stays float64 even in a float32 run.
        arrays = zip((*self.constants, *data), self.hoisted.once.shapes(self.hoisted.once.inputs), strict=True)
        return self.hoisted.prepare([a if a.dtype == kind.dtype else a.astype(kind.dtype) for a, kind in arrays])


def split(target: Target, backend: Backend, x: np.ndarray, centring: Centring, on_cpu: bool, plain: bool) -> Split:
    # Splitting after differentiation also finds the constants inside derivative rules and the backward pass.
    def both(data: PyTree, x: Array, centring: Centring) -> tuple[tuple[Array, Array], Record]:
        return gradient_function(target, backend)(data, x, centring), target.record(x, data, centring)

    def build() -> Split:
        with library_code() if target.key else fresh_traces():  # derivative rules are traced only now
            graph = trace(both, target.data, x, centring)
            gradients = graph.only(graph.outputs[0][1])
            if target.plain_log_density and not target.correction:
                by_row = gradient_function(replace(target, log_density=target.plain_log_density), backend)
                gradients = (gradients := trace(by_row, target.data, x, centring)).only(gradients.outputs[1])
        quicker = graph if plain else suited_to_device(graph, on_cpu, target.data, x, centring)
        is_rewritten = quicker is not graph
        graph, constants = quicker.lifted()
        hoisted = hoist(graph, varying=len(jax.tree.leaves((x, centring))), at_all=not plain)
        gradient, record = hoisted.rest.outputs
        taken = {
            "centring": target.reparameteriser,
            "hoisting": hoisted.once.equations,
            "rewrites": is_rewritten,
            "rows": target.rewritten,
        }
        parts = hoisted.rest.only(gradient, effects=True), hoisted.rest.only(record)
        return Split(
            hoisted, constants, *parts, gradients, [name for name in taken if taken[name]], parts[0].operations()
        )

    if plain or target.key is None or (method := backend_key(backend)) is None:
        return build()
    return traced.get((target.key, method, on_cpu), build)


def for_each_row(function: Callable[[Array], PyTree], positions: Array, count: Array | None, largest: int) -> PyTree:
    """A function of a position, at the first `count` rows or else at all.

    With a count they are taken in turn, so that a row's rounding does not depend on its place. Without, they are taken
    in chunks, sized by the `largest` array on the way to one result, which may be far larger than that is.
    """
    if count is None:
        return lax.map(function, positions, batch_size=min(len(positions), max(1, _WORKING_NUMBERS // max(1, largest))))

    def add(index: Array, results: PyTree) -> PyTree:
        return jax.tree.map(lambda table, value: with_row(table, index, value), results, one(row(positions, index)))

    one = jax.jit(function, inline=True)  # so that it is traced once
    empty = jax.tree.map(
        lambda leaf: lax.empty((len(positions), *leaf.shape), leaf.dtype), one.eval_shape(positions[0])
    )
    return lax.fori_loop(0, count, add, empty)


def compiler_options(on_cpu: bool, one_thread: bool = False) -> dict[str, Any]:
    """XLA's options. On a CPU this level takes a quarter less time to compile, and its programs run as fast.

    The pass that is left out would make a kernel of each slice of a packed argument. With `one_thread`,
    XLA splits no kernel over threads, which is quicker when the chains have the cores already.
    """
    passes = "while-loop-invariant-code-motion" + (",cpu-parallel-task-assigner" if one_thread else "")
    options = {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": passes}
    return options if on_cpu else {}


def compile_once(
    name: str,
    key: Hashable,
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    on_cpu: bool,
    one_thread: bool = False,
    **options: Any,
) -> Future[Any]:
    """Lower here and compile on the pool, unless a program with this key and these argument types is at hand."""
    leaves, structure = jax.tree.flatten(examples)
    key = name, key, tuple(leaves), structure, one_thread, tuple(options.items())

    def start() -> Future[Any]:
        return _pool.submit(lower(name, function, examples, **options), compiler_options(on_cpu, one_thread))

    future = _compiled.get(key, start)
    if future.done() and (future.cancelled() or future.exception()):  # memory may have run out only that once
        _compiled.discard(key)
        return _compiled.get(key, start)
    return future
