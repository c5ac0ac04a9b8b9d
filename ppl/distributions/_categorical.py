"""Distributions over categories, which count from 0."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape
from ppl.distributions import _generators as generators
from ppl.distributions._base import Reduction, Sufficient
from ppl.distributions._family import COUNT, REAL, SIMPLEX, Domain, Family
from ppl.distributions._supports import Integers, Support, Value
from ppl.distributions._vector_supports import Partition, ordered
from ppl.special import log1mexp, log_ndtr, logsumexp
from ppl.special._elementary import log, log_diff_exp, log_sigmoid, times
from ppl.special._gamma import factorial_gap
from ppl.special._incomplete import LogCdfSf
from ppl.special._saddle import poisson_term

_MAX_COUNTED = 32  # classes, in a table of counts
LOGITS = Domain("below infinity, with at least one finite entry", lambda x: abs(x.max(-1)) < np.inf, 1)
CUTPOINTS = Domain("increasing", ordered.contains, 1)


def pick(table: Array, index: Array) -> Array:
    """`table[..., index]`, with the leading axes of the table broadcast against the index."""
    if table.ndim == 1:
        return jnp.asarray(table).at[index.astype(int)].get(mode="clip", wrap_negative_indices=False)
    batch = np.broadcast_shapes(table.shape[:-1], index.shape)
    table = table.reshape((1,) * (len(batch) + 1 - table.ndim) + table.shape)
    index = jnp.broadcast_to(index, batch).astype(int)[..., None]
    return jnp.take_along_axis(table, index, axis=-1, mode="clip")[..., 0]


class _Probabilities(Family):
    """A family with a vector of probabilities, given as `p` or as `logit`: its log, up to a constant."""

    p: Any
    logit: Any

    def _bind_probabilities(self, p: Any, logit: Any) -> None:
        by_logit = self._one_of(p=p, logit=logit) == "logit"
        self.p = None if by_logit else self._bind("p", p, SIMPLEX)
        self.logit = self._bind("logit", logit, LOGITS) if by_logit else None
        vector: Any = self.logit if by_logit else self.p
        self._size = vector.shape[-1]

    @property
    def _log_p(self) -> Array:
        return self.logit - logsumexp(self.logit, -1)[..., None] if self.p is None else log(self.p)


class _Categories(Family):
    """One of `_size` categories, whose moments and draws follow from the table `_log_p`."""

    _size: int

    @property
    def _log_p(self) -> Array:
        each = np.arange(self._size).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.moveaxis(self.logpdf(each), 0, -1)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Integers(0, self._size - 1)

    @property
    def _classes(self) -> int:
        return self._size

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        def log_density(*given: Array) -> Array:
            own = type(self)(**dict(zip(arguments, given, strict=False)))
            return own._if_valid(times(given[-1], own._log_p).sum(-1))

        def statistics(_: Any) -> tuple[Any, ...]:
            return 0.0, y[..., None] == np.arange(self._size)

        arguments = {name: getattr(self, name) for name, _ in self._domains}
        counted = Sufficient(tuple(arguments.values()), statistics, log_density, cost=self._size / 2)
        return [counted] if self._size <= _MAX_COUNTED else []

    def _draw(self, key: Array, batch: Shape) -> Array:
        log_p = self._log_p
        return jnp.where(jnp.isnan(log_p).any(-1), jnp.nan, random.categorical(key, log_p, shape=batch))

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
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
        return pick(self._log_p, value.x)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        def log_mass(chosen: Any) -> Array:
            if self.p is None:
                return logsumexp(jnp.where(chosen, self._log_p, -jnp.inf), -1)
            return log(jnp.sum(chosen * self.p, -1))

        below = np.arange(self._size) <= x[..., None]
        return log_mass(below), log_mass(~below)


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
        # Independent Poisson counts, given their total. Their means sum to n, so only the logs pass gradients.
        n, log_p = self.n[..., None], self._log_p
        mean = lax.stop_gradient(n * (jnp.exp(log_p) if self.p is None else self.p))
        return poisson_term(value.x, mean, log(n) + log_p).sum(-1) + factorial_gap(self.n)

    def _draw(self, key: Array, batch: Shape) -> Array:
        def take(left: Array, category: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            key, own, rest = category
            total = jnp.where(own + rest > 0, own + rest, 1)
            count = generators.binomial(key, left, own / total, rest / total)
            return left - count, count

        p = jnp.moveaxis(jnp.exp(self._log_p), -1, 0)
        later = jnp.concatenate([lax.cumsum(p[1:], reverse=True), jnp.zeros_like(p[:1])])
        counts = lax.scan(take, jnp.broadcast_to(self.n, batch), (random.split(key, self._size), p, later))[1]
        return jnp.moveaxis(counts, 0, -1)

    def _mean(self) -> Numeric:
        return self.n[..., None] * jnp.exp(self._log_p)

    def _variance(self) -> Numeric:
        return self._mean() * -jnp.expm1(self._log_p)


class _Ordinal(_Categories):
    """The number of `cutpoints` that lie below `eta` plus symmetric noise."""

    _is_ordinal = True

    def __init__(self, eta: Numbers, cutpoints: Numbers) -> None:
        self.eta = self._bind("eta", eta, REAL)
        self.cutpoints = self._bind("cutpoints", cutpoints, CUTPOINTS)
        self._size = self.cutpoints.shape[-1] + 1

    def _log_noise_cdf(self, z: Array) -> Array:
        raise NotImplementedError

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        z = pick(self.cutpoints, x) - self.eta
        return self._log_noise_cdf(z), self._log_noise_cdf(-z)

    def _edges(self, x: Array) -> tuple[Array, Array]:
        """The cutpoints below and above category x."""
        low = jnp.where(x == 0, -jnp.inf, pick(self.cutpoints, jnp.maximum(x - 1, 0)))
        return low, jnp.where(x == self._size - 1, jnp.inf, pick(self.cutpoints, x))


class OrderedLogistic(_Ordinal):
    """P(X ≤ k) = logistic(cutpoints[k] − eta).

    Args:
        eta: the linear predictor.
        cutpoints: increasing along the last axis; there is one class more.

    Example:
        >>> print(dist.OrderedLogistic(0, [-1, 1]).logpdf(1).round(3))
        -0.772
    """

    def _log_noise_cdf(self, z: Array) -> Array:
        return log_sigmoid(z)

    def _logpdf(self, value: Value) -> Array:
        low, high = self._edges(value.x)
        return log_sigmoid(high - self.eta) + log_sigmoid(self.eta - low) + log1mexp(low - high)


class OrderedProbit(_Ordinal):
    """P(X ≤ k) = Φ(cutpoints[k] − eta).

    Args:
        eta: the linear predictor.
        cutpoints: increasing along the last axis; there is one class more.

    Example:
        >>> print(dist.OrderedProbit(0, [-1, 1]).logpdf(1).round(3))
        -0.382
    """

    def _log_noise_cdf(self, z: Array) -> Array:
        return log_ndtr(z)

    def _logpdf(self, value: Value) -> Array:
        low, high = (edge - self.eta for edge in self._edges(value.x))
        mirror = low > 0
        return log_diff_exp(*log_ndtr(jnp.where(mirror, jnp.stack([-low, -high]), jnp.stack([high, low]))))
