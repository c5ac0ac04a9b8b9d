"""What a sampler sees of a model, and `LogDensity`, the public view of it."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import Numbers, PyTree, Shape, Tensor, as_float, digest
from ppl._compiler import host
from ppl._compiler.explaining import explained_errors
from ppl._compiler.graph import Graph, programs_of
from ppl._compiler.tracing import lift, trace_afresh
from ppl._errors import ModelError, element, some, whole_number

START_RADIUS = 2.0


class Coordinates(Mapping[str, slice]):
    """Which stretch of the flat unconstrained vector belongs to each site."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, self._slices, self.dim = dict(shapes), {}, 0
        for name, shape in shapes.items():
            self._slices[name] = slice(self.dim, self.dim + math.prod(shape))
            self.dim += math.prod(shape)

    def __getitem__(self, name: str) -> slice:
        return self._slices[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slices)

    def __len__(self) -> int:
        return len(self._slices)

    def take(self, x: Any, name: str) -> Any:
        """One site's part of the last axis, in that site's shape."""
        return x[..., self[name]].reshape(x.shape[:-1] + self.shapes[name])

    def name(self, flags: np.ndarray) -> str:
        """The elements at the flagged coordinates, by site."""
        return some(element(name, index) for name in self for index in np.argwhere(self.take(flags, name)))


Tuning = PyTree  # a choice of coordinates for the same distribution


class Point(NamedTuple):
    """On the host or traced, alone or with leading axes."""

    position: Any
    gradient: Any
    log_density: Any


class Record(NamedTuple):
    """What is kept of a position."""

    values: dict[str, Any]  # in the user's own variables
    log_jacobian: Any = 0.0  # the sampler's log density less the user's
    standardised: PyTree = ()  # what the target needs to retune itself


class Reference(NamedTuple):
    """The model as written, at one point: what a compiled program is checked against."""

    terms: list[Any]  # of the log density
    values: dict[str, np.ndarray]


Notes = dict[str, dict[str, str | int]]


class Rewritten(NamedTuple):
    """A log density whose large likelihoods take a quicker way. It is the sum of the graph over the parts."""

    graph: Graph  # of (constants, the target's data, a part, x, tuning)
    constants: tuple[Tensor, ...]
    parts: Sequence[Sequence[Tensor]]  # of the rows, for the cores to share; or one, whose arrays devices may share
    notes: Notes  # by site


def fixed_numbers(graph: Graph) -> str:
    """A digest of the constants in a graph, those in its loops included."""
    inner = [fixed_numbers(Graph.of(part)) for step in graph.steps for part in programs_of(step.equation)]
    return digest([*(graph.constants | graph.literals).values(), inner])


class Tuner(Protocol):
    """The part of a target that warm-up may change: a choice of coordinates for the same distribution."""

    @property
    def initial(self) -> Tuning: ...

    @property
    def trial(self) -> Tuning:
        """A tuning that leaves no part of the change of coordinates idle."""

    def refit(self, tuning: Tuning, gradients: np.ndarray, standardised: PyTree) -> Tuning:
        """A better tuning, from arrays indexed by chain and draw."""

    def move(self, tuning: Tuning, positions: np.ndarray, standardised: PyTree) -> np.ndarray:
        """The same points under a new tuning."""

    def degrees(self, tuning: Tuning) -> dict[str, np.ndarray]:
        """By site, how centred each element is at its typical scale, from 0 to 1."""

    def stored(self, tuning: Tuning) -> dict[str, np.ndarray]:
        """The tuning under the names that a checkpoint gives it."""

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Tuning: ...


