"""What a support is, and the scalar ones, each with its map from unconstrained coordinates.

An event is one value, such as a number or a vector. An array is traced if it may depend on a model's parameters, and
known otherwise. `namespace` picks `jax.numpy` if any of its arguments is traced, and otherwise NumPy.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, as_float, is_traced, namespace
from ppl._utils.errors import ModelError
from ppl.special._elementary import LOG_2PI, log, log_sigmoid, sigmoid

Mask: TypeAlias = Tensor | np.bool_ | bool  # flags, or one flag that stands for all


class Value(NamedTuple):
    """A point of a support, with any by-products of `Support.constrain` that are more exact than `x` can be."""

    x: Array
    log_x: Array | None = None  # log x; for a matrix, the log of the diagonal of its Cholesky factor
    log_1mx: Array | None = None  # log(1 − x)
    # What x was made from: a matrix's Cholesky factor, a walk's steps, or the `Value` before a user's transform.
    source: "Array | Value | None" = None


class Support:
    """A set of values. `low` and `high` bound every element, and are None where nothing does."""

    event_ndim = 0
    is_discrete = False
    has_infinities = False
    low: Any = None  # an array, known or traced, or None
    high: Any = None
    description = "a real number"

    def __repr__(self) -> str:
        return f"<support: {self.description}>"

    @property
    def _axes(self) -> tuple[int, ...]:
        """The axes of an event."""
        return tuple(range(-self.event_ndim, 0))

    def contains(self, x: Tensor) -> Tensor:
        """One flag for each event. The boundary is inside. Runs in NumPy when everything is known."""
        is_inside = x == x  # which NaN is not
        if self.low is not None:
            is_inside = is_inside & (x >= self.low)
        if self.high is not None:
            is_inside = is_inside & (x <= self.high)
        return is_inside

    def interior(self, event_shape: Shape) -> Numeric:
        """A harmless point, to stand in for values that are outside or missing."""
        return 0.0

    def unconstrained_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained coordinates of a value."""
        return shape

    def dimension(self, shape: Shape) -> int:
        """In how many directions a value of this shape can move."""
        return math.prod(self.unconstrained_shape(shape))

    def constrain(self, u: Array) -> tuple[Value, Array]:
        """The value at unconstrained u, and terms whose sum is the log determinant of the Jacobian."""
        return Value(u), jnp.zeros(())

    def unconstrain(self, x: Array) -> Array:
        """The inverse of `constrain`; not finite on the boundary or beyond it."""
        return x


def equals(value: Numeric | None, number: float) -> bool:
    """Whether the value is known, and is this number throughout."""
    return value is not None and not is_traced(value) and bool(np.all(value == number))


def _bound(value: Numbers | None, absent: float) -> Tensor | None:
    """A bound as floats, or None if it is None or known to equal `absent`: −inf for a lower bound, inf for an upper."""
    if value is None:
        return None
    # `[()]` makes a scalar of an array of no axes. JAX may cache a float32 copy of an array, which would then reach
    # every model that shares the support.
    bound = as_float(value, "a bound")[()]
    return None if equals(bound, absent) else bound


def ends(support: Support) -> tuple[Any, Any]:
    """The bounds, with infinities in place of None."""
    return (-np.inf if support.low is None else support.low, np.inf if support.high is None else support.high)


