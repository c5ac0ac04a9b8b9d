"""Differentiate a target, and *hoist* its arithmetic on data alone, so that this is done once for a fit.

A target is a model as a log density of one flat vector x, and its record is what a fit stores of a draw. A centring
says how far each hierarchical parameter is centred. A shortcut is any centring, hoisting or rewrite. A surrogate is a
cheap approximate density, and a target that is one has a `correction`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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


def gradient_function(target: Target, backend: Backend) -> Callable[..., tuple[Array, Array]]:
    """A function of `(data, x, centring)` that gives the log density and its gradient in x."""

    def value_and_grad(data: PyTree, x: Array, centring: Centring) -> tuple[Array, Array]:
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
    constants: tuple[Tensor, ...]  # that derivative rules brought in
    gradient: Graph  # from (prepared data, x, centring) to the log density and its gradient
    record: Graph  # from the same to a `Record`
    as_written: Graph  # from (the target's data, x, centring) to the gradient, with no shortcut
    optimisations: list[str]  # the names of the shortcuts that were taken
    operations: float  # of the gradient
    is_checked: bool = False  # whether it has been found to agree with the model as written

    def prepared(self, data: Sequence[Tensor]) -> PyTree:
        """The data as `gradient` and `record` take it, with the arithmetic on it alone done."""
        once = self.hoisted.once
        arrays = []
        for array, wanted in zip((*self.constants, *data), once.shapes(once.inputs), strict=True):
            # A JAX array of the user's own stays float64 even in a float32 run.
            arrays.append(array if array.dtype == wanted.dtype else array.astype(wanted.dtype))
        return self.hoisted.prepare(arrays)


def split(target: Target, backend: Backend, x: np.ndarray, centring: Centring, on_cpu: bool, plain: bool) -> Split:
    """Differentiate a target at the shapes of `(x, centring)`, or find that done for a target with the same key.

    Splitting after differentiation also finds the constants inside derivative rules and the backward pass. With
    `plain` nothing is rewritten, hoisted or cached.
    """
    arguments = target.data, x, centring

    def gradient_and_record(data: PyTree, x: Array, centring: Centring) -> tuple[tuple[Array, Array], Record]:
        return gradient_function(target, backend)(data, x, centring), target.record(x, data, centring)

    def gradient_as_written(graph: Graph) -> Graph:
        """The reference gradient for checks: that of the density before its likelihood's rows were rewritten.

        It is taken from `graph` if no rows were rewritten, or for a surrogate, whose gradient is meant to differ.
        """
        if target.correction or not target.plain_log_density:
            (_, gradient), _ = graph.outputs
            return graph.only(gradient)
        not_rewritten = replace(target, log_density=target.plain_log_density)
        reference = trace(gradient_function(not_rewritten, backend), *arguments)
        return reference.only(reference.outputs[1])

    def build() -> Split:
        """Trace the gradient and the record together, suit them to the device, and hoist their work on data alone."""
        with library_code() if target.key else fresh_traces():  # derivative rules are traced only now
            graph = trace(gradient_and_record, *arguments)
            as_written = gradient_as_written(graph)
        quicker = graph if plain else suited_to_device(graph, on_cpu, *arguments)
        lifted, constants = quicker.lifted()
        hoisted = hoist(lifted, varying=len(jax.tree.leaves((x, centring))), at_all=not plain)
        rest = hoisted.rest
        gradient = rest.only(rest.outputs[0], effects=True)
        record = rest.only(rest.outputs[1])
        is_taken = {
            "centring": target.reparameteriser,
            "hoisting": hoisted.once.equations,
            "rewrites": quicker is not graph,
            "rows": target.rewritten,
        }
        optimisations = [name for name in is_taken if is_taken[name]]
        return Split(hoisted, constants, gradient, record, as_written, optimisations, gradient.operations())

    method = backend_key(backend)
    if plain or target.key is None or method is None:
        return build()
    return traced.get((target.key, method, on_cpu), build)
