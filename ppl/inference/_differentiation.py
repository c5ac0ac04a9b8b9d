"""Differentiate a target, and take out its arithmetic on data alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.epochs import fresh_traces, library_code
from ppl._graph.explaining import explained_errors
from ppl._graph.graph import Graph, trace
from ppl._graph.recent import traced
from ppl._speedups.devices import suited_to_device
from ppl._speedups.hoisting import Hoisted, hoist
from ppl._target import Centring, Record, Target
from ppl._utils.arrays import PyTree, Tensor
from ppl._utils.errors import ModelError
from ppl.ad import Backend
from ppl.ad._backends import backend_key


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
