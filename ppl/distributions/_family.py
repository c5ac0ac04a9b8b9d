"""The base of the built-in distributions: it checks parameters and masks what lies outside the support.

A family states its parameters with `_bind` and writes `_logpdf`, `_log_cdf_sf` and `_draw` for valid
parameters and values inside the support only. Every density comes from `_logpdf`: by `logpdf` for any value, and by
`_logpdf_at` for one that is known to lie in the support.
"""

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.epochs import library_code
from ppl._utils.arrays import (
    Numbers,
    Numeric,
    PyTree,
    Shape,
    Tensor,
    as_float,
    broadcasts_to,
    is_traced,
    namespace,
    snapshot,
)
from ppl._utils.errors import InvalidArgumentError, ModelError, at, first
from ppl.distributions._base import Distribution, check_terms
from ppl.distributions._subclasses import guard_subclass, is_built_in
from ppl.distributions._supports import Interval, Mask, Support, Value, counts, ends
from ppl.distributions._tails import log_window
from ppl.distributions._vector_supports import simplex
from ppl.special._elementary import log, log1m
from ppl.special._incomplete import LogCdfSf

Method = TypeVar("Method", bound=Callable)


class ParameterRange(NamedTuple):
    """The values that a parameter may take. Make each once: it is part of the key of a family's compiled methods."""

    description: str
    allows: Callable[[Tensor], Tensor]  # one flag for each event
    event_ndim: int = 0
    # A quicker test for traced values, when a bad one spoils the density by itself.
    allows_traced: Callable[[Tensor], Mask] | None = None

    def vector(self) -> "ParameterRange":
        description = f"a vector in which each item is {self.description}"
        return ParameterRange(description, lambda x: self.allows(x).all(-1), 1)


