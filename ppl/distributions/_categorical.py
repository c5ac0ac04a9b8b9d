"""Distributions over categories, which count from 0."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape, namespace
from ppl.distributions import _generators as generators
from ppl.distributions._base import Reduction, Sufficient
from ppl.distributions._family import COUNT, REAL, SIMPLEX, Family, ParameterRange
from ppl.distributions._real import LocationScale, Logistic, Normal
from ppl.distributions._supports import Integers, Support, Value
from ppl.distributions._vector_supports import Partition, ordered
from ppl.special import logsumexp
from ppl.special._elementary import log, log_sigmoid_between, odds_of, times
from ppl.special._incomplete import LogCdfSf
from ppl.special._normal import log_ndtr_between
from ppl.special._saddle import poisson_term

_MAX_COUNTED = 32  # classes. A table of counts has a column for each, so with more it is too wide to save work
LOGITS = ParameterRange("below infinity, with at least one finite entry", lambda x: namespace(x).isfinite(x.max(-1)), 1)
CUTPOINTS = ParameterRange("increasing", ordered.contains, 1)


def pick(table: Array, index: Array) -> Array:
    """`table[..., index]`, with the leading axes of the table broadcast against the index."""
    index = index.astype(np.int32)
    if table.ndim == 1:
        return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    batch = np.broadcast_shapes(table.shape[:-1], index.shape)
    table = table.reshape((1,) * (len(batch) + 1 - table.ndim) + table.shape)
    return jnp.take_along_axis(table, jnp.broadcast_to(index, batch)[..., None], axis=-1, mode="clip")[..., 0]


def _pick_computed(table: Array, index: Array) -> Array:
    """`pick`, for a table that takes work to make. Left alone, XLA would do that work again for each row."""
    return pick(lax.optimization_barrier(table) if table.ndim == 1 else table, index)


class _Probabilities(Family):
    """A family with a vector of probabilities, given as `p` or as `logit`: its log, up to a constant."""

    def _bind_probabilities(self, p: Numbers | None, logit: Numbers | None) -> None:
        self.p, self.logit = self._bind_one_of(p=(p, SIMPLEX), logit=(logit, LOGITS))
        self._size = (self.logit if self.p is None else self.p).shape[-1]

    @property
    def _log_p(self) -> Array:
        return self.logit - logsumexp(self.logit, -1)[..., None] if self.p is None else log(self.p)


class _Categories(Family):
    """One of `_size` categories, whose moments follow from the table `_log_p`."""

    _size: int

    @property
    def _log_p(self) -> Array:
        """The log probability of each category, on the last axis."""
        categories = np.arange(self._size).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.moveaxis(self.logpdf(categories), 0, -1)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Integers(0, self._size - 1)

    @property
    def _classes(self) -> int:
        return self._size

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        """Rows that share their parameters need only a count of each class. With too many classes there is no gain."""
        arguments = {name: getattr(self, name) for name, _ in self._ranges}

        def log_density(*given: Array) -> Array:
            *parameters, counts = given
            family = type(self)(**dict(zip(arguments, parameters, strict=True)))
            return family._if_valid(times(counts, family._log_p).sum(-1))

        def statistics(_: Numeric) -> tuple[Numeric, ...]:
            """A constant term of 0, and each row's class as a one-hot vector."""
            return 0.0, y[..., None] == np.arange(self._size)

        counted = Sufficient(tuple(arguments.values()), statistics, log_density, cost=self._size / 2)
        return [counted] if self._size <= _MAX_COUNTED else []

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        """E[X; low ≤ X ≤ high] / exp(log_divisor)."""
        classes = np.arange(self._size)
        is_inside = (classes >= jnp.expand_dims(low, -1)) & (classes <= jnp.expand_dims(high, -1))
        log_shares = jnp.where(is_inside, self._log_p - jnp.expand_dims(log_divisor, -1), -jnp.inf)
        return jnp.sum(jnp.exp(log_shares) * classes, -1)

    def _mean(self) -> Numeric:
        return jnp.sum(jnp.exp(self._log_p) * np.arange(self._size), -1)

    def _variance(self) -> Numeric:
        return jnp.sum(jnp.exp(self._log_p) * (np.arange(self._size) - self.mean[..., None]) ** 2, -1)


