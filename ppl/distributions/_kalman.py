"""The Kalman filter and smoother of one series, by time and then entry, in linear time and memory.

A wide first state would swamp the recursion for the covariance. So most of its spread goes into an unknown δ, whose
effect on the means is carried along in more columns, and which is integrated out at the end (de Jong 1991). That is
exact for any split, and for directions that are wholly diffuse. The smoother needs no recursion of its own: what it
takes are slopes of the log likelihood.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from ppl._utils.arrays import PyTree
from ppl.distributions._linear import cholesky, semidefinite_root, solve_lower
from ppl.special._elementary import LOG_2PI

_FUSED = 2**14  # multiplications


class System(NamedTuple):
    transition: Array  # T
    state_cov: Array  # Q
    observation: Array  # Z
    noise_cov: Array  # H
    initial_mean: Array
    initial_cov: Array
    diffuse: Array | None  # the projection on the diffuse directions; None if the first state is known to be narrow
    sources: tuple[int, ...] = ()  # for each row of T, the one state that it is known to copy, or −1

    def moved(self, columns: Array) -> Array:
        """T times a matrix. Most rows of a seasonal or an autoregressive T only copy a state, which is a slice."""
        sources, parts = self.sources or (-1,) * len(columns), []
        for shift, run in itertools.groupby(range(len(sources)), lambda i: sources[i] - i if sources[i] >= 0 else None):
            first, count = (rows := list(run))[0], len(rows)
            is_copy = shift is not None
            parts.append(
                columns[sources[first] :][:count] if is_copy else _product(self.transition[first:][:count], columns)
            )
        return jnp.concatenate(parts)


class Filtered(NamedTuple):
    """Each state given the outcomes before it, and δ given all."""

    means: Array
    covariances: Array


def _split(system: System) -> tuple[Array, Array]:
    """The first covariance that the recursion starts from, and that of δ."""
    if system.diffuse is None:
        return system.initial_cov, jnp.zeros((0, 0))
    # Any start will do that gives the first outcomes a variance, and one in their own units loses no digits.
    loading, shocks = system.observation, system.state_cov + system.moved(system.moved(system.state_cov).T)
    variances = jnp.diag(system.noise_cov) + jnp.sum(_product(loading, shocks) * loading, 1)
    precisions = jnp.sum(loading**2 / jnp.where(variances > 0, variances, jnp.trace(shocks))[:, None], 0)
    natural = lax.stop_gradient(jnp.where(precisions > 0, 1 / precisions, 0))
    ratios = jnp.diag(system.initial_cov) * jnp.where(precisions > 0, precisions, precisions.max())
    share = lax.stop_gradient(1 / jnp.maximum(ratios.sum(), 1))
    diffuse = _product(system.diffuse * natural, system.diffuse)
    return share * system.initial_cov + diffuse, (1 - share) * system.initial_cov


def run_filter(
    system: System, y: Array, missing_mask: Array, nudges: Array | None = None, extra_noise: Array | None = None
) -> tuple[Array, Filtered]:
    """The log likelihood. `nudges` are added to the states' means and `extra_noise` to H's diagonal, by time."""
    size, (start, wide) = len(system.transition), _split(system)

    def step(carry: tuple[Array, Array], now: PyTree) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        (means, covariance), (y, missing_mask, nudge, extra) = (
            carry,
            now,
        )  # a column of means for the data, then one for each δ
        means = means if nudge is None else means.at[:, 0].add(nudge)
        loading = jnp.where(missing_mask[:, None], 0, system.observation)
        noise = jnp.where(missing_mask[:, None] | missing_mask, jnp.eye(len(y)), system.noise_cov)
        shared = _product(loading, covariance)
        root = cholesky(_product(shared, loading.T) + (noise if extra is None else noise + jnp.diag(extra)))
        errors = jnp.pad(jnp.where(missing_mask, 0, y)[:, None], [(0, 0), (0, len(wide))]) - _product(loading, means)
        errors, gain = solve_lower(root, errors.T).T, solve_lower(root, shared.T)
        ahead = system.moved(system.moved(covariance - _product(gain, gain.T)).T)
        following = system.moved(means + _product(gain, errors)), (ahead + ahead.T) / 2 + system.state_cov
        return following, (errors, jnp.diag(root), means, covariance)

    first = jnp.concatenate([system.initial_mean[:, None], jnp.eye(size, len(wide))], 1), start
    errors, roots, means, covariances = lax.scan(step, first, (y, missing_mask, nudges, extra_noise))[1]
    errors = errors.reshape(-1, 1 + len(wide))
    delta, cost = (jnp.zeros(0), 0.0) if system.diffuse is None else _integrated(errors, wide, system.diffuse)
    weights = jnp.append(1.0, delta)
    total = -0.5 * (jnp.sum((errors @ weights) ** 2) + jnp.sum(~missing_mask) * LOG_2PI + cost) - jnp.log(roots).sum()
    return total, Filtered(means @ weights, covariances)


def _product(a: Array, b: Array) -> Array:
    """Without a library call, a small filter's whole loop compiles to one kernel."""
    return jnp.sum(a[:, :, None] * b, 1) if a.size * b.shape[1] <= _FUSED else a @ b


