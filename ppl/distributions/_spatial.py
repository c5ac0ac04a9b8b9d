"""The intrinsic conditional autoregression, for areas on a map.

An edge joins two areas that are neighbours. A part is a connected component of the map, and an island is an area that
has no neighbour. Coordinates are the unconstrained numbers from which a vector of values is made.
"""

from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, is_traced, namespace, numbers
from ppl._utils.errors import ModelError, at, first, whole_number
from ppl.distributions._base import Scaled
from ppl.distributions._family import POSITIVE, Family
from ppl.distributions._supports import Support, Value
from ppl.distributions._vector_supports import is_close, pad
from ppl.special._elementary import LOG_2PI

_MAX_AREAS = 50_000  # the scaling takes a sparse solve for each area, so its time grows about as their square
_SOLVES = 64  # at once, which keeps their right-hand sides under 30 MB


@dataclass(frozen=True, eq=False)
class AreaMap(Support):
    """Vectors that sum to 0 in each connected part, in an orthonormal basis. An island's value is free.

    The last area of each part has no coordinate of its own, as in `ZeroSum`.
    """

    edges: np.ndarray  # (2, count), each once
    part: np.ndarray  # for each area, the number of its connected part
    is_free: np.ndarray  # for each area, whether it has a coordinate
    weights: np.ndarray  # by part, the factor on its squared differences that makes its geometric mean variance 1
    variances: np.ndarray  # of each area, at a scale of 1
    log_det: float  # of the weighted precision matrix, over its eigenvalues that are not 0
    event_ndim = 1
    description = "a vector that sums to 0 in each connected part of the map"

    @property
    def part_sizes(self) -> np.ndarray:
        """For each area, the number of areas in its part."""
        return np.bincount(self.part)[self.part]

    @property
    def is_island(self) -> np.ndarray:
        return self.part_sizes == 1

    def totals(self, x: Tensor) -> Tensor:
        """For each area the sum of x over its part, and 0 for an island. A connected map gets one sum for all."""
        is_one_part = not self.part.any()
        if is_one_part and len(self.part) > 1:
            return x.sum(-1, keepdims=True)
        sums = jnp.zeros((*x.shape[:-1], len(self.weights))).at[..., self.part].add(x * ~self.is_island)
        return sums[..., self.part]

    def contains(self, x: Tensor) -> Tensor:
        return is_close(self.totals(x), 0, namespace(x).abs(x).sum(-1, keepdims=True)).all(-1)

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], int(self.is_free.sum()))

    def constrain(self, u: Array) -> tuple[Value, Array]:
        # A free area takes its own coordinate, and any other takes a 0 that is appended to the coordinates.
        x = pad(u, 0, 1)
        places = np.where(self.is_free, np.cumsum(self.is_free) - 1, u.shape[-1])
        if not np.array_equal(places, np.arange(u.shape[-1] + 1)):
            x = x[..., places]
        sizes = self.part_sizes
        divisors = np.where(self.is_free, sizes + sizes**0.5, sizes**0.5)  # of each part's Householder reflection
        return Value(x - self.totals(x) / divisors), jnp.zeros(())

    def unconstrain(self, x: Array) -> Array:
        reflected = x - self.totals(x * ~self.is_free) / (1 + self.part_sizes**0.5)
        return reflected[..., self.is_free]

    def log_density(self, x: Array, scale: Numeric) -> Array:
        """The log density of an `ICAR` on this map."""
        first, second = self.edges
        weights: np.ndarray = self.weights[self.part[first]]
        squares = jnp.sum((x[..., first] - x[..., second]) ** 2 * weights, -1)
        if self.is_island.any():
            squares += jnp.sum(x**2 * self.is_island, -1)
        rank = int(self.is_free.sum())
        return 0.5 * (self.log_det - squares / scale**2 - rank * LOG_2PI) - rank * namespace(scale).log(scale)


