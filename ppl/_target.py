"""What a sampler sees of a model: a log density of one flat vector x, and the way back from x to its variables.

A centring says how far each hierarchical parameter is centred or non-centred, and so what x stands for. A record is
what is stored of a draw. The model as written is the user's own body with no rewrite, and the host is NumPy on the CPU.
A site is what one statement of a model makes. A surrogate is a cheap approximation that is sampled in place of the
exact log density. Figures are the named numbers on which a compiled program is compared with the model as written.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.graph import Graph, programs_of
from ppl._speedups.batching import run_batched
from ppl._utils.arrays import Numbers, PyTree, Shape, Tensor, digest
from ppl._utils.errors import element, some

START_RADIUS = 2.0  # random starts lie within this of 0 in each unconstrained coordinate, as in Stan


class Coordinates(Mapping[str, slice]):
    """Which stretch of the flat unconstrained vector belongs to each site."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = dict(shapes)
        self._slices = {}
        self.dim = 0
        for name, shape in shapes.items():
            start = self.dim
            self.dim += math.prod(shape)
            self._slices[name] = slice(start, self.dim)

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
        """The names of the elements at the flagged coordinates, for a message."""
        return some(element(name, index) for name in self for index in np.argwhere(self.take(flags, name)))


Centring = PyTree  # a choice of coordinates for the same distribution; () if there is none to make


class Point(NamedTuple):
    """A position with its log density and gradient, or rows of them along any leading axes.

    The parts are JAX arrays within a kernel, and NumPy arrays on the host. The methods are for the host.
    """

    position: Any
    gradient: Any
    log_density: Any

    @property
    def finite_rows(self) -> np.ndarray:
        """A flag for each row whose log density and gradient are finite."""
        return np.isfinite(self.log_density) & np.isfinite(self.gradient).all(-1)

    @property
    def is_finite(self) -> bool:
        """Whether every log density and gradient is finite."""
        return bool(self.finite_rows.all())

    def rows(self, index: int | np.ndarray | tuple | None) -> "Point":
        """The points at a NumPy index into the leading axes."""
        return Point(*(np.asarray(part)[index] for part in self))

    def each(self) -> Iterator["Point"]:
        """The points along the first axis, one at a time."""
        return map(self.rows, range(len(self.position)))

    def with_rows(self, index: np.ndarray, new: "Point") -> "Point":
        """A copy in which the rows at an index are replaced."""
        copy = Point(*map(np.copy, self))
        for part, values in zip(copy, new, strict=True):
            part[index] = values
        return copy


class Record(NamedTuple):
    """What is kept of a position. Its leaves are arrays of JAX or NumPy, or their shapes."""

    values: dict[str, Any]  # in the user's own variables
    log_jacobian: Any = 0.0  # the sampler's log density less the user's
    draws: PyTree = ()  # what the reparameterisations need to be refitted, by site
    features: PyTree = ()  # what a `Correction` reads


# By name, a value to be compared and the size of the numbers that it was made from, which bounds its rounding.
Figures = dict[str, tuple[np.ndarray | float, np.ndarray | float]]


class Reference(NamedTuple):
    """The model as written, at one point: what a compiled program is checked against."""

    terms: list[np.ndarray]  # of the log density
    values: dict[str, np.ndarray]

    def figures(self, other_terms: float = 0.0) -> Figures:
        """The log density and each value, with the sizes that bound their rounding errors.

        `other_terms` is the size of any terms that a compiled program adds and then takes away, such as a log Jacobian.
        """
        total = sum(np.sum(term, dtype=float) for term in self.terms)
        size = other_terms + sum(np.abs(term).sum() for term in self.terms)
        figures: Figures = {"the log density": (total, size)}
        for name, value in self.values.items():
            figures[name] = value, np.abs(value).max(where=np.isfinite(value), initial=0)
        return figures


Notes = dict[str, dict[str, str | int]]  # by site, what a fit says of how its rows were rewritten


