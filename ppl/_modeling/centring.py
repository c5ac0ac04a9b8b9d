"""Partial centring, chosen for each element from warm-up draws (after Gorinova, Moore and Hoffman 2020).

For z = m + s ε, suppose that the likelihood of z is that of one normal observation, with gradient
g − λ (z − z̄). Given m and s, a standard normal ε then has

    variance v = 1 / (1 + λ s²)    and mean s v (g − λ (m − z̄)),

and the sampler moves in w, which is ε standardised by those and put in the units of z. The degree of centring,
1 − v, thus follows the scale: w is non-centred in the neck of a funnel, and centred where the data decides z.
Any g, λ and z̄ give the same posterior. For a random walk z is a step, and the sampler moves in either the w or
their running sums, which suit a walk that the data pins down.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import namespace
from ppl._target import Coordinates
from ppl.distributions._base import Standardised
from ppl.distributions._family import log_density_at
from ppl.distributions._multivariate import solve_lower, times_vector
from ppl.distributions._series import steps_of
from ppl.distributions._supports import Value
from ppl.distributions._vector_supports import diagonal

_LEAST_CORRELATION = 0.25
_STORED = ("precision", "slope", "anchor", "unit", "sums")  # the checkpoint format's names for `Weights`


class Weights(NamedTuple):
    """The tuning of one site. The defaults make it non-centred."""

    precision: Any = 0.0  # λ
    slope: Any = 0.0  # g
    anchor: Any = 0.0  # z̄
    unit: Any = 1.0  # of w
    sums: Any = False

    def standardising(self, loc: Any, scale: Any) -> tuple[Any, Any]:
        """The shift and the factor in ε = shift + factor × w."""
        variance = 1 / (1 + self.precision * scale * scale)
        shift = scale * variance * (self.slope - self.precision * (loc - self.anchor))
        return shift, namespace(variance).sqrt(variance) / self.unit


class Standardisation(NamedTuple):
    """What a draw is, whatever the weights."""

    noise: Any  # ε
    score: Any  # the slope of its own log density
    loc: Any
    scale: Any

    def coordinate(self, weights: Weights) -> Any:
        shift, factor = weights.standardising(self.loc, self.scale)
        return (self.noise - shift) / factor


class Uncentred(NamedTuple):
    coordinates: Array  # the site's own unconstrained coordinates
    log_density: Array  # of the sampler's coordinates, summed
    log_jacobian: Array  # the log Jacobian of the map between the two, in terms
    standardised: Any = ()  # `Standardisation`, unless the scale is a matrix


def from_sampler(dist: Standardised, u: Array, weights: Weights) -> Uncentred:
    def log_density(noise: Array) -> Array:
        return log_density_at(dist.noise, Value(noise))[1]

    if dist.is_matrix:
        log_jacobian = jnp.broadcast_to(jnp.log(diagonal(dist.scale)), u.shape)
        return Uncentred(dist.loc + times_vector(dist.scale, u), log_density(u), log_jacobian)
    w = u if dist.start is None else jnp.where(weights.sums, steps_of(u, 0.0), u)
    # ε comes straight from w: by way of z it would be lost to rounding deep in a funnel.
    shift, factor = weights.standardising(dist.loc, dist.scale)
    noise, log_factor = shift + factor * w, jnp.broadcast_to(jnp.log(factor), u.shape)
    z = dist.loc + dist.scale * noise
    return Uncentred(
        coordinates=z if dist.start is None else dist.start + jnp.cumsum(z, -1),
        log_density=log_density(noise) + jnp.sum(log_factor),
        log_jacobian=log_factor + jnp.log(dist.scale),
        standardised=Standardisation(*jnp.broadcast_arrays(noise, jax.grad(log_density)(noise), dist.loc, dist.scale)),
    )


def to_sampler(dist: Standardised, coordinates: Array, weights: Weights) -> Array:
    if dist.is_matrix:
        return solve_lower(dist.scale, coordinates - dist.loc)
    z = coordinates if dist.start is None else steps_of(coordinates, dist.start)
    w = Standardisation((z - dist.loc) / dist.scale, None, dist.loc, dist.scale).coordinate(weights)
    return w if dist.start is None else jnp.where(weights.sums, jnp.cumsum(w, -1), w)


def _moments(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sums of a², b² and a b for each element, with each chain centred on its own mean."""
    a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    return (a * a).sum((0, 1)), (b * b).sum((0, 1)), (a * b).sum((0, 1))


