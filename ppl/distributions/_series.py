"""Distributions of sequences, with time on the first event axis.

A gap is a missing entry of a series. Shocks, or innovations, are the fresh noise at each time. `_standardised` writes a
series as a location and a scale on standard noise. That and the other overridden methods are described in `_base.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl._utils.arrays import Numbers, Numeric, Shape, Tensor, as_float, namespace
from ppl._utils.errors import ModelError, at, first, whole_number
from ppl.distributions._base import Distribution, ScaledInnovations, ScaledSteps
from ppl.distributions._derived import Derived, not_circular
from ppl.distributions._family import POSITIVE, REAL, Family
from ppl.distributions._real import Normal
from ppl.distributions._state_space import StateSpace
from ppl.distributions._supports import Integers, Interval, Mask, Support, Value, circle, real
from ppl.distributions._vector_supports import Repeated, pad, real_vector

_COEFFICIENTS = REAL.vector()


def steps_of(x: Array, start: Numeric) -> Array:
    """Each value less the one before it, along the last axis. `start` comes before the first."""
    return x - jnp.concatenate([jnp.broadcast_to(start, (*x.shape[:-1], 1)), x[..., :-1]], axis=-1)


def lagged(x: Array, order: int) -> Array:
    """The series one step back, two steps back and so on, on the last axis but one, with zeros before its start."""
    padded = pad(x, order, 0)
    return jnp.stack([padded[..., order - 1 - k :][..., : x.shape[-1]] for k in range(order)], axis=-2)


def innovations(x: Array, coefficients: Array) -> Array:
    """Each value less its prediction from the earlier ones. The coefficients are by time and lag."""
    return x - jnp.sum(coefficients.mT * lagged(x, coefficients.shape[-1]), -2)


class _KalmanGaps(Family):
    """A series whose gaps are left to the Kalman filter."""

    _time_axis = -1

    def _state_space(self) -> StateSpace:
        """The same distribution, as a state-space model."""
        raise NotImplementedError

    def _narrow_state_space(
        self, transition: Numeric, shocks: Numeric, loading: Numeric, initial: Numeric, mean: Numeric
    ) -> StateSpace:
        """A state space with no noise in its outcomes, and a first state of mean 0 and covariance `initial`.

        It is marked as narrow: that covariance is on the scale of `shocks`, so the filter needs no care for a wide one.
        """
        system = StateSpace(transition, shocks, loading, 0, 0, initial, mean=mean, length=self.event_shape[0])
        return system._with(_is_narrow=True)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Accept any pattern of missing entries."""

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        return self._if_valid(self._state_space()._logpdf_present(x, missing_mask))

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        return self._state_space()._draw_missing(key, x, missing_mask)

    def _logpdf_by_entry(self, x: Array, missing_mask: Tensor) -> Array:
        return self._state_space()._logpdf_by_entry(x, missing_mask)


class Walks(Repeated):
    """Sequences whose steps lie in a scalar support. Their unconstrained coordinates are those of the steps.

    `start` is what the steps' running sums are added to, which may differ by time.
    """

    def __init__(self, step: Support, start: Tensor) -> None:
        super().__init__(step)
        self.start = start
        self.description = f"a sequence in which each step is {step.description}"

    def contains(self, x: Tensor) -> Tensor:
        xp = np if isinstance(x, np.ndarray) and isinstance(self.start, np.ndarray) else jnp
        return super().contains(xp.diff(x - self.start, prepend=0))

    def interior(self, event_shape: Shape) -> Numeric:
        step = self.base.interior(())
        times = np.arange(1, event_shape[0] + 1)
        travelled = step * times
        return self.start + travelled

    def constrain(self, u: Array) -> tuple[Value, Array]:
        steps, log_jacobian = self.base.constrain(u)
        return Value(jnp.cumsum(steps.x, -1) + self.start, source=steps), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        return self.base.unconstrain(steps_of(x - self.start, 0.0))