@dataclass(frozen=True)
class Target:
    """Pure functions of `(x, data, tuning)`, their data, and what it takes to speak of x by name."""

    log_density: Callable[[Array, PyTree, Tuning], Array]
    record: Callable[[Array, PyTree, Tuning], Record]
    coordinates: Coordinates
    # Given `init`, a function that writes it into a position; NaN marks a value that cannot be placed.
    placer: Callable[[Mapping[str, Any]], Callable[[np.ndarray], np.ndarray]]
    explain: Callable[[np.ndarray, Tuning], str]  # the site at fault, and the parameters, at a bad (x, tuning)
    require_steady: Callable[[], None]  # refuses a function of the user's that gives other numbers from run to run
    data: tuple[Tensor, ...] = ()
    tuner: Tuner | None = None
    from_own: Callable[[np.ndarray, Tuning], np.ndarray] = lambda own, tuning: own  # positions, from the user's
    from_prior: Callable[[np.ndarray, int], np.ndarray] = lambda x, seed: x  # x, with what can be drawn by that seed
    start_box: tuple[Any, Any] = (-START_RADIUS, START_RADIUS)  # the least and the greatest start, by coordinate
    has_open_loops: bool = False  # whose length depends on the position, as an adaptive solver's does
    key: Hashable = None  # equal for two targets only if they differ in nothing but their data, derivatives included
    digest: Callable[[], str] = str  # of the program and its data
    record_shapes: Any = None  # set by `traced` or `eager`
    # Of (x, tuning, a way to take a step on the host), unless the target runs in Python.
    on_host: Callable[[np.ndarray, Tuning, host.Apply], np.ndarray] | None = None
    as_written: Callable[[np.ndarray, Tuning, host.Apply], Reference] | None = None
    rewritten: Rewritten | None = None
    plain_log_density: Callable[[Array, PyTree, Tuning], Array] | None = None  # if it is rewritten

    @property
    def tuning(self) -> Tuning:
        return () if self.tuner is None else self.tuner.initial

    def keeping(self, names: Collection[str]) -> "Target":
        """The target whose records hold only these variables."""

        def record(x: Array, data: PyTree, tuning: Tuning) -> Record:
            whole = self.record(x, data, tuning)
            return whole._replace(values={name: whole.values[name] for name in names})

        values = {name: self.record_shapes.values[name] for name in names}
        return replace(
            self,
            record=record,
            key=self.key and (self.key, tuple(names)),
            record_shapes=self.record_shapes._replace(values=values),
        )

    def eager(self) -> "Target":
        """This target, which runs in Python, with the shapes of its records filled in."""
        record = self.record(jnp.full(self.coordinates.dim, 0.1), (), self.tuning)
        return replace(self, record_shapes=jax.eval_shape(lambda: record))

    def traced(self, graph: Graph, data: tuple[Tensor, ...], as_written: Callable[..., Reference]) -> "Target":
        """The target that a graph of `(data, x, tuning)` computes.

        Its results start with the log density, the record, and the point in the user's own coordinates, as
        `as_written` takes it.
        """
        density, record = graph.only(graph.outputs[0], effects=True), graph.only(graph.outputs[1])
        own = graph.only(graph.outputs[2])
        return replace(
            self,
            on_host=lambda x, tuning, step: host.evaluate(density, data, x, tuning, step=step),
            as_written=lambda x, tuning, step: as_written(host.evaluate(own, data, x, tuning, step=step), step),
            log_density=lambda x, data, tuning: density(data, x, tuning),
            record=lambda x, data, tuning: record(data, x, tuning),
            data=data,
            has_open_loops=density.has_open_loops(),
            key=None if graph.has_user_rules else graph.key,
            digest=lambda: digest([*data, fixed_numbers(graph), graph.text()]),
            record_shapes=graph.shapes(record.outputs),
        )

    def with_rows(self, rewritten: Rewritten) -> "Target":
        own = slice(len(rewritten.constants), len(rewritten.constants) + len(self.data))
        return replace(
            self,
            log_density=lambda x, data, tuning: rewritten.graph(data, x, tuning),
            plain_log_density=lambda x, data, tuning: self.log_density(x, data[own], tuning),
            record=lambda x, data, tuning: self.record(x, data[own], tuning),
            data=(*rewritten.constants, *self.data, *rewritten.parts[0]),
            key=self.key and (self.key, rewritten.graph.key),
            rewritten=rewritten,
        )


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

        def as_written(x: np.ndarray, step: host.Apply) -> Reference:
            return Reference([host.evaluate(second_trace(), x, step=step)], {})

        def require_steady() -> None:
            x = np.full(self.dim, 0.1)
            one, other = (fixed_numbers(trace_afresh(self, x)) if compiled else digest([self(x)]) for _ in range(2))
            if one != other:
                raise ModelError(
                    "LogDensity: fn gave other numbers when run again; it must not be random or keep state"
                )

        target = Target(
            log_density=lambda x, data, tuning: self(x),
            record=lambda x, data, tuning: Record({"x": x}),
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
