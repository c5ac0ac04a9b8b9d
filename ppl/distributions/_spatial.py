"""The intrinsic conditional autoregression, for areas on a map."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, is_traced, namespace, numbers
from ppl._utils.errors import ModelError, at, first, whole_number
from ppl.distributions._base import Scaled
from ppl.distributions._family import POSITIVE, Family
from ppl.distributions._supports import Support, Value
from ppl.distributions._vector_supports import is_close
from ppl.special._elementary import LOG_2PI

_MAX_AREAS = 50_000  # the scaling takes a sparse solve for each
_SOLVES = 64  # at once


@dataclass(frozen=True, eq=False)
class Map(Support):
    """Vectors that sum to 0 in each connected part, in an orthonormal basis. An island's value is free.

    The last area of each part has no coordinate of its own, as in `ZeroSum`.
    """

    edges: np.ndarray  # (2, count), each once
    part: np.ndarray  # of each area
    is_free: np.ndarray
    weights: np.ndarray  # of each part's squared differences; its geometric mean variance before that
    variances: np.ndarray
    log_det: float
    event_ndim = 1
    description = "a vector that sums to 0 in each connected part of the map"

    @property
    def is_island(self) -> np.ndarray:
        return np.bincount(self.part)[self.part] == 1

    def _totals(self, x: Any) -> Any:
        """For each area the sum over its part, and 0 for an island."""
        if not self.part.any():
            return x.sum(-1, keepdims=True) * (len(self.part) > 1)
        sums = jnp.zeros((*x.shape[:-1], len(self.weights))).at[..., self.part].add(x * ~self.is_island)
        return sums[..., self.part]

    def contains(self, x: Tensor) -> Tensor:
        return is_close(self._totals(x), 0, abs(x).sum(-1, keepdims=True)).all(-1)

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], int(self.is_free.sum()))

    def constrain(self, u: Array) -> tuple[Value, Array]:
        size, padded = np.bincount(self.part)[self.part], jnp.pad(u, [(0, 0)] * (u.ndim - 1) + [(0, 1)])
        places = np.where(self.is_free, np.cumsum(self.is_free) - 1, u.shape[-1])
        x = padded if np.array_equal(places, np.arange(len(places))) else padded[..., places]
        return Value(x - self._totals(x) / np.where(self.is_free, size + size**0.5, size**0.5)), jnp.zeros(())

    def unconstrain(self, x: Array) -> Array:
        size = np.bincount(self.part)[self.part]
        return (x - self._totals(x * ~self.is_free) / (1 + size**0.5))[..., self.is_free]

    def energy(self, x: Array) -> Array:
        """xᵀ Q x."""
        first, second = self.edges
        weights: np.ndarray = self.weights[self.part[first]]
        differences = x[..., first] - x[..., second]
        squares = weights * differences**2
        return squares.sum(-1) + (jnp.sum(self.is_island * x**2, -1) if self.is_island.any() else 0)


@lru_cache(8)
def _map(pairs: bytes, size: int) -> Map:
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components, laplacian
    from scipy.sparse.linalg import splu

    edges = np.frombuffer(pairs, np.int32).reshape(2, -1)
    links = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (size, size))
    count, part = connected_components(links, directed=False)
    sizes, last = np.bincount(part), np.zeros(count, int)
    last[part] = np.arange(size)
    # With one area of each part held at 0, the Laplacian has an inverse. Centred, that is its pseudo-inverse.
    kept, own, sums, log_det = np.delete(np.arange(size), last), np.zeros(size), np.zeros(size), 0.0
    if len(kept):
        solver = splu(sparse.csc_array(laplacian(links + links.T).tocsr()[kept][:, kept]), "MMD_AT_PLUS_A", 0.0)
        for start in range(0, len(kept), _SOLVES):
            units = np.eye(len(kept), min(_SOLVES, len(kept) - start), -start)
            own[kept[start : start + _SOLVES]] = solver.solve(units).diagonal(-start)
        sums[kept], log_det = solver.solve(np.ones(len(kept))), np.log(np.abs(solver.U.diagonal())).sum()
    variances = own - 2 * sums / sizes[part] + (np.bincount(part, sums) / sizes**2)[part]
    variances = np.where(sizes[part] > 1, variances, 1)
    weights = np.exp(np.bincount(part, np.log(variances)) / sizes)
    log_det += np.sum(np.log(sizes) + (sizes - 1) * np.log(weights))
    is_free = (np.arange(size) != last[part]) | (sizes[part] == 1)
    return Map(edges, part, is_free, weights, variances / weights[part], float(log_det))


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
        if (wrong := ~((pairs >= 0) & (pairs < size) & (pairs == np.floor(pairs))).all(1)).any():
            raise ModelError(
                f"ICAR: the edge{at(first(wrong))} is {pairs[wrong][0]}, but the {size} areas are numbered from 0 to "
                f"{size - 1}; subtract 1 from numbers that start at 1"
            )
        self._require(pairs[:, 0] != pairs[:, 1], "an area cannot be its own neighbour; drop the edge")
        self.support: Map = _map(np.unique(np.sort(pairs), axis=0).T.astype(np.int32).tobytes(), size)
        self.scale, self.event_shape = self._bind("scale", scale, POSITIVE), (size,)

    def _logpdf(self, value: Value) -> Array:
        return _log_density(self.support, value.x, self.scale)

    def _standardised(self) -> Scaled:
        return Scaled(np.zeros(()), self.scale[..., None], _Coordinates(self.support))

    def _draw(self, key: Array, batch: Shape) -> Array:
        areas, size = self.support, self.event_shape[0]
        (one, other), island = areas.edges, areas.is_island

        def spread(by_edge: Array) -> Array:
            return jnp.zeros(size).at[one].add(by_edge).at[other].add(-by_edge)

        def solved(noise: Array) -> Array:
            """Noise on the edges has the Laplacian as its covariance, so solving by that leaves its inverse."""
            tolerance = 1e4 * jnp.finfo(noise.dtype).eps ** 0.9
            given = spread(noise[size:]) + island * noise[:size]
            return jax.scipy.sparse.linalg.cg(
                lambda x: spread(x[one] - x[other]) + island * x, given, tol=tolerance / 100
            )[0]

        x = jnp.vectorize(solved, signature="(n)->(m)")(random.normal(key, (*batch, size + len(one))))
        centred = x - areas._totals(x) / np.bincount(areas.part)[areas.part]
        return self.scale[..., None] * centred / areas.weights[areas.part] ** 0.5

    def _mean(self) -> Numeric:
        return 0.0

    def _variance(self) -> Numeric:
        return self.scale[..., None] ** 2 * self.support.variances


def _log_density(areas: Map, x: Array, scale: Any) -> Array:
    rank = areas.is_free.sum()
    return 0.5 * (areas.log_det - areas.energy(x) / scale**2 - rank * LOG_2PI) - rank * namespace(scale).log(scale)


class _Coordinates(Family):
    """The distribution of the coordinates of an `ICAR` of scale 1."""

    def __init__(self, areas: Map) -> None:
        self.support = areas

    def _logpdf(self, value: Value) -> Array:
        return _log_density(self.support, self.support.constrain(value.x)[0].x, 1.0)  # type: ignore[arg-type]
