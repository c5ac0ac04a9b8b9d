"""Distributions with a hidden choice among components, summed out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._arrays import Shape, as_float, namespace
from ppl._errors import ModelError
from ppl.distributions._base import Distribution
from ppl.distributions._derived import Derived, distribution
from ppl.distributions._family import PROBABILITY, SIMPLEX, Family
from ppl.distributions._supports import Integers, Interval, Support, Value, ends
from ppl.distributions._truncated import draw_between, log_mass
from ppl.special import log1mexp
from ppl.special._elementary import log, times
from ppl.special._incomplete import Tails
from ppl.special._logsumexp import log_weighted_sum


def leading(x: Array, ndim: int) -> Array:
    """Pad with axes of length 1 after the first, up to this rank."""
    return x.reshape(x.shape[:1] + (1,) * (ndim - x.ndim) + x.shape[1:])


def mix(weights: Array, logs: Array) -> Array:
    """log Σ w eˡ over the first axis of each."""
    ndim = max(weights.ndim, logs.ndim)
    return log_weighted_sum(leading(weights, ndim), leading(logs, ndim))


class Choice(Family):
    """A family with `components`: a list, or one distribution batched on its last axis.

    Whatever is computed for every component comes back with the components on its first axis.
    """

    _parts = ("components",)

    def _bind_components(self, name: str, components: Any, count: int) -> Shape:
        """Check and keep the components, and return the batch shape of one."""
        where = f"{type(self).__name__}: {name}"
        self._count, self._listed = count, isinstance(components, Sequence)
        self.components = [distribution(d, where) for d in (components if self._listed else [components])]
        found = (len(components),) if self._listed else tuple(components.batch_shape[-1:])
        if found != (count,):
            raise ModelError(
                f"{where} must be a list of {count} distributions, or one whose last batch axis has length "
                f"{count}, but there {'are' if self._listed else 'that axis is'} {found[0] if found else 'missing'}"
            )
        if len({(d.support.is_discrete, d._has_atoms, tuple(d.event_shape)) for d in self.components}) > 1:
            raise ModelError(
                f"{where} must be all discrete or all continuous, with one event shape; "
                "for a point mass at 0 use ZeroInflated or Hurdle"
            )
        if len({type(d.support) for d in self.components}) > 1 and self.components[0].support.event_ndim:
            raise ModelError(f"{where} must share one support")
        shapes = [tuple(d.batch_shape) for d in self.components]
        return np.broadcast_shapes(*shapes) if self._listed else shapes[0][:-1]

    @property
    def _has_atoms(self) -> bool:
        return self.components[0]._has_atoms

    @property
    def _union(self) -> Support:
        """The least support that holds every component's."""
        supports = [d.support for d in self.components]
        first = supports[0]
        if first.event_ndim or (all(s is first for s in supports) and not any(map(np.ndim, ends(first)))):
            return first

        def outermost(bounds: list[Any], choose: str) -> Any:
            if any(bound is None for bound in bounds):
                return None
            xp = namespace(*bounds)
            if self._listed:
                return functools.reduce(getattr(xp, f"{choose}imum"), bounds)
            return getattr(xp, choose)(xp.atleast_1d(bounds[0]), axis=-1)

        kind = Integers if first.is_discrete else Interval
        return kind(outermost([s.low for s in supports], "min"), outermost([s.high for s in supports], "max"))

    def _each(self, compute: Callable[[Distribution, Any], Any], x: Any = None) -> Any:
        """`compute(component, x)` for every component. The results have one entry for each event."""
        if self._listed:
            results = [compute(d, x) for d in self.components]
            return jax.tree.map(lambda *parts: jnp.stack(jnp.broadcast_arrays(*parts)), *results)
        axis = -1 - self.components[0].support.event_ndim
        result = compute(self.components[0], jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), x))
        return jax.tree.map(lambda part: jnp.moveaxis(jnp.atleast_1d(part), -1, 0), result)

    def _stacked(self, compute: Callable[[Distribution], Array]) -> Array:
        """A draw or a moment of every component."""
        if self._listed:
            return jnp.stack(jnp.broadcast_arrays(*map(compute, self.components)))
        return jnp.moveaxis(compute(self.components[0]), -1 - self.components[0].support.event_ndim, 0)

    def _components_valid(self) -> Array:
        return self._each(lambda d, _: jnp.asarray(d._is_valid())).all(0)

    def _draw_chosen(self, key: Array, choice: Array) -> Array:
        keys = iter(random.split(key, self._count))
        batch = choice.shape if self._listed else (*choice.shape, self._count)
        draws = self._stacked(lambda d: d._draws(next(keys), batch))
        index = choice.reshape(1, *choice.shape, *[1] * (draws.ndim - 1 - choice.ndim))
        return jnp.take_along_axis(draws, index, axis=0, mode="clip")[0]


