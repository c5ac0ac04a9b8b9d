"""Fit the weights of `uncentring` to warm-up draws and their gradients. Arrays are indexed by chain and draw first."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import jax
import numpy as np

from ppl._arrays import PyTree, Tensor
from ppl._compiler import host
from ppl._compiler.graph import trace
from ppl._compiler.recent import traced
from ppl._modeling.layout import Nesting
from ppl._modeling.uncentring import Standardisation, Sweep, Weights, noise_of, to_sampler
from ppl._target import Coordinates
from ppl.distributions._base import Standardised

_LEAST_CORRELATION = 0.5
# `Weights`, in a checkpoint
_STORED = ("precision", "slope", "anchor", "unit", "sums", "coupling", "degree", "nested", "share")
Tuning = dict[str, Weights]


def _moments(a: PyTree, b: PyTree, counts: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sums of a², b² and a b for each element, over the draws that count, with each chain about its own mean."""
    if np.all(counts):
        a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    else:
        a, b = (np.where(counts, x - _mean(x, 1, counts)[:, None], 0) for x in (a, b))
    return (a * a).sum((0, 1)), (b * b).sum((0, 1)), (a * b).sum((0, 1))


def _mean(x: PyTree, axis: int | tuple[int, int], counts: np.ndarray | bool) -> np.ndarray:
    return x.mean(axis) if np.all(counts) else np.where(counts, x, 0).sum(axis) / np.sum(counts, axis)


def _misfit(w: Tensor, gradient: Tensor) -> float:
    """Half the Fisher divergence of the coordinates from their best normals: 0 if normal and independent."""
    spread, curvature, cross = _moments(w, gradient)
    return np.nan_to_num(np.sum(np.sqrt(spread * curvature) + cross), nan=np.inf)


def _coupling(deviation: Tensor, loc: Tensor, likelihood: Tensor, counts: np.ndarray | bool) -> np.ndarray:
    """The ratio of the coefficients of m and of z − m, in a regression of the likelihood's gradient on both."""
    if (loc == loc[:1, :1]).all():
        return np.ones(deviation.shape[2:])
    own, other, shared = _moments(deviation, loc, counts)
    with_own, with_other = (_moments(each, likelihood, counts)[2] for each in (deviation, loc))
    return np.nan_to_num((own * with_other - shared * with_own) / (other * with_own - shared * with_other), nan=1).clip(
        0, 1
    )


def _regressed(
    draws: Standardisation, likelihood: Tensor, scale: Tensor, counts: np.ndarray | bool = True, is_nested: bool = False
) -> Weights:
    """From the likelihood's gradient against z, at the draws that count. With none, an element is non-centred."""
    loc = draws.prior.loc
    coupling = np.ones(draws.z.shape[2:]) if is_nested else _coupling(draws.z - loc, loc, likelihood, counts)
    z = draws.z - (1 - coupling) * loc
    spread, curvature, cross = _moments(z, likelihood, counts)
    # Where other elements move that gradient more than z does, the slope is noisy, so it has a floor.
    precision = np.maximum(-cross, _LEAST_CORRELATION * np.sqrt(spread * curvature)) / spread
    means = (_mean(x, (0, 1), counts) for x in (likelihood, z))
    precision, slope, anchor = (np.where(np.isfinite(x) & np.isfinite(precision), x, 0) for x in (precision, *means))
    ratio = precision * np.exp(2 * np.log(scale).mean((0, 1)))
    return Weights(precision, slope, anchor, np.ones_like(precision), np.array(False), coupling, ratio / (1 + ratio))


def _coordinate(draws: Standardisation, weights: Weights) -> Tensor:
    shift, factor = weights.standardising(draws.prior.loc, draws.prior.scale)
    return (draws.noise - shift) / factor


def _counts(pull: Tensor, draws: Standardisation) -> np.ndarray:
    """Whether the likelihood's part of the gradient in ε is more than rounding, as at a tiny scale it is not."""
    return np.abs(pull) > 1e4 * np.finfo(draws.score.dtype).eps


