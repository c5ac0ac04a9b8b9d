"""Partial centring of a parameter whose prior has an unknown scale (after Gorinova, Moore and Hoffman 2020).

For z = m + s ε, suppose that the likelihood of z is that of one normal pseudo-observation, with gradient
g − λ (s ε + κ m − z̄). κ is 1 if the data sees z itself, and 0 if other parameters can make up for a change of m. Given
m and s, a standard normal ε then has

    variance v = 1 / (1 + λ s²)    and mean s v (g − λ (κ m − z̄)),

and the sampler moves in w, which is ε standardised by those. The degree of centring, 1 − v, thus follows the scale: w
is non-centred in the neck of a funnel, and centred where the data decides z. Any g, λ, κ and z̄ give the same posterior.

In the code m is `loc`, s is `scale`, ε is `noise`, and w is `u`. A *standardised* prior is one split into m, s and ε.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.epochs import library_code
from ppl._language.layout import Layout
from ppl._rewrites.interfaces import MappedSite, Parameters, Reparameterisation, RunState
from ppl._utils.arrays import Numeric, Shape, Tensor, namespace
from ppl.distributions import Distribution
from ppl.distributions._family import log_density_at
from ppl.distributions._supports import Value

_LEAST_CORRELATION = 0.5  # that is assumed of z and its gradient: halfway between no evidence and an exact line


class PseudoObservation(NamedTuple):
    """The parameters that every partial centring has. The defaults make a site non-centred."""

    precision: Tensor | float = 0.0  # λ
    slope: Tensor | float = 0.0  # g
    anchor: Tensor | float = 0.0  # z̄
    unit: Tensor | float = 1.0  # of w
    coupling: Tensor | float = 1.0  # κ
    degree: Tensor | float = 0.0  # 1 − v at the typical scale, for the record

    @classmethod
    def of(cls, parameters: Parameters) -> "PseudoObservation":
        """The pseudo-observation in a site's tuned parameters, or the non-centred one if it has none."""
        return cls(*(parameters[name] for name in cls._fields)) if parameters else NON_CENTRED

    def pull(self, loc: Tensor) -> Tensor:
        """The likelihood's gradient at ε = 0."""
        coupled = self.coupling * loc
        distance = coupled - self.anchor
        restoring = self.precision * distance
        return self.slope - restoring

    def standardising(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The shift and the factor in ε = shift + factor × w."""
        variance = 1 / (1 + self.precision * scale * scale)
        return scale * variance * self.pull(loc), namespace(variance).sqrt(variance) / self.unit


NON_CENTRED = PseudoObservation()


class Draw(NamedTuple):
    """What `refit` and `move` need of a draw. None of it depends on the site's centring."""

    noise: Tensor  # ε
    score: Tensor  # the gradient of ε's own log density
    prior: Any  # standardised, and without its `noise`
    z: Array


class Mapped(NamedTuple):
    """What a partial centring makes of w."""

    z: Array
    noise: Array
    log_factor: Array  # of dε/dw, in terms
    log_scale: Array  # of dz/dε, in terms


class PartialCentring(Reparameterisation):
    """The base of the partial centrings. Each subclass serves one type of standardised prior.

    A site with `centered=False` is not tuned: it has no parameters, and stays non-centred.
    """

    is_standardised = True
    prior_type: ClassVar[type]
    event_ndims: ClassVar[dict[str, int]] = {}  # the axes that each array of the prior has beyond the site's

    def __init__(self, name: str, shape: Shape, is_tuned: bool = True) -> None:
        super().__init__(name, shape)
        self.is_tuned = is_tuned

    @classmethod
    def find(cls, layout: Layout) -> Sequence[Reparameterisation]:
        return [
            cls(name, layout.coordinates.shapes[name], name in layout.tunable)
            for name, prior_type in layout.prior_types.items()
            if prior_type is cls.prior_type and (name in layout.tunable or not layout.sites[name].centered)
        ]

    def from_sampler(self, prior: Any, u: Array, parameters: Parameters) -> Mapped:
        """The site at w = u. ε must come straight from w: by way of z it would be lost to rounding deep in a funnel."""
        raise NotImplementedError

    def to_sampler(self, prior: Any, z: Array, parameters: Parameters) -> Array:
        """The w at which the site is z."""
        raise NotImplementedError

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        return self.transformed(prior._standardised(), prior._is_valid(), u, state)

    def inverse(self, prior: Distribution, unconstrained: Array, state: RunState) -> Array:
        return self.to_sampler(prior._standardised(), unconstrained, state.centring.get(self.name, {}))

    def transformed(self, prior: Any, is_valid: Numeric, u: Array, state: RunState) -> MappedSite:
        """`forward`, for a prior that is standardised already.

        The log prior is computed from ε, and is −∞ unless `is_valid`. A tuned site also records a `Draw`.
        """

        def log_density(noise: Array) -> Array:
            return log_density_at(prior.noise, Value(noise))[1]

        with library_code():
            z, noise, log_factor, log_scale = self.from_sampler(prior, u, state.centring.get(self.name, {}))
            log_factor = jnp.broadcast_to(log_factor, u.shape)
            log_prior = jnp.where(jnp.all(is_valid), log_density(noise) + jnp.sum(log_factor), -jnp.inf)
            draw = Draw(noise, jax.grad(log_density)(noise), self._stored(prior), z) if self.is_tuned else None
        return MappedSite(z, log_factor + log_scale, draw, log_prior)

    def _stored(self, prior: Any) -> Any:
        """The prior's arrays, each with all the site's axes, so that they broadcast once axes of draws come first."""
        arrays = {name: array for name, array in prior._asdict().items() if name != "noise"}
        ndims = {name: len(self.shape) + self.event_ndims.get(name, 0) for name in arrays}
        return prior._replace(noise=None, **{name: jnp.array(arrays[name], ndmin=ndims[name]) for name in arrays})

    def initial(self) -> Parameters:
        return self.filled(PseudoObservation(precision=1, degree=0.5)._asdict())

    def trial(self) -> Parameters:
        """Arbitrary parameters at which the compiled model is checked. None of the five in the map is 0 or 1."""
        return self.filled(PseudoObservation(precision=0.7, slope=0.2, anchor=0.3, unit=1.1, coupling=0.8)._asdict())

    def filled(self, numbers: Mapping[str, float]) -> Parameters:
        """Parameters that have these values in every element, or none if the site is not tuned."""
        return {name: np.full(self.shape, number, float) for name, number in numbers.items() if self.is_tuned}


def moments(a: Tensor, b: Tensor, is_used: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each element, the sums of a², b² and a b over the draws that are used.

    The arrays are by chain and draw. Each chain's mean is subtracted first.
    """

    def deviations(x: Tensor) -> np.ndarray:
        chain_means = _mean(x, 1, is_used)[:, None]
        centred = np.asarray(x) - chain_means
        return centred if np.all(is_used) else np.where(is_used, centred, 0)

    a = deviations(a)
    b = deviations(b)
    return (a * a).sum((0, 1)), (b * b).sum((0, 1)), (a * b).sum((0, 1))


def _mean(x: Tensor, axis: int | tuple[int, int], is_used: np.ndarray | bool) -> np.ndarray:
    """The mean over the draws that are used."""
    return np.mean(x, axis) if np.all(is_used) else np.where(is_used, x, 0).sum(axis) / np.sum(is_used, axis)


def is_beyond_rounding(gradient: Tensor, draws: Draw) -> np.ndarray:
    """Whether each entry of the likelihood's gradient in ε is large enough to trust. At a tiny scale it is rounding."""
    return np.abs(gradient) > 1e4 * np.finfo(draws.score.dtype).eps  # a judgement: about four digits are left


def _coupling(deviation: Tensor, loc: Tensor, likelihood: Tensor, is_used: np.ndarray | bool) -> np.ndarray:
    """κ: the ratio of the coefficients of m and of z − m, in a regression of the likelihood's gradient on both.

    `deviation` is z − m. The ratio is clipped to [0, 1], and is 1 if m never varies or the ratio is undefined.
    """
    if (loc == loc[:1, :1]).all():
        return np.ones(deviation.shape[2:])
    deviation_squares, loc_squares, cross = moments(deviation, loc, is_used)
    with_deviation, with_loc = (moments(each, likelihood, is_used)[2] for each in (deviation, loc))
    # By Cramer's rule, without the determinant, which cancels in the ratio.
    of_loc = deviation_squares * with_loc - cross * with_deviation
    of_deviation = loc_squares * with_deviation - cross * with_loc
    ratio = of_loc / of_deviation
    return np.nan_to_num(ratio, nan=1).clip(0, 1)


def regressed(
    draws: Draw, likelihood: Tensor, scale: Tensor, is_used: np.ndarray | bool = True, fits_coupling: bool = True
) -> PseudoObservation:
    """The pseudo-observation from a regression of `likelihood`, the likelihood's gradient in z, on z.

    `is_used` flags the draws that are used. An element that has none is left non-centred.
    """
    loc = draws.prior.loc
    coupling = _coupling(draws.z - loc, loc, likelihood, is_used) if fits_coupling else np.ones(draws.z.shape[2:])
    z = draws.z - (1 - coupling) * loc
    z_squares, gradient_squares, cross = moments(z, likelihood, is_used)
    # λ is minus the regression's slope. That is noisy where other elements move the gradient more than z does, so
    # it has a floor.
    precision = np.maximum(-cross, _LEAST_CORRELATION * np.sqrt(z_squares * gradient_squares)) / z_squares
    estimates = precision, _mean(likelihood, (0, 1), is_used), _mean(z, (0, 1), is_used)
    precision, slope, anchor = (np.where(np.isfinite(x) & np.isfinite(precision), x, 0) for x in estimates)
    typical_variance = np.exp(2 * np.log(scale).mean((0, 1)))
    ratio = precision * typical_variance
    return PseudoObservation(precision, slope, anchor, np.ones_like(precision), coupling, ratio / (1 + ratio))