class Mixture(Choice):
    """Component k with probability `weights[..., k]`."""

    def __init__(self, weights: Any, components: Distribution | Sequence[Distribution]) -> None:
        self.weights = self._bind("weights", weights, SIMPLEX)
        self._widen("components", self._bind_components("components", components, self.weights.shape[-1]))
        self.event_shape = tuple(self.components[0].event_shape)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return self._union

    @property
    def _has_tails(self) -> bool:
        return all(d._has_tails for d in self.components)

    @property
    def _weights(self) -> Array:
        return jnp.moveaxis(self.weights, -1, 0)

    def _is_valid(self) -> Any:
        return super()._is_valid() & self._components_valid()

    def _logpdf(self, value: Value) -> Array:
        def logpdf(d: Distribution, value: Value) -> Array:
            return d._logpdf_at(value) if d.support is shared and shared.event_ndim < 2 else d.logpdf(value.x)

        shared = self.support
        return mix(self._weights, self._each(logpdf, value))

    def state_probabilities(self, x: Any) -> Array:
        """The probability that each x came from each component, on a new last axis."""
        logs = self._each(lambda d, x: d.logpdf(x), as_float(x, "Mixture.state_probabilities: x"))
        ndim = max(logs.ndim, self.weights.ndim)
        return jnp.moveaxis(jax.nn.softmax(leading(log(self._weights), ndim) + leading(logs, ndim), axis=0), 0, -1)

    def _tails(self, x: Array) -> Tails:
        cdf, sf = self._each(lambda d, x: d._both_tails(x), x)
        return mix(self._weights, cdf), mix(self._weights, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        choice_key, value_key = random.split(key)
        return self._draw_chosen(value_key, random.categorical(choice_key, jnp.log(self.weights), shape=batch))

    def _average(self, values: Array) -> Array:
        ndim = 1 + len(self.batch_shape + self.event_shape)
        return times(leading(self._spread(self._weights), ndim), leading(values, ndim)).sum(0)

    @property
    def mean(self) -> Array:
        return self._average(self._stacked(lambda d: d.mean))

    @property
    def variance(self) -> Array:
        means = leading(self._stacked(lambda d: d.mean), 1 + self.mean.ndim)
        return self._average(self._stacked(lambda d: d.variance)) + self._average((means - self.mean) ** 2)


class ZeroInflated(Derived):
    """0 with probability `p_zero`; otherwise a draw of `d`, which may be 0 too."""

    def __init__(self, d: Distribution, p_zero: Any) -> None:
        super().__init__(d)
        self.p_zero = self._bind("p_zero", p_zero, PROBABILITY)

    @property
    def support(self) -> Support:  # type: ignore[override]
        low, high = ends(self.base.support)
        kind = Integers if self.base.support.is_discrete else Interval
        return kind(namespace(low).minimum(low, 0), namespace(high).maximum(high, 0))

    @property
    def _has_atoms(self) -> bool:
        return True

    def _with_zero(self, is_zero: Array, log_other: Array) -> Array:
        logs = jnp.stack(jnp.broadcast_arrays(jnp.where(is_zero, 0.0, -jnp.inf), log_other))
        return mix(jnp.stack([self.p_zero, 1 - self.p_zero]), logs)

    def _other_logpdf(self, x: Array) -> Array:
        # A density at 0 is no probability, so only a discrete d adds to the zeros. Infinity is in no support.
        return self.base.logpdf(x if self.base.support.is_discrete else jnp.where(x == 0, jnp.inf, x))

    def _other_tails(self, x: Array) -> Tails:
        return self.base._both_tails(x)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        return self.base._draws(key, batch)

    def _logpdf(self, value: Value) -> Array:
        return self._with_zero(value.x == 0, self._other_logpdf(value.x))

    def _tails(self, x: Array) -> Tails:
        cdf, sf = self._other_tails(x)
        return self._with_zero(x >= 0, cdf), self._with_zero(x < 0, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        zero_key, value_key = random.split(key)
        return jnp.where(random.uniform(zero_key, batch) < self.p_zero, 0, self._other_draw(value_key, batch))

    @property
    def _weight(self) -> Array:
        """What the moments of d about 0 are multiplied by."""
        return 1 - self.p_zero

    @property
    def mean(self) -> Array:
        return self._weight * self.base.mean

    @property
    def variance(self) -> Array:
        return self._weight * (self.base.variance + (1 - self._weight) * self.base.mean**2)


class Hurdle(ZeroInflated):
    """0 with probability `p_zero`; otherwise a draw of the non-negative `d`, given that it is not 0."""

    def __init__(self, d: Distribution, p_zero: Any) -> None:
        super().__init__(d, p_zero)
        self._require(ends(d.support)[0] >= 0, f"{d!r} can be negative; use ZeroInflated for that")

    def _log_nonzero(self) -> Any:
        return log1mexp(self.base.logpdf(0.0)) if self.base.support.is_discrete else 0.0

    def _given_nonzero(self, log_probability: Array) -> Array:
        return jnp.where(log_probability == -jnp.inf, -jnp.inf, log_probability - self._log_nonzero())

    def _other_logpdf(self, x: Array) -> Array:
        return self._given_nonzero(self.base.logpdf(jnp.where(x == 0, jnp.inf, x)))

    def _other_tails(self, x: Array) -> Tails:
        cdf, sf = self.base._both_tails(x)
        if not self.base.support.is_discrete:
            return cdf, sf
        below = log_mass(self.base._both_tails(jnp.zeros(())), (cdf, sf))
        return self._given_nonzero(jnp.where(x == 0, -jnp.inf, below)), self._given_nonzero(sf)

    def _other_draw(self, key: Array, batch: Shape) -> Array:
        if self.base.support.is_discrete:
            return draw_between(self.base, key, batch, 1.0, np.inf)
        return super()._other_draw(key, batch)

    @property
    def _weight(self) -> Array:
        return (1 - self.p_zero) * jnp.exp(-self._log_nonzero())
