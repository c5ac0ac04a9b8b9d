"""Partial centring, chosen for each element from warm-up draws (after Gorinova, Moore and Hoffman 2020).

For z = m + s ε, suppose that the rest of the model pulls on z as one normal observation would, with slope
g − λ (z − z̄). Given m and s, a standard normal ε then has

    variance v = 1 / (1 + λ s²)    and mean s v (g − λ (m − z̄)),

and the sampler moves in w, which is ε standardised by those and put in the units of z. The degree of centring,
1 − v, thus follows the scale: w is non-centred in the neck of a funnel, and centred where the data decides z.
Any g, λ and z̄ give the same posterior. For a random walk z is a step, and the sampler moves in either the w or
their running sums, which suit a walk that the data pins down.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._arrays import namespace
from ppl._target import Coordinates
from ppl.distributions._base import Standardised
from ppl.distributions._multivariate import solve_lower, times_vector
from ppl.distributions._series import steps_of
from ppl.distributions._supports import Value
from ppl.distributions._vector_supports import diagonal

_LEAST_CORRELATION = 0.25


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


class Notes(NamedTuple):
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
    log_stretch: Array  # the log Jacobian of the map between the two, in terms
    notes: Any = ()  # `Notes`, unless the scale is a matrix


def from_sampler(law: Standardised, u: Array, weights: Weights) -> Uncentred:
    def log_density(noise: Array) -> Array:
        return law.noise._log_total(Value(noise))

    if law.is_matrix:
        log_stretch = jnp.broadcast_to(jnp.log(diagonal(law.scale)), u.shape)
        return Uncentred(law.loc + times_vector(law.scale, u), log_density(u), log_stretch)
    w = u if law.start is None else jnp.where(weights.sums, steps_of(u, 0.0), u)
    # ε comes straight from w: by way of z it would be lost to rounding deep in a funnel.
    shift, factor = weights.standardising(law.loc, law.scale)
    noise, log_factor = shift + factor * w, jnp.broadcast_to(jnp.log(factor), u.shape)
    z = law.loc + law.scale * noise
    return Uncentred(
        coordinates=z if law.start is None else law.start + jnp.cumsum(z, -1),
        log_density=log_density(noise) + jnp.sum(log_factor),
        log_stretch=log_factor + jnp.log(law.scale),
        notes=Notes(*jnp.broadcast_arrays(noise, jax.grad(log_density)(noise), law.loc, law.scale)),
    )


def to_sampler(law: Standardised, coordinates: Array, weights: Weights) -> Array:
    if law.is_matrix:
        return solve_lower(law.scale, coordinates - law.loc)
    z = coordinates if law.start is None else steps_of(coordinates, law.start)
    w = Notes((z - law.loc) / law.scale, None, law.loc, law.scale).coordinate(weights)
    return w if law.start is None else jnp.where(weights.sums, jnp.cumsum(w, -1), w)


def _moments(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sums of a², b² and a b for each element, with each chain centred on its own mean."""
    a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    return (a * a).sum((0, 1)), (b * b).sum((0, 1)), (a * b).sum((0, 1))


def _misfit(w: np.ndarray, gradient: np.ndarray) -> float:
    """Half the Fisher divergence of the coordinates from their best normals: 0 if normal and independent."""
    spread, curvature, cross = _moments(w, gradient)
    return np.nan_to_num(np.sum(np.sqrt(spread * curvature) + cross), nan=np.inf)


def _fit(old: Weights, gradient: np.ndarray, notes: Notes, is_walk: bool) -> Weights:
    """Regress the pull on z, which is its gradient less that of its own prior."""
    if old.sums:
        gradient = np.cumsum(gradient[..., ::-1], -1)[..., ::-1]
    # The gradient in ε does not depend on a site's own weights.
    by_noise = gradient / old.standardising(notes.loc, notes.scale)[1]
    z, pull = notes.loc + notes.scale * notes.noise, (by_noise - notes.score) / notes.scale
    spread, curvature, cross = _moments(z, pull)
    # Where other elements move the pull more than z does, the slope is noisy, so it has a floor.
    precision = np.maximum(-cross, _LEAST_CORRELATION * np.sqrt(spread * curvature)) / spread
    precision = np.where(np.isfinite(precision), precision, old.precision)
    typical = np.exp(np.log(notes.scale).mean((0, 1)))
    unit = typical / np.sqrt(1 + precision * typical**2)
    new = Weights(precision, pull.mean((0, 1)), z.mean((0, 1)), unit, np.array(False))
    if not is_walk:
        return new
    w, by_step = notes.coordinate(new), by_noise * new.standardising(notes.loc, notes.scale)[1]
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

    def refit(self, tuning: dict[str, Weights], gradients: np.ndarray, notes: dict[str, Notes]) -> dict[str, Weights]:
        return {
            name: _fit(tuning[name], self._coordinates.take(gradients, name), notes[name], is_walk)
            for name, is_walk in self._walks.items()
        }

    def move(self, tuning: dict[str, Weights], positions: np.ndarray, notes: dict[str, Notes]) -> np.ndarray:
        moved = positions.copy()
        for name, weights in tuning.items():
            w = notes[name].coordinate(weights)
            u = np.cumsum(w, -1) if weights.sums else w
            moved[..., self._coordinates[name]] = u.reshape(*moved.shape[:2], -1)
        return moved