def _fit_swept(draws: Standardisation, likelihood: Tensor, pull: Tensor, stiffness: float, share: Tensor) -> Weights:
    """`pull` is the gradient in the intercept. The shares and the precisions follow from each other in turn."""
    scale, fitted = draws.prior.scale, []
    for _ in range(3):
        contrasts = draws._replace(z=draws.z - (draws.z @ share)[..., None])
        new = _regressed(contrasts, likelihood - share * pull, scale, _counts(scale * likelihood, draws), True)
        fitted.append(new._replace(share=share))
        share = np.nan_to_num(new.precision / (new.precision.sum() + stiffness))
    # Along the common shift there is so little precision that the slopes must cancel exactly, under the same shares.
    return fitted[-1]._replace(precision=fitted[-2].precision)


def _fit_elements(old: Weights, gradient: np.ndarray, draws: Standardisation, kind: str) -> Weights:
    loc, scale = draws.prior.loc, draws.prior.scale
    if old.sums:
        gradient = np.cumsum(gradient[..., ::-1], -1)[..., ::-1]
    # The gradient in ε does not depend on a site's own weights.
    by_noise = gradient / old.standardising(loc, scale)[1]
    rest = by_noise - draws.score
    new = _regressed(draws, rest / scale, scale, _counts(rest, draws), kind == "nested")
    if kind != "walk":
        return new
    # Running sums need all the steps in the same units.
    new = new._replace(unit=np.exp(np.log(scale).mean((0, 1))) * np.sqrt(1 - new.degree).clip(1e-8))
    w, by_step = _coordinate(draws, new), by_noise * new.standardising(loc, scale)[1]
    return new._replace(sums=np.array(_misfit(np.cumsum(w, -1), -np.diff(by_step, append=0)) < _misfit(w, by_step)))


def _as_prior(stored: Standardised) -> Standardised:
    return stored._replace(is_matrix=stored.coefficients is None)


def _vector_coordinate(weights: Weights, draw: Standardisation) -> Tensor:
    return to_sampler(_as_prior(draw.prior), draw.z, weights)


def _likelihood_gradient(weights: Weights, draw: Standardisation, gradient: jax.Array) -> Tensor:
    """The whole gradient in z, less that of the site's own prior."""
    prior = _as_prior(draw.prior)
    maps = partial(to_sampler, prior, weights=weights), partial(noise_of, prior)
    return jax.vjp(lambda z: [each(z) for each in maps], draw.z)[1]([gradient, -draw.score])[0]


def _for_each_draw(function: Callable[..., Tensor], weights: Weights, *draws: PyTree) -> np.ndarray:
    """On the host, which spares a compilation."""
    arguments = jax.tree.map(lambda a: np.asarray(a, float), (weights, *draws))
    each = jax.vmap(jax.vmap(function, (None, *[0] * len(draws))), (None, *[0] * len(draws)))
    key = function, jax.tree.structure(arguments), tuple(leaf.shape for leaf in jax.tree.leaves(arguments))
    with jax.enable_x64(True):
        return host.evaluate(traced.get(key, lambda: trace(each, *arguments)), arguments)


def _fit_vector(old: Weights, gradient: np.ndarray, draws: Standardisation) -> Weights:
    scale = draws.prior.scale
    scale = np.linalg.norm(scale, axis=-1) if draws.prior.coefficients is None else scale
    return _regressed(draws, _for_each_draw(_likelihood_gradient, old, draws, gradient), scale)


