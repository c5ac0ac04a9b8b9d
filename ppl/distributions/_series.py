"""Distributions of sequences, with time on the first event axis."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._arrays import Numbers, Shape, Tensor, as_float
from ppl._errors import ModelError, whole_number
from ppl.distributions._base import Distribution, Standardised
from ppl.distributions._derived import Derived
from ppl.distributions._family import POSITIVE, REAL, REAL_VECTOR, SIMPLEX, Domain, Family
from ppl.distributions._mixtures import Choice, Mixture, leading, mix
from ppl.distributions._real import Normal
from ppl.distributions._supports import Integers, Interval, Support, Value, circle, real
from ppl.distributions._vector_supports import Repeated, pad, real_vector, simplex
from ppl.special._elementary import log
from ppl.special._logsumexp import log_weighted_sum

TRANSITIONS = Domain("a matrix whose rows are non-negative and sum to 1", lambda x: simplex.contains(x).all(-1), 2)


def steps_of(x: Array, start: Any) -> Array:
    return x - jnp.concatenate([jnp.broadcast_to(start, (*x.shape[:-1], 1)), x[..., :-1]], axis=-1)


def lagged(x: Array, order: int) -> Array:
    """The series one step back, two steps back and so on, on the last axis but one, with zeros before its start."""
    padded = pad(x, order, 0)
    return jnp.stack([padded[..., order - 1 - k :][..., : x.shape[-1]] for k in range(order)], axis=-2)


class Walks(Repeated):
    """Sequences whose steps lie in a scalar support, reached through the steps' own coordinates."""

    def __init__(self, step: Support, start: Tensor) -> None:
        super().__init__(step)
        self.start = start
        self.description = f"a sequence in which each step is {step.description}"

    def contains(self, x: Any) -> Any:
        xp = np if isinstance(x, np.ndarray) and isinstance(self.start, np.ndarray) else jnp
        x, start = xp.broadcast_arrays(x, self.start)
        return super().contains(xp.diff(x, prepend=start[..., :1]))

    def interior(self, event_shape: Shape) -> Any:
        return self.start + self.base.interior(()) * np.arange(1, event_shape[0] + 1)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        steps, log_jacobian = self.base.constrain(u)
        return Value(jnp.cumsum(steps.x, -1) + self.start, source=steps), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        return self.base.unconstrain(steps_of(x, self.start))


class RandomWalk(Derived):
    """`length` values, each the one before plus a draw of `step`. The first is `start` plus a draw.

    A `step` or `start` with a batch shape gives that many walks.

    Args:
        step: a distribution of single numbers.
        length: how many values.
        start: the value before the first.

    Example:
        >>> print(dist.RandomWalk(dist.Normal(0, 1), 2).logpdf([1, 1]).round(3))
        -2.338
    """

    _ties = ()

    def __init__(self, step: Distribution, length: int, start: Numbers = 0) -> None:
        super().__init__(step)
        self.start = self._bind("start", start, REAL)
        self.event_shape = (whole_number("RandomWalk: length", length, 1),)

    @property
    def support(self) -> Support:  # type: ignore[override]
        step = self.base.support
        if step is real:
            return real_vector
        bounds = (None if bound is None else bound[..., None] for bound in (step.low, step.high))
        kind = Integers if step.is_discrete else Interval
        return Walks(step if step is circle else kind(*bounds), self.start[..., None])

    @property
    def _has_atoms(self) -> bool:
        return self.base._has_atoms

    def _logpdf(self, value: Value) -> Array:
        x = jnp.broadcast_to(value.x, np.broadcast_shapes(value.x.shape, self.batch_shape + self.event_shape))
        if value.source is None:
            return self.base.logpdf(jnp.moveaxis(steps_of(x, self.start[..., None]), -1, 0)).sum(0)
        return self.base._logpdf_at(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), value.source)).sum(0)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.moveaxis(self.start + jnp.cumsum(self.base._draws(key, self.event_shape + batch), 0), 0, -1)

    def _standardised(self) -> Standardised | None:
        step = self.base._standardised()
        if step is None or self.support is not real_vector:
            return None
        noise = jax.tree.map(lambda leaf: leaf[..., None], step.noise)
        noise.batch_shape += (1,)
        return Standardised(step.loc[..., None], step.scale[..., None], noise, self.start[..., None])

    @property
    def mean(self) -> Array:
        return self._filled(self.start[..., None] + self.base.mean[..., None] * np.arange(1, self.event_shape[0] + 1))

    @property
    def variance(self) -> Array:
        return self._filled(self.base.variance[..., None] * np.arange(1, self.event_shape[0] + 1))


