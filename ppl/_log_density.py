"""`LogDensity`: a log density given as a plain function, in place of a model."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.explaining import explained_errors
from ppl._graph.graph import Graph
from ppl._graph.tracing import lift, trace_afresh
from ppl._target import Coordinates, Record, Reference, Target, fixed_numbers
from ppl._utils.arrays import Numbers, as_float, digest
from ppl._utils.errors import ModelError, some, whole_number


class LogDensity:
    """A log density `fn(x)` of a flat vector of `dim` unconstrained numbers, written with `jax.numpy`.

    `ppl.sample` takes one in place of a model, and `Model.log_density()` gives one to other JAX samplers.

    Args:
        fn: from a vector to one number; it need not be normalised.
        dim: the length of that vector.

    Example:
        >>> print(ppl.LogDensity(lambda x: -0.5 * x @ x, 2)([1, 1]))
        -1.0
    """

    def __init__(self, fn: Callable[[Array], Numbers], dim: int) -> None:
        if not callable(fn):
            raise ModelError(f"LogDensity: fn must be a function of a vector, not {fn!r}")
        self._fn = fn
        self.dim = whole_number("LogDensity: dim", dim, 1)
        self._coordinates = Coordinates({"x": (self.dim,)})

    def __call__(self, x: Numbers) -> Array:
        with explained_errors():
            value = jnp.asarray(self._fn(self._vector(x)), dtype=float)
        if value.shape:
            raise ModelError(f"LogDensity: fn must return one number, not shape {value.shape}; sum its terms")
        return value

    def __repr__(self) -> str:
        return f"LogDensity(dim={self.dim})"

    def constrain(self, x: Numbers) -> dict[str, Array]:
        """The value of each parameter at x.

        Args:
            x: a vector of length `dim`.

        Returns:
            A dict by parameter name.

        Example:
            >>> print(coin([1]).log_density().constrain([0])["p"])
            0.5
        """
        return {"x": self._vector(x)}

    def unconstrain(self, values: Mapping[str, Numbers]) -> Array:
        """The x at which the parameters have these values.

        Args:
            values: one for every parameter, by name, strictly inside its support.

        Returns:
            A vector of length `dim`.

        Example:
            >>> print(coin([1]).log_density().unconstrain({"p": 0.5}))
            [0.]
        """
        return self._vector(_only_x(values))

    def _vector(self, x: Any) -> Array:
        vector = jnp.asarray(as_float(x, "LogDensity: x"))
        if vector.shape != (self.dim,):
            raise ModelError(f"LogDensity: x must have shape ({self.dim},), not {vector.shape}; for many, use jax.vmap")
        return vector

    def _target(self, compiled: bool) -> Target:
        def placer(init: Mapping[str, Any]) -> Callable[[np.ndarray], np.ndarray]:
            start = np.asarray(self._vector(_only_x(init)))
            return lambda _: start

        def explain(x: np.ndarray, _: Any) -> str:
            return f"the log density is {self(x)} at x = {x}"

        @cache
        def second_trace() -> Graph:
            return trace_afresh(self, np.zeros(self.dim))

        def as_written(x: np.ndarray, apply: host.Apply) -> Reference:
            return Reference([host.evaluate(second_trace(), x, apply=apply)], {})

        def require_steady() -> None:
            x = np.full(self.dim, 0.1)
            one, other = (fixed_numbers(trace_afresh(self, x)) if compiled else digest([self(x)]) for _ in range(2))
            if one != other:
                raise ModelError(
                    "LogDensity: fn gave other numbers when run again; it must not be random or keep state"
                )

        target = Target(
            log_density=lambda x, data, centring: self(x),
            record=lambda x, data, centring: Record({"x": x}),
            coordinates=Coordinates({"x": (self.dim,)}),
            placer=placer,
            explain=explain,
            require_steady=require_steady,
        )
        if not compiled:
            return target.eager()
        return target.traced(*lift(lambda x: (self(x), Record({"x": x}), x), np.zeros(self.dim)), as_written)


def _only_x(values: Mapping[str, Any]) -> Any:
    if set(values) != {"x"}:
        raise ModelError(f'a LogDensity has one variable, "x", but values were given for: {some(values)}')
    return values["x"]
