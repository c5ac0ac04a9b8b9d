"""The base of the built-in distributions: it checks parameters and masks what lies outside the support.

A family states its parameters with `_bind` and writes `_logpdf`, `_log_cdf_sf` and `_draw` for valid
parameters and values inside the support only. Every density comes from `_logpdf`: by `logpdf` for any value, and by
`_logpdf_at` for one that is known to lie in the support.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.epochs import library_code
from ppl._utils.arrays import Numbers, Numeric, Shape, as_float, broadcasts_to, is_traced, snapshot
from ppl._utils.errors import InvalidArgumentError, ModelError, at, first
from ppl.distributions._base import Distribution, check_terms
from ppl.distributions._supports import Interval, Support, Value, counts, ends
from ppl.distributions._tails import log_window
from ppl.distributions._vector_supports import simplex
from ppl.special._elementary import log, log1m
from ppl.special._incomplete import LogCdfSf

Method = TypeVar("Method", bound=Callable[..., Any])


class Domain(NamedTuple):
    """The values a parameter may take."""

    description: str
    allows: Callable[[Any], Any]
    event_ndim: int = 0
    # A quicker test for traced values, when a bad one spoils the density by itself.
    allows_traced: Callable[[Any], Any] | None = None

    def vector(self) -> "Domain":
        return Domain(f"a vector in which each item is {self.description}", lambda x: self.allows(x).all(-1), 1)


REAL = Domain("a finite number", lambda x: abs(x) < np.inf, allows_traced=lambda x: True)
EXTENDED = Domain("a number", lambda x: x == x, allows_traced=lambda x: True)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Domain("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Domain("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
COUNT = Domain("a whole number of at least 0", lambda x: counts.contains(x) & (x < np.inf))
SIMPLEX = Domain("non-negative and sum to 1 along its last axis", simplex.contains, 1)
REAL_VECTOR = REAL.vector()


_SHORTCUTS = {
    "logpdf": (
        "_logpdf_at",
        "_standardised",
        "_check_missing",
        "_logpdf_present",
        "_logpdf_by_entry",
        "_mean",
        "_partial_mean",
        "_variance",
    ),
    "logcdf": ("_masked_log_cdf_sf", "_has_cdf"),
    "logsf": ("_masked_log_cdf_sf",),
    "sample": ("_draws", "_replicates"),
}


def compiled(method: Method) -> Method:
    """Run a method as one compiled call, unless the distribution holds objects of the user's own.

    Besides being quicker, this passes the parameters as operands, so a model's program does not depend
    on their values.
    """
    jitted = jax.jit(method, static_argnames=[n for n in inspect.signature(method).parameters if n == "batch"])

    @functools.wraps(method)
    def call(self: "Family", *args: Any) -> Any:
        # A user's own pytree may have methods that read globals, so it counts as an object, whatever it holds.
        leaves = jax.tree.leaves(self, lambda node: not isinstance(node, Family) and type(node) is not list)
        if not all(isinstance(leaf, np.ndarray | np.generic | jax.Array) for leaf in leaves):
            return method(self, *args)
        with library_code():
            return jitted(self, *args)

    return cast(Method, call)


def _keep_to_own_support(cls: type["Family"]) -> None:
    """A subclass may have narrowed its support, which our ways to un-centre it and to draw from it know nothing of."""
    ours = next(parent for parent in cls.__mro__ if parent.__module__.startswith("ppl.") and issubclass(parent, Family))
    inherited = cls._standardised, cls._draw, cls._mean

    def is_narrowed(dist: "Family") -> bool:
        own: Any = getattr(ours, "support", dist.support)
        return (own.__get__(dist) if isinstance(own, property) else own).description != dist.support.description

    def standardised(dist: "Family") -> Any:
        return None if is_narrowed(dist) else inherited[0](dist)

    def draw(dist: "Family", key: Array, batch: Shape) -> Array:
        if is_narrowed(dist) and inherited[1] is ours._draw:
            raise dist._lacks("sample method for its own support; write one, or use Truncated")
        return inherited[1](dist, key, batch)

    def mean(dist: "Family") -> Numeric:
        return Distribution._mean(dist) if is_narrowed(dist) else inherited[2](dist)

    cls._mean = mean  # type: ignore[assignment, method-assign]
    cls._reduction = Distribution._reduction  # type: ignore[method-assign]
    cls._standardised = standardised  # type: ignore[assignment, method-assign]
    if cls.logpdf is Family.logpdf:
        cls._is_normalised = property(lambda dist: not is_narrowed(dist) and ours._is_normalised.__get__(dist))  # type: ignore[assignment, method-assign]
    if cls.sample is Family.sample:
        cls._draw = draw  # type: ignore[assignment, method-assign]


class Family(Distribution):
    _domains: tuple[tuple[str, Domain], ...] = ()  # the array parameters
    _parts: tuple[str, ...] = ()  # the attributes that hold other distributions or objects

    def __init_subclass__(cls) -> None:
        # A user's subclass may hold anything, so it stays opaque to JAX.
        if cls.__module__.startswith("ppl."):
            jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
        # What it overrides must be what the library calls, so the shortcuts around those methods are closed.
        for public, shortcuts in _SHORTCUTS.items():
            for name in () if getattr(cls, public).__module__.startswith("ppl.") else shortcuts:
                setattr(cls, name, vars(Distribution)[name])
        if not cls.__module__.startswith("ppl."):
            _keep_to_own_support(cls)

    def _flatten(self) -> tuple[list[Any], Any]:
        names = (*dict(self._domains), *self._parts)
        fixed = tuple(item for item in vars(self).items() if item[0] not in names)
        return [getattr(self, name) for name in names], (names, fixed)

    @classmethod
    def _unflatten(cls, structure: Any, leaves: Any) -> Self:
        family = object.__new__(cls)
        vars(family).update(structure[1], **dict(zip(structure[0], leaves, strict=True)))
        return family

    # Construction

    def _bind(self, name: str, value: Any, domain: Domain) -> Any:
        """Check a parameter, widen the batch to fit it, and return it as a float array."""
        where = f"{type(self).__name__}: {name.strip('_')}"
        if value is None or isinstance(value, Distribution):
            hint = "" if value is None else "; give it a site with ppl.param and pass what that returns"
            raise ModelError(f"{where} must be {domain.description}, not {value!r}{hint}")
        array = snapshot(as_float(value, where))
        batch_ndim = array.ndim - domain.event_ndim
        if batch_ndim < 0 or (domain.event_ndim == 2 and array.shape[-1] != array.shape[-2]):
            kind = "a vector" if domain.event_ndim == 1 else "a square matrix"
            raise ModelError(f"{where} must be {kind}, but it has shape {array.shape}")
        if not is_traced(array) and not (allowed := domain.allows(array)).all():
            index = first(~allowed)
            raise InvalidArgumentError(f"{where} must be {domain.description}, but it is {array[index]}{at(index)}")
        self._widen(name, array.shape[:batch_ndim])
        self._domains += ((name, domain),)
        return array

    def _bind_entries(self, name: str, value: Any, event: Shape) -> Any:
        """A parameter with a number for each entry of an event, which may be broadcast."""
        batch, self.batch_shape = self.batch_shape, ()
        array = self._bind(name, value, REAL)
        own, self.batch_shape = array.shape[max(0, array.ndim - len(event)) :], batch
        self._require(
            broadcasts_to(own, event), f"{name.strip('_')} has shape {array.shape}, which does not end in {event}"
        )
        self._widen(name, array.shape[: array.ndim - len(own)])
        return array

    def _widen(self, name: str, shape: Shape) -> None:
        try:
            self.batch_shape = np.broadcast_shapes(self.batch_shape, shape)
        except ValueError:
            raise ModelError(
                f"{type(self).__name__}: {name} has batch shape {shape}, which does not broadcast with the "
                f"{self.batch_shape} of the arguments before it"
            ) from None

    def _one_of(self, **options: Any) -> str:
        given = [name for name, value in options.items() if value is not None]
        if len(given) != 1:
            raise ModelError(f"{type(self).__name__}: give exactly one of {', '.join(f'{n}=' for n in options)}")
        return given[0]

    def _require(self, holds: Any, problem: str) -> None:
        """Refuse known values that break a rule between parameters; `_is_valid` covers traced ones."""
        if not is_traced(holds) and not np.all(holds):
            raise InvalidArgumentError(f"{type(self).__name__}: {problem}{at(first(~np.asarray(holds)))}")

    def __repr__(self) -> str:
        return self._written(lambda array: "…" if is_traced(array) or array.ndim else f"{array:g}")

    def _text(self, show_array: Callable[[Any], str]) -> str:
        return self._written(show_array) if type(self).__repr__ is Family.__repr__ else repr(self)

    def _written(self, show_array: Callable[[Any], str]) -> str:
        def show(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(show, value))}]"
            if isinstance(value, Distribution):
                return value._text(show_array)
            return show_array(value) if hasattr(value, "shape") else repr(value)

        parts = [show(getattr(self, name)) for name in self._parts]
        parameters = [f"{name.strip('_')}={show(getattr(self, name))}" for name, _ in self._domains]
        return f"{type(self).__name__}({', '.join(parts + parameters)})"

    # What a family writes

    def _logpdf(self, value: Value) -> Array:
        raise NotImplementedError

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        raise self._lacks("logcdf or logsf")

    def _draw(self, key: Array, batch: Shape) -> Array:
        raise ModelError(f"{self!r} is improper, so it cannot be simulated; use a proper distribution")

    def _size_biased(self) -> "Family | None":
        """The distribution with the density x f(x) / mean, less 1 if it is of counts. It gives partial means."""
        return None

    def _for_data(self, y: np.ndarray) -> "Family":
        """The same distribution, with a quicker formula if these outcomes allow one."""
        return self

    # What it gets

    def logpdf(self, x: Numbers) -> Array:
        x = as_float(x, f"{type(self).__name__}.logpdf: x")
        if self.event_shape and x.shape[-len(self.event_shape) :] != self.event_shape:
            raise ModelError(f"{self!r}: a value must end in shape {self.event_shape}, but x has {x.shape}")
        return _masked_logpdf(self, x)

    def logcdf(self, x: Numbers) -> Array:
        return Family._masked_log_cdf_sf(self, as_float(x, f"{type(self).__name__}.logcdf: x"))[0]

    def logsf(self, x: Numbers) -> Array:
        return Family._masked_log_cdf_sf(self, as_float(x, f"{type(self).__name__}.logsf: x"))[1]

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        draws = Family._draws(self, key, (*np.atleast_1d(shape).astype(int).tolist(), *self.batch_shape))
        return as_counts(draws) if self.support.is_discrete else draws

    @property
    def _has_cdf(self) -> bool:
        return type(self)._log_cdf_sf is not Family._log_cdf_sf

    @property
    def _is_normalised(self) -> bool:
        parts = jax.tree.leaves([getattr(self, name) for name in self._parts], lambda node: type(node) is not list)
        return all(part._is_normalised for part in parts if isinstance(part, Distribution))

    def _is_valid(self) -> Any:
        checks = [(domain.allows_traced or domain.allows)(getattr(self, name)) for name, domain in self._domains]
        return functools.reduce(lambda a, b: a & b, checks, True)

    def _if_valid(self, terms: Array) -> Array:
        return jnp.where(self._is_valid(), terms, -jnp.inf)

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        biased = self._size_biased()
        if biased is None:
            return super()._partial_mean(low, high, log_divisor)
        shift = int(self.support.is_discrete)
        return self._mean() * jnp.exp(log_window(biased, low - shift, high - shift) - log_divisor)

    def _spread(self, flags: Any) -> Any:
        """Flags for each event, shaped to broadcast against its elements."""
        return jnp.expand_dims(flags, self.support._axes)

    def _logpdf_at(self, value: Value) -> Array:
        terms = self._logpdf(value)
        return jnp.broadcast_to(terms, np.broadcast_shapes(terms.shape, self.batch_shape))

    @compiled
    def _masked_log_cdf_sf(self, x: Array) -> LogCdfSf:
        low, high = ends(self.support)
        x = jnp.floor(x) if self.support.is_discrete else x
        below = (x < low) | (x == -jnp.inf) if self._has_atoms else x <= low
        above = x >= high
        cdf, sf = self._log_cdf_sf(jnp.where(below | above, self.support.interior(()), x))
        valid = self._is_valid()
        return (
            jnp.where(below | ~jnp.asarray(valid), -jnp.inf, jnp.where(above, 0, cdf)),
            jnp.where(above | ~jnp.asarray(valid), -jnp.inf, jnp.where(below, 0, sf)),
        )

    @compiled
    def _quantile(self, p: Array) -> Array:
        return Distribution._quantile(self, p)

    @compiled
    def _draws(self, key: Array, batch: Shape) -> Array:
        draws = self._draw(key, batch)
        if type(self.support) is Interval and not self._has_atoms:
            draws = self.support.strictly_inside(draws)
        return jnp.where(self._spread(self._is_valid()), draws, jnp.nan)


@compiled
def _masked_logpdf(family: Family, x: Array) -> Array:
    support = family.support
    axes = support._axes
    missing = jnp.isnan(x).any(axes)
    inside = support.contains(x) & (support.has_infinities | jnp.isfinite(x).all(axes))
    # Swapping the point, and not only the result, keeps NaN out of the gradient.
    safe = jnp.where(family._spread(inside), x, support.interior(x.shape[x.ndim - len(axes) :]))
    return jnp.where(inside & family._is_valid(), family._logpdf(Value(safe)), jnp.where(missing, jnp.nan, -jnp.inf))


@compiled
def log_density_at(dist: Distribution, value: Value) -> tuple[Array, Array]:
    """The terms of a value that lies in the support and has the whole batch shape, and their sum."""
    events = value.x.shape[: value.x.ndim - dist.support.event_ndim]
    terms, is_valid = check_terms(dist, jnp.asarray(dist._logpdf_at(value)), events), dist._is_valid()
    # One mask on the sum, not one on each term, saves a pass over the rows in the gradient.
    return jnp.where(is_valid, terms, -jnp.inf), jnp.where(jnp.all(is_valid), terms.sum(), -jnp.inf)


def constrained(support: Support, u: Array) -> tuple[Value, Array]:
    """`support.constrain`, reusing JAX's traces unless it runs a transform of the user's."""
    with nullcontext() if hasattr(support, "transform") else library_code():
        return support.constrain(u)


def as_counts(draws: Array) -> Array:
    """Whole floats as integers. A NaN from invalid parameters becomes the most negative one, not a 0."""
    return jnp.where(draws == draws, draws, -np.inf).astype(int)


def log_of(value: Value) -> Array:
    return log(value.x) if value.log_x is None else value.log_x


def log1m_of(value: Value) -> Array:
    return log1m(value.x) if value.log_1mx is None else value.log_1mx
