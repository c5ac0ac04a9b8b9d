"""The interface of a distribution: what a user's subclass writes, and what the library asks of any.

An event is one value, such as a number or a vector, and the batch is the shape of the independent events. An atom is a
single point that has a positive probability. A gap is a missing entry of an outcome. A site is a named variable of a
model. An array is traced if it may depend on a model's parameters, so that its values cannot be checked.

A `Standardised` form lets a sampler un-centre a prior, which is to sample its noise in place of its value. A
`Reduction` lets a likelihood of many rows be added up with less work.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._utils.arrays import Numbers, Numeric, PyTree, Shape, Tensor, as_float, is_traced
from ppl._utils.errors import ModelError, at, first
from ppl.distributions._quadrature import partial_mean
from ppl.distributions._supports import Mask, Support, Value
from ppl.distributions._tails import quantile
from ppl.special import log1mexp
from ppl.special._incomplete import LogCdfSf


class Scaled(NamedTuple):
    """A distribution whose unconstrained coordinates are `loc + scale × noise`, which lets a sampler un-centre it."""

    loc: Tensor
    scale: Tensor
    noise: "Distribution"


class ScaledSteps(NamedTuple):
    """A walk from `start`, whose steps are `loc + scale × noise`."""

    loc: Tensor
    scale: Tensor
    noise: "Distribution"
    start: Array


class ScaledVectors(NamedTuple):
    """Vectors `loc + scale @ noise`, where `scale` is a Cholesky factor."""

    loc: Array
    scale: Array
    noise: "Distribution"


class ScaledInnovations(NamedTuple):
    """An autoregression about `loc`, whose innovations are `scale × noise`. It has `coefficients` for each time."""

    loc: Array
    scale: Array
    noise: "Distribution"
    coefficients: Array


Standardised = Scaled | ScaledSteps | ScaledVectors | ScaledInnovations


class Sufficient(NamedTuple):
    """Rows that share `arguments` have the total log density `log_density(*arguments, *sums of their statistics)`.

    If `exposure` is set, each row may also have a known factor of its own on the first argument. With "rate" the factor
    multiplies the argument, and with "log" its log is added. `statistics(factor)` returns, by row, the constant part of
    the log density and then each statistic.
    """

    arguments: tuple[Any, ...]  # arrays, or their variables once they are in a graph
    statistics: Callable[[Numeric], tuple[Any, ...]]
    log_density: Callable[..., Array]
    exposure: str | None = None
    cost: float = 1  # of one call of `log_density`, in units of one row's density


class Squares(NamedTuple):
    """The log density is that of `Normal(*arguments)` at a response, plus a constant.

    `response()` returns the response and the constant: for a log-normal outcome y, they are log y and −log y.
    """

    arguments: tuple[Any, Any]
    response: Callable[[], tuple[np.ndarray, Any]]


class Canonical(NamedTuple):
    """The log density is `successes` × η − `trials` × A(η) + `constant()`, where A is exp or log(1 + exp).

    A is the latter if `is_logistic`. η is the first argument, or its "log" or "logit" if there is a `link`. A second
    argument is a dispersion r: r is added to the trials, and log r is subtracted from η. The terms that this formula
    then lacks come from the first `others` items in the family's list of reductions.
    """

    arguments: tuple[Any, ...]
    link: str | None
    is_logistic: bool
    successes: np.ndarray
    trials: Any
    constant: Callable[[], Any]
    others: int = 0


Reduction = Sufficient | Squares | Canonical


def check_terms(dist: "Distribution", terms: Array, events: Shape) -> Array:
    """Return the terms of a log density, or raise if their shape is not `events`, one term for each event."""
    if jnp.shape(terms) != events:
        raise ModelError(
            f"the logpdf of {dist!r} has shape {jnp.shape(terms)}, but its site has {events} events; "
            "return one term for each, and set batch_shape and event_shape"
        )
    return terms


def _are_same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))


class RemembersCall:
    """An object that keeps the arguments it was made with, outside `vars`, which hold a distribution's parameters."""

    __slots__ = ("__dict__", "__weakref__", "_call")
    _call: tuple[tuple[object, ...], dict[str, object]]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        made = super().__new__(cls)
        object.__setattr__(made, "_call", (arguments, keywords))  # a subclass may be frozen
        return made


