"""Linear Gaussian state-space models, with the states summed out.

A first state is diffuse if its prior is flat. The outcomes settle it if they make its posterior proper. The loading is
the matrix Z. An entry is one of the outcomes at one time, and a gap is a missing entry. An array is traced if it may
depend on a model's parameters, so that its values cannot be read.
"""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._utils.arrays import Numbers, Numeric, PyTree, Shape, Tensor, as_float, is_traced, namespace, snapshot
from ppl._utils.errors import InvalidArgumentError, ModelError, whole_number
from ppl._utils.tables import column_names
from ppl.distributions import _kalman as kalman
from ppl.distributions._base import Distribution
from ppl.distributions._family import REAL, Family, ParameterRange, compiled
from ppl.distributions._linear import is_semidefinite
from ppl.distributions._supports import Support, Value
from ppl.distributions._vector_supports import Repeated, real_vector

SEMIDEFINITE = ParameterRange("symmetric and positive semidefinite", is_semidefinite, 2)
_FINITE = ParameterRange("finite", lambda x: namespace(x).isfinite(x).all((-2, -1)), 2, lambda x: True)
_FINITE_OR_MISSING = REAL._replace(description="finite or missing", allows=lambda y: ~namespace(y).isinf(y))
_MAX_STATES = 1000  # the filter keeps a covariance for each time, which then takes 8 MB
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

    _parts = ("_loading", "_diffuse")  # Z, and the projection on the diffuse directions
    # `AR` and `RandomWalk` set this, as their first state is on the scale of their noise. The filter then skips the
    # extra work that keeps its digits under a very wide first state.
    _is_narrow = False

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
        self._outcome_shape = loading.shape[:-1]  # at one time; () for a series of numbers
        loading = namespace(loading).atleast_2d(loading)
        width, size = loading.shape
        noise = as_float(noise_cov, "StateSpace: noise_cov")
        if not self._outcome_shape and noise.shape[-2:] != (1, 1):
            noise = noise[..., None, None]
        self._is_diffuse = initial_cov is None
        self.transition = self._bind_matrix("transition", transition, size, _FINITE)
        self._copied_from = _copied_states(self.transition)
        self.state_cov = self._bind_matrix("state_cov", state_cov, size, SEMIDEFINITE)
        self.noise_cov = self._bind_matrix("noise_cov", noise, width, SEMIDEFINITE)
        self.initial_mean = self._bind_entries("initial_mean", initial_mean, (size,))
        proper_cov = 0 if initial_cov is None else initial_cov
        self.initial_cov = self._bind_matrix("initial_cov", proper_cov, size, SEMIDEFINITE)
        self._loading = loading
        self._diffuse = _observable(self.transition, loading) if self._is_diffuse else np.zeros((size, size))
        offset = as_float(mean, "StateSpace: mean")
        self._mean_length = offset.shape[self._time_axis] if offset.ndim > len(self._outcome_shape) else 1
        self.mean_ = self._bind_entries("mean_", offset, (self._mean_length, *self._outcome_shape))
        if length is not None or self._mean_length > 1:
            self._set_length(self._mean_length if length is None else length)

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

        def variance(name: str, value: Numbers) -> Array:
            """The square of a standard deviation. A known one must be valid, and a traced negative one gives NaN."""
            scale = as_float(value, f"StateSpace.structural: {name}")
            if not is_traced(scale) and not np.all((scale >= 0) & (scale < np.inf)):
                raise ModelError(f"StateSpace.structural: {name} is a standard deviation, so it cannot be {scale}")
            return namespace(scale).where(scale >= 0, scale**2, np.nan)

        seasons = {} if seasons is None else seasons
        if not isinstance(seasons, Mapping):
            raise ModelError("StateSpace.structural: seasons maps each period to a standard deviation, as in {12: sd}")
        periods = [whole_number("StateSpace.structural: each period", period, 2) for period in seasons]
        if sum(period - 1 for period in periods) > _MAX_STATES:
            raise ModelError(
                f"StateSpace.structural: the periods need over {_MAX_STATES} states; put sines and cosines in mean="
            )
        trend = np.eye(1) if slope is None else np.array([[1.0, 1], [0, 1]])
        # A new seasonal effect is minus the sum of the others, which then each move down one place.
        blocks = [trend, *(np.vstack([-np.ones(n - 1), np.eye(n - 2, n - 1)]) for n in periods)]
        *first_states, size = np.cumsum([0, *map(len, blocks)])
        unit_vectors = np.eye(size)
        step_variances = {0: variance("level", level)}
        if slope is not None:
            step_variances[1] = variance("slope", slope)
        for state, period in zip(first_states[1:], periods, strict=True):
            step_variances[state] = variance(f"seasons[{period}]", seasons[period])
        state_cov = sum(each[..., None, None] * np.diag(unit_vectors[state]) for state, each in step_variances.items())
        start = as_float(initial_mean, "StateSpace.structural: initial_mean")
        return cls(
            block_diag(*blocks),
            state_cov,
            unit_vectors[first_states].sum(0),
            variance("noise", noise)[..., None, None],
            start if start.ndim else start * unit_vectors[0],
            initial_cov,
            mean=mean,
            length=length,
        )

    def _bind_matrix(self, name: str, value: Numbers, size: int, domain: ParameterRange) -> Array:
        """Bind a matrix of this size. A single number is that multiple of the identity."""
        matrix = as_float(value, f"StateSpace: {name}")
        if matrix.shape in ((), (1,)):
            matrix = matrix * np.eye(size)
        self._require(
            matrix.shape[-2:] == (size, size),
            f"{name} has shape {matrix.shape}, but observation makes it {size} × {size}",
        )
        return self._bind(name, matrix, domain)

    def _set_length(self, length: int) -> None:
        length = whole_number("StateSpace: length", length, 1)
        self._require(
            self._mean_length in (1, length), f"mean has {self._mean_length} times, but the series has {length}"
        )
        self.event_shape = (length, *self._outcome_shape)

    @property
    def _time_axis(self) -> int:
        return -self.support.event_ndim

    def _sized(self, shape: Shape) -> "StateSpace":
        """This distribution if it has a length, or else a copy that takes the length of values of this shape."""
        if self.event_shape:
            return self
        if len(shape) < self.support.event_ndim:
            hint = (
                ". The rows of `observation` are the outcomes at one time, and cannot vary with time" if shape else ""
            )
            raise ModelError(
                f"StateSpace: the length of the series is unknown; pass length=, or dims= to its statement{hint}"
            )
        if not self._outcome_shape and shape[-1] == 1 and math.prod(shape) > 1:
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
        return real_matrix if self._outcome_shape else real_vector

    @property
    def _is_normalised(self) -> bool:
        return not self._is_diffuse

    @property
    def _length(self) -> int:
        """The length of the series. `_sized` raises the error if there is none."""
        return self._sized(()).event_shape[0]

    def _for_each(
        self, function: Callable[..., PyTree], batch: Shape, *series: Tensor, key: Array | None = None
    ) -> PyTree:
        """Call `function(system, *series)` for each element of the batch, and stack the results in the batch's shape.

        `system` is a `kalman.System`, and each series arrives by time and entry. With a `key`, the call is
        `function(system, key, *series)`, and each element gets a key of its own.
        """
        size = self.transition.shape[-1]
        # Every array is held as a matrix, so that the batch is all but its last two axes.
        initial_column = jnp.broadcast_to(self.initial_mean, (*self.initial_mean.shape[:-1], size))[..., None]
        matrices = [self.transition, self.state_cov, self._loading, self.noise_cov, initial_column, self.initial_cov]
        arrays = [*matrices, self._diffuse, *(each if self._outcome_shape else each[..., None] for each in series)]
        batch = np.broadcast_shapes(batch, *(array.shape[:-2] for array in arrays))
        count = math.prod(batch)

        def for_one(key: Array | None, arrays: list[Array]) -> PyTree:
            transition, state_cov, loading, noise_cov, column, initial_cov, projection, *own_series = arrays
            diffuse = None if self._is_narrow else projection
            system = kalman.System(
                transition, state_cov, loading, noise_cov, column[:, 0], initial_cov, diffuse, self._copied_from
            )
            return function(system, *own_series) if key is None else function(system, key, *own_series)

        if not batch:
            return for_one(key, [jnp.asarray(array) for array in arrays])

        def flattened(array: Tensor) -> Tensor:
            """The array with one batch axis, or with none if all series share it.

            Series that share their matrices and their gaps then also share the recursion for the covariance.
            """
            matrix_shape = array.shape[-2:]
            if math.prod(array.shape[:-2]) == 1:
                return array.reshape(matrix_shape)
            return jnp.broadcast_to(array, batch + matrix_shape).reshape(count, *matrix_shape)

        flat: PyTree = [flattened(array) for array in arrays]
        axes = [0 if array.ndim == 3 else None for array in flat]
        keys = None if key is None else random.split(key, count)
        results = jax.vmap(for_one, (0, axes), axis_size=count)(keys, flat)
        return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)

    def _as_series(self, by_entry: Array) -> Array:
        """Values by time and entry, less the last axis if the series is of single numbers."""
        return by_entry if self._outcome_shape else by_entry[..., 0]

    def _compact(self, missing_mask: Tensor) -> Tensor:
        """The mask of one series, if all are known to have the same gaps; otherwise the whole mask."""
        masks = missing_mask.reshape(-1, *missing_mask.shape[self._time_axis :])
        is_shared = isinstance(masks, np.ndarray) and len(masks) > 0 and (masks == masks[0]).all()
        return masks[0] if is_shared else missing_mask

    def logpdf(self, x: Numbers) -> Array:
        series = as_float(x, "StateSpace.logpdf: x")
        event = self._sized(series.shape).event_shape
        problem = f"a value must end in shape {event}, but x has {series.shape}"
        self._require(series.shape[self._time_axis :] == event, problem)
        if not is_traced(series):
            self._check_missing(np.isnan(series))
        xp = namespace(series)
        terms = self._logpdf_present(xp.where(xp.isfinite(series), series, 0), xp.isnan(series))
        return jnp.where(xp.isinf(series).any(self.support._axes), -jnp.inf, terms)

    def _logpdf(self, value: Value) -> Array:
        return self._log_likelihood(value.x, np.zeros(value.x.shape[self._time_axis :], bool))

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        # A series with no values would leave a diffuse state unsettled, so it is filtered as if it had no gaps, and
        # its term is then set to 0.
        is_empty = missing_mask.all(self.support._axes, keepdims=True)
        terms = self._log_likelihood(x, self._compact(missing_mask & ~is_empty))
        return jnp.where(is_empty.squeeze(self.support._axes), 0, terms)

    @compiled
    def _log_likelihood(self, x: Array, missing_mask: Tensor) -> Array:
        terms, _ = self._for_each(kalman.run_filter, self.batch_shape, x - self.mean_, missing_mask)
        return jnp.where(~jnp.isnan(terms) & self._is_valid(), terms, -jnp.inf)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Raise if a series has too few values, or the wrong ones, to settle a diffuse first state.

        A wholly missing series passes. Nothing is checked if T is batched, or if T or Z is traced.
        """
        if not self._is_diffuse or is_traced([self.transition, self._loading]) or self.transition.ndim > 2:
            return
        masks = missing_mask.reshape(-1, missing_mask.shape[self._time_axis], len(self._loading))
        for mask in np.unique(masks, axis=0):
            # The trace of a projection is its rank.
            settled_rank = np.trace(_observable(self.transition, self._loading, ~mask))
            if not mask.all() and np.round(settled_rank) < np.round(np.trace(self._diffuse)):
                raise ModelError(_UNSETTLED)

    def _draw(self, key: Array, batch: Shape) -> Array:
        if self._is_diffuse:
            raise ModelError(
                "a diffuse first state cannot be simulated without data; pass the series, with NaN for the values to "
                "forecast, or give initial_mean= and initial_cov="
            )
        _, outcomes = self._for_each(partial(kalman.simulate, length=self._length), batch, key=key)
        return self.mean_ + self._as_series(outcomes)

    def _replicates(self, key: Array, batch: Shape, data: np.ndarray) -> Array:
        """Draw new series like `data`. A diffuse first state has no prior to draw from, so it is drawn given `data`."""
        if not self._is_diffuse:
            return self._draws(key, batch)

        def from_smoothed_start(system: kalman.System, key: Array, y: Array, missing_mask: Array) -> Array:
            start_key, later_key = random.split(key)
            states, _ = kalman.draw_given(system, start_key, y, missing_mask)
            return kalman.simulate(system._replace(initial_mean=states[0]), later_key, len(y))[1]

        deviations = np.nan_to_num(data) - self.mean_
        outcomes = self._for_each(from_smoothed_start, batch, deviations, self._compact(np.isnan(data)), key=key)
        return self.mean_ + self._as_series(outcomes)

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        mask = self._compact(missing_mask)
        _, outcomes = self._for_each(kalman.draw_given, self.batch_shape, x - self.mean_, mask, key=key)
        return jnp.where(missing_mask, self.mean_ + self._as_series(outcomes), x)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        """The log density of each entry given all the others that are present, both earlier and later."""
        terms = self._for_each(kalman.by_entry, self.batch_shape, x - self.mean_, self._compact(missing_mask))
        return self._as_series(terms)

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
        return _SmoothedStates(self, y)

    def _moments(self) -> tuple[Array, Array]:
        if self._is_diffuse:
            raise self._lacks("mean or variance, with a diffuse first state; give initial_mean= and initial_cov=")
        moments = self._for_each(partial(kalman.moments, length=self._length), self.batch_shape)
        return jax.tree.map(self._as_series, moments)

    def _mean(self) -> Numeric:
        return self.mean_ + self._moments()[0]

    def _variance(self) -> Numeric:
        return self._moments()[1]


def _copied_states(transition: Tensor) -> tuple[int, ...]:
    """For each row of T, the one state that it copies, or −1. It is empty unless T is a single known matrix."""
    if is_traced(transition) or transition.ndim > 2:
        return ()
    rows = np.asarray(transition)
    is_copy = (rows.max(1) == 1) & (np.count_nonzero(rows, axis=1) == 1)
    return tuple(np.where(is_copy, rows.argmax(1), -1).tolist())


def _observable(transition: Tensor, loading: Tensor, is_present: np.ndarray | None = None) -> np.ndarray:
    """The projection on the observable subspace of the first state; or the identity, if T is batched or T or Z traced.

    That subspace is spanned by the rows of Z, Z T, Z T² and so on. `is_present` flags, by time and entry, the rows that
    count. By default all do.
    """
    width, size = loading.shape
    if is_traced([transition, loading]) or transition.ndim > 2:
        return np.eye(size)
    if is_present is None:
        is_present = np.ones((size, width), bool)  # later times add no direction, by the Cayley-Hamilton theorem
    basis = np.zeros((0, size))
    rows = np.asarray(loading)
    for flags in is_present:
        for row in rows[flags]:
            new = row - basis.T @ (basis @ row)
            new -= basis.T @ (basis @ new)  # a second pass of Gram-Schmidt removes the rounding of the first
            # The threshold is far above rounding, and a direction below it is too faint to settle a state.
            if np.linalg.norm(new) > 1e-9 * np.linalg.norm(row):
                basis = np.vstack([basis, new / np.linalg.norm(new)])
        if len(basis) == size:
            return np.eye(size)
        rows = rows @ np.asarray(transition) / max(abs(rows).max(), 1e-300)  # rescaled, so that it cannot overflow
    return basis.T @ basis


class _SmoothedStates(Family):
    """The states of a `StateSpace` given its series y, by time and state."""

    _parts = ("system",)
    support = real_matrix

    def __init__(self, system: StateSpace, y: Numbers) -> None:
        self.y = self._bind("y", y, _FINITE_OR_MISSING)
        self.system = system._sized(self.y.shape)
        self._columns = tuple(column_names(y) or ())
        event = self.system.event_shape
        self._require(self.y.shape[-len(event) :] == event, f"y has shape {self.y.shape}, but the series has {event}")
        if not is_traced(self.y):
            missing_mask = np.isnan(self.y)
            if system._is_diffuse and missing_mask.all(system.support._axes).any():
                raise InvalidArgumentError(_UNSETTLED)
            self.system._check_missing(missing_mask)
        self.batch_shape = np.broadcast_shapes(self.y.shape[: -len(event)], system.batch_shape)
        self.event_shape = (event[0], system.transition.shape[-1])

    def __repr__(self) -> str:
        return f"{self.system!r}.states(…)"

    @property
    def _series(self) -> tuple[Array, Array]:
        """The series less its mean, and the flags of its missing entries."""
        return jnp.nan_to_num(self.y) - self.system.mean_, jnp.isnan(self.y)

    def _logpdf(self, value: Value) -> Array:
        raise ModelError("StateSpace.states can only be drawn from; pass it to ppl.draw")

    def _draw(self, key: Array, batch: Shape) -> Array:
        return self.system._for_each(kalman.draw_given, batch, *self._series, key=key)[0]

    def _mean(self) -> Numeric:
        return self.system._for_each(kalman.smooth, self.batch_shape, *self._series)[0]