class RandomWalk(Derived, _KalmanGaps):
    """`length` values, each the one before plus a draw of `step`. The first is `start` plus a draw.

    A `step` or `start` with a batch shape gives that many walks.

    Args:
        step: a distribution of single numbers.
        length: how many values.
        start: the value before the first.
        drift: added to each step; its last axis is time.

    Example:
        >>> print(dist.RandomWalk(dist.Normal(0, 1), 2).logpdf([1, 1]).round(3))
        -2.338
    """

    _time_axis = -1
    _classes = None  # a sum of classes' numbers is no class
    drift: Array | None = None

    def __init__(self, step: Distribution, length: int, start: Numbers = 0, *, drift: Numbers | None = None) -> None:
        super().__init__(step)
        self.start = self._bind("start", start, REAL)
        self.event_shape = (whole_number("RandomWalk: length", length, 1),)
        if drift is not None:
            self.drift = self._bind_entries("drift", drift, self.event_shape)
        for name, shift in {"start": self.start, "drift": self.drift}.items():
            if step.support.is_discrete and shift is not None:
                self._require(shift == namespace(shift).floor(shift), f"the {name} of whole-number steps must be whole")

    @property
    def _step_counts(self) -> np.ndarray:
        return np.arange(1, self.event_shape[0] + 1)

    @property
    def _baseline(self) -> Array:
        """The walk with no random steps."""
        if self.drift is None:
            return self.start[..., None]
        return self.start[..., None] + (self.drift * np.ones(self.event_shape)).cumsum(-1)

    @property
    def support(self) -> Support:  # type: ignore[override]
        step = self.base.support
        if step is real:
            return real_vector
        bounds = (None if bound is None else bound[..., None] for bound in (step.low, step.high))
        kind = Integers if step.is_discrete else Interval
        return Walks(step if step is circle else kind(*bounds), self._baseline)

    @property
    def _has_atoms(self) -> bool:
        return self.base._has_atoms

    def _logpdf(self, value: Value) -> Array:
        if value.source is None:  # otherwise it holds the steps that the walk was built from
            return self._by_step(value.x).sum(-1)
        steps = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), value.source)
        return self.base._logpdf_at(steps).sum(0)

    def _draw(self, key: Array, batch: Shape) -> Array:
        steps = self.base._draws(key, self.event_shape + batch)
        return self._baseline + jnp.moveaxis(jnp.cumsum(steps, 0), 0, -1)

    def _by_step(self, x: Array) -> Array:
        """The log density of each step. Time goes first meanwhile, so that the batch lines up with the step's."""
        x = jnp.broadcast_to(x, np.broadcast_shapes(x.shape, self.batch_shape + self.event_shape))
        steps = steps_of(x, self.start[..., None]) - (0 if self.drift is None else self.drift)
        return jnp.moveaxis(self.base.logpdf(jnp.moveaxis(steps, -1, 0)), 0, -1)

    def _state_space(self) -> StateSpace:
        step = self.base
        if type(step) is not Normal:
            raise ModelError(
                f"{self!r} has no closed form for a value given its neighbours, which takes Normal steps; observe the "
                "steps themselves, np.diff(y), or make the walk a ppl.param that is observed with a little noise"
            )
        variance = step.scale[..., None, None] ** 2
        mean = self._baseline + step.loc[..., None] * self._step_counts
        return self._narrow_state_space(transition=1, shocks=variance, loading=1, initial=variance, mean=mean)

    def _check_missing(self, missing_mask: np.ndarray) -> None:
        """Raise if a value is present after a gap, unless the steps are normal, which allows any gaps."""
        inner = missing_mask[..., :-1] & ~missing_mask[..., 1:]
        if type(self.base) is not Normal and inner.any():
            raise ModelError(
                f"the value{at(first(inner))} is missing and a later one is not, but the steps of {self!r} have no "
                "closed form across a gap; fill it with observe(…, impute=True), or make the walk a ppl.param that is "
                "observed with noise"
            )

    def _logpdf_present(self, x: Array, missing_mask: Tensor) -> Array:
        if type(self.base) is Normal:
            return super()._logpdf_present(x, missing_mask)
        return jnp.where(missing_mask, 0, self._by_step(x)).sum(-1)

    def _draw_missing(self, key: Array, x: Array, missing_mask: Tensor) -> Array:
        if type(self.base) is Normal:
            return super()._draw_missing(key, x, missing_mask)
        # Only the end is missing, so a fresh walk is shifted to pass through the last value that is present.
        walk = self._draws(key, np.broadcast_shapes(x.shape[:-1], self.batch_shape))
        is_last = ~missing_mask & pad(jnp.asarray(missing_mask), 0, 1)[..., 1:]
        shift = jnp.where(is_last, x - walk, 0).sum(-1, keepdims=True)
        return jnp.where(missing_mask, walk + shift, x)

    def _standardised(self) -> ScaledSteps | None:
        step = self.base._standardised()
        if step is None or self.support is not real_vector:
            return None
        if jax.tree_util.all_leaves([step.noise]):  # a user's subclass, whose parameters cannot be given a time axis
            return None
        noise = jax.tree.map(lambda leaf: leaf[..., None], step.noise)
        noise.batch_shape += (1,)
        loc = step.loc[..., None] if self.drift is None else step.loc[..., None] + self.drift
        return ScaledSteps(loc, step.scale[..., None], noise, self.start[..., None])

    def _mean(self) -> Numeric:
        return self._baseline + not_circular(self.base).mean[..., None] * self._step_counts

    def _variance(self) -> Numeric:
        return not_circular(self.base).variance[..., None] * self._step_counts


