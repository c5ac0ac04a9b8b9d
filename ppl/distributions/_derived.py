"""Distributions made from another by sorting, grouping or transforming it, and `Derived`, the base of such wrappers.

An event is one value, such as a number or a vector, and the batch is the shape of the independent events. An atom is a
single point that has a positive probability. The private methods that are overridden here are described in `_base.py`.
"""

import math
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import Numeric, Shape, Tensor, broadcasts_to, is_traced
from ppl._utils.errors import ModelError, brief, whole_number
from ppl.distributions._base import Distribution, Standardised
from ppl.distributions._family import Family
from ppl.distributions._generators import by_rejection
from ppl.distributions._quadrature import expectation
from ppl.distributions._supports import Interval, Mask, Support, Value, circle, ends, equals, on_line
from ppl.distributions._vector_supports import Increasing, Repeated, entry_support
from ppl.special import log_beta
from ppl.special._elementary import times
from ppl.special._incomplete import LogCdfSf


def distribution(value: object, where: str) -> Distribution:
    """Return the value, or raise if it is not a `Distribution` with a support. `where` names it in the error."""
    if not isinstance(value, Distribution):
        called = f"; call it with its parameters: {value.__name__}(…)" if isinstance(value, type) else ""
        raise ModelError(
            f"{where} must be one of ppl.distributions, or a subclass of Distribution, not {brief(value)}{called}"
        )
    if not isinstance(getattr(value, "support", None), Support):
        raise ModelError(f"{where}: {value!r} needs a `support` from ppl.distributions.supports")
    return value


def not_circular(d: Distribution) -> Distribution:
    """Return d, or raise if it is of angles, whose circular moments cannot be averaged or added up."""
    if entry_support(d.support) is circle:
        raise ModelError(f"{d!r} has only a circular mean, which cannot be combined with others; use draws")
    return d


class Derived(Family):
    """A family built on another distribution, `base`, which may be required to be scalar or continuous."""

    _parts: tuple[str, ...] = ("base",)

    def __init__(self, d: Distribution, *, scalar: bool = True, continuous: bool = False) -> None:
        name = type(self).__name__
        self.base = distribution(d, f"{name}: its first argument")
        if scalar and d.support.event_ndim:
            raise ModelError(f"{name} takes a distribution of single numbers, which {d!r} is not")
        if continuous and d._has_atoms:
            raise ModelError(f"{name} takes a continuous distribution, which {d!r} is not")
        if d._has_atoms and not d.support.is_discrete:
            raise ModelError(
                f"{name} cannot take {d!r}, which mixes points and a density; nest the two the other way round, "
                "or write the density with ppl.factor"
            )
        self.batch_shape = tuple(d.batch_shape)

    @property
    def _has_cdf(self) -> bool:
        return super()._has_cdf and self.base._has_cdf

    @property
    def _classes(self) -> int | None:
        return self.base._classes

    @property
    def _is_ordinal(self) -> bool:
        return self.base._is_ordinal

    @property
    def _time_axis(self) -> int | None:
        return self.base._time_axis

    def _is_valid(self) -> Mask:
        return super()._is_valid() & self.base._is_valid()


class Ordered(Derived):
    """`size` draws of the scalar distribution `d`, sorted.

    Args:
        d: a continuous distribution. If it differs by element, along its last axis, the density is theirs on the
            ordered vectors, and is not normalised.
        size: the length of the vector.

    Example:
        >>> print(dist.Ordered(dist.Normal(0, 1), 2).logpdf([0, 1]).round(3))
        -1.645
    """

    def __init__(self, d: Distribution, size: int) -> None:
        super().__init__(d, continuous=True)
        if isinstance(d, Transformed):
            raise ModelError("Ordered cannot take a Transformed; write Transformed(Ordered(d, size), transform)")
        self.event_shape = (whole_number("Ordered: size", size, 1),)
        self._is_alike = self.batch_shape[-1:] in ((), (1,))  # whether every element has the same distribution
        self.batch_shape = self.batch_shape[:-1]
        fits = self._is_alike or d.batch_shape[-1] == size
        self._require(fits, f"{d!r} has shape {d.batch_shape}, but size is {size}")
        for bound in ends(on_line(d.support)):
            if np.shape(bound)[-1:] not in ((), (1,)):
                is_shared = not is_traced(bound) and (bound == bound[..., :1]).all()
                self._require(is_shared, f"the elements of {d!r} must share their bounds")

    @property
    def support(self) -> Support:  # type: ignore[override]
        line = on_line(self.base.support)
        # The elements share their bounds, so those of the first stand for all.
        bounds = [bound[..., :1] if np.ndim(bound) else bound for bound in (line.low, line.high)]
        return Increasing(Interval(*bounds) if any(map(np.ndim, bounds)) else line)

    @property
    def _is_normalised(self) -> bool:
        return self._is_alike and self.base._is_normalised

    def _is_valid(self) -> Mask:
        return jnp.atleast_1d(self.base._is_valid()).all(-1)

    def _logpdf(self, value: Value) -> Array:
        log_permutations = math.lgamma(self.event_shape[0] + 1) if self._is_alike else 0
        return self.base._logpdf_at(value).sum(-1) + log_permutations

    def _draw(self, key: Array, batch: Shape) -> Array:
        def propose(key: Array) -> Array:
            """Independent draws, with NaN for each vector that did not come out in order."""
            draws = self.base._draws(key, batch + self.event_shape)
            return jnp.where((jnp.diff(draws) >= 0).all(-1, keepdims=True), draws, jnp.nan)

        if self._is_alike:
            return jnp.sort(self.base._draws(key, batch + self.event_shape))
        return by_rejection(key, propose, batch + self.event_shape)

    def _mean(self) -> Numeric:
        if not (self._is_alike and self.base._has_cdf):
            return super()._mean()
        size = self.event_shape[0]
        below = np.arange(size)  # for each order statistic, how many draws lie below it
        above = below[::-1]
        log_coefficients = -log_beta(below + 1, above + 1)

        def weighted(x: Array) -> Array:
            """x times the ratio of each order statistic's density to that of one draw."""
            log_cdf, log_sf = self.base._masked_log_cdf_sf(x)
            return x * jnp.exp(log_coefficients + times(below, log_cdf) + times(above, log_sf))

        return expectation(self.base, weighted)


