"""Hidden Markov models.

An emission is the distribution of the outcome in one state. The base class `Choice` holds the emissions as its
`components`, and its `_each` computes something for every state, with the states on the first axis of the result.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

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


class _MarkovChain(NamedTuple):
    """A chain of hidden states, with the evidence of one series about them. Any batch of series is on the last axes."""

    initial: Array  # probabilities, by state
    moves: Array  # probabilities, by the state before and the state after
    emitted: Array  # the log density of the outcome, by time and state

    def _step_back(self, log_later: Array) -> Array:
        """For each state j, log Σₖ P(j → k) exp(log_later[k])."""
        return log_weighted_sum(self.moves.swapaxes(0, 1), log_later[:, None])

    def log_likelihood(self) -> Array:
        """The log probability of the series, with the states summed out.

        The recursion runs from the end. Every probability then enters as a weight, and so keeps its slope at 0.
        """

        def step(log_later: Array, emitted: Array) -> tuple[Array, None]:
            return emitted + self._step_back(log_later), None

        from_first, _ = lax.scan(step, self.emitted[-1], self.emitted[:-1], reverse=True)
        return mix(self.initial, from_first)

    def forward_messages(self) -> Array:
        """By time and state, the state's log probability given the earlier outcomes, up to a constant."""

        def step(message: Array, emitted: Array) -> tuple[Array, Array]:
            following = log_weighted_sum(self.moves, (message + emitted)[:, None])
            return following - following.max(0), message

        return lax.scan(step, log(self.initial), self.emitted)[1]

    def backward_messages(self) -> Array:
        """By time and state, the log probability of the later outcomes given the state, up to a constant."""

        def step(message: Array, emitted: Array) -> tuple[Array, Array]:
            earlier = self._step_back(emitted + message)
            return earlier - earlier.max(0), message

        return lax.scan(step, jnp.zeros_like(self.emitted[0]), self.emitted, reverse=True)[1]

    def draw_states(self, key: Array) -> Array:
        """Draw a state for each time, given the whole series."""
        moves = jnp.broadcast_to(self.moves, (len(self.initial), *self.initial.shape))

        def step(weights: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            key, log_from_now = now
            state = random.categorical(key, log(weights) + log_from_now, axis=0)
            return jnp.take_along_axis(moves, state[None, None], 0, mode="clip")[0], state

        by_time = (random.split(key, len(self.emitted)), self.emitted + self.backward_messages())
        return lax.scan(step, self.initial, by_time)[1]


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
        self._times = batch[-1] if batch else 1  # the length of the emissions' time axis, or 1
        if length is not None or self._times > 1:
            self._set_length(self._times if length is None else length)

    def _set_length(self, length: int) -> None:
        length = whole_number("HMM: length", length, 1)
        self._require(self._times in (1, length), f"emission has {self._times} times, but the series has {length}")
        self.event_shape = (length, *self.components[0].event_shape)

    def _sized(self, shape: Shape) -> Distribution:
        """This distribution if it has a length, or else a copy that takes the length of values of this shape."""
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

    def _chain(self, x: Array, missing_mask: Tensor | None = None) -> _MarkovChain:
        """The hidden chain of the series x, with the batch moved to the last axes."""
        if missing_mask is None:
            emitted = self._each(lambda d, x: d.logpdf(x), x)
        else:
            emitted = self._each_present(x, missing_mask)
        batch = np.broadcast_shapes(emitted.shape[1:-1], self.batch_shape)
        count = self._count
        initial = jnp.moveaxis(jnp.broadcast_to(self.initial, (*batch, count)), -1, 0)
        # Series that share their moves keep axes of length 1, so that the moves are not copied for each.
        moves = jnp.expand_dims(self.transition, range(len(batch) + 2 - self.transition.ndim))
        emitted = jnp.broadcast_to(leading(emitted, len(batch) + 2), (count, *batch, emitted.shape[-1]))
        return _MarkovChain(initial, jnp.moveaxis(moves, (-2, -1), (0, 1)), jnp.moveaxis(emitted, -1, 0))

    @property
    def _time_axis(self) -> int:
        return -self.support.event_ndim

    def _logpdf(self, value: Value) -> Array:
        return self._chain(value.x).log_likelihood()

    def state_probabilities(self, x: Numbers) -> Array:
        """The probability of each state at each time, given the whole series, on a new last axis."""
        series = as_float(x, "HMM.state_probabilities: x")
        missing_mask = namespace(series).isnan(series)
        harmless = self.support.interior(series.shape[self._time_axis :])
        chain = self._chain(jnp.where(missing_mask, harmless, series), missing_mask)
        # The states' probabilities are the slopes of the log likelihood in the log emissions.
        smoothed = jax.grad(lambda emitted: chain._replace(emitted=emitted).log_likelihood().sum())(chain.emitted)
        is_possible = smoothed.any(1, keepdims=True)  # a series of probability 0 has no slopes
        return jnp.moveaxis(jnp.where(is_possible, smoothed, jnp.nan), (0, 1), (-2, -1))

    def _draw(self, key: Array, batch: Shape) -> Array:
        state_key, value_key = random.split(key)
        moves = jnp.broadcast_to(self.transition, (*batch, self._count, self._count))
        initial = jnp.broadcast_to(self.initial, (*batch, self._count))

        def step(weights: Array, key: Array) -> tuple[Array, Array]:
            state = random.categorical(key, log(weights))
            return jnp.take_along_axis(moves, state[..., None, None], axis=-2, mode="clip")[..., 0, :], state

        _, states = lax.scan(step, initial, random.split(state_key, self._length))
        return self._draw_chosen(value_key, jnp.moveaxis(states, 0, -1))

    @property
    def _length(self) -> int:
        return self._sized(()).event_shape[0]

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        return self._if_valid(self._chain(x, missing_mask).log_likelihood())

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        state_key, value_key = random.split(key)
        states = self._chain(x, missing_mask).draw_states(state_key)
        return self._missing_of_chosen(value_key, jnp.moveaxis(states, 0, -1), x, missing_mask)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        """The log density of the outcome at each time, given the outcomes at all other times."""
        chain = self._chain(x, missing_mask)
        given_others = chain.forward_messages() + chain.backward_messages()
        return jnp.moveaxis(logsumexp(given_others + chain.emitted, 1) - logsumexp(given_others, 1), 0, -1)

    def _marginal(self) -> Distribution:
        """The distribution of the outcome at each time taken alone: a mixture, with time as its last batch axis."""

        def step(weights: Array, _: None) -> tuple[Array, Array]:
            return jnp.sum(weights[..., None] * self.transition, -2), weights

        start = jnp.broadcast_to(self.initial, (*self.batch_shape, self._count))
        _, weights = lax.scan(step, start, length=self._length)
        return Mixture(jnp.moveaxis(weights, 0, -2), self.components if self._listed else self.components[0])

    def _mean(self) -> Numeric:
        return self._marginal().mean

    def _variance(self) -> Numeric:
        return self._marginal().variance

    @property
    def probabilities(self) -> Array:
        return self._marginal().probabilities