class AR(_KalmanGaps):
    """`length` values whose deviations from `mean` follow xₜ = Σₖ coefficients[k] xₜ₋₁₋ₖ + Normal(0, scale).

    Args:
        coefficients: one for each lag, lag 1 first.
        scale: the standard deviation of the noise.
        length: how many values.
        start: the deviations before the first, oldest first; or "stationary"; or None for zeros.
        mean: its last axis is time.

    Example:
        >>> print(dist.AR([0.5], 1, 2).logpdf([1, 1]).round(3))
        -2.463
    """

    support = real_vector
    start: Array | None = None
    mean_: Numeric = 0.0

    def __init__(
        self,
        coefficients: Numbers,
        scale: Numbers,
        length: int,
        *,
        start: Numbers | str | None = None,
        mean: Numbers = 0,
    ) -> None:
        by_lag = as_float(coefficients, "AR: coefficients")
        self.coefficients = self._bind("coefficients", namespace(by_lag).atleast_1d(by_lag), _COEFFICIENTS)
        self.scale = self._bind("scale", scale, POSITIVE)
        self.event_shape = (whole_number("AR: length", length, 1),)
        self._is_stationary = isinstance(start, str)
        if isinstance(start, str):
            self._require(start == "stationary", f'start must be the earlier deviations or "stationary", not {start!r}')
            self._require(self._has_stationary_state(), 'start="stationary" needs coefficients that do not explode')
        elif start is not None:
            self.start = self._bind_entries("start", start, self.coefficients.shape[-1:])
        if not (isinstance(mean, int) and mean == 0):
            self.mean_ = self._bind_entries("mean_", mean, self.event_shape)

    def _shorter_orders(self) -> tuple[Array, Array]:
        """The coefficients that best predict the stationary series from 0, 1, … lags, and the variances of the errors.

        Levinson's recursion runs down from the full order, for noise of variance 1. The coefficients are by order and
        lag, padded with zeros. The variance of order 0 is NaN if the series is not stationary.
        """
        xp = namespace(self.coefficients)
        predictor = self.coefficients
        batch = predictor.shape[:-1]
        predictors = [predictor]
        variances = [xp.ones(batch)]
        for dropped in range(1, self.coefficients.shape[-1] + 1):
            partial_correlation = predictor[..., -1:]
            nearer = predictor[..., :-1]
            with np.errstate(all="ignore"):
                unexplained = xp.where(abs(partial_correlation) < 1, 1 - partial_correlation**2, np.nan)
            predictor = (nearer + partial_correlation * nearer[..., ::-1]) / unexplained
            predictors.insert(0, xp.concatenate([predictor, xp.zeros((*batch, dropped))], -1))
            variances.insert(0, variances[0] / unexplained[..., 0])
        return xp.stack(predictors, -2), xp.stack(variances, -1)

    def _has_stationary_state(self) -> Mask:
        _, variances = self._shorter_orders()
        return variances[..., 0] < np.inf

    def _is_valid(self) -> Mask:
        is_valid = super()._is_valid()
        return is_valid & self._has_stationary_state() if self._is_stationary else is_valid

    def _standardised(self) -> ScaledInnovations:
        coefficients = self.coefficients[..., None, :]
        scale = self.scale[..., None]
        if self._is_stationary:  # each of the first values is predicted from as many as come before it
            predictors, variances = self._shorter_orders()
            orders = np.minimum(np.arange(self.event_shape[0]), self.coefficients.shape[-1])
            coefficients = predictors[..., orders, :]
            scale = scale * variances[..., orders] ** 0.5
        loc = self.mean_ if self.start is None else self._respond(coefficients, self.start) + self.mean_
        return ScaledInnovations(namespace(loc).asarray(loc), scale, Normal(0, 1), coefficients)

    def _logpdf(self, value: Value) -> Array:
        form = self._standardised()
        shocks = innovations(value.x - form.loc, form.coefficients)
        return Normal(0, form.scale)._logpdf(Value(shocks)).sum(-1)

    def _respond(self, coefficients: Array, start: Numeric = 0.0, shocks: Numeric = 0.0) -> Array:
        """Run the autoregression on these shocks, from the earlier deviations `start`, and return its deviations."""

        def step(latest_first: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            weights, shock = now
            x = jnp.sum(weights * latest_first, -1) + shock
            return jnp.concatenate([x[..., None], latest_first[..., :-1]], -1), x

        shape = np.broadcast_shapes(jnp.shape(shocks), self.batch_shape + self.event_shape)
        weights_by_time = jnp.moveaxis(jnp.broadcast_to(coefficients, (*shape, coefficients.shape[-1])), -2, 0)
        shocks_by_time = jnp.moveaxis(jnp.broadcast_to(shocks, shape), -1, 0)
        earlier = jnp.broadcast_to(start, weights_by_time.shape[1:]).astype(float)
        _, deviations = lax.scan(step, earlier[..., ::-1], (weights_by_time, shocks_by_time))
        return jnp.moveaxis(deviations, 0, -1)

    def _draw(self, key: Array, batch: Shape) -> Array:
        form = self._standardised()
        noise = jnp.moveaxis(random.normal(key, self.event_shape + batch), 0, -1)
        return form.loc + self._respond(form.coefficients, shocks=form.scale * noise)

    def _state_space(self) -> StateSpace:
        """The state holds the latest deviations, and moves by the companion matrix."""
        order = self.coefficients.shape[-1]
        latest = np.eye(order)[0]
        variance = self.scale[..., None, None] ** 2
        shocks = variance * np.diag(latest)
        initial = shocks
        if self._is_stationary:
            predictors, variances = self._shorter_orders()
            # The shorter predictors map the first `order` values to independent noise. The inverse of that map gives
            # the stationary covariance of the state.
            whitening = innovations(jnp.eye(order), predictors[..., None, :-1, :]) / variances[..., None, :-1] ** 0.5
            root = jnp.linalg.inv(whitening)
            initial = variance * root.mT @ root
        companion = latest[:, None] * self.coefficients[..., None, :] + np.eye(order, k=-1)
        return self._narrow_state_space(companion, shocks, latest, initial, self._standardised().loc)

    def _mean(self) -> Numeric:
        return self._standardised().loc

    def _variance(self) -> Numeric:
        return self._state_space().variance