class Independent(Derived):
    """`d`, with its last `ndim` batch axes as one event, so that a whole row can be mixed or zero-inflated.

    Args:
        d: a distribution with at least so many batch axes.
        ndim: how many.

    Example:
        >>> print(dist.Independent(dist.Bernoulli([0.5, 0.2])).logpdf([1, 1]).round(3))
        -2.303
    """

    def __init__(self, d: Distribution, ndim: int = 1) -> None:
        self.base = distribution(d, "Independent: d")
        self._ndim = whole_number("Independent: ndim", ndim, 1)
        batch = tuple(d.batch_shape)
        self._require(
            len(batch) >= ndim, f"{d!r} has the batch shape {batch}; broadcast its parameters to each entry of a row"
        )
        self.batch_shape = batch[:-ndim]
        self.event_shape = batch[-ndim:] + tuple(d.event_shape)

    @property
    def support(self) -> Support:  # type: ignore[override]
        support = self.base.support
        for _ in range(self._ndim):
            support = Repeated(support)
        return support

    @property
    def _has_atoms(self) -> bool:
        return self.base._has_atoms

    @property
    def _atoms(self) -> tuple[Numeric, ...]:
        return self.base._atoms

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-self._ndim, 0))

    def _sized(self, shape: Shape) -> Distribution:
        """A copy whose event axes of length 1 are stretched to fit values of this shape, if the others fit already."""
        event = shape[max(0, len(shape) - len(self.event_shape)) :]
        return self._with(event_shape=event) if broadcasts_to(self.event_shape, event) else self

    def _is_valid(self) -> Mask:
        return jnp.broadcast_to(self.base._is_valid(), self.base.batch_shape).all(self._axes)

    def _logpdf(self, value: Value) -> Array:
        return self.base._logpdf_at(value).sum(self._axes)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.base._draws(key, batch + self.event_shape[: self._ndim])

    def _standardised(self) -> Standardised | None:
        return self.base._standardised()

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        self.base._check_missing(missing_mask)

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        return self.base._logpdf_present(x, missing_mask).sum(self._axes)

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        return self.base._draw_missing(key, x, missing_mask)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        return self.base._logpdf_by_entry(x, missing_mask)

    def _mean(self) -> Numeric:
        return self.base.mean

    def _variance(self) -> Numeric:
        return self.base.variance

    @property
    def probabilities(self) -> Array:
        probabilities = self.base.probabilities
        return jnp.broadcast_to(probabilities, self.batch_shape + self.event_shape + probabilities.shape[-1:])


class Transform(Protocol):
    """A one-to-one map, as a user writes it for `Transformed`."""

    def forward(self, x: Array, /) -> Array: ...

    def inverse(self, y: Array, /) -> Array: ...

    def log_det_jacobian(self, x: Array, /) -> Array: ...


