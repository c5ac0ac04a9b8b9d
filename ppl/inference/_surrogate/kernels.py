"""The compiled functions that take a block of a regression's rows from η to log densities and their slopes.

η is the linear predictor, and its level is the part that is the same in every row. A term is one row's log density.
The shared values, such as a dispersion, are one vector that every row reads.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.cache import lower
from ppl._graph.graph import WRAPPERS, Graph, trace
from ppl._graph.recent import traced
from ppl._graph.rows import is_resizable, resized, resized_inputs
from ppl._regression.regression import Regression
from ppl._utils.arrays import PyTree

BLOCK = 2**13  # rows: enough that a call from Python is cheap beside them, and few enough for the cache
_ROWS_IN_A_LOG = 16  # each is unrolled, and beyond that the log is a small part of the work


class RowKernels:
    """The compiled functions that give a regression's weighted terms and their slopes, for any number of rows."""

    def __init__(self, regression: Regression, shared: int) -> None:
        likelihood = regression.likelihood
        assert likelihood is not None

        def total(eta: Array, vector: Array, weights: Array, data: Sequence[Array]) -> tuple[Array, Array]:
            terms = jnp.where(weights == 0, 0, weights * likelihood.terms(eta, vector, data))
            return terms.sum(), terms

        def derivatives(*arguments: PyTree) -> tuple[Array, Array, Array]:
            slopes, terms = jax.grad(total, (0, 1), has_aux=True)(*arguments)
            return terms, *slopes

        weights = regression.weights
        self._rows = regression.rows
        self._whole = trace(derivatives, weights, np.zeros(shared), weights, regression.data, inline=WRAPPERS)
        self.is_resizable = is_resizable(self._whole, self._rows)
        self.is_binary = likelihood.is_binary and bool(np.isin(weights, (0, 1)).all())
        self.is_concave = likelihood.is_concave
        self.totals = cache(self._compile_totals)

    def for_rows(self, length: int) -> Graph:
        """A graph for `length` rows that gives the terms, and their sum's slopes in η and in the shared values.

        Its inputs are η, the shared values, the weights and the data.
        """
        return trace(resized(self._whole, self._rows, length), *resized_inputs(self._whole, self._rows, length))

    @cached_property
    def derivatives(self) -> Callable[..., PyTree]:
        """`for_rows`, compiled for a block."""
        graph = self.for_rows(BLOCK)
        return compiled(graph, graph.shapes(graph.inputs))

    def _compile_totals(self, length: int, points: int) -> Callable[..., Array]:
        """A compiled function that sums the terms of `length` rows at each of several points.

        It takes η less its level, the level and the shared values, each with the points on its last axis; and then the
        weights and the data.
        """
        graph = self.for_rows(length)
        sums = _binary_sums if self.is_binary else partial(_at_each_point, graph.only(graph.outputs[0]))

        def totals(varying: Array, levels: Array, *others: Array) -> Array:
            return lax.optimization_barrier(sums(varying + levels, *others)).sum(0)

        eta, vector, *data = graph.shapes(graph.inputs)
        by_point = [jax.ShapeDtypeStruct((*shape, points), eta.dtype) for shape in (eta.shape, (), vector.shape)]
        return compiled(totals, by_point + data)


def _at_each_point(terms: Graph, etas: Array, vectors: Array, *data: Array) -> Array:
    """The terms, by row and point. `vectors` has the shared values, with a column for each point."""
    return jax.vmap(lambda eta, vector: terms(eta, vector, *data), in_axes=1, out_axes=1)(etas, vectors)


def _binary_sums(etas: Array, _vectors: Array, weights: Array, successes: Array, _trials: Array) -> Array:
    """Sums of the terms y η − log(1 + exp η) over small groups of rows, by group and point. The weights are 0 or 1.

    log(1 + exp η) = max(η, 0) + log(1 + exp −|η|). A group shares one log, as its product cannot overflow.
    """
    linear = jnp.zeros(())
    product = jnp.ones(())
    parts = (jnp.split(each, _ROWS_IN_A_LOG) for each in (etas, weights[:, None], successes[:, None]))
    for eta, weight, y in zip(*parts, strict=True):  # XLA fuses these into one pass, as it would not a reduction
        linear += weight * (y * eta - jnp.maximum(eta, 0))
        product *= 1 + weight * jnp.exp(-abs(eta))
    return linear - jnp.log(product)


def compiled(function: Callable[..., PyTree], examples: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., PyTree]:
    """A function compiled for one core of the CPU, since the blocks have the other cores already."""
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        graph = trace(function, *examples)
        return traced.get(("rows", graph.key), lambda: lower("rows", graph, examples)(options))


def on_cpu(arrays: PyTree) -> PyTree:
    """NumPy arrays as JAX's on the CPU, in the precision that they have."""
    with jax.enable_x64(True):
        return jax.device_put(arrays, jax.local_devices(backend="cpu")[0])