class Categorical(_Probabilities, _Categories):
    """Category k with probability `p[k]`, or softmax(`logit`)[k].

    Args:
        p: probabilities that sum to 1 along the last axis.
        logit: their logs up to a constant, in place of `p`.

    Example:
        >>> print(dist.Categorical([0.2, 0.8]).logpdf(1).round(3))
        -0.223
    """

    def __init__(self, p: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        self._bind_probabilities(p, logit)

    def _logpdf(self, value: Value) -> Array:
        return _pick_computed(self._log_p, value.x)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        def log_mass(is_chosen: Array) -> Array:
            if self.p is None:
                return logsumexp(jnp.where(is_chosen, self._log_p, -jnp.inf), -1)
            return log(jnp.sum(is_chosen * self.p, -1))

        is_below = x[..., None] >= np.arange(self._size)
        return log_mass(is_below) + 0 * x, log_mass(~is_below) + 0 * x  # so that a NaN in x carries through

    def _draw(self, key: Array, batch: Shape) -> Array:
        log_p = self._log_p
        return jnp.where(jnp.isnan(log_p).any(-1), jnp.nan, random.categorical(key, log_p, shape=batch))


class Multinomial(_Probabilities):
    """How many of `n` draws from `Categorical` fall in each category.

    Args:
        n: a whole number.
        p: probabilities that sum to 1 along the last axis.
        logit: their logs up to a constant, in place of `p`.

    Example:
        >>> print(round(float(dist.Multinomial(3, [0.2, 0.8]).logpdf([1, 2])), 3))
        -0.957
    """

    def __init__(self, n: Numbers, p: Numbers | None = None, *, logit: Numbers | None = None) -> None:
        self.n = self._bind("n", n, COUNT)
        self._bind_probabilities(p, logit)
        self.event_shape = (self._size,)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Partition(self.n)

    def _logpdf(self, value: Value) -> Array:
        # The counts are independent Poisson ones with means n p, given that their total is n. The means always sum to
        # n, so their own gradients would cancel, and only their logs need pass any.
        n = self.n[..., None]
        log_p = self._log_p
        mean = lax.stop_gradient(n * (jnp.exp(log_p) if self.p is None else self.p))
        return poisson_term(value.x, mean, log(n) + log_p).sum(-1) - poisson_term(self.n, self.n, log(self.n))

    def _draw(self, key: Array, batch: Shape) -> Array:
        def draw_category(remaining: Array, category: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            """Draw how many of the remaining trials fall in this category and not in a later one."""
            key, p, p_later = category
            total = jnp.where(p + p_later > 0, p + p_later, 1)
            count = generators.binomial(key, remaining, p / total, p_later / total)
            return remaining - count, count

        p = jnp.moveaxis(jnp.exp(self._log_p), -1, 0)
        p_later = jnp.concatenate([lax.cumsum(p[1:], reverse=True), jnp.zeros_like(p[:1])])
        categories = (random.split(key, self._size), p, p_later)
        _, counts = lax.scan(draw_category, jnp.broadcast_to(self.n, batch), categories)
        return jnp.moveaxis(counts, 0, -1)

    def _mean(self) -> Numeric:
        return self.n[..., None] * jnp.exp(self._log_p)

    def _variance(self) -> Numeric:
        return self._mean() * -jnp.expm1(self._log_p)


class _Ordinal(_Categories):
    """The number of `cutpoints` that lie below `eta` plus symmetric noise."""

    _is_ordinal = True
    _noise_family: type[LocationScale]

    def __init__(self, eta: Numbers, cutpoints: Numbers) -> None:
        self.eta = self._bind("eta", eta, REAL)
        self.cutpoints = self._bind("cutpoints", cutpoints, CUTPOINTS)
        self._size = self.cutpoints.shape[-1] + 1

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        cutpoint = pick(self.cutpoints, x) + 0 * x  # so that a NaN in x carries through
        return self._noise_family(0, 1)._standard_log_cdf_sf(cutpoint - self.eta)

    def _draw(self, key: Array, batch: Shape) -> Array:
        latent = self.eta + self._noise_family(0, 1)._standard_draw(key, batch)
        return jnp.where(jnp.isnan(latent), jnp.nan, jnp.sum(self.cutpoints < latent[..., None], -1))

    @property
    def _edges(self) -> tuple[Array, Array]:
        """The cutpoint below each class, and the one above it."""
        infinity = jnp.full((*self.cutpoints.shape[:-1], 1), np.inf)
        return jnp.concatenate([-infinity, self.cutpoints], -1), jnp.concatenate([self.cutpoints, infinity], -1)

    def _noise_bounds(self, x: Array) -> list[Array]:
        """The least and the greatest noise that give class x."""
        return [_pick_computed(edge, x) - self.eta for edge in self._edges]


class OrderedLogistic(_Ordinal):
    """P(X ≤ k) = logistic(cutpoints[k] − eta).

    Args:
        eta: the linear predictor.
        cutpoints: increasing along the last axis; there is one class more.

    Example:
        >>> print(dist.OrderedLogistic(0, [-1, 1]).logpdf(1).round(3))
        -0.772
    """

    _noise_family = Logistic

    def _logpdf(self, value: Value) -> Array:
        below, above = self._edges
        lowest, highest = self._noise_bounds(value.x)
        odds = _pick_computed(odds_of(below - above), value.x)  # free of eta, so worked out once for each class
        return log_sigmoid_between(lowest, highest, odds)


class OrderedProbit(_Ordinal):
    """P(X ≤ k) = Φ(cutpoints[k] − eta).

    Args:
        eta: the linear predictor.
        cutpoints: increasing along the last axis; there is one class more.

    Example:
        >>> print(dist.OrderedProbit(0, [-1, 1]).logpdf(1).round(3))
        -0.382
    """

    _noise_family = Normal

    def _logpdf(self, value: Value) -> Array:
        return log_ndtr_between(*self._noise_bounds(value.x))
