"""Hamiltonian dynamics, and the one integrator that every kernel uses.

The mass matrix is a change of variables, so momenta are always standard normal. A move of v in whitened space is a move
of `scale × (W v)` in position, where W is symmetric: the inverse mass matrix is diag(scale) W² diag(scale). Positions
are kept as they are; gradients and momenta are kept whitened.

The integrator is split (Shahbaba, Lan, Johnson and Neal 2014). In whitened space the normal that warm-up has fitted is
standard, and its flow is a rotation. So a coordinate z that is nearly normal can rotate exactly, and be kicked only by
g + z, the part of the gradient that the normal does not explain. Any other coordinate drifts, and is kicked by g. If no
coordinate rotates, this is leapfrog. It is reversible and keeps volume whatever the normal, so a poor one costs only
time.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._target import Point
from ppl._utils.arrays import Numeric, Tensor
from ppl.inference._packing import FUSED_COLUMNS

MAX_ENERGY_ERROR = 1000.0  # beyond this a state has diverged, as in Stan

Vector = TypeVar("Vector", np.ndarray, Array)
ValueAndGradient = Callable[[Array], tuple[Array, Array]]


class Phase(NamedTuple):
    """A state of the dynamics."""

    point: Point
    momentum: Array
    offset: Array  # z where a coordinate rotates, and else 0; empty if the program has no rotation

    @property
    def energy(self) -> Array:
        return 0.5 * jnp.sum(self.momentum**2) - self.point.log_density


def diverges(start_energy: Array, energy: Array, limit: Numeric = MAX_ENERGY_ERROR) -> Array:
    """Whether the energy has risen by `limit` or more, or is not finite, as after a bad density or gradient."""
    return ~(jnp.isfinite(energy) & (energy - start_energy < limit))


def leaves_trust_region(start: Vector, end: Vector, scale: Vector | float = 0) -> Vector:
    """Whether a move goes so far in some coordinate that the model's adaptive solver could be very slow at its end.

    The reach is a judgement: 4, which is a factor of e⁴ in a rate on the log scale, and more for a coordinate with a
    large value or scale.
    """
    reach = 4 + abs(start) / 2 + 10 * scale
    return ~(abs(end - start) <= reach).all(-1)


class CorrelationRoot(NamedTuple):
    """The matrix W, in the form that `form` picks: the identity (0), I + Uᵀ diag(gains) U (1), or a matrix (2).

    Calling it multiplies a vector by W. A form whose arrays are None is left out of the program. If `form` is None, the
    last form that has its arrays is used.
    """

    form: Numeric | None = None
    directions: Tensor | None = None  # U
    gains: Tensor | None = None
    matrix: Tensor | None = None

    def __call__(self, v: Array) -> Array:
        forms: list[Callable[[Array], Array]] = [lambda v: v]
        if self.directions is not None and self.gains is not None:
            forms.append(partial(_times_low_rank, jnp.asarray(self.directions), jnp.asarray(self.gains)))
        if self.matrix is not None:
            forms.append(partial(_times_matrix, jnp.asarray(self.matrix)))
        if self.form is None:
            return forms[-1](v)
        return lax.switch(self.form, forms, v)


def _times_low_rank(directions: Array, gains: Array, v: Array) -> Array:
    return v + (gains * (directions @ v)) @ directions


def _times_matrix(matrix: Array, v: Array) -> Array:
    return jnp.sum(matrix * v, axis=1) if len(v) <= FUSED_COLUMNS else matrix @ v


class Rotation(NamedTuple):
    """The normal whose flow is followed exactly. Its covariance is the inverse mass matrix."""

    centre: Tensor  # a position
    rotates: Tensor  # a flag for each whitened coordinate
    pace: Tensor  # each coordinate's speed of drift c, which makes its mass 1 / c². It is 1 for those that rotate
    inverse_root: CorrelationRoot  # W⁻¹


class Dynamics(NamedTuple):
    """A chain's mass matrix and rotation. A program that is compiled with no rotation takes plain leapfrog steps."""

    scale: Array
    root: CorrelationRoot
    rotation: Rotation | None = None

    def phase(self, point: Point, momentum: Array) -> Phase:
        """The state from which a trajectory starts."""
        if self.rotation is None:
            return Phase(point, momentum, momentum[:0])
        whitened = self.rotation.inverse_root((point.position - self.rotation.centre) / self.scale)
        return Phase(point, momentum, jnp.where(self.rotation.rotates, whitened, 0))

    def step(self, value_and_grad: ValueAndGradient, start: Phase, size: Array) -> Phase:
        """One step of a signed size, which takes one gradient: half a kick, the flow, and half a kick."""
        momentum = start.momentum + size / 2 * self._force(start.point.gradient, start.offset)
        move, momentum, offset = self._flow(momentum, start.offset, size)
        position = start.point.position + self.scale * self.root(move)
        log_density, gradient = value_and_grad(position)
        gradient = self.root(self.scale * gradient)
        momentum = momentum + size / 2 * self._force(gradient, offset)
        return Phase(Point(position, gradient, log_density), momentum, offset)

    def _force(self, gradient: Array, offset: Array) -> Array:
        """The part of the gradient that the flow leaves to the kicks."""
        return gradient if self.rotation is None else self.rotation.pace * gradient + offset

    def _flow(self, momentum: Array, offset: Array, time: Array) -> tuple[Array, Array, Array]:
        """The whitened move, the momentum and the offset after so much time with no kick."""
        drift = time * momentum
        if self.rotation is None:
            return drift, momentum, offset
        rotates = self.rotation.rotates
        turned_offset = offset * jnp.cos(time) + momentum * jnp.sin(time)
        turned_momentum = momentum * jnp.cos(time) - offset * jnp.sin(time)
        move = jnp.where(rotates, turned_offset - offset, self.rotation.pace * drift)
        return move, jnp.where(rotates, turned_momentum, momentum), jnp.where(rotates, turned_offset, 0)