class Distribution(RemembersCall):
    """A probability distribution. To add your own, subclass this with a `support` and a `logpdf`.

    Set `batch_shape` and `event_shape` if they are not `()`. Write `sample` for the predictive functions,
    and `logcdf` (with `logsf`, for an accurate upper tail) for `Truncated` and `Censored`.

    Example:
        >>> class Ramp(dist.Distribution):
        ...     support = dist.supports.interval(0, 1)
        ...     def logpdf(self, x):
        ...         return jnp.log(2 * x)
        >>> print(ppl.model(lambda: ppl.param("x", Ramp()))().logp({"x": 0.5}))
        0.0
    """

    support: Support
    batch_shape: Shape = ()
    event_shape: Shape = ()

    def __init__(self) -> None:
        """Take no arguments. `RemembersCall.__new__` accepts any, so without this stray ones would go unnoticed."""

    def logpdf(self, x: Numbers) -> Array:
        """The log density, or log probability, of each event in x.

        Args:
            x: values, which broadcast against the batch.

        Returns:
            One term for each event; −inf outside the support.

        Example:
            >>> print(dist.Exponential(1).logpdf([2, -1]))
            [ -2. -inf]
        """
        raise self._lacks("logpdf method")

    def logcdf(self, x: Numbers) -> Array:
        """log P(X ≤ x).

        Args:
            x: values, which broadcast against the batch.

        Returns:
            An array of the broadcast shape.

        Example:
            >>> print(round(float(dist.Normal(0, 1).logcdf(0)), 3))
            -0.693
        """
        raise self._lacks("logcdf")

    def logsf(self, x: Numbers) -> Array:
        """log P(X > x).

        Args:
            x: values, which broadcast against the batch.

        Returns:
            An array of the broadcast shape, accurate far into the tail.

        Example:
            >>> print(dist.Exponential(1).logsf(800))
            -800.0
        """
        return log1mexp(self.logcdf(x))

    def icdf(self, p: Numbers) -> Array:
        """The quantile: the least x at which P(X ≤ x) reaches p. It can be differentiated.

        Args:
            p: probabilities, which broadcast against the batch.

        Returns:
            Floats of the broadcast shape. At 0 and 1 they are the ends of the support.

        Example:
            >>> print(dist.Normal(0, 1).icdf([0.5, 0.975]).round(2))
            [0.   1.96]
        """
        where = f"{type(self).__name__}.icdf: p"
        probabilities = as_float(p, where)
        if not self._has_cdf:
            raise self._lacks("logcdf, and so no icdf")
        is_outside = (probabilities < 0) | (probabilities > 1)
        if not is_traced(is_outside) and is_outside.any():
            index = first(is_outside)
            raise ModelError(f"{where} must be from 0 to 1, but it is {probabilities[index]}{at(index)}")
        return self._quantile(jnp.asarray(probabilities))

    def _quantile(self, p: Array) -> Array:
        """`icdf` without its checks, and NaN where the parameters are not allowed."""
        x = quantile(self, p)
        for atom in self._atoms:
            x = jnp.where(x == atom, atom, x)  # so that it has the atom's derivatives
        return jnp.where(self._is_valid(), x, np.nan)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draws of shape `shape + batch_shape + event_shape`.

        Args:
            key: a JAX random key.
            shape: how many independent draws of the batch.

        Returns:
            Floats, or integers if the support is discrete.

        Example:
            >>> dist.Normal([0, 1], 1).sample(jax.random.key(0), (3,)).shape
            (3, 2)
        """
        raise self._lacks("sample method, so it cannot be simulated")

    @property
    def mean(self) -> Array:
        """The mean of each element, in the shape of one draw. It can be differentiated.

        Where there is none it raises `ModelError`, or is NaN if that depends on a model's parameters.

        Example:
            >>> print(dist.Gamma(3, 2).mean)
            1.5
        """
        mean = self._for_each_element(self._mean())
        if not is_traced(mean) and jnp.isnan(mean).any():
            raise ModelError(
                f"{self!r} has no mean{at(first(jnp.isnan(mean)))}, or none that quadrature can find, as when its "
                "tails are too heavy; use its median, icdf(0.5), or its draws"
            )
        return mean

    def _for_each_element(self, moment: Numeric) -> Array:
        """A moment as floats in the shape of one draw, with NaN where the parameters are not allowed."""
        whole = jnp.broadcast_to(moment, (*self.batch_shape, *self.event_shape)).astype(float)
        return jnp.where(jnp.expand_dims(self._is_valid(), self.support._axes), whole, jnp.nan)

    def _mean(self) -> Numeric:
        """The mean wherever `_is_valid`, in any shape that broadcasts to that of a draw."""
        if self.support.event_ndim or not self._has_cdf or not self._is_normalised:
            raise self._lacks("mean that can be worked out; use its draws, or subclass it with a property `mean`")
        return Distribution._partial_mean(self, -np.inf, np.inf, 0.0)

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        """E[X; low ≤ X ≤ high] / exp(log_divisor). Dividing here keeps a window far in a tail from underflowing."""
        return partial_mean(self, low, high, log_divisor)

    @property
    def probabilities(self) -> Array:
        """The probability of each class of a categorical or ordinal outcome, on a new last axis.

        Example:
            >>> print(dist.OrderedLogistic(0, [0]).probabilities)
            [0.5 0.5]
        """
        if self._classes is None or self.support.event_ndim:
            raise self._lacks("classes, and so no probabilities of them; use its mean")
        classes = np.arange(self._classes).reshape(-1, *[1] * len(self.batch_shape))
        probabilities = jnp.where(self._is_valid(), jnp.exp(self.logpdf(classes)), jnp.nan)
        return jnp.moveaxis(probabilities, 0, -1)

    @property
    def variance(self) -> Array:
        """The variance of each element.

        Example:
            >>> print(dist.Gamma(3, 2).variance)
            0.75
        """
        return self._for_each_element(self._variance())

    def _variance(self) -> Numeric:
        raise self._lacks("variance in closed form")

    def __repr__(self) -> str:
        return type(self).__name__

    def _text(self, show_array: Callable[[Tensor], str]) -> str:
        """The `repr`. A built-in family overrides this to write each of its array arguments with `show_array`."""
        return repr(self)

    def _rebuilt(self, change: Callable[[PyTree], PyTree]) -> "Distribution":
        """Call the constructor again, with `change` applied to each argument and to those of nested distributions.

        If `change` returns every argument untouched, the result is this same object.
        """

        def changed(value: PyTree) -> PyTree:
            if isinstance(value, Distribution):
                return value._rebuilt(change)
            if isinstance(value, list | tuple) and value and isinstance(value[0], Distribution):
                parts = [changed(part) for part in value]
                return value if _are_same(parts, value) else parts
            return change(value)

        arguments, keywords = getattr(self, "_call", ((), {}))
        new_arguments = [changed(value) for value in arguments]
        new_keywords = {name: changed(value) for name, value in keywords.items()}
        if _are_same(new_arguments, arguments) and _are_same(new_keywords.values(), keywords.values()):
            return self
        return type(self)(*new_arguments, **new_keywords)

    def _lacks(self, what: str) -> ModelError:
        return ModelError(f"{type(self).__name__} has no {what}")

    @property
    def _has_cdf(self) -> bool:
        return type(self).logcdf is not Distribution.logcdf

    @property
    def _has_atoms(self) -> bool:
        """Whether single points have positive probability, so that no gradient can move through the distribution."""
        return self.support.is_discrete

    @property
    def _atoms(self) -> tuple[Numeric, ...]:
        """Where the atoms are, for a distribution that also has a density. Each broadcasts against a draw."""
        return ()

    @property
    def _classes(self) -> int | None:
        """The number of classes, if the values are classes that count from 0."""
        return None

    @property
    def _is_ordinal(self) -> bool:
        """Whether the order of those classes matters."""
        return False

    @property
    def _time_axis(self) -> int | None:
        """The axis of a series that is time, counted from the end."""
        return None

    @property
    def _is_normalised(self) -> bool:
        """Whether the density integrates to 1. A user's own density is assumed to."""
        return True

    def _is_valid(self) -> Mask:
        """Whether the parameters are allowed, for each element of the batch."""
        return True

    def _logpdf_at(self, value: Value) -> Array:
        """`logpdf` of a point within the support, wherever `_is_valid`."""
        return self.logpdf(value.x)

    def _masked_log_cdf_sf(self, x: Array) -> LogCdfSf:
        """`logcdf` and `logsf` together, at any x."""
        return self.logcdf(x), self.logsf(x)

    def _draws(self, key: Array, batch: Shape) -> Array:
        """Independent draws, as floats, for a batch that `batch_shape` broadcasts to."""
        padded_batch = (1,) * (len(batch) - len(self.batch_shape)) + tuple(self.batch_shape)
        # `sample` puts its copies first. They are moved to the axes along which the batch is broadcast.
        broadcast_axes = [axis for axis, size in enumerate(padded_batch) if size == 1]
        copies = tuple(batch[axis] for axis in broadcast_axes)
        draws = jnp.asarray(self.sample(key, copies), dtype=float)
        other_sizes = tuple(size for size in padded_batch if size != 1)
        event = draws.shape[len(copies) + len(self.batch_shape) :]
        return jnp.moveaxis(draws.reshape(copies + other_sizes + event), range(len(copies)), broadcast_axes)

    def _log_p_zero(self) -> Array:
        """log P(X = 0) of a count, or of a row of counts that is 0 throughout."""
        sized = self._sized(())  # which refuses a series whose length is unknown
        return self.logpdf(np.zeros(sized.event_shape))

    def _draw_nonzero(self, key: Array, batch: Shape) -> Array | None:
        """Draws of a count given that it is not 0, or None if the family has no quicker way than rejection."""
        return None

    def _replicates(self, key: Array, batch: Shape, data: np.ndarray) -> Array:
        """New draws of an outcome that was observed as `data`. Only an improper distribution reads the data."""
        return self._draws(key, batch)

    # Gaps. `missing_mask` has the shape of x and flags its missing entries, at which x holds a harmless placeholder.

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Raise if an event is missing in part. A family whose next three methods handle that overrides this."""
        partial = missing_mask & ~missing_mask.all(self.support._axes, keepdims=True)
        if partial.any():
            raise ModelError(
                f"the value{at(first(partial))} is missing, but {self!r} ties it to its neighbours, so it cannot be "
                "left out alone; drop the whole vector, or fill the gap with a ppl.param"
            )

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        """The log density of the entries that are present, event by event. A wholly missing event gives 0."""
        return jnp.where(missing_mask.any(self.support._axes), 0, self.logpdf(x))

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        """x with its gaps drawn, given the entries that are present."""
        return jnp.where(missing_mask, self._draws(key, x.shape[: x.ndim - self.support.event_ndim]), x)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        """The log density of each present entry given the others. By default events are not split into entries."""
        return self._logpdf_present(x, missing_mask)

    def _sized(self, shape: Shape) -> "Distribution":
        """This distribution, or a copy fitted to values of this shape if it takes its length from its data."""
        return self

    def _reduction(self, y: np.ndarray) -> list[Reduction]:
        """Forms of the log density of the outcomes y that are quicker to sum over many rows, if there are any.

        The `Sufficient` items add up to the log density. A `Squares` or a `Canonical` is another way to write it.
        """
        return []

    def _standardised(self) -> Standardised | None:
        """This distribution as a location, a scale and noise, if it has such a form."""
        return None
