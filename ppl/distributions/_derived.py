"""Distributions made from one other by sorting or transforming it, and the base of every combinator."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._arrays import Shape
from ppl._errors import ModelError, brief, whole_number
from ppl.distributions._base import Distribution
from ppl.distributions._family import Family
from ppl.distributions._supports import Support, Value, ends, on_line
from ppl.distributions._vector_supports import Increasing
from ppl.special._incomplete import Tails


def distribution(value: Any, where: str) -> Distribution:
    """The value, once it is known to be a usable distribution."""
    if not isinstance(value, Distribution):
        called = f"; call it with its parameters: {value.__name__}(…)" if isinstance(value, type) else ""
        raise ModelError(
            f"{where} must be one of ppl.distributions, or a subclass of Distribution, not {brief(value)}{called}"
        )
    if not isinstance(getattr(value, "support", None), Support):
        raise ModelError(f"{where}: {value!r} needs a `support` from ppl.distributions.supports")
    return value


class Derived(Family):
    """A family built on another distribution, `base`."""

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
    def _has_tails(self) -> bool:
        return super()._has_tails and self.base._has_tails

    @property
    def _classes(self) -> int | None:
        return self.base._classes

    @property
    def _ties(self) -> tuple[Any, ...] | None:
        return self.base._ties

    def _is_valid(self) -> Any:
        return super()._is_valid() & self.base._is_valid()


class Ordered(Derived):
    """`size` draws of the scalar distribution `d`, sorted.

    Args:
        d: a continuous distribution, the same for every element.
        size: the length of the vector.

    Example:
        >>> print(dist.Ordered(dist.Normal(0, 1), 2).logpdf([0, 1]).round(3))
        -1.645
    """

    def __init__(self, d: Distribution, size: int) -> None:
        super().__init__(d, continuous=True)
        if self.batch_shape:
            raise ModelError(
                f"Ordered: {d!r} has shape {self.batch_shape}, but every element must share one distribution; "
                "for a prior on each, use Ordered(Flat(), size) and add their logpdf with ppl.factor"
            )
        if isinstance(d, Transformed):
            raise ModelError("Ordered cannot take a Transformed; write Transformed(Ordered(d, size), transform)")
        self.event_shape = (whole_number("Ordered: size", size, 1),)

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Increasing(on_line(self.base.support))

    def _logpdf(self, value: Value) -> Array:
        return self.base._logpdf_at(value).sum(-1) + math.lgamma(self.event_shape[0] + 1)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return jnp.sort(self.base._draws(key, batch + self.event_shape))


class Transform(Protocol):
    def forward(self, x: Array, /) -> Array: ...

    def inverse(self, y: Array, /) -> Array: ...

    def log_det_jacobian(self, x: Array, /) -> Array: ...


class Image(Support):
    """Where a transform sends another support. It is reached through that support's own coordinates."""

    def __init__(self, dist: "Transformed") -> None:
        self.dist, self.base, self.transform = dist, dist.base.support, dist.transform
        self.event_ndim = len(dist.event_shape)
        self.description = f"the transform of {self.base.description}"

    def _ends(self) -> tuple[Array, Array]:
        # Infinite ends do not move with the transform's parameters, and their slopes would be NaN.
        images = [self.transform.forward(jnp.asarray(end)) for end in ends(self.base)]
        bounds = self.base.low, self.base.high
        a, b = (lax.stop_gradient(y) if bound is None else y for y, bound in zip(images, bounds, strict=True))
        return jnp.minimum(a, b), jnp.maximum(a, b)

    @property
    def low(self) -> Any:
        return None if self.event_ndim else self._ends()[0]

    @property
    def high(self) -> Any:
        return None if self.event_ndim else self._ends()[1]

    def contains(self, x: Any) -> Any:
        source = self.transform.inverse(jnp.asarray(x))
        inside = self.base.contains(source) & jnp.isfinite(source).all(range(-self.base.event_ndim, 0))
        return inside if self.event_ndim else inside & ~(x < self.low) & ~(x > self.high)

    def interior(self, event_shape: Shape) -> Any:
        shape = tuple(self.dist.base.event_shape)
        return self.transform.forward(self.base.interior(shape) + jnp.zeros(shape))

    def free_shape(self, shape: Shape) -> Shape:
        return self.base.free_shape(shape[: len(shape) - self.event_ndim] + tuple(self.dist.base.event_shape))

    def constrain(self, u: Array) -> tuple[Value, Array]:
        source, log_jacobian = self.base.constrain(u)
        value = Value(self.transform.forward(source.x), source=source)
        return value, log_jacobian.sum() + self.dist._log_jacobian(source.x).sum()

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
        self.batch_shape, self.event_shape = shape[:split], shape[split:]
        if d.support.event_ndim:
            self._check_jacobian_shape((1, *self.batch_shape), tuple(d.event_shape))

    def _check_jacobian_shape(self, batch: Shape, event: Shape) -> None:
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
        ndim = self.base.support.event_ndim
        terms = jnp.asarray(self.transform.log_det_jacobian(x))
        if ndim and terms.shape == x.shape:
            return terms.sum(range(-ndim, 0))
        return jnp.broadcast_to(terms, np.broadcast_shapes(terms.shape, x.shape[: x.ndim - ndim]))

    def _logpdf(self, value: Value) -> Array:
        source = Value(self.transform.inverse(value.x)) if value.source is None else value.source
        return self.base._logpdf_at(source) - self._log_jacobian(source.x)

    def _tails(self, x: Array) -> Tails:
        source, slope = jax.jvp(self.transform.inverse, (x,), (jnp.ones_like(x),))
        cdf, sf = self.base._both_tails(source)
        falls = (slope < 0) | (1 / slope < 0)  # `signbit` casts bits, which a TPU cannot do in float64
        return jnp.where(falls, sf, cdf), jnp.where(falls, cdf, sf)

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.transform.forward(self.base._draws(key, batch))