class Centring:
    """A model's `Tuner`. `kinds` says of each site if it has "elements", or is a "walk" or a "vector"."""

    def __init__(self, coordinates: Coordinates, kinds: dict[str, str], nesting: Nesting) -> None:
        self._coordinates, self._nesting = coordinates, nesting
        self._kinds = kinds | dict.fromkeys(nesting.parents, "nested") | dict.fromkeys(nesting.intercepts, "swept")

    def _filled(self, numbers: Weights) -> Tuning:
        def filled(shape: tuple[int, ...], kind: str) -> Weights:
            weights = numbers._replace(share=numbers.share / shape[0] if kind == "swept" else 0)
            return Weights(*(np.full(shape, number, float) for number in weights))._replace(sums=np.array(numbers.sums))

        return {name: filled(self._coordinates.shapes[name], kind) for name, kind in self._kinds.items()}

    @cached_property
    def initial(self) -> Tuning:
        return self._filled(Weights(precision=1, degree=0.5, share=1))

    @property
    def trial(self) -> Tuning:
        return self._filled(Weights(precision=0.7, slope=0.2, anchor=0.3, unit=1.1, sums=True, coupling=0.8, share=0.6))

    def refit(self, tuning: Tuning, gradients: np.ndarray, standardised: PyTree) -> Tuning:
        """`standardised` has a `Standardisation` for each site that is tuned, and the value of each intercept."""
        swept = self._refit_swept(tuning, gradients, standardised)

        def fit(name: str, kind: str) -> Weights:
            parts = tuning[name], self._coordinates.take(gradients, name), standardised[name]
            weights = swept.get(name) or (_fit_vector(*parts) if kind == "vector" else _fit_elements(*parts, kind))
            return weights._replace(nested=tuning[name].nested, share=weights.share + np.zeros_like(weights.precision))

        return {name: jax.tree.map(np.asarray, fit(name, kind)) for name, kind in self._kinds.items()}

    def _refit_swept(self, tuning: Tuning, gradients: np.ndarray, standardised: PyTree) -> Tuning:
        parts, stiffness = {}, {}
        for name, (intercept, elements) in self._nesting.intercepts.items():
            draws, old, pull = standardised[name], tuning[name], np.zeros(1)
            sweep = Sweep(old, draws.prior.loc, draws.prior.scale)
            by_noise = sweep.gradient_in_noise(self._coordinates.take(gradients, name))
            likelihood = (by_noise - draws.score) / draws.prior.scale
            if name in self._nesting.swept_into(intercept):
                pull = self._coordinates.take(gradients, intercept)[..., elements].sum(-1, keepdims=True)
                likelihood = likelihood + old.share * pull
                # What resists a rise of the batch that the intercept makes up for; as a rule, the intercept's prior.
                level, resistance = standardised[intercept][..., elements].mean(-1), likelihood.sum(-1) - pull[..., 0]
                spread, curvature, _ = _moments(level, resistance, _counts(by_noise - draws.score, draws).any(-1))
                stiffness[name] = np.nan_to_num(np.sqrt(curvature / spread))
            parts[name] = draws, likelihood, pull
        least = min(stiffness.values(), default=0.0)
        return {name: _fit_swept(*each, stiffness.get(name, least), tuning[name].share) for name, each in parts.items()}

    def move(self, tuning: Tuning, positions: np.ndarray, standardised: PyTree) -> np.ndarray:
        parts = {name: standardised[name] for name, _ in self._nesting.intercepts.values()}
        for name, weights in tuning.items():
            draws, kind = standardised[name], self._kinds[name]
            if kind == "vector":
                parts[name] = _for_each_draw(_vector_coordinate, weights, draws)
            elif kind == "swept":
                parts[name] = Sweep(weights, draws.prior.loc, draws.prior.scale).coordinate(draws.noise)
                intercept, elements = self._nesting.intercepts[name]
                if name in self._nesting.swept_into(intercept):
                    parts[intercept] = parts[intercept] + np.multiply.outer(draws.z @ weights.share, elements)
            else:
                w = _coordinate(draws, weights)
                parts[name] = np.cumsum(w, -1) if weights.sums and kind == "walk" else w
        moved = positions.copy()
        for name, u in parts.items():
            moved[..., self._coordinates[name]] = u.reshape(*moved.shape[:2], -1)
        return moved

    def degrees(self, tuning: Tuning) -> dict[str, np.ndarray]:
        return {name: weights.degree for name, weights in tuning.items()}

    def stored(self, tuning: Tuning) -> dict[str, np.ndarray]:
        return {f"{name}/{key}": a for name, weights in tuning.items() for key, a in zip(_STORED, weights, strict=True)}

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Tuning:
        return {name: Weights(*(arrays[f"{name}/{key}"] for key in _STORED)) for name in self._kinds}