class Correction(Protocol):
    """What the exact log density adds to a surrogate. It runs on the host, from the `features` of records."""

    @property
    def width(self) -> int:
        """How many draws are best scored together."""

    @property
    def cost(self) -> float:
        """The operations that scoring one draw takes."""

    @property
    def stored(self) -> Mapping[str, np.ndarray]:
        """The surrogate under the names that a checkpoint gives it."""

    def log_weights(self, features: np.ndarray, width: int = ...) -> np.ndarray:
        """The exact log density less the surrogate's, at each draw."""

    def judged(self, draws: np.ndarray, centre: np.ndarray) -> tuple[float, str | None]:
        """The spread of the log weights over some draws, and the reason to reject the surrogate, or None."""


class Rewritten(NamedTuple):
    """A log density whose large likelihoods are computed in a quicker way. It is the sum of `graph` over `parts`."""

    graph: Graph  # from (constants, the target's data, a part, x, centring) to a log density and any features
    constants: tuple[Tensor, ...]
    parts: Sequence[Sequence[Tensor]]  # the rows' arrays, split among the cores; or one part, which devices may split
    notes: Notes
    correction: Correction | None = None  # if the graph is a surrogate


def fixed_numbers(graph: Graph) -> str:
    """A digest of the constants in a graph, those in its loops included."""
    inner = [fixed_numbers(Graph.of(part)) for equation in graph.equations for part in programs_of(equation.eqn)]
    return digest([*(graph.constants | graph.literals).values(), inner])


class Reparameteriser(Protocol):
    """The part of a target that warm-up may change: a choice of coordinates for the same distribution."""

    @property
    def initial(self) -> Centring:
        """The centring that a run starts with."""

    @property
    def trial(self) -> Centring:
        """A centring to check a program at, under which no part of the change of coordinates is the identity."""

    def refit(self, centring: Centring, gradients: np.ndarray, draws: PyTree) -> Centring:
        """A better centring, from arrays indexed by chain and draw."""

    def move(self, centring: Centring, positions: np.ndarray, draws: PyTree) -> np.ndarray:
        """The same points under a new centring."""

    def degrees(self, centring: Centring) -> dict[str, np.ndarray]:
        """By site, how centred each element is at its typical scale, from 0 to 1."""

    def stored(self, centring: Centring) -> dict[str, np.ndarray]:
        """The centring under the names that a checkpoint gives it."""

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Centring:
        """The centring that `stored` gave these arrays for."""


