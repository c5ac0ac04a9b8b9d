"""Partial centring, chosen for each element from warm-up draws (after Gorinova, Moore and Hoffman 2020).

For z = m + s ε and a weight c, the sampler moves in w, where

    z = m + r (w − c m),    r = (s / s̄)^(1 − c).

So c = 1 is centred (w = z) and c = 0 is non-centred (w = s̄ ε). The reference scale s̄ makes the choice
independent of units. For a random walk z is a step, and the sampler moves in either the w or their running
sums, which suit a walk that the data pins down.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._target import Coordinates
from ppl.distributions._base import Standardised
from ppl.distributions._multivariate import solve_lower, times_vector
from ppl.distributions._series import steps_of
from ppl.distributions._supports import Value
from ppl.distributions._vector_supports import diagonal

_WEIGHTS = np.linspace(0, 1, 11)


class Weights(NamedTuple):
    """The tuning of one site."""

    centring: Any = 0.0  # c
    log_reference: Any = 0.0  # log s̄
    sums: Any = False


class Notes(NamedTuple):
    """What a draw is, whatever the weights."""

    noise: Any  # ε
    loc: Any
    log_scale: Any


class Uncentred(NamedTuple):
    coordinates: Array  # the site's own unconstrained coordinates
    log_density: Array  # of the sampler's coordinates, summed
    log_stretch: Array  # the log Jacobian of the map between the two, in terms
    notes: Notes


def from_sampler(law: Standardised, u: Array, weights: Weights) -> Uncentred:
    if law.is_matrix:
        log_stretch = jnp.broadcast_to(jnp.log(diagonal(law.scale)), u.shape)
        return Uncentred(
            law.loc + times_vector(law.scale, u), law.noise._log_total(Value(u)), log_stretch, Notes(u, 0, 0)
        )
    w = u if law.start is None else jnp.where(weights.sums, steps_of(u, 0.0), u)
    log_scale = jnp.log(law.scale)
    log_stretch = (1 - weights.centring) * (log_scale - weights.log_reference)
    # ε comes straight from w: by way of z it would be lost to rounding deep in a funnel.
    log_ratio = jnp.broadcast_to(log_stretch - log_scale, u.shape)
    noise = (w - weights.centring * law.loc) * jnp.exp(log_ratio)
    z = law.loc + law.scale * noise
    return Uncentred(
        coordinates=z if law.start is None else law.start + jnp.cumsum(z, -1),
        log_density=law.noise._log_total(Value(noise)) + jnp.sum(log_ratio),
        log_stretch=jnp.broadcast_to(log_stretch, u.shape),
        notes=Notes(*jnp.broadcast_arrays(noise, law.loc, log_scale)),
    )


def to_sampler(law: Standardised, coordinates: Array, weights: Weights) -> Array:
    if law.is_matrix:
        return solve_lower(law.scale, coordinates - law.loc)
    z = coordinates if law.start is None else steps_of(coordinates, law.start)
    w = _coordinate(Notes((z - law.loc) / law.scale, law.loc, jnp.log(law.scale)), weights, jnp)
    return w if law.start is None else jnp.where(weights.sums, jnp.cumsum(w, -1), w)


def _coordinate(notes: Notes, weights: Weights, xp: Any = np) -> Any:
    c = weights.centring
    return c * notes.loc + notes.noise * xp.exp(c * notes.log_scale + (1 - c) * weights.log_reference)


def _misfit(w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Half the Fisher divergence of each coordinate from its best normal: 0 if it is normal and independent."""
    w, gradient = w - w.mean(1, keepdims=True), gradient - gradient.mean(1, keepdims=True)

    def moment(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("cd...,cd...->...", a, b)

    return np.nan_to_num(np.sqrt(moment(w, w) * moment(gradient, gradient)) + moment(w, gradient), nan=np.inf)


class Centring:
    """The `Tuner` of a model. Arrays of draws are indexed by chain and draw first."""

    def __init__(self, coordinates: Coordinates, walks: dict[str, bool]) -> None:
        self._coordinates, self._walks = coordinates, walks

    @property
    def initial(self) -> dict[str, Weights]:
        shapes = {name: self._coordinates.shapes[name] for name in self._walks}
        return {name: Weights(np.full(shape, 0.5), np.zeros(shape), np.array(False)) for name, shape in shapes.items()}

    def refit(self, tuning: dict[str, Weights], gradients: np.ndarray, notes: dict[str, Notes]) -> dict[str, Weights]:
        return {
            name: self._choose(tuning[name], self._coordinates.take(gradients, name), notes[name], is_walk)
            for name, is_walk in self._walks.items()
        }

    @staticmethod
    def _choose(old: Weights, gradient: np.ndarray, notes: Notes, is_walk: bool) -> Weights:
        if old.sums:
            gradient = np.cumsum(gradient[..., ::-1], -1)[..., ::-1]
        # The gradient in ε does not depend on a site's own weights.
        by_noise = gradient * np.exp(old.centring * notes.log_scale + (1 - old.centring) * old.log_reference)
        reference = notes.log_scale.mean((0, 1))
        spread, growth = np.exp(reference), np.exp(_WEIGHTS[1] * (notes.log_scale - reference))
        misfits = []
        for c in _WEIGHTS:
            misfits.append(_misfit(c * notes.loc + notes.noise * spread, by_noise / spread))
            spread = spread * growth
        new = Weights(_WEIGHTS[np.argmin(misfits, axis=0)], reference, np.array(False))
        if not is_walk:
            return new
        w = _coordinate(notes, new)
        by_step = by_noise * np.exp(-new.centring * notes.log_scale - (1 - new.centring) * reference)
        by_sum = -np.diff(by_step, append=0)
        return new._replace(sums=np.array(_misfit(np.cumsum(w, -1), by_sum).sum() < _misfit(w, by_step).sum()))

    def move(self, tuning: dict[str, Weights], positions: np.ndarray, notes: dict[str, Notes]) -> np.ndarray:
        moved = positions.copy()
        for name, weights in tuning.items():
            w = _coordinate(notes[name], weights)
            moved[..., self._coordinates[name]] = (np.cumsum(w, -1) if weights.sums else w).reshape(
                *moved.shape[:2], -1
            )
        return moved