class Image(Support):
    """The set onto which a transform maps another support. It uses that support's unconstrained coordinates."""

    def __init__(self, dist: "Transformed") -> None:
        self.dist = dist
        self.base = dist.base.support
        self.transform = dist.transform
        self.event_ndim = len(dist.event_shape)
        self.description = f"the transform of {self.base.description}"

    def _ends(self) -> tuple[Array, Array]:
        """The lower and the upper bound of a scalar image, whether the transform rises or falls."""

        def image(end: Numeric) -> Array:
            mapped = self.transform.forward(jnp.asarray(end))
            # An infinite end does not move with the transform's parameters, and its slopes would be NaN.
            return lax.stop_gradient(mapped) if equals(end, np.inf) or equals(end, -np.inf) else mapped

        one, other = map(image, ends(self.base))
        return jnp.minimum(one, other), jnp.maximum(one, other)

    @property
    def low(self) -> Array | None:
        return None if self.event_ndim else self._ends()[0]

    @property
    def high(self) -> Array | None:
        return None if self.event_ndim else self._ends()[1]

    def contains(self, x: Tensor) -> Tensor:
        source = self.transform.inverse(jnp.asarray(x))
        is_inside = jnp.isfinite(source).all(self.base._axes) & self.base.contains(source)
        if self.event_ndim:
            return is_inside
        low, high = self._ends()
        return is_inside & ~(x < low) & ~(x > high)  # an end that is NaN rules nothing out

    def interior(self, event_shape: Shape) -> Numeric:
        shape = tuple(self.dist.base.event_shape)
        return self.transform.forward(jnp.zeros(shape) + self.base.interior(shape))

    def unconstrained_shape(self, shape: Shape) -> Shape:
        batch = shape[: len(shape) - self.event_ndim]
        return self.base.unconstrained_shape(batch + tuple(self.dist.base.event_shape))

    def constrain(self, u: Array) -> tuple[Value, Array]:
        source, log_jacobian = self.base.constrain(u)
        value = Value(self.transform.forward(source.x), source=source)
        of_transform = self.dist._log_jacobian(source.x)  # one term for each event; the base may have several
        return value, of_transform + log_jacobian.sum(range(of_transform.ndim, log_jacobian.ndim))

    def unconstrain(self, x: Array) -> Array:
        return self.base.unconstrain(self.transform.inverse(x))


class Transformed(Derived):
    """The distribution of `transform.forward(X)` for X drawn from `d`.

    The transform is one-to-one, and also has `inverse(y)` and `log_det_jacobian(x)`, which is
    log |det forward′(x)|, for each event or for each element. For vectors and matrices all three take any leading
    axes, and `log_det_jacobian` keeps them: that is how its two forms are told apart.

    Args:
        d: a continuous distribution.
        transform: an object with those three methods.

    Example:
        >>> from types import SimpleNamespace
        >>> exp = SimpleNamespace(forward=jnp.exp, inverse=jnp.log, log_det_jacobian=lambda x: x)
        >>> print(dist.Transformed(dist.Normal(0, 2), exp).logpdf(1).round(3))
        -1.612
    """

    _parts = ("base", "transform")

    def __init__(self, d: Distribution, transform: Transform) -> None:
        super().__init__(d, scalar=False, continuous=True)
        for method in ("forward", "inverse", "log_det_jacobian"):
            if not callable(getattr(transform, method, None)):
                raise ModelError(f"Transformed: the transform needs a method `{method}`")
        self.transform = transform
        example = jax.ShapeDtypeStruct(self.batch_shape + tuple(d.event_shape), jnp.result_type(float))
        shape = jax.eval_shape(lambda x: transform.forward(x), example).shape
        split = len(shape) - d.support.event_ndim
        self.batch_shape = shape[:split]
        self.event_shape = shape[split:]
        if d.support.event_ndim:
            self._check_jacobian_shape((1, *self.batch_shape), tuple(d.event_shape))

    def _check_jacobian_shape(self, batch: Shape, event: Shape) -> None:
        """Refuse a `log_det_jacobian` that gives neither one term for each event nor one for each element."""
        example = jax.ShapeDtypeStruct(batch + event, jnp.result_type(float))
        found = jax.eval_shape(lambda x: jnp.asarray(self.transform.log_det_jacobian(x)), example).shape
        if found not in (batch, example.shape):
            raise ModelError(
                f"Transformed: for x of shape {example.shape}, log_det_jacobian must have shape {batch}, one term for "
                f"each event, or {example.shape}, one for each element, but it has {found}; use jnp.broadcast_to"
            )

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Image(self)

    def _log_jacobian(self, x: Array) -> Array:
        """One term for each event, whether the transform gives one for each event or for each element."""
        ndim = self.base.support.event_ndim
        terms = jnp.asarray(self.transform.log_det_jacobian(x))
        if ndim and terms.shape == x.shape:
            return terms.sum(range(-ndim, 0))
        return jnp.broadcast_to(terms, np.broadcast_shapes(terms.shape, x.shape[: x.ndim - ndim]))

    def _logpdf(self, value: Value) -> Array:
        source = value.source if isinstance(value.source, Value) else Value(self.transform.inverse(value.x))
        return self.base._logpdf_at(source) - self._log_jacobian(source.x)

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        source, slope = jax.jvp(self.transform.inverse, (x,), (jnp.ones_like(x),))
        cdf, sf = self.base._masked_log_cdf_sf(source)
        # The reciprocal catches a slope of −0. `signbit` would too, but a TPU cannot cast a float64 to its bits.
        falls = (slope < 0) | (1 / slope < 0)
        return jnp.where(falls, sf, cdf), jnp.where(falls, cdf, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.transform.forward(self.base._draws(key, batch))

    def _mean(self) -> Numeric:
        if self.event_shape or not self._has_cdf:
            return super()._mean()
        return expectation(self.base, self.transform.forward)
