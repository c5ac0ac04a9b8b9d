"""What a sampler sees of a model."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.graph import Graph, programs_of
from ppl._speedups.batching import run_batched
from ppl._utils.arrays import PyTree, Shape, Tensor, digest
from ppl._utils.errors import element, some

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


Centring = PyTree  # a choice of coordinates for the same distribution


class Point(NamedTuple):
    """A position with its density, on the host or traced, alone or with leading axes."""

    position: Any
    gradient: Any
    log_density: Any

    @property
    def is_finite(self) -> bool:
        """Whether every density and gradient is, on the host."""
        return bool(np.isfinite(self.log_density).all() and np.isfinite(self.gradient).all())


class Record(NamedTuple):
    """What is kept of a position."""

    values: dict[str, Any]  # in the user's own variables
    log_jacobian: Any = 0.0  # the sampler's log density less the user's
    draws: PyTree = ()  # what the reparameterisations need to be refitted, by site
    features: Any = ()  # what a `Correction` reads


class Reference(NamedTuple):
    """The model as written, at one point: what a compiled program is checked against."""

    terms: list[Any]  # of the log density
    values: dict[str, np.ndarray]

    def figures(self, log_jacobian: Any = 0.0) -> dict[str, tuple[Any, Any]]:
        """The log density and each value, with the size of the numbers whose rounding it may carry."""
        size = abs(log_jacobian) + sum(np.abs(term).sum() for term in self.terms)
        figures = {"the log density": (sum(np.sum(term, dtype=float) for term in self.terms), size)}
        return figures | {name: (a, np.abs(a).max(where=np.isfinite(a), initial=0)) for name, a in self.values.items()}


Notes = dict[str, dict[str, str | int]]


class Correction(Protocol):
    """What the exact log density adds to a surrogate. It runs on the host, from the `features` of records."""

    @property
    def width(self) -> int:
        """How many draws are best scored together."""

    @property
    def cost(self) -> float:
        """Of scoring a draw, in operations."""

    @property
    def stored(self) -> Mapping[str, np.ndarray]:
        """The surrogate under the names that a checkpoint gives it."""

    def log_weights(self, features: np.ndarray, width: int = ...) -> np.ndarray: ...

    def judged(self, draws: np.ndarray, centre: np.ndarray) -> tuple[float, str | None]:
        """The spread of the log weights over some draws, and why the surrogate will not do, if so."""


class Rewritten(NamedTuple):
    """A log density whose large likelihoods take a quicker way. It is the sum of the graph over the parts."""

    graph: Graph  # from (constants, the target's data, a part, x, centring), to that and any features
    constants: tuple[Tensor, ...]
    parts: Sequence[Sequence[Tensor]]  # of the rows, for the cores to share; or one, whose arrays devices may share
    notes: Notes  # by site
    correction: Correction | None = None  # if the graph is a surrogate


def fixed_numbers(graph: Graph) -> str:
    """A digest of the constants in a graph, those in its loops included."""
    inner = [fixed_numbers(Graph.of(part)) for equation in graph.equations for part in programs_of(equation.eqn)]
    return digest([*(graph.constants | graph.literals).values(), inner])


class Reparameteriser(Protocol):
    """The part of a target that warm-up may change: a choice of coordinates for the same distribution."""

    @property
    def initial(self) -> Centring: ...

    @property
    def trial(self) -> Centring:
        """A centring that leaves no part of the change of coordinates idle."""

    def refit(self, centring: Centring, gradients: np.ndarray, draws: PyTree) -> Centring:
        """A better centring, from arrays indexed by chain and draw."""

    def move(self, centring: Centring, positions: np.ndarray, draws: PyTree) -> np.ndarray:
        """The same points under a new centring."""

    def degrees(self, centring: Centring) -> dict[str, np.ndarray]:
        """By site, how centred each element is at its typical scale, from 0 to 1."""

    def stored(self, centring: Centring) -> dict[str, np.ndarray]:
        """The centring under the names that a checkpoint gives it."""

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Centring: ...


@dataclass(frozen=True)
class Target:
    """Pure functions of `(x, data, centring)`, their data, and what it takes to speak of x by name."""

    log_density: Callable[[Array, PyTree, Centring], Array]
    record: Callable[[Array, PyTree, Centring], Record]
    coordinates: Coordinates
    # Given `init`, a function that writes it into a position; NaN marks a value that cannot be placed.
    placer: Callable[[Mapping[str, Any]], Callable[[np.ndarray], np.ndarray]]
    explain: Callable[[np.ndarray, Centring], str]  # the site at fault, and the parameters, at a bad (x, centring)
    require_steady: Callable[[], None]  # refuses a function of the user's that gives other numbers from run to run
    # Of (values by parameter and row, centring, seed), the position of each row. What is absent or NaN is drawn.
    from_values: Callable[[Mapping[str, np.ndarray], Centring, int], np.ndarray]
    data: tuple[Tensor, ...] = ()
    reparameteriser: Reparameteriser | None = None
    from_unconstrained: Callable[[np.ndarray, Centring], np.ndarray] = lambda unconstrained, centring: (
        unconstrained
    )  # positions, from the user's
    from_prior: Callable[[np.ndarray, int], np.ndarray] = lambda x, seed: x  # x, with what can be drawn by that seed
    start_box: tuple[Any, Any] = (-START_RADIUS, START_RADIUS)  # the least and the greatest start, by coordinate
    greatest_widths: Any = np.inf  # that the way from a start to the bulk may assume, by coordinate
    has_open_loops: bool = False  # whose length depends on the position, as an adaptive solver's does
    key: Hashable = None  # equal for two targets only if they differ in nothing but their data, derivatives included
    digest: Callable[[], str] = str  # of the program and its data
    record_shapes: Any = None  # set by `traced` or `eager`
    # Of (x, centring, a way to evaluate an equation on the host), unless the target runs in Python.
    on_host: Callable[[np.ndarray, Centring, host.Apply], np.ndarray] | None = None
    as_written: Callable[[np.ndarray, Centring, host.Apply], Reference] | None = None
    unconstrained: Callable[[np.ndarray, Centring], PyTree] | None = None  # the user's own coordinates, likewise
    rewritten: Rewritten | None = None
    plain_log_density: Callable[[Array, PyTree, Centring], Array] | None = None  # if it is rewritten

    @property
    def centring(self) -> Centring:
        return () if self.reparameteriser is None else self.reparameteriser.initial

    @property
    def correction(self) -> Correction | None:
        return self.rewritten.correction if self.rewritten else None

    def keeping(self, names: Collection[str]) -> "Target":
        """The target whose records hold only these variables."""

        def record(x: Array, data: PyTree, centring: Centring) -> Record:
            whole = self.record(x, data, centring)
            return whole._replace(values={name: whole.values[name] for name in names})

        values = {name: self.record_shapes.values[name] for name in names}
        return replace(
            self,
            record=record,
            key=self.key and (self.key, tuple(names)),
            record_shapes=self.record_shapes._replace(values=values),
        )

    def records_only(self) -> "Target":
        """The target for a sampler that takes no gradient, which then need not be traced or compiled."""
        return replace(self, log_density=lambda x, data, centring: x[0], key=self.key and (self.key, "records"))

    def eager(self) -> "Target":
        """This target, which runs in Python, with the shapes of its records filled in."""
        record = self.record(jnp.full(self.coordinates.dim, 0.1), (), self.centring)
        return replace(self, record_shapes=jax.eval_shape(lambda: record))

    def traced(
        self, graph: Graph, data: tuple[Tensor, ...], as_written: Callable[..., Reference], plain: bool = False
    ) -> "Target":
        """The target that a graph of `(data, x, centring)` computes.

        Its results start with the log density, the record, and the point in the user's own coordinates, as
        `as_written` takes it. With `plain`, the turns of a Python loop stay apart.
        """
        density, record = graph.only(graph.outputs[0], effects=True), graph.only(graph.outputs[1])
        unconstrained = graph.only(graph.outputs[2])
        run = Graph.__call__ if plain else run_batched
        return replace(
            self,
            on_host=lambda x, centring, apply: host.evaluate(density, data, x, centring, apply=apply),
            as_written=lambda x, centring, apply: as_written(
                host.evaluate(unconstrained, data, x, centring, apply=apply), apply
            ),
            unconstrained=lambda x, centring: host.evaluate(unconstrained, data, x, centring),
            log_density=lambda x, data, centring: run(density, data, x, centring),
            record=lambda x, data, centring: run(record, data, x, centring),
            data=data,
            has_open_loops=density.has_open_loops(),
            key=None if graph.has_user_rules else graph.key,
            digest=lambda: digest([*data, fixed_numbers(graph), graph.text()]),
            record_shapes=graph.shapes(record.outputs),
        )

    def with_rows(self, rewritten: Rewritten) -> "Target":
        model_data = slice(len(rewritten.constants), len(rewritten.constants) + len(self.data))
        density = rewritten.graph.only(rewritten.graph.outputs[0], effects=True)
        features = rewritten.graph.only(rewritten.graph.outputs[1])

        def record(x: Array, data: PyTree, centring: Centring) -> Record:
            return self.record(x, data[model_data], centring)._replace(features=features(data, x, centring))

        return replace(
            self,
            log_density=lambda x, data, centring: run_batched(density, data, x, centring),
            plain_log_density=lambda x, data, centring: self.log_density(x, data[model_data], centring),
            record=record,
            record_shapes=self.record_shapes._replace(features=features.shapes(features.outputs)),
            data=(*rewritten.constants, *self.data, *rewritten.parts[0]),
            key=self.key and (self.key, rewritten.graph.key),
            rewritten=rewritten,
        )