def _integrated(errors: Array, wide: Array, diffuse: Array) -> tuple[Array, Array]:
    """The mean of δ, and twice what its prior and its spread take from the log likelihood."""
    products = errors[:, 1:].T @ errors
    # Beside diffuse directions, the others are those that no outcome tells of. They take the same units.
    rank = jnp.trace(diffuse)
    unit = lax.stop_gradient(jnp.where(rank > 0.5, jnp.trace(products[:, 1:]) / rank, 1))
    matrix = unit * (jnp.eye(len(wide)) - diffuse) + products[:, 1:] @ (wide + diffuse)
    u = jnp.linalg.solve(matrix, -products[:, 0])
    return (wide + diffuse) @ u, u @ wide @ u + jnp.linalg.slogdet(matrix)[1] - (len(wide) - rank) * jnp.log(unit)


def smooth(system: System, y: Array, missing_mask: Array) -> tuple[Array, Array]:
    """The means of the states and of the outcomes, given those that are present."""
    slopes = jax.grad(lambda y, nudges: run_filter(system, y, missing_mask, nudges), (0, 1), has_aux=True)
    (by_outcome, by_state), filtered = slopes(y, jnp.zeros((len(y), len(system.transition))))
    states = filtered.means + jnp.einsum("tij,tj->ti", filtered.covariances, by_state)
    return states, states @ system.observation.T - by_outcome @ system.noise_cov


def simulate(system: System, key: Array, length: int) -> tuple[Array, Array]:
    """States and outcomes. The diffuse directions start at their mean."""
    covariances = system.initial_cov, system.state_cov, system.noise_cov
    first, shocks, noise = (
        random.normal(own, (count, len(cov))) @ semidefinite_root(cov).T
        for own, count, cov in zip(random.split(key, 3), (1, length, length), covariances, strict=True)
    )
    states = lax.scan(lambda x, shock: (system.transition @ x + shock, x), system.initial_mean + first[0], shocks)[1]
    return states, states @ system.observation.T + noise


def draw_given(system: System, key: Array, y: Array, missing_mask: Array) -> tuple[Array, Array]:
    """States and outcomes, given those that are present (Durbin and Koopman 2002)."""
    centred = system._replace(initial_mean=jnp.zeros_like(system.initial_mean))
    states, outcomes = simulate(centred, key, len(y))
    means = smooth(system, y - outcomes, missing_mask)
    return means[0] + states, means[1] + outcomes


def by_entry(system: System, y: Array, missing_mask: Array) -> Array:
    """Each outcome's log density given the others, from the slopes in it and in its own noise."""
    slopes = jax.grad(lambda y, extra: run_filter(system, y, missing_mask, None, extra)[0], (0, 1))
    by_outcome, by_noise = slopes(y, jnp.zeros_like(y))
    precision = jnp.where(missing_mask, 1, by_outcome**2 - 2 * by_noise)
    return 0.5 * (jnp.log(precision) - by_outcome**2 / precision - LOG_2PI)