def _misfit(w: np.ndarray, gradient: np.ndarray) -> float:
    """Half the Fisher divergence of the coordinates from their best normals: 0 if normal and independent."""
    spread, curvature, cross = _moments(w, gradient)
    return np.nan_to_num(np.sum(np.sqrt(spread * curvature) + cross), nan=np.inf)


def _fit(old: Weights, gradient: np.ndarray, standardised: Standardisation, is_walk: bool) -> Weights:
    """Regress the likelihood's gradient on z. It is the whole gradient less that of the site's own prior."""
    if old.sums:
        gradient = np.cumsum(gradient[..., ::-1], -1)[..., ::-1]
    # The gradient in ε does not depend on a site's own weights.
    by_noise = gradient / old.standardising(standardised.loc, standardised.scale)[1]
    z, likelihood = (
        standardised.loc + standardised.scale * standardised.noise,
        (by_noise - standardised.score) / standardised.scale,
    )
    spread, curvature, cross = _moments(z, likelihood)
    # Where other elements move that gradient more than z does, the slope is noisy, so it has a floor.
    precision = np.maximum(-cross, _LEAST_CORRELATION * np.sqrt(spread * curvature)) / spread
    precision = np.where(np.isfinite(precision), precision, old.precision)
    typical = np.exp(np.log(standardised.scale).mean((0, 1)))
    unit = typical / np.sqrt(1 + precision * typical**2)
    new = Weights(precision, likelihood.mean((0, 1)), z.mean((0, 1)), unit, np.array(False))
    if not is_walk:
        return new
    w, by_step = standardised.coordinate(new), by_noise * new.standardising(standardised.loc, standardised.scale)[1]
    return new._replace(sums=np.array(_misfit(np.cumsum(w, -1), -np.diff(by_step, append=0)) < _misfit(w, by_step)))


class Centring:
    """The `Tuner` of a model. Arrays of draws are indexed by chain and draw first."""

    def __init__(self, coordinates: Coordinates, walks: dict[str, bool]) -> None:
        self._coordinates, self._walks = coordinates, walks

    @property
    def initial(self) -> dict[str, Weights]:
        ones = {name: np.ones(self._coordinates.shapes[name]) for name in self._walks}
        return {name: Weights(one, 0 * one, 0 * one, one, np.array(False)) for name, one in ones.items()}

    @property
    def trial(self) -> dict[str, Weights]:
        return {
            name: Weights(0.7 * one, 0.2 * one, 0.3 * one, 1.1 * one, ~sums)
            for name, (one, *_, sums) in self.initial.items()
        }

    def refit(
        self, tuning: dict[str, Weights], gradients: np.ndarray, standardised: dict[str, Standardisation]
    ) -> dict[str, Weights]:
        return {
            name: _fit(tuning[name], self._coordinates.take(gradients, name), standardised[name], is_walk)
            for name, is_walk in self._walks.items()
        }

    def move(
        self, tuning: dict[str, Weights], positions: np.ndarray, standardised: dict[str, Standardisation]
    ) -> np.ndarray:
        moved = positions.copy()
        for name, weights in tuning.items():
            w = standardised[name].coordinate(weights)
            u = np.cumsum(w, -1) if weights.sums else w
            moved[..., self._coordinates[name]] = u.reshape(*moved.shape[:2], -1)
        return moved

    def degrees(self, tuning: dict[str, Weights]) -> dict[str, np.ndarray]:
        return {name: np.minimum(weights.precision * weights.unit**2, 1) for name, weights in tuning.items()}

    def stored(self, tuning: dict[str, Weights]) -> dict[str, np.ndarray]:
        return {f"{name}/{key}": a for name, weights in tuning.items() for key, a in zip(_STORED, weights, strict=True)}

    def restored(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Weights]:
        return {name: Weights(*(arrays[f"{name}/{key}"] for key in _STORED)) for name in self._walks}
