"""Hamiltonian dynamics. The mass matrix is a change of variables, so momenta are always standard normal.

A move of v in whitened space is a move of `scale × (W v)` in position, where W is symmetric: the inverse mass
matrix is diag(scale) W² diag(scale). Positions are kept as they are; gradients and momenta are kept whitened.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl._target import Point

MAX_ENERGY_ERROR = 1000.0
SMALL = 32  # up to this size, multiply-and-sum fuses with its neighbours and beats a library call


class Phase(NamedTuple):
    point: Point
    momentum: Array

    @property
    def energy(self) -> Array:
        return 0.5 * jnp.sum(self.momentum**2) - self.point.log_density


def diverges(start_energy: Array, energy: Array, limit: Array | float = MAX_ENERGY_ERROR) -> Array:
    """Whether a state is to be given up. So is any whose density or gradient is not finite."""
    return ~(jnp.isfinite(energy) & (energy - start_energy < limit))


def leaves_trust_region(start: Any, end: Any, scale: Any = 0) -> Any:
    """Whether a move leaps so far that an adaptive solver could crawl there: e⁴ times a rate, and more."""
    return ~(abs(end - start) <= 4 + abs(start) / 2 + 10 * scale).all(-1)


class CorrelationRoot(NamedTuple):
    """W, as whichever `form` says: the identity (0), I + Uᵀ diag(gains) U (1), or a matrix (2).

    A form that is None is left out of the program, and a `form` of None means the last one there is.
    """

    form: Any = None
    directions: Any = None
    gains: Any = None
    matrix: Any = None

    def __call__(self, v: Array) -> Array:
        forms: list[Callable[[Array], Array]] = [lambda v: v]
        if self.directions is not None:
            forms.append(lambda v: v + (self.gains * (self.directions @ v)) @ self.directions)
        if self.matrix is not None:
            forms.append(lambda v: jnp.sum(self.matrix * v, axis=1) if len(v) <= SMALL else self.matrix @ v)
        return forms[-1](v) if self.form is None else lax.switch(self.form, forms, v)


def leapfrog(
    value_and_grad: Callable[[Array], tuple[Array, Array]],
    scale: Array,
    root: CorrelationRoot,
    start: Phase,
    step: Array,
) -> Phase:
    momentum = start.momentum + step / 2 * start.point.gradient
    position = start.point.position + step * scale * root(momentum)
    log_density, gradient = value_and_grad(position)
    gradient = root(scale * gradient)
    return Phase(Point(position, gradient, log_density), momentum + step / 2 * gradient)