@lru_cache(8)
def _map(pairs: bytes, size: int) -> AreaMap:
    """Find the parts of the map with these edges, and the weight that scales the variances of each part.

    The edges come as bytes so that the result can be cached, since a model's function makes its `ICAR` on every run.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components, laplacian
    from scipy.sparse.linalg import splu

    edges = np.frombuffer(pairs, np.int32).reshape(2, -1)
    links = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (size, size))
    part_count, part = connected_components(links, directed=False)
    sizes = np.bincount(part)
    last = np.zeros(part_count, int)
    last[part] = np.arange(size)
    # With the last area of each part held at 0, the Laplacian has an inverse. Centring its rows and columns gives the
    # pseudo-inverse, whose diagonal holds the variances. That takes only the inverse's diagonal and its row sums.
    kept = np.delete(np.arange(size), last)
    inverse_diagonal = np.zeros(size)
    row_sums = np.zeros(size)
    log_det = 0.0
    if len(kept):
        reduced = sparse.csc_array(laplacian(links + links.T).tocsr()[kept][:, kept])
        solver = splu(reduced, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
        for start in range(0, len(kept), _SOLVES):
            areas = kept[start : start + _SOLVES]
            unit_columns = np.eye(len(kept), len(areas), -start)
            inverse_diagonal[areas] = solver.solve(unit_columns).diagonal(-start)
        row_sums[kept] = solver.solve(np.ones(len(kept)))
        log_det = np.log(np.abs(solver.U.diagonal())).sum()
    is_island = sizes[part] == 1
    part_means = np.bincount(part, row_sums) / sizes**2
    variances = np.where(is_island, 1, inverse_diagonal - 2 * row_sums / sizes[part] + part_means[part])
    weights = np.exp(np.bincount(part, np.log(variances)) / sizes)
    log_det += np.sum(np.log(sizes) + (sizes - 1) * np.log(weights))
    is_free = (np.arange(size) != last[part]) | is_island
    return AreaMap(edges, part, is_free, weights, variances / weights[part], float(log_det))


class ICAR(Family):
    """Values on a map, with a density that falls with the squared differences between neighbours.

    Each connected part sums to 0, and is scaled so that `scale` is the geometric mean of its standard deviations. An
    island is `Normal(0, scale)`.

    Args:
        edges: of shape (count, 2), the pairs of neighbours, counted from 0. A pair may be listed both ways.
        size: the number of areas, at most 50,000.
        scale: positive.

    Example:
        >>> print(dist.ICAR([[0, 1]], 3).logpdf([1, -1, 0]).round(3))
        -2.684
    """

    def __init__(self, edges: Numbers, size: int, scale: Numbers = 1) -> None:
        size = whole_number("ICAR: size", size, 1)
        self._require(size <= _MAX_AREAS, f"{size:,} areas are more than the {_MAX_AREAS:,} that it can scale")
        self._require(not is_traced(edges), "edges must be data; build them with NumPy")
        pairs = numbers(edges, "ICAR: edges")
        pairs = pairs.reshape(0, 2) if not pairs.size else pairs
        self._require(
            pairs.ndim == 2 and pairs.shape[1] == 2,
            f"edges must have shape (count, 2), not {pairs.shape}; for an adjacency matrix pass np.argwhere(matrix)",
        )
        is_area = (pairs >= 0) & (pairs < size) & (pairs == np.floor(pairs))
        wrong = ~is_area.all(1)
        if wrong.any():
            raise ModelError(
                f"ICAR: the edge{at(first(wrong))} is {pairs[wrong][0]}, but the {size} areas are numbered from 0 to "
                f"{size - 1}; subtract 1 from numbers that start at 1"
            )
        self._require(pairs[:, 0] != pairs[:, 1], "an area cannot be its own neighbour; drop the edge")
        distinct = np.unique(np.sort(pairs), axis=0)
        self.support: AreaMap = _map(distinct.T.astype(np.int32).tobytes(), size)
        self.scale = self._bind("scale", scale, POSITIVE)
        self.event_shape = (size,)

    def _logpdf(self, value: Value) -> Array:
        return self.support.log_density(value.x, self.scale)

    def _standardised(self) -> Scaled:
        return Scaled(np.zeros(()), self.scale[..., None], _FreeAreas(self.support))

    def _draw(self, key: Array, batch: Shape) -> Array:
        areas = self.support
        size = self.event_shape[0]
        first, second = areas.edges

        def net_flow(by_edge: Array) -> Array:
            """For each area, the sum over the edges that start there, less that over those that end there."""
            return jnp.zeros(size).at[first].add(by_edge).at[second].add(-by_edge)

        def laplacian(x: Array) -> Array:
            return net_flow(x[first] - x[second]) + areas.is_island * x

        def solved(noise: Array) -> Array:
            """A draw whose covariance is an inverse of the Laplacian, from standard noise by area and then by edge.

            The net flow of the edges' noise has the Laplacian as its covariance, and is solved against the Laplacian.
            """
            tolerance = 100 * jnp.finfo(noise.dtype).eps ** 0.9  # far below any Monte Carlo error, and above rounding
            flow = net_flow(noise[size:]) + areas.is_island * noise[:size]
            return jax.scipy.sparse.linalg.cg(laplacian, flow, tol=tolerance)[0]

        x = jnp.vectorize(solved, signature="(n)->(m)")(random.normal(key, (*batch, size + len(first))))
        centred = x - areas.totals(x) / areas.part_sizes
        return self.scale[..., None] * centred / areas.weights[areas.part] ** 0.5

    def _mean(self) -> Numeric:
        return 0.0

    def _variance(self) -> Numeric:
        return self.scale[..., None] ** 2 * self.support.variances


class _FreeAreas(Family):
    """The distribution of the coordinates of an `ICAR` of scale 1."""

    def __init__(self, areas: AreaMap) -> None:
        self.support: AreaMap = areas

    def _logpdf(self, value: Value) -> Array:
        return self.support.log_density(self.support.constrain(value.x)[0].x, 1.0)