class Interval(Support):
    """The reals between two bounds. One bound gives an exponential map, two a logistic one."""

    def __init__(self, low: Numbers | None, high: Numbers | None) -> None:
        self.low = _bound(low, -np.inf)
        self.high = _bound(high, np.inf)

    @property
    def description(self) -> str:  # type: ignore[override]
        def show(bound: Numeric) -> str:
            return "its bound" if is_traced(bound) or np.ndim(bound) else f"{bound:.12g}"

        kind = "a whole number" if self.is_discrete else "a number"
        if self.high is None:
            return kind if self.low is None else f"{kind} of at least {show(self.low)}"
        if self.low is None:
            return f"{kind} of at most {show(self.high)}"
        return f"{kind} from {show(self.low)} to {show(self.high)}"

    def _sides(self) -> tuple[Array, Array, Array, Array]:
        """Flags for a finite lower bound and for a finite upper one, and then both bounds with 0 for an infinity."""
        low, high = ends(self)
        has_low = low > -np.inf
        has_high = high < np.inf
        return has_low, has_high, namespace(low).where(has_low, low, 0), namespace(high).where(has_high, high, 0)

    def interior(self, event_shape: Shape) -> Numeric:
        has_low, has_high, low, high = self._sides()
        where = namespace(low, high).where
        one_sided = where(has_low, low + 1 + abs(low), where(has_high, high - 1 - abs(high), 0))
        return where(has_low & has_high, (low + high) / 2, one_sided)

    def strictly_inside(self, x: Array) -> Array:
        """Move any x that has rounded to a bound, as a gamma draw can to 0, to the nearest float inside the bounds."""
        low, high = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in ends(self))
        tiny = jnp.finfo(x.dtype).tiny  # JAX takes any smaller number for 0
        least = jnp.maximum(jnp.nextafter(low, high), low + tiny)
        greatest = jnp.minimum(jnp.nextafter(high, low), high - tiny)
        return jnp.clip(x, least, greatest)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        has_low, has_high, low, high = self._sides()
        has_both = has_low & has_high
        if equals(has_low | has_high, False):
            return super().constrain(u)
        if equals(has_low, True) and self.high is None:
            value = Value(jnp.exp(u), log_x=u) if equals(low, 0) else Value(low + jnp.exp(u))
            return value, u
        width = namespace(low, high).where(has_both, high - low, 1)
        # Measured from the nearer bound, x keeps its digits at both ends.
        x = jnp.where(u > 0, high - width * sigmoid(-u), low + width * sigmoid(u))
        log_width = log(jnp.maximum(width, 0))
        log_above_low = log_width + log_sigmoid(u)
        log_below_high = log_width + log_sigmoid(-u)
        log_jacobian = log_above_low + log_sigmoid(-u)
        if not equals(has_both, True):  # some elements have one bound, or none
            has_one = has_low ^ has_high
            gap = jnp.exp(jnp.where(has_one, u, 0))
            x = jnp.where(has_both, x, jnp.where(has_low, low + gap, jnp.where(has_high, high - gap, u)))
            log_above_low = jnp.where(has_both, log_above_low, u)
            log_below_high = jnp.where(has_both, log_below_high, u)
            log_jacobian = jnp.where(has_both, log_jacobian, jnp.where(has_one, u, 0))
        log_x = log_above_low if equals(self.low, 0) else None
        log_1mx = log_below_high if equals(self.high, 1) else None
        return Value(x, log_x, log_1mx), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        has_low, has_high, low, high = self._sides()
        log_above_low = jnp.log(jnp.where(has_low, x - low, 1))
        log_below_high = jnp.log(jnp.where(has_high, high - x, 1))
        return jnp.where(has_low, log_above_low - log_below_high, jnp.where(has_high, log_below_high, x))


class Integers(Interval):
    """The whole numbers between two bounds."""

    is_discrete = True

    def contains(self, x: Tensor) -> Tensor:
        return super().contains(x) & (x == namespace(x).floor(x))

    def interior(self, event_shape: Shape) -> Numeric:
        point = super().interior(event_shape)
        return namespace(point).floor(point)


class Circle(Support):
    """An angle, held as a point of the plane so that a chain can cross ±π.

    The radius is a spare coordinate with a log-normal distribution of its own, which keeps it away from the origin.
    Any real number is a valid angle; draws lie in [−π, π].
    """

    description = "an angle in radians"
    SPREAD = 0.15  # of the log radius: a judgement, for a ring that stays well clear of the origin but is not thin

    def unconstrained_shape(self, shape: Shape) -> Shape:
        return (*shape, 2)

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape)

    def constrain(self, u: Array) -> tuple[Value, Array]:
        log_radius = 0.5 * jnp.log(jnp.sum(u * u, axis=-1))
        log_radial_density = -0.5 * (log_radius / self.SPREAD) ** 2 - math.log(self.SPREAD) - 0.5 * LOG_2PI
        return Value(jnp.arctan2(u[..., 1], u[..., 0])), log_radial_density - 2 * log_radius

    def unconstrain(self, x: Array) -> Array:
        return jnp.stack([jnp.cos(x), jnp.sin(x)], axis=-1)


def on_line(support: Support) -> Support:
    """The interval from −π to π in place of the circle, and any other support as it is.

    An angle's density repeats with each turn, so over the whole line its total would be infinite.
    """
    return Interval(-math.pi, math.pi) if isinstance(support, Circle) else support


def _checked(support: Interval, name: str) -> Interval:
    """Return the support, or raise if its bounds are known to leave it empty."""
    low, high = ends(support)
    if not is_traced((low, high)) and not np.all(low <= high if support.is_discrete else low < high):
        raise ModelError(f"{name}: low must be below high, but they are {low} and {high}")
    return support


def interval(low: Numbers | None, high: Numbers | None) -> Support:
    """The reals from `low` to `high`. A bound may be None, infinite, an array or a parameter.

    Args:
        low, high: the bounds.

    Returns:
        A support for a `Distribution` of your own.

    Example:
        >>> dist.supports.interval(0, None)
        <support: a number of at least 0>
    """
    return _checked(Interval(low, high), "interval")


def integers(low: Numbers | None, high: Numbers | None) -> Support:
    """The whole numbers from `low` to `high`, both included. A bound may be None or infinite.

    Args:
        low, high: the bounds.

    Returns:
        A support for a `Distribution` of your own.

    Example:
        >>> dist.supports.integers(1, 6)
        <support: a whole number from 1 to 6>
    """
    return _checked(Integers(low, high), "integers")


real = Support()
positive: Support = Interval(0, None)
unit = Interval(0, 1)
counts = Integers(0, None)
circle = Circle()