@dataclass(frozen=True)
class Target:
    """A model as pure functions of `(x, data, centring)`, with their data and what it takes to speak of x by name."""

    log_density: Callable[[Array, PyTree, Centring], Array]
    record: Callable[[Array, PyTree, Centring], Record]
    coordinates: Coordinates
    # Given `init`, a function that writes it into a position; NaN marks a value that cannot be placed.
    placer: Callable[[Mapping[str, Numbers]], Callable[[np.ndarray], np.ndarray]]
    # At an (x, centring) whose density is not finite, the site at fault and the parameters' values.
    explain: Callable[[np.ndarray, Centring], str]
    # Refuses a function of the user's that gives other numbers from run to run.
    require_steady: Callable[[], None]
    # Given (values by parameter and row, centring, seed), the position of each row. What is absent or NaN is drawn.
    from_values: Callable[[Mapping[str, np.ndarray], Centring, int], np.ndarray]
    data: tuple[Tensor, ...] = ()
    reparameteriser: Reparameteriser | None = None
    # The positions of points that are given in the model's own unconstrained coordinates.
    from_unconstrained: Callable[[np.ndarray, Centring], np.ndarray] = lambda points, centring: points
    # Given (x, seed), x with a draw from the prior in place of each parameter that has one.
    from_prior: Callable[[np.ndarray, int], np.ndarray] = lambda x, seed: x
    # The least and the greatest random start, by coordinate.
    start_box: tuple[np.ndarray | float, np.ndarray | float] = (-START_RADIUS, START_RADIUS)
    # The greatest width that the climb from a start to the bulk may assume, by coordinate.
    greatest_widths: np.ndarray | float = np.inf
    has_open_loops: bool = False  # whose length depends on the position, as an adaptive solver's does
    key: Hashable = None  # equal for two targets only if they differ in nothing but their data, derivatives included
    digest: Callable[[], str] = str  # of the program and its data; empty if the target runs in Python
    record_shapes: PyTree = None  # a `Record` of shapes and types, set by `traced` or `eager`
    # The next three run in NumPy, and are None if the target runs in Python. They give the log density, the model as
    # written, and x in the model's own unconstrained coordinates.
    on_host: Callable[[np.ndarray, Centring, host.Apply], np.ndarray] | None = None
    as_written: Callable[[np.ndarray, Centring, host.Apply], Reference] | None = None
    unconstrained: Callable[[np.ndarray, Centring], PyTree] | None = None
    rewritten: Rewritten | None = None
    plain_log_density: Callable[[Array, PyTree, Centring], Array] | None = None  # as it was before it was rewritten

    @property
    def centring(self) -> Centring:
        """The centring that a run starts with."""
        return () if self.reparameteriser is None else self.reparameteriser.initial

    @property
    def correction(self) -> Correction | None:
        """What makes the log density exact, if it is a surrogate."""
        return self.rewritten.correction if self.rewritten else None

    def keeping(self, names: Collection[str]) -> "Target":
        """The target whose records hold only these variables."""

        def kept(whole: Record) -> Record:
            return whole._replace(values={name: whole.values[name] for name in names})

        return replace(
            self,
            record=lambda *arguments: kept(self.record(*arguments)),
            key=self.key and (self.key, tuple(names)),
            record_shapes=kept(self.record_shapes),
        )

    def records_only(self) -> "Target":
        """The target with a dummy log density, for a sampler that needs only records. That spares compiling it."""
        return replace(self, log_density=lambda x, data, centring: x[0], key=self.key and (self.key, "records"))

    def eager(self) -> "Target":
        """This target, which runs in Python, with the shapes of its records filled in."""
        # Any position gives the shapes. This one is off the origin, where a model is most often singular.
        record = self.record(jnp.full(self.coordinates.dim, 0.1), (), self.centring)
        return replace(self, record_shapes=jax.eval_shape(lambda: record))

    def traced(
        self, graph: Graph, data: tuple[Tensor, ...], as_written: Callable[..., Reference], plain: bool = False
    ) -> "Target":
        """This target, with its functions computed by a graph of `(data, x, centring)`.

        The graph's first three outputs are the log density, the record, and x in the model's own unconstrained
        coordinates, which is what `as_written` takes. With `plain`, the iterations of a Python loop are not batched
        into array operations.
        """
        density = graph.only(graph.outputs[0], effects=True)
        record = graph.only(graph.outputs[1])
        unconstrained = partial(host.evaluate, graph.only(graph.outputs[2]), data)
        run = Graph.__call__ if plain else run_batched
        return replace(
            self,
            on_host=lambda x, centring, apply: host.evaluate(density, data, x, centring, apply=apply),
            as_written=lambda x, centring, apply: as_written(unconstrained(x, centring, apply=apply), apply),
            unconstrained=unconstrained,
            log_density=lambda x, data, centring: run(density, data, x, centring),
            record=lambda x, data, centring: run(record, data, x, centring),
            data=data,
            has_open_loops=density.has_open_loops(),
            key=None if graph.has_user_rules else graph.key,
            digest=lambda: digest([*data, fixed_numbers(graph), graph.text()]),
            record_shapes=graph.shapes(record.outputs),
        )

    def with_rows(self, rewritten: Rewritten) -> "Target":
        """The target with a rewritten log density. Its data is the new constants, its own, and the first part."""
        graph = rewritten.graph
        density = graph.only(graph.outputs[0], effects=True)
        features = graph.only(graph.outputs[1])
        start = len(rewritten.constants)
        model_data = slice(start, start + len(self.data))

        def record(x: Array, data: PyTree, centring: Centring) -> Record:
            return self.record(x, data[model_data], centring)._replace(features=features(data, x, centring))

        return replace(
            self,
            log_density=lambda x, data, centring: run_batched(density, data, x, centring),
            plain_log_density=lambda x, data, centring: self.log_density(x, data[model_data], centring),
            record=record,
            record_shapes=self.record_shapes._replace(features=features.shapes(features.outputs)),
            data=(*rewritten.constants, *self.data, *rewritten.parts[0]),
            key=self.key and (self.key, graph.key),
            rewritten=rewritten,
        )
