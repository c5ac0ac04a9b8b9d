"""Distributions with a hidden choice among components, summed out.

An event is one value, such as a number or a vector, and the batch is the shape of the independent events. An atom is a
single point that has a positive probability. A gap is a missing entry of an outcome.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, PyTree, Shape, Tensor, as_float, is_traced, namespace
from ppl._utils.errors import ModelError
from ppl.distributions._base import Distribution
from ppl.distributions._derived import distribution, not_circular
from ppl.distributions._family import SIMPLEX, Family
from ppl.distributions._supports import Integers, Interval, Mask, Support, Value, circle, ends, on_line
from ppl.special._elementary import log, times
from ppl.special._incomplete import LogCdfSf
from ppl.special._logsumexp import log_weighted_sum

_HALF_TURN = 3.15  # π, with room for a bound that was typed to a few digits


def leading(x: Array, ndim: int) -> Array:
    """Insert axes of length 1 after the first, up to this rank. With a rank of 3, shape (k, n) becomes (k, 1, n)."""
    return x.reshape(x.shape[:1] + (1,) * (ndim - x.ndim) + x.shape[1:])


def mix(weights: Array, logs: Array) -> Array:
    """log Σ weights × exp(logs) over the first axis of each. Their other axes broadcast."""
    ndim = max(weights.ndim, logs.ndim)
    return log_weighted_sum(leading(weights, ndim), leading(logs, ndim))


class AnyOf(Support):
    """The support of a mixture of vectors whose supports may differ. It takes its rank and kind from `like`.

    It contains any array without NaN, as each component rules out what it cannot produce. It cannot serve a prior.
    """

    description = "an array of finite numbers"

    def __init__(self, like: Support) -> None:
        self.event_ndim = like.event_ndim
        self.is_discrete = like.is_discrete
        self.has_infinities = like.has_infinities
        self._like = like

    def contains(self, x: Tensor) -> Tensor:
        return (x == x).all(self._axes)

    def dimension(self, shape: Shape) -> int:
        return self._like.dimension(shape)

    def unconstrained_shape(self, shape: Shape) -> Shape:
        raise ModelError(
            "a mixture of vectors with bounds of their own cannot be a prior; give the parameter a flat prior "
            "that covers them all, and add the mixture's logpdf with ppl.factor"
        )


class Choice(Family):
    """A family with `components`, given as a list (then `_listed` is true) or as one batched distribution.

    The latter has the components on its last batch axis, and is kept as a list of one.
    Whatever is computed for every component comes back with the components on its first axis.
    """

    _parts = ("components",)

    def _bind_components(self, name: str, components: Distribution | Sequence[Distribution], count: int) -> Shape:
        """Keep the components, and return the batch shape of one.

        It raises unless there are `count` of them whose densities can be added. They must agree in being discrete, in
        their event shape, in their number of free entries and in their atoms. Beside an angle, all must lie in a turn.
        """
        where = f"{type(self).__name__}: {name}"
        given = components if isinstance(components, Sequence) else [components]
        self._count = count
        self._listed = isinstance(components, Sequence)
        self.components = [distribution(d, where) for d in given]
        if self._listed:
            found = f"there are {len(given)}"
            is_right = len(given) == count
        else:
            last_axis = tuple(given[0].batch_shape[-1:])
            found = f"that axis is {last_axis[0] if last_axis else 'missing'}"
            is_right = last_axis == (count,)
        if not is_right:
            raise ModelError(
                f"{where} must be a list of {count} distributions, or one whose last batch axis has length "
                f"{count}, but {found}"
            )
        if len({(d.support.is_discrete, d._has_atoms, tuple(d.event_shape)) for d in self.components}) > 1:
            raise ModelError(
                f"{where} must be all discrete or all continuous, with one event shape; "
                "for a point mass at 0 use ZeroInflated or Hurdle"
            )
        is_continuous = not self.components[0].support.is_discrete
        if is_continuous and len({d.support.dimension(tuple(d.event_shape)) for d in self.components}) > 1:
            raise ModelError(
                f"{where} must all have as many free entries, or their densities have different units; one keeps a "
                "constraint, such as a fixed sum, that another does not, so model the free entries alone"
            )
        if self._has_atoms and is_continuous and not self._share_atoms():
            raise ModelError(
                f"{where} must have their point masses in the same places, or one's density would be added to "
                "another's probability; apply Censored or ZeroInflated to the whole mixture"
            )
        if any(d.support is circle for d in self.components):
            # An angle's density repeats with each turn, so on a wider support its total would be above 1.
            for d in self.components:
                low, high = ends(on_line(d.support))
                remedy = f"beside an angle, {d!r} must lie from −π to π; shift it, or use Truncated(d, -np.pi, np.pi)"
                self._require((low > -_HALF_TURN) & (high < _HALF_TURN), remedy)
        shapes = [tuple(d.batch_shape) for d in self.components]
        return np.broadcast_shapes(*shapes) if self._listed else shapes[0][:-1]

    @property
    def _has_atoms(self) -> bool:
        return self.components[0]._has_atoms

    @property
    def _atoms(self) -> tuple[Numeric, ...]:
        """The atoms of the first component, which the others share."""
        axis = self._component_axis
        atoms = self.components[0]._atoms
        # An atom of a batched distribution may have the components' axis, which is dropped.
        return tuple(
            atom if self._listed or np.ndim(atom) < -axis else namespace(atom).take(atom, 0, axis) for atom in atoms
        )

    @property
    def _classes(self) -> int | None:
        counts = {component._classes for component in self.components}
        return counts.pop() if len(counts) == 1 else None

    @property
    def _is_ordinal(self) -> bool:
        return self.components[0]._is_ordinal

    def _share_atoms(self) -> bool:
        """Whether every component is known to have its point masses in the same places."""

        def is_same(a: Numeric, b: Numeric) -> bool:
            return a is b or (not is_traced((a, b)) and np.array_equal(a, b))

        atoms = self.components[0]._atoms
        if not self._listed:
            axis = self._component_axis
            return all(np.ndim(atom) < -axis or np.shape(atom)[axis] == 1 for atom in atoms)
        return all(len(d._atoms) == len(atoms) and all(map(is_same, d._atoms, atoms)) for d in self.components)

    @property
    def _union(self) -> Support:
        """A support that holds every component's: the one they share, or else their widest bounds, or `AnyOf`."""
        first = self.components[0].support
        if all(d.support is first for d in self.components) and not any(map(np.ndim, ends(first))):
            return first
        if first.event_ndim:
            return AnyOf(first)
        supports = [on_line(d.support) for d in self.components]
        lows = self._bounds_by_component([support.low for support in supports])
        highs = self._bounds_by_component([support.high for support in supports])
        kind = Integers if first.is_discrete else Interval
        return kind(None if lows is None else lows.min(-1), None if highs is None else highs.max(-1))

    def _bounds_by_component(self, bounds: list[Tensor | None]) -> Array | None:
        """The bounds with the components on the last axis, or None if some component is unbounded on this side."""
        if any(bound is None for bound in bounds):
            return None
        xp = namespace(*bounds)
        return xp.stack(xp.broadcast_arrays(*bounds), -1) if self._listed else xp.atleast_1d(bounds[0])

    @property
    def _component_axis(self) -> int:
        """The axis of the components in a draw of the one batched distribution, counted from the end."""
        return -1 - self.components[0].support.event_ndim

    def _each(self, compute: Callable[[Distribution, PyTree], PyTree], x: PyTree = None) -> PyTree:
        """`compute(component, x)` for every component. The results have one entry for each event."""
        if self._listed:
            results = [compute(d, x) for d in self.components]
            return jax.tree.map(lambda *parts: jnp.stack(jnp.broadcast_arrays(*parts)), *results)
        for_each = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, self._component_axis), x)
        result = compute(self.components[0], for_each)
        return jax.tree.map(lambda part: jnp.moveaxis(jnp.atleast_1d(part), -1, 0), result)

    def _stacked(self, compute: Callable[[Distribution], Array]) -> Array:
        """`compute(component)` for every component, where the result is a draw or a moment, with an event's axes."""
        if self._listed:
            return jnp.stack(jnp.broadcast_arrays(*map(compute, self.components)))
        return jnp.moveaxis(compute(self.components[0]), self._component_axis, 0)

    def _components_valid(self) -> Array:
        return self._each(lambda d, _: jnp.asarray(d._is_valid())).all(0)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        for component in self.components:
            component._check_missing(missing_mask)

    def _each_present(self, x: Array, missing_mask: Tensor) -> Array:
        """By component, the log density of the entries of x that are not missing."""
        return self._each(lambda d, given: d._logpdf_present(*given), (x, missing_mask))

    def _missing_of_chosen(self, key: Array, choice: Array, x: Array, missing_mask: Tensor) -> Array:
        """x with the gaps of each event drawn from the component that is chosen for it."""
        keys = iter(random.split(key, self._count))
        shape = choice.shape + x.shape[x.ndim - self.components[0].support.event_ndim :]

        def for_components(array: Tensor) -> Array:
            whole = jnp.broadcast_to(array, shape)
            return whole if self._listed else jnp.stack([whole] * self._count, self._component_axis)

        filled = self._stacked(lambda d: d._draw_missing(next(keys), for_components(x), for_components(missing_mask)))
        return self._chosen(filled, choice)

    def _draw_chosen(self, key: Array, choice: Array) -> Array:
        """For each event, a draw of the component whose number is in `choice`."""
        keys = iter(random.split(key, self._count))
        batch = choice.shape if self._listed else (*choice.shape, self._count)
        return self._chosen(self._stacked(lambda d: d._draws(next(keys), batch)), choice)

    @staticmethod
    def _chosen(draws: Array, choice: Array) -> Array:
        """Of draws by component, the one that `choice` names for each event."""
        index = choice.reshape(1, *choice.shape, *[1] * (draws.ndim - 1 - choice.ndim))
        return jnp.take_along_axis(draws, index, axis=0, mode="clip")[0]


