"""Linear Gaussian state-space models, with the states summed out."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, PyTree, Shape, Tensor, as_float, is_traced, namespace, snapshot
from ppl._utils.errors import InvalidArgumentError, ModelError, whole_number
from ppl._utils.labels import column_names
from ppl.distributions import _kalman as kalman
from ppl.distributions._base import Distribution
from ppl.distributions._family import REAL, Family, ParameterRange, compiled
from ppl.distributions._linear import is_semidefinite
from ppl.distributions._supports import Support, Value
from ppl.distributions._vector_supports import Repeated, real_vector

SEMIDEFINITE = ParameterRange("symmetric and positive semidefinite", is_semidefinite, 2)
_SQUARE = ParameterRange("finite", lambda x: (abs(x) < np.inf).all((-2, -1)), 2, lambda x: True)
_MAX_STATES = 1000
_UNSETTLED = (
    "the values that are present cannot settle a diffuse first state, as when the series is shorter than its period, "
    "or a season is never seen. To forecast or score later times, pass the fitted values first; otherwise give "
    "initial_mean= and initial_cov="
)
real_matrix = Repeated(real_vector)


class StateSpace(Family):
    """xₜ = T xₜ₋₁ + N(0, Q) and yₜ = meanₜ + Z xₜ + N(0, H), with the states x summed out by a Kalman filter.

    Any entries of the series may be missing, also in `logpdf`. A single number for a matrix is that multiple of the
    identity. All but Z may have batch axes.

    Args:
        transition, state_cov: T and Q. Q may be singular.
        observation, noise_cov: Z and H. A vector and a number give a series of numbers, and matrices one of vectors.
        initial_mean, initial_cov: of x₁. With a covariance of None it is diffuse.
        mean: added to the series, such as a regression.
        length: of the series, where neither data, `dims` nor `mean` gives it.

    Example:
        >>> print(dist.StateSpace(1, 1, 1, 1, 0, 1).logpdf([1, np.nan, 2]).round(3))
        -3.382
    """

    _parts = ("_loadings",)
    _is_narrow = False  # whether the first state is known to be on the scale of the noise

    def __init__(
        self,
        transition: Numbers,
        state_cov: Numbers,
        observation: Numbers,
        noise_cov: Numbers,
        initial_mean: Numbers,
        initial_cov: Numbers | None,
        *,
        mean: Numbers = 0,
        length: int | None = None,
    ) -> None:
        loading = snapshot(as_float(observation, "StateSpace: observation"))
        self._require(
            loading.ndim <= 2 and loading.size > 0,
            f"observation must be a vector or a matrix, not of shape {loading.shape}",
        )
        self._require((abs(loading) < np.inf).all(), "observation must be finite")
        self._entry = loading.shape[:-1]
        loading = namespace(loading).atleast_2d(loading)
        (width, size), noise = loading.shape, as_float(noise_cov, "StateSpace: noise_cov")
        self._is_diffuse = initial_cov is None
        self.transition = self._bind_matrix("transition", transition, size, _SQUARE)
        self._sources = _copied_states(self.transition)
        self.state_cov = self._bind_matrix("state_cov", state_cov, size, SEMIDEFINITE)
        noise = noise if self._entry or noise.shape[-2:] == (1, 1) else noise[..., None, None]
        self.noise_cov = self._bind_matrix("noise_cov", noise, width, SEMIDEFINITE)
        self.initial_mean = self._bind_entries("initial_mean", initial_mean, (size,))
        self.initial_cov = self._bind_matrix(
            "initial_cov", 0 if initial_cov is None else initial_cov, size, SEMIDEFINITE
        )
        self._loadings = [
            loading,
            _observable(self.transition, loading) if self._is_diffuse else np.zeros((size, size)),
        ]
        own = np.shape(mean := as_float(mean, "StateSpace: mean"))
        times = own[-1 - len(self._entry)] if len(own) > len(self._entry) else 1
        self.mean_ = self._bind_entries("mean_", mean, (times, *self._entry))
        self._times = times
        if length is not None or times > 1:
            self._set_length(times if length is None else length)

    @classmethod
    def structural(
        cls,
        *,
        noise: Numbers,
        level: Numbers,
        slope: Numbers | None = None,
        seasons: Mapping[int, Numbers] | None = None,
        initial_mean: Numbers = 0,
        initial_cov: Numbers | None = None,
        mean: Numbers = 0,
        length: int | None = None,
    ) -> "StateSpace":
        """A level, a slope and seasonal effects that each wander, seen with noise.

        The states are the level, the slope, and for each period its latest period − 1 effects.

        Args:
            noise, level, slope: standard deviations, of the noise and of each step. With a slope of None there is none.
            seasons: by period, the standard deviation of the sum of its effects over one period.
            initial_mean, initial_cov, mean, length: as for `StateSpace`. The first state is diffuse unless given.
                A single number for its mean is the level's.

        Returns:
            A `StateSpace`.

        Example:
            >>> print(dist.StateSpace.structural(noise=1, level=1).logpdf([1, 2]).round(3))
            -2.554
        """
        from scipy.linalg import block_diag

        def variance(name: str, value: Any) -> Any:
            scale = as_float(value, f"StateSpace.structural: {name}")
            if not is_traced(scale) and not np.all((scale >= 0) & (scale < np.inf)):
                raise ModelError(f"StateSpace.structural: {name} is a standard deviation, so it cannot be {scale}")
            return namespace(scale).where(scale >= 0, scale**2, np.nan)

        if not isinstance(seasons := {} if seasons is None else seasons, Mapping):
            raise ModelError("StateSpace.structural: seasons maps each period to a standard deviation, as in {12: sd}")
        periods = [whole_number("StateSpace.structural: each period", period, 2) for period in seasons]
        if sum(periods) > _MAX_STATES:
            raise ModelError(
                f"StateSpace.structural: the periods need over {_MAX_STATES} states; put sines and cosines in mean="
            )
        trend = np.eye(1) if slope is None else np.array([[1.0, 1], [0, 1]])
        blocks = [trend, *(np.vstack([-np.ones(n - 1), np.eye(n - 2, n - 1)]) for n in periods)]
        firsts = np.cumsum([0, *map(len, blocks)])
        units = np.eye(firsts[-1])
        steps = {0: variance("level", level)} | ({} if slope is None else {1: variance("slope", slope)})
        steps |= {firsts[1 + k]: variance(f"seasons[{n}]", seasons[n]) for k, n in enumerate(periods)}
        state_cov = sum(each[..., None, None] * np.diag(units[state]) for state, each in steps.items())
        if not (initial_mean := as_float(initial_mean, "StateSpace.structural: initial_mean")).ndim:
            initial_mean = initial_mean * units[0]
        given = units[firsts[:-1]].sum(0), variance("noise", noise)[..., None, None], initial_mean, initial_cov
        return cls(block_diag(*blocks), state_cov, *given, mean=mean, length=length)

    def _bind_matrix(self, name: str, value: Any, size: int, domain: ParameterRange) -> Any:
        matrix = as_float(value, f"StateSpace: {name}")
        matrix = matrix * np.eye(size) if matrix.shape in ((), (1,)) else matrix
        self._require(
            matrix.shape[-2:] == (size, size),
            f"{name} has shape {matrix.shape}, but observation makes it {size} × {size}",
        )
        return self._bind(name, matrix, domain)

    def _set_length(self, length: int) -> None:
        length = whole_number("StateSpace: length", length, 1)
        self._require(self._times in (1, length), f"mean has {self._times} times, but the series has {length}")
        self.event_shape = (length, *self._entry)

    @property
    def _time_axis(self) -> int:
        return -self.support.event_ndim

    def _sized(self, shape: Shape) -> "StateSpace":
        if self.event_shape:
            return self
        if len(shape) < self.support.event_ndim:
            raise ModelError(
                "StateSpace: the length of the series is unknown; pass length=, or dims= to its statement"
                + (
                    ". The rows of `observation` are the outcomes at one time, and cannot vary with time"
                    if shape
                    else ""
                )
            )
        if not self._entry and shape[-1] == 1 < math.prod(shape):
            raise ModelError(
                f"StateSpace: time is the last axis, so shape {shape} would be series of one value each; pass "
                'df["y"] rather than df[["y"]]'
            )
        sized = copy.copy(self)
        sized._set_length(shape[-self.support.event_ndim])
        return sized

    def __repr__(self) -> str:
        return f"StateSpace(states={self.transition.shape[-1]})"

    @property
    def support(self) -> Support:  # type: ignore[override]
        return real_matrix if self._entry else real_vector

    @property
    def _is_normalised(self) -> bool:
        return not self._is_diffuse

    def _for_each(
        self, function: Callable[..., PyTree], batch: Shape, *series: Array, key: Array | None = None
    ) -> PyTree:
        """`function(system, [key], *series)` for each of a batch, with each series by time and entry."""
        mean = jnp.broadcast_to(self.initial_mean, (*self.initial_mean.shape[:-1], self.transition.shape[-1]))
        loading, diffuse = self._loadings
        matrices = self.transition, self.state_cov, loading, self.noise_cov, mean[..., None], self.initial_cov, diffuse
        arrays = [*matrices, *(each if self._entry else each[..., None] for each in series)]
        batch = np.broadcast_shapes(batch, *(array.shape[:-2] for array in arrays))

        def one(key: Array | None, *arrays: Any) -> PyTree:
            system = kalman.System(*arrays[:7])
            system = system._replace(
                initial_mean=arrays[4][:, 0], diffuse=None if self._is_narrow else arrays[6], sources=self._sources
            )
            return function(system, *([] if key is None else [key]), *arrays[7:])

        if not batch:
            return one(key, *map(jnp.asarray, arrays))
        # What the series share is not batched, so that they share the recursion for the covariance too.
        axes = [0 if math.prod(array.shape[:-2]) > 1 else None for array in arrays]
        flat = [
            a.reshape(a.shape[-2:])
            if axis is None
            else jnp.broadcast_to(a, batch + a.shape[-2:]).reshape(-1, *a.shape[-2:])
            for a, axis in zip(arrays, axes, strict=True)
        ]
        keys = None if key is None else random.split(key, math.prod(batch))
        results = jax.vmap(one, (0, *axes), axis_size=math.prod(batch))(keys, *flat)
        return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)

    def _as_series(self, by_entry: Array) -> Array:
        return by_entry if self._entry else by_entry[..., 0]

    def _compact(self, missing_mask: Tensor) -> Any:
        """One pattern, if all the series have the same."""
        rows = missing_mask.reshape(-1, *missing_mask.shape[missing_mask.ndim - self.support.event_ndim :])
        return (
            rows[0] if isinstance(missing_mask, np.ndarray) and len(rows) and (rows == rows[0]).all() else missing_mask
        )

    def logpdf(self, x: Numbers) -> Array:
        x = as_float(x, "StateSpace.logpdf: x")
        event = self._sized(x.shape).event_shape
        self._require(x.shape[-len(event) :] == event, f"a value must end in shape {event}, but x has {x.shape}")
        xp = namespace(x)
        terms = self._logpdf_present(xp.where(xp.isfinite(x), x, 0), xp.isnan(x))
        return jnp.where(xp.isinf(x).any(tuple(range(-len(event), 0))), -jnp.inf, terms)

    def _logpdf(self, value: Value) -> Array:
        return self._filtered(value.x, np.zeros(value.x.shape[-self.support.event_ndim :], bool))

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        is_empty = missing_mask.all(axes := self.support._axes, keepdims=True)
        return jnp.where(is_empty.squeeze(axes), 0, self._filtered(x, self._compact(missing_mask & ~is_empty)))

    @compiled
    def _filtered(self, x: Array, missing_mask: Tensor) -> Array:
        terms = self._for_each(
            lambda *given: kalman.run_filter(*given)[0], self.batch_shape, x - self.mean_, missing_mask
        )
        return jnp.where(self._is_valid() & ~jnp.isnan(terms), terms, -jnp.inf)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        if not self._is_diffuse or is_traced([self.transition, self._loadings]) or self.transition.ndim > 2:
            return
        (loading, diffuse), length = self._loadings, missing_mask.shape[-self.support.event_ndim]
        for pattern in np.unique(missing_mask.reshape(-1, length, len(loading)), axis=0):
            if (
                not pattern.all()
                and np.trace(_observable(self.transition, loading, ~pattern)) < np.trace(diffuse) - 0.5
            ):
                raise ModelError(_UNSETTLED)

    def _draw(self, key: Array, batch: Shape) -> Array:
        if self._is_diffuse:
            raise ModelError(
                "a diffuse first state cannot be simulated without data; pass the series, with NaN for the values to "
                "forecast, or give initial_mean= and initial_cov="
            )
        simulate = partial(kalman.simulate, length=self._sized(()).event_shape[0])
        return self.mean_ + self._as_series(self._for_each(simulate, batch, key=key)[1])

    def _replicates(self, key: Array, batch: Shape, data: np.ndarray) -> Array:
        def from_smoothed_start(system: kalman.System, key: Array, y: Array, missing_mask: Array) -> Array:
            first, later = random.split(key)
            start = kalman.draw_given(system, first, y, missing_mask)[0][0]
            return kalman.simulate(system._replace(initial_mean=start), later, len(y))[1]

        if not self._is_diffuse:
            return self._draws(key, batch)
        series = np.nan_to_num(data) - self.mean_, self._compact(np.isnan(data))
        return self.mean_ + self._as_series(self._for_each(from_smoothed_start, batch, *series, key=key))

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        drawn = self._for_each(
            kalman.draw_given, self.batch_shape, x - self.mean_, self._compact(missing_mask), key=key
        )[1]
        return jnp.where(missing_mask, self.mean_ + self._as_series(drawn), x)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        return self._as_series(
            self._for_each(kalman.by_entry, self.batch_shape, x - self.mean_, self._compact(missing_mask))
        )

    def states(self, y: Numbers) -> Distribution:
        """The distribution of the states given the series, by time and state, for `ppl.draw`.

        Args:
            y: the series, with NaN where it is missing.

        Returns:
            A distribution with `sample` and `mean`.

        Example:
            >>> print(dist.StateSpace.structural(noise=0, level=1).states([1, np.nan, 2]).mean.ravel().round(3))
            [1.  1.5 2. ]
        """
        return _States(self, y)

    def _moments(self) -> tuple[Array, Array]:
        def one(system: kalman.System) -> tuple[Array, Array]:
            def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
                (mean, cov), moves, loading = state, system.transition, system.observation
                moments = loading @ mean, jnp.diag(loading @ cov @ loading.T + system.noise_cov)
                return (moves @ mean, moves @ cov @ moves.T + system.state_cov), moments

            return lax.scan(step, (system.initial_mean, system.initial_cov), length=self._sized(()).event_shape[0])[1]

        if self._is_diffuse:
            raise self._lacks("moments, with a diffuse first state")
        return jax.tree.map(self._as_series, self._for_each(one, self.batch_shape))

    def _mean(self) -> Numeric:
        return self.mean_ + self._moments()[0]

    def _variance(self) -> Numeric:
        return self._moments()[1]


def _copied_states(transition: Any) -> tuple[int, ...]:
    if is_traced(transition) or transition.ndim > 2:
        return ()
    return tuple(int(row.argmax()) if row.max() == 1 == np.count_nonzero(row) else -1 for row in np.asarray(transition))


def _observable(transition: Any, loading: Any, is_present: np.ndarray | None = None) -> np.ndarray:
    """The projection on the directions of the first state that the outcomes tell of. If that is not known, on all."""
    size = loading.shape[1]
    if is_traced([transition, loading]) or transition.ndim > 2:
        return np.eye(size)
    basis = np.zeros((0, size))
    for flags in np.ones((size, len(loading)), bool) if is_present is None else is_present:
        for row in loading[flags]:
            new = row - basis.T @ (basis @ row)
            if np.linalg.norm(new := new - basis.T @ (basis @ new)) > 1e-9 * np.linalg.norm(row):
                basis = np.vstack([basis, new / np.linalg.norm(new)])
        if len(basis) == size:
            return np.eye(size)
        loading = loading @ transition / max(np.abs(loading).max(), 1e-300)
    return basis.T @ basis


class _States(Family):
    _parts = ("system",)
    support = real_matrix

    def __init__(self, system: StateSpace, y: Numbers) -> None:
        self.y = self._bind("y", y, REAL._replace(description="finite or missing", allows=lambda y: abs(y) != np.inf))
        self.system, self._columns = system._sized(self.y.shape), tuple(column_names(y) or ())
        event = self.system.event_shape
        self._require(self.y.shape[-len(event) :] == event, f"y has shape {self.y.shape}, but the series has {event}")
        if not is_traced(self.y):
            missing_mask = np.isnan(self.y)
            if system._is_diffuse and missing_mask.all(tuple(range(-len(event), 0))).any():
                raise InvalidArgumentError(_UNSETTLED)
            self.system._check_missing(missing_mask)
        self.batch_shape = np.broadcast_shapes(self.y.shape[: -len(event)], system.batch_shape)
        self.event_shape = (event[0], system.transition.shape[-1])

    def __repr__(self) -> str:
        return f"{self.system!r}.states(…)"

    @property
    def _series(self) -> tuple[Array, Array]:
        return jnp.nan_to_num(self.y) - self.system.mean_, jnp.isnan(self.y)

    def _logpdf(self, value: Value) -> Array:
        raise ModelError("StateSpace.states can only be drawn from; pass it to ppl.draw")

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.system._for_each(kalman.draw_given, batch, *self._series, key=key)[0]

    def _mean(self) -> Numeric:
        return self.system._for_each(kalman.smooth, self.batch_shape, *self._series)[0]
