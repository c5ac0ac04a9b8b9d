"""The Kalman filter and smoother of one series, in linear time and memory. A series is an array by time and entry.

A direction of the first state is diffuse if its prior is flat, and the outcomes settle it if they make its posterior
proper. The loading is the matrix Z, and shocks are the noise in the states.

A first state with a very wide prior would cost the recursion for the covariance its digits. So most of that spread is
moved into an unknown vector δ, which is added to the first state. The effect of δ on the means is carried along in
extra columns, and δ is integrated out at the end (de Jong 1991). That is exact however the spread is split, and also
for diffuse directions. The smoother needs no recursion of its own, as it works from slopes of the log likelihood.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from ppl._utils.arrays import PyTree
from ppl.distributions._linear import cholesky, semidefinite_root, solve_lower
from ppl.special._elementary import LOG_2PI

# Multiplications, up to which a product is written out. A judgement: a library call then costs more than it saves.
_FUSED = 2**14
_ROUNDINGS = 100  # epsilons, up to which a pivot counts as 0. Rounding leaves a few in a pivot that should be 0
# As a power of epsilon, which makes it 1e-11 in float64: a judgement of the relative precision that counts as none.
_LEAST_PRECISION = 0.7


class System(NamedTuple):
    """xₜ = T xₜ₋₁ + N(0, Q) and yₜ = Z xₜ + N(0, H), with the distribution of x₁."""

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
        sources = self.sources or (-1,) * len(columns)

        def shift_of(row: int) -> int | None:
            """How far below itself this row's source lies, or None if the row is not a copy."""
            return sources[row] - row if sources[row] >= 0 else None

        parts = []
        for shift, run in itertools.groupby(range(len(sources)), shift_of):
            rows = list(run)
            start = rows[0]
            stop = rows[-1] + 1
            if shift is None:
                parts.append(_product(self.transition[start:stop], columns))
            else:
                parts.append(columns[start + shift : stop + shift])
        return jnp.concatenate(parts)

    def moved_covariance(self, covariance: Array) -> Array:
        """T P Tᵀ."""
        return self.moved(self.moved(covariance).T)


class PredictedStates(NamedTuple):
    """The moments of each state given the outcomes before it, with δ held at its mean given all the outcomes."""

    means: Array
    covariances: Array


def _split(system: System) -> tuple[Array, Array]:
    """Split the first state's covariance into the part that the recursion starts from and the covariance of δ.

    In diffuse directions the recursion also starts with some variance. If `diffuse` is None, δ has no entries.
    """
    if system.diffuse is None:
        return system.initial_cov, jnp.zeros((0, 0))
    # Any start is exact that gives the first outcomes a variance. To lose no digits, each state gets a natural
    # variance: about that with which one time's outcomes measure the state, after two steps of shocks.
    loading = system.observation
    shocks = system.state_cov + system.moved_covariance(system.state_cov)
    variances = jnp.diag(system.noise_cov) + jnp.sum(_product(loading, shocks) * loading, 1)
    precisions = jnp.sum(loading**2 / jnp.where(variances > 0, variances, jnp.trace(shocks))[:, None], 0)
    natural_variances = lax.stop_gradient(jnp.where(precisions > 0, 1 / precisions, 0))
    # The recursion takes as large a share of the first covariance as stays within those variances.
    ratios = jnp.diag(system.initial_cov) * jnp.where(precisions > 0, precisions, precisions.max())
    share = lax.stop_gradient(1 / jnp.maximum(ratios.sum(), 1))
    diffuse = _product(system.diffuse * natural_variances, system.diffuse)
    return share * system.initial_cov + diffuse, (1 - share) * system.initial_cov


