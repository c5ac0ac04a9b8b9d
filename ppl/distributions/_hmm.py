"""Hidden Markov models."""

import copy
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, as_float, namespace
from ppl._utils.errors import ModelError, whole_number
from ppl.distributions._base import Distribution
from ppl.distributions._family import SIMPLEX, ParameterRange
from ppl.distributions._mixtures import Choice, Mixture, leading, mix
from ppl.distributions._supports import Mask, Support, Value
from ppl.distributions._vector_supports import Repeated, simplex
from ppl.special import logsumexp
from ppl.special._elementary import log
from ppl.special._logsumexp import log_weighted_sum

TRANSITIONS = ParameterRange(
    "a matrix whose rows are non-negative and sum to 1", lambda x: simplex.contains(x).all(-1), 2
)


class HMM(Choice):
    """A hidden Markov model, with the states summed out in one pass over the series.

    `initial[k]` is the probability of state k at the first time and `transition[j, k]` that of a move from
    j to k. `emission` is a list with a distribution for each state, or one batched over the states on its
    last axis; the axis before that, if there is one, is time. The length is that of the data or the site;
    `length` gives it where there is neither.

    Args:
        initial, transition, emission, length: as above.

    Example:
        >>> print(dist.HMM([1, 0], [[0, 1], [1, 0]], dist.Poisson([1, 9])).logpdf([1, 8]).round(3))
        -3.027
    """

    def __init__(
        self,
        initial: Numbers,
        transition: Numbers,
        emission: Distribution | Sequence[Distribution],
        *,
        length: int | None = None,
    ) -> None:
        self.initial = self._bind("initial", initial, SIMPLEX)
        self.transition = self._bind("transition", transition, TRANSITIONS)
        count = self.initial.shape[-1]
        self._require(self.transition.shape[-1] == count, f"transition must be {count} × {count}, like initial")
        batch = self._bind_components("emission", emission, count)
        self._widen("emission", batch[:-1])
        self._times = batch[-1] if batch else 1
        if length is not None or self._times > 1:
            self._set_length(self._times if length is None else length)

    def _set_length(self, length: int) -> None:
        length = whole_number("HMM: length", length, 1)
        self._require(self._times in (1, length), f"emission has {self._times} times, but the series has {length}")
        self.event_shape = (length, *self.components[0].event_shape)

    def _sized(self, shape: Shape) -> Distribution:
        if self.event_shape:
            return self
        if len(shape) < self.support.event_ndim:
            raise ModelError("HMM: the length of the series is unknown; pass length=, or dims= to its statement")
        sized = copy.copy(self)
        sized._set_length(shape[-self.support.event_ndim])
        return sized

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Repeated(self._union)

    def _is_valid(self) -> Mask:
        return super()._is_valid() & jnp.atleast_1d(self._components_valid()).all(-1)

    def _arranged(self, x: Array, missing_mask: Tensor = None) -> tuple[Array, Array, Array]:
        """The initial weights [state, …], the moves [from, to, …] and the log emissions [time, state, …]."""
        logs = self._each(lambda d, x: d.logpdf(x), x) if missing_mask is None else self._each_present(x, missing_mask)
        batch = np.broadcast_shapes(logs.shape[1:-1], self.batch_shape)
        logs = jnp.broadcast_to(leading(logs, len(batch) + 2), (self._count, *batch, logs.shape[-1]))
        moves = jnp.moveaxis(self.transition, (-2, -1), (0, 1))
        moves = moves.reshape(moves.shape[:2] + (1,) * (len(batch) + 2 - moves.ndim) + moves.shape[2:])
        return leading(jnp.moveaxis(self.initial, -1, 0), len(batch) + 1), moves, jnp.moveaxis(logs, -1, 0)

    @property
    def _time_axis(self) -> int:
        return -self.support.event_ndim

    def _logpdf(self, value: Value) -> Array:
        return self._sum_states(*self._arranged(value.x))

    @staticmethod
    def _sum_states(initial: Array, moves: Array, logs: Array) -> Array:
        # Run from the end: then every probability enters as a weight, and keeps its slope at 0.
        def step(future: Array, emitted: Array) -> tuple[Array, None]:
            return emitted + log_weighted_sum(moves.swapaxes(0, 1), future[:, None]), None

        return mix(initial, lax.scan(step, logs[-1], logs[:-1], reverse=True)[0])

    def state_probabilities(self, x: Numbers) -> Array:
        """The probability of each state at each time, given the whole series, on a new last axis."""
        x = as_float(x, "HMM.state_probabilities: x")
        missing_mask = namespace(x).isnan(x)
        initial, moves, logs = self._arranged(
            jnp.where(missing_mask, self.support.interior(x.shape[-self.support.event_ndim :]), x), missing_mask
        )
        # They are the slopes of the log likelihood in the log emissions.
        smoothed = jax.grad(lambda logs: self._sum_states(initial, moves, logs).sum())(logs)
        return jnp.moveaxis(smoothed, (0, 1), (-2, -1))

    def _draw(self, key: Array, batch: Shape) -> Array:
        def step(weights: Array, key: Array) -> tuple[Array, Array]:
            state = random.categorical(key, log(weights))
            return jnp.take_along_axis(moves, state[..., None, None], axis=-2, mode="clip")[..., 0, :], state

        length = self._sized(()).event_shape[0]
        state_key, value_key = random.split(key)
        moves = jnp.broadcast_to(self.transition, (*batch, self._count, self._count))
        initial = jnp.broadcast_to(self.initial, (*batch, self._count))
        states = lax.scan(step, initial, random.split(state_key, length))[1]
        return self._draw_chosen(value_key, jnp.moveaxis(states, 0, -1))

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        return self._if_valid(self._sum_states(*self._arranged(x, missing_mask)))

    @staticmethod
    def _later(moves: Array, logs: Array) -> Array:
        """By time and state, the log probability of the later outcomes."""

        def step(later: Array, emitted: Array) -> tuple[Array, Array]:
            earlier = log_weighted_sum(moves.swapaxes(0, 1), (emitted + later)[:, None])
            return earlier - earlier.max(0), later

        return lax.scan(step, jnp.zeros_like(logs[0]), logs, reverse=True)[1]

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        def step(weights: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            state = random.categorical(now[0], log(weights) + now[1], axis=0)
            return jnp.take_along_axis(moves, state[None, None], 0, mode="clip")[0], state

        (state_key, value_key), (initial, moves, logs) = random.split(key), self._arranged(x, missing_mask)
        moves, by_time = jnp.broadcast_to(moves, (self._count, *logs.shape[1:])), logs + self._later(moves, logs)
        states = lax.scan(
            step, jnp.broadcast_to(initial, logs.shape[1:]), (random.split(state_key, len(logs)), by_time)
        )[1]
        return self._missing_of_chosen(value_key, jnp.moveaxis(states, 0, -1), x, missing_mask)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        def step(before: Array, emitted: Array) -> tuple[Array, Array]:
            following = log_weighted_sum(moves, (before + emitted)[:, None])
            return following - following.max(0), before

        initial, moves, logs = self._arranged(x, missing_mask)
        others = lax.scan(step, jnp.broadcast_to(log(initial), logs.shape[1:]), logs)[1] + self._later(moves, logs)
        return jnp.moveaxis(logsumexp(others + logs, 1) - logsumexp(others, 1), 0, -1)

    def _marginal(self) -> Distribution:
        """The mixture that each single time follows."""

        def step(weights: Array, _: None) -> tuple[Array, Array]:
            return jnp.sum(weights[..., None] * self.transition, -2), weights

        start = jnp.broadcast_to(self.initial, (*self.batch_shape, self._count))
        weights = jnp.moveaxis(lax.scan(step, start, length=self._sized(()).event_shape[0])[1], 0, -2)
        return Mixture(weights, self.components if self._listed else self.components[0])

    def _mean(self) -> Numeric:
        return self._marginal().mean

    def _variance(self) -> Numeric:
        return self._marginal().variance

    @property
    def probabilities(self) -> Array:
        return self._marginal().probabilities