class AR(Family):
    """xₜ = Σₖ coefficients[k] xₜ₋₁₋ₖ + Normal(0, scale) for `length` values, with zeros before the first.

    Args:
        coefficients: one for each lag, lag 1 first.
        scale: the standard deviation of the noise.
        length: how many values.

    Example:
        >>> print(dist.AR([0.5], 1, 2).logpdf([1, 1]).round(3))
        -2.463
    """

    support = real_vector
    _ties = ()

    def __init__(self, coefficients: Numbers, scale: Numbers, length: int) -> None:
        coefficients = as_float(coefficients, "AR: coefficients")
        self.coefficients = self._bind(
            "coefficients", coefficients if coefficients.ndim else coefficients[None], REAL_VECTOR
        )
        self.scale = self._bind("scale", scale, POSITIVE)
        self.event_shape = (whole_number("AR: length", length, 1),)

    def _logpdf(self, value: Value) -> Array:
        expected = jnp.sum(self.coefficients[..., None] * lagged(value.x, self.coefficients.shape[-1]), axis=-2)
        return Normal(expected, self.scale[..., None])._logpdf(value).sum(-1)

    def _standardised(self) -> Standardised:
        return Standardised(np.zeros(()), self.scale[..., None], Normal(0, 1), coefficients=self.coefficients)

    def _respond(self, shocks: Array) -> Array:
        """The series that these shocks, with time first, give rise to."""

        def step(past: Array, shock: Array) -> tuple[Array, Array]:
            x = jnp.sum(self.coefficients * past, -1) + self.scale * shock
            return jnp.concatenate([x[..., None], past[..., :-1]], -1), x

        past = jnp.zeros((*shocks.shape[1:], self.coefficients.shape[-1]))
        return jnp.moveaxis(lax.scan(step, past, shocks)[1], 0, -1)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self._respond(random.normal(key, self.event_shape + batch))

    @property
    def mean(self) -> Array:
        return self._filled(0.0)

    @property
    def variance(self) -> Array:
        return jnp.cumsum(self._respond(jnp.zeros(self.event_shape + self.batch_shape).at[0].set(1)) ** 2, -1)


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

    _ties = ()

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

    def _is_valid(self) -> Any:
        return super()._is_valid() & jnp.atleast_1d(self._components_valid()).all(-1)

    def _arranged(self, x: Array) -> tuple[Array, Array, Array]:
        """The initial weights [state, …], the moves [from, to, …] and the log emissions [time, state, …]."""
        logs = self._each(lambda d, x: d.logpdf(x), x)
        batch = np.broadcast_shapes(logs.shape[1:-1], self.batch_shape)
        logs = jnp.broadcast_to(leading(logs, len(batch) + 2), (self._count, *batch, logs.shape[-1]))
        moves = jnp.moveaxis(self.transition, (-2, -1), (0, 1))
        moves = moves.reshape(moves.shape[:2] + (1,) * (len(batch) + 2 - moves.ndim) + moves.shape[2:])
        return leading(jnp.moveaxis(self.initial, -1, 0), len(batch) + 1), moves, jnp.moveaxis(logs, -1, 0)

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
        initial, moves, logs = self._arranged(as_float(x, "HMM.state_probabilities: x"))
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

    def _marginal(self) -> Distribution:
        """The mixture that each single time follows."""

        def step(weights: Array, _: None) -> tuple[Array, Array]:
            return jnp.sum(weights[..., None] * self.transition, -2), weights

        start = jnp.broadcast_to(self.initial, (*self.batch_shape, self._count))
        weights = jnp.moveaxis(lax.scan(step, start, length=self._sized(()).event_shape[0])[1], 0, -2)
        return Mixture(weights, self.components if self._listed else self.components[0])

    @property
    def mean(self) -> Array:
        return self._marginal().mean

    @property
    def variance(self) -> Array:
        return self._marginal().variance