class Mixture(Choice):
    """Component k with probability `weights[..., k]`.

    Args:
        weights: probabilities that sum to 1 along the last axis.
        components: a list of distributions, or one batched on its last axis.

    Example:
        >>> print(dist.Mixture([0.5, 0.5], dist.Normal([-1, 1], 1)).logpdf(1).round(3))
        -1.485
    """

    def __init__(self, weights: Numbers, components: Distribution | Sequence[Distribution]) -> None:
        self.weights = self._bind("weights", weights, SIMPLEX)
        self._widen("components", self._bind_components("components", components, self.weights.shape[-1]))
        self.event_shape = tuple(self.components[0].event_shape)

    def _sized(self, shape: Shape) -> Distribution:
        components = [d._sized(shape) for d in self.components]
        return self._with(components=components, event_shape=tuple(components[0].event_shape))

    @property
    def support(self) -> Support:  # type: ignore[override]
        return self._union

    @property
    def _has_cdf(self) -> bool:
        return all(d._has_cdf for d in self.components)

    @property
    def _weights(self) -> Array:
        """The weights, with the components on the first axis."""
        return jnp.moveaxis(self.weights, -1, 0)

    def _is_valid(self) -> Mask:
        return super()._is_valid() & self._components_valid()

    def _logpdf(self, value: Value) -> Array:
        shared = self.support

        def logpdf(d: Distribution, value: Value) -> Array:
            # A component with the mixture's own support can skip the check of x, and read the whole `Value`. That
            # fails for a matrix, whose `log_x` has one axis fewer than x and would not line up with the components.
            takes_value = d.support is shared and shared.event_ndim < 2
            return d._logpdf_at(value) if takes_value else d.logpdf(value.x)

        return mix(self._weights, self._each(logpdf, value))

    def _log_joint(self, logs: Array) -> Array:
        """By component, its log weight plus its log density."""
        ndim = max(logs.ndim, self.weights.ndim)
        return leading(log(self._weights), ndim) + leading(logs, ndim)

    def state_probabilities(self, x: Numbers) -> Array:
        """The probability that each x came from each component, on a new last axis."""
        logs = self._each(lambda d, x: d.logpdf(x), as_float(x, "Mixture.state_probabilities: x"))
        return jnp.moveaxis(jax.nn.softmax(self._log_joint(logs), axis=0), 0, -1)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        cdf, sf = self._each(lambda d, x: d._masked_log_cdf_sf(x), x)
        return mix(self._weights, cdf), mix(self._weights, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        choice_key, value_key = random.split(key)
        return self._draw_chosen(value_key, random.categorical(choice_key, jnp.log(self.weights), shape=batch))

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        return self._if_valid(mix(self._weights, self._each_present(x, missing_mask)))

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        choice_key, value_key = random.split(key)
        choice = random.categorical(choice_key, self._log_joint(self._each_present(x, missing_mask)), axis=0)
        return self._missing_of_chosen(value_key, choice, x, missing_mask)

    def _average(self, values: Array) -> Array:
        """The weighted mean over the components. One of weight 0 adds nothing, even if its value is infinite."""
        ndim = 1 + len(self.batch_shape + self.event_shape)
        return times(leading(self._spread(self._weights), ndim), leading(values, ndim)).sum(0)

    def _mean(self) -> Numeric:
        return self._average(self._stacked(lambda d: not_circular(d).mean))

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        parts = self._each(lambda d, arguments: d._partial_mean(*arguments), (low, high, log_divisor))
        ndim = max(parts.ndim, self.weights.ndim)
        return times(leading(self._weights, ndim), leading(parts, ndim)).sum(0)

    def _variance(self) -> Numeric:
        means = leading(self._stacked(lambda d: d.mean), 1 + self.mean.ndim)
        within = self._average(self._stacked(lambda d: d.variance))
        between = self._average((means - self.mean) ** 2)
        return jnp.where(within == np.inf, within, within + between)  # an infinite mean leaves `between` NaN
