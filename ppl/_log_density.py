"""`LogDensity`: a log density given as a plain function, in place of a model.

A *position*, or x, is the flat vector that a sampler moves. A *leaf* is one array of the pytree that the function
takes, and a fit stores each as a *variable*.
"""

from collections.abc import Callable, Mapping
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.explaining import explained_errors
from ppl._graph.graph import Graph
from ppl._graph.tracing import lift, trace_afresh
from ppl._target import Coordinates, Record, Reference, Target, fixed_numbers
from ppl._trees import TreeTemplate, by_leaf, named_leaves
from ppl._utils.arrays import Numbers, PyTree, Tensor, as_float, digest
from ppl._utils.errors import ModelError, brief, some, whole_number


class LogDensity:
    """A log density of unconstrained numbers, written with `jax.numpy`.

    `ppl.sample` takes one in place of a model, and `Model.log_density()` gives one to other JAX samplers.
    It is called with a flat vector of `dim` numbers, even if `fn` takes a pytree.

    Args:
        fn: from a vector or a pytree to one number; it need not be normalised.
        dim: the length of that vector, whose draws are named "x".
        like: in place of `dim`, a pytree of arrays with the shapes that `fn` takes. Each is a variable, named by its
            path, such as "layers.0.weight". The paths in a plain list or tuple start with "x", as in "x.0".

    Example:
        >>> print(ppl.LogDensity(lambda x: -0.5 * x @ x, 2)([1, 1]))
        -1.0
        >>> ppl.LogDensity(lambda p: -p["w"] @ p["w"] - p["b"] ** 2, like={"w": np.zeros(2), "b": 0.0})
        LogDensity(dim=3)
    """

    def __init__(self, fn: Callable[[PyTree], Numbers], dim: int | None = None, *, like: PyTree = None) -> None:
        if not callable(fn):
            raise ModelError(f"LogDensity: fn must be a function of a vector or of a pytree, not {fn!r}")
        if like is None:
            like = jax.ShapeDtypeStruct((whole_number("LogDensity: dim", dim, 1),), float)
        elif dim is not None:
            raise ModelError("LogDensity: like gives the shapes, so leave out dim")
        self._fn = fn
        self._root = _root_of(like)
        self._template = TreeTemplate(like, self._root, "LogDensity")
        self._parts = Coordinates(self._template.shapes)  # where in x each leaf that `fn` takes lies
        self._coordinates = self._parts  # where each parameter lies; that differs for a model, whose `fn` takes all x
        self.dim = whole_number("LogDensity: the count of numbers in like", self._coordinates.dim, 1)
        _check_names(self._template)

    def __call__(self, x: Numbers) -> Array:
        with explained_errors():
            argument = self._template.filled(self._leaves(x).values())
            value = jnp.asarray(self._fn(argument), dtype=float)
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
        return self._leaves(x)

    def unconstrain(self, values: Mapping[str, Numbers]) -> Array:
        """The x at which the parameters have these values.

        Args:
            values: one for every parameter, by name, strictly inside its support; or a pytree such as `like`.

        Returns:
            A vector of length `dim`.

        Example:
            >>> print(coin([1]).log_density().unconstrain({"p": 0.5}))
            [0.]
        """
        given = self._given(values)
        if absent := [name for name in self._coordinates if name not in given]:
            raise ModelError(f"unconstrain: there is no value for {some(map(repr, absent))}; give one for each")
        return jnp.concatenate([given[name].ravel() for name in self._coordinates])

    def _vector(self, x: Numbers) -> Array:
        """A user's x as a JAX vector of the right length."""
        vector = jnp.asarray(as_float(x, "LogDensity: x"))
        if vector.shape != (self.dim,):
            raise ModelError(f"LogDensity: x must have shape ({self.dim},), not {vector.shape}; for many, use jax.vmap")
        return vector

    def _leaves(self, x: Numbers) -> dict[str, Array]:
        """The arrays that `fn` takes, cut out of a flat vector."""
        vector = self._vector(x)
        return {name: self._parts.take(vector, name) for name in self._parts}

    def _named(self, init: PyTree) -> PyTree:
        """A user's `init`, which is one start or a list of them, with each start made a dict by variable."""
        if init is None:
            return None
        if type(init) in (list, tuple) and not self._template.has_structure_of(init):
            return [self._given(start) for start in init]
        return self._given(init)

    def _from_values(self, values: Mapping[str, np.ndarray], seed: int) -> np.ndarray:
        """The position of each row of values. With no prior, what is absent or NaN is drawn from a standard normal."""
        count = len(next(iter(values.values())))
        positions = np.random.default_rng(seed).normal(size=(count, self.dim))
        for name, rows in values.items():
            rows = rows.reshape(count, -1)
            np.copyto(positions[:, self._parts[name]], rows, where=~np.isnan(rows))
        return positions

    def _given(self, values: PyTree) -> dict[str, Tensor]:
        """A user's values of some variables, as float arrays by name. They come in a dict, or as a whole pytree."""
        shapes = self._template.shapes
        if self._template.has_structure_of(values):
            values = named_leaves(values, self._root, shapes)
        if not isinstance(values, Mapping):
            raise ModelError(
                f"LogDensity: values must be a dict of values by name, or a tree such as like, not {brief(values)}"
            )
        given = {}
        for name, value in by_leaf(values, shapes).items():
            if name not in shapes:
                variables = some(f'"{each}"' for each in shapes)
                raise ModelError(f"this LogDensity has the variables {variables}, but a value was given for {name!r}")
            given[name] = as_float(value, f"LogDensity: {name}")
            if given[name].shape != shapes[name]:
                raise ModelError(f"LogDensity: {name} must have shape {shapes[name]}, not {given[name].shape}")
        return given

    def _placer(self, init: Mapping[str, Numbers]) -> Callable[[np.ndarray], np.ndarray]:
        """A function that writes these values into a position."""
        given = self._given(init)

        def place(x: np.ndarray) -> np.ndarray:
            position = np.array(x, float)
            for name, value in given.items():
                position[self._parts[name]] = np.ravel(value)
            return position

        return place

    def _target(self, compiled: bool) -> Target:
        """What a sampler sees of this density. Unless it is `compiled`, `fn` runs in Python at each step."""
        origin = np.zeros(self.dim)

        def record(x: Array) -> Record:
            return Record(self._leaves(x))

        @cache
        def second_trace() -> Graph:
            return trace_afresh(self, origin)

        def as_written(x: np.ndarray, apply: host.Apply) -> Reference:
            """The log density in NumPy, from a trace of its own, for checking the compiled program."""
            return Reference([host.evaluate(second_trace(), x, apply=apply)], {})

        def fingerprint() -> str:
            """A digest of a fresh run of `fn`: of the constants in its trace, or of its value if it runs in Python."""
            x = origin + 0.1  # a density is most often singular at the origin
            return fixed_numbers(trace_afresh(self, x)) if compiled else digest([self(x)])

        def require_steady() -> None:
            if fingerprint() != fingerprint():
                raise ModelError(
                    "LogDensity: fn gave other numbers when run again; it must not be random or keep state"
                )

        target = Target(
            log_density=lambda x, data, centring: self(x),
            record=lambda x, data, centring: record(x),
            coordinates=self._parts,
            placer=self._placer,
            from_values=lambda values, centring, seed: self._from_values(values, seed),
            explain=lambda x, centring: f"the log density is {self(x)} at x = {x}",
            require_steady=require_steady,
        )
        if not compiled:
            return target.eager()
        graph, data = lift(lambda x: (self(x), record(x), x), origin)
        return target.traced(graph, data, as_written)


def _root_of(like: PyTree) -> str:
    """What the names start with: nothing if the tree's own keys are names, and "x" if it is an array or a sequence."""
    is_sequence = isinstance(like, list | tuple) and not hasattr(like, "_fields")
    is_array = isinstance(like, float | np.ndarray | np.generic | Array | jax.ShapeDtypeStruct)
    return "x" if is_sequence or is_array else ""


def _check_names(template: TreeTemplate) -> None:
    """Refuse a leaf that has the name of a dimension of the fit, where it would vanish, or that has no name."""
    dimensions = {f"{name}_dim_{axis}" for name, shape in template.shapes.items() for axis in range(len(shape))}
    for name in template.shapes.keys() & {"", "chain", "draw", *dimensions}:
        raise ModelError(f'LogDensity: a fit cannot hold a variable named "{name}"; rename that key of like')