REAL = ParameterRange("a finite number", lambda x: namespace(x).isfinite(x), allows_traced=lambda x: True)
EXTENDED = ParameterRange("a number", lambda x: x == x, allows_traced=lambda x: True)
POSITIVE = ParameterRange("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = ParameterRange("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = ParameterRange("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
COUNT = ParameterRange("a whole number of at least 0", lambda x: counts.contains(x) & (x < np.inf))
SIMPLEX = ParameterRange("non-negative and sum to 1 along its last axis", simplex.contains, 1)


def compiled(method: Method) -> Method:
    """Run a method as one compiled call, unless the distribution holds objects of the user's own.

    Besides being quicker, this passes the parameters as operands, so a model's program does not depend
    on their values.
    """
    is_batch_static = "batch" in inspect.signature(method).parameters
    jitted = jax.jit(method, static_argnames="batch" if is_batch_static else ())

    @functools.wraps(method)
    def call(self: Distribution, *arguments: PyTree) -> PyTree:
        # A user's own pytree may have methods that read globals, so it counts as an object, whatever it holds.
        leaves = jax.tree.leaves(self, lambda node: not isinstance(node, Family) and type(node) is not list)
        if not all(isinstance(leaf, np.ndarray | np.generic | jax.Array) for leaf in leaves):
            return method(self, *arguments)
        with library_code():
            return jitted(self, *arguments)

    return cast(Method, call)


class Family(Distribution):
    """A built-in distribution. It is a pytree, whose leaves are its parameters and those of its parts."""

    _ranges: tuple[tuple[str, ParameterRange], ...] = ()  # of the array parameters, by attribute
    _parts: tuple[str, ...] = ()  # the attributes that hold other distributions or objects

    def __init_subclass__(cls) -> None:
        if is_built_in(cls):  # a user's subclass may hold anything, so it stays opaque to JAX
            jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
        else:
            family = next(each for each in cls.__mro__ if is_built_in(each) and issubclass(each, Family))
            guard_subclass(cls, family)

    def _flatten(self) -> tuple[list[PyTree], tuple]:
        names = (*dict(self._ranges), *self._parts)
        static = tuple((name, value) for name, value in vars(self).items() if name not in names)
        return [getattr(self, name) for name in names], (names, static)

    @classmethod
    def _unflatten(cls, structure: tuple, children: Iterable[PyTree]) -> Self:
        names, static = structure
        family = object.__new__(cls)
        vars(family).update(static)
        vars(family).update(zip(names, children, strict=True))
        return family

    # Construction. A parameter is a NumPy array if it is known and a JAX one if it is traced, and formulas take either.

    def _bind(self, name: str, value: Numbers | None, allowed: ParameterRange) -> Any:
        """Check a parameter, widen the batch to fit it, and return it as a float array.

        `name` is its attribute. A trailing underscore keeps that apart from a property, and is never shown.
        """
        where = f"{type(self).__name__}: {name.strip('_')}"
        if value is None or isinstance(value, Distribution):
            hint = "" if value is None else "; give it a site with ppl.param and pass what that returns"
            raise ModelError(f"{where} must be {allowed.description}, not {value!r}{hint}")
        array = snapshot(as_float(value, where))
        batch_ndim = array.ndim - allowed.event_ndim
        if batch_ndim < 0 or (allowed.event_ndim == 2 and array.shape[-1] != array.shape[-2]):
            kind = "a vector" if allowed.event_ndim == 1 else "a square matrix"
            raise ModelError(f"{where} must be {kind}, but it has shape {array.shape}")
        is_allowed = np.asarray(True if is_traced(array) else allowed.allows(array))
        if not is_allowed.all():
            index = first(~is_allowed)
            raise InvalidArgumentError(f"{where} must be {allowed.description}, but it is {array[index]}{at(index)}")
        self._widen(name, array.shape[:batch_ndim])
        self._ranges += ((name, allowed),)
        return array

    def _bind_one_of(self, **options: tuple[Numbers | None, ParameterRange]) -> list[Any]:
        """Bind whichever of several parameters was given. The others come back as None."""
        if sum(value is not None for value, _ in options.values()) != 1:
            names = ", ".join(f"{name.strip('_')}=" for name in options)
            raise ModelError(f"{type(self).__name__}: give exactly one of {names}")
        return [
            None if value is None else self._bind(name, value, allowed) for name, (value, allowed) in options.items()
        ]

    def _bind_entries(self, name: str, value: Numbers, event: Shape) -> Any:
        """Bind a real parameter that has a number for each entry of an event, or broadcasts to that."""
        batch = self.batch_shape
        self.batch_shape = ()
        array = self._bind(name, value, REAL)
        self.batch_shape = batch
        batch_ndim = max(0, array.ndim - len(event))
        problem = f"{name.strip('_')} has shape {array.shape}, which does not end in {event}"
        self._require(broadcasts_to(array.shape[batch_ndim:], event), problem)
        self._widen(name, array.shape[:batch_ndim])
        return array

    def _widen(self, name: str, shape: Shape) -> None:
        """Broadcast the batch shape with that of the argument `name`."""
        try:
            self.batch_shape = np.broadcast_shapes(self.batch_shape, shape)
        except ValueError:
            raise ModelError(
                f"{type(self).__name__}: {name.strip('_')} has batch shape {shape}, which does not broadcast with the "
                f"{self.batch_shape} of the arguments before it"
            ) from None

    def _require(self, holds: Mask, problem: str) -> None:
        """Refuse known values that break a rule between parameters; `_is_valid` covers traced ones."""
        if not is_traced(holds) and not np.all(holds):
            raise InvalidArgumentError(f"{type(self).__name__}: {problem}{at(first(~np.asarray(holds)))}")

    def _with(self, **attributes: object) -> Self:
        """A copy with these attributes in place of its own, unchecked."""
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def __repr__(self) -> str:
        return self._as_call(lambda array: "…" if is_traced(array) or array.ndim else f"{array:g}")

    def _text(self, show_array: Callable[[Tensor], str]) -> str:
        return self._as_call(show_array) if type(self).__repr__ is Family.__repr__ else repr(self)

    def _as_call(self, show_array: Callable[[Tensor], str]) -> str:
        """The text of a call that would make this distribution."""

        def show(value: PyTree) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(show, value))}]"
            if isinstance(value, Distribution):
                return value._text(show_array)
            return show_array(value) if hasattr(value, "shape") else repr(value)

        parts = [show(getattr(self, name)) for name in self._parts]
        parameters = [f"{name.strip('_')}={show(getattr(self, name))}" for name, _ in self._ranges]
        return f"{type(self).__name__}({', '.join(parts + parameters)})"

    # What a family writes

    def _logpdf(self, value: Value) -> Array:
        raise NotImplementedError

    def _log_cdf_sf(self, x: Array) -> LogCdfSf:
        raise self._lacks("logcdf or logsf")

    def _draw(self, key: Array, batch: Shape) -> Array:
        raise ModelError(f"{self!r} is improper, so it cannot be simulated; use a proper distribution")

    def _size_biased(self) -> "Family | None":
        """The distribution of Y with the density y f(y) / mean, or for counts that of Y − 1. It gives partial means."""
        return None

    def _for_data(self, y: np.ndarray) -> "Family":
        """The same distribution, with a quicker formula if these outcomes allow one."""
        return self

    # What a family inherits

    def logpdf(self, x: Numbers) -> Array:
        x = as_float(x, f"{type(self).__name__}.logpdf: x")
        if self.event_shape and x.shape[-len(self.event_shape) :] != self.event_shape:
            raise ModelError(f"{self!r}: a value must end in shape {self.event_shape}, but x has {x.shape}")
        lacks_length = len(self.event_shape) < self.support.event_ndim
        sized = cast(Family, self._sized(x.shape)) if lacks_length else self
        return _masked_logpdf(sized, x)

    def logcdf(self, x: Numbers) -> Array:
        return Family._masked_log_cdf_sf(self, as_float(x, f"{type(self).__name__}.logcdf: x"))[0]

    def logsf(self, x: Numbers) -> Array:
        return Family._masked_log_cdf_sf(self, as_float(x, f"{type(self).__name__}.logsf: x"))[1]

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        counts = np.atleast_1d(shape).astype(int).tolist()
        draws = Family._draws(self, key, (*counts, *self.batch_shape))
        return as_counts(draws) if self.support.is_discrete else draws

    @property
    def _has_cdf(self) -> bool:
        formula = inspect.unwrap(type(self)._log_cdf_sf)  # in a user's subclass it has a guard round it
        return formula is not Family._log_cdf_sf

    @property
    def _is_normalised(self) -> bool:
        parts = jax.tree.leaves([getattr(self, name) for name in self._parts], lambda node: type(node) is not list)
        return all(part._is_normalised for part in parts if isinstance(part, Distribution))

    def _is_valid(self) -> Mask:
        checks = [(allowed.allows_traced or allowed.allows)(getattr(self, name)) for name, allowed in self._ranges]
        return functools.reduce(operator.and_, checks, True)

    def _if_valid(self, terms: Array) -> Array:
        """The terms, with −inf where the parameters are not allowed."""
        return jnp.where(self._is_valid(), terms, -jnp.inf)

    def _partial_mean(self, low: Numeric, high: Numeric, log_divisor: Numeric) -> Array:
        biased = self._size_biased()
        if biased is None:
            return super()._partial_mean(low, high, log_divisor)
        shift = int(self.support.is_discrete)
        return jnp.exp(log_window(biased, low - shift, high - shift) - log_divisor) * self._mean()

    def _spread(self, flags: Numeric) -> Array:
        """A flag or a number for each event, shaped to broadcast against its elements."""
        return jnp.expand_dims(flags, self.support._axes)

    def _logpdf_at(self, value: Value) -> Array:
        terms = self._logpdf(value)
        return jnp.broadcast_to(terms, np.broadcast_shapes(terms.shape, self.batch_shape))

    @compiled
    def _masked_log_cdf_sf(self, x: Array) -> LogCdfSf:
        if self.support.event_ndim:
            raise self._lacks("logcdf or logsf, as its values are not single numbers")
        low, high = ends(self.support)
        x = jnp.floor(x) if self.support.is_discrete else x
        # An atom on the lower bound has a probability, where a density has none.
        is_below = (x < low) | (x == -jnp.inf) if self._has_atoms else x <= low
        is_above = x >= high
        cdf, sf = self._log_cdf_sf(jnp.where(is_below | is_above, self.support.interior(()), x))
        cdf = jnp.where(is_below, -jnp.inf, jnp.where(is_above, 0, cdf))
        sf = jnp.where(is_above, -jnp.inf, jnp.where(is_below, 0, sf))
        return self._if_valid(cdf), self._if_valid(sf)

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
    """The log density at any x: −inf outside the support or for invalid parameters, and NaN where x is."""
    support = family.support
    axes = support._axes
    is_inside = support.contains(x) & (support.has_infinities | jnp.isfinite(x).all(axes))
    # Swapping the point, and not only the result, keeps NaN out of the gradient.
    safe = jnp.where(family._spread(is_inside), x, support.interior(x.shape[x.ndim - len(axes) :]))
    outside = jnp.where(jnp.isnan(x).any(axes), jnp.nan, -jnp.inf)
    return jnp.where(is_inside & family._is_valid(), family._logpdf(Value(safe)), outside)


@compiled
def log_density_at(dist: Distribution, value: Value) -> tuple[Array, Array]:
    """The terms of a value that lies in the support and has the whole batch shape, and their sum."""
    events = value.x.shape[: value.x.ndim - dist.support.event_ndim]
    terms = check_terms(dist, jnp.asarray(dist._logpdf_at(value)), events)
    is_valid = dist._is_valid()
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
    """log x, which is right even where x has underflowed, if its transform knew it."""
    return log(value.x) if value.log_x is None else value.log_x


def log1m_of(value: Value) -> Array:
    """log(1 − x), which is right even where x has rounded to 1, if its transform knew it."""
    return log1m(value.x) if value.log_1mx is None else value.log_1mx