def run_filter(
    system: System, y: Array, missing_mask: Array, nudges: Array | None = None, extra_noise: Array | None = None
) -> tuple[Array, PredictedStates]:
    """The log likelihood, and the predicted states.

    The log likelihood is NaN if the outcomes do not settle a diffuse direction. `nudges` are added to the states' means
    and `extra_noise` to H's diagonal, by time. Callers pass zeros, to take slopes in them.
    """
    start_cov, delta_cov = _split(system)
    delta_size = len(delta_cov)

    def step(state: tuple[Array, Array], now: PyTree) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        means, covariance = state  # the means have a column for the data, and then one for each entry of δ
        outcome, is_missing, nudge, extra = now
        if nudge is not None:
            means = means.at[:, 0].add(nudge)
        # A missing entry becomes a standard normal one that stands at 0, and tells nothing of the states.
        loading = jnp.where(is_missing[:, None], 0, system.observation)
        noise = jnp.where(is_missing[:, None] | is_missing, jnp.eye(len(outcome)), system.noise_cov)
        if extra is not None:
            noise += jnp.diag(extra)
        outcomes = jnp.pad(jnp.where(is_missing, 0, outcome)[:, None], [(0, 0), (0, delta_size)])
        cross_covariance = _product(loading, covariance)
        root = cholesky(_product(cross_covariance, loading.T) + noise)
        whitened_errors = solve_lower(root, (outcomes - _product(loading, means)).T).T
        gain = solve_lower(root, cross_covariance.T)
        next_means = system.moved(means + _product(gain, whitened_errors))
        moved = system.moved_covariance(covariance - _product(gain, gain.T))
        next_covariance = (moved + moved.T) / 2 + system.state_cov
        return (next_means, next_covariance), (whitened_errors, jnp.diag(root), means, covariance)

    first_means = jnp.concatenate([system.initial_mean[:, None], jnp.eye(len(start_cov), delta_size)], 1)
    _, by_time = lax.scan(step, (first_means, start_cov), (y, missing_mask, nudges, extra_noise))
    errors, root_diagonals, means, covariances = by_time
    errors = errors.reshape(-1, 1 + delta_size)
    delta, cost = (jnp.zeros(0), 0.0) if system.diffuse is None else _integrated(errors, delta_cov, system.diffuse)
    weights = jnp.append(1.0, delta)  # of the columns: the data's, and then δ's at its mean
    squares = jnp.sum((errors @ weights) ** 2)
    total = -0.5 * (squares + jnp.sum(~missing_mask) * LOG_2PI + cost) - jnp.log(root_diagonals).sum()
    return total, PredictedStates(means @ weights, covariances)


def _product(a: Array, b: Array) -> Array:
    """The product of two matrices. Without a library call, a small filter's whole loop compiles to one kernel."""
    return jnp.sum(a[:, :, None] * b, 1) if a.size * b.shape[1] <= _FUSED else a @ b


def _integrated(errors: Array, delta_cov: Array, diffuse: Array) -> tuple[Array, Array]:
    """Integrate δ out, and return its posterior mean and the cost: what the integral adds to −2 × the log likelihood.

    `errors` are the whitened prediction errors, with a column for the data and one for each entry of δ. The prior of δ
    is N(0, delta_cov), or flat in the directions of `diffuse`. The cost is NaN if the outcomes do not settle those.
    """
    products = errors[:, 1:].T @ errors
    score = -products[:, 0]
    information = products[:, 1:]
    # If some directions are diffuse, the rest are those on which no outcome depends. These get the average precision
    # of the diffuse ones, `unit`, to keep the matrix well conditioned. `log_det` takes that out again.
    rank = jnp.trace(diffuse)
    unit = lax.stop_gradient(jnp.where(rank > 0.5, jnp.trace(information) / rank, 1))
    matrix = unit * (jnp.eye(len(delta_cov)) - diffuse) + information @ (delta_cov + diffuse)
    solution = jnp.linalg.solve(matrix, score)
    log_det = jnp.linalg.slogdet(matrix)[1] - (len(delta_cov) - rank) * jnp.log(unit)
    cost = solution @ delta_cov @ solution + log_det
    is_settled = (rank < 0.5) | _has_full_rank(lax.stop_gradient(matrix))
    return (delta_cov + diffuse) @ solution, jnp.where(is_settled, cost, jnp.nan)


def _has_full_rank(matrix: Array) -> Array:
    """Whether a semidefinite matrix has full rank, by more than its rounding."""
    scales = jnp.sqrt(jnp.diag(matrix))
    pivots = jnp.diag(cholesky(matrix / jnp.outer(scales, scales))) ** 2
    return jnp.all(pivots > _ROUNDINGS * jnp.finfo(matrix.dtype).eps)


def smooth(system: System, y: Array, missing_mask: Array) -> tuple[Array, Array]:
    """The means of the states and of the outcomes, given the outcomes that are present."""
    slopes = jax.grad(lambda y, nudges: run_filter(system, y, missing_mask, nudges), (0, 1), has_aux=True)
    (outcome_slopes, state_slopes), predicted = slopes(y, jnp.zeros((len(y), len(system.transition))))
    states = predicted.means + jnp.einsum("tij,tj->ti", predicted.covariances, state_slopes)
    return states, states @ system.observation.T - outcome_slopes @ system.noise_cov


def simulate(system: System, key: Array, length: int) -> tuple[Array, Array]:
    """Draw the states and the outcomes. The diffuse directions start at their mean."""
    first_key, shock_key, noise_key = random.split(key, 3)

    def normal(key: Array, count: int, covariance: Array) -> Array:
        return random.normal(key, (count, len(covariance))) @ semidefinite_root(covariance).T

    first = system.initial_mean + normal(first_key, 1, system.initial_cov)[0]
    shocks = normal(shock_key, length, system.state_cov)
    noise = normal(noise_key, length, system.noise_cov)
    _, states = lax.scan(lambda state, shock: (system.transition @ state + shock, state), first, shocks)
    return states, states @ system.observation.T + noise


def moments(system: System, length: int) -> tuple[Array, Array]:
    """The means and the variances of the outcomes, before any is seen."""
    loading = system.observation

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        mean, covariance = state
        following = (system.transition @ mean, system.moved_covariance(covariance) + system.state_cov)
        return following, (loading @ mean, jnp.diag(loading @ covariance @ loading.T + system.noise_cov))

    return lax.scan(step, (system.initial_mean, system.initial_cov), length=length)[1]


def draw_given(system: System, key: Array, y: Array, missing_mask: Array) -> tuple[Array, Array]:
    """Draw the states and the outcomes, given the outcomes that are present (Durbin and Koopman 2002)."""
    centred = system._replace(initial_mean=jnp.zeros_like(system.initial_mean))
    states, outcomes = simulate(centred, key, len(y))
    state_means, outcome_means = smooth(system, y - outcomes, missing_mask)
    return state_means + states, outcome_means + outcomes


def by_entry(system: System, y: Array, missing_mask: Array) -> Array:
    """Each outcome's log density given the others, from the log likelihood's slopes in it and in its noise variance.

    It is −inf for an outcome that alone settles a diffuse direction, as the others leave it an infinite variance.
    """
    slopes = jax.grad(lambda y, extra: run_filter(system, y, missing_mask, None, extra), (0, 1), has_aux=True)
    (outcome_slopes, noise_slopes), predicted = slopes(y, jnp.zeros_like(y))
    precision = jnp.where(missing_mask, 1, outcome_slopes**2 - 2 * noise_slopes)  # of each outcome, given the others
    terms = 0.5 * (jnp.log(precision) - outcome_slopes**2 / precision - LOG_2PI)
    if system.diffuse is None:
        return terms
    loading = system.observation
    from_states = jnp.einsum("ij,tjk,ik->ti", loading, predicted.covariances, loading)
    variances = from_states + jnp.diag(system.noise_cov)  # of each outcome, given δ and the earlier times
    has_no_precision = precision * variances < jnp.finfo(y.dtype).eps ** _LEAST_PRECISION
    return jnp.where(has_no_precision & ~missing_mask & system.diffuse.any(), -jnp.inf, terms)
